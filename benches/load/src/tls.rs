//! The TLS client transport, and self-signed server configurations.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use anyhow::Result;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, Error, ServerConfig, SignatureScheme};

use super::connection::Transport;
use super::exchange::CHUNK_SIZE;
use super::reply_error::ReplyError;

pub const SERVER_NAME: &str = "localhost";

fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring builds quickly, and the client costs every server the same")]
    rustls::crypto::ring::default_provider().into()
}

/// Generates a self-signed certificate for `SERVER_NAME`.
pub fn build_self_signed_config() -> Result<Arc<ServerConfig>> {
    let self_signed = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()])?;
    build_server_config(self_signed.cert.into(), self_signed.signing_key.into())
}

pub fn build_server_config(
    certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
) -> Result<Arc<ServerConfig>> {
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.with_no_client_auth().with_single_cert(vec![certificate], key)?.into())
}

/// Opens sessions, each with a full handshake.
pub struct Client(Arc<ClientConfig>);

impl Client {
    /// `protocols` are offered by ALPN.
    pub fn new(protocols: &[&str]) -> Result<Self> {
        let builder =
            ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(NoCertificateVerifier));
        let mut config = builder.with_no_client_auth();
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        config.resumption = Resumption::disabled();
        Ok(Self(config.into()))
    }

    pub fn create_session(&self) -> Result<ClientConnection> {
        Ok(ClientConnection::new(self.0.clone(), SERVER_NAME.try_into()?)?)
    }

    /// The handshake runs as the session is read and flushed.
    pub fn wrap_transport(&self, socket: Box<dyn Transport>) -> Result<Box<dyn Transport>> {
        Ok(Box::new(TlsTransport {
            tls: self.create_session()?,
            socket: BufReader::with_capacity(CHUNK_SIZE, socket),
        }))
    }
}

/// Accepts any certificate. The server is this program's child on loopback, so it needs no authentication.
#[derive(Debug)]
struct NoCertificateVerifier;

impl ServerCertVerifier for NoCertificateVerifier {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

/// Unlike with rustls's `Stream`, a blocked write never blocks a read.
struct TlsTransport {
    tls: ClientConnection,
    socket: BufReader<Box<dyn Transport>>,
}

impl TlsTransport {
    fn receive_records(&mut self) -> io::Result<usize> {
        let length = self.tls.read_tls(&mut self.socket)?;
        let was_handshaking = self.tls.is_handshaking();
        self.tls
            .process_new_packets()
            .map_err(|error| io::Error::other(ReplyError::Tls(error.to_string())))?;
        if was_handshaking {
            // Send the client's next handshake flight. The next flush reports any error again.
            let _ = self.flush();
        }
        Ok(length)
    }
}

impl Transport for TlsTransport {
    fn sockets(&self) -> Vec<BorrowedFd<'_>> {
        self.socket.get_ref().sockets()
    }

    fn short_read_drains(&self) -> bool {
        false
    }

    fn finish_connect(&mut self) -> io::Result<()> {
        self.flush()?;
        while self.tls.is_handshaking() {
            if self.receive_records()? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }
}

impl Read for TlsTransport {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.tls.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.receive_records()?,
                // Many servers close without `close_notify`. Reply validation still detects truncation.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(0),
                result => return result,
            };
        }
    }
}

impl Write for TlsTransport {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.flush()?;
        match self.tls.writer().write(data)? {
            0 => Err(ErrorKind::WouldBlock.into()),
            written => Ok(written),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.tls.wants_write() {
            self.tls.write_tls(self.socket.get_mut())?;
        }
        Ok(())
    }
}
