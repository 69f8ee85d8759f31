//! A loop's connections. Whatever changes one ends by applying what its state asks for.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::VecDeque;
use std::io::IoSlice;
use std::rc::Rc;

use arrayvec::ArrayVec;
use slab::Slab;

use super::conn_mut::{Attachment, ConnMut, DIRECT_BUDGET, Entry, Io};
use super::holders::Holders;
use super::id::{ConnId, next_serial};
use super::work::WorkQueue;
use crate::clock::{Time, WrappingMillis};
use crate::panic::discard;
use crate::selector::{INITIAL_SOCKETS, Outgoing, Selector, SocketId};
use crate::stream::{
    Buffers, ConnEvent, Connection, PauseReasons, RecvOutcome, SLICES_PER_SEND, SharedMessage, WriteUnit,
};
use crate::task::{BorrowState, Scheduler};
use crate::trim::{PAGE, Peak, Trim};

/// What the end of a stream takes at most with a layer, as FIN and TLS's `close_notify` do.
const LAYER_CLOSING_BYTES: usize = 64;

pub(crate) const SENDS_PER_BATCH: usize = 256;

pub(super) struct Table {
    entries: RefCell<Slab<Entry>>,
    io: RefCell<Io>,
    peak: RefCell<Peak>,
    /// When the current slice of socket work began.
    dispatch_time: Cell<WrappingMillis>,
}

#[inline]
fn find(entries: &mut Slab<Entry>, id: ConnId) -> Option<&mut Entry> {
    entries.get_mut(id.slot as usize).filter(|entry| entry.serial == id.serial)
}

impl Table {
    pub fn new(selector: Box<dyn Selector>, scheduler: Rc<Scheduler>) -> Self {
        let io = Io {
            selector,
            buffers: Buffers { counters: scheduler.remote.counters.clone(), ..Buffers::default() },
            scheduler,
            holders: Holders::default(),
            work: WorkQueue::default(),
            to_flush: Vec::new(),
            to_dispatch: VecDeque::new(),
            direct_budget: DIRECT_BUDGET,
            pipe: None,
            on_timer: |id| _ = Self::in_task().with(id, |conn| conn.on_timer()),
        };
        Self {
            entries: Slab::with_capacity(INITIAL_SOCKETS).into(),
            io: RefCell::new(io),
            peak: RefCell::default(),
            dispatch_time: Cell::default(),
        }
    }

    #[inline]
    pub fn current() -> Option<Rc<Self>> {
        Scheduler::current()?.get::<Self>().filter(|table| table.is_free())
    }

    /// It is in use while a layer runs, which then finds no connections.
    #[inline]
    pub fn is_free(&self) -> bool {
        self.entries.try_borrow_mut().is_ok()
    }

    pub fn in_task() -> Rc<Self> {
        Self::current().expect("tasks run on their loop's thread")
    }

    #[inline]
    pub fn selector(&self) -> RefMut<'_, Box<dyn Selector>> {
        RefMut::map(self.io.borrow_mut(), |io| &mut io.selector)
    }

    #[inline]
    pub fn work(&self) -> RefMut<'_, WorkQueue> {
        RefMut::map(self.io.borrow_mut(), |io| &mut io.work)
    }

    /// The socket of a connection that has one.
    #[inline]
    pub fn socket(&self, id: ConnId) -> Option<SocketId> {
        find(&mut self.entries.borrow_mut(), id)
            .filter(|entry| entry.state.has_socket())
            .map(|entry| entry.socket)
    }

    #[inline]
    pub fn charge_task(&self, id: ConnId) {
        let meter = &self.io.borrow().scheduler.meter;
        if !meter.is_running()
            && let Some(socket) = self.socket(id)
        {
            meter.start(socket.0);
        }
    }

    /// Whether the loop has nothing to do but one connection's send.
    #[inline]
    pub fn has_only_one_send(&self) -> bool {
        let io = self.io.borrow();
        io.to_flush.len() == 1 && io.work.is_empty() && !io.scheduler.has_work()
    }

    pub fn len(&self) -> usize {
        self.entries.borrow().len()
    }

    pub fn capacity(&self) -> usize {
        self.entries.borrow().capacity()
    }

    pub fn ids(&self) -> Vec<ConnId> {
        self.entries
            .borrow()
            .iter()
            .map(|(slot, entry)| ConnId { serial: entry.serial, slot: slot as u32 })
            .collect()
    }

    pub fn insert(&self, state: Connection) -> ConnId {
        let (serial, mut entries) = (next_serial(), self.entries.borrow_mut());
        let last_input = self.dispatch_time.get();
        let slot =
            entries.insert(Entry { serial, state, socket: SocketId(u32::MAX), last_input, extras: None });
        self.peak.borrow_mut().record(entries.len());
        ConnId { serial, slot: slot as u32 }
    }

    pub fn set_socket(&self, id: ConnId, socket: SocketId) {
        if let Some(entry) = find(&mut self.entries.borrow_mut(), id) {
            entry.socket = socket;
        }
        self.with(id, |conn| conn.state.on_connected(&mut conn.io.buffers));
    }

    /// Closes the socket and forgets the connection. Returns whether its peer was reset.
    pub fn remove(&self, id: ConnId) -> bool {
        let mut entry = self.entries.borrow_mut().remove(id.slot as usize);
        let resets = entry.state.has_socket() && entry.state.needs_reset();
        let mut io = self.io.borrow_mut();
        ConnMut::new(id.slot, &mut entry, &mut io).remove_timer();
        io.holders.free_slot(id.slot);
        if resets {
            io.selector.reset_on_close(entry.socket);
        }
        if entry.state.has_socket() {
            // Only a writer outside the handler's callbacks has no other way to learn of this loss.
            if entry.state.options().is_task_owned {
                let closing_bytes = if entry.state.has_layers() { LAYER_CLOSING_BYTES } else { 1 };
                let lost = io.selector.lost_in_reset(entry.socket, entry.state.has_eof());
                let lost = lost.saturating_sub(closing_bytes);
                io.buffers.counters.undelivered_bytes.add(lost);
            }
            io.selector.close(entry.socket);
        }
        drop(io);
        discard(entry);
        resets
    }

    /// Looks at a connection, unless `id` is stale.
    #[inline]
    pub fn get<T>(&self, id: ConnId, look: impl FnOnce(&Connection) -> T) -> Option<T> {
        Some(look(&find(&mut self.entries.borrow_mut(), id)?.state))
    }

    /// Changes a connection, unless `id` is stale, and then does what its state asks for.
    #[inline]
    pub fn with<T>(&self, id: ConnId, change: impl FnOnce(&mut ConnMut<'_>) -> T) -> Option<T> {
        let (mut entries, mut io) = (self.entries.borrow_mut(), self.io.borrow_mut());
        let mut conn = ConnMut::new(id.slot, find(&mut entries, id)?, &mut io);
        let outcome = change(&mut conn);
        if let Some(partner) = conn.apply() {
            pause_partner(&mut entries, &mut io, partner);
        }
        Some(outcome)
    }

    /// No borrow is held while `visit` runs, so it may use the connection.
    pub fn visit_attachments(&self, id: ConnId, visit: fn(&dyn Attachment)) {
        for attachment in self.with(id, |conn| conn.take_attachments()).into_iter().flatten() {
            visit(&*attachment);
            self.with(id, |conn| conn.attach(attachment));
        }
    }

    /// Writes `data` if that only lengthens a backlog which already waits for the flush, as most do.
    #[inline]
    pub fn try_merge(&self, id: ConnId, data: &[u8]) -> bool {
        find(&mut self.entries.borrow_mut(), id)
            .is_some_and(|entry| entry.state.try_merge(data, &self.io.borrow().buffers))
    }

    #[inline]
    pub fn try_merge_shared(&self, id: ConnId, message: &SharedMessage) -> bool {
        find(&mut self.entries.borrow_mut(), id)
            .is_some_and(|entry| entry.state.try_merge_shared(message, &self.io.borrow().buffers))
    }

    /// The connection that gets this one's input in place of its handler.
    #[inline]
    pub fn relay_partner(&self, id: ConnId) -> Option<ConnId> {
        find(&mut self.entries.borrow_mut(), id)?.extras.as_ref()?.relay_partner()
    }

    /// The connection that a completion is for. Its reply is not to wait behind a send that was deferred.
    #[inline]
    pub fn begin_event(&self, slot: u32, is_input: bool) -> ConnId {
        self.io.borrow_mut().direct_budget = DIRECT_BUDGET;
        let id = {
            let entry = &mut self.entries.borrow_mut()[slot as usize];
            if is_input {
                entry.last_input = self.dispatch_time.get();
            }
            ConnId { serial: entry.serial, slot }
        };
        self.recall_send(id);
        id
    }

    #[inline]
    pub fn set_dispatch_time(&self, now: Time) {
        self.dispatch_time.set(WrappingMillis::new(now));
    }

    /// Takes connections off the list for the next flush. `keep` is given each with its socket and its
    /// backlog, and must defer the send of one that it does not keep.
    #[inline]
    pub fn retain_sends(&self, mut keep: impl FnMut(&mut WorkQueue, ConnId, SocketId, usize) -> bool) {
        let (entries, Io { to_flush, work, buffers, .. }) =
            (&mut *self.entries.borrow_mut(), &mut *self.io.borrow_mut());
        to_flush.retain(|&id| {
            find(entries, id).is_some_and(|entry| {
                entry.state.end_message(buffers);
                !entry.state.has_socket() || keep(work, id, entry.socket, entry.state.send_queue_len())
            })
        });
    }

    /// Puts a connection back on that list, if its send was deferred.
    #[inline]
    pub fn recall_send(&self, id: ConnId) {
        let io = &mut *self.io.borrow_mut();
        if self.socket(id).is_some_and(|socket| io.work.recall_send(socket)) {
            io.to_flush.push(id);
        }
    }

    /// A call of `with` must follow, once the bytes have been dealt with.
    #[inline]
    pub fn on_received(&self, id: ConnId, data: &[u8]) -> RecvOutcome {
        self.entries.borrow_mut()[id.slot as usize].state.on_received(data, &mut self.io.borrow_mut().buffers)
    }

    /// The next callback that a connection is owed. A call of `with` must follow the last one.
    pub fn poll_event(&self, id: ConnId) -> Option<ConnEvent> {
        let mut entries = self.entries.borrow_mut();
        let entry = find(&mut entries, id)?;
        let event = entry.state.poll_event(&mut self.io.borrow_mut().buffers);
        if let Some(ConnEvent::Open) = event {
            entry.last_input = WrappingMillis::new(self.io.borrow().scheduler.remote.clock.now());
        }
        event
    }

    pub fn dispatch_queue_len(&self) -> usize {
        self.io.borrow().to_dispatch.len()
    }

    pub fn next_to_dispatch(&self) -> Option<ConnId> {
        self.io.borrow_mut().to_dispatch.pop_front()
    }

    pub fn take_to_dispatch(&self, index: usize) -> Option<ConnId> {
        self.io.borrow_mut().to_dispatch.remove(index)
    }

    #[inline]
    pub fn needs_flush(&self) -> bool {
        let io = self.io.borrow();
        !(io.to_flush.is_empty() && io.to_dispatch.is_empty() && io.buffers.released.is_empty())
    }

    /// A `Bytes` can wrap a user's value, whose destructor is user code.
    pub fn drop_released(&self) {
        while let Some(bytes) = { self.io.borrow_mut().buffers.released.pop() } {
            discard(bytes);
        }
    }

    /// Makes one send for each connection that has something to send.
    pub fn send_all(&self) {
        let (entries, io) = (&mut *self.entries.borrow_mut(), &mut *self.io.borrow_mut());
        io.direct_budget = DIRECT_BUDGET;
        // Connections that have more to send are appended, and wait for the next flush.
        let (mut done, count) = (0, io.to_flush.len());
        for &id in &io.to_flush {
            if let Some(entry) = find(entries, id) {
                entry.state.end_message(&mut io.buffers);
                entry.state.encode(&[], WriteUnit::Stream, &mut io.buffers);
            }
        }
        while done < count {
            done = send_batch(entries, io, done, count);
        }
        io.to_flush.drain(..count);
    }

    /// Frees the buffers that no connection is using.
    pub fn clear_pools(&self) {
        let buffers = &mut self.io.borrow_mut().buffers;
        (buffers.inputs, buffers.outputs) = Default::default();
    }

    /// Trims the buffers of the connections that hold any, and passes those to `read`, the oldest first.
    pub fn trim_holders<T>(&self, read: impl FnOnce(&[ConnId]) -> T) -> T {
        let (mut entries, mut io) = (self.entries.borrow_mut(), self.io.borrow_mut());
        read(io.holders.retain(|id| Some(find(&mut entries, id)?.trim())))
    }
}

#[cold]
fn pause_partner(entries: &mut Slab<Entry>, io: &mut Io, (id, is_paused): (ConnId, bool)) {
    let Some(entry) = find(entries, id) else { return };
    entry.state.set_paused(PauseReasons::LINKED_CONN, is_paused);
    if let Some(partner) = ConnMut::new(id.slot, entry, io).apply() {
        pause_partner(entries, io, partner);
    }
}

/// Sends for as many of `to_flush[start..end]` as fit in a batch. Returns where it stopped.
fn send_batch(entries: &mut Slab<Entry>, io: &mut Io, start: usize, end: usize) -> usize {
    let mut slices = ArrayVec::<IoSlice<'_>, { SENDS_PER_BATCH + SLICES_PER_SEND }>::new();
    let mut batch = ArrayVec::<Outgoing, SENDS_PER_BATCH>::new();
    let mut offers = ArrayVec::<usize, SENDS_PER_BATCH>::new();
    for id in &io.to_flush[start..end] {
        if offers.is_full() || slices.remaining_capacity() < SLICES_PER_SEND {
            break;
        }
        let (first, mut offered) = (slices.len(), 0);
        if let Some(entry) = entries.get(id.slot as usize).filter(|entry| entry.serial == id.serial) {
            offered = entry.state.poll_transmit(&[], &mut slices);
            if offered > 0 {
                batch.push(Outgoing { socket: entry.socket, slices: first..slices.len(), sent: Ok(0) });
            }
        }
        offers.push(offered);
    }
    if !batch.is_empty() {
        io.selector.send(&slices, &mut batch);
    }
    drop(slices);
    let mut results = batch.iter().map(|outgoing| outgoing.sent);
    for (index, &offered) in (start..).zip(&offers) {
        let id = io.to_flush[index];
        let Some(entry) = find(entries, id) else { continue };
        let mut conn = ConnMut::new(id.slot, entry, io);
        if offered > 0
            && let Some(sent) = results.next()
        {
            conn.on_sent(offered, sent, 0);
        }
        conn.advance_file();
        conn.state.on_dequeued();
        conn.state.on_flush();
        if let Some(partner) = conn.apply() {
            pause_partner(entries, io, partner);
        }
    }
    start + offers.len()
}

impl BorrowState for Table {
    fn is_borrowed(&self) -> bool {
        !self.is_free()
    }
}

impl Trim for Table {
    fn trim(&self) -> usize {
        self.trim_holders(|_| ());
        let (mut entries, mut io) = (self.entries.borrow_mut(), self.io.borrow_mut());
        io.buffers.inputs.trim();
        io.buffers.outputs.trim();
        let freed = io.selector.trim();
        let table_bytes = entries.capacity() * size_of::<Entry>();
        let Some(closed_count) = self.peak.borrow_mut().end_period(entries.len(), table_bytes) else {
            return freed;
        };
        if entries.capacity() > INITIAL_SOCKETS {
            entries.shrink_to_fit();
        }
        io.holders.shrink_to(entries.capacity());
        io.work.shrink();
        io.to_flush.shrink_to_fit();
        io.to_dispatch.shrink_to_fit();
        io.buffers.released.shrink_to_fit();
        // An estimate for a handler and its layers.
        freed + closed_count * PAGE
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_idle_connection_takes_at_most_96_bytes_besides_its_handler() {
        assert!(size_of::<super::Entry>() <= 96, "{} bytes", size_of::<super::Entry>());
    }
}
