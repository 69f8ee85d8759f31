//! Input, EOF and errors from the socket, and read pauses.

use std::io;

use super::Connection;
use crate::memory;
use crate::stream::buffers::Buffers;
use crate::stream::drain::DrainStage;
use crate::stream::event::RecvOutcome;
use crate::stream::layer_context::InputEnd;
use crate::stream::lifecycle::{ConnPhase, NotifiedStage};
use crate::stream::reason::CloseReason;
use crate::stream::recv::{InputBuffer, InputState, PauseReasons, SearchProgress, recycle_if_empty};
use crate::stream::timeouts::Activity;

impl Connection {
    pub fn on_connected(&mut self, buffers: &mut Buffers) {
        self.start_layers(buffers);
    }

    #[inline]
    pub fn on_received(&mut self, data: &[u8], buffers: &mut Buffers) -> RecvOutcome {
        self.record_activity(Activity::READ);
        if let Some(cold_state) = &mut self.cold_state {
            cold_state.transferred_bytes += if self.send.is_stalled() { 0 } else { data.len() as u64 };
            if let Some(drain) = &mut cold_state.drain {
                drain.on_received(data.len());
            }
        }
        if memory::needs_budget_check() {
            self.check_admission();
        }
        if self.has_layers() {
            self.on_encoded_input(data, buffers);
        } else if self.phase == ConnPhase::Open && !data.is_empty() {
            if self.recv.deliver_or_buffer(data, self.notified >= NotifiedStage::Open, &mut buffers.inputs) {
                return RecvOutcome::Deliver;
            }
        } else if !data.is_empty() {
            self.on_input_discarded();
        }
        if self.is_paused_by(PauseReasons::ADMISSION) { RecvOutcome::Deferred } else { RecvOutcome::Done }
    }

    /// A drain that has discarded input must end in a reset, unless a closing handshake informs the peer.
    pub(super) fn on_input_discarded(&mut self) {
        if !self.has_closing_handshake()
            && let Some(drain) = self.drain_mut()
        {
            drain.stage = DrainStage::Truncated;
            if self.is_closing() {
                self.send.suppress_fin();
            }
        }
    }

    #[inline(never)]
    fn on_encoded_input(&mut self, wire: &[u8], buffers: &mut Buffers) {
        if self.is_paused_by(PauseReasons::UPGRADE) {
            self.end_upgrade(buffers);
        }
        if self.phase < ConnPhase::Lingering {
            self.recv.check_overrun();
            self.decode(wire, buffers);
        }
    }

    /// The handler has consumed `consumed` bytes of `borrowed`, or of `buffered` if it came from an `ConnEvent::Data`.
    #[inline]
    pub fn on_consumed(
        &mut self,
        consumed: usize,
        borrowed: &[u8],
        mut buffered: Option<Box<InputBuffer>>,
        search_progress: SearchProgress,
        buffers: &mut Buffers,
    ) {
        match &mut buffered {
            Some(input) => input.bytes.consume(consumed),
            None if consumed < borrowed.len() => {
                buffered.insert(buffers.inputs.take()).bytes.append(&borrowed[consumed..])
            }
            None => {}
        }
        buffered = recycle_if_empty(buffered, &mut buffers.inputs);
        if let Some(input) = &mut buffered {
            input.search_progress = search_progress;
        }
        self.recv.end_delivery(consumed, buffered);
        if let Some(drain) = self.drain_mut() {
            drain.on_consumed(consumed);
        }
        if consumed > 0 && self.send.has_failed() {
            self.record_activity(Activity::PROGRESS);
        }
        if self.recv.buffered_len() > 0 {
            let needs_more_input = self.recv.needs_more_input() && !self.is_paused_by(PauseReasons::UPGRADE);
            if self.recv.buffered_len() > self.options.max_input && needs_more_input {
                self.close_with(CloseReason::InputLimit(self.options.max_input));
            }
        }
    }

    pub fn on_eof(&mut self, buffers: &mut Buffers) {
        // A failed send clears the socket's pending error, so the next read returns 0. Linux reports `EPIPE` only
        // if the reset followed a real EOF.
        let is_real_eof = !self.send.has_failed()
            || self.reason().is_some_and(|reason| reason.io_kind() == io::ErrorKind::BrokenPipe);
        self.on_socket_end(is_real_eof, buffers);
    }

    pub fn on_receive_failed(&mut self, error: io::Error, buffers: &mut Buffers) {
        self.on_error(error, buffers);
        self.on_socket_end(false, buffers);
    }

    fn on_socket_end(&mut self, is_eof: bool, buffers: &mut Buffers) {
        self.recv.on_socket_end();
        self.record_activity(Activity::OTHER);
        let input_end = if is_eof { InputEnd::Eof } else { InputEnd::Aborted };
        let is_propagated = self.phase < ConnPhase::Lingering
            && self.run_layers(buffers, |layers, _| layers.end_input(input_end)) == Some(true);
        if !is_propagated {
            self.recv.on_end(if is_eof { InputState::Eof } else { InputState::Failed });
        }
    }

    /// Handles a socket error. Input received before the error can still be read.
    pub fn on_error(&mut self, error: io::Error, buffers: &mut Buffers) {
        if self.is_open() && self.is_established() {
            self.record_reason(CloseReason::Io(error));
            let dropped = self.drop_send_queue(buffers);
            buffers.counters.undelivered_bytes.add(dropped);
        } else {
            self.abort(CloseReason::Io(error), buffers);
        }
    }

    /// Marks the send side as failed, and returns the number of unsent bytes dropped.
    pub(super) fn drop_send_queue(&mut self, buffers: &mut Buffers) -> usize {
        self.send.fail(buffers) + self.layers.as_mut().map_or(0, |layers| layers.close_from(0, buffers))
    }

    /// Delays the next `on_data` until at least `bytes` are unconsumed.
    pub fn set_min_input_len(&mut self, bytes: usize) {
        self.recv.set_min_input_len(bytes);
        if bytes > self.options.max_input {
            self.close_with(CloseReason::InputLimit(self.options.max_input));
        }
    }

    /// Clears `min_input_len` and returns true if it is in `1..=available` and the connection is open and not paused.
    pub fn take_min_input_len(&mut self, available: usize) -> bool {
        self.is_open() && self.recv.take_min_input_len(available)
    }

    #[inline]
    pub fn set_paused(&mut self, cause: PauseReasons, paused: bool) {
        // Ending an automatic pause counts as read activity, since the peer's input could not be received during
        // it.
        if self.recv.set_paused(cause, paused) {
            self.record_activity(if cause == PauseReasons::HANDLER {
                Activity::OTHER
            } else {
                Activity::READ
            });
        }
    }
}
