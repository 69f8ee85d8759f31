//! FIN and `close_notify` mean that the writer closed deliberately. Every failure ends in a reset.

use std::thread;

use ringloop::{Broadcast, BroadcastOptions, Conn, Handler, Options};

use super::client::StreamState::*;
use super::client::*;
use super::handlers::*;
use crate::support::*;

type ConnAction = fn(&mut Conn<'_>);

/// In `on_data`, writes `partial` and then runs the action.
struct PartialReplier(ConnAction);

impl Handler for PartialReplier {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        conn.write(b"partial");
        self.0(conn);
        data.len()
    }
}

fn raise_panic<T>(_: &mut PartialReplier, _: &mut Conn<'_>, _: T) {
    panic!("on purpose")
}

#[test]
fn a_panic_delivers_what_was_written_and_then_resets() {
    let cases: [(_, ConnAction); 10] = [
        ("in the callback", |_| panic!("on purpose")),
        ("after a flush", |conn| {
            conn.flush();
            panic!("on purpose")
        }),
        ("after a close", |conn| {
            conn.close();
            panic!("on purpose")
        }),
        ("after a half-close", |conn| {
            conn.shutdown_write();
            panic!("on purpose")
        }),
        ("after a finish", |conn| {
            conn.finish();
            panic!("on purpose")
        }),
        ("in a timer", |conn| _ = conn.schedule(SECOND, |this, conn| raise_panic(this, conn, ()))),
        ("in a reply's closure", |conn| conn.defer(raise_panic).send(())),
        ("in the closure after blocking work", |conn| conn.spawn_blocking(|| (), raise_panic).unwrap()),
        ("in blocking work", |conn| {
            conn.spawn_blocking(|| panic!("on purpose"), |_: &mut PartialReplier, _, ()| {}).unwrap();
            conn.finish();
        }),
        ("in a thread that streams", |conn| {
            let handle = conn.handle();
            let stream = move || assert!(handle.wait_writable(HOUR).is_err(), "on purpose");
            thread::spawn(stream).join().unwrap_err();
        }),
    ];
    for is_stalled in [false, true] {
        for_each_case(&cases, |network, action| {
            let client = network.connect_client(PartialReplier(action));
            if is_stalled {
                client.stall();
            }
            client.send("?");
            network.advance(SECOND);
            client.resume();
            network.advance(SECOND);
            client.assert_received("partial", Reset);
            assert_eq!((client.close_reason_name(), network.open_sockets()), ("panic", 0));
            network.take_panics();
        });
    }
}

#[test]
fn a_panic_in_a_thread_with_a_pending_reply_resets_in_every_state() {
    type ClientAction = fn(&TestNetwork, &TestClient);
    let cases: [(_, ClientAction); 4] = [
        ("open", |_, _| {}),
        ("with more input", |_, client| client.send("mo")),
        ("half-closed", |_, client| client.half_close()),
        ("draining", |network, _| network.shut_down()),
    ];
    for request in ["defer\n", "hold\n"] {
        for_each_case(&cases, |network, action| {
            let client = connect_served_client(network);
            client.send(request);
            action(network, &client);
            drop_replies_in_panic(network);
            assert_eq!((client.stream_state(), client.close_reason_name()), (Reset, "panic"));
        });
    }
}

#[test]
fn a_task_that_panics_in_the_middle_of_a_reply_resets_its_connection() {
    for_each_transport(|network| {
        let client = connect_served_client(network);
        let id = client.id();
        let reply = |conn: &mut Conn<'_>| assert!(!conn.write(b"partial"), "on purpose");
        network.handle().execute(move || _ = id.with(reply)).unwrap();
        network.advance(SECOND);
        client.assert_received("partial", Reset);
        assert_eq!(network.take_panics(), ["on purpose"]);
    });
}

#[cfg(feature = "tls")]
#[test]
fn a_forged_record_closes_a_connection_that_has_a_pending_handle_write() {
    for_each_transport(|network| {
        if network.is_tls {
            let client = connect_served_client(network);
            let handle = client.id().with(|conn| conn.handle()).unwrap();
            let forged = [&[23, 3, 3, 0, 32][..], &[0; 32]].concat();
            network.together(|| {
                client.send_encoded(&forged);
                handle.write(b"tick");
            });
            network.advance(HOUR);
            assert_eq!((client.close_reason_name(), network.open_sockets()), ("protocol", 0));
        }
    });
}

#[test]
fn a_local_or_protocol_close_delivers_the_send_queue_and_ends_in_fin() {
    type TriggerClose = fn(&TestClient);
    let cases: [(_, (TriggerClose, _)); 4] = [
        ("close", (|client| _ = client.id().with(|conn| conn.close()), "local")),
        ("an error", (|client| _ = client.id().with(|conn| conn.close_with_error("no")), "protocol")),
        ("a long frame", (|client| client.send([b'x'; 200]), "frame_limit")),
        ("a large need", (|client| _ = client.id().with(|conn| conn.need(usize::MAX)), "input_limit")),
    ];
    for shuts_down in [false, true] {
        for_each_case(&cases, |network, (trigger_close, reason)| {
            let client = connect_served_client_with(network, Options::new().pause_above(usize::MAX));
            client.stall();
            client.send("large\n");
            trigger_close(&client);
            if shuts_down {
                network.shut_down();
            }
            client.send("the upload goes on\n");
            assert_eq!(network.read_slowly(&client, 50 * KIB).len(), LARGE_LEN);
            assert_eq!((client.stream_state(), client.close_reason_name()), (Finished, reason));
        });
    }
}

#[test]
fn dropped_output_ends_in_a_reset() {
    fn update_options(conn: &mut Conn<'_>, change: fn(Options) -> Options) {
        conn.set_options(change(conn.options())).unwrap();
    }

    let cases: [(_, (ConnAction, _)); 6] = [
        ("abort", (|conn| conn.abort(), "aborted")),
        (
            "abort after a close",
            (
                |conn| {
                    conn.close();
                    conn.abort();
                },
                "aborted",
            ),
        ),
        ("abort by a handle", (|conn| conn.handle().abort(), "aborted")),
        (
            "write timeout",
            (|conn| update_options(conn, |options| options.write_timeout(SECOND)), "write_timeout"),
        ),
        ("close timeout", (|conn| conn.close(), "close_timeout")),
        ("slow subscriber", (|conn| overflow_subscriber(conn), "slow_subscriber")),
    ];
    fn overflow_subscriber(conn: &mut Conn<'_>) {
        let broadcast = Broadcast::with_options(BroadcastOptions::new().max_backlog(KIB));
        broadcast.subscribe(conn);
        (0..3).for_each(|_| _ = broadcast.publish(vec![0; LARGE_LEN]).unwrap());
    }
    for_each_case(&cases, |network, (action, reason)| {
        let client = connect_served_client(network);
        client.stall();
        client.send("large\n");
        client.with_handler(|_: &mut RequestHandler, conn| action(conn));
        network.advance(35 * SECOND);
        client.resume();
        assert_eq!(
            (client.stream_state(), client.close_reason_name(), network.open_sockets()),
            (Reset, reason, 0)
        );
    });
}

#[test]
fn a_relay_forwards_a_reset_or_a_tls_truncation_as_a_reset() {
    for_each_transport(|network| {
        let (client, upstream) = open_relay(network);
        upstream.reset();
        assert_eq!(client.stream_state(), Reset);

        let (client, upstream) = open_relay(network);
        if network.is_tls {
            // With no `close_notify`.
            (*client).half_close();
        } else {
            client.reset();
        }
        assert!(upstream.saw_reset() && !upstream.saw_eof());
    });
}

#[test]
fn eof_inside_a_request_is_reported_and_resets_after_the_earlier_replies() {
    for_each_transport(|network| {
        let client = connect_served_client(network);
        client.send("whole\ndefer\nhal");
        client.half_close();
        client.assert_received("whole\n", Open);
        send_replies(network);
        client.assert_received("done\n", Reset);
        assert_eq!(client.close_reason_name(), "truncated");
    });
}

#[test]
fn a_reply_whose_handler_has_been_replaced_resets() {
    for_each_transport(|network| {
        let client = connect_served_client(network);
        client.send("defer\n");
        client.id().with(|conn| conn.set_handler(Echo));
        send_replies(network);
        assert_eq!((client.stream_state(), client.close_reason_name()), (Reset, "reply_dropped"));
    });
}
