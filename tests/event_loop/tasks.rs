//! Tasks, timers, their handles and the queue's bound.

use std::cell::{Cell, RefCell};
use std::io::{self, Read, Write};
use std::ops::ControlFlow;
use std::pin::pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use std::{panic, thread};

use crate::support::*;
use ringloop::{Backend, ErrorKind, EventLoop, Interest, JoinError, Refusal, Status, local};

fn build_bounded_loop(backend: Backend, capacity: usize) -> EventLoop {
    loop_builder(backend).queue_capacity(capacity).build().unwrap()
}

fn raise_panic() {
    panic::resume_unwind(Box::new("on purpose"));
}

/// Counts its drops.
#[derive(Default)]
struct DropCounter(Arc<AtomicUsize>);

impl DropCounter {
    /// Returns a closure that owns a `DropCounter` and calls `body`, and its drop count.
    fn wrap_closure(body: fn()) -> (impl Fn() + Send + 'static, Arc<AtomicUsize>) {
        let counter = Self::default();
        let count = counter.0.clone();
        let closure = move || {
            let _owned = &counter;
            body();
        };
        (closure, count)
    }
}

impl Drop for DropCounter {
    fn drop(&mut self) {
        self.0.fetch_add(1, SeqCst);
    }
}

struct ChannelWaker(mpsc::Sender<()>);

impl Wake for ChannelWaker {
    fn wake(self: Arc<Self>) {
        self.0.send(()).unwrap();
    }
}

struct OnDrop(fn());

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.0();
    }
}

fn resubmit_until(stop: Arc<AtomicBool>) {
    if !stop.load(SeqCst) {
        let _ = local::execute(move || resubmit_until(stop));
    }
}

on_both_backends!(
    fn join_returns_the_value_the_panic_or_the_cancellation(backend: Backend) {
        let event_loop = build_loop(backend);
        let block_guard = block_loop(&event_loop);
        let value = event_loop.submit(|| 42).unwrap();
        let [failed, cancelled] = [(); 2].map(|()| event_loop.submit(raise_panic).unwrap());
        assert_eq!((value.status(), cancelled.cancel(), cancelled.cancel()), (Status::Pending, true, false));
        assert!(matches!(cancelled.join(), Err(JoinError::Cancelled)));
        drop(block_guard);
        assert!(matches!(failed.join(), Err(JoinError::Panicked(panic)) if panic.message() == "on purpose"));
        assert_eq!((value.cancel(), value.status()), (false, Status::Done));
        assert_eq!(value.join().unwrap(), 42);
    }

    fn an_awaited_handle_wakes_its_latest_waker(backend: Backend) {
        let event_loop = build_loop(backend);
        let block_guard = block_loop(&event_loop);
        let mut handle = pin!(event_loop.submit(|| 42).unwrap());
        let (notify, woken) = mpsc::channel();
        let waker = Waker::from(Arc::new(ChannelWaker(notify)));
        assert!(handle.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        assert!(handle.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        drop(block_guard);
        receive_event(&woken);
        assert!(matches!(handle.poll(&mut Context::from_waker(&waker)), Poll::Ready(Ok(42))));
    }

    fn dropping_a_handle_cancels_nothing(backend: Backend) {
        let event_loop = build_loop(backend);
        let (fire, fired) = mpsc::channel();
        drop(event_loop.schedule(MILLISECOND, move || fire.send(7).unwrap()).unwrap());
        assert_eq!(receive_event(&fired), 7);
    }

    fn blocking_calls_fail_on_a_loop_thread(backend: Backend) {
        let first = build_loop(backend);
        let other = build_bounded_loop(backend, 1);
        let _block_guard = block_loop(&other);
        let pending = other.submit(|| {}).unwrap();
        let other = other.clone();
        call_on_loop(&first, move || {
            assert!(matches!(pending.join(), Err(JoinError::WouldBlock)));
            assert!(matches!(local::submit(|| {}).unwrap().join(), Err(JoinError::WouldBlock)));
            assert_eq!(other.execute_when_room(|| {}).unwrap_err().reason(), Refusal::WouldBlock);
            assert_eq!(other.await_termination(HOUR).unwrap_err().kind(), ErrorKind::WrongThread);
        });
    }

    fn queue_capacity_is_exact_and_a_rejected_closure_is_returned(backend: Backend) {
        let event_loop = build_bounded_loop(backend, 3);
        let block_guard = block_loop(&event_loop);
        for _ in 0..3 {
            event_loop.execute(|| {}).unwrap();
            event_loop.execute_tail(|| {}).unwrap();
        }
        assert_eq!(event_loop.pending_tasks(), 6);
        assert_eq!(event_loop.execute_tail(|| {}).unwrap_err().reason(), Refusal::Full);
        let refused = event_loop.submit(|| "mine").unwrap_err();
        assert_eq!((refused.reason(), refused.into_inner()()), (Refusal::Full, "mine"));
        event_loop.shutdown_now();
        assert_eq!(event_loop.execute(|| {}).unwrap_err().reason(), Refusal::ShutDown);
        drop(block_guard);
        assert!(event_loop.await_termination(TEST_TIMEOUT).unwrap());
        assert_eq!(event_loop.pending_tasks(), 0);
    }

    fn execute_when_room_preserves_the_order_of_each_thread(backend: Backend) {
        let event_loop = build_bounded_loop(backend, 2);
        let (report, reports) = mpsc::channel();
        thread::scope(|scope| {
            for sender in 0..3 {
                let event_loop = &event_loop;
                let report = &report;
                scope.spawn(move || {
                    for number in 0..500 {
                        let report = report.clone();
                        event_loop.execute_when_room(move || report.send((sender, number)).unwrap()).unwrap();
                    }
                });
            }
        });
        let mut expected = [0; 3];
        for (sender, number) in (0..1500).map(|_| receive_event(&reports)) {
            assert_eq!(number, expected[sender]);
            expected[sender] += 1;
        }
    }

    fn a_queue_full_of_lazy_tasks_accepts_tasks_again(backend: Backend) {
        let event_loop = build_bounded_loop(backend, 2);
        while event_loop.execute_lazy(|| {}).is_ok() {}
        wait_until("the queue accepts a task", || event_loop.execute(|| {}).is_ok());
    }

    fn two_loops_that_flood_each_others_tiny_queues_never_deadlock(backend: Backend) {
        /// Submits until the queue of `peer` is full, then retries from a timer, which needs no queue
        /// capacity.
        fn flood(peer: EventLoop, mut remaining: usize, delivered: Arc<AtomicUsize>) {
            while remaining > 0 {
                let delivered = delivered.clone();
                match peer.execute_when_room(move || _ = delivered.fetch_add(1, SeqCst)) {
                    Ok(()) => remaining -= 1,
                    Err(refused) if refused.reason() == Refusal::WouldBlock => break,
                    Err(refused) => panic!("{refused}"),
                }
            }
            if remaining > 0 {
                local::schedule(Duration::from_micros(20), move || flood(peer, remaining, delivered))
                    .unwrap();
            }
        }
        let loops = [(); 2].map(|()| build_bounded_loop(backend, 2));
        let delivered = Arc::<AtomicUsize>::default();
        for (from, to) in [(0, 1), (1, 0)] {
            let peer = loops[to].clone();
            let delivered = delivered.clone();
            loops[from].execute_when_room(move || flood(peer, 1000, delivered)).unwrap();
        }
        wait_until("every task ran", || delivered.load(SeqCst) == 2000);
    }

    fn non_send_tasks_run_in_the_same_order_as_send_tasks(backend: Backend) {
        let mut event_loop = loop_builder(backend).build_local().unwrap();
        let run_order = Rc::new(RefCell::new(String::new()));
        let make_recorder = |name| {
            let run_order = run_order.clone();
            move || run_order.borrow_mut().push(name)
        };
        local::on_shutdown(make_recorder('h')).unwrap();
        local::execute_tail(make_recorder('e')).unwrap();
        local::schedule(Duration::ZERO, make_recorder('t')).unwrap();
        local::schedule_at_fixed_rate(Duration::ZERO, HOUR, make_recorder('r')).unwrap();
        local::schedule_with_fixed_delay(Duration::ZERO, HOUR, make_recorder('d')).unwrap();
        local::execute(make_recorder('x')).unwrap();
        local::submit(make_recorder('s')).unwrap();
        event_loop.turn(Duration::ZERO).unwrap();
        drop(event_loop);
        assert_eq!((run_order.borrow().as_str(), Rc::strong_count(&run_order)), ("xstrdeh", 1));
    }

    fn timers_never_fire_early_and_duration_max_never_fires(backend: Backend) {
        let event_loop = build_loop(backend);
        let never = event_loop.schedule(Duration::MAX, || {}).unwrap();
        let once = event_loop.schedule_at_fixed_rate(Duration::ZERO, Duration::MAX, || {}).unwrap();
        for delay in (0..100).map(|step| Duration::from_micros(7 * step)) {
            let deadline = Instant::now() + delay;
            let timers =
                [event_loop.schedule(deadline, Instant::now), event_loop.schedule(delay, Instant::now)];
            assert!(timers.into_iter().all(|timer| timer.unwrap().join().unwrap() >= deadline));
        }
        assert_eq!([never.status(), once.status()], [Status::Pending; 2]);
        assert_eq!(event_loop.metrics().timers_fired, 201);
    }

    fn a_cancel_that_races_with_its_timer_succeeds_only_if_the_timer_never_runs(backend: Backend) {
        let event_loop = build_loop(backend);
        let runs = Arc::<AtomicUsize>::default();
        let failed_cancels = (0..2000).filter(|round| {
            let runs = runs.clone();
            let timer = event_loop.schedule(Duration::ZERO, move || runs.fetch_add(1, SeqCst)).unwrap();
            (0..round % 50).for_each(|_| thread::yield_now());
            !timer.cancel()
        });
        let failed_cancels = failed_cancels.count();
        drop(event_loop);
        assert_eq!(runs.load(SeqCst), failed_cancels);
    }

    fn thousands_of_repeating_timers_can_be_cancelled_from_another_thread(backend: Backend) {
        let event_loop = build_loop(backend);
        let timer = |_| event_loop.schedule_at_fixed_rate(HOUR, HOUR, || {}).unwrap();
        let timers: Vec<_> = (0..5000).map(timer).collect();
        assert_eq!(call_on_loop(&event_loop, || local::event_loop().unwrap().metrics().pending_timers), 5000);
        assert!(timers.iter().all(|timer| timer.cancel()));
        wait_until("the loop purges cancelled timers without a new task", || {
            event_loop.metrics().pending_timers < 1024
        });
        assert_eq!(call_on_loop(&event_loop, || local::event_loop().unwrap().metrics().pending_timers), 0);
    }

    fn every_closure_is_dropped_exactly_once(backend: Backend) {
        let event_loop = build_bounded_loop(backend, 10);
        let counts = RefCell::new(Vec::new());
        let closure = |body| {
            let (closure, count) = DropCounter::wrap_closure(body);
            counts.borrow_mut().push(count);
            closure
        };
        let drops = || counts.borrow().iter().map(|count| count.load(SeqCst)).collect::<Vec<_>>();
        let block_guard = block_loop(&event_loop);
        let cancelled = [event_loop.submit(closure(|| {})), event_loop.schedule(HOUR, closure(|| {}))];
        assert!(cancelled.iter().flatten().all(|handle| handle.cancel()));
        assert_eq!(drops(), [1, 1], "cancel drops the closure immediately");

        event_loop.execute(closure(|| {})).unwrap();
        event_loop.execute(closure(raise_panic)).unwrap();
        event_loop.execute_tail(closure(raise_panic)).unwrap();
        let _handles_that_outlive_their_closures = [
            event_loop.submit(closure(|| {})),
            event_loop.submit(closure(raise_panic)),
            event_loop.schedule(HOUR, closure(|| {})),
            event_loop.schedule_at_fixed_rate(Duration::ZERO, HOUR, closure(|| {})),
            event_loop.schedule_with_fixed_delay(Duration::ZERO, HOUR, closure(raise_panic)),
            event_loop.on_shutdown(closure(raise_panic)),
        ]
        .map(Result::unwrap);
        event_loop.execute(closure(|| {})).unwrap_err();
        event_loop.schedule(HOUR, closure(|| {})).unwrap_err();
        event_loop.schedule_at_fixed_rate(HOUR, Duration::ZERO, closure(|| {})).unwrap_err();
        drop(block_guard);
        call_on_loop(&event_loop, || {});
        event_loop.schedule(MILLISECOND, || {}).unwrap().join().unwrap();
        event_loop.shutdown_now();
        event_loop.submit(closure(|| {})).unwrap_err();
        assert!(event_loop.await_termination(TEST_TIMEOUT).unwrap());
        assert_eq!(drops(), [1; 15]);
    }

    fn a_destructor_may_use_the_loop_or_panic(backend: Backend) {
        let event_loop = build_loop(backend);
        let hook = event_loop.on_shutdown(|| "reached").unwrap();
        call_on_loop(&event_loop, || {
            let use_the_loop = || assert!(local::schedule(HOUR, || {}).unwrap().cancel());
            let timer = |guard: OnDrop| local::schedule(HOUR, move || drop(guard)).unwrap();
            assert!(timer(OnDrop(use_the_loop)).cancel());
            timer(OnDrop(use_the_loop));
            timer(OnDrop(raise_panic));
            local::submit(|| OnDrop(raise_panic)).unwrap();
            local::execute(|| panic::resume_unwind(Box::new(OnDrop(raise_panic)))).unwrap();
        });
        drop(event_loop);
        assert_eq!(hook.join().unwrap(), "reached");
    }

    fn a_task_that_resubmits_itself_leaves_echo_responsive(backend: Backend) {
        let event_loop = build_loop(backend);
        let stop = Arc::<AtomicBool>::default();
        let server = event_loop.listen(ANY_PORT, || Echo).unwrap();
        let flag = stop.clone();
        event_loop.execute(move || resubmit_until(flag)).unwrap();
        let client = connect(server.local_addr());
        (0..100).for_each(|_| assert_echoes(&client, b"still there?"));
        let tasks = event_loop.metrics().tasks;
        wait_until("the task has run 1000 more times", || event_loop.metrics().tasks > tasks + 1000);
        stop.store(true, SeqCst);
    }

    fn set_io_ratio_takes_effect_on_the_next_turn(backend: Backend) {
        let mut event_loop = loop_builder(backend).build_local().unwrap();
        let handle = event_loop.handle().clone();
        local::execute(|| local::event_loop().unwrap().set_io_ratio(100).unwrap()).unwrap();
        (0..999).for_each(|_| local::execute(|| {}).unwrap());
        for remaining in [1000 - 64, 0] {
            event_loop.turn(Duration::ZERO).unwrap();
            assert_eq!(handle.pending_tasks(), remaining);
        }
        for ratio in [0, 101, 256 + 50] {
            assert_eq!(handle.set_io_ratio(ratio).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        assert_eq!(handle.io_ratio(), 100);
    }

    fn a_watch_is_called_once_a_turn_while_its_source_is_ready(backend: Backend) {
        let mut event_loop = loop_builder(backend).build_local().unwrap();
        let (reader, mut writer) = io::pipe().unwrap();
        let calls = Rc::new(Cell::new(0));
        let count = calls.clone();
        let watch = local::watch(reader, Interest::READABLE, move |reader, _| {
            count.set(count.get() + reader.read(&mut [0]).unwrap());
            ControlFlow::Continue(())
        });
        writer.write_all(b"abc").unwrap();
        for expected in [1, 2, 3, 3] {
            event_loop.turn(Duration::ZERO).unwrap();
            assert_eq!(calls.get(), expected);
        }
        writer.write_all(b"d").unwrap();
        let watch = watch.unwrap();
        assert_eq!([watch.cancel(), watch.cancel()], [true, false]);
        event_loop.turn(Duration::ZERO).unwrap();
        assert_eq!((calls.get(), Rc::strong_count(&calls)), (3, 1));
    }

    fn a_watch_wakes_a_sleeping_loop_and_is_closed_at_shutdown(backend: Backend) {
        let event_loop = build_loop(backend);
        let (reader, mut writer) = io::pipe().unwrap();
        let (report, reports) = mpsc::channel();
        let forward_byte = move |reader: &mut io::PipeReader, _| {
            report.send(read_exactly(reader, 1)).unwrap();
            ControlFlow::Continue(())
        };
        call_on_loop(&event_loop, || local::watch(reader, Interest::READABLE, forward_byte).map(drop))
            .unwrap();
        for byte in [b"a", b"b"] {
            writer.write_all(byte).unwrap();
            assert_eq!(receive_event(&reports), byte);
        }
        drop(event_loop);
        assert_eq!(writer.write(b"c").unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    }
);

#[test]
fn local_calls_are_refused_on_a_thread_that_runs_no_loop() {
    assert_eq!(local::execute(|| {}).unwrap_err().reason(), Refusal::NotOnLoop);
    assert_eq!(local::schedule(HOUR, || 1).unwrap_err().into_inner()(), 1);
    let watch = local::watch(io::pipe().unwrap().0, Interest::READABLE, |_, _| ControlFlow::Break(()));
    assert_eq!(watch.unwrap_err().kind(), ErrorKind::WrongThread);
    assert!(local::event_loop().is_none());
}
