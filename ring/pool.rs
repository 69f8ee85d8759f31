//! A pool of equal-sized receive buffers that a ring's sockets share, and its provided-buffer ring (`table`).
//!
//! 1. A buffer is either in `provided`, where only the kernel accesses its bytes, or checked out by `take`.
//! 2. `table` has an entry for every buffer, so `provide` never overwrites an unconsumed entry.
//! 3. The pool's owner drops it only when no receive is in flight.
//! 4. The buffers are slices of one allocation, whose pages become resident only when filled.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::{io, mem};

use bytes::BytesMut;
use io_uring::Submitter;
use io_uring::types::BufRingEntry;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::selector::{Buffer, BufferOrigin, allocate_page_aligned};

/// The size class of a pool. It is also the buffer group id, and the top bit of each buffer id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum BufferSize {
    /// Fits most requests.
    Small,
    /// Fits 16 KiB plus framing, such as a TLS record. Longer messages cost less in a direct read, whose
    /// single buffer stays in the CPU cache.
    Large,
}

const SIZE_BIT: u32 = 15;

impl BufferSize {
    pub const ALL: [Self; 2] = [Self::Small, Self::Large];

    pub fn from_id(id: u16) -> Self {
        Self::ALL[usize::from(id >> SIZE_BIT)]
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Small => 2 * 1024,
            Self::Large => 20 * 1024,
        }
    }

    /// A multishot receive ends after this many bytes, so one socket can neither exhaust a pool nor prolong a
    /// select. The large class allows more buffers, since only sockets whose messages fit it use it.
    pub fn multishot_byte_limit(self) -> usize {
        self.bytes() * if self == Self::Small { 4 } else { 8 }
    }

    /// Small buffers are padded by one cache line. Otherwise their first bytes would map to a few cache sets.
    fn stride(self) -> usize {
        self.bytes() + if self == Self::Small { 64 } else { 0 }
    }
}

pub(super) struct BufferPool {
    size: BufferSize,
    table: NonNull<BufRingEntry>,
    tail: u16,
    provided: Box<[Option<BytesMut>]>,
    available: usize,
    /// Buffers filled since the pages were last released, and that count at the last `trim`.
    fill_count: usize,
    previous_fill_count: usize,
}

// SAFETY: `table` is a mapping that only this value refers to, and it has no thread affinity.
unsafe impl Send for BufferPool {}

impl BufferPool {
    /// `buffer_count` must be a power of two.
    pub fn new(size: BufferSize, buffer_count: u16) -> io::Result<Self> {
        let length = usize::from(buffer_count) * size_of::<BufRingEntry>();
        // SAFETY: with no address given, the kernel picks a range that nothing else uses.
        let table = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), length, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED)
        }?;
        let table = NonNull::new(table.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        let provided = vec![None; buffer_count.into()].into();
        let mut pool =
            Self { size, table, tail: 0, provided, available: 0, fill_count: 0, previous_fill_count: 0 };
        let mut memory = allocate_page_aligned(usize::from(buffer_count) * size.stride());
        for index in 0..buffer_count {
            let rest = memory.split_off(size.stride());
            pool.provide((size as u16) << SIZE_BIT | index, mem::replace(&mut memory, rest));
        }
        Ok(pool)
    }

    /// # Safety
    /// The pool must outlive every request on that ring that selects a buffer of its size.
    pub unsafe fn register(&self, ring: &Submitter<'_>) -> io::Result<()> {
        let table = self.table.as_ptr() as u64;
        let entries = self.provided.len() as u16;
        // SAFETY: `table` is page-aligned and has `entries` entries. The caller guarantees that it outlives
        // the requests that use it.
        unsafe { ring.register_buf_ring_with_flags(table, entries, self.size as u16, 0) }
    }

    pub fn available(&self) -> usize {
        self.available
    }

    /// Whether some buffer is checked out, and fewer than `threshold` are available.
    pub fn is_low(&self, threshold: usize) -> bool {
        self.available < threshold.min(self.provided.len())
    }

    pub fn is_half_free(&self) -> bool {
        2 * self.available >= self.provided.len()
    }

    fn slot(&mut self, id: u16) -> &mut Option<BytesMut> {
        &mut self.provided[usize::from(id ^ (self.size as u16) << SIZE_BIT)]
    }

    /// Checks out the buffer that a completion refers to.
    ///
    /// # Safety
    /// The kernel must have reported, once, that it wrote `length` bytes to buffer `id`.
    pub unsafe fn take(&mut self, id: u16, length: usize) -> Buffer {
        let mut bytes = self.slot(id).take().expect("the kernel filled a buffer that is checked out");
        assert!(length <= bytes.capacity(), "completion is longer than its buffer");
        // SAFETY: `length` is within the capacity, and the kernel initialised that many bytes.
        unsafe { bytes.set_len(length) };
        self.available -= 1;
        self.fill_count += 1;
        Buffer { bytes, origin: BufferOrigin::Pool(id) }
    }

    pub fn provide(&mut self, id: u16, mut bytes: BytesMut) {
        assert!(self.slot(id).is_none(), "buffer {id} was provided twice");
        assert!(bytes.capacity() == self.size.stride(), "buffer {id} is not from this pool");
        if cfg!(debug_assertions) {
            // Sanitizers cannot see the kernel's accesses, so poison the stale bytes.
            bytes.fill(0xDD);
        }
        bytes.clear();
        let position = usize::from(self.tail) & (self.provided.len() - 1);
        // SAFETY: `position` is inside `table`, all-zero bytes are a valid entry, and the kernel has consumed
        // this entry (2). The kernel reads `table` only while this thread is in a system call.
        let entry = unsafe { self.table.add(position).as_mut() };
        // Field by field, because the ring's tail overlays the end of the first entry.
        entry.set_addr(bytes.spare_capacity_mut().as_mut_ptr() as u64);
        entry.set_len(self.size.bytes() as u32);
        entry.set_bid(id);
        *self.slot(id) = Some(bytes);
        self.available += 1;
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: `table` is the first entry, and the one entry that this publishes was just filled.
        unsafe { BufRingEntry::publish_tail(self.table.as_ptr(), self.tail) };
    }

    /// Releases the pages, unless a buffer is checked out or has been filled since the last call. Returns the
    /// number of bytes released.
    ///
    /// # Safety
    /// Every completion that names one of the buffers must have been reaped.
    pub unsafe fn trim(&mut self) -> usize {
        let is_unused = mem::replace(&mut self.previous_fill_count, self.fill_count) == self.fill_count
            && self.available == self.provided.len();
        // Keep a small pool until it has cycled once, or every isolated request would cost a page fault.
        let is_resident =
            self.fill_count >= if self.size == BufferSize::Small { self.provided.len() } else { 1 };
        if let (true, Some(first)) = (is_unused && is_resident, &mut self.provided[0]) {
            let start = first.spare_capacity_mut().as_mut_ptr();
            let page = rustix::param::page_size();
            let length = self.available * self.size.stride() / page * page;
            // SAFETY: the range begins at the first buffer and ends within the last (4). `is_unused` shows
            // that none is checked out, and the caller has reaped every completion, so none holds unreported
            // bytes. A failure leaves the pages unchanged.
            let _ = unsafe { mm::madvise(start.cast(), length, Advice::LinuxDontNeed) };
            self.fill_count = 0;
            self.previous_fill_count = 0;
            return length;
        }
        0
    }
}

impl Drop for BufferPool {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and no reference into it is left.
        let _ = unsafe {
            mm::munmap(self.table.as_ptr().cast(), self.provided.len() * size_of::<BufRingEntry>())
        };
    }
}
