//! The opening handshake, on both sides.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use ringloop::CloseReason;
use ringloop::websocket::{Refused, Response, WebSocket};

use super::*;

const ACCEPT_RESPONSE: &str = "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
    Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\r\n";

fn append_headers(head: &str, lines: &str) -> String {
    head.replace("\r\n\r\n", &format!("\r\n{lines}\r\n\r\n"))
}

fn accept_websocket(test: &TestLoop, websocket: WebSocket, handler: impl Handler) -> Peer {
    test.accept_with(Options::new().layer(websocket), handler)
}

fn read_text(peer: &Peer) -> String {
    String::from_utf8_lossy(&peer.read()).into()
}

fn panic_on_open() -> impl Handler {
    on_open(|_| panic!("unexpected on_open call"))
}

#[test]
fn a_request_is_accepted_in_any_letter_case_list_order_and_split() {
    let noncanonical_request = "\r\nGET http://example.com/ HTTP/1.1\nsec-websocket-version:13\nCONNECTION: keep-alive\n\
        connection: x,\tUPGRADE \nuPgRaDe: h2c, WebSocket\nContent-Length: 0\nhost: a\n\
        Sec-WebSocket-Extensions: permessage-deflate\nSEC-WEBSOCKET-KEY: dGhlIHNhbXBsZSBub25jZQ==\n\n";
    let test = TestLoop::new();
    for (request, size) in
        [REQUEST, noncanonical_request].into_iter().flat_map(|text| [1, 2, 7, 999].map(|n| (text, n)))
    {
        // `max_input` limits messages, and does not apply to the HTTP head.
        let client = test.accept_with(Options::new().max_input(2).layer(WebSocket::server()), MessageEcho);
        [request.as_bytes(), &encode_final_frame(TEXT, "hi")]
            .concat()
            .chunks(size)
            .for_each(|chunk| client.send(chunk));
        assert_eq!(client.read(), [ACCEPT_RESPONSE.as_bytes(), b"\x81\x02hi"].concat());
    }
}

#[test]
fn a_bad_request_gets_its_status_and_an_error_that_names_the_cause() {
    let replace_in_request = |from, to| REQUEST.replace(from, to);
    let cases = [
        (replace_in_request("GET", "POST"), "405", "method is not GET"),
        (replace_in_request("1.1", "1.0"), "400", "not HTTP/1.1"),
        (replace_in_request("/chat?room=1", "*"), "400", "not a path"),
        (replace_in_request("Host", "Guest"), "400", "one Host"),
        (replace_in_request("websocket", "websockets"), "426", "Upgrade: websocket"),
        (replace_in_request(": Upgrade", ": close"), "426", "Connection: Upgrade"),
        (replace_in_request("13", "8"), "426", "Version is not 13"),
        (replace_in_request("ZQ==", ""), "400", "Sec-WebSocket-Key"),
        (append_headers(REQUEST, "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ=="), "400", "Sec-WebSocket-Key"),
        (append_headers(REQUEST, "Content-Length: 5"), "400", "has a body"),
        (append_headers(REQUEST, "Transfer-Encoding: chunked"), "400", "has a body"),
        (append_headers(REQUEST, "no colon"), "400", "invalid HTTP"),
        ("\x16\x03\x01".into(), "400", "invalid HTTP"),
        (append_headers(REQUEST, &["A: b"; 100].join("\r\n")), "431", "100 headers"),
        ("\r\n".repeat(16 * 1024), "431", "32 KiB"),
        (format!("GET /{}", "a".repeat(32 * 1024)), "431", "32 KiB"),
    ];
    let test = TestLoop::new();
    for (request, status, cause) in cases {
        let client = accept_websocket(&test, WebSocket::server(), panic_on_open());
        client.send(request);
        let response = read_text(&client);
        assert!(response.starts_with(&format!("HTTP/1.1 {status} ")), "{cause}: {response}");
        assert_eq!(response.contains("Sec-WebSocket-Version: 13\r\n"), status == "426");
        assert_eq!(response.contains("Allow: GET\r\n"), status == "405");
        assert!(
            client.saw_eof() && get_close_message(&client).contains(cause),
            "{}",
            get_close_message(&client)
        );
    }
}

#[test]
fn stalled_or_truncated_handshake_does_not_call_on_open() {
    let test = TestLoop::new();
    for side in SIDES {
        let [slow, disconnected] =
            [(); 2].map(|()| accept_websocket(&test, side.websocket(), panic_on_open()));
        let partial_head = if side == TestedSide::Server { "GET / HT" } else { "HTTP/1.1 101" };
        slow.send(partial_head);
        disconnected.send(partial_head);
        disconnected.half_close();
        assert!(get_close_message(&disconnected).contains("handshake"));
        test.advance(Duration::from_secs(10));
        assert!(matches!(slow.close_reason(), Some(CloseReason::HandshakeTimeout)));
    }
}

#[test]
fn handler_reads_the_request_and_sets_the_subprotocol_and_headers() {
    let test = TestLoop::new();
    let handler = on_open(|conn| {
        let request = conn.websocket_request().unwrap();
        assert_eq!((request.path(), request.query()), ("/chat", Some("room=1")));
        assert_eq!((request.header("HOST"), request.header("origin")), (Some("server.example.com"), None));
        assert_eq!(request.protocols().collect::<Vec<_>>(), ["one", "two", "three"]);
        conn.websocket_respond(Response::accept().protocol("three").header("Set-Cookie", "a=b"));
        conn.write(b"!");
    });
    let client =
        accept_websocket(&test, WebSocket::server().protocols(["two"]).header("Server", "test"), handler);
    let offers = "Sec-WebSocket-Protocol: one, two\r\nSec-WebSocket-Protocol: three";
    let response =
        append_headers(ACCEPT_RESPONSE, "Sec-WebSocket-Protocol: three\r\nServer: test\r\nSet-Cookie: a=b");
    assert_eq!(client.ask(append_headers(REQUEST, offers)), [response.as_bytes(), b"\x82\x01!"].concat());
    client.id().with(|conn| {
        assert_eq!(conn.websocket_protocol().as_deref(), Some("three"));
        assert!(conn.websocket_request().is_none(), "the request was not dropped after on_open");
    });
}

#[test]
fn server_selects_its_first_offered_subprotocol_case_sensitively() {
    let test = TestLoop::new();
    for (offers, selected) in [("v1, v2", Some("v2")), ("v1, V2", Some("v1")), ("V1", None), ("v3", None)] {
        let handler = on_open(move |conn| assert_eq!(conn.websocket_protocol().as_deref(), selected));
        let client = accept_websocket(&test, WebSocket::server().protocols(["v2", "v1"]), handler);
        let line = |names| format!("Sec-WebSocket-Protocol: {names}");
        let expected =
            selected.map_or(ACCEPT_RESPONSE.into(), |name| append_headers(ACCEPT_RESPONSE, &line(name)));
        assert_eq!(client.ask(append_headers(REQUEST, &line(offers))), expected);
    }
}

#[test]
fn handler_cannot_select_a_subprotocol_offered_in_a_different_case() {
    let test = TestLoop::new();
    let handler = on_open(|conn| conn.websocket_respond(Response::accept().protocol("mqtt")));
    let client = accept_websocket(&test, WebSocket::server(), handler);
    assert!(
        client.ask(append_headers(REQUEST, "Sec-WebSocket-Protocol: MQTT")).starts_with(b"HTTP/1.1 500 ")
    );
    assert!(get_close_message(&client).contains("did not offer"), "{}", get_close_message(&client));
}

#[test]
fn a_client_refuses_a_subprotocol_that_it_offered_in_another_case() {
    let test = TestLoop::new();
    let server = accept_websocket(&test, WebSocket::client("a", "/").protocols(["mqtt"]), panic_on_open());
    server.send(append_headers(&generate_response(&test, &server.read()), "Sec-WebSocket-Protocol: MQTT"));
    assert!(get_close_message(&server).contains("not offered"), "{}", get_close_message(&server));
}

#[test]
fn refused_client_receives_only_the_response_and_its_messages_are_discarded() {
    struct RejectingHandler;

    impl Handler for RejectingHandler {
        fn on_open(&mut self, conn: &mut Conn<'_>) {
            conn.websocket_respond(Response::refuse(401).header("WWW-Authenticate", "Bearer"));
            assert!(!conn.write(b"secret") && !conn.websocket_ping());
        }

        fn on_data(&mut self, _: &mut Conn<'_>, _: &[u8]) -> usize {
            panic!("on_data was called for a refused client");
        }
    }

    let test = TestLoop::new();
    let client = accept_websocket(&test, WebSocket::server(), RejectingHandler);
    assert_eq!(
        client.ask([REQUEST.as_bytes(), &encode_final_frame(TEXT, "early")].concat()),
        "HTTP/1.1 401 Unauthorized\r\nConnection: close\r\nContent-Length: 0\r\nWWW-Authenticate: Bearer\r\n\r\n"
    );
    assert!(client.saw_eof() && matches!(client.close_reason(), Some(CloseReason::Local)));
}

#[test]
fn invalid_response_is_replaced_with_status_500() {
    let cases = [
        (Response::accept().header("X", "a\r\nSet-Cookie: evil"), "control character"),
        (Response::refuse(403).header("X: y\r\nZ", "evil"), "not a token"),
        (Response::accept().header("sec-websocket-EXTENSIONS", "evil"), "reserved for the handshake"),
        (Response::accept().protocol("evil"), "did not offer"),
        (Response::refuse(101), "200 to 599"),
    ];
    let test = TestLoop::new();
    for (response, cause) in cases {
        let handler = on_open(move |conn| conn.websocket_respond(response.clone()));
        let client = accept_websocket(&test, WebSocket::server(), handler);
        let expected = "HTTP/1.1 500 Internal Server Error\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";
        assert_eq!(client.ask(REQUEST), expected);
        assert!(get_close_message(&client).contains(cause), "{}", get_close_message(&client));
    }
}

#[test]
fn refusal_after_on_open_closes_with_policy_violation() {
    let test = TestLoop::new();
    let client = open_server(&test, MessageEcho);
    client.id().with(|conn| conn.websocket_respond(Response::refuse(403)));
    assert_eq!(parse_frames(&client.read()), [(CLOSE, encode_close_payload(1008, ""))]);
    assert!(get_close_message(&client).contains("in on_open"));
}

#[test]
fn client_sends_its_settings_and_a_random_key_and_exposes_the_response_headers() {
    let test = TestLoop::new();
    let websocket = WebSocket::client("[::1]:80", "/a?b").protocols(["x", "y"]).header("Origin", "null");
    let handler = on_open(|conn| {
        assert_eq!(conn.websocket_response_headers().unwrap()["set-cookie"], "a=b");
        assert_eq!(conn.websocket_protocol().as_deref(), Some("y"));
        conn.write_message("open");
    });
    let other = accept_websocket(&test, websocket.clone(), panic_on_open());
    let server = accept_websocket(&test, websocket, handler);
    let request = read_text(&server);
    assert!(request.starts_with("GET /a?b HTTP/1.1\r\nHost: [::1]:80\r\n"), "{request}");
    assert!(request.ends_with("Sec-WebSocket-Protocol: x, y\r\nOrigin: null\r\n\r\n"), "{request}");
    assert_ne!(request, read_text(&other));
    let response = append_headers(
        &generate_response(&test, request.as_bytes()),
        "Set-Cookie: a=b\r\nsec-websocket-protocol: y",
    );
    format!("HTTP/1.1 103 Early Hints\r\n\r\n{response}").bytes().for_each(|byte| server.send([byte]));
    assert_eq!(parse_frames(&server.read()), [(TEXT, b"open".to_vec())]);
}

#[test]
fn a_client_refuses_a_bad_response() {
    let cases = [
        ("websocket", "h2c", "Upgrade: websocket"),
        (": Upgrade", ": close", "Connection: Upgrade"),
        ("Accept: ", "Accept: A", "does not match Sec-WebSocket-Key"),
        ("\r\n\r\n", "\r\nSec-WebSocket-Extensions: permessage-deflate\r\n\r\n", "extension"),
        ("\r\n\r\n", "\r\nSec-WebSocket-Protocol: chat\r\n\r\n", "not offered"),
        ("\r\n\r\n", "\r\nSec-WebSocket-Protocol: a, b\r\n\r\n", "more than one"),
        ("HTTP", "SSH", "invalid HTTP"),
        ("Switching", &"a".repeat(32 * 1024), "32 KiB"),
    ];
    let test = TestLoop::new();
    for (from, to, cause) in cases {
        let server = accept_websocket(&test, TestedSide::Client.websocket(), panic_on_open());
        assert_eq!(server.ask(generate_response(&test, &server.read()).replace(from, to)), "");
        assert!(get_close_message(&server).contains(cause), "{}", get_close_message(&server));
    }
}

#[test]
fn client_close_reason_has_the_status_and_headers_of_a_refusal() {
    struct RefusalReporter(Sender<Refused>);

    impl Handler for RefusalReporter {
        fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
            let CloseReason::Protocol(error) = reason else { panic!("{reason}") };
            self.0.send(*error.downcast().unwrap()).unwrap();
        }
    }

    let test = TestLoop::new();
    let (sender, refusals) = mpsc::channel();
    accept_websocket(&test, TestedSide::Client.websocket(), RefusalReporter(sender))
        .send("HTTP/1.1 503 Busy\r\nRetry-After: 7\r\n\r\n");
    let refused = refusals.try_recv().unwrap();
    assert!(refused.status == 503 && refused.headers["retry-after"] == "7");
}

#[test]
fn invalid_settings_fail_the_connection_before_any_write() {
    let cases = [
        (WebSocket::client("a\r\nX: y", "/"), "host"),
        (WebSocket::client("ws://a", "/"), "host"),
        (WebSocket::client("a", "/ HTTP/1.1\r\n"), "path"),
        (WebSocket::client("a", "chat"), "path"),
        (WebSocket::client("a", "/#top"), "path"),
        (WebSocket::client("a", "/").protocols(["a, b"]), "not a token"),
        (WebSocket::client("a", "/").header("X", "\n"), "control character"),
        (WebSocket::server().header("Upgrade", "h2c"), "reserved for the handshake"),
    ];
    let test = TestLoop::new();
    for (websocket, cause) in cases {
        let peer = accept_websocket(&test, websocket, panic_on_open());
        assert_eq!(peer.read(), "");
        assert!(get_close_message(&peer).contains(cause), "{}", get_close_message(&peer));
    }
}
