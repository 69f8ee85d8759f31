//! Water marks, read pauses for backpressure, and `max_output`.

use std::io::Write;
use std::net::{Shutdown, TcpListener};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ringloop::{Bytes, CloseReason, Conn, ErrorKind, local};

use super::manual_loop::*;

/// Writes `pattern` repeatedly, up to `total` bytes, while the connection is writable.
fn make_backpressured_writer(pattern: Vec<u8>, total: usize) -> RecordingHandler {
    let written = Arc::new(AtomicUsize::new(0));
    let write_while_writable = move |conn: &mut Conn<'_>| {
        while conn.is_writable() && written.load(Relaxed) < total {
            conn.write(&pattern);
            written.fetch_add(pattern.len(), Relaxed);
        }
    };
    RecordingHandler::new().on(Open, write_while_writable.clone()).on(Writable(true), write_while_writable)
}

/// Opens a connection whose socket send buffer is full, so that only writes change its send queue. Returns
/// the peer's socket and the number of bytes in the buffer.
fn connect_full_socket(
    manual: &ManualLoop,
    options: Options,
    recorder: &RecordingHandler,
) -> (UnixStream, usize) {
    let (mut local_socket, peer_socket) = UnixStream::pair().unwrap();
    let mut buffered_len = 0;
    local_socket.set_nonblocking(true).unwrap();
    while let Ok(length) = local_socket.write(&[0; KIB]) {
        buffered_len += length;
    }
    local::connect_with(local_socket, options, recorder.clone()).unwrap();
    manual.run_until_event(recorder, Open);
    (peer_socket, buffered_len)
}

on_both_backends!(
    fn water_marks_are_exclusive_and_each_writability_change_is_reported_once(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let _peer = connect_full_socket(&manual, Options::new(), &recorder);
        let is_writable_after =
            |length| recorder.with(|conn| conn.write(&vec![0; length]) && conn.is_writable());
        assert_eq!([64 * KIB, 1, 9].map(is_writable_after), [true, false, false]);
        manual.run_until_idle();

        let is_writable_with = |low| {
            recorder.with(|conn| {
                conn.set_options(Options::new().water_marks(low, MIB)).unwrap();
                conn.is_writable()
            })
        };
        assert_eq!([64 * KIB + 10, 64 * KIB + 11].map(is_writable_with), [false, true]);
        manual.run_until_idle();
        assert_eq!(recorder.events(), [Open, Writable(false), Writable(true)]);
    }

    fn zero_water_marks_restore_writability_when_the_send_queue_is_empty(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (peer, buffered_len) = connect_full_socket(&manual, Options::new().water_marks(0, 0), &recorder);
        recorder.id().write(b"x");
        manual.run_until_event(&recorder, Writable(false));
        manual.with_peer(|| read_exactly(&peer, buffered_len + 1));
        manual.run_until_event(&recorder, Writable(true));
    }

    fn inverted_water_marks_are_rejected_by_listen_connect_and_set_options(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new(), &recorder);
        let invalid_options = || Options::new().water_marks(2, 1);
        for error in [
            manual.listen_with(ANY_PORT, invalid_options(), || Echo).unwrap_err(),
            manual.connect_with(client, invalid_options(), Echo).unwrap_err(),
            recorder.with(|conn| conn.set_options(invalid_options())).unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert_eq!(error.to_string(), "the low-water mark 2 is above the high-water mark 1");
        }
    }

    fn a_writer_that_respects_small_water_marks_sends_100_mib(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let pattern = random_bytes(1, 4 * KIB);
        let recorder = make_backpressured_writer(pattern.clone(), 100 * MIB);
        let client = manual.accept(Options::new().water_marks(8 * KIB, 16 * KIB), &recorder);
        let event_loop = manual.clone();
        manual.with_peer(|| {
            let mebibyte = pattern.repeat(256);
            for _ in 0..100 {
                assert!(read_exactly(&client, MIB) == mebibyte);
                assert!(event_loop.metrics().queued_output <= 20 * KIB as u64);
            }
        });
        let changes = recorder.events().split_off(1);
        assert!(!changes.is_empty());
        assert!(changes.chunks(2).all(|pair| pair == [Writable(false), Writable(true)]));
    }

    fn a_writer_that_refills_on_each_writability_event_does_not_starve_reads(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = make_backpressured_writer(vec![0; 4 * KIB], usize::MAX);
        let mut client = manual.accept(Options::new(), &recorder);
        manual.run_until_event(&recorder, Writable(false));
        manual.with_peer(|| {
            for expected in 1..=3 {
                client.write_all(b"?").unwrap();
                let was_received = (0..100).any(|_| {
                    read_exactly(&client, MIB);
                    recorder.consumed().len() == expected
                });
                assert!(was_received, "message {expected} was not read while 100 MiB were sent");
            }
        });
    }

    fn unconsumed_input_is_redelivered_when_the_send_queue_drains(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::with_data_hook(|conn, requests| {
            requests.iter().take_while(|&&byte| !conn.is_paused() && conn.write(&vec![byte; MIB])).count()
        });
        let mut client = manual.accept(with_small_send_buffer(Options::new()), &recorder);
        client.write_all(b"abcdefgh").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        manual.run_until_event(&recorder, Writable(false));
        manual.run_until_idle();
        assert_eq!(recorder.consumed(), b"a");
        assert!(
            manual.with_peer(|| read_to_end(&client)) == b"abcdefgh".map(|byte| vec![byte; MIB]).concat()
        );
    }

    fn raising_pause_above_serves_a_client_that_writes_before_it_reads(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::echo();
        let client = manual.accept(Options::new().pause_above(32 * MIB), &recorder);
        manual.with_peer(|| assert_echoes(&client, &random_bytes(1, 24 * MIB)));
        assert_eq!(manual.metrics().pauses, 0);
    }

    fn an_outbound_connection_pauses_for_its_send_queue_only_if_pause_above_is_set(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let handle = manual.connect_with(
            listener.local_addr().unwrap(),
            with_small_send_buffer(Options::new()),
            recorder.clone(),
        );
        handle.unwrap().write(&vec![0; OVERFLOW_LEN]);
        manual.run_until_event(&recorder, Writable(false));
        let (mut peer, _) = listener.accept().unwrap();
        peer.write_all(b"heard").unwrap();
        manual.run_until_consumed(&recorder, b"heard");
        recorder.with(|conn| {
            conn.set_options(conn.options().pause_above(KIB)).unwrap();
            assert!(conn.is_paused());
        });
    }

    fn a_half_closed_peer_that_does_not_read_causes_no_spin(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (client, data) = manual.accept_with_full_send_queue(Options::new(), &recorder);
        client.shutdown(Shutdown::Write).unwrap();
        manual.run_until_idle();
        assert!(manual.with_peer(|| read_to_end(&client)) == data);
    }

    fn exceeding_max_output_by_one_byte_closes_and_names_the_limit(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let _peer = connect_full_socket(&manual, Options::new().max_output(1000), &recorder);
        // The largest write does not count.
        let accepted = [5000, 600, 400, 1, 1].map(|length| recorder.id().write(&vec![0; length]));
        assert_eq!(accepted, [true, true, true, false, false]);
        assert_eq!(
            manual.run_until_closed(&recorder).to_string(),
            "send queue exceeded max_output (1000 bytes)"
        );
        assert_eq!(manual.metrics().queued_output, 0);
    }

    fn the_default_max_output_resets_a_peer_that_never_reads(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(with_small_send_buffer(Options::new()), &recorder);
        let chunk = Bytes::from(vec![0; MIB]);
        let accepted =
            recorder.with(|conn| (0..300).take_while(|_| conn.write_shared(chunk.clone())).count());
        assert!((256..=257).contains(&accepted), "{accepted} MiB were accepted");
        assert!(
            matches!(manual.run_until_closed(&recorder), CloseReason::OutputLimit(limit) if limit == 256 * MIB)
        );
        manual.with_peer(|| assert_is_reset(&client));
    }
);
