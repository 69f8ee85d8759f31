//! Writes, their limits, and flushing the send queue.

use std::io::IoSlice;

use arrayvec::ArrayVec;
use bytes::Bytes;

use super::{Connection, MERGE_LIMIT};
use crate::stream::buffers::Buffers;
use crate::stream::lifecycle::ConnPhase;
use crate::stream::message::{SharedMessage, WriteUnit};
use crate::stream::output::OutputBuffer;
use crate::stream::reason::CloseReason;
use crate::stream::recv::InputState;
use crate::stream::send::FinState;
use crate::stream::timeouts::Activity;

impl Connection {
    /// Returns whether a write of `length` bytes is accepted. Aborts the connection if it would exceed
    /// `max_output`.
    #[inline]
    pub fn admit_write(&mut self, length: usize, buffers: &mut Buffers) -> bool {
        self.check_output_limit(length, buffers);
        self.check_memory(length, buffers);
        self.recv.on_write();
        self.accepts_writes()
    }

    #[inline]
    pub(super) fn check_output_limit(&mut self, additional: usize, buffers: &mut Buffers) {
        if self.accepts_writes() && self.limited_send_queue_len(additional) > self.options.max_output {
            self.abort(CloseReason::OutputLimit(self.options.max_output), buffers);
        }
    }

    /// Fast path: appends `data` and returns true if the write needs neither `admit_write` nor `poll_actions`.
    #[inline]
    pub fn try_merge(&mut self, data: &[u8], buffers: &Buffers) -> bool {
        self.layers.is_none() && self.try_merge_encoded(data, buffers)
    }

    /// Like [`try_merge`](Self::try_merge), for a shared message.
    #[inline]
    pub fn try_merge_shared(&mut self, message: &SharedMessage, buffers: &Buffers) -> bool {
        let data = self
            .layers
            .as_ref()
            .map_or(Some(&message.payload()[..]), |layers| layers.cached_wire_bytes(message));
        data.is_some_and(|data| self.try_merge_encoded(data, buffers))
    }

    #[inline]
    fn try_merge_encoded(&mut self, data: &[u8], buffers: &Buffers) -> bool {
        let limit = MERGE_LIMIT.min(self.options.min_pause_threshold()).min(self.options.max_output);
        self.recv.on_write();
        self.send.try_merge(data, limit, buffers)
    }

    /// Appends to the send queue. `push` adds an admitted write, or writes that other threads made before they
    /// could observe a close.
    #[inline]
    pub fn write(&mut self, buffers: &mut Buffers, push: impl FnOnce(&mut OutputBuffer, &mut Vec<Bytes>)) {
        if self.phase < ConnPhase::Lingering && !self.send.has_failed() {
            self.layers
                .as_mut()
                .map_or(self.send.wire_mut(), |layers| layers.top_send_queue())
                .push(buffers, push);
            self.recv.on_write();
            self.check_output_limit(0, buffers);
        }
    }

    /// Ends the message formed by the preceding byte writes, if the top layer preserves message boundaries.
    #[inline]
    pub fn end_message(&mut self, buffers: &mut Buffers) {
        if let Some(layers) = &mut self.layers {
            layers.end_message(buffers);
        }
    }

    /// Encodes an admitted write with a top layer that preserves message boundaries.
    #[inline]
    pub fn write_message(&mut self, data: &[u8], unit: WriteUnit, buffers: &mut Buffers) {
        self.run_layers(buffers, |layers, cx| layers.encode_top((data, unit), cx));
        self.check_output_limit(0, buffers);
    }

    /// Like [`write_message`](Self::write_message), for a shared message.
    pub fn write_shared_message(&mut self, message: &SharedMessage, buffers: &mut Buffers) {
        if self.run_layers(buffers, |layers, cx| layers.try_write_encoded(message, cx)) == Some(true) {
            return self.check_output_limit(0, buffers);
        }
        self.write(buffers, |output, _| {
            output.push_unit(WriteUnit::UntypedMessage, |output| output.push_clone(message.payload()))
        });
    }

    /// Records that a broadcast has grown the send queue from `previous_len`. Broadcasts have their own limit, so
    /// their bytes do not count towards the read pause threshold.
    #[inline]
    pub fn on_broadcast_queued(&mut self, previous_len: usize) {
        let queued_len = self.send_queue_len();
        let threshold = self.options.min_pause_threshold();
        if queued_len > threshold {
            let broadcast_len = &mut self.cold_state_mut().broadcast_len;
            // `broadcast_len` is not tracked up to `threshold`, so all of those bytes are attributed to the broadcast.
            let own_len =
                if previous_len > threshold { previous_len.saturating_sub(*broadcast_len) } else { 0 };
            *broadcast_len = queued_len.saturating_sub(own_len);
        }
    }

    /// Encodes the send queue and then the admitted write `extra`. Call it before
    /// [`poll_transmit`](Self::poll_transmit). Returns the part of `extra` that can be sent without a copy. Pass
    /// whatever the socket does not accept of it to [`queue_unsent`](Self::queue_unsent).
    #[inline]
    pub fn encode<'a>(&mut self, extra: &'a [u8], unit: WriteUnit, buffers: &mut Buffers) -> &'a [u8] {
        if self.has_layers() { self.encode_with_layers((extra, unit), buffers) } else { extra }
    }

    #[inline(never)]
    fn encode_with_layers<'a>(&mut self, extra: (&'a [u8], WriteUnit), buffers: &mut Buffers) -> &'a [u8] {
        let is_closing = self.send.fin() == FinState::Requested && self.may_send_fin();
        // Move the reason out: the layers borrow it, and a layer failure may record another one.
        let recorded =
            self.cold_state.as_mut().filter(|_| is_closing).and_then(|cold_state| cold_state.reason.take());
        let orderly = self.orderly_reason();
        let closing = is_closing.then(|| recorded.as_ref().unwrap_or(&orderly));
        let borrowed = self.run_layers(buffers, |layers, cx| layers.encode(extra, closing, cx));
        if let Some(reason) = recorded.filter(|reason| reason.is_error() || self.reason().is_none()) {
            self.cold_state_mut().reason = Some(reason);
        }
        borrowed.unwrap_or_default()
    }

    #[inline]
    pub fn queue_unsent(&mut self, data: &[u8], buffers: &mut Buffers) {
        if !data.is_empty() && self.phase < ConnPhase::Lingering && !self.send.has_failed() {
            self.send.wire_mut().push(buffers, |output, _| output.push_copy(data));
        }
        self.check_output_limit(0, buffers);
    }

    /// Appends the next bytes to send to `slices`: the send queue, then `extra`. Returns their total length.
    #[inline]
    pub fn poll_transmit<'a, const N: usize>(
        &'a self,
        extra: &'a [u8],
        slices: &mut ArrayVec<IoSlice<'a>, N>,
    ) -> usize {
        if self.has_socket() { self.send.poll_transmit(extra, slices) } else { 0 }
    }

    /// The kernel accepted `sent` of the `offered` bytes, of which up to the last `extra` were not from the send
    /// queue. Returns how many of those `extra` bytes were sent.
    #[inline]
    pub fn on_sent(&mut self, offered: usize, sent: usize, extra: usize, buffers: &mut Buffers) -> usize {
        let advanced = self.send.on_sent(offered, sent, buffers);
        let from_extra = sent - advanced.bytes;
        self.on_flushes_completed(advanced.flushes);
        if sent > 0 {
            if let Some(cold_state) = &mut self.cold_state {
                cold_state.timeouts.on_sent(sent);
                cold_state.transferred_bytes += sent as u64;
            }
            let is_activity = advanced.has_completed_write
                || (extra > 0 && from_extra == extra)
                || self.options.progress_is_activity;
            self.record_activity(
                Activity::PROGRESS | if is_activity { Activity::WRITE } else { Activity::empty() },
            );
        }
        from_extra
    }

    pub fn on_writable(&mut self) {
        self.send.on_writable();
    }

    /// The reactor has removed the connection from the flush queue of `Actions::TRANSMIT`.
    pub fn on_dequeued(&mut self) {
        self.send.on_dequeued();
    }

    /// Called at the end of each flush, even if nothing was sent.
    #[inline]
    pub fn on_flush(&mut self) {
        if self.accepts_writes() {
            return;
        }
        if self.may_send_fin() && self.send_queue_len() == 0 && !self.awaits_close_reply() {
            self.send.on_send_queue_empty();
        }
        if self.may_linger() {
            self.phase = ConnPhase::Lingering;
        }
        self.record_activity(Activity::OTHER);
    }

    #[inline]
    pub(super) fn may_send_fin(&self) -> bool {
        self.is_established() || (self.has_socket() && self.phase == ConnPhase::Closing)
    }

    /// Whether FIN is delayed until the peer replies to a closing handshake.
    #[inline]
    pub(super) fn awaits_close_reply(&self) -> bool {
        self.send.fin() == FinState::Requested
            && self.layers.as_ref().is_some_and(|layers| layers.awaits_close_reply())
    }

    #[inline]
    pub(super) fn may_linger(&self) -> bool {
        let is_done = match self.send.fin() {
            FinState::NotRequested | FinState::Requested => false,
            FinState::Due | FinState::Sent => {
                self.phase == ConnPhase::Closing || self.recv.input_state() == InputState::EofNotified
            }
            FinState::Suppressed => self.phase == ConnPhase::Closing && self.send_queue_len() == 0,
        };
        is_done && self.has_socket() && self.phase < ConnPhase::Lingering
    }

    /// Requests an `ConnEvent::Flushed` for when the kernel has accepted all earlier writes, and FIN if it was
    /// requested.
    pub fn notify_flushed(&mut self) {
        self.is_flushed_event_requested = true;
        if self.accepts_writes() {
            let wire = self.send.wire_mut();
            let is_marked = match &mut self.layers {
                Some(layers) => layers.mark_flush(usize::MAX, wire),
                None => wire.mark_flush(),
            };
            self.on_flushes_completed(usize::from(!is_marked));
        }
    }

    #[inline]
    pub(super) fn on_flushes_completed(&mut self, count: usize) {
        if count > 0 {
            self.cold_state_mut().completed_flushes += count;
        }
    }
}
