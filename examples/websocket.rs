//! Sends every WebSocket message back, text as text and binary as binary, on any path.
//!
//! ```text
//! cargo run --release --features websocket --example websocket [ADDRESS]
//! ```

mod support;

use std::process::ExitCode;

use ringloop::websocket::WebSocket;
use ringloop::{Conn, Handler, Message, Options};

struct Echo;

impl Handler for Echo {
    fn on_message(&mut self, conn: &mut Conn<'_>, message: Message<'_>) {
        conn.write_message(message);
    }
}

fn main() -> ExitCode {
    let address = support::get_argument(1, "127.0.0.1:7000");
    let options = Options::new().layer(WebSocket::server());
    support::serve(|group| Ok(group.listen_with(address, options, || Echo)?.local_addr()))
}
