//! The reactor: everything that a loop does with its sockets.
//!
//! 1. [`Table`](table::Table) holds the connections and runs no user code but their layers. [`Reactor`] runs the rest
//!    and holds no borrow meanwhile. So any callback may act on any connection of its loop.
//! 2. Callbacks never nest. What one causes for a connection waits for [`Reactor::flush`].
//! 3. A connection is freed only between callbacks.

mod accept_limit;
pub(crate) mod bind;
mod conn;
mod conn_handle;
mod conn_layers;
mod conn_mut;
mod conn_work;
mod dial;
mod dispatcher;
mod endpoint;
mod failover;
mod file;
mod guard;
mod handler;
mod handlers;
mod holders;
mod hooks;
mod id;
mod listener;
mod pressure;
mod progress;
mod reactor;
mod relay;
mod remote_writes;
mod server;
mod table;
pub(crate) mod udp;
mod watch;
mod work;

pub use conn::Conn;
pub(crate) use conn::Cursor;
pub use conn_handle::ConnHandle;
pub(crate) use conn_mut::{Attachment, ConnMut};
pub(crate) use dial::{Connector, Dial};
pub use dispatcher::yield_task;
pub(crate) use dispatcher::{Dispatcher, Slice};
pub use endpoint::Endpoint;
pub(crate) use failover::update_substitutes;
pub use file::FileSource;
pub use guard::{OutputGuard, PauseGuard};
pub use handler::Handler;
pub use id::ConnId;
pub(crate) use reactor::{Reactor, Schedule};
pub use server::Server;
pub(crate) use table::SENDS_PER_BATCH;
pub use watch::Watch;
pub(crate) use work::{BYTES_PER_MICRO, QUANTUM, SHORT_QUANTUM, SharedFlow, estimate_cost, to_nanos};
