//! The selector on io_uring.
//!
//! 1. A descriptor stays open, and its slot occupied, from the push of a request to its final completion. The
//!    kernel resolves descriptors lazily, and could otherwise find a reused number.
//! 2. `pending` keeps each socket's bytes in order: a direct read is queued only after the final completion
//!    of the preceding receive.
//! 3. At most one socket is read ahead of its dispatch, so one of `read_buffers` is free for any other.
//! 4. A listener has one accept in flight or one client in `pending`, never more.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use socket2::SockAddr;

use super::mirror::EpollMirror;
use super::pending::{SocketWork, WorkArena};
use super::pool::BufferSize;
use super::queues::Queues;
use super::request::{Completion, Op};
use super::setup_error::{SetupError, label_error};
use super::socket::RingSocket;
use crate::clock::Time;
use crate::selector::{
    Buffer, BufferOrigin, Context, DispatchStage, Due, Event, INITIAL_SOCKETS, Interest, Kind, Outgoing,
    Pipe, READ_SIZE, Readiness, Selector, SocketId, TimerFd, Token, accept_backlog,
};

/// The limit on `copied_bytes`. Beyond it, receives fail with `ENOBUFS` and their sockets are read directly.
const MAX_COPIED_BYTES: usize = 4 * 1024 * 1024;

/// A wait with a timeout starts and stops a kernel timer. A deadline at least this far away is likely to span
/// many sleeps, so it uses the [`TimerFd`], which is armed once.
const MIN_TIMERFD_TIMEOUT: Duration = Duration::from_millis(10);

pub(crate) struct Ring {
    // Dropped before `sockets`, so that requests end before their descriptors close (1).
    queues: Queues,
    sockets: Slab<RingSocket>,
    context: Context,
    timerfd: TimerFd,
    pending: WorkArena,
    /// Bytes in `pending` that have been copied out of the pool.
    copied_bytes: usize,
    /// May contain the ids of closed sockets.
    ready_queue: VecDeque<SocketId>,
    /// An eventfd or timerfd completion was consumed since the last select, so the next must not block.
    is_woken: bool,
    /// For direct reads. A buffer that is checked out is replaced by an empty one until it is recycled.
    read_buffers: [Buffer; 2],
    /// The socket that is expected to be dispatched next, and its read limit.
    next_read: Option<(SocketId, usize)>,
    /// The socket whose read-ahead result has not been reported yet (3).
    read_ahead: Option<SocketId>,
    pipe: Option<Arc<Pipe>>,
    mirror: Option<EpollMirror>,
}

impl Ring {
    pub(super) fn new(queues: Queues, context: Context) -> Result<Self, SetupError> {
        Ok(Self {
            timerfd: label_error(
                "timerfd_create",
                TimerFd::new(context.clock.clone(), context.counters.clone()),
            )?,
            queues,
            sockets: Slab::with_capacity(INITIAL_SOCKETS),
            context,
            pending: WorkArena::default(),
            copied_bytes: 0,
            ready_queue: VecDeque::new(),
            is_woken: false,
            read_buffers: [Buffer::direct(), Buffer::direct()],
            next_read: None,
            read_ahead: None,
            pipe: None,
            mirror: None,
        })
    }

    /// `op` is [`Op::EVENTFD`] or [`Op::TIMERFD`].
    fn arm_wake_up(&mut self, op: Op) {
        let fd = if op == Op::TIMERFD { self.timerfd.as_fd() } else { self.context.eventfd.as_fd() };
        self.queues.arm(op, SocketId(0), fd);
    }

    /// Converts reaped completions into pending work.
    fn process_completions(&mut self) {
        while let Some(completion) = self.queues.next_completion() {
            self.process_completion(completion);
        }
    }

    fn process_completion(&mut self, completion: Completion) {
        let id = SocketId(completion.tag.index);
        let op = completion.tag.op;
        if op == Op::EVENTFD || op == Op::TIMERFD {
            self.is_woken = true;
            if op == Op::TIMERFD {
                self.timerfd.on_expired();
            }
            if completion.is_final {
                self.arm_wake_up(op);
            }
        } else if op.contains(Op::CANCEL) {
            if let Some(socket) = self.sockets.get_mut(id.index()) {
                socket.on_cancel_missed(op - Op::CANCEL, id, &mut self.queues);
            }
        } else {
            let socket = &mut self.sockets[id.index()];
            if let Some(mirror) = &mut self.mirror {
                mirror.on_completion(id, socket);
            }
            if let Some(work) = socket.on_completion(completion, id, &mut self.queues) {
                self.pending.push(&mut socket.pending, work);
                self.enqueue_if_ready(id);
            }
            // `close` and `close_listener` remove the other kinds, after `close_and_wait`.
            if !may_hold_port(self.sockets[id.index()].kind()) {
                self.remove_if_finished(id);
            }
        }
    }

    fn enqueue_if_ready(&mut self, id: SocketId) {
        let socket = &mut self.sockets[id.index()];
        if socket.stage == DispatchStage::Idle && socket.token.is_some() && !socket.pending.is_empty() {
            socket.stage = DispatchStage::Ready;
            self.ready_queue.push_back(id);
        }
    }

    /// Called when a socket is new, or may have started to poll for writability.
    fn update_mirror(&mut self, id: SocketId) {
        if let Some(mirror) = &mut self.mirror {
            mirror.mark_dirty(id);
        }
    }

    fn remove_if_finished(&mut self, id: SocketId) {
        if self.sockets[id.index()].is_finished() {
            if let Some(mirror) = &mut self.mirror {
                mirror.on_closing(id, &self.sockets[id.index()]);
            }
            self.context.counters.system_calls.add(1);
            let mut socket = self.sockets.remove(id.index());
            if may_hold_port(socket.kind()) {
                self.queues.release_indirect(id);
            }
            self.read_ahead.take_if(|ahead| *ahead == id);
            while let Some(work) = self.pending.pop(&mut socket.pending) {
                if let SocketWork::Report(Event::Received(buffer)) = work {
                    self.recycle(buffer);
                }
            }
        }
    }

    /// Cancels a socket's requests and waits for their completions. The socket stays in its slot.
    fn close_and_wait(&mut self, id: SocketId) {
        self.sockets[id.index()].close(id, &mut self.queues);
        self.process_completions();
        while !self.sockets[id.index()].is_finished() && self.queues.check_error().is_ok() {
            self.queues.wait(None);
            self.process_completions();
        }
    }

    /// Copies pending input to the heap and recycles its small buffers, so that other sockets can receive.
    #[cold]
    fn copy_out_of_pool(&mut self) {
        for buffer in self.pending.buffers() {
            if self.copied_bytes >= MAX_COPIED_BYTES {
                break;
            }
            if let BufferOrigin::Pool(id) = buffer.origin
                && BufferSize::from_id(id) == BufferSize::Small
            {
                let copy = Buffer { bytes: buffer[..].into(), origin: BufferOrigin::Heap };
                self.copied_bytes += copy.len();
                self.queues.recycle(id, std::mem::replace(buffer, copy).bytes);
            }
        }
        self.queues.recheck_pool_held();
    }

    fn may_read_ahead(&self, id: SocketId) -> bool {
        let has_read =
            |socket: &RingSocket| matches!(self.pending.first(&socket.pending), Some(SocketWork::Read));
        self.read_ahead.is_none()
            && self.sockets.get(id.index()).is_some_and(|socket| socket.may_read_ahead() && has_read(socket))
    }

    /// Performs a socket's pending work until it produces an event.
    fn next_event(&mut self, id: SocketId, limit: usize) -> Option<Event> {
        loop {
            let socket = &mut self.sockets[id.index()];
            match self.pending.pop(&mut socket.pending)? {
                SocketWork::Report(event) => {
                    if is_direct_read(&event) {
                        self.read_ahead.take_if(|ahead| *ahead == id);
                    }
                    if socket.on_reported(&event, limit, id, &mut self.queues) {
                        self.pending.push(&mut socket.pending, SocketWork::Accept);
                    }
                    return Some(event);
                }
                SocketWork::Read => {
                    let buffer = get_free_buffer(&mut self.read_buffers);
                    let pipe = self.pipe.as_deref();
                    let event = socket.read(buffer, pipe, limit.min(READ_SIZE), id, &mut self.queues);
                    if socket.has_input_queued() {
                        self.pending.push(&mut socket.pending, SocketWork::Read);
                    }
                    if let Some(event) = event {
                        socket.on_reported(&event, limit, id, &mut self.queues);
                        return Some(event);
                    }
                }
                // If the accept completes immediately, the next iteration returns its client.
                SocketWork::Accept => {
                    if socket.accept_next(id, &mut self.queues) {
                        self.queues.submit_all();
                        self.process_completions();
                    }
                }
            }
        }
    }
}

fn get_free_buffer([first, second]: &mut [Buffer; 2]) -> &mut Buffer {
    if first.origin == BufferOrigin::Direct { first } else { second }
}

fn is_direct_read(event: &Event) -> bool {
    matches!(event, Event::Received(buffer) if buffer.origin == BufferOrigin::Direct)
}

/// Such a descriptor is closed synchronously, since the caller may rebind its port immediately.
fn may_hold_port(kind: Kind) -> bool {
    matches!(kind, Kind::Listener | Kind::Other)
}

impl Selector for Ring {
    fn start(&mut self) -> io::Result<()> {
        self.queues.enable()?;
        self.arm_wake_up(Op::EVENTFD);
        self.arm_wake_up(Op::TIMERFD);
        Ok(())
    }

    fn add(&mut self, fd: OwnedFd, kind: Kind, token: Token) -> io::Result<SocketId> {
        let id = SocketId(self.sockets.insert(RingSocket::new(fd, kind, token, &self.queues)) as u32);
        self.update_mirror(id);
        Ok(id)
    }

    fn set_token(&mut self, id: SocketId, token: Token) {
        self.sockets[id.index()].token = Some(token);
    }

    fn fd(&self, id: SocketId) -> io::Result<BorrowedFd<'_>> {
        Ok(self.sockets[id.index()].fd())
    }

    fn start_recv(&mut self, id: SocketId) {
        self.sockets[id.index()].start_input(id, &mut self.queues);
    }

    fn splice_to(&mut self, id: SocketId, pipe: Option<&Arc<Pipe>>) {
        self.sockets[id.index()].is_splicing = pipe.is_some();
        self.pipe = self.pipe.take().or_else(|| pipe.cloned());
    }

    fn start_accept(&mut self, id: SocketId) {
        self.sockets[id.index()].start_input(id, &mut self.queues);
    }

    fn stop(&mut self, id: SocketId) {
        self.sockets[id.index()].stop_input(id, &mut self.queues);
    }

    fn connect(&mut self, id: SocketId, address: &SockAddr) {
        self.sockets[id.index()].connect(address, id, &mut self.queues);
        self.update_mirror(id);
    }

    fn poll(&mut self, id: SocketId, interest: Interest, _: Readiness) {
        self.sockets[id.index()].poll(interest, id, &mut self.queues);
        self.update_mirror(id);
    }

    fn poll_error(&mut self, id: SocketId) {
        self.sockets[id.index()].poll_error(id, &mut self.queues);
    }

    fn send(&mut self, slices: &[IoSlice<'_>], batch: &mut [Outgoing]) {
        let next_read = self.next_read.take().filter(|&(id, _)| self.may_read_ahead(id));
        let fd = |id: SocketId| self.sockets[id.index()].fd();
        let Some((id, limit)) = next_read else { return self.queues.send(slices, batch, fd) };
        let buffer = get_free_buffer(&mut self.read_buffers);
        let result = self.queues.send_and_receive(slices, batch, fd, fd(id), buffer.clear_for_read(), limit);
        let socket = &mut self.sockets[id.index()];
        self.pending.pop(&mut socket.pending);
        if let Some(event) = socket.finish_read(result, Some(buffer), limit, id, &mut self.queues) {
            self.read_ahead = is_direct_read(&event).then_some(id);
            self.pending.push(&mut socket.pending, SocketWork::Report(event));
        }
        if socket.has_input_queued() {
            self.pending.push(&mut socket.pending, SocketWork::Read);
        }
    }

    fn hint_next_read(&mut self, id: SocketId, limit: usize) {
        self.next_read = Some((id, limit.min(READ_SIZE)));
    }

    fn unread(&mut self, id: SocketId) -> usize {
        self.process_completions();
        let socket = &self.sockets[id.index()];
        socket.unreported_bytes() + rustix::io::ioctl_fionread(socket.fd()).unwrap_or(0) as usize
    }

    fn close(&mut self, id: SocketId) {
        let socket = &mut self.sockets[id.index()];
        if may_hold_port(socket.kind()) {
            self.close_and_wait(id);
        } else {
            socket.close(id, &mut self.queues);
        }
        self.remove_if_finished(id);
    }

    fn close_listener(&mut self, id: SocketId, mut backlog_limit: usize) -> Vec<OwnedFd> {
        let was_accepting = self.sockets[id.index()].is_in_flight(Op::ACCEPT);
        self.close_and_wait(id);
        let mut clients = Vec::new();
        match self.pending.pop(&mut self.sockets[id.index()].pending) {
            Some(SocketWork::Report(Event::Accepted(Ok(client)))) => clients.push(client),
            // A client wakes only one accept. If that accept was cancelled, another process that shares the
            // listener would not be woken, so accept one more client here.
            _ => backlog_limit = backlog_limit.saturating_add(was_accepting.into()),
        }
        clients.extend(accept_backlog(self.sockets[id.index()].fd()).take(backlog_limit));
        self.remove_if_finished(id);
        clients
    }

    fn select(&mut self, deadline: Time) -> io::Result<bool> {
        self.process_completions();
        if self.queues.update_pool_held() {
            self.copy_out_of_pool();
        }
        match deadline {
            _ if self.is_woken || !self.ready_queue.is_empty() => self.queues.poll_now(),
            Time::ZERO => self.queues.poll_now(),
            Time::NEVER => self.queues.wait(None),
            _ => match deadline - self.context.clock.now() {
                Duration::ZERO => self.queues.poll_now(),
                timeout if timeout >= MIN_TIMERFD_TIMEOUT && self.timerfd.set(deadline)? => {
                    self.queues.wait(None)
                }
                timeout => self.queues.wait(Some(timeout)),
            },
        }
        self.queues.run_task_work();
        self.process_completions();
        self.is_woken = false;
        self.queues.check_error().map(|()| !self.ready_queue.is_empty())
    }

    fn wake_fd(&mut self) -> io::Result<OwnedFd> {
        let (mirror, fd) =
            EpollMirror::new(&self.sockets, self.timerfd.as_fd(), self.context.counters.clone())?;
        self.mirror = Some(mirror);
        Ok(fd)
    }

    fn on_wake_fd_ready(&mut self) {
        if let Some(mirror) = &mut self.mirror {
            mirror.on_ready();
        }
    }

    fn prepare_sleep(&mut self, deadline: Time) -> io::Result<bool> {
        if self.select(Time::ZERO)? {
            return Ok(false);
        }
        match self.mirror.as_mut().map(|mirror| mirror.prepare_sleep(&self.sockets)) {
            Some(Ok(_)) if self.queues.may_have_deferred_work() => {
                // The flag may be stale. Writing the eventfd queues task work, so that the next select clears
                // it.
                std::task::Wake::wake_by_ref(&self.context.eventfd);
                Ok(false)
            }
            Some(Ok(is_prepared)) => Ok(is_prepared
                && !self.queues.has_unsubmitted()
                && self.timerfd.set_after_expiry(deadline)?),
            // Updating the mirror failed, as at the epoll watch limit. Alternate 1 ms waits on the ring with
            // the caller's work until it succeeds.
            _ => {
                self.queues.wait(Some(Duration::from_millis(1)));
                Ok(false)
            }
        }
    }

    fn next_due(&mut self) -> Option<Due> {
        loop {
            let id = self.ready_queue.pop_front()?;
            if let Some(socket @ &mut RingSocket { token: Some(token), stage: DispatchStage::Ready, .. }) =
                self.sockets.get_mut(id.index())
            {
                socket.stage = DispatchStage::Scheduled;
                let is_ending = matches!(
                    self.pending.first(&socket.pending),
                    Some(SocketWork::Report(Event::Eof | Event::ReceiveFailed(_) | Event::Error))
                );
                return Some(Due { socket: id, token, is_ending });
            }
        }
    }

    fn next_completion(&mut self, id: SocketId, limit: usize) -> Option<(Token, Event)> {
        self.next_read.take_if(|(next, _)| *next == id);
        let token =
            self.sockets.get(id.index()).filter(|socket| socket.stage == DispatchStage::Scheduled)?.token?;
        let event = if limit > 0 { self.next_event(id, limit) } else { None };
        if event.as_ref().is_some_and(is_direct_read) || matches!(event, None | Some(Event::Spliced(_))) {
            self.sockets[id.index()].stage = DispatchStage::Idle;
            self.enqueue_if_ready(id);
        }
        Some((token, event?))
    }

    fn recycle(&mut self, buffer: Buffer) {
        match buffer.origin {
            BufferOrigin::Pool(id) => self.queues.recycle(id, buffer.bytes),
            BufferOrigin::Direct => {
                let is_first_free = self.read_buffers[0].origin == BufferOrigin::Direct;
                self.read_buffers[usize::from(is_first_free)] = buffer;
            }
            BufferOrigin::Heap => self.copied_bytes -= buffer.len(),
        }
    }

    fn trim(&mut self) -> usize {
        self.queues.trim()
    }
}
