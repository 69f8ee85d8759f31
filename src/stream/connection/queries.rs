//! Read-only accessors of a connection.

use std::iter;
use std::sync::Arc;

use super::Connection;
use crate::stream::drain::{Drain, DrainStage};
use crate::stream::inbound::Addresses;
use crate::stream::lifecycle::{ConnPhase, ConnRole, GuardKind, NotifiedStage, SetupStage};
use crate::stream::options::Options;
use crate::stream::reason::CloseReason;
use crate::stream::recv::{ExchangeState, InputState, PauseReasons};
use crate::stream::send::FinState;
use crate::stream::send_queue::SendQueue;

impl Connection {
    pub fn options(&self) -> &Arc<Options> {
        &self.options
    }

    pub fn role(&self) -> ConnRole {
        self.role
    }

    #[inline]
    pub fn has_socket(&self) -> bool {
        self.setup != SetupStage::Connecting
    }

    #[inline]
    pub fn is_established(&self) -> bool {
        self.setup == SetupStage::Established
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.phase == ConnPhase::Open
    }

    /// Whether it is open, or is draining and still waits for pending output.
    pub fn is_in_service(&self) -> bool {
        self.is_open() || (self.phase == ConnPhase::Finishing && self.is_draining())
    }

    /// Whether `on_close` is the only callback that remains.
    pub fn is_closing(&self) -> bool {
        self.phase >= ConnPhase::Closing
    }

    pub fn is_closed(&self) -> bool {
        self.phase == ConnPhase::Closed
    }

    pub fn has_notified_open(&self) -> bool {
        self.notified >= NotifiedStage::Open
    }

    #[inline]
    pub fn has_notified_close(&self) -> bool {
        self.notified == NotifiedStage::Close
    }

    pub fn is_draining(&self) -> bool {
        self.drain_stage().is_some()
    }

    #[inline]
    pub(super) fn drain_stage(&self) -> Option<DrainStage> {
        Some(self.cold_state.as_ref()?.drain.as_ref()?.stage)
    }

    #[inline]
    pub(super) fn drain_mut(&mut self) -> Option<&mut Drain> {
        self.cold_state.as_mut()?.drain.as_mut()
    }

    pub(super) fn has_guard(&self, kind: GuardKind) -> bool {
        self.cold_state.as_ref().is_some_and(|cold_state| cold_state.guard_counts[kind as usize] > 0)
    }

    /// Whether a layer sends a close message and waits for the peer's reply, as WebSocket does.
    pub(super) fn has_closing_handshake(&self) -> bool {
        self.layers.as_ref().is_some_and(|layers| layers.has_closing_handshake())
    }

    /// Whether the socket is to be closed with a reset.
    pub fn needs_reset(&self) -> bool {
        self.send.fin() == FinState::Suppressed
    }

    pub fn reason(&self) -> Option<&CloseReason> {
        self.cold_state.as_ref()?.reason.as_ref()
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.recv.is_paused()
    }

    pub fn is_paused_by(&self, cause: PauseReasons) -> bool {
        self.recv.pauses().contains(cause)
    }

    pub fn unconsumed_len(&self) -> usize {
        self.recv.buffered_len()
    }

    /// Whether the peer has ended its stream with EOF.
    pub fn has_eof(&self) -> bool {
        matches!(self.recv.input_state(), InputState::Eof | InputState::EofNotified)
    }

    pub fn exchange(&self) -> ExchangeState {
        self.recv.exchange()
    }

    #[inline]
    pub fn accepts_writes(&self) -> bool {
        self.send.accepts_writes()
    }

    /// Whether writes are accepted and the connection is unwritable according to the water marks.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.send.is_above_high_water() && self.accepts_writes()
    }

    #[inline]
    pub fn send_queue_len(&self) -> usize {
        self.send.wire().len() + self.layers.as_ref().map_or(0, |layers| layers.unencoded_len())
    }

    /// The length to compare with a send queue limit after a write of `additional` bytes.
    #[inline]
    pub fn limited_send_queue_len(&self, additional: usize) -> usize {
        match &self.layers {
            None => self.send.wire().limited_len(additional),
            Some(layers) => layers.limited_send_queue_len(self.send.wire(), additional),
        }
    }

    /// Whether the kernel has accepted every written byte, and FIN if it was requested.
    pub fn is_flushed(&self) -> bool {
        self.send_queue_len() == 0
            && (matches!(self.send.fin(), FinState::NotRequested | FinState::Sent)
                || self.awaits_close_reply())
            && !self.send.has_failed()
    }

    #[inline]
    pub fn has_layers(&self) -> bool {
        self.layers.is_some()
    }

    #[inline]
    pub fn keeps_messages(&self) -> bool {
        self.layers.as_ref().is_some_and(|layers| layers.keeps_messages())
    }

    /// The addresses that a layer has set to override those of the socket.
    pub fn addresses(&self) -> Option<Addresses> {
        self.cold_state.as_ref()?.addresses.as_deref().copied()
    }

    /// All send queues, from the socket to the top layer.
    #[inline]
    pub(super) fn send_queues(&self) -> impl Iterator<Item = &SendQueue> {
        iter::once(self.send.wire()).chain(self.layers.iter().flat_map(|layers| layers.send_queues()))
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.send.has_failed() || self.recv.input_state() == InputState::Failed
    }
}
