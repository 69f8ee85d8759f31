//! Slow and pausing peers of handlers that have the default options.
//!
//! The invariant: a peer is never reset, and receives every byte and then EOF, if it reads at least once in
//! [`MAX_PAUSE`] or the kernel holds all that remains.

use std::rc::Rc;
use std::time::Duration;

use ringloop::testing::{Peer, TestLoop, for_each_seed};
use ringloop::{CloseReason, Conn, Handler, Options, State};

use super::scripted::{flip_bits, with_random_layers};
use super::state::{ConnModel, SimulationState};
use crate::support::{KIB, MIB};

/// Below the default `close_timeout` of 30 s.
const MAX_PAUSE: Duration = Duration::from_secs(25);
/// The shortest pause of a peer whose remaining bytes are all in the kernel. The longest is ten times this.
const LONG_PAUSE: Duration = Duration::from_secs(45);
const SEND_BUFFER_SIZES: [usize; 5] = [0, 4 * KIB, 64 * KIB, 256 * KIB, 4 * MIB];
const CHUNK_SIZE: usize = 16 * KIB;

/// How the response is written and ended.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ResponseMode {
    Close,
    ShutdownWrite,
    HandleClose,
    /// Writes while the connection is writable, and then calls `finish`.
    Streaming,
    /// The peer's EOF drains the connection.
    DefaultOnEof,
    #[cfg(feature = "async")]
    AsyncStream,
    #[cfg(feature = "websocket")]
    WebSocketClose,
}

const MODES: &[ResponseMode] = &[
    ResponseMode::Close,
    ResponseMode::ShutdownWrite,
    ResponseMode::HandleClose,
    ResponseMode::Streaming,
    ResponseMode::DefaultOnEof,
    #[cfg(feature = "async")]
    ResponseMode::AsyncStream,
    #[cfg(feature = "websocket")]
    ResponseMode::WebSocketClose,
];

#[derive(Clone)]
struct Responder {
    mode: ResponseMode,
    length: usize,
    model: Rc<ConnModel>,
}

impl Responder {
    fn remaining(&self) -> usize {
        self.length - self.model.output.produced.get()
    }

    fn write_response(&self, conn: &mut Conn<'_>) {
        while self.remaining() > 0 {
            if self.mode == ResponseMode::Streaming && !conn.is_writable() {
                return;
            }
            self.model.output.produce(self.remaining().min(CHUNK_SIZE), |bytes| {
                let is_accepted = if self.mode == ResponseMode::HandleClose {
                    conn.handle().write(bytes)
                } else {
                    conn.write(bytes)
                };
                assert!(is_accepted, "{:?}: a write was refused", self.mode);
                true
            });
        }
        match self.mode {
            ResponseMode::Close => conn.close(),
            ResponseMode::ShutdownWrite => _ = conn.shutdown_write(),
            ResponseMode::HandleClose => conn.handle().close(),
            ResponseMode::Streaming => conn.finish(),
            #[cfg(feature = "websocket")]
            ResponseMode::WebSocketClose => conn.websocket_close(4000, ""),
            _ => {}
        }
    }

    #[cfg(feature = "async")]
    async fn write_to_stream(self, mut stream: ringloop::asynchronous::Stream) -> std::io::Result<()> {
        use ringloop::asynchronous::AsyncWriteExt;

        let mut response = &[][..];
        self.model.output.produce(self.length, |bytes| {
            response = bytes;
            true
        });
        stream.write_all(response).await?;
        stream.shutdown().await
    }
}

impl Handler for Responder {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        self.write_response(conn);
    }

    fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
        data.len()
    }

    fn on_writability(&mut self, conn: &mut Conn<'_>, is_writable: bool) {
        if is_writable && self.remaining() > 0 {
            self.write_response(conn);
        }
    }
}

struct SlowPeer {
    peer: Peer,
    /// The client's layers, if it has any.
    layered: Option<ringloop::testing::LayeredPeer>,
    responder: Responder,
    /// Cleared before a long pause, since TCP resets a peer that sends to a closed socket.
    sends_heartbeats: bool,
    next_read_at: Duration,
}

impl SlowPeer {
    fn open(test: &TestLoop, state: &SimulationState) -> Self {
        let mode = MODES[state.random_below(MODES.len())];
        let model = state.add_model(None);
        let responder = Responder { mode, length: 1 + state.random_below(512 * KIB), model: model.clone() };
        let (peer, layered) = match mode {
            #[cfg(feature = "websocket")]
            ResponseMode::WebSocketClose => {
                use ringloop::websocket::WebSocket;

                let peer = test.accept_with(Options::new().layer(WebSocket::server()), responder.clone());
                // A long pause can fall inside a frame.
                let options = Options::new().frame_timeout(20 * LONG_PAUSE);
                peer.stall();
                // Enough for the response to the handshake.
                peer.allow(200);
                let layered = peer.with_layers(options.layer(WebSocket::client("server.test", "/")));
                (peer, Some(layered))
            }
            _ => {
                let options = with_random_layers(Options::new(), state, &model);
                let peer = match mode {
                    #[cfg(feature = "async")]
                    ResponseMode::AsyncStream => {
                        let responder = responder.clone();
                        test.accept_async_with(options, |stream| responder.write_to_stream(stream))
                    }
                    _ => test.accept_with(options, responder.clone()),
                };
                peer.stall();
                (peer, None)
            }
        };
        peer.set_send_buffer(SEND_BUFFER_SIZES[state.random_below(SEND_BUFFER_SIZES.len())]);
        let sends_eof = mode == ResponseMode::DefaultOnEof || (layered.is_none() && state.one_in(4));
        if sends_eof {
            peer.half_close();
        }
        let sends_heartbeats = !sends_eof && state.one_in(2);
        Self { peer, layered, responder, sends_heartbeats, next_read_at: Duration::ZERO }
    }

    fn has_received_response(&self) -> bool {
        self.responder.model.output.consumed.get() == self.responder.length
    }

    /// Whether the kernel has accepted the whole response.
    fn is_flushed(&self) -> bool {
        self.responder.remaining() == 0 && self.peer.id().with(|conn| conn.backlog()).unwrap_or(0) == 0
    }

    /// Checks the invariant, and reads up to `length` more bytes from the socket.
    fn read(&self, length: usize) {
        let peer = &self.peer;
        let Responder { mode, model, .. } = &self.responder;
        assert!(!peer.saw_reset(), "{mode:?}: {peer:?} was reset");
        assert!(!peer.saw_eof(), "{mode:?}: {peer:?} got EOF before the last byte");
        peer.allow(length);
        let received = match &self.layered {
            Some(layered) => layered.read().to_vec(),
            None => flip_bits(&peer.read(), model),
        };
        model.output.consume(&received, received.len());
    }

    fn send_heartbeat(&self) {
        match &self.layered {
            Some(layered) => layered.send("heartbeat"),
            None => self.peer.send("heartbeat"),
        }
    }

    fn choose_pause(&mut self, state: &SimulationState) -> Duration {
        if self.is_flushed() && state.one_in(12) {
            self.sends_heartbeats = false;
            return LONG_PAUSE * (1 + state.random_below(10) as u32);
        }
        match state.random_below(4) {
            0 => MAX_PAUSE,
            _ => MAX_PAUSE * state.random_below(1000) as u32 / 1000,
        }
    }

    fn check_end(&self) {
        let peer = &self.peer;
        let mode = self.responder.mode;
        assert!(peer.saw_eof() && !peer.saw_reset(), "{mode:?}: {peer:?} got no clean EOF");
        #[cfg(feature = "websocket")]
        if let Some(layered) = &self.layered {
            return assert_eq!(layered.websocket_peer_close().map(|frame| frame.code), Some(4000));
        }
        assert!(!peer.close_reason().is_some_and(CloseReason::is_error), "{mode:?}: {peer:?} failed");
    }
}

/// Returns the virtual time that the transfers took.
fn run_simulation(seed: u64) -> Duration {
    let test = TestLoop::new();
    let state = SimulationState::new(seed);
    let test = if state.one_in(4) { test } else { test.scrambled(seed) };
    let mut peers: Vec<_> =
        test.together(|| (0..=state.random_below(3)).map(|_| SlowPeer::open(&test, &state)).collect());
    // A shutdown would also close the connection of a `LayeredPeer`.
    let shuts_down = state.one_in(3) && peers.iter().all(|peer| peer.layered.is_none());
    while let Some(peer) =
        peers.iter_mut().filter(|peer| !peer.has_received_response()).min_by_key(|peer| peer.next_read_at)
    {
        test.advance(peer.next_read_at - test.elapsed());
        if peer.sends_heartbeats {
            peer.send_heartbeat();
        }
        peer.read(1 + state.random_size(18));
        let pause = peer.choose_pause(&state);
        peer.next_read_at += pause;
        if shuts_down && test.handle().state() == State::Started && peers.iter().all(SlowPeer::is_flushed) {
            peers.iter_mut().for_each(|peer| peer.sends_heartbeats = false);
            test.shut_down();
        }
    }
    let transfer_time = test.elapsed();
    for peer in &peers {
        peer.peer.resume();
        peer.peer.half_close();
    }
    test.advance(LONG_PAUSE);
    peers.iter().for_each(SlowPeer::check_end);
    assert_eq!(test.open_sockets(), 0, "a socket leaked");
    transfer_time
}

#[test]
fn a_peer_that_makes_progress_is_never_reset_and_receives_every_byte() {
    let mut max_transfer_time = Duration::ZERO;
    for_each_seed(100, |seed| max_transfer_time = max_transfer_time.max(run_simulation(seed)));
    assert!(max_transfer_time > MAX_PAUSE, "no transfer took longer than {MAX_PAUSE:?}");
}
