//! The loop that the calling thread runs.
//!
//! These work from any task, timer or handler, with no context to pass around, and take closures
//! that are not `Send`. They behave as the [`EventLoop`] methods of the same names. On a thread that
//! runs no loop they fail with [`Refusal::NotOnLoop`].
//!
//! ```
//! use std::rc::Rc;
//! use ringloop::{EventLoop, local};
//!
//! EventLoop::new()?.execute(|| {
//!     let greeting = Rc::new("hello");
//!     local::execute(move || println!("{greeting}")).ok();
//! })?;
//! # Ok::<(), ringloop::Error>(())
//! ```

use std::any::type_name;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::event_loop::WeakHandle;
pub use crate::event_loop::on_signal::on_signal;
pub use crate::event_loop::udp::{bind_udp, bind_udp_with, connect_udp, connect_udp_with};
use crate::net::{Dial, Reactor, Schedule};
use crate::selector::Readiness;
use crate::task::{JobTrigger, OneShot, QueueKind, RepeatMode, Repeating, Scheduler};
use crate::{
    ConnId, Endpoint, Error, EventLoop, Handler, Interest, JoinError, LocalTaskHandle, Options, Refusal,
    Rejected, Watch, When,
};

/// Queues `task`, as [`EventLoop::execute`] does.
///
/// # Errors
/// Returns `task` if the queue is full, the loop has shut down or this thread runs no loop.
#[inline]
pub fn execute<F: FnOnce() + 'static>(task: F) -> Result<(), Rejected<F>> {
    Scheduler::push_to_current(QueueKind::Task, task)
}

/// Queues `task` for the end of this turn, as [`EventLoop::execute_tail`] does.
///
/// # Errors
/// As for [`execute`].
#[inline]
pub fn execute_tail<F: FnOnce() + 'static>(task: F) -> Result<(), Rejected<F>> {
    Scheduler::push_to_current(QueueKind::Tail, task)
}

/// Queues `task` with a handle, as [`EventLoop::submit`] does.
///
/// # Errors
/// As for [`execute`].
pub fn submit<T: 'static, F: FnOnce() -> T + 'static>(task: F) -> Result<LocalTaskHandle<T>, Rejected<F>> {
    Scheduler::submit(JobTrigger::Queue, OneShot(task))
}

/// Sets a timer, as [`EventLoop::schedule`] does.
///
/// # Errors
/// Returns `task` if the loop has shut down or this thread runs no loop.
#[inline]
pub fn schedule<T: 'static, F: FnOnce() -> T + 'static>(
    when: impl Into<When>,
    task: F,
) -> Result<LocalTaskHandle<T>, Rejected<F>> {
    Scheduler::schedule(when.into(), task)
}

/// Sets a repeating timer, as [`EventLoop::schedule_at_fixed_rate`] does.
///
/// # Errors
/// As for [`schedule`], and if `period` is zero.
pub fn schedule_at_fixed_rate<F: FnMut() + 'static>(
    first: impl Into<When>,
    period: Duration,
    task: F,
) -> Result<LocalTaskHandle, Rejected<F>> {
    let work = Repeating { mode: RepeatMode::FixedRate, period, closure: task };
    Scheduler::submit(JobTrigger::Timer(first.into()), work)
}

/// Sets a repeating timer, as [`EventLoop::schedule_with_fixed_delay`] does.
///
/// # Errors
/// As for [`schedule`], and if `delay` is zero.
pub fn schedule_with_fixed_delay<F: FnMut() + 'static>(
    first: impl Into<When>,
    delay: Duration,
    task: F,
) -> Result<LocalTaskHandle, Rejected<F>> {
    let work = Repeating { mode: RepeatMode::FixedDelay, period: delay, closure: task };
    Scheduler::submit(JobTrigger::Timer(first.into()), work)
}

/// Adds a shutdown hook, as [`EventLoop::on_shutdown`] does.
///
/// # Errors
/// As for [`schedule`].
pub fn on_shutdown<T: 'static, F: FnOnce() -> T + 'static>(
    hook: F,
) -> Result<LocalTaskHandle<T>, Rejected<F>> {
    Scheduler::submit(JobTrigger::Shutdown, OneShot(hook))
}

/// Runs `work` on the [blocking pool](crate::Builder::blocking_pool), and then `then` on this loop,
/// with its value or its panic. A graceful shutdown waits for both, up to its timeout. If the loop has
/// shut down by then, `then` is dropped.
///
/// # Errors
/// Returns `work` if the pool's queue is full or this thread runs no loop.
pub fn spawn_blocking<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
    work: F,
    then: impl FnOnce(Result<T, JoinError>) + 'static,
) -> Result<(), Rejected<F>> {
    match Scheduler::current() {
        Some(scheduler) => scheduler.spawn_blocking(work, then),
        None => Err(Rejected::new(Refusal::NotOnLoop, work)),
    }
}

/// Begins to connect, as [`EventLoop::connect`] does. A failure reaches [`Handler::on_close`], and
/// [`Conn::abort`](crate::Conn::abort) cancels the connect.
///
/// # Errors
/// If the address is malformed, the loop has shut down or this thread runs no loop.
pub fn connect(endpoint: impl Endpoint, handler: impl Handler) -> Result<ConnId, Error> {
    connect_with(endpoint, Options::new(), handler)
}

/// [`connect`] with options.
///
/// # Errors
/// As for [`connect`], and if the options conflict.
pub fn connect_with(
    endpoint: impl Endpoint,
    options: Options,
    handler: impl Handler,
) -> Result<ConnId, Error> {
    Dial::new(endpoint, options, handler)?.start(&*Reactor::try_current()?)
}

/// Calls `callback` in every turn in which `source`, such as a pipe, a timerfd or inotify, is ready.
///
/// The watch owns `source`. It ends when the callback breaks or panics, when it is
/// [cancelled](Watch::cancel), or at shutdown. The callback must not block: read once for each call,
/// or make the source non-blocking.
///
/// # Errors
/// If the descriptor cannot be watched, the loop has shut down or this thread runs no loop.
pub fn watch<S: AsFd + 'static, F: FnMut(&mut S, Interest) -> ControlFlow<()> + 'static>(
    mut source: S,
    interest: Interest,
    mut callback: F,
) -> Result<Watch, Error> {
    let reactor = Reactor::try_current()?;
    // Register a duplicate, so that `source` cannot close the selector's descriptor.
    let fd = source.as_fd().try_clone_to_owned().map_err(|error| Error::io("watch the descriptor", error))?;
    let callback = move |ready| callback(&mut source, ready).continue_value().map(|()| Readiness::Unknown);
    Watch::add(&reactor, fd, interest, type_name::<F>, Schedule::EveryTurn, Box::new(callback))
}

/// This loop's value of type `T`. Values are created on first use, and dropped in reverse order when the loop
/// terminates.
///
/// It is how the handlers of one loop share state without locks. Give `T` a `Cell` or a `RefCell`.
///
/// # Panics
/// If this thread runs no loop.
pub fn state<T: Default + 'static>() -> Rc<T> {
    Scheduler::current().unwrap_or_else(|| panic!("local::state: {}", Refusal::NotOnLoop)).state()
}

/// A handle to this thread's loop, if it runs one.
pub fn event_loop() -> Option<EventLoop> {
    Some(Scheduler::current()?.get::<WeakHandle>()?.upgrade())
}

/// The time on this thread's loop. Handlers that use it instead of [`Instant::now`] follow the
/// virtual clock of a test.
pub fn now() -> Instant {
    Scheduler::current().map_or_else(Instant::now, |scheduler| scheduler.remote.clock.instant())
}
