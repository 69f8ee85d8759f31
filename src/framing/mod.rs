//! Splits a connection's input into frames, without copying and without rescanning bytes.

mod prefix;

use memchr::{memchr, memmem};

use self::prefix::{DecodedLength, LengthPrefix, PrefixEncoding};
use crate::error::Error;
use crate::net::{Conn, Cursor};
use crate::stream::{CloseReason, SearchProgress};

/// The frame format of a stream, and the maximum frame size.
///
/// ```
/// use ringloop::{Conn, Framing, Handler};
///
/// const LINES: Framing = Framing::lines(1024);
///
/// struct Uppercase;
///
/// impl Handler for Uppercase {
///     fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
///         let mut frames = LINES.frames(data);
///         while let Some(line) = frames.next(conn) {
///             LINES.write(conn, &line.to_ascii_uppercase()).ok();
///         }
///         frames.consumed()
///     }
/// }
/// ```
///
/// A frame and its maximum size exclude the delimiter, the length prefix and any header before the prefix.
/// An oversized frame closes the connection with [`CloseReason::FrameLimit`] as soon as it is detected.
/// Frames must also fit in [`Options::max_input`](crate::Options::max_input).
///
/// Bytes after the last complete frame are passed to [`Handler::on_eof`](crate::Handler::on_eof).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Framing {
    format: FrameFormat,
    max_frame: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FrameFormat {
    Lines { terminator: &'static [u8] },
    Delimited(&'static [u8]),
    Fixed,
    Prefixed(LengthPrefix),
}

/// The result of parsing one frame at the start of the input.
enum ParseOutcome<'a> {
    Frame {
        frame: &'a [u8],
        rest: &'a [u8],
    },
    /// The input contains no delimiter.
    Unterminated,
    /// Parsing cannot continue until the input has this many bytes.
    Incomplete(usize),
    TooLong,
    Invalid(&'static str),
}

impl Framing {
    /// Lines that end in LF or CRLF alike. They are written with LF, unless [`crlf`](Self::crlf) is set.
    pub const fn lines(max_frame: usize) -> Self {
        Self { format: FrameFormat::Lines { terminator: b"\n" }, max_frame }
    }

    /// Frames that end in `delimiter`.
    ///
    /// # Panics
    /// If `delimiter` is empty. In a `const`, that is a compile error.
    pub const fn delimited(delimiter: &'static [u8], max_frame: usize) -> Self {
        assert!(!delimiter.is_empty(), "a delimiter needs at least one byte");
        Self { format: FrameFormat::Delimited(delimiter), max_frame }
    }

    /// Frames of exactly `length` bytes.
    ///
    /// # Panics
    /// If `length` is zero.
    pub const fn fixed(length: usize) -> Self {
        assert!(length > 0, "a fixed-length frame needs at least one byte");
        Self { format: FrameFormat::Fixed, max_frame: length }
    }

    /// Frames prefixed with their length, an unsigned big-endian integer of `width` bytes. The length
    /// excludes the prefix itself.
    ///
    /// # Panics
    /// If `width` is outside 1 to 8.
    pub const fn length_prefixed(width: usize, max_frame: usize) -> Self {
        assert!(matches!(width, 1..=8), "a length prefix is 1 to 8 bytes wide");
        Self { format: FrameFormat::Prefixed(LengthPrefix::new(PrefixEncoding::BigEndian(width))), max_frame }
    }

    /// Frames prefixed with their length as a varint: 7 bits per byte, least significant first, as in MQTT
    /// and Protocol Buffers.
    pub const fn varint_prefixed(max_frame: usize) -> Self {
        Self { format: FrameFormat::Prefixed(LengthPrefix::new(PrefixEncoding::Varint)), max_frame }
    }

    /// Ends written lines with CRLF. Reading still accepts both LF and CRLF.
    ///
    /// # Panics
    /// If this framing was not created by [`lines`](Self::lines).
    pub const fn crlf(self) -> Self {
        assert!(matches!(self.format, FrameFormat::Lines { .. }), "only lines have a line ending");
        Self { format: FrameFormat::Lines { terminator: b"\r\n" }, ..self }
    }

    /// Reads and writes the length prefix with its least significant byte first.
    ///
    /// # Panics
    /// If this framing has no length prefix of a fixed width.
    pub const fn little_endian(self) -> Self {
        let FrameFormat::Prefixed(prefix) = self.format else {
            panic!("only a length prefix has a byte order")
        };
        Self { format: FrameFormat::Prefixed(prefix.little_endian()), ..self }
    }

    /// Expects a header of `bytes` bytes, such as a type tag, before the length prefix. It is read with
    /// [`Frames::header`], and written with [`write_with_header`](Self::write_with_header).
    ///
    /// # Panics
    /// If this framing has no length prefix.
    pub const fn offset(self, bytes: usize) -> Self {
        let FrameFormat::Prefixed(prefix) = self.format else { panic!("only a length prefix has an offset") };
        Self { format: FrameFormat::Prefixed(LengthPrefix { offset: bytes, ..prefix }), ..self }
    }

    /// Adds `bytes` to the prefix's value to get the frame length. For a 4-byte prefix that includes its own
    /// length, as in PostgreSQL, this is -4.
    ///
    /// # Panics
    /// If this framing has no length prefix.
    pub const fn adjustment(self, bytes: isize) -> Self {
        let FrameFormat::Prefixed(prefix) = self.format else {
            panic!("only a length prefix has an adjustment")
        };
        Self { format: FrameFormat::Prefixed(LengthPrefix { adjustment: bytes, ..prefix }), ..self }
    }

    /// A cursor over the `data` that [`Handler::on_data`](crate::Handler::on_data) was given.
    #[inline]
    pub fn frames(self, data: &[u8]) -> Frames<'_> {
        Frames { framing: self, header: &[], rest: data, length: data.len(), is_at_body: false }
    }

    /// Writes `frame` with its delimiter or prefix.
    ///
    /// # Errors
    /// If `frame` has an invalid length or contains the delimiter; nothing is written then. Also if the
    /// connection is closed for writing.
    pub fn write(self, conn: &mut Conn<'_>, frame: &[u8]) -> Result<(), Error> {
        self.write_with_header(conn, &[], frame)
    }

    /// [`write`](Self::write) for a framing with an [`offset`](Self::offset).
    ///
    /// # Errors
    /// As for `write`, and if `header` has a length other than the offset.
    pub fn write_with_header(self, conn: &mut Conn<'_>, header: &[u8], frame: &[u8]) -> Result<(), Error> {
        self.validate_frame(header, frame)?;
        let is_written = match self.format {
            FrameFormat::Lines { terminator } | FrameFormat::Delimited(terminator) => {
                conn.write(frame) && conn.write(terminator)
            }
            FrameFormat::Fixed => conn.write(frame),
            FrameFormat::Prefixed(prefix) => {
                (header.is_empty() || conn.write(header))
                    && prefix.encode(frame.len()).is_some_and(|prefix| conn.write(&prefix))
                    && conn.write(frame)
            }
        };
        is_written.then_some(()).ok_or_else(Error::closed_for_writing)
    }

    fn validate_frame(self, header: &[u8], frame: &[u8]) -> Result<(), Error> {
        let max_len =
            if let FrameFormat::Prefixed(prefix) = self.format { prefix.max_frame_len() } else { usize::MAX };
        let length = frame.len();
        let max = self.max_frame.min(max_len);
        let cause = match self.format {
            _ if header.len() != self.header_len() => {
                format!("the header has {} bytes, and the offset is {}", header.len(), self.header_len())
            }
            FrameFormat::Fixed if length != max => format!("the fixed frame size is {max}"),
            _ if length > max => format!("the maximum frame size is {max}"),
            FrameFormat::Prefixed(prefix) if prefix.encode(length).is_none() => {
                format!("the length prefix cannot encode it with adjustment {}", prefix.adjustment)
            }
            FrameFormat::Lines { terminator }
                if memchr(b'\n', frame).is_some() || (terminator == b"\n" && frame.ends_with(b"\r")) =>
            {
                "the frame contains a line ending".into()
            }
            FrameFormat::Delimited(delimiter) if contains_delimiter(frame, delimiter) => {
                format!("the frame contains the delimiter \"{}\"", delimiter.escape_ascii())
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(format_args!("cannot write a frame of {length} bytes: {cause}")))
    }

    #[inline]
    fn header_len(self) -> usize {
        if let FrameFormat::Prefixed(prefix) = self.format { prefix.offset } else { 0 }
    }

    /// Identifies the delimiter, so that a scan position cached for another delimiter is not reused.
    fn pattern_id(self) -> usize {
        match self.format {
            FrameFormat::Delimited(delimiter) => delimiter.as_ptr().addr() ^ delimiter.len().rotate_right(8),
            _ => 0,
        }
    }

    /// The first `scanned` bytes of `input` are known to contain no complete delimiter.
    #[inline]
    fn parse_frame(self, input: &[u8], scanned: usize) -> ParseOutcome<'_> {
        match self.format {
            FrameFormat::Lines { .. } => self.parse_line(input, scanned),
            FrameFormat::Delimited(delimiter) => self.parse_delimited(delimiter, input, scanned),
            FrameFormat::Fixed => ParseOutcome::split_frame(input, 0, self.max_frame),
            FrameFormat::Prefixed(prefix) => match prefix.decode(input) {
                DecodedLength::Incomplete(bytes) => ParseOutcome::Incomplete(bytes),
                DecodedLength::Invalid(cause) => ParseOutcome::Invalid(cause),
                DecodedLength::Known { length, .. } if length > self.max_frame as u128 => {
                    ParseOutcome::TooLong
                }
                DecodedLength::Known { start, length } => {
                    ParseOutcome::split_frame(input, start, length as usize)
                }
            },
        }
    }

    #[inline]
    fn parse_line(self, input: &[u8], scanned: usize) -> ParseOutcome<'_> {
        let end =
            find_in_range(input, scanned, self.max_frame.saturating_add(2), |window| memchr(b'\n', window));
        let line = &input[..end.unwrap_or(input.len())];
        let frame = line.strip_suffix(b"\r").unwrap_or(line);
        match end {
            _ if frame.len() > self.max_frame => ParseOutcome::TooLong,
            Some(end) => ParseOutcome::Frame { frame, rest: &input[end + 1..] },
            None => ParseOutcome::Unterminated,
        }
    }

    #[inline]
    fn parse_delimited<'a>(self, delimiter: &[u8], input: &'a [u8], scanned: usize) -> ParseOutcome<'a> {
        // A delimiter may start in the last `delimiter.len() - 1` scanned bytes.
        let from = scanned.saturating_sub(delimiter.len() - 1);
        let max_len = self.max_frame.saturating_add(delimiter.len());
        match find_in_range(input, from, max_len, |window| memmem::find(window, delimiter)) {
            Some(end) => ParseOutcome::Frame { frame: &input[..end], rest: &input[end + delimiter.len()..] },
            None if input.len() >= max_len => ParseOutcome::TooLong,
            None => ParseOutcome::Unterminated,
        }
    }
}

/// Runs `find` on `input[from..to]`, with `to` clamped to the length. Returns an index into `input`.
#[inline]
fn find_in_range(
    input: &[u8],
    from: usize,
    to: usize,
    find: impl FnOnce(&[u8]) -> Option<usize>,
) -> Option<usize> {
    let window = input.get(from..to.min(input.len()))?;
    let found = find(window);
    #[cfg(test)]
    tests::SEARCHED_BYTES.set(tests::SEARCHED_BYTES.get() + found.unwrap_or(window.len()));
    found.map(|position| from + position)
}

/// Whether a match for `delimiter` starts inside `frame` once the terminating delimiter is appended.
fn contains_delimiter(frame: &[u8], delimiter: &[u8]) -> bool {
    let spans_boundary =
        |split| frame.ends_with(&delimiter[..split]) && delimiter.starts_with(&delimiter[split..]);
    memmem::find(frame, delimiter).is_some() || (1..delimiter.len()).any(spans_boundary)
}

impl<'a> ParseOutcome<'a> {
    #[inline]
    fn split_frame(input: &'a [u8], start: usize, length: usize) -> Self {
        match input[start..].split_at_checked(length) {
            Some((frame, rest)) => Self::Frame { frame, rest },
            None => Self::Incomplete(start.saturating_add(length)),
        }
    }
}

/// A cursor over the frames of one [`Handler::on_data`](crate::Handler::on_data) call, made by
/// [`Framing::frames`]. The frames are slices of that call's data.
#[derive(Debug)]
#[must_use]
pub struct Frames<'a> {
    framing: Framing,
    header: &'a [u8],
    rest: &'a [u8],
    length: usize,
    /// `switch_to` selected a fixed-length body that `next` has not returned yet.
    is_at_body: bool,
}

impl<'a> Frames<'a> {
    /// The next complete frame.
    ///
    /// Returns `None` if there is none, or if `conn` is paused or closing, so that a loop over the frames
    /// respects backpressure. The remaining input is redelivered when reading resumes. A cursor over other
    /// bytes, such as the fields of one frame, ignores a pause.
    #[inline]
    pub fn next(&mut self, conn: &mut Conn<'_>) -> Option<&'a [u8]> {
        let cursor = conn.cursor.at(self.rest);
        if (self.rest.is_empty() && !self.is_at_body)
            || conn.get(|state| !state.is_open() || (cursor.is_some() && state.is_paused()))
        {
            return None;
        }
        let pattern = self.framing.pattern_id();
        let searched = cursor.map(|cursor| cursor.searched).filter(|searched| searched.pattern == pattern);
        let outcome = self.framing.parse_frame(self.rest, searched.map_or(0, |searched| searched.length));
        let mut next = Cursor::new(self.rest, SearchProgress::default());
        let mut found = None;
        match outcome {
            ParseOutcome::Frame { frame, rest } => {
                self.header = &self.rest[..self.framing.header_len()];
                self.rest = rest;
                next = Cursor::new(rest, SearchProgress::default());
                found = Some(frame);
            }
            ParseOutcome::Unterminated => next.searched = SearchProgress { length: self.rest.len(), pattern },
            ParseOutcome::Incomplete(length) => next.need = length,
            ParseOutcome::TooLong => {
                conn.with(|conn| conn.state.close_with(CloseReason::FrameLimit(self.framing.max_frame)))
            }
            ParseOutcome::Invalid(cause) => conn.close_with_error(cause),
        }
        self.is_at_body &= found.is_none();
        if cursor.is_some() {
            conn.cursor = next;
        }
        found
    }

    /// The header before the last frame's length prefix, if the framing has an [`offset`](Framing::offset).
    pub fn header(&self) -> &'a [u8] {
        self.header
    }

    /// Parses subsequent frames with `framing`, for example a body whose length was given in a header line.
    pub fn switch_to(&mut self, framing: Framing) {
        self.is_at_body = framing.format == FrameFormat::Fixed && self.framing.format != FrameFormat::Fixed;
        self.framing = framing;
    }

    /// The number of bytes consumed so far, which `on_data` should return.
    #[inline]
    #[must_use]
    pub fn consumed(&self) -> usize {
        self.length - self.rest.len()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::Handler;
    use crate::testing::TestLoop;

    thread_local! {
        pub static SEARCHED_BYTES: Cell<usize> = const { Cell::new(0) };
    }

    struct CallCounter {
        framing: Framing,
        call_count: usize,
    }

    impl Handler for CallCounter {
        fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
            self.call_count += 1;
            let mut frames = self.framing.frames(data);
            while frames.next(conn).is_some() {
                conn.write(b"frame");
            }
            frames.consumed()
        }
    }

    /// Returns the bytes searched and the `on_data` calls for one frame that arrives in 100-byte chunks.
    fn measure_cost(framing: Framing, parts: [&[u8]; 2]) -> (usize, usize) {
        let test = TestLoop::new();
        let peer = test.accept(CallCounter { framing, call_count: 0 });
        parts.concat().chunks(100).for_each(|chunk| peer.send(chunk));
        assert_eq!(peer.read(), "frame");
        (SEARCHED_BYTES.take(), peer.with_handler(|counter: &mut CallCounter, _| counter.call_count))
    }

    #[test]
    fn delimiter_search_is_linear_in_the_frame_size() {
        let searched =
            |framing| [10_000, 100_000].map(|size| measure_cost(framing, [&vec![b'x'; size], b"\n\n"]).0);
        assert_eq!(searched(Framing::delimited(b"\n\n", usize::MAX)), [10_100, 101_000]);
        let searched =
            [10_000, 100_000].map(|size| measure_cost(Framing::lines(size), [&vec![b'x'; size], b"\n"]).0);
        assert_eq!(searched, [10_000, 100_000]);
    }

    #[test]
    fn length_prefixed_frame_takes_two_on_data_calls_and_no_search() {
        let framing = Framing::length_prefixed(4, usize::MAX);
        assert_eq!(measure_cost(framing, [&100_000u32.to_be_bytes(), &[0; 100_000]]), (0, 2));
    }
}
