//! One layer in a stack, with its input buffer and send queue. All calls into a layer are made here.

use std::any::Any;
use std::mem;

use super::buffers::Buffers;
use super::inbound::Inbound;
use super::layer::{Layer, LayerError};
use super::message::{EncodingKey, Message, WriteUnit};
use super::outbound::{EncodeSource, Outbound};
use super::reason::CloseReason;
use super::recv::{InputBuffer, recycle_if_empty};
use super::send_queue::SendQueue;
use crate::memory::MemoryReservation;
use crate::panic::catch_and_log_panic;

/// The decoded length at which decoding stops. It exceeds the size of one read, so a layer that does not expand its
/// input decodes each read completely.
pub(super) const DECODE_AHEAD: usize = 256 * 1024;
/// A layer may leave this much unconsumed even if `max_input`, which is chosen for the handler, is lower. It fits a
/// frame with a 16-bit length, and its header.
const MIN_INPUT_LIMIT: usize = 65 * 1024;
/// A layer stops encoding when the send queue below it reaches this length.
pub(super) const ENCODE_AHEAD: usize = 192 * 1024;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum LayerState {
    /// It has no socket yet.
    New,
    Handshaking,
    /// `Layer::on_open` is pending.
    Established,
    Open,
}

pub(super) struct LayerStage {
    /// `None` while it is detached for `Conn::with_layer`.
    pub layer: Option<Box<dyn Layer>>,
    pub undecoded: Option<Box<InputBuffer>>,
    pub unencoded: SendQueue,
    pub state: LayerState,
    /// `undecoded` has changed since the layer last consumed nothing of it.
    pub has_decodable_input: bool,
    /// The layer's further output is discarded.
    pub is_closed: bool,
    // Cached results of the layer's methods, since calling them runs user code.
    pub keeps_messages: bool,
    pub has_partial_input: bool,
    pub has_closing_handshake: bool,
    pub charge: MemoryReservation,
    encoding_key: Option<u32>,
}

impl LayerStage {
    pub fn new(layer: Box<dyn Layer>) -> Self {
        Self {
            keeps_messages: catch_and_log_panic("a layer", || layer.keeps_messages()) == Some(true),
            layer: Some(layer),
            undecoded: None,
            unencoded: SendQueue::default(),
            state: LayerState::New,
            has_decodable_input: false,
            is_closed: false,
            has_partial_input: false,
            has_closing_handshake: false,
            charge: MemoryReservation::default(),
            encoding_key: None,
        }
    }

    /// Runs `call` on the layer, which writes to `below`. Also returns the uncopied slice of `source` that it wrote
    /// last.
    #[inline]
    pub fn call<'a, T>(
        &mut self,
        below: &mut SendQueue,
        buffers: &mut Buffers,
        source: EncodeSource<'a>,
        call: impl FnOnce(&mut dyn Layer, &mut Outbound<'_>) -> Result<T, LayerError>,
    ) -> Result<(T, &'a [u8]), CloseReason> {
        let layer = self.layer.as_deref_mut().expect("a detached layer is never called");
        let mut discarded = SendQueue::default();
        let outcome = if self.is_closed { &mut discarded } else { below }.push(buffers, |output, _| {
            catch_and_log_panic("a layer", || {
                let mut outbound = Outbound::new(output, source);
                let value = call(layer, &mut outbound)?;
                self.has_partial_input = layer.has_partial_input();
                self.has_closing_handshake = layer.has_closing_handshake();
                self.charge.set(layer.buffered_bytes());
                self.encoding_key = layer.encoding_key();
                if self.state == LayerState::Handshaking && !layer.is_handshaking() {
                    self.state = LayerState::Established;
                }
                Ok((value, source.borrowed_slice(outbound.into_borrowed_range())))
            })
        });
        discarded.clear(buffers);
        outcome.map_or(Err(CloseReason::Panic), |outcome| outcome.map_err(CloseReason::from_error))
    }

    pub fn buffer_input(&mut self, data: &[u8], buffers: &mut Buffers) {
        if !data.is_empty() {
            self.undecoded.get_or_insert_with(|| buffers.inputs.take()).bytes.append(data);
        }
    }

    /// Decodes from `undecoded`, or from `borrowed` if that is empty. Advances the source past the consumed bytes.
    #[inline]
    pub fn decode(
        &mut self,
        borrowed: &mut &[u8],
        inbound: &mut Inbound<'_>,
        below: &mut SendQueue,
        buffers: &mut Buffers,
    ) -> Result<(), CloseReason> {
        let mut buffered = self.undecoded.take();
        let data = buffered.as_ref().map_or(*borrowed, |buffered| buffered.bytes.as_slice());
        let mut rest = data;
        let previous_len = inbound.len();
        let is_handshaking = self.state == LayerState::Handshaking;
        let call_result = self.call(below, buffers, EncodeSource::Other, |layer, outbound| {
            match decode_frames(layer, is_handshaking, &mut rest, inbound, outbound) {
                // If the layer produced input before the error, its handshake completed, so let `call` update its
                // state.
                Err(error) if inbound.len() > previous_len => Ok(Err(CloseReason::from_error(error))),
                outcome => outcome.map(Ok),
            }
        });
        let outcome = call_result.and_then(|(outcome, _)| outcome);
        inbound.signals.is_removed &= outcome.is_ok() && !inbound.signals.has_ended;
        if inbound.signals.is_removed {
            inbound.write(mem::take(&mut rest));
        }
        let consumed = data.len() - rest.len();
        let remaining_len = rest.len();
        match &mut buffered {
            Some(buffered) => buffered.bytes.consume(consumed),
            None => *borrowed = &borrowed[consumed..],
        }
        self.undecoded = recycle_if_empty(buffered, &mut buffers.inputs);
        let needs_more_input = outcome?;
        self.has_decodable_input = remaining_len > 0 && !needs_more_input;
        let limit = inbound.max_input().max(MIN_INPUT_LIMIT);
        if (needs_more_input && remaining_len > limit)
            || (self.state == LayerState::Handshaking && inbound.len() > limit)
        {
            return Err(CloseReason::InputLimit(inbound.max_input()));
        }
        Ok(())
    }

    /// Returns the uncopied slice of `source` that the layer wrote last.
    #[inline]
    pub fn encode<'a>(
        &mut self,
        (data, unit): (&[u8], WriteUnit),
        source: EncodeSource<'a>,
        below: &mut SendQueue,
        buffers: &mut Buffers,
    ) -> Result<&'a [u8], CloseReason> {
        let (_, borrowed) = self.call(below, buffers, source, |layer, outbound| match unit {
            WriteUnit::Message(kind) => layer.encode_message(Message::new(kind, data), outbound),
            WriteUnit::Stream | WriteUnit::UntypedMessage => layer.encode(data, outbound),
        })?;
        Ok(borrowed)
    }

    /// The key with which it would encode a shared message, if it is open and its send queue is empty.
    #[inline]
    pub fn next_encoding_key(&self) -> Option<EncodingKey> {
        let is_next = self.state == LayerState::Open && !self.is_closed && self.unencoded.is_empty();
        let key = self.encoding_key.filter(|_| is_next && self.keeps_messages)?;
        Some(((self.layer.as_deref()? as &dyn Any).type_id(), key))
    }

    /// The maximum number of bytes to encode in one call. Writes are not split for a layer that preserves message
    /// boundaries.
    #[inline]
    pub fn encode_capacity(&self, below: &SendQueue) -> usize {
        match ENCODE_AHEAD.saturating_sub(below.len()) {
            1.. if self.keeps_messages => usize::MAX,
            capacity => capacity,
        }
    }
}

/// Calls `decode` until a signal, the end of the handshake or `DECODE_AHEAD`. Returns whether `layer` needs more
/// input.
#[inline]
fn decode_frames(
    layer: &mut dyn Layer,
    is_handshaking: bool,
    rest: &mut &[u8],
    inbound: &mut Inbound<'_>,
    outbound: &mut Outbound<'_>,
) -> Result<bool, LayerError> {
    let limit = inbound.len() + DECODE_AHEAD;
    while !rest.is_empty() && inbound.len() < limit {
        let consumed = layer.decode(rest, inbound, outbound)?;
        assert!(
            consumed <= rest.len(),
            "Layer::decode returned {consumed}, but data.len() is {}",
            rest.len()
        );
        *rest = &rest[consumed..];
        if inbound.signals.stops_decoding() || (is_handshaking && !layer.is_handshaking()) {
            break;
        }
        if consumed == 0 {
            return Ok(true);
        }
    }
    Ok(false)
}
