//! With default options no data is lost or truncated, and no connection stays open indefinitely. These tests
//! run on `TestLoop`, with and without TLS. Those that need the kernel are in `sockets`.

mod client;
mod handlers;

mod close_modes;
mod delivery;
mod draining;
mod limits;
mod timeouts;
