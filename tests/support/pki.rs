//! Self-signed certificates, and a blocking client that trusts them.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use rcgen::{CertifiedKey, KeyPair};
#[cfg(feature = "tls")]
use ringloop::Options;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{
    ALL_VERSIONS, ClientConfig, ClientConnection, ConfigBuilder, RootCertStore, ServerConfig, StreamOwned,
    SupportedProtocolVersion, WantsVerifier,
};

use super::connect;

pub type Client = StreamOwned<ClientConnection, TcpStream>;

pub struct Identity {
    pub certificate: CertificateDer<'static>,
    pub key: PrivateKeyDer<'static>,
}

impl From<CertifiedKey<KeyPair>> for Identity {
    fn from(generated: CertifiedKey<KeyPair>) -> Self {
        Self { certificate: generated.cert.into(), key: generated.signing_key.into() }
    }
}

impl Identity {
    pub fn new() -> Self {
        rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap().into()
    }

    pub fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.certificate.clone()).unwrap();
        Arc::new(roots)
    }

    pub fn chain(&self) -> Vec<CertificateDer<'static>> {
        vec![self.certificate.clone()]
    }

    pub fn server_config(&self) -> ServerConfig {
        server_builder().with_no_client_auth().with_single_cert(self.chain(), self.key.clone_key()).unwrap()
    }

    #[cfg(feature = "tls")]
    pub fn server(&self) -> Options {
        Options::new().tls_server(self.server_config())
    }

    pub fn client_config(&self) -> ClientConfig {
        client_builder(ALL_VERSIONS).with_root_certificates(self.roots()).with_no_client_auth()
    }

    #[cfg(feature = "tls")]
    pub fn client_options(&self) -> Options {
        Options::new().tls_client(self.client_config(), "localhost".try_into().unwrap())
    }

    pub fn client(&self, address: SocketAddr) -> Client {
        client_with(self.client_config(), address)
    }
}

pub fn client_with(config: ClientConfig, address: SocketAddr) -> Client {
    let session = ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap()).unwrap();
    StreamOwned::new(session, connect(address))
}

pub fn server_builder() -> ConfigBuilder<ServerConfig, WantsVerifier> {
    ServerConfig::builder_with_provider(provider()).with_protocol_versions(ALL_VERSIONS).unwrap()
}

pub fn client_builder(
    versions: &[&'static SupportedProtocolVersion],
) -> ConfigBuilder<ClientConfig, WantsVerifier> {
    ClientConfig::builder_with_provider(provider()).with_protocol_versions(versions).unwrap()
}

#[allow(deprecated, reason = "ring builds quickly")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
