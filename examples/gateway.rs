//! One port and one handler for plain lines, TLS, WebSocket, and WebSocket over TLS. The line
//! `whoami` is answered with the client's address, and any other line is sent back.
//!
//! ```text
//! cargo run --release --features tls,websocket --example gateway [ADDRESS [--proxy-protocol]]
//! echo whoami | nc 127.0.0.1 7000
//! echo whoami | openssl s_client -quiet -connect 127.0.0.1:7000
//! ```
//!
//! With `--proxy-protocol` every client must come through a load balancer that sends a PROXY header.
//! The certificate is self-signed.

mod support;

use std::error::Error;
use std::io;
use std::process::ExitCode;
use std::sync::Arc;

use ringloop::rustls::ServerConfig;
use ringloop::websocket::WebSocket;
use ringloop::{Conn, Framing, Handler, Options, ProxyProtocol};

/// A CR stays in its line, so that the echo is exact.
const LINES: Framing = Framing::delimited(b"\n", 1 << 20);

/// The application handler. It is independent of the layers below it.
struct LineHandler;

impl Handler for LineHandler {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let mut lines = LINES.frames(data);
        while let Some(line) = lines.next(conn) {
            match line {
                b"whoami" | b"whoami\r" => {
                    let address = conn.peer_addr().map_or("unknown".into(), |address| address.to_string());
                    LINES.write(conn, address.as_bytes()).ok()
                }
                _ => LINES.write(conn, line).ok(),
            };
        }
        lines.consumed()
    }
}

/// Detects the protocol from the first bytes, adds its layers, and replaces itself with [`LineHandler`].
struct Sniffer(Arc<ServerConfig>);

impl Sniffer {
    fn sniff(&self, conn: &mut Conn<'_>, data: &[u8]) -> Result<(), ringloop::Error> {
        // A TLS handshake record. The decrypted bytes are sniffed again.
        if data.starts_with(&[0x16, 0x03]) && conn.tls_info().is_none() {
            return conn.start_tls(self.0.clone());
        }
        let Some(first_line) = LINES.frames(data).next(conn) else { return Ok(()) };
        if is_http_request(first_line) {
            conn.add_layer(WebSocket::server().text())?;
        }
        conn.set_handler(LineHandler);
        Ok(())
    }
}

impl Handler for Sniffer {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        if let Err(error) = self.sniff(conn, data) {
            conn.close_with_error(error);
        }
        0 // Consume nothing, so that the new layer or handler receives all of `data`.
    }
}

fn is_http_request(line: &[u8]) -> bool {
    let words: Vec<_> = line.trim_ascii_end().splitn(3, |byte| *byte == b' ').collect();
    matches!(words[..], [b"GET", _, b"HTTP/1.1"])
}

fn build_self_signed_config() -> Result<ServerConfig, Box<dyn Error + Send + Sync>> {
    let self_signed = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    #[allow(deprecated, reason = "ring builds quickly; a real server should prefer aws-lc-rs")]
    let provider = ringloop::rustls::crypto::ring::default_provider();
    let builder =
        ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    Ok(builder
        .with_no_client_auth()
        .with_single_cert(vec![self_signed.cert.into()], self_signed.signing_key.into())?)
}

fn main() -> ExitCode {
    let address = support::get_argument(1, "127.0.0.1:7000");
    support::serve(|group| {
        let options = match &*support::get_argument(2, "") {
            "" => Options::new(),
            "--proxy-protocol" => Options::new().layer(ProxyProtocol::required()),
            other => Err(io::Error::other(format!("{other:?} is not an option; try --proxy-protocol")))?,
        };
        let config = Arc::new(build_self_signed_config().map_err(io::Error::other)?);
        Ok(group.listen_with(address, options, move || Sniffer(config.clone()))?.local_addr())
    })
}
