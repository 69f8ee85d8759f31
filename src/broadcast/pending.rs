//! Process-wide accounting of the broadcast messages that loops have not yet delivered.
//!
//! The limit is an eighth of the buffer budget. Above it every broadcast is full, and blocked publishers are
//! woken at half the limit.

use std::mem;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::Waker;

use crate::memory::{MemoryReservation, buffer_budget};
use crate::sync::IgnorePoison;

static PENDING_BYTES: AtomicUsize = AtomicUsize::new(0);
static WAITERS: Mutex<Vec<Waker>> = Mutex::new(Vec::new());
static HAS_WAITERS: AtomicBool = AtomicBool::new(false);

fn get_limit() -> usize {
    buffer_budget() / 8
}

pub(super) fn is_full() -> bool {
    PENDING_BYTES.load(SeqCst) > get_limit()
}

/// Wakes `waker` when usage falls to half the limit. Check [`is_full`] afterwards, since it may already have
/// fallen.
pub(super) fn register_waker(waker: Waker) {
    let mut waiters = WAITERS.lock().unpoisoned();
    waiters.push(waker);
    HAS_WAITERS.store(true, SeqCst);
}

/// Counts one message until it is dropped.
pub(super) struct PendingMemory(MemoryReservation);

impl PendingMemory {
    pub fn new(bytes: usize) -> Self {
        PENDING_BYTES.fetch_add(bytes, SeqCst);
        Self(MemoryReservation::new(bytes))
    }
}

impl Drop for PendingMemory {
    fn drop(&mut self) {
        let remaining_bytes = PENDING_BYTES.fetch_sub(self.0.bytes(), SeqCst) - self.0.bytes();
        if remaining_bytes <= get_limit() / 2 && HAS_WAITERS.load(SeqCst) {
            let mut waiters = WAITERS.lock().unpoisoned();
            HAS_WAITERS.store(false, SeqCst);
            let wakers = mem::take(&mut *waiters);
            drop(waiters);
            wakers.into_iter().for_each(Waker::wake);
        }
    }
}
