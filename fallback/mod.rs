//! The epoll backend.

mod selector;
mod socket;

pub(crate) use selector::Epoll;
