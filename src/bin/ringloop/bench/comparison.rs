//! Compares servers: one is better, they are equivalent, or the result is inconclusive.

use ringloop_load::round::{Sample, holds_in_most_rounds};
use ringloop_load::stats::Series;
use serde::Serialize;

use super::interval::Interval;
use super::options::WorkloadKind;

/// Two servers are equivalent if the whole confidence interval is within this ratio.
const EQUIVALENCE_RATIO: f64 = 1.05;

/// A server wins if the whole interval is beyond this ratio. Memory layout alone can cause smaller
/// differences.
const MIN_SIGNIFICANT_RATIO: f64 = 1.02;

#[derive(Clone, Copy)]
pub struct Metric {
    pub field: &'static str,
    pub read: fn(&Sample) -> Option<f64>,
    higher_is_better: bool,
    /// As in "io_uring is faster, with 1.20x the requests per second of epoll".
    advantage: &'static str,
    name: &'static str,
}

const THROUGHPUT: Metric = Metric {
    field: "requests_per_second",
    read: Sample::requests_per_second,
    higher_is_better: true,
    advantage: "faster",
    name: "requests per second",
};

const LATENCY: Metric = Metric {
    field: "p50_ns",
    read: |sample| sample.latencies.percentile(50.0),
    higher_is_better: false,
    name: "median latency",
    ..THROUGHPUT
};

const MEMORY: Metric = Metric {
    field: "resident_bytes",
    read: Sample::rss_bytes,
    advantage: "smaller",
    name: "memory",
    ..LATENCY
};

const CPU: Metric = Metric {
    field: "cpu_ns_per_request",
    read: Sample::cpu_nanos_per_request,
    advantage: "cheaper",
    name: "CPU per request",
    ..LATENCY
};

impl Metric {
    pub fn primary(kind: WorkloadKind) -> Self {
        match kind {
            WorkloadKind::RoundTrip | WorkloadKind::Paced | WorkloadKind::Quiet | WorkloadKind::FanOut => {
                LATENCY
            }
            WorkloadKind::Saturated | WorkloadKind::Pipelined | WorkloadKind::Bulk | WorkloadKind::Churn => {
                THROUGHPUT
            }
            WorkloadKind::Idle => MEMORY,
        }
    }
}

/// A server's name, and its sample from each round.
#[derive(Clone, Copy)]
pub struct CandidateSamples<'a> {
    pub name: &'a str,
    pub samples: &'a [Sample],
}

#[derive(Serialize)]
pub struct Comparison {
    /// The server that is significantly better than every other.
    pub winner: Option<String>,
    pub text: String,
    /// The leading server against each of the others.
    pub ratios: Vec<Ratio>,
}

/// The metric of `server` divided by that of `against`.
#[derive(Serialize)]
pub struct Ratio {
    server: String,
    against: String,
    #[serde(rename = "judged_by")]
    pub metric_field: &'static str,
    #[serde(flatten)]
    interval: Option<Interval>,
    #[serde(rename = "finding")]
    significance: Significance,
    #[serde(skip)]
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Significance {
    Ahead,
    Same,
    TooNoisy,
}

impl Comparison {
    pub fn new(entries: &[CandidateSamples<'_>], primary_metric: Metric) -> Self {
        let score = |entry: &CandidateSamples<'_>| {
            let median = Series::new(entry.samples.iter().filter_map(primary_metric.read))
                .map_or(0.0, |all| all.median());
            if primary_metric.higher_is_better { median } else { -median }
        };
        let mut ranked = entries.to_vec();
        ranked.sort_by(|a, b| score(b).total_cmp(&score(a)));
        let ratios: Vec<_> =
            ranked[1..].iter().map(|&other| Ratio::compare(ranked[0], other, primary_metric)).collect();
        let Some(first) = ratios.first() else {
            return Self { winner: None, text: "nothing to compare with".into(), ratios };
        };
        let is_best_overall = ratios
            .iter()
            .all(|ratio| ratio.significance == Significance::Ahead && ratio.server == first.server);
        let texts: Vec<_> = ratios.iter().map(|ratio| ratio.text.as_str()).collect();
        Self { winner: is_best_overall.then(|| first.server.clone()), text: texts.join("; "), ratios }
    }

    pub fn is_too_noisy(&self) -> bool {
        self.ratios.iter().any(|ratio| ratio.significance == Significance::TooNoisy)
    }
}

impl Ratio {
    /// If the generator is the bottleneck, throughput does not distinguish the servers, so this compares CPU
    /// per request.
    fn compare(leader: CandidateSamples<'_>, other: CandidateSamples<'_>, primary_metric: Metric) -> Self {
        let by_primary = Self::new(leader, other, primary_metric);
        let is_generator_bound = |entry: CandidateSamples<'_>| {
            holds_in_most_rounds(entry.samples, |sample| sample.is_generator_bound)
        };
        let slower = if by_primary.server == leader.name { other } else { leader };
        // The throughput comparison is valid if the slower server was not generator-bound.
        let is_conclusive = by_primary.significance == Significance::Ahead && !is_generator_bound(slower);
        if primary_metric.field != THROUGHPUT.field
            || !(is_generator_bound(leader) || is_generator_bound(other))
            || is_conclusive
        {
            return by_primary;
        }
        let by_cpu = Self::new(leader, other, CPU);
        if by_cpu.significance == Significance::Ahead || by_primary.significance == Significance::Same {
            by_cpu
        } else {
            by_primary
        }
    }

    fn new<'a>(mut server: CandidateSamples<'a>, mut against: CandidateSamples<'a>, metric: Metric) -> Self {
        let rounds = server.samples.iter().zip(against.samples);
        let mut interval = Interval::from_ratios(
            rounds.filter_map(|(one, other)| Some((metric.read)(one)? / (metric.read)(other)?)),
        );
        if interval.is_some_and(|interval| (interval.ratio < 1.0) == metric.higher_is_better) {
            std::mem::swap(&mut server, &mut against);
            interval = interval.map(Interval::inverse);
        }
        let significance = interval.map_or(Significance::TooNoisy, Significance::classify);
        let server = server.name.to_owned();
        let against = against.name.to_owned();
        let text = match interval {
            None => format!("too few rounds to tell {server} from {against}"),
            Some(Interval { ratio, low, high }) => {
                let high = if high < 1000.0 { format!("{high:.2}x") } else { "over 1000x".into() };
                let summary = format!("{ratio:.2}x ({low:.2}x to {high}) the {} of {against}", metric.name);
                match significance {
                    Significance::Ahead => format!("{server} is {}, with {summary}", metric.advantage),
                    Significance::Same => format!("the same: {server} has {summary}"),
                    Significance::TooNoisy => format!("too noisy to tell: {server} has {summary}"),
                }
            }
        };
        Self { server, against, metric_field: metric.field, interval, significance, text }
    }
}

impl Significance {
    fn classify(Interval { low, high, .. }: Interval) -> Self {
        if low >= EQUIVALENCE_RATIO.recip() && high <= EQUIVALENCE_RATIO {
            Self::Same
        } else if low > MIN_SIGNIFICANT_RATIO || high < MIN_SIGNIFICANT_RATIO.recip() {
            Self::Ahead
        } else {
            Self::TooNoisy
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Returns `count` one-second samples at `rate`, each scaled by a random factor of up to `noise`. With
    /// `cpu`, they are generator-bound and each request takes that many nanoseconds.
    fn generate_samples(
        rng: &mut fastrand::Rng,
        count: usize,
        rate: f64,
        noise: f64,
        cpu: Option<u64>,
    ) -> Vec<Sample> {
        let round = |_| {
            let requests = (rate * noise.powf(2.0 * rng.f64() - 1.0)) as u64;
            Sample {
                requests,
                elapsed: Duration::from_secs(1),
                server_cpu: Duration::from_nanos(requests * cpu.unwrap_or(1)),
                is_generator_bound: cpu.is_some(),
                ..Sample::default()
            }
        };
        (0..count).map(round).collect()
    }

    fn compare_samples(all: &[&[Sample]]) -> Comparison {
        let entries: Vec<_> = ["a", "b", "c"]
            .iter()
            .zip(all)
            .map(|(name, samples)| CandidateSamples { name, samples })
            .collect();
        Comparison::new(&entries, THROUGHPUT)
    }

    #[test]
    fn noise_causes_no_false_winner_and_no_false_equivalence() {
        let rng = &mut fastrand::Rng::with_seed(1);
        for (count, noise) in
            [3, 10, 20, 40].into_iter().flat_map(|count| [1.01, 1.2, 3.0].map(|n| (count, n)))
        {
            for _ in 0..20 {
                let [one, equal, slow] =
                    [1e5, 1e5, 7e4].map(|rate| generate_samples(rng, count, rate, noise, None));
                assert_eq!(compare_samples(&[&one, &equal]).winner, None);
                assert_ne!(compare_samples(&[&one, &slow]).ratios[0].significance, Significance::Same);
            }
        }
    }

    #[test]
    fn the_text_states_the_significance_and_the_interval() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let [slow, fast] = [1000.0, 1200.0].map(|rate| generate_samples(rng, 10, rate, 1.0, None));
        let lead = "b is faster, with 1.20x (1.20x to 1.20x) the requests per second of a";
        assert_eq!(compare_samples(&[&slow, &fast]).text, lead);
        assert!(compare_samples(&[&slow, &slow]).text.starts_with("the same: "));
        assert_eq!(compare_samples(&[&slow[..2], &fast[..2]]).text, "too few rounds to tell b from a");
        let [one, other] = [1361.0, 2217.0].map(|rate| generate_samples(rng, 7, rate, 2.5, None));
        assert!(compare_samples(&[&one, &other]).text.starts_with("too noisy to tell: "));
    }

    #[test]
    fn a_winner_must_beat_every_other_candidate() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let [slow, fast] = [1000.0, 1200.0].map(|rate| generate_samples(rng, 10, rate, 1.01, None));
        assert_eq!(compare_samples(&[&slow, &slow, &fast]).winner.as_deref(), Some("c"));
        assert_eq!(compare_samples(&[&slow, &fast, &fast]).winner, None);
    }

    #[test]
    fn generator_bound_servers_are_compared_by_cpu_time() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let [costly, cheap] = [1300, 1000].map(|cpu| generate_samples(rng, 10, 1e5, 1.01, Some(cpu)));
        assert!(compare_samples(&[&costly, &cheap]).text.starts_with("b is cheaper, with 0.77x"));
        let mut unlimited = generate_samples(rng, 10, 1.2e5, 1.01, Some(2000));
        unlimited.iter_mut().for_each(|sample| sample.is_generator_bound = false);
        assert!(compare_samples(&[&unlimited, &cheap]).text.starts_with("b is cheaper"));
        let slow = generate_samples(rng, 10, 7e4, 1.01, Some(1000));
        assert!(compare_samples(&[&slow, &cheap]).text.starts_with("b is faster"));
    }
}
