//! Handles to submitted tasks, timers and hooks.

use std::fmt;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::inline_timer::InlineTimer;
use super::job::{Job, JoinError, Joinable, OneShot};
use super::owner::LocalOwner;
use super::post::check_may_block;
use super::runnable::{RunnableJob, Status};
use crate::clock::Time;

/// The handle of a submitted task, a timer or a shutdown hook. Any thread may use it.
///
/// It is also a future of the task's value. Dropping it cancels nothing.
pub struct TaskHandle<T = ()>(pub(super) Arc<dyn Joinable<T> + Send + Sync>);

/// A [`TaskHandle`] for work that is not `Send`. It stays on the loop's thread, as the work does.
pub struct LocalTaskHandle<T = ()>(pub(super) LocalHandleKind<T>);

pub(super) enum LocalHandleKind<T> {
    Job(Rc<dyn Joinable<T>>),
    Timer(InlineTimer<T>),
}

impl<T> LocalHandleKind<T> {
    #[inline]
    fn cancel(&self) -> bool {
        match self {
            Self::Job(job) => job.cancel(),
            Self::Timer(timer) => timer.cancel(),
        }
    }

    fn status(&self) -> Status {
        match self {
            Self::Job(job) => job.status(),
            Self::Timer(timer) => timer.status(),
        }
    }

    fn get_or_create_job(&self) -> Option<Rc<dyn Joinable<T>>> {
        match self {
            Self::Job(job) => Some(job.clone()),
            Self::Timer(timer) => timer.get_or_create_job(),
        }
    }

    fn poll_join(&self, waker: &Waker) -> Poll<Result<T, JoinError>> {
        self.get_or_create_job().map_or(Poll::Ready(Err(JoinError::Cancelled)), |job| job.poll_join(waker))
    }
}

macro_rules! handle_methods {
    ($handle:ident) => {
        impl<T> $handle<T> {
            /// Drops the closure so that it never runs, and returns whether this call did so.
            ///
            /// It is too late once a one-shot closure has started. A repeating timer can be
            /// cancelled at any time; a run in progress finishes.
            pub fn cancel(&self) -> bool {
                self.0.cancel()
            }

            /// The task's current status.
            pub fn status(&self) -> Status {
                self.0.status()
            }

            /// Takes the task's value, waiting for it unless this thread runs a loop.
            ///
            /// # Errors
            /// If the task was cancelled or panicked, or if it is pending and this thread runs a loop.
            pub fn join(self) -> Result<T, JoinError> {
                wait_for(self).unwrap_or(Err(JoinError::WouldBlock))
            }
        }

        impl<T> Future for $handle<T> {
            type Output = Result<T, JoinError>;

            fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
                self.0.poll_join(context.waker())
            }
        }

        impl<T> fmt::Debug for $handle<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($handle)).field(&self.status()).finish()
            }
        }
    };
}

handle_methods!(TaskHandle);
handle_methods!(LocalTaskHandle);

impl LocalTaskHandle {
    /// A second handle, for cancelling only: the value can be taken just once.
    pub(crate) fn share(&self) -> Self {
        self.0.get_or_create_job().map_or_else(Self::cancelled, |job| Self(LocalHandleKind::Job(job)))
    }

    /// An already cancelled handle, for work that was rejected and dropped.
    pub(crate) fn cancelled() -> Self {
        let job = Rc::new(Job::new(OneShot(|| {}), Time::NEVER, None::<LocalOwner>));
        job.cancel();
        Self(LocalHandleKind::Job(job))
    }
}

/// Blocks until `future` is ready. Where that would block a loop's thread, returns `None`.
pub fn wait_for<T>(future: impl Future<Output = T>) -> Option<T> {
    if check_may_block().is_ok() {
        return Some(pollster::block_on(future));
    }
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}
