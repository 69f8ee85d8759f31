//! The receive side: delivering input, buffering unconsumed bytes, and pausing reads.
//!
//! 1. Received bytes are passed to the handler without a copy if nothing is buffered. Otherwise they are appended
//!    to `input`.
//! 2. A pause cancels the receive only once more bytes arrive, so pausing for each message costs no system call.
//! 3. Receiving does not restart while buffered input awaits delivery. So the buffer exceeds `max_input` only by
//!    bytes that were already in flight.

use super::actions::Actions;
use crate::buffer::{BufferPool, ByteQueue, Reusable};

/// Receiving stops while a handler that consumes incrementally has at least this much unconsumed.
const READ_AHEAD: usize = 64 * 1024;
/// Input that grows beyond this length is moved to a large pooled buffer, since it is likely to grow much more.
const LARGE_INPUT_LEN: usize = 96 * 1024;

bitflags::bitflags! {
    /// The reasons for which reading is paused.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct PauseReasons: u8 {
        const HANDLER = 1;
        const SEND_QUEUE = 1 << 1;
        const LINKED_CONN = 1 << 2;
        /// A [`PauseGuard`](crate::PauseGuard) is held.
        const GUARD = 1 << 3;
        /// Stops receiving but not delivery, since consuming input frees memory.
        const MEMORY = 1 << 4;
        /// The layers have undecoded input. This also stops receiving but not delivery.
        const LAYERS = 1 << 5;
        /// The unconsumed input belongs to a new layer or a new handler.
        const UPGRADE = 1 << 6;
        /// A request arrived under memory pressure, and is deferred.
        const ADMISSION = 1 << 7;
    }
}

/// How far a parser has searched the unconsumed input, so that it need not start again.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SearchProgress {
    pub length: usize,
    /// Identifies the search pattern.
    pub pattern: usize,
}

/// Received bytes that the handler has not consumed.
#[derive(Default)]
pub(crate) struct InputBuffer {
    pub bytes: ByteQueue,
    pub search_progress: SearchProgress,
}

impl Reusable for InputBuffer {
    fn footprint(&self) -> usize {
        self.bytes.footprint()
    }

    fn trim(&mut self) {
        self.bytes.trim();
    }
}

/// Whether a request or a reply came last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ExchangeState {
    /// Nothing has been received.
    #[default]
    Initial,
    Requested,
    Answered,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum RecvStage {
    #[default]
    Stopped,
    Started,
    /// Bytes arrived during a pause or beyond `READ_AHEAD`, so the receive is to be stopped.
    Overrun,
    /// The socket has reported EOF or an error. The layers may still have input.
    Ended,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum InputState {
    #[default]
    Open,
    Eof,
    EofNotified,
    /// The input ended with an error.
    Failed,
}

#[derive(Default)]
pub(super) struct RecvState {
    input: Option<Box<InputBuffer>>,
    /// The minimum buffered length for the next `on_data`.
    min_input_len: usize,
    pauses: PauseReasons,
    /// The buffered input is to be delivered even if no more arrives.
    is_delivery_pending: bool,
    /// The number of consecutive `on_data` calls that consumed nothing.
    zero_consume_count: u8,
    receiving: RecvStage,
    input_state: InputState,
    exchange: ExchangeState,
    /// `input` has been moved out for an `on_data` call.
    is_delivering: bool,
    polls_for_errors: bool,
}

impl RecvState {
    #[inline]
    pub fn buffered_len(&self) -> usize {
        self.input.as_ref().map_or(0, |input| input.bytes.len())
    }

    #[inline]
    pub fn has_buffer(&self) -> bool {
        self.input.is_some()
    }

    pub fn charged_bytes(&self) -> usize {
        self.input.as_ref().map_or(0, |input| input.bytes.charged_bytes())
    }

    #[inline]
    pub fn input_state(&self) -> InputState {
        self.input_state
    }

    pub fn exchange(&self) -> ExchangeState {
        self.exchange
    }

    #[inline]
    pub fn pauses(&self) -> PauseReasons {
        self.pauses
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        !(self.pauses - PauseReasons::MEMORY - PauseReasons::LAYERS).is_empty()
    }

    /// Whether buffered input is ready for delivery, ignoring pauses.
    #[inline]
    pub fn has_pending_input(&self) -> bool {
        self.is_delivery_pending && self.buffered_len() >= self.min_input_len.max(1)
    }

    /// Whether buffered input will be delivered when the current pause ends.
    pub fn has_paused_input(&self) -> bool {
        self.is_paused() && self.buffered_len() >= self.min_input_len.max(1)
    }

    /// Whether the handler has consumed the head of a request, and waits for the rest.
    pub fn awaits_body(&self) -> bool {
        self.min_input_len > 0 && self.exchange == ExchangeState::Requested
    }

    /// Whether `min_input_len` is set, which may also be for the head of the next request.
    pub fn has_min_input_len(&self) -> bool {
        self.min_input_len > 0
    }

    /// Whether the handler has paused to work on a request.
    pub fn is_paused_for_request(&self) -> bool {
        self.pauses.contains(PauseReasons::HANDLER) && self.exchange != ExchangeState::Initial
    }

    /// Returns true if `data` can be passed to the handler without a copy. Otherwise buffers it.
    #[inline]
    pub fn deliver_or_buffer(
        &mut self,
        data: &[u8],
        can_deliver: bool,
        pool: &mut BufferPool<InputBuffer>,
    ) -> bool {
        self.exchange = ExchangeState::Requested;
        if can_deliver && self.pauses.is_empty() && self.input.is_none() && data.len() >= self.min_input_len {
            self.min_input_len = 0;
            self.is_delivery_pending = false;
            return true;
        }
        if can_deliver {
            self.check_overrun();
        }
        let input = self.input.get_or_insert_with(|| pool.take());
        promote_to_large_buffer(input, pool);
        input.bytes.append(data);
        self.is_delivery_pending = true;
        false
    }

    /// Called when received bytes cannot be delivered directly. Sets `Overrun` if receiving is to stop.
    #[inline]
    pub fn check_overrun(&mut self) {
        let exceeds_read_ahead = !self.needs_more_input() && self.buffered_len() >= READ_AHEAD;
        if (exceeds_read_ahead || !self.pauses.is_empty()) && self.receiving == RecvStage::Started {
            self.receiving = RecvStage::Overrun;
        }
    }

    /// Moves the buffered input out, for the top layer to append to.
    #[inline]
    pub fn take_input(&mut self) -> Option<Box<InputBuffer>> {
        self.input.take()
    }

    #[inline]
    pub fn put_input(&mut self, input: Option<Box<InputBuffer>>, has_grown: bool) {
        self.input = input;
        if has_grown {
            self.is_delivery_pending = true;
            self.exchange = ExchangeState::Requested;
        }
    }

    /// Buffers a message for a handler that implements only `on_data`.
    #[inline]
    pub fn buffer_message(&mut self, message: Box<InputBuffer>, pool: &mut BufferPool<InputBuffer>) {
        let has_grown = !message.bytes.is_empty();
        match &mut self.input {
            None if has_grown => self.input = Some(message),
            input => {
                if let Some(input) = input {
                    input.bytes.append(message.bytes.as_slice());
                }
                recycle_input(message, pool);
            }
        }
        self.is_delivery_pending |= has_grown;
    }

    #[inline]
    pub fn on_message(&mut self) {
        self.exchange = ExchangeState::Requested;
    }

    /// Returns the buffered input for a new layer, and whether EOF followed it.
    pub fn take_input_for_upgrade(&mut self) -> (Option<Box<InputBuffer>>, bool) {
        let has_eof = self.input_state == InputState::Eof;
        if has_eof {
            self.input_state = InputState::Open;
        }
        (self.input.take(), has_eof)
    }

    /// Resets `min_input_len` and the search progress, which do not apply to a new layer or handler.
    pub fn reset_parser_state(&mut self) {
        self.min_input_len = 0;
        self.zero_consume_count = 0;
        if let Some(input) = &mut self.input {
            input.search_progress = SearchProgress::default();
        }
    }

    /// A new handler starts unpaused, and receives `on_eof` even if the previous one did.
    pub fn on_new_handler(&mut self) {
        self.pauses -= PauseReasons::HANDLER;
        if self.input_state == InputState::EofNotified {
            self.input_state = InputState::Eof;
        }
    }

    #[inline]
    pub fn set_layers_pending(&mut self, exceeds_read_ahead: bool) {
        self.pauses.set(PauseReasons::LAYERS, exceeds_read_ahead);
    }

    pub fn on_socket_end(&mut self) {
        self.receiving = RecvStage::Ended;
    }

    /// Moves the buffered input out for an `on_data` call.
    pub fn begin_delivery(&mut self) -> Option<Box<InputBuffer>> {
        self.min_input_len = 0;
        self.is_delivery_pending = false;
        self.exchange = ExchangeState::Requested;
        self.is_delivering = true;
        self.input.take()
    }

    /// Completes an `on_data` call, which left `rest` unconsumed.
    #[inline]
    pub fn end_delivery(&mut self, consumed: usize, rest: Option<Box<InputBuffer>>) {
        self.input = rest;
        self.is_delivering = false;
        self.zero_consume_count = if consumed == 0 { self.zero_consume_count.saturating_add(1) } else { 0 };
    }

    /// Whether the handler needs more input to make progress. A single `on_data` call that consumes nothing does
    /// not imply that, since the handler may have been waiting for something else.
    pub fn needs_more_input(&self) -> bool {
        self.zero_consume_count >= 2 || !(self.is_paused() || self.has_pending_input())
    }

    pub fn request_redelivery(&mut self) {
        self.is_delivery_pending = true;
    }

    pub fn set_min_input_len(&mut self, bytes: usize) {
        self.min_input_len = bytes;
    }

    pub fn take_min_input_len(&mut self, available: usize) -> bool {
        let is_met = (1..=available).contains(&self.min_input_len) && !self.is_paused();
        if is_met {
            self.min_input_len = 0;
        }
        is_met
    }

    /// Returns whether this ended the pause for `cause`.
    #[inline]
    pub fn set_paused(&mut self, cause: PauseReasons, paused: bool) -> bool {
        let has_resumed = !paused && self.pauses.contains(cause);
        self.pauses.set(cause, paused);
        if has_resumed {
            self.request_redelivery();
        }
        has_resumed
    }

    #[inline]
    pub fn on_write(&mut self) {
        // A write while `min_input_len` is set does not count as the reply, since the request body is incomplete.
        if self.exchange == ExchangeState::Requested && self.min_input_len == 0 {
            self.exchange = ExchangeState::Answered;
        }
    }

    /// Only the first call has an effect. After a layer has ended the input, the peer may still be sending. The
    /// socket is read until EOF, since closing with unread bytes would reset the peer before it has read the reply.
    pub fn on_end(&mut self, input_state: InputState) {
        if self.input_state == InputState::Open {
            self.input_state = input_state;
        }
    }

    pub fn has_socket_ended(&self) -> bool {
        self.receiving == RecvStage::Ended
    }

    /// Returns what was left unconsumed.
    pub fn notify_eof(&mut self) -> Option<Box<InputBuffer>> {
        self.input_state = InputState::EofNotified;
        self.input.take()
    }

    pub fn discard(&mut self, pool: &mut BufferPool<InputBuffer>) {
        if let Some(input) = self.input.take() {
            recycle_input(input, pool);
        }
    }

    #[inline]
    pub fn is_steady(&self) -> bool {
        (self.pauses, self.receiving, self.input_state)
            == (PauseReasons::empty(), RecvStage::Started, InputState::Open)
            && !self.has_pending_input()
    }

    /// Starts or stops receiving. With `must_receive`, pauses are ignored.
    #[inline]
    pub fn poll_actions(&mut self, must_receive: bool) -> Actions {
        if matches!(self.receiving, RecvStage::Started | RecvStage::Ended) {
            return Actions::empty();
        }
        let should_receive =
            must_receive || (self.pauses.is_empty() && !self.is_delivering && self.needs_more_input());
        let next = if should_receive { RecvStage::Started } else { RecvStage::Stopped };
        match (std::mem::replace(&mut self.receiving, next), next) {
            (RecvStage::Stopped, RecvStage::Started) => Actions::START_RECV,
            (RecvStage::Overrun, RecvStage::Stopped) => Actions::STOP_RECV,
            _ => Actions::empty(),
        }
    }

    /// Requests `POLL_ERROR` once, when no receive is active to report an error.
    #[inline]
    pub fn poll_for_errors(&mut self) -> Actions {
        let is_recv_stopped = matches!(self.receiving, RecvStage::Stopped | RecvStage::Ended);
        if is_recv_stopped && !std::mem::replace(&mut self.polls_for_errors, true) {
            return Actions::POLL_ERROR;
        }
        Actions::empty()
    }

    pub fn trim(&mut self) {
        if let Some(input) = &mut self.input {
            input.trim();
        }
    }
}

pub(super) fn recycle_input(mut input: Box<InputBuffer>, pool: &mut BufferPool<InputBuffer>) {
    input.bytes.consume(usize::MAX);
    input.search_progress = SearchProgress::default();
    pool.release_any_size(input);
}

/// Moves input of at least `LARGE_INPUT_LEN` bytes into a large pooled buffer, to avoid repeated reallocation.
#[inline]
pub(super) fn promote_to_large_buffer(input: &mut Box<InputBuffer>, pool: &mut BufferPool<InputBuffer>) {
    if input.bytes.len() >= LARGE_INPUT_LEN
        && let Some(mut large) = pool.take_large(input)
    {
        large.bytes.append(input.bytes.as_slice());
        large.search_progress = input.search_progress;
        recycle_input(std::mem::replace(input, large), pool);
    }
}

#[inline]
pub(super) fn recycle_if_empty(
    mut input: Option<Box<InputBuffer>>,
    pool: &mut BufferPool<InputBuffer>,
) -> Option<Box<InputBuffer>> {
    if let Some(empty) = input.take_if(|input| input.bytes.is_empty()) {
        recycle_input(empty, pool);
    }
    input
}
