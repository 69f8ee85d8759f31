//! The reactor's part in a shutdown: the drain, and closing what is left after it.

use super::{Reactor, Stop};
use crate::net::conn_mut::ConnMut;
use crate::net::id::{ConnId, next_serial};
use crate::panic::catch_and_log_panic;
use crate::stream::{CloseReason, LoopShutdownStage};
use crate::task::AbortedCounts;

impl Reactor {
    fn stop_sources(&self, stage: Stop) {
        let sources: Vec<_> = self.sources.borrow().values().cloned().collect();
        for source in sources {
            catch_and_log_panic("closing a listener or a watch", || source.on_shutdown(self, stage));
        }
    }

    /// Adds a connection that has just ended to the shutdown's warning, if the drain cut it off.
    pub(super) fn count_if_given_up(&self, id: ConnId, reason: &CloseReason) {
        use CloseReason::{CloseTimeout, Shutdown, WriteTimeout};
        if self.is_draining()
            && !self.is_closed()
            && matches!(reason, Shutdown | CloseTimeout | WriteTimeout)
            && self.table.get(id, |state| state.has_socket() && state.needs_reset()) == Some(true)
        {
            self.given_up.set(self.given_up.get() + 1);
        }
    }

    fn for_each(&self, mut change: impl FnMut(&mut ConnMut<'_>)) {
        self.table.ids().into_iter().for_each(|id| _ = self.with(id, &mut change));
    }

    fn advance_shutdown(&self, stage: LoopShutdownStage) {
        self.shutdown.set(stage);
        self.for_each(|conn| conn.state.on_shutdown(stage));
    }

    /// Stops accepting, and tells every handler, present and future, that the loop is shutting down.
    pub fn begin_drain(&self) {
        self.drain_serial.set(next_serial());
        self.advance_shutdown(LoopShutdownStage::DrainingAccepted);
        self.stop_sources(Stop::Accepting);
    }

    /// No request is left that could need a dialled connection.
    pub fn drain_dialled(&self) {
        self.advance_shutdown(LoopShutdownStage::DrainingAll);
        self.for_each(|conn| {
            // One that began during the drain is part of someone's shutdown.
            if conn.state.is_unused_connect() && conn.id.serial < self.drain_serial.get() {
                conn.abort(CloseReason::Shutdown);
            }
        });
    }

    pub fn close_watches(&self) {
        self.stop_sources(Stop::Watching);
    }

    /// Gives each connection one last chance to send, then closes it whatever it still holds.
    pub fn close_connections(&self) -> AbortedCounts {
        self.flush();
        let undelivered_bytes = &self.scheduler.remote.counters.undelivered_bytes;
        let before = (self.resets.get(), undelivered_bytes.get());
        self.is_closed.set(true);
        self.stop_sources(Stop::Accepting);
        self.for_each(|conn| {
            let status = conn.socket_status();
            conn.state.close_now(status, &mut conn.io.buffers);
        });
        self.flush();
        while self.has_connections() {
            self.for_each(|conn| conn.abort(CloseReason::Shutdown));
            self.flush();
        }
        let (connections, unsent_bytes) = (
            self.resets.get() - before.0 + self.given_up.take(),
            (undelivered_bytes.get() - before.1) as usize,
        );
        AbortedCounts { connections, unsent_bytes, ..AbortedCounts::default() }
    }
}
