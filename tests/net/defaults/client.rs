//! A `TestLoop` whose clients use either plaintext or TLS.

use std::cell::{Cell, RefCell};
use std::io::{Read, Write};
use std::ops::Deref;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ringloop::testing::{Peer, TestLoop, for_each_seed};
use ringloop::{CloseReason, Handler, Options, State};
use rustls::ClientConnection;

use crate::support::pki::Identity;

pub const SECOND: Duration = Duration::from_secs(1);
/// How long a graceful shutdown waits for more input from a client that has received its reply.
pub const SILENCE_PERIOD: Duration = Duration::from_millis(100);
/// How long it waits for a client that has received no reply.
pub const GRACE_PERIOD: Duration = Duration::from_millis(500);
/// The default timeout of a shutdown.
pub const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(9);

static IDENTITY: LazyLock<Identity> = LazyLock::new(Identity::new);

/// Runs `test` with and without TLS, each on a default and on a scrambled `TestLoop`.
pub fn for_each_transport(test: impl Fn(&TestNetwork)) {
    for is_tls in [false, true].into_iter().filter(|&is_tls| !is_tls || cfg!(feature = "tls")) {
        eprintln!("TLS: {is_tls}");
        let run = |test_loop: TestLoop, is_scrambled| {
            let network = TestNetwork { test_loop: test_loop.allow_panics(), is_tls, is_scrambled };
            test(&network);
            assert_eq!(network.take_panics(), [""; 0]);
        };
        run(TestLoop::new(), false);
        for_each_seed(1, |seed| run(TestLoop::new().scrambled(seed), true));
    }
}

/// Runs `test` for each case on each transport, on a new loop each time.
pub fn for_each_case<C: Copy>(cases: &[(&str, C)], test: impl Fn(&TestNetwork, C)) {
    for &(name, case) in cases {
        eprintln!("case: {name}");
        for_each_transport(|network| test(network, case));
    }
}

pub struct TestNetwork {
    test_loop: TestLoop,
    pub is_tls: bool,
    pub is_scrambled: bool,
}

impl TestNetwork {
    pub fn connect_client(&self, handler: impl Handler) -> TestClient {
        self.connect_client_with(Options::new(), handler)
    }

    pub fn connect_client_with(&self, options: Options, handler: impl Handler) -> TestClient {
        let client = self.connect_without_handshake(options, handler);
        client.handshake();
        client
    }

    pub fn connect_without_handshake(&self, options: Options, handler: impl Handler) -> TestClient {
        #[cfg(feature = "tls")]
        let options = if self.is_tls { options.tls_server(IDENTITY.server_config()) } else { options };
        let session = self.is_tls.then(|| {
            let config = Arc::new(IDENTITY.client_config());
            let mut session = ClientConnection::new(config, "localhost".try_into().unwrap()).unwrap();
            session.set_buffer_limit(None);
            RefCell::new(session)
        });
        let peer = self.accept_with(options, handler);
        TestClient { peer, session, received: RefCell::default(), saw_close_notify: Cell::new(false) }
    }

    pub fn has_terminated(&self) -> bool {
        self.handle().state() == State::Terminated
    }

    /// Reads `chunk_len` bytes every 10 ms from a stalled client, until the server ends the stream.
    #[track_caller]
    pub fn read_slowly(&self, client: &TestClient, chunk_len: usize) -> Vec<u8> {
        for _ in 0..10_000 {
            if client.stream_state() != StreamState::Open {
                return client.read();
            }
            client.allow(chunk_len);
            self.advance(SECOND / 100);
        }
        panic!("the stream is still open after 10000 reads of {chunk_len} bytes");
    }
}

impl Deref for TestNetwork {
    type Target = TestLoop;

    fn deref(&self) -> &TestLoop {
        &self.test_loop
    }
}

/// The state of the server's output stream, as its client observes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StreamState {
    Open,
    /// FIN, after `close_notify` with TLS.
    Finished,
    /// A reset, with neither FIN nor `close_notify`.
    Reset,
    Other {
        eof: bool,
        close_notify: bool,
        reset: bool,
    },
}

pub struct TestClient {
    peer: Peer,
    session: Option<RefCell<ClientConnection>>,
    received: RefCell<Vec<u8>>,
    saw_close_notify: Cell<bool>,
}

impl TestClient {
    pub fn handshake(&self) {
        while self.handshake_step() {}
    }

    /// Sends the next flight of the handshake. Returns false if there is none.
    pub fn handshake_step(&self) -> bool {
        self.receive();
        let flight = self.encode("");
        if !flight.is_empty() {
            self.peer.send(&flight);
        }
        !flight.is_empty()
    }

    /// Returns the bytes on the wire for `data`.
    pub fn encode(&self, data: impl AsRef<[u8]>) -> Vec<u8> {
        let Some(session) = &self.session else { return data.as_ref().to_vec() };
        let mut session = session.borrow_mut();
        let mut wire = Vec::new();
        session.writer().write_all(data.as_ref()).unwrap();
        while session.wants_write() {
            session.write_tls(&mut wire).unwrap();
        }
        wire
    }

    pub fn send_encoded(&self, wire: &[u8]) {
        self.peer.send(wire);
    }

    pub fn send(&self, data: impl AsRef<[u8]>) {
        self.peer.send(self.encode(data));
    }

    pub fn half_close(&self) {
        if let Some(session) = &self.session {
            session.borrow_mut().send_close_notify();
            self.send("");
        }
        self.peer.half_close();
    }

    fn receive(&self) {
        let wire = self.peer.read();
        let mut received = self.received.borrow_mut();
        let Some(session) = &self.session else { return received.extend_from_slice(&wire) };
        let mut session = session.borrow_mut();
        let mut wire = &wire[..];
        while !wire.is_empty() {
            assert!(session.read_tls(&mut wire).unwrap() > 0, "bytes follow close_notify");
            self.saw_close_notify.set(session.process_new_packets().unwrap().peer_has_closed());
            // This fails with `WouldBlock` once it has read all the available plaintext.
            let _ = session.reader().read_to_end(&mut received);
        }
    }

    pub fn read(&self) -> Vec<u8> {
        self.receive();
        self.received.take()
    }

    pub fn read_text(&self) -> String {
        String::from_utf8(self.read()).unwrap()
    }

    pub fn ask(&self, request: &str) -> String {
        self.send(request);
        self.read_text()
    }

    pub fn stream_state(&self) -> StreamState {
        self.receive();
        let eof = self.saw_eof();
        let close_notify = self.saw_close_notify.get();
        let reset = self.saw_reset();
        match (eof, reset) {
            (false, false) if !close_notify => StreamState::Open,
            (false, true) if !close_notify => StreamState::Reset,
            (true, false) if close_notify == self.session.is_some() => StreamState::Finished,
            _ => StreamState::Other { eof, close_notify, reset },
        }
    }

    /// The name of the close reason, or "open".
    pub fn close_reason_name(&self) -> &'static str {
        self.close_reason().map_or("open", CloseReason::name)
    }

    /// Asserts that the unread input is `text`, and that the stream is then in `state`.
    #[track_caller]
    pub fn assert_received(&self, text: &str, state: StreamState) {
        assert_eq!((self.read_text().as_str(), self.stream_state()), (text, state));
    }
}

impl Deref for TestClient {
    type Target = Peer;

    fn deref(&self) -> &Peer {
        &self.peer
    }
}
