//! Benchmarks ringloop against other runtimes and raw kernel baselines, and reports each target.

mod allocations;
mod async_servers;
mod bulk;
mod busy;
mod catalog;
mod core_latency;
#[path = "../../../src/bin/ringloop/echo.rs"]
mod echo;
mod experiment;
mod latency_plot;
mod names;
mod report;
mod row;
mod servers;
mod services;
mod sweep;
mod tasks;
mod udp_stream;
mod websocket;

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ringloop_load::cpus::CpuPlacement;
use ringloop_load::{table, units};

use crate::experiment::{Experiment, Plan};

/// Measures ringloop beside its peers and prints a Markdown table of every target.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Options {
    /// Experiments to run [default: all]. A name also selects those that extend it with a dash:
    /// `echo` runs `echo-256`, `echo-1m` and so on
    #[arg(value_delimiter = ',')]
    experiments: Vec<String>,

    /// Run only these candidates. A trailing * matches any suffix, as in 'floor*'
    #[arg(long, short, value_delimiter = ',')]
    servers: Vec<String>,

    /// Rounds for each candidate
    #[arg(long, short, default_value = "5")]
    rounds: NonZeroUsize,

    /// Measured time in each round
    #[arg(long, short, default_value = "250ms", value_parser = units::parse_duration)]
    duration: Duration,

    /// Draw sweep.svg from the `sweep` experiments, and waits.svg from `quiet` and `burst`, in this directory
    #[arg(long, value_name = "DIRECTORY")]
    pictures: Option<PathBuf>,

    /// List the experiments and their candidates
    #[arg(long)]
    list: bool,

    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Run one server, for profiling, until EOF on stdin
    Serve {
        name: String,
        address: SocketAddr,
        /// Report heap allocations among the counters
        #[arg(long)]
        count_allocations: bool,
        /// Run this async server, on ringloop or on tokio, in place of the plain echo
        #[arg(long = "twin")]
        async_server: Option<async_servers::AsyncServer>,
    },
    /// Run one TLS, UDP, Unix-socket, proxy or broadcast server until EOF on stdin
    Service(services::ServiceArgs),
    /// Run one server that echoes on one port and receives a burst on another, until EOF on stdin
    Busy(busy::BusyServerArgs),
    /// Run one server that sends a file for each request
    FileService(bulk::FileServerArgs),
    /// Run one WebSocket server until EOF on stdin
    WebsocketService(websocket::WebSocketServerArgs),
}

fn main() -> ExitCode {
    let options = Options::parse();
    let result = match &options.command {
        Some(Command::Serve { name, address, count_allocations, async_server }) => {
            allocations::set_counting(*count_allocations);
            servers::serve(name, *address, *async_server)
        }
        Some(Command::Service(args)) => args.run(),
        Some(Command::FileService(args)) => args.run(),
        Some(Command::Busy(args)) => args.run(),
        Some(Command::WebsocketService(args)) => args.run(),
        None => run_experiments(&options),
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run_experiments(options: &Options) -> Result<()> {
    let experiments = select_experiments(&options.experiments)?;
    let plans = plan_experiments(&experiments, options)?;
    if options.list {
        let describe = |plan: &Plan| vec![plan.experiment.name.to_owned(), plan.candidates.join(", ")];
        let rows: Vec<_> = plans.iter().map(describe).collect();
        print!("{}", table::render_table(&["Experiment", "Candidates"], 2, &rows));
        return Ok(());
    }
    ensure!(CpuPlacement::disjoint(1)?.is_disjoint(), "the server and the load generator need a CPU each");
    let progress = ProgressBar::new(plans.iter().map(Plan::measurement_count).sum::<usize>() as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {eta} left  {msg}")?)
        .with_finish(ProgressFinish::AndClear);
    let results: Vec<_> = plans.iter().map(|plan| plan.run(&progress)).collect();
    drop(progress);
    print!("{}", report::render_report(&results, options.rounds.get(), options.duration));
    if let Some(output_directory) = &options.pictures {
        for (name, svg) in
            [("sweep.svg", sweep::draw_svg(&results)?), ("waits.svg", latency_plot::draw_svg(&results)?)]
        {
            let (path, Some(svg)) = (output_directory.join(name), svg) else { continue };
            std::fs::write(&path, svg).with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    let failures = results.iter().map(|results| results.failures.len()).sum::<usize>();
    ensure!(failures == 0, "{failures} candidates failed; the report lists the errors");
    Ok(())
}

fn select_experiments(filters: &[String]) -> Result<Vec<Experiment>> {
    let matches_filter = |filter: &String, experiment: &Experiment| {
        format!("{}-", experiment.name).starts_with(&format!("{filter}-"))
    };
    let mut experiments = catalog::experiments();
    for filter in filters {
        let is_known = experiments.iter().any(|experiment| matches_filter(filter, experiment));
        ensure!(is_known, "unknown experiment {filter:?}; see --list");
    }
    experiments.retain(|experiment| {
        filters.is_empty() || filters.iter().any(|filter| matches_filter(filter, experiment))
    });
    Ok(experiments)
}

fn plan_experiments<'a>(experiments: &'a [Experiment], options: &Options) -> Result<Vec<Plan<'a>>> {
    let matches_filter = |filter: &String, name: &str| match filter.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name == filter,
    };
    let filters = &options.servers;
    let is_selected =
        |name: &str| filters.is_empty() || filters.iter().any(|filter| matches_filter(filter, name));
    let plans: Vec<Plan> = experiments
        .iter()
        .map(|experiment| experiment.plan(is_selected, options.rounds.get(), options.duration))
        .filter(|plan| !plan.candidates.is_empty())
        .collect();
    for filter in filters {
        let is_known =
            plans.iter().flat_map(|plan| &plan.candidates).any(|name| matches_filter(filter, name));
        ensure!(
            is_known,
            "--servers {filter:?} matches no candidate of the selected experiments; see --list"
        );
    }
    Ok(plans)
}
