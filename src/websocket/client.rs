//! The client side of the opening handshake (RFC 6455, section 4.1).

use std::error::Error;
use std::fmt::{self, Display};
use std::sync::Arc;

use http::StatusCode;
use http::header::{self, HeaderMap};
use http::uri::{Authority, PathAndQuery};

use super::head::{self, HeadError, HeadReader, MAX_HEADERS, VERSION};
use super::settings::HandshakeSettings;
use crate::{LayerError, Outbound};

/// A handshake response whose status is not 101. It is the error in a client's
/// [`CloseReason::Protocol`](crate::CloseReason::Protocol).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Refused {
    /// The HTTP status.
    pub status: StatusCode,
    /// The headers, such as `Location` or `Retry-After`.
    pub headers: HeaderMap,
}

impl Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the server refused the WebSocket with {}", self.status)
    }
}

impl Error for Refused {}

/// The `Host` header and the request target of a client's request.
#[derive(Clone, Debug)]
pub struct ClientTarget {
    pub host: String,
    pub path: String,
}

impl ClientTarget {
    fn validate(&self) -> Result<(), String> {
        let Self { host, path } = self;
        if host.parse::<Authority>().is_err() || host.contains('@') {
            return Err(format!(
                "the WebSocket host {host:?} is not a name or an address, with an optional port"
            ));
        }
        // `PathAndQuery` accepts and strips a fragment, which must not be sent.
        if !path.starts_with('/') || path.contains('#') || path.parse::<PathAndQuery>().is_err() {
            return Err(format!("the WebSocket path {path:?} must begin with \"/\" and be percent-encoded"));
        }
        Ok(())
    }
}

pub struct ClientHandshake {
    settings: Arc<HandshakeSettings>,
    /// The request line and the headers that precede `settings.headers`.
    request: String,
    expected_accept_key: String,
    reader: HeadReader,
    accepted: Option<AcceptedResponse>,
}

/// A valid response with status 101.
pub struct AcceptedResponse {
    pub headers: HeaderMap,
    pub protocol: Option<Arc<str>>,
}

impl ClientHandshake {
    pub fn new(settings: Arc<HandshakeSettings>, target: &ClientTarget) -> Result<Self, String> {
        target.validate()?;
        if let Some(name) = settings.protocols.iter().find(|name| !head::is_token(name)) {
            return Err(format!("the WebSocket subprotocol {name:?} is not a token"));
        }
        let ClientTarget { host, path } = target;
        let key = head::generate_key();
        let mut request = format!(
            "GET {path} HTTP/1.1\r\nHost: {host}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
             Sec-WebSocket-Key: {key}\r\nSec-WebSocket-Version: {VERSION}\r\n"
        );
        if !settings.protocols.is_empty() {
            request += &format!("Sec-WebSocket-Protocol: {}\r\n", settings.protocols.join(", "));
        }
        let expected_accept_key = head::compute_accept_key(key.as_bytes());
        Ok(Self { settings, request, expected_accept_key, reader: HeadReader::default(), accepted: None })
    }

    pub fn write_request(&self, outbound: &mut Outbound<'_>) {
        outbound.write(self.request.as_bytes());
        self.settings.headers.write(outbound);
        outbound.write(b"\r\n");
    }

    pub fn accepted(&self) -> Option<&AcceptedResponse> {
        self.accepted.as_ref()
    }

    /// Returns the response's length once it is complete. It may be an interim (1xx) response.
    pub fn read_response(&mut self, data: &[u8]) -> Result<Option<usize>, LayerError> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Response::new(&mut headers);
        let Some(length) =
            self.reader.read(data, |data| parsed.parse(data)).map_err(format_response_error)?
        else {
            return Ok(None);
        };
        let status = StatusCode::from_u16(parsed.code.unwrap_or_default())
            .map_err(|error| format_response_error(HeadError::malformed(error)))?;
        let headers = head::to_header_map(parsed.headers).map_err(format_response_error)?;
        if status == StatusCode::SWITCHING_PROTOCOLS {
            let protocol = self.validate_response(&headers).map_err(format_response_error)?;
            self.accepted = Some(AcceptedResponse { headers, protocol });
        } else if !status.is_informational() {
            return Err(Refused { status, headers }.into());
        }
        Ok(Some(length))
    }

    /// Returns the subprotocol that the server selected.
    fn validate_response(&self, headers: &HeaderMap) -> Result<Option<Arc<str>>, &'static str> {
        if !head::list_contains(headers, header::UPGRADE, "websocket") {
            return Err("missing \"Upgrade: websocket\"");
        }
        if !head::list_contains(headers, header::CONNECTION, "upgrade") {
            return Err("missing \"Connection: Upgrade\"");
        }
        if head::get_single_value(headers, header::SEC_WEBSOCKET_ACCEPT)
            != Some(self.expected_accept_key.as_bytes())
        {
            return Err("Sec-WebSocket-Accept does not match Sec-WebSocket-Key");
        }
        if head::split_list(headers, header::SEC_WEBSOCKET_EXTENSIONS).next().is_some() {
            return Err("Sec-WebSocket-Extensions has an extension that was not offered");
        }
        match head::split_list(headers, header::SEC_WEBSOCKET_PROTOCOL).collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [selected] => {
                let offer = self.settings.protocols.iter().find(|offer| offer.as_ref() == selected);
                offer
                    .cloned()
                    .map(Some)
                    .ok_or("Sec-WebSocket-Protocol has a subprotocol that was not offered")
            }
            _ => Err("Sec-WebSocket-Protocol has more than one subprotocol"),
        }
    }
}

fn format_response_error(cause: impl Display) -> String {
    format!("bad WebSocket response: {cause}")
}
