//! The thread-safe part of a loop.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::Wake;

use super::bound::QueueSemaphore;
use super::drain::GroupShutdown;
use super::inbox::{Inbox, QueueKind, State};
use super::lifecycle::{Lifecycle, ShutdownRequest};
use super::rejected::{Refusal, Rejected};
use super::state_wakers::StateWakers;
use crate::clock::{Clock, Time};
use crate::counters::Counters;
use crate::error::Error;

pub(crate) struct Remote {
    pub inbox: Inbox,
    pub clock: Clock,
    pub counters: Arc<Counters>,
    pub lifecycle: Lifecycle,
    pub bounds: Option<[QueueSemaphore; 2]>,
    /// Woken once a shutdown has begun, and once it has ended.
    pub state_wakers: Arc<StateWakers>,
    io_ratio: AtomicU8,
}

impl Remote {
    pub const DEFAULT_IO_RATIO: u8 = 50;

    pub fn new(clock: Clock, counters: Arc<Counters>, capacity: Option<usize>) -> Arc<Self> {
        Arc::new(Self {
            inbox: Inbox::new(),
            clock,
            counters,
            lifecycle: Lifecycle::default(),
            bounds: capacity.map(|capacity| QueueKind::BOTH.map(|_| QueueSemaphore::new(capacity))),
            state_wakers: Arc::default(),
            io_ratio: Self::DEFAULT_IO_RATIO.into(),
        })
    }

    #[inline]
    pub fn state(&self) -> State {
        self.inbox.state()
    }

    /// Whether the stall watchdog found the same task or callback running at its last two samples.
    pub fn is_stalled(&self) -> bool {
        self.counters.is_stalled.load(Ordering::Relaxed)
    }

    /// Fails in the child of a fork, where no part of the loop may be used, waited for or dropped.
    #[inline]
    pub fn check_process(&self) -> Result<(), Refusal> {
        self.inbox.check_process()
    }

    pub fn io_ratio(&self) -> u32 {
        self.io_ratio.load(Ordering::Relaxed).into()
    }

    pub fn set_io_ratio(&self, ratio: u32) -> Result<(), Error> {
        let Ok(ratio @ 1..=100) = u8::try_from(ratio) else {
            return Err(Error::invalid(format_args!("the I/O ratio {ratio} is outside 1 to 100")));
        };
        self.io_ratio.store(ratio, Ordering::Relaxed);
        Ok(())
    }

    /// Queues a user's task from another thread, and wakes the loop if it would sleep past `due`.
    #[inline]
    pub(super) fn push_remote<F: FnOnce() + Send + 'static>(
        &self,
        queue: QueueKind,
        due: Time,
        task: F,
    ) -> Result<(), Rejected<F>> {
        match &self.bounds {
            None => self.inbox.push_remote::<F, true>(queue, due, task),
            Some(bounds) => self.push_bounded(&bounds[queue as usize], queue, due, task),
        }
    }

    /// Lazy tasks can fill the queue of a sleeping loop, so a non-lazy submitter that finds it full wakes the
    /// loop.
    fn push_bounded<F: FnOnce() + Send + 'static>(
        &self,
        bound: &QueueSemaphore,
        queue: QueueKind,
        due: Time,
        task: F,
    ) -> Result<(), Rejected<F>> {
        if let Err(refusal) = self.check_process() {
            return Err(Rejected::new(refusal, task));
        }
        let is_lazy = due == Time::NEVER;
        if !bound.try_acquire() {
            if self.state() >= State::Shutdown {
                return Err(Rejected::new(Refusal::ShutDown, task));
            }
            if !is_lazy {
                self.inbox.wake();
            }
            return Err(Rejected::new(Refusal::Full, task));
        }
        self.inbox.push_remote::<F, true>(queue, due, task).inspect_err(|_| bound.release())?;
        // A blocked submitter may have woken the loop between `try_acquire` and the push, so wake it again.
        if is_lazy && bound.has_waiters() {
            self.inbox.wake();
        }
        Ok(())
    }

    #[inline]
    pub(super) fn try_acquire_slot(&self, queue: QueueKind) -> Result<(), Refusal> {
        match &self.bounds {
            Some(bounds) if !bounds[queue as usize].try_acquire() => Err(Refusal::Full),
            _ => Ok(()),
        }
    }

    /// Advances to `state`, starting the loop first if necessary.
    pub fn advance(&self, state: State) -> Result<(), Refusal> {
        self.inbox.advance(state)?;
        if state >= State::Shutdown
            && let Some(bounds) = &self.bounds
        {
            bounds.iter().for_each(QueueSemaphore::close);
        }
        Ok(())
    }

    /// Only the first `request` takes effect.
    pub fn request_shutdown(&self, request: ShutdownRequest, group: &GroupShutdown) {
        let Some(request) = self.lifecycle.record(request, group) else { return };
        let state = if request == ShutdownRequest::Now { State::Shutdown } else { State::ShuttingDown };
        // If the thread cannot be started, no task was ever accepted, so terminating here loses none.
        if self.state() < state && self.advance(state).is_err() && !self.terminate_unstarted() {
            let _ = self.advance(state);
        }
        self.state_wakers.wake_all();
    }

    /// Ends a graceful shutdown as if its timeout had passed.
    pub fn expire_deadline(&self) {
        self.lifecycle.expire();
        self.inbox.wake();
    }

    /// Terminates a loop that never had a thread. Returns false if it has started.
    pub fn terminate_unstarted(&self) -> bool {
        let ended = self.inbox.terminate_unstarted();
        if ended {
            self.mark_terminated();
        }
        ended
    }

    pub fn mark_terminated(&self) {
        self.lifecycle.terminate(|| _ = self.advance(State::Terminated));
        self.state_wakers.wake_all();
    }

    /// Tasks that are queued and have not started.
    pub fn pending(&self, queue: QueueKind) -> usize {
        // Read `tasks_run` first, so that it cannot exceed `pushed + tasks_queued`.
        let run_count = self.counters.tasks_run[queue as usize].get();
        let Ok(pushed) = self.inbox.lock_unless_forked().map(|queued| queued.pushed[queue as usize]) else {
            return 0;
        };
        (pushed + self.counters.tasks_queued[queue as usize].get() - run_count) as usize
    }

    /// The number of times that another thread has woken the loop.
    pub fn wakeups(&self) -> u64 {
        self.inbox.lock_unless_forked().map_or(0, |queued| queued.wakeups)
    }
}

/// Wakes the loop for one more turn.
impl Wake for Remote {
    fn wake(self: Arc<Self>) {
        self.inbox.wake();
    }
}

/// A guard for work in transit to a loop. A graceful shutdown keeps draining while one exists, as it does for
/// an accepted connection.
pub(crate) struct PendingWork(Arc<Remote>);

impl PendingWork {
    pub fn new(remote: &Arc<Remote>) -> Self {
        remote.lifecycle.add_work();
        Self(remote.clone())
    }
}

impl Drop for PendingWork {
    fn drop(&mut self) {
        if self.0.lifecycle.remove_work() {
            self.0.inbox.wake();
        }
    }
}
