//! `LayeredPeer`: a test peer with its own layer stack.

use std::time::Duration;

use ringloop::testing::{TestLoop, for_each_seed};
use ringloop::websocket::{Response, WebSocket};
use ringloop::{CloseReason, Options, local};

use super::{MessageEcho, on_open};

fn server_options() -> Options {
    Options::new().layer(WebSocket::server())
}

fn client_options() -> Options {
    Options::new().layer(WebSocket::client("localhost", "/"))
}

#[test]
fn message_boundaries_and_kinds_are_preserved_for_any_split() {
    for_each_seed(20, |seed| {
        let test = TestLoop::new().scrambled(seed);
        let raw_peer = test.accept_with(server_options(), MessageEcho);
        let peer = raw_peer.with_layers(client_options());
        test.together(|| ["one", "", "two"].map(|text| peer.send(text)));
        assert_eq!(peer.read_text(), ["one", "", "two"]);
        peer.send(b"\xff");
        assert_eq!(peer.read_binary(), [&b"\xff"[..]]);
        peer.send("a");
        assert_eq!(peer.ask(b"b"), "ab");
        peer.close();
        assert!(matches!(raw_peer.close_reason(), Some(CloseReason::Peer)), "{raw_peer:?}");
    });
}

#[test]
#[should_panic = "not every message is Text"]
fn read_text_panics_on_a_binary_message() {
    let test = TestLoop::new();
    test.accept_with(server_options(), on_open(|conn| _ = conn.write(b"hello")))
        .with_layers(client_options())
        .read_text();
}

#[test]
fn a_refusal_is_the_peers_close_reason() {
    let test = TestLoop::new();
    let refuse = on_open(|conn| conn.websocket_respond(Response::refuse(403)));
    let peer = test.accept_with(server_options(), refuse).with_layers(client_options());
    assert!(peer.close_reason().unwrap().to_string().contains("403"), "{peer:?}");
}

#[test]
fn shutdown_is_initiated_by_the_handler_side_only() {
    let test = TestLoop::new();
    let peer = test.accept_with(server_options(), MessageEcho).with_layers(client_options());
    assert_eq!(peer.ask("hello"), "hello");
    test.shut_down();
    test.advance(Duration::from_secs(1));
    assert_eq!(peer.websocket_peer_close().unwrap().code, 1001);
}

#[test]
fn layered_peer_acts_as_the_server_for_an_outbound_connection() {
    let test = TestLoop::new();
    local::connect_with("feed:80", client_options(), MessageEcho).unwrap();
    assert_eq!(test.dialled("feed:80").with_layers(server_options()).ask("hello"), "hello");
}

#[cfg(feature = "tls")]
#[test]
fn layered_peer_starts_tls_after_a_proxy_header() {
    let test = TestLoop::new();
    let identity = crate::support::pki::Identity::new();
    let options =
        Options::new().layer(ringloop::ProxyProtocol::required()).tls_server(identity.server_config());
    let write_address = on_open(|conn| _ = conn.write(conn.peer_addr().unwrap().to_string().as_bytes()));
    let balancer = test.accept_with(options, write_address);
    balancer.send("PROXY TCP4 192.0.2.7 192.0.2.1 4000 443\r\n");
    assert_eq!(balancer.with_layers(identity.client_options()).read(), "192.0.2.7:4000");
}
