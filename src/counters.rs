//! A loop's counters. The loop's thread writes them, and any thread reads them.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;

use crate::clock::nanos;

/// A number with one writer at a time, so an update is a plain load and store.
#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }

    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Ordering::Release);
    }

    #[inline]
    pub fn add(&self, amount: usize) {
        self.set(self.get().wrapping_add(amount as u64));
    }

    #[inline]
    pub fn subtract(&self, amount: usize) {
        self.set(self.get().wrapping_sub(amount as u64));
    }

    #[inline]
    pub fn add_time(&self, time: Duration) {
        self.set(self.get().wrapping_add(nanos(time)));
    }

    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.get())
    }
}

/// Returns the type name of user code. A function pointer is one word, so it can be stored atomically.
pub(crate) type Label = fn() -> &'static str;

/// The label while the service or the body of [`Counters::request`] runs.
pub(crate) const HTTP_REQUEST: &str = "an HTTP request";

/// A request's method and path, truncated to fit. It is untrusted input, and not yet escaped.
pub(crate) type RequestName = arrayvec::ArrayVec<u8, MAX_REQUEST_NAME>;
pub(crate) const MAX_REQUEST_NAME: usize = 92;

/// At least the number of `CloseReason` variants.
pub(crate) const CLOSE_REASON_SLOTS: usize = 32;

/// The buckets of the turn duration histogram: up to 1 µs, 2 µs, 4 µs and so on. The last is unbounded.
pub(crate) const TURN_BUCKETS: usize = 24;

/// The fields are described on the public snapshot, `Metrics`.
#[derive(Debug, Default)]
// Written for every task, so it must share no cache line with what submitters read.
#[repr(align(128))]
pub(crate) struct Counters {
    /// The user code that is running now.
    pub running: AtomicCell<Option<Label>>,
    /// The method and path of the HTTP request that was polled last.
    pub request: Mutex<RequestName>,
    /// Tasks started, by queue.
    pub tasks_run: [Counter; 2],
    /// Tasks queued by the loop's own thread, by queue.
    pub tasks_queued: [Counter; 2],
    pub callbacks: Counter,
    /// Batches of a `Parker`'s tasks. Only the watchdog reads it.
    pub parker_batches: Counter,
    pub turns: Counter,
    pub turn_times: [Counter; TURN_BUCKETS],
    pub io_time: Counter,
    pub task_time: Counter,
    pub spin_time: Counter,
    pub sleep_time: Counter,
    pub pending_timers: Counter,
    pub timers_fired: Counter,
    pub timer_lateness: Counter,
    /// Blocking jobs whose result has not been delivered. Only a shutdown reads it.
    pub blocking_jobs: Counter,
    pub connections: Counter,
    /// Accepted clients that are being handed off to this loop. Any listener's thread writes it.
    pub arriving: AtomicUsize,
    pub closed: [Counter; CLOSE_REASON_SLOTS],
    pub bytes_received: Counter,
    pub bytes_sent: Counter,
    pub sends: Counter,
    pub queued_output: Counter,
    pub undelivered_bytes: Counter,
    pub pauses: Counter,
    pub buffer_exhaustions: Counter,
    pub system_calls: Counter,
    /// The watchdog writes these two, and not the loop.
    pub stalls: Counter,
    pub is_stalled: AtomicBool,
}

impl Counters {
    /// Records a turn whose busy time was `time`.
    #[inline]
    pub fn end_turn(&self, time: Duration) {
        let bucket = nanos(time).div_ceil(1000).next_power_of_two().ilog2() as usize;
        self.turn_times[bucket.min(TURN_BUCKETS - 1)].add(1);
        self.running.store(None);
        self.turns.add(1);
    }

    /// Records that an I/O callback is about to run.
    #[inline]
    pub fn enter_callback(&self, label: Label) {
        self.callbacks.add(1);
        self.running.store(Some(label));
    }
}
