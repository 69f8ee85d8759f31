//! Metrics and stall reports.

use std::io::Write;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use crate::support::*;
use ringloop::testing::TestLoop;
use ringloop::{
    Backend, Builder, Conn, EventLoop, EventLoopGroup, Handler, Metrics, Options, Stall, Wait, local,
};

const STALL_DURATION: Duration = Duration::from_millis(100);

fn with_stall_reports<T>(builder: Builder<T>) -> (Builder<T>, Receiver<Stall>) {
    let (report, reports) = mpsc::channel();
    (builder.on_stall(move |stall| _ = report.send(stall.clone())), reports)
}

/// Calls `cause_stall` until a report's `culprit` contains `culprit`. On a loaded machine the watchdog thread
/// can be descheduled for a whole stall, and other tasks can stall too.
fn wait_for_report(culprit: &str, reports: &Receiver<Stall>, mut cause_stall: impl FnMut()) -> Stall {
    let attempts = (0..20).filter_map(|_| {
        cause_stall();
        reports.recv_timeout(Duration::from_secs(1)).ok()
    });
    attempts
        .into_iter()
        .find(|stall| stall.culprit.contains(culprit))
        .unwrap_or_else(|| panic!("no report named {culprit}"))
}

fn sleeping_task() {
    thread::sleep(STALL_DURATION);
}

struct SleepingHandler;

impl Handler for SleepingHandler {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        thread::sleep(STALL_DURATION);
        Echo.on_data(conn, data)
    }
}

/// The metrics before and after `work`, each taken when the turn in progress has ended.
fn measure_metrics(event_loop: &EventLoop, work: impl FnOnce()) -> (Metrics, Metrics) {
    let snapshot = || {
        let turns =
            event_loop.submit(|| local::event_loop().unwrap().metrics().turns).unwrap().join().unwrap();
        wait_until("the turn ends", || event_loop.metrics().turns > turns);
        event_loop.metrics()
    };
    let before = snapshot();
    work();
    (before, snapshot())
}

#[test]
fn a_sleep_in_any_kind_of_task_gets_a_report_that_names_it() {
    let stall_triggers: [fn(&EventLoop); 5] = [
        |event_loop| event_loop.execute(sleeping_task).unwrap(),
        |event_loop| event_loop.execute_tail(sleeping_task).unwrap(),
        |event_loop| drop(event_loop.submit(sleeping_task).unwrap()),
        |event_loop| drop(event_loop.schedule(Duration::from_millis(1), sleeping_task).unwrap()),
        |event_loop| event_loop.execute(|| local::execute(sleeping_task).unwrap()).unwrap(),
    ];
    for cause_stall in stall_triggers {
        let (builder, reports) = with_stall_reports(EventLoop::builder());
        let event_loop = builder.build().unwrap();
        let stall = wait_for_report("sleeping_task", &reports, || cause_stall(&event_loop));
        assert!(stall.duration >= Duration::from_millis(50), "{stall}");
        assert!(
            stall
                .to_string()
                .starts_with(&format!("{}::sleeping_task held loop 0 for at least", module_path!())),
            "{stall}"
        );
        assert!(event_loop.metrics().stalls >= 1);
    }
}

#[test]
fn a_closure_is_named_by_its_function_and_a_loop_by_its_index() {
    let (builder, reports) = with_stall_reports(EventLoopGroup::builder().loops(2));
    let group = builder.build().unwrap();
    let cause_stall = || group.loops()[1].execute(|| thread::sleep(STALL_DURATION)).unwrap();
    assert_eq!(wait_for_report("a_closure_is_named_by_its_function", &reports, cause_stall).loop_index, 1);
}

#[test]
fn a_sleep_after_blocking_work_names_the_continuation() {
    let (builder, reports) = with_stall_reports(EventLoop::builder());
    let event_loop = builder.build().unwrap();
    let cause_stall =
        || event_loop.execute(|| local::spawn_blocking(|| (), |_| sleeping_task()).unwrap()).unwrap();
    wait_for_report("names_the_continuation", &reports, cause_stall);
}

#[test]
fn a_stall_is_detected_after_the_watchdog_has_parked() {
    let (builder, reports) = with_stall_reports(EventLoop::builder());
    let event_loop = builder.build().unwrap();
    wait_for_report("sleeping_task", &reports, || {
        event_loop.schedule(Duration::from_millis(700), sleeping_task).unwrap().join().unwrap()
    });
}

#[test]
fn repeated_stalls_are_reported_at_most_once_per_second() {
    let (builder, reports) =
        with_stall_reports(EventLoop::builder().stall_threshold(Duration::from_millis(5)));
    let event_loop = builder.build().unwrap();
    let start_time = Instant::now();
    while event_loop.metrics().stalls < 10 {
        event_loop.submit(|| thread::sleep(Duration::from_millis(20))).unwrap().join().unwrap();
    }
    drop(event_loop);
    assert!((1..=start_time.elapsed().as_secs() + 1).contains(&(reports.iter().count() as u64)));
}

#[test]
fn a_threshold_of_zero_reports_nothing() {
    let (builder, reports) = with_stall_reports(EventLoop::builder().stall_threshold(Duration::ZERO));
    builder.build().unwrap().execute(sleeping_task).unwrap();
    assert!(reports.recv().is_err());
}

#[test]
fn a_blocked_loop_is_reported_and_its_metrics_stay_readable() {
    let (builder, reports) = with_stall_reports(EventLoop::builder());
    let event_loop = builder.build().unwrap();
    let (release, released) = mpsc::channel::<()>();
    event_loop.execute(move || _ = released.recv()).unwrap();
    let stall = receive_event(&reports);
    assert!(stall.is_ongoing && stall.duration >= Duration::from_secs(1), "{stall}");
    (0..3).for_each(|_| event_loop.execute(|| ()).unwrap());
    (0..2).for_each(|_| event_loop.execute_tail(|| ()).unwrap());
    let metrics = event_loop.metrics();
    assert_eq!(
        (metrics.tasks, metrics.pending_tasks, metrics.pending_tail_tasks, metrics.stalls),
        (1, 3, 2, 1)
    );
    drop(release);
}

#[test]
fn turns_tasks_and_timers_are_counted_exactly() {
    let test = TestLoop::new();
    assert_eq!((test.handle().metrics(), test.handle().metrics().io_ratio()), (Metrics::default(), None));
    (0..100).for_each(|_| local::execute(|| ()).unwrap());
    local::execute_tail(|| ()).unwrap();
    let timers = [1, 2, 3, 4].map(|seconds| local::schedule(Duration::from_secs(seconds), || ()).unwrap());
    timers[3].cancel();
    test.turn();
    let metrics = test.handle().metrics();
    assert_eq!((metrics.turns, metrics.tasks, metrics.pending_tasks, metrics.pending_timers), (1, 65, 36, 3));

    test.advance(Duration::from_secs(2));
    local::schedule(local::now() - Duration::from_millis(7), || ()).unwrap();
    test.settle();
    let metrics = test.handle().metrics();
    assert_eq!((metrics.timers_fired, metrics.pending_timers), (3, 1));
    assert_eq!(metrics.timer_lateness, Duration::from_millis(7));
}

#[test]
fn connections_and_their_traffic_are_counted_exactly() {
    let test = TestLoop::new();
    let clients = [(); 4].map(|()| test.accept_with(Options::new().water_marks(1, 4), Echo));
    ["one", "two"].into_iter().for_each(|word| clients[0].send(word));
    clients[1].stall();
    ["stalled", "paused"].into_iter().for_each(|word| clients[1].send(word));
    let metrics = test.handle().metrics();
    assert_eq!((metrics.connections, metrics.bytes_received, metrics.bytes_sent), (4, 19, 6));
    assert_eq!((metrics.sends, metrics.queued_output, metrics.pauses), (3, 7, 1));

    clients[0].half_close();
    clients[1].reset();
    clients[2].reset();
    let metrics = test.handle().metrics();
    assert_eq!((metrics.connections, metrics.queued_output), (1, 0));
    let closed: Vec<_> = metrics.closed_connections().filter(|&(_, count)| count > 0).collect();
    assert_eq!(closed, [("peer", 1), ("io", 2)]);
}

on_both_backends!(
    fn a_sleep_in_a_handler_gets_a_report_that_names_it(backend: Backend) {
        let (builder, reports) = with_stall_reports(loop_builder(backend));
        let event_loop = builder.build().unwrap();
        let client = connect(event_loop.listen(ANY_PORT, || SleepingHandler).unwrap().local_addr());
        wait_for_report("metrics::SleepingHandler", &reports, || assert_echoes(&client, b"x"));
    }

    fn busy_time_is_counted_as_io_time_or_task_time(backend: Backend) {
        let start_time = Instant::now();
        let event_loop = build_loop(backend);
        let client = connect(event_loop.listen(ANY_PORT, || SleepingHandler).unwrap().local_addr());
        let (before, after) = measure_metrics(&event_loop, || assert_echoes(&client, b"x"));
        assert!(after.io_time - before.io_time >= STALL_DURATION);
        let (before, after) = measure_metrics(&event_loop, || event_loop.execute(sleeping_task).unwrap());
        assert!(after.task_time - before.task_time >= STALL_DURATION);
        let io = after.io_time.as_secs_f64();
        let tasks = after.task_time.as_secs_f64();
        assert!((after.io_ratio().unwrap() - 100.0 * io / (io + tasks)).abs() < 1e-6);
        let total_time = after.io_time + after.task_time + after.spin_time + after.sleep_time;
        assert!(total_time <= start_time.elapsed(), "the sum of the time metrics exceeds the elapsed time");
    }

    fn idle_time_is_counted_as_sleep_time_or_spin_time_by_wait_policy(backend: Backend) {
        for wait in [Wait::Sleep, Wait::Spin] {
            let event_loop = loop_builder(backend).wait(wait).build().unwrap();
            let get_wait_time = |metrics: &Metrics| metrics.sleep_time + metrics.spin_time;
            wait_until("the loop has waited", || {
                event_loop.schedule(STALL_DURATION, || ()).unwrap().join().unwrap();
                get_wait_time(&event_loop.metrics()) >= STALL_DURATION / 2
            });
            let metrics = event_loop.metrics();
            assert_eq!(
                if wait == Wait::Sleep { metrics.sleep_time } else { metrics.spin_time },
                get_wait_time(&metrics)
            );
        }
    }

    fn only_a_sleeping_loop_is_woken_and_once_for_each_task_at_most(backend: Backend) {
        let build = |wait| loop_builder(backend).wait(wait).build().unwrap();
        let sleeping_loop = build(Wait::Sleep);
        let spinning_loop = build(Wait::Spin);
        let mut tasks = 0;
        wait_until("wakeups >= 10", || {
            for event_loop in [&sleeping_loop, &spinning_loop] {
                event_loop.submit(|| ()).unwrap().join().unwrap();
            }
            tasks += 1;
            sleeping_loop.metrics().wakeups >= 10
        });
        assert!(sleeping_loop.metrics().wakeups <= tasks);
        assert_eq!(spinning_loop.metrics().wakeups, 0);
    }

    fn an_echo_costs_one_to_four_system_calls(backend: Backend) {
        let event_loop = loop_builder(backend).wait(Wait::Sleep).build().unwrap();
        let client = connect(event_loop.listen(ANY_PORT, || Echo).unwrap().local_addr());
        let (before, after) =
            measure_metrics(&event_loop, || (0..200).for_each(|_| assert_echoes(&client, b"x")));
        let calls = after.system_calls - before.system_calls;
        assert!((200..=800).contains(&calls), "{calls} system calls");
        assert_eq!((after.sends - before.sends, after.buffer_exhaustions), (200, 0));
    }

    fn only_io_uring_exhausts_receive_buffers(backend: Backend) {
        let mut local = loop_builder(backend).ring_buffers(2).build_local().unwrap();
        let event_loop = local.handle().clone();
        let address = event_loop.listen(ANY_PORT, || Echo).unwrap().local_addr();
        let clients = [(); 16].map(|()| connect(address));
        // All are accepted first, since a slow machine would otherwise accept and serve them one at a time.
        wait_until("all 16 clients are accepted", || {
            local.turn(Duration::ZERO).unwrap() && event_loop.metrics().connections == 16
        });
        clients.iter().for_each(|mut client| client.write_all(b"x").unwrap());
        wait_until("all 16 clients have a reply", || {
            local.turn(Duration::ZERO).unwrap() && event_loop.metrics().bytes_sent == 16
        });
        assert_eq!(event_loop.metrics().buffer_exhaustions > 0, backend == Backend::IoUring);
    }

    fn a_group_reports_the_sum_of_its_loops(backend: Backend) {
        let group = build_group(backend, 2);
        let address = group.listen(ANY_PORT, || Echo).unwrap().local_addr();
        ["a", "bb"].into_iter().for_each(|text| _ = exchange(&connect(address), text.as_bytes()));
        wait_until("both connections have closed", || group.metrics().connections == 0);
        let bytes_per_loop: Vec<_> =
            group.loops().iter().map(|event_loop| event_loop.metrics().bytes_received).collect();
        assert_eq!((bytes_per_loop, group.metrics().bytes_received), (vec![1, 2], 3));
        assert!(group.metrics().closed_connections().any(|closed| closed == ("peer", 2)));
    }
);
