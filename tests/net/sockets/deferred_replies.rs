//! Replies that are computed off the connection's loop.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::rc::Rc;
use std::sync::mpsc;
use std::thread;

use ringloop::{JoinError, Refusal, Reply, local};

use super::manual_loop::*;

fn defer_write(recorder: &RecordingHandler) -> Reply<&'static str> {
    recorder
        .with(|conn| conn.defer(|_: &mut RecordingHandler, conn, text: &str| _ = conn.write(text.as_bytes())))
}

/// Sends the client's EOF, and checks that the connection stays open.
#[track_caller]
fn assert_open_after_eof(manual: &ManualLoop, recorder: &RecordingHandler, client: &TcpStream) {
    client.shutdown(Shutdown::Write).unwrap();
    manual.run_until_event(recorder, Eof);
    manual.run_until_idle();
    assert_eq!(recorder.events(), [Open, Eof]);
}

on_both_backends!(
    fn deferred_replies_are_sent_after_the_peers_eof_in_completion_order(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new(), &recorder);
        let [slow, quick] = [&recorder; 2].map(defer_write);
        assert_open_after_eof(&manual, &recorder, &client);
        manual.with_peer(|| {
            quick.send("quick");
            assert_eq!(read_exactly(&client, 5), b"quick");
            slow.send("slow");
            assert_eq!(read_to_end(&client), b"slow");
        });
        assert_eq!(recorder.events(), [Open, Eof, Closed("peer")]);
    }

    fn a_dropped_reply_resets_the_connection(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new(), &recorder);
        let reply = defer_write(&recorder);
        recorder.with(|conn| conn.write(b"earlier"));
        drop(reply);
        assert_eq!(manual.with_peer(|| read_until_reset(&client)), b"earlier");
    }

    fn a_cancelled_reply_lets_the_connection_close(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new(), &recorder);
        let reply = defer_write(&recorder);
        assert_open_after_eof(&manual, &recorder, &client);
        reply.cancel();
        assert_eq!(manual.with_peer(|| read_to_end(&client)), b"");
    }

    fn a_reply_for_a_closed_connection_is_dropped_without_running(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let first = RecordingHandler::new();
        let second = RecordingHandler::new();
        let token = Rc::new(());
        let first_client = manual.accept(Options::new(), &first);
        let captured = token.clone();
        let reply = first.with(|conn| {
            conn.defer(move |this: &mut RecordingHandler, _, ()| {
                this.record_marker("ran");
                drop(captured);
            })
        });
        reset(first_client);
        manual.run_until_closed(&first);
        let _client = manual.accept(Options::new(), &second);
        reply.send(());
        manual.run_until("the closure is dropped", || Rc::strong_count(&token) == 1);
        assert_eq!((first.events(), second.events()), (vec![Open, Closed("io")], vec![Open]));
    }

    fn a_full_task_queue_does_not_refuse_a_reply(backend: Backend) {
        let manual = ManualLoop::from_builder(loop_builder(backend).queue_capacity(1));
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new(), &recorder);
        let reply = defer_write(&recorder);
        manual.execute(|| {}).unwrap();
        assert!(manual.execute(|| {}).is_err());
        reply.send("through");
        assert_eq!(manual.with_peer(|| exchange(&client, b"")), b"through");
    }

    fn a_graceful_shutdown_waits_for_a_deferred_reply(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new(), &recorder);
        let reply = defer_write(&recorder);
        manual.shutdown_gracefully(std::time::Duration::ZERO, TEST_TIMEOUT).unwrap();
        manual.run_until_idle();
        assert_eq!(manual.state(), ringloop::State::ShuttingDown);
        reply.send("last");
        assert_eq!(manual.with_peer(|| read_to_end(&client)), b"last");
        assert_eq!(recorder.events(), [Open, Closed("shutdown")]);
    }

    fn blocking_work_does_not_block_the_loop_and_may_spawn_more_after_eof(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (release, released) = mpsc::channel();
        let client = manual.accept(Options::new(), &recorder);
        let spawned = recorder.with(|conn| {
            conn.spawn_blocking(
                move || receive_event(&released),
                |_: &mut RecordingHandler, conn, first: u32| {
                    let finish = move |_: &mut RecordingHandler, conn: &mut ringloop::Conn<'_>, second| {
                        write!(conn, "{first} {second}").unwrap();
                    };
                    conn.spawn_blocking(move || first + 1, finish).unwrap();
                },
            )
        });
        spawned.unwrap();
        assert_open_after_eof(&manual, &recorder, &client);
        release.send(41).unwrap();
        assert_eq!(manual.with_peer(|| read_to_end(&client)), b"41 42");
    }

    fn pausing_around_blocking_work_answers_a_pipeline_in_order(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::with_data_hook(|conn, data| {
            let request = data[0];
            conn.pause_reading();
            let spawned = conn.spawn_blocking(
                move || !request,
                |_: &mut RecordingHandler, conn, answer| {
                    conn.write(&[answer]);
                    conn.resume_reading();
                },
            );
            usize::from(spawned.is_ok())
        });
        let client = manual.accept(Options::new(), &recorder);
        let requests = random_bytes(1, 300);
        let expected: Vec<_> = requests.iter().map(|request| !request).collect();
        assert_eq!(manual.with_peer(|| exchange(&client, &requests)), expected);
    }

    fn a_panic_in_blocking_work_closes_its_connection(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let _client = manual.accept(Options::new(), &recorder);
        recorder
            .with(|conn| {
                conn.spawn_blocking(
                    || panic!("on purpose"),
                    |this: &mut RecordingHandler, _, ()| this.record_marker("ran"),
                )
            })
            .unwrap();
        manual.run_until_closed(&recorder);
        assert_eq!(recorder.events(), [Open, Closed("panic")]);
    }

    fn a_full_pool_returns_the_closure_and_leaves_no_reply_pending(backend: Backend) {
        let manual = ManualLoop::from_builder(loop_builder(backend).blocking_pool(1, 1));
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new(), &recorder);
        let (_release, released) = mpsc::channel::<()>();
        local::spawn_blocking(move || released.recv(), drop).unwrap();
        local::spawn_blocking(|| (), drop).unwrap();
        let rejected =
            recorder.with(|conn| conn.spawn_blocking(|| 7, |_: &mut RecordingHandler, _, _| {})).unwrap_err();
        assert_eq!(rejected.reason(), Refusal::Full);
        assert_eq!(rejected.into_inner()(), 7);
        assert_eq!(manual.with_peer(|| exchange(&client, b"")), b"");
    }

    fn local_spawn_blocking_runs_on_a_worker_and_delivers_its_result_on_the_loop(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let loop_thread = thread::current().id();
        let (value_tx, value_rx) = mpsc::channel();
        let (panic_tx, panic_rx) = mpsc::channel();
        let report =
            move |outcome: Result<_, _>| value_tx.send((outcome.unwrap(), thread::current().id())).unwrap();
        local::spawn_blocking(|| thread::current().id(), report).unwrap();
        local::spawn_blocking(
            || panic!("on purpose"),
            move |outcome: Result<(), _>| panic_tx.send(outcome).unwrap(),
        )
        .unwrap();
        let ((worker, receiver), failed) =
            manual.with_peer(move || (receive_event(&value_rx), receive_event(&panic_rx)));
        assert!(worker != loop_thread && receiver == loop_thread);
        assert!(matches!(failed, Err(JoinError::Panicked(panic)) if panic.message() == "on purpose"));
    }
);
