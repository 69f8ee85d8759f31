//! The `http` example's router on one thread of tokio, to compare the two with `ringloop bench`.
//!
//! ```text
//! cargo run --release --features hyper --example http_on_tokio [ADDRESS]
//! ```

mod board;

use std::io;
use std::net::SocketAddr;

use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

/// Installs the signal handlers when called, not at the first poll.
fn shutdown_signal() -> impl Future<Output = ()> {
    let [mut interrupt, mut terminate] = [SignalKind::interrupt(), SignalKind::terminate()]
        .map(|kind| signal(kind).expect("cannot install the signal handler"));
    async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:8080".into());
    let app =
        board::router(|| Box::pin(shutdown_signal())).into_make_service_with_connect_info::<SocketAddr>();
    let listener = TcpListener::bind(address).await?;
    let stop = shutdown_signal();
    println!("listening on {} with tokio", listener.local_addr()?);
    // ringloop sets this by default.
    let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
    axum::serve(listener, app).with_graceful_shutdown(stop).await
}
