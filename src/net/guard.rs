//! Guards that hold a connection in some state until they are dropped.

use std::sync::Arc;
use std::{fmt, thread};

use super::conn::Conn;
use super::conn_mut::ConnMut;
use super::id::ConnId;
use super::table::Table;
use crate::stream::{CloseReason, GuardKind};
use crate::task::{Remote, Scheduler};

/// Keeps a connection from reading until it is dropped. It is made by [`Conn::pause_guard`].
#[derive(Debug)]
#[must_use = "the pause ends when this is dropped"]
pub struct PauseGuard(#[expect(dead_code, reason = "its drop ends the pause")] ConnGuard);

/// Declares that more output is to come, until it is dropped. It is made by [`Conn::output_guard`].
///
/// Any thread may hold it. If that thread panics, the connection is reset.
#[derive(Debug)]
#[must_use = "the connection may close as soon as this is dropped"]
pub struct OutputGuard(ConnGuard);

impl Conn<'_> {
    /// Pauses reading until the guard is dropped, independently of other pauses.
    ///
    /// It is for flow control: each consumer that has no capacity for the connection's input holds a guard.
    /// The peer is not counted as idle during the pause.
    pub fn pause_guard(&mut self) -> PauseGuard {
        PauseGuard(ConnGuard::new(self, GuardKind::Pause))
    }

    /// Keeps [`drain`](Self::drain) and [`finish`](Self::finish) from closing the connection until the
    /// guard is dropped. Take one for a reply that a timer, another connection or another thread writes.
    ///
    /// A shutdown that reaches its deadline while one is held resets the connection.
    pub fn output_guard(&mut self) -> OutputGuard {
        OutputGuard(ConnGuard::new(self, GuardKind::Reply))
    }
}

impl OutputGuard {
    /// The connection that it keeps open.
    pub fn id(&self) -> ConnId {
        self.0.id
    }

    /// Resets the connection after its send queue, unless it is already closing.
    pub(crate) fn fail(&self, reason: CloseReason) {
        self.0.update(move |conn| {
            if !conn.state.is_closing() {
                conn.state.fail(reason);
            }
        });
    }
}

impl Drop for OutputGuard {
    fn drop(&mut self) {
        if thread::panicking() {
            self.fail(CloseReason::Panic);
        }
    }
}

struct ConnGuard {
    owner: Arc<Remote>,
    id: ConnId,
    kind: GuardKind,
}

impl ConnGuard {
    fn new(conn: &Conn<'_>, kind: GuardKind) -> Self {
        conn.with(|conn| conn.state.add_guard(kind));
        Self { owner: Scheduler::in_task().remote.clone(), id: conn.id(), kind }
    }

    /// Changes the connection now, or in a task if this is another thread or a layer is running.
    fn update(&self, change: impl FnOnce(&mut ConnMut<'_>) + Send + 'static) {
        let id = self.id;
        match Table::current().filter(|_| self.owner.is_current()) {
            Some(table) => _ = table.with(id, change),
            None => _ = self.owner.post(move || _ = Table::in_task().with(id, change)),
        }
    }
}

impl Drop for ConnGuard {
    fn drop(&mut self) {
        let kind = self.kind;
        self.update(move |conn| conn.state.remove_guard(kind));
    }
}

impl fmt::Debug for ConnGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}
