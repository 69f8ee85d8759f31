//! Relays each connection to an upstream server, half-closes and resets included.
//!
//! ```text
//! cargo run --release --example proxy LISTEN UPSTREAM
//! ```

mod support;

use std::io;
use std::net::ToSocketAddrs;
use std::process::ExitCode;
use std::sync::Arc;

use ringloop::{CloseReason, Conn, Handler, local};

struct Client {
    upstream: Arc<str>,
}

impl Handler for Client {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        match local::connect(&*self.upstream, Upstream) {
            Ok(upstream) => _ = conn.relay(upstream),
            Err(error) => conn.close_with_error(error),
        }
    }
}

struct Upstream;

impl Handler for Upstream {
    fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
        if let CloseReason::ConnectFailed(error) = reason {
            log::warn!("{error}");
        }
    }
}

fn main() -> ExitCode {
    let address = support::get_argument(1, "");
    let upstream = support::get_argument(2, "");
    if upstream.is_empty() {
        eprintln!("usage: proxy LISTEN UPSTREAM, such as: proxy 127.0.0.1:7001 127.0.0.1:7000");
        return ExitCode::from(2);
    }
    support::serve(|group| {
        // The name is resolved for each client. Resolve it here too, to report a typo at startup.
        let upstream = Arc::<str>::from(upstream.trim());
        upstream
            .to_socket_addrs()
            .map_err(|error| io::Error::other(format!("upstream {upstream:?}: {error}")))?;
        Ok(group.listen(address, move || Client { upstream: upstream.clone() })?.local_addr())
    })
}
