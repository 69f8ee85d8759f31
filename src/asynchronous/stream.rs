//! A connection as a future sees it.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::bridge::dial;
use super::halves::{Link, ReadHalf, WriteHalf, halves};
use super::runtime::{Runtime, wrong_thread_error};
use super::slot::{StreamPhase, WaiterRole};
use super::stream_id::{StreamId, StreamStatus};
use crate::{Conn, ConnId, Endpoint, Options};

/// A TCP or Unix connection, with tokio's [`AsyncRead`], [`AsyncBufRead`] and [`AsyncWrite`].
///
/// It is `Send`, but works only on the loop that opened it. Anywhere else its methods fail with an
/// error that says so. Dropping it, on any thread, sends what was written and then closes it:
/// with EOF, or with a reset if it [is unfinished](super#how-a-stream-ends).
///
/// | Call | Returns when |
/// |---|---|
/// | `read`, `fill_buf` | bytes or the peer's EOF have arrived. The loop reads about 128 KiB ahead, and then pauses. |
/// | `write` | the send queue is within the [water marks](Options::water_marks). The bytes go out with the turn's other writes, and need no flush. |
/// | `flush` | the kernel has taken every byte. It sends at once. |
/// | `shutdown` | it has flushed, and the kernel has taken the EOF too. Reading continues. |
///
/// # Cancel safety
/// The loop owns the buffers. A `read`, `fill_buf` or `write` that is dropped has moved no byte, and
/// dropping a `flush` only ends the wait. A `shutdown` that is dropped before it has flushed has not
/// sent EOF. As on any stream, `read_exact` and `write_all` take several steps, and lose their
/// progress.
#[derive(Debug)]
pub struct Stream {
    reader: ReadHalf,
    writer: WriteHalf,
}

impl Stream {
    pub(super) fn new(id: StreamId) -> Self {
        let (reader, writer) = halves(Link { id, owner: Runtime::in_task().owner.clone() });
        Self { reader, writer }
    }

    /// Connects to `endpoint`, or adopts it if it is a stream of the standard library. A name is
    /// resolved off the loop, and its addresses are tried in turn.
    ///
    /// # Errors
    /// If the address is malformed, the connect fails or times out, or this thread runs no loop.
    ///
    /// # Cancel safety
    /// Dropping the future cancels the connect and closes its socket.
    pub async fn connect(endpoint: impl Endpoint) -> io::Result<Self> {
        Self::connect_with(endpoint, Options::new()).await
    }

    /// [`connect`](Self::connect) with options. When a period of [`Options::idle`] passes, the read or
    /// write that is waiting fails with `TimedOut`, and the stream stays open.
    ///
    /// # Errors
    /// As for [`connect`](Self::connect), and if the options contradict each other.
    ///
    /// # Cancel safety
    /// As for [`connect`](Self::connect).
    pub async fn connect_with(endpoint: impl Endpoint, options: Options) -> io::Result<Self> {
        let stream = Self::new(dial(endpoint, options)?);
        let link = &*stream.writer.link;
        poll_fn(|context| {
            link.or_wrong_thread(link.id.poll(WaiterRole::Writer, context.waker(), |streams| {
                let slot = &mut streams.slots[link.id.index()];
                if slot.phase == StreamPhase::Connecting {
                    slot.poll_failure(WaiterRole::Writer)
                } else {
                    Poll::Ready(Ok(()))
                }
            }))
        })
        .await?;
        Ok(stream.claim())
    }

    /// Marks the stream as returned to the user.
    pub(super) fn claim(self) -> Self {
        self.id().with(|slot| slot.phase = StreamPhase::Claimed);
        self
    }

    fn id(&self) -> StreamId {
        self.writer.link.id
    }

    /// The connection behind the stream, for what only a [`Conn`] can do. Do not read it or replace its handler.
    pub fn conn_id(&self) -> ConnId {
        self.id().conn
    }

    /// The stream's status, for a protocol that watches it while it neither reads nor writes. The task of `context`
    /// is woken when that changes. Away from the stream's loop it is the default.
    pub fn poll_status(&mut self, context: &mut Context<'_>) -> StreamStatus {
        self.id().watch(context.waker())
    }

    /// Borrows the two halves, to read and write at once within a task.
    pub fn split_mut(&mut self) -> (&mut ReadHalf, &mut WriteHalf) {
        (&mut self.reader, &mut self.writer)
    }

    /// Returns the two halves, for different tasks of the stream's loop.
    pub fn into_split(self) -> (ReadHalf, WriteHalf) {
        (self.reader, self.writer)
    }

    /// Lets reads continue during a graceful shutdown, which then waits for this stream to be dropped.
    /// [`stopping`](Self::stopping) signals the start of the shutdown.
    ///
    /// # Errors
    /// If it is called away from the stream's loop.
    pub fn read_through_shutdown(&mut self) -> io::Result<()> {
        let changed = self.id().with(|slot| slot.reads_through_shutdown = true);
        changed.ok_or_else(|| wrong_thread_error(&self.writer.link.owner))
    }

    /// As [`WriteHalf::stopping`].
    ///
    /// # Errors
    /// If it is polled away from the stream's loop.
    ///
    /// # Cancel safety
    /// Dropping the future only ends the wait.
    pub async fn stopping(&mut self) -> io::Result<()> {
        self.writer.stopping().await
    }

    /// Drops what has not been sent, and resets the connection.
    pub fn abort(self) {
        let conn = self.id().conn;
        self.writer.link.owner.run_or_post(move || _ = conn.with(|conn| conn.abort()));
    }

    /// The other end's address.
    ///
    /// # Errors
    /// If this is a Unix socket, the connection has closed, or this is not the stream's loop.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.inspect(|conn| conn.peer_addr())?
    }

    /// This end's address.
    ///
    /// # Errors
    /// As for [`peer_addr`](Self::peer_addr).
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.inspect(|conn| conn.local_addr())?
    }

    /// Inspects the connection behind the stream, as for its [socket](Conn::with_socket), its
    /// send queue or its TLS parameters.
    ///
    /// # Errors
    /// If the connection has closed, or this is not the stream's loop.
    pub fn inspect<T>(&self, inspect: impl FnOnce(&Conn<'_>) -> T) -> io::Result<T> {
        let Link { id, owner } = &*self.writer.link;
        id.conn
            .with(|conn| inspect(conn))
            .ok_or_else(|| id.failure().unwrap_or_else(|| wrong_thread_error(owner)))
    }
}

impl AsyncRead for Stream {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(context, buffer)
    }
}

impl AsyncBufRead for Stream {
    #[inline]
    fn poll_fill_buf(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        Pin::new(&mut self.get_mut().reader).poll_fill_buf(context)
    }

    #[inline]
    fn consume(mut self: Pin<&mut Self>, amount: usize) {
        Pin::new(&mut self.reader).consume(amount);
    }
}

impl AsyncWrite for Stream {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write(context, data)
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(context)
    }
}
