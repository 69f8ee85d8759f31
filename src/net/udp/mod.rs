//! UDP sockets: a readiness watch and batched system calls, the same on every backend.

mod driver;
mod ecn;
mod handle;
mod handler;
mod open;
mod options;
mod queue;
mod raw;
mod received;
mod routes;
mod socket;
mod sys;
#[cfg(test)]
mod tests;

pub use ecn::Ecn;
pub use handle::UdpHandle;
pub use handler::{Datagram, DatagramHandler};
pub(crate) use open::{Side, start_here, start_on};
pub use options::UdpOptions;
pub use routes::ReplyRoute;
pub use socket::Udp;
