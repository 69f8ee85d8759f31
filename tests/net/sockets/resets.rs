//! A reset is detected in every state, and input received before it is delivered first.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use ringloop::local;

use super::manual_loop::*;

on_both_backends!(
    fn a_failed_send_loses_no_input(backend: Backend) {
        for (length, flushes) in [(1, false), (1, true), (OVERFLOW_LEN, false)] {
            let manual = ManualLoop::new(backend);
            let recorder = RecordingHandler::echo();
            let input = random_bytes(1, 20 * KIB);
            let mut client = manual.accept(Options::new(), &recorder);
            manual.run_until_idle();
            client.write_all(&input).unwrap();
            reset(client);
            recorder.with(|conn| {
                conn.write(&vec![0; length]);
                if flushes {
                    conn.flush();
                }
            });
            assert_eq!(manual.run_until_closed(&recorder).name(), "io");
            assert!(recorder.consumed() == input && recorder.count(Eof) == 0);
        }
    }

    fn a_failed_send_loses_no_input_on_a_unix_socket(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (local_socket, mut peer_socket) = UnixStream::pair().unwrap();
        local::connect(local_socket, recorder.clone()).unwrap();
        manual.run_until_event(&recorder, Open);
        peer_socket.write_all(b"last words").unwrap();
        drop(peer_socket);
        recorder.with(|conn| {
            conn.write(b"x");
            conn.flush();
        });
        assert_eq!(manual.run_until_closed(&recorder).name(), "io");
        assert_eq!(recorder.consumed(), b"last words");
    }

    fn input_received_during_backpressure_is_delivered_when_the_peer_resets(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (mut client, _) = manual.accept_with_full_send_queue(Options::new(), &recorder);
        for chunk in [b"one", b"two"] {
            client.write_all(chunk).unwrap();
            manual.run_until_idle();
        }
        reset(client);
        assert_eq!(manual.run_until_closed(&recorder).name(), "io");
        assert_eq!(recorder.consumed(), b"onetwo");
    }

    fn a_connection_with_a_pending_reply_detects_a_reset(backend: Backend) {
        for (pauses, half_closes) in [(false, false), (false, true), (true, false), (true, true)] {
            let manual = ManualLoop::new(backend);
            let recorder = RecordingHandler::new();
            let client = manual.accept(Options::new().close_timeout(HOUR), &recorder);
            let _reply = recorder.with(|conn| {
                if pauses {
                    conn.pause_reading();
                }
                conn.defer(|_: &mut RecordingHandler, _, ()| {})
            });
            if half_closes {
                client.shutdown(Shutdown::Write).unwrap();
            }
            manual.run_until_idle();
            reset(client);
            assert_eq!(manual.run_until_closed(&recorder).name(), "io", "{pauses} {half_closes}");
        }
    }
);
