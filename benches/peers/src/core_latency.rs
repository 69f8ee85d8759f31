//! Measures the core-to-core latency between the server's CPU and the generator's.
//!
//! A hypervisor migrates virtual CPUs between cores that share a cache and cores that do not, which changes
//! every network result. A cache line's round-trip time distinguishes the two cases.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use ringloop_load::cpus::{self, CpuPlacement};

const PROBE_TIME: Duration = Duration::from_millis(1);
const STOP: u64 = u64::MAX;

/// The latencies with and without a shared cache differ by much more than this factor.
const SIMILARITY_FACTOR: f64 = 2.0;

/// Returns the mean round-trip time of a cache line between the two CPUs, in nanoseconds.
pub fn measure_round_trip(placement: &CpuPlacement) -> Result<f64> {
    // This thread makes the count odd, and the other makes it even.
    let count = AtomicU64::new(0);
    let reply = || {
        loop {
            match count.load(Relaxed) {
                STOP => return,
                seen if seen % 2 == 1 => count.store(seen + 1, Relaxed),
                _ => {}
            }
        }
    };
    let round_trip = |number: u64| {
        count.store(2 * number + 1, Relaxed);
        while count.load(Relaxed) % 2 == 1 {}
    };
    cpus::run_on_cpus(&placement.generator, || {
        thread::scope(|scope| {
            cpus::run_on_cpus(&placement.server, || Ok(scope.spawn(reply)))?;
            round_trip(0);
            let start = Instant::now();
            let round_trip_count =
                (1..).map(round_trip).take_while(|()| start.elapsed() < PROBE_TIME).count() + 1;
            count.store(STOP, Relaxed);
            Ok(start.elapsed().as_nanos() as f64 / round_trip_count as f64)
        })
    })
}

pub fn are_similar(a: f64, b: f64) -> bool {
    a.max(b) < a.min(b) * SIMILARITY_FACTOR
}
