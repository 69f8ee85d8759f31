//! Which CPUs the server and the load generator run on.

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Clone, Debug)]
pub struct CpuPlacement {
    pub server: Vec<usize>,
    pub generator: Vec<usize>,
}

impl CpuPlacement {
    /// Assigns the first `loops` CPUs to the server and the last to the generator. With too few CPUs, both
    /// share all of them.
    pub fn disjoint(loops: usize) -> Result<Self> {
        let all = get_allowed_cpus()?;
        Ok(match all.split_last() {
            Some((last, rest)) if rest.len() >= loops => {
                Self { server: rest[..loops].to_vec(), generator: vec![*last] }
            }
            _ => Self::shared(all),
        })
    }

    pub fn shared(cpus: Vec<usize>) -> Self {
        Self { server: cpus.clone(), generator: cpus }
    }

    /// Whether the CPU sets are disjoint, so that the generator can spin without taking CPU time from the
    /// server.
    pub fn is_disjoint(&self) -> bool {
        self.generator.iter().all(|cpu| !self.server.contains(cpu))
    }
}

/// The CPUs that the calling thread may run on.
pub fn get_allowed_cpus() -> Result<Vec<usize>> {
    let set = sched_getaffinity(None).context("cannot read the CPU affinity")?;
    Ok((0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).collect())
}

/// Runs `work` with the CPU affinity `cpus`. Threads and processes that it spawns inherit that affinity.
pub fn run_on_cpus<T>(cpus: &[usize], work: impl FnOnce() -> Result<T>) -> Result<T> {
    let before = sched_getaffinity(None)?;
    let mut set = CpuSet::new();
    for &cpu in cpus {
        ensure!(cpu < CpuSet::MAX_CPU, "CPU {cpu} is not below the maximum of {}", CpuSet::MAX_CPU);
        set.set(cpu);
    }
    sched_setaffinity(None, &set).with_context(|| format!("cannot run on CPUs {cpus:?}"))?;
    let result = work();
    sched_setaffinity(None, &before)?;
    result
}
