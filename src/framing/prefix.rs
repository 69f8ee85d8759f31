//! Encoding and decoding of a frame's length prefix.

use arrayvec::ArrayVec;

/// The length of a 64-bit varint.
const MAX_PREFIX_LEN: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PrefixEncoding {
    BigEndian(usize),
    LittleEndian(usize),
    Varint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LengthPrefix {
    pub encoding: PrefixEncoding,
    pub offset: usize,
    pub adjustment: isize,
}

pub(super) enum DecodedLength {
    Known {
        start: usize,
        length: u128,
    },
    /// The prefix cannot be decoded until the input has this many bytes.
    Incomplete(usize),
    Invalid(&'static str),
}

impl LengthPrefix {
    pub const fn new(encoding: PrefixEncoding) -> Self {
        Self { encoding, offset: 0, adjustment: 0 }
    }

    pub const fn little_endian(self) -> Self {
        let (PrefixEncoding::BigEndian(width) | PrefixEncoding::LittleEndian(width)) = self.encoding else {
            panic!("a varint has no byte order")
        };
        Self { encoding: PrefixEncoding::LittleEndian(width), ..self }
    }

    #[inline]
    pub fn decode(self, input: &[u8]) -> DecodedLength {
        let field = input.get(self.offset..).unwrap_or_default();
        let width = match self.encoding {
            PrefixEncoding::BigEndian(width) | PrefixEncoding::LittleEndian(width) => width,
            PrefixEncoding::Varint => {
                1 + field.iter().take(MAX_PREFIX_LEN).take_while(|&byte| byte & 0x80 != 0).count()
            }
        };
        if width > MAX_PREFIX_LEN {
            return DecodedLength::Invalid("a frame's length prefix is a varint of more than 10 bytes");
        }
        let start = self.offset.saturating_add(width);
        let Some(bytes) = field.get(..width) else { return DecodedLength::Incomplete(start) };
        let append = |value: u128, byte: &u8| value << 8 | u128::from(*byte);
        let value = match self.encoding {
            PrefixEncoding::BigEndian(_) => bytes.iter().fold(0, append),
            PrefixEncoding::LittleEndian(_) => bytes.iter().rfold(0, append),
            PrefixEncoding::Varint => {
                bytes.iter().rfold(0, |value, byte| value << 7 | u128::from(byte & 0x7f))
            }
        };
        match value.checked_add_signed(self.adjustment as i128) {
            Some(length) => DecodedLength::Known { start, length },
            None => DecodedLength::Invalid(
                "a frame's length prefix is less than the bytes subtracted by Framing::adjustment",
            ),
        }
    }

    /// The maximum frame length that the prefix can encode.
    pub fn max_frame_len(self) -> usize {
        let width =
            if let PrefixEncoding::BigEndian(width) | PrefixEncoding::LittleEndian(width) = self.encoding {
                width
            } else {
                8
            };
        ((u64::MAX >> (64 - 8 * width)) as usize).saturating_add_signed(self.adjustment)
    }

    /// Returns the prefix for a frame of `length` bytes, or `None` if the value is out of range.
    #[inline]
    pub fn encode(self, length: usize) -> Option<ArrayVec<u8, MAX_PREFIX_LEN>> {
        let value = u64::try_from(length as i128 - self.adjustment as i128).ok()?;
        let to_le_bytes = |width: usize| {
            let fits = u128::from(value) >> (8 * width) == 0;
            fits.then(|| value.to_le_bytes().into_iter().take(width))
        };
        Some(match self.encoding {
            PrefixEncoding::BigEndian(width) => to_le_bytes(width)?.rev().collect(),
            PrefixEncoding::LittleEndian(width) => to_le_bytes(width)?.collect(),
            PrefixEncoding::Varint => {
                let last = value.max(1).ilog2() / 7;
                (0..=last)
                    .map(|index| (value >> (7 * index)) as u8 & 0x7f | u8::from(index < last) << 7)
                    .collect()
            }
        })
    }
}
