//! A fixed set of loops, across which connections are distributed.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::group_state::GroupState;
use super::handle::EventLoop;
use super::metrics::Metrics;
use super::signals::StopSignals;
use super::termination;
use crate::backend::BackendInfo;
use crate::error::Error;
use crate::net::{Endpoint, Handler, Server};
use crate::stream::Options;
use crate::sync::IgnorePoison;
use crate::task::{Remote, ShutdownRequest, State, TaskHandle, check_may_block};

/// A fixed set of [`EventLoop`]s, by default one for each available core.
///
/// Loops share no queue and steal no work, and a connection stays on its loop.
///
/// Dropping the group shuts every loop down as dropping its last handle would, even if other handles exist.
pub struct EventLoopGroup {
    loops: Vec<EventLoop>,
    remotes: Vec<Arc<Remote>>,
    next: AtomicUsize,
    shutdown_timeout: Duration,
    signals: Mutex<Option<StopSignals>>,
    _state: GroupState,
}

impl EventLoopGroup {
    pub(super) fn from_loops(loops: Vec<EventLoop>, shutdown_timeout: Duration, state: GroupState) -> Self {
        let remotes = loops.iter().map(|event_loop| event_loop.remote().clone()).collect();
        Self {
            loops,
            remotes,
            next: AtomicUsize::new(0),
            shutdown_timeout,
            signals: Mutex::default(),
            _state: state,
        }
    }

    /// The loops, in order.
    pub fn loops(&self) -> &[EventLoop] {
        &self.loops
    }

    /// The next loop in round-robin order, starting with the first.
    pub fn next(&self) -> &EventLoop {
        &self.loops[self.next.fetch_add(1, Ordering::Relaxed) % self.loops.len()]
    }

    /// Submits `task` to every loop, passing it the loop's index. The handles are in that order.
    ///
    /// # Errors
    /// If a loop rejects the task. The submissions that have not started by then are cancelled.
    pub fn submit_to_each<T: Send + 'static>(
        &self,
        task: impl Fn(usize) -> T + Send + Sync + 'static,
    ) -> Result<Vec<TaskHandle<T>>, Error> {
        let task = Arc::new(task);
        let mut handles: Vec<TaskHandle<T>> = Vec::new();
        for (index, event_loop) in self.loops.iter().enumerate() {
            let task = task.clone();
            let submitted = event_loop.submit(move || task(index));
            handles.push(submitted.inspect_err(|_| handles.iter().for_each(|handle| _ = handle.cancel()))?);
        }
        Ok(handles)
    }

    /// Binds `endpoint` and gives each connection to the loop that has the fewest. `factory` makes each
    /// connection's handler on that connection's loop, so handlers need not be `Send`.
    ///
    /// A host name is resolved by this call, which blocks for that.
    ///
    /// # Errors
    /// If the address is malformed or cannot be bound, or the group is shutting down.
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
        Server::start(&self.remotes, endpoint, options, factory)
    }

    /// Which backend every loop runs and, after a fallback, why.
    pub fn backend(&self) -> &BackendInfo {
        self.loops[0].backend()
    }

    /// The sum of the loops' [metrics](EventLoop::metrics).
    pub fn metrics(&self) -> Metrics {
        Metrics::from_loops(self.remotes.iter().map(Arc::as_ref))
    }

    /// The earliest lifecycle state of any loop.
    pub fn state(&self) -> State {
        self.remotes.iter().map(|remote| remote.state()).fold(State::Terminated, State::min)
    }

    /// [`EventLoop::shutdown_gracefully`] for every loop. All loops keep running timers and accepting tasks
    /// until none has a connection or a blocking job.
    ///
    /// # Errors
    /// If `quiet_period` is longer than `timeout`. Nothing changes then.
    pub fn shutdown_gracefully(&self, quiet_period: Duration, timeout: Duration) -> Result<(), Error> {
        termination::request_graceful_shutdown(&self.remotes, quiet_period, timeout)
    }

    /// [`EventLoop::shutdown_now`] for every loop.
    pub fn shutdown_now(&self) {
        termination::request_shutdown(&self.remotes, ShutdownRequest::Now);
    }

    /// Waits up to `timeout` in total for every loop to terminate, and returns whether they have.
    ///
    /// # Errors
    /// If that would block a loop's thread.
    pub fn await_termination(&self, timeout: Duration) -> Result<bool, Error> {
        termination::await_termination(&self.remotes, timeout)
    }

    /// Installs the SIGINT and SIGTERM handlers now, and records a signal for
    /// [`run_until_signal`](Self::run_until_signal).
    ///
    /// Until either method is called, those signals terminate the process as usual. Call this before
    /// reporting readiness to a supervisor.
    ///
    /// # Errors
    /// If the handlers cannot be installed.
    pub fn catch_signals(&self) -> Result<(), Error> {
        let signals = self.take_signals()?;
        *self.signals.lock().unpoisoned() = Some(signals);
        Ok(())
    }

    fn take_signals(&self) -> Result<StopSignals, Error> {
        let caught = self.signals.lock().unpoisoned().take();
        self.remotes[0].check_process()?;
        caught
            .map_or_else(StopSignals::install, Ok)
            .map_err(|error| Error::io("catch SIGINT and SIGTERM", error))
    }

    /// Blocks until SIGINT or SIGTERM, then shuts down gracefully, and returns as soon as the loops have
    /// ended. It also returns if the group is shut down in another way.
    ///
    /// The [timeout](crate::Builder::shutdown_timeout), or another signal more than 250 ms after the
    /// first, closes the connections at once. Half a second later this returns even if a loop is stuck.
    ///
    /// The program's own handlers still run, an ignored signal stays ignored, and on return the previous
    /// actions of both signals are restored.
    ///
    /// # Errors
    /// If this thread runs a loop, the handlers cannot be installed, or a loop's backend fails. After
    /// such a failure the other loops are shut down gracefully first.
    pub fn run_until_signal(&self) -> Result<(), Error> {
        check_may_block()?;
        termination::run_until_signal(&self.remotes, &self.take_signals()?, self.shutdown_timeout)
    }

    /// [`run_until_signal`](Self::run_until_signal) for async code on any runtime, with `stop` in place
    /// of the signal. So `run_until(async {})` stops the group, and `run_until(pending::<()>())` awaits it.
    ///
    /// As after `axum::serve`, tasks that the loops started with `tokio::spawn` keep running until the group
    /// is dropped.
    ///
    /// # Errors
    /// If a loop's backend fails, or no thread can be started for the final wait.
    ///
    /// # Cancel safety
    /// Dropping the future only ends the wait. A shutdown that it has started continues.
    pub async fn run_until(&self, stop: impl Future) -> Result<(), Error> {
        termination::run_until(&self.remotes, stop, self.shutdown_timeout).await
    }
}

impl Drop for EventLoopGroup {
    fn drop(&mut self) {
        termination::shut_down_and_wait(&self.remotes, self.shutdown_timeout);
    }
}

impl fmt::Debug for EventLoopGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.loops).finish()
    }
}
