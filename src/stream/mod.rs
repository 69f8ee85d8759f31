//! One connection's state: receiving, sending, timeouts and life cycle.
//!
//! This module makes no system calls, reads no clock and calls no handler. It does call layers, which do no I/O
//! either. [`Connection`] documents the order in which to call its methods.

mod actions;
mod buffers;
mod connection;
mod drain;
mod event;
mod file;
mod inbound;
mod layer;
mod layer_context;
mod layer_stage;
mod layers;
mod lifecycle;
mod memory_usage;
mod message;
mod options;
mod outbound;
mod output;
mod reason;
mod recv;
mod send;
mod send_queue;
#[cfg(test)]
mod tests;
mod timeouts;

pub(crate) use actions::Actions;
pub(crate) use buffers::Buffers;
pub(crate) use connection::{Connection, MERGE_LIMIT};
pub use drain::DRAIN_GRACE;
pub(crate) use event::{ConnEvent, RecvOutcome, SocketStatus};
pub(crate) use file::{FileAccess, FilePart};
pub use inbound::Inbound;
pub use layer::{Layer, LayerError, LayerFactory};
pub(crate) use lifecycle::{ConnRole, GuardKind, LoopShutdownStage};
pub use memory_usage::Direction;
pub(crate) use memory_usage::MemoryUsage;
pub use message::{Message, MessageKind};
pub(crate) use message::{SharedMessage, WriteUnit};
pub(crate) use options::SocketHook;
pub use options::{Idle, IdleKind, Options};
pub use outbound::Outbound;
pub(crate) use output::{MIN_DIRECT_SEND_LEN, MIN_SHARED_LEN, OutputBuffer, SLICES_PER_SEND};
pub use reason::CloseReason;
pub(crate) use recv::{ExchangeState, InputBuffer, PauseReasons, SearchProgress};
pub(crate) use send::BYTES_PER_SEND;
