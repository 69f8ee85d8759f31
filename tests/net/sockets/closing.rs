//! Half-closing, closing and aborting, from either side.

use std::io::{ErrorKind, Write};
use std::net::Shutdown;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ringloop::{CloseReason, Conn, Handler};

use super::manual_loop::*;

fn assert_reads_after_half_close(backend: Backend, options: Options) {
    let manual = ManualLoop::new(backend);
    let recorder = RecordingHandler::new();
    let mut client = manual.accept(options, &recorder);
    recorder.with(|conn| {
        assert!(conn.write(b"goodbye") && conn.shutdown_write());
        assert!(!conn.shutdown_write() && !conn.write(b"late") && conn.is_open());
    });
    assert_eq!(manual.with_peer(|| read_to_end(&client)), b"goodbye");
    client.write_all(b"still here").unwrap();
    manual.run_until_consumed(&recorder, b"still here");
    drop(client);
    manual.run_until_closed(&recorder);
    assert_eq!(recorder.events(), [Open, Data, Eof, Closed("peer")]);
}

on_both_backends!(
    fn by_default_the_peers_eof_closes_after_the_replies(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let server = manual
            .listen_with(ANY_PORT, with_small_send_buffer(Options::new().pause_above(usize::MAX)), || Echo)
            .unwrap();
        let mut client = connect(server.local_addr());
        let data = random_bytes(1, OVERFLOW_LEN);
        manual.with_peer(|| {
            client.write_all(&data).unwrap();
            client.shutdown(Shutdown::Write).unwrap();
        });
        manual.run_until("all bytes are received", || manual.metrics().bytes_received == OVERFLOW_LEN as u64);
        manual.run_until_idle();
        assert!(manual.with_peer(|| read_to_end(&client)) == data);
        assert!(manual.metrics().closed_connections().any(|count| count == ("peer", 1)));
    }

    fn on_eof_is_called_once_and_staying_open_after_it_causes_no_spin(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new().keep_open_on_eof();
        let client = manual.accept(Options::new(), &recorder);
        client.shutdown(Shutdown::Write).unwrap();
        manual.run_until_event(&recorder, Eof);
        recorder.with(|conn| conn.pause_reading());
        recorder.with(|conn| conn.resume_reading());
        manual.run_until_idle();
        assert_eq!(recorder.events(), [Open, Eof]);

        assert!(recorder.with(|conn| conn.write(b"one more thing") && conn.shutdown_write()));
        assert_eq!(manual.with_peer(|| read_to_end(&client)), b"one more thing");
        assert_eq!(recorder.events(), [Open, Eof, Closed("peer")]);
    }

    fn all_data_before_a_fin_is_delivered_before_eof(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new(), &recorder);
        let data = random_bytes(1, 4 * MIB);
        assert_eq!(manual.with_peer(|| exchange(&client, &data)), b"");
        assert_eq!(recorder.events(), [Open, Data, Eof, Closed("peer")]);
        assert!(recorder.consumed() == data);
    }

    fn after_our_half_close_the_peer_reads_eof_and_can_still_send(backend: Backend) {
        assert_reads_after_half_close(backend, Options::new());
    }

    fn half_closing_works_with_so_linger_set(backend: Backend) {
        let linger = Some(Duration::from_secs(1));
        assert_reads_after_half_close(
            backend,
            Options::new().configure_socket(move |socket| socket.set_linger(linger)),
        );
    }

    fn a_half_close_waits_for_the_send_queue_and_stops_writability_events(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (client, data) = manual.accept_with_full_send_queue(Options::new(), &recorder);
        assert!(recorder.with(|conn| conn.shutdown_write()));
        assert!(manual.with_peer(|| read_to_end(&client)) == data);
        assert!(!recorder.with(|conn| conn.is_writable()));
        drop(client);
        manual.run_until_closed(&recorder);
        assert_eq!(recorder.events(), [Open, Writable(false), Eof, Closed("peer")]);
    }

    fn close_delivers_the_send_queue_to_a_peer_that_is_still_writing(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (mut client, data) = manual.accept_with_full_send_queue(Options::new(), &recorder);
        recorder.with(|conn| conn.close());
        manual.with_peer(|| {
            client.write_all(&vec![0; 16 * MIB]).unwrap();
            assert!(read_to_end(&client) == data);
            client.write_all(b"not even this causes a reset").unwrap();
        });
        manual.run_until_idle();
        assert!(client.take_error().unwrap().is_none());
        assert_eq!(recorder.events(), [Open, Writable(false), Closed("local")]);
    }

    fn abort_discards_the_send_queue_and_resets(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (client, _) = manual.accept_with_full_send_queue(Options::new(), &recorder);
        recorder.with(|conn| conn.abort());
        manual.with_peer(|| assert_is_reset(&client));
        assert_eq!(recorder.events(), [Open, Writable(false), Closed("aborted")]);
    }

    fn abort_interrupts_a_pending_close(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (client, _) = manual.accept_with_full_send_queue(Options::new(), &recorder);
        recorder.with(|conn| conn.close());
        manual.run_until_idle();
        recorder.with(|conn| conn.abort());
        assert!(matches!(manual.run_until_closed(&recorder), CloseReason::Aborted));
        manual.with_peer(|| assert_is_reset(&client));
    }

    fn a_connection_can_be_aborted_as_soon_as_it_is_accepted(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new().on(Open, |conn| conn.abort());
        let client = manual.accept(Options::new(), &recorder);
        manual.with_peer(|| assert_is_reset(&client));
        assert_eq!(recorder.events(), [Open, Closed("aborted")]);
    }

    fn repeated_closes_call_on_close_once_and_drop_the_handler(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let token = Arc::new(());
        let recorder = RecordingHandler::new();
        let captured = token.clone();
        let handler = recorder.clone().on(Closed("local"), move |conn| {
            conn.close();
            assert!(!conn.write(b"late") && !conn.shutdown_write() && Arc::strong_count(&captured) == 2);
        });
        let client = manual.accept(Options::new(), &handler);
        drop(handler);
        recorder.with(|conn| {
            conn.close();
            conn.close();
            conn.finish();
        });
        assert_eq!(manual.with_peer(|| read_to_end(&client)), b"");
        drop(client);
        manual.run_until_idle();
        assert_eq!(recorder.events(), [Open, Closed("local")]);
        assert!(recorder.record().reason.is_some(), "on_close did not return");
        assert_eq!((Arc::strong_count(&token), manual.metrics().connections), (1, 0));
    }

    fn close_with_error_delivers_the_reply_and_sets_the_close_reason(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::with_data_hook(|conn, _| {
            conn.write(b"-ERR");
            conn.close_with_error("bad magic");
            conn.close_with_error("a later complaint");
            0
        });
        let client = manual.accept(Options::new(), &recorder);
        assert_eq!(manual.with_peer(|| exchange(&client, &[0; 300_000])), b"-ERR");
        assert_eq!(manual.run_until_closed(&recorder).to_string(), "protocol error: bad magic");
        assert_eq!(recorder.record().data_lengths.len(), 1);
    }

    fn a_reset_closes_with_its_error_and_no_eof(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        reset(manual.accept(Options::new(), &recorder));
        let reason = manual.run_until_closed(&recorder);
        assert!(matches!(reason, CloseReason::Io(error) if error.kind() == ErrorKind::ConnectionReset));
        assert_eq!(recorder.events(), [Open, Closed("io")]);
    }

    fn peer_addr_is_available_in_on_close_after_a_reset(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let (sender, receiver) = mpsc::channel();
        let recorder =
            RecordingHandler::new().on(Closed("io"), move |conn| sender.send(conn.peer_addr()).unwrap());
        let client = manual.accept(Options::new(), &recorder);
        let address = client.local_addr().unwrap();
        reset(client);
        manual.run_until_event(&recorder, Closed("io"));
        assert_eq!(receive_event(&receiver).unwrap(), address);
    }

    fn a_reset_during_a_close_is_reported_as_an_io_error(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (client, _) = manual.accept_with_full_send_queue(Options::new(), &recorder);
        recorder.with(|conn| conn.close());
        reset(client);
        manual.run_until_closed(&recorder);
        assert_eq!(recorder.events(), [Open, Writable(false), Closed("io")]);
    }

    fn writing_to_a_closed_peer_closes_the_connection(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new().keep_open_on_eof();
        drop(manual.accept(Options::new(), &recorder));
        manual.run_until_event(&recorder, Eof);
        manual.run_until("a write fails", || !recorder.id().write(b"anyone?"));
        assert_eq!(recorder.events(), [Open, Eof, Closed("io")]);
    }

    fn on_data_is_not_called_again_after_it_panics(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::with_data_hook(|conn, _| {
            conn.write(b"earlier reply");
            panic!("on purpose")
        });
        let mut client = manual.accept(Options::new(), &recorder);
        // Write before the loop runs: a write after the reset would consume its `ECONNRESET`.
        client.set_nonblocking(true).unwrap();
        assert!(client.write(&vec![0; MIB]).unwrap() > 16 * KIB);
        client.set_nonblocking(false).unwrap();
        assert_eq!(manual.with_peer(|| read_until_reset(&client)), b"earlier reply");
        assert_eq!(recorder.events(), [Open, Data, Closed("panic")]);
        assert_eq!(recorder.record().data_lengths.len(), 1);
    }

    fn connections_that_reuse_descriptors_get_only_their_own_bytes(backend: Backend) {
        /// Echoes once, then closes or aborts with a receive in flight.
        struct EchoOnce;

        impl Handler for EchoOnce {
            fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
                conn.write(data);
                conn.flush();
                if data[0].is_multiple_of(2) {
                    conn.abort()
                } else {
                    conn.close()
                }
                data.len()
            }
        }

        let group = build_group(backend, 1);
        let address = group.listen(ANY_PORT, || EchoOnce).unwrap().local_addr();
        std::thread::scope(|scope| {
            for thread in 0..4 {
                scope.spawn(move || {
                    (0..100).for_each(|round| assert_echoes(connect(address), &[round, thread]))
                });
            }
        });
        wait_until("every connection has closed", || group.metrics().connections == 0);
    }
);
