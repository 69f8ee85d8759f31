//! The loop's main function: the steps of one turn, in order.

use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;
use std::{io, mem};

use super::group_state::GroupState;
use super::handle::WeakHandle;
use super::shutdown::Shutdown;
use super::trimmer::Trimmer;
use super::wait::{Wait, Waiter};
use super::watchdog::Watchdog;
use crate::clock::Time;
use crate::net::{Dispatcher, QUANTUM, Reactor, SENDS_PER_BATCH, Slice};
use crate::panic::catch_and_log_panic;
use crate::selector::Selector;
use crate::task::{Pools, QueueKind, Scheduler, State};

/// The number of tasks between two checks of the time budget.
const TASKS_PER_CHECK: usize = 64;

/// Everything that a loop needs besides its selector and a thread.
pub(super) struct LoopParts {
    pub handle: WeakHandle,
    pub wait: Wait,
    pub waker: Waker,
    pub pools: Arc<Pools>,
    pub group_state: GroupState,
    pub watchdog: Option<Arc<Watchdog>>,
}

/// A loop on its thread. Dropping it releases the thread and marks the loop as terminated.
pub(super) struct Driver {
    scheduler: Rc<Scheduler>,
    reactor: Rc<Reactor>,
    dispatcher: Dispatcher,
    waiter: Waiter,
    watchdog: Option<Arc<Watchdog>>,
    /// The last reading of the clock. No user code has run since, between turns.
    now: Time,
    /// The duration of the last flush. It counts as I/O time for the next turn's task budget.
    flush_time: Duration,
    /// The time by which tasks have exceeded their budget, and for which I/O has not been compensated yet.
    task_overrun: Duration,
    /// The last slice included socket work, and not only watches.
    has_served_sockets: bool,
    trimmer: Trimmer,
    shutdown: Option<Shutdown>,
    // Last, so that the descriptors are closed before the termination is published.
    _guard: TerminationGuard,
}

struct TerminationGuard(Rc<Scheduler>);

impl Drop for TerminationGuard {
    fn drop(&mut self) {
        self.0.leave();
        self.0.remote.mark_terminated();
    }
}

impl Driver {
    /// Binds the loop to the calling thread. After an error, only [`Self::finish`] may be called.
    pub fn start(parts: LoopParts, selector: Box<dyn Selector>) -> (Self, io::Result<()>) {
        let LoopParts { handle, wait, waker, pools, group_state, watchdog } = parts;
        let scheduler = Scheduler::new(handle.remote.clone(), pools);
        scheduler.enter();
        scheduler.insert(Rc::new(group_state));
        scheduler.insert(Rc::new(handle));
        let reactor = Reactor::new(scheduler.clone(), selector);
        scheduler.insert(reactor.clone());
        if let Some(watchdog) = &watchdog {
            watchdog.start();
        }
        let started = reactor.start();
        let waiter = Waiter::new(&scheduler, wait, waker, watchdog.as_ref());
        let driver = Self {
            now: scheduler.remote.clock.now(),
            _guard: TerminationGuard(scheduler.clone()),
            scheduler,
            dispatcher: Dispatcher::new(reactor.clone()),
            reactor,
            waiter,
            watchdog,
            flush_time: Duration::ZERO,
            task_overrun: Duration::ZERO,
            has_served_sockets: false,
            trimmer: Trimmer::new(),
            shutdown: None,
        };
        (driver, started)
    }

    /// Runs turns until the loop has shut down. If the loop itself fails, it shuts down abruptly.
    pub fn run(mut self) -> io::Result<()> {
        self.read_clock();
        let result = catch_and_log_panic("the event loop", || {
            while self.turn(Time::NEVER)? {}
            Ok(())
        });
        self.finish(result.unwrap_or_else(|| Err(io::Error::other("the event loop panicked"))))
    }

    /// Runs one turn, waiting no later than `limit`. Returns false when only [`Self::finish`] remains.
    pub fn turn(&mut self, limit: Time) -> io::Result<bool> {
        self.scheduler.remote.check_process().map_err(io::Error::other)?;
        let ratio = self.scheduler.remote.io_ratio();
        // A `Parker`'s tasks run within the select, and count towards the turn.
        let task_time = self.scheduler.remote.counters.task_time.time();
        self.select(limit)?;
        let parker_time = self.scheduler.remote.counters.task_time.time() - task_time;
        let start_time = self.now - parker_time;
        self.task_overrun += parker_time;
        let io_time = self.serve_sockets(ratio)?;
        let all_timers_moved = self.scheduler.move_due_timers(self.now);
        if self.scheduler.has_tasks() {
            self.run_tasks(ratio, io_time, all_timers_moved);
        }
        self.flush();
        let keeps_running = self.scheduler.remote.state() < State::ShuttingDown || self.advance_shutdown();
        self.scheduler.remote.counters.end_turn(self.now - start_time);
        Ok(keeps_running)
    }

    /// Refuses new work, and finishes everything that was accepted. Publishes and returns `result`.
    pub fn finish<T>(mut self, result: io::Result<T>) -> io::Result<T> {
        if let Err(refusal) = self.scheduler.remote.check_process() {
            // Closing would deregister the parent's sockets from the selector that both processes share.
            mem::forget(self);
            return Err(io::Error::other(refusal));
        }
        if let Err(error) = &result {
            self.scheduler.remote.lifecycle.set_failure(error);
        }
        self.get_or_start_shutdown().finish();
        result
    }

    /// Returns the shutdown state. The first call creates it, which starts the shutdown timeout.
    fn get_or_start_shutdown(&mut self) -> &mut Shutdown {
        self.shutdown.get_or_insert_with(|| Shutdown::new(self.scheduler.clone(), self.reactor.clone()))
    }

    #[cold]
    fn advance_shutdown(&mut self) -> bool {
        let keeps_running = self.get_or_start_shutdown().advance();
        self.read_clock();
        keeps_running
    }

    pub fn read_clock(&mut self) -> Time {
        self.now = self.scheduler.remote.clock.now();
        self.now
    }

    fn select(&mut self, limit: Time) -> io::Result<()> {
        self.reactor.check_memory();
        let next_trim = self.trimmer.poll(&self.scheduler, self.now);
        let is_busy = self.scheduler.has_work() || self.dispatcher.has_work();
        let deadline = if is_busy { Time::ZERO } else { self.next_wake_deadline().min(limit) };
        if deadline <= self.now {
            self.now = self.waiter.poll(&self.reactor, self.now)?;
        } else {
            self.task_overrun = Duration::ZERO;
            self.now = self.waiter.wait(&self.reactor, self.now, deadline.min(next_trim))?;
        }
        if let Some(watchdog) = &self.watchdog {
            watchdog.wake();
        }
        Ok(())
    }

    fn next_wake_deadline(&self) -> Time {
        let shutdown = self.shutdown.as_ref().map_or(Time::NEVER, Shutdown::wake_at);
        self.scheduler.next_deadline().min(shutdown)
    }

    /// Dispatches one slice, and more while sockets have work and the I/O deficit from `task_overrun`
    /// remains. Returns the I/O time from which the task budget is computed, which is zero if there was no
    /// completion.
    fn serve_sockets(&mut self, ratio: u32) -> io::Result<Duration> {
        let overrun = mem::take(&mut self.task_overrun);
        let mut io_deficit =
            if overrun.is_zero() || ratio == 100 { Duration::ZERO } else { overrun * ratio / (100 - ratio) };
        let mut uncharged_limit = TASKS_PER_CHECK;
        let turn_began = self.now;
        let quantum = Duration::from_micros(QUANTUM.into());
        loop {
            let start_time = self.now;
            let previous_flush_time = mem::take(&mut self.flush_time);
            let slice = self.dispatcher.dispatch(start_time);
            self.has_served_sockets = slice.as_ref().is_some_and(|slice| !slice.cost.is_zero());
            let Some(Slice { end, cost }) = slice else { return Ok(Duration::ZERO) };
            self.now = end;
            self.scheduler.remote.counters.io_time.add_time(end - start_time);
            let io_time = end - start_time + previous_flush_time;
            if !self.has_served_sockets {
                return Ok(io_time);
            }
            if io_deficit <= cost.max(end - start_time)
                || self.scheduler.remote.state() >= State::ShuttingDown
            {
                return Ok(io_time.saturating_sub(io_deficit));
            }
            let uncharged_time = self.run_woken_futures(&mut uncharged_limit);
            self.flush();
            self.task_overrun += uncharged_time;
            self.flush_time = Duration::ZERO;
            io_deficit =
                io_deficit.saturating_sub(cost.max((self.now - start_time).saturating_sub(uncharged_time)));
            if io_deficit.is_zero() {
                return Ok(Duration::ZERO);
            }
            let has_work = self.reactor.select(Time::ZERO)? || self.dispatcher.has_work();
            self.read_clock();
            if !has_work && self.now - turn_began >= quantum {
                io_deficit = io_deficit.saturating_sub(self.wait_for_clients(io_deficit.min(quantum))?);
            }
        }
    }

    /// Clients that keep the sockets busy need a moment to answer their replies, and would lose the time that they
    /// are owed to a timer or a future that is always ready. Waits up to `timeout` for them, and returns how long.
    fn wait_for_clients(&mut self, timeout: Duration) -> io::Result<Duration> {
        let scheduler = &self.scheduler;
        let start_time = self.now;
        // The clients may be waiting for a task that is queued.
        if scheduler.remote.clock.is_manual()
            || scheduler.has_queued(QueueKind::Task)
            || !(scheduler.has_due_timer_or_remote_work(start_time) || scheduler.has_queued(QueueKind::Tail))
        {
            return Ok(Duration::ZERO);
        }
        self.reactor.select(start_time + timeout)?;
        let waited = self.read_clock() - start_time;
        self.scheduler.remote.counters.sleep_time.add_time(waited);
        Ok(waited)
    }

    /// Runs the internal tasks at the front of the queue, since they do the work of async connections. Stops
    /// after `uncharged_limit` that are charged to no connection, and returns the time of those.
    fn run_woken_futures(&mut self, uncharged_limit: &mut usize) -> Duration {
        let start_time = self.now;
        let charged_before = self.scheduler.meter.charged_time();
        let mut charged = charged_before;
        let mut count = 0;
        while *uncharged_limit > 0 && count < SENDS_PER_BATCH && self.scheduler.run_posted_task() {
            let previous = mem::replace(&mut charged, self.scheduler.meter.charged_time());
            *uncharged_limit -= usize::from(charged == previous);
            count += 1;
        }
        if count == 0 {
            return Duration::ZERO;
        }
        self.record_task_time(start_time, charged_before)
    }

    /// Accounts for the tasks that have run since `start_time`. Returns their time that no connection is charged for.
    fn record_task_time(&mut self, start_time: Time, charged_before: Duration) -> Duration {
        let elapsed = self.read_clock() - start_time;
        self.scheduler.remote.counters.task_time.add_time(elapsed);
        self.dispatcher.charge_tasks();
        elapsed.saturating_sub(self.scheduler.meter.charged_time() - charged_before)
    }

    fn flush(&mut self) {
        if self.reactor.needs_flush() {
            let start_time = self.now;
            self.dispatcher.flush();
            self.flush_time = self.read_clock() - start_time;
            self.scheduler.remote.counters.io_time.add_time(self.flush_time);
        }
    }

    fn run_tasks(&mut self, ratio: u32, io_time: Duration, mut all_timers_moved: bool) {
        // Flush first, so that replies do not wait for the tasks.
        self.flush();
        let io_time = if io_time.is_zero() { io_time } else { io_time + mem::take(&mut self.flush_time) };
        let start_time = self.now;
        let charged_before = self.scheduler.meter.charged_time();
        let budget = io_time * (100 - ratio) / ratio;
        if ratio < 100 {
            self.run_tasks_until(start_time + budget);
        } else {
            while self.drain_queue(QueueKind::Task) && !all_timers_moved && !self.is_past_shutdown_cutoff() {
                let now = self.read_clock();
                all_timers_moved = self.scheduler.move_due_timers(now);
            }
            self.drain_queue(QueueKind::Tail);
        }
        let uncharged_time = self.record_task_time(start_time, charged_before);
        self.task_overrun += uncharged_time.saturating_sub(budget);
    }

    /// Runs the tasks and the tail tasks. If sockets were served and `end` has not passed, it moves the due
    /// timers and repeats, so that timers and futures that yield can use the rest of the budget.
    fn run_tasks_until(&mut self, end: Time) {
        let mut last_repeat = None;
        loop {
            while self.scheduler.run_tasks(QueueKind::Task, TASKS_PER_CHECK) == TASKS_PER_CHECK
                && end > self.now
                && self.read_clock() < end
            {}
            self.drain_queue(QueueKind::Tail);
            let may_repeat = self.has_served_sockets && self.scheduler.remote.state() < State::ShuttingDown;
            // A test loop's clock may not advance.
            if !may_repeat || self.read_clock() >= end || last_repeat.replace(self.now) == Some(self.now) {
                return;
            }
            self.scheduler.move_due_timers(self.now);
            if !self.scheduler.has_tasks() {
                return;
            }
        }
    }

    /// Runs tasks with no budget. Returns false if a shutdown's timeout interrupts it.
    fn drain_queue(&mut self, queue: QueueKind) -> bool {
        while self.scheduler.run_tasks(queue, TASKS_PER_CHECK) == TASKS_PER_CHECK {
            if self.is_past_shutdown_cutoff() {
                return false;
            }
        }
        true
    }

    fn is_past_shutdown_cutoff(&mut self) -> bool {
        self.scheduler.remote.state() >= State::ShuttingDown && self.get_or_start_shutdown().is_past_cutoff()
    }
}
