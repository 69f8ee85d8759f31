//! Futures are scheduled as ordinary tasks, and their join handles report the result.

use std::cell::{Cell, RefCell};
use std::future::{pending, poll_fn};
use std::rc::Rc;
use std::task::Poll;

use ringloop::asynchronous::{AsyncReadExt, block_on, spawn_local, yield_now};
use ringloop::{JoinError, Refusal};

use super::*;

struct PanickingDestructor;

impl Drop for PanickingDestructor {
    fn drop(&mut self) {
        panic!("in a destructor");
    }
}

on_both_backends!(
    fn a_future_from_another_thread_runs_on_the_loop(backend: Backend) {
        let event_loop = build_loop(backend);
        let loop_handle = event_loop.clone();
        assert!(event_loop.spawn(async move { loop_handle.in_event_loop() }).unwrap().join().unwrap());
    }

    fn polls_and_tasks_run_in_fifo_order(backend: Backend) {
        let log = Rc::new(RefCell::new(Vec::new()));
        let make_logger = |entry| {
            let log = log.clone();
            move || log.borrow_mut().push(entry)
        };
        run_on_loop(backend, async {
            let first_poll = make_logger("first poll");
            let second_poll = make_logger("second poll");
            local::execute(make_logger("before")).unwrap();
            let task = spawn_local(async move {
                first_poll();
                yield_now().await;
                second_poll();
            });
            local::execute(make_logger("after")).unwrap();
            task.unwrap().await.unwrap();
        });
        assert_eq!(*log.borrow(), ["before", "first poll", "after", "second poll"]);
    }

    fn panic_is_returned_by_join_and_the_loop_keeps_running(backend: Backend) {
        let event_loop = build_loop(backend);
        let task = event_loop.spawn(async { panic!("on purpose") }).unwrap();
        let Err::<(), _>(JoinError::Panicked(panic)) = task.join() else {
            panic!("expected JoinError::Panicked")
        };
        assert_eq!(panic.message(), "on purpose");
        assert_eq!(event_loop.spawn(async { 7 }).unwrap().join().unwrap(), 7);
    }

    fn a_panic_in_a_destructor_does_not_end_the_process(backend: Backend) {
        run_on_loop(backend, async {
            let panics_on_drop = PanickingDestructor;
            let unpolled = spawn_local(async move { drop(panics_on_drop) }).unwrap();
            unpolled.cancel();
            drop(spawn_local(async { PanickingDestructor }));
            assert!(matches!(unpolled.await, Err(JoinError::Cancelled)));
            assert_eq!(spawn_local(async { 7 }).unwrap().await.unwrap(), 7);
        });
    }

    fn cancel_drops_the_future_on_its_loop_before_join_returns(backend: Backend) {
        let event_loop = build_loop(backend);
        let (drop_notifier, dropped) = drop_notifier();
        let task = event_loop.spawn(async move {
            let _notifier = drop_notifier;
            pending::<()>().await;
        });
        let loop_thread = event_loop.submit(|| thread::current().id()).unwrap().join().unwrap();
        let task = task.unwrap();
        assert!(!task.is_finished());
        task.cancel();
        assert!(matches!(task.join(), Err(JoinError::Cancelled)));
        assert_eq!(dropped.try_recv(), Ok(loop_thread));
    }

    fn a_finished_task_keeps_its_value_when_cancelled(backend: Backend) {
        run_on_loop(backend, async {
            let task = spawn_local(async { Rc::new(7) }).unwrap();
            poll_until(|| task.is_finished()).await;
            task.cancel();
            assert_eq!(*task.await.unwrap(), 7);
        });
    }

    fn dropping_a_handle_cancels_nothing(backend: Backend) {
        let event_loop = build_loop(backend);
        let (sender, finished) = channel();
        drop(event_loop.spawn(async move {
            sleep(Duration::from_millis(1)).await;
            sender.send(())
        }));
        receive_event(&finished);
    }

    fn full_queue_rejects_spawns_but_not_wakeups(backend: Backend) {
        let mut event_loop = loop_builder(backend).queue_capacity(16).build_local().unwrap();
        let waiting = spawn_local(yield_now()).unwrap();
        let accepted = std::iter::repeat_with(|| local::execute(|| {})).take_while(Result::is_ok).count();
        let refused = spawn_local(async { 7 }).unwrap_err();
        assert_eq!((accepted, refused.reason()), (15, Refusal::Full));
        waiting.cancel();
        assert!(matches!(event_loop.block_on(waiting).unwrap(), Err(JoinError::Cancelled)));
        assert_eq!(event_loop.block_on(refused.into_inner()).unwrap(), 7);
    }

    fn futures_that_are_always_ready_starve_neither_sockets_nor_timers(backend: Backend) {
        let group = build_group(backend, 1);
        let server = group.listen(ANY_PORT, || Echo).unwrap();
        let wakes_itself = poll_fn(|context| {
            context.waker().wake_by_ref();
            Poll::<()>::Pending
        });
        let reads_eof = async {
            let (mut stream, _) = connect_pair().await;
            while stream.read(&mut [0]).await.unwrap() == 0 {}
        };
        let never_sleeps = async {
            loop {
                sleep(Duration::ZERO).await;
            }
        };
        let event_loop = group.next();
        let busy_tasks = [
            event_loop.spawn(wakes_itself).unwrap(),
            event_loop.spawn(reads_eof).unwrap(),
            event_loop.spawn(never_sleeps).unwrap(),
        ];
        let client = connect(server.local_addr());
        (0..20).for_each(|_| assert_echoes(&client, b"still served"));
        event_loop.spawn(sleep(Duration::from_millis(1))).unwrap().join().unwrap();
        assert!(busy_tasks.iter().all(|task| !task.is_finished()));
        busy_tasks.iter().for_each(|task| task.cancel());
    }

    fn completed_tasks_leak_no_memory(backend: Backend) {
        let run_batch = async || {
            for _ in 0..1000 {
                spawn_local(yield_now()).unwrap().await.unwrap();
            }
            allocations::thread_live_bytes()
        };
        run_on_loop(backend, async {
            let before = run_batch().await;
            // Less than one minimal allocation per task, which allows for one reallocation of a queue.
            assert!(run_batch().await - before < 8 * 1000);
        });
    }
);

#[test]
fn block_on_borrows_from_its_caller_and_can_be_called_again() {
    let count = Cell::new(0);
    for _ in 0..2 {
        block_on(async { count.set(count.get() + spawn_local(async { 1 }).unwrap().await.unwrap()) })
            .unwrap();
    }
    assert_eq!(count.get(), 2);
}

#[test]
fn block_on_cancels_remaining_tasks_and_flushes_their_output() {
    let listener = std::net::TcpListener::bind(ANY_PORT).unwrap();
    let address = listener.local_addr().unwrap();
    let peer = thread::spawn(move || {
        let peer = listener.accept().unwrap().0;
        let received = read_exactly(&peer, 10);
        assert_is_reset(&peer);
        received
    });
    let (drop_notifier, dropped) = drop_notifier();
    let task = block_on(async {
        let mut stream = Stream::connect(address).await.unwrap();
        stream.write_all(b"last words").await.unwrap();
        let task = spawn_local(async move {
            let _owned = (stream, drop_notifier);
            pending::<()>().await;
        });
        // Shutdown hooks run after the connections have closed, and before the loop drops the remaining
        // tasks.
        (local::on_shutdown(move || dropped.try_recv().is_ok()).unwrap(), task.unwrap())
    });
    let (hook, task) = task.unwrap();
    assert!(hook.join().unwrap());
    assert!(matches!(task.join(), Err(JoinError::Cancelled)));
    assert_eq!(peer.join().unwrap(), b"last words");
}
