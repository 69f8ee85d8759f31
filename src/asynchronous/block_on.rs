//! Runs a future that may borrow from its caller, on a loop that the caller drives.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::runtime::Runtime;
use super::slot::{OutputState, WaiterRole};
use crate::extension::{DEFAULT_SHUTDOWN_TIMEOUT, LoopRef};
use crate::{ConnId, Error, ErrorKind, EventLoop, LocalLoop, Refusal, local};

/// No event signals the end of a flush, so it is polled at this interval.
const FLUSH_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The waker of a borrowed future, which cannot be queued. It queues a task that sets `is_due` instead.
struct FlagWaker {
    owner: LoopRef,
    is_woken: AtomicBool,
    is_due: AtomicBool,
}

impl Wake for FlagWaker {
    fn wake(self: Arc<Self>) {
        if !self.is_woken.swap(true, AcqRel) {
            self.owner.clone().post(move || self.is_due.store(true, Relaxed));
        }
    }
}

/// A future's value, which is returned only if none of the future's output was lost.
struct CompletedFuture<T> {
    value: T,
    event_loop: EventLoop,
    /// `Metrics::undelivered_bytes` before the last poll. The future could observe earlier losses itself.
    undelivered: u64,
}

impl<T> CompletedFuture<T> {
    fn into_result(self) -> Result<T, Error> {
        match self.event_loop.metrics().undelivered_bytes - self.undelivered {
            0 => Ok(self.value),
            lost => Err(Error::new(
                ErrorKind::Io(io::ErrorKind::ConnectionAborted),
                format_args!("cannot deliver {lost} written bytes: their connection was reset"),
            )),
        }
    }
}

pub(super) fn block_on_loop<F: Future>(event_loop: &mut LocalLoop, future: F) -> Result<F::Output, Error> {
    let finished = run_until_ready(event_loop, future)?;
    let deadline = local::now() + DEFAULT_SHUTDOWN_TIMEOUT;
    let mut unsent = get_finished_writers();
    loop {
        unsent.retain(|id| {
            id.with(|conn| conn.flush());
            id.with(|conn| conn.is_flushed()) == Some(false)
        });
        if unsent.is_empty() {
            return finished.into_result();
        }
        if local::now() >= deadline {
            let message =
                format!("cannot send everything that was written within {DEFAULT_SHUTDOWN_TIMEOUT:?}");
            return Err(Error::new(ErrorKind::Io(io::ErrorKind::TimedOut), message));
        }
        if !event_loop.turn(FLUSH_POLL_INTERVAL)? {
            return finished.into_result();
        }
    }
}

fn run_until_ready<F: Future>(
    event_loop: &mut LocalLoop,
    future: F,
) -> Result<CompletedFuture<F::Output>, Error> {
    let flags = Arc::new(FlagWaker {
        owner: event_loop.handle().into(),
        is_woken: false.into(),
        is_due: false.into(),
    });
    let waker = Waker::from(flags.clone());
    let mut future = pin!(future);
    waker.wake_by_ref();
    while event_loop.turn(Duration::MAX)? {
        if flags.is_due.swap(false, Relaxed) {
            // A swap, so that this poll synchronizes with every earlier wake-up.
            flags.is_woken.swap(false, AcqRel);
            let (runtime, undelivered) =
                (Runtime::in_task(), event_loop.handle().metrics().undelivered_bytes);
            match runtime.poll_task(|| future.as_mut().poll(&mut Context::from_waker(&waker))) {
                Poll::Pending => runtime.classify_dropped_streams(&()),
                Poll::Ready(value) => {
                    runtime.classify_dropped_streams(&value);
                    return Ok(CompletedFuture {
                        value,
                        event_loop: event_loop.handle().clone(),
                        undelivered,
                    });
                }
            }
        }
    }
    Err(Refusal::ShutDown.into())
}

/// The connections of this loop's streams, except those with a pending write.
fn get_finished_writers() -> Vec<ConnId> {
    let Some(runtime) = Runtime::existing() else { return Vec::new() };
    let slots = &mut runtime.streams.borrow_mut().slots;
    let finished = slots.iter_mut().filter_map(|(_, slot)| {
        let is_writing = slot.output == OutputState::Interrupted && slot.is_waiting(WaiterRole::Writer);
        if is_writing { None } else { Some(slot.conn) }
    });
    finished.collect()
}

/// Runs `future` on a new loop on this thread. Then it cancels the remaining tasks, and waits
/// until what they and `future` wrote has been delivered, for up to 9 s.
///
/// For other settings, or to keep the loop, use [`LocalLoop::block_on`].
///
/// # Errors
/// If the loop cannot be built, this thread runs one already, or it is shut down first. Also if any of
/// that output could not be delivered.
pub fn block_on<F: Future>(future: F) -> Result<F::Output, Error> {
    /// It also runs on a panic. Otherwise the shutdown would wait for streams that the tasks hold.
    struct CancelTasks;

    impl Drop for CancelTasks {
        fn drop(&mut self) {
            if let Ok(runtime) = Runtime::current() {
                runtime.cancel_tasks();
                runtime.cancel_tokio_tasks();
            }
        }
    }

    let finished = {
        let mut event_loop = EventLoop::builder().build_local()?;
        let _cancel = CancelTasks;
        run_until_ready(&mut event_loop, future)?
    };
    finished.into_result()
}
