//! Starting, shutting down and dropping loops and groups.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use crate::support::*;
use ringloop::{Builder, Conn, ErrorKind, EventLoop, EventLoopGroup, Handler, Refusal, State, Status, local};
use rustix::thread::{CpuSet, sched_getaffinity};

const NO_QUIET_PERIOD: Duration = Duration::ZERO;

fn get_allowed_cpus() -> Vec<usize> {
    let cpus = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&cpu| cpus.is_set(cpu)).collect()
}

/// Echoes, and stays open until the peer closes. Sends on the channel in `on_shutdown`.
struct KeepOpenOnShutdown(mpsc::Sender<()>);

impl Handler for KeepOpenOnShutdown {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        Echo.on_data(conn, data)
    }

    fn on_shutdown(&mut self, _: &mut Conn<'_>) {
        self.0.send(()).unwrap();
    }
}

/// Replies to any request with these bytes.
struct FixedReply(Vec<u8>);

impl Handler for FixedReply {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        conn.write(&self.0);
        data.len()
    }
}

fn resubmit_task() {
    let _ = local::execute(resubmit_task);
}

fn resubmit_tail_task() {
    let _ = local::execute_tail(resubmit_tail_task);
}

fn reregister_hook() {
    let _ = local::on_shutdown(reregister_hook);
}

/// With a small `queue_capacity`, more timers are always due than the task queue can hold.
fn schedule_always_due_timers() {
    for _ in 0..10 {
        local::schedule_at_fixed_rate(Duration::ZERO, Duration::from_nanos(1), || {}).unwrap();
    }
}

on_both_backends!(
    fn the_state_advances_from_not_started_to_terminated(backend: Backend) {
        let event_loop = build_loop(backend);
        assert_eq!((event_loop.state(), event_loop.in_event_loop()), (State::NotStarted, false));
        let block_guard = block_loop(&event_loop);
        assert_eq!(event_loop.state(), State::Started);
        event_loop.shutdown_gracefully(NO_QUIET_PERIOD, NO_QUIET_PERIOD).unwrap();
        assert_eq!(event_loop.state(), State::ShuttingDown);
        let try_submit = || local::submit(|| {}).map(drop).map_err(|refused| refused.reason());
        let (report, reports) = mpsc::channel();
        let hook = move || {
            local::execute(move || report.send((local::event_loop().unwrap().state(), try_submit())).unwrap())
        };
        event_loop.on_shutdown(move || hook().unwrap()).unwrap();
        assert!(!event_loop.await_termination(Duration::from_millis(1)).unwrap());
        drop(block_guard);
        assert_eq!(receive_event(&reports), (State::Shutdown, Err(Refusal::ShutDown)));
        assert!(event_loop.await_termination(Duration::MAX).unwrap());
        assert_eq!(event_loop.state(), State::Terminated);
    }

    fn concurrent_first_submissions_start_one_thread(backend: Backend) {
        let event_loop = build_loop(backend);
        let start = Barrier::new(4);
        let threads: HashSet<_> = thread::scope(|scope| {
            let get_loop_thread_id = || {
                start.wait();
                call_on_loop(&event_loop, || thread::current().id())
            };
            [(); 4].map(|()| scope.spawn(get_loop_thread_id)).map(|caller| caller.join().unwrap()).into()
        });
        assert_eq!(threads.len(), 1);
    }

    fn the_shutdown_timeout_stops_work_that_resubmits_itself(backend: Backend) {
        let cases: [(u32, fn()); 5] = [
            (50, resubmit_task),
            (100, resubmit_task),
            (50, resubmit_tail_task),
            (50, || [reregister_hook, resubmit_task].iter().for_each(|work| work())),
            (100, schedule_always_due_timers),
        ];
        for (ratio, work) in cases {
            let event_loop = loop_builder(backend).io_ratio(ratio).queue_capacity(4).build().unwrap();
            let hook = event_loop.on_shutdown(|| {}).unwrap();
            event_loop.execute(work).unwrap();
            wait_until("more than 100 tasks have run", || event_loop.metrics().tasks > 100);
            event_loop.shutdown_gracefully(Duration::from_millis(10), Duration::from_millis(20)).unwrap();
            assert!(event_loop.await_termination(TEST_TIMEOUT).unwrap());
            assert_eq!(hook.status(), Status::Done);
        }
    }

    fn dropping_the_last_handle_runs_what_is_queued_and_cancels_the_timers(backend: Backend) {
        let event_loop = build_loop(backend);
        let timer = event_loop.schedule(HOUR, || {}).unwrap();
        drop(event_loop.clone());
        assert_eq!(event_loop.state(), State::Started);
        let hook = event_loop.on_shutdown(|| {}).unwrap();
        let lazy = Arc::<AtomicUsize>::default();
        let runs = lazy.clone();
        event_loop.execute_lazy(move || _ = runs.fetch_add(1, SeqCst)).unwrap();
        drop(event_loop);
        assert_eq!((timer.status(), hook.status(), lazy.load(SeqCst)), (Status::Cancelled, Status::Done, 1));
    }

    fn the_last_handle_may_be_dropped_by_a_task(backend: Backend) {
        let event_loop = build_loop(backend);
        let block_guard = block_loop(&event_loop);
        let hook = event_loop.on_shutdown(|| "ended").unwrap();
        let last_handle = event_loop.clone();
        event_loop.execute(move || drop(last_handle)).unwrap();
        drop((event_loop, block_guard));
        assert_eq!(hook.join().unwrap(), "ended");
    }

    fn the_last_handle_may_be_dropped_as_the_loops_thread_exits(backend: Backend) {
        thread_local! {
            static STORED_HANDLE: RefCell<Option<(EventLoop, mpsc::Sender<()>)>> =
                const { RefCell::new(None) };
        }
        let event_loop = build_loop(backend);
        let (sender, receiver) = mpsc::channel();
        call_on_loop(&event_loop, || STORED_HANDLE.set(Some((local::event_loop().unwrap(), sender))));
        let block_guard = block_loop(&event_loop);
        event_loop.shutdown_now();
        drop((event_loop, block_guard));
        assert_eq!(receiver.recv_timeout(TEST_TIMEOUT), Err(mpsc::RecvTimeoutError::Disconnected));
    }

    fn a_group_returns_its_named_loops_round_robin(backend: Backend) {
        let group = EventLoopGroup::builder().backend(backend).loops(3).thread_name("web").build().unwrap();
        let name = || thread::current().name().unwrap().to_owned();
        assert_eq!(call_on_loop(group.next(), name), "web-0");
        assert_eq!(group.loops()[1].state(), State::NotStarted);
        assert_eq!([(); 3].map(|()| call_on_loop(group.next(), name)), ["web-1", "web-2", "web-0"]);
        let results = group.submit_to_each(move |index| format!("{index}:{}", name())).unwrap();
        let results: Vec<_> = results.into_iter().map(|task| task.join().unwrap()).collect();
        assert_eq!(results, ["0:web-0", "1:web-1", "2:web-2"]);
    }

    fn a_rejection_by_one_loop_cancels_submit_to_each_on_the_others(backend: Backend) {
        let group = build_group(backend, 2);
        let runs = Arc::<AtomicUsize>::default();
        let block_guard = block_loop(&group.loops()[0]);
        let count = runs.clone();
        group.loops()[1].shutdown_now();
        let refused = group.submit_to_each(move |_| count.fetch_add(1, SeqCst));
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::ShutDown);
        drop((block_guard, group));
        assert_eq!(runs.load(SeqCst), 0);
    }

    fn loops_are_pinned_to_cpus_in_pin_to_order(backend: Backend) {
        let cpus: Vec<_> = get_allowed_cpus().into_iter().rev().take(2).collect();
        let group = EventLoopGroup::builder().backend(backend).pin_to(cpus.clone()).build().unwrap();
        let pinned: Vec<_> =
            group.loops().iter().flat_map(|event_loop| call_on_loop(event_loop, get_allowed_cpus)).collect();
        assert_eq!(pinned, cpus);
    }

    fn a_group_has_terminated_only_when_every_loop_has(backend: Backend) {
        let group = build_group(backend, 2);
        let block_guard = block_loop(&group.loops()[1]);
        assert_eq!(
            group.shutdown_gracefully(HOUR, NO_QUIET_PERIOD).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        assert_eq!(group.state(), State::NotStarted);
        group.shutdown_now();
        assert!(group.loops()[0].await_termination(TEST_TIMEOUT).unwrap());
        assert!(!group.await_termination(Duration::from_millis(1)).unwrap());
        assert_eq!(group.state(), State::Shutdown);
        drop(block_guard);
        assert!(group.await_termination(TEST_TIMEOUT).unwrap());
        assert_eq!(group.state(), State::Terminated);
    }

    fn dropping_a_group_terminates_loops_that_still_have_handles(backend: Backend) {
        for started in 0..=2 {
            let group = build_group(backend, 2);
            let handles = group.loops().to_vec();
            handles[..started].iter().for_each(|event_loop| call_on_loop(event_loop, || {}));
            drop(group);
            for event_loop in handles {
                assert_eq!(event_loop.state(), State::Terminated);
                assert_eq!(event_loop.execute(|| {}).unwrap_err().reason(), Refusal::ShutDown);
            }
        }
    }

    fn every_loop_keeps_its_timers_until_the_groups_last_connection_closes(backend: Backend) {
        let group = build_group(backend, 2);
        let (shutdown_tx, shutdown_rx) = mpsc::channel();
        let server =
            group.loops()[0].listen(ANY_PORT, move || KeepOpenOnShutdown(shutdown_tx.clone())).unwrap();
        let client = connect(server.local_addr());
        assert_echoes(&client, b"before");
        let hooks = [0, 1].map(|index| group.loops()[index].on_shutdown(|| {}).unwrap());
        group.shutdown_gracefully(NO_QUIET_PERIOD, HOUR).unwrap();
        receive_event(&shutdown_rx);
        for event_loop in group.loops() {
            event_loop.schedule(Duration::from_millis(10), || {}).unwrap().join().unwrap();
        }
        assert_echoes(&client, b"while draining");
        assert!(hooks.iter().all(|hook| hook.status() == Status::Pending));
        drop(client);
        assert!(group.await_termination(TEST_TIMEOUT).unwrap());
        assert!(hooks.iter().all(|hook| hook.status() == Status::Done));
    }

    fn the_shutdown_timeout_resets_a_connection_that_stays_open(backend: Backend) {
        let group = build_group(backend, 2);
        let (shutdown_tx, _shutdown_rx) = mpsc::channel();
        let server = group.listen(ANY_PORT, move || KeepOpenOnShutdown(shutdown_tx.clone())).unwrap();
        let client = connect(server.local_addr());
        assert_echoes(&client, b"before");
        group.shutdown_gracefully(NO_QUIET_PERIOD, Duration::from_millis(20)).unwrap();
        assert!(group.await_termination(TEST_TIMEOUT).unwrap());
        assert_is_reset(&client);
    }

    fn a_graceful_shutdown_delivers_a_reply_that_is_still_queued(backend: Backend) {
        let group = build_group(backend, 2);
        let expected = random_bytes(1, 8 << 20);
        let reply = expected.clone();
        let server = group.listen(ANY_PORT, move || FixedReply(reply.clone())).unwrap();
        let mut client = connect(server.local_addr());
        client.write_all(b"?").unwrap();
        let first = read_exactly(&client, 1);
        group.shutdown_gracefully(NO_QUIET_PERIOD, HOUR).unwrap();
        assert!([first, read_to_end(client)].concat() == expected);
        assert!(group.await_termination(TEST_TIMEOUT).unwrap());
    }

    fn a_local_loop_owns_the_callers_thread_until_it_ends(backend: Backend) {
        let mut event_loop = loop_builder(backend).build_local().unwrap();
        let handle = event_loop.handle().clone();
        assert!(handle.in_event_loop());
        assert_eq!(loop_builder(backend).build_local().unwrap_err().kind(), ErrorKind::WrongThread);
        assert!(event_loop.turn(Duration::from_millis(1)).unwrap(), "an idle turn returns at its timeout");
        handle.shutdown_now();
        assert_eq!([(); 2].map(|()| event_loop.turn(HOUR).unwrap()), [false; 2]);
        assert_eq!((handle.state(), handle.in_event_loop()), (State::Terminated, false));
        assert!(loop_builder(backend).build_local().unwrap().handle().in_event_loop());
    }

    fn a_local_loop_serves_other_threads_until_one_shuts_it_down(backend: Backend) {
        let event_loop = loop_builder(backend).build_local().unwrap();
        let handle = event_loop.handle().clone();
        let server = handle.listen(ANY_PORT, || Echo).unwrap();
        let address = server.local_addr();
        let other = thread::spawn(move || {
            assert_echoes(connect(address), b"hello");
            let loop_thread = call_on_loop(&handle, || thread::current().id());
            handle.shutdown_gracefully(NO_QUIET_PERIOD, HOUR).unwrap();
            (loop_thread, handle.await_termination(TEST_TIMEOUT).unwrap())
        });
        event_loop.run().unwrap();
        assert_eq!(other.join().unwrap(), (thread::current().id(), true));
    }
);

#[test]
fn a_group_has_a_loop_for_each_core_by_default() {
    assert_eq!(EventLoopGroup::new().unwrap().loops().len(), thread::available_parallelism().unwrap().get());
}

#[test]
fn an_invalid_setting_is_named_in_the_error() {
    let builder = EventLoopGroup::builder;
    let cases: [(Builder<EventLoopGroup>, &str); 10] = [
        (builder().loops(0), "0 loops"),
        (builder().loops(usize::MAX), "loops is outside"),
        (builder().io_ratio(0), "ratio 0"),
        (builder().io_ratio(101), "ratio 101"),
        (builder().queue_capacity(0), "capacity of 0"),
        (builder().pin_to([]), "is empty"),
        (builder().pin_to([1 << 20]), "CPU 1048576"),
        (builder().thread_name("a\0b"), "NUL"),
        (builder().blocking_pool(0, 1), "0 threads"),
        (builder().ring_buffers(3), "3"),
    ];
    for (builder, cause) in cases {
        let error = builder.build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert!(error.to_string().contains(cause), "{error}");
    }
}
