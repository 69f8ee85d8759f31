//! The budget, the bytes that are charged against it, and the levels of pressure.
//!
//! A buffer is charged when it is allocated and not when it is filled, so a loop that reuses its
//! buffers never writes to the shared count.

use std::mem;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::limits::MemoryLimits;
use crate::trim::PAGE;

/// The minimum number of freed bytes for which to release the allocator's free pages, which takes milliseconds.
const MIN_RELEASE_BYTES: usize = 8 * 1024 * 1024;

/// The sum of all charges, including `BORROWED`.
static TOTAL: AtomicUsize = AtomicUsize::new(0);
/// The highest `TOTAL` since the allocator last returned its free pages.
static PEAK: AtomicUsize = AtomicUsize::new(0);
/// The bytes of payloads that the application also owns, which closing a connection would probably not free.
static BORROWED: AtomicUsize = AtomicUsize::new(0);
static IS_BORROWED_COUNTED: AtomicBool = AtomicBool::new(false);
/// Usage that does not raise the [`PressureLevel`].
static EXEMPT: AtomicUsize = AtomicUsize::new(0);
/// The input of requests that wait for admission. It counts only towards [`PressureLevel::Critical`].
static WAITING: AtomicUsize = AtomicUsize::new(0);

static LIMITS: LazyLock<MemoryLimits> = LazyLock::new(MemoryLimits::for_current_process);
/// The default is a quarter of the limit, to allow for application data, socket buffers and fragmentation.
static BUDGET: LazyLock<AtomicUsize> =
    LazyLock::new(|| usize::try_from(LIMITS.lowest() / 4).unwrap_or(usize::MAX).into());

/// How many bytes the buffers of all the loops in this process may hold.
///
/// By default it is a quarter of the lowest of the cgroup's `memory.max` and `memory.high`, `RLIMIT_AS`,
/// `RLIMIT_DATA` and RAM. As [`buffer_usage`] approaches it, concurrent uploads are limited and accepts are
/// delayed, and connections that hold memory and make no progress close with
/// [`MemoryLimit`](crate::CloseReason::MemoryLimit).
#[inline]
pub fn buffer_budget() -> usize {
    BUDGET.load(Relaxed)
}

/// Changes the [`buffer_budget`].
pub fn set_buffer_budget(bytes: usize) {
    BUDGET.store(bytes, Relaxed);
}

/// How many bytes count against the [`buffer_budget`] now.
pub fn buffer_usage() -> usize {
    total_bytes().saturating_sub(if is_borrowed_counted() { 0 } else { BORROWED.load(Relaxed) })
}

#[inline]
pub(crate) fn total_bytes() -> usize {
    TOTAL.load(Relaxed)
}

pub(crate) fn is_borrowed_counted() -> bool {
    IS_BORROWED_COUNTED.load(Relaxed)
}

/// A level of pressure. Its value is the usage above which it begins, in eighths of the budget.
#[derive(Clone, Copy, Debug)]
pub(crate) enum PressureLevel {
    /// The number of concurrent uploads is limited.
    Low = 6,
    /// New connections are deferred, and those that make no progress are closed.
    Medium = 7,
    /// New requests are deferred too.
    High = 8,
    /// The newest connections are closed.
    Critical = 12,
}

impl PressureLevel {
    #[inline]
    fn threshold(self) -> usize {
        (buffer_budget() / 8).saturating_mul(self as usize)
    }
}

/// Whether the usage would be at [`PressureLevel::Low`] with nothing exempt.
#[inline]
pub(crate) fn needs_budget_check() -> bool {
    total_bytes() > PressureLevel::Low.threshold()
}

/// Whether the pressure is at `level` or higher.
#[inline]
pub(crate) fn is_pressure_at(level: PressureLevel) -> bool {
    total_bytes() > level.threshold() && usage_above(level) > 0
}

/// By how many bytes the usage is above the start of `level`. It is negative below that.
pub(crate) fn usage_above(level: PressureLevel) -> isize {
    let waiting_bytes = if matches!(level, PressureLevel::Critical) { 0 } else { WAITING.load(Relaxed) };
    let usage = buffer_usage().saturating_sub(EXEMPT.load(Relaxed) + waiting_bytes);
    (usage as isize).saturating_sub_unsigned(level.threshold())
}

/// Excludes `exempt_bytes` from the pressure level. Borrowed payloads are excluded too, unless the process is near
/// a memory limit.
pub(crate) fn update_exemptions(exempt_bytes: usize, waiting_bytes: usize) {
    WAITING.store(waiting_bytes, Relaxed);
    EXEMPT.store(exempt_bytes, Relaxed);
    let is_counted = needs_budget_check() && BORROWED.load(Relaxed) > 0 && LIMITS.is_near_any_limit();
    IS_BORROWED_COUNTED.store(is_counted, Relaxed);
}

/// Limits a read of `length` bytes to one page from `PressureLevel::Medium` on, since a pause takes effect only after a
/// read.
#[inline]
pub(crate) fn limit_read_len(length: usize) -> usize {
    if is_pressure_at(PressureLevel::Medium) { length.min(PAGE) } else { length }
}

/// Releases the allocator's free pages after a burst. `uncharged_bytes` is the amount freed that the budget does
/// not track.
pub(crate) fn release_free_pages(uncharged_bytes: usize) {
    let total = total_bytes();
    if uncharged_bytes >= MIN_RELEASE_BYTES
        || PEAK.load(Relaxed).saturating_sub(total) >= MIN_RELEASE_BYTES.max(total)
    {
        PEAK.store(total, Relaxed);
        crate::sys::release_free_heap();
    }
}

/// Adds `change` to the counters, with wrapping arithmetic.
pub(super) fn update_counters(change: usize, is_borrowed: bool) {
    if is_borrowed {
        BORROWED.fetch_add(change, Relaxed);
    }
    let total = TOTAL.fetch_add(change, Relaxed).wrapping_add(change);
    if total > PEAK.load(Relaxed) {
        PEAK.store(total, Relaxed);
    }
}

/// Bytes that count against the budget until this is dropped.
#[derive(Debug, Default)]
pub struct MemoryReservation(usize);

impl MemoryReservation {
    /// Reserves `bytes`. It never fails: the loops pause or close connections instead.
    #[inline]
    pub fn new(bytes: usize) -> Self {
        let mut reservation = Self(0);
        reservation.set(bytes);
        reservation
    }

    /// How many bytes it reserves.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.0
    }

    /// Resizes the reservation to `bytes`.
    #[inline]
    pub fn set(&mut self, bytes: usize) {
        if bytes != self.0 {
            let previous = mem::replace(&mut self.0, bytes);
            update_counters(bytes.wrapping_sub(previous), false);
        }
    }
}

impl Drop for MemoryReservation {
    #[inline]
    fn drop(&mut self) {
        self.set(0);
    }
}
