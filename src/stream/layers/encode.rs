//! Encoding through a connection's layers.
//!
//! Writes are queued unencoded, and encoded as the socket accepts bytes. So a shared payload stays shared while its
//! subscribers are slow, and the water marks have the same meaning as without layers.

use std::iter;

use bytes::Bytes;

use super::{Layers, split_at_stage};
use crate::stream::buffers::Buffers;
use crate::stream::layer_context::LayerContext;
use crate::stream::layer_stage::{ENCODE_AHEAD, LayerStage};
use crate::stream::message::{SharedMessage, WriteUnit};
use crate::stream::outbound::EncodeSource;
use crate::stream::output::OutputBuffer;
use crate::stream::reason::CloseReason;
use crate::stream::recv::recycle_input;
use crate::stream::send_queue::SendQueue;

impl Layers {
    /// The send queue of the top layer, which receives the handler's writes.
    #[inline]
    pub fn top_send_queue(&mut self) -> &mut SendQueue {
        &mut self.stages.last_mut().expect("the layer stack is never empty").unencoded
    }

    #[inline]
    pub fn unencoded_len(&self) -> usize {
        self.stages.iter().map(|stage| stage.unencoded.len()).sum()
    }

    /// Whether byte writes have started a message, which the next flush ends.
    #[inline]
    pub fn has_open_message(&self) -> bool {
        self.stages.last().is_some_and(|top| {
            top.keeps_messages && top.unencoded.output().is_some_and(OutputBuffer::has_unmarked_end)
        })
    }

    #[inline]
    pub fn end_message(&mut self, buffers: &mut Buffers) {
        if self.has_open_message() {
            self.top_send_queue().push(buffers, |output, _| output.mark_boundary());
        }
    }

    /// The send queue of each layer, from the socket up.
    #[inline]
    pub fn send_queues(&self) -> impl Iterator<Item = &SendQueue> {
        self.stages.iter().map(|stage| &stage.unencoded)
    }

    pub fn send_queues_mut(&mut self) -> impl Iterator<Item = &mut SendQueue> {
        self.stages.iter_mut().map(|stage| &mut stage.unencoded)
    }

    /// The number of bytes that the handler has written and the top layer has not encoded.
    pub fn top_unencoded_len(&self) -> usize {
        self.stages.last().map_or(0, |top| top.unencoded.len())
    }

    /// The length to compare with `max_output`. Encoded bytes count only beyond `2 * ENCODE_AHEAD` per queue, which
    /// a layer's own replies can exceed.
    pub fn limited_send_queue_len(&self, wire: &SendQueue, additional: usize) -> usize {
        let Some((top, lower)) = self.stages.split_last() else { return 0 };
        let encoded = lower.iter().map(|stage| &stage.unencoded).chain(iter::once(wire));
        let excess = |send_queue: &SendQueue| send_queue.limited_len(0).saturating_sub(2 * ENCODE_AHEAD);
        top.unencoded.limited_len(additional) + encoded.map(excess).sum::<usize>()
    }

    /// Whether [`encode`](Self::encode) has work to do if the queues below have capacity.
    #[inline]
    pub fn can_encode(&self) -> bool {
        let established_count = self.established_count();
        let mut stages = self.stages.iter().enumerate();
        stages.any(|(index, stage)| {
            !stage.unencoded.is_empty() && (index < established_count || stage.is_closed)
        })
    }

    pub fn charge_shared(&mut self) {
        self.stages.iter_mut().for_each(|stage| stage.unencoded.charge_shared());
    }

    /// Adds a flush marker to the topmost non-empty queue among the `count` lowest layers and `wire`. Returns false
    /// if all are empty.
    pub fn mark_flush(&mut self, count: usize, wire: &mut SendQueue) -> bool {
        self.stages.iter_mut().take(count).rev().any(|stage| stage.unencoded.mark_flush())
            || wire.mark_flush()
    }

    /// Closes the layers from `index` up for writing, and returns the number of bytes dropped.
    pub fn close_from(&mut self, index: usize, buffers: &mut Buffers) -> usize {
        let close = |stage: &mut LayerStage| {
            stage.is_closed = true;
            stage.unencoded.clear(buffers)
        };
        self.stages[index..].iter_mut().map(close).sum()
    }

    /// Encodes the send queues and then `extra`, up to `ENCODE_AHEAD`, and queues the remainder. Returns the
    /// uncopied bytes of `extra` that are to be sent after `cx.wire`.
    ///
    /// If `closing` is set, each layer whose send queue is empty is closed with that reason.
    pub fn encode<'a>(
        &mut self,
        mut extra: (&'a [u8], WriteUnit),
        mut closing: Option<&CloseReason>,
        cx: &mut LayerContext<'_>,
    ) -> &'a [u8] {
        for index in (0..self.stages.len()).rev() {
            extra = (self.encode_stage(index, extra, cx), WriteUnit::Stream);
            let stage = &self.stages[index];
            let is_done = stage.unencoded.is_empty() && stage.layer.is_some();
            closing = closing.filter(|_| is_done && cx.report.failure.is_none());
            if let Some(reason) = closing
                && !stage.is_closed
            {
                if index < self.established_count() {
                    self.call(index, cx, |layer, outbound| layer.close(reason, outbound));
                } else {
                    // No queued write depends on the remaining handshakes, so abort them.
                    cx.report.dropped += self.close_from(self.established_count(), cx.buffers);
                    self.abandon_input(cx);
                }
                self.stages[index].is_closed = true;
            }
            // The layers below stay open until the closing handshake completes.
            closing =
                closing.filter(|_| !(self.stages[index].has_closing_handshake && self.awaits_close_reply()));
        }
        extra.0
    }

    /// Encodes the send queues of the layers from `index` up.
    pub fn encode_down_to(&mut self, index: usize, cx: &mut LayerContext<'_>) {
        for index in (index..self.stages.len()).rev() {
            self.encode_stage(index, (&[], WriteUnit::Stream), cx);
        }
    }

    /// Encodes the top layer's send queue and then `extra` with that layer only, which avoids a copy of a short
    /// message.
    #[inline]
    pub fn encode_top(&mut self, extra: (&[u8], WriteUnit), cx: &mut LayerContext<'_>) {
        let index = self.stages.len() - 1;
        let borrowed = self.encode_stage(index, extra, cx);
        if !borrowed.is_empty() {
            let (_, below, _) = split_at_stage(&mut self.stages, index, cx.wire);
            below.push(cx.buffers, |output, _| output.push_copy(borrowed));
        }
    }

    /// Returns the bytes of `extra` that the layer forwarded without a copy.
    #[inline]
    fn encode_stage<'a>(
        &mut self,
        index: usize,
        extra: (&'a [u8], WriteUnit),
        cx: &mut LayerContext<'_>,
    ) -> &'a [u8] {
        let stage = &self.stages[index];
        let may_encode = index < self.established_count() && !stage.is_closed && stage.layer.is_some();
        if may_encode && !self.stages[index].unencoded.is_empty() {
            self.encode_send_queue(index, cx);
        }
        let (stage, below, _) = split_at_stage(&mut self.stages, index, cx.wire);
        let (mut data, unit) = extra;
        let mut outcome = Ok(&[][..]);
        let mut has_remainder = !data.is_empty() || unit != WriteUnit::Stream;
        let capacity = stage.encode_capacity(below);
        if has_remainder && may_encode && !stage.is_closed && stage.unencoded.is_empty() && capacity > 0 {
            let front;
            (front, data) = data.split_at(data.len().min(capacity));
            outcome = stage.encode((front, unit), EncodeSource::Borrowed(front), below, cx.buffers);
            has_remainder = !data.is_empty();
        }
        if has_remainder {
            stage
                .unencoded
                .push(cx.buffers, |output, _| output.push_unit(unit, |output| output.push_copy(data)));
        }
        if stage.is_closed {
            cx.report.dropped += stage.unencoded.clear(cx.buffers);
        }
        outcome.unwrap_or_else(|reason| {
            self.fail(index, reason, cx);
            &[]
        })
    }

    fn encode_send_queue(&mut self, index: usize, cx: &mut LayerContext<'_>) {
        let keeps_messages = index + 1 == self.stages.len() && self.keeps_messages();
        loop {
            let (stage, below, _) = split_at_stage(&mut self.stages, index, cx.wire);
            let capacity = stage.encode_capacity(below);
            let mut send_queue = std::mem::take(&mut stage.unencoded);
            let is_ready = |output: &&OutputBuffer| {
                capacity > 0 && output.front_file().is_none() && (!keeps_messages || output.has_markers())
            };
            let Some(output) = send_queue.output().filter(is_ready) else {
                stage.unencoded = send_queue;
                return;
            };
            let mut scratch = None;
            let front = output
                .front(capacity, keeps_messages, || &mut scratch.insert(cx.buffers.inputs.take()).bytes);
            let length = front.bytes.len();
            let unit = front.unit;
            let source = front.shared.map_or(EncodeSource::Other, EncodeSource::Shared);
            let outcome = stage.encode((front.bytes, unit), source, below, cx.buffers).map(drop);
            if let Some(scratch) = scratch {
                recycle_input(scratch, &mut cx.buffers.inputs);
            }
            if let Err(reason) = outcome {
                stage.unencoded = send_queue;
                return self.fail(index, reason, cx);
            }
            let flushes = send_queue.advance(length, unit != WriteUnit::Stream, cx.buffers).flushes;
            stage.unencoded = send_queue;
            cx.report.flushes += (0..flushes).filter(|_| !self.mark_flush(index, cx.wire)).count();
        }
    }

    /// The wire encoding of `message`, if it is cached and valid for this stack.
    #[inline]
    pub fn cached_wire_bytes<'a>(&self, message: &'a SharedMessage) -> Option<&'a [u8]> {
        let [only] = &self.stages[..] else { return None };
        message.get_contiguous_encoding(only.next_encoding_key()?)
    }

    /// Queues the cached encoding of `message`, which the top layer creates if there is none. Returns false if this
    /// connection must encode the message separately.
    pub fn try_write_encoded(&mut self, message: &SharedMessage, cx: &mut LayerContext<'_>) -> bool {
        let index = self.stages.len() - 1;
        let (stage, below, _) = split_at_stage(&mut self.stages, index, cx.wire);
        let Some(key) = stage.next_encoding_key().filter(|_| stage.encode_capacity(below) > 0) else {
            return false;
        };
        let encode = || {
            let mut encoded = SendQueue::default();
            let payload = message.payload();
            let outcome = stage.encode(
                (payload, WriteUnit::UntypedMessage),
                EncodeSource::Shared(payload),
                &mut encoded,
                cx.buffers,
            );
            let chunks = encoded.output().map_or_else(Vec::new, OutputBuffer::to_shared);
            encoded.clear(cx.buffers);
            outcome.is_ok().then_some(chunks)
        };
        let Some(chunks): Option<&[Bytes]> = message.get_or_encode(key, encode) else { return false };
        below.push(cx.buffers, |output, _| chunks.iter().for_each(|chunk| output.push_clone(chunk)));
        true
    }
}
