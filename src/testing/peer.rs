//! The remote end of a simulated connection.

use std::fmt;
use std::net::SocketAddr;
use std::rc::Rc;

use bytes::Bytes;
use rustix::io::Errno;

use super::runner::Runner;
use super::sim_connection::{ConnectPhase, PeerState, SimConnection, SimSocket};
use crate::net::Reactor;
use crate::stream::ConnRole;
use crate::{CloseReason, Conn, ConnId, Handler, Options};

/// The other end of one connection of a [`TestLoop`](super::TestLoop): a client that it
/// [accepted](super::TestLoop::accept), or a server that it [dialled](super::TestLoop::dialled).
///
/// Each action runs the loop until it is idle. Dropping a peer leaves it connected.
#[derive(Clone)]
pub struct Peer {
    pub(super) runner: Rc<Runner>,
    pub(super) connection: Rc<SimConnection>,
}

/// # Panics
/// Inside a layer callback, or after the loop has ended.
#[track_caller]
pub(super) fn get_reactor() -> Rc<Reactor> {
    Reactor::current()
        .expect("a test cannot use a connection inside a Layer callback, or after its loop has ended")
}

impl Peer {
    /// Gives `handler` an established connection. The loop has not run when this returns.
    #[track_caller]
    pub(super) fn open(runner: &Rc<Runner>, role: ConnRole, options: Options, handler: impl Handler) -> Self {
        let options = match options.validate() {
            Ok(options) => options,
            Err(error) => panic!("{error}"),
        };
        let reactor = get_reactor();
        let id = reactor.insert(role, options, Box::new(handler));
        let (socket, connection) = runner.sim.open_for(id, ConnectPhase::Done);
        reactor.establish(id, socket);
        Self { runner: runner.clone(), connection }
    }

    #[track_caller]
    fn update_socket(&self, action: impl FnOnce(&mut SimSocket)) {
        let mut socket = self.connection.socket.borrow_mut();
        action(&mut socket);
        socket.deliver_output();
        drop(socket);
        self.runner.run_after_action();
    }

    /// Applies `disconnect` to this connection, and to the one that it is joined to.
    #[track_caller]
    fn disconnect_both(&self, disconnect: fn(&mut SimSocket)) {
        self.relay_pending_input();
        if let Some(joined) = self.connection.joined() {
            disconnect(&mut joined.socket.borrow_mut());
        }
        self.update_socket(disconnect);
    }

    /// What a joined handler has already sent arrives before the test's next input, EOF or reset.
    fn relay_pending_input(&self) {
        if let Some(joined) = self.connection.joined() {
            joined.socket.borrow_mut().relay_to(&mut self.connection.socket.borrow_mut());
        }
    }

    #[track_caller]
    pub(super) fn assert_not_joined(&self, method: &str) {
        assert!(
            self.connection.joined().is_none(),
            "Peer::{method} cannot follow Peer::join or Peer::with_layers: this peer's bytes go to the other \
             handler or to the LayeredPeer"
        );
    }

    /// Sends `data` to the handler.
    ///
    /// # Panics
    /// If this peer has closed its side, or has not accepted the dial.
    #[track_caller]
    pub fn send(&self, data: impl AsRef<[u8]>) {
        self.relay_pending_input();
        let SimSocket { peer, connect_phase, .. } = *self.connection.socket.borrow();
        assert!(peer == PeerState::Open, "this peer has closed its side, and cannot send");
        assert!(connect_phase != ConnectPhase::Pending, "this peer must accept the dial before it sends");
        self.update_socket(|socket| socket.receive(data.as_ref()));
    }

    /// Takes what has arrived since the last read. It compares equal to a `&str` or a `&[u8]`.
    ///
    /// A peer that has 64 MiB unread receives no more until it reads.
    ///
    /// # Panics
    /// After [`join`](Self::join) or [`with_layers`](Self::with_layers), which take these bytes.
    #[track_caller]
    pub fn read(&self) -> Bytes {
        self.assert_not_joined("read");
        self.connection.socket.borrow_mut().deliver_output();
        if self.runner.is_running() {
            self.runner.run_after_action();
        }
        self.connection.socket.borrow_mut().output.split().freeze()
    }

    /// [Sends](Self::send) `request`, and [reads](Self::read) the reply.
    ///
    /// # Panics
    /// If either of those does.
    #[track_caller]
    pub fn ask(&self, request: impl AsRef<[u8]>) -> Bytes {
        self.assert_not_joined("ask");
        self.send(request);
        self.read()
    }

    /// Sends EOF, and keeps receiving what the handler writes.
    #[track_caller]
    pub fn half_close(&self) {
        self.relay_pending_input();
        self.update_socket(|socket| socket.peer = socket.peer.max(PeerState::HalfClosed));
    }

    /// Closes the peer's socket, which sends EOF. As with TCP, the handler's next send is lost and later ones
    /// fail.
    #[track_caller]
    pub fn close(&self) {
        self.disconnect_both(|socket| socket.peer = socket.peer.max(PeerState::Closed));
    }

    /// Resets the connection, as a peer that crashes does.
    #[track_caller]
    pub fn reset(&self) {
        self.disconnect_both(SimSocket::reset);
    }

    /// Stops receiving. What the handler writes from now on fills the [socket send
    /// buffer](Self::set_send_buffer), if there is one, and then stays in its send queue.
    pub fn stall(&self) {
        self.connection.socket.borrow_mut().read_credit = Some(0);
    }

    /// Receives up to `bytes` more bytes, and then stalls.
    #[track_caller]
    pub fn allow(&self, bytes: usize) {
        self.update_socket(|socket| {
            socket.read_credit = Some(socket.read_credit.unwrap_or(0).saturating_add(bytes))
        });
    }

    /// Ends a stall.
    #[track_caller]
    pub fn resume(&self) {
        self.update_socket(|socket| socket.read_credit = None);
    }

    /// Gives the handler's socket a kernel send buffer of `capacity` bytes. By default it has none.
    ///
    /// It holds what a stalled peer has not received. As on Linux, it keeps delivering after a normal close,
    /// and is discarded by a reset, or by input that arrives after the close.
    #[track_caller]
    pub fn set_send_buffer(&self, capacity: usize) {
        self.update_socket(|socket| socket.send_buffer_capacity = capacity);
    }

    /// Completes a pending dial successfully.
    ///
    /// # Panics
    /// If this peer has no pending dial.
    #[track_caller]
    pub fn accept(&self) {
        self.resolve_connect(Ok(()));
    }

    /// Fails a pending dial with `ECONNREFUSED`.
    ///
    /// # Panics
    /// As for [`accept`](Self::accept).
    #[track_caller]
    pub fn refuse(&self) {
        self.resolve_connect(Err(Errno::CONNREFUSED));
    }

    #[track_caller]
    fn resolve_connect(&self, result: Result<(), Errno>) {
        let is_pending = self.connection.socket.borrow().connect_phase == ConnectPhase::Pending;
        assert!(is_pending, "this peer has no dial to answer");
        self.update_socket(|socket| socket.connect_phase = ConnectPhase::Resolved(result));
    }

    /// Connects this peer's handler to `other`'s, as a client to a server, and accepts a pending dial. Each
    /// handler then reads what the other writes.
    ///
    /// The test still controls the network between them:
    ///
    /// | Call on a joined peer | Effect |
    /// |---|---|
    /// | `stall`, `allow`, `resume` | Limit what this peer's handler can send |
    /// | `send` | Inserts bytes into this handler's input |
    /// | `half_close` | Gives this handler EOF. What the other writes later is discarded |
    /// | `close`, `reset` | Reach both handlers |
    /// | `read`, `ask`, `join`, `with_layers` | Panic |
    ///
    /// # Panics
    /// If both are the same peer, or if either is joined already, has closed its side or is of another loop.
    #[track_caller]
    pub fn join(&self, other: &Self) {
        assert!(!Rc::ptr_eq(&self.connection, &other.connection), "a peer cannot be joined to itself");
        assert!(Rc::ptr_eq(&self.runner, &other.runner), "peers of different TestLoops cannot be joined");
        for peer in [self, other] {
            peer.assert_not_joined("join");
            let is_open = peer.connection.socket.borrow().peer == PeerState::Open;
            assert!(is_open, "a peer that has closed its side cannot be joined");
        }
        for (from, to) in [(self, other), (other, self)] {
            from.connection.joined.get_or_init(|| Rc::downgrade(&to.connection));
            self.runner.sim.relays.borrow_mut().push((from.connection.clone(), to.connection.clone()));
            let connect_phase = &mut from.connection.socket.borrow_mut().connect_phase;
            if *connect_phase == ConnectPhase::Pending {
                *connect_phase = ConnectPhase::Resolved(Ok(()));
            }
        }
        self.runner.run_after_action();
    }

    /// Sets what [`Conn::peer_addr`] returns. For `on_open` to see it, accept the connection and
    /// call this [together](super::TestLoop::together). By default each peer has its own port on
    /// 192.0.2.2.
    pub fn set_address(&self, address: SocketAddr) {
        self.connection.socket.borrow_mut().peer_address = address;
    }

    /// Whether the EOF of the handler's side has arrived, after all that it wrote.
    pub fn saw_eof(&self) -> bool {
        self.connection.socket.borrow().has_delivered_eof()
    }

    /// Whether the handler's side has reset the connection.
    pub fn saw_reset(&self) -> bool {
        let socket = self.connection.socket.borrow();
        socket.is_closed && socket.sends_reset
    }

    /// Bytes sent that the loop has not read, as when the connection is paused.
    pub fn unsent(&self) -> usize {
        self.connection.socket.borrow().input.len()
    }

    /// The reason passed to [`Handler::on_close`], once that has been called. An error inside it is a copy,
    /// with the same kind and message.
    pub fn close_reason(&self) -> Option<&CloseReason> {
        self.connection.reason.get()
    }

    /// The id of the handler's end.
    pub fn id(&self) -> ConnId {
        *self.connection.id.get().expect("a peer is made with its connection")
    }

    /// Calls `action` with the handler and its connection, as in a callback.
    ///
    /// # Panics
    /// If the connection has begun to close, or its handler is not an `H`.
    #[track_caller]
    pub fn with_handler<H: Handler, T>(&self, action: impl FnOnce(&mut H, &mut Conn<'_>) -> T) -> T {
        let mut value = None;
        let reactor = get_reactor();
        reactor.assert_handler_is::<H>(self.id());
        reactor.call_back(self.id(), |handler, conn| value = Some(action(handler, conn)));
        drop(reactor);
        self.runner.check_failures();
        self.runner.run_after_action();
        value.expect("the connection has begun to close, so its handler takes no more calls")
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peer")
            .field("number", &self.connection.number)
            .field("close_reason", &self.close_reason())
            .finish_non_exhaustive()
    }
}
