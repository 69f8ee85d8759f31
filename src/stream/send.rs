//! The send side: the socket's send queue, the water marks, and FIN.
//!
//! FIN and a layer's close message are sent only by a flush that empties the send queue. Until then a failure can
//! still suppress them.

use std::io::IoSlice;

use arrayvec::ArrayVec;

use super::actions::Actions;
use super::buffers::Buffers;
use super::output::{AdvanceResult, gather_slices};
use super::send_queue::SendQueue;

/// A send cannot be preempted, so a long send queue is sent in parts of this size. It just fits in eight
/// maximum-size TCP segments, whereas 512 KiB would add a tiny ninth to each send.
pub(crate) const BYTES_PER_SEND: usize = 508 * 1024;
/// The limit for a send from the caller's slice. It is higher, since the unsent remainder has to be copied.
const BYTES_PER_DIRECT_SEND: usize = 2 * 1024 * 1024;

/// Whether the socket accepts bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum SendReadiness {
    #[default]
    Ready,
    /// The last send was partial.
    Full,
    /// `POLL_WRITABLE` has been requested.
    Polling,
    /// The socket was reported writable, but the next send may still be partial.
    Retrying,
    Failed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum FinState {
    #[default]
    NotRequested,
    Requested,
    Due,
    Sent,
    /// The output is incomplete, so the connection ends in a reset.
    Suppressed,
}

/// The writability according to the water marks, and which `on_writability` calls are pending.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Writability {
    #[default]
    Writable,
    /// Unwritable, with `on_writability(false)` pending.
    UnwritablePending,
    Unwritable,
    /// Writable, with `on_writability(true)` pending.
    WritablePending,
    /// Writable, with `on_writability(false)` and then `on_writability(true)` pending.
    BothPending,
}

#[derive(Default)]
pub(super) struct SendState {
    /// The bytes for the socket: the handler's writes, encoded by the layers if there are any.
    wire: SendQueue,
    readiness: SendReadiness,
    fin: FinState,
    writability: Writability,
    /// [`Actions::TRANSMIT`] has been requested.
    is_queued: bool,
}

impl SendState {
    #[inline]
    pub fn wire(&self) -> &SendQueue {
        &self.wire
    }

    #[inline]
    pub fn wire_mut(&mut self) -> &mut SendQueue {
        &mut self.wire
    }

    #[inline]
    pub fn fin(&self) -> FinState {
        self.fin
    }

    #[inline]
    pub fn accepts_writes(&self) -> bool {
        self.fin == FinState::NotRequested
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.readiness == SendReadiness::Failed
    }

    /// Whether no further byte can be sent.
    #[inline]
    pub fn has_sent_all(&self) -> bool {
        self.has_failed() || matches!(self.fin, FinState::Due | FinState::Sent)
    }

    /// Whether the socket send buffer is full, so that the send queue waits for the peer and not for the next
    /// flush.
    #[inline]
    pub fn is_stalled(&self) -> bool {
        matches!(self.readiness, SendReadiness::Full | SendReadiness::Polling | SendReadiness::Retrying)
    }

    #[inline]
    pub fn is_above_high_water(&self) -> bool {
        matches!(self.writability, Writability::UnwritablePending | Writability::Unwritable)
    }

    /// Whether the handler may be waiting for `on_writability(true)`.
    pub fn has_waiting_writer(&self) -> bool {
        self.accepts_writes() && self.writability != Writability::Writable
    }

    /// Appends `data` if that changes nothing but the send queue's length.
    #[inline]
    pub fn try_merge(&mut self, data: &[u8], limit: usize, buffers: &Buffers) -> bool {
        self.is_queued
            && self.readiness == SendReadiness::Ready
            && self.accepts_writes()
            && self.wire.try_merge(data, limit, buffers)
    }

    pub fn request_fin(&mut self) {
        if self.fin == FinState::NotRequested {
            self.fin = FinState::Requested;
        }
    }

    pub fn suppress_fin(&mut self) {
        self.fin = FinState::Suppressed;
    }

    /// Marks the send side as failed, and returns the number of unsent bytes dropped.
    pub fn fail(&mut self, buffers: &mut Buffers) -> usize {
        self.readiness = SendReadiness::Failed;
        self.fin = FinState::Suppressed;
        self.wire.clear(buffers)
    }

    #[inline]
    pub fn may_send(&self) -> bool {
        matches!(self.readiness, SendReadiness::Ready | SendReadiness::Retrying)
    }

    #[inline]
    pub fn poll_transmit<'a, const N: usize>(
        &'a self,
        extra: &'a [u8],
        slices: &mut ArrayVec<IoSlice<'a>, N>,
    ) -> usize {
        let limit = if extra.is_empty() { BYTES_PER_SEND } else { BYTES_PER_DIRECT_SEND };
        if self.may_send() { gather_slices(self.wire.output(), extra, limit, slices) } else { 0 }
    }

    #[inline]
    pub fn on_sent(&mut self, offered: usize, sent: usize, buffers: &mut Buffers) -> AdvanceResult {
        self.readiness = if sent < offered { SendReadiness::Full } else { SendReadiness::Ready };
        self.wire.advance(sent, false, buffers)
    }

    pub fn on_writable(&mut self) {
        if self.readiness == SendReadiness::Polling {
            self.readiness = SendReadiness::Retrying;
        }
    }

    pub fn on_dequeued(&mut self) {
        self.is_queued = false;
    }

    /// The send queue is empty, so a requested FIN can be sent.
    #[inline]
    pub fn on_send_queue_empty(&mut self) {
        if self.fin == FinState::Requested {
            self.fin = FinState::Due;
        }
    }

    /// Returns whether the connection has just become writable.
    #[inline]
    pub fn set_above_high_water(&mut self, is_above: bool) -> bool {
        use Writability::*;
        let was_above = self.is_above_high_water();
        self.writability = match (self.writability, is_above) {
            (Writable | BothPending, true) => UnwritablePending,
            (WritablePending, true) => Unwritable,
            (UnwritablePending, false) => BothPending,
            (Unwritable, false) => WritablePending,
            (unchanged, _) => unchanged,
        };
        was_above && !is_above
    }

    /// The argument of the next pending `on_writability` call.
    #[inline]
    pub fn pending_writability(&self) -> Option<bool> {
        match self.writability {
            Writability::Writable | Writability::Unwritable => None,
            pending => self.accepts_writes().then_some(pending == Writability::WritablePending),
        }
    }

    /// A new handler assumes that the connection is writable until `on_writability(false)`.
    pub fn on_new_handler(&mut self) {
        self.writability =
            if self.is_above_high_water() { Writability::UnwritablePending } else { Writability::Writable };
    }

    pub fn notify_writability(&mut self) {
        self.writability = match self.writability {
            Writability::UnwritablePending => Writability::Unwritable,
            Writability::BothPending => Writability::WritablePending,
            _ => Writability::Writable,
        };
    }

    #[inline]
    pub fn is_steady(&self) -> bool {
        (self.readiness, self.fin, self.writability)
            == (SendReadiness::Ready, FinState::NotRequested, Writability::Writable)
    }

    #[inline]
    pub fn request_transmit(&mut self, needs_flush: bool) -> Actions {
        let is_new = needs_flush && !std::mem::replace(&mut self.is_queued, true);
        if is_new { Actions::TRANSMIT } else { Actions::empty() }
    }

    #[inline]
    pub fn poll_actions(&mut self, needs_flush: bool) -> Actions {
        let mut actions = Actions::empty();
        if self.readiness == SendReadiness::Full {
            self.readiness = SendReadiness::Polling;
            actions |= Actions::POLL_WRITABLE;
        }
        if self.fin == FinState::Due {
            self.fin = FinState::Sent;
            actions |= Actions::SEND_FIN;
        }
        actions | self.request_transmit(needs_flush)
    }
}
