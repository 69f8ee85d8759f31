//! The shutdown sequence on the loop's thread: drain, run passes until the quiet period elapses, then finish.

use std::rc::Rc;
use std::slice;
use std::time::Duration;

use super::termination::{self, DEFAULT_SHUTDOWN_TIMEOUT};
use crate::clock::Time;
use crate::net::Reactor;
use crate::panic::catch_and_log_panic;
use crate::task::{AbortedCounts, ActivityLevel, QueueKind, Scheduler, ShutdownRequest, State};

/// The number of hooks that run between checks of the deadline.
const HOOKS_PER_CHECK: usize = 64;

/// Which connections have been notified of the shutdown.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NotifiedConnections {
    None,
    Accepted,
    All,
}

/// A shutdown in progress.
pub(super) struct Shutdown {
    scheduler: Rc<Scheduler>,
    reactor: Rc<Reactor>,
    request: ShutdownRequest,
    started_at: Time,
    notified: NotifiedConnections,
    /// When the last task or hook ran, and how many tasks had run by then.
    last_busy: Option<(Time, u64)>,
    wake_at: Time,
}

impl Shutdown {
    /// Starts the timeout.
    pub fn new(scheduler: Rc<Scheduler>, reactor: Rc<Reactor>) -> Self {
        if scheduler.remote.lifecycle.request().is_none() {
            // A failed loop requests its own shutdown, so that the work it aborts is reported too.
            termination::request_shutdown(slice::from_ref(&scheduler.remote), ShutdownRequest::Now);
        }
        Self {
            request: scheduler.remote.lifecycle.request().unwrap_or(ShutdownRequest::Now),
            started_at: scheduler.remote.clock.now(),
            scheduler,
            reactor,
            notified: NotifiedConnections::None,
            last_busy: None,
            wake_at: Time::ZERO,
        }
    }

    /// The deadline of the loop's next turn.
    pub fn wake_at(&self) -> Time {
        self.wake_at
    }

    fn now(&self) -> Time {
        self.scheduler.remote.clock.now()
    }

    fn deadline(&self) -> Time {
        self.started_at + self.request.timeout()
    }

    fn is_timed_out(&self) -> bool {
        self.deadline() <= self.now() || self.scheduler.remote.lifecycle.is_expired()
    }

    /// Whether to stop work that has no time budget. With a zero timeout the cutoff is
    /// `DEFAULT_SHUTDOWN_TIMEOUT`, so that work in progress can finish.
    pub fn is_past_cutoff(&self) -> bool {
        if self.request.timeout().is_zero() {
            self.started_at + DEFAULT_SHUTDOWN_TIMEOUT <= self.now()
        } else {
            self.is_timed_out()
        }
    }

    fn quiet_period(&self) -> Duration {
        match self.request {
            ShutdownRequest::Graceful { quiet_period, .. } => quiet_period,
            ShutdownRequest::AfterDrain { .. } | ShutdownRequest::Now => Duration::ZERO,
        }
    }

    /// Called at the end of a turn. Returns whether another turn is needed.
    pub fn advance(&mut self) -> bool {
        if self.scheduler.remote.state() >= State::Shutdown {
            return false;
        }
        self.notify_connections();
        if self.is_timed_out() {
            self.close_connections();
        } else if self.is_draining() {
            self.wake_at = self.deadline();
            return true;
        }
        loop {
            let quiet_at = self.run_pass() + self.quiet_period();
            if self.is_timed_out() {
                return false;
            }
            if self.is_draining() || quiet_at > self.now() {
                // Wake immediately if this pass set a timer, so that the next pass cancels it.
                let has_timers = self.scheduler.next_deadline() < Time::NEVER;
                self.wake_at = if has_timers { Time::ZERO } else { quiet_at.min(self.deadline()) };
                return true;
            }
            if matches!(self.request, ShutdownRequest::AfterDrain { .. }) || !self.scheduler.has_tasks() {
                return false;
            }
        }
    }

    /// Dialled connections are notified last, since a request on any loop may still need them.
    fn notify_connections(&mut self) {
        if self.notified == NotifiedConnections::None {
            self.notified = NotifiedConnections::Accepted;
            self.reactor.begin_drain();
            self.reactor.flush();
        }
        if self.notified == NotifiedConnections::Accepted
            && self.sync_group_activity() < ActivityLevel::Accepted
        {
            self.notified = NotifiedConnections::All;
            self.reactor.drain_dialled();
            self.reactor.flush();
        }
    }

    /// Publishes this loop's `ActivityLevel` level to the group, and returns the group's maximum.
    fn sync_group_activity(&self) -> ActivityLevel {
        let connections = if self.reactor.has_accepted_connections() {
            ActivityLevel::Accepted
        } else if self.reactor.has_connections() {
            ActivityLevel::Dialled
        } else {
            ActivityLevel::Idle
        };
        self.scheduler.remote.lifecycle.set_activity(connections)
    }

    /// A connection may need work on another loop, so every loop keeps draining while any is busy.
    fn is_draining(&self) -> bool {
        self.sync_group_activity() > ActivityLevel::Idle
    }

    fn close_connections(&self) {
        self.record_aborted(self.reactor.close_connections());
    }

    fn record_aborted(&self, aborted: AbortedCounts) {
        if let Some(report) = self.scheduler.remote.lifecycle.report() {
            report.add(aborted);
        }
    }

    /// Runs the tasks that are queued now, then the hooks. Returns when the last task or hook ran.
    fn run_pass(&mut self) -> Time {
        self.reactor.close_watches();
        self.scheduler.cancel_timers();
        for queue in QueueKind::BOTH {
            self.scheduler.run_tasks(queue, self.scheduler.remote.pending(queue));
        }
        // No further turn follows, so the timers that those tasks set can never run.
        if self.quiet_period().is_zero() && !self.is_draining() {
            self.scheduler.cancel_timers();
        }
        let mut hooks_ran = false;
        while !(hooks_ran && self.is_past_cutoff()) && self.scheduler.run_hooks(HOOKS_PER_CHECK) > 0 {
            hooks_ran = true;
        }
        self.reactor.flush();

        let tasks_run = self.scheduler.remote.counters.tasks_run[QueueKind::Task as usize].get();
        let busy_at = match self.last_busy {
            Some((busy_at, previous_tasks_run)) if !hooks_ran && previous_tasks_run == tasks_run => busy_at,
            _ => self.now(),
        };
        self.last_busy = Some((busy_at, tasks_run));
        busy_at
    }

    /// Rejects new work, and runs or cancels all accepted work.
    pub fn finish(&self) {
        let scheduler = &self.scheduler;
        let remote = &scheduler.remote;
        catch_and_log_panic("closing the connections", || self.close_connections());
        let _ = remote.advance(State::Shutdown);
        loop {
            if self.is_past_cutoff() {
                scheduler.seal();
            }
            self.reactor.close_watches();
            let mut run_count = scheduler.cancel_timers();
            run_count +=
                QueueKind::BOTH.map(|queue| scheduler.run_tasks(queue, usize::MAX)).iter().sum::<usize>();
            run_count += scheduler.cancel_timers();
            run_count += scheduler.run_hooks(HOOKS_PER_CHECK);
            if run_count == 0 {
                break;
            }
        }
        scheduler.seal();
        let blocking_jobs = remote.counters.blocking_jobs.get() as usize;
        self.record_aborted(AbortedCounts { blocking_jobs, ..AbortedCounts::default() });
        remote.counters.blocking_jobs.set(0);
        remote.counters.running.store(None);
    }
}
