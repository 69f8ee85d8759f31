//! The buffer in which a selector passes received bytes to a handler.

use std::ops::Deref;

use bytes::{Buf, BytesMut};
use rustix::param::page_size;

/// The maximum length of one read. Small enough to stay in the CPU cache.
pub(crate) const READ_SIZE: usize = 128 * 1024;

/// Received bytes. The caller must return the buffer with [`Selector::recycle`](super::Selector::recycle).
#[derive(Debug, Default)]
pub(crate) struct Buffer {
    /// Reads append to this.
    pub bytes: BytesMut,
    #[cfg_attr(not(feature = "io-uring"), expect(dead_code, reason = "only the ring has several origins"))]
    pub origin: BufferOrigin,
}

/// Where a recycled buffer is returned to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum BufferOrigin {
    /// A one-off heap allocation.
    #[default]
    Heap,
    /// The buffer that all of a selector's direct reads reuse, so that it stays in the CPU cache.
    Direct,
    /// The buffer with this id in one of the ring's pools.
    #[cfg(feature = "io-uring")]
    Pool(u16),
}

impl Buffer {
    pub fn direct() -> Self {
        Self { bytes: allocate_page_aligned(READ_SIZE), origin: BufferOrigin::Direct }
    }

    /// Clears the buffer, and returns it as the destination of the next read.
    pub fn clear_for_read(&mut self) -> &mut BytesMut {
        self.bytes.clear();
        &mut self.bytes
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Allocates at least `capacity` bytes, page-aligned as the kernel's own buffers are.
pub(crate) fn allocate_page_aligned(capacity: usize) -> BytesMut {
    let mut bytes = BytesMut::with_capacity(capacity + page_size());
    bytes.resize(bytes.as_ptr().addr().wrapping_neg() % page_size(), 0);
    bytes.advance(bytes.len());
    bytes
}
