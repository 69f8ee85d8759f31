//! The primitives that loom replaces with its own models, and locking that ignores poison.

use std::sync::{LockResult, PoisonError};

#[cfg(all(test, ringloop_loom))]
pub(crate) use loom::sync::{Condvar, Mutex, MutexGuard, atomic};
#[cfg(not(all(test, ringloop_loom)))]
pub(crate) use std::sync::{Condvar, Mutex, MutexGuard, atomic};

pub(crate) trait IgnorePoison<G> {
    /// No user code runs under our locks, so a poisoned one still guards consistent data.
    fn unpoisoned(self) -> G;
}

impl<G> IgnorePoison<G> for LockResult<G> {
    #[inline]
    fn unpoisoned(self) -> G {
        self.unwrap_or_else(PoisonError::into_inner)
    }
}
