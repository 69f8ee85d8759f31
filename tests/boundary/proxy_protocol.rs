//! Compiles `src/proxy_protocol.rs` against the public API of ringloop.

pub use ringloop::*;

#[path = "../../src/proxy_protocol.rs"]
pub mod proxy_protocol;
