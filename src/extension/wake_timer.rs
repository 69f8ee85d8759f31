//! A timer that wakes a future.

use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use crate::clock::Time;
use crate::task::{Remote, Scheduler, TimerId, TimerKind};

/// An entry in a loop's timer queue that wakes a task. Any thread may drop it, which removes the entry.
pub struct WakeTimer {
    kind: TimerKind,
    entry: Option<TimerEntry>,
}

struct TimerEntry {
    owner: Arc<Remote>,
    id: TimerId,
    fires_at: Time,
    waker: Waker,
}

impl WakeTimer {
    /// A timer that fires in order with those of [`local::schedule`](crate::local::schedule).
    pub fn for_sleep() -> Self {
        Self { kind: TimerKind::User, entry: None }
    }

    /// A timer that is scheduled fairly with the sockets, so that thousands which expire together delay no request.
    pub fn for_timeout() -> Self {
        Self { kind: TimerKind::Timeout, entry: None }
    }

    /// Makes sure that this thread's loop wakes `waker` by `deadline`. `now` is [`local::now`](crate::local::now).
    ///
    /// An entry that fires earlier is kept, since one early wake-up costs less than moving it each time.
    ///
    /// # Panics
    /// If this thread runs no loop.
    #[inline]
    pub fn wake_by(&mut self, deadline: Instant, now: Instant, waker: &Waker) {
        let will_fire = self.entry.as_ref().is_some_and(|entry| {
            let fires_at = entry.owner.clock.instant_of(entry.fires_at);
            now < fires_at && fires_at <= deadline && entry.owner.is_current() && entry.waker.will_wake(waker)
        });
        if !will_fire {
            let scheduler = Scheduler::in_task();
            let (owner, fires_at) = (scheduler.remote.clone(), scheduler.remote.clock.time_of(deadline));
            let id = scheduler.wake_at(fires_at, self.kind, waker.clone());
            self.entry = Some(TimerEntry { owner, id, fires_at, waker: waker.clone() });
        }
    }

    /// Removes the entry and wakes its task now, if it would fire after `deadline`.
    pub fn wake_if_later_than(&mut self, deadline: Instant) {
        if let Some(entry) = self.entry.take_if(|entry| entry.owner.clock.time_of(deadline) < entry.fires_at)
        {
            entry.waker.wake_by_ref();
        }
    }

    /// Removes the entry.
    pub fn cancel(&mut self) {
        self.entry = None;
    }
}

impl Drop for TimerEntry {
    fn drop(&mut self) {
        let id = self.id;
        _ = self.owner.run_on_owner(move || Scheduler::in_task().remove_timer(id));
    }
}

impl fmt::Debug for WakeTimer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WakeTimer").field("is_set", &self.entry.is_some()).finish()
    }
}
