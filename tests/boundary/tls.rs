//! Compiles `src/tls` against the public API of ringloop.

pub use ringloop::*;

#[path = "../../src/tls/mod.rs"]
pub mod tls;
