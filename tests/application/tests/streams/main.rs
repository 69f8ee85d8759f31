//! Long, idle, paused and interleaved streams, over gRPC and plain HTTP/2, on every host.

mod client;
mod payload;
mod server;
#[path = "../support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use application::{Host, RunningServer};
use axum::body::Bytes;
use futures_util::future::join_all;
use futures_util::{Stream, StreamExt, stream};
use ringloop::http::Http;
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::client::{Chunks, Client, Protocol};
use crate::payload::{CHUNK_LEN, MAX_CHUNK_LEN, generate_chunks, get_chunk, verify_chunks};
use crate::support::test_on_every_host;

const MIB: usize = 1024 * 1024;
const STREAM_COUNT: usize = 8;
const SHORT_TIMEOUT: Duration = Duration::from_millis(300);
const IDLE_DURATION: Duration = SHORT_TIMEOUT.saturating_mul(3);

macro_rules! test_both_protocols {
    ($($name:ident: $http:expr;)+) => {$(
        mod $name {
            use super::*;

            test_on_every_host!(grpc, 20, |host| run_scenario(host, Protocol::Grpc, $http, crate::$name));
            test_on_every_host!(http2, 20, |host| run_scenario(host, Protocol::Http2, $http, crate::$name));
        }
    )+};
}

test_both_protocols! {
    long_streams_arrive_intact: Http::new();
    an_idle_upload_stays_open: configure_short_timeouts();
    an_idle_echo_stays_open: configure_short_timeouts();
    a_paused_download_resumes_and_blocks_no_other_stream: configure_short_timeouts();
    parallel_downloads_all_start_before_any_is_read: Http::new();
    round_robin_uploads_all_progress: Http::new();
    round_robin_echoes_reply_to_each_chunk: Http::new();
}

async fn run_scenario(host: Host, protocol: Protocol, http: Http, scenario: impl AsyncFnOnce(Client)) {
    let server = RunningServer::start_with(host, http, |_| server::build_router());
    scenario(Client::connect(protocol, server.address).await).await;
}

fn configure_short_timeouts() -> Http {
    Http::new().body_read_timeout(SHORT_TIMEOUT).send_timeout(SHORT_TIMEOUT)
}

/// A request body that buffers one chunk, and ends when the sender is dropped.
fn create_body_channel() -> (mpsc::Sender<Bytes>, impl Stream<Item = Bytes>) {
    let (sender, mut receiver) = mpsc::channel(1);
    (sender, stream::poll_fn(move |cx| receiver.poll_recv(cx)))
}

/// Two chunks, `IDLE_DURATION` apart.
fn generate_delayed_chunks() -> impl Stream<Item = Bytes> {
    let delayed_chunk = stream::once(async {
        sleep(IDLE_DURATION).await;
        get_chunk(CHUNK_LEN, CHUNK_LEN)
    });
    generate_chunks(0..CHUNK_LEN, CHUNK_LEN).chain(delayed_chunk)
}

/// A bidirectional stream that waits for the echo of each chunk.
struct EchoStream {
    sender: mpsc::Sender<Bytes>,
    replies: Chunks,
    offset: usize,
}

impl EchoStream {
    async fn open(client: &Client, offset: usize) -> Self {
        let (sender, body) = create_body_channel();
        Self { sender, replies: client.start_echo(body).await, offset }
    }

    async fn exchange_chunk(&mut self) {
        let expected = get_chunk(self.offset, CHUNK_LEN);
        self.sender.send(expected.clone()).await.unwrap();
        let mut actual = Vec::new();
        while actual.len() < expected.len() {
            actual.extend_from_slice(&self.replies.next().await.expect("the echo ended early").unwrap());
        }
        assert!(actual == expected, "unexpected echo at offset {}", self.offset);
        self.offset += CHUNK_LEN;
    }

    async fn close(self) {
        drop(self.sender);
        assert_eq!(verify_chunks(self.offset, self.replies).await.unwrap(), 0);
    }
}

async fn long_streams_arrive_intact(client: Client) {
    let len = 24 * MIB;
    assert_eq!(verify_chunks(0, client.start_download(0..len, CHUNK_LEN).await).await.unwrap(), len);
    assert_eq!(client.upload_chunks(0, generate_chunks(0..len, CHUNK_LEN)).await, len);
    assert_eq!(
        verify_chunks(0, client.start_echo(generate_chunks(0..len, CHUNK_LEN)).await).await.unwrap(),
        len
    );
}

async fn an_idle_upload_stays_open(client: Client) {
    assert_eq!(client.upload_chunks(0, generate_delayed_chunks()).await, 2 * CHUNK_LEN);
}

async fn an_idle_echo_stays_open(client: Client) {
    let replies = client.start_echo(generate_delayed_chunks()).await;
    assert_eq!(verify_chunks(0, replies).await.unwrap(), 2 * CHUNK_LEN);
}

async fn a_paused_download_resumes_and_blocks_no_other_stream(client: Client) {
    let len = 16 * MIB;
    let mut download = client.start_download(0..len, CHUNK_LEN).await;
    let first_chunk = download.next().await;

    let mut echo = EchoStream::open(&client, 0).await;
    let resume_time = Instant::now() + IDLE_DURATION;
    while Instant::now() < resume_time {
        echo.exchange_chunk().await;
        sleep(SHORT_TIMEOUT / 30).await;
    }
    echo.close().await;

    assert_eq!(verify_chunks(0, stream::iter(first_chunk).chain(download)).await.unwrap(), len);
}

async fn parallel_downloads_all_start_before_any_is_read(client: Client) {
    let len = MAX_CHUNK_LEN;
    // A response that is one chunk is buffered whole, whatever its window.
    for chunk_len in [CHUNK_LEN, len] {
        let calls = (0..STREAM_COUNT).map(|start| client.start_download(start..start + len, chunk_len));
        // In reverse, so that the last stream has to finish while all earlier ones are blocked.
        for (start, download) in join_all(calls).await.into_iter().enumerate().rev() {
            assert_eq!(verify_chunks(start, download).await.unwrap(), len);
        }
    }
}

async fn round_robin_uploads_all_progress(client: Client) {
    let len = 4 * MIB;
    let (senders, bodies): (Vec<_>, Vec<_>) = (0..STREAM_COUNT).map(|_| create_body_channel()).unzip();
    let uploads =
        join_all(bodies.into_iter().enumerate().map(|(start, body)| client.upload_chunks(start, body)));
    let producer = async move {
        for offset in (0..len).step_by(CHUNK_LEN) {
            for (start, sender) in senders.iter().enumerate() {
                sender.send(get_chunk(start + offset, CHUNK_LEN)).await.unwrap();
            }
        }
    };
    let (verified_lens, ()) = tokio::join!(uploads, producer);
    assert_eq!(verified_lens, [len; STREAM_COUNT]);
}

async fn round_robin_echoes_reply_to_each_chunk(client: Client) {
    let mut echoes = join_all((0..STREAM_COUNT).map(|start| EchoStream::open(&client, start))).await;
    for _ in 0..MIB / CHUNK_LEN {
        for echo in &mut echoes {
            echo.exchange_chunk().await;
        }
    }
    join_all(echoes.into_iter().map(EchoStream::close)).await;
}
