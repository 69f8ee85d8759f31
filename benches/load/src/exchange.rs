//! Generates request bytes, and frames and validates replies.

use std::sync::Arc;

use super::http::ResponseParser;
use super::reply_error::ReplyError;

type Result<T> = std::result::Result<T, ReplyError>;

/// The most bytes passed to one send or receive.
pub const CHUNK_SIZE: usize = 256 << 10;

/// A prime, so that a lost, duplicated or reordered buffer never matches the pattern.
const PATTERN_PERIOD: usize = 16_381;

/// Bounds the memory used by a reply that has no delimiter.
const MAX_DELIMITED_REPLY_LEN: usize = 16 << 20;

/// What a correct reply looks like.
#[derive(Clone, Debug)]
pub enum ExpectedReply {
    /// The request, byte for byte.
    Echo,
    /// Any bytes that start with `prefix` and are terminated by `end`.
    Framed { prefix: Vec<u8>, end: ReplyEnd },
    /// An HTTP/1.1 response with a 2xx status.
    Http,
}

#[derive(Clone, Debug)]
pub enum ReplyEnd {
    Length(usize),
    Delimiter(Vec<u8>),
}

/// An infinite, periodic stream of requests, and the expected reply to each.
#[derive(Clone, Debug)]
pub struct Exchange {
    /// `period + CHUNK_SIZE` bytes, so that a chunk can start at any offset in the period.
    stream: Arc<[u8]>,
    period: usize,
    request_len: usize,
    reply: ExpectedReply,
}

/// One connection's offsets in the request stream and in the reply stream.
#[derive(Debug)]
pub struct ExchangeCursor {
    sent: u64,
    echoed: u64,
    partial_echo: usize,
    partial_reply: Vec<u8>,
    parser: ResponseParser,
}

impl Exchange {
    /// Requests of `size` pseudorandom bytes, which the server must echo.
    pub fn echo(size: usize) -> Self {
        let mut random_bytes = vec![0; PATTERN_PERIOD];
        fastrand::Rng::with_seed(1).fill(&mut random_bytes);
        Self { request_len: size, ..Self::repeating(&random_bytes, ExpectedReply::Echo) }
    }

    /// The same non-empty request every time.
    pub fn repeating(request: &[u8], reply: ExpectedReply) -> Self {
        let period = request.len();
        let stream = request.iter().copied().cycle().take(period + CHUNK_SIZE).collect();
        Self { stream, period, request_len: period, reply }
    }

    pub fn request_len(&self) -> usize {
        self.request_len
    }

    /// Each connection starts at a different offset, so that a reply sent to the wrong connection is
    /// detected.
    pub fn cursor(&self, connection: usize) -> ExchangeCursor {
        let start = connection as u64 * self.request_len as u64;
        ExchangeCursor {
            sent: start,
            echoed: start,
            partial_echo: 0,
            partial_reply: Vec::new(),
            parser: ResponseParser::default(),
        }
    }

    /// The next `min(max_len, CHUNK_SIZE)` bytes to send.
    pub fn next_send_bytes(&self, cursor: &ExchangeCursor, max_len: usize) -> &[u8] {
        self.stream_at(cursor.sent, max_len.min(CHUNK_SIZE))
    }

    /// Validates up to `CHUNK_SIZE` received bytes, and returns how many replies they complete. Empty `data`
    /// means EOF.
    pub fn receive(&self, cursor: &mut ExchangeCursor, data: &[u8]) -> Result<usize> {
        match &self.reply {
            ExpectedReply::Http if data.is_empty() && cursor.parser.receive_eof() => Ok(1),
            _ if data.is_empty() => Err(ReplyError::Closed),
            ExpectedReply::Http => cursor.parser.receive(data),
            ExpectedReply::Echo => self.receive_echo(cursor, data),
            ExpectedReply::Framed { prefix, end } => receive_framed(cursor, data, prefix, end),
        }
    }

    fn stream_at(&self, position: u64, len: usize) -> &[u8] {
        &self.stream[(position % self.period as u64) as usize..][..len]
    }

    fn receive_echo(&self, cursor: &mut ExchangeCursor, data: &[u8]) -> Result<usize> {
        // Comparing one period at a time keeps the expected bytes in the L1 cache.
        for chunk in data.chunks(PATTERN_PERIOD) {
            if chunk != self.stream_at(cursor.echoed, chunk.len()) {
                let got = ReplyError::excerpt(chunk);
                return Err(ReplyError::Mismatch(format!(
                    "the reply is not an echo of the request: got \"{got}\""
                )));
            }
            cursor.echoed += chunk.len() as u64;
        }
        let pending = cursor.partial_echo + data.len();
        cursor.partial_echo = pending % self.request_len;
        Ok(pending / self.request_len)
    }
}

impl ExchangeCursor {
    pub fn advance(&mut self, sent: usize) {
        self.sent += sent as u64;
    }

    pub fn has_partial_reply(&self) -> bool {
        self.partial_echo > 0 || !self.partial_reply.is_empty() || self.parser.has_partial_response()
    }

    pub fn has_final_reply(&self) -> bool {
        self.parser.has_final_reply()
    }

    /// Rewinds to the start of the current request, after a reconnect.
    pub fn restart(&mut self, exchange: &Exchange) {
        self.sent -= self.sent % exchange.request_len as u64;
        self.parser = ResponseParser::default();
    }
}

impl ReplyEnd {
    /// The length of the first reply in `data`. The first `searched` bytes contain no complete reply.
    fn find(&self, data: &[u8], searched: usize) -> Option<usize> {
        match self {
            Self::Length(len) => (data.len() >= *len).then_some(*len),
            Self::Delimiter(delimiter) => {
                let from = searched.saturating_sub(delimiter.len());
                memchr::memmem::find(&data[from..], delimiter).map(|at| from + at + delimiter.len())
            }
        }
    }
}

fn receive_framed(cursor: &mut ExchangeCursor, data: &[u8], prefix: &[u8], end: &ReplyEnd) -> Result<usize> {
    let buffer = &mut cursor.partial_reply;
    let mut searched = buffer.len();
    buffer.extend_from_slice(data);
    let mut replies = 0;
    let mut start = 0;
    while let Some(len) = end.find(&buffer[start..], searched) {
        let reply = &buffer[start..][..len];
        if !reply.starts_with(prefix) {
            let [reply, prefix] = [reply, prefix].map(ReplyError::excerpt);
            return Err(ReplyError::Mismatch(format!(
                "the reply \"{reply}\" does not start with \"{prefix}\""
            )));
        }
        replies += 1;
        start += len;
        searched = 0;
    }
    buffer.drain(..start);
    if matches!(end, ReplyEnd::Delimiter(_)) && buffer.len() > MAX_DELIMITED_REPLY_LEN {
        let mebibytes = MAX_DELIMITED_REPLY_LEN >> 20;
        return Err(ReplyError::Mismatch(format!("the reply has no delimiter in its first {mebibytes} MiB")));
    }
    Ok(replies)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_echo_of_another_connections_request_is_rejected() {
        let exchange = Exchange::echo(64);
        let request = exchange.next_send_bytes(&exchange.cursor(0), 64);
        assert_eq!(exchange.receive(&mut exchange.cursor(0), request).unwrap(), 1);
        assert!(exchange.receive(&mut exchange.cursor(1), request).is_err());
    }

    #[test]
    fn delimited_replies_are_counted_however_they_are_split() {
        let end = ReplyEnd::Delimiter(b"\r\n\r\n".to_vec());
        let exchange = Exchange::repeating(b"?", ExpectedReply::Framed { prefix: b"+".to_vec(), end });
        let replies = b"+a\r\nb\r\n\r\n+\r\n\r\n+c\r\n\r\r\n\r\n";
        for size in 1..=replies.len() {
            let mut cursor = exchange.cursor(0);
            let chunks = replies.chunks(size);
            let count: usize = chunks.map(|data| exchange.receive(&mut cursor, data).unwrap()).sum();
            assert_eq!((count, cursor.has_partial_reply()), (3, false), "chunks of {size}");
        }
    }
}
