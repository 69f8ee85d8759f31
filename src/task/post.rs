//! Submits closures to a loop, from its own thread or any other.

use std::rc::Weak;
use std::sync::{Arc, mpsc};

use super::inbox::QueueKind;
use super::rejected::{Refusal, Rejected};
use super::remote::Remote;
use super::scheduler::Scheduler;
use crate::clock::Time;

/// The connection table, which is borrowed while a `Layer` callback runs. This module cannot import it, so
/// the reactor registers a `Weak<dyn BorrowState>` as loop state.
pub(crate) trait BorrowState {
    fn is_borrowed(&self) -> bool;
}

/// Whether the caller is inside a `Layer` callback, where the connection table and the selector are borrowed.
pub(crate) fn is_in_layer() -> bool {
    let table = Scheduler::current().and_then(|scheduler| scheduler.get::<Weak<dyn BorrowState>>());
    table.and_then(|table| table.upgrade()).is_some_and(|table| table.is_borrowed())
}

impl Remote {
    /// Whether the calling thread is this loop's.
    #[inline]
    pub fn is_current(&self) -> bool {
        Scheduler::is_current(self)
    }

    /// Queues a user's task. From another thread, wakes the loop if it would sleep past `due`.
    #[inline]
    pub fn push<F: FnOnce() + Send + 'static>(
        &self,
        queue: QueueKind,
        due: Time,
        task: F,
    ) -> Result<(), Rejected<F>> {
        match Scheduler::current_for(self) {
            Some(scheduler) => scheduler.push(queue, task),
            None => self.push_remote(queue, due, task),
        }
    }

    /// Like [`Self::push`] to the task queue, but blocks while the queue is full.
    pub fn push_blocking<F: FnOnce() + Send + 'static>(&self, mut task: F) -> Result<(), Rejected<F>> {
        loop {
            match (self.push(QueueKind::Task, Time::ZERO, task), &self.bounds) {
                (Err(rejected), Some([bound, _])) if rejected.reason() == Refusal::Full => {
                    task = rejected.into_inner();
                    if let Err(refusal) = check_may_block() {
                        return Err(Rejected::new(refusal, task));
                    }
                    bound.wait_for_slot(|| self.inbox.wake());
                }
                (result, _) => return result,
            }
        }
    }

    /// Queues an internal task, which is exempt from the queue's capacity.
    pub fn post<F: FnOnce() + Send + 'static>(&self, task: F) -> Result<(), Rejected<F>> {
        match Scheduler::current_for(self) {
            Some(scheduler) => scheduler.post(task),
            None => self.inbox.push_remote::<F, false>(QueueKind::Task, Time::ZERO, task),
        }
    }

    /// Runs `action` now if this is the loop's thread and it is outside a `Layer` callback, and otherwise
    /// [posts](Self::post) it. In both cases `action` can use the connection table.
    pub fn run_on_owner<F: FnOnce() + Send + 'static>(&self, action: F) -> Result<(), Rejected<F>> {
        if !self.is_current() || is_in_layer() {
            return self.post(action);
        }
        action();
        Ok(())
    }
}

/// Runs `action` on each of `loops` that has not shut down. Waits for all of them if [`check_may_block`] succeeds.
pub(crate) fn run_on_each(loops: &[Arc<Remote>], action: impl Fn() + Clone + Send + 'static) {
    let (done, all_done) = mpsc::channel::<()>();
    for remote in loops {
        let action = action.clone();
        let done = done.clone();
        let _ = remote.run_on_owner(move || {
            action();
            drop((action, done));
        });
    }
    drop(done);
    if check_may_block().is_ok() {
        let _ = all_done.recv();
    }
}

/// Fails on a loop's thread, since two loops that block on each other would deadlock.
pub(crate) fn check_may_block() -> Result<(), Refusal> {
    if Scheduler::current().is_some() { Err(Refusal::WouldBlock) } else { Ok(()) }
}
