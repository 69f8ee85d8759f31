//! A graceful shutdown completes the request in progress, accepts no new ones, and sends FIN only on an idle
//! connection.

use ringloop::{Broadcast, Conn, ConnId, Handler, Options, local};

use super::client::StreamState::*;
use super::client::*;
use super::handlers::*;
use crate::support::*;

const SOURCES: [(&str, ChunkSource); 3] =
    [("copied", ChunkSource::Copied), ("shared", ChunkSource::Shared), ("loaded", ChunkSource::BlockingPool)];

#[test]
fn a_download_completes_despite_a_shutdown_or_a_client_half_close() {
    for (shuts_down, half_closes) in [(true, false), (false, true), (true, true)] {
        for_each_case(&SOURCES, |network, source| {
            let client = network.connect_client(ChunkedDownload::new(source));
            client.stall();
            client.send("get");
            if half_closes {
                client.half_close();
            }
            if shuts_down {
                network.shut_down();
            }
            network.advance(5 * SECOND);
            assert!(network.read_slowly(&client, 50 * KIB) == ChunkedDownload::contents());
            assert_eq!(client.stream_state(), Finished);
        });
    }
}

#[test]
fn a_download_to_a_fast_client_completes_if_a_shutdown_coincides_with_its_request() {
    for_each_case(&SOURCES, |network, source| {
        let client = network.connect_client(ChunkedDownload::new(source));
        network.together(|| {
            client.send("get");
            client.half_close();
            network.shut_down();
        });
        assert!(client.read() == ChunkedDownload::contents());
        assert_eq!(client.stream_state(), Finished);
    });
}

#[test]
fn an_idle_connection_gets_eof_immediately_and_does_not_delay_termination() {
    for_each_transport(|network| {
        let idle = connect_served_client(network);
        network.advance(SILENCE_PERIOD);
        let recent = connect_served_client(network);
        network.shut_down();
        idle.assert_received("", Finished);
        assert_eq!((idle.close_reason_name(), recent.stream_state()), ("shutdown", Open));
        network.advance(SILENCE_PERIOD);
        recent.assert_received("", Finished);
        network.advance(10 * MILLISECOND);
        assert!(network.has_terminated());
        idle.assert_received("", Finished);
    });
}

#[test]
fn a_transfer_that_ends_within_the_grace_period_is_served_completely() {
    for_each_transport(|network| {
        let client = connect_served_client(network);
        network.shut_down();
        for _ in 0..9 {
            network.advance(SILENCE_PERIOD / 2);
            client.send("piece\n");
        }
        network.advance(SILENCE_PERIOD);
        client.assert_received(&"piece\n".repeat(9), Finished);
    });
}

#[test]
fn a_client_that_never_stops_sending_gets_complete_replies_and_then_a_reset() {
    // In the second case, no read ends on a request boundary.
    let cases = [("whole", ("", "ping\n")), ("straddling", ("pi", "ng\npi"))];
    for_each_case(&cases, |network, (first, repeated)| {
        let client = connect_served_client(network);
        client.send(first);
        network.shut_down();
        while client.stream_state() == Open {
            assert!(network.elapsed() < GRACE_PERIOD + SILENCE_PERIOD);
            client.send(repeated.repeat(10));
            network.advance(10 * MILLISECOND);
        }
        assert_eq!((client.read_text().replace("ping\n", "").as_str(), client.stream_state()), ("", Reset));
    });
}

#[test]
fn an_upload_that_has_had_no_reply_is_read_to_its_end() {
    for_each_transport(|network| {
        let client =
            network.connect_client(on_data(|conn, data| _ = data.ends_with(b".") && conn.write(b"stored")));
        network.shut_down();
        for _ in 0..10 {
            client.send("piece");
            network.advance(GRACE_PERIOD - MILLISECOND);
        }
        client.send(".");
        network.advance(SILENCE_PERIOD);
        client.assert_received("stored", Finished);
    });
}

#[test]
fn input_discarded_while_the_send_queue_drains_turns_eof_into_a_reset() {
    for_each_case(&[("silent", Finished), ("sending", Reset)], |network, expected| {
        let client = connect_served_client(network);
        client.stall();
        client.send("small\n");
        network.shut_down();
        network.advance(SECOND);
        if expected == Reset {
            client.send("discarded\n");
        }
        client.resume();
        network.advance(SECOND);
        // With TLS, `close_notify` was encoded together with the reply, so `stream_state` cannot be used.
        assert_eq!((client.read_text().as_str(), client.saw_reset()), ("small\n", expected == Reset));
        assert_eq!(client.saw_eof(), expected == Finished);
    });
}

#[test]
fn an_output_guard_keeps_the_connection_open_until_any_thread_drops_it() {
    for_each_case(&[("EOF", true), ("shutdown", false)], |network, half_closes| {
        let client = connect_served_client(network);
        let guard = client.with_handler(|_: &mut RequestHandler, conn| conn.output_guard());
        if half_closes {
            client.half_close()
        } else {
            network.shut_down()
        }
        network.advance(SHUTDOWN_TIMEOUT - SECOND);
        assert!(client.id().write(b"late"));
        std::thread::spawn(move || drop(guard)).join().unwrap();
        network.settle();
        client.assert_received("late", Finished);
    });
}

#[test]
fn calling_is_writable_on_a_handle_does_not_delay_a_drain() {
    for_each_transport(|network| {
        let client = connect_served_client(network);
        let handle = client.with_handler(|_: &mut RequestHandler, conn| conn.handle());
        client.stall();
        client.send("large\n");
        assert!(!handle.is_writable());
        client.half_close();
        client.resume();
        assert_eq!((client.read().len(), client.stream_state()), (LARGE_LEN, Finished));
    });
}

#[test]
fn a_partly_read_request_is_finished() {
    let cases = [
        ("half a line", ("pi", "ng\n", "ping\n")),
        ("a line and a half", ("one\ntw", "o\n", "one\ntwo\n")),
        ("a head", ("body\n", "1234", "1234\n")),
        ("half a head", ("bo", "dy\n1234", "1234\n")),
        ("half a body", ("body\n12", "34", "1234\n")),
    ];
    for_each_case(&cases, |network, (before, after, replies)| {
        let client = connect_served_client(network);
        client.send(before);
        network.shut_down();
        for byte in after.bytes() {
            network.advance(SECOND);
            assert_eq!(client.stream_state(), Open);
            client.send([byte]);
        }
        network.advance(SILENCE_PERIOD);
        client.assert_received(replies, Finished);
    });
}

#[test]
fn a_request_is_finished_at_whichever_wire_offset_the_shutdown_begins() {
    for split_index in [1, 4, 5, 6, 10] {
        for_each_transport(|network| {
            let client = connect_served_client(network);
            let wire = client.encode("one request\n");
            client.send_encoded(&wire[..split_index]);
            network.shut_down();
            network.advance(SECOND);
            client.send_encoded(&wire[split_index..]);
            network.advance(SILENCE_PERIOD);
            client.assert_received("one request\n", Finished);
        });
    }
}

#[test]
fn requests_buffered_during_a_pause_are_served() {
    // In the second case, the second send stops socket reads, so the third stays in the socket.
    let cases: [(_, &[&str]); 2] = [("read", &["hold\na\nb\n"]), ("unread", &["hold\n", "a\n", "b\n"])];
    for_each_case(&cases, |network, sends| {
        let client = connect_served_client(network);
        sends.iter().for_each(|requests| client.send(requests));
        network.shut_down();
        network.advance(5 * SECOND);
        client.assert_received("", Open);
        send_replies(network);
        network.advance(SILENCE_PERIOD);
        client.assert_received("done\na\nb\n", Finished);
    });
}

#[test]
fn an_earlier_reply_does_not_hide_the_request_in_progress() {
    let cases = [("a pause", ("fast\npause\n", "")), ("half a body", ("fast\nbody\n12", "34"))];
    for_each_case(&cases, |network, (before, after)| {
        let client = connect_served_client(network);
        client.send(before);
        network.shut_down();
        network.advance(SECOND);
        client.assert_received("fast\n", Open);
        client.send(after);
        client.id().with(|conn| conn.resume_reading());
        network.advance(SECOND);
        assert_eq!(client.stream_state(), Finished);
    });
}

#[test]
fn requests_that_wait_behind_a_large_reply_are_served() {
    for_each_transport(|network| {
        let client = connect_served_client(network);
        client.stall();
        ["large\n", "large\n", "last\n"].into_iter().for_each(|request| client.send(request));
        network.shut_down();
        network.advance(5 * SECOND);
        let replies = network.read_slowly(&client, 50 * KIB);
        assert_eq!((replies.len(), client.stream_state()), (2 * LARGE_LEN + 5, Finished));
    });
}

#[test]
fn a_pending_reply_is_sent_before_eof() {
    let cases = [("deferred", "defer\n"), ("paused for", "hold\n"), ("blocking", "work\n")];
    for (shuts_down, half_closes) in [(true, false), (false, true), (true, true)] {
        for_each_case(&cases, |network, request| {
            let client = connect_served_client(network);
            network.hold_blocking_work(true);
            client.send(request);
            if half_closes {
                client.half_close();
            }
            if shuts_down {
                network.shut_down();
            }
            network.advance(SHUTDOWN_TIMEOUT - SECOND);
            client.assert_received("", Open);
            network.hold_blocking_work(false);
            send_replies(network);
            client.assert_received("done\n", Finished);
        });
    }
}

#[test]
fn a_request_may_use_an_outbound_connection_opened_before_or_during_the_drain() {
    /// Pauses until the database has answered its line.
    struct Frontend(Option<ConnId>);

    impl Handler for Frontend {
        fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
            let mut frames = LINES.frames(data);
            while let Some(line) = frames.next(conn) {
                conn.pause_reading();
                assert!(self.0.unwrap_or_else(|| connect_database(conn.id())).write(line));
            }
            frames.consumed()
        }
    }

    fn connect_database(frontend: ConnId) -> ConnId {
        let forward_reply = move |_: &mut Conn<'_>, data: &[u8]| {
            frontend.with(|frontend| {
                frontend.write(data);
                frontend.resume_reading();
            });
        };
        local::connect("database.test:1", on_data(forward_reply)).unwrap()
    }

    for_each_case(&[("pooled", true), ("connected on demand", false)], |network, is_pooled| {
        let client = network.connect_client(Frontend(None));
        if is_pooled {
            client
                .with_handler(|frontend: &mut Frontend, conn| frontend.0 = Some(connect_database(conn.id())));
        }
        client.send("que");
        network.shut_down();
        network.advance(2 * SECOND);
        client.send("ry\n");
        let database = network.dialled("database.test:1");
        database.accept();
        network.advance(2 * SECOND);
        assert!(database.read() == "query" && !database.saw_eof());
        database.send("!");
        network.advance(2 * SILENCE_PERIOD);
        client.assert_received("!", Finished);
        assert!(database.saw_eof() && network.has_terminated());
    });
}

#[test]
fn a_client_has_500_ms_from_its_accept_to_start_its_first_request() {
    for_each_transport(|network| {
        let old = network.connect_client(RequestHandler::default());
        network.advance(SECOND / 2);
        let [sending, silent] = [(); 2].map(|()| network.connect_client(RequestHandler::default()));
        network.advance(300 * MILLISECOND);
        network.shut_down();
        old.assert_received("", Finished);
        network.advance(199 * MILLISECOND);
        silent.assert_received("", Open);
        sending.send("fir");
        network.advance(MILLISECOND);
        silent.assert_received("", Finished);
        network.advance(SECOND);
        sending.send("st\n");
        network.advance(SILENCE_PERIOD);
        sending.assert_received("first\n", Finished);
    });
}

#[test]
fn a_handshake_in_progress_is_finished_and_its_first_request_served() {
    for_each_case(&[("before the hello", 0), ("after the hello", 1)], |network, steps| {
        let client = network.connect_without_handshake(Options::new(), RequestHandler::default());
        (0..steps).for_each(|_| _ = client.handshake_step());
        network.shut_down();
        network.advance(SECOND / 10);
        while client.handshake_step() {
            network.advance(SECOND / 10);
        }
        client.send("first\n");
        network.advance(SILENCE_PERIOD);
        client.assert_received("first\n", Finished);
    });
}

#[test]
fn a_stalled_handshake_does_not_delay_termination() {
    for_each_transport(|network| {
        let client = network.connect_without_handshake(Options::new(), RequestHandler::default());
        client.handshake_step();
        network.shut_down();
        network.advance(SECOND);
        assert!(network.has_terminated() && client.close_reason_name() == "shutdown");
    });
}

#[test]
fn a_relay_runs_until_one_side_ends() {
    for_each_case(&[("the client", true), ("the upstream", false)], |network, client_ends_first| {
        let (client, upstream) = open_relay(network);
        network.shut_down();
        for _ in 0..3 {
            network.advance(2 * SECOND);
            client.send("up");
            upstream.send("down");
            assert!(upstream.read() == "up" && client.read_text() == "down");
        }
        if client_ends_first {
            client.half_close();
            network.advance(SECOND);
            assert!(upstream.saw_eof());
        }
        client.stall();
        upstream.send(ChunkedDownload::contents());
        upstream.half_close();
        assert!(network.read_slowly(&client, 50 * KIB) == ChunkedDownload::contents());
        network.advance(SECOND);
        assert!(network.has_terminated() && upstream.saw_eof() && !upstream.saw_reset());
        assert_eq!(client.stream_state(), Finished);
    });
}

#[test]
fn a_relay_sends_no_eof_upstream_before_its_client_does() {
    for_each_transport(|network| {
        let (client, upstream) = open_relay(network);
        upstream.half_close();
        upstream.stall();
        ChunkedDownload::contents().chunks(100 * KIB).for_each(|chunk| client.send(chunk));
        network.shut_down();
        network.advance(3 * SECOND);
        upstream.resume();
        client.half_close();
        assert!(upstream.read() == ChunkedDownload::contents() && upstream.saw_eof());
    });
}

#[test]
fn broadcasts_and_handle_writes_from_before_the_shutdown_are_delivered() {
    for_each_transport(|network| {
        let client = connect_served_client(network);
        let broadcast = Broadcast::new();
        network.advance(SILENCE_PERIOD);
        let handle = client.with_handler(|_: &mut RequestHandler, conn| {
            broadcast.subscribe(conn);
            conn.handle()
        });
        network.together(|| {
            assert!(handle.write(b"written, "));
            (0..1000).for_each(|_| assert_eq!(broadcast.publish("x").unwrap(), 1));
            network.shut_down();
        });
        client.assert_received(&format!("written, {}", "x".repeat(1000)), Finished);
        assert!(!handle.write(b"refused") && broadcast.subscribers() == 0);
    });
}

#[test]
fn a_busy_connection_is_reset_at_the_shutdown_timeout_and_by_shutdown_now() {
    fn send_while_stalled(network: &TestNetwork, request: &str) -> TestClient {
        let client = connect_served_client(network);
        client.stall();
        client.send(request);
        client
    }

    type StartClient = fn(&TestNetwork) -> TestClient;
    let cases: [(_, StartClient); 10] = [
        ("half a line", |network| send_while_stalled(network, "pi")),
        ("a head", |network| send_while_stalled(network, "body\n")),
        ("a pending reply", |network| send_while_stalled(network, "defer\n")),
        ("a pause", |network| send_while_stalled(network, "hold\nping\n")),
        ("a small send queue", |network| send_while_stalled(network, "ping\n")),
        ("a large send queue", |network| send_while_stalled(network, "large\n")),
        ("a byte on the wire", |network| {
            let client = connect_served_client(network);
            client.send_encoded(&client.encode("ping\n")[..1]);
            client
        }),
        ("a download", |network| {
            let client = network.connect_client(ChunkedDownload::new(ChunkSource::Shared));
            client.stall();
            client.send("get");
            client
        }),
        ("a download that waits for the pool", |network| {
            let client = network.connect_client(ChunkedDownload::new(ChunkSource::BlockingPool));
            network.hold_blocking_work(true);
            client.send("get");
            client
        }),
        ("a relay", |network| open_relay(network).0),
    ];
    for_each_case(&cases, |network, start| {
        let client = start(network);
        network.shut_down();
        network.advance(SHUTDOWN_TIMEOUT - MILLISECOND);
        assert_eq!(client.stream_state(), Open);
        network.advance(MILLISECOND);
        assert_eq!((client.stream_state(), client.close_reason_name()), (Reset, "shutdown"));
        assert!(network.has_terminated());
    });
    for_each_case(&cases, |network, start| {
        let idle = connect_served_client(network);
        let client = start(network);
        network.handle().shutdown_now();
        network.settle();
        assert_eq!(client.stream_state(), Reset);
        // A scrambled socket may not accept `close_notify`, and `shutdown_now` does not wait for writability.
        assert!(idle.stream_state() == Finished || (network.is_tls && network.is_scrambled));
    });
}

#[test]
fn the_shutdown_timeout_resets_both_sides_of_a_relay() {
    for_each_case(&[("open", false), ("half-closed", true)], |network, upstream_has_ended| {
        let (client, upstream) = open_relay(network);
        if upstream_has_ended {
            upstream.half_close();
        }
        network.shut_down();
        while !network.has_terminated() {
            client.send("more");
            network.advance(SECOND / 10);
        }
        assert_eq!(network.elapsed(), SHUTDOWN_TIMEOUT);
        assert!(upstream.saw_reset() && !upstream.saw_eof() && client.saw_reset());
    });
}

#[test]
fn a_shutdown_logs_one_warning_with_the_aborted_counts_and_otherwise_none() {
    static WARNINGS: LogRecorder = LogRecorder::containing("");
    run_in_child(|| {
        WARNINGS.listen(log::LevelFilter::Warn);
        for_each_transport(|network| {
            let _idle = connect_served_client(network);
            let _silent = network.connect_client(RequestHandler::default());
            network.shut_down();
            network.advance(SHUTDOWN_TIMEOUT);
            assert_eq!(WARNINGS.take(), [""; 0]);
        });
        for_each_transport(|network| {
            let clients = [(); 4].map(|()| connect_served_client(network));
            network.hold_blocking_work(true);
            for (client, request) in clients.iter().zip(["large\n", "pi", "work\n"]) {
                client.stall();
                client.send(request);
            }
            let unsent = network.handle().metrics().queued_output;
            network.shut_down();
            network.advance(SHUTDOWN_TIMEOUT);
            let warnings = WARNINGS.take();
            let counts = format!("aborted 3 connections, {unsent} unsent bytes and 1 blocking jobs");
            assert!(matches!(&warnings[..], [warning] if warning.contains(&counts)), "{warnings:?}");
        });
        for_each_transport(|network| {
            let timed_out = connect_served_client_with(network, Options::new().write_timeout(SECOND));
            timed_out.stall();
            timed_out.send("large\n");
            network.shut_down();
            network.advance(SHUTDOWN_TIMEOUT);
            let warnings = WARNINGS.take();
            assert!(
                matches!(&warnings[..], [warning] if warning.contains("aborted 1 connections")),
                "{warnings:?}"
            );
        });
    });
}
