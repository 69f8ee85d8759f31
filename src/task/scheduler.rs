//! The part of a loop that stays on its thread.
//!
//! 1. The inbox is collected before a local task is queued. So if one submission returns before another
//!    begins, it runs first, whichever threads made them.
//! 2. No borrow is held while user code runs, destructors included.

mod current;
mod loop_state;
mod shutdown_hooks;
mod task_queues;
mod timer_queues;

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::blocking::Pools;
use super::buffer::TaskBuffer;
use super::meter::Meter;
use super::remote::Remote;
use super::runnable::JobRef;
use super::state::TypeMap;
use super::timer_action::{self, TimerJobs};
use super::timers::{TimerKind, TimerQueue};
use crate::trim::{Peak, Trim};

/// Receives the function that drops the loop's state.
type ExitHook = Box<dyn FnOnce(&mut dyn FnMut())>;

/// A closure that runs on the loop with the value of a `Reply`.
type Continuation = Box<dyn FnOnce(Box<dyn Any + Send>)>;

type LoopTimerAction = timer_action::TimerAction<Weak<Scheduler>>;

pub(crate) struct Scheduler {
    pub remote: Arc<Remote>,
    pub pools: Arc<Pools>,
    pub meter: Meter,
    /// Whether the wait policy allows [`Self::collect_with_batching`] to spin.
    pub may_spin: Cell<bool>,
    state: TypeMap,
    continuations: RefCell<Slab<Continuation>>,
    continuations_peak: RefCell<Peak>,
    trim_targets: RefCell<Vec<Weak<dyn Trim>>>,
    queues: [RefCell<TaskBuffer>; 2],
    timers: RefCell<TimerQueue<LoopTimerAction>>,
    timeouts: RefCell<TimerQueue<LoopTimerAction>>,
    pub(super) timer_jobs: Rc<TimerJobs<Weak<Self>>>,
    hooks: RefCell<VecDeque<JobRef>>,
    /// The total number of tasks collected from the inbox.
    collected_count: Cell<u64>,
    /// The time of the last collection, if it returned more than one task.
    last_batch_time: Cell<Option<Instant>>,
    sealed: Cell<bool>,
    exit_hooks: RefCell<Vec<ExitHook>>,
}

impl Scheduler {
    pub fn new(remote: Arc<Remote>, pools: Arc<Pools>) -> Rc<Self> {
        Rc::new_cyclic(|this| Self {
            meter: Meter::new(remote.clock.clone()),
            may_spin: Cell::new(false),
            remote,
            pools,
            state: TypeMap::default(),
            continuations: RefCell::default(),
            continuations_peak: RefCell::default(),
            trim_targets: RefCell::default(),
            queues: Default::default(),
            timers: RefCell::new(TimerQueue::new(TimerKind::User)),
            timeouts: RefCell::new(TimerQueue::new(TimerKind::Timeout)),
            timer_jobs: TimerJobs::new(this.clone()),
            hooks: RefCell::default(),
            exit_hooks: RefCell::default(),
            collected_count: Cell::new(0),
            last_batch_time: Cell::new(None),
            sealed: Cell::new(false),
        })
    }

    /// Refuses timers and hooks from now on, even from this thread.
    pub fn seal(&self) {
        self.sealed.set(true);
    }

    #[inline]
    pub fn is_sealed(&self) -> bool {
        self.sealed.get()
    }

    /// Registers `target` to be trimmed with the loop, until it is dropped.
    pub fn add_trim(&self, target: Weak<dyn Trim>) {
        self.trim_targets.borrow_mut().push(target);
    }
}

impl Trim for Scheduler {
    fn trim(&self) -> usize {
        let mut freed = self.remote.inbox.lock().tasks.iter_mut().map(|pushed| pushed.trim()).sum();
        freed += self.queues.iter().map(|queue| queue.borrow_mut().trim()).sum::<usize>();
        freed += self.timers.borrow_mut().trim() + self.timeouts.borrow_mut().trim();
        let mut continuations = self.continuations.borrow_mut();
        let capacity_bytes = continuations.capacity() * size_of::<Continuation>();
        if self.continuations_peak.borrow_mut().end_period(continuations.len(), capacity_bytes).is_some() {
            continuations.shrink_to_fit();
            freed += capacity_bytes;
        }
        drop(continuations);
        self.trim_targets
            .borrow_mut()
            .retain(|target| target.upgrade().map(|target| freed += target.trim()).is_some());
        freed
    }
}
