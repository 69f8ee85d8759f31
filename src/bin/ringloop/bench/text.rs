//! The report as text: the configuration, one table and the comparisons.

use std::fmt;
use std::time::Duration;

use ringloop_load::table::{self, format_cell};
use ringloop_load::units;

use super::report::{Report, ServerStats};

const HEADER: [&str; 12] = [
    "workload",
    "server",
    "requests/s",
    "p50",
    "p99",
    "p99.9",
    "CPU/req",
    "CPU",
    "syscalls/req",
    "memory",
    "least served",
    "spread",
];

impl Report {
    pub fn describe_server(&self) -> String {
        match &self.command {
            Some(command) => to_single_line(command),
            None if self.servers[0].command.is_some() => {
                self.servers.iter().map(|server| server.name.as_str()).collect::<Vec<_>>().join(", ")
            }
            None => {
                format!("echo server with {} loop{}", self.loops, units::plural_suffix(self.loops.into()))
            }
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { machine, wait, server_cpus, client_cpus, rounds, .. } = self;
        let duration = Duration::from_secs_f64(self.round_seconds);
        writeln!(f, "Machine  {machine}")?;
        writeln!(f, "Server   {}, {wait} wait, on CPUs {server_cpus:?}", self.describe_server())?;
        let max_rounds = self.workloads.iter().map(|workload| workload.rounds).max().unwrap_or(*rounds);
        let rounds =
            if max_rounds > *rounds { format!("{rounds} to {max_rounds}") } else { rounds.to_string() };
        writeln!(f, "Load     {rounds} x {duration:?} on each, from CPUs {client_cpus:?}")?;
        writeln!(f, "Ratios   with their {:.2}% confidence intervals\n", 100.0 * self.confidence)?;
        if let Some(warning) = &self.warning {
            writeln!(f, "Warning: {warning}\n")?;
        }
        if let Some(reason) = &self.fallback_reason {
            writeln!(f, "Only epoll was measured, because {reason}\n")?;
        }
        let rows = self
            .workloads
            .iter()
            .flat_map(|workload| workload.results.iter().map(|stats| format_row(&workload.name, stats)));
        f.write_str(&table::render_table(&HEADER, 2, &rows.collect::<Vec<_>>()))?;
        writeln!(f)?;
        for workload in &self.workloads {
            write!(f, "{} ({}):", workload.name, workload.description)?;
            match workload.comparison.ratios.as_slice() {
                [] | [_] => writeln!(f, " {}", workload.comparison.text)?,
                several => {
                    writeln!(f)?;
                    several.iter().try_for_each(|ratio| writeln!(f, "  {}", ratio.text))?;
                }
            }
            for note in &workload.notes {
                writeln!(f, "  - {note}")?;
            }
        }
        Ok(())
    }
}

fn format_row(workload: &str, stats: &ServerStats) -> Vec<String> {
    vec![
        workload.to_owned(),
        stats.server.clone(),
        format_cell(stats.requests_per_second, units::format_count),
        format_cell(stats.p50_ns, units::format_nanos),
        format_cell(stats.p99_ns, units::format_nanos),
        format_cell(stats.p999_ns, units::format_nanos),
        format_cell(stats.cpu_ns_per_request, units::format_nanos),
        format_cell(stats.cpu_share, units::format_percent),
        format_cell(stats.system_calls_per_request, units::format_number),
        format_cell(stats.resident_bytes, units::format_bytes),
        format_cell(stats.least_served_share, units::format_percent),
        format_cell(stats.spread, units::format_spread),
    ]
}

/// Replaces each run of whitespace and control characters with one space, so that the text is safe in a
/// terminal and in XML.
pub fn to_single_line(text: &str) -> String {
    let is_separator = |c: char| c.is_whitespace() || c.is_control() || matches!(c, '\u{FFFE}' | '\u{FFFF}');
    text.split(is_separator).filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}
