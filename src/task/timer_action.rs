//! The action that a timer runs at its deadline. `O` is a job's reference to its loop.
//!
//! 1. A one-shot timer set on the loop's thread is stored as a plain closure, since most are cancelled. It is
//!    promoted to a job when it is due or awaited.
//! 2. A promoted job stays in [`TimerJobs`] while its handle exists, even after the loop terminates.

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem;
use std::rc::Rc;

use super::buffer::InlineFn;
use super::runnable::{JobRef, RunnableJob};
use super::timers::TimerId;

/// A job that its handle can downcast to the concrete type.
pub(super) trait AnyJob: RunnableJob + Any {}

impl<J: RunnableJob + Any> AnyJob for J {}

/// Creates the job for a queued timer.
pub(super) type MakeJob<O> = InlineFn<(O, TimerId), Rc<dyn AnyJob>>;

pub(super) enum TimerAction<O: 'static> {
    Job(JobRef),
    /// A user timer that has not been promoted to a job.
    Inline(MakeJob<O>),
    /// An `Inline` timer whose handle has been dropped.
    Detached(MakeJob<O>),
    /// An internal timer, which has no handle.
    Internal(InlineFn<(), ()>),
    /// The waker of a sleeping future.
    Wake(std::task::Waker),
}

impl<O> TimerAction<O> {
    /// Called when the timer's handle is dropped.
    pub fn detach(&mut self) {
        self.replace_with(
            |timer| if let Self::Inline(make_job) = timer { Self::Detached(make_job) } else { timer },
        );
    }

    fn replace_with(&mut self, transform: impl FnOnce(Self) -> Self) {
        *self = transform(mem::replace(self, Self::Internal(InlineFn::new(|()| ()))));
    }
}

/// The promoted jobs of a loop's inline timers, shared by their handles.
pub(super) struct TimerJobs<O> {
    owner: O,
    jobs: RefCell<BTreeMap<TimerId, Rc<dyn AnyJob>>>,
}

impl<O: Clone> TimerJobs<O> {
    pub fn new(owner: O) -> Rc<Self> {
        Rc::new(Self { owner, jobs: RefCell::default() })
    }

    #[inline]
    pub fn owner(&self) -> &O {
        &self.owner
    }

    /// Converts an `Inline` or `Detached` timer to a `Job`.
    pub fn promote_to_job(&self, timer: &mut TimerAction<O>, id: TimerId) {
        let create_job = |make_job: MakeJob<O>| make_job.call((self.owner.clone(), id));
        timer.replace_with(|timer| match timer {
            TimerAction::Inline(make_job) => {
                let job = create_job(make_job);
                self.jobs.borrow_mut().insert(id, job.clone());
                TimerAction::Job(JobRef::Local(job))
            }
            TimerAction::Detached(make_job) => TimerAction::Job(JobRef::Local(create_job(make_job))),
            other => other,
        });
    }

    pub fn get(&self, id: TimerId) -> Option<Rc<dyn AnyJob>> {
        self.jobs.borrow().get(&id).cloned()
    }

    /// Returns the job for the caller to drop outside the borrow, since its value's destructor is user code.
    pub fn remove(&self, id: TimerId) -> Option<Rc<dyn AnyJob>> {
        self.jobs.borrow_mut().remove(&id)
    }
}
