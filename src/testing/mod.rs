//! Tests handlers, tasks and timers with no sockets and a virtual clock.
//!
//! A [`TestLoop`] is the real loop with a simulated kernel. The test controls the remote end of each
//! connection through a [`Peer`]. Every call runs the loop until it is idle, so the next line can check the
//! result.
//!
//! ```
//! use std::time::Duration;
//! use ringloop::testing::TestLoop;
//! use ringloop::{Conn, Handler, Idle, IdleKind, Options};
//!
//! struct Uppercase;
//!
//! impl Handler for Uppercase {
//!     fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
//!         conn.write(&data.to_ascii_uppercase());
//!         data.len()
//!     }
//!
//!     fn on_idle(&mut self, conn: &mut Conn<'_>, _: Idle) {
//!         conn.close();
//!     }
//! }
//!
//! let hour = Duration::from_secs(3600);
//! let test = TestLoop::new();
//! let client = test.accept_with(Options::new().idle(IdleKind::Read, hour), Uppercase);
//! assert_eq!(client.ask("hello"), "HELLO");
//! test.advance(hour);
//! assert!(client.saw_eof());
//! ```

#[cfg(test)]
mod fairness_tests;
mod fault_rng;
mod layered_peer;
mod peer;
mod runner;
mod seeds;
#[cfg(test)]
mod selector_tests;
mod sim_connection;
mod sim_selector;
mod test_loop;
mod trace;

pub use layered_peer::LayeredPeer;
pub use peer::Peer;
pub use seeds::for_each_seed;
pub use test_loop::TestLoop;
