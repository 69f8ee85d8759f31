//! WebSocket, on the test loop and against tungstenite.

mod closing;
mod handshake;
mod layered_peer;
mod messages;
mod model;
mod send_queue;
mod sockets;

use ringloop::testing::{Peer, TestLoop};
use ringloop::{Conn, Handler, Options};

use model::*;

const SIDES: [TestedSide; 2] = [TestedSide::Server, TestedSide::Client];

fn open_server(test: &TestLoop, handler: impl Handler) -> Peer {
    TestedSide::Server.open(test, Options::new(), handler)
}

/// Encodes a masked frame with the FIN bit set.
fn encode_final_frame(opcode: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    TestedSide::Server.encode_frame(FINAL | opcode, payload)
}

fn encode_close_payload(code: u16, reason: &str) -> Vec<u8> {
    [&code.to_be_bytes(), reason.as_bytes()].concat()
}

#[track_caller]
fn get_close_message(peer: &Peer) -> String {
    peer.close_reason().expect("the connection is still open").to_string()
}

/// A handler that calls a closure in `on_open`.
struct OnOpenHandler<F>(F);

fn on_open<F: FnMut(&mut Conn<'_>) + 'static>(callback: F) -> OnOpenHandler<F> {
    OnOpenHandler(callback)
}

impl<F: FnMut(&mut Conn<'_>) + 'static> Handler for OnOpenHandler<F> {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        self.0(conn);
    }
}
