//! Compiles `src/http` against the public API of ringloop.

pub use ringloop::*;

#[path = "../../src/http/mod.rs"]
pub mod http;
