//! Closing, aborting and draining a connection, and the guards that delay a close.

use super::Connection;
use crate::stream::buffers::Buffers;
use crate::stream::drain::{Drain, DrainStage};
use crate::stream::event::SocketStatus;
use crate::stream::lifecycle::{ConnPhase, GuardKind, LoopShutdownStage, NotifiedStage};
use crate::stream::reason::CloseReason;
use crate::stream::recv::{InputState, PauseReasons};
use crate::stream::timeouts::Activity;

impl Connection {
    /// Sends FIN after the send queue. Reading continues.
    pub fn shutdown_write(&mut self) -> bool {
        let was_open = self.accepts_writes();
        self.send.request_fin();
        was_open
    }

    /// Sends the send queue, then FIN.
    pub fn close(&mut self) {
        if let Some(cold_state) = self.cold_state.as_mut().filter(|_| self.phase < ConnPhase::Closing) {
            cold_state.drain = None;
        }
        self.begin_closing();
    }

    pub(super) fn begin_closing(&mut self) {
        self.send.request_fin();
        self.phase =
            self.phase.max(if self.send.has_failed() { ConnPhase::Closed } else { ConnPhase::Closing });
    }

    pub fn close_with(&mut self, reason: CloseReason) {
        if self.phase < ConnPhase::Closing {
            self.record_reason(reason);
            self.close();
        }
    }

    /// Sends the send queue, then a reset.
    pub fn fail(&mut self, reason: CloseReason) {
        if self.phase < ConnPhase::Lingering {
            self.record_reason(reason);
            self.send.suppress_fin();
            self.close();
        }
    }

    /// Drops the send queue and resets the connection. In `ConnPhase::Lingering` it only closes the socket.
    pub fn abort(&mut self, reason: CloseReason, buffers: &mut Buffers) {
        if self.phase < ConnPhase::Lingering {
            let dropped = self.drop_send_queue(buffers);
            if !matches!(reason, CloseReason::Aborted) {
                buffers.counters.undelivered_bytes.add(dropped);
            }
            self.record_reason(reason);
        }
        self.phase = ConnPhase::Closed;
    }

    /// Stops delivering input, and closes once no `GuardKind::Reply` is held.
    pub fn finish(&mut self) {
        let has_guard = self.has_guard(GuardKind::Reply);
        match &mut self.cold_state {
            Some(cold_state) if has_guard || cold_state.is_finish_event_requested => {
                cold_state.drain = None;
                self.phase = self.phase.max(ConnPhase::Finishing);
            }
            _ => self.close(),
        }
    }

    /// Closes once the peer is between requests and no guard is held.
    pub fn drain(&mut self) {
        if self.is_open() && !self.is_draining() {
            self.cold_state_mut().drain = Some(Drain::new());
            self.record_activity(Activity::OTHER);
        }
    }

    /// Like [`drain`](Self::drain), for a peer that has sent EOF. It also ends a relay.
    pub fn drain_at_eof(&mut self) {
        if self.cold_state.is_none() && !self.send.has_waiting_writer() {
            self.close();
        } else if self.is_open() {
            self.cold_state_mut().drain = Some(Drain::at_eof());
            self.phase = ConnPhase::Finishing;
        }
    }

    /// Like [`drain_at_eof`](Self::drain_at_eof), for EOF in the middle of a request. It ends in a reset.
    pub fn drain_truncated(&mut self) {
        if self.is_open() {
            self.record_reason(CloseReason::Truncated);
            self.drain_at_eof();
        }
    }

    pub fn add_guard(&mut self, kind: GuardKind) {
        self.cold_state_mut().guard_counts[kind as usize] += 1;
        self.set_paused(PauseReasons::GUARD, self.has_guard(GuardKind::Pause));
    }

    pub fn remove_guard(&mut self, kind: GuardKind) {
        self.cold_state_mut().guard_counts[kind as usize] -= 1;
        self.set_paused(PauseReasons::GUARD, self.has_guard(GuardKind::Pause));
    }

    /// Requests an `ConnEvent::Finish`.
    pub fn notify_finish(&mut self) {
        self.cold_state_mut().is_finish_event_requested = true;
    }

    pub fn on_shutdown(&mut self, stage: LoopShutdownStage) {
        self.shutdown = stage;
        self.record_activity(Activity::OTHER);
    }

    /// Whether the connection is still being established and has no queued writes.
    pub fn is_unused_connect(&self) -> bool {
        !self.is_established()
            && !self.has_notified_open()
            && self.layers.as_ref().map_or(self.send_queue_len(), |layers| layers.top_unencoded_len()) == 0
    }

    /// The close reason to report if none was recorded.
    pub fn orderly_reason(&self) -> CloseReason {
        match (self.notified, self.recv.input_state()) {
            (NotifiedStage::Shutdown, _) => CloseReason::Shutdown,
            (_, InputState::EofNotified) => CloseReason::Peer,
            _ => CloseReason::Local,
        }
    }

    /// Sets the close reason, unless an error is already recorded. So a failure while flushing replaces an orderly
    /// reason.
    pub(super) fn record_reason(&mut self, reason: CloseReason) {
        if !self.reason().is_some_and(CloseReason::is_error) {
            self.cold_state_mut().reason = Some(reason);
        }
    }

    /// Handles the shutdown deadline. An idle connection sends FIN at the next flush, and a busy one is reset.
    pub fn close_now(&mut self, status: SocketStatus, buffers: &mut Buffers) {
        let drain = self.cold_state.as_ref().and_then(|cold_state| cold_state.drain.as_ref());
        let is_reading = self.is_open()
            && (self.has_request() || status.unread > 0 || drain.is_some_and(Drain::is_past_grace));
        let is_writing = self.has_streaming_writer()
            || self.has_guard(GuardKind::Reply)
            || (self.options.is_task_owned && self.accepts_writes());
        // A handler that received `on_shutdown` and did not drain counts as busy, even with no pending I/O.
        let has_deferred_shutdown = self.is_open()
            && (self.is_linked || (self.notified == NotifiedStage::Shutdown && !self.is_draining()));
        let is_truncated = self.drain_stage() == Some(DrainStage::Truncated);
        match self.phase {
            ConnPhase::Closing | ConnPhase::Closed => {}
            ConnPhase::Lingering => self.stop_lingering(status, buffers),
            _ if is_reading || is_writing || has_deferred_shutdown || is_truncated => {
                self.fail(CloseReason::Shutdown)
            }
            _ => self.close_with(CloseReason::Shutdown),
        }
        self.skip_close_reply();
    }

    pub(super) fn skip_close_reply(&mut self) {
        if let Some(layers) = &mut self.layers {
            layers.skip_close_reply();
        }
    }

    /// Closes the socket. The kernel continues to send, unless the close is a reset, as it is if `status.unread >
    /// 0`.
    pub(super) fn stop_lingering(&mut self, status: SocketStatus, buffers: &mut Buffers) {
        // FIN itself counts as one byte.
        if status.unacknowledged > 1 && (self.needs_reset() || status.unread > 0) {
            buffers.counters.undelivered_bytes.add(status.unacknowledged);
            self.send.suppress_fin();
        }
        self.phase = ConnPhase::Closed;
    }
}
