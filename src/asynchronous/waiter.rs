//! How a future waits for an event of its loop.
//!
//! A waker is user code, so none is woken or dropped under a borrow or a lock.

use std::cell::Cell;
use std::task::Waker;

/// The one task that waits for some event.
#[derive(Default)]
pub(super) struct WakerCell(Cell<Option<Waker>>);

impl WakerCell {
    /// Returns the waker that this replaces.
    #[inline]
    pub fn register(&self, waker: &Waker) -> Option<Waker> {
        match self.0.take() {
            Some(current) if current.will_wake(waker) => self.0.replace(Some(current)),
            earlier => {
                self.0.set(Some(waker.clone()));
                earlier
            }
        }
    }

    pub fn is_waiting(&mut self) -> bool {
        self.0.get_mut().is_some()
    }

    /// Moves the task out, so that it can be woken once a borrow has ended.
    #[inline]
    pub fn take(&self) -> Self {
        Self(self.0.take().into())
    }

    #[inline]
    pub fn wake(&self) {
        if let Some(waker) = self.0.take() {
            waker.wake();
        }
    }
}
