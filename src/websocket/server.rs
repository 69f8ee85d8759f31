//! The server side of the opening handshake (RFC 6455, section 4.2).

use std::fmt::Display;
use std::sync::Arc;

use http::header::{self, HeaderMap};
use http::{StatusCode, Uri};

use super::head::{self, ExtraHeaders, HeadError, HeadReader, MAX_HEADERS, VERSION};
use super::settings::HandshakeSettings;
use crate::{LayerError, Outbound};

/// A client's valid request for a WebSocket, from
/// [`Conn::websocket_request`](crate::Conn::websocket_request).
#[derive(Clone, Debug)]
pub struct Request {
    target: Uri,
    headers: HeaderMap,
}

impl Request {
    /// The path as it was sent, still percent-encoded.
    pub fn path(&self) -> &str {
        self.target.path()
    }

    /// The query string after the `?`, still percent-encoded.
    pub fn query(&self) -> Option<&str> {
        self.target.query()
    }

    /// The first value of a header, if it is UTF-8. `name` is case-insensitive.
    pub fn header(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.headers.get(name)?.as_bytes()).ok()
    }

    /// Every header.
    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }

    /// The subprotocols that the client offers, in its order.
    pub fn protocols(&self) -> impl Iterator<Item = &str> {
        head::split_list(&self.headers, header::SEC_WEBSOCKET_PROTOCOL)
    }

    /// Subprotocol names are case-sensitive (RFC 7936).
    fn has_protocol(&self, protocol: &str) -> bool {
        self.protocols().any(|offer| offer == protocol)
    }

    /// Returns the request and its length, or `None` if it is incomplete.
    fn parse(reader: &mut HeadReader, data: &[u8]) -> Result<Option<(Self, usize)>, BadRequest> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Request::new(&mut headers);
        let Some(length) = reader.read(data, |data| parsed.parse(data))? else { return Ok(None) };
        if parsed.method != Some("GET") {
            return Err(BadRequest::new(StatusCode::METHOD_NOT_ALLOWED, "the method is not GET"));
        }
        if parsed.version != Some(1) {
            return Err(BadRequest::new(StatusCode::BAD_REQUEST, "the version is not HTTP/1.1"));
        }
        let target = parsed.path.unwrap_or_default().parse().map_err(HeadError::malformed)?;
        let request = Self { target, headers: head::to_header_map(parsed.headers)? };
        request.validate()?;
        Ok(Some((request, length)))
    }

    fn validate(&self) -> Result<(), BadRequest> {
        let headers = &self.headers;
        let has_body = headers.contains_key(header::TRANSFER_ENCODING)
            || headers.get_all(header::CONTENT_LENGTH).iter().any(|length| length != "0");
        let (status, cause) = if !head::list_contains(headers, header::UPGRADE, "websocket") {
            (StatusCode::UPGRADE_REQUIRED, "missing \"Upgrade: websocket\"")
        } else if !head::list_contains(headers, header::CONNECTION, "upgrade") {
            (StatusCode::UPGRADE_REQUIRED, "missing \"Connection: Upgrade\"")
        } else if head::get_single_value(headers, header::SEC_WEBSOCKET_VERSION) != Some(VERSION.as_bytes()) {
            (StatusCode::UPGRADE_REQUIRED, "Sec-WebSocket-Version is not 13")
        } else if !head::get_single_value(headers, header::SEC_WEBSOCKET_KEY).is_some_and(head::is_valid_key)
        {
            (StatusCode::BAD_REQUEST, "expected one Sec-WebSocket-Key of 16 bytes in base64")
        } else if head::get_single_value(headers, header::HOST).is_none() {
            (StatusCode::BAD_REQUEST, "expected one Host header")
        } else if !self.path().starts_with('/') {
            (StatusCode::BAD_REQUEST, "the request target is not a path")
        } else if has_body {
            (StatusCode::BAD_REQUEST, "the request has a body")
        } else {
            return Ok(());
        };
        Err(BadRequest::new(status, cause))
    }
}

struct BadRequest {
    status: StatusCode,
    message: String,
}

impl BadRequest {
    fn new(status: StatusCode, cause: impl Display) -> Self {
        Self { status, message: format!("bad WebSocket request: {cause}") }
    }
}

impl From<HeadError> for BadRequest {
    fn from(error: HeadError) -> Self {
        match error {
            HeadError::TooLarge => Self::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, error),
            HeadError::Malformed(_) => Self::new(StatusCode::BAD_REQUEST, error),
        }
    }
}

/// A handler's response to a [`Request`], for [`Conn::websocket_respond`](crate::Conn::websocket_respond).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Response {
    refusal_status: Option<u16>,
    protocol: Option<Arc<str>>,
    headers: ExtraHeaders,
}

impl Response {
    /// Accepts the request. This is the default if the handler does not respond.
    pub fn accept() -> Self {
        Self::default()
    }

    /// Responds with an HTTP `status` from 200 to 599, and closes the connection.
    pub fn refuse(status: u16) -> Self {
        Self { refusal_status: Some(status), ..Self::default() }
    }

    /// Selects one of the subprotocols that the client [offers](Request::protocols). Names are
    /// case-sensitive.
    pub fn protocol(self, protocol: &str) -> Self {
        Self { protocol: Some(protocol.into()), ..self }
    }

    /// Adds a header. It must not be one that the handshake sets, or contain a control character.
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.headers.add(name, value.as_ref());
        self
    }

    /// Returns the status to send.
    fn validate(&self, request: &Request) -> Result<StatusCode, String> {
        self.headers.validate()?;
        if let Some(protocol) = self.protocol.as_deref().filter(|name| !request.has_protocol(name)) {
            return Err(format!("the WebSocket client did not offer the subprotocol {protocol:?}"));
        }
        let Some(status) = self.refusal_status else { return Ok(StatusCode::SWITCHING_PROTOCOLS) };
        let valid = StatusCode::from_u16(status).ok().filter(|status| (200..600).contains(&status.as_u16()));
        valid.ok_or_else(|| format!("cannot refuse a WebSocket with the status {status}; use 200 to 599"))
    }
}

/// The result of `ServerHandshake::respond`.
pub enum HandshakeOutcome {
    Accepted { protocol: Option<Arc<str>> },
    Refused,
}

pub struct ServerHandshake {
    settings: Arc<HandshakeSettings>,
    reader: HeadReader,
    request: Option<Request>,
}

impl ServerHandshake {
    pub fn new(settings: Arc<HandshakeSettings>) -> Self {
        Self { settings, reader: HeadReader::default(), request: None }
    }

    pub fn request(&self) -> Option<&Request> {
        self.request.as_ref()
    }

    /// Returns the request's length once it is complete. Writes the error response for an invalid request.
    pub fn read_request(
        &mut self,
        data: &[u8],
        outbound: &mut Outbound<'_>,
    ) -> Result<Option<usize>, LayerError> {
        match Request::parse(&mut self.reader, data) {
            Ok(None) => Ok(None),
            Ok(Some((request, length))) => {
                self.request = Some(request);
                Ok(Some(length))
            }
            Err(BadRequest { status, message }) => {
                let mut headers = ExtraHeaders::default();
                if status == StatusCode::METHOD_NOT_ALLOWED {
                    headers.add("Allow", b"GET");
                }
                // The method may be HEAD, whose response has no body.
                let body = if status == StatusCode::METHOD_NOT_ALLOWED { "" } else { &message };
                self.write_refusal(status, &headers, body, outbound);
                Err(message.into())
            }
        }
    }

    /// The subprotocol to use if the handler selects none.
    pub fn default_protocol(&self) -> Option<Arc<str>> {
        let request = self.request.as_ref()?;
        self.settings.protocols.iter().find(|protocol| request.has_protocol(protocol)).cloned()
    }

    /// If `response` is invalid, writes a 500 response and returns the error.
    pub fn respond(
        &self,
        response: &Response,
        outbound: &mut Outbound<'_>,
    ) -> Result<HandshakeOutcome, String> {
        let request = self.request.as_ref().ok_or("no WebSocket request has been received yet")?;
        let status = response.validate(request).inspect_err(|_| {
            self.write_refusal(StatusCode::INTERNAL_SERVER_ERROR, &ExtraHeaders::default(), "", outbound);
        })?;
        if status != StatusCode::SWITCHING_PROTOCOLS {
            self.write_refusal(status, &response.headers, "", outbound);
            return Ok(HandshakeOutcome::Refused);
        }
        let protocol = response.protocol.clone().or_else(|| self.default_protocol());
        let accept_key = head::compute_accept_key(request.headers[header::SEC_WEBSOCKET_KEY].as_bytes());
        let mut lines =
            format!("Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: {accept_key}\r\n");
        if let Some(protocol) = &protocol {
            lines += &format!("Sec-WebSocket-Protocol: {protocol}\r\n");
        }
        self.write_head(status, &lines, &response.headers, outbound);
        Ok(HandshakeOutcome::Accepted { protocol })
    }

    fn write_refusal(
        &self,
        status: StatusCode,
        headers: &ExtraHeaders,
        body: &str,
        outbound: &mut Outbound<'_>,
    ) {
        let mut lines = match status {
            StatusCode::UPGRADE_REQUIRED => format!(
                "Upgrade: websocket\r\nConnection: Upgrade, close\r\nSec-WebSocket-Version: {VERSION}\r\n"
            ),
            _ => "Connection: close\r\n".into(),
        };
        if !body.is_empty() {
            lines += "Content-Type: text/plain\r\n";
        }
        lines += &format!("Content-Length: {}\r\n", body.len());
        self.write_head(status, &lines, headers, outbound);
        outbound.write(body.as_bytes());
    }

    fn write_head(&self, status: StatusCode, lines: &str, extra: &ExtraHeaders, outbound: &mut Outbound<'_>) {
        let code = status.as_str();
        let phrase = status.canonical_reason().unwrap_or_default();
        outbound.write(format!("HTTP/1.1 {code} {phrase}\r\n{lines}").as_bytes());
        self.settings.headers.write(outbound);
        extra.write(outbound);
        outbound.write(b"\r\n");
    }
}
