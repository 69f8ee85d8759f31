//! The PROXY protocol.

use std::io::Write;
use std::time::Duration;

use ringloop::testing::{Peer, TestLoop};
use ringloop::{CloseReason, Conn, Handler, Options, ProxyProtocol};

use crate::support::*;

const LOCAL: u8 = 0x20;
const PROXY: u8 = 0x21;
const TCP4: u8 = 0x11;
const TCP6: u8 = 0x21;
const UNIX: u8 = 0x31;
const IPV4_ADDRESSES: [u8; 12] = [192, 0, 2, 7, 192, 0, 2, 1, 0x30, 0x39, 0x01, 0xbb];

/// Writes the peer's address in `on_open`, and then echoes.
struct PeerAddressEcho;

impl Handler for PeerAddressEcho {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        conn.write(format!("{} ", conn.peer_addr().unwrap()).as_bytes());
    }

    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        Echo.on_data(conn, data)
    }
}

fn proxy_options() -> Options {
    Options::new().layer(ProxyProtocol::required())
}

fn accept_proxied(test: &TestLoop) -> Peer {
    let peer = test.accept_with(proxy_options(), PeerAddressEcho);
    peer.set_address("10.0.0.1:1".parse().unwrap());
    peer
}

fn encode_v2_header(command: u8, family: u8, body: &[u8]) -> Vec<u8> {
    [&b"\r\n\r\n\0\r\nQUIT\n"[..], &[command, family], &(body.len() as u16).to_be_bytes(), body].concat()
}

#[test]
fn header_sets_the_address_and_is_consumed_for_any_split() {
    let longest = format!("PROXY TCP6 {0} {0} 65535 65535\r\n", ["ffff"; 8].join(":"));
    let ipv6 = [&[0; 15][..], &[1], &[0; 16], &[0, 5, 0, 6]].concat();
    let with_tlvs = [&IPV4_ADDRESSES[..], &[0x04, 0, 3, 0, 0, 0]].concat();
    let cases = [
        (b"PROXY TCP4 192.0.2.7 192.0.2.1 12345 443\r\n".to_vec(), "192.0.2.7:12345"),
        (longest.into(), "[ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff]:65535"),
        (b"PROXY UNKNOWN\r\n".to_vec(), "10.0.0.1:1"),
        (b"PROXY UNKNOWN a b c d e f \xff\r\n".to_vec(), "10.0.0.1:1"),
        (encode_v2_header(PROXY, TCP4, &IPV4_ADDRESSES), "192.0.2.7:12345"),
        (encode_v2_header(PROXY, TCP4, &with_tlvs), "192.0.2.7:12345"),
        (encode_v2_header(PROXY, TCP6, &ipv6), "[::1]:5"),
        (encode_v2_header(PROXY, UNIX, &[0; 216]), "10.0.0.1:1"),
        (encode_v2_header(LOCAL, 0, &[]), "10.0.0.1:1"),
        (encode_v2_header(LOCAL, TCP4, &IPV4_ADDRESSES), "10.0.0.1:1"),
        (encode_v2_header(LOCAL, TCP4, &[]), "10.0.0.1:1"),
    ];
    let test = TestLoop::new();
    for (header, address) in cases {
        // Only the first header is parsed. A second one is application data.
        let stream = [&header[..], b"PROXY TCP4 6.6.6.6 6.6.6.6 6 6\r\n"].concat();
        for size in [1, 2, 5, 13, 1000] {
            let peer = accept_proxied(&test);
            stream.chunks(size).for_each(|chunk| peer.send(chunk));
            assert_eq!(peer.read(), format!("{address} PROXY TCP4 6.6.6.6 6.6.6.6 6 6\r\n"), "{header:?}");
        }
    }
}

#[test]
fn the_destination_may_differ_in_family_from_the_source() {
    let cases = [
        ("TCP4 198.51.100.9 2001:db8::2 4000 443", "198.51.100.9:4000", "[2001:db8::2]:443"),
        ("TCP6 2001:db8::9 192.0.2.1 4000 443", "[2001:db8::9]:4000", "192.0.2.1:443"),
        ("TCP6 ::ffff:198.51.100.9 192.0.2.1 0 443", "[::ffff:198.51.100.9]:0", "192.0.2.1:443"),
        ("TCP4 198.51.100.9 unix:/run/nginx.sock 4000 0", "198.51.100.9:4000", "0.0.0.0:0"),
    ];
    let test = TestLoop::new();
    for (fields, source, destination) in cases {
        let peer = accept_proxied(&test);
        assert_eq!(peer.ask(format!("PROXY {fields}\r\ndata")), format!("{source} data"));
        assert_eq!(peer.id().with(|conn| conn.local_addr().unwrap()), destination.parse().ok());
    }
}

#[test]
fn maximum_length_header_is_not_limited_by_max_input() {
    let test = TestLoop::new();
    let peer = test.accept_with(proxy_options().max_input(10), PeerAddressEcho);
    let header = encode_v2_header(PROXY, TCP4, &[&IPV4_ADDRESSES[..], &[0; 65_535 - 12]].concat());
    header.chunks(header.len() - 1).for_each(|chunk| peer.send(chunk));
    assert_eq!(peer.read(), "192.0.2.7:12345 ");
}

#[test]
fn missing_or_invalid_header_closes_immediately_with_the_cause() {
    let cases = [
        (b"G".to_vec(), "does not begin with a PROXY header"),
        (b"\r\n\r\nX".to_vec(), "does not begin with a PROXY header"),
        (b"PROXY TCP4 192.0.2.7 192.0.2.1 1 2\n".to_vec(), "CRLF"),
        (b"PROXY TCP4 ::1 192.0.2.1 1 2\r\n".to_vec(), "address for the source"),
        (b"PROXY TCP4 192.0.2.7 192.0.2.1 65536 2\r\n".to_vec(), "port for the source"),
        (b"PROXY TCP6 192.0.2.7 ::1 1 2\r\n".to_vec(), "address for the source"),
        (b"PROXY TCP6 ::1 example.com 1 2\r\n".to_vec(), "address for the destination"),
        (b"PROXY TCP6 ::1 192.0.2.01 1 2\r\n".to_vec(), "address for the destination"),
        (b"PROXY TCP4 192.0.2.7 ::\xff 1 2\r\n".to_vec(), "address for the destination"),
        (b"PROXY TCP4 192.0.2.7 ::1 +1 2\r\n".to_vec(), "port for the source"),
        (b"PROXY TCP4 192.0.2.7 ::1 1 02\r\n".to_vec(), "port for the destination"),
        (b"PROXY TCP4 192.0.2.7 ::1 1 2 3\r\n".to_vec(), "found 5 fields"),
        (b"PROXY TCP4  192.0.2.7 ::1 1 2\r\n".to_vec(), "found 5 fields"),
        (b"PROXY \r\n".to_vec(), "invalid protocol"),
        (b"PROXY UNKNOWNS\r\n".to_vec(), "invalid protocol"),
        (b"PROXY UDP4 192.0.2.7 192.0.2.1 1 2\r\n".to_vec(), "invalid protocol"),
        (b"PROXY TCP4\r\n".to_vec(), "version 1"),
        (format!("PROXY {:101}", "").into(), "within 107 bytes"),
        (encode_v2_header(0x31, TCP4, &IPV4_ADDRESSES), "version 2"),
        (encode_v2_header(0x22, TCP4, &IPV4_ADDRESSES), "command"),
        (encode_v2_header(PROXY, TCP6, &IPV4_ADDRESSES), "36 bytes"),
    ];
    let test = TestLoop::new();
    for (input, cause) in cases {
        let peer = accept_proxied(&test);
        assert_eq!(peer.ask(input), "");
        let Some(CloseReason::Protocol(error)) = peer.close_reason() else { panic!("{cause}") };
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn incomplete_header_times_out() {
    let test = TestLoop::new();
    let [silent, slow] = [accept_proxied(&test), accept_proxied(&test)];
    slow.send("PROXY TCP4");
    test.advance(Duration::from_secs(10));
    for peer in [silent, slow] {
        assert!(peer.read().is_empty() && matches!(peer.close_reason(), Some(CloseReason::HandshakeTimeout)));
    }
}

on_both_backends!(
    fn bytes_pass_unchanged_after_the_header(backend: Backend) {
        let group = build_group(backend, 1);
        let data = random_bytes(1, MIB);
        let mut client =
            connect(group.listen_with(ANY_PORT, proxy_options(), || PeerAddressEcho).unwrap().local_addr());
        client.write_all(&encode_v2_header(PROXY, TCP4, &IPV4_ADDRESSES)).unwrap();
        assert!(exchange(&client, &data) == [b"192.0.2.7:12345 ", &data[..]].concat());
    }
);
