//! An event loop for low-latency Linux servers: the task, scheduled and tail queues of Netty's
//! `NioEventLoop`, over io_uring, with a fallback to epoll.
//!
//! ```no_run
//! use ringloop::{Conn, EventLoopGroup, Handler};
//!
//! struct Echo;
//!
//! impl Handler for Echo {
//!     fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
//!         conn.write(data);
//!         data.len() // bytes consumed; the rest is delivered again with the next read
//!     }
//! }
//!
//! fn main() -> Result<(), ringloop::Error> {
//!     let group = EventLoopGroup::new()?;
//!     let server = group.listen("127.0.0.1:7000", || Echo)?;
//!     println!("listening on {} with {}", server.local_addr(), group.backend());
//!     group.run_until_signal()
//! }
//! ```
//!
//! | To | See |
//! |---|---|
//! | serve connections | [`EventLoopGroup`], [`Handler`], [`Conn`], [`Options`] |
//! | run tasks and timers | [`EventLoop`] from any thread, and [`local`] on a loop's own |
//! | choose the backend, the wait policy and the threads | [`Builder`] |
//! | monitor a running loop | [`Metrics`], [`Stall`] |
//! | test handlers without sockets | [`testing`] |

#[cfg(feature = "async")]
pub mod asynchronous;
mod backend;
mod broadcast;
mod buffer;
mod clock;
mod counters;
pub mod doctor;
mod error;
mod event_loop;
pub mod extension;
#[path = "../fallback/mod.rs"]
mod fallback;
mod framing;
#[cfg(feature = "hyper")]
pub mod http;
mod limits;
pub mod local;
#[cfg(doctest)]
mod manual;
mod memory;
mod net;
mod panic;
mod proxy_protocol;
#[cfg(feature = "io-uring")]
#[path = "../ring/mod.rs"]
mod ring;
mod selector;
mod stream;
mod sync;
mod sys;
mod task;
pub mod testing;
mod threads;
#[cfg(feature = "tls")]
mod tls;
mod trim;
#[cfg(feature = "websocket")]
pub mod websocket;

pub use backend::{Backend, BackendInfo, KernelFeature};
pub use broadcast::{Broadcast, BroadcastOptions, SlowPolicy};
pub use bytes::{self, Bytes};
pub use error::{Error, ErrorKind};
pub use event_loop::{Builder, EventLoop, EventLoopGroup, LocalLoop, Metrics, Signal, Stall, Wait};
pub use framing::{Frames, Framing};
pub use memory::{buffer_budget, buffer_usage, set_buffer_budget};
pub use net::udp::{Datagram, DatagramHandler, Ecn, Udp, UdpHandle, UdpOptions};
pub use net::{
    Conn, ConnHandle, ConnId, Endpoint, FileSource, Handler, OutputGuard, PauseGuard, Server, Watch,
};
pub use panic::Panic;
pub use proxy_protocol::ProxyProtocol;
pub use selector::Interest;
pub use socket2;
pub use stream::{
    CloseReason, Idle, IdleKind, Inbound, Layer, LayerError, LayerFactory, Message, MessageKind, Options,
    Outbound,
};
pub use sys::UnixCredentials;
pub use task::{JoinError, LocalTaskHandle, Refusal, Rejected, Reply, State, Status, TaskHandle, When};
#[cfg(feature = "tls")]
pub use {rustls, tls::TlsInfo};
