//! Helpers shared by the benchmarks.

use std::time::{Duration, Instant};

use criterion::Criterion;
use ringloop::{Backend, EventLoop};

/// Short enough that the whole suite takes a few minutes.
pub fn criterion() -> Criterion {
    Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(800))
}

/// A new loop on each available backend.
pub fn create_loops() -> impl Iterator<Item = (Backend, EventLoop)> {
    [Backend::IoUring, Backend::Epoll].into_iter().filter_map(|backend| {
        let built = EventLoop::builder().backend(backend).stall_threshold(stall_threshold()).build();
        Some((backend, built.inspect_err(|error| eprintln!("skipping {backend}: {error}")).ok()?))
    })
}

/// `STALL_REPORTS=off` disables stall reports, to measure their overhead.
fn stall_threshold() -> Duration {
    let is_off = std::env::var_os("STALL_REPORTS").is_some_and(|value| value == "off");
    if is_off { Duration::ZERO } else { Duration::from_millis(50) }
}

pub fn measure_time(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}
