//! The epoll selector. It converts readiness into completions, making each system call on demand.
//!
//! 1. Registrations are edge-triggered. `EpollSocket::ready` stores an edge until a call exhausts it.
//! 2. A socket with a pending event is in `ready_queue` or is scheduled. When its dispatch ends, it is queued
//!    again if it may have more events.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use slab::Slab;
use socket2::SockAddr;

use super::socket::EpollSocket;
use crate::clock::Time;
use crate::selector::{
    Buffer, Context, DispatchStage, Due, Event, INITIAL_SOCKETS, Interest, Kind, Outgoing, Pipe, Readiness,
    Selector, SocketId, TimerFd, Token, accept_backlog,
};

const EVENTS_PER_WAIT: usize = 256;
/// epoll reports events in arrival order, so a select drains a burst to reach the events queued after it.
const WAITS_PER_SELECT: usize = 8;

/// Event data of the descriptors that are not sockets. No slot has such an index.
const EVENTFD: u64 = u64::MAX;
const TIMERFD: u64 = u64::MAX - 1;

pub(crate) struct Epoll {
    epoll: OwnedFd,
    context: Context,
    timerfd: TimerFd,
    sockets: Slab<EpollSocket>,
    /// Distinguishes successive sockets in one slot: a registration outlives `close` while a duplicate is
    /// open.
    generation: u32,
    /// May contain the ids of closed sockets.
    ready_queue: VecDeque<SocketId>,
    read_buffer: Buffer,
    pipe: Option<Arc<Pipe>>,
    /// The last wait filled its event buffer, or the wake descriptor has been readable since.
    may_have_events: bool,
}

impl Epoll {
    pub fn new(context: Context) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timerfd = TimerFd::new(context.clock.clone(), context.counters.clone())?;
        for (fd, data) in [(context.eventfd.as_fd(), EVENTFD), (timerfd.as_fd(), TIMERFD)] {
            epoll::add(&epoll, fd, EventData::new_u64(data), EventFlags::IN | EventFlags::ET)?;
        }
        Ok(Self {
            epoll,
            context,
            timerfd,
            sockets: Slab::with_capacity(INITIAL_SOCKETS),
            generation: 0,
            ready_queue: VecDeque::new(),
            read_buffer: Buffer::direct(),
            pipe: None,
            may_have_events: false,
        })
    }

    fn enqueue_if_ready(&mut self, id: SocketId) {
        let socket = &mut self.sockets[id.index()];
        if socket.stage == DispatchStage::Idle && socket.has_pending_event() {
            socket.stage = DispatchStage::Ready;
            self.ready_queue.push_back(id);
        }
    }

    /// Returns whether there may be more events.
    fn wait(&mut self, may_block: bool) -> io::Result<bool> {
        let mut events = [mem::MaybeUninit::<epoll::Event>::uninit(); EVENTS_PER_WAIT];
        self.context.counters.system_calls.add(1);
        match epoll::wait(&self.epoll, &mut events, (!may_block).then_some(&Timespec::default())) {
            Ok((events, _)) => {
                for event in &*events {
                    self.record_event(event.data.u64(), event.flags);
                }
                self.may_have_events = events.len() == EVENTS_PER_WAIT;
                Ok(self.may_have_events)
            }
            Err(Errno::INTR) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// `EPOLL_CTL_MOD` also makes epoll report the current readiness.
    fn reregister(&mut self, id: SocketId, interest: Interest) {
        let socket = &mut self.sockets[id.index()];
        socket.registered = interest;
        self.context.counters.system_calls.add(1);
        if epoll::modify(&self.epoll, &socket.fd, socket.event_data(id), socket.event_flags()).is_err() {
            // epoll rejects files that never block, and those are always ready.
            socket.ready = Interest::all();
        }
    }

    fn record_event(&mut self, data: u64, flags: EventFlags) {
        if data == TIMERFD {
            return self.timerfd.on_expired();
        }
        let id = SocketId(data as u32);
        let Some(socket) =
            self.sockets.get_mut(id.index()).filter(|socket| socket.event_data(id).u64() == data)
        else {
            return;
        };
        socket.record_event(flags);
        // Drop unneeded write interest: a Unix socket reports `EPOLLOUT` each time its peer reads.
        if flags.contains(EventFlags::OUT) && !socket.polled.contains(Interest::WRITABLE) {
            let interest = socket.registered - Interest::WRITABLE;
            self.reregister(id, interest);
        }
        self.enqueue_if_ready(id);
    }
}

impl Selector for Epoll {
    fn add(&mut self, fd: OwnedFd, kind: Kind, token: Token) -> io::Result<SocketId> {
        self.generation = self.generation.wrapping_add(1);
        let id = SocketId(self.sockets.vacant_key() as u32);
        let socket = EpollSocket::new(fd, kind, token, self.generation);
        self.context.counters.system_calls.add(1);
        match epoll::add(&self.epoll, &socket.fd, socket.event_data(id), socket.event_flags()) {
            Ok(()) => {}
            Err(Errno::PERM) if kind == Kind::Other => {}
            Err(error) => return Err(error.into()),
        }
        self.sockets.insert(socket);
        Ok(id)
    }

    fn fd(&self, id: SocketId) -> io::Result<BorrowedFd<'_>> {
        Ok(self.sockets[id.index()].fd.as_fd())
    }

    fn set_token(&mut self, id: SocketId, token: Token) {
        self.sockets[id.index()].token = token;
    }

    fn start_recv(&mut self, id: SocketId) {
        self.sockets[id.index()].is_input_enabled = true;
        self.enqueue_if_ready(id);
    }

    fn splice_to(&mut self, id: SocketId, pipe: Option<&Arc<Pipe>>) {
        self.sockets[id.index()].is_splicing = pipe.is_some();
        self.pipe = self.pipe.take().or_else(|| pipe.cloned());
    }

    fn start_accept(&mut self, id: SocketId) {
        self.start_recv(id);
    }

    fn stop(&mut self, id: SocketId) {
        self.sockets[id.index()].is_input_enabled = false;
    }

    fn connect(&mut self, id: SocketId, address: &SockAddr) {
        self.context.counters.system_calls.add(1);
        if self.sockets[id.index()].connect(address) {
            self.reregister(id, Interest::all());
        }
        self.enqueue_if_ready(id);
    }

    fn poll(&mut self, id: SocketId, interest: Interest, readiness: Readiness) {
        let socket = &mut self.sockets[id.index()];
        socket.polled |= interest;
        socket.ready -= interest;
        if readiness == Readiness::Unknown || !socket.registered.contains(interest) {
            let interest = socket.registered | interest;
            self.reregister(id, interest);
            self.enqueue_if_ready(id);
        }
    }

    fn poll_error(&mut self, id: SocketId) {
        self.sockets[id.index()].poll_error();
        self.enqueue_if_ready(id);
    }

    fn unread(&mut self, id: SocketId) -> usize {
        rustix::io::ioctl_fionread(&self.sockets[id.index()].fd).unwrap_or(0) as usize
    }

    fn send(&mut self, slices: &[IoSlice<'_>], batch: &mut [Outgoing]) {
        self.context.counters.system_calls.add(batch.len());
        for outgoing in batch {
            outgoing.sent = self.sockets[outgoing.socket.index()].send(&slices[outgoing.slices.clone()]);
        }
    }

    fn close(&mut self, id: SocketId) {
        let socket = self.sockets.remove(id.index());
        self.context.counters.system_calls.add(1);
        // These descriptors often have duplicates, which would keep the registration active after the close.
        if matches!(socket.kind, Kind::Listener | Kind::Other) {
            self.context.counters.system_calls.add(1);
            let _ = epoll::delete(&self.epoll, &socket.fd);
        }
    }

    fn close_listener(&mut self, id: SocketId, backlog_limit: usize) -> Vec<OwnedFd> {
        let clients = accept_backlog(self.sockets[id.index()].fd.as_fd()).take(backlog_limit).collect();
        self.close(id);
        clients
    }

    fn select(&mut self, deadline: Time) -> io::Result<bool> {
        let may_block =
            self.ready_queue.is_empty() && deadline != Time::ZERO && self.timerfd.set(deadline)?;
        if may_block || !self.sockets.is_empty() || self.may_have_events {
            for wait in 0..WAITS_PER_SELECT {
                if !self.wait(may_block && wait == 0)? {
                    break;
                }
            }
        }
        Ok(!self.ready_queue.is_empty())
    }

    fn wake_fd(&mut self) -> io::Result<OwnedFd> {
        self.epoll.try_clone()
    }

    fn on_wake_fd_ready(&mut self) {
        self.may_have_events = true;
    }

    fn prepare_sleep(&mut self, deadline: Time) -> io::Result<bool> {
        if self.may_have_events && self.ready_queue.is_empty() {
            self.select(Time::ZERO)?;
        }
        Ok(self.ready_queue.is_empty() && !self.may_have_events && self.timerfd.set_after_expiry(deadline)?)
    }

    fn next_due(&mut self) -> Option<Due> {
        loop {
            let id = self.ready_queue.pop_front()?;
            if let Some(socket) =
                self.sockets.get_mut(id.index()).filter(|socket| socket.stage == DispatchStage::Ready)
            {
                socket.stage = DispatchStage::Scheduled;
                return Some(Due { socket: id, token: socket.token, is_ending: socket.is_ending() });
            }
        }
    }

    fn next_completion(&mut self, id: SocketId, limit: usize) -> Option<(Token, Event)> {
        let socket =
            self.sockets.get_mut(id.index()).filter(|socket| socket.stage == DispatchStage::Scheduled)?;
        let mut event = None;
        if limit > 0 && socket.has_pending_event() {
            event = socket.take_readiness().or_else(|| {
                self.context.counters.system_calls.add(1);
                socket.take_input(&mut self.read_buffer, self.pipe.as_deref(), limit)
            });
        }
        let token = socket.token;
        // The dispatch continues after a readiness or error event, and after an accepted client.
        if !matches!(event, Some(Event::Ready(_) | Event::Error | Event::Accepted(Ok(_)))) {
            socket.stage = DispatchStage::Idle;
            self.enqueue_if_ready(id);
        }
        Some((token, event?))
    }

    fn recycle(&mut self, buffer: Buffer) {
        self.read_buffer = buffer;
    }
}
