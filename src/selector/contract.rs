//! The interface between the loop and a backend. It is completion-based; the epoll backend emulates that.
//!
//! 1. A selector owns a descriptor from [`Selector::add`] on, and reports no event for it after
//!    [`Selector::close`] or [`Selector::close_listener`].
//! 2. Accepting and receiving are multishot. They end with an error or, for receiving, with [`Event::Eof`].
//!    Completions already in flight may follow [`Selector::stop`].
//! 3. Sends never block, so the kernel references the caller's memory only during the call.
//! 4. A selector reports which sockets are ready, and the loop decides when to dispatch each. A dispatch is
//!    one run of [`Selector::next_completion`] calls. A socket that awaits dispatch buffers a bounded amount
//!    of input, and does not block the events of other sockets.
//! 5. A selector runs no user code.

use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use socket2::{SockAddr, SockRef};

use super::buffer::Buffer;
use super::pipe::Pipe;
use crate::clock::Time;

/// The initial capacity of a per-socket table. The allocator serves a block this large with `mmap`, so pages
/// become resident only when used, and growth leaves no smaller freed blocks on the heap.
pub(crate) const INITIAL_SOCKETS: usize = 16_384;

/// The index of a descriptor in a selector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SocketId(pub u32);

impl SocketId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The recipient of a descriptor's completions: a slot in one of the loop's tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Connection(u32),
    /// A listener, a connect attempt or a watch.
    Source(u32),
}

impl Token {
    /// For a descriptor whose token is set before the next select.
    pub const UNSET: Self = Self::Source(u32::MAX);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    TcpStream,
    UnixStream,
    /// It must be non-blocking.
    Listener,
    /// Only polled for readiness.
    Other,
}

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Local,
    Peer,
}

bitflags::bitflags! {
    /// The directions in which a descriptor is watched, or is ready.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Interest: u8 {
        /// A read would not block: there is data, end of file or an error.
        const READABLE = 1;
        /// A write would not block: the socket send buffer has space, or there is an error.
        const WRITABLE = 2;
    }
}

/// What the caller of [`Selector::poll`] knows about the descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Readiness {
    /// An operation has returned `EAGAIN` since the last select, so waiting for the next edge is enough.
    Exhausted,
    Unknown,
}

#[derive(Debug)]
pub(crate) enum Event {
    Accepted(io::Result<OwnedFd>),
    Connected(io::Result<()>),
    Received(Buffer),
    /// This many bytes are in the pipe of [`Selector::splice_to`].
    Spliced(usize),
    Eof,
    ReceiveFailed(io::Error),
    Ready(Interest),
    /// The socket has an error. Bytes received before the error may still be reported.
    Error,
}

/// A socket that may have completions.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Due {
    pub socket: SocketId,
    pub token: Token,
    /// EOF or an error is known to be pending.
    pub is_ending: bool,
}

/// A socket's position in the dispatch cycle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum DispatchStage {
    #[default]
    Idle,
    Ready,
    /// [`Selector::next_due`] has returned it, and its dispatch has not ended.
    Scheduled,
}

/// One socket's entry in a batch of sends.
#[derive(Debug)]
pub(crate) struct Outgoing {
    pub socket: SocketId,
    /// Which of the batch's slices to send.
    pub slices: Range<usize>,
    /// Set by the selector: the bytes that the kernel accepted, or zero if the socket send buffer is full.
    pub sent: rustix::io::Result<usize>,
}

pub(crate) trait Selector {
    /// Called once, on the loop's thread, before any other method.
    fn start(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn add(&mut self, fd: OwnedFd, kind: Kind, token: Token) -> io::Result<SocketId>;

    /// All events carry `token` from now on, also those that are already queued.
    fn set_token(&mut self, socket: SocketId, token: Token);

    /// The descriptor of `socket`. It fails for a simulated socket.
    fn fd(&self, socket: SocketId) -> io::Result<BorrowedFd<'_>>;

    fn address(&self, socket: SocketId, end: End) -> io::Result<SockAddr> {
        let fd = self.fd(socket)?;
        match end {
            End::Local => SockRef::from(&fd).local_addr(),
            End::Peer => SockRef::from(&fd).peer_addr().or_else(|_| crate::sys::get_last_peer_addr(fd)),
        }
    }

    /// Starts receiving. Does nothing if the socket is already receiving.
    fn start_recv(&mut self, socket: SocketId);

    /// Allows large reads of a non-blocking socket to be spliced into `pipe`, which all sockets share.
    fn splice_to(&mut self, _socket: SocketId, _pipe: Option<&Arc<Pipe>>) {}

    /// Starts accepting, unless it has already started. The next client is accepted only when the loop
    /// requests the completion after the previous client. After an error it must be called again.
    fn start_accept(&mut self, socket: SocketId);

    /// Stops receiving or accepting. At most one more client is reported.
    fn stop(&mut self, socket: SocketId);

    /// Starts a connect, which reports one [`Event::Connected`].
    fn connect(&mut self, socket: SocketId, address: &SockAddr);

    /// Reports one [`Event::Ready`] for each direction in `interest`, as soon as it is ready.
    fn poll(&mut self, socket: SocketId, interest: Interest, readiness: Readiness);

    /// Reports [`Event::Error`] if the connection fails, whether or not it is receiving, and at most once per
    /// socket. A receive or a send that gets the error first may report it instead.
    fn poll_error(&mut self, socket: SocketId);

    /// The socket's error, unless a receive or a send has consumed it.
    fn take_error(&mut self, socket: SocketId) -> Option<io::Error> {
        self.fd(socket).and_then(|fd| SockRef::from(&fd).take_error()).unwrap_or_else(Some)
    }

    /// Sends as much as each socket send buffer accepts, and sets each entry's `sent`.
    fn send(&mut self, slices: &[IoSlice<'_>], batch: &mut [Outgoing]);

    /// Sends FIN. This is a plain system call because io_uring would start a worker thread for it.
    fn shutdown_write(&mut self, socket: SocketId) -> io::Result<()> {
        Ok(rustix::net::shutdown(self.fd(socket)?, rustix::net::Shutdown::Write)?)
    }

    /// Bytes received and not yet reported. It costs one system call.
    fn unread(&mut self, socket: SocketId) -> usize;

    /// Bytes in the socket send buffer. The count falls as the peer acknowledges them.
    fn send_queue(&self, socket: SocketId) -> usize {
        self.fd(socket).and_then(crate::sys::send_queue).unwrap_or(0)
    }

    /// Bytes sent that the peer has not acknowledged. Zero once the connection has failed, and on a Unix
    /// socket, where a send puts the bytes directly in the peer's receive queue.
    fn unacknowledged(&self, socket: SocketId) -> usize {
        let bytes = self.send_queue(socket);
        // After a reset `SIOCOUTQ` keeps its value, but `getpeername` fails.
        let peer = || self.fd(socket).and_then(|fd| SockRef::from(&fd).peer_addr());
        if bytes > 0 && peer().is_ok_and(|peer| !peer.is_unix()) { bytes } else { 0 }
    }

    /// Bytes sent that the peer cannot have read, if the connection has failed. FIN counts as one byte.
    ///
    /// A reset acknowledges nothing, so transmitted bytes may have been read. They count only if `has_eof`:
    /// the peer's FIN acknowledges all that it has read.
    fn lost_in_reset(&self, socket: SocketId, has_eof: bool) -> usize {
        let untransmitted = || self.fd(socket).and_then(crate::sys::untransmitted_len).unwrap_or(0);
        let bytes = if has_eof { self.send_queue(socket) } else { untransmitted() };
        let is_dead = || self.fd(socket).is_ok_and(|fd| SockRef::from(&fd).peer_addr().is_err());
        if bytes > 0 && is_dead() { bytes } else { 0 }
    }

    /// Sets `SO_LINGER` to zero, so that the close sends RST.
    fn reset_on_close(&mut self, socket: SocketId) {
        // This fails only if the connection has already failed, and then no RST is needed.
        let _ = self.fd(socket).and_then(|fd| SockRef::from(&fd).set_linger(Some(Duration::ZERO)));
    }

    /// Closes any descriptor but a listener: a connection within one turn, and [`Kind::Other`] immediately.
    fn close(&mut self, socket: SocketId);

    /// Closes a listener, whose port is free on return. Returns the clients that were accepted and not
    /// reported, followed by up to `backlog_limit` from the listen backlog.
    fn close_listener(&mut self, socket: SocketId, backlog_limit: usize) -> Vec<OwnedFd>;

    /// Waits for completions, the eventfd or `deadline`, and may return early. With [`Time::ZERO`] it does
    /// not block. Returns whether any socket is in [`DispatchStage::Ready`].
    fn select(&mut self, deadline: Time) -> io::Result<bool>;

    /// A descriptor on which the thread can sleep outside [`Self::select`]. The caller must register it
    /// edge-triggered, and never read it.
    fn wake_fd(&mut self) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Called when [`Self::wake_fd`] has become readable.
    fn on_wake_fd_ready(&mut self) {}

    /// Prepares a sleep on [`Self::wake_fd`], which becomes readable no later than `deadline`. Returns false
    /// if the caller must select instead.
    fn prepare_sleep(&mut self, _deadline: Time) -> io::Result<bool> {
        Ok(false)
    }

    /// Dequeues a ready socket. It is not returned again until its dispatch has ended.
    fn next_due(&mut self) -> Option<Due>;

    /// Hints that `socket` is dispatched next, with `limit`. Its read may then be batched into the system
    /// call of a send.
    fn hint_next_read(&mut self, _socket: SocketId, _limit: usize) {}

    /// The next completion of a scheduled socket. A read made by this call takes at most `limit` bytes.
    /// `None` ends the dispatch: after one such read, or when `limit` is zero.
    fn next_completion(&mut self, socket: SocketId, limit: usize) -> Option<(Token, Event)>;

    fn recycle(&mut self, buffer: Buffer);

    /// Releases the pages of the receive buffers that have not been used since the last call. Returns the
    /// number of bytes released.
    fn trim(&mut self) -> usize {
        0
    }
}

/// Accepts from the listen backlog of `listener`, until it is empty or an accept fails.
pub(crate) fn accept_backlog(listener: BorrowedFd<'_>) -> impl Iterator<Item = OwnedFd> {
    // Poll first, so that a ring's listener gets no `accept4` call when its backlog is empty.
    let has_client =
        move || poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
    std::iter::from_fn(move || has_client().then(|| accept_with(listener, SocketFlags::CLOEXEC)))
        .filter(|client| !matches!(client, Err(Errno::CONNABORTED | Errno::INTR)))
        .map_while(Result::ok)
}
