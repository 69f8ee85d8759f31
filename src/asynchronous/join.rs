//! The handle of a spawned future.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker, ready};

use async_task::{FallibleTask, Task};

use crate::JoinError;
use crate::extension::{LoopRef, catch_and_log_panic, wait_for};

/// A task's result, until its handle takes it.
pub(super) struct TaskResult<T>(Option<Result<T, JoinError>>);

impl<T> TaskResult<T> {
    pub fn new(result: Result<T, JoinError>) -> Self {
        Self(Some(result))
    }
}

impl<T> Drop for TaskResult<T> {
    fn drop(&mut self) {
        // No handle has taken the panic, so this is its only report.
        if let Some(Err(error @ JoinError::Panicked(_))) = &self.0 {
            log::error!("{error}");
        }
        catch_and_log_panic("a destructor", || self.0 = None);
    }
}

/// The handle of a spawned future, and a future of its value. Any thread or runtime may await it.
///
/// Dropping it cancels nothing.
///
/// # Cancel safety
/// The value stays in the handle until a poll returns it, so `&mut handle` can be awaited again.
pub struct JoinHandle<T = ()> {
    /// `None` only while the handle is being dropped.
    task: Option<FallibleTask<TaskResult<T>, LoopRef>>,
    waker: Waker,
    is_cancelled: Arc<AtomicBool>,
}

impl<T> JoinHandle<T> {
    pub(super) fn new(
        task: Task<TaskResult<T>, LoopRef>,
        waker: Waker,
        is_cancelled: Arc<AtomicBool>,
    ) -> Self {
        Self { task: Some(task.fallible()), waker, is_cancelled }
    }

    /// Makes the loop drop the future instead of polling it again. The handle then returns
    /// [`JoinError::Cancelled`]. A task that finishes first keeps its value.
    pub fn cancel(&self) {
        // The wake-up publishes the flag.
        self.is_cancelled.store(true, Relaxed);
        self.waker.wake_by_ref();
    }

    /// Whether the task has returned, panicked or been cancelled.
    pub fn is_finished(&self) -> bool {
        self.task.as_ref().is_none_or(FallibleTask::is_finished)
    }

    /// Takes the task's value, waiting for it unless this thread runs a loop.
    ///
    /// # Errors
    /// If the task was cancelled or panicked, or if it is pending and this thread runs a loop.
    pub fn join(self) -> Result<T, JoinError> {
        wait_for(self).unwrap_or(Err(JoinError::WouldBlock))
    }
}

impl<T> Future for JoinHandle<T> {
    type Output = Result<T, JoinError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let task = self.task.as_mut().expect("a handle has its task until it is dropped");
        let outcome = ready!(Pin::new(task).poll(context));
        Poll::Ready(outcome.and_then(|mut outcome| outcome.0.take()).unwrap_or(Err(JoinError::Cancelled)))
    }
}

impl<T> Drop for JoinHandle<T> {
    fn drop(&mut self) {
        if let Some(task) = self.task.take() {
            task.detach();
        }
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle").field("is_finished", &self.is_finished()).finish()
    }
}
