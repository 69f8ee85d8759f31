//! An epoll set that mirrors the ring's sockets, for a thread that has to sleep outside the ring.
//!
//! The ring cannot end such a sleep promptly: Linux 7.3 signals the ring's descriptor, and an eventfd
//! registered with it, only after an RCU grace period, which takes 10 to 30 ms. So epoll watches the sockets
//! directly. That adds a cost to each event, so a socket is registered only before a sleep, and is
//! deregistered if the loop stays awake.
//!
//! 1. During a sleep, each socket is registered for every direction in which it has a request.
//! 2. The kernel notifies epoll before the ring, under the lock of the socket's wait queue. Once that lock
//!    has been acquired after epoll's event, the ring's task work is queued.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use slab::Slab;

use super::request::Op;
use super::socket::RingSocket;
use crate::counters::Counters;
use crate::selector::{Kind, SocketId};

const EVENTS_PER_WAIT: usize = 64;

/// Limits the `epoll_ctl` calls of one `prepare_sleep`, so that thousands of new sockets do not delay I/O.
const CHANGES_PER_CALL: usize = 32;

/// A socket is deregistered after this many completions with no sleep between them.
const MAX_COMPLETIONS_WITHOUT_SLEEP: u8 = 64;

const WRITE_OPS: Op = Op::POLL_WRITABLE.union(Op::POLL_WRITABLE_MULTI).union(Op::CONNECT);

#[derive(Clone, Copy, Default)]
struct MirrorEntry {
    is_registered: bool,
    has_write_interest: bool,
    is_dirty: bool,
    /// The socket's completions during `sleep_epoch`.
    completion_count: u8,
    sleep_epoch: u16,
}

pub(super) struct EpollMirror {
    epoll: OwnedFd,
    counters: Arc<Counters>,
    /// Indexed by `SocketId`.
    entries: Vec<MirrorEntry>,
    dirty: Vec<SocketId>,
    sleep_epoch: u16,
    may_have_events: bool,
}

impl EpollMirror {
    /// Also returns the descriptor to sleep on.
    pub fn new(
        sockets: &Slab<RingSocket>,
        timerfd: BorrowedFd<'_>,
        counters: Arc<Counters>,
    ) -> io::Result<(Self, OwnedFd)> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        // No socket has the index `u32::MAX`.
        epoll::add(&epoll, timerfd, EventData::new_u64(u32::MAX.into()), EventFlags::IN | EventFlags::ET)?;
        let wake_fd = epoll.try_clone()?;
        let mut mirror = Self {
            epoll,
            counters,
            entries: Vec::new(),
            dirty: Vec::new(),
            sleep_epoch: 0,
            may_have_events: false,
        };
        for (index, _) in sockets {
            mirror.mark_dirty(SocketId(index as u32));
        }
        Ok((mirror, wake_fd))
    }

    /// Called when the socket is new, or may have started to poll for writability.
    pub fn mark_dirty(&mut self, id: SocketId) {
        if self.entries.len() <= id.index() {
            self.entries.resize(id.index() + 1, MirrorEntry::default());
        }
        if !std::mem::replace(&mut self.entries[id.index()].is_dirty, true) {
            self.dirty.push(id);
        }
    }

    #[inline]
    pub fn on_completion(&mut self, id: SocketId, socket: &RingSocket) {
        let entry = &mut self.entries[id.index()];
        if entry.is_registered {
            let has_slept = std::mem::replace(&mut entry.sleep_epoch, self.sleep_epoch) != self.sleep_epoch;
            entry.completion_count = if has_slept { 1 } else { entry.completion_count + 1 };
            if entry.completion_count == MAX_COMPLETIONS_WITHOUT_SLEEP {
                entry.is_registered = false;
                entry.completion_count = 0;
                self.deregister(socket);
                self.mark_dirty(id);
            }
        }
    }

    fn deregister(&self, socket: &RingSocket) {
        self.counters.system_calls.add(1);
        let _ = epoll::delete(&self.epoll, socket.fd());
    }

    pub fn on_closing(&mut self, id: SocketId, socket: &RingSocket) {
        let was_registered = std::mem::take(&mut self.entries[id.index()].is_registered);
        // These descriptors often have duplicates, which would keep the registration active after the close.
        if was_registered && matches!(socket.kind(), Kind::Listener | Kind::Other) {
            self.deregister(socket);
        }
    }

    pub fn on_ready(&mut self) {
        self.may_have_events = true;
    }

    /// Establishes (1), and (2) for the events that epoll has reported. Returns false if dirty sockets or
    /// events may remain.
    pub fn prepare_sleep(&mut self, sockets: &Slab<RingSocket>) -> io::Result<bool> {
        self.sleep_epoch = self.sleep_epoch.wrapping_add(1);
        for _ in 0..CHANGES_PER_CALL {
            let Some(&id) = self.dirty.last() else { break };
            if let Some(socket) = sockets.get(id.index()) {
                self.register(id, socket)?;
            }
            self.entries[id.index()].is_dirty = false;
            self.dirty.pop();
        }
        if !self.dirty.is_empty() || !self.may_have_events {
            return Ok(self.dirty.is_empty());
        }
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_WAIT];
        self.counters.system_calls.add(1);
        let (events, unused) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))?;
        for event in &*events {
            let id = SocketId(event.data.u64() as u32);
            if let Some(socket) = sockets.get(id.index()) {
                self.sync_with_wait_queue(socket.fd());
                // Drop unneeded write interest: a Unix socket reports `EPOLLOUT` each time its peer reads.
                self.register(id, socket)?;
            }
        }
        self.may_have_events = unused.is_empty();
        Ok(!self.may_have_events)
    }

    fn register(&mut self, id: SocketId, socket: &RingSocket) -> io::Result<()> {
        let entry = &mut self.entries[id.index()];
        let has_write_interest = socket.is_in_flight(WRITE_OPS);
        if entry.is_registered && entry.has_write_interest == has_write_interest {
            return Ok(());
        }
        let data = EventData::new_u64(id.0.into());
        let mut flags = EventFlags::IN | EventFlags::RDHUP | EventFlags::ET;
        flags.set(EventFlags::OUT, has_write_interest);
        self.counters.system_calls.add(1);
        let result = match entry.is_registered {
            true => epoll::modify(&self.epoll, socket.fd(), data, flags),
            false => epoll::add(&self.epoll, socket.fd(), data, flags),
        };
        match result {
            // `EPERM`: epoll rejects files that never block, and no request waits on those.
            Ok(()) | Err(Errno::PERM) => {}
            // A duplicate descriptor has kept the registration of an earlier socket with this number.
            Err(Errno::EXIST) => epoll::modify(&self.epoll, socket.fd(), data, flags)?,
            Err(error) => return Err(error.into()),
        }
        entry.is_registered = true;
        entry.has_write_interest = has_write_interest;
        Ok(())
    }

    /// Acquires the wait queue's lock, for (2). A poll with a non-zero timeout joins the wait queue, and
    /// returns immediately because the socket is ready.
    fn sync_with_wait_queue(&self, fd: BorrowedFd<'_>) {
        self.counters.system_calls.add(1);
        let _ = poll(
            &mut [PollFd::new(&fd, PollFlags::IN | PollFlags::OUT)],
            Some(&Timespec { tv_sec: 0, tv_nsec: 1000 }),
        );
    }
}
