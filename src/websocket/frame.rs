//! The layout of a frame (RFC 6455, section 5.2), and masking.

use arrayvec::ArrayVec;
use strum::FromRepr;

use super::close::FrameError;
use crate::Outbound;

/// The maximum payload length of a ping, a pong or a Close frame.
pub const MAX_CONTROL_PAYLOAD: usize = 125;

const MAX_HEADER_LEN: usize = 14;

// In the first byte
const FINAL: u8 = 0x80;
const RESERVED: u8 = 0x70;
const OPCODE: u8 = 0x0f;

// In the second byte
const MASKED: u8 = 0x80;
const LENGTH_IN_2_BYTES: u8 = 126;
const LENGTH_IN_8_BYTES: u8 = 127;

/// Which end of the connection this is. A client masks what it sends, and a server does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndpointRole {
    Server,
    Client,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub enum Opcode {
    Continuation = 0,
    Text = 1,
    Binary = 2,
    Close = 8,
    Ping = 9,
    Pong = 10,
}

impl Opcode {
    pub fn is_control(self) -> bool {
        matches!(self, Self::Close | Self::Ping | Self::Pong)
    }
}

pub struct FrameHeader {
    pub opcode: Opcode,
    pub is_final: bool,
    pub mask: Mask,
    pub length: u64,
}

impl FrameHeader {
    /// Parses the header of a frame that was sent to `role`, and returns it with the rest of `data`.
    /// Returns `None` if the header is incomplete.
    #[inline]
    pub fn parse(data: &[u8], role: EndpointRole) -> Result<Option<(Self, &[u8])>, FrameError> {
        let &[first, second, ref rest @ ..] = data else { return Ok(None) };
        let is_final = first & FINAL != 0;
        let short_length = second & !MASKED;
        if first & RESERVED != 0 {
            return Err(FrameError::ReservedBit);
        }
        let opcode = Opcode::from_repr(first & OPCODE).ok_or(FrameError::UnknownOpcode(first & OPCODE))?;
        if opcode.is_control() && !is_final {
            return Err(FrameError::FragmentedControl);
        }
        if opcode.is_control() && usize::from(short_length) > MAX_CONTROL_PAYLOAD {
            return Err(FrameError::OversizedControl);
        }
        match role {
            EndpointRole::Server if second & MASKED == 0 => return Err(FrameError::Unmasked),
            EndpointRole::Client if second & MASKED != 0 => return Err(FrameError::Masked),
            _ => {}
        }
        Ok(split_length(short_length, rest).and_then(|(length, rest)| {
            let (&key, rest) =
                if role == EndpointRole::Server { rest.split_first_chunk()? } else { (&[0; 4], rest) };
            Some((Self { opcode, is_final, mask: Mask::new(key), length }, rest))
        }))
    }
}

#[inline]
fn split_length(short_length: u8, rest: &[u8]) -> Option<(u64, &[u8])> {
    match short_length {
        LENGTH_IN_2_BYTES => {
            rest.split_first_chunk().map(|(length, rest)| (u16::from_be_bytes(*length).into(), rest))
        }
        LENGTH_IN_8_BYTES => {
            rest.split_first_chunk().map(|(length, rest)| (u64::from_be_bytes(*length), rest))
        }
        length => Some((length.into(), rest)),
    }
}

/// Sends `payload` as one final frame from `role`.
#[inline]
pub fn write_frame(role: EndpointRole, opcode: Opcode, payload: &[u8], outbound: &mut Outbound<'_>) {
    let mut header = ArrayVec::<u8, MAX_HEADER_LEN>::new();
    let masked = if role == EndpointRole::Client { MASKED } else { 0 };
    header.push(FINAL | opcode as u8);
    match u16::try_from(payload.len()) {
        Ok(length) if length < LENGTH_IN_2_BYTES.into() => header.push(masked | length as u8),
        Ok(length) => {
            header.push(masked | LENGTH_IN_2_BYTES);
            header.extend(length.to_be_bytes());
        }
        Err(_) => {
            header.push(masked | LENGTH_IN_8_BYTES);
            header.extend((payload.len() as u64).to_be_bytes());
        }
    }
    if role == EndpointRole::Client {
        // The key must be unpredictable, or a script could control the bytes that a proxy sees.
        let key: [u8; 4] = rand::random();
        header.extend(key);
        outbound.write(&header);
        Mask::new(key).apply(outbound.write_mut(payload));
    } else {
        outbound.write(&header);
        outbound.write(payload);
    }
}

/// A masking key, rotated so that its least significant byte applies to the next payload byte.
#[derive(Clone, Copy, Default)]
pub struct Mask(u32);

impl Mask {
    fn new(key: [u8; 4]) -> Self {
        Self(u32::from_le_bytes(key))
    }

    /// Masks or unmasks the next `bytes` of a payload. The in-place loop is vectorized, which offsets the
    /// cost of the preceding copy.
    #[inline]
    pub fn apply(&mut self, bytes: &mut [u8]) {
        let key = self.0;
        let (words, rest) = bytes.as_chunks_mut();
        self.0 = key.rotate_right(8 * rest.len() as u32);
        words.iter_mut().for_each(|word| *word = (u32::from_le_bytes(*word) ^ key).to_le_bytes());
        rest.iter_mut().zip(key.to_le_bytes()).for_each(|(byte, key)| *byte ^= key);
    }
}
