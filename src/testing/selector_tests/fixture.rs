//! A selector under test, and the peers of its sockets.

use std::io::{IoSlice, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::rc::Rc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use socket2::{Domain, SockRef, Type};

use crate::backend::{Backend, choose};
use crate::clock::{Clock, Time};
use crate::selector::{Context, Event, Kind, Outgoing, READ_SIZE, Selector, SocketId, Token};
use crate::testing::sim_connection::{ConnectPhase, PeerState, SimConnection};
use crate::testing::sim_selector::SimSelector;

pub const TIMEOUT: Duration = Duration::from_secs(60);
pub const TOKEN: Token = Token::Connection(1);

pub struct Fixture {
    pub selector: Box<dyn Selector>,
    pub context: Context,
    pub backend: Option<Backend>,
    pub sim: Option<Rc<SimSelector>>,
    /// The socket that is being dispatched.
    pub current_socket: Option<SocketId>,
}

pub enum FixturePeer {
    Real(TcpStream),
    Simulated(Rc<SimConnection>),
}

impl FixturePeer {
    pub fn send(&mut self, data: &[u8]) {
        match self {
            Self::Real(stream) => stream.write_all(data).unwrap(),
            Self::Simulated(connection) => connection.socket.borrow_mut().input.extend_from_slice(data),
        }
    }

    pub fn half_close(&self) {
        match self {
            Self::Real(stream) => stream.shutdown(Shutdown::Write).unwrap(),
            Self::Simulated(connection) => connection.socket.borrow_mut().peer = PeerState::HalfClosed,
        }
    }

    pub fn reset(self) {
        match self {
            Self::Real(stream) => SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap(),
            Self::Simulated(connection) => connection.socket.borrow_mut().reset(),
        }
    }
}

impl Fixture {
    pub fn real(backend: Backend, buffers: u16) -> Option<Self> {
        let context = Context::new(Clock::monotonic()).unwrap();
        match choose(backend, buffers, std::slice::from_ref(&context)) {
            Ok((_, mut selectors)) => {
                selectors[0].start().unwrap();
                Some(Self {
                    selector: selectors.remove(0),
                    context,
                    backend: Some(backend),
                    sim: None,
                    current_socket: None,
                })
            }
            Err(error) => {
                assert!(backend == Backend::IoUring && std::env::var_os("CI").is_none(), "{error}");
                // The test harness captures `eprintln!`, but not this.
                writeln!(std::io::stderr(), "SKIPPED: {error}").unwrap();
                None
            }
        }
    }

    pub fn simulated() -> Self {
        let context = Context::new(Clock::monotonic()).unwrap();
        let sim = Rc::<SimSelector>::default();
        Self { selector: Box::new(sim.clone()), context, backend: None, sim: Some(sim), current_socket: None }
    }

    pub fn open_connection(&mut self) -> (SocketId, FixturePeer) {
        if let Some(sim) = &self.sim {
            let (socket, connection) = sim.open(TOKEN, ConnectPhase::Done);
            connection.socket.borrow_mut().read_credit = Some(1000);
            return (socket, FixturePeer::Simulated(connection));
        }
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        peer.set_nodelay(true).unwrap();
        let socket = self.selector.add(listener.accept().unwrap().0.into(), Kind::TcpStream, TOKEN);
        (socket.unwrap(), FixturePeer::Real(peer))
    }

    /// Starts accepting on a new listener, and then connects `clients` clients without running a select.
    pub fn open_listener(&mut self, clients: usize) -> (SocketId, SocketAddr, Vec<TcpStream>) {
        let listener = socket2::Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
        listener.set_reuse_address(true).unwrap();
        listener.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        listener.listen(1024).unwrap();
        let address = listener.local_addr().unwrap().as_socket().unwrap();
        let socket = self.selector.add(listener.into(), Kind::Listener, Token::Source(0)).unwrap();
        self.selector.start_accept(socket);
        self.assert_idle();
        (socket, address, (0..clients).map(|_| TcpStream::connect(address).unwrap()).collect())
    }

    /// Waits until `poll` reports `flags` or an error on `socket`, without running a select.
    pub fn wait_for_poll_flags(&self, socket: SocketId, flags: PollFlags) {
        if let Ok(fd) = self.selector.fd(socket) {
            let timeout = TIMEOUT.try_into().unwrap();
            let ready = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&fd, flags)], Some(&timeout)));
            assert_eq!(ready, Ok(1));
        }
    }

    /// Selects until there may be completions.
    pub fn select(&mut self) {
        let deadline = self.context.clock.now() + TIMEOUT;
        while !self.selector.select(deadline).unwrap() {
            assert!(self.context.clock.now() < deadline, "no event came");
        }
    }

    /// Dispatches the sockets in the order that they become ready.
    pub fn next_completion(&mut self) -> Option<(Token, Event)> {
        loop {
            let socket = self.current_socket.or_else(|| Some(self.selector.next_due()?.socket))?;
            let completion = self.selector.next_completion(socket, READ_SIZE);
            self.current_socket = completion.is_some().then_some(socket);
            if completion.is_some() {
                return completion;
            }
        }
    }

    pub fn next_event(&mut self) -> (Token, Event) {
        loop {
            match self.next_completion() {
                Some(completion) => return completion,
                None => self.select(),
            }
        }
    }

    pub fn expect_bytes(&mut self, token: Token, expected: &[u8]) {
        let mut bytes = Vec::new();
        while bytes.len() < expected.len() {
            let (owner, Event::Received(buffer)) = self.next_event() else {
                panic!("expected Event::Received")
            };
            assert_eq!(owner, token);
            bytes.extend_from_slice(&buffer);
            self.selector.recycle(buffer);
        }
        assert!(bytes == expected);
    }

    /// Opens a receiving connection, and transfers enough messages of `size` to fix the ring's receive
    /// target.
    pub fn open_warmed_up(&mut self, size: usize) -> (SocketId, FixturePeer) {
        let (socket, mut peer) = self.open_connection();
        self.selector.start_recv(socket);
        (0..20).for_each(|round| self.transfer_message(&mut peer, round, size));
        (socket, peer)
    }

    pub fn transfer_message(&mut self, peer: &mut FixturePeer, seed: u64, size: usize) {
        let message = generate_message(seed, size);
        peer.send(&message);
        self.expect_bytes(TOKEN, &message);
    }

    /// Runs 10 non-blocking selects, and returns their events.
    pub fn collect_events(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        for _ in 0..10 {
            self.selector.select(Time::ZERO).unwrap();
            events.extend(std::iter::from_fn(|| self.next_completion()).map(|(_, event)| event));
        }
        events
    }

    /// Asserts that there is no event, and that a select blocks.
    #[track_caller]
    pub fn assert_idle(&mut self) {
        let events = self.collect_events();
        assert!(events.is_empty(), "{events:?}");
        let deadline = self.context.clock.now() + Duration::from_millis(5);
        let mut selects = 0;
        while self.sim.is_none() && self.context.clock.now() < deadline {
            assert!(!self.selector.select(deadline).unwrap());
            selects += 1;
        }
        assert!(selects < 10, "the selector spins");
    }

    pub fn send(&mut self, socket: SocketId, data: &[u8]) -> usize {
        let mut batch = [Outgoing { socket, slices: 0..1, sent: Ok(0) }];
        self.selector.send(&[IoSlice::new(data)], &mut batch);
        batch[0].sent.unwrap()
    }
}

pub fn generate_message(seed: u64, size: usize) -> Vec<u8> {
    let mut message = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut message);
    message
}
