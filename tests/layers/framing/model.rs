//! A simple reference model of each frame format, and an assertion that `Framing` matches it.

use std::cell::RefCell;
use std::rc::Rc;

use ringloop::testing::TestLoop;
use ringloop::{CloseReason, Conn, Framing, Handler};

#[derive(Clone, Copy, Debug)]
pub enum ModelFormat {
    Lines,
    Delimited(&'static [u8]),
    Fixed,
    BigEndian(usize),
    LittleEndian(usize),
    Varint,
    /// One of the above, with an offset and an adjustment.
    Adjusted(&'static ModelFormat, usize, isize),
}

pub const FORMATS: [ModelFormat; 14] = [
    ModelFormat::Lines,
    ModelFormat::Delimited(b"\0"),
    ModelFormat::Delimited(b"\r\n"),
    ModelFormat::Delimited(b"\n\n\r\n"),
    ModelFormat::Fixed,
    ModelFormat::BigEndian(1),
    ModelFormat::BigEndian(2),
    ModelFormat::BigEndian(8),
    ModelFormat::LittleEndian(2),
    ModelFormat::LittleEndian(3),
    ModelFormat::Varint,
    ModelFormat::Adjusted(&ModelFormat::Varint, 1, 0),
    ModelFormat::Adjusted(&ModelFormat::BigEndian(1), 1, -2),
    ModelFormat::Adjusted(&ModelFormat::LittleEndian(2), 3, 2),
];

#[derive(Debug, PartialEq)]
pub enum ParsedItem {
    /// The header followed by the frame.
    Frame(Vec<u8>),
    /// The unconsumed bytes at EOF.
    Remainder(Vec<u8>),
    TooLong,
    Invalid,
}

impl ModelFormat {
    pub fn to_framing(self, max: usize) -> Framing {
        match self {
            Self::Lines => Framing::lines(max),
            Self::Delimited(delimiter) => Framing::delimited(delimiter, max),
            Self::Fixed => Framing::fixed(max),
            Self::BigEndian(width) => Framing::length_prefixed(width, max),
            Self::LittleEndian(width) => Framing::length_prefixed(width, max).little_endian(),
            Self::Varint => Framing::varint_prefixed(max),
            Self::Adjusted(format, offset, adjustment) => {
                format.to_framing(max).offset(offset).adjustment(adjustment)
            }
        }
    }

    pub fn parse_items(self, max: usize, mut stream: &[u8]) -> Vec<ParsedItem> {
        let mut items = Vec::new();
        while matches!(items.last(), None | Some(ParsedItem::Frame(_))) {
            items.push(
                self.take_item(max, &mut stream).unwrap_or_else(|| ParsedItem::Remainder(stream.to_vec())),
            );
        }
        items
    }

    fn take_item(self, max: usize, stream: &mut &[u8]) -> Option<ParsedItem> {
        let input = *stream;
        let position =
            |terminator: &[u8]| input.windows(terminator.len()).position(|window| window == terminator);
        let (format, offset, adjustment) = match self {
            Self::Adjusted(format, offset, adjustment) => (*format, offset, adjustment),
            format => (format, 0, 0),
        };
        let (start, length, end) = match format {
            Self::Lines => {
                let end = position(b"\n").unwrap_or(input.len());
                (0, end - usize::from(input[..end].ends_with(b"\r")), end + 1)
            }
            Self::Delimited(delimiter) => {
                let earliest = (input.len() + 1).saturating_sub(delimiter.len());
                let length = position(delimiter).unwrap_or(earliest);
                (0, length, length + delimiter.len())
            }
            Self::Fixed => (0, max, max),
            _ => {
                let (width, value) = format.decode_prefix(input.get(offset..)?)?;
                let length = match value + adjustment as i128 {
                    ..0 => return Some(ParsedItem::Invalid),
                    length => usize::try_from(length).unwrap_or(usize::MAX),
                };
                (offset + width, length, length.saturating_add(offset + width))
            }
        };
        if length > max {
            return Some(ParsedItem::TooLong);
        }
        *stream = input.get(end..)?;
        Some(ParsedItem::Frame([&input[..offset], &input[start..][..length]].concat()))
    }

    /// Returns the width and value of the prefix at the start of `input`. The value is negative for a varint
    /// of more than 10 bytes.
    fn decode_prefix(self, input: &[u8]) -> Option<(usize, i128)> {
        let (width, base) = match self {
            Self::BigEndian(width) | Self::LittleEndian(width) => (width, 256),
            _ if input.len() >= 10 && input[..10].iter().all(|&byte| byte >= 128) => {
                return Some((10, -1 << 64));
            }
            _ => (input.iter().position(|&byte| byte < 128)? + 1, 128),
        };
        let mut digits = input.get(..width)?.to_vec();
        if !matches!(self, Self::BigEndian(_)) {
            digits.reverse();
        }
        Some((width, digits.iter().fold(0, |value, &digit| value * base + i128::from(digit) % base)))
    }
}

struct FrameCollector(Framing, Rc<RefCell<Vec<ParsedItem>>>);

impl Handler for FrameCollector {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let mut frames = self.0.frames(data);
        while let Some(frame) = frames.next(conn) {
            assert!(frame.is_empty() || data.as_ptr_range().contains(&frame.as_ptr()), "a frame was copied");
            self.1.borrow_mut().push(ParsedItem::Frame([frames.header(), frame].concat()));
        }
        frames.consumed()
    }

    fn on_eof(&mut self, conn: &mut Conn<'_>, unconsumed: &[u8]) {
        self.1.borrow_mut().push(ParsedItem::Remainder(unconsumed.to_vec()));
        conn.close();
    }

    fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
        match reason {
            CloseReason::FrameLimit(_) => self.1.borrow_mut().push(ParsedItem::TooLong),
            CloseReason::Protocol(_) => self.1.borrow_mut().push(ParsedItem::Invalid),
            _ => {}
        }
    }
}

/// Delivers each of `chunks` as one read.
pub fn assert_matches_model(test: &TestLoop, format: ModelFormat, max: usize, chunks: &[&[u8]]) {
    let items = Rc::new(RefCell::new(Vec::new()));
    let peer = test.accept(FrameCollector(format.to_framing(max), items.clone()));
    chunks.iter().for_each(|chunk| peer.send(chunk));
    peer.half_close();
    assert_eq!(
        items.take(),
        format.parse_items(max, &chunks.concat()),
        "{format:?} up to {max} in {chunks:?}"
    );
}
