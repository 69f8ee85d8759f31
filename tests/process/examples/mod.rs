//! The examples, run as processes.

pub mod launch;

mod cache;
mod echo;
#[cfg(all(feature = "tls", feature = "websocket"))]
mod gateway;
mod nginx;
mod proxy;
#[cfg(feature = "tls")]
mod tls_echo;

use crate::support::*;
use launch::*;
use rustix::process::Signal;

on_both_backends!(
    fn every_example_prints_its_ready_line_and_exits_with_zero_on_sigint_and_sigterm(backend: Backend) {
        let (_upstream, upstream) = reserve_refusing_port();
        let upstream = upstream.to_string();
        let examples = [
            ("echo", &[][..], true),
            ("udp_echo", &[], true),
            ("cache", &[], true),
            ("proxy", &[upstream.as_str()], true),
            ("files", &["Cargo.toml"], true),
            ("tls_echo", &[], cfg!(feature = "tls")),
            ("websocket", &[], cfg!(feature = "websocket")),
            ("gateway", &[], cfg!(all(feature = "tls", feature = "websocket"))),
            ("async_echo", &[], cfg!(feature = "async")),
            ("http", &[], cfg!(feature = "hyper")),
        ];
        for (name, arguments, _) in examples.into_iter().filter(|&(.., is_built)| is_built) {
            for signal in [Signal::INT, Signal::TERM] {
                assert_exits_on_signal(start_example(name, backend, arguments).0, signal);
            }
        }
    }

    fn files_sends_its_file_to_each_client_and_rejects_a_directory(backend: Backend) {
        let (_server, address) = start_example("files", backend, &["Cargo.lock"]);
        (0..2).for_each(|_| assert!(read_to_end(connect(address)) == std::fs::read("Cargo.lock").unwrap()));
        let output = example_command("files").args([ANY_PORT, "src"]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "error: src: not a regular file\n");
    }

    fn udp_echo_answers_and_stops_on_a_signal(backend: Backend) {
        let (server, address) = start_example("udp_echo", backend, &[]);
        let client = connect_udp_client(address);
        client.send(b"hello").unwrap();
        assert_eq!(receive(&client), b"hello");
        assert_exits_on_signal(server, Signal::INT);
    }
);

#[cfg(feature = "async")]
on_both_backends!(
    fn async_echo_sends_every_byte_back(backend: Backend) {
        let (_server, address) = start_example("async_echo", backend, &[]);
        let data = random_bytes(1, MIB);
        assert!(exchange(&connect(address), &data) == data);
    }
);

#[cfg(feature = "websocket")]
on_both_backends!(
    fn websocket_sends_each_message_back_with_its_type(backend: Backend) {
        use tokio_tungstenite::tungstenite::{Message, client};

        let (_server, address) = start_example("websocket", backend, &[]);
        let mut client = client("ws://localhost/any/path", connect(address)).unwrap().0;
        for message in [Message::text("one"), Message::binary("two")] {
            client.send(message.clone()).unwrap();
            assert_eq!(client.read().unwrap(), message);
        }
    }
);

#[cfg(feature = "hyper")]
on_both_backends!(
    fn http_serves_the_root_route(backend: Backend) {
        let (_server, address) = start_example("http", backend, &[]);
        let mut client = connect(address);
        let request = b"GET / HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n";
        std::io::Write::write_all(&mut client, request).unwrap();
        let reply = String::from_utf8(read_to_end(client)).unwrap();
        assert!(reply.starts_with("HTTP/1.1 200") && reply.ends_with("\r\n\r\nHello, world!\n"), "{reply}");
    }

    fn http_passes_a_websockets_message_to_an_event_stream_and_a_search(backend: Backend) {
        use std::io::{BufRead, BufReader, Write};

        let (_server, address) = start_example("http", backend, &[]);
        let get = |path| {
            let mut client = connect(address);
            write!(client, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
            BufReader::new(client).lines().map(Result::unwrap)
        };
        let mut events = get("/events");
        assert!(events.next().unwrap().contains("200"));
        let url = format!("ws://{address}/ws");
        let (mut socket, _) = tokio_tungstenite::tungstenite::client(url, connect(address)).unwrap();
        socket.send("Hello".into()).unwrap();
        assert_eq!(socket.read().unwrap(), "127.0.0.1: Hello".into());
        assert!(events.any(|line| line == "data: 127.0.0.1: Hello"));
        assert_eq!(get("/search/hell").last().unwrap(), "127.0.0.1: Hello");
    }
);
