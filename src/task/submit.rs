//! Submits work whose result is delivered later, to a handle or to a continuation on the loop.

use std::any::type_name;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::blocking::ThreadPool;
use super::handle::{LocalHandleKind, LocalTaskHandle, TaskHandle};
use super::inbox::QueueKind;
use super::inline_timer::InlineTimer;
use super::job::{Job, JobBody, JoinError};
use super::owner::JobOwner;
use super::rejected::{Refusal, Rejected};
use super::remote::{PendingWork, Remote};
use super::reply::{Reply, ReplyError};
use super::runnable::JobRef;
use super::scheduler::Scheduler;
use crate::clock::{Clock, Time};

/// When a timer is first due. Pass a [`Duration`] or an [`Instant`] wherever one is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    /// This long from now. [`Duration::MAX`] is never.
    After(Duration),
    /// At this moment.
    At(Instant),
}

impl When {
    #[inline]
    fn deadline(self, clock: &Clock) -> Time {
        match self {
            Self::After(delay) => clock.now() + delay,
            Self::At(deadline) => clock.time_of(deadline),
        }
    }
}

impl From<Duration> for When {
    fn from(delay: Duration) -> Self {
        Self::After(delay)
    }
}

impl From<Instant> for When {
    fn from(deadline: Instant) -> Self {
        Self::At(deadline)
    }
}

/// What makes a job run.
#[derive(Clone, Copy)]
pub(crate) enum JobTrigger {
    Queue,
    Timer(When),
    Shutdown,
}

type SubmitResult<H, W> = Result<H, Rejected<<W as JobBody>::Closure>>;

/// Submits `work` to the loop of `remote`, from any thread.
pub(crate) fn submit<W>(
    remote: &Arc<Remote>,
    start: JobTrigger,
    work: W,
) -> SubmitResult<TaskHandle<W::Output>, W>
where
    W: JobBody<Output: Send> + Send,
{
    let work = validate_work(work)?;
    let deadline = start.deadline(&remote.clock);
    let due = deadline.unwrap_or(Time::ZERO);
    let job = Arc::new(Job::new(work, due, deadline.map(|_| Arc::downgrade(remote))));
    let result = if let Some(scheduler) = Scheduler::current_for(&**remote) {
        scheduler.register_job(start, &job, JobRef::Shared(job.clone()))
    } else {
        // With a bounded queue, wake the loop now. Otherwise the timer would occupy a slot until its
        // deadline.
        let due = if remote.bounds.is_some() { Time::ZERO } else { due };
        let job = job.clone();
        let register = move || match start {
            JobTrigger::Queue => JobRef::Shared(job).run(),
            JobTrigger::Timer(_) => job.insert_timer(JobRef::Shared(job.clone()), &Scheduler::in_task()),
            JobTrigger::Shutdown => Scheduler::in_task().add_hook(JobRef::Shared(job)),
        };
        remote.push_remote(QueueKind::Task, due, register).map_err(|rejected| rejected.reason())
    };
    result.map_err(|refusal| reject_job(&job, refusal))?;
    Ok(TaskHandle(job))
}

impl JobTrigger {
    /// When a timer is first due.
    #[inline]
    fn deadline(self, clock: &Clock) -> Option<Time> {
        match self {
            Self::Timer(when) => Some(when.deadline(clock)),
            Self::Queue | Self::Shutdown => None,
        }
    }
}

#[inline]
fn validate_work<W: JobBody>(work: W) -> SubmitResult<W, W> {
    if work.is_valid() { Ok(work) } else { Err(Rejected::new(Refusal::ZeroPeriod, work.into_closure())) }
}

#[cold]
fn reject_job<W: JobBody, O: JobOwner>(job: &Job<W, O>, refusal: Refusal) -> Rejected<W::Closure> {
    let (work, _) = job.start().expect("a rejected job still holds its closure");
    Rejected::new(refusal, work.into_closure())
}

impl Scheduler {
    /// [`submit`] to this thread's loop, for work that need not be `Send`.
    #[inline]
    pub fn submit<W: JobBody>(start: JobTrigger, work: W) -> SubmitResult<LocalTaskHandle<W::Output>, W> {
        let Some(scheduler) = Self::current() else {
            return Err(Rejected::new(Refusal::NotOnLoop, work.into_closure()));
        };
        let work = validate_work(work)?;
        let deadline = start.deadline(&scheduler.remote.clock);
        let owner = deadline.map(|_| Rc::downgrade(&scheduler));
        let job = Rc::new(Job::new(work, deadline.unwrap_or(Time::ZERO), owner));
        scheduler
            .register_job(start, &job, JobRef::Local(job.clone()))
            .map_err(|refusal| reject_job(&job, refusal))?;
        Ok(LocalTaskHandle(LocalHandleKind::Job(job)))
    }

    /// [`Self::submit`] for a one-shot timer. A small closure needs no allocation until it is due.
    #[inline(always)]
    pub fn schedule<T: 'static, F: FnOnce() -> T + 'static>(
        when: When,
        task: F,
    ) -> Result<LocalTaskHandle<T>, Rejected<F>> {
        match Self::current() {
            None => Err(Rejected::new(Refusal::NotOnLoop, task)),
            Some(scheduler) if scheduler.is_sealed() => Err(Rejected::new(Refusal::ShutDown, task)),
            Some(scheduler) => {
                let deadline = when.deadline(&scheduler.remote.clock);
                Ok(LocalTaskHandle(LocalHandleKind::Timer(InlineTimer::set(&scheduler, deadline, task))))
            }
        }
    }

    /// `this` points to `job`. Timers and hooks need no slot on the loop's own thread.
    #[inline]
    fn register_job<W: JobBody, O: JobOwner>(
        &self,
        start: JobTrigger,
        job: &Job<W, O>,
        this: JobRef,
    ) -> Result<(), Refusal> {
        match start {
            JobTrigger::Queue => {
                self.push(QueueKind::Task, move || this.run()).map_err(|rejected| rejected.reason())?
            }
            _ if self.is_sealed() => return Err(Refusal::ShutDown),
            JobTrigger::Timer(_) => job.insert_timer(this, self),
            JobTrigger::Shutdown => self.add_hook(this),
        }
        Ok(())
    }

    /// Stores `then` until the reply is sent or dropped. If the loop terminates first, `then` is dropped.
    pub fn defer<T: Send + 'static>(&self, then: impl FnOnce(Result<T, ReplyError>) + 'static) -> Reply<T> {
        Reply::new(self, then)
    }

    /// Runs `work` on the blocking pool, and then `then` on this loop. A graceful shutdown waits for both. If
    /// the pool refuses, `then` never runs.
    pub fn spawn_blocking<T, F, G>(&self, work: F, then: G) -> Result<(), Rejected<F>>
    where
        T: Send + 'static,
        F: FnOnce() -> T + Send + 'static,
        G: FnOnce(Result<T, JoinError>) + 'static,
    {
        let pending = PendingWork::new(&self.remote);
        self.spawn_on(&self.pools.blocking, work, move |result| {
            let _pending = pending;
            let counters = &Self::in_task().remote.counters;
            counters.blocking_jobs.subtract(1);
            counters.running.store(Some(type_name::<G>));
            then(result);
        })?;
        self.remote.counters.blocking_jobs.add(1);
        Ok(())
    }

    /// [`Self::spawn_blocking`] for a name lookup, which uses a separate pool and never delays a shutdown.
    pub fn spawn_lookup<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        work: F,
        then: impl FnOnce(Result<T, JoinError>) + 'static,
    ) -> Result<(), Rejected<F>> {
        self.spawn_on(&self.pools.lookups, work, then)
    }

    fn spawn_on<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        pool: &ThreadPool,
        work: F,
        then: impl FnOnce(Result<T, JoinError>) + 'static,
    ) -> Result<(), Rejected<F>> {
        let reply = self.defer(|result| _ = result.map(then));
        pool.spawn(&self.remote, work, |result| {
            reply.send(result.map_err(|panic| JoinError::Panicked(*panic)))
        })
    }
}
