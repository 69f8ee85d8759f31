//! The write methods, which share one ordered send queue.

use std::io::{ErrorKind, Write};
use std::sync::Arc;

use ringloop::{Bytes, ConnId};

use super::manual_loop::*;

/// Returns `Bytes` that hold a reference to `tracker` until they are dropped.
fn make_tracked_bytes(tracker: &Arc<[u8]>) -> Bytes {
    Bytes::from_owner(tracker.clone())
}

/// Writes `total` bytes in one turn, in chunks of random length, each with `write` or `write_shared`.
fn assert_chunks_arrive_in_order(backend: Backend, total: usize) {
    let manual = ManualLoop::new(backend);
    let recorder = RecordingHandler::new();
    let client = manual.accept(with_small_send_buffer(Options::new()), &recorder);
    let data = Bytes::from(random_bytes(1, total));
    let mut random = fastrand::Rng::with_seed(2);
    let mut rest = data.clone();
    recorder.with(|conn| {
        while !rest.is_empty() {
            let max_len = 1 << random.u32(..18);
            let chunk = rest.split_to(random.usize(..=rest.len().min(max_len)));
            assert!(if random.bool() { conn.write(&chunk) } else { conn.write_shared(chunk) });
        }
        conn.close();
    });
    assert!(manual.with_peer(|| read_to_end(&client)) == data);
}

on_both_backends!(
    fn a_mebibyte_of_mixed_writes_arrives_in_order(backend: Backend) {
        assert_chunks_arrive_in_order(backend, MIB);
    }

    fn fifty_mebibytes_of_mixed_writes_resume_at_the_correct_offset(backend: Backend) {
        assert_chunks_arrive_in_order(backend, 50 * MIB);
    }

    fn more_shared_chunks_than_fit_in_one_send_arrive_in_order(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new().water_marks(8 * MIB, 8 * MIB), &recorder);
        let data = Bytes::from(random_bytes(1, 2000 * KIB));
        recorder.with(|conn| {
            data.chunks(KIB).for_each(|chunk| assert!(conn.write_shared(data.slice_ref(chunk))))
        });
        assert!(manual.with_peer(|| read_exactly(&client, data.len())) == data);
    }

    fn formatting_encodes_into_the_stream_and_fails_once_it_is_closed(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new(), &recorder);
        recorder.with(|conn| {
            conn.write(b"<");
            write!(conn, "{:03}-{}", 7, conn.backlog()).unwrap();
            conn.write(b">");
            conn.close();
            assert_eq!(write!(conn, "late").unwrap_err().kind(), ErrorKind::BrokenPipe);
        });
        assert_eq!(manual.with_peer(|| read_to_end(&client)), b"<007-1>");
    }

    fn flush_sends_before_the_turn_ends(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new(), &recorder);
        recorder.with(|conn| {
            conn.write(b"now");
            assert_eq!(conn.backlog(), 3);
            conn.flush();
            assert_eq!(conn.backlog(), 0);
            assert_eq!(read_exactly(&client, 3), b"now");
        });
    }

    fn empty_writes_send_nothing(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let _client = manual.accept(Options::new(), &recorder);
        assert!(recorder.with(|conn| conn.write(b"") && conn.write_shared(Bytes::new())));
        manual.run_until_idle();
        assert_eq!((manual.metrics().sends, recorder.events()), (0, vec![Open]));
    }

    fn shared_bytes_are_kept_without_a_copy_and_released_once_sent(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(with_small_send_buffer(Options::new()), &recorder);
        let data = random_bytes(1, OVERFLOW_LEN).into();
        recorder.with(|conn| conn.write_shared(make_tracked_bytes(&data)));
        manual.run_until_event(&recorder, Writable(false));
        assert_eq!(Arc::strong_count(&data), 2);
        assert!(manual.with_peer(|| read_exactly(&client, OVERFLOW_LEN)) == *data);
        assert_eq!(Arc::strong_count(&data), 1);
    }

    fn shared_bytes_are_released_when_dropped_or_refused(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let _client = manual.accept_with_full_send_queue(Options::new(), &recorder);
        let data = vec![0; MIB].into();
        recorder.with(|conn| {
            assert!(conn.write_shared(make_tracked_bytes(&data)));
            conn.abort();
            assert!(!conn.write_shared(make_tracked_bytes(&data)));
        });
        manual.run_until_closed(&recorder);
        assert_eq!((Arc::strong_count(&data), manual.metrics().queued_output), (1, 0));
    }

    fn the_owner_of_shared_bytes_may_use_the_loop_as_it_is_dropped(backend: Backend) {
        struct UsesLoopOnDrop(ConnId, Vec<u8>);

        impl AsRef<[u8]> for UsesLoopOnDrop {
            fn as_ref(&self) -> &[u8] {
                &self.1
            }
        }

        impl Drop for UsesLoopOnDrop {
            fn drop(&mut self) {
                self.0.write(b"!");
            }
        }

        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new(), &recorder);
        for length in [1, 4 * KIB, MIB] {
            recorder.with(|conn| {
                conn.write_shared(Bytes::from_owner(UsesLoopOnDrop(conn.id(), vec![0; length])))
            });
            assert_eq!(manual.with_peer(|| read_exactly(&client, length + 1))[length], b'!');
        }
    }
);
