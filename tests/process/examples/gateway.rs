//! `gateway`, with each kind of client.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::process::Command;

use rustix::process::Signal;
use tokio_tungstenite::tungstenite::{self, Message};

use super::launch::*;
use crate::support::*;

/// Writes one byte at a time.
struct BytewiseWriter(TcpStream);

impl Read for BytewiseWriter {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for BytewiseWriter {
    fn write(&mut self, data: &[u8]) -> std::io::Result<usize> {
        self.0.write(&data[..data.len().min(1)])
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn assert_serves_websocket(socket: impl Read + Write, address: SocketAddr) {
    let mut client = tungstenite::client("ws://localhost/any", socket).unwrap().0;
    client.send(Message::text("who")).unwrap();
    client.send(Message::binary("ami\r\n")).unwrap();
    assert_eq!(client.read().unwrap(), Message::text(format!("{address}\n")));
    client.send(Message::binary(&b"\xff\n"[..])).unwrap();
    assert_eq!(client.read().unwrap(), Message::binary(&b"\xff\n"[..]));
}

fn spawn_openssl(address: SocketAddr, lines: &[u8]) -> Child {
    let mut openssl = Command::new("openssl");
    openssl.args(["s_client", "-quiet", "-verify_quiet", "-connect", &address.to_string()]);
    Child::spawn_with_input(&mut openssl, create_stdin_file(lines))
}

on_both_backends!(
    fn plain_lines_with_a_prefix_of_another_protocol_are_echoed(backend: Backend) {
        let (_server, address) = start_example("gateway", backend, &[]);
        for first in ["\n", "G\n", "GET key\r\n", "GET / HTTP/1.1 and more\n", "\x16\n", "PROXY UNKNOWN\r\n"]
        {
            let mut client = BytewiseWriter(connect(address));
            assert_echoes(&mut client, first.as_bytes());
            let expected = format!("{}\n", client.0.local_addr().unwrap()).repeat(2);
            assert_eq!(exchange(&client.0, b"whoami\nwhoami\r\n"), expected.as_bytes());
        }
    }

    fn a_websocket_is_served_with_and_without_a_proxy_header(backend: Backend) {
        let (_server, address) = start_example("gateway", backend, &[]);
        let socket = connect(address);
        let own_address = socket.local_addr().unwrap();
        assert_serves_websocket(BytewiseWriter(socket), own_address);

        let (_server, address) = start_example("gateway", backend, &["--proxy-protocol"]);
        let mut socket = connect(address);
        socket.write_all(b"PROXY TCP6 2001:db8::7 ::1 5 6\r\n").unwrap();
        assert_serves_websocket(socket, "[2001:db8::7]:5".parse().unwrap());
        assert_eq!(exchange(&connect(address), b"whoami\n"), b"");
    }

    fn openssl_gets_lines_and_a_websocket(backend: Backend) {
        if !is_installed("openssl") {
            return;
        }
        let (server, address) = start_example("gateway", backend, &[]);
        let mut lines = spawn_openssl(address, b"GET key\nwhoami\n");
        assert_eq!(lines.wait_for_line("GET "), "key");
        assert_ne!(lines.wait_for_line("127.0.0.1:"), address.port().to_string());

        let request = b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
            Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n\r\n";
        let websocket = spawn_openssl(address, request);
        assert_eq!(websocket.wait_for_line("Sec-WebSocket-Accept: "), "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
        assert_exits_on_signal(server, Signal::TERM);
        // OpenSSL fails if the stream ends without `close_notify`.
        assert!(lines.exit_status().success());
    }

    fn a_proxy_v1_header_from_curl_sets_the_peer_address(backend: Backend) {
        if !is_installed("curl") {
            return;
        }
        let (_server, address) = start_example("gateway", backend, &["--proxy-protocol"]);
        let mut curl = Command::new("curl");
        // The method begins the first line, and a line break in it makes that line `whoami`.
        curl.args(["-sSN", "--noproxy", "*", "--http0.9", "--haproxy-protocol", "--interface", "127.0.0.9"]);
        curl.args(["-X", "whoami\n", &format!("http://{address}/")]);
        Child::spawn(&mut curl).wait_for_line("127.0.0.9:").parse::<u16>().unwrap();
    }

    fn a_proxy_v2_header_from_haproxy_sets_the_peer_address(backend: Backend) {
        if !is_installed("haproxy") {
            return;
        }
        let (_server, address) = start_example("gateway", backend, &["--proxy-protocol"]);
        let (listener, front) = bind_loopback_listener();
        let directory = tempfile::tempdir().unwrap();
        let config = directory.path().join("haproxy.cfg");
        let text = format!(
            "global\n maxconn 10\nlisten gateway\n mode tcp\n bind fd@0\n timeout connect 1m\n timeout client 1m\n \
             timeout server 1m\n server one {address} send-proxy-v2 proxy-v2-options crc32c\n"
        );
        fs::write(&config, text).unwrap();
        let mut haproxy = Command::new("haproxy");
        let _haproxy =
            Child::spawn_with_input(haproxy.args(["-db", "-f"]).arg(config), OwnedFd::from(listener));
        let [lines, websocket] = [connect(front), connect(front)];
        assert_eq!(exchange(&lines, b"whoami\n"), format!("{}\n", lines.local_addr().unwrap()).as_bytes());
        assert_serves_websocket(&websocket, websocket.local_addr().unwrap());
    }
);
