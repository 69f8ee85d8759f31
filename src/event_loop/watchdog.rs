//! Detects stalls by sampling each loop from another thread.
//!
//! Reading the clock around each task would cost more than the task. The loop only stores a label and
//! increments counters. Two samples with equal counters observed the same task or callback.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use crate::counters::{Counter, Counters, HTTP_REQUEST, RequestName};
use crate::net::update_substitutes;
use crate::panic::catch_and_log_panic;
use crate::sync::IgnorePoison;
use crate::task::Remote;
use crate::threads::Threads;

/// The minimum time between a loop's reports, and the duration at which an ongoing stall is first reported.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// A stall's measured duration is too short by up to two sampling intervals.
const SAMPLES_PER_THRESHOLD: u32 = 5;
/// The thread parks once the loops have been idle this long.
const IDLE_BEFORE_PARKING: Duration = Duration::from_millis(500);

/// One task or callback blocked a loop for longer than the [threshold](crate::Builder::stall_threshold).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stall {
    /// The loop's index in its group.
    pub loop_index: usize,
    /// The type of the handler or the closure. A closure's type names the function that it is in.
    /// It is `a tokio task`, `an HTTP request` or `an HTTP connection` for those.
    pub culprit: &'static str,
    /// The method and path of that HTTP request, as in `GET /users/7`. A long path is truncated, and anything
    /// but printable ASCII is escaped.
    pub request: Option<String>,
    /// The measured duration. The true duration is longer, usually by under 40% of the threshold.
    pub duration: Duration,
    /// Whether it was still running at the report.
    pub is_ongoing: bool,
    /// Stalls of this loop that the rate limit has suppressed since the last report.
    pub suppressed: u64,
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let held = if self.is_ongoing { "has held" } else { "held" };
        let culprit = self.request.as_deref().unwrap_or(self.culprit);
        write!(f, "{culprit} {held} loop {} for at least {:.0?}", self.loop_index, self.duration)?;
        if self.suppressed > 0 {
            write!(f, " ({} earlier stalls were not reported)", self.suppressed)?;
        }
        Ok(())
    }
}

pub(super) type StallHook = dyn Fn(&Stall) + Send + Sync;

pub(super) fn log_stall(stall: &Stall) {
    log::warn!("{stall}");
}

/// Shared by the loops of a group. Its thread starts with the first of them and ends with the last.
pub(crate) struct Watchdog {
    state: Arc<WatchdogState>,
    threads: Threads,
    thread: OnceLock<Option<JoinHandle<()>>>,
}

struct WatchdogState {
    loops: Vec<Arc<Remote>>,
    threshold: Duration,
    hook: Arc<StallHook>,
    is_parked: AtomicBool,
    is_stopped: AtomicBool,
}

impl Watchdog {
    pub(super) fn new(
        loops: Vec<Arc<Remote>>,
        threshold: Duration,
        hook: Arc<StallHook>,
        threads: Threads,
    ) -> Option<Arc<Self>> {
        let state = Arc::new(WatchdogState {
            loops,
            threshold,
            hook,
            is_parked: false.into(),
            is_stopped: false.into(),
        });
        (!threshold.is_zero()).then(|| Arc::new(Self { state, threads, thread: OnceLock::new() }))
    }

    pub fn start(&self) {
        self.thread.get_or_init(|| {
            let state = self.state.clone();
            let thread = self.threads.spawn("stalls", None, move || state.run());
            thread
                .inspect_err(|error| {
                    log::warn!("stalls will not be reported: cannot start a thread: {error}")
                })
                .ok()
        });
    }

    /// Unparks the watchdog. A loop calls this before it runs user code.
    #[inline]
    pub fn wake(&self) {
        if self.state.is_parked.load(Ordering::Relaxed) {
            self.state.is_parked.store(false, Ordering::Release);
            if let Some(Some(thread)) = self.thread.get() {
                thread.thread().unpark();
            }
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.state.is_stopped.store(true, Ordering::Release);
        if let Some(thread) = self.thread.take().flatten()
            && thread.thread().id() != thread::current().id()
        {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl WatchdogState {
    fn run(&self) {
        let interval = (self.threshold / SAMPLES_PER_THRESHOLD).max(Duration::from_millis(1));
        let mut samplers: Vec<_> = (0..self.loops.len()).map(Sampler::new).collect();
        let mut last_busy = Instant::now();
        loop {
            let now = Instant::now();
            let is_stopped = self.is_stopped.load(Ordering::Acquire);
            for (sampler, remote) in samplers.iter_mut().zip(&self.loops) {
                let (is_busy, stall) = sampler.sample(&remote.counters, now, self.threshold);
                let is_stalled =
                    sampler.observation.as_ref().is_some_and(|observation| !observation.duration.is_zero());
                if remote.counters.is_stalled.load(Ordering::Relaxed) != is_stalled {
                    remote.counters.is_stalled.store(is_stalled, Ordering::Relaxed);
                    catch_and_log_panic("a listener's failover", || update_substitutes(remote));
                }
                if is_stalled {
                    // Many short tokio tasks look like one long task. Waking the loop makes it count a turn
                    // between them.
                    remote.inbox.wake();
                }
                if is_busy {
                    last_busy = now;
                }
                if let Some(stall) = stall {
                    catch_and_log_panic("the stall hook", || (self.hook)(&stall));
                }
            }
            if is_stopped {
                return;
            }
            // `is_parked` is set one sample before the park, so a loop that read it as false is still
            // sampled.
            let is_idle = now - last_busy >= IDLE_BEFORE_PARKING;
            if self.is_parked.swap(is_idle, Ordering::AcqRel) && is_idle {
                thread::park();
                last_busy = Instant::now();
            } else {
                thread::park_timeout(interval);
            }
        }
    }
}

/// The sampling state of one loop.
#[derive(Default)]
struct Sampler {
    loop_index: usize,
    progress: u64,
    /// The work that was running at the last sample.
    observation: Option<Observation>,
    last_report: Option<Instant>,
    suppressed: u64,
}

struct Observation {
    culprit: &'static str,
    request: Option<RequestName>,
    first_seen_at: Instant,
    duration: Duration,
    /// The value of `duration` at the last report.
    reported_duration: Option<Duration>,
}

impl Sampler {
    fn new(loop_index: usize) -> Self {
        Self { loop_index, ..Self::default() }
    }

    /// Returns whether the loop is active, and a stall to report.
    fn sample(&mut self, counters: &Counters, now: Instant, threshold: Duration) -> (bool, Option<Stall>) {
        let steps = [&counters.turns, &counters.callbacks, &counters.parker_batches];
        let progress = steps.into_iter().chain(&counters.tasks_run).map(Counter::get).sum();
        let running = counters.running.load().map(|label| label());
        let request = (running == Some(HTTP_REQUEST)).then(|| counters.request.lock().unpoisoned().clone());
        let has_progressed = mem::replace(&mut self.progress, progress) != progress;
        let stall = match self.observation.take() {
            Some(observation)
                if !has_progressed
                    && running == Some(observation.culprit)
                    && request == observation.request =>
            {
                let duration = now - observation.first_seen_at;
                counters.stalls.add(usize::from(observation.duration < threshold && threshold <= duration));
                self.on_work_continued(Observation { duration, ..observation }, now, threshold)
            }
            ended => {
                self.observation = running.map(|culprit| Observation {
                    culprit,
                    request,
                    first_seen_at: now,
                    duration: Duration::ZERO,
                    reported_duration: None,
                });
                ended
                    .filter(|observation| observation.duration >= threshold)
                    .and_then(|observation| self.on_work_ended(&observation, now))
            }
        };
        (has_progressed || running.is_some(), stall)
    }

    /// An ongoing stall is reported at doubling intervals.
    fn on_work_continued(
        &mut self,
        observation: Observation,
        now: Instant,
        threshold: Duration,
    ) -> Option<Stall> {
        let report_threshold = observation
            .reported_duration
            .map_or(threshold.max(REPORT_INTERVAL), |reported_duration| reported_duration * 2);
        let stall = if observation.duration >= report_threshold {
            self.try_report(&observation, true, now)
        } else {
            None
        };
        self.observation = Some(Observation {
            reported_duration: stall.as_ref().map(|stall| stall.duration).or(observation.reported_duration),
            ..observation
        });
        stall
    }

    fn on_work_ended(&mut self, observation: &Observation, now: Instant) -> Option<Stall> {
        let stall = self.try_report(observation, false, now);
        self.suppressed += u64::from(stall.is_none() && observation.reported_duration.is_none());
        stall
    }

    /// Returns `None` if the last report is too recent.
    fn try_report(&mut self, observation: &Observation, is_ongoing: bool, now: Instant) -> Option<Stall> {
        if self.last_report.is_some_and(|last| now - last < REPORT_INTERVAL) {
            return None;
        }
        self.last_report = Some(now);
        Some(Stall {
            loop_index: self.loop_index,
            culprit: observation.culprit,
            request: observation.request.as_ref().map(|name| name.escape_ascii().to_string()),
            duration: observation.duration,
            is_ongoing,
            suppressed: mem::take(&mut self.suppressed),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Samples a loop every 10 ms while it runs tasks of these lengths in milliseconds, one after
    /// another. Returns each report's milliseconds, `is_ongoing` and `suppressed`, and the count of stalls.
    fn sample_tasks(tasks: &[u64]) -> (Vec<(u128, bool, u64)>, u64) {
        let counters = Counters::default();
        let mut sampler = Sampler::new(0);
        let mut now = Instant::now();
        let mut reports = Vec::new();
        for &length in tasks.iter().chain(&[10]) {
            counters.enter_callback(|| "a task");
            for _ in 0..length / 10 {
                let (_, stall) = sampler.sample(&counters, now, Duration::from_millis(50));
                reports.extend(
                    stall.map(|stall| (stall.duration.as_millis(), stall.is_ongoing, stall.suppressed)),
                );
                now += Duration::from_millis(10);
            }
        }
        (reports, counters.stalls.get())
    }

    #[test]
    fn consecutive_short_tasks_are_not_a_stall() {
        assert_eq!(sample_tasks(&[40; 100]), (vec![], 0));
    }

    #[test]
    fn reports_are_limited_to_one_per_second_and_count_suppressed_stalls() {
        assert_eq!(sample_tasks(&[100; 21]), (vec![(90, false, 0), (90, false, 9), (90, false, 9)], 21));
    }

    #[test]
    fn a_stall_that_keeps_running_is_reported_at_doubling_intervals_and_at_its_end() {
        let reports = vec![(1000, true, 0), (2000, true, 0), (4000, true, 0), (5990, false, 0)];
        assert_eq!(sample_tasks(&[6000]), (reports, 1));
    }

    #[test]
    fn a_stall_that_was_reported_is_not_counted_as_suppressed() {
        assert_eq!(sample_tasks(&[1200, 900]), (vec![(1000, true, 0), (890, false, 0)], 2));
    }
}
