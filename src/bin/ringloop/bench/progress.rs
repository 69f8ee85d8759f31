//! Reports progress on stderr: a progress bar on a terminal, and plain lines otherwise.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use ringloop_load::round::WARM_UP_DIVISOR;

use super::options::Options;

/// A run that is estimated to take longer than this prints the estimate.
const LONG_RUN_THRESHOLD: Duration = Duration::from_secs(90);

pub struct Progress {
    bar: ProgressBar,
    /// The number of steps in the initial rounds. A step is one round of one server.
    initial_steps: u32,
    time_limit: Duration,
    is_announced: bool,
}

impl Progress {
    pub fn new(initial_steps: usize, options: &Options) -> Result<Self> {
        let bar = ProgressBar::new(initial_steps as u64)
            .with_style(ProgressStyle::with_template("{bar:30} {eta} left  {msg}")?)
            .with_finish(ProgressFinish::AndClear);
        let time_limit = options.time_limit().unwrap_or_default();
        let mut progress = Self { bar, initial_steps: initial_steps as u32, time_limit, is_announced: false };
        progress.announce_if_long(options.duration + options.duration / WARM_UP_DIVISOR);
        Ok(progress)
    }

    pub fn run_step<T>(&mut self, step: &str, measure: impl FnOnce() -> Result<T>) -> Result<T> {
        self.bar.set_message(step.to_owned());
        let sample = measure()?;
        self.bar.inc(1);
        // Update the estimate, which now includes the server's startup time.
        self.announce_if_long(self.mean_step_time());
        Ok(sample)
    }

    /// Extends the bar by `steps`, or by as many as fit before `deadline`.
    pub fn extend(&self, steps: usize, deadline: Instant) {
        let max_steps =
            deadline.saturating_duration_since(Instant::now()).div_duration_f64(self.mean_step_time());
        self.bar.inc_length((max_steps as u64).min(steps as u64));
        self.log("too noisy so far; running more rounds");
    }

    pub fn log(&self, line: &str) {
        if !io::stderr().is_terminal() {
            eprintln!("{line}");
        }
    }

    /// Prints above the bar, on a terminal only, so that the user can interrupt the run.
    pub fn show(&self, line: &str) {
        self.bar.println(line);
    }

    fn mean_step_time(&self) -> Duration {
        self.bar.elapsed() / self.bar.position().max(1) as u32
    }

    fn announce_if_long(&mut self, step_time: Duration) {
        let initial_rounds = step_time * self.initial_steps;
        if !self.is_announced && initial_rounds.max(self.time_limit) > LONG_RUN_THRESHOLD {
            self.is_announced = true;
            let bound = if self.time_limit > initial_rounds { "up to" } else { "about" };
            let length = HumanDuration(initial_rounds.max(self.time_limit));
            self.bar.suspend(|| {
                eprintln!(
                    "this will take {bound} {length}; --workload, --rounds and --duration can shorten it"
                );
            });
        }
    }
}
