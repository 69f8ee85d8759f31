//! The submission and completion queues, behind an interface that safe code cannot misuse.
//!
//! 1. A request that stays in flight after a call references no memory except the pools'.
//! 2. A request that references the caller's memory has completed, or the kernel has copied that memory,
//!    before the call returns.
//! 3. The kernel processes requests only inside `enter`, because task work is deferred. Once `fatal_error` is
//!    set, `io_uring_enter` is never called again, so nothing left in the queue can run.
//! 4. The pools are freed only when the kernel holds no request, and are leaked otherwise.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem::{self, ManuallyDrop};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use io_uring::squeue::{Entry, Flags};
use io_uring::types::{CancelBuilder, Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode};
use rustix::io::{Errno, Result};
use socket2::SockAddr;

use super::indirect::IndirectPolls;
use super::pool::{BufferPool, BufferSize};
use super::request::{Completion, Op, Payload, Tag};
use super::setup_error::{SetupError, label_error};
use crate::counters::Counters;
use crate::selector::{Outgoing, SocketId};

/// One select may fill every large buffer, and those copies delay all other events.
const MAX_LARGE_BUFFERS: u16 = 64;

/// From Linux 6.13, one enter completes at most this many deferred receives, unless `min_complete` is higher.
const TASK_WORK_BATCH: usize = 40;

/// A cancel can miss a request that is between two attempts, so the one at teardown is repeated.
const CANCEL_RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// `IORING_ACCEPT_DONTWAIT`.
const ACCEPT_DONTWAIT: u16 = 1 << 1;

const NONBLOCKING_FLAGS: i32 = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

/// The optional features that a ring uses.
#[derive(Clone, Copy)]
pub(super) struct RingFeatures {
    pub no_sq_array: bool,
    pub multishot_byte_limit: bool,
    pub multishot_recv: bool,
}

pub(super) struct Queues {
    ring: IoUring,
    /// Indexed by [`BufferSize`].
    pools: ManuallyDrop<[BufferPool; 2]>,
    counters: Arc<Counters>,
    /// Requests pushed whose final completion has not been reaped.
    in_flight: usize,
    completions: VecDeque<Completion>,
    /// Results of the [`Op::IMMEDIATE`] requests of the current call, by their tag's index.
    immediate_results: Vec<i32>,
    pending_immediate_count: usize,
    /// The last immediate request completed with `IORING_CQE_F_SOCK_NONEMPTY`.
    has_remaining_input: bool,
    /// Small buffers recycled since the last select.
    recycled_count: usize,
    is_pool_held: bool,
    headers: MessageHeaders,
    indirect_polls: IndirectPolls,
    fatal_error: Option<Errno>,
    /// The last enter reaped at least one completion.
    has_reaped: bool,
    supported: RingFeatures,
}

#[derive(Default)]
struct MessageHeaders(Vec<libc::msghdr>);

// SAFETY: the pointers in a header are dereferenced only during the `send` that wrote them.
unsafe impl Send for MessageHeaders {}

impl Queues {
    /// Creates a ring that is disabled until [`Self::enable`], with queues sized for `buffer_count`.
    pub fn new(
        buffer_count: u16,
        supported: RingFeatures,
        counters: Arc<Counters>,
    ) -> std::result::Result<Self, SetupError> {
        let mut builder = IoUring::builder();
        builder.dontfork().setup_r_disabled().setup_submit_all();
        builder.setup_single_issuer().setup_defer_taskrun().setup_taskrun_flag();
        // Capacity for a receive per buffer, a full batch of sends, and a burst of accepts and cancels.
        builder.setup_cqsize(u32::from(buffer_count) * 8);
        if supported.no_sq_array {
            builder.setup_no_sqarray();
        }
        let ring = label_error("io_uring_setup", builder.build(buffer_count.into()))?;
        let pool = |size, buffer_count| {
            let pool = label_error("mapping the buffer ring", BufferPool::new(size, buffer_count))?;
            // SAFETY: no request is made before both move into `Self`, which keeps the pool while any is in flight (4).
            let registered = unsafe { pool.register(&ring.submitter()) };
            label_error("registering receive buffers with io_uring_register", registered).map(|()| pool)
        };
        let pools = [
            pool(BufferSize::Small, buffer_count)?,
            pool(BufferSize::Large, buffer_count.min(MAX_LARGE_BUFFERS))?,
        ];
        Ok(Self {
            ring,
            pools: ManuallyDrop::new(pools),
            counters,
            in_flight: 0,
            completions: VecDeque::new(),
            immediate_results: Vec::new(),
            pending_immediate_count: 0,
            has_remaining_input: false,
            recycled_count: 0,
            is_pool_held: false,
            headers: MessageHeaders::default(),
            indirect_polls: IndirectPolls::default(),
            fatal_error: None,
            has_reaped: false,
            supported,
        })
    }

    /// Makes the calling thread the ring's single issuer.
    pub fn enable(&mut self) -> io::Result<()> {
        self.ring.submitter().register_enable_rings()
    }

    pub fn has_no_iowait(&self) -> bool {
        self.ring.params().is_feature_no_iowait()
    }

    pub fn has_multishot_recv(&self) -> bool {
        self.supported.multishot_recv
    }

    /// Whether a TCP accept reports a non-empty backlog, and `ACCEPT_DONTWAIT` is supported. Both were added
    /// in Linux 6.10, as were bundles.
    pub fn has_accept_flags(&self) -> bool {
        self.ring.params().is_feature_recvsend_bundle()
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    pub fn check_error(&self) -> io::Result<()> {
        self.fatal_error.map_or(Ok(()), |errno| Err(errno.into()))
    }

    pub fn next_completion(&mut self) -> Option<Completion> {
        self.completions.pop_front()
    }

    pub fn recycle(&mut self, id: u16, bytes: BytesMut) {
        self.recycled_count += usize::from(BufferSize::from_id(id) == BufferSize::Small);
        self.pools[BufferSize::from_id(id) as usize].provide(id, bytes);
    }

    pub fn pool(&self, size: BufferSize) -> &BufferPool {
        &self.pools[size as usize]
    }

    pub fn trim(&mut self) -> usize {
        // A buffer whose completion has overflowed is still in `provided`, but holds received bytes.
        if self.ring.submission().cq_overflow() {
            return 0;
        }
        // SAFETY: the kernel fills buffers only within an enter (3), each enter reaps, and the check above
        // shows that no completion is in the overflow list.
        self.pools.iter_mut().map(|pool| unsafe { pool.trim() }).sum()
    }

    fn is_pool_low(&self) -> bool {
        self.pool(BufferSize::Small).is_low(TASK_WORK_BATCH)
    }

    /// Sets and returns `is_pool_held`: the small pool is low and few buffers were recycled since the last
    /// call, so sockets that await dispatch hold them.
    pub fn update_pool_held(&mut self) -> bool {
        self.is_pool_held = mem::take(&mut self.recycled_count) < TASK_WORK_BATCH && self.is_pool_low();
        self.is_pool_held
    }

    /// Updates `is_pool_held` after pending input has been copied out of the pool.
    pub fn recheck_pool_held(&mut self) {
        self.recycled_count = 0;
        self.is_pool_held = self.is_pool_low();
    }

    /// A receive that finds no buffer ends with `ENOBUFS`, which costs a direct read and a new request. So
    /// task work stays deferred while the pool is low, unless `is_pool_held` shows that it will stay low.
    fn may_receive(&self) -> bool {
        self.is_pool_held || !self.is_pool_low()
    }

    /// Queues a poll or an accept, which stays in flight until `fd` has an event.
    pub fn arm(&mut self, op: Op, socket: SocketId, fd: BorrowedFd<'_>) {
        let fd = Fd(fd.as_raw_fd());
        let poll = |events: i16| opcode::PollAdd::new(fd, events as u32);
        let entry = match op {
            Op::EVENTFD | Op::TIMERFD | Op::POLL_INPUT_MULTI => poll(libc::POLLIN).multi(true).build(),
            Op::ACCEPT => build_accept(fd, if self.has_accept_flags() { ACCEPT_DONTWAIT } else { 0 }),
            Op::POLL_INPUT | Op::POLL_READABLE => poll(libc::POLLIN).build(),
            Op::POLL_WRITABLE => poll(libc::POLLOUT).build(),
            Op::POLL_WRITABLE_MULTI => poll(libc::POLLOUT).multi(true).build(),
            Op::POLL_ERROR => poll(libc::POLLERR).multi(true).build(),
            _ => unreachable!("{op:?} has its own method"),
        };
        // SAFETY: none of these points to memory.
        unsafe { self.push(entry, Tag { op, index: socket.0 }) };
    }

    /// [`Self::arm`] for a single-shot poll that must not keep `fd` open. It reports `POLLIN` for either
    /// direction. If no epoll instance can be created, it polls `fd` itself.
    pub fn arm_indirect(&mut self, op: Op, socket: SocketId, fd: BorrowedFd<'_>) {
        let Some(instance) = self.indirect_polls.get_or_create(socket, fd, op == Op::POLL_WRITABLE) else {
            return self.arm(op, socket, fd);
        };
        let entry = opcode::PollAdd::new(Fd(instance.as_raw_fd()), libc::POLLIN as u32).build();
        // SAFETY: a poll points to no memory.
        unsafe { self.push(entry, Tag { op, index: socket.0 }) };
    }

    /// Frees what [`Self::arm_indirect`] created for a socket that has no request in flight.
    pub fn release_indirect(&mut self, socket: SocketId) {
        self.indirect_polls.remove(socket);
    }

    /// Queues [`Op::RECV_MULTI`] or [`Op::RECV`], for buffers of `size`.
    pub fn receive(&mut self, op: Op, size: BufferSize, socket: SocketId, fd: BorrowedFd<'_>) {
        let fd = Fd(fd.as_raw_fd());
        let group = size as u16;
        let entry = if op == Op::RECV_MULTI {
            let byte_limit =
                if self.supported.multishot_byte_limit { size.multishot_byte_limit() } else { 0 };
            opcode::RecvMulti::new(fd, group).total_len(byte_limit as u32).build()
        } else {
            opcode::Recv::new(fd, std::ptr::null_mut(), 0)
                .buf_group(group)
                .build()
                .flags(Flags::BUFFER_SELECT)
        };
        // SAFETY: the request references no memory, and selects its buffer from a pool (1).
        unsafe { self.push(entry, Tag { op, index: socket.0 }) };
    }

    /// Cancels `op`. The cancel yields a [`Completion`] only if it does not find the request.
    pub fn cancel(&mut self, op: Op, socket: SocketId) {
        let entry = opcode::AsyncCancel::new(Tag { op, index: socket.0 }.into()).build();
        // SAFETY: a cancel points to no memory.
        unsafe { self.push(entry, Tag { op: op | Op::CANCEL, index: socket.0 }) };
    }

    pub fn connect(&mut self, socket: SocketId, fd: BorrowedFd<'_>, address: &SockAddr) {
        let entry = opcode::Connect::new(Fd(fd.as_raw_fd()), address.as_ptr().cast(), address.len()).build();
        // SAFETY: the kernel copies the address on submission, which happens before we return (2).
        unsafe { self.push(entry, Tag { op: Op::CONNECT, index: socket.0 }) };
        self.submit_all();
    }

    /// Reads at most `limit` bytes from `fd` into the spare capacity of `bytes`, without blocking.
    pub fn receive_now(&mut self, fd: BorrowedFd<'_>, bytes: &mut BytesMut, limit: usize) -> Result<usize> {
        self.send_and_receive(&[], &mut [], |_| fd, fd, bytes, limit)
    }

    /// [`Self::send`] and then [`Self::receive_now`] from `source`, in one enter.
    pub fn send_and_receive<'a>(
        &mut self,
        slices: &[IoSlice<'_>],
        batch: &mut [Outgoing],
        fd: impl Fn(SocketId) -> BorrowedFd<'a>,
        source: BorrowedFd<'_>,
        bytes: &mut BytesMut,
        limit: usize,
    ) -> Result<usize> {
        let spare = &mut bytes.spare_capacity_mut()[..limit];
        let entry = opcode::Recv::new(Fd(source.as_raw_fd()), spare.as_mut_ptr().cast(), spare.len() as u32)
            .flags(NONBLOCKING_FLAGS)
            .build();
        // SAFETY: `finish_immediate` follows, and nothing before it can unwind. `entry` covers exactly
        // `spare`, and both `spare` and `slices` stay borrowed until then (2).
        unsafe {
            self.push_sends(slices, batch, fd);
            self.push_immediate(entry);
        }
        self.finish_immediate(batch);
        let length = decode_result(self.immediate_results[batch.len()])?;
        assert!(length <= spare.len(), "completion is longer than its buffer");
        // SAFETY: the kernel initialised the next `length` bytes, which is within the capacity.
        unsafe { bytes.set_len(bytes.len() + length) };
        Ok(length)
    }

    /// Whether the last direct read left bytes or EOF in its socket.
    pub fn has_remaining_input(&self) -> bool {
        self.has_remaining_input
    }

    /// Sends `batch` in one enter, which also reaps other completions.
    pub fn send<'a>(
        &mut self,
        slices: &[IoSlice<'_>],
        batch: &mut [Outgoing],
        fd: impl Fn(SocketId) -> BorrowedFd<'a>,
    ) {
        // SAFETY: `finish_immediate` follows at once.
        unsafe { self.push_sends(slices, batch, fd) };
        self.finish_immediate(batch);
    }

    /// Resets `immediate_results`, and pushes a send for each entry of `batch`.
    ///
    /// # Safety
    /// `slices` must stay borrowed until `finish_immediate` has returned.
    unsafe fn push_sends<'a>(
        &mut self,
        slices: &[IoSlice<'_>],
        batch: &[Outgoing],
        fd: impl Fn(SocketId) -> BorrowedFd<'a>,
    ) {
        self.immediate_results.clear();
        self.headers.0.clear();
        // Requests point into `headers`, so it must not reallocate while they are pushed.
        self.headers.0.reserve(batch.len());
        let guard = AbortOnUnwind;
        for outgoing in batch {
            let fd = Fd(fd(outgoing.socket).as_raw_fd());
            let entry = match &slices[outgoing.slices.clone()] {
                [slice] => opcode::Send::new(fd, slice.as_ptr(), slice.len().min(i32::MAX as usize) as u32)
                    .flags(NONBLOCKING_FLAGS)
                    .build(),
                vectored => opcode::SendMsg::new(fd, self.headers.push_header(vectored))
                    .flags(NONBLOCKING_FLAGS as u32)
                    .build(),
            };
            // SAFETY: the caller keeps `slices` borrowed, and `headers` is neither reallocated nor cleared,
            // until the request has completed (2).
            unsafe { self.push_immediate(entry) };
        }
        mem::forget(guard);
    }

    /// Submits queued requests and reaps completions. Makes no system call if there are neither.
    pub fn poll_now(&mut self) {
        let flags = if self.may_receive() { EnterFlags::GETEVENTS } else { EnterFlags::empty() };
        if !self.ring.submission().is_empty() || (!flags.is_empty() && self.may_have_deferred_work()) {
            self.enter(0, flags, None);
        }
    }

    /// Repeats the enter while deferred task work remains and receive buffers are available.
    pub fn run_task_work(&mut self) {
        let limit = self.ring.params().sq_entries() as usize;
        for _ in 0..2 * limit / TASK_WORK_BATCH {
            if !(self.has_reaped && self.may_receive() && self.may_have_deferred_work()) {
                break;
            }
            self.enter(0, EnterFlags::GETEVENTS, None);
        }
    }

    /// Submits queued requests, and blocks until a completion or `timeout`.
    pub fn wait(&mut self, timeout: Option<Duration>) {
        let mut flags = EnterFlags::GETEVENTS;
        flags.set(EnterFlags::NO_IOWAIT, self.has_no_iowait());
        self.enter(1, flags, timeout);
    }

    pub fn has_unsubmitted(&mut self) -> bool {
        !self.ring.submission().is_empty()
    }

    /// May be a false positive: task work added while an enter runs other task work is run too, but can leave
    /// `IORING_SQ_TASKRUN` set. Only an enter that finds work clears the flag.
    pub fn may_have_deferred_work(&mut self) -> bool {
        let queue = self.ring.submission();
        queue.taskrun() || queue.cq_overflow()
    }

    /// # Safety
    /// Memory that `entry` points to must stay valid while the kernel may use it.
    unsafe fn push(&mut self, entry: Entry, tag: Tag) {
        let entry = entry.user_data(tag.into());
        // SAFETY: the caller keeps the memory valid.
        while self.fatal_error.is_none() && unsafe { self.ring.submission().push(&entry) }.is_err() {
            self.submit_all();
        }
        self.in_flight += usize::from(self.fatal_error.is_none());
    }

    /// # Safety
    /// Memory that `entry` points to must stay valid until `finish_immediate` has returned.
    unsafe fn push_immediate(&mut self, entry: Entry) {
        let tag = Tag { op: Op::IMMEDIATE, index: self.immediate_results.len() as u32 };
        // The default result, in case `fatal_error` is set before the request completes.
        self.immediate_results.push(-libc::EIO);
        self.pending_immediate_count += 1;
        // SAFETY: the caller keeps the memory valid until `finish_immediate` returns, which happens only when
        // the request has completed or can never run (3).
        unsafe { self.push(entry, tag) };
    }

    /// Waits for all immediate requests, and sets the results of `sends`, which were pushed first.
    fn finish_immediate(&mut self, sends: &mut [Outgoing]) {
        // An enter may complete up to twice `min_complete` items of task work. The sends satisfy the wait
        // immediately, so a higher `min_complete` completes more receives at no cost.
        let work_batch =
            sends.len().min(self.pending_immediate_count).min(self.pool(BufferSize::Small).available() / 2);
        let flags =
            if work_batch > 1 && !self.is_pool_low() { EnterFlags::GETEVENTS } else { EnterFlags::empty() };
        self.enter(work_batch, flags, None);
        while self.pending_immediate_count > 0 && self.fatal_error.is_none() {
            self.enter(1, EnterFlags::GETEVENTS, None);
        }
        for (outgoing, &result) in sends.iter_mut().zip(&self.immediate_results) {
            outgoing.sent =
                decode_result(result).or_else(|errno| if errno == Errno::AGAIN { Ok(0) } else { Err(errno) });
        }
    }

    pub fn submit_all(&mut self) {
        self.enter(0, EnterFlags::empty(), None);
        while !self.ring.submission().is_empty() && self.fatal_error.is_none() {
            self.enter(0, EnterFlags::GETEVENTS, None);
        }
    }

    fn enter(&mut self, min_complete: usize, flags: EnterFlags, timeout: Option<Duration>) {
        if self.fatal_error.is_some() {
            return;
        }
        let queued = self.ring.submission().len() as u32;
        let timeout = timeout.map(Timespec::from);
        let args = timeout.as_ref().map(|timeout| SubmitArgs::new().timespec(timeout));
        let flags = if args.is_some() { flags | EnterFlags::EXT_ARG } else { flags };
        self.counters.system_calls.add(1);
        // SAFETY: `args` has the layout that `EXT_ARG` requires and outlives the call. The memory that queued
        // requests reference is valid, as `push` requires.
        let result =
            unsafe { self.ring.submitter().enter(queued, min_complete as u32, flags.bits(), args.as_ref()) };
        match result.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO)) {
            // `EBUSY` and `EAGAIN` mean reap and retry, which every caller does.
            Ok(_) | Err(Errno::TIME | Errno::INTR | Errno::BUSY | Errno::AGAIN) => {}
            Err(errno) => self.fatal_error = Some(errno),
        }
        self.reap();
    }

    fn reap(&mut self) {
        let guard = AbortOnUnwind;
        let entries = self.ring.completion();
        self.has_reaped = !entries.is_empty();
        for entry in entries {
            let tag = Tag::from(entry.user_data());
            let flags = entry.flags();
            let result = decode_result(entry.result());
            let is_final = !cqueue::more(flags);
            self.in_flight -= usize::from(is_final);
            let payload = match (tag.op, cqueue::buffer_select(flags), result) {
                (op, _, Ok(_)) if op.contains(Op::CANCEL) => continue,
                (Op::IMMEDIATE, ..) => {
                    self.immediate_results[tag.index as usize] = entry.result();
                    self.pending_immediate_count -= 1;
                    if tag.index as usize + 1 == self.immediate_results.len() {
                        self.has_remaining_input = cqueue::sock_nonempty(flags);
                    }
                    continue;
                }
                (_, Some(id), _) => {
                    let pool = &mut self.pools[BufferSize::from_id(id) as usize];
                    // SAFETY: this completion is the kernel's only report that it wrote `result` bytes to
                    // buffer `id`.
                    let buffer = unsafe { pool.take(id, result.unwrap_or(0)) };
                    if buffer.is_empty() {
                        pool.provide(id, buffer.bytes);
                        Payload::None
                    } else {
                        Payload::Bytes(buffer)
                    }
                }
                (Op::ACCEPT, _, Ok(fd)) => {
                    // SAFETY: an accept's result is a new descriptor that nothing else owns.
                    Payload::Socket(unsafe { OwnedFd::from_raw_fd(fd as i32) })
                }
                _ => Payload::None,
            };
            let is_nonempty = cqueue::sock_nonempty(flags);
            self.completions.push_back(Completion { tag, result, payload, is_final, is_nonempty });
        }
        mem::forget(guard);
    }
}

impl Drop for Queues {
    /// The kernel tears a ring down asynchronously, and keeps its sockets open and its ports bound meanwhile.
    /// Cancelling every request first releases them promptly.
    fn drop(&mut self) {
        while self.in_flight > 0 && self.fatal_error.is_none() {
            let entry = opcode::AsyncCancel2::new(CancelBuilder::any()).build();
            // SAFETY: a cancel points to no memory.
            unsafe { self.push(entry, Tag { op: Op::CANCEL, index: 0 }) };
            self.enter(self.in_flight, EnterFlags::GETEVENTS, Some(CANCEL_RETRY_INTERVAL));
        }
        if self.in_flight == 0 || self.fatal_error.is_some() && self.in_flight == self.ring.submission().len()
        {
            // SAFETY: the kernel holds no request that could use the pools (4), and this is their last use.
            unsafe { ManuallyDrop::drop(&mut self.pools) };
        }
    }
}

impl MessageHeaders {
    fn push_header(&mut self, slices: &[IoSlice<'_>]) -> *const libc::msghdr {
        // SAFETY: a `msghdr` is integers and raw pointers, for which zero is valid.
        let mut header: libc::msghdr = unsafe { mem::zeroed() };
        // `IoSlice` has the layout of `iovec`, and a send only reads through the pointer.
        header.msg_iov = slices.as_ptr().cast_mut().cast();
        header.msg_iovlen = slices.len() as _;
        self.0.push(header);
        self.0.as_ptr().wrapping_add(self.0.len() - 1)
    }
}

/// Unwinding past requests that borrow the caller's memory would break (2). Only a bug here can
/// cause it.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

fn build_accept(fd: Fd, ioprio: u16) -> Entry {
    let no_address = std::ptr::null_mut();
    let mut entry = opcode::Accept::new(fd, no_address, no_address.cast()).flags(libc::SOCK_CLOEXEC).build();
    // SAFETY: an `Entry` is the kernel's `io_uring_sqe`, in which `ioprio` is the `u16` that follows
    // two bytes. The crate has no setter for it on an accept.
    unsafe { (&raw mut entry).cast::<u16>().add(1).write(ioprio) };
    entry
}

fn decode_result(result: i32) -> Result<usize> {
    usize::try_from(result).map_err(|_| Errno::from_raw_os_error(-result))
}
