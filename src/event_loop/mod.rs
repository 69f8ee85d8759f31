//! The loop itself, its handles and its groups.

mod builder;
mod driver;
mod group;
mod group_state;
mod handle;
mod local_loop;
mod metrics;
pub(crate) mod on_signal;
mod parker;
mod shutdown;
mod signals;
mod termination;
mod trimmer;
pub(crate) mod udp;
mod wait;
mod watchdog;

pub use builder::Builder;
pub use group::EventLoopGroup;
pub(crate) use group_state::GroupState;
pub use handle::EventLoop;
pub(crate) use handle::WeakHandle;
pub use local_loop::LocalLoop;
pub use metrics::Metrics;
pub use on_signal::Signal;
pub use parker::{ParkObserver, Parker};
pub(crate) use parker::{ParkerHost, ParkerSlot};
pub use termination::DEFAULT_SHUTDOWN_TIMEOUT;
pub use wait::Wait;
pub use watchdog::Stall;
