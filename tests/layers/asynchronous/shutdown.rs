//! Futures, wakers, join handles and streams during loop shutdown.

use std::future::{pending, poll_fn};
use std::io::Write;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Waker};

use futures_util::future::{BoxFuture, FutureExt};
use ringloop::asynchronous::{AsyncReadExt, spawn_local, yield_now};
use ringloop::{JoinError, Refusal, State};

use super::*;

/// Sends its waker to `wakers` on the first poll, and never completes.
fn send_waker(wakers: Sender<Waker>) -> impl Future<Output = ()> {
    let mut wakers = Some(wakers);
    poll_fn(move |context| {
        if let Some(wakers) = wakers.take() {
            wakers.send(context.waker().clone()).unwrap();
        }
        Poll::Pending
    })
}

on_both_backends!(
    fn unfinished_tasks_are_dropped_and_join_returns_cancelled(backend: Backend) {
        let event_loop = build_loop(backend);
        let ref_counter = Arc::new(());
        let spawn = |future: BoxFuture<'static, ()>| {
            let ref_counter = ref_counter.clone();
            event_loop
                .spawn(async move {
                    future.await;
                    drop(ref_counter);
                })
                .unwrap()
        };
        let busy = async {
            loop {
                yield_now().await;
            }
        };
        let tasks = [pending().boxed(), sleep(Duration::MAX).boxed(), busy.boxed()].map(spawn);
        event_loop.submit(|| {}).unwrap().join().unwrap();
        drop(event_loop);
        assert_eq!(Arc::strong_count(&ref_counter), 1);
        assert!(tasks.into_iter().all(|task| matches!(task.join(), Err(JoinError::Cancelled))));
    }

    fn local_futures_are_dropped_on_their_loop_while_another_thread_wakes_them(backend: Backend) {
        for _ in 0..30 {
            let event_loop = build_loop(backend);
            let (sender, wakers) = channel();
            let (drop_sender, dropped) = channel();
            let loop_thread = event_loop.submit(move || {
                for _ in 0..20 {
                    let wait = send_waker(sender.clone());
                    let drop_notifier = Rc::new(DropNotifier(drop_sender.clone()));
                    spawn_local(async move {
                        wait.await;
                        drop(drop_notifier);
                    })
                    .unwrap();
                }
                thread::current().id()
            });
            let wakers: Vec<_> = (0..20).map(|_| receive_event(&wakers)).collect();
            for round in 0.. {
                wakers.iter().for_each(Waker::wake_by_ref);
                if round == 3 {
                    event_loop.shutdown_now();
                } else if event_loop.state() == State::Terminated {
                    break;
                }
            }
            wakers.into_iter().for_each(Waker::wake);
            let loop_thread = loop_thread.unwrap().join().unwrap();
            assert_eq!(dropped.try_iter().collect::<Vec<_>>(), [loop_thread; 20]);
        }
    }

    fn spawn_is_rejected_after_shutdown(backend: Backend) {
        let event_loop = build_loop(backend);
        event_loop.shutdown_now();
        assert_eq!(event_loop.spawn(async {}).unwrap_err().reason(), Refusal::ShutDown);
    }

    fn block_on_fails_when_its_loop_shuts_down(backend: Backend) {
        let mut event_loop = loop_builder(backend).build_local().unwrap();
        local::schedule(Duration::from_millis(1), || local::event_loop().unwrap().shutdown_now()).unwrap();
        let error = event_loop.block_on(pending::<()>()).unwrap_err();
        assert_eq!(error.kind(), ringloop::ErrorKind::ShutDown);
    }

    fn graceful_shutdown_fails_a_pending_read_instead_of_returning_eof(backend: Backend) {
        let group = build_group(backend, 1);
        let (sender, results) = channel();
        let server = group.listen_async(ANY_PORT, move |mut stream| {
            let sender = sender.clone();
            async move {
                stream.write_all(b"ready").await?;
                sender.send(stream.read_to_end(&mut Vec::new()).await).unwrap();
                stream.write_all(b"goodbye").await
            }
        });
        let client = connect(server.unwrap().local_addr());
        assert_eq!(read_exactly(&client, 5), b"ready");
        begin_shutdown(&group);
        assert_eq!(receive_event(&results).unwrap_err().kind(), io::ErrorKind::ConnectionAborted);
        assert_eq!(read_to_end(&client), b"goodbye");
        assert!(group.await_termination(TEST_TIMEOUT).unwrap());
    }

    fn request_in_progress_can_sleep_and_use_an_upstream_during_shutdown(backend: Backend) {
        let server_group = build_group(backend, 1);
        let upstream_group = build_group(backend, 1);
        let upstream = upstream_group.listen(ANY_PORT, || Echo).unwrap().local_addr();
        // An idle pooled connection, which must not delay the shutdown.
        let (sender, pooled) = channel();
        let idle = server_group.next().spawn(async move {
            let mut stream = Stream::connect(upstream).await?;
            sender.send(()).unwrap();
            stream.read_u8().await
        });
        receive_event(&pooled);
        let server = server_group.listen_async(ANY_PORT, move |mut stream| async move {
            let mut upstream = Stream::connect(upstream).await?;
            stream.write_all(b"ready").await?;
            stream.stopping().await?;
            sleep(Duration::from_millis(5)).await;
            upstream.write_u8(7).await?;
            stream.write_u8(upstream.read_u8().await?).await
        });
        let client = connect(server.unwrap().local_addr());
        assert_eq!(read_exactly(&client, 5), b"ready");
        begin_shutdown(&server_group);
        assert_eq!(read_to_end(&client), [7]);
        assert!(server_group.await_termination(TEST_TIMEOUT).unwrap());
        assert_eq!(idle.unwrap().join().unwrap().unwrap_err().kind(), io::ErrorKind::ConnectionAborted);
    }

    fn read_through_shutdown_keeps_the_stream_readable(backend: Backend) {
        let group = build_group(backend, 1);
        let server = group.listen_async(ANY_PORT, async |mut stream: Stream| {
            stream.read_through_shutdown()?;
            stream.write_all(b"ready").await?;
            stream.stopping().await?;
            stream.write_all(b"hurry").await?;
            echo(stream).await
        });
        let mut client = connect(server.unwrap().local_addr());
        assert_eq!(read_exactly(&client, 5), b"ready");
        begin_shutdown(&group);
        assert_eq!(read_exactly(&client, 5), b"hurry");
        client.write_all(b"the ").unwrap();
        assert_eq!(exchange(&client, b"rest"), b"the rest");
        assert!(group.await_termination(TEST_TIMEOUT).unwrap());
    }

    fn unaccepted_client_does_not_delay_shutdown(backend: Backend) {
        let group = build_group(backend, 1);
        let listener = group.next().submit(|| Listener::bind(ANY_PORT)).unwrap().join().unwrap().unwrap();
        let client = connect(listener.local_addr());
        wait_until("the loop has accepted the client", || group.metrics().connections == 1);
        begin_shutdown(&group);
        assert_is_reset(&client);
        assert!(group.await_termination(TEST_TIMEOUT).unwrap());
    }
);
