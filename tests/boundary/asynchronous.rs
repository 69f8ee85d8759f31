//! Compiles `src/asynchronous` against the public API of ringloop.

pub use ringloop::*;

#[path = "../../src/asynchronous/mod.rs"]
pub mod asynchronous;
