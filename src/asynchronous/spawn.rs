//! Futures as tasks: each poll is one entry in the loop's task queue.
//!
//! 1. A task is in the queue, or in [`Runtime::tasks`], or both. So the loop can reach all of them.
//! 2. Once polled, a future is dropped only by its loop. A wake-up that comes after shutdown leaves
//!    the task with `schedule`, and the loop does not end before it has collected every one.

use std::any::type_name;
use std::future::pending;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use async_task::WithInfo;
use pin_project_lite::pin_project;
use tokio::sync::oneshot;

use super::join::{JoinHandle, TaskResult};
use super::outcome::end_poll;
use super::runtime::Runtime;
use super::schedule::{Runnable, schedule};
use super::streams::{PollEnd, remove_and_shrink};
use crate::extension::{LoopRef, catch, catch_and_log_panic};
use crate::{JoinError, Refusal, Rejected, local};

pin_project! {
    /// A user's future, with its panics caught and its dropped streams classified.
    struct Supervised<F> {
        #[pin]
        future: Option<F>,
        is_cancelled: Option<Arc<AtomicBool>>,
        key: Option<u32>,
    }

    impl<F> PinnedDrop for Supervised<F> {
        fn drop(this: Pin<&mut Self>) {
            let mut this = this.project();
            // `async_task` would abort the process for a panic here.
            catch_and_log_panic("a destructor", || this.future.set(None));
            if let Some((key, runtime)) = this.key.zip(Runtime::existing()) {
                let _waker = remove_and_shrink(&mut runtime.tasks.borrow_mut(), key as usize);
            }
        }
    }
}

impl<F> Supervised<F> {
    fn new(future: F, is_cancelled: Option<Arc<AtomicBool>>) -> Self {
        Self { future: Some(future), is_cancelled, key: None }
    }
}

impl<F: Future + 'static> Future for Supervised<F> {
    type Output = TaskResult<F::Output>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let (mut this, runtime) = (self.project(), Runtime::in_task());
        let is_cancelled =
            runtime.is_cancelling.get() || this.is_cancelled.as_ref().is_some_and(|flag| flag.load(Relaxed));
        runtime.owner.set_stall_label(type_name::<F>);
        let outcome = runtime.poll_task(|| {
            let outcome = match this.future.as_mut().as_pin_mut() {
                Some(future) if !is_cancelled => match catch(|| future.poll(context)) {
                    Ok(poll) => poll.map(Ok),
                    Err(panic) => Poll::Ready(Err(JoinError::Panicked(*panic))),
                },
                _ => Poll::Ready(Err(JoinError::Cancelled)),
            };
            if outcome.is_ready() {
                // Within the poll, so that the streams that it still holds are classified too.
                catch_and_log_panic("a destructor", || this.future.set(None));
            }
            outcome
        });
        end_poll(&runtime.streams, || match &outcome {
            Poll::Pending => PollEnd::Ok,
            Poll::Ready(Ok(value)) => PollEnd::of_value(value),
            Poll::Ready(Err(JoinError::Panicked(_))) => PollEnd::Panicked,
            Poll::Ready(Err(_)) => PollEnd::Cancelled,
        });
        if outcome.is_pending() {
            this.key.get_or_insert_with(|| runtime.tasks.borrow_mut().insert(context.waker().clone()) as u32);
        }
        outcome.map(TaskResult::new)
    }
}

/// Queues the first poll. If the loop has shut down meanwhile, the future is dropped here.
fn queue_first_poll(owner: &LoopRef, runnable: Runnable) {
    owner.post(move || _ = runnable.run());
}

fn make_task_builder(owner: &LoopRef) -> async_task::Builder<LoopRef> {
    async_task::Builder::new().metadata(owner.clone())
}

pub(super) fn spawn_on<F>(owner: &LoopRef, future: F) -> Result<JoinHandle<F::Output>, Rejected<F>>
where
    F: Future<Output: Send> + Send + 'static,
{
    if let Err(refusal) = owner.admit() {
        return Err(Rejected::new(refusal, future));
    }
    let flag = Arc::<AtomicBool>::default();
    let (runnable, task) =
        make_task_builder(owner).spawn(|_| Supervised::new(future, Some(flag.clone())), WithInfo(schedule));
    let handle = JoinHandle::new(task, runnable.waker(), flag);
    queue_first_poll(owner, runnable);
    Ok(handle)
}

/// Runs `future`, which need not be `Send`, on this thread's loop, as [`EventLoop::spawn`](crate::EventLoop::spawn) does.
///
/// # Errors
/// Returns `future` in the error if the queue is full, the loop has shut down or this thread runs none.
pub fn spawn_local<F: Future + 'static>(future: F) -> Result<JoinHandle<F::Output>, Rejected<F>> {
    match LoopRef::current().ok_or(Refusal::NotOnLoop).and_then(|owner| owner.admit()) {
        Ok(()) => Ok(spawn_unbounded(future)),
        Err(refusal) => Err(Rejected::new(refusal, future)),
    }
}

/// Runs `work` on the [blocking pool](crate::Builder::blocking_pool) of this thread's loop. A graceful
/// shutdown waits for it. Cancelling the handle does not stop it, and only drops its value.
///
/// # Errors
/// Returns `work` in the error if the pool's queue is full or this thread runs no loop.
pub fn spawn_blocking<T, F>(work: F) -> Result<JoinHandle<T>, Rejected<F>>
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    let (sender, outcome) = oneshot::channel();
    local::spawn_blocking(work, move |outcome| _ = sender.send(outcome))?;
    Ok(spawn_unbounded(async move {
        match outcome.await {
            Ok(Ok(value)) => value,
            Ok(Err(JoinError::Panicked(panic))) => resume_unwind(panic.into_payload()),
            // The loop is ending, and cancels this task next.
            _ => pending().await,
        }
    }))
}

/// [`spawn_local`] for a caller that is on a loop, which a full queue does not refuse.
pub(super) fn spawn_unbounded<F: Future + 'static>(future: F) -> JoinHandle<F::Output> {
    let (owner, flag) = (&Runtime::in_task().owner, Arc::<AtomicBool>::default());
    let (runnable, task) = make_task_builder(owner)
        .spawn_local(|_| Supervised::new(future, Some(flag.clone())), WithInfo(schedule));
    let handle = JoinHandle::new(task, runnable.waker(), flag);
    queue_first_poll(owner, runnable);
    handle
}

/// [`spawn_local`] for part of some work that the loop has admitted. It has no handle, and a full queue does not
/// refuse it.
///
/// # Panics
/// If this thread runs no loop.
pub fn spawn_detached(future: impl Future + 'static) {
    let runtime = Runtime::current().unwrap_or_else(|error| panic!("cannot spawn: {error}"));
    let (runnable, task) =
        make_task_builder(&runtime.owner).spawn_local(|_| Supervised::new(future, None), WithInfo(schedule));
    task.detach();
    queue_first_poll(&runtime.owner, runnable);
}
