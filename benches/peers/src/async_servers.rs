//! Async servers that run the same code on ringloop's `async` feature and on tokio's current-thread runtime.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::routing::get;
use clap::ValueEnum;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use ringloop::asynchronous::Stream;
use ringloop::{Backend, EventLoopGroup, Wait};
use ringloop_load::exchange::{Exchange, ExpectedReply, ReplyEnd};
use ringloop_load::round::RoundConfig;
use ringloop_load::workload::{LoadPattern, Workload};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::runtime::Builder;

use crate::experiment::Experiment;
use crate::names::{BASELINE_EPOLL_SPIN, TOKIO, TOKIO_LEAN};
use crate::row::Target::Peer;
use crate::row::{MEMORY, P50, RATE, Row};
use crate::servers::{self, BUFFER_SIZE};

const GREETING: &str = "Hello, world!\n";

/// Each corresponds to the example of the same name.
#[derive(Clone, Copy, ValueEnum)]
pub enum AsyncServer {
    AsyncEcho,
    Http,
}

pub fn experiments() -> Vec<Experiment> {
    let echo = |connections, size| {
        servers::measure_with_flags(
            Workload::echo(LoadPattern::Closed, connections, size),
            &["--twin=async-echo"],
        )
    };
    let http = |connections| servers::measure_with_flags(build_http_workload(connections), &["--twin=http"]);
    let latency = |title, baselines| [Row::new(title, P50, Peer(0.5)).peers(&[TOKIO]).baselines(baselines)];
    let rate = |title| [Row::new(title, RATE, Peer(1.0)).peers(&[TOKIO])];
    vec![
        Experiment::new(
            "async-round-trip",
            echo(1, 64),
            latency("Async echo, round trip p50, 64 B", &[BASELINE_EPOLL_SPIN]),
        ),
        Experiment::new("async-256", echo(256, 64), rate("Async echo, saturated, 256 connections, 64 B")),
        Experiment::new(
            "async-16k",
            echo(64, 16 << 10),
            rate("Async echo, saturated, 64 connections, 16 KiB"),
        ),
        Experiment::new("async-1m", echo(4, 1 << 20), rate("Async echo, saturated, 4 connections, 1 MiB")),
        Experiment::new("http-round-trip", http(1), latency("axum over HTTP/1.1, round trip p50", &[])),
        Experiment::new("http-256", http(256), rate("axum over HTTP/1.1, saturated, 256 connections")),
        Experiment::new(
            "http-pipelined",
            servers::measure_with_flags(build_http_workload(64).with_depth(16), &["--twin=http"]),
            rate("axum over HTTP/1.1, 64 connections, 16 requests at a time"),
        ),
        idle_memory_experiment(),
    ]
}

/// Subtracts the RSS at two connection counts, to exclude the process's fixed memory.
fn idle_memory_experiment() -> Experiment {
    const BASE_CONNECTIONS: usize = 1000;
    const EXTRA_CONNECTIONS: usize = 7000;
    let measure = |name: &str, config: &RoundConfig| {
        let idle = |connections| {
            servers::measure_with_flags(
                Workload::echo(LoadPattern::Idle, connections, 64),
                &["--twin=async-echo"],
            )(name, config)
        };
        let base = idle(BASE_CONNECTIONS)?;
        let mut sample = idle(BASE_CONNECTIONS + EXTRA_CONNECTIONS)?;
        sample.resident_bytes =
            sample.resident_bytes.saturating_sub(base.resident_bytes) / EXTRA_CONNECTIONS as u64;
        Ok(sample)
    };
    let row = Row::new("RSS of an idle async stream, beside a task that holds no buffer", MEMORY, Peer(0.33));
    Experiment::new("async-idle", measure, [row.peers(&[TOKIO_LEAN])])
}

pub fn build_http_workload(connections: usize) -> Workload {
    let reply =
        ExpectedReply::Framed { prefix: b"HTTP/1.1 200 ".into(), end: ReplyEnd::Delimiter(GREETING.into()) };
    let exchange = Exchange::repeating(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", reply);
    Workload { pattern: LoadPattern::Closed, connections, depth: 1, exchange, probe: None, subscribe: None }
}

async fn echo(mut reader: impl AsyncBufRead + Unpin, mut writer: impl AsyncWrite + Unpin) -> io::Result<()> {
    while let data @ [_, ..] = reader.fill_buf().await? {
        let written = writer.write(data).await?;
        reader.consume(written);
    }
    Ok(())
}

fn router() -> Router {
    Router::new().route("/", get(async || GREETING))
}

impl AsyncServer {
    /// Serves for as long as the returned group lives.
    pub fn start(self, address: SocketAddr, backend: Backend, wait: Wait) -> Result<EventLoopGroup> {
        let group = EventLoopGroup::builder().loops(1).backend(backend).wait(wait).build()?;
        match self {
            Self::AsyncEcho => group.listen_async(address, async |mut stream: Stream| {
                let (reader, writer) = stream.split_mut();
                echo(reader, writer).await
            }),
            Self::Http => group.listen_http(address, router()),
        }?;
        Ok(group)
    }

    /// Serves until the process ends.
    pub fn serve_on_tokio(self, address: SocketAddr) -> Result<()> {
        match self {
            Self::AsyncEcho => servers::tokio::serve(address, |mut stream| async move {
                let (reader, writer) = stream.split();
                echo(BufReader::with_capacity(BUFFER_SIZE, reader), writer).await
            }),
            Self::Http => {
                let builder = configure_hyper();
                let router = router();
                servers::tokio::serve_on(
                    Builder::new_current_thread().enable_time(),
                    address,
                    move |stream| {
                        let service = TowerToHyperService::new(router.clone());
                        let connection = builder
                            .serve_connection_with_upgrades(TokioIo::new(stream), service)
                            .into_owned();
                        async { connection.await.map_err(io::Error::other) }
                    },
                )
            }
        }
    }
}

/// The same settings as ringloop's defaults.
fn configure_hyper() -> auto::Builder<TokioExecutor> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    let timeout = Duration::from_secs(30);
    builder.http1().timer(TokioTimer::new()).half_close(true).header_read_timeout(timeout);
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(timeout).keep_alive_timeout(timeout);
    builder
}
