//! Polls that hold no reference to their socket.
//!
//! A request keeps its file open, and the kernel tears down a killed process's ring some milliseconds after
//! the process has been reaped. A listener or a UDP socket would keep its port bound that long. An epoll
//! instance holds no reference to registered files, so the ring polls an instance that contains only that
//! socket, in one direction.
//!
//! The registration is level-triggered, so the instance is readable exactly while the socket is ready, and
//! `epoll_wait` is never needed.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::selector::SocketId;

/// The epoll instances, by the socket's slot and whether they watch for writability.
#[derive(Default)]
pub(super) struct IndirectPolls(BTreeMap<(u32, bool), OwnedFd>);

impl IndirectPolls {
    /// A descriptor that is readable while `socket` is ready in that direction. `None` if the process is out
    /// of descriptors or of epoll watches.
    pub fn get_or_create(
        &mut self,
        id: SocketId,
        socket: BorrowedFd<'_>,
        is_write: bool,
    ) -> Option<BorrowedFd<'_>> {
        let instance: &OwnedFd = match self.0.entry((id.0, is_write)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let instance = epoll::create(CreateFlags::CLOEXEC).ok()?;
                let flags = if is_write { EventFlags::OUT } else { EventFlags::IN };
                epoll::add(&instance, socket, EventData::new_u64(0), flags).ok()?;
                entry.insert(instance)
            }
        };
        Some(instance.as_fd())
    }

    /// Closes the instances of a socket that has no request in flight.
    pub fn remove(&mut self, id: SocketId) {
        self.0.remove(&(id.0, false));
        self.0.remove(&(id.0, true));
    }
}
