//! The builder of loops and groups.

use std::marker::PhantomData;
use std::str::FromStr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, fmt, thread};

use super::driver::{Driver, LoopParts};
use super::group::EventLoopGroup;
use super::group_state::GroupState;
use super::handle::EventLoop;
use super::local_loop::LocalLoop;
use super::termination::DEFAULT_SHUTDOWN_TIMEOUT;
use super::wait::Wait;
use super::watchdog::{self, Stall, StallHook, Watchdog};
use crate::backend::{Backend, BackendInfo, choose};
use crate::clock::Clock;
use crate::error::Error;
use crate::selector::{Context, Selector};
use crate::sync::IgnorePoison;
use crate::task::{Pools, Remote, Scheduler};
use crate::threads::{self, Threads};

const MAX_LOOPS: usize = 4096;

type PreparedLoop = ((EventLoop, LoopParts), Box<dyn Selector + Send>);

/// The settings of an [`EventLoop`] or an [`EventLoopGroup`].
///
/// ```
/// use ringloop::{Backend, EventLoopGroup, Wait};
///
/// let group = EventLoopGroup::builder().loops(2).backend(Backend::Epoll).wait(Wait::Sleep).build()?;
/// # Ok::<(), ringloop::Error>(())
/// ```
#[must_use]
pub struct Builder<T> {
    backend: Option<Backend>,
    wait: Option<Wait>,
    io_ratio: u32,
    queue_capacity: Option<usize>,
    thread_name: String,
    cpus: Option<Vec<usize>>,
    blocking_pool: (usize, usize),
    ring_buffers: u16,
    stall_threshold: Duration,
    stall_hook: Arc<StallHook>,
    loops: Option<usize>,
    shutdown_timeout: Duration,
    group_state: GroupState,
    target: PhantomData<fn() -> T>,
}

impl<T> Builder<T> {
    fn new() -> Self {
        Self {
            backend: None,
            wait: None,
            io_ratio: Remote::DEFAULT_IO_RATIO.into(),
            queue_capacity: None,
            thread_name: "ringloop".into(),
            cpus: None,
            blocking_pool: (32, 64 * 1024),
            ring_buffers: 256,
            stall_threshold: Duration::from_millis(50),
            stall_hook: Arc::new(watchdog::log_stall),
            loops: None,
            shutdown_timeout: DEFAULT_SHUTDOWN_TIMEOUT,
            group_state: GroupState::default(),
            target: PhantomData,
        }
    }

    /// The default is `RINGLOOP_BACKEND` if that is set, and otherwise [`Backend::Auto`].
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// The default is `RINGLOOP_WAIT` if that is set, and otherwise [`Wait::Adaptive`].
    pub fn wait(self, wait: Wait) -> Self {
        Self { wait: Some(wait), ..self }
    }

    /// The percentage of a busy loop's time that is reserved for I/O, from 1 to 100. The default is 50.
    ///
    /// At 100, tasks have no time budget, so a task that always queues another starves I/O.
    pub fn io_ratio(self, ratio: u32) -> Self {
        Self { io_ratio: ratio, ..self }
    }

    /// Limits the task queue and the tail queue to exactly `tasks` entries each. By default they are
    /// unbounded.
    pub fn queue_capacity(self, tasks: usize) -> Self {
        Self { queue_capacity: Some(tasks), ..self }
    }

    /// Threads are named `NAME-0`, `NAME-1` and so on. The default is `ringloop`.
    pub fn thread_name(self, name: impl Into<String>) -> Self {
        Self { thread_name: name.into(), ..self }
    }

    /// Pins loop `i` to `cpus[i % cpus.len()]`. A group then has one loop per CPU by default.
    pub fn pin_to(self, cpus: impl IntoIterator<Item = usize>) -> Self {
        Self { cpus: Some(cpus.into_iter().collect()), ..self }
    }

    /// Limits the `spawn_blocking` pool to `threads` threads and `queued` waiting jobs. The defaults are 32
    /// and 65,536. Name lookups use a separate pool of up to 256 threads.
    pub fn blocking_pool(self, threads: usize, queued: usize) -> Self {
        Self { blocking_pool: (threads, queued), ..self }
    }

    /// How many 2 KiB receive buffers each ring has, which also sizes its queues. A power of two from
    /// 2 to 4096; the default is 256. A ring also has as many of 20 KiB, up to 64, for longer messages. It
    /// has no effect on epoll.
    pub fn ring_buffers(self, buffers: u16) -> Self {
        Self { ring_buffers: buffers, ..self }
    }

    /// Reports any single task or callback that blocks a loop for `threshold`. The default is 50 ms. Zero
    /// disables the reports and the watchdog thread.
    ///
    /// A group also assigns no new client to a loop that has been blocked for about a third of `threshold`,
    /// and another loop accepts on its listeners. Zero disables that too.
    ///
    /// Loops are sampled, so a stall only slightly longer than `threshold` can be missed.
    pub fn stall_threshold(self, threshold: Duration) -> Self {
        Self { stall_threshold: threshold, ..self }
    }

    /// Calls `hook` for each stall instead of logging it. `hook` runs on the watchdog thread.
    pub fn on_stall(self, hook: impl Fn(&Stall) + Send + Sync + 'static) -> Self {
        Self { stall_hook: Arc::new(hook), ..self }
    }

    fn validate(&self, loops: usize, threads: &Threads) -> Result<(), Error> {
        let unusable_cpu =
            self.cpus.as_deref().unwrap_or_default().iter().find(|&&cpu| !threads.is_cpu_allowed(cpu));
        Err(Error::invalid(match unusable_cpu {
            Some(cpu) => format!("pin_to: CPU {cpu} is not in this process's CPU affinity mask"),
            None if self.cpus.as_ref().is_some_and(Vec::is_empty) => {
                "pin_to: the list of CPUs is empty".into()
            }
            None if !(1..=MAX_LOOPS).contains(&loops) => {
                format!("{loops} loops is outside the range 1 to {MAX_LOOPS}")
            }
            None if self.queue_capacity == Some(0) => "a queue_capacity of 0 would reject every task".into(),
            None if self.blocking_pool.0 == 0 => "a blocking_pool of 0 threads would run no job".into(),
            None if self.thread_name.contains('\0') => {
                format!("thread_name {:?} contains a NUL byte", self.thread_name)
            }
            None => return Ok(()),
        }))
    }

    /// The value that [`extension::group_state`](crate::extension::group_state) returns on this builder's
    /// loops. An extension stores its settings there.
    pub fn group_state<S: Default + Send + Sync + 'static>(&self) -> Arc<S> {
        self.group_state.get()
    }

    fn get_loop_cpu(&self, index: usize) -> Option<usize> {
        self.cpus.as_ref().map(|cpus| cpus[index % cpus.len()])
    }

    /// Makes the parts of `count` loops on the chosen backend.
    fn prepare(&self, count: usize, threads: &Threads) -> Result<Vec<PreparedLoop>, Error> {
        self.validate(count, threads)?;
        let wait = resolve_setting(self.wait, "RINGLOOP_WAIT")?.apply_cpu_quota();
        let backend = resolve_setting(self.backend, "RINGLOOP_BACKEND")?;
        let contexts = (0..count).map(|_| Context::new(Clock::monotonic())).collect::<Result<Vec<_>, _>>()?;
        let (info, selectors) = choose(backend, self.ring_buffers, &contexts)?;
        Ok(self.assemble_loops(contexts, info, wait, threads)?.into_iter().zip(selectors).collect())
    }

    fn assemble_loops(
        &self,
        contexts: Vec<Context>,
        info: BackendInfo,
        wait: Wait,
        threads: &Threads,
    ) -> Result<Vec<(EventLoop, LoopParts)>, Error> {
        Scheduler::install_fork_handler();
        let info = Arc::new(info);
        let pools = Pools::new(threads, self.blocking_pool.0, self.blocking_pool.1);
        let create_remote = |context: &Context| {
            Remote::new(context.clock.clone(), context.counters.clone(), self.queue_capacity)
        };
        let remotes: Vec<_> = contexts.iter().map(create_remote).collect();
        let watchdog =
            Watchdog::new(remotes.clone(), self.stall_threshold, self.stall_hook.clone(), threads.clone());
        let loops = contexts.into_iter().zip(remotes).map(|(Context { eventfd, .. }, remote)| {
            remote.set_io_ratio(self.io_ratio)?;
            let handle = EventLoop::from_remote(remote, info.clone());

            let parts = LoopParts {
                handle: handle.downgrade(),
                wait,
                waker: eventfd.into(),
                pools: pools.clone(),
                group_state: self.group_state.clone(),
                watchdog: watchdog.clone(),
            };
            Ok((handle, parts))
        });
        loops.collect()
    }

    fn build_loops(&self, count: usize) -> Result<Vec<EventLoop>, Error> {
        let threads = Threads::new(&self.thread_name);
        let mut loops = Vec::new();
        for (index, ((handle, parts), selector)) in self.prepare(count, &threads)?.into_iter().enumerate() {
            let threads = threads.clone();
            let cpu = self.get_loop_cpu(index);
            let remote = handle.remote().clone();
            // Shared, so that a failed thread spawn does not drop the parts, and can be retried.
            let shared = Arc::new(Mutex::new(Some((parts, selector))));
            handle.remote().inbox.start_with(Box::new(move || {
                let shared = shared.clone();
                let thread = threads.spawn(&index.to_string(), cpu, move || {
                    let (parts, selector) = shared.lock().unpoisoned().take().expect("a loop starts once");
                    run_on_this_thread(parts, selector);
                })?;
                remote.lifecycle.set_thread(thread);
                Ok(())
            }));
            loops.push(handle);
        }
        Ok(loops)
    }
}

fn run_on_this_thread(parts: LoopParts, selector: Box<dyn Selector>) {
    let result = match Driver::start(parts, selector) {
        (driver, Ok(())) => driver.run(),
        (driver, failure) => driver.finish(failure),
    };
    if let Err(error) = result {
        log::error!("the event loop failed, and has shut down: {error}");
    }
}

fn resolve_setting<S: FromStr<Err = Error> + Default>(
    setting: Option<S>,
    variable: &str,
) -> Result<S, Error> {
    let text = env::var_os(variable).unwrap_or_default();
    match (setting, text.to_string_lossy().trim()) {
        (Some(setting), _) => Ok(setting),
        (None, "") => Ok(S::default()),
        (None, text) => text.parse().map_err(|error| Error::invalid(format_args!("{variable}: {error}"))),
    }
}

impl EventLoop {
    /// A loop with the default settings.
    ///
    /// # Errors
    /// As for [`Builder::build`](Builder#method.build).
    pub fn new() -> Result<Self, Error> {
        Self::builder().build()
    }

    /// A builder with the default settings.
    pub fn builder() -> Builder<Self> {
        Builder::new()
    }
}

impl Builder<EventLoop> {
    /// Builds a loop that starts its own thread when it is first given work.
    ///
    /// # Errors
    /// If a setting or an environment value is invalid, or the backend cannot start.
    pub fn build(self) -> Result<EventLoop, Error> {
        Ok(self.build_loops(1)?.remove(0))
    }

    /// Builds a loop for the calling thread to drive.
    ///
    /// # Errors
    /// As for `build`, and if this thread runs a loop already.
    pub fn build_local(self) -> Result<LocalLoop, Error> {
        let ((handle, parts), selector) = self.prepare(1, &Threads::new(&self.thread_name))?.remove(0);
        let local = LocalLoop::start(handle, parts, selector)?;
        if let Some(cpu) = self.get_loop_cpu(0) {
            threads::pin_to(cpu)
                .map_err(|error| Error::io(format_args!("pin the thread to CPU {cpu}"), error))?;
        }
        Ok(local)
    }

    /// Builds a loop for the calling thread that spawns no threads. The caller advances `clock` and runs the
    /// blocking pool's jobs.
    pub(crate) fn build_simulated(
        self,
        clock: Clock,
        selector: Box<dyn Selector>,
    ) -> Result<LocalLoop, Error> {
        let threads = Threads::new(&self.thread_name);
        self.validate(1, &threads)?;
        let queue_capacity = self.blocking_pool.0.saturating_add(self.blocking_pool.1);
        let settings = self.blocking_pool(0, queue_capacity).stall_threshold(Duration::ZERO);
        let contexts = vec![Context::new(clock)?];
        let (handle, parts) =
            settings.assemble_loops(contexts, BackendInfo::simulated(), Wait::Sleep, &threads)?.remove(0);
        LocalLoop::start(handle, parts, selector)
    }
}

impl EventLoopGroup {
    /// A group with the default settings.
    ///
    /// # Errors
    /// As for [`Builder::build`](Builder#method.build-1).
    pub fn new() -> Result<Self, Error> {
        Self::builder().build()
    }

    /// A builder with the default settings.
    pub fn builder() -> Builder<Self> {
        Builder::new()
    }
}

impl Builder<EventLoopGroup> {
    /// How many loops the group has. The default is one for each core that the process may use,
    /// within its cgroup's CPU quota.
    pub fn loops(self, loops: usize) -> Self {
        Self { loops: Some(loops), ..self }
    }

    /// How long connections and blocking work get to finish after a signal, or when the group is
    /// dropped. The default is 9 s, since `docker stop` kills after 10.
    pub fn shutdown_timeout(self, timeout: Duration) -> Self {
        Self { shutdown_timeout: timeout, ..self }
    }

    /// Builds the group, with every loop on one backend. Each loop starts its thread when it is first
    /// given work.
    ///
    /// # Errors
    /// If a setting or an environment value is invalid, or the backend cannot start.
    pub fn build(self) -> Result<EventLoopGroup, Error> {
        let cores = || thread::available_parallelism().map_or(1, usize::from);
        let count = self.loops.or(self.cpus.as_ref().map(Vec::len)).unwrap_or_else(cores);
        Ok(EventLoopGroup::from_loops(self.build_loops(count)?, self.shutdown_timeout, self.group_state))
    }
}

impl<T> fmt::Debug for Builder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("backend", &self.backend)
            .field("wait", &self.wait)
            .field("io_ratio", &self.io_ratio)
            .field("loops", &self.loops)
            .finish_non_exhaustive()
    }
}
