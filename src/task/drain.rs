//! State shared by the loops of one shutdown: their remaining activity, and the counts of aborted work.

use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use crate::sync::IgnorePoison;

/// What keeps a shutdown in its drain stage. Each level includes those below it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ActivityLevel {
    Idle,
    /// Only outbound connections remain.
    Dialled,
    /// An accepted connection or a `PendingWork` remains.
    Accepted,
}

/// The amounts of unfinished work that a shutdown aborted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct AbortedCounts {
    pub connections: usize,
    pub unsent_bytes: usize,
    pub blocking_jobs: usize,
}

/// One loop's handle to a group's shutdown. It starts as [`ActivityLevel::Accepted`].
#[derive(Clone)]
pub(crate) struct GroupShutdown {
    accepted: LatchRef,
    dialled: LatchRef,
    report: Arc<ShutdownReport>,
}

impl GroupShutdown {
    /// `loops` are woken each time that the group's activity level decreases.
    pub fn new(loops: Vec<Waker>) -> Self {
        Self { accepted: LatchRef::new(loops.clone()), dialled: LatchRef::new(loops), report: Arc::default() }
    }

    /// Sets this loop's level, and returns the maximum over the group. Once every loop has left a level,
    /// entering it again affects only the calling loop.
    pub(super) fn set_activity(&mut self, level: ActivityLevel) -> ActivityLevel {
        let has_accepted = self.accepted.set_held(level >= ActivityLevel::Accepted);
        let has_dialled = self.dialled.set_held(level >= ActivityLevel::Dialled);
        level.max(match (has_accepted, has_dialled) {
            (true, _) => ActivityLevel::Accepted,
            (false, true) => ActivityLevel::Dialled,
            (false, false) => ActivityLevel::Idle,
        })
    }

    pub(super) fn report(&self) -> Arc<ShutdownReport> {
        self.report.clone()
    }
}

/// Wakes the loops when the last of them releases it.
struct Latch(Vec<Waker>);

impl Drop for Latch {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Waker::wake);
    }
}

#[derive(Clone)]
struct LatchRef {
    latch: Weak<Latch>,
    held: Option<Arc<Latch>>,
}

impl LatchRef {
    fn new(loops: Vec<Waker>) -> Self {
        let latch = Arc::new(Latch(loops));
        Self { latch: Arc::downgrade(&latch), held: Some(latch) }
    }

    /// Returns whether any loop holds the latch.
    fn set_held(&mut self, is_held: bool) -> bool {
        self.held = if is_held { self.latch.upgrade() } else { None };
        self.latch.strong_count() > 0
    }
}

/// Accumulates the shutdown's single warning, which is logged when the last loop terminates or the wait for
/// the loops times out.
#[derive(Default)]
pub(crate) struct ShutdownReport(Mutex<ShutdownTotals>);

#[derive(Default)]
struct ShutdownTotals {
    aborted: AbortedCounts,
    running_loops: usize,
    is_logged: bool,
}

impl ShutdownReport {
    pub fn add(&self, counts: AbortedCounts) {
        let aborted = &mut self.0.lock().unpoisoned().aborted;
        aborted.connections += counts.connections;
        aborted.unsent_bytes += counts.unsent_bytes;
        aborted.blocking_jobs += counts.blocking_jobs;
    }

    /// Counts a loop that is still running after the timeout, and its `unfinished` work.
    pub fn add_running_loop(&self, unfinished: AbortedCounts) {
        self.add(unfinished);
        self.0.lock().unpoisoned().running_loops += 1;
    }

    pub fn log(&self) {
        let logged = ShutdownTotals { is_logged: true, ..ShutdownTotals::default() };
        let ShutdownTotals { aborted, running_loops, is_logged } =
            std::mem::replace(&mut *self.0.lock().unpoisoned(), logged);
        if is_logged || (aborted == AbortedCounts::default() && running_loops == 0) {
            return;
        }
        let AbortedCounts { connections, unsent_bytes, blocking_jobs } = aborted;
        let running = match running_loops {
            0 => String::new(),
            count => format!("; {count} loops are still running after the shutdown timeout"),
        };
        log::warn!(
            "the shutdown aborted {connections} connections, {unsent_bytes} unsent bytes and \
             {blocking_jobs} blocking jobs{running}"
        );
    }
}

impl Drop for ShutdownReport {
    fn drop(&mut self) {
        self.log();
    }
}
