//! If any io_uring system call is denied, the group falls back to epoll and reports the reason.

use std::thread;
use std::time::{Duration, Instant};

use libc::{SYS_epoll_pwait2, SYS_io_uring_enter, SYS_io_uring_register, SYS_io_uring_setup};
use ringloop::{Backend, Builder, ErrorKind, EventLoop, EventLoopGroup, State};
use rustix::io::Errno;
use rustix::process::Resource;
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use super::fixtures::*;
use super::process::*;
use crate::support::*;

const RING_CALLS: [(i64, &str); 3] = [
    (SYS_io_uring_setup, "io_uring_setup"),
    (SYS_io_uring_register, "io_uring_register"),
    (SYS_io_uring_enter, "io_uring_enter"),
];

fn make_builder(backend: Backend, loops: usize) -> Builder<EventLoopGroup> {
    EventLoopGroup::builder().backend(backend).loops(loops)
}

/// Runs `test` in a child, if io_uring is available.
fn run_if_ring_available(test: impl FnOnce()) {
    if !cfg!(feature = "io-uring") {
        skip_even_in_ci("io_uring is compiled out");
    } else if ring_is_available() {
        run_in_child(test);
    }
}

/// A seccomp filter cannot be removed, but it applies only to its thread and that thread's children.
fn run_on_new_thread(test: impl FnOnce() + Send) {
    thread::scope(|scope| scope.spawn(test).join().unwrap());
}

#[track_caller]
fn assert_falls_back(loops: usize, expected_texts: [&str; 2]) {
    let before = ResourceSnapshot::capture();
    let error = make_builder(Backend::IoUring, loops).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BackendUnavailable);
    before.assert_restored();

    let group = make_builder(Backend::Auto, loops).build().unwrap();
    assert!(group.loops().iter().all(|event_loop| event_loop.backend() == Backend::Epoll));
    for text in [error.to_string(), group.backend().to_string()] {
        assert!(
            expected_texts.iter().all(|expected| text.contains(expected)),
            "{text:?} lacks one of {expected_texts:?}"
        );
    }
    assert_every_loop_serves(&group);
    drop(group);
    before.assert_restored();
}

/// A poll timeout with millisecond resolution could never fire in less than 1 ms.
fn assert_sub_millisecond_timers(event_loop: &EventLoop) {
    let delay = Duration::from_micros(100);
    wait_until("a timer fires within a millisecond", || {
        let start_time = Instant::now();
        let elapsed = event_loop.schedule(delay, Instant::now).unwrap().join().unwrap() - start_time;
        assert!(elapsed >= delay);
        elapsed < Duration::from_millis(1)
    });
}

#[test]
#[cfg_attr(not(feature = "io-uring"), ignore = "io_uring is compiled out")]
fn denying_any_io_uring_call_falls_back_to_epoll_with_a_reason() {
    run_if_ring_available(|| {
        let before = ResourceSnapshot::capture();
        for (call, name) in RING_CALLS {
            for errno in [Errno::PERM, Errno::NOSYS] {
                run_on_new_thread(|| {
                    deny_syscall(call, errno);
                    assert_falls_back(2, [name, "seccomp"]);
                });
                before.assert_restored();
            }
        }
    });
}

#[test]
#[cfg_attr(not(feature = "io-uring"), ignore = "io_uring is compiled out")]
fn a_kernel_that_rejects_buffer_rings_gets_epoll() {
    run_if_ring_available(|| {
        deny_syscall(SYS_io_uring_register, Errno::INVAL);
        assert_falls_back(2, ["registering receive buffers", "too old or faulty"]);
    });
}

#[test]
fn the_fallback_echoes_and_has_sub_millisecond_timers_without_epoll_pwait2() {
    run_in_child(|| {
        for errno in [Errno::PERM, Errno::NOSYS] {
            run_on_new_thread(|| {
                deny_syscall(SYS_io_uring_setup, errno);
                deny_syscall(SYS_epoll_pwait2, errno);
                let group = make_builder(Backend::Auto, 1).wait(ringloop::Wait::Sleep).build().unwrap();
                assert_eq!(group.backend(), Backend::Epoll);
                assert_every_loop_serves(&group);
                assert_sub_millisecond_timers(group.next());
            });
        }
    });
}

#[test]
fn explicit_epoll_makes_no_io_uring_call() {
    run_in_child(|| {
        RING_CALLS.into_iter().for_each(|(call, _)| kill_on_syscall(call));
        assert_every_loop_serves(&build_group(Backend::Epoll, 2));
    });
}

/// Only some kernels charge rings to `RLIMIT_MEMLOCK`. The next two tests simulate that on any kernel.
#[test]
fn sixteen_loops_serve_with_no_privilege_and_64_kib_of_locked_memory() {
    run_in_child(|| {
        let none = CapabilitySet::empty();
        set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
            .unwrap();
        set_soft_limit(Resource::Memlock, 64 * 1024);
        assert_every_loop_serves(&make_builder(Backend::Auto, 16).build().unwrap());
        match make_builder(Backend::IoUring, 16).build() {
            Ok(group) => assert_every_loop_serves(&group),
            Err(error) => assert_eq!(error.kind(), ErrorKind::BackendUnavailable),
        }
    });
}

#[test]
#[cfg_attr(not(feature = "io-uring"), ignore = "io_uring is compiled out")]
fn enomem_for_a_later_ring_moves_the_whole_group_to_epoll() {
    run_if_ring_available(|| {
        // Descriptors are allocated in order: after sixteen eventfds, this limit allows eight of the sixteen
        // rings.
        deny_syscall_above(SYS_io_uring_register, count_descriptors() as u64 + 16 + 8, Errno::NOMEM);
        assert_every_loop_serves(&build_group(Backend::IoUring, 4));
        assert_falls_back(16, ["io_uring_register", "memlock"]);
    });
}

#[test]
#[cfg_attr(not(feature = "io-uring"), ignore = "io_uring is compiled out")]
fn smaller_rings_are_tried_before_falling_back_to_epoll() {
    run_if_ring_available(|| {
        deny_syscall_above(SYS_io_uring_setup, 64, Errno::NOMEM);
        assert_every_loop_serves(&build_group(Backend::IoUring, 2));
    });
}

#[test]
#[cfg_attr(not(feature = "io-uring"), ignore = "io_uring is compiled out")]
fn a_ring_that_fails_while_serving_terminates_its_loop_and_closes_connections() {
    run_if_ring_available(|| {
        let event_loop = build_loop(Backend::IoUring);
        let client = connect(event_loop.listen(ANY_PORT, || Echo).unwrap().local_addr());
        assert_echoes(&client, b"before");
        event_loop.execute(|| deny_syscall(SYS_io_uring_enter, Errno::BADR)).unwrap();
        assert!(event_loop.await_termination(TEST_TIMEOUT).unwrap());
        assert_eq!(event_loop.state(), State::Terminated);
        wait_until("the client sees EOF or a reset", || is_readable(&client));
    });
}
