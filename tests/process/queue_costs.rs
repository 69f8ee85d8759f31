//! Counts the allocations, retained memory and eventfd writes of the task queues.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{hint, io, thread};

use crate::support::*;
use ringloop::{EventLoop, Refusal, Wait, local};

const MEBIBYTE: isize = 1 << 20;

fn make_small_task() -> impl FnOnce() + Send + 'static {
    let payload = [7u64; 8];
    move || _ = hint::black_box(payload)
}

/// Returns this thread's number of `write` calls, from `/proc`.
fn count_write_calls() -> u64 {
    read_proc_value("/proc/thread-self/io", "syscw:") as u64
}

/// Waits until the live heap size is less than 1 MiB above `before`.
#[track_caller]
fn assert_memory_freed(before: isize) {
    wait_until("the memory is freed", || allocations::live_bytes() < before + MEBIBYTE);
}

/// Submits until the loop refuses, and returns how many tasks it accepted.
fn submit_until_refused(event_loop: &EventLoop, runs: &Arc<AtomicUsize>) -> usize {
    let submit = |number: &usize| {
        let runs = runs.clone();
        let task = move || _ = runs.fetch_add(1, SeqCst);
        // Yielding lets the loop sleep, so that wakeups race with its termination.
        thread::yield_now();
        let outcome =
            if number.is_multiple_of(3) { event_loop.execute_tail(task) } else { event_loop.execute(task) };
        outcome.inspect_err(|refused| assert_eq!(refused.reason(), Refusal::ShutDown)).is_ok()
    };
    (0..).take_while(submit).count()
}

/// The library logs a failed write to the eventfd as an error.
static ERRORS: LogRecorder = LogRecorder::containing("");

on_both_backends!(
    fn a_small_task_from_the_loops_thread_allocates_nothing(backend: Backend) {
        let mut event_loop = loop_builder(backend).build_local().unwrap();
        let mut round = || {
            let before = allocations::count();
            for _ in 0..20 {
                local::execute(make_small_task()).unwrap();
                local::execute_tail(make_small_task()).unwrap();
                event_loop.handle().execute(make_small_task()).unwrap();
            }
            event_loop.turn(Duration::ZERO).unwrap();
            allocations::count() - before
        };
        assert!((0..10).map(|_| round()).sum::<u64>() > 0, "the queues grow at first");
        assert_eq!((0..1000).map(|_| round()).sum::<u64>(), 0);
    }

    fn a_small_task_from_another_thread_allocates_nothing_on_either_thread(backend: Backend) {
        let event_loop = build_loop(backend);
        let barrier = Arc::new(Barrier::new(2));
        let loop_allocations = Arc::<AtomicUsize>::default();
        // The loop is blocked while each burst is submitted, so that every round reaches the same queue
        // length.
        let round = || {
            let shared_barrier = barrier.clone();
            let loop_allocations = loop_allocations.clone();
            let wait_for_the_burst = move || {
                loop_allocations.store(allocations::count() as usize, SeqCst);
                shared_barrier.wait();
                shared_barrier.wait();
            };
            event_loop.execute(wait_for_the_burst).unwrap();
            barrier.wait();
            (0..200).for_each(|_| event_loop.execute(make_small_task()).unwrap());
            barrier.wait();
            while event_loop.pending_tasks() > 0 {
                thread::yield_now();
            }
        };
        let count_allocations = || allocations::count() + loop_allocations.load(SeqCst) as u64;
        let allocations = allocations::min_over_rounds(|| {
            let before = count_allocations();
            (0..20).for_each(|_| round());
            count_allocations() - before
        });
        assert_eq!(allocations, 0);
    }

    fn a_timer_that_is_scheduled_and_cancelled_allocates_only_its_handle(backend: Backend) {
        let _event_loop = loop_builder(backend).build_local().unwrap();
        let schedule_and_cancel =
            || (0..10_000).for_each(|_| assert!(local::schedule(HOUR, make_small_task()).unwrap().cancel()));
        schedule_and_cancel();
        let before = (allocations::count(), allocations::thread_live_bytes());
        schedule_and_cancel();
        assert_eq!((allocations::count() - 10_000, allocations::thread_live_bytes()), before);
    }

    fn nothing_is_written_to_wake_a_loop_that_is_awake(backend: Backend) {
        let event_loop = build_loop(backend);
        let block_guard = block_loop(&event_loop);
        let before = (count_write_calls(), event_loop.metrics().wakeups);
        for _ in 0..2000 {
            event_loop.execute(|| {}).unwrap();
            event_loop.execute_tail(|| {}).unwrap();
            event_loop.schedule(Duration::ZERO, || {}).unwrap().cancel();
        }
        assert_eq!((count_write_calls(), event_loop.metrics().wakeups), before);
        drop(block_guard);
        let count_writes_on_loop = || {
            let event_loop = local::event_loop().unwrap();
            let before = count_write_calls();
            (0..1000).for_each(|_| event_loop.execute(|| {}).unwrap());
            count_write_calls() - before
        };
        assert_eq!(call_on_loop(&event_loop, count_writes_on_loop), 0);
    }

    fn each_wake_up_is_one_write_and_ends_one_sleep(backend: Backend) {
        let event_loop = loop_builder(backend).wait(Wait::Sleep).build().unwrap();
        let before = count_write_calls();
        wait_until("wakeups >= 20", || {
            (0..100).for_each(|_| event_loop.execute(|| {}).unwrap());
            event_loop.metrics().wakeups >= 20
        });
        let metrics = event_loop.metrics();
        assert_eq!(count_write_calls() - before, metrics.wakeups);
        assert!(metrics.wakeups <= metrics.turns + 1, "{metrics:?}");
    }

    fn the_memory_of_a_burst_is_freed(backend: Backend) {
        run_in_child(|| {
            let event_loop = build_loop(backend);
            let block_guard = block_loop(&event_loop);
            let before = allocations::live_bytes();
            let burst = |event_loop: &EventLoop| {
                for _ in 0..40_000 {
                    event_loop.execute(make_small_task()).unwrap();
                    event_loop.execute_tail(make_small_task()).unwrap();
                    event_loop.schedule(Duration::ZERO, || {}).unwrap();
                }
                (0..100_000).map(|_| event_loop.schedule(HOUR, || {}).unwrap()).collect::<Vec<_>>()
            };
            let remote_timers = burst(&event_loop);
            assert!(allocations::live_bytes() > before + 10 * MEBIBYTE);
            drop(block_guard);
            let local_timers = call_on_loop(&event_loop, move || burst(&local::event_loop().unwrap()));
            assert!(remote_timers.into_iter().chain(local_timers).all(|timer| timer.cancel()));
            assert_memory_freed(before);
        });
    }

    fn a_dropped_group_leaks_no_descriptor_and_no_memory(backend: Backend) {
        run_in_child(|| {
            let use_and_drop = |round: usize| {
                let group = build_group(backend, 2);
                let probe = Arc::new(());
                for event_loop in &group.loops()[..round % 3] {
                    let captured = (probe.clone(), event_loop.clone());
                    let memory = vec![0u8; MEBIBYTE as usize];
                    event_loop.schedule(HOUR, move || drop((captured, memory))).unwrap();
                }
                drop(group);
                assert_eq!(Arc::strong_count(&probe), 1);
            };
            let before = (count_descriptors(), allocations::live_bytes());
            (0..30).for_each(use_and_drop);
            wait_until("the descriptors are closed", || count_descriptors() <= before.0);
            wait_until("the memory is freed", || allocations::live_bytes() < before.1 + 16 * 1024);
        });
    }

    fn submitting_during_shutdown_loses_nothing_and_writes_to_no_closed_eventfd(backend: Backend) {
        run_in_child(|| {
            ERRORS.listen(log::LevelFilter::Error);
            for round in 0..40 {
                let event_loop = loop_builder(backend).wait(Wait::Sleep).build().unwrap();
                let runs = Arc::<AtomicUsize>::default();
                let (accepted, socket_pairs) = thread::scope(|scope| {
                    let threads = [(); 4].map(|()| scope.spawn(|| submit_until_refused(&event_loop, &runs)));
                    wait_until("tasks are running", || runs.load(SeqCst) > round);
                    match round % 2 {
                        0 => event_loop.shutdown_now(),
                        _ => event_loop.shutdown_gracefully(Duration::ZERO, Duration::ZERO).unwrap(),
                    }
                    assert!(event_loop.await_termination(TEST_TIMEOUT).unwrap());
                    // These sockets reuse the loop's descriptor numbers, so they would receive a write after
                    // its close.
                    let socket_pairs = [(); 4].map(|()| std::os::unix::net::UnixStream::pair().unwrap());
                    (threads.map(|thread| thread.join().unwrap()).iter().sum::<usize>(), socket_pairs)
                });
                assert_eq!(runs.load(SeqCst), accepted);
                for mut socket in socket_pairs.into_iter().flat_map(<[_; 2]>::from).collect::<Vec<_>>().iter()
                {
                    socket.set_nonblocking(true).unwrap();
                    assert_eq!(
                        io::Read::read(&mut socket, &mut [0]).unwrap_err().kind(),
                        io::ErrorKind::WouldBlock
                    );
                }
            }
            assert_eq!(ERRORS.count(), 0);
        });
    }
);
