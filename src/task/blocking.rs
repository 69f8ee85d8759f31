//! Thread pools for blocking work. Threads start on demand and exit after `KEEP_ALIVE` of idleness.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ptr;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::rejected::{Refusal, Rejected};
use super::remote::Remote;
use crate::panic::{Panic, catch, catch_and_log_panic};
use crate::sync::IgnorePoison;
use crate::threads::Threads;

const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// A lookup costs no CPU while it waits for a name server, so many may wait at once.
const MAX_LOOKUP_THREADS: usize = 256;
const MAX_QUEUED_LOOKUPS: usize = 64 * 1024;

thread_local! {
    /// The address of the `Remote` that submitted this thread's current job.
    static CURRENT_OWNER: Cell<usize> = const { Cell::new(0) };
}

/// Whether a shutdown of the loop behind `remote` may be waiting for the calling thread.
pub(crate) fn is_pool_worker_of(remote: &Remote) -> bool {
    CURRENT_OWNER.get() == ptr::from_ref(remote).addr()
}

type BlockingJob = Box<dyn FnOnce() + Send>;

/// Whether a job counts towards its pool's `max_queued`.
#[derive(Clone, Copy, PartialEq)]
enum Admission {
    Bounded,
    Exempt,
}

/// Shared by the loops of a group. When the last loop terminates, the threads drain the queues and exit.
pub(crate) struct Pools {
    pub(super) blocking: ThreadPool,
    /// A separate pool, so that an unresponsive name server delays no other work.
    pub(super) lookups: ThreadPool,
}

impl Pools {
    /// With no threads, all work waits for [`Self::pop_next_job`].
    pub fn new(threads: &Threads, max_threads: usize, max_queued: usize) -> Arc<Self> {
        let pool = |role, max_threads, max_queued| ThreadPool {
            workers: Arc::default(),
            threads: threads.clone(),
            role,
            max_threads,
            max_queued,
        };
        Arc::new(Self {
            blocking: pool("blocking", max_threads, max_queued),
            lookups: pool(
                "lookup",
                if max_threads == 0 { 0 } else { MAX_LOOKUP_THREADS },
                MAX_QUEUED_LOOKUPS,
            ),
        })
    }

    pub fn threads(&self) -> &Threads {
        &self.blocking.threads
    }

    /// [`ThreadPool::spawn`] on the blocking pool, for work whose amount the caller bounds. It is exempt from
    /// `max_queued`, so it is rejected only if the pool has no thread and cannot start one.
    pub fn spawn_exempt<T, F: FnOnce() -> T + Send + 'static>(
        &self,
        owner: &Remote,
        work: F,
        on_complete: impl FnOnce(Result<T, Box<Panic>>) + Send + 'static,
    ) -> Result<(), Rejected<F>> {
        self.blocking.enqueue(Admission::Exempt, owner, work, on_complete)
    }

    /// Dequeues the oldest job, lookups first.
    pub fn pop_next_job(&self) -> Option<BlockingJob> {
        [&self.lookups, &self.blocking]
            .iter()
            .find_map(|pool| pool.workers.state.lock().unpoisoned().pop_job())
    }
}

pub(super) struct ThreadPool {
    workers: Arc<Workers>,
    threads: Threads,
    role: &'static str,
    max_threads: usize,
    max_queued: usize,
}

#[derive(Default)]
struct Workers {
    state: Mutex<PoolState>,
    work_arrived: Condvar,
}

#[derive(Default)]
struct PoolState {
    queue: VecDeque<(BlockingJob, Admission)>,
    /// The jobs in `queue` that are [`Admission::Bounded`].
    bounded_count: usize,
    thread_count: usize,
    idle_count: usize,
    closed: bool,
}

impl PoolState {
    fn pop_job(&mut self) -> Option<BlockingJob> {
        let (job, admission) = self.queue.pop_front()?;
        self.bounded_count -= usize::from(admission == Admission::Bounded);
        Some(job)
    }
}

impl ThreadPool {
    /// Runs `work` on a thread of the pool, and then `on_complete` there, with its value or its panic.
    pub fn spawn<T, F: FnOnce() -> T + Send + 'static>(
        &self,
        owner: &Remote,
        work: F,
        on_complete: impl FnOnce(Result<T, Box<Panic>>) + Send + 'static,
    ) -> Result<(), Rejected<F>> {
        self.enqueue(Admission::Bounded, owner, work, on_complete)
    }

    fn enqueue<T, F: FnOnce() -> T + Send + 'static>(
        &self,
        admission: Admission,
        owner: &Remote,
        work: F,
        on_complete: impl FnOnce(Result<T, Box<Panic>>) + Send + 'static,
    ) -> Result<(), Rejected<F>> {
        let mut state = self.workers.state.lock().unpoisoned();
        // Jobs that an idle or a new thread can start immediately do not count towards `max_queued`.
        let available_threads = state.idle_count + (self.max_threads - state.thread_count);
        if admission == Admission::Bounded
            && state.bounded_count >= self.max_queued.saturating_add(available_threads)
        {
            return Err(Rejected::new(Refusal::Full, work));
        }
        if state.queue.len() >= state.idle_count && state.thread_count < self.max_threads {
            let workers = self.workers.clone();
            match self.threads.spawn(self.role, None, move || workers.run_worker()) {
                Ok(_) => {
                    state.thread_count += 1;
                    state.idle_count += 1;
                }
                Err(error) if state.thread_count == 0 => {
                    return Err(Rejected::new(Refusal::NoThread(error.kind()), work));
                }
                Err(_) => {}
            }
        }
        let owner = ptr::from_ref(owner).addr();
        let job = Box::new(move || {
            CURRENT_OWNER.set(owner);
            on_complete(catch(work));
        });
        state.queue.push_back((job, admission));
        state.bounded_count += usize::from(admission == Admission::Bounded);
        drop(state);
        self.workers.work_arrived.notify_one();
        Ok(())
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.workers.state.lock().unpoisoned().closed = true;
        self.workers.work_arrived.notify_all();
    }
}

impl Workers {
    fn run_worker(&self) {
        let mut state = self.state.lock().unpoisoned();
        loop {
            let should_wait = |state: &mut PoolState| state.queue.is_empty() && !state.closed;
            (state, _) = self.work_arrived.wait_timeout_while(state, KEEP_ALIVE, should_wait).unpoisoned();
            state.idle_count -= 1;
            let Some(work) = state.pop_job() else { break };
            drop(state);
            catch_and_log_panic("blocking work", work);
            state = self.state.lock().unpoisoned();
            state.idle_count += 1;
        }
        state.thread_count -= 1;
    }
}
