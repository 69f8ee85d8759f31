//! Connection and listener behaviour, tested with real sockets on both backends.

mod manual_loop;
pub mod recorder;
mod transport;

mod backpressure;
mod closing;
mod connecting;
mod costs;
mod cross_connection;
mod deferred_replies;
mod draining;
mod failover;
mod files;
mod handles;
mod handover;
mod listening;
mod reading;
mod relays;
mod resets;
mod socket_options;
mod stalls;
mod timeouts;
mod unix;
mod watches;
mod writing;
