//! The per-descriptor state of the ring: which requests are in flight, and which to arm next.
//!
//! A socket receives in one of two modes. Normally a multishot receive fills small or large pool buffers,
//! with no system call per message. A socket that filled a buffer and had more input is polled instead, and
//! read directly once per dispatch, until its reads fit a pool again. Direct reads are also used if the pool
//! is empty, or if the socket would exhaust it while awaiting dispatch.
//!
//! A listener is polled, and then has one single-shot accept per client, because a multishot accept drains
//! the whole listen backlog. No request waits directly on a listener or a datagram socket: see
//! [`super::indirect`].

use std::mem;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::{SocketType, ipproto, sockopt};
use socket2::SockAddr;

use super::pending::{SocketWork, WorkList};
use super::pool::BufferSize;
use super::queues::Queues;
use super::request::{Completion, Op, Payload};
use super::sizing::{RecvSizer, RecvTarget};
use crate::selector::{Buffer, DispatchStage, Event, Interest, Kind, Pipe, SocketId, Token};

/// At most one of these is in flight.
const INPUT_OPS: Op = Op::ACCEPT.union(Op::RECV_MULTI).union(Op::RECV).union(INPUT_POLLS);
const INPUT_POLLS: Op = Op::POLL_INPUT.union(Op::POLL_INPUT_MULTI);
/// The polls that a listener or a datagram socket makes through an epoll instance.
const INDIRECT_POLLS: Op = Op::POLL_INPUT.union(Op::POLL_READABLE).union(Op::POLL_WRITABLE);

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    struct RingSocketFlags: u16 {
        /// Receiving or accepting has been started, and not stopped.
        const INPUT_ENABLED = 1;
        const AWAITS_WRITABLE = 1 << 1;
        const AWAITS_ERROR = 1 << 2;
        /// A receive has returned EOF or an error.
        const INPUT_ENDED = 1 << 3;
        const ERROR_REPORTED = 1 << 4;
        /// No input request is armed until the selector has processed this socket's queued [`SocketWork`].
        const INPUT_QUEUED = 1 << 5;
        /// An accept's completion reports whether the listen backlog is empty.
        const REPORTS_BACKLOG = 1 << 6;
        const BACKLOG_EMPTY = 1 << 7;
        /// A short read may leave input that raises no new edge, so each read is followed by a new poll.
        const SINGLE_SHOT_POLL = 1 << 8;
        /// The last direct read completed with `IORING_CQE_F_SOCK_NONEMPTY`.
        const HAS_REMAINING_INPUT = 1 << 9;
        /// Polled through an epoll instance, so that its address is free as soon as the process has exited.
        const POLLS_INDIRECTLY = 1 << 10;
    }
}

pub(super) struct RingSocket {
    fd: OwnedFd,
    kind: Kind,
    /// `None` once the loop has closed the socket.
    pub token: Option<Token>,
    pub pending: WorkList,
    pub stage: DispatchStage,
    pub is_splicing: bool,
    /// Bytes in pending events.
    unreported_bytes: u32,
    flags: RingSocketFlags,
    sizer: RecvSizer,
    in_flight: Op,
    cancelled: Op,
}

impl RingSocket {
    pub fn new(fd: OwnedFd, kind: Kind, token: Token, queues: &Queues) -> Self {
        let reports_backlog = kind == Kind::Listener
            && queues.has_accept_flags()
            && sockopt::socket_protocol(&fd) == Ok(Some(ipproto::TCP));
        let mut flags =
            if reports_backlog { RingSocketFlags::REPORTS_BACKLOG } else { RingSocketFlags::empty() };
        // A Unix read stops short at a message that carries descriptors or credentials.
        flags.set(RingSocketFlags::SINGLE_SHOT_POLL, kind != Kind::TcpStream);
        let is_datagram = kind == Kind::Other && sockopt::socket_type(&fd) == Ok(SocketType::DGRAM);
        flags.set(RingSocketFlags::POLLS_INDIRECTLY, kind == Kind::Listener || is_datagram);
        Self {
            fd,
            kind,
            token: Some(token),
            pending: WorkList::EMPTY,
            stage: DispatchStage::Idle,
            is_splicing: false,
            unreported_bytes: 0,
            flags,
            sizer: RecvSizer::SMALL,
            in_flight: Op::empty(),
            cancelled: Op::empty(),
        }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn unreported_bytes(&self) -> usize {
        self.unreported_bytes as usize
    }

    pub fn is_in_flight(&self, ops: Op) -> bool {
        self.in_flight.intersects(ops)
    }

    pub fn has_input_queued(&self) -> bool {
        self.flags.contains(RingSocketFlags::INPUT_QUEUED)
    }

    /// Whether the descriptor can be closed and its slot freed.
    pub fn is_finished(&self) -> bool {
        self.token.is_none() && self.in_flight.is_empty()
    }

    pub fn start_input(&mut self, id: SocketId, queues: &mut Queues) {
        self.flags |= RingSocketFlags::INPUT_ENABLED;
        self.rearm(id, queues);
    }

    pub fn stop_input(&mut self, id: SocketId, queues: &mut Queues) {
        self.flags -= RingSocketFlags::INPUT_ENABLED;
        // A single-shot poll consumes no input, so it stays armed.
        self.cancel(INPUT_OPS - Op::POLL_INPUT, id, queues);
    }

    pub fn connect(&mut self, address: &SockAddr, id: SocketId, queues: &mut Queues) {
        if !self.is_in_flight(Op::CONNECT) {
            self.in_flight |= Op::CONNECT;
            queues.connect(id, self.fd(), address);
        }
    }

    pub fn poll(&mut self, interest: Interest, id: SocketId, queues: &mut Queues) {
        if interest.contains(Interest::READABLE) {
            self.arm(Op::POLL_READABLE, id, queues);
        }
        if interest.contains(Interest::WRITABLE) && !self.flags.contains(RingSocketFlags::AWAITS_WRITABLE) {
            self.flags |= RingSocketFlags::AWAITS_WRITABLE;
            self.arm(Op::POLL_WRITABLE, id, queues);
        }
    }

    pub fn poll_error(&mut self, id: SocketId, queues: &mut Queues) {
        if !self.flags.contains(RingSocketFlags::ERROR_REPORTED) {
            self.flags |= RingSocketFlags::AWAITS_ERROR;
            self.arm(Op::POLL_ERROR, id, queues);
        }
    }

    pub fn close(&mut self, id: SocketId, queues: &mut Queues) {
        self.token = None;
        self.flags = RingSocketFlags::empty();
        self.cancel(Op::all(), id, queues);
    }

    pub fn on_completion(
        &mut self,
        completion: Completion,
        id: SocketId,
        queues: &mut Queues,
    ) -> Option<SocketWork> {
        if completion.is_final {
            self.in_flight -= completion.tag.op;
            self.cancelled -= completion.tag.op;
        }
        let event = match (completion.tag.op, completion.result) {
            (Op::CONNECT, result) => Some(Event::Connected(result.map(drop).map_err(Into::into))),
            (Op::POLL_READABLE, _) => Some(Event::Ready(Interest::READABLE)),
            (Op::POLL_WRITABLE | Op::POLL_WRITABLE_MULTI, mask) => self.on_writable(mask, id, queues),
            (Op::POLL_ERROR, mask) => self.on_error(mask, id, queues),
            _ => {
                let work = self.on_input(completion, id, queues);
                self.rearm(id, queues);
                return work;
            }
        };
        event.map(SocketWork::Report)
    }

    /// Repeats a cancel that did not find `op`, unless `op` has completed.
    ///
    /// A cancel finds only requests that are in the poll table or queued for a worker. A single-shot request
    /// whose socket became ready while it was being armed is in neither (`IO_APOLL_READY`), and is armed
    /// again if its retry gets `EAGAIN`.
    pub fn on_cancel_missed(&mut self, op: Op, id: SocketId, queues: &mut Queues) {
        if self.cancelled.contains(op) {
            queues.cancel(op, id);
        }
    }

    fn on_input(&mut self, completion: Completion, id: SocketId, queues: &mut Queues) -> Option<SocketWork> {
        let is_listener = self.kind == Kind::Listener;
        let work = match (completion.payload, completion.result) {
            (Payload::Bytes(buffer), _) => {
                self.on_pooled_recv(&buffer, completion.is_nonempty, id, queues);
                self.unreported_bytes += buffer.len() as u32;
                SocketWork::Report(Event::Received(buffer))
            }
            (Payload::Socket(client), _) => {
                let is_empty =
                    self.flags.contains(RingSocketFlags::REPORTS_BACKLOG) && !completion.is_nonempty;
                self.flags.set(RingSocketFlags::BACKLOG_EMPTY, is_empty);
                SocketWork::Report(Event::Accepted(Ok(client)))
            }
            (_, Err(Errno::CANCELED | Errno::INTR)) => return None,
            _ if self.token.is_none() => return None,
            _ if completion.tag.op == Op::POLL_INPUT && is_listener => {
                self.flags -= RingSocketFlags::BACKLOG_EMPTY;
                SocketWork::Accept
            }
            (_, mask) if INPUT_POLLS.contains(completion.tag.op) => {
                let hangup_mask = (libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR) as usize;
                if !mask.is_ok_and(|mask| mask & hangup_mask == 0) {
                    self.switch_to_single_shot_poll(id, queues);
                }
                if self.flags.intersects(RingSocketFlags::INPUT_QUEUED | RingSocketFlags::INPUT_ENDED) {
                    return None;
                }
                SocketWork::Read
            }
            // A Unix listener that has been shut down stays readable, so polling it again would spin.
            (_, Err(Errno::AGAIN))
                if is_listener
                    && !self.flags.contains(RingSocketFlags::REPORTS_BACKLOG)
                    && self.is_ready(PollFlags::RDHUP, queues) =>
            {
                SocketWork::Report(Event::Accepted(Err(Errno::INVAL.into())))
            }
            // An accept found no client, or the kernel honours O_NONBLOCK in a receive.
            (_, Err(Errno::AGAIN)) => {
                self.arm(Op::POLL_INPUT, id, queues);
                return None;
            }
            (_, Err(errno)) if is_listener => SocketWork::Report(Event::Accepted(Err(errno.into()))),
            (_, Err(Errno::NOBUFS)) => {
                self.on_pool_empty(queues);
                SocketWork::Read
            }
            (_, result) => SocketWork::Report(self.end_input(result.err(), id, queues)),
        };
        if is_listener || matches!(work, SocketWork::Read) {
            self.flags |= RingSocketFlags::INPUT_QUEUED;
        }
        Some(work)
    }

    fn on_pooled_recv(&mut self, buffer: &Buffer, is_nonempty: bool, id: SocketId, queues: &mut Queues) {
        let RecvTarget::Pool(size) = self.sizer.target() else { return };
        let is_accumulating = self.stage == DispatchStage::Scheduled && self.unreported_bytes > 0;
        if is_accumulating || (buffer.len() >= size.bytes() && is_nonempty) {
            self.switch_to_direct_reads(id, queues);
        } else if size == BufferSize::Large && self.sizer.on_read(RecvTarget::for_length(buffer.len())) {
            self.cancel(Op::RECV_MULTI, id, queues);
        }
    }

    fn switch_to_direct_reads(&mut self, id: SocketId, queues: &mut Queues) {
        self.sizer = RecvSizer::DIRECT;
        self.cancel(Op::RECV_MULTI, id, queues);
    }

    /// Large buffers are few, so a socket that finds none switches to direct reads.
    fn on_pool_empty(&mut self, queues: &Queues) {
        match self.sizer.target() {
            RecvTarget::Pool(BufferSize::Small) => queues.counters().buffer_exhaustions.add(1),
            _ => self.sizer = RecvSizer::DIRECT,
        }
    }

    fn switch_to_single_shot_poll(&mut self, id: SocketId, queues: &mut Queues) {
        self.flags |= RingSocketFlags::SINGLE_SHOT_POLL;
        self.cancel(Op::POLL_INPUT_MULTI, id, queues);
    }

    /// `mask` may contain only `POLLRDHUP`, which does not mean writable.
    fn on_writable(&mut self, mask: Result<usize>, id: SocketId, queues: &mut Queues) -> Option<Event> {
        if !self.flags.contains(RingSocketFlags::AWAITS_WRITABLE) {
            return None;
        }
        // An indirect poll reports POLLIN.
        let writable_mask = (libc::POLLIN | libc::POLLOUT | libc::POLLERR | libc::POLLHUP) as usize;
        if mask.map_or_else(|errno| errno == Errno::CANCELED, |mask| mask & writable_mask == 0) {
            self.arm(Op::POLL_WRITABLE_MULTI, id, queues);
            return None;
        }
        self.flags -= RingSocketFlags::AWAITS_WRITABLE;
        self.cancel(Op::POLL_WRITABLE_MULTI, id, queues);
        Some(Event::Ready(Interest::WRITABLE))
    }

    fn on_error(&mut self, mask: Result<usize>, id: SocketId, queues: &mut Queues) -> Option<Event> {
        if !self.flags.contains(RingSocketFlags::AWAITS_ERROR) {
            return None;
        }
        if mask.ok()? & libc::POLLERR as usize == 0 {
            // A full completion queue ends a multishot poll.
            self.arm(Op::POLL_ERROR, id, queues);
            return None;
        }
        self.flags = (self.flags - RingSocketFlags::AWAITS_ERROR) | RingSocketFlags::ERROR_REPORTED;
        self.cancel(Op::POLL_ERROR, id, queues);
        Some(Event::Error)
    }

    /// Called when `event` is returned to the loop, whose read limit is `limit`. Returns whether to queue
    /// [`SocketWork::Accept`].
    pub fn on_reported(&mut self, event: &Event, limit: usize, id: SocketId, queues: &mut Queues) -> bool {
        match event {
            Event::Received(buffer) => {
                self.unreported_bytes -= buffer.len() as u32;
                // Only a direct read can apply the smaller `limit` of a slow handler.
                if buffer.len() > limit.max(BufferSize::Small.bytes()) {
                    self.switch_to_direct_reads(id, queues);
                }
            }
            Event::Accepted(Err(_)) => {
                self.flags -= RingSocketFlags::INPUT_ENABLED | RingSocketFlags::INPUT_QUEUED
            }
            _ => {}
        }
        matches!(event, Event::Accepted(Ok(_)))
    }

    /// Performs [`SocketWork::Accept`]: arms an accept, or a poll if the listen backlog is empty. Returns
    /// whether an accept is in flight.
    pub fn accept_next(&mut self, id: SocketId, queues: &mut Queues) -> bool {
        self.flags -= RingSocketFlags::INPUT_QUEUED;
        if self.flags.contains(RingSocketFlags::INPUT_ENABLED)
            && !self.is_in_flight(INPUT_OPS)
            && self.may_accept(queues)
        {
            self.arm(Op::ACCEPT, id, queues);
        }
        self.rearm(id, queues);
        self.is_in_flight(Op::ACCEPT)
    }

    /// Whether an accept may find a client, and will not block. Before Linux 6.10 it still stays in flight if
    /// another process accepts the client first.
    fn may_accept(&self, queues: &Queues) -> bool {
        if queues.has_accept_flags() {
            return !self.flags.contains(RingSocketFlags::BACKLOG_EMPTY);
        }
        self.is_ready(PollFlags::IN, queues)
    }

    fn is_ready(&self, events: PollFlags, queues: &Queues) -> bool {
        queues.counters().system_calls.add(1);
        poll(&mut [PollFd::new(&self.fd, events)], Some(&Timespec::default())) == Ok(1)
    }

    /// Performs [`SocketWork::Read`]. A successful read moves `buffer` into the event. If input may remain,
    /// [`Self::has_input_queued`] is true afterwards.
    pub fn read(
        &mut self,
        buffer: &mut Buffer,
        pipe: Option<&Pipe>,
        limit: usize,
        id: SocketId,
        queues: &mut Queues,
    ) -> Option<Event> {
        if !self.flags.contains(RingSocketFlags::INPUT_ENABLED) {
            self.flags -= RingSocketFlags::INPUT_QUEUED;
            return None;
        }
        let spliced = pipe.filter(|_| self.is_splicing).and_then(|pipe| pipe.fill(self.fd(), limit));
        queues.counters().system_calls.add(usize::from(spliced.is_some()));
        let result = spliced.unwrap_or_else(|| queues.receive_now(self.fd(), buffer.clear_for_read(), limit));
        self.finish_read(result, spliced.is_none().then_some(buffer), limit, id, queues)
    }

    /// Whether [`SocketWork::Read`] may be performed before the dispatch, by a receive and
    /// [`Self::finish_read`].
    pub fn may_read_ahead(&self) -> bool {
        self.stage == DispatchStage::Scheduled
            && self.flags.contains(RingSocketFlags::INPUT_ENABLED)
            && !self.is_splicing
    }

    /// Processes the `result` of a read of up to `limit` bytes into `buffer`, or into the pipe if that is
    /// `None`.
    pub fn finish_read(
        &mut self,
        result: Result<usize>,
        buffer: Option<&mut Buffer>,
        limit: usize,
        id: SocketId,
        queues: &mut Queues,
    ) -> Option<Event> {
        self.flags -= RingSocketFlags::INPUT_QUEUED;
        let event = match (result, buffer) {
            (Ok(0), _) => Some(self.end_input(None, id, queues)),
            (Ok(length), None) => {
                // A short splice may mean that the pipe is full, and not that the socket is empty.
                self.switch_to_single_shot_poll(id, queues);
                let required = if length > BufferSize::Small.bytes() {
                    RecvTarget::Direct
                } else {
                    RecvTarget::for_length(length)
                };
                self.on_read(required, length == limit, id, queues);
                Some(Event::Spliced(length))
            }
            (Ok(length), Some(buffer)) => {
                self.flags.set(
                    RingSocketFlags::HAS_REMAINING_INPUT,
                    self.kind == Kind::TcpStream && queues.has_remaining_input(),
                );
                let has_more = length == limit || self.flags.contains(RingSocketFlags::HAS_REMAINING_INPUT);
                let required = match RecvTarget::for_length(length) {
                    _ if length == limit => RecvTarget::Direct,
                    RecvTarget::Pool(BufferSize::Large)
                        if self.is_splicing || !queues.pool(BufferSize::Large).is_half_free() =>
                    {
                        RecvTarget::Direct
                    }
                    target => target,
                };
                self.on_read(required, has_more, id, queues);
                self.unreported_bytes += length as u32;
                Some(Event::Received(mem::take(buffer)))
            }
            (Err(Errno::AGAIN), _) if self.is_in_flight(Op::POLL_INPUT_MULTI) => {
                // At urgent data, a pending signal makes a read fail although input remains, whose edge has
                // already been reported.
                if self.flags.contains(RingSocketFlags::HAS_REMAINING_INPUT) {
                    self.switch_to_single_shot_poll(id, queues);
                }
                None
            }
            (Err(Errno::INTR), _) => {
                self.flags |= RingSocketFlags::INPUT_QUEUED;
                None
            }
            (Err(Errno::AGAIN), _) => {
                // A receive would fail again at once if the pool is still empty. A poll cannot.
                self.arm(Op::POLL_INPUT, id, queues);
                None
            }
            (Err(errno), _) => Some(self.end_input(Some(errno), id, queues)),
        };
        self.rearm(id, queues);
        event
    }

    fn on_read(&mut self, required: RecvTarget, has_more: bool, id: SocketId, queues: &mut Queues) {
        self.flags.set(RingSocketFlags::INPUT_QUEUED, has_more);
        if required > self.sizer.target() {
            self.sizer = RecvSizer::DIRECT;
        } else if self.sizer.on_read(required) {
            self.cancel(Op::POLL_INPUT_MULTI, id, queues);
        }
    }

    fn end_input(&mut self, error: Option<Errno>, id: SocketId, queues: &mut Queues) -> Event {
        self.flags |= RingSocketFlags::INPUT_ENDED;
        self.cancel(Op::POLL_INPUT_MULTI, id, queues);
        error.map_or(Event::Eof, |errno| Event::ReceiveFailed(errno.into()))
    }

    /// Arms the next input request, if the previous one has completed.
    fn rearm(&mut self, id: SocketId, queues: &mut Queues) {
        let is_blocked = self.flags.intersects(RingSocketFlags::INPUT_ENDED | RingSocketFlags::INPUT_QUEUED);
        if !self.flags.contains(RingSocketFlags::INPUT_ENABLED) || is_blocked || self.is_in_flight(INPUT_OPS)
        {
            return;
        }
        let op = match (self.kind, self.sizer.target()) {
            (Kind::Listener, _) => Op::POLL_INPUT,
            (_, RecvTarget::Direct) if self.flags.contains(RingSocketFlags::SINGLE_SHOT_POLL) => {
                Op::POLL_INPUT
            }
            (_, RecvTarget::Direct) => Op::POLL_INPUT_MULTI,
            (_, RecvTarget::Pool(size)) if queues.pool(size).available() == 0 => {
                self.on_pool_empty(queues);
                Op::POLL_INPUT
            }
            (kind, RecvTarget::Pool(size)) => {
                // Many kernels lose a Unix socket's EOF in a multishot receive.
                let is_multishot = kind != Kind::UnixStream && queues.has_multishot_recv();
                let op = if is_multishot { Op::RECV_MULTI } else { Op::RECV };
                self.in_flight |= op;
                return queues.receive(op, size, id, self.fd());
            }
        };
        self.arm(op, id, queues);
    }

    fn arm(&mut self, op: Op, id: SocketId, queues: &mut Queues) {
        if self.is_in_flight(op) {
            return;
        }
        self.in_flight |= op;
        if self.flags.contains(RingSocketFlags::POLLS_INDIRECTLY) && INDIRECT_POLLS.contains(op) {
            queues.arm_indirect(op, id, self.fd());
        } else {
            queues.arm(op, id, self.fd());
        }
    }

    fn cancel(&mut self, ops: Op, id: SocketId, queues: &mut Queues) {
        for op in (ops & self.in_flight) - self.cancelled {
            self.cancelled |= op;
            queues.cancel(op, id);
        }
    }
}
