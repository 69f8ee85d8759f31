//! Both sides on real sockets, with tungstenite at the other end.

use std::io::{Read, Write};
use std::sync::mpsc;

use ringloop::websocket::WebSocket;
use tokio_tungstenite::tungstenite::{self, Message};

use super::*;
use crate::support::*;

fn assert_echoes_and_closes(mut socket: tungstenite::WebSocket<impl Read + Write>) {
    let binary = [0, 64, 4 * KIB, 3 * MIB].map(|size| Message::binary(random_bytes(1, size)));
    for message in binary.into_iter().chain([Message::text(""), Message::text("é€🦀".repeat(50_000))]) {
        socket.send(message.clone()).unwrap();
        assert!(socket.read().unwrap() == message);
    }
    socket.send(Message::Ping("there?".into())).unwrap();
    assert_eq!(socket.read().unwrap(), Message::Pong("there?".into()));
    socket.close(None).unwrap();
    assert_eq!(socket.read().unwrap(), Message::Close(None));
    assert!(matches!(socket.read(), Err(tungstenite::Error::ConnectionClosed)));
}

on_both_backends!(
    fn server_echoes_to_a_tungstenite_client(backend: Backend) {
        let group = build_group(backend, 1);
        let server = group.listen_with(ANY_PORT, Options::new().layer(WebSocket::server()), || MessageEcho);
        let socket = connect(server.unwrap().local_addr());
        assert_echoes_and_closes(tungstenite::client("ws://localhost/", socket).unwrap().0);
    }

    fn client_echoes_to_a_tungstenite_server(backend: Backend) {
        let event_loop = build_loop(backend);
        let (listener, address) = bind_loopback_listener();
        event_loop
            .connect_with(address, Options::new().layer(TestedSide::Client.websocket()), MessageEcho)
            .unwrap();
        assert_echoes_and_closes(tungstenite::accept(listener.accept().unwrap().0).unwrap());
    }

    fn client_sending_an_oversized_message_receives_1009_and_no_reset(backend: Backend) {
        let group = build_group(backend, 1);
        let options = Options::new().max_input(KIB).layer(WebSocket::server());
        let socket = connect(group.listen_with(ANY_PORT, options, || MessageEcho).unwrap().local_addr());
        let mut client = tungstenite::client("ws://localhost/", socket).unwrap().0;
        client.send(Message::binary(vec![0; 8 * MIB])).unwrap();
        let Message::Close(Some(frame)) = client.read().unwrap() else { panic!("expected a Close frame") };
        assert_eq!(u16::from(frame.code), 1009);
    }

    fn messages_from_another_thread_keep_their_kind_and_order(backend: Backend) {
        let group = build_group(backend, 1);
        let (handles, opened) = mpsc::channel();
        let server = group.listen_with(ANY_PORT, Options::new().layer(WebSocket::server()), move || {
            let handles = handles.clone();
            on_open(move |conn| handles.send(conn.handle()).unwrap())
        });
        let socket = connect(server.unwrap().local_addr());
        let mut client = tungstenite::client("ws://localhost/", socket).unwrap().0;
        let handle = receive_event(&opened);
        for number in 0..100_u8 {
            assert!(handle.write_message(&number.to_string()) && handle.write_message(&[number]));
        }
        for number in 0..100_u8 {
            assert_eq!(client.read().unwrap(), Message::text(number.to_string()));
            assert_eq!(client.read().unwrap(), Message::binary(vec![number]));
        }
    }
);

#[cfg(feature = "tls")]
on_both_backends!(
    fn server_echoes_over_tls_after_a_proxy_header(backend: Backend) {
        let group = build_group(backend, 1);
        let identity = pki::Identity::new();
        let options = Options::new().layer(ringloop::ProxyProtocol::required());
        let options = options.tls_server(identity.server_config()).layer(WebSocket::server());
        let mut socket =
            identity.client(group.listen_with(ANY_PORT, options, || MessageEcho).unwrap().local_addr());
        socket.sock.write_all(b"PROXY UNKNOWN\r\n").unwrap();
        assert_echoes_and_closes(tungstenite::client("wss://localhost/", socket).unwrap().0);
    }
);
