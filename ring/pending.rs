//! Each socket's pending work, as linked lists in one arena, so that an idle socket allocates nothing.

use slab::Slab;

use crate::selector::{Buffer, Event};

const NONE: u32 = u32::MAX;

/// What the selector does for a socket when the loop requests its next completion.
pub(super) enum SocketWork {
    Report(Event),
    Read,
    Accept,
}

/// One socket's pending work, in FIFO order.
pub(super) struct WorkList {
    first: u32,
    last: u32,
}

impl WorkList {
    pub const EMPTY: Self = Self { first: NONE, last: NONE };

    pub fn is_empty(&self) -> bool {
        self.first == NONE
    }
}

#[derive(Default)]
pub(super) struct WorkArena(Slab<(SocketWork, u32)>);

impl WorkArena {
    pub fn push(&mut self, list: &mut WorkList, work: SocketWork) {
        let node = self.0.insert((work, NONE)) as u32;
        if list.is_empty() {
            list.first = node;
        } else {
            self.0[list.last as usize].1 = node;
        }
        list.last = node;
    }

    /// The buffers of all pending `Event::Received`s.
    pub fn buffers(&mut self) -> impl Iterator<Item = &mut Buffer> {
        self.0.iter_mut().filter_map(|(_, (work, _))| match work {
            SocketWork::Report(Event::Received(buffer)) => Some(buffer),
            _ => None,
        })
    }

    pub fn first(&self, list: &WorkList) -> Option<&SocketWork> {
        self.0.get(list.first as usize).map(|(work, _)| work)
    }

    pub fn pop(&mut self, list: &mut WorkList) -> Option<SocketWork> {
        let (work, next) = self.0.try_remove(list.first as usize)?;
        list.first = next;
        Some(work)
    }
}
