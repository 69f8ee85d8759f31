//! The confidence interval of the ratio between two servers.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

/// High, to correct for multiple comparisons: a run tests many workloads, each several times.
pub const CONFIDENCE: f64 = 0.9999;

const MIN_ROUNDS: usize = 3;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Interval {
    pub ratio: f64,
    pub low: f64,
    pub high: f64,
}

impl Interval {
    /// Takes the ratio in each round. Pairing by round cancels noise that affects both servers.
    ///
    /// This is the Tukey-McLaughlin interval for the trimmed mean of the logarithms. Trimming keeps outliers
    /// from widening it.
    pub fn from_ratios(ratios: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut logs: Vec<f64> = ratios.into_iter().map(f64::ln).filter(|log| log.is_finite()).collect();
        if logs.len() < MIN_ROUNDS {
            return None;
        }
        logs.sort_by(f64::total_cmp);
        // Trim almost 20% at each end, and nothing below 10 rounds.
        let trim_count = logs.len().saturating_sub(5) / 5;
        let trimmed_logs = &logs[trim_count..logs.len() - trim_count];
        let clamped: Vec<f64> =
            logs.iter().map(|log| log.clamp(trimmed_logs[0], trimmed_logs[trimmed_logs.len() - 1])).collect();
        let center = mean(&clamped);
        let count = trimmed_logs.len() as f64;
        let squares: f64 = clamped.iter().map(|log| (log - center).powi(2)).sum();
        let quantile = StudentsT::new(0.0, 1.0, count - 1.0).ok()?.inverse_cdf(CONFIDENCE.midpoint(1.0));
        let log = mean(trimmed_logs);
        let margin = quantile * (squares / (count * (count - 1.0))).sqrt();
        Some(Self { ratio: log.exp(), low: (log - margin).exp(), high: (log + margin).exp() })
    }

    pub fn inverse(self) -> Self {
        Self { ratio: self.ratio.recip(), low: self.high.recip(), high: self.low.recip() }
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_rounds_give_students_t_interval() {
        // The standard error is 0.1 / √2, and the tables give 15.544 for four degrees of freedom.
        let interval = Interval::from_ratios([0.1, 0.2, 0.3, 0.4, 0.5].map(f64::exp)).unwrap();
        assert!((interval.ratio.ln() - 0.3).abs() < 1e-9);
        assert!((interval.high.ln() - 0.3 - 15.544 * 0.1 / 2f64.sqrt()).abs() < 1e-3, "{interval:?}");
        assert!(Interval::from_ratios([1.0, 1.0, 0.0, f64::INFINITY]).is_none());
    }

    #[test]
    fn outliers_do_not_widen_the_interval() {
        let steady = (0..18).map(|round| 1.0 + f64::from(round % 3) / 100.0);
        let interval = Interval::from_ratios(steady.chain([0.2, 9.0])).unwrap();
        assert!(interval.low > 0.99 && interval.high < 1.03, "{interval:?}");
    }
}
