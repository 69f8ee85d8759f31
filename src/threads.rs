//! Spawns the library's threads, and sets their names and CPU affinity.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The name prefix and CPU affinity of a group's threads.
#[derive(Clone, Debug)]
pub struct Threads {
    prefix: Arc<str>,
    /// The affinity of the thread that built the group. A thread spawned by a pinned loop would otherwise
    /// inherit that loop's single CPU.
    allowed_cpus: Option<CpuSet>,
}

impl Threads {
    pub(crate) fn new(prefix: &str) -> Self {
        Self { prefix: prefix.into(), allowed_cpus: sched_getaffinity(None).ok() }
    }

    pub(crate) fn spawn(
        &self,
        role: &str,
        cpu: Option<usize>,
        body: impl FnOnce() + Send + 'static,
    ) -> io::Result<JoinHandle<()>> {
        let threads = self.clone();
        thread::Builder::new().name(self.name(role)).spawn(move || {
            threads.set_cpus(cpu);
            body();
        })
    }

    /// The name of a thread that has this `role`.
    pub fn name(&self, role: &str) -> String {
        format!("{}-{role}", self.prefix)
    }

    /// Pins the calling thread to `cpu`. With `None`, it gets the affinity of the thread that built the
    /// group.
    pub fn set_cpus(&self, cpu: Option<usize>) {
        if let Some(Err(error)) =
            cpu.map(single_cpu_set).or(self.allowed_cpus).map(|cpus| sched_setaffinity(None, &cpus))
        {
            log::warn!("cannot set a thread's CPU affinity: {error}");
        }
    }

    /// Whether the process may run on `cpu`.
    pub(crate) fn is_cpu_allowed(&self, cpu: usize) -> bool {
        cpu < CpuSet::MAX_CPU && self.allowed_cpus.is_none_or(|allowed_cpus| allowed_cpus.is_set(cpu))
    }
}

pub(crate) fn pin_to(cpu: usize) -> io::Result<()> {
    Ok(sched_setaffinity(None, &single_cpu_set(cpu))?)
}

fn single_cpu_set(cpu: usize) -> CpuSet {
    let mut cpus = CpuSet::new();
    cpus.set(cpu);
    cpus
}
