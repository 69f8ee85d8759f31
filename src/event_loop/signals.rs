//! Installs signal handlers temporarily, and restores the previous actions afterwards.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::futex;
use rustix::time::{ClockId, Timespec, clock_gettime};

use crate::clock::nanos;
use crate::sync::IgnorePoison;
use crate::sys::{CaughtSignal, OnSignal, is_ignored};

/// When the last stop signal was delivered, in nanoseconds on the monotonic clock.
static LAST_STOP_SIGNAL_TIME: AtomicU64 = AtomicU64::new(0);

/// A bit for each signal number that requests a stop.
static STOP_SIGNAL_MASK: AtomicU32 = AtomicU32::new(0);

/// A futex that counts signals and wake-ups. Unlike a condition variable, a signal handler may use it.
static EVENT_COUNT: AtomicU32 = AtomicU32::new(0);

/// For each signal, the number of [`SignalGuard`]s and the handler that they share.
static HANDLERS: Mutex<BTreeMap<i32, (usize, CaughtSignal)>> = Mutex::new(BTreeMap::new());

/// An append-only linked list, so that a signal handler can traverse it without a lock.
static SLOTS: OnceLock<Box<SignalSlot>> = OnceLock::new();

/// Keeps the handler of one signal installed.
struct SignalGuard(i32);

impl SignalGuard {
    fn new(signal: i32) -> io::Result<Self> {
        match HANDLERS.lock().unpoisoned().entry(signal) {
            Entry::Occupied(mut caught) => caught.get_mut().0 += 1,
            Entry::Vacant(vacant) => {
                // The first call resolves the vDSO symbol, which is not async-signal-safe.
                let _ = clock_gettime(ClockId::Monotonic);
                vacant.insert((1, CaughtSignal::new::<SignalNotifier>(signal)?));
            }
        }
        Ok(Self(signal))
    }

    fn was_ignored(signal: i32) -> bool {
        let caught = HANDLERS.lock().unpoisoned();
        caught.get(&signal).map_or_else(|| is_ignored(signal), |(_, caught)| caught.was_ignored())
    }
}

impl Drop for SignalGuard {
    fn drop(&mut self) {
        if let Entry::Occupied(mut caught) = HANDLERS.lock().unpoisoned().entry(self.0) {
            caught.get_mut().0 -= 1;
            if caught.get().0 == 0 {
                caught.remove();
            }
        }
    }
}

pub(super) struct StopSignals {
    /// [`LAST_STOP_SIGNAL_TIME`] when the handlers were installed.
    initial_signal_time: u64,
    _guards: Vec<SignalGuard>,
}

impl StopSignals {
    pub fn install() -> io::Result<Self> {
        let initial_signal_time = LAST_STOP_SIGNAL_TIME.load(SeqCst);
        let mut signals = vec![libc::SIGINT, libc::SIGTERM];
        signals.retain(|&signal| !SignalGuard::was_ignored(signal));
        STOP_SIGNAL_MASK.store(signals.iter().map(|signal| 1 << signal).sum(), SeqCst);
        Ok(Self {
            initial_signal_time,
            _guards: signals.into_iter().map(SignalGuard::new).collect::<io::Result<_>>()?,
        })
    }

    /// When the last stop signal was delivered, if any was. Only differences between values are meaningful.
    pub fn last_signal_time(&self) -> Option<Duration> {
        let latest = LAST_STOP_SIGNAL_TIME.load(SeqCst);
        (latest != self.initial_signal_time).then(|| Duration::from_nanos(latest))
    }

    /// Read this before checking a condition, and then pass it to [`Self::wait`].
    pub fn event_count(&self) -> u32 {
        EVENT_COUNT.load(SeqCst)
    }

    /// Blocks until a signal, [`wake_signal_waiters`] or the deadline. It may also return early.
    pub fn wait(&self, event_count: u32, deadline: Option<Instant>) {
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let _ = futex::wait(&EVENT_COUNT, futex::Flags::PRIVATE, event_count, timeout.as_ref());
    }
}

/// Wakes every [`StopSignals::wait`].
pub(super) fn wake_signal_waiters() {
    EVENT_COUNT.fetch_add(1, SeqCst);
    let _ = futex::wake(&EVENT_COUNT, futex::Flags::PRIVATE, i32::MAX as u32);
}

struct SignalSlot {
    /// The signal number, or zero if the slot is free.
    signal: AtomicI32,
    /// Never closed, since a signal handler may be about to write to it.
    eventfd: OwnedFd,
    next: OnceLock<Box<SignalSlot>>,
}

/// An eventfd that becomes readable at each delivery of one signal.
pub(super) struct SignalFd {
    slot: &'static SignalSlot,
    _guard: SignalGuard,
}

impl SignalFd {
    pub fn new(signal: i32) -> io::Result<Self> {
        let mut link = &SLOTS;
        let slot = loop {
            match link.get() {
                Some(slot) if slot.signal.compare_exchange(0, signal, SeqCst, SeqCst).is_ok() => break slot,
                Some(slot) => link = &slot.next,
                None => {
                    let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
                    let _ =
                        link.set(Box::new(SignalSlot { signal: 0.into(), eventfd, next: OnceLock::new() }));
                }
            }
        };
        let caught = SignalGuard::new(signal).inspect_err(|_| slot.signal.store(0, SeqCst))?;
        Ok(Self { slot, _guard: caught })
    }

    pub fn try_clone_fd(&self) -> io::Result<OwnedFd> {
        self.slot.eventfd.try_clone()
    }

    /// Whether the signal has been delivered since the last call.
    pub fn take(&self) -> bool {
        rustix::io::read(&self.slot.eventfd, &mut [0; 8]).is_ok()
    }
}

impl Drop for SignalFd {
    fn drop(&mut self) {
        // Reserve the slot with -1 while clearing the eventfd, so that its next user sees no stale signal.
        self.slot.signal.store(-1, SeqCst);
        self.take();
        self.slot.signal.store(0, SeqCst);
    }
}

struct SignalNotifier;

impl OnSignal for SignalNotifier {
    fn on_signal(signal: i32) {
        for slot in std::iter::successors(SLOTS.get(), |slot| slot.next.get()) {
            if slot.signal.load(SeqCst) == signal {
                let _ = rustix::io::write(&slot.eventfd, &1u64.to_ne_bytes());
            }
        }
        if STOP_SIGNAL_MASK.load(SeqCst) & 1 << signal != 0 {
            let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
            // The value must increase even if the clock has not advanced.
            LAST_STOP_SIGNAL_TIME.fetch_max(nanos(now).max(LAST_STOP_SIGNAL_TIME.load(SeqCst) + 1), SeqCst);
            wake_signal_waiters();
        }
    }
}
