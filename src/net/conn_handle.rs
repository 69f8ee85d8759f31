//! Writing to a connection from other threads.
//!
//! One task moves all pending writes to the connection. Every other request is a task queued after that one,
//! so a handle's calls keep their order.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;

use super::conn::Conn;
use super::conn_mut::{Attachment, ConnMut};
use super::handler::Handler;
use super::reactor::Reactor;
use super::remote_writes::{Batch, Pushed, RemoteWrites, Shared};
use super::table::Table;
use crate::clock::Time;
use crate::error::Error;
use crate::stream::{CloseReason, DRAIN_GRACE, ExchangeState, GuardKind, Message, OutputBuffer, WriteUnit};
use crate::sync::IgnorePoison;
use crate::task::{Scheduler, TimerId};

/// A handle to a connection for any thread. Clones are cheap, and share one order of writes. Two handles are
/// equal if they are of the same connection.
///
/// A handle does not keep its connection open, except while it sends a long stream with
/// [`wait_writable`](Self::wait_writable). For a reply that must still be sent after the peer's EOF,
/// see [`Conn::defer`] and [`Conn::output_guard`].
#[derive(Clone)]
pub struct ConnHandle(Arc<HandleState>);

/// The state shared by a handle and its clones.
struct HandleState {
    writes: Arc<RemoteWrites>,
    guard: Mutex<HandleGuard>,
}

/// Whether a handle holds a `GuardKind::Stream` of its connection.
#[derive(Clone, Copy, PartialEq, Eq)]
enum HandleGuard {
    None,
    /// Until [`DRAIN_GRACE`] after `Conn::handle`, so that a thread has time to call `wait_writable`.
    Temporary,
    UntilDropped,
}

impl HandleState {
    fn post(&self, change: impl FnOnce(&mut ConnMut<'_>) + Send + 'static) -> bool {
        let writes = self.writes.clone();
        let task = move || {
            let id = writes.lock().id();
            id.and_then(|id| Table::in_task().with(id, change));
        };
        self.writes.owner.post(task).is_ok()
    }

    /// Tasks are posted under the lock, so a guard is always added before it is removed.
    fn update_guard(&self, update: impl FnOnce(HandleGuard) -> HandleGuard) {
        let mut guard = self.guard.lock().unpoisoned();
        let previous = *guard;
        *guard = update(previous);
        match (previous == HandleGuard::None, *guard == HandleGuard::None) {
            (true, false) => _ = self.post(|conn| conn.state.add_guard(GuardKind::Stream)),
            (false, true) => _ = self.post(|conn| conn.state.remove_guard(GuardKind::Stream)),
            _ => {}
        }
    }
}

impl Drop for HandleState {
    fn drop(&mut self) {
        self.update_guard(|_| HandleGuard::None);
    }
}

impl ConnHandle {
    pub(super) fn new(writes: Arc<RemoteWrites>) -> Self {
        Self(Arc::new(HandleState { writes, guard: Mutex::new(HandleGuard::None) }))
    }

    /// [`Conn::write`] from any thread. It never blocks, and has the same hard limit; a writer that may be
    /// faster than the peer calls [`wait_writable`](Self::wait_writable) first.
    ///
    /// Returns false if the connection is known to be closed for writing.
    pub fn write(&self, data: &[u8]) -> bool {
        self.push(data.len(), |output| output.push_copy(data))
    }

    /// [`Conn::write_shared`] from any thread.
    pub fn write_shared(&self, data: Bytes) -> bool {
        // Dropping `data` may run user code, so it is deferred until the lock has been released.
        let length = data.len();
        let mut to_drop = Some(data);
        self.push(length, |output| to_drop = to_drop.take().and_then(|data| output.push_shared(data)))
    }

    /// [`Conn::write_message`] from any thread.
    pub fn write_message<'a>(&self, message: impl Into<Message<'a>>) -> bool {
        let message = message.into();
        let data = message.as_bytes();
        let unit = WriteUnit::Message(message.kind());
        self.push(data.len(), |output| output.push_unit(unit, |output| output.push_copy(data)))
    }

    /// [`ConnId::execute`](crate::ConnId::execute) from any thread. `task` runs after the writes made
    /// so far, and before later ones.
    ///
    /// Returns false, and drops `task`, if the connection is known to have begun to close, or the loop has
    /// shut down.
    pub fn execute<H: Handler>(&self, task: impl FnOnce(&mut H, &mut Conn<'_>) + Send + 'static) -> bool {
        let writes = self.0.writes.clone();
        let mut shared = self.0.writes.lock();
        if shared.is_closing() {
            return false;
        }
        // Posted under the lock, so that the closures of all threads come in the order of their batches.
        let posted = self.0.writes.owner.post(move || {
            let reactor = Reactor::in_task();
            let Some(id) = writes.lock().id() else { return };
            reactor.with(id, |conn| conn.take_remote_writes(Batch::Earliest));
            reactor.call_back(id, task);
            reactor.with(id, |conn| conn.take_remote_writes(Batch::Latest));
        });
        if posted.is_ok() && !shared.is_closed() {
            shared.end_batch();
        }
        drop(shared);
        posted.is_ok()
    }

    fn push(&self, length: usize, push: impl FnOnce(&mut OutputBuffer)) -> bool {
        match self.0.writes.push(length, push) {
            Pushed::First => self.0.post(|conn| conn.take_remote_writes(Batch::Latest)),
            Pushed::Queued => true,
            Pushed::Closed => false,
            Pushed::PastLimit(reason) => {
                self.0.writes.close(io::ErrorKind::ConnectionAborted, &reason);
                self.0.post(move |conn| conn.abort(reason));
                false
            }
        }
    }

    /// Whether writes are accepted and the send queue is within the water marks.
    pub fn is_writable(&self) -> bool {
        self.0.writes.lock().is_writable()
    }

    /// Whether the connection is known to be closed for writing.
    pub fn is_closed(&self) -> bool {
        self.0.writes.lock().is_closed()
    }

    /// Blocks until the connection is writable. A [drain](Conn::drain) then waits for the caller,
    /// until the handle and its clones have been dropped or closed.
    ///
    /// # Errors
    /// If it closes or `timeout` passes first, or if this would block a loop's thread.
    pub fn wait_writable(&self, timeout: Duration) -> Result<(), Error> {
        self.0.update_guard(|_| HandleGuard::UntilDropped);
        self.0.writes.wait(timeout, Shared::is_writable)
    }

    /// Blocks until the connection has been established, which the connect timeout bounds.
    ///
    /// # Errors
    /// If the connect fails or is cancelled, or if this would block a loop's thread.
    pub fn wait_connected(&self) -> Result<(), Error> {
        self.0.writes.wait(Duration::MAX, Shared::is_established)
    }

    /// [`Conn::shutdown_write`], after the writes made so far.
    pub fn shutdown_write(&self) {
        self.close_with(|conn| _ = conn.state.shutdown_write());
    }

    /// [`Conn::close`], after the writes made so far.
    pub fn close(&self) {
        self.close_with(|conn| conn.state.close());
    }

    /// [`Conn::abort`]. This also cancels a connect.
    pub fn abort(&self) {
        self.close_with(|conn| conn.abort(CloseReason::Aborted));
    }

    fn close_with(&self, close_action: fn(&mut ConnMut<'_>)) {
        self.0.writes.close(io::ErrorKind::BrokenPipe, CloseReason::Local);
        self.0.post(close_action);
    }
}

impl PartialEq for ConnHandle {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.writes, &other.0.writes)
    }
}

impl Eq for ConnHandle {}

impl Hash for ConnHandle {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Arc::as_ptr(&self.0.writes).hash(hasher);
    }
}

impl Drop for ConnHandle {
    /// A writer that panics in the middle of its reply has not finished it.
    fn drop(&mut self) {
        if std::thread::panicking() && *self.0.guard.lock().unpoisoned() != HandleGuard::None {
            self.close_with(|conn| conn.state.fail(CloseReason::Panic));
        }
    }
}

impl fmt::Debug for ConnHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = self.0.writes.lock().id();
        f.debug_struct("ConnHandle").field("id", &id).finish_non_exhaustive()
    }
}

/// Cancels the timer of a handle's temporary guard when the connection closes.
struct GuardTimer(TimerId, Time);

impl Attachment for GuardTimer {
    fn is_spent(&self) -> bool {
        self.1 <= Scheduler::in_task().remote.clock.now()
    }

    fn on_close(&self, _: &CloseReason) {
        Scheduler::in_task().remove_timer(self.0);
    }
}

impl Conn<'_> {
    /// A handle through which other threads can write to this connection.
    ///
    /// If a request is unanswered, the handle delays a [drain](Self::drain) for up to 500 ms, so that its
    /// thread has time to call [`wait_writable`](ConnHandle::wait_writable).
    pub fn handle(&self) -> ConnHandle {
        let handle = ConnHandle::new(self.with(|conn| conn.share()));
        if self.get(|state| state.exchange() == ExchangeState::Requested && !state.has_notified_close()) {
            self.with(|conn| conn.state.add_guard(GuardKind::Stream));
            *handle.0.guard.lock().unpoisoned() = HandleGuard::Temporary;
            let scheduler = Scheduler::in_task();
            let state = Arc::downgrade(&handle.0);
            let deadline = scheduler.remote.clock.now() + DRAIN_GRACE;
            let timer = scheduler.set_timer(deadline, move || {
                if let Some(state) = state.upgrade() {
                    state.update_guard(|guard| {
                        if guard == HandleGuard::Temporary { HandleGuard::None } else { guard }
                    });
                }
            });
            self.with(|conn| conn.attach(Box::new(GuardTimer(timer, deadline))));
        }
        handle
    }
}
