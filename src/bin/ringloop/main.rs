//! The `ringloop` tool: `doctor` inspects this machine, and `bench` compares backends or servers on it.

mod bench;
mod echo;
mod serve;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand;
use ringloop::doctor::Report;

use crate::bench::to_single_line;

/// The conventional exit status for a usage error.
const USAGE_ERROR: u8 = 2;

/// Tells you whether io_uring works on this machine, and whether it beats epoll here.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Show the selected backend and why, the relevant system limits, and how to fix them
    Doctor {
        /// Print the report as JSON
        #[arg(long)]
        json: bool,
        /// Fail if anything is marked FIX, or io_uring is requested and unavailable
        #[arg(long)]
        strict: bool,
    },
    /// Load a server on each backend, or several servers, over loopback, and compare
    Bench(Box<bench::Options>),
    /// The server that `bench` starts. It runs until EOF on stdin
    #[command(hide = true)]
    Serve(serve::ServeArgs),
}

fn main() -> ExitCode {
    match Command::try_parse().map(run_command) {
        Ok(Ok(())) => ExitCode::SUCCESS,
        Ok(Err(error)) => {
            eprintln!("error: {}", to_single_line(&format!("{error:#}")));
            ExitCode::FAILURE
        }
        Err(help) if !help.use_stderr() || help.kind() == DisplayHelpOnMissingArgumentOrSubcommand => {
            help.exit()
        }
        Err(error) => {
            let message = error.to_string();
            let is_cause = |part: &&str| !part.starts_with("Usage:") && !part.starts_with("For more");
            let cause: Vec<_> = message.split("\n\n").filter(is_cause).map(to_single_line).collect();
            eprintln!("{}", cause.join("; "));
            ExitCode::from(USAGE_ERROR)
        }
    }
}

fn run_command(command: Command) -> Result<()> {
    match command {
        Command::Doctor { json: as_json, strict } => {
            let report = Report::gather()?;
            print_report(&if as_json { to_json(&report)? } else { report.to_string() })?;
            let problems = report.problems();
            ensure!(!strict || problems.is_empty(), "there are problems to fix: {}", problems.join(", "));
            Ok(())
        }
        Command::Bench(options) => {
            let report = bench::run(&options)?;
            print_report(&if options.json { to_json(&report)? } else { report.to_string() })
        }
        Command::Serve(server) => server.run(),
    }
}

fn to_json(report: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(report)? + "\n")
}

/// Ignores `BrokenPipe`, which occurs when the output is piped to `head`.
fn print_report(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the report"),
    }
}
