//! Compiles `src/websocket` against the public API of ringloop.

pub use ringloop::*;

#[path = "../../src/websocket/mod.rs"]
pub mod websocket;
