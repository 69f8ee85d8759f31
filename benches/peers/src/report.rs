//! The Markdown report: the targets, then every candidate's results.

use std::time::Duration;

use ringloop_load::stats::Series;
use ringloop_load::table::{self, format_cell};
use ringloop_load::{machine, units};

use crate::experiment::Results;
use crate::names;
use crate::row::{self, AppliesTo, Metric, Row, Target};

const TARGET_HEADER: [&str; 9] = [
    "Work",
    "Target",
    "io_uring",
    "epoll",
    "Best peer",
    "Baseline",
    "`Wait::Sleep`",
    "io_uring result",
    "epoll result",
];

const DETAILS: [(&str, Metric); 7] = [
    ("Rate", row::RATE),
    ("p50", row::P50),
    ("p99", row::P99),
    ("Longest", row::MAX_LATENCY),
    ("CPU each", row::CPU_PER_REQUEST),
    ("System calls each", row::SYSTEM_CALLS),
    ("RSS", row::MEMORY),
];

pub fn render_report(all: &[Results], rounds: usize, duration: Duration) -> String {
    let targets: Vec<_> = all
        .iter()
        .flat_map(|results| results.experiment.rows.iter().map(|row| format_target_row(results, row)))
        .collect();
    let details: Vec<_> = all
        .iter()
        .flat_map(|results| results.measurements.iter().map(|(name, _)| format_detail_row(results, name)))
        .collect();
    let metric_titles = DETAILS.map(|(title, _)| title);
    let detail_header = [
        &["Experiment", "Candidate"][..],
        &metric_titles,
        &["CPU", "Least served", "Spread", "Client-bound rounds", "Core latency"],
    ]
    .concat();
    let mut report = format!(
        "{}. Interleaved rounds: {rounds} of {duration:?}. In brackets: the server's CPU \
         time per request or operation.\n\n{}\n{}",
        machine::describe_machine(),
        table::render_table(&TARGET_HEADER, 2, &targets),
        table::render_table(&detail_header, 2, &details),
    );
    let mut measurements =
        all.iter().flat_map(|results| &results.measurements).flat_map(|(_, measurements)| measurements);
    if measurements.any(|measurement| measurement.sample.probe_priority_denied) {
        report += "\nThe probe client was denied real-time priority, so it also waited for the load generator's CPU.\n";
    }
    for results in all {
        for (name, error) in &results.failures {
            report += &format!("\n{name} failed in {}: {error:#}\n", results.experiment.name);
        }
    }
    report
}

fn format_target_row(results: &Results, row: &Row) -> Vec<String> {
    let best = |names| {
        let name = results.best(names, row.metric);
        name.map(|name| format!("{name} {}", format_value(results, name, row.metric))).unwrap_or_default()
    };
    let [ring, epoll] = row.subjects.map(|name| format_value(results, name, row.metric));
    let sleeping = match row.target {
        Target::OwnSleep(_) => {
            names::SLEEPING.map(|name| format_value(results, name, row.metric)).join(" / ")
        }
        _ => String::new(),
    };
    let [ring_result, epoll_result] =
        [AppliesTo::Ring, AppliesTo::Epoll].map(|backend| format_target_result(results, row, backend));
    let title = row.title.clone();
    let target = describe_target(row);
    vec![
        title,
        target,
        ring,
        epoll,
        best(row.peers),
        best(row.baselines),
        sleeping,
        ring_result,
        epoll_result,
    ]
}

fn format_value(results: &Results, name: &str, metric: Metric) -> String {
    let value = format_cell(results.median(name, metric), metric.format);
    match results.median(name, row::CPU_PER_REQUEST) {
        Some(cpu) if metric.shows_cpu => format!("{value} ({})", units::format_nanos(cpu)),
        _ => value,
    }
}

fn describe_target(row: &Row) -> String {
    let sign = if row.metric.higher_is_better { '≥' } else { '≤' };
    match row.target {
        Target::Peer(ratio) => format!("{sign} {ratio}x best peer"),
        Target::Baseline(ratio) => format!("{sign} {ratio}x baseline"),
        Target::OwnEpoll(ratio) => format!("{sign} {ratio}x epoll"),
        Target::OwnSleep(ratio) => format!("{sign} {ratio}x `Wait::Sleep`"),
        Target::Absolute(limit) => format!("{sign} {}", (row.metric.format)(limit)),
        Target::None => String::new(),
    }
}

/// Formats one backend's ratio and whether it meets the target. Empty if there is no measurement, or no
/// target for `backend`.
fn format_target_result(results: &Results, row: &Row, backend: AppliesTo) -> String {
    let backend_index = usize::from(backend == AppliesTo::Epoll);
    let format_status =
        |value, limit| if row.metric.meets_limit(value, limit) { "met" } else { "**missed**" };
    let result = results.median(row.subjects[backend_index], row.metric).and_then(|value| {
        let (basis, limit) = match row.target {
            Target::Peer(limit) => (results.best(row.peers, row.metric)?, limit),
            Target::Baseline(limit) => (results.best(row.baselines, row.metric)?, limit),
            Target::OwnEpoll(limit) => (row.subjects[1], limit),
            Target::OwnSleep(limit) => (names::SLEEPING[backend_index], limit),
            Target::Absolute(limit) => return Some(format_status(value, limit).to_owned()),
            Target::None => return None,
        };
        let (mark, ratio) = match results.ratio(row.subjects[backend_index], basis, row.metric) {
            Some(ratio) => ("", ratio),
            None => ("~", results.ratio_of_medians(row.subjects[backend_index], basis, row.metric)?),
        };
        let decimals = if ratio < 0.1 { 4 } else { 3 };
        Some(format!("{mark}{ratio:.decimals$}x {}", format_status(ratio, limit)))
    });
    result.filter(|_| [AppliesTo::Both, backend].contains(&row.applies_to)).unwrap_or_default()
}

fn format_detail_row(results: &Results, name: &str) -> Vec<String> {
    let measurements = results.typical_measurements(name);
    let core_latencies = Series::new(measurements.iter().filter_map(|measurement| measurement.core_latency));
    let format_metric = |metric: Metric| format_cell(results.median(name, metric), metric.format);
    let min_connection_share = measurements
        .iter()
        .filter_map(|measurement| measurement.sample.min_connection_share)
        .reduce(f64::min);
    let primary_series = results.series(name, results.experiment.rows[0].metric);
    let client_bound =
        measurements.iter().filter(|measurement| measurement.sample.is_generator_bound).count();
    let mut cells = vec![results.experiment.name.to_owned(), name.to_owned()];
    cells.extend(DETAILS.map(|(_, metric)| format_metric(metric)));
    cells.extend([
        format_metric(row::CPU_SHARE),
        format_cell(min_connection_share, units::format_percent),
        format_cell(primary_series.as_ref().and_then(Series::spread), units::format_spread),
        format!("{client_bound} of {}", measurements.len()),
        format_cell(core_latencies.as_ref().map(Series::median), units::format_nanos),
    ]);
    cells
}
