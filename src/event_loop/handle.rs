//! The handle through which any thread submits work to a loop.

use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fmt, slice};

use super::metrics::Metrics;
use super::termination::{self, DEFAULT_SHUTDOWN_TIMEOUT};
use crate::backend::BackendInfo;
use crate::clock::Time;
use crate::error::Error;
use crate::net::{ConnHandle, Dial, Endpoint, Handler, Server};
use crate::stream::Options;
use crate::task::{
    JobTrigger, OneShot, QueueKind, Rejected, Remote, RepeatMode, Repeating, ShutdownRequest, State,
    TaskHandle, When, submit,
};

/// A handle to one event loop: a thread with a task queue, timers, a tail queue and sockets.
///
/// The thread starts on the first submission. Tasks run one at a time, in one order for all threads: if one
/// submission returns before another begins, its task runs first.
///
/// ```
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let event_loop = ringloop::EventLoop::new()?;
/// event_loop.execute(|| println!("first"))?;
/// assert_eq!(event_loop.submit(|| 6 * 7)?.join()?, 42);
/// # Ok(())
/// # }
/// ```
///
/// # Refusals
/// Every method that takes a closure returns it in a [`Rejected`] if the queue is
/// [full](crate::Builder::queue_capacity) or the loop has shut down. A closure that was accepted runs exactly
/// once, unless it has a handle and is cancelled.
///
/// # Dropping
/// Dropping the last handle drains the connections, runs the queued tasks, cancels the timers and ends the
/// thread. The drop blocks for up to 9 s, unless it happens on a loop's thread. A handle stored in a timer or
/// a handler keeps the loop alive, so those should use [`local`](crate::local) instead.
///
/// # Forking
/// A loop belongs to the process that built it. In the child of a `fork` it rejects all work with
/// [`Refusal::Forked`](crate::Refusal::Forked), and dropping it does nothing.
#[derive(Clone)]
pub struct EventLoop(Arc<LoopOwner>);

/// Shuts the loop down when the last handle is dropped.
struct LoopOwner {
    remote: Arc<Remote>,
    backend: Arc<BackendInfo>,
}

impl Drop for LoopOwner {
    fn drop(&mut self) {
        termination::shut_down_and_wait(slice::from_ref(&self.remote), DEFAULT_SHUTDOWN_TIMEOUT);
    }
}

/// A loop's handle to itself, which does not keep it running.
pub(crate) struct WeakHandle {
    owner: Weak<LoopOwner>,
    pub(super) remote: Arc<Remote>,
    backend: Arc<BackendInfo>,
}

impl WeakHandle {
    pub fn upgrade(&self) -> EventLoop {
        // If no handle is left, the loop is already shutting down, so dropping the new owner has no effect.
        self.owner
            .upgrade()
            .map_or_else(|| EventLoop::from_remote(self.remote.clone(), self.backend.clone()), EventLoop)
    }
}

impl EventLoop {
    pub(super) fn from_remote(remote: Arc<Remote>, backend: Arc<BackendInfo>) -> Self {
        Self(Arc::new(LoopOwner { remote, backend }))
    }

    pub(super) fn downgrade(&self) -> WeakHandle {
        let LoopOwner { remote, backend } = &*self.0;
        WeakHandle { owner: Arc::downgrade(&self.0), remote: remote.clone(), backend: backend.clone() }
    }

    #[inline]
    pub(crate) fn remote(&self) -> &Arc<Remote> {
        &self.0.remote
    }

    /// This loop, as a group of one.
    pub(super) fn remotes(&self) -> &[Arc<Remote>] {
        slice::from_ref(self.remote())
    }

    /// Queues `task`. It never runs inside this call, even on the loop's own thread. A panic in it is
    /// logged and affects nothing else.
    ///
    /// # Errors
    /// See [refusals](Self#refusals).
    #[inline]
    pub fn execute<F: FnOnce() + Send + 'static>(&self, task: F) -> Result<(), Rejected<F>> {
        self.remote().push(QueueKind::Task, Time::ZERO, task)
    }

    /// Like [`execute`](Self::execute), but does not wake a sleeping loop. The task keeps its position in the
    /// queue, and runs when another event wakes the loop.
    ///
    /// # Errors
    /// See [refusals](Self#refusals).
    #[inline]
    pub fn execute_lazy<F: FnOnce() + Send + 'static>(&self, task: F) -> Result<(), Rejected<F>> {
        self.remote().push(QueueKind::Task, Time::NEVER, task)
    }

    /// Like [`execute`](Self::execute), but waits while the queue is full.
    ///
    /// # Errors
    /// If the loop shuts down first, or if the queue is full and this thread runs a loop.
    pub fn execute_when_room<F: FnOnce() + Send + 'static>(&self, task: F) -> Result<(), Rejected<F>> {
        self.remote().push_blocking(task)
    }

    /// Queues `task` to run once at the end of a turn, after the turn's tasks and before its flush.
    ///
    /// The tail queue has no time budget: a tail task that always adds another blocks the loop for ever.
    ///
    /// # Errors
    /// See [refusals](Self#refusals).
    #[inline]
    pub fn execute_tail<F: FnOnce() + Send + 'static>(&self, task: F) -> Result<(), Rejected<F>> {
        self.remote().push(QueueKind::Tail, Time::ZERO, task)
    }

    /// Like [`execute`](Self::execute), with a handle that gets the task's value or its panic.
    ///
    /// # Errors
    /// See [refusals](Self#refusals).
    pub fn submit<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        task: F,
    ) -> Result<TaskHandle<T>, Rejected<F>> {
        submit(self.remote(), JobTrigger::Queue, OneShot(task))
    }

    /// Runs `task` after a [`Duration`] or at an [`Instant`](std::time::Instant), and never earlier. Timers with equal
    /// deadlines run in the order that they were set.
    ///
    /// # Errors
    /// See [refusals](Self#refusals). On the loop's own thread, the queue capacity does not apply to timers.
    #[inline]
    pub fn schedule<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        when: impl Into<When>,
        task: F,
    ) -> Result<TaskHandle<T>, Rejected<F>> {
        submit(self.remote(), JobTrigger::Timer(when.into()), OneShot(task))
    }

    /// Runs `task` at `first` and then every `period`, measured between deadlines, until it is cancelled or
    /// panics. Missed runs are caught up, one per turn.
    ///
    /// # Errors
    /// As for [`schedule`](Self::schedule), and if `period` is zero.
    pub fn schedule_at_fixed_rate<F: FnMut() + Send + 'static>(
        &self,
        first: impl Into<When>,
        period: Duration,
        task: F,
    ) -> Result<TaskHandle, Rejected<F>> {
        let work = Repeating { mode: RepeatMode::FixedRate, period, closure: task };
        submit(self.remote(), JobTrigger::Timer(first.into()), work)
    }

    /// Runs `task` at `first` and then `delay` after the end of each run, until it is cancelled or panics.
    ///
    /// # Errors
    /// As for [`schedule`](Self::schedule), and if `delay` is zero.
    pub fn schedule_with_fixed_delay<F: FnMut() + Send + 'static>(
        &self,
        first: impl Into<When>,
        delay: Duration,
        task: F,
    ) -> Result<TaskHandle, Rejected<F>> {
        let work = Repeating { mode: RepeatMode::FixedDelay, period: delay, closure: task };
        submit(self.remote(), JobTrigger::Timer(first.into()), work)
    }

    /// Runs `hook` on the loop during shutdown, after the connections have closed and the queued
    /// tasks have run. Hooks run in the order added. Cancel the handle to remove one.
    ///
    /// # Errors
    /// As for [`schedule`](Self::schedule).
    pub fn on_shutdown<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        hook: F,
    ) -> Result<TaskHandle<T>, Rejected<F>> {
        submit(self.remote(), JobTrigger::Shutdown, OneShot(hook))
    }

    /// [`EventLoopGroup::listen`](crate::EventLoopGroup::listen) on this loop alone.
    ///
    /// # Errors
    /// If the address is malformed or cannot be bound, or the loop is shutting down.
    pub fn listen<E: Endpoint, H: Handler>(
        &self,
        endpoint: E,
        factory: impl Fn() -> H + Send + Sync + 'static,
    ) -> Result<Server<E::Address>, Error> {
        self.listen_with(endpoint, Options::new(), factory)
    }

    /// [`listen`](Self::listen) with options.
    ///
    /// # Errors
    /// As for [`listen`](Self::listen), and if the options conflict.
    pub fn listen_with<E: Endpoint, H: Handler>(
        &self,
        endpoint: E,
        options: Options,
        factory: impl Fn() -> H + Send + Sync + 'static,
    ) -> Result<Server<E::Address>, Error> {
        Server::start(self.remotes(), endpoint, options, factory)
    }

    /// Starts connecting to `endpoint`, or adopts it if it is a stream. A name is resolved off the loop, and
    /// the first of its addresses to connect is used. Writes are queued until then.
    ///
    /// A failure reaches [`Handler::on_close`] and [`ConnHandle::wait_connected`].
    ///
    /// # Errors
    /// If the address is malformed, or the loop has shut down. A loop that is draining still connects.
    pub fn connect(
        &self,
        endpoint: impl Endpoint,
        handler: impl Handler + Send,
    ) -> Result<ConnHandle, Error> {
        self.connect_with(endpoint, Options::new(), handler)
    }

    /// [`connect`](Self::connect) with options.
    ///
    /// # Errors
    /// As for [`connect`](Self::connect), and if the options conflict.
    pub fn connect_with(
        &self,
        endpoint: impl Endpoint,
        options: Options,
        handler: impl Handler + Send,
    ) -> Result<ConnHandle, Error> {
        self.remote().check_process()?;
        Dial::new(endpoint, options, handler)?.start_on(self.remote())
    }

    /// Whether the calling thread is this loop's.
    pub fn in_event_loop(&self) -> bool {
        self.remote().is_current()
    }

    /// Tasks and tail tasks that are waiting to run. Timers count only once they are due.
    pub fn pending_tasks(&self) -> usize {
        QueueKind::BOTH.map(|queue| self.remote().pending(queue)).iter().sum()
    }

    /// The percentage of a busy loop's time that is reserved for I/O.
    pub fn io_ratio(&self) -> u32 {
        self.remote().io_ratio()
    }

    /// Changes the [I/O ratio](crate::Builder::io_ratio), from the next turn on.
    ///
    /// # Errors
    /// If `ratio` is outside 1 to 100.
    pub fn set_io_ratio(&self, ratio: u32) -> Result<(), Error> {
        self.remote().set_io_ratio(ratio)
    }

    /// Which backend runs and, after a fallback, why.
    pub fn backend(&self) -> &BackendInfo {
        &self.0.backend
    }

    /// A snapshot of the loop's counters. It can be taken even while the loop is stuck.
    pub fn metrics(&self) -> Metrics {
        Metrics::from_loops([&**self.remote()])
    }

    /// The loop's lifecycle state.
    pub fn state(&self) -> State {
        self.remote().state()
    }

    /// Starts a graceful shutdown, and returns immediately. Later requests are ignored.
    ///
    /// The loop stops accepting and drains its connections. It then cancels its timers, runs its hooks, and
    /// terminates when no task has run for `quiet_period`. After `timeout` it terminates regardless.
    ///
    /// # Errors
    /// If `quiet_period` is longer than `timeout`. Nothing changes then.
    pub fn shutdown_gracefully(&self, quiet_period: Duration, timeout: Duration) -> Result<(), Error> {
        termination::request_graceful_shutdown(self.remotes(), quiet_period, timeout)
    }

    /// Rejects new work from now on and closes the connections without draining them. Queued tasks and hooks
    /// still run. It returns immediately, and does nothing if a shutdown has started.
    pub fn shutdown_now(&self) {
        termination::request_shutdown(self.remotes(), ShutdownRequest::Now);
    }

    /// Waits up to `timeout` for the loop to terminate, and returns whether it has.
    ///
    /// # Errors
    /// If that would block a loop's thread.
    pub fn await_termination(&self, timeout: Duration) -> Result<bool, Error> {
        termination::await_termination(self.remotes(), timeout)
    }
}

impl PartialEq for EventLoop {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.remote(), other.remote())
    }
}

impl Eq for EventLoop {}

impl fmt::Debug for EventLoop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventLoop")
            .field("state", &self.state())
            .field("backend", &self.backend().kind())
            .finish()
    }
}
