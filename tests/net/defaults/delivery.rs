//! Received input is delivered, frame boundaries are preserved, and API misuse is reported at the call.

use ringloop::{Conn, Framing, Handler, Options, local};

use super::client::*;
use super::handlers::*;
use crate::net::sockets::recorder::{Event::*, RecordingHandler};
use crate::support::*;

#[test]
fn input_that_arrived_before_a_reset_is_delivered_before_the_error() {
    type ClientAction = fn(&TestNetwork, &TestClient);
    let cases: [(_, ClientAction); 6] = [
        ("a read detects it", |_, _| {}),
        ("a write detects it", |_, client| _ = client.id().write(b"x")),
        ("a flush detects it", |_, client| {
            client.id().with(|conn| {
                conn.write(b"x");
                conn.flush();
            });
        }),
        ("a large write detects it", |_, client| _ = client.id().write(&vec![0; LARGE_LEN])),
        ("a handle's write detects it", |_, client| _ = client.id().with(|conn| conn.handle().write(b"x"))),
        ("at a shutdown", |network, client| {
            network.shut_down();
            client.id().write(b"x");
        }),
    ];
    for has_queued_output in [false, true] {
        for_each_case(&cases, |network, action| {
            let recorder = RecordingHandler::echo();
            let input = random_bytes(1, LARGE_LEN);
            let client = network.connect_client(recorder.clone());
            if has_queued_output {
                client.stall();
                client.id().write(&vec![0; LARGE_LEN]);
            }
            network.together(|| {
                client.send(&input);
                client.reset();
                action(network, &client);
            });
            assert!(recorder.consumed() == input, "{} bytes were delivered", recorder.consumed().len());
            assert_eq!((recorder.count(Eof), client.close_reason_name()), (0, "io"));
        });
    }
}

#[test]
fn input_buffered_during_a_pause_is_delivered_although_a_write_has_failed() {
    for_each_transport(|network| {
        let recorder = RecordingHandler::new().on(Open, |conn| conn.pause_reading());
        let client = network.connect_client(recorder.clone());
        ["one ", "two ", "three"].into_iter().for_each(|chunk| client.send(chunk));
        client.reset();
        client.id().write(b"x");
        network.advance(10 * SECOND);
        assert!(!client.id().write(b"refused"));
        recorder.with(|conn| conn.resume_reading());
        network.settle();
        assert_eq!(recorder.consumed(), b"one two three");
        assert_eq!(recorder.events(), [Open, Data, Closed("io")]);
    });
}

#[test]
fn a_linked_connection_delivers_all_input_received_before_its_reset() {
    for_each_transport(|network| {
        let recorder = RecordingHandler::new();
        let input = random_bytes(1, LARGE_LEN);
        let source = network.connect_client(recorder.clone());
        let linked = network.connect_client(Echo);
        linked.stall();
        linked.id().with(|conn| {
            conn.link(source.id());
            conn.write(&input);
        });
        input.chunks(50 * KIB).for_each(|chunk| source.send(chunk));
        source.reset();
        network.advance(10 * SECOND);
        assert_eq!(recorder.events(), [Open]);
        linked.resume();
        assert!(recorder.consumed() == input && source.close_reason_name() == "io");
    });
}

#[test]
fn input_that_arrives_with_a_shutdown_is_delivered() {
    for_each_transport(|network| {
        let client = connect_served_client(network);
        let requests = "one of many requests\n".repeat(10_000);
        network.together(|| {
            client.send(&requests);
            network.shut_down();
        });
        network.advance(SILENCE_PERIOD);
        assert!(client.read_text() == requests && client.stream_state() == StreamState::Finished);
    });
}

#[test]
fn a_nested_framing_does_not_change_the_outer_frame_boundaries() {
    struct NestedFraming(Framing);

    impl Handler for NestedFraming {
        fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
            let mut lines = LINES.frames(data);
            while let Some(line) = lines.next(conn) {
                let mut fields = self.0.frames(line);
                while fields.next(conn).is_some() {}
                conn.write(&[b"[", line, b"]"].concat());
            }
            lines.consumed()
        }
    }

    let cases = [
        ("delimited", Framing::delimited(b",", 100)),
        ("lines", LINES),
        ("fixed", Framing::fixed(50)),
        ("prefixed", Framing::length_prefixed(1, 255)),
    ];
    for_each_case(&cases, |network, inner| {
        let input = "a,hello\nb\n\nc,d\n";
        let client = network.connect_client(NestedFraming(inner));
        for split_index in 0..input.len() {
            client.send(&input[..split_index]);
            assert_eq!(client.ask(&input[split_index..]), "[a,hello][b][][c,d]", "split at {split_index}");
        }
    });
}

#[test]
fn a_nested_framing_on_the_last_frame_does_not_delay_the_next() {
    struct FixedRecords;

    impl Handler for FixedRecords {
        fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
            let mut records = Framing::fixed(4).frames(data);
            while let Some(record) = records.next(conn) {
                assert!(Framing::fixed(50).frames(record).next(conn).is_none());
                conn.write(record);
            }
            records.consumed()
        }
    }

    for_each_transport(|network| {
        let client = network.connect_client(FixedRecords);
        ["1234", "5678"].into_iter().for_each(|record| assert_eq!(client.ask(record), record));
    });
}

#[test]
fn a_closure_for_another_handler_type_panics_at_the_call() {
    struct Inner;

    impl Handler for Inner {
        fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
            data.len()
        }
    }

    let cases: [(_, fn(&mut Conn<'_>)); 4] = [
        ("schedule", |conn| _ = conn.schedule(HOUR, |_: &mut Inner, _| {})),
        ("schedule_repeating", |conn| _ = conn.schedule_repeating(HOUR, |_: &mut Inner, _| {})),
        ("defer", |conn| std::mem::forget(conn.defer(|_: &mut Inner, _, ()| {}))),
        ("spawn_blocking", |conn| _ = conn.spawn_blocking(|| (), |_: &mut Inner, _, ()| {})),
    ];
    for_each_case(&cases, |network, call| {
        network.hold_blocking_work(true);
        let client = network.connect_client(RecordingHandler::new().on(Open, call));
        assert_eq!((client.stream_state(), client.close_reason_name()), (StreamState::Reset, "panic"));
        let panics = network.take_panics();
        assert!(
            matches!(&panics[..], [text] if text.contains("Inner") && text.contains("RecordingHandler")),
            "{panics:?}"
        );
    });
}

#[test]
fn set_options_rejects_options_that_do_not_apply_to_an_open_connection() {
    #[cfg(feature = "tls")]
    let identity = pki::Identity::new();
    let unsupported = [
        ("max_connections", Options::new().max_connections(1)),
        ("backlog", Options::new().backlog(1)),
        ("reuse_port", Options::new().reuse_port(true)),
        #[cfg(feature = "tls")]
        ("TLS", identity.server()),
        #[cfg(feature = "tls")]
        ("TLS", identity.client_options()),
    ];
    for_each_transport(|network| {
        let client = connect_served_client(network);
        for (name, options) in unsupported.clone() {
            let error = client.id().with(|conn| conn.set_options(options.max_input(0))).unwrap().unwrap_err();
            assert!(error.to_string().contains(name), "{error}");
            client.send("nothing ");
            assert_eq!(client.ask("changed\n"), "nothing changed\n");
        }
        for (_, options) in &unsupported[..2] {
            assert!(local::connect_with("server.test:1", options.clone(), Echo).is_err());
        }
    });
}

#[test]
fn new_options_keep_a_connections_tls() {
    for_each_transport(|network| {
        let client = connect_served_client(network);
        for options in [client.id().with(|conn| conn.options()).unwrap(), Options::new()] {
            client.id().with(|conn| conn.set_options(options).unwrap());
            assert_eq!(client.ask("as before\n"), "as before\n");
        }
    });
}

#[cfg(feature = "tls")]
#[test]
fn early_data_is_delivered_before_later_data() {
    use std::io::Write;
    use std::sync::Arc;

    let test = ringloop::testing::TestLoop::new();
    let identity = pki::Identity::new();
    let mut server = identity.server_config();
    let mut client = identity.client_config();
    server.max_early_data_size = 1024;
    client.enable_early_data = true;
    let options = Options::new().tls_server(server);
    let client = Arc::new(client);
    for expected in ["late", "early, late"] {
        let recorder = RecordingHandler::new();
        let peer = test.accept_with(options.clone(), recorder.clone());
        let mut session =
            rustls::ClientConnection::new(client.clone(), "localhost".try_into().unwrap()).unwrap();
        if let Some(mut early_data) = session.early_data() {
            early_data.write_all(b"early, ").unwrap();
        }
        session.writer().write_all(b"late").unwrap();
        while session.wants_write() {
            let mut wire = Vec::new();
            session.write_tls(&mut wire).unwrap();
            let mut reply = &peer.ask(wire)[..];
            while !reply.is_empty() {
                session.read_tls(&mut reply).unwrap();
                session.process_new_packets().unwrap();
            }
        }
        assert_eq!(session.is_early_data_accepted(), expected != "late");
        assert_eq!((recorder.events(), recorder.consumed()), (vec![Open, Data], expected.into()));
    }
}
