//! Fuzzes WebSocket frames against a model, and checks that handshake and PROXY header parsing does not
//! depend on how the input is split.
#![no_main]

#[expect(dead_code, reason = "the tests use the rest")]
mod model;

use model::{MessageEcho, TestedSide, assert_matches_model, generate_response};
use ringloop::testing::TestLoop;
use ringloop::{Bytes, Conn, Handler, Options, ProxyProtocol};

/// Writes the peer's IP address in `on_open`, and then echoes.
struct AddressEcho;

impl Handler for AddressEcho {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        conn.write(format!("{:?}", conn.peer_addr().ok().map(|address| address.ip())).as_bytes());
    }

    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        conn.write(data);
        data.len()
    }
}

fn get_proxy_output(chunks: &[&[u8]]) -> Bytes {
    let test = TestLoop::new();
    let peer = test.accept_with(Options::new().layer(ProxyProtocol::required()), AddressEcho);
    chunks.iter().for_each(|chunk| peer.send(chunk));
    peer.read()
}

fn is_accepted_as_request(chunks: &[&[u8]]) -> bool {
    let test = TestLoop::new();
    let peer = test.accept_with(Options::new().layer(TestedSide::Server.websocket()), MessageEcho);
    chunks.iter().for_each(|chunk| peer.send(chunk));
    peer.read().starts_with(b"HTTP/1.1 101")
}

/// The key is random, so each `$` in the input is replaced with the matching `Sec-WebSocket-Accept` value.
fn is_accepted_as_response(chunks: &[&[u8]]) -> bool {
    let test = TestLoop::new();
    let peer =
        test.accept_with(Options::new().layer(TestedSide::Client.websocket().protocols(["a"])), AddressEcho);
    let response = generate_response(&test, &peer.read());
    let accept_key = response.trim_end().rsplit(' ').next().unwrap().as_bytes();
    for chunk in chunks {
        peer.send(chunk.split(|byte| *byte == b'$').collect::<Vec<_>>().join(accept_key));
    }
    !peer.read().is_empty()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [target, limit, split_mask, stream @ ..] = input else { return };
    let chunks: Vec<_> = stream.split_inclusive(|byte| byte & split_mask == 0).collect();
    let limit = usize::from(*limit) + 1;
    match target % 5 {
        0 => assert_matches_model(&TestLoop::new(), TestedSide::Server, limit, &chunks),
        1 => assert_matches_model(&TestLoop::new(), TestedSide::Client, limit, &chunks),
        2 => assert_eq!(is_accepted_as_request(&chunks), is_accepted_as_request(&[stream])),
        3 => assert_eq!(is_accepted_as_response(&chunks), is_accepted_as_response(&[stream])),
        _ => assert_eq!(get_proxy_output(&chunks), get_proxy_output(&[stream])),
    }
});
