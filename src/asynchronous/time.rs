//! Sleeps, timeouts and intervals, on the loop's own timer queue.

use std::future::{IntoFuture, poll_fn};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use std::{fmt, io};

use pin_project_lite::pin_project;

use super::budget::poll_budgeted;
use super::outcome;
use super::runtime::{NO_LOOP, Runtime};
use crate::extension::WakeTimer;
use crate::local;

/// Replaces a delay that an [`Instant`] cannot hold.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

fn add_delay(start: Instant, delay: Duration) -> Instant {
    start + delay.min(CENTURY)
}

/// The future of [`sleep`] and [`sleep_until`]. It is `Unpin`, and works on whichever loop polls it.
#[must_use = "futures do nothing unless awaited"]
pub struct Sleep {
    deadline: Instant,
    timer: WakeTimer,
}

/// Waits for `delay`, counted from this call, and never less. [`Duration::MAX`] is never.
///
/// # Panics
/// If it is polled on a thread that runs no loop.
///
/// # Cancel safety
/// Dropping the future removes its timer.
pub fn sleep(delay: Duration) -> Sleep {
    sleep_until(add_delay(local::now(), delay))
}

/// [`sleep`] until `deadline`.
pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep { deadline, timer: WakeTimer::for_sleep() }
}

impl Sleep {
    /// When the sleep ends.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Moves the deadline, even after it has passed. Postponing it does not touch the timer queue, so
    /// that is cheap enough to do for every message.
    pub fn reset(&mut self, deadline: Instant) {
        self.deadline = deadline;
        self.timer.wake_if_later_than(deadline);
    }

    fn poll_elapsed(&mut self, context: &mut Context<'_>) -> Poll<()> {
        assert!(Runtime::current().is_ok(), "cannot sleep: {NO_LOOP}");
        let now = local::now();
        if self.deadline <= now {
            self.timer.cancel();
            return Poll::Ready(());
        }
        self.timer.wake_by(self.deadline, now, context.waker());
        Poll::Pending
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        poll_budgeted(context, |context| self.poll_elapsed(context))
    }
}

impl fmt::Debug for Sleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sleep").field(&self.deadline).finish()
    }
}

/// The error of a [`timeout`]. It converts to an [`io::Error`] of the kind `TimedOut`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Elapsed(Duration);

impl fmt::Display for Elapsed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "timed out after {:?}", self.0)
    }
}

impl std::error::Error for Elapsed {}

impl From<Elapsed> for io::Error {
    fn from(elapsed: Elapsed) -> Self {
        Self::new(io::ErrorKind::TimedOut, elapsed)
    }
}

pin_project! {
    /// The future of [`timeout`].
    #[derive(Debug)]
    #[must_use = "futures do nothing unless awaited"]
    pub struct Timeout<F> {
        #[pin]
        // `None` once it has timed out.
        future: Option<F>,
        sleep: Sleep,
        limit: Duration,
    }
}

/// Waits for `future`, for up to `limit` from this call. If both are ready, the value wins.
///
/// # Errors
/// If the limit passes first.
///
/// # Panics
/// If it has to wait on a thread that runs no loop.
///
/// # Cancel safety
/// Timing out, or being dropped, drops `future`. So this is as safe as `future` is. A stream that `future`
/// owns when it times out [ends](super#how-a-stream-ends) as that of a cancelled task does.
pub fn timeout<F: IntoFuture>(limit: Duration, future: F) -> Timeout<F::IntoFuture> {
    Timeout { future: Some(future.into_future()), sleep: sleep(limit), limit }
}

impl<F: Future> Future for Timeout<F> {
    type Output = Result<F::Output, Elapsed>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        // One charge for both, so that a future that exhausts the budget still times out.
        poll_budgeted(context, |context| {
            if let Some(Poll::Ready(value)) =
                this.future.as_mut().as_pin_mut().map(|future| future.poll(context))
            {
                return Poll::Ready(Ok(value));
            }
            ready!(this.sleep.poll_elapsed(context));
            match Runtime::existing() {
                Some(runtime) => outcome::drop_as_cancelled(&runtime.streams, || this.future.set(None)),
                None => this.future.set(None),
            }
            Poll::Ready(Err(Elapsed(*this.limit)))
        })
    }
}

/// The ticks of [`interval`].
#[derive(Debug)]
pub struct Interval {
    next: Sleep,
    period: Duration,
}

/// Ticks now and then every `period`, counted from deadline to deadline. Missed ticks fire at once.
///
/// # Panics
/// If `period` is zero.
#[track_caller]
pub fn interval(period: Duration) -> Interval {
    assert!(!period.is_zero(), "an interval needs a period above zero");
    Interval { next: sleep(Duration::ZERO), period }
}

impl Interval {
    /// Waits for the next tick, and returns when that was due.
    ///
    /// # Panics
    /// If it is polled on a thread that runs no loop.
    ///
    /// # Cancel safety
    /// Dropping the future consumes no tick.
    pub async fn tick(&mut self) -> Instant {
        poll_fn(|context| self.poll_tick(context)).await
    }

    /// [`tick`](Self::tick) for a hand-written future.
    pub fn poll_tick(&mut self, context: &mut Context<'_>) -> Poll<Instant> {
        ready!(Pin::new(&mut self.next).poll(context));
        let due = self.next.deadline();
        self.next.reset(add_delay(due, self.period));
        Poll::Ready(due)
    }

    /// Skips missed ticks, and makes the next one due a period from now.
    pub fn reset(&mut self) {
        self.next.reset(add_delay(local::now(), self.period));
    }
}
