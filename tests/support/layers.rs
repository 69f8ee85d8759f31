//! Layers as a user would write them.

use ringloop::{CloseReason, Inbound, Layer, LayerError, Message, MessageKind, Outbound};

/// A compressor: each run of equal bytes is its length in four bytes, and then the byte.
pub struct RunLengthLayer;

impl Layer for RunLengthLayer {
    fn decode(
        &mut self,
        data: &[u8],
        inbound: &mut Inbound<'_>,
        _: &mut Outbound<'_>,
    ) -> Result<usize, LayerError> {
        let [a, b, c, d, byte, ..] = *data else { return Ok(0) };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        if length > inbound.max_input() {
            return Err(CloseReason::FrameLimit(inbound.max_input()).into());
        }
        inbound.write(&vec![byte; length]);
        Ok(5)
    }

    fn encode(&mut self, data: &[u8], outbound: &mut Outbound<'_>) -> Result<(), LayerError> {
        data.chunk_by(u8::eq).for_each(|run| outbound.write(&Self::run(run.len(), run[0])));
        Ok(())
    }
}

impl RunLengthLayer {
    pub fn run(length: usize, byte: u8) -> Vec<u8> {
        [&(length as u32).to_be_bytes()[..], &[byte]].concat()
    }
}

/// Messages, each after a type and four bytes of length. Both ends begin with the type `H` and end
/// with `E`, and each answers `?` with `!`.
#[derive(Default)]
pub struct PacketLayer {
    has_handshake: bool,
    /// How many messages it has encoded.
    pub encoded: usize,
}

impl PacketLayer {
    pub fn packet(kind: u8, body: impl AsRef<[u8]>) -> Vec<u8> {
        [&Self::head(kind, body.as_ref())[..], body.as_ref()].concat()
    }

    fn head(kind: u8, body: &[u8]) -> [u8; 5] {
        let [a, b, c, d] = (body.len() as u32).to_be_bytes();
        [kind, a, b, c, d]
    }

    pub fn send(kind: u8, body: &[u8], outbound: &mut Outbound<'_>) {
        outbound.write(&Self::head(kind, body));
        outbound.write(body);
    }
}

impl Layer for PacketLayer {
    fn start(&mut self, outbound: &mut Outbound<'_>) {
        Self::send(b'H', b"", outbound);
    }

    fn is_handshaking(&self) -> bool {
        !self.has_handshake
    }

    fn keeps_messages(&self) -> bool {
        true
    }

    fn encoding_key(&self) -> Option<u32> {
        Some(0)
    }

    fn decode(
        &mut self,
        data: &[u8],
        inbound: &mut Inbound<'_>,
        outbound: &mut Outbound<'_>,
    ) -> Result<usize, LayerError> {
        let [kind, a, b, c, d, ref rest @ ..] = *data else { return Ok(0) };
        let Some(body) = rest.get(..u32::from_be_bytes([a, b, c, d]) as usize) else { return Ok(0) };
        match (kind, self.has_handshake) {
            (b'H', false) => self.has_handshake = true,
            (b'T' | b'B', true) => {
                inbound.write(body);
                inbound.end_message(if kind == b'T' { MessageKind::Text } else { MessageKind::Binary });
            }
            (b'?', true) => Self::send(b'!', body, outbound),
            (b'!', true) => {}
            (b'E', true) => inbound.end(),
            (b'P', _) => panic!("asked to"),
            _ => return Err(format!("a packet of the type {:?}", kind as char).into()),
        }
        Ok(5 + body.len())
    }

    fn on_eof(&mut self) -> Result<(), LayerError> {
        Err(CloseReason::Truncated.into())
    }

    fn encode(&mut self, data: &[u8], outbound: &mut Outbound<'_>) -> Result<(), LayerError> {
        self.encode_message(data.into(), outbound)
    }

    fn encode_message(
        &mut self,
        message: Message<'_>,
        outbound: &mut Outbound<'_>,
    ) -> Result<(), LayerError> {
        match message.as_bytes() {
            b"refuse" => return Err("asked to refuse".into()),
            b"panic" => panic!("asked to"),
            body => Self::send(if message.kind() == MessageKind::Text { b'T' } else { b'B' }, body, outbound),
        }
        self.encoded += 1;
        Ok(())
    }

    fn close(&mut self, reason: &CloseReason, outbound: &mut Outbound<'_>) {
        Self::send(b'E', reason.name().as_bytes(), outbound);
    }
}

/// Flips bits, `step` bytes at a time, and so keeps every length.
#[derive(Clone, Copy)]
pub struct XorLayer {
    pub bits: u8,
    pub step: usize,
    /// Each step is a message.
    pub keeps_messages: bool,
}

impl XorLayer {
    pub fn apply(bits: u8, data: &mut [u8]) {
        // A word at a time, since tests are not optimised.
        let (words, rest) = data.as_chunks_mut::<16>();
        let mask = u128::from_ne_bytes([bits; 16]);
        words.iter_mut().for_each(|word| *word = (u128::from_ne_bytes(*word) ^ mask).to_ne_bytes());
        rest.iter_mut().for_each(|byte| *byte ^= bits);
    }
}

impl Layer for XorLayer {
    fn keeps_messages(&self) -> bool {
        self.keeps_messages
    }

    fn decode(
        &mut self,
        data: &[u8],
        inbound: &mut Inbound<'_>,
        _: &mut Outbound<'_>,
    ) -> Result<usize, LayerError> {
        let step = &data[..data.len().min(self.step)];
        Self::apply(self.bits, inbound.write_mut(step));
        if self.keeps_messages {
            inbound.end_message(MessageKind::Binary);
        }
        Ok(step.len())
    }

    fn encode(&mut self, data: &[u8], outbound: &mut Outbound<'_>) -> Result<(), LayerError> {
        // With no bits to flip, large writes are passed on without a copy.
        if self.bits == 0 {
            outbound.write(data)
        } else {
            Self::apply(self.bits, outbound.write_mut(data))
        }
        Ok(())
    }
}

/// Each end sends one byte, and the layer removes itself when it has received the peer's.
pub struct HandshakeOnlyLayer;

impl Layer for HandshakeOnlyLayer {
    fn start(&mut self, outbound: &mut Outbound<'_>) {
        outbound.write(b"K");
    }

    fn is_handshaking(&self) -> bool {
        true
    }

    fn decode(
        &mut self,
        data: &[u8],
        inbound: &mut Inbound<'_>,
        _: &mut Outbound<'_>,
    ) -> Result<usize, LayerError> {
        assert_eq!(data[0], b'K');
        inbound.remove_layer();
        Ok(1)
    }

    fn encode(&mut self, _: &[u8], _: &mut Outbound<'_>) -> Result<(), LayerError> {
        unreachable!("the layer is handshaking until it is removed")
    }
}
