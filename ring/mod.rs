//! The io_uring backend.

mod indirect;
mod mirror;
mod pending;
mod pool;
mod probe;
mod queues;
mod request;
mod selector;
mod setup;
mod setup_error;
mod sizing;
mod socket;

pub(crate) use setup::build;
