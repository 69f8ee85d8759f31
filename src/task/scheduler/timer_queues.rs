//! A scheduler's user timers and internal timeouts: setting, cancelling and firing.

use std::rc::Weak;
use std::time::Duration;

use super::{LoopTimerAction, Scheduler};
use crate::clock::Time;
use crate::panic::catch_and_log_panic;
use crate::task::buffer::InlineFn;
use crate::task::inbox::QueueKind;
use crate::task::timer_action::MakeJob;
use crate::task::timers::{Rank, TimerId, TimerKind, TimerQueue};

impl Scheduler {
    /// Runs the internal `action` at `deadline`.
    pub fn set_timer(&self, deadline: Time, action: impl FnOnce() + 'static) -> TimerId {
        self.with_timers(TimerKind::Timeout, |timers| {
            timers.insert(deadline, None, || LoopTimerAction::Internal(InlineFn::new(|()| action())))
        })
    }

    pub fn wake_at(&self, deadline: Time, kind: TimerKind, waker: std::task::Waker) -> TimerId {
        self.with_timers(kind, |timers| timers.insert(deadline, None, || LoopTimerAction::Wake(waker)))
    }

    #[inline(always)]
    pub(in crate::task) fn insert_timer(
        &self,
        deadline: Time,
        rank: Option<Rank>,
        make: impl FnOnce() -> LoopTimerAction,
    ) -> TimerId {
        self.remote.counters.pending_timers.add(1);
        self.timers.borrow_mut().insert(deadline, rank, make)
    }

    #[inline]
    pub fn remove_timer(&self, id: TimerId) {
        self.with_timers(id.kind(), |timers| timers.remove(id));
    }

    #[inline(always)]
    pub(in crate::task) fn remove_inline_timer(&self, id: TimerId) -> Option<MakeJob<Weak<Self>>> {
        let mut timers = self.timers.borrow_mut();
        let LoopTimerAction::Inline(_) = timers.get_mut(id)? else { return None };
        self.remote.counters.pending_timers.subtract(1);
        if let LoopTimerAction::Inline(make_job) = timers.remove(id)? { Some(make_job) } else { None }
    }

    /// Calls `action` with the user timer `id`, if it is still queued.
    #[inline]
    pub(in crate::task) fn with_timer<T>(
        &self,
        id: TimerId,
        action: impl FnOnce(&mut LoopTimerAction) -> T,
    ) -> Option<T> {
        self.timers.borrow_mut().get_mut(id).map(action)
    }

    #[inline(always)]
    fn with_timers<T>(
        &self,
        kind: TimerKind,
        change: impl FnOnce(&mut TimerQueue<LoopTimerAction>) -> T,
    ) -> T {
        let mut timers = if kind == TimerKind::User { &self.timers } else { &self.timeouts }.borrow_mut();
        let before = timers.len();
        let result = change(&mut timers);
        self.remote.counters.pending_timers.add(timers.len().wrapping_sub(before));
        result
    }

    #[inline]
    pub fn next_deadline(&self) -> Time {
        self.timers.borrow_mut().next_deadline().min(self.timeouts.borrow_mut().next_deadline())
    }

    /// Whether a timer is due or another thread has posted something.
    #[inline]
    pub fn has_due_timer_or_remote_work(&self, now: Time) -> bool {
        self.remote.inbox.is_flagged() || self.timers.borrow_mut().next_deadline() <= now
    }

    #[inline]
    pub fn has_due_timeout(&self, now: Time) -> bool {
        let mut timeouts = self.timeouts.borrow_mut();
        timeouts.advance(now);
        timeouts.next_deadline() <= now
    }

    /// Runs the first internal timeout, if it is due.
    pub fn run_timeout(&self, now: Time) {
        let first = self.timeouts.borrow_mut().first();
        if let Some((deadline, _)) = first.filter(|&(deadline, _)| deadline <= now) {
            self.fire_first(TimerKind::Timeout, now - deadline);
        }
    }

    fn fire_first(&self, kind: TimerKind, lateness: Duration) {
        self.remote.counters.timers_fired.add(1);
        self.remote.counters.timer_lateness.add_time(lateness);
        match self.with_timers(kind, TimerQueue::pop) {
            Some(LoopTimerAction::Job(job)) => self.enqueue::<_, true>(QueueKind::Task, move || job.run()),
            Some(LoopTimerAction::Internal(action)) => {
                _ = catch_and_log_panic("a timeout", || action.call(()))
            }
            Some(LoopTimerAction::Wake(waker)) => _ = catch_and_log_panic("a waker", || waker.wake()),
            Some(LoopTimerAction::Inline(_) | LoopTimerAction::Detached(_)) => {
                unreachable!("a timer that is due has been given a job")
            }
            None => {}
        }
    }

    /// Moves every user's timer due at `now` to the back of the task queue. Returns false if the task queue
    /// becomes full; the remaining timers keep their order.
    pub fn move_due_timers(&self, now: Time) -> bool {
        self.timers.borrow_mut().advance(now);
        while self.timers.borrow_mut().next_deadline() <= now {
            // Collecting may remove cancelled timers, so do it before selecting one.
            self.collect();
            let mut timers = self.timers.borrow_mut();
            let Some((deadline, id)) = timers.first().filter(|&(deadline, _)| deadline <= now) else { break };
            let timer = timers.get_mut(id).expect("`first` returned a live id");
            self.timer_jobs.promote_to_job(timer, id);
            if let LoopTimerAction::Job(job) = timer
                && self.remote.try_acquire_slot(QueueKind::Task).is_err()
            {
                // Pin a one-shot timer, so that a repeating timer that is catching up cannot starve it.
                if !job.repeats() {
                    timers.pin_first();
                }
                return false;
            }
            drop(timers);
            self.fire_first(TimerKind::User, now - deadline);
        }
        true
    }

    /// Cancels the timers that are queued now. Returns how many there were.
    pub fn cancel_timers(&self) -> usize {
        let mut timers = Vec::new();
        for kind in [TimerKind::User, TimerKind::Timeout] {
            self.with_timers(kind, |queue| {
                queue.advance(Time::NEVER);
                timers.extend(std::iter::from_fn(|| queue.pop()));
            });
        }
        let count = timers.len();
        for timer in timers {
            catch_and_log_panic("dropping a cancelled timer", move || match timer {
                LoopTimerAction::Job(job) => _ = job.cancel(),
                other => drop(other),
            });
        }
        count
    }
}
