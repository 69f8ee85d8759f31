//! Hands completions to their connections and sources, and calls the handlers.

mod shutdown;

use std::any::{Any, type_name};
use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::{io, mem};

use super::conn::{Conn, Cursor};
use super::conn_mut::{ConnMut, SENDS_PER_FULL_FLUSH};
use super::handler::{DynHandler, Handler, find};
use super::handlers::Handlers;
use super::id::ConnId;
use super::pressure::Pressure;
use super::relay;
use super::table::Table;
use super::work::{SharedFlow, Work, WorkQueue};
use crate::clock::Time;
use crate::error::{Error, ErrorKind};
use crate::panic::{catch_and_log_panic, discard};
use crate::selector::{self, Selector, SocketId, Token};
use crate::stream::{
    CloseReason, ConnEvent, ConnRole, Connection, InputBuffer, LoopShutdownStage, Message, MessageKind,
    Options, RecvOutcome, SearchProgress, SharedMessage,
};
use crate::task::{BorrowState, Refusal, Scheduler, State, is_in_layer};
use crate::trim::Trim;

/// A connection whose callbacks keep causing more waits for the next flush after this many.
const CALLBACKS_PER_TURN: usize = 8;

/// The owner of a descriptor that is not a connection: a listener, a connect or a watch.
pub(super) trait Source: Any {
    /// No borrow is held.
    fn on_event(self: Rc<Self>, reactor: &Reactor, event: selector::Event);

    fn schedule(&self) -> Schedule {
        Schedule::Connection
    }

    /// The loop is shutting down, and has come to `stage`.
    fn on_shutdown(self: Rc<Self>, _reactor: &Reactor, _stage: Stop) {}
}

/// When a socket that is due gets its turn.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Schedule {
    /// As a flow of one client.
    Connection,
    /// As a flow of many clients.
    Datagrams,
    /// As a flow of many clients, which must not outpace their closes.
    Listener,
    EveryTurn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    Accepting,
    Watching,
}

pub(crate) struct Reactor {
    pub scheduler: Rc<Scheduler>,
    pub(super) table: Rc<Table>,
    pub(super) handlers: Handlers,
    sources: RefCell<BTreeMap<u32, Rc<dyn Source>>>,
    pressure: Rc<Pressure>,
    /// Accepted connections whose handlers have not heard of their end.
    accepted: Cell<usize>,
    shutdown: Cell<LoopShutdownStage>,
    /// Connections with a higher serial began during the drain.
    drain_serial: Cell<u64>,
    /// No connection may be opened any more.
    is_closed: Cell<bool>,
    resets: Cell<usize>,
    /// Connections that the drain gave up before its deadline.
    given_up: Cell<usize>,
}

impl Reactor {
    pub fn new(scheduler: Rc<Scheduler>, selector: Box<dyn Selector>) -> Rc<Self> {
        let table = Rc::new(Table::new(selector, scheduler.clone()));
        let pressure = Rc::new(Pressure::new(scheduler.remote.clone()));
        scheduler.insert(Rc::new(Rc::downgrade(&table) as Weak<dyn BorrowState>));
        scheduler.insert(pressure.clone());
        scheduler.insert(table.clone());
        let reactor = Rc::new(Self {
            scheduler,
            table,
            handlers: Handlers::new(),
            sources: RefCell::default(),
            pressure,
            accepted: Cell::default(),
            shutdown: Cell::default(),
            drain_serial: Cell::default(),
            is_closed: Cell::default(),
            resets: Cell::default(),
            given_up: Cell::default(),
        });
        reactor.scheduler.add_trim(Rc::<Self>::downgrade(&reactor));
        reactor
    }

    #[inline]
    pub fn current() -> Option<Rc<Self>> {
        Scheduler::current()?.get::<Self>().filter(|reactor| reactor.table.is_free())
    }

    /// [`Self::current`] for a public call, with an error that names the cause.
    pub fn try_current() -> Result<Rc<Self>, Error> {
        if is_in_layer() {
            let message = "this call cannot be made inside a Layer callback; queue it with local::execute";
            return Err(Error::new(ErrorKind::WrongThread, message));
        }
        Ok(Self::current().ok_or(Refusal::NotOnLoop)?)
    }

    /// The reactor of the loop that is running the calling task.
    pub fn in_task() -> Rc<Self> {
        Self::current().expect("tasks run on their loop's thread")
    }

    /// Whether small requests wait for a turn.
    pub fn has_backlog(&self) -> bool {
        self.work().has_small_jobs()
    }

    #[inline]
    pub fn selector(&self) -> RefMut<'_, Box<dyn Selector>> {
        self.table.selector()
    }

    /// Changes a connection, unless `id` is stale. `change` must not run user code.
    #[inline]
    pub fn with<T>(&self, id: ConnId, change: impl FnOnce(&mut ConnMut<'_>) -> T) -> Option<T> {
        self.table.with(id, change)
    }

    /// Writes `data` if that only lengthens a backlog which already waits for the flush.
    #[inline]
    pub fn try_merge(&self, id: ConnId, message: &SharedMessage) -> bool {
        self.table.try_merge_shared(id, message)
    }

    pub fn start(&self) -> io::Result<()> {
        self.selector().start()
    }

    #[inline]
    pub fn select(&self, deadline: Time) -> io::Result<bool> {
        self.selector().select(deadline)
    }

    #[inline]
    pub(super) fn work(&self) -> RefMut<'_, WorkQueue> {
        self.table.work()
    }

    /// Has the library's own `action` take turns with the sockets, as part of `flow`. During a shutdown it is a
    /// task, since there may be no turn left.
    pub fn defer(&self, flow: SharedFlow, action: impl FnOnce() + 'static) {
        if self.scheduler.remote.state() < State::ShuttingDown {
            self.work().push_shared(flow, Work::Call(Box::new(action)), None);
        } else {
            let _ = self.scheduler.post(action);
        }
    }

    /// Does work that has waited in the fair queue. A send only goes back on the list for the next flush.
    pub(super) fn do_deferred(&self, work: Work) {
        match work {
            Work::Send(id) => self.table.recall_send(id),
            Work::Callbacks(id) => self.run_queued_callbacks(id),
            Work::Call(action) => _ = catch_and_log_panic("deferred work", action),
            Work::Completions | Work::Accept | Work::Timeout | Work::Next(_) => {
                unreachable!("only a turn does these")
            }
        }
    }

    /// Hands a completion to its owner.
    #[inline]
    pub(super) fn on_completion(&self, token: Token, event: selector::Event) {
        match token {
            Token::Connection(slot) => {
                let is_input = matches!(event, selector::Event::Received(_) | selector::Event::Spliced(_));
                self.on_event(self.table.begin_event(slot, is_input), event)
            }
            Token::Source(socket) => {
                self.source(SocketId(socket)).expect("a source outlives its socket").on_event(self, event)
            }
        }
    }

    #[inline]
    fn on_event(&self, id: ConnId, event: selector::Event) {
        use selector::Event::*;
        if let Received(buffer) = event {
            self.scheduler.remote.counters.bytes_received.add(buffer.len());
            self.on_received(id, &buffer);
            self.selector().recycle(buffer);
            return self.check_memory();
        }
        if let Spliced(length) = event {
            self.scheduler.remote.counters.bytes_received.add(length);
            relay::on_spliced(&self.table, id, length).inspect(|bytes| self.on_received(id, bytes));
            return self.check_memory();
        }
        self.with(id, |ConnMut { state, io, socket, .. }| match event {
            Eof => state.on_eof(&mut io.buffers),
            ReceiveFailed(error) => state.on_receive_failed(error, &mut io.buffers),
            Error => {
                if let Some(error) = io.selector.take_error(*socket) {
                    state.on_error(error, &mut io.buffers);
                }
            }
            Ready(_) => state.on_writable(),
            Received(_) | Spliced(_) | Accepted(_) | Connected(_) => {
                unreachable!("a connection did not ask for {event:?}")
            }
        });
    }

    #[inline]
    fn on_received(&self, id: ConnId, data: &[u8]) {
        match self.table.on_received(id, data) {
            RecvOutcome::Deliver => self.offer(id, data, None),
            RecvOutcome::Done => self.run_callbacks(id),
            RecvOutcome::Deferred => {
                self.run_callbacks(id);
                self.pressure.start_reviews(&self.table);
            }
        }
    }

    #[inline]
    fn offer_message(&self, id: ConnId, kind: MessageKind, input: Box<InputBuffer>) {
        let message = Message::new(kind, input.bytes.as_slice());
        let wants_bytes = match self.table.relay_partner(id) {
            Some(partner) => self.with(partner, |conn| conn.write_message(message)).and(None),
            None => self.call(id, |handler, conn| {
                handler.on_message(conn, message);
                conn.wants_bytes
            }),
        };
        self.with(id, |conn| {
            conn.state.on_message_delivered(input, wants_bytes == Some(true), &mut conn.io.buffers)
        });
    }

    /// Offers the handler either bytes that are `lent` or the input that was `kept`.
    #[inline]
    fn offer(&self, id: ConnId, lent: &[u8], kept: Option<Box<InputBuffer>>) {
        let (data, mut searched) = kept
            .as_ref()
            .map_or((lent, SearchProgress::default()), |kept| (kept.bytes.as_slice(), kept.search_progress));
        let mut rest = data;
        if let Some(partner) = self.table.relay_partner(id) {
            relay::forward(&self.table, id, partner, mem::take(&mut rest));
        }
        while !rest.is_empty() {
            let outcome = self.call(id, |handler, conn| {
                conn.cursor = Cursor::new(rest, searched);
                let consumed = handler.on_data(conn, rest);
                assert!(consumed <= rest.len(), "on_data consumed {consumed} bytes of {}", rest.len());
                (consumed, conn.end_offer(&rest[consumed..]))
            });
            let consumed;
            (consumed, searched) = outcome.unwrap_or((rest.len(), SearchProgress::default()));
            rest = &rest[consumed..];
            // A handler that took a head may have asked for a body that is here already.
            if consumed == 0
                || rest.is_empty()
                || self.with(id, |conn| conn.state.take_min_input_len(rest.len())) != Some(true)
            {
                break;
            }
        }
        let consumed = data.len() - rest.len();
        self.with(id, |conn| conn.state.on_consumed(consumed, lent, kept, searched, &mut conn.io.buffers));
    }

    /// Runs one callback. If it panics, fails the connection and returns `None`.
    #[inline]
    fn call<T>(
        &self,
        id: ConnId,
        callback: impl FnOnce(&mut dyn DynHandler, &mut Conn<'_>) -> T,
    ) -> Option<T> {
        let outcome = self.handlers.call(id, |handler, handler_type| {
            self.scheduler.remote.counters.enter_callback(handler_type.name);
            callback(handler, &mut Conn::new(&self.table, id))
        });
        if outcome.is_none() {
            self.with(id, |conn| conn.state.fail(CloseReason::Panic));
        }
        outcome
    }

    /// # Panics
    /// If the handler of `id` is not an `H`, and wraps none.
    #[track_caller]
    pub fn assert_handler_is<H: Handler>(&self, id: ConnId) {
        if self.table.get(id, |state| !state.has_notified_close()) == Some(true) {
            self.handlers.assert_has::<H>(id);
        }
    }

    /// Runs a closure that was given to a connection earlier. Returns false if that is closing by now, or
    /// has no handler of the type `H`.
    pub fn call_back<H: Handler>(&self, id: ConnId, closure: impl FnOnce(&mut H, &mut Conn<'_>)) -> bool {
        if self.table.get(id, |state| state.has_notified_open()) == Some(false) {
            self.run_callbacks(id);
        }
        self.table.get(id, |state| state.is_closing()) == Some(false) && self.call_closure(id, closure)
    }

    pub(super) fn call_closure<H: Handler>(
        &self,
        id: ConnId,
        closure: impl FnOnce(&mut H, &mut Conn<'_>),
    ) -> bool {
        let has_run =
            self.call(id, |handler, conn| find(handler).map(|handler| closure(handler, conn)).is_some());
        if has_run == Some(false) {
            log::warn!(
                "{id:?} has no handler of the type {}, so a closure for one is dropped",
                type_name::<H>()
            );
        }
        has_run == Some(true)
    }

    /// Makes the callbacks that a connection is owed. No other may be running.
    pub(super) fn run_callbacks(&self, id: ConnId) {
        self.make_callbacks(id);
        self.with(id, |_| ());
    }

    fn make_callbacks(&self, id: ConnId) {
        let mut budget = CALLBACKS_PER_TURN;
        while budget > 0 {
            let Some(event) = self.table.poll_event(id) else { break };
            budget -= 1;
            match event {
                ConnEvent::Open => _ = self.call(id, |handler, conn| handler.on_open(conn)),
                ConnEvent::Data(input) => self.offer(id, &[], Some(input)),
                ConnEvent::Message(kind, input) => {
                    // The peer has caused this one, and a read holds only so many.
                    budget = CALLBACKS_PER_TURN;
                    self.offer_message(id, kind, input);
                }
                ConnEvent::Eof(input) => {
                    self.on_eof(id, input.as_ref().map_or(&[], |input| input.bytes.as_slice()))
                }
                ConnEvent::Writability(writable) => {
                    _ = self.call(id, |handler, conn| handler.on_writability(conn, writable))
                }
                ConnEvent::Flushed(count) => self.end_flushes(id, count, || Ok(())),
                ConnEvent::Idle(idle) => _ = self.call(id, |handler, conn| handler.on_idle(conn, idle)),
                ConnEvent::Shutdown => _ = self.call(id, |handler, conn| handler.on_shutdown(conn)),
                ConnEvent::Drained => _ = self.call(id, |handler, conn| handler.on_drained(conn)),
                ConnEvent::Finish => self.table.visit_attachments(id, |attachment| attachment.on_finish()),
                ConnEvent::Close(reason) => self.on_close(id, reason),
                ConnEvent::Free => {
                    self.with(id, |_| ());
                    return self.resets.set(self.resets.get() + usize::from(self.table.remove(id)));
                }
            }
        }
    }

    fn on_eof(&self, id: ConnId, unconsumed: &[u8]) {
        match self.table.relay_partner(id) {
            Some(partner) => _ = self.with(partner, |conn| conn.state.shutdown_write()),
            None => {
                self.call(id, |handler, conn| {
                    conn.is_at_eof = true;
                    handler.on_eof(conn, unconsumed);
                });
            }
        }
    }

    fn end_flushes(&self, id: ConnId, count: usize, outcome: impl Fn() -> io::Result<()>) {
        for then in self.with(id, |conn| conn.take_flushes(count)).into_iter().flatten() {
            catch_and_log_panic("the end of a flush", || then(outcome()));
        }
    }

    fn on_close(&self, id: ConnId, reason: CloseReason) {
        if let Some(partner) = self.table.relay_partner(id) {
            let is_broken = reason.is_error() || self.table.get(id, Connection::needs_reset) == Some(true);
            self.with(partner, |conn| relay::on_partner_closed(conn, is_broken));
        }
        let ended =
            self.with(id, |conn| (conn.state.role(), conn.set_partner(None), conn.take_attachments()));
        let Some((role, partner, attachments)) = ended else { return };
        partner.and_then(|partner| self.with(partner, |conn| conn.set_partner(None)));
        self.accepted.set(self.accepted.get() - usize::from(role == ConnRole::Accepted));
        self.count_if_given_up(id, &reason);
        let counters = &self.scheduler.remote.counters;
        counters.closed[reason.index()].add(1);
        counters.connections.subtract(1);
        for attachment in attachments {
            catch_and_log_panic("an attachment", || attachment.on_close(&reason));
            discard(attachment);
        }
        if reason.is_error() {
            catch_and_log_panic("an error's Display", || log::debug!("{id:?} closed: {reason}"));
        }
        self.end_flushes(id, usize::MAX, || Err(reason.clone().into()));
        self.call(id, |handler, conn| handler.on_close(conn, reason));
        self.handlers.set(id, None);
    }

    /// Whether [`Self::flush`] has anything to do.
    #[inline]
    pub fn needs_flush(&self) -> bool {
        self.table.needs_flush()
    }

    /// Sends for every connection that was written to, and makes every callback that is owed, deferred or not.
    pub fn flush(&self) {
        let deferred = self.work().take_deferred();
        deferred.into_iter().for_each(|work| self.do_deferred(work));
        self.run_pending_callbacks();
        (0..SENDS_PER_FULL_FLUSH).for_each(|_| self.send_all());
        self.run_pending_callbacks();
        self.end_flush();
    }

    #[inline]
    pub(super) fn send_all(&self) {
        self.scheduler.remote.counters.running.store(None);
        self.table.send_all();
    }

    #[inline]
    pub(super) fn end_flush(&self) {
        self.table.drop_released();
    }

    fn run_pending_callbacks(&self) {
        for _ in 0..self.table.dispatch_queue_len() {
            let Some(id) = self.table.next_to_dispatch() else { break };
            self.run_queued_callbacks(id);
        }
    }

    pub(super) fn run_queued_callbacks(&self, id: ConnId) {
        // It counts as queued meanwhile, so that its own callbacks do not queue it again.
        self.make_callbacks(id);
        self.with(id, |conn| conn.state.on_dispatched());
    }

    /// Follows anything that may have taken much memory.
    #[inline]
    pub fn check_memory(&self) {
        self.pressure.check(&self.table);
    }

    /// Adds a connection that has no socket yet.
    pub fn insert(&self, role: ConnRole, options: Arc<Options>, handler: Box<dyn DynHandler>) -> ConnId {
        let layers = options.make_layers();
        let id = self.table.insert(Connection::new(role, options, self.shutdown.get()));
        self.handlers.set(id, Some(handler));
        self.accepted.set(self.accepted.get() + usize::from(role == ConnRole::Accepted));
        self.scheduler.remote.counters.connections.add(1);
        match layers {
            Ok(layers) => {
                layers.into_iter().for_each(|layer| _ = self.with(id, |conn| conn.add_layer(layer)))
            }
            Err(reason) => _ = self.with(id, |conn| conn.abort(reason)),
        }
        id
    }

    /// Gives a connection its socket, which is connected and which the selector has.
    pub fn establish(&self, id: ConnId, socket: SocketId) {
        if self.table.get(id, Connection::is_closed) == Some(false) {
            self.selector().set_token(socket, Token::Connection(id.slot));
            self.work().add_socket(socket, false);
            self.table.set_socket(id, socket);
        } else {
            self.selector().reset_on_close(socket);
            self.selector().close(socket);
        }
    }

    /// Has `source` handle the events of `socket`, until it is removed.
    pub(super) fn add_source(&self, socket: SocketId, source: Rc<dyn Source>) {
        self.selector().set_token(socket, Token::Source(socket.0));
        self.work().add_socket(socket, matches!(source.schedule(), Schedule::Datagrams | Schedule::Listener));
        self.sources.borrow_mut().insert(socket.0, source);
    }

    pub(super) fn source(&self, socket: SocketId) -> Option<Rc<dyn Source>> {
        self.sources.borrow().get(&socket.0).cloned()
    }

    pub(super) fn remove_source(&self, socket: SocketId) -> Option<Rc<dyn Source>> {
        self.sources.borrow_mut().remove(&socket.0)
    }

    pub fn has_connections(&self) -> bool {
        self.table.len() > 0
    }

    pub fn has_accepted_connections(&self) -> bool {
        self.accepted.get() > 0
    }

    pub(super) fn is_draining(&self) -> bool {
        self.shutdown.get() > LoopShutdownStage::NotStarted
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.get()
    }
}

impl Trim for Reactor {
    fn trim(&self) -> usize {
        let freed = self.table.trim();
        self.handlers.shrink_to(self.table.capacity());
        freed
    }
}
