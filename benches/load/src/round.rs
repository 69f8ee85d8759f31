//! One round: a fresh server, a warm-up and a measured run.

use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::set_current_timer_slack;

use super::connection::ConnectFn;
use super::counters::Counters;
use super::cpus::{self, CpuPlacement};
use super::fan_out::FanOutGenerator;
use super::generator::{LoadGenerator, RequestGenerator};
use super::poller::WaitConfig;
use super::probe::ProbeClient;
use super::server::{Server, ServerSpec};
use super::stats::Latencies;
use super::usage;
use super::workload::{LoadPattern, Workload};

/// The descriptors that either process needs in addition to its connections.
const SPARE_DESCRIPTORS: u64 = 64;

/// The warm-up lasts this fraction of the measured run.
pub const WARM_UP_DIVISOR: u32 = 5;

#[derive(Clone, Debug)]
pub struct RoundConfig {
    pub duration: Duration,
    pub placement: CpuPlacement,
    /// The timeout for server startup and for each reply.
    pub timeout: Duration,
}

/// The measurements of one round.
#[derive(Default)]
pub struct Sample {
    pub requests: u64,
    pub elapsed: Duration,
    pub latencies: Latencies,
    /// The lowest request count of any connection, divided by the mean.
    pub min_connection_share: Option<f64>,
    pub is_generator_bound: bool,
    pub probe_priority_denied: bool,
    pub server_cpu: Duration,
    /// System-wide, since the kernel attributes iowait to no process.
    pub iowait: Duration,
    pub resident_bytes: u64,
    pub uses_io_uring: bool,
    /// The increase of each server counter during the round.
    pub counters: Counters,
}

impl Sample {
    pub fn requests_per_second(&self) -> Option<f64> {
        (self.requests > 0).then(|| self.requests as f64 / self.elapsed.as_secs_f64())
    }

    pub fn cpu_nanos_per_request(&self) -> Option<f64> {
        self.per_request(self.server_cpu.as_nanos() as f64)
    }

    /// The server's CPU time as a share of one core.
    pub fn cpu_share(&self) -> f64 {
        self.server_cpu.div_duration_f64(self.elapsed)
    }

    pub fn rss_bytes(&self) -> Option<f64> {
        (self.resident_bytes > 0).then_some(self.resident_bytes as f64)
    }

    pub fn iowait_share(&self) -> f64 {
        self.iowait.div_duration_f64(self.elapsed)
    }

    pub fn counter_per_request(&self, name: &str) -> Option<f64> {
        self.per_request(*self.counters.get(name)? as f64)
    }

    pub fn per_request(&self, total: f64) -> Option<f64> {
        (self.requests > 0).then(|| total / self.requests as f64)
    }
}

pub fn holds_in_most_rounds(samples: &[Sample], predicate: fn(&&Sample) -> bool) -> bool {
    samples.iter().filter(predicate).count() * 2 > samples.len()
}

/// The order in which `count` candidates run in `round`. Odd rounds are reversed, so that drift in the
/// machine's speed biases no candidate.
pub fn get_run_order(round: usize, count: usize) -> impl Iterator<Item = usize> {
    (0..count).map(move |index| if round.is_multiple_of(2) { index } else { count - 1 - index })
}

/// Raises the soft `RLIMIT_NOFILE`, which servers inherit, to the hard limit. Fails if that is too low for
/// `connections`.
pub fn reserve_descriptors(connections: usize) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let needed = connections as u64 + SPARE_DESCRIPTORS;
    let limit = maximum.unwrap_or(u64::MAX);
    ensure!(
        needed <= limit,
        "too few file descriptors: {connections} connections need {needed} and the limit on open \
         files is {limit}; raise it (ulimit -n) or use fewer connections"
    );
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context("cannot raise the limit on open files")
}

pub fn measure_round(
    server_spec: &ServerSpec<'_>,
    workload: &Workload,
    config: &RoundConfig,
) -> Result<Sample> {
    let RoundConfig { placement, timeout, .. } = config;
    let mut server = Server::start(server_spec, &placement.server, *timeout)?;
    // Minimal timer slack lets a sleeping generator send on time. It is reset so that the next server does
    // not inherit it.
    set_current_timer_slack(Some(NonZeroU64::MIN))?;
    let sample = cpus::run_on_cpus(&placement.generator, || {
        run_load(&mut server, server_spec.connect, workload, config)
    });
    set_current_timer_slack(None)?;
    sample.map_err(|error| server.add_error_context(error))
}

fn run_load(
    server: &mut Server,
    connect: ConnectFn<'_>,
    workload: &Workload,
    config: &RoundConfig,
) -> Result<Sample> {
    let wait_config = WaitConfig { spin: config.placement.is_disjoint(), timeout: config.timeout };
    let mut generator: Box<dyn LoadGenerator> = match workload.pattern {
        LoadPattern::FanOut => {
            Box::new(FanOutGenerator::connect(server.address, connect, workload, wait_config)?)
        }
        _ => Box::new(RequestGenerator::connect(server.address, connect, workload, wait_config)?),
    };
    let processes = server.processes()?;
    generator.run(config.duration / WARM_UP_DIVISOR)?;

    let counters_before = server.counters()?;
    let iowait_before = usage::read_iowait();
    let cpu_before = processes.cpu_time();
    let (run_result, probe_result) = match &workload.probe {
        Some(exchange) => {
            let probe = ProbeClient {
                server: server.address,
                connect,
                exchange,
                reconnects: false,
                timeout: config.timeout,
            };
            probe
                .run_during(|| generator.run(config.duration))
                .map(|(run_result, probe_result)| (run_result, Some(probe_result)))?
        }
        None => (generator.run(config.duration)?, None),
    };
    let server_cpu = processes.cpu_time().since(cpu_before);
    let mut counters = server.counters()?;
    for (name, value) in &mut counters {
        *value -= counters_before.get(name).unwrap_or(&0);
    }
    server.ensure_running()?;

    Ok(Sample {
        requests: run_result.latencies.count(),
        elapsed: run_result.elapsed,
        probe_priority_denied: probe_result.as_ref().is_some_and(|probe_result| probe_result.priority_denied),
        latencies: probe_result.map_or(run_result.latencies, |probe_result| probe_result.latencies),
        min_connection_share: run_result.min_connection_share,
        is_generator_bound: run_result.is_generator_bound,
        server_cpu,
        iowait: usage::read_iowait().saturating_sub(iowait_before),
        resident_bytes: processes.resident_bytes(),
        uses_io_uring: processes.has_io_uring_fd(),
        counters,
    })
}
