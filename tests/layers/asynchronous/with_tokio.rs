//! A loop's futures use tokio's tasks, timers, sockets and channels, on the loop's own thread.

use std::future::pending;
use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use futures_util::future::join_all;
use ringloop::asynchronous::{AsyncReadExt, block_on, spawn_blocking, spawn_local, stopping, yield_now};
use ringloop::testing::TestLoop;
use ringloop::{EventLoopGroup, JoinError, State, Wait};
use tokio::sync::{mpsc, oneshot};

use super::*;

/// Uses a task, a timer, a socket and the blocking pool. Returns the thread of the task.
async fn use_tokio() -> ThreadId {
    let listener = tokio::net::TcpListener::bind(ANY_PORT).await.unwrap();
    let mut client = tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let server = tokio::spawn(async move {
        let (mut socket, _) = listener.accept().await.unwrap();
        tokio::time::sleep(MILLISECOND).await;
        socket.write_u8(tokio::task::spawn_blocking(|| 7).await.unwrap()).await.unwrap();
        thread::current().id()
    });
    assert_eq!(client.read_u8().await.unwrap(), 7);
    server.await.unwrap()
}

fn build_tokio_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Returns a group with one loop, which parks in tokio's driver.
fn start_group_with_tokio(backend: Backend) -> EventLoopGroup {
    let group = build_group(backend, 1);
    group.next().spawn(use_tokio()).unwrap().join().unwrap();
    group
}

on_both_backends!(
    fn first_use_of_tokio_wakes_a_parked_loop_and_runs_on_its_thread(backend: Backend) {
        for first_use in ["timer", "socket", "spawn from outside"] {
            let event_loop = build_loop(backend);
            let (tokio, thread) = event_loop
                .spawn(async { (tokio::runtime::Handle::current(), thread::current().id()) })
                .unwrap()
                .join()
                .unwrap();
            assert_no_spin(&event_loop);
            if first_use == "timer" {
                event_loop.spawn(async { tokio::time::sleep(MILLISECOND).await }).unwrap().join().unwrap();
            } else if first_use == "socket" {
                let listener = std::net::TcpListener::bind(ANY_PORT).unwrap();
                let address = listener.local_addr().unwrap();
                listener.set_nonblocking(true).unwrap();
                let accept = async { tokio::net::TcpListener::from_std(listener).unwrap().accept().await };
                let accepted = event_loop.spawn(accept).unwrap();
                assert_no_spin(&event_loop);
                let _client = connect(address);
                accepted.join().unwrap().unwrap();
            }
            let task = tokio.spawn(async { thread::current().id() });
            assert_eq!(build_tokio_runtime().block_on(task).unwrap(), thread, "{first_use}");
        }
    }

    fn sockets_registered_before_the_first_use_of_tokio_still_wake_the_loop(backend: Backend) {
        let group = build_group(backend, 1);
        let address = group.listen_async(ANY_PORT, echo).unwrap().local_addr();
        let mut clients = [(); 100].map(|()| connect(address));
        for _ in 0..2 {
            for client in &mut clients {
                client.write_all(b"?").and_then(|()| client.read_exact(&mut [0])).unwrap();
            }
            group.next().spawn(use_tokio()).unwrap().join().unwrap();
            assert_no_spin(group.next());
        }
    }

    fn tokio_runs_on_the_loop_under_every_wait_policy(backend: Backend) {
        for wait in [Wait::Adaptive, Wait::Sleep, Wait::Spin] {
            let event_loop = loop_builder(backend).wait(wait).build().unwrap();
            let thread = event_loop.spawn(use_tokio()).unwrap().join().unwrap();
            assert_eq!(thread, call_on_loop(&event_loop, || thread::current().id()));
        }
    }

    fn a_loop_with_idle_tokio_tasks_sleeps_and_wakes_for_its_own_timers_and_sockets(backend: Backend) {
        let event_loop = build_loop(backend);
        let idle = async { drop(tokio::spawn(tokio::time::sleep(HOUR))) };
        event_loop.spawn(idle).unwrap().join().unwrap();
        let mut client = connect(event_loop.listen(ANY_PORT, || Echo).unwrap().local_addr());
        for _ in 0..20 {
            event_loop.schedule(Duration::from_micros(200), || ()).unwrap().join().unwrap();
            client.write_all(b"?").unwrap();
            client.read_exact(&mut [0]).unwrap();
        }
        assert_no_spin(&event_loop);
    }

    /// io_uring's own descriptors wake a poller one RCU grace period late. Load only adds latency, so the
    /// test checks the fastest round trip.
    fn socket_readiness_wakes_a_parked_loop_within_2_ms(backend: Backend) {
        let group = start_group_with_tokio(backend);
        let mut client = connect(group.listen_async(ANY_PORT, echo).unwrap().local_addr());
        let round_trip = |_| {
            assert_no_spin(group.next());
            let start_time = std::time::Instant::now();
            client.write_all(b"?").and_then(|()| client.read_exact(&mut [0])).unwrap();
            start_time.elapsed()
        };
        assert!((0..200).map(round_trip).skip(1).any(|time| time < 2 * MILLISECOND));
    }

    fn socket_used_while_the_loop_was_busy_still_wakes_it_after_parking(backend: Backend) {
        let group = start_group_with_tokio(backend);
        let mut client = connect(group.listen_async(ANY_PORT, echo).unwrap().local_addr());
        let mut round_trip = || client.write_all(b"?").and_then(|()| client.read_exact(&mut [0])).unwrap();
        for _ in 0..2 {
            round_trip();
            assert_no_spin(group.next());
            let busy_task = group
                .next()
                .spawn(async {
                    loop {
                        yield_now().await
                    }
                })
                .unwrap();
            (0..100).for_each(|_| round_trip());
            busy_task.cancel();
            assert_no_spin(group.next());
        }
        round_trip();
    }

    fn busy_tokio_tasks_do_not_starve_one_that_uses_a_stream_and_a_sleep(backend: Backend) {
        let group = build_group(backend, 1);
        let server = group.listen_async(ANY_PORT, async |mut stream| {
            tokio::spawn(async move {
                tokio::time::sleep(MILLISECOND).await;
                for _ in 0..10 {
                    tokio::spawn(async {
                        loop {
                            tokio::task::yield_now().await
                        }
                    });
                }
                sleep(MILLISECOND).await;
                stream.write_all(b"hello").await?;
                echo(stream).await
            });
            Ok(())
        });
        let mut client = connect(server.unwrap().local_addr());
        assert_eq!(read_exactly(&client, 5), b"hello");
        client.write_all(b"again").unwrap();
        assert_eq!(read_exactly(&client, 5), b"again");
    }

    fn busy_loop_does_not_starve_tokio(backend: Backend) {
        run_on_loop(backend, async {
            spawn_local(async {
                loop {
                    yield_now().await
                }
            })
            .unwrap();
            use_tokio().await;
        });
    }

    fn a_turn_polls_a_bounded_number_of_tokio_tasks(backend: Backend) {
        let mut event_loop = loop_builder(backend).build_local().unwrap();
        let poll_count = Arc::new(AtomicUsize::new(0));
        let counter = poll_count.clone();
        let spawn_slow_task = move || {
            let counter = counter.clone();
            tokio::spawn(async move {
                thread::sleep(MILLISECOND);
                counter.fetch_add(1, Relaxed);
            })
        };
        spawn_local(async move { join_all((0..100).map(|_| spawn_slow_task())).await }).unwrap();
        while poll_count.load(Relaxed) < 100 {
            let before = poll_count.load(Relaxed);
            event_loop.turn(Duration::ZERO).unwrap();
            assert!(poll_count.load(Relaxed) - before <= 16);
        }
    }

    fn task_that_drains_a_channel_gets_one_coop_budget_per_turn(backend: Backend) {
        let mut event_loop = loop_builder(backend).build_local().unwrap();
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let received_count = Arc::new(AtomicUsize::new(0));
        (0..1000).for_each(|_| sender.send(()).unwrap());
        let counter = received_count.clone();
        let drain = async move {
            while receiver.recv().await.is_some() {
                counter.fetch_add(1, Relaxed);
            }
        };
        spawn_local(drain).unwrap();
        for turns in 1..=5 {
            event_loop.turn(Duration::ZERO).unwrap();
            assert!((100 * turns..=128 * turns).contains(&received_count.load(Relaxed)));
        }
    }

    fn blocking_on_tokio_works_in_a_handler_and_panics_in_a_future(backend: Backend) {
        let group = build_group(backend, 1);
        let (sender, mut receiver) = mpsc::channel(4);
        let block = move || sender.blocking_send(build_tokio_runtime().block_on(async { 7 })).unwrap();
        let in_future = block.clone();
        let result = group
            .next()
            .spawn(async move {
                use_tokio().await;
                in_future();
            })
            .unwrap()
            .join();
        assert!(matches!(result, Err(JoinError::Panicked(_))));
        let server = group.listen(ANY_PORT, move || {
            let block = block.clone();
            on_data(move |_, _| block())
        });
        connect(server.unwrap().local_addr()).write_all(b"?").unwrap();
        assert_eq!(receiver.blocking_recv(), Some(7));
    }

    fn loop_inside_another_runtime_runs_tokio_on_a_separate_thread(backend: Backend) {
        let inside = build_tokio_runtime().block_on(async { run_on_loop(backend, use_tokio()) });
        assert_ne!(inside, thread::current().id());

        let mut event_loop = loop_builder(backend).build_local().unwrap();
        assert_eq!(event_loop.block_on(use_tokio()).unwrap(), thread::current().id());
        let moved = build_tokio_runtime().block_on(async move { event_loop.block_on(use_tokio()).unwrap() });
        assert_ne!(moved, thread::current().id());
    }

    fn an_aborted_tokio_task_ends_its_stream_in_eof(backend: Backend) {
        run_on_loop(backend, async {
            let (mut client, mut server) = connect_pair().await;
            let task = tokio::spawn(async move {
                _ = server.write_all(b"half").await;
                pending::<()>().await;
            });
            client.read_exact(&mut [0; 4]).await.unwrap();
            task.abort();
            assert_eq!(client.read_u8().await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        });
    }

    fn loop_shutdown_drops_tokio_tasks_and_waits_for_blocking_tasks(backend: Backend) {
        let event_loop = build_loop(backend);
        let (notifier, dropped) = drop_notifier();
        let is_done = Arc::new(AtomicBool::new(false));
        let (started_sender, started_receiver) = channel();
        let done = is_done.clone();
        let start = async move {
            let (release_sender, release_receiver) = channel::<()>();
            tokio::spawn(async move {
                pending::<()>().await;
                drop((notifier, release_sender));
            });
            tokio::task::spawn_blocking(move || {
                _ = started_sender.send(());
                _ = release_receiver.recv();
                done.store(true, Relaxed);
            });
        };
        event_loop.spawn(start).unwrap().join().unwrap();
        receive_event(&started_receiver);
        event_loop.shutdown_gracefully(Duration::ZERO, 10 * TEST_TIMEOUT).unwrap();
        assert!(event_loop.await_termination(TEST_TIMEOUT).unwrap());
        assert!(dropped.try_recv().is_ok() && is_done.load(Relaxed));
    }

    fn stall_is_reported_for_one_long_tokio_poll_and_not_for_many_short_ones(backend: Backend) {
        let (stall_sender, stalls) = channel();
        let builder = loop_builder(backend).stall_threshold(100 * MILLISECOND);
        let event_loop = builder.on_stall(move |stall| _ = stall_sender.send(stall.clone())).build().unwrap();
        let work = async {
            for _ in 0..300 {
                thread::sleep(MILLISECOND);
                tokio::task::yield_now().await;
            }
            thread::sleep(1100 * MILLISECOND);
        };
        event_loop.spawn(async { drop(tokio::spawn(work)) }).unwrap();
        // CPU load may delay a short poll, but not by 900 ms.
        let stall = std::iter::repeat_with(|| receive_event(&stalls))
            .find(|stall| stall.duration > 900 * MILLISECOND);
        assert_eq!(stall.unwrap().culprit, "a tokio task");
        assert!(event_loop.metrics().stalls <= 2);
    }

    fn spawn_blocking_returns_its_value_or_its_panic(backend: Backend) {
        let result = run_on_loop(backend, async {
            let thread = spawn_local(spawn_blocking(|| thread::current().id())?)?.await??;
            assert_ne!(thread, thread::current().id());
            io::Result::Ok(spawn_blocking(|| panic!("on purpose"))?.await)
        });
        assert!(
            matches!(result.unwrap(), Err(JoinError::Panicked(panic)) if panic.message() == "on purpose")
        );
        assert!(spawn_blocking(|| ()).is_err());
    }

    fn tokio_tasks_outlive_run_until_and_are_dropped_with_the_group(backend: Backend) {
        let group = build_group(backend, 1);
        let (notifier, dropped) = drop_notifier();
        let (resume_sender, resume_receiver) = oneshot::channel();
        let start = async move {
            tokio::spawn(async move {
                pending::<()>().await;
                drop(notifier);
            });
            [tokio::spawn(async {
                resume_receiver.await.unwrap();
                use_tokio().await;
            })]
        };
        let [job] = group.next().spawn(start).unwrap().join().unwrap();
        build_tokio_runtime().block_on(async {
            group.run_until(async {}).await.unwrap();
            assert_eq!(group.state(), State::Terminated);
            resume_sender.send(()).unwrap();
            job.await.unwrap();
            assert!(dropped.try_recv().is_err());
            drop(group);
            receive_event(&dropped);
        });
    }

    fn a_supplied_runtime_runs_the_tasks_of_every_loop(backend: Backend) {
        let runtime = build_tokio_runtime();
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel::<()>();
        let driver = thread::spawn(move || runtime.block_on(stopped));
        let group =
            EventLoopGroup::builder().backend(backend).loops(2).tokio_runtime(handle).build().unwrap();
        for _ in 0..2 {
            assert_eq!(group.next().spawn(use_tokio()).unwrap().join().unwrap(), driver.thread().id());
        }
        stop.send(()).unwrap();
        driver.join().unwrap().unwrap();
    }

    fn loop_state_is_dropped_inside_tokios_context(backend: Backend) {
        #[derive(Default)]
        struct ContextProbe(std::cell::OnceCell<std::sync::mpsc::Sender<bool>>);
        impl Drop for ContextProbe {
            fn drop(&mut self) {
                self.0.get().unwrap().send(tokio::runtime::Handle::try_current().is_ok()).unwrap();
            }
        }
        let event_loop = build_loop(backend);
        let (sender, has_context) = channel();
        event_loop
            .spawn(async move { local::state::<ContextProbe>().0.set(sender).unwrap() })
            .unwrap()
            .join()
            .unwrap();
        event_loop.shutdown_gracefully(Duration::ZERO, TEST_TIMEOUT).unwrap();
        assert!(receive_event(&has_context));
    }

    fn a_future_that_yields_is_polled_once_in_a_turn(backend: Backend) {
        let mut event_loop = loop_builder(backend).build_local().unwrap();
        let poll_count = Arc::new(AtomicUsize::new(0));
        let counter = poll_count.clone();
        spawn_local(async move {
            loop {
                counter.fetch_add(1, Relaxed);
                tokio::task::yield_now().await;
            }
        })
        .unwrap();
        for turn_count in 1..=5 {
            event_loop.turn(Duration::ZERO).unwrap();
            assert_eq!(poll_count.load(Relaxed), turn_count);
        }
    }

    fn tokio_starts_awaits_and_stops_a_group(backend: Backend) {
        build_tokio_runtime().block_on(async {
            let group = build_group(backend, 2);
            let (stop, stopped) = oneshot::channel::<()>();
            let server = group.listen_async(ANY_PORT, async |mut stream| {
                stream.write_all(b"hello").await?;
                tokio::spawn(stopping()).await?;
                stopping().await;
                stream.write_all(b"bye").await
            });
            let mut client = tokio::net::TcpStream::connect(server.unwrap().local_addr()).await.unwrap();
            let run_client = async {
                client.read_exact(&mut [0; 5]).await.unwrap();
                stop.send(()).unwrap();
                let mut rest = String::new();
                client.read_to_string(&mut rest).await.unwrap();
                drop(client);
                rest
            };
            let (ended, awaited, rest) =
                tokio::join!(group.run_until(stopped), group.run_until(pending::<()>()), run_client);
            ended.and(awaited).unwrap();
            assert_eq!((rest.as_str(), group.state()), ("bye", State::Terminated));
        });
    }
);

#[test]
fn a_group_that_never_started_stops_from_a_loop() {
    let group = EventLoopGroup::new().unwrap();
    block_on(group.run_until(async {})).unwrap().unwrap();
    assert_eq!(group.state(), State::Terminated);
}

#[test]
fn block_on_cancels_remaining_tokio_tasks_and_closes_their_streams() {
    let listener = std::net::TcpListener::bind(ANY_PORT).unwrap();
    let address = listener.local_addr().unwrap();
    let peer = thread::spawn(move || listener.accept().unwrap().0.read_to_end(&mut Vec::new()));
    let spawn_pending_task = async {
        let mut stream = Stream::connect(address).await.unwrap();
        let (written_sender, written_receiver) = oneshot::channel();
        tokio::spawn(async move {
            _ = written_sender.send(stream.write_all(b"half").await);
            pending::<()>().await;
        });
        written_receiver.await.unwrap().unwrap();
        local::event_loop().unwrap()
    };
    let event_loop = block_on(spawn_pending_task).unwrap();
    assert_eq!(peer.join().unwrap().unwrap(), 4);
    assert_eq!(event_loop.state(), State::Terminated);
}

#[cfg(feature = "test-util")]
fn check_virtual_clock() {
    let test = TestLoop::new();
    let (event_sender, events) = channel();
    let start_time = local::now();
    let client = test.accept_async(async move |mut stream| {
        let ticks = event_sender.clone();
        tokio::spawn(async move {
            let mut interval = tokio::time::interval(HOUR);
            let start = interval.tick().await;
            while ticks.send(("tick", interval.tick().await - start)).is_ok() {}
        });
        sleep(Duration::from_micros(200)).await;
        event_sender.send(("ours", local::now() - start_time)).unwrap();
        tokio::time::timeout(HOUR / 2, stream.read_u8()).await.unwrap_err();
        event_sender.send(("timeout", local::now() - start_time)).unwrap();
        stream.write_all(b"late").await
    });
    test.advance(HOUR / 2);
    assert_eq!(events.try_iter().collect::<Vec<_>>(), [("ours", Duration::from_micros(200))]);
    test.advance(3 * HOUR / 2);
    let expected = [("timeout", HOUR / 2 + MILLISECOND), ("tick", HOUR), ("tick", 2 * HOUR)];
    assert_eq!(events.try_iter().collect::<Vec<_>>(), expected);
    assert_eq!((test.elapsed(), client.saw_eof()), (2 * HOUR, true));
    test.stall(HOUR);
    test.settle();
    assert_eq!(events.try_iter().collect::<Vec<_>>(), [("tick", 3 * HOUR)]);
}

#[cfg(feature = "test-util")]
#[test]
fn tokios_timers_follow_the_test_loops_clock() {
    check_virtual_clock();
}

#[cfg(feature = "test-util")]
#[tokio::test]
async fn a_test_loop_works_under_tokio_test() {
    check_virtual_clock();
}
