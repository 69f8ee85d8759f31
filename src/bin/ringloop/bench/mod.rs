//! `ringloop bench`: servers or backends under the same load, in interleaved rounds.

mod candidates;
mod comparison;
mod interval;
mod options;
mod plot;
mod progress;
mod protocol;
mod report;
mod text;
mod workloads;

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use ringloop_load::round::{self, RoundConfig, Sample};
use ringloop_load::server::{RoundError, ServerSpec};
use ringloop_load::workload::Workload;
use ringloop_load::{machine, units};

use self::candidates::Candidates;
use self::comparison::{CandidateSamples, Comparison, Metric};
pub use self::options::Options;
use self::options::WorkloadKind;
use self::progress::Progress;
use self::protocol::Connector;
use self::report::{Report, WorkloadReport};
pub use self::text::to_single_line;

/// The maximum rounds per workload, regardless of `--time-limit`.
const MAX_ROUNDS: usize = 400;

/// Background load, in CPUs, at which the report warns that the results are unreliable.
const CPU_LOAD_WARNING_THRESHOLD: f64 = 0.3;

struct Bench<'a> {
    options: &'a Options,
    candidates: Candidates,
    config: RoundConfig,
    progress: Progress,
}

/// One workload and its samples.
struct WorkloadRun {
    kind: WorkloadKind,
    workload: Workload,
    /// Indexed by candidate, then by round.
    samples: Vec<Vec<Sample>>,
}

pub fn run(options: &Options) -> Result<Report> {
    let start_time = Instant::now();
    let workloads = workloads::select_workloads(options)?;
    for (_, workload) in &workloads {
        round::reserve_descriptors(workload.connections)?;
    }
    if let Some(path) = &options.svg {
        ensure!(
            workloads.iter().any(|(kind, _)| *kind != WorkloadKind::Idle),
            "--svg: idle has no latencies to draw"
        );
        check_writable(path)?;
    }
    let candidates = Candidates::new(options)?;
    let count = candidates.all.len();
    let new_run =
        |(kind, workload)| WorkloadRun { kind, workload, samples: (0..count).map(|_| Vec::new()).collect() };
    let mut workload_runs: Vec<_> = workloads.into_iter().map(new_run).collect();
    let config =
        RoundConfig { duration: options.duration, placement: options.placement()?, timeout: options.timeout };
    let progress = Progress::new(workload_runs.len() * count * options.initial_rounds(), options)?;
    let mut bench = Bench { options, candidates, config, progress };

    let busy_before = bench.check_cpu_load();
    bench.run_initial_rounds(&mut workload_runs)?;
    if let Some(limit) = options.time_limit() {
        bench.run_extra_rounds(&mut workload_runs, start_time + limit)?;
    }
    let warning = busy_before.or_else(|| bench.check_cpu_load());

    let report = bench.into_report(&workload_runs, warning);
    if let Some(path) = &options.svg {
        fs::write(path, plot::draw_svg(&report)?).with_context(|| format_write_error(path))?;
    }
    Ok(report)
}

impl Bench<'_> {
    fn run_initial_rounds(&mut self, workload_runs: &mut [WorkloadRun]) -> Result<()> {
        let count = workload_runs.len();
        for (done, workload_run) in (1..).zip(workload_runs) {
            (0..self.options.initial_rounds()).try_for_each(|_| self.run_round(workload_run))?;
            if done < count {
                self.progress.log(&format!("measured {}, {done} of {count} workloads", workload_run.kind));
            }
        }
        Ok(())
    }

    /// Doubles the rounds of the inconclusive workloads, round-robin, until all are conclusive or `deadline`
    /// passes. Testing after every round would raise the false positive rate.
    fn run_extra_rounds(&mut self, workload_runs: &mut [WorkloadRun], deadline: Instant) -> Result<()> {
        let mut noisy: Vec<_> = workload_runs.iter_mut().collect();
        loop {
            noisy.retain(|workload_run| {
                Comparison::new(&self.samples_by_candidate(workload_run), Metric::primary(workload_run.kind))
                    .is_too_noisy()
            });
            let rounds = noisy.first().map_or(MAX_ROUNDS, |workload_run| workload_run.rounds());
            if rounds >= MAX_ROUNDS || Instant::now() >= deadline {
                return Ok(());
            }
            self.progress.extend(noisy.len() * self.candidates.all.len() * rounds, deadline);
            for index in (0..noisy.len()).cycle().take(noisy.len() * rounds.min(MAX_ROUNDS - rounds)) {
                if Instant::now() < deadline {
                    self.run_round(noisy[index])?;
                }
            }
        }
    }

    fn run_round(&mut self, workload_run: &mut WorkloadRun) -> Result<()> {
        let Self { options, candidates, config, progress } = self;
        let kind = workload_run.kind;
        for index in round::get_run_order(workload_run.rounds(), candidates.all.len()) {
            let candidate = &candidates.all[index];
            let connector = Connector::new(options, kind)?;
            let step = format!("{kind} on {}", candidate.name);
            let server_spec = ServerSpec {
                command: &|address| candidates.build_command(candidate, kind, options, address),
                connect: &|address| connector.connect(address),
                has_counters: candidate.command.is_none(),
            };
            let sample = progress
                .run_step(&step, || round::measure_round(&server_spec, &workload_run.workload, config));
            let add_hints =
                |error: anyhow::Error| match error.downcast_ref().and_then(RoundError::reply_error) {
                    Some(reply) if candidate.command.is_some() => {
                        anyhow!("{error} ({})", protocol::suggest_options(reply, options, kind))
                    }
                    _ => error,
                };
            workload_run.samples[index].push(sample.map_err(add_hints).context(step)?);
        }
        Ok(())
    }

    /// Returns a warning if other processes are using the CPUs of this run.
    fn check_cpu_load(&self) -> Option<String> {
        let placement = &self.config.placement;
        let busy = machine::measure_cpu_load(|cpu| {
            placement.server.contains(&cpu) || placement.generator.contains(&cpu)
        });
        let warning =
            format!("the machine is busy: other programs take {} of a CPU", units::format_percent(busy));
        (busy >= CPU_LOAD_WARNING_THRESHOLD).then_some(warning).inspect(|warning| self.progress.show(warning))
    }

    fn samples_by_candidate<'a>(&'a self, workload_run: &'a WorkloadRun) -> Vec<CandidateSamples<'a>> {
        let names = self.candidates.all.iter().map(|candidate| candidate.name.as_str());
        names.zip(&workload_run.samples).map(|(name, samples)| CandidateSamples { name, samples }).collect()
    }

    fn into_report(self, workload_runs: &[WorkloadRun], warning: Option<String>) -> Report {
        let compare = |workload_run: &WorkloadRun| {
            WorkloadReport::new(
                workload_run.kind,
                &workload_run.workload,
                &self.candidates.all,
                &self.samples_by_candidate(workload_run),
            )
        };
        let workloads = workload_runs.iter().map(compare).collect();
        let Self { options, candidates, config, .. } = self;
        Report {
            machine: machine::describe_machine(),
            command: candidates.all[0].command.clone().filter(|_| options.exec.len() == 1),
            loops: options.loops.get(),
            wait: candidates.wait.to_string(),
            servers: candidates.all,
            server_cpus: config.placement.server,
            client_cpus: config.placement.generator,
            rounds: options.initial_rounds(),
            round_seconds: options.duration.as_secs_f64(),
            confidence: interval::CONFIDENCE,
            fallback_reason: candidates.fallback_reason,
            warning,
            workloads,
        }
    }
}

impl WorkloadRun {
    fn rounds(&self) -> usize {
        self.samples[0].len()
    }
}

/// Fails before the measurements if `path` is not writable. Leaves the file unchanged.
fn check_writable(path: &Path) -> Result<()> {
    let existed = path.symlink_metadata().is_ok();
    fs::File::options().append(true).create(true).open(path).with_context(|| format_write_error(path))?;
    if !existed {
        fs::remove_file(path).with_context(|| format_write_error(path))?;
    }
    Ok(())
}

fn format_write_error(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
