//! HTTP/1.1 and HTTP/2 through [hyper], on a loop's [streams](crate::asynchronous::Stream).
//!
//! ```no_run
//! use axum::{Router, routing::get};
//!
//! fn main() -> Result<(), ringloop::Error> {
//!     let group = ringloop::EventLoopGroup::new()?;
//!     group.listen_http("127.0.0.1:8080", Router::new().route("/", get(async || "hello")))?;
//!     group.run_until_signal()
//! }
//! ```
//!
//! Services can use tokio as they do under `axum::serve`. The [guide](crate::asynchronous#http) has the rest.

mod any_thread;
mod axum_support;
mod client_info;
mod connection;
mod glue;
mod http1;
mod limits;
mod memory;
#[cfg(not(ringloop_boundary))]
mod methods;
mod responses;
mod server;
mod service;
mod supervisor;
mod task;
mod transport;

pub use glue::{Executor, Timer};
pub use hyper;
pub use server::Http;
pub use service::{HttpService, MakeHttpService};
