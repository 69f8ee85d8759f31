//! A message board on axum, over HTTP/1.1 and over HTTP/2 with prior knowledge. `on_tokio.rs` serves the
//! same router on tokio.
//!
//! ```text
//! cargo run --release --features hyper --example http [ADDRESS]
//! curl http://127.0.0.1:8080/events                    # follows new messages; so does a WebSocket to /ws
//! curl --data hello http://127.0.0.1:8080/messages     # posts one
//! curl http://127.0.0.1:8080/messages                  # the latest hundred
//! curl http://127.0.0.1:8080/search/hell               # those with this text
//! curl --http2-prior-knowledge --data hello http://127.0.0.1:8080/echo
//! ```

mod board;
#[path = "../support/mod.rs"]
mod support;

use std::net::SocketAddr;
use std::process::ExitCode;

use ringloop::asynchronous::stopping;

fn main() -> ExitCode {
    let address = support::get_argument(1, "127.0.0.1:8080");
    let app = board::router(|| Box::pin(stopping())).into_make_service_with_connect_info::<SocketAddr>();
    support::serve(|group| Ok(group.listen_http(address, app)?.local_addr()))
}
