//! The Redis protocol, RESP2: parses commands and encodes replies. It does no I/O.

use std::borrow::Cow;
use std::io::Write;

/// The maximum length of a command, which also bounds a value.
pub const MAX_COMMAND: usize = 64 * 1024 * 1024;
const MAX_INLINE_COMMAND: usize = 64 * 1024;
const MAX_ARGUMENTS: usize = 1024 * 1024;
const MAX_DIGITS: usize = 10;
const MIN_BULK_LEN: usize = b"$0\r\n\r\n".len();

/// A command name or argument. Only quoted ones are copied.
pub type Argument<'a> = Cow<'a, [u8]>;

/// Why the input does not start with a complete command.
#[derive(Debug, PartialEq, Eq)]
pub enum ParseError {
    /// The input must reach at least this length.
    Incomplete(usize),
    Malformed(&'static str),
}

/// Parses the first command of `input` into `arguments`, and returns the number of bytes consumed.
pub fn parse<'a>(input: &'a [u8], arguments: &mut Vec<Argument<'a>>) -> Result<usize, ParseError> {
    arguments.clear();
    if input.starts_with(b"*") { parse_array(input, arguments) } else { parse_inline(input, arguments) }
}

fn parse_array<'a>(input: &'a [u8], arguments: &mut Vec<Argument<'a>>) -> Result<usize, ParseError> {
    let (count, mut position) = parse_length(input, 0, b'*')?;
    if count > MAX_ARGUMENTS {
        return Err(ParseError::Malformed("too many arguments"));
    }
    for remaining_count in (0..count).rev() {
        // Include the minimum length of the remaining arguments, so that a long command is not reparsed for
        // each.
        let (argument, end) = parse_bulk(input, position).map_err(|error| match error {
            ParseError::Incomplete(length) => {
                ParseError::Incomplete(MAX_COMMAND.min(length + remaining_count * MIN_BULK_LEN))
            }
            malformed => malformed,
        })?;
        arguments.push(argument.into());
        position = end;
    }
    Ok(position)
}

fn parse_bulk(input: &[u8], position: usize) -> Result<(&[u8], usize), ParseError> {
    let (length, start) = parse_length(input, position, b'$')?;
    let end = start.saturating_add(length).saturating_add(2);
    if end > MAX_COMMAND {
        return Err(ParseError::Malformed("the command is longer than 64 MiB"));
    }
    let argument = input.get(start..end).ok_or(ParseError::Incomplete(end))?.strip_suffix(b"\r\n");
    Ok((argument.ok_or(ParseError::Malformed("a string is longer than its stated length"))?, end))
}

/// Parses a header such as `$5\r\n`. Returns its value and its end offset.
fn parse_length(input: &[u8], position: usize, marker: u8) -> Result<(usize, usize), ParseError> {
    let incomplete = ParseError::Incomplete(input.len() + 1);
    let Some((&first, rest)) = input[position..].split_first() else { return Err(incomplete) };
    if first != marker {
        return Err(ParseError::Malformed("expected '$'"));
    }
    let digits = rest.iter().take(MAX_DIGITS).take_while(|byte| byte.is_ascii_digit()).count();
    let append =
        |length: usize, digit: &u8| length.saturating_mul(10).saturating_add(usize::from(digit - b'0'));
    match &rest[digits..] {
        [b'\r', b'\n', ..] if digits > 0 => {
            Ok((rest[..digits].iter().fold(0, append), position + digits + 3))
        }
        [] | [b'\r'] => Err(incomplete),
        _ => Err(ParseError::Malformed("invalid length")),
    }
}

/// Parses an inline command: whitespace-separated arguments on one line, optionally quoted.
fn parse_inline<'a>(input: &'a [u8], arguments: &mut Vec<Argument<'a>>) -> Result<usize, ParseError> {
    let end = match memchr::memchr(b'\n', &input[..input.len().min(MAX_INLINE_COMMAND)]) {
        Some(end) => end,
        None if input.len() < MAX_INLINE_COMMAND => return Err(ParseError::Incomplete(input.len() + 1)),
        None => return Err(ParseError::Malformed("the inline command is longer than 64 KiB")),
    };
    let mut line = input[..end].trim_ascii();
    while let Some((&first, quoted)) = line.split_first() {
        let (argument, rest) = if matches!(first, b'"' | b'\'') {
            unquote(quoted, first).ok_or(ParseError::Malformed("unbalanced quotes"))?
        } else {
            let (argument, rest) =
                line.split_at(line.iter().position(u8::is_ascii_whitespace).unwrap_or(line.len()));
            (argument.into(), rest)
        };
        arguments.push(argument);
        line = rest.trim_ascii_start();
    }
    Ok(end + 1)
}

/// Parses up to the closing `quote`. Inside single quotes, `\'` is the only escape.
fn unquote(mut text: &[u8], quote: u8) -> Option<(Argument<'_>, &[u8])> {
    let hex = |digit: &u8| char::from(*digit).to_digit(16).map(|value| value as u8);
    let mut argument = Vec::new();
    loop {
        let (byte, rest) = match (quote, text) {
            (_, [first, rest @ ..]) if *first == quote => {
                return rest.first().is_none_or(u8::is_ascii_whitespace).then(|| (argument.into(), rest));
            }
            (b'"', [b'\\', b'x', high, low, rest @ ..]) if hex(high).and(hex(low)).is_some() => {
                (hex(high)? << 4 | hex(low)?, rest)
            }
            (b'"', [b'\\', b'n', rest @ ..]) => (b'\n', rest),
            (b'"', [b'\\', b'r', rest @ ..]) => (b'\r', rest),
            (b'"', [b'\\', b't', rest @ ..]) => (b'\t', rest),
            (b'"', [b'\\', byte, rest @ ..]) | (_, [b'\\', byte @ b'\'', rest @ ..] | [byte, rest @ ..]) => {
                (*byte, rest)
            }
            (_, []) => return None,
        };
        argument.push(byte);
        text = rest;
    }
}

/// Encodes `strings` after `header`, which may be an array's.
pub fn encode_bulk_strings(header: &[u8], strings: &[&[u8]]) -> Vec<u8> {
    let digits = |string: &[u8]| string.len().checked_ilog10().unwrap_or(0) as usize + 1;
    let length: usize = strings.iter().map(|string| digits(string) + string.len() + b"$\r\n\r\n".len()).sum();
    let mut encoded = Vec::with_capacity(header.len() + length);
    encoded.extend_from_slice(header);
    for string in strings {
        write!(encoded, "${}\r\n", string.len()).expect("writing to a Vec cannot fail");
        encoded.extend_from_slice(string);
        encoded.extend_from_slice(b"\r\n");
    }
    encoded
}
