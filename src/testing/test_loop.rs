//! The test loop: its connections, virtual time, shutdown and blocking work.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use super::Peer;
use super::fault_rng::FaultRng;
use super::runner::{REAL_TIME_TIMEOUT, Runner, take_panics};
use super::sim_selector::SimSelector;
use crate::clock::{Clock, Time};
use crate::event_loop::DEFAULT_SHUTDOWN_TIMEOUT;
use crate::event_loop::ParkerSlot;
use crate::net::Connector;
use crate::panic::CAUGHT_PANICS;
use crate::stream::ConnRole;
use crate::task::Scheduler;
use crate::{Builder, EventLoop, Handler, Options, State};

/// How much of the trace a failing test prints.
const TRACE_LINES_ON_FAILURE: usize = 40;

/// A real loop on the test's own thread, with simulated connections and a virtual clock that moves only when
/// it is [advanced](Self::advance).
///
/// While it exists the thread is the loop's, so a test can call [`local`](crate::local) directly.
/// Dropping it closes the connections, runs the shutdown hooks and frees the thread. If the test is
/// failing, it also prints the end of the [trace](Self::trace).
///
/// # Panics
/// Any method that runs the loop, here or on a [`Peer`], panics if the code under test did (unless that is
/// [allowed](Self::allow_panics)), or if the loop never becomes idle.
pub struct TestLoop {
    runner: Rc<Runner>,
    clock: Clock,
    handle: EventLoop,
}

impl Default for TestLoop {
    #[track_caller]
    fn default() -> Self {
        Self::new()
    }
}

impl TestLoop {
    /// A loop with the default settings.
    ///
    /// # Panics
    /// If this thread runs a loop already.
    #[track_caller]
    pub fn new() -> Self {
        Self::with_settings(EventLoop::builder())
    }

    /// A loop with the queue capacity, the I/O ratio and the blocking queue's limit of `settings`. The other
    /// settings and the environment variables are ignored.
    ///
    /// # Panics
    /// If a setting is invalid, or this thread runs a loop already.
    #[track_caller]
    pub fn with_settings(settings: Builder<EventLoop>) -> Self {
        let sim = Rc::<SimSelector>::default();
        let clock = sim.trace.clock.clone();
        let local = match settings.build_simulated(clock.clone(), Box::new(sim.clone())) {
            Ok(local) => local,
            Err(error) => panic!("cannot create a TestLoop: {error}"),
        };
        let network = sim.clone();
        Scheduler::in_task().insert(Rc::new(Connector(Box::new(move |id, target| network.dial(id, target)))));
        CAUGHT_PANICS.set(Some(Vec::new()));
        let handle = local.handle().clone();
        let runner = Runner { local: RefCell::new(Some(local)), sim, ..Runner::default() };
        Self { runner: Rc::new(runner), clock, handle }
    }

    /// Enables fault injection: input is split at random, sends are partial, connections are served in random
    /// order, and completions are delayed. The same `seed` gives the same run;
    /// [`for_each_seed`](super::for_each_seed) tries many.
    #[must_use]
    pub fn scrambled(self, seed: u64) -> Self {
        self.runner.sim.rng.replace(FaultRng::seeded(seed));
        self
    }

    /// Lets the loop handle a panic as it does in production, instead of failing the test.
    #[must_use]
    pub fn allow_panics(self) -> Self {
        self.runner.allows_panics.set(true);
        self
    }

    /// Takes the messages of the [allowed](Self::allow_panics) panics so far.
    pub fn take_panics(&self) -> Vec<String> {
        take_panics()
    }

    /// The handle for tasks, timers, dials and [metrics](EventLoop::metrics). Work that is given to it
    /// runs with the test's next action, or with [`settle`](Self::settle).
    pub fn handle(&self) -> &EventLoop {
        &self.handle
    }

    /// Gives `handler` a connection, as a listener would, and returns the client's end.
    ///
    /// # Panics
    /// If the loop has begun to shut down.
    #[track_caller]
    pub fn accept(&self, handler: impl Handler) -> Peer {
        self.accept_with(Options::new(), handler)
    }

    /// [`accept`](Self::accept) with options. Those of sockets and listeners have no effect.
    ///
    /// # Panics
    /// As for [`accept`](Self::accept), and if the options conflict.
    #[track_caller]
    pub fn accept_with(&self, options: Options, handler: impl Handler) -> Peer {
        let is_open = self.handle.state() < State::ShuttingDown;
        assert!(is_open, "a loop that has begun to shut down accepts nothing");
        let peer = Peer::open(&self.runner, ConnRole::Accepted, options, handler);
        peer.connection.record("accepted");
        self.runner.run_after_action();
        peer
    }

    /// Takes the server's end of the oldest pending dial to `target`. Then call [`Peer::accept`] or
    /// [`Peer::refuse`], or let the connect time out. No name is resolved.
    ///
    /// # Panics
    /// If there is no such dial.
    #[track_caller]
    pub fn dialled(&self, target: &str) -> Peer {
        let dials = self.dials();
        let Some(index) = dials.iter().position(|dialled| dialled.eq_ignore_ascii_case(target.trim())) else {
            panic!("nothing has dialled {target:?}; the dials are {dials:?}");
        };
        let (_, connection) = self.runner.sim.dials.borrow_mut().remove(index);
        Peer { runner: self.runner.clone(), connection }
    }

    /// The targets of the dials that the test has not [taken](Self::dialled), oldest first.
    #[track_caller]
    pub fn dials(&self) -> Vec<String> {
        self.runner.run_after_action();
        self.runner.sim.dials.borrow().iter().map(|(target, _)| target.clone()).collect()
    }

    /// Advances the clock by `time`, and runs the loop at each timer deadline in that interval. That includes
    /// tokio's timers in the loop's futures.
    #[track_caller]
    pub fn advance(&self, time: Duration) {
        let end = self.get_time_after(time);
        loop {
            let next = self.runner.run_until_idle();
            if let Some(parker) = Scheduler::current().map(|scheduler| scheduler.state::<ParkerSlot>())
                && let Some(host) = parker.host.get()
                && self.clock.now() < next.min(end)
            {
                host.advance_clock(next.min(end));
                continue;
            }
            self.clock.set(next.min(end));
            if next > end {
                return;
            }
        }
    }

    /// Advances the clock by `time` without running the loop, as when a callback blocks it. Timers that
    /// expire meanwhile run with the test's next action.
    pub fn stall(&self, time: Duration) {
        self.clock.set(self.get_time_after(time));
    }

    /// Capped below `Time::NEVER`, which must not expire even if `time` is `Duration::MAX`.
    fn get_time_after(&self, time: Duration) -> Time {
        (self.clock.now() + time).min(Time::NEVER - Duration::from_nanos(1))
    }

    /// How far the clock has been advanced.
    pub fn elapsed(&self) -> Duration {
        self.clock.now() - Time::ZERO
    }

    /// Runs the loop until it is idle. The clock does not move.
    #[track_caller]
    pub fn settle(&self) {
        self.runner.run_until_idle();
    }

    /// Runs exactly one turn.
    #[track_caller]
    pub fn turn(&self) {
        self.runner.turn();
    }

    /// Runs the loop only after all of `actions`, so that it sees them simultaneously, as in a race.
    #[track_caller]
    pub fn together<T>(&self, actions: impl FnOnce() -> T) -> T {
        let was_batching = self.runner.is_batching.replace(true);
        let value = actions();
        self.runner.is_batching.set(was_batching);
        self.runner.run_after_action();
        value
    }

    /// Runs the loop until `condition` holds, waiting in real time for work from other threads.
    ///
    /// # Panics
    /// If `condition` is still false after 30 s.
    #[track_caller]
    pub fn run_until(&self, mut condition: impl FnMut() -> bool) {
        let started_at = Instant::now();
        self.settle();
        while !condition() {
            assert!(
                started_at.elapsed() < REAL_TIME_TIMEOUT,
                "run_until: the condition is still false after {REAL_TIME_TIMEOUT:?}"
            );
            thread::sleep(Duration::from_millis(1));
            self.settle();
        }
    }

    /// While `hold` is true, `spawn_blocking` jobs stay queued, as in a busy pool. Otherwise they run one at
    /// a time whenever the loop is idle, and take no virtual time.
    #[track_caller]
    pub fn hold_blocking_work(&self, hold: bool) {
        self.runner.holds_blocking_work.set(hold);
        self.runner.run_after_action();
    }

    /// Begins a graceful shutdown with no quiet period and a timeout of 9 s, as SIGTERM does.
    #[track_caller]
    pub fn shut_down(&self) {
        self.handle
            .shutdown_gracefully(Duration::ZERO, DEFAULT_SHUTDOWN_TIMEOUT)
            .expect("zero is within the timeout");
        self.runner.run_after_action();
    }

    /// Sockets that the loop has not closed. One lingers after `on_close` until its peer closes too.
    pub fn open_sockets(&self) -> usize {
        self.runner.sim.open_sockets()
    }

    /// Every read, send and close of the loop so far, one per line, with its time and connection.
    pub fn trace(&self) -> String {
        self.runner.sim.trace.tail(usize::MAX)
    }
}

impl Drop for TestLoop {
    fn drop(&mut self) {
        if thread::panicking() {
            let trace = self.runner.sim.trace.tail(TRACE_LINES_ON_FAILURE);
            eprint!("the test loop's trace ends, at {:?}, with:\n{trace}", self.elapsed());
        }
        // This also aborts a graceful shutdown, whose timeout would never expire on the virtual clock.
        let _ = self.handle.remote().advance(State::Shutdown);
        drop(self.runner.local.take());
        if !thread::panicking() {
            self.runner.check_failures();
        }
        CAUGHT_PANICS.set(None);
    }
}

impl fmt::Debug for TestLoop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestLoop")
            .field("elapsed", &self.elapsed())
            .field("state", &self.handle.state())
            .finish()
    }
}
