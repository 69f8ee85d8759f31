//! Connection ids, which are never reused.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

/// Returns a process-wide unique number, so that a stale id never matches a new connection.
pub(super) fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Identifies a connection. It is `Copy`, and is never reused after the connection closes.
///
/// It works on the connection's own loop. From other threads, use a [`ConnHandle`](crate::ConnHandle).
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
// Without padding, the per-connection state of a stream fits a smaller allocation size class.
#[repr(Rust, packed(4))]
pub struct ConnId {
    pub(super) serial: u64,
    pub(super) slot: u32,
}

impl fmt::Debug for ConnId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnId({})", { self.serial })
    }
}
