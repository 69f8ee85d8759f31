//! Shutdown and termination state, shared by a loop and its handles.

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::{Duration, Instant};

use super::drain::{ActivityLevel, GroupShutdown, ShutdownReport};
use crate::error::clone_io_error;
use crate::sync::IgnorePoison;

/// How a loop is to shut down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ShutdownRequest {
    Graceful {
        quiet_period: Duration,
        timeout: Duration,
    },
    /// For a signal or a drop: the loop terminates once its connections have closed, with no quiet period.
    AfterDrain {
        timeout: Duration,
    },
    Now,
}

impl ShutdownRequest {
    pub fn timeout(self) -> Duration {
        match self {
            Self::Graceful { timeout, .. } | Self::AfterDrain { timeout } => timeout,
            Self::Now => Duration::ZERO,
        }
    }
}

#[derive(Default)]
pub(crate) struct Lifecycle {
    /// Taken before the inbox's lock, never after.
    state: Mutex<LifecycleState>,
    terminated: Condvar,
    thread: Mutex<Option<JoinHandle<()>>>,
    thread_id: OnceLock<ThreadId>,
}

#[derive(Default)]
struct LifecycleState {
    request: Option<ShutdownRequest>,
    group: Option<GroupShutdown>,
    /// When a signal or a drop stops waiting for the connections.
    deadline: Option<Instant>,
    /// Set by `expire`: treat the shutdown timeout as elapsed.
    is_expired: bool,
    pending_work: usize,
    /// `EventLoopGroup::run_until` has been called.
    is_awaited: bool,
    is_terminated: bool,
    /// The error that terminated the loop.
    failure: Option<io::Error>,
    watcher: Option<fn()>,
}

impl LifecycleState {
    fn notify(&self) {
        if let Some(watcher) = self.watcher {
            watcher();
        }
    }
}

/// Returns now plus `timeout`, which is capped at `u32::MAX` seconds to prevent overflow.
fn deadline_after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(Duration::from_secs(u32::MAX.into()))
}

impl Lifecycle {
    fn lock(&self) -> MutexGuard<'_, LifecycleState> {
        self.state.lock().unpoisoned()
    }

    pub fn set_thread(&self, thread: JoinHandle<()>) {
        self.thread_id.get_or_init(|| thread.thread().id());
        *self.thread.lock().unpoisoned() = Some(thread);
    }

    /// Records `request` if it is the first. Returns the request in effect, or `None` if the loop has
    /// terminated.
    pub(super) fn record(&self, request: ShutdownRequest, group: &GroupShutdown) -> Option<ShutdownRequest> {
        let mut state = self.lock();
        if state.is_terminated {
            return None;
        }
        let is_first = state.request.is_none();
        if is_first {
            state.request = Some(request);
            state.group = Some(group.clone());
        }
        // A zero timeout sets no deadline for the queued tasks, but a later `ShutdownRequest::AfterDrain` does.
        if matches!(request, ShutdownRequest::AfterDrain { .. }) || (is_first && !request.timeout().is_zero())
        {
            state.deadline.get_or_insert_with(|| deadline_after(request.timeout()));
        }
        state.notify();
        state.request
    }

    pub fn request(&self) -> Option<ShutdownRequest> {
        self.lock().request
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.lock().deadline
    }

    /// Sets the deadline to `timeout` from now, unless it is already earlier.
    pub fn limit_deadline(&self, timeout: Duration) {
        let deadline = &mut self.lock().deadline;
        let limit = deadline_after(timeout);
        *deadline = Some(deadline.map_or(limit, |deadline| deadline.min(limit)));
    }

    pub(super) fn expire(&self) {
        self.lock().is_expired = true;
    }

    pub fn set_awaited(&self) {
        self.lock().is_awaited = true;
    }

    pub fn is_awaited(&self) -> bool {
        self.lock().is_awaited
    }

    pub fn is_expired(&self) -> bool {
        self.lock().is_expired
    }

    /// The shutdown's report. It exists from the request until the loop terminates.
    pub fn report(&self) -> Option<Arc<ShutdownReport>> {
        self.lock().group.as_ref().map(GroupShutdown::report)
    }

    /// Called by the loop with the level of its `connections`. Returns the maximum level over the group.
    pub fn set_activity(&self, connections: ActivityLevel) -> ActivityLevel {
        let mut state = self.lock();
        let level = if state.pending_work > 0 { ActivityLevel::Accepted } else { connections };
        state.group.as_mut().map_or(level, |group| group.set_activity(level))
    }

    /// Marks the loop as active immediately, since the sender may be the group's last active loop.
    pub(super) fn add_work(&self) {
        let mut state = self.lock();
        state.pending_work += 1;
        if let Some(group) = &mut state.group {
            group.set_activity(ActivityLevel::Accepted);
        }
    }

    /// Returns whether `pending_work` reached 0 during a shutdown.
    pub(super) fn remove_work(&self) -> bool {
        let mut state = self.lock();
        state.pending_work -= 1;
        state.pending_work == 0 && state.group.is_some()
    }

    /// Calls `publish`, which changes the loop's state, and then wakes the threads in `await_termination`.
    pub(super) fn terminate(&self, publish: impl FnOnce()) {
        // Drop `group` first, so that the warning is logged before a waiter can exit the process.
        let group = self.lock().group.take();
        drop(group);
        let mut state = self.lock();
        publish();
        state.is_terminated = true;
        state.notify();
        // `record` may have set `group` again while the lock was released.
        let group = state.group.take();
        drop(state);
        self.terminated.notify_all();
        drop(group);
    }

    /// Registers `watcher`, which is called at each shutdown request and at termination.
    pub fn watch(&self, watcher: fn()) {
        self.lock().watcher = Some(watcher);
    }

    pub fn set_failure(&self, error: &io::Error) {
        self.lock().failure = Some(clone_io_error(error));
    }

    pub fn failure(&self) -> Option<io::Error> {
        self.lock().failure.as_ref().map(clone_io_error)
    }

    /// Blocks until the loop has terminated and its thread has ended, and returns whether it has.
    pub fn await_termination(&self, deadline: Option<Instant>) -> bool {
        let timeout =
            deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        let is_alive = |state: &mut LifecycleState| !state.is_terminated;
        let (state, wait) = self.terminated.wait_timeout_while(self.lock(), timeout, is_alive).unpoisoned();
        drop(state);
        // A thread-local's destructor may drop a handle on the loop's thread, after the loop has terminated.
        // That thread must not join itself.
        if !wait.timed_out() && self.thread_id.get() != Some(&thread::current().id()) {
            // Hold the lock during the join, so that a second waiter also returns only after the thread has
            // exited.
            let mut thread = self.thread.lock().unpoisoned();
            let _ = thread.take().map(JoinHandle::join);
        }
        !wait.timed_out()
    }
}
