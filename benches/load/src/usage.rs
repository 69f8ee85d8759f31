//! The resource usage of a server's processes, from /proc.

use std::time::Duration;

use anyhow::{Context, Result};
use procfs::process::{FDTarget, Process};
use procfs::{CurrentSI, KernelStats};

/// The members of a process group, apart from its leader.
pub struct ProcessSet(Vec<Process>);

/// Cumulative CPU time, from two sources.
#[derive(Clone, Copy)]
pub struct CpuTime {
    /// Has nanosecond resolution, but excludes threads that have exited.
    from_schedstat: Duration,
    /// Includes exited threads, but has clock-tick resolution.
    from_stat: Duration,
}

impl ProcessSet {
    pub fn in_group(leader: i32) -> Result<Self> {
        let is_member =
            |process: &Process| process.pid != leader && process.stat().is_ok_and(|stat| stat.pgrp == leader);
        let all = procfs::process::all_processes().context("cannot read /proc")?;
        Ok(Self(all.flatten().filter(is_member).collect()))
    }

    pub fn cpu_time(&self) -> CpuTime {
        let threads = self.0.iter().flat_map(Process::tasks).flatten().flatten();
        let nanos = threads.flat_map(|thread| thread.schedstat()).map(|stat| stat.sum_exec_runtime);
        let stats = self.0.iter().flat_map(Process::stat);
        let used = stats.map(|stat| stat.utime + stat.stime + (stat.cutime + stat.cstime).unsigned_abs());
        CpuTime {
            from_schedstat: Duration::from_nanos(nanos.sum()),
            from_stat: ticks_to_duration(used.sum()),
        }
    }

    pub fn resident_bytes(&self) -> u64 {
        let statuses = self.0.iter().flat_map(Process::status);
        statuses.filter_map(|status| status.vmrss).sum::<u64>() * 1024
    }

    /// Whether any process has an io_uring descriptor, which identifies the backend in use.
    pub fn has_io_uring_fd(&self) -> bool {
        let mut descriptors = self.0.iter().flat_map(Process::fd).flatten().flatten();
        descriptors.any(|fd| matches!(fd.target, FDTarget::AnonInode(kind) if kind == "[io_uring]"))
    }
}

impl CpuTime {
    /// Uses `from_schedstat`, unless `from_stat` exceeds it by more than the rounding error of 3 ticks.
    pub fn since(self, earlier: Self) -> Duration {
        let exact = self.from_schedstat.saturating_sub(earlier.from_schedstat);
        let coarse = self.from_stat.saturating_sub(earlier.from_stat);
        if coarse > exact + ticks_to_duration(3) { coarse } else { exact }
    }
}

/// The cumulative iowait time of all CPUs.
pub fn read_iowait() -> Duration {
    ticks_to_duration(KernelStats::current().ok().and_then(|stats| stats.total.iowait).unwrap_or(0))
}

fn ticks_to_duration(count: u64) -> Duration {
    Duration::from_secs_f64(count as f64 / procfs::ticks_per_second() as f64)
}
