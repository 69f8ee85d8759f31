//! Parsing and serialization of the opening handshake's HTTP heads, shared by the client and the server.

use std::mem;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use strum::Display;

use crate::Outbound;

const MAX_HEAD_LEN: usize = 32 * 1024;
pub const MAX_HEADERS: usize = 100;

pub const VERSION: &str = "13";
const KEY_LENGTH: usize = 16;
const KEY_SUFFIX: &[u8] = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11";

/// Headers that the handshake sets, and a user may not.
const RESERVED_HEADERS: [HeaderName; 10] = [
    header::CONNECTION,
    header::CONTENT_LENGTH,
    header::HOST,
    header::SEC_WEBSOCKET_ACCEPT,
    header::SEC_WEBSOCKET_EXTENSIONS,
    header::SEC_WEBSOCKET_KEY,
    header::SEC_WEBSOCKET_PROTOCOL,
    header::SEC_WEBSOCKET_VERSION,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
];

#[derive(Debug, Display)]
pub enum HeadError {
    #[strum(to_string = "the HTTP head is longer than 32 KiB or has more than 100 headers")]
    TooLarge,
    #[strum(to_string = "invalid HTTP: {0}")]
    Malformed(String),
}

impl HeadError {
    pub fn malformed(error: impl ToString) -> Self {
        Self::Malformed(error.to_string())
    }
}

/// Detects a complete head without reparsing it on every partial read.
#[derive(Default)]
pub struct HeadReader {
    /// The length of the empty lines before the start line.
    skipped_len: usize,
    searched_len: usize,
}

impl HeadReader {
    /// Returns the head's length once `parse` finds a complete head at the start of `data`.
    pub fn read<'a>(
        &mut self,
        data: &'a [u8],
        parse: impl FnOnce(&'a [u8]) -> httparse::Result<usize>,
    ) -> Result<Option<usize>, HeadError> {
        let data = &data[..data.len().min(MAX_HEAD_LEN)];
        self.skipped_len += data[self.skipped_len..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
        // Parse the first bytes to reject other protocols immediately. After that, reparse only on a new LF,
        // since nothing else can complete the head. `MAX_HEADERS` bounds the number of reparses.
        let should_parse =
            self.searched_len <= self.skipped_len || data[self.searched_len..].contains(&b'\n');
        self.searched_len = data.len();
        match should_parse.then(|| parse(&data[self.skipped_len..])) {
            Some(Ok(httparse::Status::Complete(length))) => Ok(Some(mem::take(self).skipped_len + length)),
            Some(Err(httparse::Error::TooManyHeaders)) => Err(HeadError::TooLarge),
            Some(Err(error)) => Err(HeadError::malformed(error)),
            _ if data.len() == MAX_HEAD_LEN => Err(HeadError::TooLarge),
            _ => Ok(None),
        }
    }
}

pub fn to_header_map(headers: &[httparse::Header<'_>]) -> Result<HeaderMap, HeadError> {
    let convert = |header: &httparse::Header<'_>| Ok((header.name.try_into()?, header.value.try_into()?));
    let headers: http::Result<Vec<(HeaderName, HeaderValue)>> = headers.iter().map(convert).collect();
    headers.map(HeaderMap::from_iter).map_err(HeadError::malformed)
}

/// Returns the value of the header `name` if it occurs exactly once.
pub fn get_single_value(headers: &HeaderMap, name: HeaderName) -> Option<&[u8]> {
    let mut values = headers.get_all(name).into_iter();
    let first = values.next()?;
    values.next().is_none().then(|| first.as_bytes())
}

/// Returns the comma-separated items of all headers called `name`.
pub fn split_list(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let items = headers.get_all(name).into_iter().flat_map(|value| value.as_bytes().split(|b| *b == b','));
    items.filter_map(|item| str::from_utf8(item.trim_ascii()).ok()).filter(|item| !item.is_empty())
}

pub fn list_contains(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    split_list(headers, name).any(|item| item.eq_ignore_ascii_case(token))
}

pub fn is_token(text: &str) -> bool {
    HeaderName::try_from(text).is_ok()
}

pub fn generate_key() -> String {
    BASE64.encode(rand::random::<[u8; KEY_LENGTH]>())
}

pub fn is_valid_key(text: &[u8]) -> bool {
    BASE64.decode(text).is_ok_and(|key| key.len() == KEY_LENGTH)
}

/// Returns the `Sec-WebSocket-Accept` value for `key`.
pub fn compute_accept_key(key: &[u8]) -> String {
    BASE64.encode(sha1_smol::Sha1::from([key, KEY_SUFFIX].concat()).digest().bytes())
}

/// User-supplied headers. The first invalid one is stored in `error`, and fails the handshake.
#[derive(Clone, Debug, Default)]
pub struct ExtraHeaders {
    lines: Vec<u8>,
    error: Option<String>,
}

impl ExtraHeaders {
    pub fn add(&mut self, name: &str, value: &[u8]) {
        let cause = match HeaderName::try_from(name) {
            Err(_) => "the name is not a token",
            Ok(name) if RESERVED_HEADERS.contains(&name) => "the name is reserved for the handshake",
            Ok(_) if HeaderValue::from_bytes(value).is_err() => "the value has a control character",
            Ok(_) => return self.lines.extend([name.as_bytes(), b": ", value, b"\r\n"].concat()),
        };
        self.error
            .get_or_insert(format!("cannot send the header {name:?} in a WebSocket handshake: {cause}"));
    }

    pub fn validate(&self) -> Result<(), String> {
        self.error.clone().map_or(Ok(()), Err)
    }

    pub fn write(&self, outbound: &mut Outbound<'_>) {
        outbound.write(&self.lines);
    }
}
