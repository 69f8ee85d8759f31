//! The echo handler, unchanged, over TLS.
//!
//! ```text
//! cargo run --release --features tls --example tls_echo [ADDRESS [CHAIN.pem KEY.pem]]
//! openssl s_client -connect 127.0.0.1:7000
//! ```
//!
//! Without the two files it generates a self-signed certificate for `localhost`.

mod support;

use std::error::Error;
use std::io;
use std::process::ExitCode;

use ringloop::rustls::ServerConfig;
use ringloop::rustls::pki_types::pem::PemObject;
use ringloop::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use ringloop::{Conn, Handler, Options};

struct Echo;

impl Handler for Echo {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        conn.write(data);
        data.len()
    }
}

fn load_config(chain_file: &str, key_file: &str) -> Result<ServerConfig, Box<dyn Error + Send + Sync>> {
    let (chain, key) = if chain_file.is_empty() {
        let self_signed = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
        (vec![self_signed.cert.into()], self_signed.signing_key.into())
    } else {
        let chain = CertificateDer::pem_file_iter(chain_file).and_then(Iterator::collect);
        let key = PrivateKeyDer::from_pem_file(key_file);
        (
            chain.map_err(|error| format!("cannot read the certificates in {chain_file:?}: {error}"))?,
            key.map_err(|error| format!("cannot read the key in {key_file:?}: {error}"))?,
        )
    };
    #[allow(deprecated, reason = "ring builds quickly; a real server should prefer aws-lc-rs")]
    let provider = ringloop::rustls::crypto::ring::default_provider();
    let builder =
        ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    Ok(builder.with_no_client_auth().with_single_cert(chain, key)?)
}

fn main() -> ExitCode {
    let address = support::get_argument(1, "127.0.0.1:7000");
    support::serve(|group| {
        let config = load_config(&support::get_argument(2, ""), &support::get_argument(3, ""))
            .map_err(io::Error::other)?;
        Ok(group.listen_with(address, Options::new().tls_server(config), || Echo)?.local_addr())
    })
}
