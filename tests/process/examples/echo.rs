//! The `echo` example as a process: arguments, environment, exit status and system calls.

use std::fs;
use std::process::Command;

use ringloop::Backend;
use rustix::process::Signal;

use super::launch::*;
use crate::support::*;

#[track_caller]
fn assert_fails_with(command: &mut Command, expected_parts: &[&str]) {
    // Use the default log level, so that an unexpected warning fails the line count.
    let output = command.env_remove("RUST_LOG").output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert_eq!((output.stdout.len(), message.lines().count()), (0, 1), "{message}");
    assert!(
        expected_parts.iter().all(|part| message.contains(part)),
        "{message:?} lacks one of {expected_parts:?}"
    );
}

/// Where strace is missing or may not trace, [`skip`]s and returns false.
fn is_strace_available() -> bool {
    let can_trace = Command::new("strace").arg("true").output().is_ok_and(|output| output.status.success());
    if !can_trace {
        skip("strace is missing or may not trace");
    }
    can_trace
}

/// Returns the strace log, with decoded descriptors, of the example serving three clients.
fn trace_example(backend: Backend) -> String {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut strace = create_command("strace");
    // With -D the process that we start is the example itself, so it gets our signals.
    strace.args(["-D", "-f", "-yy", "-o"]).args([log.path(), &get_example_path("echo")]).arg(ANY_PORT);
    // The leak checker of a sanitized build cannot work under a tracer.
    strace.env("RINGLOOP_BACKEND", backend.to_string()).env("LSAN_OPTIONS", "detect_leaks=0");
    let server = Child::spawn(&mut strace);
    let (address, _) = read_ready_line(&server);
    for length in [1, 5000, 1 << 20] {
        let data = random_bytes(1, length);
        assert!(exchange(&connect(address), &data) == data);
    }
    assert_exits_on_signal(server, Signal::TERM);
    let calls = || fs::read_to_string(log.path()).unwrap();
    wait_until("the trace is complete", || calls().contains("exit_group("));
    calls()
}

/// The names of the calls that accept or move bytes on the listener or a connection.
fn find_socket_calls(trace: &str) -> Vec<&str> {
    let calls = trace.lines().filter_map(|line| line.split_once(' ')?.1.trim_start().split_once('('));
    calls
        .filter(|(name, _)| {
            ["accept", "read", "recv", "write", "send"].iter().any(|verb| name.starts_with(verb))
        })
        .filter(|(_, arguments)| arguments.split(',').next().is_some_and(|first| first.contains("<TCP")))
        .map(|(name, _)| name)
        .collect()
}

#[test]
fn an_invalid_address_fails_with_a_one_line_error() {
    for address in ["7000", "127.0.0.1", "127.0.0.1:", "127.0.0.1:70000", "--port"] {
        assert_fails_with(example_command("echo").arg(address), &[address, "HOST:PORT"]);
    }
    assert_fails_with(example_command("echo").arg("two\nlines"), &["two\\nlines"]);
}

#[test]
fn a_port_in_use_fails_with_a_one_line_error() {
    let (_listener, address) = bind_loopback_listener();
    let address = address.to_string();
    assert_fails_with(example_command("echo").arg(&address), &[&address, "in use"]);
}

#[test]
fn an_invalid_environment_value_fails_and_lists_the_valid_values() {
    let cases = [
        ["RINGLOOP_BACKEND", "kqueue", "auto, io_uring, epoll"],
        ["RINGLOOP_WAIT", "busy", "adaptive, sleep, spin"],
    ];
    for expected_parts @ [variable, value, _] in cases {
        assert_fails_with(example_command("echo").arg(ANY_PORT).env(variable, value), &expected_parts);
    }
}

#[test]
fn empty_environment_values_count_as_unset() {
    let server = Child::spawn(
        example_command("echo").arg(ANY_PORT).env("RINGLOOP_BACKEND", "").env("RINGLOOP_WAIT", ""),
    );
    assert_echoes(connect(read_ready_line(&server).0), b"defaults");
}

on_both_backends!(
    fn environment_values_work_in_any_case_and_either_signal_exits_with_zero(backend: Backend) {
        let spellings = match backend {
            Backend::IoUring => ["IO_URING", "Io-Uring", " io_uring\r"],
            _ => ["EPOLL", "ePoll", " epoll\r"],
        };
        let others = [("SLEEP", Signal::TERM), ("Adaptive", Signal::INT), ("sPin", Signal::TERM)];
        for (spelling, (wait, signal)) in spellings.into_iter().zip(others) {
            let variables = [("RINGLOOP_BACKEND", spelling), ("RINGLOOP_WAIT", wait)];
            let server = Child::spawn(example_command("echo").arg(ANY_PORT).envs(variables));
            let (address, actual_backend) = read_ready_line(&server);
            assert_eq!(actual_backend, backend.to_string());
            assert_echoes(connect(address), b"hello");
            assert_exits_on_signal(server, signal);
        }
    }

    fn each_backend_uses_only_its_own_system_calls(backend: Backend) {
        if is_strace_available() {
            let trace = trace_example(backend);
            let socket_io = find_socket_calls(&trace);
            if backend == Backend::IoUring {
                assert!(trace.contains("io_uring_enter(") && trace.contains("<TCP"));
                assert_eq!(socket_io, [""; 0]);
            } else {
                assert!(["accept4", "recvfrom", "sendto"].iter().all(|call| socket_io.contains(call)));
                assert!(!trace.contains(" io_uring_"));
            }
        }
    }
);
