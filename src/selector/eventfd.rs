//! The eventfd that wakes a sleeping selector.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::Wake;

use rustix::event::{EventfdFlags, eventfd};

/// Every waker shares ownership, so a late wake cannot write to a reused descriptor number.
///
/// Both backends watch it edge-triggered, which reports every write. It is therefore never read.
#[derive(Debug)]
pub(crate) struct EventFd(OwnedFd);

impl EventFd {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Wake for EventFd {
    fn wake(self: Arc<Self>) {
        if let Err(error) = rustix::io::write(&self.0, &1u64.to_ne_bytes()) {
            log::error!("cannot write to the loop's eventfd: {error}");
        }
    }
}
