#![doc = include_str!("../../docs/async.md")]

mod block_on;
mod bridge;
mod budget;
mod file;
mod halves;
mod join;
mod listener;
#[cfg(not(ringloop_boundary))]
mod methods;
mod outcome;
mod runtime;
mod schedule;
mod slot;
mod spawn;
mod stopping;
mod stream;
mod stream_id;
mod streams;
mod time;
mod tokio_clock;
mod tokio_parker;
mod tokio_runtime;
mod udp;
mod waiter;

pub use block_on::block_on;
pub use budget::yield_now;
pub use halves::{ReadHalf, WriteHalf};
pub use join::JoinHandle;
pub use listener::Listener;
pub use spawn::{spawn_blocking, spawn_detached, spawn_local};
pub use stopping::stopping;
pub use stream::Stream;
pub use stream_id::StreamStatus;
pub use time::{Elapsed, Interval, Sleep, Timeout, interval, sleep, sleep_until, timeout};
#[doc(no_inline)]
pub use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
pub use udp::UdpSocket;
