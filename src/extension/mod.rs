//! What an executor or a protocol library needs in order to run on a loop.
//!
//! Servers do not need this module. The features `async` and `hyper` are built on it and on the rest of the
//! public API alone, so a crate of your own can do whatever they do.
//!
//! | To | Use |
//! |---|---|
//! | reach a loop without keeping it alive, and label its stall reports | [`LoopRef`] |
//! | wake a future at a deadline | [`WakeTimer`] |
//! | count memory against the [budget](crate::buffer_budget) | [`ByteQueue`], [`BufferPool`], [`MemoryReservation`], [`SharedReservation`], [`Conn::update_external_memory`](crate::Conn::update_external_memory) |
//! | share the thread with another runtime | [`Parker`] |
//! | keep a connection open, reset it after its backlog, or read its queue lengths | [`Conn::output_guard`](crate::Conn::output_guard), [`Conn::fail`](crate::Conn::fail), [`Conn::unread_len`](crate::Conn::unread_len) |

mod buffer_pool;
mod loop_ref;
mod wake_timer;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub use buffer_pool::BufferPool;
pub use loop_ref::LoopRef;
pub use wake_timer::WakeTimer;

pub use crate::buffer::ByteQueue;
pub use crate::event_loop::{DEFAULT_SHUTDOWN_TIMEOUT, ParkObserver, Parker};
use crate::event_loop::{GroupState, ParkerHost, ParkerSlot};
pub use crate::memory::{MemoryReservation, SharedReservation};
use crate::net::Reactor;
pub use crate::net::udp::ReplyRoute;
pub use crate::net::yield_task;
pub use crate::panic::{catch, catch_and_log_panic};
pub use crate::stream::{DRAIN_GRACE, Direction};
use crate::task::Scheduler;
pub use crate::task::wait_for;
pub use crate::threads::Threads;

/// Has this thread's loop share its thread with the parker that `make` returns. Stall reports name its
/// tasks with `label`.
///
/// `make` gets a descriptor that becomes readable when the loop has work. It is to be watched
/// edge-triggered, and never read. A test loop has none.
///
/// # Errors
/// If `make` fails, no descriptor is free, or the loop has a parker already.
///
/// # Panics
/// If this thread runs no loop, or a layer is running.
pub fn set_parker<P: Parker>(
    label: fn() -> &'static str,
    make: impl FnOnce(Option<OwnedFd>, ParkObserver) -> io::Result<P>,
) -> io::Result<()> {
    let reactor = Reactor::in_task();
    let (slot, remote) = (reactor.scheduler.state::<ParkerSlot>(), &reactor.scheduler.remote);
    if slot.host.get().is_some() {
        return Err(io::Error::new(io::ErrorKind::AlreadyExists, "this loop has a parker already"));
    }
    let observer = ParkObserver::new(remote.clone(), slot.watchdog.get().cloned().unwrap_or_default(), label);
    let descriptor = if remote.clock.is_manual() { None } else { Some(reactor.selector().wake_fd()?) };
    let parker = make(descriptor, observer.clone())?;
    slot.host.get_or_init(|| ParkerHost::new(Box::new(parker), observer));
    Ok(())
}

/// Runs `hook` when this thread's loop has run its last task, before it counts as terminated.
///
/// `hook` gets a function that drops the values of [`local::state`](crate::local::state), so it can act
/// before that, around it and after it.
///
/// # Panics
/// If this thread runs no loop.
pub fn on_exit(hook: impl FnOnce(&mut dyn FnMut()) + 'static) {
    Scheduler::in_task().add_exit_hook(Box::new(hook));
}

/// The one `T` of this thread's loop and of the others in its group, made on first use. It is dropped once
/// the loops have ended and the group has been dropped. See also [`Builder::group_state`](crate::Builder::group_state).
///
/// # Panics
/// If this thread runs no loop.
pub fn group_state<T: Default + Send + Sync + 'static>() -> Arc<T> {
    Scheduler::in_task().state::<GroupState>().get()
}

/// Whether buffers have reached the [budget](crate::buffer_budget), so that a new request should wait.
#[inline]
pub fn is_budget_exhausted() -> bool {
    crate::memory::is_pressure_at(crate::memory::PressureLevel::High)
}

/// How this thread's loop names its helper threads and chooses their CPUs.
///
/// # Panics
/// If this thread runs no loop.
pub fn threads() -> Threads {
    Scheduler::in_task().pools.threads().clone()
}
