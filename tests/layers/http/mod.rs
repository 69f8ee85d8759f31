//! hyper and axum on a group, against raw requests and real clients.

mod clients;
mod http1;
mod http2;
mod protocol;
mod requests;
mod scripted;
mod upgrade;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use crate::support::*;
use axum::Router;
use axum::body::Bytes;
use axum::routing::{get, post};
use ringloop::EventLoopGroup;
use ringloop::asynchronous::sleep;

const GET: &[u8] = b"GET / HTTP/1.1\r\nHost: test\r\n\r\n";
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

fn build_router() -> Router {
    Router::new()
        .route("/", get(async || "hello"))
        .route("/echo", post(async |body: Bytes| body))
        .route(
            "/slow",
            get(async || {
                sleep(Duration::from_millis(5)).await;
                "at last"
            }),
        )
        .route("/panic", get(async || -> String { panic!("on purpose") }))
}

fn start_server(group: &EventLoopGroup, router: Router) -> SocketAddr {
    group.listen_http(ANY_PORT, router).unwrap().local_addr()
}

/// Returns a router whose `/wait` handler signals the receiver when it starts, and responds after shutdown
/// begins.
fn build_shutdown_router() -> (Router, Receiver<()>) {
    let (sender, started) = channel();
    let wait = async move || {
        sender.send(()).unwrap();
        while ringloop::local::event_loop().unwrap().state() < ringloop::State::ShuttingDown {
            sleep(Duration::from_millis(1)).await;
        }
        sleep(Duration::from_millis(10)).await;
        "finished"
    };
    (build_router().route("/wait", get(wait)), started)
}

/// Reads exactly one HTTP/1.1 response. Returns its status and body.
fn read_response(client: &TcpStream) -> (u16, String) {
    let mut reader = BufReader::with_capacity(1, client);
    let head: Vec<_> =
        reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body = read_exactly(client, length.unwrap_or(0));
    (head[0][9..12].parse().unwrap(), String::from_utf8(body).unwrap())
}

fn send_request(mut client: &TcpStream, request: &[u8]) -> (u16, String) {
    client.write_all(request).unwrap();
    read_response(client)
}

#[track_caller]
fn assert_serves(client: &TcpStream) {
    assert_eq!(send_request(client, GET), (200, "hello".into()));
}

on_both_backends!(
    fn listeners_on_one_loop_do_not_start_the_groups_other_loops(backend: Backend) {
        let group = build_group(backend, 2);
        let idle = group.next();
        let event_loop = group.next();
        let servers = [
            event_loop.listen_http(ANY_PORT, build_router()),
            event_loop
                .listen_async(ANY_PORT, |stream| ringloop::http::Http::new().serve(stream, build_router())),
        ];
        for server in servers {
            let mut client = connect(server.unwrap().local_addr());
            client.write_all(GET).unwrap();
            assert_eq!(read_response(&client), (200, "hello".into()));
        }
        assert_eq!(idle.state(), ringloop::State::NotStarted);
    }
);
