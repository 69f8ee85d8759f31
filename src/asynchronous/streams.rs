//! The slots of one loop's streams, and the current poll's operations on them.
//!
//! A slot lives until its stream has been dropped and its connection has closed.

use std::io;
use std::task::Poll;

use slab::Slab;

use super::budget;
use super::slot::{OutputState, ShutdownStage, StreamPhase, StreamSlot, WaiterRole};
use crate::ConnId;
use crate::extension::ByteQueue;

/// Identifies a stream's slot. It finds nothing on another loop, or once the slot is gone.
#[derive(Clone, Copy, Debug)]
pub(super) struct SlotKey {
    pub index: usize,
    pub conn: ConnId,
}

/// How one poll of a task ended, in order of severity.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PollEnd {
    /// It is pending, or has succeeded.
    Ok,
    /// It failed, and a shutdown has ended the reads of one of its streams.
    ShutDown,
    /// It was stopped before its end.
    Cancelled,
    Failed,
    Panicked,
}

/// A half of a stream that was dropped during the current poll.
#[derive(Clone, Copy)]
pub(super) struct DroppedHalf {
    pub key: SlotKey,
    pub role: WaiterRole,
    /// `Cancelled` if it was dropped by a timeout, and otherwise `Ok`.
    pub end: PollEnd,
}

#[derive(Default)]
pub(super) struct Streams {
    pub slots: Slab<StreamSlot>,
    pub dropped: Vec<DroppedHalf>,
    /// The slot that the current poll last read, and whether that read had to wait.
    last_read: Option<(usize, bool)>,
    /// The tokio task that made that read. The end of such a task's poll is not observable.
    last_reader: Option<tokio::task::Id>,
}

impl Streams {
    #[inline]
    pub fn get(&mut self, key: SlotKey) -> Option<&mut StreamSlot> {
        self.slots.get_mut(key.index).filter(|slot| slot.conn == key.conn)
    }

    /// [`StreamSlot::poll_read`]. A task that waits to read two streams at once may be a relay.
    #[inline]
    pub fn poll_read(&mut self, index: usize, holds_input: bool) -> Poll<io::Result<Option<Box<ByteQueue>>>> {
        if let Some((other, true)) = self.last_read
            && other != index
            && self.last_reader == tokio::task::try_id()
        {
            self.link_relay(index, other);
        }
        let outcome = self.slots[index].poll_read(holds_input);
        self.last_read = Some((index, outcome.is_pending()));
        self.last_reader = tokio::task::try_id();
        outcome
    }

    /// Records a half that a task of the loop has dropped, for the end of the poll.
    pub fn on_dropped(&mut self, key: SlotKey, role: WaiterRole) {
        if budget::is_in_task() {
            self.dropped.push(DroppedHalf { key, role, end: PollEnd::Ok });
        }
    }

    /// Resets the state of the poll, and returns the halves that were dropped during it, if any were.
    #[inline]
    pub fn end_poll(&mut self) -> Option<Vec<DroppedHalf>> {
        self.last_read = None;
        (!self.dropped.is_empty()).then(|| std::mem::take(&mut self.dropped))
    }

    /// A task may also be a relay if it forwards a dialled stream's input to a stream that another task reads.
    #[inline]
    pub fn on_written(&mut self, index: usize) {
        if let Some((other, _)) = self.last_read
            && other != index
            && !self.slots[index].is_dialled
            && self.slots[index].is_waiting(WaiterRole::Reader)
            && self.last_reader == tokio::task::try_id()
        {
            self.link_relay(index, other);
        }
        self.slots[index].on_written();
    }

    fn link_relay(&mut self, one: usize, other: usize) {
        if let Some((first, second)) = self.slots.get2_mut(one, other)
            && first.is_dialled != second.is_dialled
        {
            (first.cold_state().relay_index, second.cold_state().relay_index) = (Some(other), Some(one));
        }
    }

    /// Whether a read should start the connection's drain. A relay continues until its other side
    /// has ended, as linked connections do.
    #[inline]
    pub fn should_drain(&self, index: usize) -> bool {
        let slot = &self.slots[index];
        let is_relaying = || {
            let relay_index = slot.relay_index().and_then(|relay_index| self.slots.get(relay_index));
            matches!(slot.output, OutputState::Open | OutputState::Interrupted)
                && relay_index.is_some_and(|relay_index| {
                    relay_index.relay_index() == Some(index) && relay_index.phase == StreamPhase::Claimed
                })
        };
        slot.shutdown_stage() == ShutdownStage::Begun && !slot.reads_through_shutdown && !is_relaying()
    }

    /// Removes a slot if neither its stream nor its connection needs it any more.
    pub fn remove_if_unused(&mut self, index: usize) -> Option<StreamSlot> {
        let slot = &self.slots[index];
        (slot.phase == StreamPhase::Released && slot.close_reason().is_some())
            .then(|| remove_and_shrink(&mut self.slots, index))
    }
}

/// Entries of a slab cannot move, so its memory is released only when it becomes empty.
pub(super) fn remove_and_shrink<T>(slab: &mut Slab<T>, key: usize) -> T {
    let value = slab.remove(key);
    if slab.is_empty() && slab.capacity() > 1024 {
        *slab = Slab::new();
    }
    value
}
