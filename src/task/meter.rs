//! Times the work that flows are charged for, including the tasks that run for a connection.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::clock::{Clock, Time};

/// Reading the thread's CPU time is a system call, so it is done at most this often.
const CPU_SAMPLE_INTERVAL: Duration = Duration::from_micros(250);

/// The id that time is charged to. The `net` module maps it to a flow.
pub(crate) type AccountId = u32;

/// How long a piece of work took.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct MeasuredTime {
    pub time: Duration,
    /// An upper bound on the part of `time` in which the thread was preempted, throttled or blocked.
    pub off_cpu: Duration,
}

#[derive(Clone, Copy, Default)]
enum MeterState {
    #[default]
    Idle,
    /// The previous task ended at this time, which the next one reuses as its start to save a clock read.
    StoppedAt(Time),
    Running(AccountId, Time),
}

pub(crate) struct Meter {
    clock: Clock,
    state: Cell<MeterState>,
    charges: RefCell<Vec<(AccountId, MeasuredTime)>>,
    /// The time of all tasks that have been charged to an account.
    charged_time: Cell<Duration>,
    /// The loop's clock and the thread's CPU time at the last sample.
    cpu_sample: Cell<(Time, Duration)>,
}

impl Meter {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            state: Cell::default(),
            charges: RefCell::default(),
            charged_time: Cell::default(),
            cpu_sample: Cell::default(),
        }
    }

    /// Samples the thread's CPU time if that is due. Returns its time off the CPU since the last sample.
    #[inline]
    pub fn sample_cpu_time(&self, now: Time) -> Duration {
        let (sampled_at, cpu_time_before) = self.cpu_sample.get();
        if now - sampled_at < CPU_SAMPLE_INTERVAL || self.clock.is_manual() {
            return Duration::ZERO;
        }
        let cpu_time = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        self.cpu_sample.set((now, cpu_time));
        (now - sampled_at).saturating_sub(cpu_time.saturating_sub(cpu_time_before))
    }

    /// Measures work that has just ended.
    #[inline]
    pub fn measure(&self, start_time: Time, now: Time) -> MeasuredTime {
        let time = now - start_time;
        let off_cpu = if time < CPU_SAMPLE_INTERVAL { Duration::ZERO } else { self.sample_cpu_time(now) };
        MeasuredTime { time, off_cpu }
    }

    /// Whether the running task is charged to an account.
    #[inline]
    pub fn is_running(&self) -> bool {
        matches!(self.state.get(), MeterState::Running(..))
    }

    /// Charges the running task to `account`, unless it is charged to another already.
    #[inline]
    pub fn start(&self, account: AccountId) {
        match self.state.get() {
            MeterState::Idle => self.state.set(MeterState::Running(account, self.clock.now())),
            MeterState::StoppedAt(start_time) => self.state.set(MeterState::Running(account, start_time)),
            MeterState::Running(..) => {}
        }
    }

    /// Stops the meter, and returns the running task's charge instead of adding it to `charges`.
    #[inline]
    pub fn take_running(&self) -> Option<(AccountId, MeasuredTime)> {
        let (charge, next) = match self.state.get() {
            MeterState::Idle => return None,
            MeterState::StoppedAt(_) => (None, MeterState::Idle),
            MeterState::Running(account, start_time) => {
                let now = self.clock.now();
                self.charged_time.set(self.charged_time.get() + (now - start_time));
                (Some((account, self.measure(start_time, now))), MeterState::StoppedAt(now))
            }
        };
        self.state.set(next);
        charge
    }

    /// Stops the meter at the end of a task, and adds its charge to `charges`.
    #[inline]
    pub fn stop(&self) {
        if let Some(charge) = self.take_running() {
            self.charges.borrow_mut().push(charge);
        }
    }

    /// The time of all tasks that have been charged to an account.
    #[inline]
    pub fn charged_time(&self) -> Duration {
        self.charged_time.get()
    }

    /// Drains `charges`. A measurement that was started outside a task has no end time, and is discarded.
    #[inline]
    pub fn take_charges(&self) -> impl Iterator<Item = (AccountId, MeasuredTime)> {
        self.state.set(MeterState::Idle);
        std::iter::from_fn(|| self.charges.borrow_mut().pop())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn charge_starts_at_the_previous_task_end_only_if_that_task_was_metered() {
        let clock = Clock::manual();
        let meter = Meter::new(clock.clone());
        let advance_micros = |micros| clock.set(clock.now() + Duration::from_micros(micros));
        for account in [Some(1), Some(2), None, Some(3)] {
            advance_micros(1);
            if let Some(account) = account {
                meter.start(account);
            }
            advance_micros(10);
            meter.stop();
        }
        let charges = meter.take_charges().map(|(account, elapsed)| (account, elapsed.time.as_micros()));
        assert_eq!(Vec::from_iter(charges), [(3, 10), (2, 11), (1, 10)]);
    }

    #[test]
    fn off_cpu_time_is_reported() {
        let clock = Clock::monotonic();
        let sleep_time = Duration::from_millis(20);
        let meter = Meter::new(clock.clone());
        std::thread::sleep(CPU_SAMPLE_INTERVAL);
        let start_time = clock.now();
        meter.sample_cpu_time(start_time);
        std::thread::sleep(sleep_time);
        assert!(meter.measure(start_time, clock.now()).off_cpu >= sleep_time / 2);
    }
}
