//! Runs a test loop until it is idle, and propagates its panics to the test.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use super::sim_selector::SimSelector;
use crate::clock::Time;
use crate::event_loop::LocalLoop;
use crate::panic::{CAUGHT_PANICS, catch_and_log_panic};
use crate::task::Scheduler;

/// A loop that is still busy after this many turns with the clock stopped will never be idle.
const MAX_TURNS: usize = 100_000;

/// The real-time limit on waiting for another thread.
pub(super) const REAL_TIME_TIMEOUT: Duration = Duration::from_secs(30);

/// A blocking job that takes longer than this may be waiting for the loop, so the loop then runs turns too.
const BLOCKING_JOB_GRACE_PERIOD: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Runner {
    /// Borrowed during a turn, and `None` once the `TestLoop` has been dropped.
    pub local: RefCell<Option<LocalLoop>>,
    pub sim: Rc<SimSelector>,
    /// Set inside `TestLoop::together`, where the test's actions do not run the loop.
    pub is_batching: Cell<bool>,
    pub holds_blocking_work: Cell<bool>,
    pub allows_panics: Cell<bool>,
}

impl Runner {
    /// Runs the loop until it is idle, unless `is_batching` is set or a task or a handler made the action
    /// during a turn.
    #[track_caller]
    pub fn run_after_action(&self) {
        if !self.is_batching.get() && self.local.try_borrow_mut().is_ok() {
            self.run_until_idle();
        }
    }

    pub fn is_running(&self) -> bool {
        self.local.try_borrow().is_ok_and(|local| local.is_some())
    }

    /// Returns the loop's next deadline.
    #[track_caller]
    pub fn run_until_idle(&self) -> Time {
        for _ in 0..MAX_TURNS {
            match self.turn() {
                Some(next) if self.holds_blocking_work.get() || !self.run_blocking_job() => return next,
                _ => {}
            }
        }
        panic!(
            "the loop is still busy after {MAX_TURNS} turns: a task, a timer or a callback keeps causing \
             another; step through such code with TestLoop::turn"
        );
    }

    /// Runs one turn. If the loop was idle, returns its next deadline.
    #[track_caller]
    pub fn turn(&self) -> Option<Time> {
        let Ok(mut local) = self.local.try_borrow_mut() else {
            panic!("a task or a handler cannot run the TestLoop that is running it");
        };
        let Some(running) = &mut *local else {
            panic!("the TestLoop has been dropped; keep it in a variable")
        };
        let is_alive = running.turn(Duration::MAX).expect("the simulated selector does not fail");
        drop(local);
        self.check_failures();
        if is_alive { self.sim.idle_until.take() } else { Some(Time::NEVER) }
    }

    /// Fails the test if the code under test has panicked, or has tried to listen.
    #[track_caller]
    pub fn check_failures(&self) {
        assert!(
            !self.sim.has_listener.take(),
            "a TestLoop cannot listen; give each handler to TestLoop::accept"
        );
        if !self.allows_panics.get()
            && let Some(message) = take_panics().first()
        {
            panic!("the code under test panicked: {message}");
        }
    }

    /// Runs the oldest blocking job on another thread, as the pool would, and waits for it. Returns false if
    /// there was none.
    #[track_caller]
    fn run_blocking_job(&self) -> bool {
        let Some(work) = Scheduler::current().and_then(|scheduler| scheduler.pools.pop_next_job()) else {
            return false;
        };
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            CAUGHT_PANICS.set(Some(Vec::new()));
            catch_and_log_panic("blocking work", work);
            sender.send(take_panics())
        });
        let started_at = Instant::now();
        let mut timeout = BLOCKING_JOB_GRACE_PERIOD;
        let panics = loop {
            match receiver.recv_timeout(timeout) {
                Err(RecvTimeoutError::Timeout) => assert!(
                    started_at.elapsed() < REAL_TIME_TIMEOUT,
                    "blocking work has not returned in {REAL_TIME_TIMEOUT:?}; if it waits for the test, use \
                     TestLoop::hold_blocking_work instead"
                ),
                panics => break panics.unwrap_or_default(),
            }
            timeout = Duration::from_millis(1);
            self.turn();
        };
        CAUGHT_PANICS.with_borrow_mut(|caught| caught.get_or_insert_default().extend(panics));
        true
    }
}

pub(super) fn take_panics() -> Vec<String> {
    CAUGHT_PANICS.with_borrow_mut(|caught| caught.as_mut().map(std::mem::take).unwrap_or_default())
}
