//! Closing, idle timeouts and graceful shutdown of streams, on the test loop.

use std::future::pending;

use ringloop::asynchronous::{AsyncReadExt, JoinHandle, spawn_local};
use ringloop::testing::{Peer, TestLoop};
use ringloop::{IdleKind, Options};

use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn spawn_stream_task_with<F: Future + 'static>(
    options: Options,
    task: impl FnOnce(Stream) -> F + 'static,
) -> (TestLoop, Peer, JoinHandle<F::Output>) {
    let test = TestLoop::new().allow_panics();
    let handle =
        spawn_local(async { task(Stream::connect_with("peer:1", options).await.unwrap()).await }).unwrap();
    test.settle();
    let peer = test.dialled("peer:1");
    peer.accept();
    (test, peer, handle)
}

fn spawn_stream_task<F: Future + 'static>(
    task: impl FnOnce(Stream) -> F + 'static,
) -> (TestLoop, Peer, JoinHandle<F::Output>) {
    spawn_stream_task_with(Options::new(), task)
}

#[track_caller]
fn assert_reset(test: &TestLoop, peer: &Peer) {
    test.advance(SECOND);
    assert!(peer.saw_reset() && !peer.saw_eof());
}

async fn write_partial_then(
    mut stream: Stream,
    rest: impl Future<Output = io::Result<()>>,
) -> io::Result<()> {
    stream.write_all(b"half").await?;
    rest.await
}

#[test]
fn a_task_that_succeeds_ends_in_fin() {
    let (_test, peer, _) = spawn_stream_task(|stream| write_partial_then(stream, async { Ok(()) }));
    assert!(peer.read() == "half" && peer.saw_eof());
}

#[test]
fn a_task_that_fails_delivers_what_it_wrote_and_then_resets() {
    let (test, peer, _) =
        spawn_stream_task(|stream| write_partial_then(stream, async { Err(io::Error::other("on purpose")) }));
    assert_eq!(peer.read(), "half");
    assert_reset(&test, &peer);
}

#[test]
fn a_task_that_fails_with_any_type_of_result_resets() {
    let (test, peer, _) = spawn_stream_task(async |_stream| Err::<String, u8>(1));
    assert_reset(&test, &peer);
}

#[test]
fn a_handlers_future_that_fails_resets_its_own_streams_only() {
    let test = TestLoop::new();
    let client = test.accept(Echo);
    let request = async {
        let mut stream = Stream::connect("peer:1").await?;
        stream.write_all(b"half").await?;
        io::Result::<()>::Err(io::Error::other("on purpose"))
    };
    client.with_handler(|_: &mut Echo, conn| conn.spawn(request, |_: &mut Echo, _, _| {}));
    let peer = test.dialled("peer:1");
    peer.accept();
    assert_reset(&test, &peer);
    assert_eq!(client.ask("ping"), "ping");
}

#[test]
fn a_task_that_panics_resets() {
    let (test, peer, _) =
        spawn_stream_task(|stream| write_partial_then(stream, async { panic!("on purpose") }));
    assert_reset(&test, &peer);
}

#[test]
fn task_error_after_shutdown_does_not_reset() {
    let (test, peer, _) = spawn_stream_task(async |mut stream| {
        stream.shutdown().await?;
        io::Result::<()>::Err(io::Error::other("on purpose"))
    });
    peer.half_close();
    test.advance(SECOND);
    assert!(peer.saw_eof() && !peer.saw_reset());
}

#[test]
fn the_failure_of_a_reading_task_turns_the_writers_fin_into_a_reset() {
    let (test, peer, _) = spawn_stream_task(async |stream| {
        let (_reader, writer) = stream.into_split();
        spawn_local(async move {
            sleep(SECOND).await;
            drop(writer);
        })
        .unwrap();
        io::Result::<()>::Err(io::Error::other("on purpose"))
    });
    assert!(!peer.saw_reset());
    test.advance(SECOND);
    assert_reset(&test, &peer);
}

#[test]
fn a_cancelled_task_resets() {
    let (test, peer, task) = spawn_stream_task(|stream| write_partial_then(stream, pending()));
    task.cancel();
    assert_reset(&test, &peer);
}

#[test]
fn a_cancelled_task_that_was_only_waiting_to_read_ends_in_fin() {
    let (test, peer, task) = spawn_stream_task(echo);
    assert_eq!(peer.ask("ping"), "ping");
    task.cancel();
    test.settle();
    assert!(peer.saw_eof());
}

#[test]
fn a_timeout_around_a_future_ends_its_stream_as_a_cancellation_does() {
    let (test, peer, _) =
        spawn_stream_task(async |stream| _ = timeout(SECOND, write_partial_then(stream, pending())).await);
    test.advance(SECOND);
    assert_eq!(peer.read(), "half");
    assert_reset(&test, &peer);
    drop((peer, test));

    let (test, peer, _) = spawn_stream_task(async |stream| _ = timeout(SECOND, echo(stream)).await);
    assert_eq!(peer.ask("ping"), "ping");
    test.advance(SECOND);
    assert!(peer.saw_eof());
}

/// Moves the stream to a tokio task, and aborts the task after 1 s by dropping its `JoinSet`.
fn spawn_tokio_stream_task<F: Future<Output: Send> + Send + 'static>(
    task: impl FnOnce(Stream) -> F + 'static,
) -> (TestLoop, Peer) {
    let (test, peer, _) = spawn_stream_task(async |stream| {
        let mut tasks = tokio::task::JoinSet::new();
        tasks.spawn(task(stream));
        sleep(SECOND).await;
    });
    (test, peer)
}

#[test]
fn an_aborted_tokio_task_delivers_what_it_wrote_and_then_fin() {
    let (test, peer) = spawn_tokio_stream_task(|stream| write_partial_then(stream, pending()));
    test.advance(SECOND);
    assert!(peer.read() == "half" && peer.saw_eof());
}

#[test]
fn an_aborted_tokio_task_that_was_only_waiting_to_read_ends_in_fin() {
    let (test, peer) = spawn_tokio_stream_task(async |stream| {
        let (mut reader, mut writer) = stream.into_split();
        tokio::io::copy(&mut reader, &mut writer).await
    });
    assert_eq!(peer.ask("ping"), "ping");
    test.advance(SECOND);
    assert!(peer.saw_eof());
}

#[cfg(feature = "test-util")]
#[test]
fn completed_tokio_task_sends_fin_for_any_wakeup_source() {
    async fn await_source(source: u8) -> io::Result<()> {
        let (sender, mut receiver) = tokio::sync::mpsc::channel::<()>(1);
        let delay = 10 * MILLISECOND;
        let other = tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            drop(sender);
        });
        match source {
            0 => {}
            1 => sleep(delay).await,
            2 => tokio::time::sleep(delay).await,
            3 => _ = receiver.recv().await,
            _ => other.await?,
        }
        Ok(())
    }
    for source in 0..5 {
        let (test, peer) =
            spawn_tokio_stream_task(move |stream| write_partial_then(stream, await_source(source)));
        test.advance(SECOND / 2);
        assert!(peer.read() == "half" && peer.saw_eof(), "source {source}");
    }
}

#[test]
fn a_stream_that_is_dropped_in_the_middle_of_a_write_resets() {
    let (test, peer, _) = spawn_stream_task(async |mut stream| {
        sleep(SECOND).await;
        timeout(SECOND, stream.write_all(&vec![7; MIB])).await.unwrap_err();
    });
    peer.stall();
    test.advance(2 * SECOND);
    peer.resume();
    assert_reset(&test, &peer);
}

#[test]
fn shutdown_returns_after_the_send_queue_is_flushed_and_fin_is_sent() {
    let (test, peer, task) = spawn_stream_task(async |mut stream| {
        stream.read_u8().await.unwrap();
        stream.write_all(b"reply").await.unwrap();
        stream.shutdown().await.unwrap();
        stream.abort();
    });
    peer.stall();
    peer.send("?");
    test.advance(HOUR);
    assert!(!task.is_finished());
    peer.resume();
    assert!(task.is_finished() && peer.read() == "reply" && peer.saw_eof());
}

#[test]
fn a_dropped_stream_discards_input_for_a_second_after_its_output_is_delivered() {
    let (test, peer, _) = spawn_stream_task(async |mut stream| {
        stream.read_u8().await?;
        stream.write_all(b"early reply").await
    });
    let send_periodically = |count| {
        for _ in 0..count {
            peer.send("more");
            test.advance(SECOND / 10);
        }
    };
    peer.stall();
    send_periodically(50);
    peer.resume();
    assert_eq!((peer.read(), test.open_sockets()), ("early reply".into(), 1));
    send_periodically(13);
    assert_eq!(test.open_sockets(), 0);
}

#[test]
fn idle_timeout_fails_the_pending_read_and_leaves_the_stream_open() {
    for kind in [IdleKind::Read, IdleKind::Write, IdleKind::All] {
        let (test, peer, task) =
            spawn_stream_task_with(Options::new().idle(kind, SECOND), async |mut stream| {
                assert_eq!(stream.read_u8().await.unwrap_err().kind(), io::ErrorKind::TimedOut);
                stream.write_all(b"still there?").await.unwrap();
                stream.read_u8().await.unwrap()
            });
        test.advance(SECOND - MILLISECOND);
        assert_eq!(peer.read(), "");
        test.advance(MILLISECOND);
        assert_eq!(peer.read(), "still there?");
        peer.send([7]);
        assert_eq!(task.join().unwrap(), 7);
    }
}

#[test]
fn write_idle_timeout_fails_the_pending_write_and_read_idle_timeout_does_not() {
    for (kind, fails) in [(IdleKind::Write, true), (IdleKind::All, true), (IdleKind::Read, false)] {
        let (test, peer, task) =
            spawn_stream_task_with(Options::new().idle(kind, SECOND), async |mut stream| {
                stream.read_u8().await.unwrap();
                assert_eq!(
                    stream.write_all(&vec![7; MIB]).await.unwrap_err().kind(),
                    io::ErrorKind::TimedOut
                );
            });
        peer.stall();
        peer.send("?");
        test.advance(2 * SECOND);
        assert_eq!(task.join().is_ok(), fails);
    }
}

#[test]
fn read_idle_timeout_starts_when_the_read_starts() {
    let (test, peer, task) =
        spawn_stream_task_with(Options::new().idle(IdleKind::Read, SECOND), async |mut stream| {
            sleep(10 * SECOND - MILLISECOND).await;
            stream.read_u8().await
        });
    test.advance(11 * SECOND - 2 * MILLISECOND);
    peer.send([7]);
    assert_eq!(task.join().unwrap().unwrap(), 7);
}

#[test]
fn reads_pause_while_the_send_queue_exceeds_pause_above() {
    let (_test, peer, task) = spawn_stream_task_with(Options::new().pause_above(10), async |mut stream| {
        stream.read_u8().await?;
        stream.write_all(&[7; 100]).await?;
        stream.read_u8().await
    });
    peer.stall();
    peer.send("1");
    peer.send("2");
    assert!(!task.is_finished());
    peer.resume();
    assert_eq!(task.join().unwrap().unwrap(), b'2');
}

#[test]
fn shutdown_delivers_received_input_and_its_read_error_causes_no_reset() {
    let (test, peer, task) = spawn_stream_task(async |stream| {
        sleep(2 * SECOND).await;
        echo(stream).await
    });
    let requests = random_bytes(1, MIB);
    for chunk in requests.chunks(64 * KIB) {
        peer.send(chunk);
    }
    test.shut_down();
    test.advance(3 * SECOND);
    assert!(peer.read() == requests && peer.saw_eof());
    assert_eq!(task.join().unwrap().unwrap_err().kind(), io::ErrorKind::ConnectionAborted);
}

#[test]
fn shutdown_lets_a_partial_request_complete() {
    let test = TestLoop::new();
    let client = test.accept_async(async |mut stream| {
        loop {
            let request = stream.read_u32().await?;
            stream.write_u32(request).await?;
        }
    });
    client.send("a");
    test.shut_down();
    for chunk in ["b", "c", "d"] {
        test.advance(450 * MILLISECOND);
        client.send(chunk);
    }
    test.advance(100 * MILLISECOND);
    assert!(client.read() == "abcd" && client.saw_eof());
}

#[test]
fn shutdown_resets_a_continuous_sender_and_sends_fin_to_one_that_stops() {
    let test = TestLoop::new();
    let [continuous_client, short_client] = [(); 2].map(|()| test.accept_async(echo));
    test.shut_down();
    for index in 0..20 {
        if !continuous_client.saw_reset() {
            continuous_client.send("piece");
        }
        if index < 5 {
            short_client.send("piece");
        }
        test.advance(50 * MILLISECOND);
    }
    assert!(continuous_client.saw_reset() && !continuous_client.saw_eof());
    assert!(short_client.read() == "piece".repeat(5) && short_client.saw_eof());
}

#[test]
fn shutdown_fails_a_read_after_500_ms_without_input() {
    let test = TestLoop::new();
    let client = test.accept_async(async |mut stream| {
        let error = stream.read_u32().await.unwrap_err();
        stream.write_all(format!("{:?}", error.kind()).as_bytes()).await
    });
    client.send("a");
    test.shut_down();
    test.advance(499 * MILLISECOND);
    assert_eq!(client.read(), "");
    test.advance(MILLISECOND);
    assert!(client.read() == "ConnectionAborted" && client.saw_eof());
}
