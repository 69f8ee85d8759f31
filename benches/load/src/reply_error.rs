//! Errors in a server's replies.

use std::fmt;
use std::time::Duration;

#[derive(Clone, Debug)]
pub enum ReplyError {
    /// Describes the unexpected reply.
    Mismatch(String),
    ExtraData,
    Closed,
    Timeout(Duration),
    Tls(String),
}

impl ReplyError {
    /// The first 32 bytes, escaped for an error message.
    pub fn excerpt(bytes: &[u8]) -> impl fmt::Display {
        bytes[..bytes.len().min(32)].escape_ascii()
    }
}

impl fmt::Display for ReplyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mismatch(message) => f.write_str(message),
            Self::ExtraData => f.write_str("the server sent more than one reply for a request"),
            Self::Closed => f.write_str("the server closed a connection"),
            Self::Timeout(timeout) => write!(f, "the server gave no complete reply within {timeout:?}"),
            Self::Tls(cause) => write!(f, "TLS failed: {cause}"),
        }
    }
}

impl std::error::Error for ReplyError {}
