//! A scheduler's task queue and tail queue: submitting, collecting from the inbox, and running.

use std::time::{Duration, Instant};
use std::{hint, mem};

use super::Scheduler;
use super::current::{CurrentScheduler, with_current};
use crate::panic::catch_and_log_panic;
use crate::task::buffer::TaskBuffer;
use crate::task::inbox::QueueKind;
use crate::task::rejected::{Refusal, Rejected};
use crate::task::remote::Remote;

/// The minimum interval between two collections of the inbox while other threads post continuously.
const MIN_COLLECT_INTERVAL: Duration = Duration::from_micros(5);

impl Scheduler {
    #[inline]
    pub fn push<F: FnOnce() + 'static>(&self, queue: QueueKind, task: F) -> Result<(), Rejected<F>> {
        match self.check_open().and_then(|()| self.remote.try_acquire_slot(queue)) {
            Ok(()) => self.enqueue::<F, true>(queue, task),
            Err(refusal) => return Err(Rejected::new(refusal, task)),
        }
        Ok(())
    }

    /// [`Self::push`] to this thread's loop. The fast path does not clone the `Rc`.
    #[inline]
    pub fn push_to_current<F: FnOnce() + 'static>(queue: QueueKind, task: F) -> Result<(), Rejected<F>> {
        #[cold]
        fn slow_path<F: FnOnce() + 'static>(queue: QueueKind, task: F) -> Result<(), Rejected<F>> {
            match Scheduler::current() {
                Some(scheduler) => scheduler.push(queue, task),
                None => Err(Rejected::new(Refusal::NotOnLoop, task)),
            }
        }
        let unqueued_task = with_current(|current| match &*current.borrow() {
            CurrentScheduler::Loop(scheduler) if scheduler.can_append() => {
                scheduler.append::<F, true>(queue, task);
                None
            }
            _ => Some(task),
        });
        unqueued_task.map_or(Ok(()), |task| slow_path(queue, task))
    }

    #[inline]
    fn can_append(&self) -> bool {
        let Remote { inbox, bounds, .. } = &*self.remote;
        inbox.is_open() && bounds.is_none() && !inbox.is_flagged()
    }

    /// Queues an internal task, which is exempt from the queue's capacity.
    #[inline]
    pub fn post<F: FnOnce() + 'static>(&self, task: F) -> Result<(), Rejected<F>> {
        match self.check_open() {
            Ok(()) => self.enqueue::<F, false>(QueueKind::Task, task),
            Err(refusal) => return Err(Rejected::new(refusal, task)),
        }
        Ok(())
    }

    #[inline]
    pub fn check_open(&self) -> Result<(), Refusal> {
        if self.remote.inbox.is_open() { Ok(()) } else { Err(Refusal::ShutDown) }
    }

    #[inline]
    pub(super) fn enqueue<F: FnOnce() + 'static, const HOLDS_SLOT: bool>(&self, queue: QueueKind, task: F) {
        self.collect();
        self.append::<F, HOLDS_SLOT>(queue, task);
    }

    #[inline]
    fn append<F: FnOnce() + 'static, const HOLDS_SLOT: bool>(&self, queue: QueueKind, task: F) {
        self.queues[queue as usize].borrow_mut().push::<F, HOLDS_SLOT>(task);
        self.remote.counters.tasks_queued[queue as usize].add(1);
    }

    /// Moves the tasks that other threads have posted to the local queues.
    #[inline]
    pub fn collect(&self) {
        if self.remote.inbox.is_flagged() {
            self.drain_inbox();
        }
    }

    /// Collects the inbox, at most once per `MIN_COLLECT_INTERVAL` under continuous posting. Each collection
    /// invalidates the producers' cache lines, and the delay raises the batch size from a few tasks to
    /// hundreds.
    #[cold]
    fn collect_with_batching(&self) {
        if let Some(last_batch_time) = self.last_batch_time.take() {
            let pause = MIN_COLLECT_INTERVAL.saturating_sub(last_batch_time.elapsed());
            while last_batch_time.elapsed() < MIN_COLLECT_INTERVAL {
                hint::spin_loop();
            }
            self.remote.counters.spin_time.add_time(pause);
        }
        if self.drain_inbox() > 1 && self.may_spin.get() {
            self.last_batch_time.set(Some(Instant::now()));
        }
    }

    /// Returns the number of tasks collected.
    fn drain_inbox(&self) -> u64 {
        let mut queued = self.remote.inbox.collect();
        let pushed = queued.pushed.iter().sum();
        for (queue, pushed) in self.queues.iter().zip(&mut queued.tasks) {
            queue.borrow_mut().append(pushed);
        }
        let cancelled_timers = mem::take(&mut queued.cancelled_timers);
        drop(queued);
        cancelled_timers.into_iter().flatten().for_each(|id| self.remove_timer(id));
        pushed - self.collected_count.replace(pushed)
    }

    #[inline]
    pub fn has_queued(&self, queue: QueueKind) -> bool {
        let is_empty = || self.queues[queue as usize].borrow().is_empty();
        if is_empty() && self.remote.inbox.is_flagged_for(queue) {
            self.collect_with_batching();
        }
        !is_empty()
    }

    pub fn has_tasks(&self) -> bool {
        self.has_queued(QueueKind::Task) || self.has_queued(QueueKind::Tail)
    }

    /// Does not collect the inbox, so that a pending wake-up flag is not cleared just before the loop parks.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.remote.inbox.is_flagged() || self.queues.iter().any(|queue| !queue.borrow().is_empty())
    }

    /// Runs tasks until `queue` is empty or `limit` have run. Returns how many did.
    pub fn run_tasks(&self, queue: QueueKind, limit: usize) -> usize {
        let counters = &*self.remote.counters;
        let tasks = &self.queues[queue as usize];
        let tasks_run = &counters.tasks_run[queue as usize];
        let bound = self.remote.bounds.as_ref().map(|bounds| &bounds[queue as usize]);
        tasks.borrow_mut().record_peak();
        let before = tasks_run.get();
        let mut count = before;
        let end = before.saturating_add(limit as u64);
        let mut run_remaining = || {
            while count < end {
                let tasks = tasks.borrow_mut();
                if tasks.is_empty() {
                    drop(tasks);
                    if self.has_queued(queue) {
                        continue;
                    }
                    break;
                }
                count += 1;
                tasks_run.set(count);
                TaskBuffer::run_first(tasks, |header| {
                    counters.running.store(Some(header.label));
                    if let Some(bound) = bound
                        && header.holds_slot
                    {
                        bound.release();
                    }
                });
                self.meter.stop();
            }
        };
        while catch_and_log_panic("a task", &mut run_remaining).is_none() {}
        (count - before) as usize
    }

    /// Runs the first task if it is an internal one, such as the poll of a future. Returns whether it was.
    pub fn run_posted_task(&self) -> bool {
        let is_posted = self.queues[QueueKind::Task as usize].borrow().starts_with_posted_task();
        is_posted && self.run_tasks(QueueKind::Task, 1) == 1
    }
}
