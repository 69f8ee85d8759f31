//! A job: a closure with a handle. The loop and the handle share its state.
//!
//! 1. The closure is stored only in `JobPhase::Waiting`. Whoever takes it out runs or drops it, exactly once.
//! 2. The lock is never held while user code runs, destructors and wakers included.
//! 3. A timer's id is written under the lock, so a cancel either sees it or prevents the insertion.

use std::any::type_name;
use std::ops::DerefMut;
use std::task::{Poll, Waker};
use std::time::Duration;
use std::{fmt, io, mem};

use super::fork::Generation;
use super::owner::JobOwner;
use super::rejected::Refusal;
use super::remote::Remote;
use super::runnable::{JobRef, RunnableJob, Status};
use super::scheduler::Scheduler;
use super::timer_action::TimerAction;
use super::timers::TimerId;
use crate::clock::Time;
use crate::panic::{self, Panic};

/// Why a task returned no value.
#[derive(Debug)]
#[non_exhaustive]
pub enum JoinError {
    /// It was cancelled, by its handle or by shutdown, or it belongs to the parent of a `fork`.
    Cancelled,
    /// It panicked.
    Panicked(Panic),
    /// It has not finished, and a loop's thread may not wait. The task itself is unaffected.
    WouldBlock,
}

impl fmt::Display for JoinError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cancelled => f.write_str("the task was cancelled"),
            Self::Panicked(panic) => write!(f, "the task panicked: {}", panic.message()),
            Self::WouldBlock => Refusal::WouldBlock.fmt(f),
        }
    }
}

impl std::error::Error for JoinError {}

impl From<JoinError> for io::Error {
    fn from(error: JoinError) -> Self {
        Self::other(error)
    }
}

/// A user's closure, and how often it runs.
pub(crate) trait JobBody: Sized + 'static {
    type Closure;
    type Output;
    const REPEATS: bool;

    fn is_valid(&self) -> bool {
        true
    }

    fn into_closure(self) -> Self::Closure;

    fn run(self, due: Time, remote: &Remote) -> RunResult<Self>;
}

pub(crate) enum RunResult<W: JobBody> {
    Finished(W::Output),
    Reschedule(W, Time),
}

pub(crate) struct OneShot<F>(pub F);

impl<T, F: FnOnce() -> T + 'static> JobBody for OneShot<F> {
    type Closure = F;
    type Output = T;
    const REPEATS: bool = false;

    fn into_closure(self) -> F {
        self.0
    }

    fn run(self, _: Time, _: &Remote) -> RunResult<Self> {
        RunResult::Finished(self.0())
    }
}

#[derive(Clone, Copy)]
pub(crate) enum RepeatMode {
    /// The period counts from the previous deadline.
    FixedRate,
    /// The period counts from the end of the previous run.
    FixedDelay,
}

pub(crate) struct Repeating<F> {
    pub mode: RepeatMode,
    pub period: Duration,
    pub closure: F,
}

impl<F: FnMut() + 'static> JobBody for Repeating<F> {
    type Closure = F;
    type Output = ();
    const REPEATS: bool = true;

    fn is_valid(&self) -> bool {
        !self.period.is_zero()
    }

    fn into_closure(self) -> F {
        self.closure
    }

    fn run(mut self, due: Time, remote: &Remote) -> RunResult<Self> {
        (self.closure)();
        let from = match self.mode {
            RepeatMode::FixedRate => due,
            RepeatMode::FixedDelay => remote.clock.now(),
        };
        let next = from + self.period;
        RunResult::Reschedule(self, next)
    }
}

/// The interface that a handle uses to await a job.
pub(super) trait Joinable<T>: RunnableJob {
    fn poll_join(&self, waker: &Waker) -> Poll<Result<T, JoinError>>;
}

enum JobPhase<W: JobBody> {
    Waiting(W),
    Running,
    Returned(W::Output),
    Panicked(Box<Panic>),
    /// Cancelled, or the result has been taken.
    Consumed(Status),
}

impl<W: JobBody> JobPhase<W> {
    fn status(&self) -> Status {
        match self {
            Self::Waiting(_) | Self::Running => Status::Pending,
            Self::Returned(_) => Status::Done,
            Self::Panicked(_) => Status::Failed,
            Self::Consumed(status) => *status,
        }
    }
}

struct JobState<W: JobBody> {
    phase: JobPhase<W>,
    due: Time,
    timer: Option<TimerId>,
    join_waker: Option<Waker>,
}

pub(super) struct Job<W: JobBody, O: JobOwner> {
    state: O::Lock<JobState<W>>,
    /// The loop whose heap holds the job, if it is a timer.
    owner: Option<O>,
    generation: Generation,
}

impl<W: JobBody, O: JobOwner> Job<W, O> {
    #[inline]
    pub fn new(work: W, due: Time, owner: Option<O>) -> Self {
        let state = JobState { phase: JobPhase::Waiting(work), due, timer: None, join_waker: None };
        Self { state: state.into(), owner, generation: Generation::current() }
    }

    /// Creates the job for a one-shot timer that is already queued as `id`.
    pub fn for_queued_timer(work: W, owner: O, id: TimerId) -> Self {
        let job = Self::new(work, Time::ZERO, Some(owner));
        job.lock().timer = Some(id);
        job
    }

    #[inline]
    fn lock(&self) -> impl DerefMut<Target = JobState<W>> {
        O::lock(&self.state)
    }

    /// Whether another thread held the lock at a `fork`. In the child, it is never released.
    #[inline]
    fn is_locked_by_fork(&self) -> bool {
        self.generation != Generation::current() && O::is_held_by_another_thread(&self.state)
    }

    /// Takes the closure, to run it or to return it in a `Rejected`.
    pub fn start(&self) -> Option<(W, Time)> {
        let mut state = self.lock();
        match mem::replace(&mut state.phase, JobPhase::Running) {
            JobPhase::Waiting(work) => Some((work, state.due)),
            other => {
                state.phase = other;
                None
            }
        }
    }

    /// Inserts the job into the timer queue, unless it has been cancelled. `this` points to `self`.
    #[inline]
    pub fn insert_timer(&self, this: JobRef, scheduler: &Scheduler) {
        let mut state = self.lock();
        if let JobPhase::Waiting(_) = state.phase {
            let rank = state.timer.map(|id| id.rank);
            state.timer = Some(scheduler.insert_timer(state.due, rank, || TimerAction::Job(this)));
        }
    }

    /// Stores the `phase` that follows a run, unless the job was cancelled during the run.
    fn finish_run(&self, phase: JobPhase<W>, due: Time) {
        let mut state = self.lock();
        if let JobPhase::Running = state.phase {
            let join_waker = if phase.status() == Status::Pending { None } else { state.join_waker.take() };
            state.phase = phase;
            state.due = due;
            drop(state);
            if let Some(join_waker) = join_waker {
                join_waker.wake();
            }
        }
    }
}

impl<W: JobBody, O: JobOwner> RunnableJob for Job<W, O> {
    fn run_with_ref(&self, this: &JobRef) {
        let Some((work, due)) = self.start() else { return };
        let scheduler = Scheduler::in_task();
        scheduler.remote.counters.running.store(Some(type_name::<W::Closure>));
        match panic::catch(|| work.run(due, &scheduler.remote)) {
            Ok(RunResult::Finished(value)) => self.finish_run(JobPhase::Returned(value), due),
            Ok(RunResult::Reschedule(work, next)) => {
                self.finish_run(JobPhase::Waiting(work), next);
                self.insert_timer(this.clone(), &scheduler);
            }
            Err(panic) => {
                // Handles of timers and hooks are usually dropped, so the panic would otherwise go
                // unreported.
                if self.owner.is_some() || !this.has_handle() {
                    log::error!("{} panicked: {}", type_name::<W::Closure>(), panic.message());
                }
                self.finish_run(JobPhase::Panicked(panic), due);
            }
        }
    }

    fn repeats(&self) -> bool {
        W::REPEATS
    }

    fn status(&self) -> Status {
        if self.is_locked_by_fork() { Status::Cancelled } else { self.lock().phase.status() }
    }

    fn cancel(&self) -> bool {
        if self.is_locked_by_fork() {
            return false;
        }
        let mut state = self.lock();
        let closure = match state.phase {
            JobPhase::Running if W::REPEATS => {
                mem::replace(&mut state.phase, JobPhase::Consumed(Status::Cancelled))
            }
            JobPhase::Waiting(_) => mem::replace(&mut state.phase, JobPhase::Consumed(Status::Cancelled)),
            _ => return false,
        };
        let timer = state.timer;
        let join_waker = state.join_waker.take();
        drop(state);
        if let Some(owner) = &self.owner {
            owner.remove_timer(timer);
        }
        if let Some(join_waker) = join_waker {
            join_waker.wake();
        }
        drop(closure);
        true
    }
}

impl<W: JobBody, O: JobOwner> Joinable<W::Output> for Job<W, O> {
    fn poll_join(&self, waker: &Waker) -> Poll<Result<W::Output, JoinError>> {
        if self.is_locked_by_fork() {
            return Poll::Ready(Err(JoinError::Cancelled));
        }
        let mut join_waker = Some(waker.clone());
        let mut state = self.lock();
        let status = state.phase.status();
        if status == Status::Pending {
            if self.generation != Generation::current() {
                return Poll::Ready(Err(JoinError::Cancelled));
            }
            mem::swap(&mut state.join_waker, &mut join_waker);
            return Poll::Pending;
        }
        Poll::Ready(match mem::replace(&mut state.phase, JobPhase::Consumed(status)) {
            JobPhase::Returned(value) => Ok(value),
            JobPhase::Panicked(panic) => Err(JoinError::Panicked(*panic)),
            _ => Err(JoinError::Cancelled),
        })
    }
}
