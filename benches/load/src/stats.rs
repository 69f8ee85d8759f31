//! Latency histograms, and statistics over several rounds.

use std::time::Duration;

use hdrhistogram::Histogram;

const MAX_LATENCY: Duration = Duration::from_secs(3600);

/// Durations, kept to three significant digits.
#[derive(Clone, Debug)]
pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        let histogram = Histogram::new_with_max(MAX_LATENCY.as_nanos() as u64, 3);
        Self(histogram.expect("the bounds are valid"))
    }
}

impl Latencies {
    pub fn record(&mut self, latency: Duration) {
        self.0.saturating_record(latency.as_nanos() as u64);
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    /// The latency, in nanoseconds, that `percent` of the values do not exceed.
    pub fn percentile(&self, percent: f64) -> Option<f64> {
        (!self.0.is_empty()).then(|| self.0.value_at_percentile(percent) as f64)
    }
}

impl<'a> FromIterator<&'a Self> for Latencies {
    fn from_iter<I: IntoIterator<Item = &'a Self>>(parts: I) -> Self {
        let mut all = Self::default();
        parts.into_iter().for_each(|part| all.0 += &part.0);
        all
    }
}

/// One value from each round, in ascending order. It is never empty.
#[derive(Clone, Debug)]
pub struct Series(Vec<f64>);

impl Series {
    pub fn new(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        (!values.is_empty()).then_some(Self(values))
    }

    pub fn values(&self) -> &[f64] {
        &self.0
    }

    pub fn median(&self) -> f64 {
        self.0[(self.0.len() - 1) / 2].midpoint(self.0[self.0.len() / 2])
    }

    /// Half the range divided by the median, or `None` for a single round.
    pub fn spread(&self) -> Option<f64> {
        let [min, .., max] = self.values() else { return None };
        Some(if max == min { 0.0 } else { (max - min) / 2.0 / self.median() })
    }
}
