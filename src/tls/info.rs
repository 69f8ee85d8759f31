//! The negotiated parameters of a session.

use rustls::ProtocolVersion;
use rustls::pki_types::CertificateDer;

/// The parameters negotiated by a TLS handshake.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TlsInfo {
    /// The TLS version.
    pub version: ProtocolVersion,
    /// The protocol negotiated with ALPN.
    pub alpn_protocol: Option<Vec<u8>>,
    /// On a server, the name that the client sent with SNI.
    pub server_name: Option<String>,
    /// The peer's certificate chain, end-entity certificate first. Empty if the peer sent none.
    pub peer_certificates: Vec<CertificateDer<'static>>,
}
