//! The allocator of every test binary, which counts.
//!
//! The figures of a thread are not disturbed by the tests that run beside it.
#![allow(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicIsize, Ordering};

pub const STEADY_ROUNDS: usize = 5;

thread_local! {
    static COUNT: Cell<u64> = const { Cell::new(0) };
    static THREAD_LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
}

static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);

/// How often the calling thread has allocated or reallocated.
pub fn count() -> u64 {
    COUNT.get()
}

/// The lowest count that a few runs of `round` give. A queue that grows once, in whichever round
/// first fills it, raises one of them, and a cost for each operation raises them all.
pub fn min_over_rounds(mut round: impl FnMut() -> u64) -> u64 {
    (0..STEADY_ROUNDS).map(|_| round()).min().unwrap()
}

/// How often the calling thread allocates in `work`.
pub fn count_during(work: impl FnOnce()) -> u64 {
    let before = count();
    work();
    count() - before
}

/// The bytes that the calling thread has allocated, less those that it has freed.
pub fn thread_live_bytes() -> isize {
    THREAD_LIVE_BYTES.get()
}

/// The bytes that the whole process holds now. Use it inside `run_in_child`.
pub fn live_bytes() -> isize {
    LIVE_BYTES.load(Ordering::Relaxed)
}

fn record_allocation(allocations: u64, growth: isize) {
    COUNT.set(COUNT.get() + allocations);
    THREAD_LIVE_BYTES.set(THREAD_LIVE_BYTES.get() + growth);
    LIVE_BYTES.fetch_add(growth, Ordering::Relaxed);
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to `System` unchanged, and `record_allocation` neither allocates nor unwinds.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record_allocation(1, layout.size() as isize);
        // SAFETY: the caller guarantees the preconditions of `System`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        record_allocation(1, layout.size() as isize);
        // SAFETY: the caller guarantees the preconditions of `System`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        record_allocation(0, -(layout.size() as isize));
        // SAFETY: `block` came from `System`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        record_allocation(1, size as isize - layout.size() as isize);
        // SAFETY: `block` came from `System`, with this layout, and the caller guarantees that `size` is valid.
        unsafe { System.realloc(block, layout, size) }
    }
}
