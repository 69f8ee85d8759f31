//! Runs one workload on every candidate, in interleaved rounds.

use std::time::Duration;

use anyhow::Result;
use indicatif::ProgressBar;
use ringloop_load::cpus::CpuPlacement;
use ringloop_load::round::{self, RoundConfig, Sample};
use ringloop_load::stats::Series;

use crate::core_latency;
use crate::row::{Metric, Row};

const TIMEOUT: Duration = Duration::from_secs(5);

/// Measures one round of the named candidate.
pub trait Measure: Fn(&str, &RoundConfig) -> Result<Sample> + 'static {}

impl<F: Fn(&str, &RoundConfig) -> Result<Sample> + 'static> Measure for F {}

pub struct Experiment {
    pub name: String,
    pub rows: Vec<Row>,
    measure: Box<dyn Measure>,
    /// Multiplies the round duration and divides the round count, for workloads that need long rounds.
    duration_factor: u32,
}

/// An experiment, restricted to the selected candidates.
pub struct Plan<'a> {
    pub experiment: &'a Experiment,
    pub candidates: Vec<&'static str>,
    rounds: usize,
    duration: Duration,
}

/// One round of one candidate.
pub struct Measurement {
    pub sample: Sample,
    /// The core-to-core latency in nanoseconds, or `None` if it changed during the round.
    pub core_latency: Option<f64>,
}

pub struct Results<'a> {
    pub experiment: &'a Experiment,
    pub measurements: Vec<(&'static str, Vec<Measurement>)>,
    /// The candidates that failed, each with its error.
    pub failures: Vec<(&'static str, anyhow::Error)>,
}

impl Experiment {
    pub fn new(name: impl Into<String>, measure: impl Measure, rows: impl Into<Vec<Row>>) -> Self {
        Self { name: name.into(), rows: rows.into(), measure: Box::new(measure), duration_factor: 1 }
    }

    pub fn with_duration_factor(self, duration_factor: u32) -> Self {
        Self { duration_factor, ..self }
    }

    pub fn plan(&self, is_selected: impl Fn(&str) -> bool, rounds: usize, duration: Duration) -> Plan<'_> {
        let mut candidates = Vec::new();
        for name in self.rows.iter().flat_map(Row::candidates) {
            if is_selected(name) && !candidates.contains(&name) {
                candidates.push(name);
            }
        }
        let rounds = rounds.div_ceil(self.duration_factor as usize);
        Plan { experiment: self, candidates, rounds, duration: duration * self.duration_factor }
    }
}

impl<'a> Plan<'a> {
    pub fn measurement_count(&self) -> usize {
        self.rounds * self.candidates.len()
    }

    pub fn run(&self, progress: &ProgressBar) -> Results<'a> {
        let experiment = self.experiment;
        let mut outcomes: Vec<Result<Vec<Measurement>>> =
            self.candidates.iter().map(|_| Ok(Vec::new())).collect();
        for index in (0..self.rounds).flat_map(|round| round::get_run_order(round, self.candidates.len())) {
            let name = self.candidates[index];
            progress.set_message(format!("{} on {name}", experiment.name));
            if let Ok(measurements) = &mut outcomes[index] {
                match self.measure(name) {
                    Ok(measurement) => measurements.push(measurement),
                    Err(error) => outcomes[index] = Err(error),
                }
            }
            progress.inc(1);
        }
        let mut results = Results { experiment, measurements: Vec::new(), failures: Vec::new() };
        for (&name, outcome) in self.candidates.iter().zip(outcomes) {
            match outcome {
                Ok(measurements) => results.measurements.push((name, measurements)),
                Err(error) => results.failures.push((name, error)),
            }
        }
        results
    }

    fn measure(&self, name: &str) -> Result<Measurement> {
        let config =
            RoundConfig { duration: self.duration, placement: CpuPlacement::disjoint(1)?, timeout: TIMEOUT };
        let before = core_latency::measure_round_trip(&config.placement)?;
        let sample = (self.experiment.measure)(name, &config)?;
        let after = core_latency::measure_round_trip(&config.placement)?;
        Ok(Measurement { sample, core_latency: core_latency::are_similar(before, after).then_some(before) })
    }
}

impl Measurement {
    fn has_core_latency(&self, core_latency: Option<f64>) -> bool {
        self.core_latency.zip(core_latency).is_some_and(|(own, other)| core_latency::are_similar(own, other))
    }
}

impl Results<'_> {
    /// The candidate's measurements whose core-to-core latency is similar to the experiment's median, or all
    /// its measurements if none is.
    pub fn typical_measurements(&self, name: &str) -> Vec<&Measurement> {
        let core_latencies = Series::new(
            self.measurements
                .iter()
                .flat_map(|(_, measurements)| measurements)
                .filter_map(|measurement| measurement.core_latency),
        );
        let median_latency =
            core_latencies.map(|core_latencies| core_latencies.values()[core_latencies.values().len() / 2]);
        let typical: Vec<_> = self
            .measurements_of(name)
            .iter()
            .filter(|measurement| measurement.has_core_latency(median_latency))
            .collect();
        if typical.is_empty() { self.measurements_of(name).iter().collect() } else { typical }
    }

    pub fn series(&self, name: &str, metric: Metric) -> Option<Series> {
        Series::new(
            self.typical_measurements(name)
                .iter()
                .filter_map(|measurement| (metric.read)(&measurement.sample)),
        )
    }

    pub fn median(&self, name: &str, metric: Metric) -> Option<f64> {
        self.series(name, metric).as_ref().map(Series::median)
    }

    /// The median ratio over all pairs of measurements with similar core-to-core latency.
    pub fn ratio(&self, name: &str, basis: &str, metric: Metric) -> Option<f64> {
        let pairs = self.measurements_of(name).iter().flat_map(|numerator| {
            self.measurements_of(basis)
                .iter()
                .filter(|denominator| denominator.has_core_latency(numerator.core_latency))
                .map(move |denominator| (numerator, denominator))
        });
        let read = |measurement: &Measurement| (metric.read)(&measurement.sample);
        let ratios = pairs.filter_map(|(numerator, denominator)| Some(read(numerator)? / read(denominator)?));
        Series::new(ratios).as_ref().map(Series::median)
    }

    /// The candidate in `names` with the best `metric`.
    pub fn best(&self, names: &[&'static str], metric: Metric) -> Option<&'static str> {
        let measured = names.iter().copied().filter(|name| self.median(name, metric).is_some());
        measured.reduce(|best, name| {
            match self.ratio(name, best, metric).or_else(|| self.ratio_of_medians(name, best, metric)) {
                Some(ratio) if metric.meets_limit(ratio, 1.0) => name,
                _ => best,
            }
        })
    }

    /// The fallback for candidates that have no pair of measurements with similar core-to-core latency.
    pub fn ratio_of_medians(&self, name: &str, basis: &str, metric: Metric) -> Option<f64> {
        Some(self.median(name, metric)? / self.median(basis, metric)?)
    }

    fn measurements_of(&self, name: &str) -> &[Measurement] {
        let found = self.measurements.iter().find(|(candidate, _)| *candidate == name);
        found.map_or(&[], |(_, measurements)| measurements)
    }
}
