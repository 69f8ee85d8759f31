//! The signal that a loop has begun to shut down.

use std::future::pending;

use crate::extension::LoopRef;

/// Waits until this thread's loop begins to shut down. A response that never ends by itself, such as
/// an event stream or a WebSocket, should end then, or the shutdown waits for it until the timeout.
///
/// The loop is that of the call or, failing that, of the first poll. With neither it never completes, so
/// a router that uses it can also be tested without a loop.
///
/// # Cancel safety
/// Dropping the future only ends the wait.
pub fn stopping() -> impl Future<Output = ()> + Send + Sync + 'static {
    let owner = LoopRef::current();
    async move {
        match owner.or_else(LoopRef::current) {
            Some(owner) => owner.wait_for_shutdown().await,
            None => pending().await,
        }
    }
}
