//! Parses and formats quantities with units.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

const MAX_DURATION: Duration = Duration::from_secs(24 * 3600);

/// Parses `500ms`, `1.5s` or `2 min`. A number without a unit is seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let text = text.trim().to_lowercase();
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    let duration = duration.context("expected a time such as 500ms or 2s")?;
    let range = Duration::from_millis(1)..=MAX_DURATION;
    ensure!(range.contains(&duration), "must be between 1ms and 24h");
    Ok(duration)
}

/// Formats an integer with thousands separators.
pub fn format_count(value: f64) -> String {
    let digits = format!("{value:.0}");
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

pub fn format_nanos(value: f64) -> String {
    format_scaled(value, 1000.0, &["ns", "µs", "ms", "s"])
}

pub fn format_bytes(value: f64) -> String {
    format_scaled(value, 1024.0, &["B", "KiB", "MiB", "GiB"])
}

pub fn format_percent(share: f64) -> String {
    let decimals = if share < 0.01 { 2 } else { 0 };
    format!("{:.decimals$}%", share * 100.0)
}

pub fn format_spread(share: f64) -> String {
    format!("±{:.0}%", share * 100.0)
}

pub fn plural_suffix(count: usize) -> &'static str {
    if count == 1 { "" } else { "s" }
}

/// Three significant digits, with no more than three decimals and none for a whole number.
pub fn format_number(value: f64) -> String {
    let decimals = match value {
        _ if value.fract() == 0.0 => 0,
        ..1.0 => 3,
        ..10.0 => 2,
        ..100.0 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}")
}

fn format_scaled(value: f64, step: f64, units: &[&str]) -> String {
    match units {
        [_, larger @ ..] if value >= step && !larger.is_empty() => format_scaled(value / step, step, larger),
        _ => format!("{} {}", format_number(value), units[0]),
    }
}
