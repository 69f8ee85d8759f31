//! One payload for many connections, on any loops.

mod fan_out;
mod hub;
mod options;
mod pending;
mod subscribers;

pub use hub::Broadcast;
pub use options::{BroadcastOptions, SlowPolicy};
