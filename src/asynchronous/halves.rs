//! The two directions of a stream.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, slice, thread};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::bridge::Bridge;
use super::budget::poll_budgeted;
use super::runtime::{Runtime, wrong_thread_error};
use super::slot::WaiterRole;
use super::stream_id::StreamId;
use crate::Conn;
use crate::extension::{ByteQueue, LoopRef};

/// The most bytes that one write accepts, which bounds the copy for a slow peer.
const WRITE_LIMIT: usize = 256 * 1024;

/// What the halves share. The connection closes when both have been dropped.
pub(super) struct Link {
    pub id: StreamId,
    pub owner: LoopRef,
}

impl Link {
    /// Converts a missing slot (`None`) into the wrong-thread or shutdown error.
    #[inline]
    pub fn or_wrong_thread<T>(&self, outcome: Option<Poll<io::Result<T>>>) -> Poll<io::Result<T>> {
        outcome.unwrap_or_else(|| Poll::Ready(Err(wrong_thread_error(&self.owner))))
    }

    /// The task holds the link, so the stream is not released before it has run.
    fn on_half_dropped(self: &Arc<Self>, role: WaiterRole) {
        let (link, is_panicking) = (self.clone(), thread::panicking());
        self.owner.run_or_post(move || link.id.on_half_dropped(role, is_panicking));
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let id = self.id;
        self.owner.run_or_post(move || id.release());
    }
}

/// The reading half of a [`Stream`](super::Stream).
pub struct ReadHalf {
    link: Arc<Link>,
    /// Input moved out of the slot. It is never empty.
    input: Option<Box<ByteQueue>>,
}

/// The writing half of a [`Stream`](super::Stream). Dropping it sends what was written, and then EOF,
/// unless the stream [is unfinished](super#how-a-stream-ends).
pub struct WriteHalf {
    pub(super) link: Arc<Link>,
}

pub(super) fn halves(link: Link) -> (ReadHalf, WriteHalf) {
    let link = Arc::new(link);
    (ReadHalf { link: link.clone(), input: None }, WriteHalf { link })
}

impl AsyncBufRead for ReadHalf {
    #[inline]
    fn poll_fill_buf(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let Self { link, input } = self.get_mut();
        if input.is_none() {
            *input = ready!(poll_budgeted(context, |context| link
                .or_wrong_thread(link.id.poll_read(context.waker(), false))))?;
        } else {
            ready!(link.or_wrong_thread(link.id.poll_read(context.waker(), true)))?;
        }
        Poll::Ready(Ok(input.as_ref().map_or(&[], |input| input.as_slice())))
    }

    #[inline]
    fn consume(mut self: Pin<&mut Self>, amount: usize) {
        let Some(input) = &mut self.input else { return };
        input.consume(amount);
        if let Some(empty) = self.input.take_if(|input| input.is_empty())
            && let Some(runtime) = Runtime::existing()
        {
            runtime.pool.give(empty);
        }
    }
}

impl AsyncRead for ReadHalf {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let available = ready!(self.as_mut().poll_fill_buf(context))?;
        let length = available.len().min(buffer.remaining());
        buffer.put_slice(&available[..length]);
        self.consume(length);
        Poll::Ready(Ok(()))
    }
}

impl Drop for ReadHalf {
    fn drop(&mut self) {
        self.link.on_half_dropped(WaiterRole::Reader);
    }
}

/// Writes up to `WRITE_LIMIT` bytes of `slices`, and returns the count.
#[inline]
fn write_some(conn: &mut Conn<'_>, slices: &[IoSlice<'_>]) -> Option<usize> {
    slices.iter().try_fold(0, |total, slice| {
        let part = &slice[..slice.len().min(WRITE_LIMIT - total)];
        (part.is_empty() || conn.write(part)).then_some(total + part.len())
    })
}

impl WriteHalf {
    /// Waits until the loop begins to shut down, or the connection has closed. A task that only
    /// writes should watch for this, or a graceful shutdown waits for it until the timeout.
    ///
    /// # Errors
    /// If it is polled away from the stream's loop.
    ///
    /// # Cancel safety
    /// Dropping the future only ends the wait.
    pub async fn stopping(&mut self) -> io::Result<()> {
        let link = &*self.link;
        link.id.with(|_| ()).ok_or_else(|| wrong_thread_error(&link.owner))?;
        let poll = |context: &mut Context<'_>| {
            let status = link.id.watch(context.waker());
            if status.is_stopping || status.close_reason.is_some() {
                Poll::Ready(Ok(()))
            } else {
                Poll::Pending
            }
        };
        poll_fn(|context| poll_budgeted(context, poll)).await
    }

    /// Calls `write` once the connection is writable. `write` returns `None` if the connection refuses it.
    #[inline]
    pub(super) fn poll_write_with<T>(
        &self,
        context: &mut Context<'_>,
        write: impl FnOnce(&mut Conn<'_>) -> Option<T>,
    ) -> Poll<io::Result<T>> {
        let link = &*self.link;
        let outcome = poll_budgeted(context, |context| {
            link.or_wrong_thread(link.id.poll_write(context.waker(), write))
        });
        if outcome.is_pending() {
            link.id.interrupt_write();
        }
        outcome
    }
}

impl AsyncWrite for WriteHalf {
    #[inline]
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, slice::from_ref(&IoSlice::new(data)))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(context, |conn| write_some(conn, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        poll_budgeted(context, |context| {
            self.link.or_wrong_thread(self.link.id.poll_flush::<Bridge>(context.waker()))
        })
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        poll_budgeted(context, |context| {
            self.link.or_wrong_thread(self.link.id.poll_shutdown::<Bridge>(context.waker()))
        })
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        self.link.on_half_dropped(WaiterRole::Writer);
    }
}

impl fmt::Debug for ReadHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReadHalf").field(&self.link.id.conn).finish()
    }
}

impl fmt::Debug for WriteHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WriteHalf").field(&self.link.id.conn).finish()
    }
}
