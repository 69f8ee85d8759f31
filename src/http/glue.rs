//! What hyper asks of a runtime: an executor, a timer and I/O.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use hyper::rt::{self, ReadBufCursor};
use tokio::io::AsyncBufRead;

use super::task;
use crate::asynchronous::{Sleep, Stream, sleep, sleep_until};
use crate::local;

/// Runs hyper's tasks as tokio tasks on the loop that asks for them, so they need not be `Send`.
///
/// # Panics
/// If it is used on a thread that runs no loop.
#[derive(Clone, Copy, Debug, Default)]
pub struct Executor;

impl<F: Future + 'static> rt::Executor<F> for Executor {
    fn execute(&self, future: F) {
        task::spawn(future);
    }
}

/// Gives hyper the loop's timers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timer;

struct HyperSleep(Sleep);

impl Future for HyperSleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.0).poll(context)
    }
}

impl rt::Sleep for HyperSleep {}

impl rt::Timer for Timer {
    fn sleep(&self, delay: Duration) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(HyperSleep(sleep(delay)))
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(HyperSleep(sleep_until(deadline)))
    }

    fn now(&self) -> Instant {
        local::now()
    }

    fn reset(&self, sleep: &mut Pin<Box<dyn rt::Sleep>>, deadline: Instant) {
        match sleep.as_mut().downcast_mut_pin::<HyperSleep>() {
            Some(own_sleep) => own_sleep.get_mut().0.reset(deadline),
            None => *sleep = self.sleep_until(deadline),
        }
    }
}

/// Copies what `stream` has received into hyper's `buffer`.
pub(super) fn read_stream(
    mut stream: Pin<&mut Stream>,
    context: &mut Context<'_>,
    mut buffer: ReadBufCursor<'_>,
) -> Poll<io::Result<()>> {
    let available = ready!(stream.as_mut().poll_fill_buf(context))?;
    let length = available.len().min(buffer.remaining());
    buffer.put_slice(&available[..length]);
    stream.consume(length);
    Poll::Ready(Ok(()))
}
