//! Outgoing connections: resolving a name off the loop, and racing its addresses.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::io;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use socket2::{SockAddr, SockRef, Socket, Type};

use super::bind::{adopt, configure, kind_of};
use super::conn_handle::ConnHandle;
use super::conn_mut::Attachment;
use super::endpoint::{Endpoint, Target, no_address};
use super::handler::Handler;
use super::id::ConnId;
use super::reactor::{Reactor, Source};
use super::remote_writes::RemoteWrites;
use crate::error::Error;
use crate::panic::catch;
use crate::selector::{End, Event, Kind, SocketId, Token};
use crate::stream::{CloseReason, ConnRole, Options};
use crate::task::{Refusal, Remote, TimerId};

/// The delay before the next address is tried in parallel: RFC 8305's Connection Attempt Delay.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// The retry delay for a Unix listener with a full listen backlog. It fails with `EAGAIN`, whereas TCP
/// retransmits the SYN.
const RETRY_DELAY: Duration = Duration::from_millis(10);

/// A mock that replaces lookups and real sockets when it is stored as loop state. The selector reports the
/// connect result for the socket that it returns.
pub(crate) struct Connector(pub Box<MakeSocket>);

type MakeSocket = dyn Fn(ConnId, &str) -> SocketId;

/// A validated connect that has not started.
pub(crate) struct Dial<H> {
    target: Target,
    options: Arc<Options>,
    handler: H,
}

impl<H: Handler> Dial<H> {
    pub fn new(endpoint: impl Endpoint, options: Options, handler: H) -> Result<Self, Error> {
        let target = endpoint.into_target()?;
        if options.max_connections.is_some() || options.backlog.is_some() {
            return Err(Error::invalid(
                "max_connections and backlog apply only to a listener, not to a connect",
            ));
        }
        Ok(Self { target, options: options.validate()?, handler })
    }

    /// Starts the connect on the loop of `owner`, from any thread.
    pub fn start_on(self, owner: &Arc<Remote>) -> Result<ConnHandle, Error>
    where
        H: Send,
    {
        let writes = RemoteWrites::new(owner.clone(), &self.options);
        let handle = ConnHandle::new(writes.clone());
        owner.post(move || {
            let reactor = Reactor::in_task();
            let id = self.start_connect(&reactor);
            reactor.with(id, |conn| conn.set_remote_writes(writes));
            // `start_on` has returned `Ok`, so the handler must receive `on_close`.
            if reactor.is_closed() {
                reactor.close_connections();
            }
        })?;
        Ok(handle)
    }

    /// Starts the connect on this thread's loop.
    pub fn start(self, reactor: &Reactor) -> Result<ConnId, Error> {
        if reactor.is_closed() {
            return Err(Refusal::ShutDown.into());
        }
        Ok(self.start_connect(reactor))
    }

    fn start_connect(self, reactor: &Reactor) -> ConnId {
        let Self { target, options, handler } = self;
        let id = reactor.insert(ConnRole::Dialled, options.clone(), Box::new(handler));
        let connect = Rc::new(PendingConnect {
            id,
            target: target.to_string(),
            options,
            progress: RefCell::default(),
            is_finished: Cell::new(false),
        });
        reactor.with(id, |conn| conn.attach(Box::new(connect.clone())));
        connect.progress.borrow_mut().timeout =
            connect.set_timer(reactor, connect.options.connect_timeout, PendingConnect::on_timeout);
        match (reactor.scheduler.get::<Connector>(), target) {
            (Some(connector), _) => connect.add_attempt(reactor, connector.0(id, &connect.target), None),
            (None, Target::Existing(socket)) => {
                let added = adopt(&socket, Type::STREAM)
                    .and_then(|()| connect.add_socket(reactor, kind_of(&socket.peer_addr()?), socket));
                connect.finish(reactor, added);
            }
            (None, name @ Target::Name { .. }) => connect.resolve(reactor, name),
            (None, addresses) => connect.on_resolved(reactor, addresses.resolve()),
        }
        id
    }
}

/// The lookups that one loop waits for, by name. Many connects to one name share a lookup.
#[derive(Default)]
struct PendingLookups(RefCell<HashMap<String, Vec<Weak<PendingConnect>>>>);

/// A connect in progress. Its connection owns it, and so cancels it by closing.
struct PendingConnect {
    id: ConnId,
    target: String,
    options: Arc<Options>,
    progress: RefCell<ConnectProgress>,
    is_finished: Cell<bool>,
}

#[derive(Default)]
struct ConnectProgress {
    remaining_addresses: VecDeque<SockAddr>,
    attempts: Vec<SocketId>,
    last_error: Option<io::Error>,
    next_attempt: Option<TimerId>,
    timeout: Option<TimerId>,
}

struct ConnectAttempt {
    connect: Weak<PendingConnect>,
    socket: SocketId,
    address: Option<SockAddr>,
}

impl PendingConnect {
    fn set_timer(
        self: &Rc<Self>,
        reactor: &Reactor,
        delay: Duration,
        action: fn(&Rc<Self>, &Reactor),
    ) -> Option<TimerId> {
        let connect = Rc::downgrade(self);
        let deadline = reactor.scheduler.remote.clock.now() + delay;
        Some(reactor.scheduler.set_timer(deadline, move || {
            if let Some(connect) = connect.upgrade().filter(|connect| !connect.is_finished.get()) {
                action(&connect, &Reactor::in_task());
            }
        }))
    }

    fn resolve(self: &Rc<Self>, reactor: &Reactor, target: Target) {
        let lookups = reactor.scheduler.state::<PendingLookups>();
        let name = self.target.clone();
        let mut pending = lookups.0.borrow_mut();
        let waiting = pending.entry(name.clone()).or_default();
        waiting.push(Rc::downgrade(self));
        if waiting.len() > 1 {
            return;
        }
        drop(pending);
        let on_resolved = move |addresses: io::Result<Vec<SockAddr>>| {
            let waiting = lookups.0.borrow_mut().remove(&name).unwrap_or_default();
            for connect in waiting.iter().filter_map(Weak::upgrade) {
                let addresses = addresses
                    .as_ref()
                    .cloned()
                    .map_err(|error| io::Error::new(error.kind(), error.to_string()));
                connect.on_resolved(&Reactor::in_task(), addresses);
            }
        };
        let on_refused = on_resolved.clone();
        let then = move |result: Result<_, _>| {
            on_resolved(result.unwrap_or_else(|error| Err(io::Error::other(error))))
        };
        if let Err(rejected) = reactor.scheduler.spawn_lookup(move || target.resolve(), then) {
            on_refused(Err(io::Error::other(format!("the lookup was refused: {rejected}"))));
        }
    }

    fn on_resolved(self: &Rc<Self>, reactor: &Reactor, addresses: io::Result<Vec<SockAddr>>) {
        match addresses {
            Ok(addresses) => self.progress.borrow_mut().remaining_addresses = addresses.into(),
            Err(error) => self.progress.borrow_mut().last_error = Some(error),
        }
        self.try_next_address(reactor);
    }

    fn try_next_address(self: &Rc<Self>, reactor: &Reactor) {
        if self.is_finished.get() {
            return;
        }
        while let Some(address) = { self.progress.borrow_mut().remaining_addresses.pop_front() } {
            let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None);
            match socket.and_then(|socket| self.add_socket(reactor, kind_of(&address), socket)) {
                Ok(socket) => {
                    reactor.selector().connect(socket, &address);
                    self.add_attempt(reactor, socket, Some(address));
                    return self.schedule_next_attempt(reactor, ATTEMPT_DELAY);
                }
                Err(error) => self.progress.borrow_mut().last_error = Some(error),
            }
        }
        if self.progress.borrow().attempts.is_empty() {
            let error = self.progress.borrow_mut().last_error.take().unwrap_or_else(no_address);
            self.finish(reactor, Err(error));
        }
    }

    fn schedule_next_attempt(self: &Rc<Self>, reactor: &Reactor, delay: Duration) {
        let mut progress = self.progress.borrow_mut();
        if let Some(timer) = progress.next_attempt.take() {
            reactor.scheduler.remove_timer(timer);
        }
        if !progress.remaining_addresses.is_empty() {
            progress.next_attempt = self.set_timer(reactor, delay, Self::try_next_address);
        }
    }

    fn add_socket(&self, reactor: &Reactor, kind: Kind, socket: Socket) -> io::Result<SocketId> {
        catch(|| configure(&socket, kind, &self.options)).unwrap_or_else(|panic| {
            Err(io::Error::other(format!("configure_socket panicked: {}", panic.message())))
        })?;
        reactor.selector().add(socket.into(), kind, Token::UNSET)
    }

    fn add_attempt(self: &Rc<Self>, reactor: &Reactor, socket: SocketId, address: Option<SockAddr>) {
        self.progress.borrow_mut().attempts.push(socket);
        reactor.add_source(socket, Rc::new(ConnectAttempt { connect: Rc::downgrade(self), socket, address }));
    }

    fn on_timeout(self: &Rc<Self>, reactor: &Reactor) {
        let is_connected = |&socket: &SocketId| {
            reactor.selector().fd(socket).is_ok_and(|fd| SockRef::from(&fd).peer_addr().is_ok())
        };
        // If an attempt has connected, its event is still pending on this loop, so restart the timeout.
        if !self.progress.borrow().attempts.iter().any(is_connected) {
            return self.finish(reactor, Err(io::ErrorKind::TimedOut.into()));
        }
        self.progress.borrow_mut().timeout = self.set_timer(reactor, ATTEMPT_DELAY, Self::on_timeout);
    }

    fn finish(&self, reactor: &Reactor, result: io::Result<SocketId>) {
        self.cancel(reactor);
        match result {
            Ok(socket) => reactor.establish(self.id, socket),
            Err(error) => {
                let error = Error::io(format_args!("connect to {}", self.target), error);
                reactor.with(self.id, |conn| conn.abort(CloseReason::ConnectFailed(error.into())));
            }
        }
        reactor.with(self.id, |conn| conn.drop_spent_attachments());
    }

    fn cancel(&self, reactor: &Reactor) {
        self.is_finished.set(true);
        let ConnectProgress { attempts, next_attempt, timeout, .. } = self.progress.take();
        for socket in attempts {
            reactor.remove_source(socket);
            // The peer may have accepted it already. Reset it, so that the peer does not see a valid empty
            // stream.
            reactor.selector().reset_on_close(socket);
            reactor.selector().close(socket);
        }
        [next_attempt, timeout].into_iter().flatten().for_each(|timer| reactor.scheduler.remove_timer(timer));
    }
}

impl Attachment for Rc<PendingConnect> {
    fn is_spent(&self) -> bool {
        self.is_finished.get()
    }

    fn on_close(&self, _: &CloseReason) {
        self.cancel(&Reactor::in_task());
    }
}

impl ConnectAttempt {
    /// Detects a TCP self-connect, where the kernel picks the destination port as the ephemeral port.
    fn is_self_connect(&self, reactor: &Reactor) -> bool {
        let address = |end| reactor.selector().address(self.socket, end).ok()?.as_socket();
        let Some(dialled) = self.address.as_ref().and_then(SockAddr::as_socket) else { return false };
        address(End::Local)
            .is_some_and(|local| local.port() == dialled.port() && Some(local) == address(End::Peer))
    }
}

impl Source for ConnectAttempt {
    fn on_event(self: Rc<Self>, reactor: &Reactor, event: Event) {
        let (Event::Connected(mut result), Some(connect)) = (event, self.connect.upgrade()) else {
            unreachable!("an attempt only connects, and ends with its connect");
        };
        reactor.remove_source(self.socket);
        connect.progress.borrow_mut().attempts.retain(|&socket| socket != self.socket);
        if result.is_ok() && self.is_self_connect(reactor) {
            // A reset avoids `TIME_WAIT`, which would keep the real server from binding the port.
            reactor.selector().reset_on_close(self.socket);
            result = Err(Errno::CONNREFUSED.into());
        }
        let Err(error) = result else { return connect.finish(reactor, Ok(self.socket)) };
        reactor.selector().close(self.socket);
        match &self.address {
            Some(address) if address.is_unix() && error.kind() == io::ErrorKind::WouldBlock => {
                connect.progress.borrow_mut().remaining_addresses.push_back(address.clone());
                connect.schedule_next_attempt(reactor, RETRY_DELAY);
            }
            _ => connect.on_resolved(reactor, Err(error)),
        }
    }
}
