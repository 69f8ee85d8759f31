//! Checks of the machine's capabilities, and process statistics from /proc.

use std::fmt::Display;
use std::io::{self, Write};
use std::{env, fs, thread};

use ringloop::{Backend, EventLoop};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Prints what the current test skips, and why. In CI that is a failure.
pub fn skip(reason: impl Display) {
    assert!(env::var_os("CI").is_none(), "CI may skip no test: {reason}");
    skip_even_in_ci(reason);
}

/// Like [`skip`], for what depends on the kernel's version or the build, which CI varies.
pub fn skip_even_in_ci(reason: impl Display) {
    // Not `eprintln!`, which the harness hides for a test that passes.
    let notice = format!("SKIPPED {}: {reason}\n", thread::current().name().unwrap_or("a test"));
    io::stderr().write_all(notice.as_bytes()).unwrap();
}

/// Where io_uring is forbidden, [`skip`]s and returns false.
pub fn ring_is_available() -> bool {
    EventLoop::builder().backend(Backend::IoUring).build().inspect_err(|reason| skip(reason)).is_ok()
}

/// Where `program` is not on the path, [`skip`]s and returns false.
pub fn is_installed(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    let is_found = env::split_paths(&path).any(|directory| directory.join(program).is_file());
    if !is_found {
        skip(format_args!("{program} is missing"));
    }
    is_found
}

/// The number after `key` in a file of /proc.
pub fn read_proc_value(path: &str, key: &str) -> usize {
    let text = fs::read_to_string(path).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    value.split_whitespace().next().unwrap().parse().unwrap()
}

/// How many files this process has open.
pub fn count_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// `requested`, or as many clients as the limit on open files allows, which is a [`skip`].
pub fn cap_client_count(requested: usize, descriptors_each: usize) -> usize {
    raise_open_files_limit();
    let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    let count = requested.min((limit - 64) / descriptors_each);
    if count < requested {
        skip(format_args!("the limit on open files allows only {count} of {requested} clients"));
    }
    count
}

/// Lets the process open as many files as its hard limit allows.
pub fn raise_open_files_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}
