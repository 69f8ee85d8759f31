//! A queue of bytes, and a pool that keeps buffers between uses.

use crate::memory::{self, MemoryReservation, PressureLevel};
use crate::trim::{PAGE, Peak};

/// The maximum footprint of a buffer in the general pool, so that a large buffer is not used for a few bytes.
const MAX_POOLED_FOOTPRINT: usize = 512 * 1024;
const POOL_LIMIT: usize = 8 * 1024 * 1024;
/// The maximum total footprint of a pool's large buffers. The page faults of a new one cost more than filling it.
const LARGE_POOL_LIMIT: usize = 32 * 1024 * 1024;

/// A large buffer is charged in steps of this as it fills, since its untouched pages take no memory.
const CHARGE_STEP: usize = 64 * 1024;

/// The page offset at which a queue's bytes start. The kernel's buffers are page-aligned, so this keeps a copy to
/// one of them fast even after a header.
const QUEUE_OFFSET: usize = PAGE / 2;

/// Allocates a vector that is padded to page offset `offset`, with at least `capacity` bytes of spare capacity.
///
/// On AMD processors a copy is up to 15 times slower if its target is 1 to 31 bytes further into a
/// page than its source. The allocator puts a large block 16 bytes into one.
fn allocate_padded(offset: usize, capacity: usize) -> Vec<u8> {
    let mut bytes = Vec::<u8>::with_capacity(capacity + PAGE);
    bytes.resize(offset.wrapping_sub(bytes.as_ptr().addr()) % PAGE, 0);
    bytes
}

/// Bytes that are appended at the back and consumed from the front.
///
/// Unlike `BytesMut`, it aligns a large buffer for fast copies, and counts against the
/// [budget](crate::buffer_budget).
#[derive(Debug, Default)]
pub struct ByteQueue {
    bytes: Vec<u8>,
    /// The length of the alignment padding at the start of `bytes`.
    padding: usize,
    /// Where the unconsumed bytes begin.
    start: usize,
    peak: Peak,
    /// The part of the capacity that may have been written. It is at least `bytes.len()`.
    charge: MemoryReservation,
}

impl ByteQueue {
    /// The bytes that have not been consumed.
    #[inline]
    pub fn as_slice(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    #[inline]
    pub(crate) fn last_mut(&mut self, count: usize) -> &mut [u8] {
        let start = self.len() - count;
        &mut self.bytes[self.start..][start..]
    }

    /// How many bytes have not been consumed.
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    /// Whether every byte has been consumed.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Adds `data` at the back.
    #[inline]
    pub fn append(&mut self, data: &[u8]) {
        self.reserve(data.len());
        self.bytes.extend_from_slice(data);
    }

    #[inline]
    pub(crate) fn append_zeroes(&mut self, count: usize) {
        self.reserve(count);
        self.bytes.resize(self.bytes.len() + count, 0);
    }

    #[inline]
    fn reserve(&mut self, additional: usize) {
        if self.charge.bytes() - self.bytes.len() < additional {
            self.grow_or_compact(additional);
        }
    }

    /// Removes `count` bytes from the front, or all bytes if `count` exceeds the length.
    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.peak.record(self.len());
        if count < self.len() {
            self.start += count;
        } else {
            self.bytes.truncate(self.padding);
            self.start = self.padding;
        }
    }

    /// Reallocates if most of the capacity is unused.
    pub(crate) fn shrink(&mut self) {
        if self.bytes.capacity() > PAGE.max(4 * self.len()) {
            self.reallocate(self.len());
        }
    }

    #[cold]
    fn grow_or_compact(&mut self, additional: usize) {
        let length = self.len();
        let consumed = self.consumed_len();
        // Compact only if `consumed >= length`, which keeps the amortized cost of copying linear.
        if consumed >= length && self.padding + length + additional <= self.bytes.capacity() {
            self.bytes.drain(self.padding..self.start);
            self.start = self.padding;
        } else if self.bytes.len() + additional <= self.bytes.capacity()
            || (consumed == 0 && length >= MAX_POOLED_FOOTPRINT)
        {
            // The allocator can often grow a large block without copying it.
            self.bytes.reserve(additional);
        } else {
            let capacity = length + additional.max(length);
            self.reallocate(if capacity < MAX_POOLED_FOOTPRINT / 2 {
                capacity.next_power_of_two()
            } else {
                capacity
            });
        }
        self.charge.set(self.charge.bytes().max(self.charge_for(self.bytes.len() + additional)));
    }

    fn charge_for(&self, length: usize) -> usize {
        length.next_multiple_of(CHARGE_STEP).min(self.bytes.capacity())
    }

    /// How many consumed bytes still take memory.
    pub(crate) fn consumed_len(&self) -> usize {
        self.start - self.padding
    }

    /// The number of bytes charged to the budget.
    pub(crate) fn charged_bytes(&self) -> usize {
        self.charge.bytes()
    }

    fn reallocate(&mut self, capacity: usize) {
        let mut bytes = if capacity > PAGE {
            allocate_padded(QUEUE_OFFSET, capacity)
        } else {
            Vec::with_capacity(capacity)
        };
        let padding = bytes.len();
        bytes.extend_from_slice(self.as_slice());
        self.bytes = bytes;
        self.padding = padding;
        self.start = padding;
        self.charge.set(self.charge_for(self.bytes.len()));
    }
}

pub(crate) trait Reusable: Default {
    /// The heap bytes that the value retains while it is empty.
    fn footprint(&self) -> usize;

    /// Ends a trim period, and frees the capacity that was unused in it.
    fn trim(&mut self);
}

impl Reusable for ByteQueue {
    #[inline]
    fn footprint(&self) -> usize {
        self.bytes.capacity()
    }

    fn trim(&mut self) {
        if self.peak.end_period(self.len(), self.bytes.capacity()).is_some() {
            self.shrink();
        }
    }
}

/// Empty buffers, so that an idle connection holds none and a busy one allocates none.
#[derive(Default)]
pub(crate) struct BufferPool<T> {
    // Boxed, so that a connection stores only a pointer.
    buffers: Vec<Box<T>>,
    bytes: usize,
    /// The number of entries at the start of `buffers` that have not been taken since the last trim.
    unused_count: usize,
    large: Vec<Box<T>>,
}

impl<T: Reusable> BufferPool<T> {
    #[inline]
    pub fn take(&mut self) -> Box<T> {
        let Some(buffer) = self.buffers.pop() else { return Box::default() };
        self.bytes -= buffer.footprint() + size_of::<T>();
        self.unused_count = self.unused_count.min(self.buffers.len());
        buffer
    }

    /// `buffer` must be empty.
    #[inline]
    pub fn release(&mut self, buffer: Box<T>) {
        let bytes = buffer.footprint() + size_of::<T>();
        if bytes <= MAX_POOLED_FOOTPRINT && self.bytes + bytes <= POOL_LIMIT {
            self.bytes += bytes;
            self.buffers.push(buffer);
        }
    }

    /// Like [`release`](Self::release), but keeps a large buffer too, for [`take_large`](Self::take_large).
    #[inline]
    pub fn release_any_size(&mut self, buffer: Box<T>) {
        let footprint = buffer.footprint();
        if footprint <= MAX_POOLED_FOOTPRINT {
            self.release(buffer);
        } else if footprint + self.large.iter().map(|pooled| pooled.footprint()).sum::<usize>()
            <= LARGE_POOL_LIMIT
            && !memory::is_pressure_at(PressureLevel::Low)
        {
            self.large.push(buffer);
        }
    }

    /// Returns a large pooled buffer, if there is one and `current` is not already large.
    pub fn take_large(&mut self, current: &T) -> Option<Box<T>> {
        self.large.pop_if(|_| current.footprint() <= MAX_POOLED_FOOTPRINT)
    }

    /// Frees the buffers that were not taken since the last call, and trims the others.
    pub fn trim(&mut self) {
        self.buffers.drain(..self.unused_count);
        self.buffers.shrink_to(4 * self.buffers.len());
        self.buffers.iter_mut().chain(&mut self.large).for_each(|buffer| buffer.trim());
        self.large.retain(|buffer| buffer.footprint() > MAX_POOLED_FOOTPRINT);
        self.unused_count = self.buffers.len();
        self.bytes = self.buffers.iter().map(|buffer| buffer.footprint() + size_of::<T>()).sum();
    }
}
