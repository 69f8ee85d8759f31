//! Puts a woken task in its loop's queue, or keeps it for the loop if the queue has closed.

use std::sync::{Condvar, Mutex, PoisonError};

use async_task::ScheduleInfo;

use crate::extension::{LoopRef, yield_task};

pub(super) type Runnable = async_task::Runnable<LoopRef>;

/// Tasks that were woken after their loop had shut down. Only that loop may drop them.
static REFUSED: Mutex<Vec<Runnable>> = Mutex::new(Vec::new());
static REFUSED_GREW: Condvar = Condvar::new();

/// A task that is in the queue.
struct QueuedTask(Option<Runnable>);

impl Drop for QueuedTask {
    /// `self.0` is `Some` only if the queue refused the task.
    #[inline]
    fn drop(&mut self) {
        if let Some(runnable) = self.0.take() {
            REFUSED.lock().unwrap_or_else(PoisonError::into_inner).push(runnable);
            REFUSED_GREW.notify_all();
        }
    }
}

/// Queues a woken task. A task that was woken during its own poll has yielded.
pub(super) fn schedule(runnable: Runnable, info: ScheduleInfo) {
    let owner = runnable.metadata().clone();
    let mut queued = QueuedTask(Some(runnable));
    let poll_task = move || _ = queued.0.take().map(Runnable::run);
    if info.woken_while_running && owner.is_current() {
        yield_task(poll_task)
    } else {
        _ = owner.post(poll_task)
    }
}

/// Takes the refused tasks of `owner`, waiting until there is one.
pub(super) fn take_refused(owner: &LoopRef) -> Vec<Runnable> {
    let is_own_task = |runnable: &Runnable| runnable.metadata() == owner;
    let lock = REFUSED.lock().unwrap_or_else(PoisonError::into_inner);
    let mut refused = REFUSED_GREW
        .wait_while(lock, |all| !all.iter().any(is_own_task))
        .unwrap_or_else(PoisonError::into_inner);
    let own_tasks = refused.extract_if(.., |runnable| is_own_task(runnable)).collect();
    refused.shrink_to_fit();
    own_tasks
}
