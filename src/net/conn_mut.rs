//! One connection together with its loop's I/O: sending, and doing what its state asks for.

use std::any::Any;
use std::collections::VecDeque;
use std::io;
use std::mem;
use std::rc::Rc;
use std::sync::Arc;

use arrayvec::ArrayVec;
use bytes::Bytes;

use super::holders::Holders;
use super::id::ConnId;
use super::remote_writes::{Batch, RemoteWrites, Status};
use super::work::WorkQueue;
use crate::clock::{Time, WrappingMillis};
use crate::selector::{Interest, Outgoing, Pipe, Readiness, Selector, SocketId};
use crate::stream::{
    Actions, Buffers, CloseReason, Connection, Layer, MIN_DIRECT_SEND_LEN, MIN_SHARED_LEN, Message,
    OutputBuffer, SLICES_PER_SEND, SharedMessage, SocketStatus, WriteUnit,
};
use crate::task::{Scheduler, TimerId};

/// Bytes that one event may send from inside `write`. Past it writes queue up, so a writer that
/// stops at the high-water mark does stop, however fast its peer reads.
pub(super) const DIRECT_BUDGET: usize = 256 * 1024;

/// A send takes only part of a long backlog, so a flush that is to fill the socket makes up to this many.
pub(super) const SENDS_PER_FULL_FLUSH: usize = 16;

/// Something that ends with its connection. It is dropped just before `on_close`.
pub(crate) trait Attachment {
    /// Whether it has ended by itself, and dropping it would do nothing.
    fn is_spent(&self) -> bool {
        false
    }

    /// The connection is about to close by itself, and someone has asked to hear of that.
    fn on_finish(&self) {}

    /// The handler is being replaced.
    fn on_new_handler(&self) {}

    fn on_close(&self, _reason: &CloseReason) {}
}

pub(super) type FlushCallback = Box<dyn FnOnce(io::Result<()>)>;

/// What the connections of one loop share.
pub(super) struct Io {
    pub selector: Box<dyn Selector>,
    pub scheduler: Rc<Scheduler>,
    pub buffers: Buffers,
    pub holders: Holders,
    pub work: WorkQueue,
    /// Connections with something to send.
    pub to_flush: Vec<ConnId>,
    /// Connections that are owed a callback.
    pub to_dispatch: VecDeque<ConnId>,
    /// What is left of [`DIRECT_BUDGET`].
    pub direct_budget: usize,
    pub on_timer: fn(ConnId),
    /// Made for the first relay that can use it.
    pub pipe: Option<Arc<Pipe>>,
}

/// What only some connections need.
#[derive(Default)]
pub(super) struct Extras {
    timer: Option<(Time, TimerId)>,
    partner: Option<ConnId>,
    /// Its input goes to its partner.
    is_relay: bool,
    is_nonblocking: bool,
    remote_writes: Option<Arc<RemoteWrites>>,
    /// What the partner and other threads were last told.
    published: Option<Status>,
    attachments: Vec<Box<dyn Attachment>>,
    #[expect(clippy::box_collection, reason = "few connections have any")]
    flushes: Option<Box<VecDeque<FlushCallback>>>,
    /// Dropped when the socket closes.
    guard: Option<Box<dyn Any>>,
}

impl Extras {
    #[inline]
    pub fn relay_partner(&self) -> Option<ConnId> {
        self.partner.filter(|_| self.is_relay)
    }

    fn is_unused(&self) -> bool {
        matches!(
            self,
            Self {
                timer: None,
                partner: None,
                is_relay: false,
                is_nonblocking: false,
                remote_writes: None,
                published: None,
                attachments,
                flushes: None,
                guard: None,
            } if attachments.is_empty()
        )
    }
}

pub(super) struct Entry {
    pub serial: u64,
    pub state: Connection,
    /// Meaningful once `state.has_socket()`.
    pub socket: SocketId,
    /// When input last arrived, or else `on_open` came.
    pub last_input: WrappingMillis,
    pub extras: Option<Box<Extras>>,
}

impl Entry {
    /// Frees the capacity that was not needed since the last call. Returns whether it still holds memory.
    pub fn trim(&mut self) -> bool {
        self.state.trim();
        let remote_writes = self.extras.as_ref().and_then(|extras| extras.remote_writes.as_ref());
        remote_writes.is_some_and(|writes| writes.trim()) || self.state.holds_memory()
    }
}

/// A connection that is being changed. No user code may run while one exists.
pub(crate) struct ConnMut<'a> {
    pub id: ConnId,
    pub state: &'a mut Connection,
    pub(super) socket: SocketId,
    pub(super) last_input: WrappingMillis,
    pub(super) extras: &'a mut Option<Box<Extras>>,
    pub(super) io: &'a mut Io,
}

impl<'a> ConnMut<'a> {
    #[inline]
    pub(super) fn new(slot: u32, entry: &'a mut Entry, io: &'a mut Io) -> Self {
        let Entry { serial, state, socket, last_input, extras } = entry;
        Self {
            id: ConnId { serial: *serial, slot },
            state,
            socket: *socket,
            last_input: *last_input,
            extras,
            io,
        }
    }

    /// Does everything that the connection's state asks for. Returns its partner, and whether that
    /// is to pause, if this has changed.
    #[inline]
    pub(super) fn apply(&mut self) -> Option<(ConnId, bool)> {
        let actions = self.state.poll_actions(&mut self.io.buffers);
        if actions.contains(Actions::TRANSMIT) {
            self.io.to_flush.push(self.id);
        }
        if self.state.holds_memory() {
            self.io.holders.insert(self.id);
        }
        if (actions - Actions::TRANSMIT).is_empty() && !self.is_observed() {
            None
        } else {
            self.apply_rest(actions)
        }
    }

    #[inline(never)]
    fn apply_rest(&mut self, actions: Actions) -> Option<(ConnId, bool)> {
        self.perform(actions);
        let mut partner = None;
        let has_published = self.is_observed() && self.publish(&mut partner);
        // Either of these can change the state again.
        if has_published || actions.contains(Actions::CHECK_DELIVERY) {
            self.apply().or(partner)
        } else {
            None
        }
    }

    fn perform(&mut self, actions: Actions) {
        let (socket, Io { selector, buffers, .. }) = (self.socket, &mut *self.io);
        if actions.contains(Actions::START_RECV) {
            selector.start_recv(socket);
        }
        if actions.contains(Actions::STOP_RECV) {
            buffers.counters.pauses.add(1);
            selector.stop(socket);
        }
        if actions.contains(Actions::POLL_WRITABLE) {
            selector.poll(socket, Interest::WRITABLE, Readiness::Exhausted);
        }
        if actions.contains(Actions::POLL_ERROR) {
            selector.poll_error(socket);
        }
        if actions.contains(Actions::SEND_FIN) {
            buffers.counters.system_calls.add(1);
            // This fails only after a reset, which receiving reports in its proper place.
            let _ = selector.shutdown_write(socket);
        }
        if actions.contains(Actions::CHECK_DELIVERY) {
            buffers.counters.system_calls.add(1);
            let (now, unacknowledged) = (self.now(), self.unacknowledged());
            let status = SocketStatus { unread: 0, unacknowledged, last_input: self.last_input.to_time(now) };
            self.state.on_socket_status(now, status, &mut self.io.buffers);
        }
        if actions.contains(Actions::DISPATCH) {
            self.io.to_dispatch.push_back(self.id);
        }
        if actions.contains(Actions::SET_TIMER) {
            self.set_timer();
        }
    }

    #[inline]
    fn is_observed(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.partner.is_some() || extras.remote_writes.is_some())
    }

    /// Tells the partner and other threads how the connection stands. Returns whether that is news.
    fn publish(&mut self, partner: &mut Option<(ConnId, bool)>) -> bool {
        let Some(extras) = self.extras.as_mut() else { return false };
        if let Some(writes) = &extras.remote_writes {
            writes.set_backlog(self.state.limited_send_queue_len(0));
        }
        let status = Status::of(self.state);
        if extras.published == Some(status) {
            return false;
        }
        *partner = extras.partner.map(|partner| (partner, status.is_full));
        if let Some(writes) = &extras.remote_writes {
            writes.publish(self.id, status, self.state.reason().unwrap_or(&self.state.orderly_reason()));
        }
        if status.is_closed {
            self.take_remote_writes(Batch::All);
        }
        self.extras().published = Some(status);
        true
    }

    pub(super) fn now(&self) -> Time {
        self.io.scheduler.remote.clock.now()
    }

    /// A timer that turns out to be early is set again, which costs less than moving it at each read.
    fn set_timer(&mut self) {
        let deadline = self.state.next_deadline(self.now());
        let set_for = self.extras.as_ref().and_then(|extras| extras.timer).map_or(Time::NEVER, |(at, _)| at);
        if deadline < set_for || deadline == Time::NEVER {
            self.remove_timer();
        }
        if deadline < set_for {
            let (id, on_timer) = (self.id, self.io.on_timer);
            self.extras().timer =
                Some((deadline, self.io.scheduler.set_timer(deadline, move || on_timer(id))));
        } else if deadline == Time::NEVER {
            // A handshake's timer is the only one that most connections ever have.
            self.extras.take_if(|extras| extras.is_unused());
        }
    }

    pub(super) fn remove_timer(&mut self) {
        if let Some((_, timer)) = self.extras.as_mut().and_then(|extras| extras.timer.take()) {
            self.io.scheduler.remove_timer(timer);
        }
    }

    pub(super) fn on_timer(&mut self) {
        self.remove_timer();
        let now = self.now();
        if self.state.next_deadline(now) <= now {
            let status = self.socket_status();
            self.state.on_timeout(now, status, &mut self.io.buffers);
        }
        self.set_timer();
    }

    pub(super) fn socket_status(&mut self) -> SocketStatus {
        let last_input = self.last_input.to_time(self.now());
        SocketStatus { unread: self.unread(), unacknowledged: self.unacknowledged(), last_input }
    }

    /// Behind a backlog it shows the peer's progress, and without one what a close could lose.
    fn unacknowledged(&self) -> usize {
        match (self.state.has_socket(), self.state.send_queue_len()) {
            (false, _) => 0,
            (true, 0) => self.io.selector.unacknowledged(self.socket),
            (true, _) => self.io.selector.send_queue(self.socket),
        }
    }

    pub(super) fn unread(&mut self) -> usize {
        if self.state.has_socket() { self.io.selector.unread(self.socket) } else { 0 }
    }

    pub fn abort(&mut self, reason: CloseReason) {
        self.state.abort(reason, &mut self.io.buffers);
    }

    #[inline]
    pub fn write(&mut self, data: &[u8]) -> bool {
        self.write_unit(data, WriteUnit::Stream)
    }

    #[inline]
    pub fn write_message(&mut self, message: Message<'_>) -> bool {
        let unit =
            if self.state.keeps_messages() { WriteUnit::Message(message.kind()) } else { WriteUnit::Stream };
        self.write_unit(message.as_bytes(), unit)
    }

    /// A large write is sent from the caller's own bytes, and the others wait for the flush.
    #[inline]
    fn write_unit(&mut self, data: &[u8], unit: WriteUnit) -> bool {
        if !self.state.admit_write(data.len(), &mut self.io.buffers) {
            return false;
        }
        // A plain write is only part of a message, which is encoded when it is whole.
        let is_partial = unit == WriteUnit::Stream && self.state.keeps_messages();
        if data.len() >= MIN_DIRECT_SEND_LEN && self.io.direct_budget > 0 && !is_partial {
            self.send_now(data, unit);
        } else if unit != WriteUnit::Stream {
            self.state.write_message(data, unit, &mut self.io.buffers);
        } else if !data.is_empty() {
            self.state.write(&mut self.io.buffers, |output, _| output.push_copy(data));
        }
        self.send_if_full();
        self.state.accepts_writes()
    }

    /// Writes a message that many connections are given.
    #[inline]
    pub fn write_shared_message(&mut self, message: &SharedMessage) {
        let (payload, previous_len) = (message.payload(), self.state.send_queue_len());
        if !self.state.keeps_messages() {
            _ = if payload.len() < MIN_SHARED_LEN {
                self.write(payload)
            } else {
                self.write_shared(payload.clone())
            };
        } else if self.state.admit_write(payload.len(), &mut self.io.buffers) {
            self.state.write_shared_message(message, &mut self.io.buffers);
            self.send_if_full();
        }
        self.state.on_broadcast_queued(previous_len);
    }

    pub fn write_shared(&mut self, data: Bytes) -> bool {
        if self.state.admit_write(data.len(), &mut self.io.buffers) {
            self.enqueue(|output, released| released.extend(output.push_shared(data)));
        } else {
            self.io.buffers.released.push(data);
        }
        self.state.accepts_writes()
    }

    #[inline]
    fn enqueue(&mut self, push: impl FnOnce(&mut OutputBuffer, &mut Vec<Bytes>)) {
        self.state.write(&mut self.io.buffers, push);
        self.send_if_full();
    }

    /// The marks are about a peer that is slow, and not about bytes that wait for the flush.
    #[inline]
    fn send_if_full(&mut self) {
        if self.state.send_queue_len() > self.state.options().high_water && self.io.direct_budget > 0 {
            self.send_now(&[], WriteUnit::Stream);
        }
    }

    /// Sends what the socket has room for.
    pub fn flush(&mut self) {
        self.state.end_message(&mut self.io.buffers);
        for _ in 0..SENDS_PER_FULL_FLUSH {
            if self.send_part() == 0 || self.state.send_queue_len() == 0 {
                break;
            }
        }
    }

    /// Makes one send, and returns how much shorter that has made the backlog.
    pub fn send_part(&mut self) -> usize {
        let before = self.state.send_queue_len();
        self.send_now(&[], WriteUnit::Stream);
        self.state.on_flush();
        before.saturating_sub(self.state.send_queue_len())
    }

    /// For a caller that waits for the outcome anyway, and could otherwise send all through its turn.
    pub fn flush_within_budget(&mut self) {
        self.state.end_message(&mut self.io.buffers);
        if self.io.direct_budget > 0 {
            self.send_part();
        }
    }

    /// Makes one send of the backlog followed by the write `extra`, and keeps what is left of that.
    fn send_now(&mut self, extra: &[u8], unit: WriteUnit) {
        let mut extra = self.state.encode(extra, unit, &mut self.io.buffers);
        let mut slices = ArrayVec::<_, SLICES_PER_SEND>::new();
        let offered = self.state.poll_transmit(extra, &mut slices);
        let mut batch = [Outgoing { socket: self.socket, slices: 0..slices.len(), sent: Ok(0) }];
        if offered > 0 {
            self.io.selector.send(&slices, &mut batch);
        }
        drop(slices);
        if offered > 0 {
            self.io.direct_budget = self.io.direct_budget.saturating_sub(offered);
            extra = &extra[self.on_sent(offered, batch[0].sent, extra.len())..];
        }
        self.state.queue_unsent(extra, &mut self.io.buffers);
    }

    #[inline]
    pub(super) fn on_sent(&mut self, offered: usize, sent: rustix::io::Result<usize>, extra: usize) -> usize {
        let buffers = &mut self.io.buffers;
        buffers.counters.sends.add(1);
        match sent {
            Ok(sent) => {
                buffers.counters.bytes_sent.add(sent);
                self.io.work.charge_sent(self.socket, sent);
                self.state.on_sent(offered, sent, extra, buffers)
            }
            Err(errno) => {
                self.state.on_error(errno.into(), buffers);
                0
            }
        }
    }

    pub(super) fn inspect_socket<T>(
        &self,
        inspect: impl FnOnce(&dyn Selector, SocketId) -> io::Result<T>,
    ) -> io::Result<T> {
        if !self.state.has_socket() {
            return Err(io::ErrorKind::NotConnected.into());
        }
        inspect(&*self.io.selector, self.socket)
    }

    fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    pub(super) fn remote_writes(&self) -> Option<&Arc<RemoteWrites>> {
        self.extras.as_ref()?.remote_writes.as_ref()
    }

    pub(super) fn set_remote_writes(&mut self, writes: Arc<RemoteWrites>) {
        let extras = self.extras();
        (extras.remote_writes, extras.published) = (Some(writes), None);
    }

    /// What other threads write to, made on first use.
    pub(super) fn share(&mut self) -> Arc<RemoteWrites> {
        self.remote_writes().cloned().unwrap_or_else(|| {
            let writes = RemoteWrites::new(self.io.scheduler.remote.clone(), self.state.options());
            self.set_remote_writes(writes.clone());
            writes
        })
    }

    pub(super) fn take_remote_writes(&mut self, batch: Batch) {
        let Some(Extras { remote_writes: Some(writes), published, .. }) = self.extras.as_deref_mut() else {
            return;
        };
        let mut taken = self.io.buffers.outputs.take();
        writes.take(batch, &mut taken);
        *published = None;
        self.io.holders.insert(self.id);
        if !self.state.keeps_messages() {
            taken.remove_message_markers();
        }
        if taken.len() > 0 {
            self.enqueue(|output, _| output.append(&mut taken));
        }
        taken.remove_message_markers();
        taken.advance(usize::MAX, false, &mut self.io.buffers.released);
        self.io.buffers.outputs.release(taken);
    }

    /// Returns the earlier partner.
    pub(super) fn set_partner(&mut self, partner: Option<ConnId>) -> Option<ConnId> {
        if partner.is_none() {
            self.extras.as_ref()?.partner?;
        }
        self.state.set_linked(partner.is_some());
        let extras = self.extras();
        (extras.published, extras.is_relay) = (None, false);
        mem::replace(&mut extras.partner, partner)
    }

    pub(super) fn begin_relay(&mut self) {
        self.extras().is_relay = true;
        self.state.on_relay();
    }

    /// Ordinary sends and reads have a flag for this, but `sendfile` and `splice` have none.
    pub(super) fn make_nonblocking(&mut self) -> bool {
        if !self.extras().is_nonblocking {
            let set =
                |selector: &dyn Selector, socket| Ok(rustix::io::ioctl_fionbio(selector.fd(socket)?, true)?);
            self.extras().is_nonblocking = self.inspect_socket(set).is_ok();
        }
        self.extras().is_nonblocking
    }

    pub(super) fn add_layer(&mut self, layer: Box<dyn Layer>) {
        self.state.add_layer(layer, &mut self.io.buffers);
    }

    /// Has the reactor call `then` once the kernel has everything so far, or the connection has failed.
    pub fn when_flushed(&mut self, then: FlushCallback) {
        self.extras().flushes.get_or_insert_default().push_back(then);
        self.state.notify_flushed();
    }

    pub(super) fn take_flushes(&mut self, count: usize) -> Vec<FlushCallback> {
        let flushes = self.extras.as_mut().and_then(|extras| extras.flushes.as_mut());
        flushes.map_or_else(Vec::new, |flushes| flushes.drain(..count.min(flushes.len())).collect())
    }

    pub(super) fn keep_until_socket_closes(&mut self, guard: Box<dyn Any>) {
        self.extras().guard = Some(guard);
    }

    pub fn attach(&mut self, attachment: Box<dyn Attachment>) {
        let attachments = &mut self.extras().attachments;
        // Sweeping only when the list would grow keeps the cost constant on average.
        if attachments.len() == attachments.capacity() {
            attachments.retain(|attachment| !attachment.is_spent());
            attachments.reserve_exact(attachments.len() + 1);
        }
        attachments.push(attachment);
    }

    pub(super) fn drop_spent_attachments(&mut self) {
        if let Some(extras) = self.extras.as_mut() {
            extras.attachments.retain(|attachment| !attachment.is_spent());
            extras.attachments.shrink_to_fit();
        }
    }

    pub(super) fn take_attachments(&mut self) -> Vec<Box<dyn Attachment>> {
        self.extras.as_mut().map(|extras| mem::take(&mut extras.attachments)).unwrap_or_default()
    }
}
