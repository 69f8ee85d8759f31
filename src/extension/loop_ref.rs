//! A reference to a loop that does not keep it running.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use crate::EventLoop;
use crate::clock::Time;
use crate::counters::{HTTP_REQUEST, MAX_REQUEST_NAME};
use crate::sync::IgnorePoison;
use crate::task::{QueueKind, Refusal, Remote, Scheduler, State};

/// Reaches a loop from any thread. Unlike an [`EventLoop`], it does not keep the loop running.
#[derive(Clone)]
pub struct LoopRef(pub(super) Arc<Remote>);

impl LoopRef {
    /// The loop that this thread runs.
    #[inline]
    pub fn current() -> Option<Self> {
        Scheduler::current().map(|scheduler| Self(scheduler.remote.clone()))
    }

    /// Whether the calling thread is this loop's.
    #[inline]
    pub fn is_current(&self) -> bool {
        self.0.is_current()
    }

    /// As [`EventLoop::state`].
    #[inline]
    pub fn state(&self) -> State {
        self.0.state()
    }

    /// Whether it is a [`TestLoop`](crate::testing::TestLoop), whose clock is virtual.
    pub fn is_test_loop(&self) -> bool {
        self.0.clock.is_manual()
    }

    /// Waits until a shutdown has begun.
    pub fn wait_for_shutdown(self) -> impl Future<Output = ()> + Send + Sync + Unpin {
        self.0.state_wakers.clone().wait_until(move || self.state() >= State::ShuttingDown)
    }

    /// When the shutdown in progress stops waiting for unfinished work, if it waits at all.
    pub fn shutdown_deadline(&self) -> Option<Instant> {
        self.0.lifecycle.deadline()
    }

    /// Whether the program continues after this loop's end, because it has called
    /// [`run_until`](crate::EventLoopGroup::run_until).
    pub fn is_awaited(&self) -> bool {
        self.0.lifecycle.is_awaited()
    }

    /// Queues `task`, which a full queue does not refuse. It is for continuing work that the loop has admitted.
    ///
    /// Returns false, and drops `task`, if the loop has shut down.
    #[inline]
    pub fn post(&self, task: impl FnOnce() + Send + 'static) -> bool {
        self.0.post(task).is_ok()
    }

    /// Runs `task` now if it can reach this loop's connections from here, and otherwise [posts](Self::post) it.
    #[inline]
    pub fn run_or_post(&self, task: impl FnOnce() + Send + 'static) -> bool {
        self.0.run_on_owner(task).is_ok()
    }

    /// Takes one slot in the task queue for work that is about to be [posted](Self::post), and starts the loop.
    ///
    /// # Errors
    /// As for [`EventLoop::execute`].
    pub fn admit(&self) -> Result<(), Refusal> {
        if self.0.bounds.is_none() && self.state() == State::Started {
            return Ok(());
        }
        self.0.push(QueueKind::Task, Time::ZERO, || {}).map_err(|rejected| rejected.reason())
    }

    /// Sets [`Stall::culprit`](crate::Stall::culprit) for the rest of the running task.
    #[inline]
    pub fn set_stall_label(&self, label: fn() -> &'static str) {
        self.0.counters.running.store(Some(label));
    }

    /// Sets [`Stall::request`](crate::Stall::request) for the rest of the running task, to the first
    /// [`MAX_REQUEST_NAME`](Self::MAX_REQUEST_NAME) bytes of `name`.
    #[inline]
    pub fn set_stall_request(&self, name: &[u8]) {
        let mut request = self.0.counters.request.lock().unpoisoned();
        request.clear();
        _ = request.try_extend_from_slice(&name[..name.len().min(Self::MAX_REQUEST_NAME)]);
        self.set_stall_label(|| HTTP_REQUEST);
    }

    /// The length of the longest name in a stall report.
    pub const MAX_REQUEST_NAME: usize = MAX_REQUEST_NAME;
}

impl From<&EventLoop> for LoopRef {
    fn from(event_loop: &EventLoop) -> Self {
        Self(event_loop.remote().clone())
    }
}

impl PartialEq for LoopRef {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for LoopRef {}

impl fmt::Debug for LoopRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LoopRef").field(&self.state()).finish()
    }
}
