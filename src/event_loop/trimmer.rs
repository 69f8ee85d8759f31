//! Schedules a loop's memory trims: one per `TRIM_PERIOD` while it is active, and one more after that.

use std::time::Duration;

use crate::clock::Time;
use crate::counters::Counters;
use crate::memory;
use crate::task::Scheduler;
use crate::trim::Trim;

const TRIM_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Trimmer {
    /// [`Time::NEVER`] after a period with no activity.
    deadline: Time,
    /// The result of [`count_activity`] at the last trim.
    activity_count: u64,
}

/// A sum that changes whenever the loop does work that can allocate or free memory.
fn count_activity(counters: &Counters) -> u64 {
    let Counters { callbacks, tasks_run, timers_fired, bytes_received, bytes_sent, .. } = counters;
    [callbacks, &tasks_run[0], &tasks_run[1], timers_fired, bytes_received, bytes_sent]
        .into_iter()
        .fold(0, |sum, counter| sum.wrapping_add(counter.get()))
}

impl Trimmer {
    pub fn new() -> Self {
        Self { deadline: Time::NEVER, activity_count: 0 }
    }

    /// Trims if `deadline` has expired. Returns the next deadline.
    #[inline]
    pub fn poll(&mut self, scheduler: &Scheduler, now: Time) -> Time {
        if self.deadline <= now || self.deadline == Time::NEVER {
            self.advance(scheduler, now);
        }
        self.deadline
    }

    #[cold]
    fn advance(&mut self, scheduler: &Scheduler, now: Time) {
        let activity_count = count_activity(&scheduler.remote.counters);
        let was_active = activity_count != self.activity_count;
        if self.deadline != Time::NEVER {
            self.activity_count = activity_count;
            memory::release_free_pages(scheduler.trim());
        }
        self.deadline = if was_active { now + TRIM_PERIOD } else { Time::NEVER };
    }
}
