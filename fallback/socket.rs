//! The per-descriptor state of the epoll backend: cached readiness, and the system calls that consume it.

use std::io::{self, IoSlice};
use std::mem;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::epoll::{EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendFlags, SocketFlags};
use socket2::{SockAddr, SockRef};

use crate::selector::{Buffer, DispatchStage, Event, Interest, Kind, Pipe, READ_SIZE, SocketId, Token};
use crate::sys;

#[derive(Clone, Copy, PartialEq)]
enum ConnectState {
    None,
    Pending,
    /// `connect` failed immediately, and the error has not been reported yet.
    Failed(Errno),
}

/// The state of the socket's single [`Event::Error`].
#[derive(Clone, Copy, PartialEq)]
enum ErrorPoll {
    Off,
    Waiting,
    Reported,
}

pub(super) struct EpollSocket {
    pub fd: OwnedFd,
    pub kind: Kind,
    pub token: Token,
    pub generation: u32,
    /// Receiving or accepting has been started, and not stopped.
    pub is_input_enabled: bool,
    /// The interest that is registered with epoll.
    pub registered: Interest,
    /// The directions for which the loop awaits [`Event::Ready`].
    pub polled: Interest,
    pub ready: Interest,
    /// EOF or urgent data can remain after a short read without raising a new edge, so read until `EAGAIN`.
    read_until_empty: bool,
    connect: ConnectState,
    has_failed: bool,
    error_poll: ErrorPoll,
    is_ending: bool,
    pub stage: DispatchStage,
    pub is_splicing: bool,
}

impl EpollSocket {
    pub fn new(fd: OwnedFd, kind: Kind, token: Token, generation: u32) -> Self {
        Self {
            fd,
            kind,
            token,
            generation,
            is_input_enabled: false,
            registered: if kind == Kind::Other { Interest::empty() } else { Interest::READABLE },
            polled: Interest::empty(),
            ready: Interest::empty(),
            read_until_empty: false,
            connect: ConnectState::None,
            has_failed: false,
            error_poll: ErrorPoll::Off,
            is_ending: false,
            stage: DispatchStage::Idle,
            is_splicing: false,
        }
    }

    pub fn event_data(&self, id: SocketId) -> EventData {
        EventData::new_u64(u64::from(self.generation) << 32 | u64::from(id.0))
    }

    pub fn event_flags(&self) -> EventFlags {
        let mut flags = EventFlags::ET;
        flags.set(
            EventFlags::IN | EventFlags::RDHUP | EventFlags::PRI,
            self.registered.contains(Interest::READABLE),
        );
        flags.set(EventFlags::OUT, self.registered.contains(Interest::WRITABLE));
        flags
    }

    pub fn record_event(&mut self, flags: EventFlags) {
        let failure_flags = EventFlags::HUP | EventFlags::ERR;
        let exceptional_flags = failure_flags | EventFlags::RDHUP | EventFlags::PRI;
        self.read_until_empty |= flags.intersects(exceptional_flags);
        self.is_ending |= flags.intersects(failure_flags | EventFlags::RDHUP);
        self.has_failed |= flags.contains(EventFlags::ERR);
        if flags.intersects(EventFlags::IN | exceptional_flags) {
            self.ready |= Interest::READABLE;
        }
        if flags.intersects(EventFlags::OUT | failure_flags) {
            self.ready |= Interest::WRITABLE;
        }
    }

    pub fn has_pending_event(&self) -> bool {
        self.ready.intersects(self.polled)
            || (self.is_input_enabled && self.ready.contains(Interest::READABLE))
            || self.has_pending_error()
    }

    /// Whether EOF or an error is pending. Later events, such as writability, are scheduled normally.
    pub fn is_ending(&self) -> bool {
        self.is_ending && (self.is_input_enabled || self.has_failed)
    }

    fn has_pending_error(&self) -> bool {
        self.has_failed && self.error_poll == ErrorPoll::Waiting
    }

    /// epoll always reports `EPOLLERR`, so this needs no system call.
    pub fn poll_error(&mut self) {
        if self.error_poll == ErrorPoll::Off {
            self.error_poll = ErrorPoll::Waiting;
        }
    }

    /// Starts the connect. Returns whether it is pending.
    pub fn connect(&mut self, address: &SockAddr) -> bool {
        self.polled = Interest::WRITABLE;
        self.connect =
            match SockRef::from(&self.fd).connect(address).map_err(|error| Errno::from_io_error(&error)) {
                Ok(()) | Err(Some(Errno::INPROGRESS)) => ConnectState::Pending,
                Err(errno) => ConnectState::Failed(errno.unwrap_or(Errno::IO)),
            };
        self.ready.set(Interest::WRITABLE, self.connect != ConnectState::Pending);
        self.connect == ConnectState::Pending
    }

    /// Completes the polls whose readiness has arrived.
    pub fn take_readiness(&mut self) -> Option<Event> {
        if self.has_pending_error() {
            self.error_poll = ErrorPoll::Reported;
            return Some(Event::Error);
        }
        let ready = self.ready & self.polled;
        if ready.is_empty() {
            return None;
        }
        self.polled -= ready;
        Some(match mem::replace(&mut self.connect, ConnectState::None) {
            ConnectState::None => Event::Ready(ready),
            ConnectState::Failed(errno) => Event::Connected(Err(errno.into())),
            ConnectState::Pending => Event::Connected(
                net::sockopt::socket_error(&self.fd).and_then(|result| result).map_err(io::Error::from),
            ),
        })
    }

    /// Makes one accept or one read. A successful read moves `read_buffer` into the event.
    pub fn take_input(
        &mut self,
        read_buffer: &mut Buffer,
        pipe: Option<&Pipe>,
        limit: usize,
    ) -> Option<Event> {
        let result = match self.kind {
            Kind::Listener => {
                net::accept_with(&self.fd, SocketFlags::CLOEXEC).map(|fd| Event::Accepted(Ok(fd)))
            }
            _ => match pipe
                .filter(|_| self.is_splicing)
                .and_then(|pipe| pipe.fill(self.fd.as_fd(), limit.min(READ_SIZE)))
            {
                // A short splice may mean that the pipe is full, so the socket stays marked readable.
                Some(length) => length.map(Event::Spliced),
                None => self.receive(read_buffer, limit.min(READ_SIZE)),
            },
        };
        let event = match result {
            Ok(event) => event,
            Err(Errno::INTR) => return None,
            Err(Errno::AGAIN) => {
                self.ready -= Interest::READABLE;
                return None;
            }
            Err(error) if self.kind != Kind::Listener => Event::ReceiveFailed(error.into()),
            Err(error) => Event::Accepted(Err(error.into())),
        };
        self.is_input_enabled =
            matches!(event, Event::Received(_) | Event::Spliced(_) | Event::Accepted(Ok(_)));
        Some(event)
    }

    fn receive(&mut self, read_buffer: &mut Buffer, limit: usize) -> rustix::io::Result<Event> {
        let length = sys::receive(self.fd.as_fd(), read_buffer.clear_for_read(), limit)?;
        if length == 0 {
            return Ok(Event::Eof);
        }
        // A Unix read also stops short at a message that carries descriptors or credentials.
        if length < limit && !self.read_until_empty && self.kind == Kind::TcpStream {
            self.ready -= Interest::READABLE;
        }
        Ok(Event::Received(mem::take(read_buffer)))
    }

    pub fn send(&self, slices: &[IoSlice<'_>]) -> rustix::io::Result<usize> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let sent = rustix::io::retry_on_intr(|| match slices {
            [slice] => net::send(&self.fd, slice, flags),
            _ => net::sendmsg(&self.fd, slices, &mut SendAncillaryBuffer::default(), flags),
        });
        if sent == Err(Errno::AGAIN) { Ok(0) } else { sent }
    }
}
