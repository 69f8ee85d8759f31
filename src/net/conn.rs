//! The connection API for handlers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use socket2::{SockRef, Socket};

use super::conn_mut::ConnMut;
use super::endpoint::sealed::FromSockAddr;
use super::id::ConnId;
use super::table::Table;
use crate::error::Error;
use crate::selector::End;
use crate::stream::{CloseReason, Connection, Message, Options, PauseReasons, SearchProgress};

impl ConnId {
    /// Calls `action` with the connection, from any handler or task of its loop.
    ///
    /// Returns `None`, without calling `action`, if it has closed or belongs to another loop. If
    /// `action` panics, the connection is reset.
    #[inline]
    pub fn with<T>(self, action: impl FnOnce(&mut Conn<'_>) -> T) -> Option<T> {
        let table = Table::current()?;
        table.get(self, |state| !state.has_notified_close())?.then(|| {
            let guard = FailOnDrop(&table, self);
            let result = action(&mut Conn::new(&table, self));
            std::mem::forget(guard);
            result
        })
    }

    /// [`Conn::write`] by id. Returns false if the connection is not found or is closed for writing.
    #[inline]
    pub fn write(self, data: &[u8]) -> bool {
        self.with(|conn| conn.write(data)) == Some(true)
    }
}

struct FailOnDrop<'a>(&'a Table, ConnId);

impl Drop for FailOnDrop<'_> {
    fn drop(&mut self) {
        self.0.with(self.1, |conn| conn.state.fail(CloseReason::Panic));
    }
}

/// A parser's position in the input of the current `on_data` call.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    /// The addresses of the first unparsed byte and of the end of the input.
    start: usize,
    end: usize,
    pub searched: SearchProgress,
    /// The number of bytes from `start` that the parser needs to make progress.
    pub need: usize,
}

impl Cursor {
    #[inline]
    pub fn new(rest: &[u8], searched: SearchProgress) -> Self {
        let range = rest.as_ptr_range();
        Self { start: range.start.addr(), end: range.end.addr(), searched, need: 0 }
    }

    /// The cursor at `rest`, or `None` unless `rest` is a suffix of the unparsed input.
    #[inline]
    pub fn at(self, rest: &[u8]) -> Option<Self> {
        let moved = Self::new(rest, SearchProgress::default());
        (moved.end == self.end && moved.start >= self.start).then_some(if moved.start == self.start {
            self
        } else {
            moved
        })
    }
}

/// A view of one connection, borrowed for the duration of a callback. No method blocks.
///
/// It also implements [`io::Write`], so `write!` and serialisers encode directly into its send queue.
pub struct Conn<'a> {
    pub(super) table: &'a Table,
    pub(super) id: ConnId,
    pub(crate) cursor: Cursor,
    /// This view was passed to `on_eof`.
    pub(super) is_at_eof: bool,
    /// The default `on_message` has run.
    pub(super) wants_bytes: bool,
}

impl<'a> Conn<'a> {
    #[inline]
    pub(super) fn new(table: &'a Table, id: ConnId) -> Self {
        Self { table, id, cursor: Cursor::default(), is_at_eof: false, wants_bytes: false }
    }

    /// `change` must not run user code.
    #[inline]
    pub(crate) fn with<T>(&self, change: impl FnOnce(&mut ConnMut<'_>) -> T) -> T {
        self.table.with(self.id, change).expect("a connection outlives its views")
    }

    #[inline]
    pub(crate) fn get<T>(&self, read: impl FnOnce(&Connection) -> T) -> T {
        self.table.get(self.id, read).expect("a connection outlives its views")
    }

    /// Returns the parser's saved state, which is valid only if `unconsumed` begins at `cursor.start`.
    #[inline]
    pub(super) fn end_offer(&mut self, unconsumed: &[u8]) -> SearchProgress {
        if self.cursor.start != unconsumed.as_ptr().addr() {
            return SearchProgress::default();
        }
        if self.cursor.need > 0 {
            self.need(self.cursor.need);
        }
        self.cursor.searched
    }

    /// The id by which other handlers and tasks of this loop can reach the connection.
    pub fn id(&self) -> ConnId {
        self.id
    }

    /// Sends all of `data`, after everything written before. Small writes of one turn are merged into one
    /// send, and bytes that the kernel does not accept yet stay in the *send queue*.
    ///
    /// Returns false if the connection is closed for writing, or is closed by this write for exceeding
    /// [`Options::max_output`].
    #[inline]
    pub fn write(&mut self, data: &[u8]) -> bool {
        self.table.try_merge(self.id, data) || self.with(|conn| conn.write(data))
    }

    /// Like [`write`](Self::write), but keeps a reference to a large `data` instead of a copy.
    pub fn write_shared(&mut self, data: Bytes) -> bool {
        self.with(|conn| conn.write_shared(data))
    }

    /// Like [`write`](Self::write), but a message-oriented layer, such as WebSocket, sends it as one message
    /// of its kind. Without such a layer only its bytes are sent.
    #[inline]
    pub fn write_message<'m>(&mut self, message: impl Into<Message<'m>>) -> bool {
        let message = message.into();
        self.with(|conn| conn.write_message(message))
    }

    /// Sends as much as the socket send buffer accepts now, instead of at the end of the turn.
    pub fn flush(&mut self) {
        self.with(|conn| conn.flush());
    }

    /// The length of the send queue: bytes written that the kernel has not accepted yet.
    pub fn backlog(&self) -> usize {
        self.get(Connection::send_queue_len)
    }

    /// Whether writes are accepted and the send queue is within the [water marks](Options::water_marks).
    pub fn is_writable(&self) -> bool {
        self.get(|state| state.accepts_writes() && !state.is_full())
    }

    /// Whether the connection has not begun to close. A [drain](Self::drain) counts only once it has stopped
    /// reading.
    pub fn is_open(&self) -> bool {
        self.get(Connection::is_in_service)
    }

    /// Stops `on_data` and `on_eof` until [`resume_reading`](Self::resume_reading). Nothing is lost, and flow
    /// control slows the peer.
    pub fn pause_reading(&mut self) {
        self.with(|conn| conn.state.set_paused(PauseReasons::HANDLER, true));
    }

    /// Ends a pause. Input that was left unconsumed is delivered again.
    pub fn resume_reading(&mut self) {
        self.with(|conn| conn.state.set_paused(PauseReasons::HANDLER, false));
    }

    /// Whether reading is paused: by `pause_reading`, by a guard, by the send queue of this connection or of
    /// the [linked](Self::link) one, or because the rest of the input is for a new layer or handler.
    ///
    /// A handler that answers many requests in one call should return when this becomes true.
    pub fn is_paused(&self) -> bool {
        self.get(Connection::is_paused)
    }

    /// Delays the next `on_data` until at least `bytes` are unconsumed, so that a large frame is parsed only
    /// once. They count from the end of what this call consumes. More than [`Options::max_input`] closes the
    /// connection.
    pub fn need(&mut self, bytes: usize) {
        self.with(|conn| conn.state.set_min_input_len(bytes));
    }

    /// Makes each of the two connections pause while the other is not writable, for backpressure in a proxy.
    /// Neither then pauses for its own send queue. The link ends when either closes, and replaces any earlier
    /// link of both.
    ///
    /// Returns false if either has closed, or `other` belongs to another loop.
    pub fn link(&mut self, other: ConnId) -> bool {
        if [self.id, other].iter().any(|id| id.with(|_| ()).is_none()) {
            return false;
        }
        for id in [self.id, other] {
            let previous = self.table.with(id, |conn| conn.set_partner(None)).flatten();
            previous.and_then(|previous| self.table.with(previous, |conn| conn.set_partner(None)));
        }
        self.table.with(other, |conn| conn.set_partner(Some(self.id)));
        self.with(|conn| conn.set_partner(Some(other)));
        true
    }

    /// Sends the send queue and then EOF, and keeps reading. The connection closes by itself once the peer
    /// has finished too.
    ///
    /// Returns false if it was already closed for writing.
    pub fn shutdown_write(&mut self) -> bool {
        self.with(|conn| conn.state.shutdown_write())
    }

    /// Stops reading, waits for [deferred replies](Self::defer), and then [closes](Self::close).
    pub fn finish(&mut self) {
        self.with(|conn| conn.state.finish());
    }

    /// Sends the send queue and then EOF, and discards input, so that a reset cannot destroy the reply. A
    /// connect that has nothing to send is cancelled.
    pub fn close(&mut self) {
        self.with(|conn| conn.state.close());
    }

    /// [Closes](Self::close) with the reason [`CloseReason::Protocol`].
    pub fn close_with_error(&mut self, error: impl Into<Box<dyn std::error::Error + Send + Sync>>) {
        // Checked first, so that the user's error is not dropped under a borrow.
        if self.get(|state| !state.is_closing() && state.reason().is_none()) {
            let reason = CloseReason::Protocol(error.into());
            self.with(|conn| conn.state.close_with(reason));
        }
        self.close();
    }

    /// Drops the send queue and resets the connection.
    pub fn abort(&mut self) {
        self.with(|conn| conn.abort(CloseReason::Aborted));
    }

    /// [Aborts](Self::abort) with the reason [`CloseReason::Protocol`].
    pub fn abort_with_error(&mut self, error: impl Into<Box<dyn std::error::Error + Send + Sync>>) {
        let reason = CloseReason::from_error(error.into());
        self.with(|conn| conn.abort(reason));
    }

    /// The options in effect, excluding listener-only ones.
    pub fn options(&self) -> Options {
        self.get(|state| state.options().to_connection_options())
    }

    /// Changes this connection's water marks, limits, timeouts and socket options. Its idle timers restart.
    ///
    /// # Errors
    /// If the options contradict each other, or change what only a listener or a connect can use, such
    /// as TLS or `max_connections`. Also if the socket refuses one.
    pub fn set_options(&mut self, options: Options) -> Result<(), Error> {
        let current = self.get(|state| state.options().clone());
        let options = options.validate_update(&current, !self.get(Connection::has_socket))?;
        let hook = options
            .socket_hook
            .as_ref()
            .filter(|new| !current.socket_hook.as_ref().is_some_and(|old| Arc::ptr_eq(old, new)));
        if hook.is_some() || options.nodelay != current.nodelay {
            let set = |socket: &Socket| {
                // `TCP_NODELAY` does not apply to a Unix socket.
                if !socket.local_addr()?.is_unix() {
                    socket.set_tcp_nodelay(options.nodelay)?;
                }
                Ok(hook.map_or(Ok(()), |hook| hook(socket)))
            };
            let result = match self.with_socket(set) {
                // A test loop has no sockets.
                Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(()),
                result => result.and_then(|hook_result| hook_result),
            };
            result.map_err(|error| Error::io("set the socket's options", error))?;
        }
        self.with(|conn| conn.state.set_options(options));
        Ok(())
    }

    /// The other end's address, or the one that a layer has set, as the PROXY protocol does.
    ///
    /// # Errors
    /// If this is a Unix socket, or the connect has not finished.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.address(End::Peer)
    }

    /// This end's address.
    ///
    /// # Errors
    /// If this is a Unix socket, or the connect has not finished.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.address(End::Local)
    }

    fn address(&self, end: End) -> io::Result<SocketAddr> {
        if let Some(addresses) = self.get(Connection::addresses) {
            return Ok(match end {
                End::Peer => addresses.peer,
                End::Local => addresses.local,
            });
        }
        SocketAddr::from_sock_addr(
            &self.with(|conn| conn.inspect_socket(|selector, socket| selector.address(socket, end)))?,
        )
    }

    /// The process at the other end of a Unix socket.
    ///
    /// # Errors
    /// If the socket is not a Unix socket, or the connect has not finished.
    pub fn peer_credentials(&self) -> io::Result<crate::sys::UnixCredentials> {
        self.with(|conn| {
            conn.inspect_socket(|selector, socket| crate::sys::peer_credentials(selector.fd(socket)?))
        })
    }

    /// Reads or sets any socket option. Reading or writing through the socket corrupts the stream.
    ///
    /// # Errors
    /// If the connect has not finished, or `action` fails.
    pub fn with_socket<T>(&self, action: impl FnOnce(&Socket) -> io::Result<T>) -> io::Result<T> {
        // A duplicate, because `action` is user code and may not run under a borrow.
        action(&self.with(|conn| {
            conn.inspect_socket(|selector, socket| SockRef::from(&selector.fd(socket)?).try_clone())
        })?)
    }
}

impl io::Write for Conn<'_> {
    #[inline]
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if Conn::write(self, data) { Ok(data.len()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Conn::flush(self);
        Ok(())
    }
}

impl fmt::Debug for Conn<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conn").field("id", &self.id).field("backlog", &self.backlog()).finish_non_exhaustive()
    }
}
