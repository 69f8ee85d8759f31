//! The next handler callback or internal state transition, derived from the state.

use std::mem;

use super::Connection;
use crate::stream::buffers::Buffers;
use crate::stream::drain::{Drain, DrainStage};
use crate::stream::event::ConnEvent;
use crate::stream::layer_stage::DECODE_AHEAD;
use crate::stream::layers::Layers;
use crate::stream::lifecycle::{ConnPhase, GuardKind, LoopShutdownStage, NotifiedStage};
use crate::stream::reason::CloseReason;
use crate::stream::recv::{ExchangeState, InputState, PauseReasons};
use crate::stream::timeouts::Activity;

/// The next step of [`Connection::poll_event`]: an event, or a state transition without a callback.
#[derive(Clone, Copy)]
pub(super) enum DispatchStep {
    Open,
    Data,
    Message,
    Eof,
    Writability(bool),
    Flushed,
    Idle,
    Shutdown,
    Drained,
    Finish,
    Close,
    Free,

    EndUpgrade,
    OpenLayers,
    Decode,
    CountDrainInput,
    StopReading,
    BeginClosing,
    Linger,
    CancelConnect,
}

impl Connection {
    /// Returns the next pending event. It must not be called during a callback.
    pub fn poll_event(&mut self, buffers: &mut Buffers) -> Option<ConnEvent> {
        loop {
            match self.next_step()? {
                DispatchStep::Open => {
                    self.notified = NotifiedStage::Open;
                    self.restart_idle();
                    return Some(ConnEvent::Open);
                }
                DispatchStep::Data => return self.recv.begin_delivery().map(ConnEvent::Data),
                DispatchStep::Message => {
                    let message = self.run_layers(buffers, |layers, cx| {
                        // The reply to the previous message forms a separate message.
                        layers.end_message(cx.buffers);
                        layers.take_message(cx.buffers)
                    });
                    if let Some((kind, message)) = message.flatten() {
                        self.recv.on_message();
                        return Some(ConnEvent::Message(kind, message));
                    }
                }
                DispatchStep::Eof => return Some(ConnEvent::Eof(self.recv.notify_eof())),
                DispatchStep::Writability(is_writable) => {
                    self.send.notify_writability();
                    return Some(ConnEvent::Writability(is_writable));
                }
                DispatchStep::Flushed => {
                    let completed_count = self
                        .cold_state
                        .as_mut()
                        .map_or(0, |cold_state| mem::take(&mut cold_state.completed_flushes));
                    self.is_flushed_event_requested = !self.is_flushed();
                    return Some(ConnEvent::Flushed(if self.is_flushed_event_requested {
                        completed_count
                    } else {
                        usize::MAX
                    }));
                }
                DispatchStep::Idle => {
                    return self.cold_state_mut().timeouts.take_idle_event().map(ConnEvent::Idle);
                }
                DispatchStep::Shutdown => {
                    self.notified = NotifiedStage::Shutdown;
                    return Some(ConnEvent::Shutdown);
                }
                DispatchStep::Drained => {
                    self.drain_mut()?.is_notified = true;
                    return Some(ConnEvent::Drained);
                }
                DispatchStep::Finish => {
                    self.cold_state_mut().is_finish_event_requested = false;
                    return Some(ConnEvent::Finish);
                }
                DispatchStep::Close => return Some(ConnEvent::Close(self.notify_close())),
                DispatchStep::Free => return Some(ConnEvent::Free),
                DispatchStep::EndUpgrade => self.end_upgrade(buffers),
                DispatchStep::OpenLayers => _ = self.run_layers(buffers, Layers::open),
                DispatchStep::Decode => self.decode(&[], buffers),
                DispatchStep::CountDrainInput => {
                    let unconsumed = self.recv.buffered_len().max(self.has_undecoded_request().into());
                    self.drain_mut()?.stage = DrainStage::Consuming(unconsumed);
                }
                DispatchStep::StopReading => self.stop_reading(buffers),
                DispatchStep::BeginClosing if matches!(self.reason(), Some(CloseReason::Truncated)) => {
                    self.fail(CloseReason::Truncated)
                }
                DispatchStep::BeginClosing => {
                    if self.drain_stage() == Some(DrainStage::Truncated) {
                        self.send.suppress_fin();
                    }
                    self.begin_closing();
                }
                DispatchStep::Linger => self.phase = ConnPhase::Lingering,
                DispatchStep::CancelConnect => self.phase = ConnPhase::Closed,
            }
        }
    }

    /// The reactor has removed the connection from the queue of
    /// [`Actions::DISPATCH`](crate::stream::Actions::DISPATCH).
    pub fn on_dispatched(&mut self) {
        self.is_queued = false;
    }

    #[inline]
    pub(super) fn next_step(&self) -> Option<DispatchStep> {
        if self.is_paused_by(PauseReasons::UPGRADE) {
            return Some(DispatchStep::EndUpgrade);
        }
        if self.is_established() && self.notified == NotifiedStage::None {
            return Some(DispatchStep::Open);
        }
        if self.is_flushed_event_requested && self.has_pending_flushed_event() {
            return Some(DispatchStep::Flushed);
        }
        if let Some(step) = self.layers.as_ref().and_then(|layers| self.next_layer_step(layers)) {
            return Some(step);
        }
        match self.phase {
            ConnPhase::Open if self.is_established() => self.next_step_while_open(),
            ConnPhase::Open => self.has_failed().then_some(DispatchStep::BeginClosing),
            ConnPhase::Finishing => self.next_step_while_finishing(),
            ConnPhase::Closing if !self.has_socket() && self.send_queue_len() == 0 => {
                Some(DispatchStep::CancelConnect)
            }
            // Call `on_close` once the kernel has accepted the last byte, without waiting for the peer's close
            // reply.
            ConnPhase::Closing
                if self.awaits_close_reply() && self.send_queue_len() == 0 && !self.has_notified_close() =>
            {
                Some(DispatchStep::Close)
            }
            ConnPhase::Closing => self.may_linger().then_some(DispatchStep::Linger),
            ConnPhase::Lingering | ConnPhase::Closed if !self.has_notified_close() => {
                Some(DispatchStep::Close)
            }
            ConnPhase::Lingering => None,
            ConnPhase::Closed => Some(DispatchStep::Free),
        }
    }

    fn has_pending_flushed_event(&self) -> bool {
        let has_completed =
            self.cold_state.as_ref().is_some_and(|cold_state| cold_state.completed_flushes > 0);
        (has_completed || (self.is_flushed() && self.has_socket())) && !self.has_notified_close()
    }

    #[inline]
    fn next_layer_step(&self, layers: &Layers) -> Option<DispatchStep> {
        if self.phase >= ConnPhase::Lingering || !self.has_socket() {
            return None;
        }
        if layers.has_pending_open() {
            return Some(DispatchStep::OpenLayers);
        }
        let needs_input = || {
            self.recv.buffered_len() < DECODE_AHEAD || !(self.is_paused() || self.recv.has_pending_input())
        };
        let may_decode = self.is_paused_by(PauseReasons::LAYERS)
            && (!self.is_open() || (!layers.has_message() && needs_input()));
        may_decode.then_some(DispatchStep::Decode)
    }

    /// Delivers input before `on_writability(true)`, or a streaming writer would starve reads.
    #[inline]
    fn next_step_while_open(&self) -> Option<DispatchStep> {
        let is_paused = self.is_paused();
        let has_pending_input = self.recv.has_pending_input();
        let input_state = self.recv.input_state();
        let writability = self.send.pending_writability();
        Some(match self.drain_stage() {
            _ if writability == Some(false) => DispatchStep::Writability(false),
            Some(DrainStage::Complete) => DispatchStep::StopReading,
            // Do not start a request that follows the last one that the drain serves.
            Some(DrainStage::Consuming(0))
                if input_state == InputState::Open && self.is_request_answered() =>
            {
                DispatchStep::StopReading
            }
            _ if has_pending_input && !is_paused => DispatchStep::Data,
            _ if !is_paused && self.layers.as_ref().is_some_and(|layers| layers.has_message()) => {
                DispatchStep::Message
            }
            _ if input_state == InputState::Eof && !is_paused => DispatchStep::Eof,
            _ if input_state != InputState::Open && self.has_failed() && !self.recv.has_paused_input() => {
                DispatchStep::BeginClosing
            }
            _ if self.shutdown != LoopShutdownStage::NotStarted
                && self.notified < NotifiedStage::Shutdown =>
            {
                DispatchStep::Shutdown
            }
            _ if self
                .cold_state
                .as_ref()
                .is_some_and(|cold_state| cold_state.timeouts.has_pending_idle_event()) =>
            {
                DispatchStep::Idle
            }
            _ if input_state == InputState::EofNotified && self.may_linger() => DispatchStep::Linger,
            Some(_) if input_state == InputState::EofNotified && !self.is_linked => DispatchStep::StopReading,
            Some(DrainStage::Receiving(0)) if !self.is_paused_by(PauseReasons::LAYERS) => {
                DispatchStep::CountDrainInput
            }
            _ => DispatchStep::Writability(writability?),
        })
    }

    fn next_step_while_finishing(&self) -> Option<DispatchStep> {
        let cold_state = self.cold_state.as_ref()?;
        let is_drained = |drain: &Drain| {
            (drain.has_outcome() || self.recv.input_state() != InputState::Open)
                && !self.has_streaming_writer()
        };
        let may_close = !self.has_guard(GuardKind::Reply) && cold_state.drain.as_ref().is_none_or(is_drained);
        Some(match self.send.pending_writability() {
            _ if cold_state.is_finish_event_requested => DispatchStep::Finish,
            _ if self.needs_reset() => DispatchStep::BeginClosing,
            _ if cold_state.drain.as_ref().is_some_and(|drain| {
                !drain.is_notified && (drain.has_outcome() || self.recv.input_state() != InputState::Open)
            }) =>
            {
                DispatchStep::Drained
            }
            _ if may_close => DispatchStep::BeginClosing,
            _ if self.may_linger() => DispatchStep::Linger,
            writability if self.is_established() => DispatchStep::Writability(writability?),
            _ => return None,
        })
    }

    fn notify_close(&mut self) -> CloseReason {
        let orderly = self.orderly_reason();
        self.notified = NotifiedStage::Close;
        self.cold_state.as_mut().and_then(|cold_state| cold_state.reason.take()).unwrap_or(orderly)
    }

    /// Whether a layer buffers part or all of a request, which `recv` does not count.
    fn has_undecoded_request(&self) -> bool {
        self.layers.as_ref().is_some_and(|layers| layers.has_partial_input() || layers.has_message())
    }

    /// Whether a request is partly read, or the handler has paused reads to process one.
    pub(super) fn has_request(&self) -> bool {
        self.recv.buffered_len() > 0
            || self.recv.awaits_body()
            || self.recv.is_paused_for_request()
            || self.has_undecoded_request()
    }

    /// Whether a drain can stop reading without losing the reply to the last request.
    fn is_request_answered(&self) -> bool {
        (self.recv.exchange() == ExchangeState::Answered || self.has_closing_handshake())
            && !self.recv.is_paused_for_request()
    }

    /// Whether a writer waits for `on_writability(true)` or holds a `GuardKind::Stream`. Either delays the end of a
    /// drain.
    pub(super) fn has_streaming_writer(&self) -> bool {
        self.send.has_waiting_writer() || (self.has_guard(GuardKind::Stream) && self.accepts_writes())
    }

    fn stop_reading(&mut self, buffers: &mut Buffers) {
        self.phase = ConnPhase::Finishing;
        let is_at_eof = self.recv.input_state() == InputState::EofNotified;
        let has_closing_handshake = self.has_closing_handshake();
        match self.drain_mut() {
            Some(drain) if is_at_eof => *drain = Drain::at_eof(),
            Some(drain) if has_closing_handshake => drain.stage = DrainStage::Complete,
            Some(drain) if !drain.has_outcome() => drain.stage = DrainStage::AwaitingSilence,
            _ => {}
        }
        self.discard_decoded_input(buffers);
        self.record_activity(Activity::OTHER);
    }
}
