//! Handlers that use the default `on_eof` and `on_shutdown`, except for the relay's `on_eof`.

use std::cell::RefCell;
use std::thread;

use ringloop::testing::Peer;
use ringloop::{Bytes, CloseReason, Conn, ConnId, Framing, Handler, Options, Reply, local};

use super::client::{TestClient, TestNetwork};
use crate::support::{KIB, random_bytes};

pub const LINES: Framing = Framing::lines(100);
/// More than the high-water mark, and more than TLS encrypts ahead of the socket.
pub const LARGE_LEN: usize = 300 * KIB;

thread_local! {
    static PENDING_REPLIES: RefCell<Vec<Reply<()>>> = const { RefCell::new(Vec::new()) };
}

/// Echoes each line, except for these:
///
/// - `large` gets [`LARGE_LEN`] bytes;
/// - `defer` gets `done` after [`send_replies`], and `hold` also pauses reading until then;
/// - `pause` only pauses reading;
/// - `work` gets `done` from the blocking pool;
/// - `body` is followed by four bytes, which are echoed.
#[derive(Default)]
pub struct RequestHandler {
    awaits_body: bool,
}

impl RequestHandler {
    fn write_done(&mut self, conn: &mut Conn<'_>, (): ()) {
        conn.write(b"done\n");
        conn.resume_reading();
    }
}

impl Handler for RequestHandler {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        const BODY: Framing = Framing::fixed(4);
        let mut frames = if self.awaits_body { BODY } else { LINES }.frames(data);
        while let Some(frame) = frames.next(conn) {
            self.awaits_body = frame == b"body";
            frames.switch_to(if self.awaits_body { BODY } else { LINES });
            match frame {
                b"body" | b"pause" => {}
                b"large" => _ = conn.write(&vec![b'.'; LARGE_LEN]),
                b"defer" | b"hold" => {
                    PENDING_REPLIES.with_borrow_mut(|replies| replies.push(conn.defer(Self::write_done)))
                }
                b"work" => conn.spawn_blocking(|| (), Self::write_done).unwrap(),
                _ => _ = LINES.write(conn, frame),
            }
            if matches!(frame, b"hold" | b"pause") {
                conn.pause_reading();
            }
        }
        frames.consumed()
    }
}

/// Connects a client to a [`RequestHandler`] and completes one request.
pub fn connect_served_client(network: &TestNetwork) -> TestClient {
    connect_served_client_with(network, Options::new())
}

pub fn connect_served_client_with(network: &TestNetwork, options: Options) -> TestClient {
    PENDING_REPLIES.take();
    let client = network.connect_client_with(options, RequestHandler::default());
    assert_eq!(client.ask("hello\n"), "hello\n");
    client
}

pub fn send_replies(network: &TestNetwork) {
    PENDING_REPLIES.take().into_iter().for_each(|reply| reply.send(()));
    network.settle();
}

pub fn drop_replies_in_panic(network: &TestNetwork) {
    let replies = PENDING_REPLIES.take();
    let work = move || {
        let _replies = replies;
        panic!("on purpose")
    };
    assert!(thread::spawn(work).join().is_err());
    network.settle();
}

/// How a [`ChunkedDownload`] produces and writes each chunk.
#[derive(Clone, Copy)]
pub enum ChunkSource {
    Copied,
    Shared,
    BlockingPool,
}

/// On the first request, writes [`ChunkedDownload::contents`] while the connection is writable, then closes.
pub struct ChunkedDownload {
    source: ChunkSource,
    remaining: Option<Bytes>,
    is_loading: bool,
}

impl ChunkedDownload {
    pub fn new(source: ChunkSource) -> Self {
        Self { source, remaining: None, is_loading: false }
    }

    pub fn contents() -> Vec<u8> {
        random_bytes(1, 2 * LARGE_LEN)
    }

    fn write_chunks(&mut self, conn: &mut Conn<'_>) {
        while let Some(remaining) = &mut self.remaining
            && conn.is_writable()
            && !self.is_loading
        {
            let chunk = remaining.split_to(remaining.len().min(20 * KIB));
            match self.source {
                _ if chunk.is_empty() => conn.close(),
                ChunkSource::Copied => _ = conn.write(&chunk),
                ChunkSource::Shared => _ = conn.write_shared(chunk),
                ChunkSource::BlockingPool => {
                    self.is_loading = true;
                    conn.spawn_blocking(|| chunk, Self::on_loaded).unwrap();
                }
            }
        }
    }

    fn on_loaded(&mut self, conn: &mut Conn<'_>, chunk: Bytes) {
        self.is_loading = false;
        conn.write_shared(chunk);
        self.write_chunks(conn);
    }
}

impl Handler for ChunkedDownload {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        self.remaining.get_or_insert_with(|| Self::contents().into());
        self.write_chunks(conn);
        data.len()
    }

    fn on_writability(&mut self, conn: &mut Conn<'_>, _: bool) {
        self.write_chunks(conn);
    }
}

/// One side of a relay, as in the `proxy` example.
pub struct RelayHandler(Option<ConnId>);

impl RelayHandler {
    fn with_linked_conn<T>(&self, action: impl FnOnce(&mut Conn<'_>) -> T) {
        if let Some(linked) = self.0 {
            linked.with(action);
        }
    }
}

impl Handler for RelayHandler {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        if self.0.is_none() {
            let linked = local::connect("upstream.test:1", Self(Some(conn.id()))).unwrap();
            conn.link(*self.0.insert(linked));
        }
    }

    fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
        self.with_linked_conn(|linked| linked.write(data));
        data.len()
    }

    fn on_eof(&mut self, _: &mut Conn<'_>, _: &[u8]) {
        self.with_linked_conn(|linked| linked.shutdown_write());
    }

    fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
        self.with_linked_conn(|linked| if reason.is_error() { linked.abort() } else { linked.close() });
    }
}

/// Opens a relay, forwards one request, and returns its client and its upstream.
pub fn open_relay(network: &TestNetwork) -> (TestClient, Peer) {
    let client = network.connect_client(RelayHandler(None));
    let upstream = network.dialled("upstream.test:1");
    upstream.accept();
    client.send("request");
    assert_eq!(upstream.read(), "request");
    (client, upstream)
}
