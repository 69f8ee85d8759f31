//! The library's effects on its host process: a shutdown ends by its timeout, signal dispositions are
//! restored, and calls after a fork fail with an error.
#![allow(unsafe_code, reason = "fork and sigaction have no safe wrappers")]

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use libc::{SIGINT, SIGTERM};
use log::LevelFilter;
use ringloop::doctor::Report;
use ringloop::{Backend, EventLoopGroup, JoinError, Refusal, State, local};
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, waitpid};
use signal_hook::low_level::raise;

use super::fixtures::*;
use super::process::{deny_syscall, kill_on_syscall};
use crate::support::*;

fn build_group_with_timeout(backend: Backend, timeout: Duration) -> EventLoopGroup {
    EventLoopGroup::builder().backend(backend).loops(2).shutdown_timeout(timeout).build().unwrap()
}

/// Runs a server until SIGTERM, and calls `while_catching` while its signal handlers are installed.
fn serve_until_sigterm(while_catching: impl FnOnce()) {
    let group = build_group(Backend::Epoll, 1);
    group.catch_signals().unwrap();
    while_catching();
    raise(SIGTERM).unwrap();
    group.run_until_signal().unwrap();
    assert_eq!(group.state(), State::Terminated);
}

fn set_handler(signal: i32, handler: libc::sighandler_t) -> libc::sighandler_t {
    // SAFETY: the callers pass `SIG_IGN`, `SIG_DFL` or a function that only changes an atomic.
    unsafe { libc::signal(signal, handler) }
}

fn register_sigterm_flag() -> Arc<AtomicBool> {
    let flag = Arc::<AtomicBool>::default();
    signal_hook::flag::register(SIGTERM, flag.clone()).unwrap();
    flag
}

/// Passes `value` to `body` in a forked child, and returns `value` in the parent.
fn run_in_fork<T>(value: T, body: impl FnOnce(T)) -> T {
    // SAFETY: the child runs only `body`, and ends without running destructors or exit handlers.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        // SAFETY: this only sets a timer, which ends a child that hangs.
        unsafe { libc::alarm(TEST_TIMEOUT.as_secs() as u32) };
        let failed = catch_unwind(AssertUnwindSafe(|| body(value))).is_err();
        // SAFETY: as for the fork.
        unsafe { libc::_exit(failed.into()) }
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
    value
}

struct DiscardDatagrams;

impl ringloop::DatagramHandler for DiscardDatagrams {
    fn on_datagram(&mut self, _: &ringloop::Udp, _: ringloop::Datagram<'_>) {}
}

#[track_caller]
fn assert_fork_error<T>(result: Result<T, impl fmt::Display>) {
    let message = result.err().expect("expected an error after the fork").to_string();
    assert!(message.contains("after the fork"), "{message}");
}

on_both_backends!(
    fn after_one_signal_the_wait_times_out_on_a_blocked_loop_which_still_runs_its_tasks(backend: Backend) {
        static WARNINGS: LogRecorder = LogRecorder::containing("1 loops are still running");
        run_in_child(|| {
            WARNINGS.listen(LevelFilter::Warn);
            let group = build_group_with_timeout(backend, 10 * MILLISECOND);
            let blocked_loop = group.next().clone();
            let release = block_loop(&blocked_loop);
            let queued = blocked_loop.submit(|| "ran").unwrap();
            group.catch_signals().unwrap();
            raise(SIGTERM).unwrap();
            group.run_until_signal().unwrap();
            assert_eq!(blocked_loop.state(), State::ShuttingDown);

            // Each drop would take at least 500 ms if it waited for the loop again.
            let start_time = Instant::now();
            drop((group, blocked_loop));
            assert!(start_time.elapsed() < 500 * MILLISECOND);
            drop(release);
            assert_eq!(queued.join().unwrap(), "ran");
            assert_eq!(WARNINGS.count(), 1);
        });
    }

    fn a_signal_shortens_a_shutdown_that_has_begun(backend: Backend) {
        run_in_child(|| {
            let group = build_group_with_timeout(backend, 10 * MILLISECOND);
            let _release = block_loop(group.next());
            group.catch_signals().unwrap();
            group.shutdown_gracefully(Duration::ZERO, LONG_TIMEOUT).unwrap();
            raise(SIGTERM).unwrap();
            group.run_until_signal().unwrap();
            assert_eq!(group.state(), State::ShuttingDown);
        });
    }

    fn the_wait_for_a_signal_ends_at_the_deadline_of_another_shutdown(backend: Backend) {
        run_in_child(|| {
            let group = build_group_with_timeout(backend, LONG_TIMEOUT);
            let _release = block_loop(group.next());
            thread::scope(|scope| {
                scope.spawn(|| group.shutdown_gracefully(Duration::ZERO, 10 * MILLISECOND).unwrap());
                group.run_until_signal().unwrap();
            });
            assert_eq!(group.state(), State::ShuttingDown);
        });
    }

    fn an_immediately_repeated_signal_does_not_abort_the_shutdown(backend: Backend) {
        run_in_child(|| {
            let group = build_group_with_timeout(backend, LONG_TIMEOUT);
            let (release, released) = mpsc::channel();
            let (done_tx, done_rx) = mpsc::channel();
            let finish = move |_| done_tx.send(()).unwrap();
            call_on_loop(group.next(), || {
                local::spawn_blocking(move || receive_event(&released), finish).unwrap()
            });
            group.catch_signals().unwrap();
            thread::scope(|scope| {
                scope.spawn(|| group.run_until_signal().unwrap());
                raise(SIGTERM).unwrap();
                while group.state() < State::ShuttingDown {
                    thread::yield_now();
                }
                raise(SIGTERM).unwrap();
                (0..1000).for_each(|_| call_on_loop(group.next(), || ()));
                release.send(()).unwrap();
            });
            done_rx.try_recv().unwrap();
        });
    }

    fn a_shutdown_logs_one_warning_for_the_group(backend: Backend) {
        static WARNINGS: LogRecorder = LogRecorder::containing("and 2 blocking jobs");
        run_in_child(|| {
            WARNINGS.listen(LevelFilter::Warn);
            let group = build_group_with_timeout(backend, 10 * MILLISECOND);
            for event_loop in group.loops() {
                call_on_loop(event_loop, || {
                    local::spawn_blocking(|| thread::sleep(LONG_TIMEOUT), drop).unwrap()
                });
            }
            drop(group);
            assert_eq!(WARNINGS.count(), 1);
        });
    }

    fn a_backend_that_fails_ends_the_wait_with_its_error(backend: Backend) {
        run_in_child(|| {
            let group = build_group_with_timeout(backend, LONG_TIMEOUT);
            let calls = [libc::SYS_io_uring_enter, libc::SYS_epoll_pwait, libc::SYS_epoll_pwait2];
            group
                .next()
                .execute(move || calls.into_iter().for_each(|call| deny_syscall(call, Errno::BADR)))
                .unwrap();
            let error = group.run_until_signal().unwrap_err().to_string();
            assert!(error.contains(&Errno::BADR.to_string()), "{error}");
            assert_eq!(group.state(), State::Terminated);
        });
    }

    fn every_call_on_a_group_fails_after_a_fork_and_the_parent_keeps_serving(backend: Backend) {
        run_in_child(|| {
            let group = build_group(backend, 2);
            let server = group.loops()[0].listen(ANY_PORT, || Echo).unwrap();
            let client = connect(server.local_addr());
            assert_echoes(&client, b"before");
            let timer = group.loops()[0].schedule(LONG_TIMEOUT, || ()).unwrap();
            let _parent_values = run_in_fork((group, server, timer), |(group, server, timer)| {
                for event_loop in group.loops() {
                    assert_eq!(event_loop.execute(|| ()).unwrap_err().reason(), Refusal::Forked);
                    assert_fork_error(event_loop.schedule(LONG_TIMEOUT, || ()));
                    assert_fork_error(event_loop.connect(server.local_addr(), Echo));
                }
                assert_fork_error(group.listen(ANY_PORT, || Echo));
                assert_fork_error(group.bind_udp(ANY_PORT, || DiscardDatagrams));
                assert_fork_error(group.shutdown_gracefully(Duration::ZERO, LONG_TIMEOUT));
                assert_fork_error(group.await_termination(LONG_TIMEOUT));
                assert_fork_error(group.catch_signals());
                assert_fork_error(group.run_until_signal());
                assert!(matches!(timer.join(), Err(JoinError::Cancelled)));
                assert_eq!(group.metrics().pending_tasks, 0);
                server.close();
                group.shutdown_now();
                drop((server, group));
                assert_every_loop_serves(&crate::support::build_group(backend, 2));
            });
            assert_echoes(&client, b"after");
        });
    }

    fn a_local_loop_fails_after_a_fork_and_frees_the_thread(backend: Backend) {
        run_in_child(|| {
            let mut event_loop = loop_builder(backend).build_local().unwrap();
            let server = event_loop.handle().listen(ANY_PORT, || Echo).unwrap();
            event_loop.turn(Duration::ZERO).unwrap();
            let address = server.local_addr();
            let event_loop = run_in_fork(event_loop, |mut event_loop| {
                assert!(local::execute(|| ()).is_err());
                server.close();
                assert_fork_error(event_loop.turn(LONG_TIMEOUT));
                loop_builder(backend).build_local().unwrap().turn(Duration::ZERO).unwrap();
            });
            let mut event_loop = run_in_fork(event_loop, drop);
            let client = thread::spawn(move || assert_echoes(connect(address), b"after"));
            while !client.is_finished() {
                event_loop.turn(MILLISECOND).unwrap();
            }
            client.join().unwrap();
        });
    }
);

#[test]
fn the_default_action_of_a_signal_is_restored() {
    let mut child = Child::spawn_closure(|| {
        serve_until_sigterm(|| ());
        println!("stopped");
        raise(SIGTERM).unwrap();
    });
    child.wait_for_line("stopped");
    assert_eq!(child.exit_status().signal(), Some(SIGTERM));
}

#[test]
fn an_existing_signal_handler_is_chained_and_then_restored() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count_call(_: i32) {
        CALLS.fetch_add(1, SeqCst);
    }
    run_in_child(|| {
        let handler = count_call as extern "C" fn(i32) as libc::sighandler_t;
        set_handler(SIGTERM, handler);
        serve_until_sigterm(|| ());
        raise(SIGTERM).unwrap();
        assert_eq!(CALLS.load(SeqCst), 2);
        assert_eq!(set_handler(SIGTERM, libc::SIG_DFL), handler);
    });
}

#[test]
fn a_handler_installed_after_the_server_stops_receives_the_signal() {
    run_in_child(|| {
        serve_until_sigterm(|| ());
        let flag = register_sigterm_flag();
        raise(SIGTERM).unwrap();
        assert!(flag.load(SeqCst));
    });
}

#[test]
fn a_handler_installed_while_serving_persists_across_later_servers() {
    run_in_child(|| {
        let mut flag = Arc::default();
        serve_until_sigterm(|| flag = register_sigterm_flag());
        assert!(flag.swap(false, SeqCst));
        serve_until_sigterm(|| ());
        assert!(flag.swap(false, SeqCst));
        raise(SIGTERM).unwrap();
        assert!(flag.load(SeqCst));
    });
}

#[test]
fn an_ignored_signal_stays_ignored() {
    run_in_child(|| {
        set_handler(SIGINT, libc::SIG_IGN);
        serve_until_sigterm(|| assert_eq!(set_handler(SIGINT, libc::SIG_IGN), libc::SIG_IGN));
        assert_eq!(set_handler(SIGINT, libc::SIG_DFL), libc::SIG_IGN);
    });
}

on_both_backends!(
    fn on_signal_fails_after_shutdown_on_the_loop_thread_too(backend: Backend) {
        run_in_child(|| {
            let result = call_on_loop(&build_loop(backend), || {
                let event_loop = local::event_loop().unwrap();
                event_loop.shutdown_now();
                event_loop.on_signal(ringloop::Signal::Hangup, || ())
            });
            assert_eq!(result.unwrap_err().kind(), ringloop::ErrorKind::ShutDown);
        });
    }

    fn a_signal_runs_the_callback_of_each_loop_and_its_disposition_is_restored(backend: Backend) {
        run_in_child(|| {
            set_handler(libc::SIGHUP, libc::SIG_IGN);
            let group = build_group(backend, 2);
            let (sender, calls) = mpsc::channel();
            let first = sender.clone();
            let second = sender.clone();
            let panicking_callback = move || {
                first.send("first").unwrap();
                panic!("planned");
            };
            group.loops()[0].on_signal(ringloop::Signal::Hangup, panicking_callback).unwrap();
            group.loops()[0]
                .on_signal(ringloop::Signal::User1, move || sender.send("user").unwrap())
                .unwrap();
            let register_on_loop = || {
                ringloop::local::on_signal(ringloop::Signal::Hangup, move || second.send("second").unwrap())
            };
            call_on_loop(&group.loops()[1], register_on_loop).unwrap();
            for _ in 0..2 {
                signal_hook::low_level::raise(libc::SIGHUP).unwrap();
                assert_eq!(
                    BTreeSet::from([receive_event(&calls), receive_event(&calls)]),
                    ["first", "second"].into()
                );
            }
            signal_hook::low_level::raise(libc::SIGUSR1).unwrap();
            assert_eq!(receive_event(&calls), "user");

            let raise_again = || signal_hook::low_level::raise(libc::SIGUSR1);
            group.loops()[0].on_shutdown(raise_again).unwrap();
            drop(group);
            assert!(calls.try_recv().is_err());
            assert_eq!(set_handler(libc::SIGHUP, libc::SIG_DFL), libc::SIG_IGN);
            assert_eq!(set_handler(libc::SIGUSR1, libc::SIG_DFL), libc::SIG_DFL);
        });
    }
);

#[test]
fn the_doctor_makes_no_io_uring_call_if_the_environment_chooses_epoll() {
    run_in_child(|| {
        // SAFETY: the child runs this test alone, so no other thread reads the environment.
        unsafe { env::set_var("RINGLOOP_BACKEND", "epoll") };
        kill_on_syscall(libc::SYS_io_uring_setup);
        let report = Report::gather().unwrap();
        assert_eq!(report.backend, Backend::Epoll);
        assert!(report.checks.iter().all(|check| check.name != "seccomp" || check.fix.is_none()));
    });
}
