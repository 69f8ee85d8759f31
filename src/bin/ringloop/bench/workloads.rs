//! The default parameters of each workload, and the options that override them.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use ringloop_load::exchange::Exchange;
use ringloop_load::hello::Hello;
use ringloop_load::workload::{LoadPattern, Workload};

use super::options::{Options, WorkloadKind};
use super::protocol;

const DEFAULT_RATE: usize = 10_000;
const PROBE_REQUEST_SIZE: usize = 64;
const DEFAULT_PIPELINE_DEPTH: usize = 16;

/// Returns the workloads that `options` selects.
pub fn select_workloads(options: &Options) -> Result<Vec<(WorkloadKind, Workload)>> {
    let has_custom_reply = options.reply_length.is_some() || options.reply_delimiter.is_some();
    ensure!(
        !has_custom_reply || options.request.is_some(),
        "--reply-length and --reply-delimiter need the --request that they answer"
    );
    let is_selected = |kind: &WorkloadKind| match (options.workload.as_slice(), kind) {
        ([], _) if options.subscribe.is_some() => *kind == WorkloadKind::FanOut,
        ([], WorkloadKind::FanOut) => options.exec.is_empty(),
        // With a custom request, bulk would be the same as saturated.
        ([], WorkloadKind::Bulk | WorkloadKind::Quiet) => options.request.is_none() && options.http.is_none(),
        ([], _) => true,
        (requested, _) => requested.contains(kind),
    };
    let kinds: Vec<WorkloadKind> =
        WorkloadKind::value_variants().iter().copied().filter(is_selected).collect();
    let has_fan_out = kinds.contains(&WorkloadKind::FanOut);
    ensure!(options.subscribe.is_none() || has_fan_out, "--subscribe applies only to the fan-out workload");
    ensure!(options.http.is_none() || !has_fan_out, "--http does not apply to the fan-out workload");
    ensure!(
        options.rate.is_none() || kinds.contains(&WorkloadKind::Paced),
        "--rate applies only to the paced workload"
    );
    ensure!(
        options.depth.is_none() || kinds.iter().any(|kind| kind.can_pipeline()),
        "--depth does not apply to round-trip, churn or idle"
    );
    ensure!(
        options.connections.is_none_or(|count| count == 1) || kinds != [WorkloadKind::RoundTrip],
        "round-trip has one connection; for more, use the saturated workload"
    );
    Ok(kinds.into_iter().map(|kind| (kind, kind.build_workload(options))).collect())
}

impl WorkloadKind {
    fn can_pipeline(self) -> bool {
        !matches!(self, Self::RoundTrip | Self::Churn | Self::Idle)
    }

    fn build_workload(self, options: &Options) -> Workload {
        let per_second = options.rate.unwrap_or(DEFAULT_RATE) as u64;
        let (pattern, connections, size) = match self {
            Self::RoundTrip => (LoadPattern::Closed, 1, 64),
            Self::Paced => (LoadPattern::Open { per_second }, 64, 64),
            Self::Saturated => (LoadPattern::Closed, 256, 64),
            Self::Pipelined => (LoadPattern::Closed, 64, 64),
            Self::Bulk => (LoadPattern::Closed, 4, 1 << 20),
            Self::Quiet => (LoadPattern::Closed, 64, 256 << 10),
            Self::FanOut => (LoadPattern::FanOut, 500, 64),
            Self::Churn => (LoadPattern::Churn, 1, 64),
            Self::Idle => (LoadPattern::Idle, 900, 1024),
        };
        let connections = match self {
            Self::RoundTrip => connections,
            // A `--connections` value meant for small echoes would put gigabytes in flight, or overflow the
            // listen backlog.
            Self::Bulk | Self::Quiet | Self::Churn if options.workload.is_empty() => connections,
            _ => options.connections.unwrap_or(connections),
        };
        let depth = match options.depth {
            Some(depth) if self.can_pipeline() => depth.get().into(),
            _ if self == Self::Pipelined => DEFAULT_PIPELINE_DEPTH,
            _ => 1,
        };
        let echo = Workload::echo(pattern, connections, options.size.unwrap_or(size)).with_depth(depth);
        let custom = protocol::build_custom_exchange(options);
        let subscribe = options.subscribe.as_ref().map(|message| Hello::new(message, &[]).into());
        let workload = Workload { exchange: custom.clone().unwrap_or(echo.exchange), subscribe, ..echo };
        if self == Self::Quiet {
            workload.with_probe(custom.unwrap_or(Exchange::echo(PROBE_REQUEST_SIZE)))
        } else {
            workload
        }
    }
}
