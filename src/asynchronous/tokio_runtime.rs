//! The tokio runtime that a loop's futures use: one on the loop's thread, or one that runs elsewhere.
//!
//! 1. Each poll of a loop's future is a `block_on` of that runtime, so tokio behaves as in a program's `main`.
//!    Handlers run outside it.
//! 2. tokio refuses to run one runtime inside another. If the loop's thread is in one, the loop's runtime gets a
//!    thread of its own, and polls only enter it.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::task::{Context, Poll, Waker};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem, panic};

use tokio::runtime::{Builder, Handle, Runtime, TryCurrentError};
use tokio::sync::oneshot;
use tokio::task::coop;

use crate::State;
use crate::extension::{self, LoopRef, Threads};

/// How long dropping a runtime's tasks may take, even if the shutdown has no time left.
const MIN_SHUTDOWN_WAIT: Duration = Duration::from_millis(250);

pub(super) struct Tokio {
    pub handle: Handle,
    /// `None` if the user owns the runtime, or once it has been shut down.
    runtime: RefCell<Option<OwnedRuntime>>,
    /// Disconnects when a runtime that was shut down early has ended.
    early_shutdown: Cell<Option<mpsc::Receiver<()>>>,
}

impl Tokio {
    /// A runtime that the calling loop drives.
    pub fn on_loop(mut builder: Builder) -> io::Result<Self> {
        let threads = extension::threads();
        // Whatever the loop's handlers wake comes through the global queue.
        builder.enable_all().global_queue_interval(2).thread_name(threads.name("tokio"));
        let runtime = builder.on_thread_start(move || threads.set_cpus(None)).build()?;
        let mut tokio = Self::supplied(runtime.handle().clone());
        *tokio.runtime.get_mut() = Some(OwnedRuntime::Idle(runtime));
        Ok(tokio)
    }

    /// A runtime with a thread of its own (2).
    pub fn on_thread() -> io::Result<Self> {
        let tokio = Self::on_loop(Builder::new_current_thread())?;
        tokio.move_to_thread();
        Ok(tokio)
    }

    fn move_to_thread(&self) {
        if matches!(*self.runtime.borrow(), Some(OwnedRuntime::Idle(_))) {
            self.runtime
                .replace(self.runtime.take().map(|runtime| runtime.run_on_thread(&extension::threads())));
        }
    }

    pub fn supplied(handle: Handle) -> Self {
        Self { handle, runtime: RefCell::default(), early_shutdown: Cell::default() }
    }

    /// Lets `action` make tokio's timers, sockets and tasks.
    pub fn enter<T>(&self, action: impl FnOnce() -> T) -> T {
        let _entered = (!is_thread_ending()).then(|| self.handle.enter());
        action()
    }

    /// Runs one poll of a loop's future (1).
    #[inline]
    pub fn poll_future<T>(&self, poll: impl FnOnce() -> T) -> T {
        let poll = async { poll() };
        if !is_outside_runtime() {
            // The outer runtime is blocked, so it would neither renew the budget nor wake a task that has exhausted it.
            let poll = pin!(coop::unconstrained(poll));
            let Poll::Ready(output) = self.enter(|| poll.poll(&mut Context::from_waker(Waker::noop())))
            else {
                unreachable!("the future has no await point")
            };
            return output;
        }
        match &*self.runtime.borrow() {
            Some(OwnedRuntime::Idle(runtime)) => runtime.block_on(poll),
            _ => self.handle.block_on(poll),
        }
    }

    /// Runs tokio's tasks until `future` is ready. Returns `None` if the loop does not drive the runtime any more.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        if Handle::try_current().is_ok() {
            self.move_to_thread();
        }
        let Some(OwnedRuntime::Idle(runtime)) = &*self.runtime.borrow() else { return None };
        is_outside_runtime().then(|| runtime.block_on(future))
    }

    /// [`Self::block_on`], on another thread if this one is inside a runtime.
    pub fn block_on_any_thread<T: Send>(&self, future: impl Future<Output = T> + Send) -> Option<T> {
        if Handle::try_current().is_err() {
            return self.block_on(future);
        }
        let Some(OwnedRuntime::Idle(runtime)) = &*self.runtime.borrow() else { return None };
        let result = thread::scope(|scope| scope.spawn(|| runtime.block_on(future)).join());
        Some(result.unwrap_or_else(|payload| panic::resume_unwind(payload)))
    }

    /// Drops tokio's tasks ahead of the loop's end, so that the loop does not wait for their streams.
    pub fn cancel_tasks(&self) {
        if let Some(runtime) = self.runtime.take() {
            self.early_shutdown.set(Some(shut_down(vec![runtime])));
        }
    }

    /// The loop has run its last task.
    pub fn on_loop_exit(&self, owner: &LoopRef, group: &GroupRuntimes) {
        if let Some(ended) = self.early_shutdown.take() {
            wait_for_shutdown(&ended, owner.shutdown_deadline());
        }
        group.on_loop_exit(owner, self.runtime.take());
    }
}

fn is_outside_runtime() -> bool {
    Handle::try_current().is_err_and(|error| error.is_missing_context())
}

/// Whether tokio's thread-local has been destroyed, as for a loop that is dropped from a thread-local.
fn is_thread_ending() -> bool {
    Handle::try_current().as_ref().is_err_and(TryCurrentError::is_thread_local_destroyed)
}

pub(super) enum OwnedRuntime {
    /// It runs only inside a call of `block_on`.
    Idle(Runtime),
    /// Dropping the sender makes the thread return it.
    OnThread(oneshot::Sender<()>, JoinHandle<Option<Runtime>>),
}

impl OwnedRuntime {
    fn run_on_thread(self, threads: &Threads) -> Self {
        let Self::Idle(runtime) = self else { return self };
        // The runtime is sent afterwards, so that it is not dropped here if no thread can be started.
        let ((sender, receiver), (stop, stopped)) = (mpsc::channel::<Runtime>(), oneshot::channel());
        let unpinned = threads.clone();
        let thread = thread::Builder::new().name(threads.name("tokio")).spawn(move || {
            unpinned.set_cpus(None);
            receiver.recv().ok().inspect(|runtime| _ = runtime.block_on(stopped))
        });
        match thread {
            Ok(thread) => {
                _ = sender.send(runtime);
                Self::OnThread(stop, thread)
            }
            Err(error) => {
                log::error!("cannot start a thread for tokio's tasks, so they do not run: {error}");
                Self::Idle(runtime)
            }
        }
    }

    fn stop(self) -> Option<Runtime> {
        match self {
            Self::Idle(runtime) => Some(runtime),
            Self::OnThread(stop, thread) => {
                drop(stop);
                thread.join().ok()?
            }
        }
    }
}

/// Stops all `runtimes` and then drops them, since a task panics if it polls a timer of one that has been dropped.
/// A drop waits without limit for blocking work, so it is made on a thread. The receiver disconnects after it.
fn shut_down(runtimes: Vec<OwnedRuntime>) -> mpsc::Receiver<()> {
    let (sender, receiver) = mpsc::channel();
    let run = move || {
        let stopped: Vec<_> = runtimes.into_iter().map(OwnedRuntime::stop).collect();
        thread::scope(|scope| {
            // In parallel, since one's blocking work may wait for the drop of another's task.
            stopped
                .into_iter()
                .for_each(|runtime| _ = thread::Builder::new().spawn_scoped(scope, || drop(runtime)));
        });
        drop(sender);
    };
    if let Err(error) = thread::Builder::new().spawn(run) {
        log::error!("cannot start a thread to shut tokio down on: {error}");
    }
    receiver
}

fn wait_for_shutdown(ended: &mpsc::Receiver<()>, deadline: Option<Instant>) {
    let timeout =
        deadline.map_or(Duration::ZERO, |deadline| deadline.saturating_duration_since(Instant::now()));
    if ended.recv_timeout(timeout.max(MIN_SHUTDOWN_WAIT)) == Err(mpsc::RecvTimeoutError::Timeout) {
        log::warn!("the shutdown's deadline has passed, and tokio's blocking work is still running");
    }
}

/// The runtimes of one group. They end together, since their tasks may share timers and sockets.
#[derive(Default)]
pub(super) struct GroupRuntimes {
    /// From `Builder::tokio_runtime`.
    pub supplied: Mutex<Option<Handle>>,
    members: Mutex<Members>,
}

#[derive(Default)]
struct Members {
    /// The loops that may still poll futures.
    loops: Vec<LoopRef>,
    /// The runtimes of those that have ended.
    runtimes: Vec<OwnedRuntime>,
    deadline: Option<Instant>,
}

impl Members {
    fn take_runtimes(&mut self) -> impl FnOnce() + use<> {
        let (runtimes, deadline) = (mem::take(&mut self.runtimes), self.deadline);
        move || {
            if !runtimes.is_empty() {
                wait_for_shutdown(&shut_down(runtimes), deadline);
            }
        }
    }
}

impl GroupRuntimes {
    /// The group of the calling thread's loop, which joins it.
    pub fn join(owner: &LoopRef) -> Arc<Self> {
        let group = extension::group_state::<Self>();
        group.members.lock().unwrap_or_else(PoisonError::into_inner).loops.push(owner.clone());
        group
    }

    /// The last loop of a shutdown ends all the runtimes. After `run_until` they continue until the group is dropped.
    pub fn on_loop_exit(&self, owner: &LoopRef, mut runtime: Option<OwnedRuntime>) {
        let is_awaited = owner.is_awaited();
        if is_awaited {
            runtime = runtime.map(|runtime| runtime.run_on_thread(&extension::threads()));
        }
        let mut members = self.members.lock().unwrap_or_else(PoisonError::into_inner);
        members.loops.retain(|other| other != owner);
        members.runtimes.extend(runtime);
        members.deadline = members.deadline.max(owner.shutdown_deadline());
        if !is_awaited && members.loops.iter().all(|other| other.state() < State::ShuttingDown) {
            let end_runtimes = members.take_runtimes();
            drop(members);
            end_runtimes();
        }
    }
}

impl Drop for GroupRuntimes {
    fn drop(&mut self) {
        self.members.get_mut().unwrap_or_else(PoisonError::into_inner).take_runtimes()();
    }
}
