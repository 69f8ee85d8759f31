//! A connection's stack of layers, and decoding. Encoding is in `encode`.
//!
//! 1. `stages` is ordered from the socket up. Each stage buffers the undecoded and unencoded bytes of its layer.
//! 2. No data passes through a handshaking layer, in either direction.
//! 3. Decoding stops after a complete message or [`DECODE_AHEAD`] bytes, so a layer that expands its input cannot
//!    outpace the handler.
//! 4. EOF or an error propagates up the stack after the bytes that preceded it.

mod encode;

use std::any::Any;
use std::mem;

use super::buffers::Buffers;
use super::inbound::{DecodeSignals, Inbound};
use super::layer::Layer;
use super::layer_context::{InputEnd, LayerContext};
use super::layer_stage::{DECODE_AHEAD, LayerStage, LayerState};
use super::message::MessageKind;
use super::outbound::{EncodeSource, Outbound};
use super::output::OutputBuffer;
use super::reason::CloseReason;
use super::recv::{InputBuffer, promote_to_large_buffer, recycle_if_empty, recycle_input};
use super::send_queue::SendQueue;
use crate::buffer::Reusable;
use crate::panic::discard;

#[derive(Default)]
pub(super) struct Layers {
    stages: Vec<LayerStage>,
    /// The number of stages that decode input. Those above were added during the current upgrade.
    decoding_count: usize,
    /// The decoded part of the top layer's next message.
    message: Option<Box<InputBuffer>>,
    /// The kind of `message`, once it is complete.
    complete_message_kind: Option<MessageKind>,
    /// The index of the stage that the end of input has propagated to, and that end.
    input_end: Option<(usize, InputEnd)>,
    /// Nothing more is decoded.
    has_ended: bool,
    /// FIN does not wait for a closing handshake.
    skips_close_reply: bool,
}

/// A layer that has been detached from its stack.
pub(crate) struct DetachedLayer {
    layer: Box<dyn Layer>,
    index: usize,
}

impl DetachedLayer {
    /// Runs `action` with the layer, which writes to `output`.
    pub fn call<L: Layer, T>(
        &mut self,
        output: &mut OutputBuffer,
        action: impl FnOnce(&mut L, &mut Outbound<'_>) -> T,
    ) -> T {
        let layer =
            (&mut *self.layer as &mut dyn Any).downcast_mut().expect("the layer was selected by its type");
        action(layer, &mut Outbound::new(output, EncodeSource::Other))
    }
}

impl Drop for Layers {
    fn drop(&mut self) {
        self.stages.drain(..).for_each(discard);
    }
}

/// Returns the stage at `index`, the send queue below it, and the stage above it.
fn split_at_stage<'a>(
    stages: &'a mut [LayerStage],
    index: usize,
    wire: &'a mut SendQueue,
) -> (&'a mut LayerStage, &'a mut SendQueue, Option<&'a mut LayerStage>) {
    let (lower, rest) = stages.split_at_mut(index);
    let (stage, upper) = rest.split_first_mut().expect("index is less than stages.len()");
    (stage, lower.last_mut().map_or(wire, |below| &mut below.unencoded), upper.first_mut())
}

/// Queries.
impl Layers {
    pub fn is_empty(&self) -> bool {
        self.stages.is_empty()
    }

    pub fn is_handshaking(&self) -> bool {
        self.established_count() < self.stages.len()
    }

    /// Whether every layer is open, and between frames.
    #[inline]
    pub fn is_steady(&self) -> bool {
        self.stages.iter().all(|stage| stage.state == LayerState::Open && !stage.unencoded.has_files())
            && !self.has_partial_input()
    }

    /// The number of stages, from the bottom, that have completed their handshakes.
    #[inline]
    fn established_count(&self) -> usize {
        self.stages.iter().take_while(|stage| stage.state >= LayerState::Established).count()
    }

    #[inline]
    pub fn has_pending_open(&self) -> bool {
        self.stages
            .iter()
            .find(|stage| stage.state != LayerState::Open)
            .is_some_and(|stage| stage.state == LayerState::Established)
    }

    #[inline]
    pub fn keeps_messages(&self) -> bool {
        self.stages.last().is_some_and(|top| top.keeps_messages)
    }

    pub fn has_closing_handshake(&self) -> bool {
        self.stages.iter().any(|stage| stage.has_closing_handshake)
    }

    /// Whether a layer has written its close message, and the peer has not replied.
    #[inline]
    pub fn awaits_close_reply(&self) -> bool {
        self.stages.iter().any(|stage| stage.is_closed && stage.has_closing_handshake)
            && !(self.has_ended || self.skips_close_reply)
    }

    pub fn skip_close_reply(&mut self) {
        self.skips_close_reply = true;
    }

    #[inline]
    pub fn has_message(&self) -> bool {
        self.complete_message_kind.is_some()
    }

    /// Whether buffered input or an end of input remains to be decoded.
    #[inline]
    pub fn has_undecoded_input(&self) -> bool {
        self.input_end.is_some() || self.next_to_decode().is_some()
    }

    /// The index of the topmost stage with decodable input. Decoding upper stages first minimizes intermediate
    /// buffering.
    #[inline]
    fn next_to_decode(&self) -> Option<usize> {
        let reachable = self.stages.len().min(self.established_count() + 1);
        self.stages[..reachable].iter().rposition(|stage| stage.has_decodable_input)
    }

    /// Whether the peer has begun a frame or a message, and has to send the rest.
    #[inline]
    pub fn has_partial_input(&self) -> bool {
        !self.has_ended
            && (self.message.is_some()
                || self.stages.iter().any(|stage| stage.has_partial_input || stage.undecoded.is_some()))
    }

    fn inputs(&self) -> impl Iterator<Item = &InputBuffer> {
        self.stages.iter().filter_map(|stage| stage.undecoded.as_deref()).chain(self.message.as_deref())
    }

    /// The memory of the input that the stack and its layers hold.
    pub fn charged_input_bytes(&self) -> usize {
        let in_layers = self.stages.iter().map(|stage| stage.charge.bytes());
        self.inputs().map(|input| input.bytes.charged_bytes()).chain(in_layers).sum()
    }

    #[inline]
    pub fn holds_input(&self) -> bool {
        self.message.is_some()
            || self.stages.iter().any(|stage| stage.undecoded.is_some() || stage.charge.bytes() > 0)
    }
}

/// Adding, detaching and removing layers.
impl Layers {
    pub fn push(&mut self, layer: Box<dyn Layer>) {
        self.stages.reserve_exact(1);
        self.stages.push(LayerStage::new(layer));
    }

    /// Starts the layers that have waited for a socket.
    pub fn start(&mut self, cx: &mut LayerContext<'_>) {
        self.advance_states(self.stages.len(), (LayerState::New, LayerState::Handshaking), cx, Layer::start);
    }

    pub fn open(&mut self, cx: &mut LayerContext<'_>) {
        self.advance_states(
            self.established_count(),
            (LayerState::Established, LayerState::Open),
            cx,
            Layer::on_open,
        );
    }

    fn advance_states(
        &mut self,
        count: usize,
        (from, to): (LayerState, LayerState),
        cx: &mut LayerContext<'_>,
        callback: fn(&mut dyn Layer, &mut Outbound<'_>),
    ) {
        for index in 0..count {
            if self.stages[index].state == from {
                self.stages[index].state = to;
                self.call(index, cx, callback);
            }
        }
    }

    /// Detaches the topmost layer of type `L`, after it has encoded its send queue.
    pub fn detach<L: Layer>(&mut self, cx: &mut LayerContext<'_>) -> Option<DetachedLayer> {
        let is_match =
            |stage: &LayerStage| stage.layer.as_deref().is_some_and(|layer| (layer as &dyn Any).is::<L>());
        let index = self.stages.iter().rposition(is_match)?;
        self.end_message(cx.buffers);
        self.encode_down_to(index, cx);
        Some(DetachedLayer { layer: self.stages[index].layer.take()?, index })
    }

    /// Reattaches a layer and queues its `output`. `None` means that it panicked.
    pub fn reattach(
        &mut self,
        detached: DetachedLayer,
        output: Option<Box<OutputBuffer>>,
        cx: &mut LayerContext<'_>,
    ) {
        let DetachedLayer { layer, index } = detached;
        let (stage, below, _) = split_at_stage(&mut self.stages, index, cx.wire);
        stage.layer = Some(layer);
        // The call may have enabled the layer to decode its buffered input.
        stage.has_decodable_input = stage.undecoded.is_some();
        let Some(mut output) = output else { return self.fail(index, CloseReason::Panic, cx) };
        if !stage.is_closed {
            below.push(cx.buffers, |below, _| below.append(&mut output));
        }
        // An empty call refreshes the stage's cached layer state.
        self.call(index, cx, |_, _| ());
    }

    fn call<T>(
        &mut self,
        index: usize,
        cx: &mut LayerContext<'_>,
        call: impl FnOnce(&mut dyn Layer, &mut Outbound<'_>) -> T,
    ) -> Option<T> {
        let (stage, below, _) = split_at_stage(&mut self.stages, index, cx.wire);
        match stage.call(below, cx.buffers, EncodeSource::Other, |layer, outbound| Ok(call(layer, outbound)))
        {
            Ok((value, _)) => Some(value),
            Err(reason) => {
                self.fail(index, reason, cx);
                None
            }
        }
    }

    /// Closes the failed layer at `index` and all layers above it.
    fn fail(&mut self, index: usize, reason: CloseReason, cx: &mut LayerContext<'_>) {
        cx.report.dropped += self.close_from(index, cx.buffers);
        cx.report.failure.get_or_insert(reason);
        self.abandon_input(cx);
    }

    fn abandon_input(&mut self, cx: &mut LayerContext<'_>) {
        cx.report.input_end = self.take_input_end().map(|_| InputEnd::Aborted).or(cx.report.input_end.take());
        self.discard_input(cx.buffers);
    }

    fn remove(&mut self, index: usize, cx: &mut LayerContext<'_>) {
        let (stage, below, _) = split_at_stage(&mut self.stages, index, cx.wire);
        stage.unencoded.remove_message_markers(cx.buffers);
        below.append(&mut stage.unencoded, cx.buffers);
        discard(self.stages.remove(index));
        self.decoding_count -= 1;
    }

    pub fn trim(&mut self) {
        for stage in &mut self.stages {
            stage.unencoded.trim();
            if let Some(input) = &mut stage.undecoded {
                input.trim();
            }
        }
        if let Some(message) = &mut self.message {
            message.trim();
        }
    }
}

/// Decoding.
impl Layers {
    /// Moves the unconsumed input, and EOF if it has arrived, to the first newly added layer.
    pub fn take_over_input(&mut self, cx: &mut LayerContext<'_>) {
        let first_new = mem::replace(&mut self.decoding_count, self.stages.len());
        let Some(stage) = self.stages.get_mut(first_new) else { return };
        let (input, has_eof) = cx.recv.take_input_for_upgrade();
        stage.undecoded = input;
        if let Some(message) = self.message.take() {
            stage.buffer_input(message.bytes.as_slice(), cx.buffers);
            recycle_input(message, &mut cx.buffers.inputs);
        }
        stage.has_decodable_input = stage.undecoded.is_some();
        self.complete_message_kind = None;
        if has_eof {
            self.input_end = Some((first_new, InputEnd::Eof));
            self.has_ended = false;
        }
    }

    /// Records the end of the socket's input. Returns false if a layer had already ended the input.
    pub fn end_input(&mut self, input_end: InputEnd) -> bool {
        if !self.has_ended {
            self.input_end.get_or_insert((0, input_end));
        }
        !self.has_ended
    }

    /// Removes and returns the end of input that has not propagated to the top.
    pub fn take_input_end(&mut self) -> Option<InputEnd> {
        self.input_end.take().map(|(_, input_end)| input_end)
    }

    pub fn discard_input(&mut self, buffers: &mut Buffers) {
        self.stop_decoding(self.stages.len(), buffers);
        self.discard_message(buffers);
        self.input_end = None;
        self.has_ended = true;
    }

    pub fn discard_message(&mut self, buffers: &mut Buffers) {
        self.complete_message_kind = None;
        if let Some(message) = self.message.take() {
            recycle_input(message, &mut buffers.inputs);
        }
    }

    /// Drops the input of the `count` lowest stages.
    fn stop_decoding(&mut self, count: usize, buffers: &mut Buffers) {
        for stage in &mut self.stages[..count] {
            stage.has_decodable_input = false;
            if let Some(input) = stage.undecoded.take() {
                recycle_input(input, &mut buffers.inputs);
            }
        }
    }

    #[inline]
    pub fn take_message(&mut self, buffers: &mut Buffers) -> Option<(MessageKind, Box<InputBuffer>)> {
        Some((
            self.complete_message_kind.take()?,
            self.message.take().unwrap_or_else(|| buffers.inputs.take()),
        ))
    }

    /// Decodes `wire`, which comes from the socket, within the limits of invariant 3. The remainder is buffered.
    pub fn decode(&mut self, mut wire: &[u8], cx: &mut LayerContext<'_>) {
        if !wire.is_empty() && (self.has_ended || self.input_end.is_some()) {
            return;
        }
        let has_undecoded_input = self.has_undecoded_input();
        let limit = cx.recv.buffered_len() + DECODE_AHEAD;
        if !wire.is_empty()
            && let Some(bottom) = self.stages.first_mut()
        {
            bottom.has_decodable_input = true;
            if has_undecoded_input || bottom.undecoded.is_some() {
                bottom.buffer_input(mem::take(&mut wire), cx.buffers);
            }
        }
        while !self.has_message() && !self.has_pending_open() && cx.recv.buffered_len() < limit {
            match self.next_to_decode() {
                Some(0) => self.decode_stage(0, &mut wire, cx),
                Some(index) => self.decode_stage(index, &mut &[][..], cx),
                None if self.input_end.is_some() => self.propagate_input_end(cx),
                None => break,
            }
        }
        if self.input_end.is_none()
            && !self.has_ended
            && let Some(bottom) = self.stages.first_mut()
        {
            bottom.buffer_input(wire, cx.buffers);
        }
    }

    /// Runs the layer at `index` on its stage's buffered input, or on `borrowed` if there is none.
    fn decode_stage(&mut self, index: usize, borrowed: &mut &[u8], cx: &mut LayerContext<'_>) {
        let (stage, below, mut above) = split_at_stage(&mut self.stages, index, cx.wire);
        let is_message = above.is_none() && stage.keeps_messages;
        let sink = match &mut above {
            Some(above) => above.undecoded.take(),
            None if is_message => self.message.take(),
            None => cx.recv.take_input(),
        };
        let mut sink = sink.unwrap_or_else(|| cx.buffers.inputs.take());
        promote_to_large_buffer(&mut sink, &mut cx.buffers.inputs);
        let previous_len = sink.bytes.len();
        let mut inbound = Inbound::new(&mut sink.bytes, cx.max_input);
        let mut outcome = stage.decode(borrowed, &mut inbound, below, cx.buffers);
        let DecodeSignals { mut message, has_ended, is_removed, addresses } = inbound.signals;
        let length = sink.bytes.len();
        if is_message && length > cx.max_input {
            message = None;
            outcome = outcome.and(Err(CloseReason::InputLimit(cx.max_input)));
        }
        let sink = recycle_if_empty(Some(sink), &mut cx.buffers.inputs);
        match above {
            Some(above) => {
                above.undecoded = sink;
                above.has_decodable_input |= length > previous_len;
            }
            None if is_message && !is_removed => {
                self.message = sink;
                self.complete_message_kind = message;
            }
            None => cx.recv.put_input(sink, length > previous_len),
        }
        cx.report.addresses = addresses.or(cx.report.addresses);
        match outcome {
            Err(CloseReason::Panic) => self.fail(index, CloseReason::Panic, cx),
            Err(reason) => self.end_input_after(index, InputEnd::Failed(reason), cx),
            Ok(()) if has_ended => self.end_input_after(index, InputEnd::Eof, cx),
            Ok(()) if is_removed => self.remove(index, cx),
            Ok(()) => {}
        }
    }

    /// Records that the layer at `index` has ended its decoded stream. That overrides an end which has not reached
    /// it yet.
    fn end_input_after(&mut self, index: usize, input_end: InputEnd, cx: &mut LayerContext<'_>) {
        self.stop_decoding(index + 1, cx.buffers);
        self.input_end = Some((index + 1, input_end));
        if self.stages[index].state == LayerState::Handshaking
            && let Some((_, input_end @ InputEnd::Eof)) = &mut self.input_end
        {
            *input_end = InputEnd::Failed(handshake_eof_error());
        }
    }

    /// Propagates the end of input to the next layer, or from the top layer to the connection. No input may precede
    /// it.
    fn propagate_input_end(&mut self, cx: &mut LayerContext<'_>) {
        let Some((index, input_end)) = self.input_end.take() else { return };
        match input_end {
            InputEnd::Eof if index < self.stages.len() => {
                let (stage, below, _) = split_at_stage(&mut self.stages, index, cx.wire);
                let input_end =
                    match stage.call(below, cx.buffers, EncodeSource::Other, |layer, _| layer.on_eof()) {
                        Err(CloseReason::Panic) => return self.fail(index, CloseReason::Panic, cx),
                        Ok(_) | Err(CloseReason::Truncated) if stage.state == LayerState::Handshaking => {
                            InputEnd::Eof
                        }
                        Ok(_) if !stage.has_partial_input && stage.undecoded.is_none() => InputEnd::Eof,
                        Ok(_) => InputEnd::Failed(CloseReason::Truncated),
                        Err(reason) => InputEnd::Failed(reason),
                    };
                self.end_input_after(index, input_end, cx);
            }
            input_end => {
                let is_truncated = matches!(input_end, InputEnd::Eof) && self.message.is_some();
                cx.report.input_end =
                    Some(if is_truncated { InputEnd::Failed(CloseReason::Truncated) } else { input_end });
                cx.report.dropped += self.close_from(self.established_count(), cx.buffers);
                self.discard_input(cx.buffers);
            }
        }
    }
}

fn handshake_eof_error() -> CloseReason {
    CloseReason::Protocol("peer sent EOF during the handshake".into())
}
