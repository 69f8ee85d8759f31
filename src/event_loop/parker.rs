//! Shares a loop's thread with a second runtime, which runs its tasks in the select step and parks the
//! thread.
//!
//! 1. The park ends when the selector has a completion, the loop's deadline expires, another thread posts to
//!    the loop, or one of the runtime's tasks or wakers uses the loop.
//! 2. A loop that does not sleep gives the runtime a time slice in each turn.

use std::cell::{Cell, OnceCell};
use std::io;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use crossbeam_utils::atomic::AtomicCell;

use super::watchdog::Watchdog;
use crate::clock::Time;
use crate::counters::Label;
use crate::net::Reactor;
use crate::task::{Remote, Scheduler, State};

/// The bounds of the runtime's time slice, which otherwise equals the time since its previous slice.
const MIN_SLICE: Duration = Duration::from_micros(200);
const MAX_SLICE: Duration = Duration::from_millis(1);

/// A slice costs a system call. Once the runtime has been idle for `ACTIVE_PERIOD`, a busy or spinning loop
/// polls it only at this interval.
const IDLE_POLL_INTERVAL: Duration = Duration::from_micros(100);
const ACTIVE_PERIOD: Duration = Duration::from_millis(20);

/// A runtime that shares a loop's thread, and parks it for both. Install it with
/// [`set_parker`](crate::extension::set_parker).
pub trait Parker: 'static {
    /// Runs the tasks that are ready, without blocking, and calls `may_continue` between batches. Returns
    /// whether there was more than one batch.
    fn run_ready_tasks(&self, may_continue: &mut dyn FnMut() -> bool) -> bool;

    /// Whether a task is known to be ready. It is a hint, which only makes `run_ready_tasks` run sooner.
    fn has_ready_tasks(&self) -> bool;

    /// Runs tasks or sleeps, until the loop's descriptor is readable or the waker given to `register` is woken.
    /// Returns false, without waiting, if the runtime has ended and the loop is to sleep by itself.
    fn park(&self, register: &mut dyn FnMut(&Waker)) -> bool;

    /// Whether the loop's descriptor has become readable since the last call.
    fn take_readiness(&self) -> bool;

    /// [`park`](Self::park) on a test loop: moves the virtual clock to `target`, or to an earlier timer of the
    /// runtime's that wakes the waker.
    fn advance_clock(&self, target: Instant, _register: &(dyn Fn(&Waker) + Sync), observer: &ParkObserver) {
        observer.set_virtual_time(target);
    }
}

/// Updates a loop's metrics and stall watchdog while the thread is inside a [`Parker`].
#[derive(Clone, Debug)]
pub struct ParkObserver(Arc<ObserverState>);

#[derive(educe::Educe)]
#[educe(Debug)]
struct ObserverState {
    #[educe(Debug(ignore))]
    remote: Arc<Remote>,
    watchdog: Weak<Watchdog>,
    label: Label,
    parked_at: AtomicCell<Time>,
}

impl ParkObserver {
    pub(crate) fn new(remote: Arc<Remote>, watchdog: Weak<Watchdog>, label: Label) -> Self {
        Self(Arc::new(ObserverState { remote, watchdog, label, parked_at: AtomicCell::default() }))
    }

    /// The runtime is about to sleep.
    pub fn on_park(&self) {
        if let Some(remote) = self.running_loop() {
            remote.counters.running.store(None);
            self.0.parked_at.store(remote.clock.now());
        }
    }

    /// The runtime has woken.
    pub fn on_unpark(&self) {
        if let Some(remote) = self.running_loop() {
            remote.counters.sleep_time.add_time(remote.clock.now() - self.0.parked_at.load());
            self.on_batch();
            if let Some(watchdog) = self.0.watchdog.upgrade() {
                watchdog.wake();
            }
        }
    }

    /// The time on the loop's clock. Unlike [`local::now`](crate::local::now), this is not a use of the loop.
    pub fn now(&self) -> Instant {
        let clock = &self.0.remote.clock;
        clock.instant_of(clock.now())
    }

    /// Moves a test loop's clock forward to `time`.
    pub fn set_virtual_time(&self, time: Instant) {
        let clock = &self.0.remote.clock;
        clock.set(clock.time_of(time));
    }

    /// `None` after shutdown: a runtime can outlive its loop, and must not write the counters then.
    fn running_loop(&self) -> Option<&Remote> {
        Some(&*self.0.remote).filter(|remote| remote.state() < State::Shutdown)
    }

    fn on_batch(&self) {
        self.0.remote.counters.parker_batches.add(1);
        self.0.remote.counters.running.store(Some(self.0.label));
    }
}

/// Stored in every loop's scheduler state.
#[derive(Default)]
pub(crate) struct ParkerSlot {
    pub host: OnceCell<ParkerHost>,
    pub watchdog: OnceCell<Weak<Watchdog>>,
}

/// The loop's side of a [`Parker`].
pub(crate) struct ParkerHost {
    parker: Box<dyn Parker>,
    observer: ParkObserver,
    /// When the runtime last returned control to the loop.
    returned_at: Cell<Time>,
    active_until: Cell<Time>,
}

impl ParkerHost {
    pub fn new(parker: Box<dyn Parker>, observer: ParkObserver) -> Self {
        let returned_at = observer.0.remote.clock.now().into();
        Self { parker, observer, returned_at, active_until: Cell::default() }
    }

    fn remote(&self) -> &Remote {
        &self.observer.0.remote
    }

    /// Gives the runtime a slice if one is due (2). Returns whether its tasks used the loop, and the time.
    pub fn poll(&self, reactor: &Reactor, now: Time) -> (bool, Time) {
        let since_last = now - self.returned_at.get();
        // While the loop has queued work its turns are short, so polling in each would only shrink the
        // runtime's batches.
        let is_due = since_last >= IDLE_POLL_INTERVAL
            || self.remote().clock.is_manual()
            || ((now < self.active_until.get() || self.parker.has_ready_tasks()) && !reactor.has_backlog());
        if !is_due {
            return (false, now);
        }
        let deadline = now + since_last.clamp(MIN_SLICE, MAX_SLICE);
        let mut may_continue = || {
            self.observer.on_batch();
            self.remote().clock.now() < deadline
        };
        Scheduler::wake_on_use(Waker::noop().clone());
        let (was_busy, is_used, end) = self.run_parker(|| self.parker.run_ready_tasks(&mut may_continue));
        if is_used || was_busy {
            self.remote().counters.task_time.add_time(end - now);
            self.active_until.set(end + ACTIVE_PERIOD);
        }
        (is_used, end)
    }

    /// Sleeps in the runtime (1), and then selects. Returns the time, or `None` if the loop is to sleep by itself.
    pub fn sleep(&self, reactor: &Reactor, now: Time, deadline: Time) -> io::Result<Option<Time>> {
        let remote = self.remote();
        if remote.clock.is_manual() {
            let (is_used, _) = self.poll(reactor, now);
            return if is_used { reactor.select(Time::ZERO).map(|_| Some(now)) } else { Ok(None) };
        }
        self.forward_readiness(reactor);
        if !reactor.selector().prepare_sleep(deadline)? {
            let (_, now) = self.poll(reactor, now);
            return reactor.select(Time::ZERO).map(|_| Some(now));
        }
        let slept_before = remote.counters.sleep_time.time();
        let (has_parked, _, end) =
            self.run_parker(|| self.parker.park(&mut |waker| register_waker(remote, deadline, waker)));
        remote.inbox.unpark();
        let slept = remote.counters.sleep_time.time() - slept_before;
        remote.counters.task_time.add_time((end - now).saturating_sub(slept));
        if !has_parked {
            return Ok(None);
        }
        if self.forward_readiness(reactor) {
            reactor.select(Time::ZERO)?;
        }
        Ok(Some(end))
    }

    /// Moves a test loop's clock towards `target`. It stops when one of the runtime's timers uses the loop.
    pub fn advance_clock(&self, target: Time) {
        let remote = self.remote();
        let target = remote.clock.instant_of(target);
        let register = |waker: &Waker| register_waker(remote, Time::NEVER, waker);
        self.run_parker(|| self.parker.advance_clock(target, &register, &self.observer));
        remote.inbox.unpark();
    }

    /// Returns the result of `run`, whether the loop was used meanwhile, and the time.
    fn run_parker<T>(&self, run: impl FnOnce() -> T) -> (T, bool, Time) {
        self.observer.on_batch();
        let result = run();
        self.remote().counters.running.store(None);
        let is_used = Scheduler::stop_watching().is_none();
        let now = self.remote().clock.now();
        self.returned_at.set(now);
        if is_used {
            self.active_until.set(now + ACTIVE_PERIOD);
        }
        (result, is_used, now)
    }

    fn forward_readiness(&self, reactor: &Reactor) -> bool {
        let is_ready = self.parker.take_readiness();
        if is_ready {
            reactor.selector().on_wake_fd_ready();
        }
        is_ready
    }
}

/// Registers `waker` to be woken when any thread submits work that is due by `deadline`.
fn register_waker(remote: &Remote, deadline: Time, waker: &Waker) {
    if !remote.inbox.park(deadline, waker) {
        waker.wake_by_ref();
    }
    Scheduler::wake_on_use(waker.clone());
}
