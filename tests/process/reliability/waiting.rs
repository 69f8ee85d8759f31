//! A loop with nothing to do costs nothing, and wakes when it should.

use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use ringloop::{Backend, EventLoop, Wait};

use super::fixtures::*;
use crate::support::*;

/// Gives a loop each load that it could spin for: dense requests, short timers and a stream of tasks.
fn measure_spin_time(event_loop: &EventLoop) -> Duration {
    let client = connect(event_loop.listen(ANY_PORT, || Echo).unwrap().local_addr());
    for step in 0..200 {
        (0..5).for_each(|_| assert_echoes(&client, b"dense"));
        event_loop.schedule(Duration::from_micros(step), || ()).unwrap().join().unwrap();
    }
    (0..50_000).for_each(|_| event_loop.execute(|| ()).unwrap());
    call_on_loop(event_loop, || ());
    event_loop.metrics().spin_time
}

on_both_backends!(
    fn an_idle_server_makes_no_turn_and_none_of_its_threads_runs(backend: Backend) {
        run_in_child(|| {
            let group = build_group(backend, 2);
            let server = group.listen(ANY_PORT, || Echo).unwrap();
            let clients = [(); 4].map(|()| connect(server.local_addr()));
            (0..100).for_each(|_| clients.iter().for_each(|client| assert_echoes(client, b"busy")));
            let count_context_switches = || -> usize {
                let threads =
                    std::fs::read_dir("/proc/self/task").unwrap().map(|thread| thread.unwrap().path());
                threads
                    .filter(|path| {
                        std::fs::read_to_string(path.join("comm")).unwrap().starts_with("ringloop")
                    })
                    .map(|path| {
                        read_proc_value(path.join("status").to_str().unwrap(), "voluntary_ctxt_switches:")
                    })
                    .sum()
            };
            // Only real time can show that no thread has a periodic timer. The ring first releases its
            // buffers, which takes two turns one second apart.
            let stays_idle_for = |duration| {
                let before = (group.metrics(), count_context_switches());
                thread::sleep(duration);
                (group.metrics(), count_context_switches()) == before
            };
            wait_until("the server is idle", || stays_idle_for(1200 * MILLISECOND));
        });
    }

    fn short_timers_never_fire_early_and_cause_no_spin(backend: Backend) {
        let event_loop = loop_builder(backend).wait(Wait::Sleep).build().unwrap();
        for delay in (0..100).map(|step| Duration::from_micros(15 * step)) {
            let deadline = Instant::now() + delay;
            assert!(event_loop.schedule(deadline, Instant::now).unwrap().join().unwrap() >= deadline);
        }
        let turns = event_loop.metrics().turns;
        assert!(turns <= 500, "100 timers took {turns} turns");
    }

    fn a_sleeping_loop_never_spins(backend: Backend) {
        assert_eq!(
            measure_spin_time(&loop_builder(backend).wait(Wait::Sleep).build().unwrap()),
            Duration::ZERO
        );
    }

    fn the_default_wait_never_spins_under_a_cpu_quota(backend: Backend) {
        run_in_private_network(|| {
            let mount = Command::new("mount").args(["-t", "tmpfs", "tmpfs", "/sys/fs/cgroup"]).status();
            assert!(mount.unwrap().success());
            let build = |wait| loop_builder(backend).wait(wait).build().unwrap();
            std::fs::write("/sys/fs/cgroup/cpu.max", "50000 100000").unwrap();
            assert_eq!(measure_spin_time(&build(Wait::default())), Duration::ZERO);
            assert!(measure_spin_time(&build(Wait::Spin)) > Duration::ZERO, "an explicit spin is kept");
        });
    }

    fn no_wake_up_is_lost_between_threads(backend: Backend) {
        for wait in [Wait::Sleep, Wait::Adaptive] {
            let event_loop = loop_builder(backend).wait(wait).build().unwrap();
            let (done, replies) = mpsc::channel();
            // The loop has no timer that could mask a lost wakeup.
            for number in 0..2000 {
                let done = done.clone();
                event_loop.execute(move || done.send(number).unwrap()).unwrap();
                assert_eq!(receive_event(&replies), number);
            }
        }
    }
);

#[test]
#[cfg_attr(not(feature = "io-uring"), ignore = "io_uring is compiled out")]
fn a_spinning_ring_makes_no_system_call_and_still_sees_requests() {
    if ring_is_available() {
        let event_loop = loop_builder(Backend::IoUring).wait(Wait::Spin).build().unwrap();
        let client = connect(event_loop.listen(ANY_PORT, || Echo).unwrap().local_addr());
        assert_echoes(&client, b"before");
        wait_until("a hundred turns make no system call", || {
            let before = event_loop.metrics();
            while event_loop.metrics().turns < before.turns + 100 {
                call_on_loop(&event_loop, || ());
            }
            event_loop.metrics().system_calls == before.system_calls
        });
        assert_echoes(&client, b"after");
    }
}

#[test]
#[cfg_attr(not(feature = "io-uring"), ignore = "io_uring is compiled out")]
fn sleeping_rings_do_not_count_as_iowait() {
    if ring_is_available() {
        let group = build_group(Backend::IoUring, 16);
        assert_every_loop_serves(&group);
        let features = group.backend().features();
        if features.iter().find(|feature| feature.name.contains("iowait")).unwrap().enabled {
            group.loops().iter().for_each(assert_no_spin);
            wait_until("procs_blocked < 16", || read_proc_value("/proc/stat", "procs_blocked") < 16);
        } else {
            skip_even_in_ci("this kernel cannot keep a ring's wait out of iowait");
        }
    }
}

#[test]
#[should_panic = "the loop spins"]
fn assert_no_spin_detects_a_task_that_resubmits_itself() {
    fn resubmit() {
        ringloop::local::execute(resubmit).ok();
    }
    let event_loop = build_loop(Backend::Epoll);
    event_loop.execute(resubmit).unwrap();
    assert_no_spin(&event_loop);
}
