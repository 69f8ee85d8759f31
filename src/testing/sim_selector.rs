//! A simulated implementation of [`Selector`], which makes no system calls.
//!
//! 1. A select never blocks. If the loop would have slept, it records the deadline in `idle_until`.
//! 2. A socket's completions are generated at a select, as on the ring, so they can follow a stop.
//! 3. It panics if the loop violates the selector contract.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;

use slab::Slab;
use socket2::SockAddr;

use super::fault_rng::FaultRng;
use super::sim_connection::{ConnectPhase, SimConnection, SimSocket};
use super::trace::Trace;
use crate::clock::Time;
use crate::net::{Attachment, ConnId, Reactor};
use crate::selector::{
    Buffer, DispatchStage, Due, End, Event, Interest, Kind, Outgoing, Readiness, Selector, SocketId, Token,
};
use crate::stream::CloseReason;

/// In TEST-NET-1, the range reserved for documentation, as is `PEER_HOST`.
const LOCAL_ADDRESS: (Ipv4Addr, u16) = (Ipv4Addr::new(192, 0, 2, 1), 7000);
const PEER_HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

#[derive(Default)]
pub(super) struct SimSelector {
    pub trace: Rc<Trace>,
    pub rng: RefCell<FaultRng>,
    /// Dials that the test has not taken with `TestLoop::dialled`, with their targets.
    pub dials: RefCell<Vec<(String, Rc<SimConnection>)>>,
    /// Each direction of the connections that are joined to each other.
    pub relays: RefCell<Vec<(Rc<SimConnection>, Rc<SimConnection>)>>,
    /// The deadline of a select that would have blocked.
    pub idle_until: Cell<Option<Time>>,
    /// The code under test has tried to add a listener, which is unsupported.
    pub has_listener: Cell<bool>,
    connections: RefCell<Slab<Rc<SimConnection>>>,
    opened_count: Cell<usize>,
    ready_queue: RefCell<VecDeque<SocketId>>,
    unrecycled_buffers: Cell<usize>,
}

impl SimSelector {
    /// Creates the socket of the connection `id`.
    pub fn open_for(&self, id: ConnId, connect_phase: ConnectPhase) -> (SocketId, Rc<SimConnection>) {
        let (socket, connection) = self.open(Token::UNSET, connect_phase);
        connection.id.get_or_init(|| id);
        Reactor::in_task().with(id, |conn| conn.attach(Box::new(connection.clone())));
        (socket, connection)
    }

    pub fn open(&self, token: Token, connect_phase: ConnectPhase) -> (SocketId, Rc<SimConnection>) {
        let number = self.opened_count.get() + 1;
        self.opened_count.set(number);
        let address = SocketAddr::from((PEER_HOST, 10_000 + (number % 50_000) as u16));
        let connection = Rc::new(SimConnection {
            number,
            id: OnceCell::new(),
            reason: OnceCell::new(),
            joined: OnceCell::new(),
            socket: RefCell::new(SimSocket::new(token, connect_phase, address)),
            trace: self.trace.clone(),
        });
        (SocketId(self.connections.borrow_mut().insert(connection.clone()) as u32), connection)
    }

    pub fn dial(&self, id: ConnId, target: &str) -> SocketId {
        let (socket, connection) = self.open_for(id, ConnectPhase::Pending);
        if let Ok(address) = target.parse() {
            connection.socket.borrow_mut().peer_address = address;
        }
        self.trace.record(connection.number, format!("dialled {target}"), &[]);
        self.dials.borrow_mut().push((target.to_owned(), connection));
        socket
    }

    pub fn open_sockets(&self) -> usize {
        self.connections.borrow().len()
    }

    fn connection(&self, socket: SocketId) -> Rc<SimConnection> {
        self.connections
            .borrow()
            .get(socket.index())
            .expect("the loop used a socket that it had closed")
            .clone()
    }
}

fn unsupported_error() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "a test loop has no real descriptors")
}

impl Selector for Rc<SimSelector> {
    fn add(&mut self, _: OwnedFd, kind: Kind, _: Token) -> io::Result<SocketId> {
        self.has_listener.set(self.has_listener.get() || kind == Kind::Listener);
        Err(unsupported_error())
    }

    fn fd(&self, _: SocketId) -> io::Result<BorrowedFd<'_>> {
        Err(unsupported_error())
    }

    fn address(&self, socket: SocketId, end: End) -> io::Result<SockAddr> {
        Ok(SockAddr::from(match end {
            End::Local => LOCAL_ADDRESS.into(),
            End::Peer => self.connection(socket).socket.borrow().peer_address,
        }))
    }

    fn set_token(&mut self, socket: SocketId, token: Token) {
        self.connection(socket).socket.borrow_mut().token = token;
    }

    fn start_accept(&mut self, _: SocketId) {
        unreachable!("a test loop has no listeners");
    }

    fn start_recv(&mut self, socket: SocketId) {
        self.connection(socket).socket.borrow_mut().is_receiving = true;
    }

    fn stop(&mut self, socket: SocketId) {
        self.connection(socket).socket.borrow_mut().stop(&mut self.rng.borrow_mut());
    }

    fn connect(&mut self, _: SocketId, _: &SockAddr) {
        unreachable!("a test loop's dials go to its connector");
    }

    fn poll(&mut self, socket: SocketId, interest: Interest, _: Readiness) {
        self.connection(socket).socket.borrow_mut().awaits_writable |= interest.contains(Interest::WRITABLE);
    }

    fn poll_error(&mut self, socket: SocketId) {
        self.connection(socket).socket.borrow_mut().awaits_error = true;
    }

    fn take_error(&mut self, socket: SocketId) -> Option<io::Error> {
        self.connection(socket).socket.borrow_mut().error.take().map(Into::into)
    }

    fn unread(&mut self, socket: SocketId) -> usize {
        let connection = self.connection(socket);
        let socket = connection.socket.borrow();
        let queued = socket.completions.iter().map(|event| match event {
            Event::Received(bytes) => bytes.len(),
            _ => 0,
        });
        queued.sum::<usize>() + socket.input.len()
    }

    fn send_queue(&self, socket: SocketId) -> usize {
        self.unacknowledged(socket)
    }

    fn unacknowledged(&self, socket: SocketId) -> usize {
        self.connection(socket).socket.borrow().unacknowledged()
    }

    fn send(&mut self, slices: &[IoSlice<'_>], batch: &mut [Outgoing]) {
        for Outgoing { socket, slices: range, sent } in batch {
            *sent = self.connection(*socket).send(&slices[range.clone()], &mut self.rng.borrow_mut());
        }
    }

    fn shutdown_write(&mut self, socket: SocketId) -> io::Result<()> {
        self.connection(socket).send_eof();
        Ok(())
    }

    fn reset_on_close(&mut self, socket: SocketId) {
        self.connection(socket).socket.borrow_mut().sends_reset = true;
    }

    fn close(&mut self, socket: SocketId) {
        self.connection(socket).close();
        self.connections.borrow_mut().remove(socket.index());
    }

    fn close_listener(&mut self, _: SocketId, _: usize) -> Vec<OwnedFd> {
        unreachable!("a test loop has no listeners");
    }

    fn select(&mut self, deadline: Time) -> io::Result<bool> {
        assert_eq!(self.unrecycled_buffers.get(), 0, "the loop did not recycle a receive buffer");
        let mut rng = self.rng.borrow_mut();
        let mut ready_queue = self.ready_queue.borrow_mut();
        for (from, to) in &*self.relays.borrow() {
            from.socket.borrow_mut().relay_to(&mut to.socket.borrow_mut());
        }
        let open = self.connections.borrow();
        let mut ready: Vec<_> =
            open.iter().filter(|(_, connection)| connection.socket.borrow().needs_dispatch()).collect();
        if ready.is_empty() && ready_queue.is_empty() && deadline != Time::ZERO {
            self.idle_until.set(Some(deadline));
        }
        rng.shuffle(&mut ready);
        for (index, connection) in ready {
            if !rng.one_in(4) && connection.socket.borrow_mut().prepare_completions(&mut rng) {
                ready_queue.push_back(SocketId(index as u32));
            }
        }
        Ok(!ready_queue.is_empty())
    }

    fn next_due(&mut self) -> Option<Due> {
        loop {
            let id = self.ready_queue.borrow_mut().pop_front()?;
            let Some(connection) = self.connections.borrow().get(id.index()).cloned() else { continue };
            let mut socket = connection.socket.borrow_mut();
            if socket.stage == DispatchStage::Ready {
                socket.stage = DispatchStage::Scheduled;
                let is_ending = matches!(
                    socket.completions.front(),
                    Some(Event::Eof | Event::ReceiveFailed(_) | Event::Error)
                );
                return Some(Due { socket: id, token: socket.token, is_ending });
            }
        }
    }

    fn next_completion(&mut self, id: SocketId, limit: usize) -> Option<(Token, Event)> {
        let connection = self.connections.borrow().get(id.index())?.clone();
        let event = connection.socket.borrow_mut().next_completion(limit)?;
        connection.record_event(&event);
        self.unrecycled_buffers
            .set(self.unrecycled_buffers.get() + usize::from(matches!(event, Event::Received(_))));
        let token = connection.socket.borrow().token;
        Some((token, event))
    }

    fn recycle(&mut self, _: Buffer) {
        self.unrecycled_buffers.set(self.unrecycled_buffers.get() - 1);
    }
}

/// Records the close reason for `Peer::close_reason`.
impl Attachment for Rc<SimConnection> {
    fn on_close(&self, reason: &CloseReason) {
        self.trace.record(self.number, format!("closed: {}", reason.name()), &[]);
        self.reason.get_or_init(|| reason.clone());
    }
}
