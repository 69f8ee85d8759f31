//! The [`Actions`] that a connection requests of its reactor. They are derived from the state, so no
//! mutation can omit one.

use super::Connection;
use crate::stream::actions::Actions;
use crate::stream::buffers::Buffers;
use crate::stream::file::FileAccess;
use crate::stream::lifecycle::{ConnPhase, ConnRole, LoopShutdownStage, NotifiedStage, SetupStage};
use crate::stream::recv::{InputState, PauseReasons};
use crate::stream::send::FinState;
use crate::stream::send_queue::SendQueue;
use crate::stream::timeouts::WaitReason;

impl Connection {
    #[inline]
    pub fn poll_actions(&mut self, buffers: &mut Buffers) -> Actions {
        if !self.is_steady() {
            return self.poll_all_actions(buffers);
        }
        let mut actions = self.send.request_transmit(self.send_queue_len() > 0);
        if self
            .cold_state
            .as_ref()
            .is_some_and(|cold_state| cold_state.timeouts.needs_update(WaitReason::None))
        {
            actions |= Actions::SET_TIMER;
        }
        debug_assert!(
            (self.poll_all_actions(buffers) - (actions & Actions::SET_TIMER)).is_empty() && self.is_steady()
        );
        actions
    }

    /// Whether it is in the steady state, in which only `TRANSMIT` and `SET_TIMER` can be requested.
    #[inline]
    fn is_steady(&self) -> bool {
        (self.phase, self.notified, self.shutdown, self.is_flushed_event_requested)
            == (ConnPhase::Open, NotifiedStage::Open, LoopShutdownStage::NotStarted, false)
            && self.recv.is_steady()
            && self.send.is_steady()
            && self.layers.as_ref().is_none_or(|layers| layers.is_steady())
            && self.send_queue_len() <= self.options.min_pause_threshold()
            && !self.send.wire().has_files()
            && self.cold_state.as_ref().is_none_or(|cold_state| {
                cold_state.drain.is_none() && !cold_state.timeouts.has_pending_idle_event()
            })
    }

    #[inline(never)]
    fn poll_all_actions(&mut self, buffers: &mut Buffers) -> Actions {
        if self.phase != ConnPhase::Open {
            self.discard_input(buffers);
        }
        let wait = self.wait_reason();
        // Check delivery first: if the socket can be closed now, that saves the system call that sends FIN.
        if wait == WaitReason::Delivery && !self.has_ack_sample(wait) {
            return Actions::CHECK_DELIVERY;
        }
        self.update_water_marks();
        if self.send.is_stalled() || !self.is_established() || self.send_queue_len() > self.options.high_water
        {
            self.send.wire_mut().charge_shared();
            if let Some(layers) = &mut self.layers {
                layers.charge_shared();
            }
        }
        // A flush ends the message formed by byte writes, even if the socket is not writable.
        let needs_flush = (self.send.may_send() && self.has_send_work())
            || self.layers.as_ref().is_some_and(|layers| layers.has_open_message());
        let mut actions = self.send.poll_actions(needs_flush);
        if self.phase == ConnPhase::Closed && !self.is_flushed_event_requested {
            actions -= Actions::SEND_FIN;
        }
        if !self.is_queued && self.next_step().is_some() {
            self.is_queued = true;
            actions |= Actions::DISPATCH;
        }
        if self.has_socket() && self.phase != ConnPhase::Closed {
            actions |= self.poll_recv();
        }
        if matches!(wait, WaitReason::Write | WaitReason::Close | WaitReason::CloseReply)
            && !self.has_ack_sample(wait)
        {
            actions |= Actions::CHECK_DELIVERY;
        } else if self
            .cold_state
            .as_ref()
            .map_or(wait != WaitReason::None, |cold_state| cold_state.timeouts.needs_update(wait))
        {
            actions |= Actions::SET_TIMER;
        }
        debug_assert!(self.phase < ConnPhase::Closing || !self.accepts_writes(), "invariant 2");
        debug_assert!(self.phase < ConnPhase::Lingering || self.send_queue_len() == 0, "invariant 2");
        debug_assert!(self.phase == ConnPhase::Open || self.recv.buffered_len() == 0, "invariant 3");
        debug_assert!(!self.send.has_failed() || self.needs_reset(), "invariant 4");
        actions
    }

    fn discard_input(&mut self, buffers: &mut Buffers) {
        if self.recv.buffered_len() > 0 {
            self.discard_decoded_input(buffers);
        }
        if let Some(layers) = self.layers.as_mut().filter(|_| self.phase >= ConnPhase::Lingering) {
            if layers.take_input_end().is_some() {
                self.recv.on_end(InputState::Eof);
            }
            layers.discard_input(buffers);
            self.recv.set_layers_pending(false);
        }
    }

    fn has_send_work(&self) -> bool {
        if self.send_queue_len() == 0 {
            return self.send.fin() == FinState::Requested
                && self.may_send_fin()
                && !self.awaits_close_reply();
        }
        let first = self.send_queues().find(|send_queue| !send_queue.is_empty());
        if first.and_then(SendQueue::front_file).is_some_and(|part| part.access == FileAccess::ReadPending) {
            return false;
        }
        (self.has_socket() && !self.send.wire().is_empty())
            || self.layers.as_ref().is_some_and(|layers| layers.can_encode())
    }

    /// Updates writability and the read pause after the send queue changes.
    #[inline]
    fn update_water_marks(&mut self) {
        let options = &*self.options;
        let queued_len = self.send_queue_len();
        // Sent bytes are deducted from `own_len` first, so reads pause only if the connection's own replies grow
        // faster than the peer reads.
        let mut own_len = queued_len;
        if let Some(cold_state) = &mut self.cold_state {
            cold_state.broadcast_len = cold_state.broadcast_len.min(queued_len);
            own_len -= cold_state.broadcast_len;
        }
        let is_above = |length, was_above, low: usize, high| {
            if was_above { length >= low.max(1) } else { length > high }
        };
        let is_full =
            is_above(queued_len, self.send.is_above_high_water(), options.low_water, options.high_water);
        let was_paused = self.is_paused_by(PauseReasons::SEND_QUEUE);
        let is_paused = match options.pause_above {
            Some(threshold) => is_above(own_len, was_paused, threshold / 2, threshold),
            // If both ends of a connection paused for their own output, they could deadlock.
            None if self.role == ConnRole::Dialled || self.is_linked || options.is_task_owned => false,
            None => is_above(own_len, was_paused, options.low_water, options.high_water),
        };
        self.set_paused(PauseReasons::SEND_QUEUE, is_paused);
        if self.options.is_task_owned && self.has_failed() {
            // The error is reported after the input, and a writing task must not wait for a reader to consume that
            // input.
            self.set_paused(PauseReasons::HANDLER, false);
        }
        if self.send.set_above_high_water(is_full) {
            // Redeliver the input, since the handler may have stopped consuming because it could not write.
            self.recv.request_redelivery();
        }
    }

    #[inline]
    fn poll_recv(&mut self) -> Actions {
        // A closing connection keeps receiving, or a peer that is blocked in a write might never read. A failed
        // connection receives to find out whether any input remains.
        let must_receive = self.phase > ConnPhase::Open
            || (self.setup == SetupStage::Handshaking
                && !self.recv.pauses().intersects(PauseReasons::MEMORY | PauseReasons::ADMISSION))
            || (self.send.has_failed() && !self.recv.has_pending_input());
        let must_receive = must_receive && !self.is_paused_by(PauseReasons::LAYERS);
        if !must_receive && self.notified == NotifiedStage::None {
            return Actions::empty();
        }
        let mut actions = self.recv.poll_actions(must_receive);
        // No error poll is needed if a pending send will report the error, or a pending callback will probably
        // close the connection.
        if self.phase < ConnPhase::Closing
            && !self.is_queued
            && !self.send.is_stalled()
            && !self.send.has_failed()
        {
            actions |= self.recv.poll_for_errors();
        }
        actions
    }
}
