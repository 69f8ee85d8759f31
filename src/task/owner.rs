//! A job's reference to its loop. A job whose handle stays on the loop's thread needs no mutex and no `Arc`.

use std::cell::RefCell;
use std::ops::DerefMut;
use std::sync::{Mutex, TryLockError};
use std::{rc, sync};

use super::remote::Remote;
use super::scheduler::Scheduler;
use super::timers::TimerId;
use crate::sync::IgnorePoison;

/// A weak reference to a loop, and the lock type for its jobs.
pub(super) trait JobOwner: 'static {
    type Lock<T>: From<T>;

    fn lock<T>(lock: &Self::Lock<T>) -> impl DerefMut<Target = T>;

    fn is_held_by_another_thread<T>(_lock: &Self::Lock<T>) -> bool {
        false
    }

    /// Removes a cancelled timer. `timer` is `None` if the loop has not inserted it yet.
    fn remove_timer(&self, timer: Option<TimerId>);
}

pub(super) type LocalOwner = rc::Weak<Scheduler>;
pub(super) type SharedOwner = sync::Weak<Remote>;

impl JobOwner for LocalOwner {
    type Lock<T> = RefCell<T>;

    #[inline]
    fn lock<T>(lock: &RefCell<T>) -> impl DerefMut<Target = T> {
        lock.borrow_mut()
    }

    #[inline]
    fn remove_timer(&self, timer: Option<TimerId>) {
        if let (Some(scheduler), Some(id)) = (self.upgrade(), timer) {
            scheduler.remove_timer(id);
        }
    }
}

impl JobOwner for SharedOwner {
    type Lock<T> = Mutex<T>;

    #[inline]
    fn lock<T>(lock: &Mutex<T>) -> impl DerefMut<Target = T> {
        lock.lock().unpoisoned()
    }

    fn is_held_by_another_thread<T>(lock: &Mutex<T>) -> bool {
        matches!(lock.try_lock(), Err(TryLockError::WouldBlock))
    }

    #[inline]
    fn remove_timer(&self, timer: Option<TimerId>) {
        if let Some(scheduler) = Scheduler::current_for(self.as_ptr()) {
            if let Some(id) = timer {
                scheduler.remove_timer(id);
            }
        } else if let Some(remote) = self.upgrade() {
            remote.inbox.push_cancelled_timer(timer);
        }
    }
}
