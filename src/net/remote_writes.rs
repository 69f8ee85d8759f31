//! The state that a connection shares with other threads: their pending writes, and its status.
//!
//! The loop refuses further writes before it takes the last ones, so a write that was accepted is
//! always ahead of FIN.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;
use std::{fmt, io, mem};

use super::id::ConnId;
use crate::buffer::Reusable;
use crate::error::{Error, ErrorKind};
use crate::memory::{self, MemoryReservation, PressureLevel};
use crate::stream::{CloseReason, Connection, Options, OutputBuffer};
use crate::sync::IgnorePoison;
use crate::task::{Remote, check_may_block};

/// A snapshot of a connection's state, for other threads and for a linked connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Status {
    pub is_established: bool,
    pub is_full: bool,
    pub is_closed: bool,
    /// Its handler takes no more closures.
    pub is_closing: bool,
    high_water: usize,
    max_output: usize,
}

impl Status {
    fn new(options: &Options) -> Self {
        Self { high_water: options.high_water, max_output: options.max_output, ..Self::default() }
    }

    #[inline]
    pub fn of(state: &Connection) -> Self {
        let is_established = state.is_established();
        let is_full = state.is_full();
        let is_closed = !state.accepts_writes();
        Self {
            is_established,
            is_full,
            is_closed,
            is_closing: state.is_closing(),
            ..Self::new(state.options())
        }
    }
}

pub(super) struct RemoteWrites {
    pub owner: Arc<Remote>,
    shared: Mutex<Shared>,
    changed: Condvar,
    /// The part of the connection's own send queue that counts towards `max_output`.
    backlog: AtomicUsize,
}

#[derive(Default)]
pub(super) struct Shared {
    /// `None` until the loop has started a connect that another thread requested.
    id: Option<ConnId>,
    output: OutputBuffer,
    /// The writes that precede each posted closure, with the closure's sequence number. `output` follows them
    /// all.
    batches: VecDeque<(u64, OutputBuffer)>,
    batched_len: usize,
    batches_memory: MemoryReservation,
    /// How many closures have been posted, and how many of those have begun.
    posted_count: u64,
    started_count: u64,
    /// The loop has taken writes since the last trim.
    is_active: bool,
    /// A task that takes `output` has been posted.
    is_posted: bool,
    status: Status,
    /// Why writes are refused.
    closed: Option<(io::ErrorKind, String)>,
    waiters: usize,
}

impl Shared {
    pub fn is_writable(&self) -> bool {
        !self.is_closed()
            && !self.status.is_full
            && self.batched_len + self.output.len() <= self.status.high_water
    }

    /// Moves `output` to `batches`, as the batch that precedes a newly posted closure.
    pub fn end_batch(&mut self) {
        self.posted_count += 1;
        if self.output.len() > 0 {
            self.output.charge_shared();
            self.batched_len += self.output.len();
            self.batches.push_back((self.posted_count, mem::take(&mut self.output)));
            self.batches_memory.set(self.batches.capacity() * size_of::<(u64, OutputBuffer)>());
        }
        self.is_posted = true;
    }

    pub fn is_established(&self) -> bool {
        self.status.is_established
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    pub fn is_closing(&self) -> bool {
        self.status.is_closing
    }

    pub fn id(&self) -> Option<ConnId> {
        self.id
    }
}

/// Which writes the loop takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Batch {
    /// Those before the next closure.
    Earliest,
    /// Those after the last closure, unless any has yet to run.
    Latest,
    All,
}

pub(super) enum Pushed {
    /// The caller has to post the task that takes the writes.
    First,
    Queued,
    Closed,
    PastLimit(CloseReason),
}

impl RemoteWrites {
    pub fn new(owner: Arc<Remote>, options: &Options) -> Arc<Self> {
        let shared = Mutex::new(Shared { status: Status::new(options), ..Shared::default() });
        Arc::new(Self { owner, shared, changed: Condvar::new(), backlog: AtomicUsize::new(0) })
    }

    pub fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unpoisoned()
    }

    pub fn push(&self, length: usize, push: impl FnOnce(&mut OutputBuffer)) -> Pushed {
        let mut shared = self.lock();
        if shared.is_closed() {
            return Pushed::Closed;
        }
        let queued_len = shared.output.limited_len(length) + shared.batched_len;
        if queued_len + self.backlog.load(Relaxed) > shared.status.max_output {
            return Pushed::PastLimit(CloseReason::OutputLimit(shared.status.max_output));
        }
        if queued_len.max(length) > shared.status.high_water
            && memory::is_pressure_at(PressureLevel::Critical)
        {
            return Pushed::PastLimit(CloseReason::MemoryLimit(memory::buffer_budget()));
        }
        push(&mut shared.output);
        // The loop is lagging, so charge the shared buffers to the memory budget.
        if shared.output.len() > shared.status.high_water {
            shared.output.charge_shared();
        }
        if mem::replace(&mut shared.is_posted, true) { Pushed::Queued } else { Pushed::First }
    }

    /// Moves writes to the empty `output`. [`publish`](Self::publish) must follow.
    pub fn take(&self, batch: Batch, output: &mut OutputBuffer) {
        let shared = &mut *self.lock();
        // Writers must not see this queue as empty before `publish` reports the send queue that now holds the
        // bytes.
        shared.status.is_full |= shared.batched_len + shared.output.len() > shared.status.high_water;
        shared.is_active = true;
        shared.started_count = match batch {
            Batch::Earliest => shared.posted_count.min(shared.started_count + 1),
            Batch::Latest => shared.started_count,
            Batch::All => shared.posted_count,
        };
        while let Some((_, mut writes)) =
            shared.batches.pop_front_if(|(number, _)| *number <= shared.started_count)
        {
            output.append(&mut writes);
        }
        shared.batched_len -= output.len();
        if batch != Batch::Earliest && shared.started_count == shared.posted_count {
            shared.is_posted = false;
            output.append(&mut shared.output);
        }
    }

    /// Frees its buffers, unless they have been used since the last call. Returns whether it has kept them.
    pub fn trim(&self) -> bool {
        let mut shared = self.lock();
        let is_used = mem::take(&mut shared.is_active) || shared.batched_len + shared.output.len() > 0;
        if is_used {
            shared.output.trim();
        } else {
            shared.output = OutputBuffer::default();
        }
        if shared.batches.is_empty() {
            shared.batches = VecDeque::new();
            shared.batches_memory = MemoryReservation::default();
        }
        is_used
    }

    #[inline]
    pub fn set_backlog(&self, bytes: usize) {
        self.backlog.store(bytes, Relaxed);
    }

    pub fn publish(&self, id: ConnId, status: Status, reason: &CloseReason) {
        match reason {
            _ if !status.is_closed => {}
            // After the handshake, a protocol error may be the user's own type, whose `Display` is user code.
            CloseReason::Protocol(_) if status.is_established => {
                self.close(reason.io_kind(), "protocol error")
            }
            CloseReason::Local => self.close(io::ErrorKind::BrokenPipe, reason),
            _ => self.close(reason.io_kind(), reason),
        }
        let mut shared = self.lock();
        shared.id = Some(id);
        shared.status = status;
        self.notify(&shared);
    }

    /// Refuses further writes.
    pub fn close(&self, kind: io::ErrorKind, reason: impl fmt::Display) {
        let mut shared = self.lock();
        shared.closed.get_or_insert_with(|| (kind, reason.to_string()));
        self.notify(&shared);
    }

    fn notify(&self, shared: &Shared) {
        if shared.waiters > 0 {
            self.changed.notify_all();
        }
    }

    pub fn wait(&self, timeout: Duration, is_ready: fn(&Shared) -> bool) -> Result<(), Error> {
        let should_wait = |shared: &mut Shared| !is_ready(shared) && !shared.is_closed();
        let mut shared = self.lock();
        if should_wait(&mut shared) {
            check_may_block()?;
            self.owner.check_process()?;
            shared.waiters += 1;
            (shared, _) = self.changed.wait_timeout_while(shared, timeout, should_wait).unpoisoned();
            shared.waiters -= 1;
        }
        match &shared.closed {
            _ if is_ready(&shared) => Ok(()),
            Some((kind, reason)) => Err(Error::new(ErrorKind::Io(*kind), reason)),
            None => Err(Error::io("wait for the peer to read", io::ErrorKind::TimedOut)),
        }
    }
}
