//! The values that a connection and its reactor exchange.

use super::message::MessageKind;
use super::options::Idle;
use super::reason::CloseReason;
use super::recv::InputBuffer;
use crate::clock::Time;

/// A pending handler callback.
pub(crate) enum ConnEvent {
    Open,
    /// Pass the input to `on_data`, then return it through `on_consumed`.
    Data(Box<InputBuffer>),
    /// Pass the message to `on_message`, then return it through `on_message_delivered`.
    Message(MessageKind, Box<InputBuffer>),
    /// Contains the unconsumed input.
    Eof(Option<Box<InputBuffer>>),
    Writability(bool),
    /// The number of requested flushes that have completed.
    Flushed(usize),
    Idle(Idle),
    Shutdown,
    Drained,
    /// The connection is about to close automatically. The handler can still add a guard.
    Finish,
    Close(CloseReason),
    /// Close the socket and remove the connection.
    Free,
}

/// What the reactor must do with bytes that were just received.
pub(crate) enum RecvOutcome {
    /// Pass them to `on_data`, then call `on_consumed`.
    Deliver,
    /// They were decoded, buffered for an [`ConnEvent::Data`], or discarded.
    Done,
    /// Like `Done`, but the connection is paused until a memory budget check admits it.
    Deferred,
}

/// The lengths of a socket's kernel queues, and the time of its last input.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SocketStatus {
    pub unread: usize,
    pub unacknowledged: usize,
    pub last_input: Time,
}
