//! One flow's account of the loop's time, and what follows from it: its list, its rank and its read size.
//!
//! 1. A share adds its cost to the flow's `debt`. The flow repays that while it is idle, at the rate at
//!    which each of the other flows is served, or else by waiting in the backlog.
//! 2. So a flow with no debt has used less than an equal share. It is *sparse*.

use super::{Micros, QUANTUM, SHORT_QUANTUM};
use crate::selector::READ_SIZE;

/// What a share costs that no clock around its handler sees, which is mostly its batched send.
pub(crate) const SHARE_COST: Micros = 4;
/// Roughly what the kernel copies in a microsecond.
pub(crate) const BYTES_PER_MICRO: usize = 8 * 1024;

/// A share that moves this many bytes is not small.
pub(crate) const SMALL_BYTES: usize = 1024;

/// A flow of small requests, or one that serves many clients, competes with this many flows of other kinds at most.
const MAX_COMPETITORS: u32 = 8;

/// Idle time counts up to this, which bounds the burst that a sparse flow may have.
const CREDIT_WINDOW: Micros = 20_000;

/// A flow is not charged for a share that is unusually slow, up to a quantum, once in this many.
const INTERRUPT_INTERVAL: u8 = 32;

const MIN_READ_SIZE: usize = 2 * 1024;
const FIRST_READ_SIZE: usize = 8 * 1024;

/// The estimated cost of a share that moves `bytes`.
#[inline]
pub(crate) fn estimate_cost(bytes: usize) -> Micros {
    SHARE_COST + (bytes / BYTES_PER_MICRO) as Micros
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug)]
    pub(super) struct Flags: u8 {
        /// It serves many clients.
        const SHARED = 1;
        const SERVED_THIS_TURN = 1 << 2;
        /// Its send waits for a turn, and not for the next flush.
        const SEND_DEFERRED = 1 << 3;
        /// It has had a share that [`Flow::settle`] has not seen.
        const UNSETTLED = 1 << 4;
        /// That share read more than half of its read size.
        const FILLED_READ = 1 << 5;
        /// Its read size was halved just before that share.
        const HALVED = 1 << 6;
        /// The last settled share moved [`SMALL_BYTES`] or more.
        const MOVED_BULK = 1 << 7;
        /// Its settled shares are short and move few bytes.
        const SMALL = 1 << 1;
    }
}

/// The part of the loop that a flow may use.
#[derive(Clone, Copy)]
pub(super) struct Rate {
    /// Idle time repays debt at one over this.
    idle_divisor: u32,
    /// Its credit is at most [`CREDIT_WINDOW`] over this.
    credit_divisor: u32,
    /// How many flows it counts as.
    pub weight: u32,
}

impl Rate {
    /// The rate of a flow beside `others`, of which `small_count` are small.
    #[inline]
    pub fn new(flags: Flags, others: u32, small_count: u32) -> Self {
        let few = others.min(MAX_COMPETITORS);
        if flags.contains(Flags::SHARED) {
            Self { idle_divisor: few, credit_divisor: few, weight: (others / MAX_COMPETITORS).max(1) }
        } else if flags.contains(Flags::SMALL) {
            Self { idle_divisor: few.max(small_count), credit_divisor: others, weight: 1 }
        } else {
            Self { idle_divisor: others, credit_divisor: others, weight: 1 }
        }
    }
}

/// Every socket has one, so its fields are narrow. They saturate, except for `mark`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Flow {
    /// Microseconds. A negative debt is credit.
    debt: i32,
    /// With no job in a list, the low bits of the queue's clock at the end of its last share. Otherwise those
    /// of the virtual time at which its last job starts.
    mark: Micros,
    /// What was measured since the last settling.
    bytes: u32,
    time: u16,
    /// The time of the last settled share.
    last_time: u16,
    pub flags: Flags,
    /// Its jobs in the lists. A read and a send may wait at the same time.
    job_count: u8,
    /// Shares until a slow one may be put down to an interrupt again.
    interrupt_delay: u8,
    read_size_log2: u8,
}

fn narrow(value: Micros) -> u16 {
    value.try_into().unwrap_or(u16::MAX)
}

impl Flow {
    /// It starts with all the credit that a flow can have.
    pub fn new(flags: Flags) -> Self {
        Self {
            debt: -CREDIT_WINDOW.cast_signed(),
            mark: 0,
            bytes: 0,
            time: 0,
            last_time: 0,
            flags,
            job_count: 0,
            interrupt_delay: 0,
            read_size_log2: FIRST_READ_SIZE.ilog2() as u8,
        }
    }

    /// The most bytes to read for one share.
    #[inline]
    pub fn read_size(&self) -> usize {
        1 << self.read_size_log2
    }

    /// Whether its shares are small, the unsettled one included.
    pub fn is_small_so_far(&self) -> bool {
        self.flags.contains(Flags::SMALL)
            && Micros::from(self.time) < SHORT_QUANTUM
            && (self.bytes as usize) < SMALL_BYTES
    }

    #[inline]
    pub fn add_debt(&mut self, time: Micros) {
        self.debt = self.debt.saturating_add_unsigned(time);
    }

    /// Charges `time`, for `off_cpu` of which the thread did not run. Returns the charge.
    ///
    /// A preemption or an interrupt is not the flow's doing, but a blocking or costly call is. Only those are
    /// repeated, so time that may be either counts as far as the last share makes it plausible.
    #[inline]
    pub fn add_time(&mut self, time: Micros, off_cpu: Micros) -> Micros {
        let plausible = time.min(2 * Micros::from(self.last_time) + SHARE_COST);
        let mut charge = time.saturating_sub(off_cpu).max(plausible);
        self.time = self.time.saturating_add(narrow(charge));
        if charge > plausible && self.interrupt_delay == 0 {
            self.interrupt_delay = INTERRUPT_INTERVAL;
            charge = charge.saturating_sub(QUANTUM).max(plausible);
        }
        self.add_debt(charge);
        charge
    }

    #[inline]
    pub fn add_bytes(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_add(bytes as u32);
    }

    #[inline]
    pub fn add_read(&mut self, bytes: usize) {
        self.add_bytes(bytes);
        if bytes > self.read_size() / 2 {
            self.flags |= Flags::FILLED_READ;
        }
    }

    /// Closes the account of the last share, with all that followed from it. Estimates the next.
    #[inline]
    pub fn settle(&mut self) -> Micros {
        let (time, last_time) = (Micros::from(self.time), Micros::from(self.last_time));
        if !self.flags.contains(Flags::UNSETTLED) {
            return SHARE_COST + last_time;
        }
        let cost = estimate_cost(self.bytes as usize).max(SHARE_COST + time);
        self.add_debt(cost - time);
        // One slow share may have been an interrupt, and one short read the end of a long message.
        let is_bulk = self.bytes as usize >= SMALL_BYTES;
        let is_short = if self.flags.contains(Flags::SMALL) {
            time.min(last_time) < SHORT_QUANTUM && time < QUANTUM
        } else {
            time.max(last_time) < SHORT_QUANTUM
        };
        self.flags.set(Flags::SMALL, is_short && !is_bulk && !self.flags.contains(Flags::MOVED_BULK));
        self.flags.set(Flags::MOVED_BULK, is_bulk);
        if self.flags.contains(Flags::FILLED_READ) {
            self.resize_reads(time, last_time);
        }
        self.flags -= Flags::UNSETTLED | Flags::FILLED_READ;
        self.last_time = std::mem::take(&mut self.time);
        self.bytes = 0;
        cost.max(SHARE_COST + last_time)
    }

    /// Sizes reads so that handling one takes half a quantum. That shortens a deep pipeline's share. It does
    /// nothing for a handler that is slow for each call, so a halving that has not helped is more than undone.
    fn resize_reads(&mut self, time: Micros, last_time: Micros) {
        let target = QUANTUM / 2;
        let size = if time <= target {
            self.read_size() * (target / time.max(1)) as usize
        } else if self.flags.contains(Flags::HALVED) && time > last_time * 3 / 4 {
            self.read_size() * 4
        } else if last_time > target {
            MIN_READ_SIZE.max(self.read_size() / 2)
        } else {
            self.read_size()
        };
        self.flags.set(Flags::HALVED, size < self.read_size());
        self.read_size_log2 = size.min(READ_SIZE).ilog2() as u8;
    }

    #[inline]
    pub fn has_job(&self) -> bool {
        self.job_count > 0
    }

    /// Starts its idle time, unless it has a job.
    #[inline]
    pub fn begin_idle_time(&mut self, clock: Micros) {
        if !self.has_job() {
            self.mark = clock;
        }
    }

    /// Adds a job, which takes over the debt that the flow's idle time has not repaid (1). Returns how long after
    /// `virtual_time` the job starts, which is zero if the flow is sparse.
    #[inline]
    pub fn add_job(&mut self, clock: Micros, virtual_time: Micros, rate: Rate) -> Micros {
        let (idle_time, last_start) = if self.has_job() {
            (0, self.mark.wrapping_sub(virtual_time).cast_signed().max(0).cast_unsigned())
        } else {
            (clock.wrapping_sub(self.mark), 0)
        };
        let max_credit = (CREDIT_WINDOW / rate.credit_divisor.max(1)).cast_signed();
        let debt = self.debt.saturating_sub_unsigned(idle_time / rate.idle_divisor.max(1)).max(-max_credit);
        let own_delay = debt.max(0).cast_unsigned().div_ceil(rate.weight);
        let delay = if rate.weight > 1 { own_delay } else { last_start.saturating_add(own_delay) };
        self.debt = debt.min(0);
        self.mark = virtual_time.wrapping_add(delay);
        self.job_count = self.job_count.saturating_add(1);
        delay
    }

    /// Credits a wait that was longer than its debt called for, as when another flow's call was long.
    pub fn refund_wait(&mut self, excess_wait: Micros, others: u32) {
        let weight = Rate::new(self.flags, others, 0).weight;
        self.debt = self.debt.saturating_sub_unsigned(excess_wait.saturating_mul(weight));
    }

    /// Begins the share of a job, which has not waited for `debt_left`.
    #[inline]
    pub fn begin_share(&mut self, debt_left: Micros) {
        self.job_count = self.job_count.saturating_sub(1);
        self.interrupt_delay = self.interrupt_delay.saturating_sub(1);
        self.flags |= Flags::UNSETTLED;
        // The start of a later job includes that debt already.
        if !self.has_job() {
            self.add_debt(debt_left);
        }
    }
}
