//! A counting semaphore that enforces a queue's capacity. Submitters acquire slots, and the loop releases
//! them.

use crate::sync::{Condvar, IgnorePoison, Mutex};

pub(crate) struct QueueSemaphore {
    slots: Mutex<SemaphoreState>,
    slot_released: Condvar,
}

struct SemaphoreState {
    free: usize,
    waiters: usize,
    closed: bool,
}

impl QueueSemaphore {
    pub fn new(capacity: usize) -> Self {
        Self {
            slots: Mutex::new(SemaphoreState { free: capacity, waiters: 0, closed: false }),
            slot_released: Condvar::new(),
        }
    }

    pub fn try_acquire(&self) -> bool {
        let mut slots = self.slots.lock().unpoisoned();
        let Some(free) = slots.free.checked_sub(1) else { return false };
        slots.free = free;
        true
    }

    pub fn release(&self) {
        let mut slots = self.slots.lock().unpoisoned();
        slots.free += 1;
        if slots.waiters > 0 {
            self.slot_released.notify_one();
        }
    }

    /// Returns when a slot is free or the loop has shut down. The slot is not reserved.
    /// `wake_loop` is called once [`Self::has_waiters`] holds.
    pub fn wait_for_slot(&self, wake_loop: impl FnOnce()) {
        let mut slots = self.slots.lock().unpoisoned();
        slots.waiters += 1;
        wake_loop();
        while slots.free == 0 && !slots.closed {
            slots = self.slot_released.wait(slots).unpoisoned();
        }
        slots.waiters -= 1;
    }

    pub fn has_waiters(&self) -> bool {
        self.slots.lock().unpoisoned().waiters > 0
    }

    pub fn close(&self) {
        self.slots.lock().unpoisoned().closed = true;
        self.slot_released.notify_all();
    }
}
