//! A pool of buffers that its loop trims.

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;

use crate::buffer::{self, ByteQueue};
use crate::task::Scheduler;
use crate::trim::Trim;

/// Empty [`ByteQueue`]s, so that an idle connection holds none and a busy one allocates none. The loop frees
/// those that stay unused for a second.
pub struct BufferPool(Rc<RefCell<buffer::BufferPool<ByteQueue>>>);

impl BufferPool {
    /// A pool of this thread's loop.
    ///
    /// # Panics
    /// If this thread runs no loop.
    pub fn for_current_loop() -> Self {
        let pool = Rc::<RefCell<_>>::default();
        Scheduler::in_task().add_trim(Rc::downgrade(&pool) as _);
        Self(pool)
    }

    /// An empty queue.
    #[inline]
    pub fn take(&self) -> Box<ByteQueue> {
        self.0.borrow_mut().take()
    }

    /// Empties `queue`, and keeps its memory for a later [`take`](Self::take).
    #[inline]
    pub fn give(&self, mut queue: Box<ByteQueue>) {
        queue.consume(usize::MAX);
        self.0.borrow_mut().release(queue);
    }
}

impl Trim for RefCell<buffer::BufferPool<ByteQueue>> {
    fn trim(&self) -> usize {
        self.borrow_mut().trim();
        0
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferPool").finish_non_exhaustive()
    }
}
