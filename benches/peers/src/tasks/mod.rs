//! Experiments without sockets: tasks, timers and wake-ups.
//!
//! The candidate's loop runs on the server's CPU, and this thread submits work from the generator's.

mod baseline;
mod ringloop;
mod tokio;

use std::cell::Cell;
use std::hint;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ringloop_load::cpus;
use ringloop_load::round::{RoundConfig, Sample, WARM_UP_DIVISOR};
use ringloop_load::stats::Latencies;
use rustix::time::{ClockId, clock_gettime};

use crate::experiment::Measure;
use crate::{allocations, names};

/// Tasks that are queued, or timers that are set and cancelled, before waiting for the loop.
const BATCH_SIZE: u64 = 100_000;
/// Local tasks that are queued together. A long queue would make a spawned task cost three times as much.
const LOCAL_BURST_SIZE: u64 = 32;
const PENDING_TIMERS: u64 = 100_000;
const TIMER_DELAY: Duration = Duration::from_micros(200);

/// Longer than the adaptive spin, so that the loop is asleep at each wake-up.
const WAKE_UP_INTERVAL: Duration = Duration::from_micros(500);

#[derive(Clone, Copy)]
pub enum Work {
    RemoteExecute,
    LocalExecute,
    SetAndCancel,
    TimerLateness,
    WakeUp,
}

/// A thread that runs tasks. Each method runs its work on that thread, and sends any result to `reply`.
trait Executor {
    fn execute(&self, task: impl FnOnce() + Send + 'static) -> Result<()>;

    /// Sets a timer of [`TIMER_DELAY`], and replies with its lateness.
    fn measure_timer_lateness(&self, reply: Sender<Duration>) -> Result<()>;
}

/// An executor with its own queues for local tasks and timers.
trait Runtime: Executor {
    /// Queues [`BATCH_SIZE`] calls of [`run_small_task`], [`LOCAL_BURST_SIZE`] at a time, and replies when all have run.
    fn run_local_batch(&self, reply: Sender<()>) -> Result<()>;

    /// Cancels and replaces the timer at each of [`timer_indices`]. The first call has none to cancel.
    fn set_and_cancel_batch(&self, reply: Sender<()>) -> Result<()>;
}

thread_local! {
    static TASKS_RUN: Cell<u64> = const { Cell::new(0) };
}

/// A minimal task, which uses one captured value.
fn run_small_task(number: u64) {
    hint::black_box(number);
    TASKS_RUN.set(TASKS_RUN.get() + 1);
}

/// Pseudorandom delays of 1 to 2 minutes, so that no timer fires and the deadlines are unsorted.
fn long_delay(number: u64) -> Duration {
    Duration::from_micros(60_000_000 + number.wrapping_mul(0x9E37_79B9) % 60_000_000)
}

/// [`BATCH_SIZE`] indices of pending timers, in a pseudorandom permutation.
fn timer_indices() -> impl Iterator<Item = (u64, usize)> {
    (0..BATCH_SIZE).map(|number| (number, (number * 7919 % PENDING_TIMERS) as usize))
}

pub fn measure_tasks(work: Work) -> impl Measure {
    move |name: &str, config: &RoundConfig| {
        let cpus = &config.placement.server;
        cpus::run_on_cpus(&config.placement.generator, || match (name, names::ringloop_settings(name)) {
            (_, Some(settings)) => {
                measure_runtime(&cpus::run_on_cpus(cpus, || ringloop::start(settings))?, work, config)
            }
            (names::TOKIO, _) => measure_runtime(&cpus::run_on_cpus(cpus, tokio::start)?, work, config),
            (names::BASELINE_SLEEP, _) => {
                measure_executor(&cpus::run_on_cpus(cpus, baseline::start_sleeping)?, work, config)
            }
            (names::BASELINE_SPIN, _) => {
                measure_executor(&cpus::run_on_cpus(cpus, baseline::start_spinning)?, work, config)
            }
            _ => bail!("{name} does not run tasks"),
        })
    }
}

pub fn measure_allocations(work: Work) -> impl Measure {
    move |name: &str, config: &RoundConfig| {
        allocations::set_counting(true);
        let sample = measure_tasks(work)(name, config);
        allocations::set_counting(false);
        sample
    }
}

fn measure_runtime(runtime: &impl Runtime, work: Work, config: &RoundConfig) -> Result<Sample> {
    let in_batches = |batch: &dyn Fn(Sender<()>) -> Result<()>| {
        measure_steps(config.duration, |_| call_and_wait(batch).map(|()| BATCH_SIZE))
    };
    let sample = match work {
        Work::RemoteExecute => in_batches(&|reply| {
            (0..BATCH_SIZE).try_for_each(|number| runtime.execute(move || run_small_task(number)))?;
            runtime.execute(move || send_reply(&reply, ()))
        })?,
        Work::LocalExecute => in_batches(&|reply| runtime.run_local_batch(reply))?,
        Work::SetAndCancel => {
            call_and_wait(|reply| runtime.set_and_cancel_batch(reply))?;
            return in_batches(&|reply| runtime.set_and_cancel_batch(reply));
        }
        Work::TimerLateness | Work::WakeUp => return measure_executor(runtime, work, config),
    };
    let run = call_and_wait(|reply| runtime.execute(move || send_reply(&reply, TASKS_RUN.get())))?;
    ensure!(
        run >= sample.requests && run.is_multiple_of(BATCH_SIZE),
        "{run} tasks ran, expected a multiple of {BATCH_SIZE} and at least {}",
        sample.requests
    );
    Ok(sample)
}

fn measure_executor(executor: &impl Executor, work: Work, config: &RoundConfig) -> Result<Sample> {
    measure_steps(config.duration, |latencies| {
        latencies.record(match work {
            Work::TimerLateness => call_and_wait(|reply| executor.measure_timer_lateness(reply))?,
            Work::WakeUp => call_and_wait(|reply| {
                spin_until(Instant::now() + WAKE_UP_INTERVAL);
                let start = Instant::now();
                executor.execute(move || send_reply(&reply, start.elapsed()))
            })?,
            _ => bail!("a plain thread supports only the timer lateness and wake-up experiments"),
        });
        Ok(1)
    })
}

/// Warms up, then repeats `step`, which returns how many operations it did, for `duration`.
fn measure_steps(duration: Duration, step: impl Fn(&mut Latencies) -> Result<u64>) -> Result<Sample> {
    let run = |duration| {
        let mut sample = Sample::default();
        let allocations_before = allocations::counter();
        let cpu_before = read_other_threads_cpu()?;
        let start = Instant::now();
        while sample.elapsed < duration {
            sample.requests += step(&mut sample.latencies)?;
            sample.elapsed = start.elapsed();
        }
        sample.server_cpu = read_other_threads_cpu()?.saturating_sub(cpu_before);
        if let Some(((name, after), (_, before))) = allocations::counter().zip(allocations_before) {
            sample.counters.insert(name.to_owned(), after - before);
        }
        Ok(sample)
    };
    run(duration / WARM_UP_DIVISOR).and_then(|_| run(duration))
}

/// Calls `request` with a reply channel, and waits for the reply.
fn call_and_wait<T>(request: impl FnOnce(Sender<T>) -> Result<()>) -> Result<T> {
    let (reply, receiver) = mpsc::channel();
    request(reply)?;
    receiver.recv().context("the loop dropped the task without replying")
}

fn send_reply<T>(reply: &Sender<T>, value: T) {
    // The receiver is dropped only if the caller has failed, and it reports that error.
    let _ = reply.send(value);
}

fn spin_until(deadline: Instant) {
    while Instant::now() < deadline {}
}

fn read_other_threads_cpu() -> Result<Duration> {
    let read = |clock| Duration::try_from(clock_gettime(clock));
    Ok(read(ClockId::ProcessCPUTime)?.saturating_sub(read(ClockId::ThreadCPUTime)?))
}

/// Joins the thread on drop, so that it cannot affect the next round.
struct JoinOnDrop(Option<JoinHandle<()>>);

impl JoinOnDrop {
    fn spawn(run: impl FnOnce() + Send + 'static) -> Self {
        Self(Some(thread::spawn(run)))
    }
}

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        // A panic there has been printed, and has already failed the round.
        let _ = self.0.take().map(JoinHandle::join);
    }
}
