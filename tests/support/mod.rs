//! What the integration tests share.
#![allow(dead_code, unused_imports, unused_macros, reason = "each test binary uses a part")]

pub mod allocations;
mod child;
pub mod layers;
mod logged;
mod loops;
mod machine;
mod peers;
pub mod pki;

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::{Duration, Instant};

pub use child::*;
pub use logged::LogRecorder;
pub use loops::*;
pub use machine::*;
pub use peers::*;
use ringloop::{Backend, Builder, Conn, EventLoop, EventLoopGroup, Handler};

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;

pub const MILLISECOND: Duration = Duration::from_millis(1);
pub const HOUR: Duration = Duration::from_secs(3600);

/// How long a test waits for something that should happen at once.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

pub const ANY_PORT: &str = "127.0.0.1:0";

/// Turns each `fn name(backend: Backend)` into the tests `name::io_uring` and `name::epoll`.
///
/// Call it with parentheses: rustfmt leaves what is between braces alone.
macro_rules! on_both_backends {
    ($($(#[$attribute:meta])* fn $name:ident($backend:ident: Backend) $body:block)+) => {$(
        #[allow(unused_attributes, reason = "`ignore` is for the two tests")]
        $(#[$attribute])*
        fn $name($backend: ringloop::Backend) $body

        mod $name {
            #[test]
            $(#[$attribute])*
            #[cfg_attr(not(feature = "io-uring"), ignore = "io_uring is compiled out")]
            fn io_uring() {
                if crate::support::ring_is_available() {
                    super::$name(ringloop::Backend::IoUring);
                }
            }

            #[test]
            $(#[$attribute])*
            fn epoll() {
                super::$name(ringloop::Backend::Epoll);
            }
        }
    )+};
}
pub(crate) use on_both_backends;

pub fn loop_builder(backend: Backend) -> Builder<EventLoop> {
    EventLoop::builder().backend(backend)
}

/// Builds a loop, and asserts that it runs on `backend`.
pub fn build_loop(backend: Backend) -> EventLoop {
    let event_loop = loop_builder(backend).build().unwrap();
    assert_eq!(event_loop.backend(), backend);
    event_loop
}

/// Builds a group, and asserts that it runs on `backend`.
pub fn build_group(backend: Backend, loops: usize) -> EventLoopGroup {
    let group = EventLoopGroup::builder().backend(backend).loops(loops).build().unwrap();
    assert_eq!(group.backend(), backend);
    group
}

/// The timeout is longer than `TEST_TIMEOUT`, so a shutdown that waits for it fails the test.
pub fn begin_shutdown(group: &EventLoopGroup) {
    group.shutdown_gracefully(Duration::ZERO, 10 * TEST_TIMEOUT).unwrap();
}

pub struct Echo;

impl Handler for Echo {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        conn.write(data);
        data.len()
    }
}

/// A handler that expects no input.
pub struct NoopHandler;

impl Handler for NoopHandler {}

/// A handler made of its `on_data`, which consumes everything.
pub struct OnData<F>(F);

pub fn on_data<F: FnMut(&mut Conn<'_>, &[u8]) + 'static>(callback: F) -> OnData<F> {
    OnData(callback)
}

impl<F: FnMut(&mut Conn<'_>, &[u8]) + 'static> Handler for OnData<F> {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        self.0(conn, data);
        data.len()
    }
}

pub fn random_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn create_temp_file(contents: &[u8]) -> Arc<File> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(contents).unwrap();
    Arc::new(file)
}

#[track_caller]
pub fn receive_event<T>(events: &Receiver<T>) -> T {
    events.recv_timeout(TEST_TIMEOUT).expect("no event received within TEST_TIMEOUT")
}

/// Polls `condition`. It is for a state that no event signals, such as a counter's value.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out after {TEST_TIMEOUT:?} waiting until {description}");
        thread::sleep(Duration::from_millis(1));
    }
}
