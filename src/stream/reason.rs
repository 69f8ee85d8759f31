//! Why a connection ended.

use std::error::Error;
use std::io;

use educe::Educe;
use strum::{Display, EnumDiscriminants, IntoStaticStr, VariantNames};

use crate::counters::CLOSE_REASON_SLOTS;
use crate::error::clone_io_error;

const _: () = assert!(CloseReason::NAMES.len() <= CLOSE_REASON_SLOTS);

type BoxError = Box<dyn Error + Send + Sync>;

/// Why a connection ended.
///
/// In a clone, an error keeps its OS code, or else its kind and its message.
#[derive(Debug, Display, Educe, EnumDiscriminants)]
#[educe(Clone)]
#[strum_discriminants(
    name(Name),
    vis(),
    derive(IntoStaticStr, VariantNames),
    strum(serialize_all = "snake_case")
)]
#[non_exhaustive]
pub enum CloseReason {
    /// This side closed it.
    #[strum(to_string = "closed by this side")]
    Local,
    /// The peer finished sending, and this side then closed it.
    #[strum(to_string = "closed by the peer")]
    Peer,
    /// The loop shut down.
    #[strum(to_string = "the loop shut down")]
    Shutdown,
    /// This side aborted it.
    #[strum(to_string = "aborted by this side")]
    Aborted,
    /// It could not be established. A timeout has the kind [`io::ErrorKind::TimedOut`].
    #[strum(to_string = "{0}")]
    ConnectFailed(#[educe(Clone(method(clone_io_error)))] io::Error),
    /// A read or a write failed, as after a reset.
    #[strum(to_string = "{0}")]
    Io(#[educe(Clone(method(clone_io_error)))] io::Error),
    /// The peer violated the protocol: the error passed to
    /// [`Conn::close_with_error`](crate::Conn::close_with_error), or one from a [`Layer`](crate::Layer).
    #[strum(to_string = "protocol error: {0}")]
    Protocol(#[educe(Clone(method(clone_error)))] BoxError),
    /// Unconsumed input exceeded [`Options::max_input`](crate::Options::max_input). Contains that limit.
    #[strum(to_string = "unconsumed input exceeded max_input ({0} bytes)")]
    InputLimit(usize),
    /// The send queue exceeded [`Options::max_output`](crate::Options::max_output). Contains that limit.
    #[strum(to_string = "send queue exceeded max_output ({0} bytes)")]
    OutputLimit(usize),
    /// A frame exceeded the framing's maximum size. Contains that limit.
    #[strum(to_string = "frame exceeded the maximum frame size ({0} bytes)")]
    FrameLimit(usize),
    /// A subscriber's send queue exceeded its broadcast's limit. Contains that limit.
    #[strum(to_string = "subscriber's send queue exceeded the broadcast's limit ({0} bytes)")]
    SlowSubscriber(usize),
    /// The peer accepted no bytes for [`Options::write_timeout`](crate::Options::write_timeout).
    #[strum(to_string = "peer accepted no bytes within write_timeout")]
    WriteTimeout,
    /// During a close, the peer accepted no bytes for [`Options::close_timeout`](crate::Options::close_timeout).
    #[strum(to_string = "peer accepted no bytes within close_timeout")]
    CloseTimeout,
    /// A callback, or work that the connection started, panicked.
    #[strum(to_string = "the handler panicked")]
    Panic,
    /// A layer's handshake took longer than [`Options::handshake_timeout`](crate::Options::handshake_timeout).
    #[strum(to_string = "handshake not completed within handshake_timeout")]
    HandshakeTimeout,
    /// The stream ended inside a frame, or without a layer's close message, such as TLS's `close_notify`. So it may
    /// be incomplete.
    #[strum(
        to_string = "the stream was truncated: it ended inside a frame, or without a closing message such as close_notify"
    )]
    Truncated,
    /// The process exhausted its [`buffer_budget`](crate::buffer_budget), and the connection held memory without
    /// making progress, or was among the newest when not all could complete. Contains the budget.
    #[strum(to_string = "connection closed to free memory: buffer usage reached buffer_budget ({0} bytes)")]
    MemoryLimit(usize),
    /// The peer began a layer's frame, and sent nothing more for
    /// [`Options::frame_timeout`](crate::Options::frame_timeout).
    #[strum(to_string = "no further bytes of a partial frame received within frame_timeout")]
    FrameTimeout,
    /// A [`Reply`](crate::Reply) was dropped, and neither sent nor cancelled.
    #[strum(to_string = "a deferred reply was dropped without a call of send or cancel")]
    ReplyDropped,
}

fn clone_error(error: &BoxError) -> BoxError {
    error.to_string().into()
}

impl CloseReason {
    pub(crate) const NAMES: &'static [&'static str] = Name::VARIANTS;

    /// Converts a user's error, which may itself be a `CloseReason`.
    pub(crate) fn from_error(error: BoxError) -> Self {
        error.downcast().map_or_else(Self::Protocol, |reason| *reason)
    }

    /// The variant's index in [`Self::NAMES`].
    pub(crate) fn index(&self) -> usize {
        Name::from(self) as usize
    }

    /// The variant's name in snake case, as used in [`Metrics`](crate::Metrics).
    pub fn name(&self) -> &'static str {
        Name::from(self).into()
    }

    /// Whether it is an error, as opposed to a close or abort by either side, or a shutdown.
    pub fn is_error(&self) -> bool {
        !matches!(self, Self::Local | Self::Peer | Self::Shutdown | Self::Aborted)
    }

    /// The nearest kind of I/O error.
    pub(crate) fn io_kind(&self) -> io::ErrorKind {
        match self {
            Self::ConnectFailed(error) | Self::Io(error) => error.kind(),
            Self::WriteTimeout | Self::CloseTimeout | Self::HandshakeTimeout | Self::FrameTimeout => {
                io::ErrorKind::TimedOut
            }
            Self::Truncated => io::ErrorKind::UnexpectedEof,
            Self::Protocol(_) | Self::InputLimit(_) | Self::FrameLimit(_) => io::ErrorKind::InvalidData,
            _ => io::ErrorKind::ConnectionAborted,
        }
    }
}

impl Error for CloseReason {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::ConnectFailed(error) | Self::Io(error) => Some(error),
            Self::Protocol(error) => Some(&**error),
            _ => None,
        }
    }
}

impl From<CloseReason> for io::Error {
    fn from(reason: CloseReason) -> Self {
        match reason {
            CloseReason::ConnectFailed(error) | CloseReason::Io(error) => error,
            reason => Self::new(reason.io_kind(), reason),
        }
    }
}
