//! Starts a server, generates load on it, and measures both sides.
//!
//! `ringloop bench` and `benches/peers` both use this crate, so the same code measures every server.

#![allow(missing_docs, missing_debug_implementations, reason = "the API is internal to ringloop")]

mod fan_out;
mod generator;
mod http;
mod poller;
mod schedule;
mod usage;

pub mod connection;
pub mod counters;
pub mod cpus;
pub mod exchange;
pub mod hello;
pub mod machine;
pub mod probe;
pub mod reply_error;
pub mod round;
pub mod server;
pub mod stats;
pub mod table;
pub mod tls;
pub mod units;
pub mod workload;
