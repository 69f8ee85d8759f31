//! Detects that the process is the child of a `fork`.
//!
//! A child has none of the loops' threads, and shares their rings and epoll sets with the parent. So a loop
//! from an earlier generation counts as terminated, and its resources are neither used nor dropped.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

static FORK_DEPTH: AtomicU32 = AtomicU32::new(0);

/// The process's fork depth at the time that a value was created.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Generation(u32);

impl Generation {
    #[inline]
    pub fn current() -> Self {
        Self(FORK_DEPTH.load(Relaxed))
    }

    /// Called in the child after a `fork`.
    pub fn advance() {
        FORK_DEPTH.fetch_add(1, Relaxed);
    }
}
