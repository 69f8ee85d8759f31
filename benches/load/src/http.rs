//! Frames HTTP/1.1 responses. Bodies are discarded.

use httparse::{EMPTY_HEADER, Response, Status};

use super::reply_error::ReplyError;

const MAX_HEADERS: usize = 128;
const MAX_HEAD_LEN: usize = 64 << 10;

/// The incremental parser of one connection's responses.
#[derive(Debug, Default)]
pub struct ResponseParser {
    state: ParseState,
    /// An incomplete head, chunk-size line or trailer section.
    unparsed: Vec<u8>,
    /// The server closes the connection after the current response.
    is_last: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum ParseState {
    #[default]
    Head,
    /// The number of bytes remaining.
    Body(u64),
    BodyUntilClose,
    ChunkSize,
    /// The number of bytes remaining, including the CRLF.
    Chunk(u64),
    Trailers,
    /// The final response is complete.
    Closed,
}

const COMPLETE: ParseState = ParseState::Body(0);

impl ResponseParser {
    pub fn has_final_reply(&self) -> bool {
        self.state == ParseState::Closed
    }

    pub fn has_partial_response(&self) -> bool {
        !matches!(self.state, ParseState::Head | ParseState::Closed) || !self.unparsed.is_empty()
    }

    /// Returns how many responses `data` completes.
    pub fn receive(&mut self, mut data: &[u8]) -> Result<usize, ReplyError> {
        let mut complete_count = 0;
        while !data.is_empty() {
            let length = data.len() as u64;
            let (consumed, next) = match self.state {
                ParseState::Body(remaining) => {
                    (remaining.min(length) as usize, ParseState::Body(remaining.saturating_sub(length)))
                }
                ParseState::Chunk(remaining) if remaining <= length => {
                    (remaining as usize, ParseState::ChunkSize)
                }
                ParseState::Chunk(remaining) => (data.len(), ParseState::Chunk(remaining - length)),
                ParseState::BodyUntilClose => (data.len(), self.state),
                ParseState::Head | ParseState::ChunkSize | ParseState::Trailers => self.receive_text(data)?,
                ParseState::Closed => return Err(ReplyError::ExtraData),
            };
            data = &data[consumed..];
            self.state = next;
            if self.state == COMPLETE {
                complete_count += 1;
                self.state = if self.is_last { ParseState::Closed } else { ParseState::Head };
            }
        }
        Ok(complete_count)
    }

    /// Returns whether EOF completes a response.
    pub fn receive_eof(&mut self) -> bool {
        std::mem::replace(&mut self.state, ParseState::Closed) == ParseState::BodyUntilClose
    }

    /// Returns the number of bytes of `data` consumed, and the next state.
    fn receive_text(&mut self, data: &[u8]) -> Result<(usize, ParseState), ReplyError> {
        let mut text = std::mem::take(&mut self.unparsed);
        let buffered_len = text.len();
        if buffered_len > 0 {
            text.extend_from_slice(data);
        }
        match self.parse(if buffered_len > 0 { &text } else { data })? {
            Status::Complete((length, next)) => Ok((length - buffered_len, next)),
            Status::Partial if buffered_len > MAX_HEAD_LEN => {
                Err(malformed_error(format!("its head exceeds {MAX_HEAD_LEN} bytes"), &text))
            }
            Status::Partial => {
                self.unparsed = if buffered_len > 0 { text } else { data.to_vec() };
                Ok((data.len(), self.state))
            }
        }
    }

    fn parse(&mut self, text: &[u8]) -> Result<Status<(usize, ParseState)>, ReplyError> {
        let mut headers = [EMPTY_HEADER; MAX_HEADERS];
        let parsed = match self.state {
            ParseState::ChunkSize => {
                match httparse::parse_chunk_size(text).map_err(|error| malformed_error(error, text))? {
                    Status::Complete((length, 0)) => (length, ParseState::Trailers),
                    Status::Complete((length, size)) => (length, ParseState::Chunk(size.saturating_add(2))),
                    Status::Partial => return Ok(Status::Partial),
                }
            }
            ParseState::Trailers => {
                match httparse::parse_headers(text, &mut headers)
                    .map_err(|error| malformed_error(error, text))?
                {
                    Status::Complete((length, _)) => (length, COMPLETE),
                    Status::Partial => return Ok(Status::Partial),
                }
            }
            _ => {
                let mut head = Response::new(&mut headers);
                match head.parse(text).map_err(|error| malformed_error(error, text))? {
                    Status::Complete(length) => (length, self.on_head(&head)?),
                    Status::Partial => return Ok(Status::Partial),
                }
            }
        };
        Ok(Status::Complete(parsed))
    }

    /// Returns the state that follows `head`.
    fn on_head(&mut self, head: &Response<'_, '_>) -> Result<ParseState, ReplyError> {
        let values = |name| {
            let named = head.headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
            named.flat_map(|header| header.value.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
        };
        let has = |name, token: &[u8]| values(name).any(|value| value.eq_ignore_ascii_case(token));
        self.is_last =
            has("connection", b"close") || (head.version == Some(0) && !has("connection", b"keep-alive"));
        Ok(match (head.code.unwrap_or_default(), values("content-length").next()) {
            (100 | 102..200, _) => ParseState::Head,
            (204, _) => COMPLETE,
            (200..300, _) if has("transfer-encoding", b"chunked") => ParseState::ChunkSize,
            (200..300, Some(length)) => {
                let number = str::from_utf8(length).ok().and_then(|length| length.parse().ok());
                ParseState::Body(number.ok_or_else(|| malformed_error("invalid Content-Length", length))?)
            }
            (200..300, None) => ParseState::BodyUntilClose,
            (code, _) => {
                let reason = ReplyError::excerpt(head.reason.unwrap_or_default().as_bytes());
                return Err(ReplyError::Mismatch(format!("the server answered {code} {reason}")));
            }
        })
    }
}

fn malformed_error(cause: impl std::fmt::Display, text: &[u8]) -> ReplyError {
    ReplyError::Mismatch(format!(
        "the reply is not HTTP/1.1 ({cause}): got \"{}\"",
        ReplyError::excerpt(text)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn responses_are_counted_however_they_are_framed_and_split() {
        let stream = b"HTTP/1.1 200 OK\r\ncontent-LENGTH: 5\r\n\r\nHTTP/\
            HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n\
            HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n\
            HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, Chunked\r\n\r\n3;a=b\r\n0\r\n\r\n0\r\nSum: 1\r\n\r\n\
            HTTP/1.1 200 OK\r\nConnection: Close\r\nContent-Length: 1\r\n\r\n!";
        for size in 1..=stream.len() {
            let mut parser = ResponseParser::default();
            let count: usize = stream.chunks(size).map(|data| parser.receive(data).unwrap()).sum();
            assert_eq!(
                (count, parser.has_partial_response(), parser.has_final_reply()),
                (5, false, true),
                "{size}"
            );
        }
    }

    #[test]
    fn eof_completes_only_a_body_without_content_length() {
        for (header, is_complete) in [("", true), ("Content-Length: 9\r\n", false)] {
            let mut parser = ResponseParser::default();
            assert_eq!(parser.receive(format!("HTTP/1.0 200 OK\r\n{header}\r\nbody").as_bytes()).unwrap(), 0);
            assert_eq!(parser.receive_eof(), is_complete);
        }
    }

    #[test]
    fn error_statuses_and_malformed_responses_are_rejected() {
        for (reply, cause) in [
            ("HTTP/1.1 404 Not Found\r\n\r\n", "404 Not Found"),
            ("+PONG\r\n", "not HTTP/1.1"),
            ("HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n", "Content-Length"),
            ("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nxyz\r\n", "chunk size"),
        ] {
            let error = ResponseParser::default().receive(reply.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
