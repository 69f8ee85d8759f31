//! WebSocket upgrades, with tungstenite on both ends.

use axum::extract::ws::{self, WebSocket, WebSocketUpgrade};
use futures_util::{SinkExt, StreamExt};
use hyper_util::rt::TokioIo;
use ringloop::asynchronous::spawn_local;
use ringloop::http::hyper;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::{self, Message};

use super::scripted::SECOND;
use super::*;

async fn upgrade_to_echo(request: axum::extract::Request) -> hyper::Response<String> {
    let response = create_response_with_body(&request, String::new).unwrap();
    let echo = async {
        let upgraded = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
        let mut socket = WebSocketStream::from_raw_socket(upgraded, Role::Server, None).await;
        while let Some(Ok(message)) = socket.next().await {
            socket.send(message).await.unwrap();
        }
    };
    spawn_local(echo).unwrap();
    response
}

/// Returns the client and server ends of a WebSocket. The server end is moved out of its axum handler.
fn connect_websocket_pair(group: &EventLoopGroup) -> (tungstenite::WebSocket<TcpStream>, WebSocket) {
    let (sender, sockets) = channel();
    let export_socket = async move |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async move |socket| sender.send(socket).unwrap())
    };
    let address = start_server(group, Router::new().route("/", get(export_socket)));
    (tungstenite::client(format!("ws://{address}/"), connect(address)).unwrap().0, receive_event(&sockets))
}

#[test]
fn websocket_read_fails_500_ms_after_shutdown_begins() {
    let (error_sender, read_errors) = channel();
    let greet = async move |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async move |mut socket| {
            socket.send(ws::Message::text("hello")).await.unwrap();
            error_sender.send(socket.recv().await.unwrap().unwrap_err()).unwrap();
        })
    };
    let test = ringloop::testing::TestLoop::new();
    let router = Router::new().route("/", get(greet));
    let client = test.accept_async(|stream| ringloop::http::Http::new().serve(stream, router));
    client.send(
        "GET / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
         Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n",
    );
    test.advance(SECOND);
    assert!(client.read().ends_with(b"hello"));
    ringloop::local::event_loop().unwrap().shutdown_gracefully(Duration::ZERO, 10 * SECOND).unwrap();
    test.advance(499 * MILLISECOND);
    assert!(read_errors.try_recv().is_err());
    test.advance(MILLISECOND);
    assert!(read_errors.try_recv().is_ok() && client.saw_eof());
}

on_both_backends!(
    fn a_websocket_works_on_a_thread_with_no_loop(backend: Backend) {
        let group = build_group(backend, 1);
        let (mut client, mut socket) = connect_websocket_pair(&group);
        let server = std::thread::spawn(move || {
            pollster::block_on(async {
                loop {
                    match socket.recv().await.unwrap() {
                        Ok(message) => socket.send(message).await.unwrap(),
                        Err(error) => return error.to_string(),
                    }
                }
            })
        });
        for message in [Message::text("hello"), Message::binary(random_bytes(1, 1 << 20))] {
            client.send(message.clone()).unwrap();
            assert!(client.read().unwrap() == message);
        }
        begin_shutdown(&group);
        assert_eq!(server.join().unwrap(), "IO error: the loop is shutting down");
        assert_eq!(client.get_mut().read(&mut [0]).unwrap(), 0);
        drop(client);
        assert!(group.await_termination(TEST_TIMEOUT).unwrap());
    }

    fn another_thread_writes_to_a_websocket_that_its_loop_is_waiting_to_read(backend: Backend) {
        let group = build_group(backend, 1);
        let (mut client, socket) = connect_websocket_pair(&group);
        let (mut writer, mut reader) = socket.split();
        let received = group.next().spawn(async move { reader.next().await.unwrap().unwrap() }).unwrap();
        call_on_loop(group.next(), || ());
        pollster::block_on(writer.send(ws::Message::text("ping"))).unwrap();
        assert_eq!(client.read().unwrap(), Message::text("ping"));
        client.send(Message::text("pong")).unwrap();
        assert_eq!(received.join().unwrap(), ws::Message::text("pong"));

        pollster::block_on(writer.send(ws::Message::text("last"))).unwrap();
        drop(writer);
        assert_eq!(client.read().unwrap(), Message::text("last"));
        assert_eq!(client.get_mut().read(&mut [0]).unwrap(), 0);
        wait_until("the connection closes", || group.metrics().connections == 0);
    }

    fn a_reset_never_reads_as_eof_on_another_thread(backend: Backend) {
        let group = build_group(backend, 1);
        let (sender, upgrades) = channel();
        let upgrade = async move |request: axum::extract::Request| {
            sender.send(hyper::upgrade::on(request)).unwrap();
            hyper::StatusCode::SWITCHING_PROTOCOLS
        };
        let client = connect(start_server(&group, Router::new().route("/", get(upgrade))));
        assert_eq!(
            send_request(&client, b"GET / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: raw\r\n\r\n").0,
            101
        );
        let mut upgraded = TokioIo::new(pollster::block_on(receive_event(&upgrades)).unwrap());
        socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
        drop(client);
        for _ in 0..2 {
            let read = pollster::block_on(tokio::io::AsyncReadExt::read(&mut upgraded, &mut [0]));
            assert_eq!(read.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
        }
    }

    fn the_websocket_of_an_aborted_task_ends_in_eof(backend: Backend) {
        let group = build_group(backend, 1);
        let (mut client, mut socket) = connect_websocket_pair(&group);
        let close = async move {
            _ = socket.send(ws::Message::Close(None)).await;
            std::future::pending::<()>().await;
        };
        let task = group.next().spawn(async { tokio::spawn(close).abort_handle() }).unwrap().join().unwrap();
        assert_eq!(client.read().unwrap(), Message::Close(None));
        task.abort();
        assert_eq!(client.get_mut().read(&mut [0]).unwrap(), 0);
    }

    fn websocket_echoes_and_does_not_delay_shutdown(backend: Backend) {
        let group = build_group(backend, 1);
        let address = start_server(&group, Router::new().route("/", get(upgrade_to_echo)));
        let (mut socket, _) = tungstenite::client(format!("ws://{address}/"), connect(address)).unwrap();
        for message in [Message::text("hello"), Message::binary(random_bytes(1, 1 << 20))] {
            socket.send(message.clone()).unwrap();
            assert!(socket.read().unwrap() == message);
        }
        begin_shutdown(&group);
        assert!(group.await_termination(TEST_TIMEOUT).unwrap());
    }
);
