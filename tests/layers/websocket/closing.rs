//! The closing handshake.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use ringloop::{CloseReason, Message};

use super::*;

/// Sends each callback to a channel, and does not close on EOF.
struct CloseEventReporter(Sender<String>);

impl Handler for CloseEventReporter {
    fn on_message(&mut self, _: &mut Conn<'_>, message: Message<'_>) {
        self.0.send(message.as_text().unwrap().into()).unwrap();
    }

    fn on_eof(&mut self, conn: &mut Conn<'_>, _: &[u8]) {
        let frame = conn.websocket_peer_close().unwrap();
        self.0.send(format!("eof {} {}", frame.code, frame.reason)).unwrap();
    }

    fn on_close(&mut self, conn: &mut Conn<'_>, reason: CloseReason) {
        let code = conn.websocket_peer_close().map(|frame| frame.code);
        self.0.send(format!("{} {code:?}", reason.name())).ok();
    }
}

#[test]
fn peer_close_code_is_echoed_after_pending_replies() {
    let test = TestLoop::new();
    for (payload, reply) in
        [(encode_close_payload(4001, "bye"), encode_close_payload(4001, "")), (vec![], vec![])]
    {
        let client = open_server(&test, MessageEcho);
        let input = [
            encode_final_frame(TEXT, "last"),
            encode_final_frame(CLOSE, payload),
            encode_final_frame(TEXT, "late"),
            encode_final_frame(PING, ""),
        ];
        assert_eq!(parse_frames(&client.ask(input.concat())), [(TEXT, b"last".to_vec()), (CLOSE, reply)]);
        assert!(client.saw_eof() && matches!(client.close_reason(), Some(CloseReason::Peer)));
    }
}

#[test]
fn handler_can_read_the_peer_close_frame_and_still_write() {
    let test = TestLoop::new();
    let (sender, events) = mpsc::channel();
    let client = open_server(&test, CloseEventReporter(sender));
    assert_eq!(client.ask(encode_final_frame(CLOSE, encode_close_payload(1001, "away"))), "");
    client.id().with(|conn| {
        conn.write_message("wait");
        conn.websocket_close(4000, "done");
    });
    assert_eq!(
        parse_frames(&client.read()),
        [(TEXT, b"wait".to_vec()), (CLOSE, encode_close_payload(4000, "done"))]
    );
    assert_eq!(events.try_iter().collect::<Vec<_>>(), ["eof 1001 away", "peer Some(1001)"]);
}

#[test]
fn after_shutdown_write_messages_are_received_and_nothing_is_sent() {
    let test = TestLoop::new();
    let (sender, events) = mpsc::channel();
    let client = open_server(&test, CloseEventReporter(sender));
    client.id().with(|conn| conn.shutdown_write());
    assert_eq!(parse_frames(&client.read()), [(CLOSE, encode_close_payload(1000, ""))]);
    assert_eq!(client.id().with(|conn| conn.websocket_ping()), Some(false));
    assert_eq!(
        client.ask(
            [encode_final_frame(PING, ""), encode_final_frame(TEXT, "more"), encode_final_frame(CLOSE, "")]
                .concat()
        ),
        ""
    );
    assert_eq!(events.try_iter().take(2).collect::<Vec<_>>(), ["more", "eof 1005 "]);
}

#[test]
fn on_eof_is_not_called_without_a_close_frame_or_during_a_message() {
    let test = TestLoop::new();
    let first_fragment = TestedSide::Server.encode_frame(TEXT, "half");
    let closed = [first_fragment.clone(), encode_final_frame(CLOSE, encode_close_payload(1001, ""))].concat();
    for (input, expected_close) in
        [(vec![], "truncated None"), (first_fragment, "truncated None"), (closed, "protocol Some(1001)")]
    {
        let (sender, events) = mpsc::channel();
        let client = open_server(&test, CloseEventReporter(sender));
        client.send([encode_final_frame(TEXT, "whole"), input].concat());
        client.half_close();
        assert_eq!(events.try_iter().collect::<Vec<_>>(), ["whole", expected_close]);
    }
}

#[test]
fn close_code_depends_on_the_close_method() {
    let cases: [(fn(&mut Conn<'_>), _, _); 6] = [
        (|conn| conn.close(), encode_close_payload(1000, ""), "local"),
        (|conn| conn.close_with_error("secret"), encode_close_payload(1008, ""), "protocol"),
        (|conn| conn.websocket_close(4404, "gone"), encode_close_payload(4404, "gone"), "local"),
        (|conn| conn.websocket_close(1005, "ignored"), vec![], "local"),
        (|conn| conn.websocket_close(404, ""), encode_close_payload(1011, ""), "protocol"),
        (
            |conn| conn.websocket_close(1000, &"é".repeat(99)),
            encode_close_payload(1000, &"é".repeat(61)),
            "local",
        ),
    ];
    let test = TestLoop::new();
    for (close, payload, reason) in cases {
        let client = open_server(&test, MessageEcho);
        client.id().with(close);
        assert_eq!(parse_frames(&client.read()), [(CLOSE, payload)]);
        assert_eq!(client.close_reason().map(CloseReason::name), Some(reason));
    }
}

#[test]
fn shutdown_waits_for_a_partial_message_and_sends_going_away() {
    let test = TestLoop::new();
    let client = open_server(&test, MessageEcho);
    let message = encode_final_frame(TEXT, "slow");
    client.send(&message[..8]);
    test.shut_down();
    assert_eq!(
        parse_frames(&client.ask(&message[8..])),
        [(TEXT, b"slow".to_vec()), (CLOSE, encode_close_payload(1001, ""))]
    );
}

#[test]
fn a_panic_sends_no_close_frame() {
    let test = TestLoop::new().allow_panics();
    let client = open_server(&test, crate::support::on_data(|_, _| panic!("on purpose")));
    assert_eq!(client.ask(encode_final_frame(TEXT, "boom")), "");
    assert!(client.saw_reset());
}

#[test]
fn eof_waits_for_the_peers_close_frame_or_its_eof_or_the_close_timeout() {
    for side in SIDES {
        for trigger in ["frame", "eof", "timeout"] {
            let test = TestLoop::new();
            let peer = side.open(&test, Options::new(), MessageEcho);
            peer.id().with(|conn| conn.websocket_close(4000, ""));
            test.advance(Duration::from_secs(29));
            peer.send(side.encode_frame(FINAL | TEXT, "heartbeat"));
            assert_eq!(parse_frames(&peer.read()), [(CLOSE, encode_close_payload(4000, ""))]);
            assert!(!peer.saw_eof() && peer.close_reason().is_some());
            match trigger {
                "frame" => peer.send(side.encode_frame(FINAL | CLOSE, encode_close_payload(4000, ""))),
                "eof" => peer.half_close(),
                _ => test.advance(Duration::from_secs(5)),
            }
            assert!(peer.saw_eof() && !peer.saw_reset(), "{side:?} {trigger}");
        }
    }
}

#[test]
fn a_shutdown_closes_a_busy_connection_with_a_close_frame_and_no_reset() {
    let test = TestLoop::new();
    let client = open_server(&test, MessageEcho);
    client.send(encode_final_frame(TEXT, "first"));
    test.shut_down();
    client.send(
        [encode_final_frame(TEXT, "crossed"), encode_final_frame(CLOSE, encode_close_payload(1001, ""))]
            .concat(),
    );
    assert_eq!(
        parse_frames(&client.read()),
        [(TEXT, b"first".to_vec()), (CLOSE, encode_close_payload(1001, ""))]
    );
    assert!(client.saw_eof() && !client.saw_reset());
}
