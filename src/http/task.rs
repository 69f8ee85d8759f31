//! Runs a future as a tokio task inside a task of the loop.
//!
//! A service then has tokio's whole context, such as a task id and its own budget, while the loop decides when
//! it runs and charges its connection for the time.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::panic::resume_unwind;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use tokio::task::{JoinHandle, LocalSet, coop};

use crate::asynchronous::spawn_detached;

thread_local! {
    /// Whether hyper's server connection is being polled, and not the service that it calls.
    static IS_IN_HYPER: Cell<bool> = const { Cell::new(false) };
    /// Whether the last task that the running [`TokioTask::poll_output`] has polled is its main one.
    static WAS_MAIN_POLLED_LAST: Cell<bool> = const { Cell::new(false) };
    /// The main task's waker, if it has yielded during the running [`TokioTask::poll_output`].
    static YIELDED_WAKER: Cell<Option<Waker>> = const { Cell::new(None) };
}

/// Runs `poll`, and tells [`spawn`] meanwhile whether the caller is hyper's server connection.
#[inline]
pub(super) fn poll_with_origin<T>(is_hyper: bool, poll: impl FnOnce() -> T) -> T {
    struct RestoreOrigin(bool);

    impl Drop for RestoreOrigin {
        fn drop(&mut self) {
            IS_IN_HYPER.set(self.0);
        }
    }

    let _restore = RestoreOrigin(IS_IN_HYPER.replace(is_hyper));
    poll()
}

/// An HTTP/2 stream joins its connection's tasks, and any other future gets a task of the loop.
pub(super) fn spawn(future: impl Future + 'static) {
    if IS_IN_HYPER.get() {
        tokio::task::spawn_local(async {
            let mut future = pin!(future);
            poll_fn(|context| {
                WAS_MAIN_POLLED_LAST.set(false);
                poll_task(future.as_mut(), context)
            })
            .await;
        });
    } else {
        spawn_detached(async {
            let mut task = TokioTask::new(future);
            poll_fn(|context| task.poll_output(context)).await;
            poll_fn(|context| {
                task.stop(context);
                Poll::Ready(())
            })
            .await;
        });
    }
}

type SharedFuture<T> = Rc<RefCell<Option<Pin<Box<dyn Future<Output = T>>>>>>;

/// A tokio task, and the local tasks that it spawns. Dropping it cancels them all.
pub(super) struct TokioTask<T> {
    /// `None` once all have ended.
    tasks: Option<LocalSet>,
    main: JoinHandle<T>,
    /// It is kept outside the task, since an abort drops a task's future only later.
    future: SharedFuture<T>,
}

impl<T: 'static> TokioTask<T> {
    pub fn new(future: impl Future<Output = T> + 'static) -> Self {
        let future: SharedFuture<T> = Rc::new(RefCell::new(Some(Box::pin(future))));
        let (tasks, shared) = (LocalSet::new(), future.clone());
        let main = tasks.spawn_local(poll_fn(move |context| {
            // It has woken itself, as hyper does after 16 pipelined requests. That yield is meant for the loop.
            if WAS_MAIN_POLLED_LAST.replace(true) {
                YIELDED_WAKER.set(Some(context.waker().clone()));
                return Poll::Pending;
            }
            shared.borrow_mut().as_mut().map_or(Poll::Pending, |future| poll_task(future.as_mut(), context))
        }));
        Self { main, tasks: Some(tasks), future }
    }

    /// Runs the tasks that are ready. A panic of the main one is resumed.
    #[inline]
    pub fn poll_output(&mut self, context: &mut Context<'_>) -> Poll<T> {
        WAS_MAIN_POLLED_LAST.set(false);
        self.tasks.take_if(|tasks| Pin::new(tasks).poll(context).is_ready());
        if let Some(waker) = YIELDED_WAKER.take() {
            waker.wake();
        }
        if !self.main.is_finished() {
            return Poll::Pending;
        }
        match ready!(Pin::new(&mut self.main).poll(context)) {
            Ok(output) => Poll::Ready(output),
            Err(error) => resume_unwind(error.into_panic()),
        }
    }

    /// Drops the main task's future. The other tasks continue in a task of their own.
    pub fn stop(&mut self, context: &mut Context<'_>) {
        drop(self.future.take());
        self.main.abort();
        if let Some(mut tasks) = self.tasks.take()
            && Pin::new(&mut tasks).poll(context).is_pending()
        {
            spawn_detached(tasks);
        }
    }
}

/// Wakes a task that has exhausted tokio's budget. If the loop runs inside another runtime, tokio leaves that to
/// the outer one, which is blocked.
#[inline]
fn poll_task<F: Future + ?Sized>(future: Pin<&mut F>, context: &mut Context<'_>) -> Poll<F::Output> {
    let poll = future.poll(context);
    if poll.is_pending() && !coop::has_budget_remaining() {
        context.waker().wake_by_ref();
    }
    poll
}
