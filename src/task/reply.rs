//! A oneshot channel from any thread to a continuation that stays on its loop.

use std::any::Any;
use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, thread};

use super::remote::Remote;
use super::scheduler::Scheduler;

/// The sending half of [`Conn::defer`](crate::Conn::defer). Any thread may use it, once.
///
/// Dropping it without [`send`](Self::send) or [`cancel`](Self::cancel) resets the connection.
pub struct Reply<T> {
    owner: Arc<Remote>,
    key: usize,
    value: Option<Box<dyn Any + Send>>,
    marker: PhantomData<fn(T)>,
}

/// Why a [`Reply`] delivered no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReplyError {
    Cancelled,
    Dropped,
    /// It was dropped while its thread was panicking.
    Panicked,
}

impl<T: Send + 'static> Reply<T> {
    pub(super) fn new(
        scheduler: &Scheduler,
        continuation: impl FnOnce(Result<T, ReplyError>) + 'static,
    ) -> Self {
        let key = scheduler.add_continuation(Box::new(|result| {
            continuation(match result.downcast::<T>() {
                Ok(value) => Ok(*value),
                Err(other) => Err(*other.downcast().expect("a reply holds a `T` or an `Unsent`")),
            })
        }));
        Self { owner: scheduler.remote.clone(), key, value: None, marker: PhantomData }
    }

    /// Passes `value` to the waiting closure. It is exempt from the task queue's capacity.
    pub fn send(mut self, value: T) {
        self.value = Some(Box::new(value));
    }

    /// Declares that the peer expects no reply. The waiting closure is dropped, and the connection stays
    /// open.
    pub fn cancel(mut self) {
        self.value = Some(Box::new(ReplyError::Cancelled));
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        let unsent =
            || Box::new(if thread::panicking() { ReplyError::Panicked } else { ReplyError::Dropped }) as _;
        let key = self.key;
        let result = self.value.take().unwrap_or_else(unsent);
        // A loop that has shut down drops the closure itself.
        let _ = self.owner.post(move || Scheduler::in_task().take_continuation(key)(result));
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").finish_non_exhaustive()
    }
}
