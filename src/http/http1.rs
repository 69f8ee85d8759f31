//! Finds where each HTTP/1 request ends, so that hyper is given one at a time.
//!
//! hyper does not say whether its buffer holds the start of another request. Timeouts and shutdown
//! have to know, since only a connection that holds none is idle.

use memchr::memchr;

/// The part of a request that the next byte belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Position {
    #[default]
    BetweenRequests,
    Head(LineState),
    /// The head has ended, and hyper has yet to say how its body is framed.
    AfterHead,
    Body {
        remaining: u64,
    },
    /// The digits of a chunk's size.
    ChunkSize(u64),
    /// The rest of the line that gives this size.
    ChunkExtension(u64),
    /// A chunk's data and the line end after it.
    Chunk {
        remaining: u64,
    },
    Trailers(LineState),
}

/// What the current line holds so far. An empty one ends a head or the trailers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LineState {
    Empty,
    Text,
}

impl Position {
    /// Where a body begins. One with no `length` is chunked.
    pub fn start_of_body(length: Option<u64>) -> Self {
        match length {
            Some(0) => Self::BetweenRequests,
            Some(remaining) => Self::Body { remaining },
            None => Self::ChunkSize(0),
        }
    }

    pub fn is_in_body(self) -> bool {
        !matches!(self, Self::BetweenRequests | Self::Head(_) | Self::AfterHead)
    }

    /// Moves over `input` up to the end of a head or a body, and returns how many bytes that was.
    pub fn advance(&mut self, input: &[u8]) -> usize {
        let mut rest = input;
        while !rest.is_empty() {
            *self = self.advance_state(&mut rest);
            if matches!(self, Self::BetweenRequests | Self::AfterHead) {
                break;
            }
        }
        input.len() - rest.len()
    }

    /// Malformed input need not be noticed here, since hyper ends the connection for it.
    fn advance_state(self, input: &mut &[u8]) -> Self {
        match self {
            Self::BetweenRequests => {
                let line_ends = input.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
                *input = &input[line_ends..];
                if input.is_empty() { self } else { Self::Head(LineState::Text) }
            }
            Self::Head(line) => skip_fields(line, input).map_or(Self::AfterHead, Self::Head),
            Self::AfterHead => self,
            Self::Trailers(line) => skip_fields(line, input).map_or(Self::BetweenRequests, Self::Trailers),
            Self::Body { remaining } => Self::start_of_body(Some(skip_bytes(remaining, input))),
            Self::ChunkSize(size) => match char::from(input[0]).to_digit(16) {
                Some(digit) => {
                    *input = &input[1..];
                    Self::ChunkSize(size.saturating_mul(16).saturating_add(digit.into()))
                }
                None => Self::ChunkExtension(size),
            },
            Self::ChunkExtension(size) => {
                let end = memchr(b'\n', input);
                *input = end.map_or(&[], |end| &input[end + 1..]);
                match end {
                    None => self,
                    Some(_) if size == 0 => Self::Trailers(LineState::Empty),
                    Some(_) => Self::Chunk { remaining: size.saturating_add(2) },
                }
            }
            Self::Chunk { remaining } => match skip_bytes(remaining, input) {
                0 => Self::ChunkSize(0),
                remaining => Self::Chunk { remaining },
            },
        }
    }
}

/// Skips up to `count` bytes, and returns how many are still to be skipped.
fn skip_bytes(count: u64, input: &mut &[u8]) -> u64 {
    let skipped = count.min(input.len() as u64);
    *input = &input[skipped as usize..];
    count - skipped
}

/// Skips lines. Returns `None` after an empty one, or the state of the line in which the input ends.
fn skip_fields(mut line: LineState, input: &mut &[u8]) -> Option<LineState> {
    loop {
        let end = memchr(b'\n', input);
        let text = &input[..end.unwrap_or(input.len())];
        *input = end.map_or(&[], |end| &input[end + 1..]);
        if !matches!(text, b"" | b"\r") {
            line = LineState::Text;
        }
        if end.is_none() {
            return Some(line);
        }
        if std::mem::replace(&mut line, LineState::Empty) == LineState::Empty {
            return None;
        }
    }
}
