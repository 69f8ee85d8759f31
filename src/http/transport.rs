//! The stream as hyper sees it. It tracks the protocol, and where each HTTP/1 request ends.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};

use hyper::Request;
use hyper::body::{Body, Incoming};
use hyper::rt::{self, ReadBufCursor};
use tokio::io::{AsyncBufRead, AsyncWrite};

use super::client_info::ClientInfo;
use super::glue::read_stream;
use super::http1::{LineState, Position};
use super::memory::InputCounts;
use crate::asynchronous::Stream;
use crate::extension::DRAIN_GRACE;
use crate::local;

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// hyper's read buffer grows after a read of about this length.
const LARGE_READ: usize = 8 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    /// This much of the HTTP/2 preface has come, and nothing else.
    Unknown(usize),
    Http1(Position),
    Http2,
    /// hyper has passed the stream to the service.
    Upgraded,
}

/// What has happened since the supervisor's last check.
#[derive(Default)]
pub(super) struct TransportEvents {
    pub has_read: bool,
    pub has_written: bool,
    pub has_request: bool,
}

pub(super) struct Transport {
    pub stream: Stream,
    pub protocol: Protocol,
    pub events: TransportEvents,
    /// Whether hyper, or the service after an upgrade, holds the transport.
    pub has_hyper: bool,
    /// Whether the last poll of hyper consumed all input, and a read returned `Pending`.
    pub is_awaiting_input: bool,
    /// Whether a read in this poll of hyper has registered `hyper_waker`.
    has_registered_waker: bool,
    /// A read that waits at `Position::AfterHead`.
    early_reader: Option<Waker>,
    /// Whether hyper has flushed since its last write, and so buffers no output.
    pub is_flushed: bool,
    pub has_large_input: bool,
    pub input_counts: InputCounts,
    /// For hyper's next read.
    pub read_error: Option<io::Error>,
    /// Whether hyper is given EOF between two HTTP/1 requests, so that it finishes and leaves the stream open.
    pub is_releasing: bool,
    /// Whether hyper's task is to start a graceful shutdown at its next poll.
    pub should_send_goaway: bool,
    pub hyper_waker: Option<Waker>,
    /// Whether HTTP/1 and HTTP/2 are served.
    versions: (bool, bool),
    /// Whether the last read left input buffered, such as a pipelined request.
    has_more_input: bool,
    client: ClientInfo,
    upgraded: Option<Box<UpgradedState>>,
}

#[derive(Default)]
struct UpgradedState {
    /// The tasks that last had to wait to read and to write.
    wakers: [Option<Waker>; 2],
    is_drain_scheduled: bool,
}

impl Transport {
    /// hyper has parsed the head of `request`. Over HTTP/1 it has been given nothing after that.
    /// Returns a reader to wake.
    pub fn on_request(&mut self, request: &mut Request<Incoming>) -> Option<Waker> {
        self.client.insert_into(request.extensions_mut());
        self.events.has_request = true;
        if self.protocol != Protocol::Http2 {
            self.protocol = Protocol::Http1(Position::start_of_body(request.body().size_hint().exact()));
        }
        self.early_reader.take()
    }

    /// hyper's connection has ended. A new one detects the version again, and must not find HTTP/2.
    pub fn on_hyper_released(&mut self) {
        (self.protocol, self.versions.1, self.is_releasing) = (Protocol::Unknown(0), false, false);
    }

    /// Whether input has arrived for a connection that hyper does not hold.
    pub fn poll_has_input(&mut self, context: &mut Context<'_>) -> bool {
        let has_input = matches!(Pin::new(&mut self.stream).poll_fill_buf(context), Poll::Ready(Ok([_, ..])));
        self.is_awaiting_input = !has_input;
        has_input
    }

    /// hyper's connection is about to be polled with `waker`. Returns whether it is to shut down first.
    pub fn begin_hyper_poll(&mut self, waker: &Waker) -> bool {
        (self.is_awaiting_input, self.has_registered_waker) = (false, false);
        if !self.is_hyper_waker(waker) {
            self.hyper_waker = Some(waker.clone());
        }
        std::mem::take(&mut self.should_send_goaway)
    }

    fn is_hyper_waker(&self, waker: &Waker) -> bool {
        self.hyper_waker.as_ref().is_some_and(|hyper_waker| hyper_waker.will_wake(waker))
    }

    /// Takes the tasks that wait on an upgraded stream.
    pub fn take_wakers(&mut self) -> impl Iterator<Item = Waker> + use<> {
        self.upgraded.as_mut().map(|state| std::mem::take(&mut state.wakers)).into_iter().flatten().flatten()
    }

    fn poll_read(&mut self, context: &mut Context<'_>, buffer: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        if self.protocol == Protocol::Upgraded {
            self.drain_at_shutdown(context);
            return self.poll_upgraded(0, context, |stream, context| read_stream(stream, context, buffer));
        }
        let poll = self.poll_read_request(context, buffer);
        self.is_awaiting_input = poll.is_pending();
        poll
    }

    fn poll_read_request(
        &mut self,
        context: &mut Context<'_>,
        mut buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(error) = self.read_error.take() {
            return Poll::Ready(Err(error));
        }
        if self.is_releasing {
            return Poll::Ready(Ok(()));
        }
        if self.protocol == Protocol::Http1(Position::AfterHead) {
            self.early_reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        if self.has_large_input && matches!(self.protocol, Protocol::Http1(position) if position.is_in_body())
        {
            self.input_counts.buffer_len = self.input_counts.buffer_len.max(buffer.remaining());
        }
        // No input arrives during a poll, so a repeated read need not ask the stream.
        let is_hyper_waker = self.is_hyper_waker(context.waker());
        if std::mem::replace(&mut self.has_registered_waker, is_hyper_waker) && is_hyper_waker {
            return Poll::Pending;
        }
        let available = ready!(Pin::new(&mut self.stream).poll_fill_buf(context));
        self.has_registered_waker = false;
        let available = available?;
        if available.is_empty() && self.protocol == Protocol::Http2 {
            // At an EOF hyper would drop the responses in progress, so the supervisor handles it.
            return Poll::Pending;
        }
        self.events.has_read |= !available.is_empty();
        let length = self.protocol.on_read(&available[..available.len().min(buffer.remaining())]);
        self.has_more_input = length < available.len();
        self.has_large_input |= length >= LARGE_READ;
        let counts = &mut self.input_counts;
        counts.unread_len = available.len() - length;
        if self.protocol == Protocol::Http2 {
            counts.http2_read_len += length;
        } else {
            let is_in_head = matches!(self.protocol, Protocol::Http1(Position::Head(_)));
            // hyper grows its buffer ahead of the input. A head fills the start of it, and a body moves through all.
            let used_len = (2 * (counts.head_len + length)).min(counts.head_len + buffer.remaining());
            counts.buffer_len = counts.buffer_len.max(used_len);
            counts.head_len = if is_in_head { counts.head_len + length } else { 0 };
        }
        buffer.put_slice(&available[..length]);
        Pin::new(&mut self.stream).consume(length);
        Poll::Ready(self.check_version())
    }

    /// hyper ignores `http1_only` and `http2_only` on a connection that may be upgraded.
    pub fn check_version(&self) -> io::Result<()> {
        if let (Protocol::Http1(_), (false, _)) | (Protocol::Http2, (_, false)) =
            (self.protocol, self.versions)
        {
            let message =
                "the client's HTTP version has changed, or is turned off by http1_only or http2_only";
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        Ok(())
    }

    /// The service has `DRAIN_GRACE` to close an upgraded connection in its own protocol's way.
    fn drain_at_shutdown(&mut self, context: &mut Context<'_>) {
        let state = self.upgraded.get_or_insert_default();
        if !state.is_drain_scheduled && self.stream.poll_status(context).is_stopping {
            let conn = self.stream.conn_id();
            state.is_drain_scheduled =
                local::schedule(DRAIN_GRACE, move || conn.with(|conn| conn.drain())).is_ok();
        }
    }

    /// `direction` is 0 for a read and 1 for a write.
    fn poll_upgraded<T>(
        &mut self,
        direction: usize,
        context: &mut Context<'_>,
        poll: impl FnOnce(Pin<&mut Stream>, &mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let result = poll(Pin::new(&mut self.stream), context);
        if result.is_pending() {
            self.upgraded.get_or_insert_default().wakers[direction] = Some(context.waker().clone());
        }
        result
    }

    fn poll_write(&mut self, context: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        if self.protocol == Protocol::Upgraded {
            return self
                .poll_upgraded(1, context, |stream, context| stream.poll_write_vectored(context, slices));
        }
        self.is_flushed = false;
        let length = ready!(Pin::new(&mut self.stream).poll_write_vectored(context, slices))?;
        // The first write after a request that is not pipelined is usually the whole response.
        if !(self.events.has_written || self.has_more_input || self.protocol == Protocol::Http2) {
            self.stream.conn_id().with(|conn| conn.flush_if_idle());
        }
        self.events.has_written = true;
        Poll::Ready(Ok(length))
    }
}

impl Protocol {
    /// Parses the front of `input`, and returns how many bytes to pass to hyper.
    fn on_read(&mut self, input: &[u8]) -> usize {
        match self {
            Self::Unknown(matched) => {
                let length = input.len().min(HTTP2_PREFACE.len() - *matched);
                if !HTTP2_PREFACE[*matched..].starts_with(&input[..length]) {
                    let position = if *matched == 0 {
                        Position::BetweenRequests
                    } else {
                        Position::Head(LineState::Text)
                    };
                    *self = Self::Http1(position);
                    return self.on_read(input);
                }
                *matched += length;
                if *matched == HTTP2_PREFACE.len() {
                    *self = Self::Http2;
                }
                length
            }
            Self::Http1(position) => position.advance(input),
            Self::Http2 | Self::Upgraded => input.len(),
        }
    }
}

/// Shared by hyper and the connection's task. Only their loop locks it, but hyper needs it to be `Send`.
#[derive(Clone)]
pub(super) struct SharedTransport(Arc<Mutex<Transport>>);

impl SharedTransport {
    /// `versions` says whether HTTP/1 and HTTP/2 are served.
    pub fn new(stream: Stream, versions: (bool, bool)) -> Self {
        Self(Arc::new(Mutex::new(Transport {
            client: ClientInfo::new(stream.conn_id()),
            stream,
            protocol: Protocol::Unknown(0),
            events: TransportEvents::default(),
            has_hyper: false,
            is_awaiting_input: false,
            has_registered_waker: false,
            early_reader: None,
            is_flushed: true,
            has_large_input: false,
            input_counts: InputCounts::default(),
            read_error: None,
            is_releasing: false,
            should_send_goaway: false,
            hyper_waker: None,
            versions,
            has_more_input: false,
            upgraded: None,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Transport> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// While hyper serves, its flush sends nothing, so that the responses of a turn are sent together. Nor
    /// does its shutdown, since only its outcome tells how to end. The connection's task waits for both.
    fn poll_if_upgraded(
        &self,
        context: &mut Context<'_>,
        poll: impl FnOnce(Pin<&mut Stream>, &mut Context<'_>) -> Poll<io::Result<()>>,
    ) -> Poll<io::Result<()>> {
        let mut transport = self.lock();
        transport.is_flushed = true;
        if transport.protocol == Protocol::Upgraded {
            transport.poll_upgraded(1, context, poll)
        } else {
            Poll::Ready(Ok(()))
        }
    }
}

impl rt::Read for SharedTransport {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        self.lock().poll_read(context, buffer)
    }
}

impl rt::Write for SharedTransport {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.lock().poll_write(context, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.lock().poll_write(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_if_upgraded(context, AsyncWrite::poll_flush)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_if_upgraded(context, AsyncWrite::poll_shutdown)
    }
}
