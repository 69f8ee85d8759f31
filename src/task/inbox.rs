//! A loop's cross-thread task queue, and the lock that orders submissions, parking and state changes.
//!
//! 1. Posting, parking and changing state all hold the lock. So a task is either rejected or seen by the
//!    loop's final check, and either seen before the loop parks or followed by a wake-up.
//! 2. Whoever wakes the loop takes the waker, so one sleep costs at most one system call.
//! 3. `flags` is set whenever there is something to collect. It lets the loop check without the lock.
//! 4. After a fork the lock is never waited for, since its holder may not exist.

use std::io;
use std::task::Waker;

use crossbeam_utils::CachePadded;

use super::buffer::SendTaskBuffer;
use super::fork::Generation;
use super::rejected::{Refusal, Rejected};
use super::timers::TimerId;
use crate::clock::Time;
use crate::sync::atomic::{AtomicU8, Ordering};
use crate::sync::{IgnorePoison, Mutex, MutexGuard};

/// A sleeping loop is woken once other threads have cancelled this many timers.
const CANCELLED_TIMERS_PER_WAKE: usize = 1024;

/// `POSTED` is set by every notification, and `POSTED_TAIL` also by a tail task.
const POSTED: u8 = 1;
const POSTED_TAIL: u8 = 2;

/// The two queues that hold closures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QueueKind {
    Task,
    Tail,
}

impl QueueKind {
    pub const BOTH: [Self; 2] = [Self::Task, Self::Tail];
}

/// A loop's lifecycle state. States only move forward, and compare in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum State {
    /// Built, with no thread yet. The first piece of work starts one.
    NotStarted,
    /// Running.
    Started,
    /// Draining connections or waiting for the quiet period to elapse. Tasks are still accepted.
    ShuttingDown,
    /// Refusing new work, and finishing what it accepted.
    Shutdown,
    /// Finished, with its descriptors closed.
    Terminated,
}

const STATES: [State; 5] =
    [State::NotStarted, State::Started, State::ShuttingDown, State::Shutdown, State::Terminated];

/// Starts the loop's thread.
pub(crate) type Starter = Box<dyn FnMut() -> io::Result<()> + Send>;

pub(crate) struct Inbox {
    queued: CachePadded<Mutex<RemoteQueue>>,
    flags: CachePadded<AtomicU8>,
    state: AtomicU8,
    generation: Generation,
}

#[derive(Default)]
pub(super) struct RemoteQueue {
    pub tasks: [SendTaskBuffer; 2],
    pub cancelled_timers: Vec<Option<TimerId>>,
    /// The total number of tasks posted to each queue.
    pub pushed: [u64; 2],
    pub wakeups: u64,
    /// A copy of [`Inbox::flags`].
    flags: u8,
    /// While the loop is parked: its wake-up deadline, and the waker that interrupts the wait.
    parked: Option<(Time, Waker)>,
    starter: Option<Starter>,
}

impl Inbox {
    pub fn new() -> Self {
        Self {
            queued: CachePadded::default(),
            flags: CachePadded::new(AtomicU8::new(0)),
            state: AtomicU8::new(State::NotStarted as u8),
            generation: Generation::current(),
        }
    }

    #[inline]
    pub fn state(&self) -> State {
        if self.check_process().is_ok() { self.stored_state() } else { State::Terminated }
    }

    /// [`Self::state`] for a caller that cannot be in the child of a fork.
    #[inline]
    pub(super) fn stored_state(&self) -> State {
        STATES[usize::from(self.state.load(Ordering::Acquire))]
    }

    /// Whether the loop still accepts tasks, for a caller that cannot be in the child of a fork.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.state.load(Ordering::Acquire) < State::Shutdown as u8
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, RemoteQueue> {
        self.queued.lock().unpoisoned()
    }

    /// [`Self::lock`] for a caller that may be in the child of a fork.
    #[inline]
    pub(super) fn lock_unless_forked(&self) -> Result<MutexGuard<'_, RemoteQueue>, Refusal> {
        self.check_process().map(|()| self.lock())
    }

    #[inline]
    pub(super) fn check_process(&self) -> Result<(), Refusal> {
        if self.generation == Generation::current() { Ok(()) } else { Err(Refusal::Forked) }
    }

    pub fn start_with(&self, starter: Starter) {
        self.lock().starter = Some(starter);
    }

    /// Queues `task`, and wakes the loop if it would otherwise sleep past `due`.
    #[inline]
    pub(super) fn push_remote<F, const HOLDS_SLOT: bool>(
        &self,
        queue: QueueKind,
        due: Time,
        task: F,
    ) -> Result<(), Rejected<F>>
    where
        F: FnOnce() + Send + 'static,
    {
        let mut queued = match self.lock_unless_forked() {
            Ok(queued) => queued,
            Err(refusal) => return Err(Rejected::new(refusal, task)),
        };
        let due = match self.check_admission(&mut queued, due) {
            Ok(due) => due,
            Err(refusal) => return Err(Rejected::new(refusal, task)),
        };
        queued.tasks[queue as usize].push::<F, HOLDS_SLOT>(task);
        queued.pushed[queue as usize] += 1;
        if queue == QueueKind::Tail {
            self.set_flag(&mut queued, POSTED_TAIL);
        }
        self.notify(queued, due);
        Ok(())
    }

    /// Records a timer that another thread cancelled. `timer` is `None` if the loop has not inserted it yet.
    pub(super) fn push_cancelled_timer(&self, timer: Option<TimerId>) {
        if let Ok(mut queued) = self.lock_unless_forked()
            && self.is_open()
        {
            queued.cancelled_timers.push(timer);
            let due = if queued.cancelled_timers.len() < CANCELLED_TIMERS_PER_WAKE {
                Time::NEVER
            } else {
                Time::ZERO
            };
            self.notify(queued, due);
        }
    }

    /// Checks that the loop accepts a task, and returns the time by which it must wake for one due at `due`.
    #[inline]
    fn check_admission(&self, queued: &mut RemoteQueue, due: Time) -> Result<Time, Refusal> {
        match self.stored_state() {
            State::Started => Ok(due),
            State::NotStarted => self.start(queued).map(|()| due),
            // Wake now: a task that ran at the end of the quiet period would restart that period.
            State::ShuttingDown => Ok(Time::ZERO),
            State::Shutdown | State::Terminated => Err(Refusal::ShutDown),
        }
    }

    #[cold]
    fn start(&self, queued: &mut RemoteQueue) -> Result<(), Refusal> {
        if let Some(starter) = &mut queued.starter {
            starter().map_err(|error| Refusal::NoThread(error.kind()))?;
        }
        queued.starter = None;
        self.state.store(State::Started as u8, Ordering::Release);
        Ok(())
    }

    #[inline]
    fn set_flag(&self, queued: &mut RemoteQueue, flag: u8) {
        // Written only on a change, so that a loop reading it keeps its cache line.
        if queued.flags & flag == 0 {
            queued.flags |= flag;
            self.flags.store(queued.flags, Ordering::Release);
        }
    }

    #[inline]
    fn notify(&self, mut queued: MutexGuard<'_, RemoteQueue>, due: Time) {
        self.set_flag(&mut queued, POSTED);
        if let Some((_, waker)) = queued.parked.take_if(|(wake_deadline, _)| due < *wake_deadline) {
            queued.wakeups += 1;
            drop(queued);
            waker.wake();
        }
    }

    /// Wakes the loop for one more turn.
    pub fn wake(&self) {
        if let Ok(queued) = self.lock_unless_forked() {
            self.notify(queued, Time::ZERO);
        }
    }

    /// Advances to `state`, starting the loop first if necessary, and wakes it.
    pub fn advance(&self, state: State) -> Result<(), Refusal> {
        let mut queued = self.lock_unless_forked()?;
        if self.stored_state() == State::NotStarted {
            self.start(&mut queued)?;
        }
        self.state.store(self.stored_state().max(state) as u8, Ordering::Release);
        self.notify(queued, Time::ZERO);
        Ok(())
    }

    /// Terminates a `NotStarted` loop without spawning its thread. Returns false in any other state.
    pub fn terminate_unstarted(&self) -> bool {
        let mut queued = self.lock();
        let unstarted = self.stored_state() == State::NotStarted;
        if unstarted {
            self.state.store(State::Terminated as u8, Ordering::Release);
            // It owns the stall hook, whose destructor must not run under the lock.
            let starter = queued.starter.take();
            drop(queued);
            drop(starter);
        }
        unstarted
    }

    #[inline]
    pub fn is_flagged(&self) -> bool {
        self.flags.load(Ordering::Acquire) != 0
    }

    /// Whether the loop must collect before it treats `queue` as empty. Every turn drains the tail queue, and
    /// a separate flag keeps that from contending for the lock with threads that post ordinary tasks.
    #[inline]
    pub(super) fn is_flagged_for(&self, queue: QueueKind) -> bool {
        self.flags.load(Ordering::Acquire) & if queue == QueueKind::Tail { POSTED_TAIL } else { POSTED } != 0
    }

    /// Clears `flags` and returns the locked queue. Only the loop calls this, and it must take all the
    /// contents.
    pub(super) fn collect(&self) -> MutexGuard<'_, RemoteQueue> {
        let mut queued = self.lock();
        queued.flags = 0;
        self.flags.store(0, Ordering::Release);
        queued
    }

    /// Marks the loop as parked until `until`. Returns false, and does nothing, if `flags` is set.
    pub fn park(&self, until: Time, waker: &Waker) -> bool {
        let mut queued = self.lock();
        if queued.flags == 0 {
            queued.parked = Some((until, waker.clone()));
        }
        queued.flags == 0
    }

    /// Clears the mark that `park` set.
    pub fn unpark(&self) {
        self.lock().parked = None;
    }
}
