//! Close frames, and the frame errors that cause one.

use std::error::Error;

use strum::Display;

use crate::{CloseReason, LayerError};

/// The maximum control frame payload, minus the 2-byte close code.
const MAX_REASON_LEN: usize = 123;

/// The code and the reason in a Close frame.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CloseFrame {
    /// One of the constants below, another registered code, or an application's from 3000 to 4999.
    pub code: u16,
    /// Human-readable text. It may be empty.
    pub reason: String,
}

impl CloseFrame {
    /// Normal closure.
    pub const NORMAL: u16 = 1000;
    /// A server is shutting down, or a browser has left the page.
    pub const GOING_AWAY: u16 = 1001;
    /// A frame violated the WebSocket protocol.
    pub const PROTOCOL_ERROR: u16 = 1002;
    /// The endpoint does not accept this message type.
    pub const UNSUPPORTED_DATA: u16 = 1003;
    /// The frame had no code.
    pub const NO_CODE: u16 = 1005;
    /// Text was not UTF-8.
    pub const INVALID_DATA: u16 = 1007;
    /// The peer violated an application policy.
    pub const POLICY_VIOLATION: u16 = 1008;
    /// A message exceeded the size limit.
    pub const TOO_BIG: u16 = 1009;
    /// The sender had an internal error.
    pub const INTERNAL_ERROR: u16 = 1011;
    /// The sender is overloaded.
    pub const TRY_AGAIN_LATER: u16 = 1013;

    /// Truncates `reason` to `MAX_REASON_LEN` bytes, at a character boundary.
    pub(super) fn new(code: u16, reason: &str) -> Self {
        let end = (0..=MAX_REASON_LEN).rfind(|end| reason.is_char_boundary(*end)).unwrap_or(0);
        Self { code, reason: reason[..end].to_owned() }
    }

    /// The frame's `reason` is empty, so that error messages do not leak to the peer.
    pub(super) fn for_reason(reason: &CloseReason) -> Self {
        let code = match reason {
            CloseReason::Local | CloseReason::Peer => Self::NORMAL,
            CloseReason::Shutdown => Self::GOING_AWAY,
            CloseReason::InputLimit(_) | CloseReason::FrameLimit(_) => Self::TOO_BIG,
            CloseReason::Protocol(_) => Self::POLICY_VIOLATION,
            _ => Self::INTERNAL_ERROR,
        };
        Self::new(code, "")
    }

    /// Whether `code` is allowed on the wire.
    pub(super) fn is_valid_code(code: u16) -> bool {
        matches!(code, 1000..=1003 | 1007..=1014 | 3000..=4999)
    }

    pub(super) fn parse(payload: &[u8]) -> Result<Self, FrameError> {
        let Some((code, reason)) = payload.split_first_chunk() else {
            return if payload.is_empty() {
                Ok(Self::new(Self::NO_CODE, ""))
            } else {
                Err(FrameError::TruncatedCloseCode)
            };
        };
        let code = u16::from_be_bytes(*code);
        if !Self::is_valid_code(code) {
            return Err(FrameError::InvalidCloseCode(code));
        }
        Ok(Self::new(code, str::from_utf8(reason).map_err(|_| FrameError::InvalidCloseReason)?))
    }

    pub(super) fn encode_payload(&self) -> Vec<u8> {
        match self.code {
            Self::NO_CODE => Vec::new(),
            code => [&code.to_be_bytes(), self.reason.as_bytes()].concat(),
        }
    }
}

/// An error in the frames received from the peer.
#[derive(Clone, Copy, Debug, Display)]
pub enum FrameError {
    #[strum(to_string = "a WebSocket frame has a reserved bit set, and no extension was negotiated")]
    ReservedBit,
    #[strum(to_string = "a WebSocket frame has the unknown opcode {0}")]
    UnknownOpcode(u8),
    #[strum(to_string = "a WebSocket control frame is fragmented")]
    FragmentedControl,
    #[strum(to_string = "a WebSocket control frame is longer than 125 bytes")]
    OversizedControl,
    #[strum(to_string = "a WebSocket frame from the client is not masked")]
    Unmasked,
    #[strum(to_string = "a WebSocket frame from the server is masked")]
    Masked,
    #[strum(to_string = "a WebSocket continuation frame has no message in progress")]
    UnexpectedContinuation,
    #[strum(to_string = "a WebSocket message starts before the previous one's final frame")]
    NestedMessage,
    #[strum(to_string = "a WebSocket message is longer than {0} bytes")]
    TooLong(usize),
    #[strum(to_string = "a WebSocket text message is not UTF-8")]
    InvalidText,
    #[strum(to_string = "a WebSocket Close frame has a 1-byte payload; a close code needs 2")]
    TruncatedCloseCode,
    #[strum(to_string = "a WebSocket Close frame has the invalid code {0}")]
    InvalidCloseCode(u16),
    #[strum(to_string = "the reason in a WebSocket Close frame is not UTF-8")]
    InvalidCloseReason,
    /// The protocol allows this, but the handler must not see a clean EOF after a partial message.
    #[strum(to_string = "the WebSocket peer closed in the middle of a message, with the code {0}")]
    ClosedInsideMessage(u16),
}

impl Error for FrameError {}

impl FrameError {
    pub fn to_close_frame(self) -> CloseFrame {
        let code = match self {
            Self::ClosedInsideMessage(code) => return CloseFrame::new(code, ""),
            Self::TooLong(_) => CloseFrame::TOO_BIG,
            Self::InvalidText | Self::InvalidCloseReason => CloseFrame::INVALID_DATA,
            _ => CloseFrame::PROTOCOL_ERROR,
        };
        CloseFrame::new(code, &self.to_string())
    }

    pub fn into_error(self) -> LayerError {
        match self {
            Self::TooLong(limit) => CloseReason::FrameLimit(limit).into(),
            _ => self.into(),
        }
    }
}
