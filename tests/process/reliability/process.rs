//! Measures and restricts the calling process. Use these only inside `run_in_child`.

use std::time::Instant;
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use crate::support::*;

/// Excludes exiting threads, because a thread stays in `/proc` briefly after it is joined.
pub fn list_thread_names() -> Vec<String> {
    let name_if_alive = |thread: io::Result<fs::DirEntry>| {
        let stat = fs::read_to_string(thread.ok()?.path().join("stat")).ok()?;
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
        let flags: i64 = fields.split_whitespace().nth(6)?.parse().unwrap();
        (flags & i64::from(libc::PF_EXITING) == 0).then(|| name.to_owned())
    };
    fs::read_dir("/proc/self/task").unwrap().filter_map(name_if_alive).collect()
}

/// Rings and their buffer tables are the only shared mappings. The number of private ones varies with the
/// allocator's arenas and the C library's stack cache.
fn count_shared_mappings() -> usize {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains(" rw-s ")).count()
}

/// Bytes of heap and stack in use.
pub fn resident_bytes() -> usize {
    read_proc_value("/proc/self/status", "RssAnon:") * 1024
}

/// Counts of the kernel resources that the process holds.
#[derive(Debug, PartialEq)]
pub struct ResourceSnapshot {
    descriptors: usize,
    threads: usize,
    shared_mappings: usize,
}

impl ResourceSnapshot {
    pub fn capture() -> Self {
        Self {
            descriptors: count_descriptors(),
            threads: list_thread_names().len(),
            shared_mappings: count_shared_mappings(),
        }
    }

    #[track_caller]
    pub fn assert_restored(&self) {
        let start_time = Instant::now();
        wait_until("the resources are released", || {
            Self::capture() == *self || start_time.elapsed() > TEST_TIMEOUT / 2
        });
        assert_eq!(Self::capture(), *self);
    }
}

pub fn set_soft_limit(resource: Resource, limit: u64) {
    let maximum = getrlimit(resource).maximum;
    setrlimit(resource, Rlimit { current: Some(limit.min(maximum.unwrap_or(limit))), maximum }).unwrap();
}

/// Makes `call` fail on this thread and the threads that it starts.
pub fn deny_syscall(call: i64, errno: Errno) {
    install_filter(call, Vec::new(), SeccompAction::Errno(errno.raw_os_error() as u32));
}

/// Like [`deny_syscall`], for the calls whose first argument is above `limit`.
pub fn deny_syscall_above(call: i64, limit: u64, errno: Errno) {
    let condition = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Gt, limit).unwrap();
    let rule = SeccompRule::new(vec![condition]).unwrap();
    install_filter(call, vec![rule], SeccompAction::Errno(errno.raw_os_error() as u32));
}

pub fn kill_on_syscall(call: i64) {
    install_filter(call, Vec::new(), SeccompAction::KillProcess);
}

fn install_filter(call: i64, rules: Vec<SeccompRule>, action: SeccompAction) {
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new([(call, rules)].into(), SeccompAction::Allow, action, architecture);
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}
