//! The interface between the loop and a backend, and the types that all backends use.

pub(crate) mod buffer;
mod context;
mod contract;
mod eventfd;
mod pipe;
mod timerfd;

pub(crate) use buffer::{Buffer, READ_SIZE};
#[cfg(feature = "io-uring")]
pub(crate) use buffer::{BufferOrigin, allocate_page_aligned};
pub(crate) use context::Context;
pub use contract::Interest;
pub(crate) use contract::{
    DispatchStage, Due, End, Event, INITIAL_SOCKETS, Kind, Outgoing, Readiness, Selector, SocketId, Token,
    accept_backlog,
};
pub(crate) use pipe::{Pipe, is_call_unsupported};
pub(crate) use timerfd::TimerFd;
