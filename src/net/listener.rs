//! A listening socket on its loop: accepting, and giving each client to a loop.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::io::Errno;
use socket2::SockRef;

use super::accept_limit::{AcceptLimit, Permit, Unopened, reserve_client};
use super::bind::{SocketFile, configure};
use super::failover::Failover;
use super::handler::DynHandler;
use super::reactor::{Reactor, Schedule, Source, Stop};
use super::work::SharedFlow;
use crate::clock::Time;
use crate::counters::Counters;
use crate::memory::{self, PressureLevel};
use crate::panic::{catch_and_log_panic, discard};
use crate::selector::{Event, Kind, SocketId, Token};
use crate::stream::{CloseReason, ConnRole, Options};
use crate::task::{PendingWork, Remote, State};

/// Out of descriptors, an accept fails at once even with no client waiting, so it must not be
/// retried at once.
const RETRY_DELAY: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// A closing listener takes no more clients than this from its backlog, since more may keep coming.
const LAST_CLIENTS: usize = 4096;

/// What the listeners of one server share.
pub(super) struct Service {
    pub name: String,
    pub kind: Kind,
    /// Its socket was made elsewhere, and its backlog may outlive this server.
    pub is_adopted: bool,
    pub options: Arc<Options>,
    pub limit: Arc<AcceptLimit>,
    pub factory: Box<dyn Fn() -> Box<dyn DynHandler> + Send + Sync>,
}

/// The listeners of one loop.
#[derive(Default)]
struct Listeners(RefCell<Vec<Weak<Listener>>>);

pub(super) struct Listener {
    socket: SocketId,
    service: Arc<Service>,
    /// The loops that get its clients, in the order that breaks a tie.
    loops: RefCell<VecDeque<Arc<Remote>>>,
    /// Clients that the kernel accepted just as the server paused or reached its limit.
    held: RefCell<VecDeque<OwnedFd>>,
    /// Descriptors have been set aside for its next client.
    has_reservation: Cell<bool>,
    is_backing_off: Cell<bool>,
    next_warning: Cell<Time>,
    file: Cell<Option<SocketFile>>,
    /// `None` if the server has one loop.
    failover: Option<Arc<Failover>>,
}

impl Listener {
    pub fn add(
        fd: OwnedFd,
        service: Arc<Service>,
        loops: Vec<Arc<Remote>>,
        file: Option<SocketFile>,
        failover: Option<Arc<Failover>>,
    ) {
        let reactor = Reactor::in_task();
        if reactor.is_draining() || reactor.is_closed() || service.limit.is_closed() {
            return;
        }
        let added = reactor.selector().add(fd, Kind::Listener, Token::UNSET);
        let socket = match added {
            Ok(socket) => socket,
            Err(error) => return log::error!("cannot listen on {}: {error}", service.name),
        };
        let listener = Rc::new(Self {
            socket,
            service,
            loops: RefCell::new(loops.into()),
            held: RefCell::default(),
            has_reservation: Cell::new(false),
            is_backing_off: Cell::new(false),
            next_warning: Cell::default(),
            file: Cell::new(file),
            failover,
        });
        reactor.add_source(socket, listener.clone());
        reactor.scheduler.state::<Listeners>().0.borrow_mut().push(Rc::downgrade(&listener));
        listener.update(&reactor);
    }

    /// Calls `action` for this loop's listeners of the server that has `limit`.
    pub fn for_each(limit: &Arc<AcceptLimit>, action: fn(&Rc<Self>, &Reactor)) {
        let reactor = Reactor::in_task();
        let all: Vec<_> =
            reactor.scheduler.state::<Listeners>().0.borrow().iter().filter_map(Weak::upgrade).collect();
        for listener in all.into_iter().filter(|listener| Arc::ptr_eq(&listener.service.limit, limit)) {
            action(&listener, &reactor);
            discard(listener);
        }
    }

    /// Opens or closes this loop's substitute for the listener of a stalled loop.
    pub fn update_substitute(service: &Arc<Service>, failover: Arc<Failover>) {
        let reactor = Reactor::in_task();
        let has_failover =
            |listener: &Rc<Self>| listener.failover.as_ref().is_some_and(|own| Arc::ptr_eq(own, &failover));
        let listeners = reactor.scheduler.state::<Listeners>();
        let existing = listeners.0.borrow().iter().filter_map(Weak::upgrade).find(has_failover);
        if let Some(listener) = existing {
            listener.update(&reactor);
        } else if failover.is_substitute() {
            // First, so that a close of the server either finds this loop or is seen here.
            service.limit.add_loop(&reactor.scheduler.remote);
            if !service.limit.is_closed()
                && let Some(fd) = failover.clone_socket()
            {
                Self::add(fd, service.clone(), failover.loops.clone(), None, Some(failover));
            }
        }
    }

    fn is_open(self: &Rc<Self>, reactor: &Reactor) -> bool {
        reactor
            .source(self.socket)
            .is_some_and(|source| std::ptr::addr_eq(Rc::as_ptr(&source), Rc::as_ptr(self)))
    }

    /// Gives out the clients that the limit allows, then accepts or stops as that says.
    pub fn update(self: &Rc<Self>, reactor: &Reactor) {
        while let Some((client, permit)) = self.next_admitted() {
            self.dispatch(reactor, client, permit, Arrival::open);
        }
        if !self.is_open(reactor) {
            return;
        }
        let has_ended = |failover: &Failover| !failover.owner.is_current() && !failover.is_substitute();
        if self.failover.as_deref().is_some_and(has_ended) && self.held.borrow().is_empty() {
            return self.close_with_backlog(reactor, 0);
        }
        let should_accept =
            self.service.limit.room() > 0 && self.held.borrow().is_empty() && !self.is_backing_off.get();
        if should_accept && memory::is_pressure_at(PressureLevel::Medium) {
            self.back_off(reactor, &io::Error::other("buffers have reached buffer_budget"));
            return reactor.selector().stop(self.socket);
        }
        if should_accept && !self.has_reservation.get() {
            self.has_reservation.set(reserve_client());
            if !self.has_reservation.get() {
                self.back_off(reactor, &Errno::MFILE.into());
            }
        }
        if should_accept && self.has_reservation.get() {
            reactor.selector().start_accept(self.socket);
        } else {
            reactor.selector().stop(self.socket);
        }
    }

    fn next_admitted(&self) -> Option<(OwnedFd, Option<Permit>)> {
        let (limit, mut held) = (&self.service.limit, self.held.borrow_mut());
        if held.is_empty() || limit.room() == 0 {
            return None;
        }
        let permit = if limit.is_limited() { Some(limit.try_acquire()?) } else { None };
        Some((held.pop_front()?, permit))
    }

    fn back_off(self: &Rc<Self>, reactor: &Reactor, error: &io::Error) {
        let now = reactor.scheduler.remote.clock.now();
        if self.next_warning.get() <= now {
            self.next_warning.set(now + WARNING_INTERVAL);
            log::warn!("cannot accept on {}: {error}; clients wait until that passes", self.service.name);
        }
        self.is_backing_off.set(true);
        let listener = Rc::downgrade(self);
        reactor.scheduler.set_timer(now + RETRY_DELAY, move || {
            if let Some(listener) = listener.upgrade() {
                listener.is_backing_off.set(false);
                listener.update(&Reactor::in_task());
            }
        });
    }

    /// Of the loops that are not stalled, the one with the fewest connections. Those that tie take turns.
    fn next_loop(&self) -> Arc<Remote> {
        let mut loops = self.loops.borrow_mut();
        // In this order, since a client counts as a connection before it stops counting as arriving.
        let load = |remote: &Remote| {
            let arriving = remote.counters.arriving.load(Acquire) as u64;
            (remote.is_stalled() && !remote.is_current(), arriving + remote.counters.connections.get())
        };
        let fewest = (0..loops.len()).min_by_key(|&index| load(&loops[index])).unwrap_or(0);
        loops.rotate_left(fewest + 1);
        loops[loops.len() - 1].clone()
    }

    /// Gives `client` to the next loop, or to `open_here` if that is this one or is shutting down.
    fn dispatch(
        &self,
        reactor: &Reactor,
        client: OwnedFd,
        permit: Option<Permit>,
        open_here: fn(Arrival, &Reactor),
    ) {
        let (target, service) = (self.next_loop(), self.service.clone());
        let arrival = Arrival { client: Some(client), permit, _unopened: Unopened::new(), service };
        if target.is_current() {
            return open_here(arrival, reactor);
        }
        // Counted first, so that the target cannot end its drain between the check and the post.
        let expected = Expected::by(&target);
        if target.state() >= State::ShuttingDown {
            return open_here(arrival, reactor);
        }
        if let Err(rejected) = target.post(move || arrival.queue(&Reactor::in_task(), expected)) {
            // A loop that cannot start is no reason to turn the client away.
            let _ = reactor.scheduler.post(rejected.into_inner());
        }
    }

    /// Every client that the kernel has accepted is served. So are those in a backlog that ends here.
    pub fn close(self: &Rc<Self>, reactor: &Reactor) {
        let ends_backlog = !self.service.is_adopted && !reactor.is_closed();
        self.close_with_backlog(
            reactor,
            if ends_backlog { self.service.limit.room().min(LAST_CLIENTS) } else { 0 },
        );
    }

    /// Also serves up to `from_backlog` clients that are waiting to be accepted.
    fn close_with_backlog(self: &Rc<Self>, reactor: &Reactor, from_backlog: usize) {
        if !self.is_open(reactor) {
            return;
        }
        reactor.remove_source(self.socket);
        let listeners = reactor.scheduler.state::<Listeners>();
        listeners.0.borrow_mut().retain(|other| other.as_ptr() != Rc::as_ptr(self));
        // While the socket is open, no other server can take the file for abandoned and replace it.
        drop(self.file.take());
        if let Some(failover) = self.failover.as_ref().filter(|failover| failover.owner.is_current()) {
            failover.close_socket();
        }
        let last = reactor.selector().close_listener(self.socket, from_backlog);
        for client in self.held.take().into_iter().chain(last) {
            let limit = &self.service.limit;
            let permit = limit.is_limited().then(|| limit.try_acquire()).flatten();
            self.dispatch(reactor, client, permit, Arrival::open_later);
        }
    }
}

impl Source for Listener {
    fn schedule(&self) -> Schedule {
        Schedule::Listener
    }

    fn on_event(self: Rc<Self>, reactor: &Reactor, event: Event) {
        match event {
            Event::Accepted(Ok(client)) => {
                self.has_reservation.set(false);
                self.held.borrow_mut().push_back(client);
            }
            // The client gave up while it waited, which says nothing about the next one.
            Event::Accepted(Err(error)) if Errno::from_io_error(&error) == Some(Errno::CONNABORTED) => {}
            Event::Accepted(Err(error)) => self.back_off(reactor, &error),
            event => unreachable!("a listener did not ask for {event:?}"),
        }
        self.update(reactor);
        discard(self);
    }

    fn on_shutdown(self: Rc<Self>, reactor: &Reactor, _: Stop) {
        self.close(reactor);
    }
}

/// Counts a client towards its loop's connections, and keeps that loop draining, until it is opened.
struct Expected {
    counters: Arc<Counters>,
    _pending: PendingWork,
}

impl Expected {
    fn by(remote: &Arc<Remote>) -> Self {
        remote.counters.arriving.fetch_add(1, Relaxed);
        Self { counters: remote.counters.clone(), _pending: PendingWork::new(remote) }
    }
}

impl Drop for Expected {
    fn drop(&mut self) {
        self.counters.arriving.fetch_sub(1, Release);
    }
}

/// An accepted client on the way to its loop.
struct Arrival {
    /// `None` once a connection has it.
    client: Option<OwnedFd>,
    service: Arc<Service>,
    permit: Option<Permit>,
    _unopened: Unopened,
}

impl Arrival {
    /// For a caller that may be inside a callback.
    fn open_later(self, reactor: &Reactor) {
        self.queue(reactor, Expected::by(&reactor.scheduler.remote));
    }

    fn queue(self, reactor: &Reactor, expected: Expected) {
        reactor.defer(SharedFlow::Opens, move || (self.open(&Reactor::in_task()), expected).0);
    }

    fn open(mut self, reactor: &Reactor) {
        let Service { kind, is_adopted, options, factory, .. } = &*self.service;
        if reactor.is_closed() {
            return;
        }
        reactor.scheduler.remote.counters.enter_callback(|| "a handler factory");
        let Some(handler) = catch_and_log_panic("a handler factory", factory) else { return };
        let Some(client) = self.client.take() else { return };
        // A client may have been waiting since before the listener got its options.
        if *is_adopted && *kind == Kind::TcpStream {
            catch_and_log_panic("configure_socket", || configure(&SockRef::from(&client), *kind, options));
        }
        let id = reactor.insert(ConnRole::Accepted, options.clone(), handler);
        if let Some(permit) = self.permit.take() {
            reactor.with(id, |conn| conn.keep_until_socket_closes(Box::new(permit)));
        }
        let added = reactor.selector().add(client, *kind, Token::UNSET);
        match added {
            Ok(socket) => reactor.establish(id, socket),
            Err(error) => _ = reactor.with(id, |conn| conn.abort(CloseReason::Io(error))),
        }
        reactor.run_callbacks(id);
    }
}

impl Drop for Arrival {
    /// A client that was never served must not take that for an empty reply.
    fn drop(&mut self) {
        if let Some(client) = &self.client {
            let _ = SockRef::from(client).set_linger(Some(Duration::ZERO));
        }
    }
}
