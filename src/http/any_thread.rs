//! Lets another thread use an upgraded connection, as a WebSocket in a shared map or in an actor is used.
//!
//! A stream works only on its loop, so two tasks there copy between it and a pair of pipes.

use std::future::poll_fn;
use std::io::{self, ErrorKind::ConnectionAborted, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufRead, AsyncWriteExt, BufReader, DuplexStream, copy, duplex};
use tokio::sync::oneshot;

use super::transport::SharedTransport;
use crate::asynchronous::spawn_detached;
use crate::extension::LoopRef;
use crate::{CloseReason, Error, Refusal};

const CAPACITY: usize = 64 * 1024;

/// The transport that hyper owns, and passes to the service in an upgrade.
pub(super) struct AnyThread {
    transport: SharedTransport,
    owner: LoopRef,
    /// Made at the first use on another thread. Every use goes through them from then on, which keeps the order.
    pipes: Option<Box<Pipes>>,
}

impl AnyThread {
    pub fn new(transport: SharedTransport, owner: LoopRef) -> Self {
        transport.lock().has_hyper = true;
        Self { transport, owner, pipes: None }
    }

    #[inline]
    fn pipes(&mut self) -> Option<&mut Pipes> {
        if self.pipes.is_none() && !self.owner.is_current() {
            self.pipes = Some(Pipes::new(&self.owner, self.transport.clone()));
        }
        self.pipes.as_deref_mut()
    }

    #[inline]
    fn output(&mut self) -> Pin<&mut (dyn Write + Unpin)> {
        self.pipes();
        Pin::new(match &mut self.pipes {
            Some(pipes) => &mut pipes.output,
            None => &mut self.transport,
        })
    }
}

impl Drop for AnyThread {
    fn drop(&mut self) {
        // With pipes, the tasks that copy them still use the transport.
        self.transport.lock().has_hyper = self.pipes.is_some();
    }
}

impl Read for AnyThread {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        match self.pipes() {
            Some(pipes) => pipes.poll_read(context, buffer),
            None => Pin::new(&mut self.transport).poll_read(context, buffer),
        }
    }
}

impl Write for AnyThread {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().output().poll_write(context, data)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().output().poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().output().poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().output().poll_shutdown(context)
    }
}

struct Pipes {
    output: TokioIo<DuplexStream>,
    input: BufReader<DuplexStream>,
    /// Why the input ended, since a pipe knows only EOF.
    input_result: Option<oneshot::Receiver<io::Result<u64>>>,
    /// It is a `CloseReason`, since that can be cloned.
    failure: Option<CloseReason>,
}

impl Pipes {
    #[cold]
    fn new(owner: &LoopRef, transport: SharedTransport) -> Box<Self> {
        let ((output, from_user), (input, to_user)) = (duplex(CAPACITY), duplex(CAPACITY));
        let (result_sender, input_result) = oneshot::channel();
        owner.post(move || {
            // A task that waits on the stream itself has to wait on the pipes from now on.
            let wakers = transport.lock().take_wakers();
            wakers.for_each(std::task::Waker::wake);
            spawn_detached(copy_output(from_user, TokioIo::new(transport.clone())));
            spawn_detached(copy_input(TokioIo::new(transport), to_user, result_sender));
        });
        Box::new(Self {
            output: TokioIo::new(output),
            input: BufReader::new(input),
            input_result: Some(input_result),
            failure: None,
        })
    }

    fn poll_read(
        &mut self,
        context: &mut Context<'_>,
        mut buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let available = ready!(Pin::new(&mut self.input).poll_fill_buf(context))?;
        if available.is_empty() {
            if let Some(end) = &mut self.input_result {
                let shutdown_error =
                    |_| Err(io::Error::new(ConnectionAborted, Error::from(Refusal::ShutDown)));
                self.failure = ready!(Pin::new(end).poll(context))
                    .unwrap_or_else(shutdown_error)
                    .err()
                    .map(CloseReason::Io);
                self.input_result = None;
            }
            return Poll::Ready(self.failure.clone().map_or(Ok(()), |failure| Err(failure.into())));
        }
        let length = available.len().min(buffer.remaining());
        buffer.put_slice(&available[..length]);
        Pin::new(&mut self.input).consume(length);
        Poll::Ready(Ok(()))
    }
}

async fn copy_output(mut pipe: DuplexStream, mut stream: TokioIo<SharedTransport>) -> io::Result<()> {
    copy(&mut pipe, &mut stream).await?;
    stream.shutdown().await
}

/// Ends with the input, or when the pipes are dropped.
async fn copy_input(
    mut stream: TokioIo<SharedTransport>,
    mut pipe: DuplexStream,
    mut result_sender: oneshot::Sender<io::Result<u64>>,
) {
    let mut copied = pin!(copy(&mut stream, &mut pipe));
    let end = poll_fn(|context| match result_sender.poll_closed(context) {
        Poll::Ready(()) => Poll::Ready(Ok(0)),
        Poll::Pending => copied.as_mut().poll(context),
    });
    let end = end.await;
    _ = result_sender.send(end);
}
