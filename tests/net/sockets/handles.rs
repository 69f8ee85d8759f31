//! Access to a connection from other threads, through `ConnHandle`.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use ringloop::{Bytes, CloseReason, ErrorKind};

use super::manual_loop::*;

on_both_backends!(
    fn concurrent_writes_are_atomic_and_ordered_per_thread(backend: Backend) {
        const WRITE_COUNT: usize = 500;
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new(), &recorder);
        let handle = recorder.with(|conn| conn.handle());
        let make_message = |writer: usize, index: usize| {
            [vec![writer as u8], random_bytes(index as u64, 2 * KIB - 1)].concat()
        };
        let stream = manual.with_peer(|| {
            thread::scope(|scope| {
                for (writer, handle) in [&handle; 4].into_iter().enumerate() {
                    scope.spawn(move || {
                        for index in 0..WRITE_COUNT {
                            let data = make_message(writer, index);
                            assert!(if index % 3 == 0 {
                                handle.write_shared(data.into())
                            } else {
                                handle.write(&data)
                            });
                        }
                    });
                }
            });
            handle.close();
            read_to_end(&client)
        });
        let mut message_counts = [0; 4];
        for received in stream.chunks(2 * KIB) {
            let writer = usize::from(received[0]);
            assert!(received == make_message(writer, message_counts[writer]));
            message_counts[writer] += 1;
        }
        assert_eq!(message_counts, [WRITE_COUNT; 4]);
    }

    fn a_thread_that_calls_wait_writable_keeps_the_send_queue_small(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(with_small_send_buffer(Options::new().max_output(256 * KIB)), &recorder);
        let handle = recorder.with(|conn| conn.handle());
        let data = random_bytes(1, 16 * MIB);
        let received = thread::scope(|scope| {
            scope.spawn(|| {
                for chunk in data.chunks(4 * KIB) {
                    handle.wait_writable(TEST_TIMEOUT).unwrap();
                    assert!(handle.write(chunk));
                }
                handle.shutdown_write();
            });
            manual.run_until_event(&recorder, Writable(false));
            manual.with_peer(|| read_to_end(&client))
        });
        assert!(received == data);
        assert!(handle.is_closed() && recorder.with(|conn| conn.is_open()));
    }

    fn wait_writable_returns_on_timeout_or_close_and_never_blocks_a_loop(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (client, _) = manual.accept_with_full_send_queue(Options::new(), &recorder);
        let handle = recorder.with(|conn| conn.handle());
        let wait = |timeout| handle.wait_writable(timeout).unwrap_err().kind();
        assert!(!handle.is_writable());
        assert_eq!(wait(TEST_TIMEOUT), ErrorKind::WrongThread);
        assert_eq!(
            manual.with_peer(|| wait(Duration::from_millis(5))),
            ErrorKind::Io(io::ErrorKind::TimedOut)
        );
        reset(client);
        assert_eq!(manual.with_peer(|| wait(TEST_TIMEOUT)), ErrorKind::Io(io::ErrorKind::ConnectionReset));
    }

    fn max_output_is_enforced_while_the_loop_is_not_running(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let _client = manual.accept(Options::new().max_output(10 * KIB), &recorder);
        let handle = recorder.with(|conn| conn.handle());
        assert_eq!((0..100).take_while(|_| handle.write(&[0; KIB])).count(), 11);
        assert!(
            matches!(manual.run_until_closed(&recorder), CloseReason::OutputLimit(limit) if limit == 10 * KIB)
        );
    }

    fn a_close_on_the_loop_delivers_what_a_handle_had_written(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new(), &recorder);
        recorder.with(|conn| {
            assert!(conn.handle().write(b"posted"));
            conn.close();
            assert!(!conn.handle().write(b"late"));
        });
        assert_eq!(manual.with_peer(|| read_to_end(&client)), b"posted");
    }

    fn a_handle_to_a_closed_connection_reports_it_and_affects_no_other_connection(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let first = RecordingHandler::new();
        let second = RecordingHandler::new();
        let first_client = manual.accept(Options::new(), &first);
        let handle = first.with(|conn| conn.handle());
        drop(first_client);
        manual.run_until_closed(&first);
        let client = manual.accept(Options::new(), &second);
        assert!(handle.is_closed() && !handle.is_writable() && !handle.write(b"late"));
        assert_eq!(handle.wait_writable(TEST_TIMEOUT).unwrap_err().to_string(), "closed by the peer");
        handle.abort();
        assert_eq!(manual.with_peer(|| exchange(&client, b"")), b"");
    }

    fn aborting_a_connection_frees_the_bytes_queued_in_its_handle(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let data = Arc::<[u8]>::from(vec![0; MIB]);
        let _client = manual.accept(Options::new(), &recorder);
        let handle = recorder.with(|conn| conn.handle());
        assert!(handle.write_shared(Bytes::from_owner(data.clone())));
        recorder.with(|conn| conn.abort());
        manual.run_until_idle();
        assert_eq!(Arc::strong_count(&data), 1);
    }

    fn a_handle_outlives_its_loop_safely(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let _client = manual.accept(Options::new(), &recorder);
        let handle = recorder.with(|conn| conn.handle());
        drop(manual);
        assert!(handle.is_closed() && !handle.write(b"late"));
        handle.close();
        assert_eq!(recorder.events(), [Open, Closed("shutdown")]);
    }
);
