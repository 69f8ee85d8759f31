//! The wait policies of an idle loop: sleeping, spinning, or adaptive spinning.

use std::rc::Rc;
use std::str::FromStr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;
use std::{hint, io};

use rustix::thread::sched_getaffinity;

use super::parker::ParkerSlot;
use super::watchdog::Watchdog;
use crate::clock::Time;
use crate::error::{Error, parse_choice};
use crate::limits;
use crate::net::Reactor;
use crate::task::Scheduler;

/// The longest that the adaptive wait spins.
const SPIN_LIMIT: Duration = Duration::from_micros(50);
/// A sleep shorter than this would probably have been a successful spin, allowing for wake-up latency.
const SHORT_SLEEP: Duration = Duration::from_micros(90);
const MAX_CREDIT: u32 = 32;
/// The credits that a failed spin costs. A successful one adds 1, so spinning continues while two in three
/// succeed.
const MISS_COST: u32 = 2;
const MIN_BACKOFF: u32 = 2;
const MAX_BACKOFF: u32 = 1024;
const WAKE_LATENCY_STEP: Duration = Duration::from_micros(1);

/// What a loop does when it has nothing to do. Waking from sleep is most of the latency of a lightly
/// loaded server, and spinning trades CPU for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Wait {
    /// Spins for up to 50 µs before sleeping, but only while recent spins have found work. Under a cgroup CPU
    /// quota that the process could exhaust, it is [`Sleep`](Self::Sleep).
    #[default]
    Adaptive,
    /// Never spins.
    Sleep,
    /// Never sleeps, and so uses a whole core.
    Spin,
}

impl Wait {
    /// The policy to use under this process's CPU quota. Spinning spends the quota, and a throttled loop stops
    /// for far longer than a wake-up takes.
    pub(super) fn apply_cpu_quota(self) -> Self {
        let cpu_count = || sched_getaffinity(None).map_or(u32::MAX, |cpus| cpus.count());
        let can_be_throttled = || limits::cpu_quota().is_some_and(|cores| cores < cpu_count().into());
        if self == Self::Adaptive && can_be_throttled() { Self::Sleep } else { self }
    }
}

impl FromStr for Wait {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse_choice(text, &[Self::Adaptive, Self::Sleep, Self::Spin])
    }
}

/// Predicts whether a spin will find work, from the results of recent spins and sleeps.
///
/// Short sleeps suggest that it will. But sleeps are also short when the peer runs on the same core, where
/// spinning only delays the peer. So `backoff` doubles each time that `credit` falls to 0.
#[derive(Debug)]
struct SpinPredictor {
    credit: u32,
    short_sleeps: u32,
    /// The number of consecutive short sleeps after which spinning is retried.
    backoff: u32,
}

impl SpinPredictor {
    fn new() -> Self {
        Self { credit: 0, short_sleeps: 0, backoff: MIN_BACKOFF }
    }

    fn should_spin(&self) -> bool {
        self.credit > 0
    }

    fn record_spin(&mut self, found_work: bool) {
        self.credit = if found_work {
            (self.credit + 1).min(MAX_CREDIT)
        } else {
            self.credit.saturating_sub(MISS_COST)
        };
        match self.credit {
            0 => self.backoff = (self.backoff * 2).min(MAX_BACKOFF),
            MAX_CREDIT => self.backoff = MIN_BACKOFF,
            _ => {}
        }
    }

    /// Records a sleep that work interrupted after `length`.
    fn record_sleep(&mut self, length: Duration) {
        self.short_sleeps = if length < SHORT_SLEEP && self.credit == 0 { self.short_sleeps + 1 } else { 0 };
        if self.short_sleeps >= self.backoff {
            // Allow two failed spins, so that a sleeping peer has time to wake.
            self.credit = MISS_COST + 1;
            self.short_sleeps = 0;
        }
    }
}

pub(super) struct Waiter {
    policy: Wait,
    waker: Waker,
    predictor: SpinPredictor,
    /// How long before a deadline the adaptive wait ends its sleep: the median wake-up latency.
    wake_latency: Duration,
    parker: Rc<ParkerSlot>,
}

impl Waiter {
    pub fn new(scheduler: &Scheduler, policy: Wait, waker: Waker, watchdog: Option<&Arc<Watchdog>>) -> Self {
        scheduler.may_spin.set(policy != Wait::Sleep);
        let parker = scheduler.state::<ParkerSlot>();
        if let Some(watchdog) = watchdog {
            let _ = parker.watchdog.set(Arc::downgrade(watchdog));
        }
        Self { policy, waker, predictor: SpinPredictor::new(), wake_latency: Duration::ZERO, parker }
    }

    /// Selects without waiting. Returns the current time.
    #[inline]
    pub fn poll(&self, reactor: &Reactor, now: Time) -> io::Result<Time> {
        Ok(self.poll_now(reactor, now)?.1)
    }

    /// Selects until there may be work or `deadline` comes. Returns the current time.
    pub fn wait(&mut self, reactor: &Reactor, now: Time, deadline: Time) -> io::Result<Time> {
        match self.policy {
            Wait::Spin => Ok(self.spin(reactor, now, deadline)?.1),
            Wait::Sleep => self.sleep(reactor, now, deadline),
            Wait::Adaptive => self.wait_adaptively(reactor, now, deadline),
        }
    }

    fn wait_adaptively(&mut self, reactor: &Reactor, mut now: Time, deadline: Time) -> io::Result<Time> {
        let wake_at = if deadline == Time::NEVER { deadline } else { deadline - self.wake_latency };
        if self.predictor.should_spin() && now < wake_at {
            // Work found by the first poll needed no spin, so it does not update the predictor.
            let mut found_work;
            (found_work, now) = self.poll_now(reactor, now)?;
            if found_work {
                return Ok(now);
            }
            let limit = now + SPIN_LIMIT;
            (found_work, now) = self.spin(reactor, now, limit.min(wake_at))?;
            if found_work || now >= limit {
                // Work found after `limit` means that this thread was preempted, so it counts as a miss.
                self.predictor.record_spin(now < limit);
            }
            if found_work {
                return Ok(now);
            }
        }
        if now >= wake_at {
            return Ok(self.spin(reactor, now, deadline)?.1);
        }
        let wake_time = self.sleep(reactor, now, wake_at)?;
        if wake_time < wake_at {
            self.predictor.record_sleep(wake_time - now);
        } else if wake_time > deadline {
            self.wake_latency = (self.wake_latency
                + WAKE_LATENCY_STEP.max((wake_time - deadline).min(SPIN_LIMIT) / 8))
            .min(SPIN_LIMIT);
        } else {
            self.wake_latency = self.wake_latency.saturating_sub(WAKE_LATENCY_STEP);
        }
        Ok(wake_time)
    }

    fn sleep(&self, reactor: &Reactor, now: Time, until: Time) -> io::Result<Time> {
        let remote = &reactor.scheduler.remote;
        if let Some(host) = self.parker.host.get()
            && let Some(wake_time) = host.sleep(reactor, now, until)?
        {
            return Ok(wake_time);
        }
        // A timer due within `wake_latency` after `until` needs no wake-up, since the loop is awake by then.
        if !remote.inbox.park(until, &self.waker) {
            return reactor.select(Time::ZERO).map(|_| remote.clock.now());
        }
        let selected = reactor.select(until);
        remote.inbox.unpark();
        let wake_time = remote.clock.now();
        remote.counters.sleep_time.add_time(wake_time - now);
        selected.map(|_| wake_time)
    }

    /// Returns whether there is work now, and the time.
    #[inline]
    fn poll_now(&self, reactor: &Reactor, now: Time) -> io::Result<(bool, Time)> {
        let (is_used, now) = self.parker.host.get().map_or((false, now), |host| host.poll(reactor, now));
        Ok((reactor.select(Time::ZERO)? || is_used || reactor.scheduler.remote.inbox.is_flagged(), now))
    }

    /// Returns whether work came before `until`, and the time.
    fn spin(&self, reactor: &Reactor, from: Time, until: Time) -> io::Result<(bool, Time)> {
        let remote = &reactor.scheduler.remote;
        let mut before = from;
        loop {
            let task_time = remote.counters.task_time.time();
            let (found_work, _) = self.poll_now(reactor, before)?;
            let now = remote.clock.now();
            let task_elapsed = remote.counters.task_time.time() - task_time;
            remote.counters.spin_time.add_time((now - before).saturating_sub(task_elapsed));
            if found_work || now >= until {
                return Ok((found_work, now));
            }
            before = now;
            hint::spin_loop();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates `requests` waits, and returns how many began with a spin.
    fn count_spins(requests: usize, gap: Duration, spin_finds_work: bool) -> usize {
        let mut predictor = SpinPredictor::new();
        let mut count = 0;
        for _ in 0..requests {
            let is_spinning = predictor.should_spin();
            if is_spinning {
                count += 1;
                predictor.record_spin(spin_finds_work);
            }
            if !(is_spinning && spin_finds_work) {
                predictor.record_sleep(gap);
            }
        }
        count
    }

    #[test]
    fn sparse_requests_never_start_a_spin() {
        assert_eq!(count_spins(10_000, Duration::from_millis(1), false), 0);
    }

    #[test]
    fn frequent_requests_enable_spinning_after_two_sleeps() {
        assert_eq!(count_spins(10_000, Duration::from_micros(30), true), 9_998);
    }

    #[test]
    fn failed_spins_back_off_exponentially() {
        assert!(count_spins(100_000, Duration::from_micros(10), false) < 250);
    }
}
