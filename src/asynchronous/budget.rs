//! Makes a task yield, even if its sockets and timers are always ready.
//!
//! tokio's sockets, timers and channels count against tokio's budget. In a task of the loop ours have their own,
//! since tokio's is off while the loop runs inside another runtime.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, ready};

use tokio::task::coop;

/// Operations that may complete in one poll of a task.
const OPERATIONS_PER_POLL: u8 = 128;

thread_local! {
    /// `None` outside our tasks, where nothing would reset it.
    static REMAINING: Cell<Option<u8>> = const { Cell::new(None) };
}

/// Runs one poll of a task with a full budget.
#[inline]
pub(super) fn run_with_budget<T>(poll: impl FnOnce() -> T) -> T {
    struct RestoreBudget(Option<u8>);

    impl Drop for RestoreBudget {
        fn drop(&mut self) {
            REMAINING.set(self.0);
        }
    }

    let _restore = RestoreBudget(REMAINING.replace(Some(OPERATIONS_PER_POLL)));
    poll()
}

/// Whether this thread is inside one of our tasks.
pub(super) fn is_in_task() -> bool {
    REMAINING.get().is_some()
}

/// Polls one operation, or yields if the task's budget is exhausted.
#[inline]
pub(super) fn poll_budgeted<T>(
    context: &mut Context<'_>,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Poll<T> {
    let in_tokio_task = match REMAINING.get() {
        None => Some(ready!(coop::poll_proceed(context))),
        Some(0) => {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Some(_) => None,
    };
    let outcome = poll(context);
    if outcome.is_ready() {
        in_tokio_task.inspect(coop::RestoreOnPending::made_progress);
        REMAINING.set(REMAINING.get().map(|remaining| remaining.saturating_sub(1)));
    }
    outcome
}

/// [`poll_budgeted`] for an operation that is a future.
pub(super) async fn await_budgeted<T>(operation: impl Future<Output = T>) -> T {
    let mut operation = pin!(operation);
    poll_fn(|context| poll_budgeted(context, |context| operation.as_mut().poll(context))).await
}

/// Sends the calling task behind the tasks that are queued, and behind the sockets' share of the time.
///
/// # Cancel safety
/// Dropping the future has no effect.
pub async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
