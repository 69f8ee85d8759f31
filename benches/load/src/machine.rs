//! The description and CPU load of the benchmark machine.

use std::time::Duration;

use procfs::{CpuInfo, CpuTime, Current, CurrentSI, KernelStats};

use super::{cpus, units};

/// The CPU model, the number of allowed CPUs and the kernel version, in one line.
pub fn describe_machine() -> String {
    let info = CpuInfo::current().ok();
    let model = info.as_ref().and_then(|info| info.model_name(0)).unwrap_or(std::env::consts::ARCH);
    let count = cpus::get_allowed_cpus().map_or(0, |cpus| cpus.len());
    let kernel = rustix::system::uname();
    format!(
        "{model}, {count} CPU{}, Linux {}",
        units::plural_suffix(count),
        kernel.release().to_string_lossy()
    )
}

/// Sleeps for 100 ms, and returns the load on the CPUs that match `includes_cpu`. 1.0 is one busy CPU.
pub fn measure_cpu_load(includes_cpu: impl Fn(usize) -> bool) -> f64 {
    // Ten kernel clock ticks.
    const WINDOW: Duration = Duration::from_millis(100);
    let busy_ticks = || -> u64 {
        let all = KernelStats::current().map(|stats| stats.cpu_time).unwrap_or_default();
        let busy = |time: &CpuTime| time.user + time.nice + time.system + time.steal.unwrap_or(0);
        all.iter().enumerate().filter(|(cpu, _)| includes_cpu(*cpu)).map(|(_, time)| busy(time)).sum()
    };
    let before = busy_ticks();
    std::thread::sleep(WINDOW);
    busy_ticks().saturating_sub(before) as f64 / procfs::ticks_per_second() as f64 / WINDOW.as_secs_f64()
}
