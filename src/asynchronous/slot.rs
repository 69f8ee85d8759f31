//! The loop's state for one stream, and the rules by which its reads and writes succeed or fail.

use std::io;
use std::task::Poll;

use super::waiter::WakerCell;
use crate::extension::ByteQueue;
use crate::{CloseReason, ConnId, Idle, IdleKind, OutputGuard};

/// The kinds of task that can wait on a stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WaiterRole {
    Reader,
    Writer,
    Watcher,
}

pub(super) const ALL_ROLES: [WaiterRole; 3] = [WaiterRole::Reader, WaiterRole::Writer, WaiterRole::Watcher];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StreamPhase {
    Connecting,
    /// It is open, and `accept` or `connect` has not returned it yet.
    Unclaimed,
    Claimed,
    /// Both halves have been dropped.
    Released,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OutputState {
    Open,
    /// The last write returned `Pending`, so the output is incomplete.
    Interrupted,
    /// The writing half has been dropped.
    Dropped,
    /// `shutdown` has asked for FIN.
    Closing,
    /// The kernel has the FIN.
    Closed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum IdleState {
    Active,
    /// No task was waiting at the last idle event, so the next event must not time out a wait that began later.
    NotWaiting,
    TimedOut(WaiterRole),
}

/// A stream's progress through a graceful shutdown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ShutdownStage {
    #[default]
    NotBegun,
    /// The next read starts the connection's drain.
    Begun,
    /// The drain has stopped reading, so reads fail once the buffered input has been taken.
    Drained,
}

/// State that an idle stream does not need. It is boxed to keep the slot small.
#[derive(Default)]
pub(super) struct ColdSlotState {
    writer: WakerCell,
    watcher: WakerCell,
    pub close_reason: Option<CloseReason>,
    pub shutdown: ShutdownStage,
    /// Held from the start of a shutdown until the stream is dropped.
    pub guard: Option<OutputGuard>,
    /// The index of the stream that this one relays to or from.
    pub relay_index: Option<usize>,
    /// Whether a task failed while it held the reading half.
    pub has_reader_failed: bool,
}

pub(super) struct StreamSlot {
    pub conn: ConnId,
    reader: WakerCell,
    pub input: Option<Box<ByteQueue>>,
    cold_state: Option<Box<ColdSlotState>>,
    pub phase: StreamPhase,
    pub output: OutputState,
    /// Whether the stream has been written to since it was last read.
    pub has_written_last: bool,
    pub reads_through_shutdown: bool,
    idle: IdleState,
    pub is_dialled: bool,
    pub has_eof: bool,
    /// Whether a call of `Conn::when_flushed` is pending.
    pub awaits_flush: bool,
    /// Whether a read has had to wait, and nothing has been read or written since.
    pub is_only_reading: bool,
}

pub(super) fn shutdown_error() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "the loop is shutting down")
}

impl StreamSlot {
    pub fn accepted(conn: ConnId) -> Self {
        Self { phase: StreamPhase::Unclaimed, is_dialled: false, ..Self::dialled(conn) }
    }

    pub fn dialled(conn: ConnId) -> Self {
        Self {
            conn,
            reader: WakerCell::default(),
            input: None,
            cold_state: None,
            phase: StreamPhase::Connecting,
            output: OutputState::Open,
            has_written_last: false,
            reads_through_shutdown: false,
            idle: IdleState::Active,
            is_dialled: true,
            has_eof: false,
            awaits_flush: false,
            is_only_reading: false,
        }
    }

    pub fn cold_state(&mut self) -> &mut ColdSlotState {
        self.cold_state.get_or_insert_default()
    }

    #[inline]
    pub fn close_reason(&self) -> Option<&CloseReason> {
        self.cold_state.as_ref()?.close_reason.as_ref()
    }

    #[inline]
    pub fn shutdown_stage(&self) -> ShutdownStage {
        self.cold_state.as_ref().map_or(ShutdownStage::NotBegun, |cold_state| cold_state.shutdown)
    }

    #[inline]
    pub fn relay_index(&self) -> Option<usize> {
        self.cold_state.as_ref()?.relay_index
    }

    pub fn take_guard(&mut self) -> Option<OutputGuard> {
        self.cold_state.as_mut()?.guard.take()
    }

    pub fn has_reader_failed(&self) -> bool {
        self.cold_state.as_ref().is_some_and(|cold_state| cold_state.has_reader_failed)
    }

    #[inline]
    pub fn waiter(&mut self, role: WaiterRole) -> &mut WakerCell {
        match role {
            WaiterRole::Reader => &mut self.reader,
            WaiterRole::Writer => &mut self.cold_state().writer,
            WaiterRole::Watcher => &mut self.cold_state().watcher,
        }
    }

    /// [`Self::waiter`], unless that would allocate.
    #[inline]
    fn existing_waiter(&mut self, role: WaiterRole) -> Option<&mut WakerCell> {
        (role == WaiterRole::Reader || self.cold_state.is_some()).then(|| self.waiter(role))
    }

    #[inline]
    pub fn take_waiter(&mut self, role: WaiterRole) -> WakerCell {
        self.existing_waiter(role).map(std::mem::take).unwrap_or_default()
    }

    /// The close reason as an error, once the connection has closed.
    pub fn failure(&mut self) -> Option<io::Error> {
        // The first caller gets the original, since a clone may lose its source.
        let reason = self.cold_state.as_mut()?.close_reason.as_mut()?;
        Some(std::mem::replace(reason, reason.clone()).into())
    }

    pub fn is_waiting(&mut self, role: WaiterRole) -> bool {
        self.existing_waiter(role).is_some_and(WakerCell::is_waiting)
    }

    pub fn buffered_input_len(&self) -> usize {
        self.input.as_ref().map_or(0, |input| input.len())
    }

    /// Ready once the reader has bytes or the end of the stream. With `holds_input`, the reader continues
    /// with its own buffer. Otherwise it takes all buffered input, and `None` means EOF.
    #[inline]
    pub fn poll_read(&mut self, holds_input: bool) -> Poll<io::Result<Option<Box<ByteQueue>>>> {
        if !holds_input && self.input.is_none() && !self.has_eof {
            self.is_only_reading = true;
            if self.shutdown_stage() == ShutdownStage::Drained && self.close_reason().is_none() {
                return Poll::Ready(Err(shutdown_error()));
            }
            return self.poll_failure(WaiterRole::Reader);
        }
        (self.has_written_last, self.is_only_reading) = (false, false);
        Poll::Ready(Ok(if holds_input { None } else { self.input.take() }))
    }

    /// Pending, unless what `role` waits for can no longer happen or has timed out.
    pub fn poll_failure<T>(&mut self, role: WaiterRole) -> Poll<io::Result<T>> {
        if let Some(error) = self.failure() {
            return Poll::Ready(Err(error));
        }
        if self.idle != IdleState::TimedOut(role) {
            return Poll::Pending;
        }
        self.idle = IdleState::Active;
        Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "the stream's idle period passed")))
    }

    #[inline]
    pub fn on_input(&mut self) {
        self.idle = IdleState::Active;
    }

    #[inline]
    pub fn on_written(&mut self) {
        (self.output, self.is_only_reading) = (OutputState::Open, false);
        self.has_written_last = true;
        if self.idle != IdleState::NotWaiting {
            self.idle = IdleState::Active;
        }
        if self.relay_index().is_some() {
            self.on_input();
        }
    }

    pub fn on_idle(&mut self, Idle { kind, first, .. }: Idle) {
        let role = if kind != IdleKind::Read && self.is_waiting(WaiterRole::Writer) {
            WaiterRole::Writer
        } else {
            WaiterRole::Reader
        };
        self.idle = if !self.is_waiting(role) {
            IdleState::NotWaiting
        } else if self.idle == IdleState::NotWaiting && !first {
            IdleState::Active
        } else {
            IdleState::TimedOut(role)
        };
    }

    /// The role whose wait has just timed out.
    pub fn timed_out(&self) -> Option<WaiterRole> {
        if let IdleState::TimedOut(role) = self.idle { Some(role) } else { None }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_idle_stream_stays_small() {
        assert!(size_of::<super::StreamSlot>() <= 56);
    }
}
