//! `Conn` methods for executors and protocol libraries. Most handlers do not need them.

use super::conn::Conn;
use crate::stream::{CloseReason, Connection, Direction};

impl Conn<'_> {
    /// Sends the send queue and then a reset, for a stream that is unfinished. `on_close` gets `reason`.
    ///
    /// It also overrides a close whose EOF has not been sent yet.
    pub fn fail(&mut self, reason: CloseReason) {
        self.with(|conn| conn.state.fail(reason));
    }

    /// Bytes that have arrived, in the kernel too, and that the handler has not consumed.
    pub fn unread_len(&self) -> usize {
        self.with(|conn| conn.state.unconsumed_len() + conn.unread())
    }

    /// Whether the kernel has every byte that was written, and EOF if that was asked for.
    pub fn is_flushed(&self) -> bool {
        self.get(Connection::is_flushed)
    }

    /// Makes one send now, unless the running callback or task has exhausted its budget of direct sends. It
    /// is a [`flush`](Self::flush) for a caller that may call it after every write.
    pub fn try_flush(&mut self) {
        self.with(|conn| conn.flush_within_budget());
    }

    /// [`try_flush`](Self::try_flush) if the loop has nothing else to do, so that the peer does not wait for
    /// the rest of the task.
    #[inline]
    pub fn flush_if_idle(&mut self) {
        if self.table.has_only_one_send() {
            self.try_flush();
        }
    }

    /// Charges the time of the running task to this connection, as if it were a callback. Only the first call
    /// in a task has an effect.
    #[inline]
    pub fn charge_task(&self) {
        self.table.charge_task(self.id);
    }

    /// Declares that the memory held for this connection outside the library has changed from `previous` to
    /// `current` bytes. It decides which connections pause or close when the [budget](crate::buffer_budget)
    /// runs out. The memory itself is counted by its buffer or its reservation.
    ///
    /// Returns false if the connection has been closed for the budget, which a large growth of output can
    /// cause. The caller then frees that memory at once.
    pub fn update_external_memory(&mut self, direction: Direction, previous: usize, current: usize) -> bool {
        self.with(|conn| {
            conn.state.update_external_memory(direction, previous, current, &mut conn.io.buffers);
            !matches!(conn.state.reason(), Some(CloseReason::MemoryLimit(_)))
        })
    }
}
