//! The handle of a one-shot timer set on the loop's thread. It initially has no job and no allocation.
//!
//! A timer that is neither in the queue nor among the [`TimerJobs`] has been cancelled.

use std::any::Any;
use std::cell::Cell;
use std::rc::Rc;

use super::buffer::InlineFn;
use super::job::{Job, Joinable, OneShot};
use super::owner::LocalOwner;
use super::runnable::Status;
use super::scheduler::Scheduler;
use super::timer_action::{AnyJob, TimerAction, TimerJobs};
use super::timers::TimerId;
use crate::clock::Time;

pub(super) struct InlineTimer<T> {
    jobs: Rc<TimerJobs<LocalOwner>>,
    /// `None` if this handle cancelled the timer before it was promoted to a job.
    id: Cell<Option<TimerId>>,
    downcast: Downcast<T>,
}

type Downcast<T> = fn(Rc<dyn Any>) -> Option<Rc<dyn Joinable<T>>>;

impl<T: 'static> InlineTimer<T> {
    #[inline(always)]
    pub fn set<F: FnOnce() -> T + 'static>(scheduler: &Scheduler, deadline: Time, task: F) -> Self {
        let make_job =
            |(owner, id)| Rc::new(Job::for_queued_timer(OneShot(task), owner, id)) as Rc<dyn AnyJob>;
        let id = scheduler.insert_timer(deadline, None, || TimerAction::Inline(InlineFn::new(make_job)));
        Self {
            id: Cell::new(Some(id)),
            jobs: scheduler.timer_jobs.clone(),
            downcast: |job| Some(job.downcast::<Job<OneShot<F>, LocalOwner>>().ok()?),
        }
    }
}

impl<T> InlineTimer<T> {
    #[inline]
    fn scheduler(&self) -> Option<Rc<Scheduler>> {
        self.jobs.owner().upgrade()
    }

    #[inline]
    pub fn cancel(&self) -> bool {
        let Some(id) = self.id.get() else { return false };
        match self.scheduler().and_then(|scheduler| scheduler.remove_inline_timer(id)) {
            Some(_closure) => self.id.take().is_some(),
            None => self.jobs.get(id).is_some_and(|job| job.cancel()),
        }
    }

    pub fn status(&self) -> Status {
        let status = |id| match self.jobs.get(id) {
            Some(job) => Some(job.status()),
            None => self.scheduler()?.with_timer(id, |_| Status::Pending),
        };
        self.id.get().and_then(status).unwrap_or(Status::Cancelled)
    }

    /// Returns the job, promoting the timer if necessary. Returns `None` if the timer was cancelled or
    /// belongs to the parent of a `fork`.
    pub fn get_or_create_job(&self) -> Option<Rc<dyn Joinable<T>>> {
        let id = self.id.get()?;
        if let Some(scheduler) = self.scheduler()
            && scheduler.remote.check_process().is_ok()
        {
            scheduler.with_timer(id, |timer| self.jobs.promote_to_job(timer, id));
        }
        (self.downcast)(self.jobs.get(id)?)
    }

    fn detach(&self, id: TimerId) {
        if let Some(scheduler) = self.scheduler() {
            scheduler.with_timer(id, TimerAction::detach);
        }
        drop(self.jobs.remove(id));
    }
}

impl<T> Drop for InlineTimer<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(id) = self.id.get() {
            self.detach(id);
        }
    }
}
