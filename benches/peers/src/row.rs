//! One row of the report: a metric, the candidates to compare, and the target.

use ringloop_load::round::Sample;
use ringloop_load::{counters, units};

use crate::{allocations, names};

/// A value computed from a `Sample`.
#[derive(Clone, Copy)]
pub struct Metric {
    pub read: fn(&Sample) -> Option<f64>,
    pub format: fn(f64) -> String,
    pub higher_is_better: bool,
    /// Prints the CPU time per request next to the value.
    pub shows_cpu: bool,
}

impl Metric {
    /// Whether `value` is at least as good as `limit`.
    pub fn meets_limit(self, value: f64, limit: f64) -> bool {
        if self.higher_is_better { value >= limit } else { value <= limit }
    }
}

const fn cost_metric(read: fn(&Sample) -> Option<f64>, format: fn(f64) -> String) -> Metric {
    Metric { read, format, higher_is_better: false, shows_cpu: false }
}

const fn time_metric(read: fn(&Sample) -> Option<f64>) -> Metric {
    Metric { shows_cpu: true, ..cost_metric(read, units::format_nanos) }
}

pub const RATE: Metric = Metric {
    read: Sample::requests_per_second,
    format: |rate| units::format_count(rate) + "/s",
    higher_is_better: true,
    shows_cpu: true,
};
pub const P50: Metric = time_metric(|sample| sample.latencies.percentile(50.0));
pub const P99: Metric = time_metric(|sample| sample.latencies.percentile(99.0));
pub const MAX_LATENCY: Metric = cost_metric(|sample| sample.latencies.percentile(100.0), units::format_nanos);
/// The maximum probe latency, as a multiple of the mean time per background request.
pub const MAX_LATENCY_IN_REQUESTS: Metric = cost_metric(
    |sample| {
        Some(sample.latencies.percentile(100.0)? / sample.per_request(sample.elapsed.as_nanos() as f64)?)
    },
    |count| format!("{count:.1} of them"),
);
pub const TIME_PER_OPERATION: Metric =
    time_metric(|sample| sample.per_request(sample.elapsed.as_nanos() as f64));
pub const CPU_PER_REQUEST: Metric = cost_metric(Sample::cpu_nanos_per_request, units::format_nanos);
pub const CPU_SHARE: Metric = cost_metric(|sample| Some(sample.cpu_share()), units::format_percent);
pub const IOWAIT: Metric = cost_metric(|sample| Some(sample.iowait_share()), units::format_percent);
pub const MEMORY: Metric = cost_metric(Sample::rss_bytes, units::format_bytes);
pub const SYSTEM_CALLS: Metric =
    cost_metric(|sample| sample.counter_per_request(counters::SYSTEM_CALLS), units::format_number);
pub const ALLOCATIONS: Metric =
    cost_metric(|sample| sample.counter_per_request(allocations::COUNTER), units::format_number);

/// The limit that ringloop must meet: a minimum if `higher_is_better`, and otherwise a maximum.
#[derive(Clone, Copy)]
pub enum Target {
    /// A multiple of the best peer's value.
    Peer(f64),
    /// A multiple of the best baseline's value.
    Baseline(f64),
    /// A multiple of the value of ringloop's epoll backend.
    OwnEpoll(f64),
    /// A multiple of the same backend's value with `Wait::Sleep`.
    OwnSleep(f64),
    /// A limit in the metric's own unit.
    Absolute(f64),
    /// The row is informational.
    None,
}

/// The backends that a target applies to.
#[derive(Clone, Copy, PartialEq)]
pub enum AppliesTo {
    Both,
    Ring,
    Epoll,
}

pub struct Row {
    pub title: String,
    pub metric: Metric,
    pub target: Target,
    pub applies_to: AppliesTo,
    pub subjects: names::BackendPair,
    pub peers: &'static [&'static str],
    pub baselines: &'static [&'static str],
}

impl Row {
    /// A row for ringloop's default settings on both backends.
    pub fn new(title: impl Into<String>, metric: Metric, target: Target) -> Self {
        let title = title.into();
        let subjects = names::DEFAULT;
        Self { title, metric, target, applies_to: AppliesTo::Both, subjects, peers: &[], baselines: &[] }
    }

    pub fn subjects(self, subjects: names::BackendPair) -> Self {
        Self { subjects, ..self }
    }

    pub fn peers(self, peers: &'static [&'static str]) -> Self {
        Self { peers, ..self }
    }

    pub fn baselines(self, baselines: &'static [&'static str]) -> Self {
        Self { baselines, ..self }
    }

    pub fn applies_to(self, applies_to: AppliesTo) -> Self {
        Self { applies_to, ..self }
    }

    /// Every candidate that the row needs.
    pub fn candidates(&self) -> Vec<&'static str> {
        let sleeping: &[&str] = match self.target {
            Target::OwnSleep(_) => &names::SLEEPING,
            _ => &[],
        };
        [&self.subjects, sleeping, self.peers, self.baselines].concat()
    }
}
