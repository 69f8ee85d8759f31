//! The results of a benchmark, in the shape of its JSON.

use ringloop::Backend;
use ringloop_load::counters::SYSTEM_CALLS;
use ringloop_load::round::{Sample, holds_in_most_rounds};
use ringloop_load::stats::{Latencies, Series};
use ringloop_load::units;
use ringloop_load::workload::{LoadPattern, Workload};
use serde::Serialize;

use super::candidates::Candidate;
use super::comparison::{CandidateSamples, Comparison, Metric};
use super::options::WorkloadKind;

/// The report notes an open-loop server whose throughput is below this fraction of `--rate`.
const MIN_RATE_SHARE: f64 = 0.9;

#[derive(Serialize)]
pub struct Report {
    pub machine: String,
    /// The `--exec` command, if there is exactly one.
    pub command: Option<String>,
    pub servers: Vec<Candidate>,
    pub loops: u16,
    pub wait: String,
    pub server_cpus: Vec<usize>,
    pub client_cpus: Vec<usize>,
    /// The minimum rounds per workload.
    pub rounds: usize,
    pub round_seconds: f64,
    /// The confidence level of every interval.
    pub confidence: f64,
    /// Why io_uring is unavailable, if only epoll was measured.
    pub fallback_reason: Option<String>,
    /// The warning about background CPU load.
    pub warning: Option<String>,
    pub workloads: Vec<WorkloadReport>,
}

/// One workload on every server.
#[derive(Serialize)]
pub struct WorkloadReport {
    pub name: String,
    pub description: String,
    connections: usize,
    request_bytes: usize,
    depth: usize,
    rate: Option<u64>,
    pub rounds: usize,
    /// The `ServerStats` field that `comparison` uses.
    #[serde(rename = "judged_by")]
    metric_field: &'static str,
    pub results: Vec<ServerStats>,
    #[serde(rename = "verdict")]
    pub comparison: Comparison,
    /// Caveats about the results.
    pub notes: Vec<String>,
}

/// One workload on one server. Percentiles are over all rounds, and the other values are medians of the
/// rounds.
#[derive(Serialize)]
pub struct ServerStats {
    pub server: String,
    backend: Option<String>,
    pub requests_per_second: Option<f64>,
    pub p50_ns: Option<f64>,
    pub p99_ns: Option<f64>,
    pub p999_ns: Option<f64>,
    max_ns: Option<f64>,
    pub cpu_ns_per_request: Option<f64>,
    pub cpu_share: Option<f64>,
    pub system_calls_per_request: Option<f64>,
    pub resident_bytes: Option<f64>,
    iowait_share: Option<f64>,
    /// The minimum over all rounds.
    pub least_served_share: Option<f64>,
    pub spread: Option<f64>,
    #[serde(rename = "generator_was_the_limit")]
    is_generator_bound: bool,
    #[serde(rename = "held_a_ring")]
    uses_io_uring: bool,
    #[serde(skip)]
    pub latencies: Latencies,
}

impl WorkloadReport {
    pub fn new(
        kind: WorkloadKind,
        workload: &Workload,
        candidates: &[Candidate],
        entries: &[CandidateSamples<'_>],
    ) -> Self {
        let metric = Metric::primary(kind);
        let rate = match workload.pattern {
            LoadPattern::Open { per_second } => Some(per_second),
            _ => None,
        };
        let stats = |(candidate, entry): (_, &CandidateSamples<'_>)| {
            ServerStats::new(candidate, entry.samples, metric)
        };
        let results: Vec<_> = candidates.iter().zip(entries).map(stats).collect();
        let notes = candidates
            .iter()
            .zip(&results)
            .flat_map(|(candidate, stats)| stats.collect_notes(candidate.backend, rate));
        let mut notes: Vec<String> = notes.collect();
        if entries.iter().flat_map(|entry| entry.samples).any(|sample| sample.probe_priority_denied) {
            notes.push("the probe client was denied real-time priority, so its latencies include waits for the load generator's CPU".into());
        }
        let generator_bound = results.iter().filter(|stats| stats.is_generator_bound);
        let mut generator_bound: Vec<&str> = generator_bound.map(|stats| stats.server.as_str()).collect();
        if !generator_bound.is_empty() {
            generator_bound.dedup();
            notes.push(format!("the load generator was the limit on {}", generator_bound.join(" and ")));
        }
        let comparison = Comparison::new(entries, metric);
        Self {
            name: kind.to_string(),
            description: workload.to_string(),
            connections: workload.connections,
            request_bytes: workload.exchange.request_len(),
            depth: workload.depth,
            rate,
            rounds: entries[0].samples.len(),
            metric_field: comparison.ratios.first().map_or(metric.field, |ratio| ratio.metric_field),
            comparison,
            results,
            notes,
        }
    }
}

impl ServerStats {
    fn new(candidate: &Candidate, samples: &[Sample], primary_metric: Metric) -> Self {
        let series = |read: fn(&Sample) -> Option<f64>| Series::new(samples.iter().filter_map(read));
        let median = |read| series(read).as_ref().map(Series::median);
        let latencies: Latencies = samples.iter().map(|sample| &sample.latencies).collect();
        Self {
            server: candidate.name.clone(),
            backend: candidate.backend.map(|backend| backend.to_string()),
            requests_per_second: median(Sample::requests_per_second),
            p50_ns: latencies.percentile(50.0),
            p99_ns: latencies.percentile(99.0),
            p999_ns: latencies.percentile(99.9),
            max_ns: latencies.percentile(100.0),
            cpu_ns_per_request: median(Sample::cpu_nanos_per_request),
            cpu_share: median(|sample| Some(sample.cpu_share())),
            system_calls_per_request: median(|sample| sample.counter_per_request(SYSTEM_CALLS)),
            resident_bytes: median(Sample::rss_bytes),
            iowait_share: median(|sample| Some(sample.iowait_share())),
            least_served_share: samples
                .iter()
                .filter_map(|sample| sample.min_connection_share)
                .reduce(f64::min),
            spread: series(primary_metric.read).as_ref().and_then(Series::spread),
            is_generator_bound: holds_in_most_rounds(samples, |sample| sample.is_generator_bound),
            uses_io_uring: holds_in_most_rounds(samples, |sample| sample.uses_io_uring),
            latencies,
        }
    }

    fn collect_notes(&self, backend: Option<Backend>, rate: Option<u64>) -> Vec<String> {
        let mut notes = Vec::new();
        if let Some(backend) = backend
            && self.uses_io_uring != (backend == Backend::IoUring)
        {
            let article = if self.uses_io_uring { "an" } else { "no" };
            notes.push(format!("the server held {article} io_uring under RINGLOOP_BACKEND={backend}"));
        }
        if let (Some(rate), Some(actual_rate)) = (rate, self.requests_per_second)
            && actual_rate < rate as f64 * MIN_RATE_SHARE
        {
            notes.push(format!(
                "{} did not keep up: it reached {}/s",
                self.server,
                units::format_count(actual_rate)
            ));
        }
        notes
    }
}
