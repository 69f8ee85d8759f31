//! A responsive peer never times out, and a dead peer always does.

use ringloop::{IdleKind, Options};

use super::client::*;
use super::handlers::*;
use crate::net::sockets::recorder::{Event::*, RecordingHandler};
use crate::support::*;

fn count_idle_events(recorder: &RecordingHandler) -> usize {
    recorder.events().iter().filter(|event| matches!(event, IdleTimeout(..))).count()
}

#[test]
fn a_slow_reader_under_backpressure_is_idle_only_once_it_stops_reading() {
    let cases = [("read", IdleKind::Read), ("all", IdleKind::All)];
    for_each_case(&cases, |network, kind| {
        let recorder = RecordingHandler::new();
        let client = network.connect_client_with(Options::new().idle(kind, SECOND), recorder.clone());
        client.stall();
        client.id().write(&vec![0; 2 * LARGE_LEN]);
        for _ in 0..20 {
            client.allow(KIB);
            network.advance(SECOND / 2);
        }
        assert_eq!(count_idle_events(&recorder), 0);
        network.advance(SECOND);
        assert_eq!(count_idle_events(&recorder), 1);
    });
}

#[test]
fn a_dead_peer_with_unread_input_and_queued_output_hits_write_timeout() {
    for_each_transport(|network| {
        let client = connect_served_client_with(network, Options::new().write_timeout(SECOND));
        client.stall();
        (0..5).for_each(|_| client.send("large\n"));
        network.advance(2 * SECOND);
        assert_eq!(
            (client.stream_state(), client.close_reason_name()),
            (StreamState::Reset, "write_timeout")
        );
    });
}

#[test]
fn a_pause_for_a_linked_connection_suspends_the_idle_timer_and_then_restarts_it() {
    for_each_transport(|network| {
        let recorder = RecordingHandler::new();
        let linked = network.connect_client(Echo);
        let client =
            network.connect_client_with(Options::new().idle(IdleKind::Read, SECOND), recorder.clone());
        linked.stall();
        linked.id().with(|conn| {
            conn.link(client.id());
            conn.write(&vec![0; LARGE_LEN]);
        });
        network.advance(10 * SECOND + SECOND / 2);
        linked.resume();
        network.advance(SECOND - MILLISECOND);
        assert_eq!(count_idle_events(&recorder), 0);
        network.advance(MILLISECOND);
        assert_eq!(count_idle_events(&recorder), 1);
    });
}

#[test]
fn a_peer_with_unread_input_is_not_idle_while_the_handler_pauses_reads() {
    for_each_transport(|network| {
        let recorder = RecordingHandler::new().on(Open, |conn| conn.pause_reading());
        let client =
            network.connect_client_with(Options::new().idle(IdleKind::Read, SECOND), recorder.clone());
        for _ in 0..20 {
            client.send("heartbeat");
            network.advance(SECOND / 2);
        }
        assert_eq!(count_idle_events(&recorder), 0);
    });
}

#[test]
fn a_slow_reader_triggers_neither_write_timeout_nor_close_timeout() {
    for_each_transport(|network| {
        let client =
            connect_served_client_with(network, Options::new().write_timeout(SECOND).close_timeout(SECOND));
        client.stall();
        client.send("large\n");
        for round in 0..40 {
            if round == 20 {
                client.id().with(|conn| conn.close());
            }
            client.allow(1);
            network.advance(SECOND * 9 / 10);
        }
        client.resume();
        assert_eq!((client.read().len(), client.stream_state()), (LARGE_LEN, StreamState::Finished));
    });
}

#[test]
fn a_connection_that_is_paused_or_has_a_pending_reply_detects_a_reset() {
    let cases = [("open", false), ("half-closed", true)];
    for request in ["defer\n", "hold\n", "work\n"] {
        for_each_case(&cases, |network, half_closes| {
            let client = connect_served_client(network);
            network.hold_blocking_work(true);
            client.send(request);
            if half_closes {
                client.half_close();
            }
            client.reset();
            assert_eq!((client.close_reason_name(), network.open_sockets()), ("io", 0));
        });
    }
}

#[test]
fn every_wait_for_a_dead_peer_times_out() {
    let cases: [(_, fn(&TestClient)); 6] = [
        ("a reset after input buffered during a pause", |client| {
            ["hold\n", "a\n", "b\n"].into_iter().for_each(|request| client.send(request));
            client.reset();
        }),
        ("a close that is never answered", |client| _ = client.id().with(|conn| conn.close())),
        ("a close with queued output", |client| {
            client.send("large\n");
            client.id().with(|conn| conn.close());
        }),
        ("a finish with queued output and a pending reply", |client| {
            client.send("defer\nlarge\n");
            client.id().with(|conn| conn.finish());
        }),
        ("a half-close with a small send queue", |client| {
            client.send("ping\n");
            client.half_close();
        }),
        ("a panic with queued output", |client| {
            client.send("large\n");
            client.id().with(|conn| conn.schedule(SECOND, |_: &mut RequestHandler, _| panic!("on purpose")));
        }),
    ];
    for_each_case(&cases, |network, set_up| {
        let client = connect_served_client(network);
        client.stall();
        set_up(&client);
        network.advance(40 * SECOND);
        assert_eq!((network.open_sockets(), network.handle().metrics().pending_timers), (0, 0));
        network.take_panics();
    });
}

#[test]
fn a_peer_that_keeps_sending_cannot_extend_a_close_or_a_handshake() {
    for_each_transport(|network| {
        let closed = connect_served_client(network);
        closed.id().with(|conn| conn.close());
        let handshaking = network.is_tls.then(|| network.connect_without_handshake(Options::new(), Echo));
        let hello = handshaking.as_ref().map(|client| client.encode(""));
        for second in 0..40 {
            closed.send("x");
            if let (Some(client), Some(hello)) = (&handshaking, &hello) {
                client.send_encoded(&hello[second..=second]);
            }
            network.advance(SECOND);
        }
        assert_eq!(network.open_sockets(), 0);
    });
}
