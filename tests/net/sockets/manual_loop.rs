//! An event loop that the test thread drives, so that no callback runs between two statements of a test.

use std::cell::RefCell;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::ops::Deref;
use std::time::{Duration, Instant};
use std::{panic, thread};

pub use ringloop::{Backend, Options};
use ringloop::{Builder, CloseReason, EventLoop, LocalLoop};

pub use super::recorder::Event::{self, *};
pub use super::recorder::RecordingHandler;
pub use crate::support::*;

/// Far more bytes than the socket buffers hold for a [`with_small_send_buffer`] connection whose peer does
/// not read.
pub const OVERFLOW_LEN: usize = 2 * MIB;

pub struct ManualLoop {
    local: RefCell<LocalLoop>,
    handle: EventLoop,
}

impl ManualLoop {
    pub fn new(backend: Backend) -> Self {
        Self::from_builder(loop_builder(backend))
    }

    pub fn from_builder(builder: Builder<EventLoop>) -> Self {
        let local = builder.build_local().unwrap();
        Self { handle: local.handle().clone(), local: RefCell::new(local) }
    }

    pub fn turn(&self, max_wait: Duration) {
        self.local.borrow_mut().turn(max_wait).unwrap();
    }

    #[track_caller]
    pub fn run_until(&self, description: &str, mut condition: impl FnMut() -> bool) {
        let deadline = Instant::now() + TEST_TIMEOUT;
        while !condition() {
            assert!(
                Instant::now() < deadline,
                "timed out after {TEST_TIMEOUT:?} waiting until {description}"
            );
            self.turn(MILLISECOND);
        }
    }

    #[track_caller]
    pub fn run_until_event(&self, recorder: &RecordingHandler, event: Event) {
        self.run_until(&format!("{event:?} is recorded"), || {
            recorder.count(event) > 0 || recorder.record().reason.is_some()
        });
        assert!(recorder.count(event) > 0, "{event:?} is not among {:?}", recorder.events());
    }

    #[track_caller]
    pub fn run_until_consumed(&self, recorder: &RecordingHandler, expected: &[u8]) {
        self.run_until("the bytes are consumed", || recorder.record().consumed.len() >= expected.len());
        assert!(recorder.record().consumed == expected, "the consumed bytes differ from `expected`");
    }

    #[track_caller]
    pub fn run_until_closed(&self, recorder: &RecordingHandler) -> CloseReason {
        self.run_until("the connection closes", || recorder.record().reason.is_some());
        recorder.record().reason.take().unwrap()
    }

    /// Runs the loop for `duration`.
    pub fn run_for(&self, duration: Duration) {
        let end = Instant::now() + duration;
        self.run_until("the duration has elapsed", || Instant::now() >= end);
    }

    /// Runs the loop until eight consecutive turns are idle. Panics if the loop spins.
    #[track_caller]
    pub fn run_until_idle(&self) {
        let get_counters = || {
            let metrics = self.metrics();
            (metrics.bytes_received, metrics.bytes_sent, metrics.connections)
        };
        let mut idle_turns = 0;
        for _ in 0..1000 {
            let start_time = Instant::now();
            let before = get_counters();
            self.turn(MILLISECOND);
            // An idle turn sleeps for `max_wait`, minus a wakeup margin of 50 µs.
            let was_idle = start_time.elapsed() >= MILLISECOND * 9 / 10 && get_counters() == before;
            idle_turns = if was_idle { idle_turns + 1 } else { 0 };
            if idle_turns == 8 {
                return;
            }
        }
        panic!("the loop did not become idle in 1000 turns");
    }

    /// Runs the loop while `peer` does blocking I/O on another thread.
    pub fn with_peer<T: Send>(&self, peer: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let peer = scope.spawn(peer);
            while !peer.is_finished() {
                self.turn(MILLISECOND);
            }
            peer.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
        })
    }

    /// Opens an accepted connection for `recorder`, and returns its client.
    pub fn accept(&self, options: Options, recorder: &RecordingHandler) -> TcpStream {
        let handler = recorder.clone();
        let server = self.listen_with(ANY_PORT, options, move || handler.clone()).unwrap();
        let client = connect(server.local_addr());
        self.run_until_event(recorder, Open);
        server.close();
        client
    }

    /// Accepts a [`with_small_send_buffer`] connection and writes the returned bytes, which keep its send
    /// queue above the high-water mark until the client reads them.
    pub fn accept_with_full_send_queue(
        &self,
        options: Options,
        recorder: &RecordingHandler,
    ) -> (TcpStream, Vec<u8>) {
        let client = self.accept(with_small_send_buffer(options), recorder);
        let data = random_bytes(7, OVERFLOW_LEN);
        assert!(recorder.id().write(&data));
        self.run_until_event(recorder, Writable(false));
        (client, data)
    }

    /// Writes until the loop pauses reads and the write would block. Returns the number of bytes written.
    #[track_caller]
    pub fn write_until_paused(&self, mut client: &TcpStream) -> usize {
        let pauses = self.metrics().pauses;
        let mut written = 0;
        client.set_nonblocking(true).unwrap();
        self.run_until("the loop stops reading", || {
            assert!(written < 128 * MIB, "no backpressure after {written} bytes");
            let result = client.write(&[7; 256 * KIB]).map(|length| written += length);
            result.is_err() && self.metrics().pauses > pauses
        });
        client.set_nonblocking(false).unwrap();
        written
    }
}

impl Deref for ManualLoop {
    type Target = EventLoop;

    fn deref(&self) -> &EventLoop {
        &self.handle
    }
}

impl Drop for ManualLoop {
    fn drop(&mut self) {
        self.handle.shutdown_now();
    }
}

/// Sets `SO_SNDBUF`, which the kernel would otherwise autotune to several megabytes.
pub fn with_small_send_buffer(options: Options) -> Options {
    options.configure_socket(|socket| socket.set_send_buffer_size(64 * KIB))
}

/// Connects until the listener's backlog is full, or `limit` clients are in it.
pub fn fill_listen_backlog(address: SocketAddr, limit: usize) -> Vec<TcpStream> {
    (0..limit).map_while(|_| TcpStream::connect_timeout(&address, Duration::from_millis(200)).ok()).collect()
}
