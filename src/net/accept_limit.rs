//! Admission control for accepts: the pause flag, `max_connections` and the process's free descriptors.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Once};

use rustix::process::{Resource, getrlimit};

use crate::sync::IgnorePoison;
use crate::sys;
use crate::task::Remote;

/// Accepting leaves this many descriptors for the rest of the program, or a quarter of a low limit.
const RESERVED_DESCRIPTORS: usize = 64;
/// The free descriptors are counted again after at most this many clients.
const ACCEPTS_PER_COUNT: usize = 128;

/// A descriptor table of this size uses 512 KiB of kernel memory.
const EXPECTED_DESCRIPTORS: u64 = 64 * 1024;

/// How many more clients the process's listeners may accept before the descriptors are counted again.
static ACCEPT_CREDITS: AtomicUsize = AtomicUsize::new(0);
/// Accepted clients whose handlers have not run yet, and may still open descriptors.
static UNOPENED_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The state that one server's listeners, on any loops, share with its handle.
pub(super) struct AcceptLimit {
    is_paused: AtomicBool,
    is_closed: AtomicBool,
    max_connections: usize,
    connections: AtomicUsize,
    /// The loops that have had a listener.
    loops: Mutex<Vec<Arc<Remote>>>,
    /// Runs on each of `loops` when the server pauses, resumes or falls below `max_connections`.
    on_change: fn(&Arc<Self>),
}

/// Counts one connection towards `max_connections` until it is dropped.
pub(super) struct Permit(Arc<AcceptLimit>);

/// Counts a client in `UNOPENED_COUNT` until it is dropped.
pub(super) struct Unopened(());

impl AcceptLimit {
    pub fn new(
        max_connections: Option<usize>,
        loops: Vec<Arc<Remote>>,
        on_change: fn(&Arc<Self>),
    ) -> Arc<Self> {
        Arc::new(Self {
            is_paused: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            max_connections: max_connections.unwrap_or(usize::MAX),
            connections: AtomicUsize::new(0),
            loops: Mutex::new(loops),
            on_change,
        })
    }

    pub fn add_loop(&self, remote: &Arc<Remote>) {
        let mut loops = self.loops.lock().unpoisoned();
        if !loops.iter().any(|other| Arc::ptr_eq(other, remote)) {
            loops.push(remote.clone());
        }
    }

    pub fn get_loops(&self) -> Vec<Arc<Remote>> {
        self.loops.lock().unpoisoned().clone()
    }

    fn notify_loops(self: &Arc<Self>) {
        for remote in self.get_loops() {
            let limit = self.clone();
            let _ = remote.post(move || (limit.on_change)(&limit));
        }
    }

    pub fn set_paused(self: &Arc<Self>, is_paused: bool) {
        self.is_paused.store(is_paused, SeqCst);
        self.notify_loops();
    }

    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    /// How many more connections the server can accept now.
    pub fn room(&self) -> usize {
        if self.is_paused.load(SeqCst) {
            0
        } else {
            self.max_connections.saturating_sub(self.connections.load(SeqCst))
        }
    }

    pub fn is_limited(&self) -> bool {
        self.max_connections < usize::MAX
    }

    pub fn try_acquire(self: &Arc<Self>) -> Option<Permit> {
        let increment = |count| (count < self.max_connections).then_some(count + 1);
        self.connections.try_update(SeqCst, SeqCst, increment).ok().map(|_| Permit(self.clone()))
    }
}

/// Grows the descriptor table to `EXPECTED_DESCRIPTORS`, once. Otherwise the kernel doubles it on demand, and
/// in a multithreaded process each doubling blocks the accepting thread for 10 ms or more.
pub(super) fn grow_descriptor_table(any_fd: impl AsFd) {
    static GROWN: Once = Once::new();
    GROWN.call_once(|| {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(EXPECTED_DESCRIPTORS);
        // If this fails, the table grows later.
        let _ = rustix::io::fcntl_dupfd_cloexec(any_fd, limit.saturating_sub(1) as i32);
    });
}

/// Reserves descriptors for one more client. Returns false if too few are free.
pub(super) fn reserve_client() -> bool {
    if ACCEPT_CREDITS.try_update(SeqCst, SeqCst, |clients| clients.checked_sub(1)).is_ok() {
        return true;
    }
    let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    let reserved = RESERVED_DESCRIPTORS.min(limit / 4) + UNOPENED_COUNT.load(SeqCst);
    // Each client counts twice, since serving it often takes a file or another socket.
    let clients =
        sys::free_descriptors(limit, reserved + 2 * ACCEPTS_PER_COUNT).saturating_sub(reserved).div_ceil(2);
    ACCEPT_CREDITS.store(clients.saturating_sub(1), SeqCst);
    clients > 0
}

impl Unopened {
    pub fn new() -> Self {
        UNOPENED_COUNT.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.0.connections.fetch_sub(1, SeqCst) == self.0.max_connections {
            self.0.notify_loops();
        }
    }
}

impl Drop for Unopened {
    fn drop(&mut self) {
        UNOPENED_COUNT.fetch_sub(1, SeqCst);
    }
}
