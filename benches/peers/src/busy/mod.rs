//! The latency of a probe client while other connections load the server.

mod bursts;
mod on_ringloop;
mod on_tokio;

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{hint, thread};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use ringloop::Backend;
use ringloop::rustls::ServerConfig;
use ringloop::rustls::pki_types::PrivateKeyDer;
use ringloop_load::connection::connect_tcp;
use ringloop_load::exchange::Exchange;
use ringloop_load::probe::ProbeClient;
use ringloop_load::round::{self, RoundConfig, Sample};
use ringloop_load::server::{Server, ServerSpec};
use ringloop_load::tls;
use ringloop_load::workload::{LoadPattern, Workload};
use ringloop_load::{counters, cpus};

use crate::catalog::PEERS;
use crate::experiment::{Experiment, Measure};
use crate::names::{self, TOKIO};
use crate::row::Target::{self, Absolute, Peer};
use crate::row::{MAX_LATENCY, MAX_LATENCY_IN_REQUESTS, P50, P99, RATE, Row};
use crate::{async_servers, servers, services};

/// The size of a probe request, a broadcast message, a pipelined request and a datagram.
const MESSAGE_SIZE: usize = 64;
const DOWNLOAD_SIZE: usize = 1 << 20;
const CHUNK_SIZE: usize = 64 << 10;

/// All idle timeouts expire this long after the first connection opened.
const IDLE_TIMEOUT: Duration = Duration::from_millis(700);

const MILLISECOND: f64 = 1e6;

/// The background load. It uses a second port of the server that echoes for the probe client.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Burst {
    FanOut,
    Handshakes,
    Pipelines,
    Datagrams,
    Connects,
    Closes,
    Timeouts,
    Downloads,
    Uploads,
}

#[derive(Args)]
pub struct BusyServerArgs {
    burst: Burst,
    name: String,
    probe_address: SocketAddr,
    load_address: SocketAddr,
    /// An RSA key in PKCS #8 and DER, for the handshakes
    key: PathBuf,
}

pub fn experiments() -> Vec<Experiment> {
    let bulk = |count, size| {
        Workload::echo(LoadPattern::Closed, count, size).with_probe(Exchange::echo(MESSAGE_SIZE))
    };
    let echo = |name, count, size| {
        let rows = build_steady_rows(
            &format!("echoes on {}", Workload::echo(LoadPattern::Closed, count, size)),
            PEERS,
        );
        Experiment::new(name, servers::measure_echo(bulk(count, size)), rows).with_duration_factor(2)
    };
    let versus_tokio = |name, title, measure: Box<dyn Measure>| {
        Experiment::new(name, measure, build_steady_rows(title, &[TOKIO])).with_duration_factor(2)
    };
    let gets = async_servers::build_http_workload(64);
    let pipelined_gets = gets.clone().with_depth(256).with_probe(gets.exchange);
    let burst = |name, title: &str, kind, count| {
        let (metric, target) = match kind {
            Burst::Handshakes => (MAX_LATENCY_IN_REQUESTS, Absolute(2.0)),
            _ => (MAX_LATENCY, Absolute(MILLISECOND)),
        };
        let rows = [
            Row::new(format!("Longest wait beside {title}"), metric, target),
            Row::new(format!("Rate of {title}"), RATE, Target::None),
        ];
        Experiment::new(name, measure_burst(kind, count, false), rows.map(|row| row.peers(&[TOKIO])))
    };
    let new_connection = |name, title: &str, kind, count| {
        let row = |summary, metric| {
            Row::new(format!("A new client's {summary} beside {title}"), metric, Target::None)
        };
        let rows = [row("p50", P50), row("longest wait", MAX_LATENCY)];
        Experiment::new(name, measure_burst(kind, count, true), rows.map(|row| row.peers(&[TOKIO])))
    };

    vec![
        echo("quiet-bulk-1m", 8, 1 << 20),
        echo("quiet-bulk-16k", 64, 16 << 10),
        echo("quiet-bulk-256k", 64, 256 << 10),
        echo("quiet-bulk-5k", 500, 5000),
        versus_tokio("quiet-downloads", "16 downloads", Box::new(measure_burst(Burst::Downloads, 16, false))),
        versus_tokio("quiet-uploads", "16 uploads", Box::new(measure_burst(Burst::Uploads, 16, false))),
        versus_tokio(
            "quiet-async",
            "async echoes on 32 connections, 256 KiB",
            Box::new(servers::measure_with_flags(bulk(32, 256 << 10), &["--twin=async-echo"])),
        ),
        versus_tokio(
            "quiet-tls",
            "TLS echoes on 32 connections, 256 KiB",
            Box::new(services::measure_tls(bulk(32, 256 << 10))),
        ),
        versus_tokio(
            "quiet-http",
            "HTTP pipelines on 64 connections, 256 deep",
            Box::new(servers::measure_with_flags(pipelined_gets, &["--twin=http"])),
        ),
        burst("burst-fan-out", "a fan-out to 8,000 subscribers", Burst::FanOut, 8000),
        burst("burst-handshakes", "300 TLS handshakes", Burst::Handshakes, 300),
        burst("burst-pipelines", "32 pipelines, 1,024 deep", Burst::Pipelines, 32),
        burst("burst-datagrams", "a UDP flood", Burst::Datagrams, 16_000),
        burst("burst-connects", "5,000 connects", Burst::Connects, 5000),
        burst("burst-closes", "5,000 closes", Burst::Closes, 5000),
        burst("burst-timeouts", "10,000 idle timeouts", Burst::Timeouts, 10_000),
        new_connection("newcomer-downloads", "16 downloads", Burst::Downloads, 16),
        new_connection("newcomer-fan-out", "a fan-out to 8,000 subscribers", Burst::FanOut, 8000),
    ]
}

fn build_steady_rows(load: &str, peers: &'static [&'static str]) -> [Row; 3] {
    [
        Row::new(format!("Quiet p50 beside {load}"), P50, Peer(0.5)),
        Row::new(format!("Quiet p99 beside {load}"), P99, Peer(1.0)),
        Row::new(format!("Rate of {load}"), RATE, Peer(0.9)),
    ]
    .map(|row| row.peers(peers))
}

fn measure_burst(burst: Burst, count: usize, reconnects: bool) -> impl Measure {
    move |name: &str, config: &RoundConfig| {
        round::reserve_descriptors(count)?;
        let program = std::env::current_exe()?;
        let directory = tempfile::tempdir()?;
        let key = directory.path().join("key.der");
        if burst == Burst::Handshakes {
            generate_rsa_key(&key)?;
        }
        // A different loopback address, so that the two ports cannot collide.
        let load_address = TcpListener::bind((Ipv4Addr::new(127, 0, 0, 2), 0))?.local_addr()?;
        let argument = burst.to_possible_value().context("the burst has no command-line value")?;
        let command = |probe_address: SocketAddr| {
            let mut command = Command::new(&program);
            command
                .args([
                    "busy",
                    argument.get_name(),
                    name,
                    &probe_address.to_string(),
                    &load_address.to_string(),
                ])
                .arg(&key);
            command
        };
        let RoundConfig { placement, timeout, duration } = config;
        let server_spec = ServerSpec { command: &command, connect: &connect_tcp, has_counters: false };
        let mut server = Server::start(&server_spec, &placement.server, *timeout)?;
        let processes = server.processes()?;
        let exchange = Exchange::echo(MESSAGE_SIZE);
        let expects_io_uring = matches!(names::ringloop_settings(name), Some((Backend::IoUring, _)));
        ensure!(
            processes.has_io_uring_fd() == expects_io_uring,
            "{name}: expected uses_io_uring={expects_io_uring}"
        );
        let probe = ProbeClient {
            server: server.address,
            connect: &connect_tcp,
            exchange: &exchange,
            reconnects,
            timeout: *timeout,
        };
        let sample = cpus::run_on_cpus(&placement.generator, || {
            let mut clients = bursts::BurstClients::prepare(burst, load_address, count, *timeout)?;
            let cpu_before = processes.cpu_time();
            let ((requests, elapsed), probe_result) = probe.run_during(|| clients.run(*duration))?;
            let server_cpu = processes.cpu_time().since(cpu_before);
            Ok(Sample {
                requests,
                elapsed,
                latencies: probe_result.latencies,
                probe_priority_denied: probe_result.priority_denied,
                server_cpu,
                ..Sample::default()
            })
        });
        sample.map_err(|error| server.add_error_context(error))
    }
}

/// Uses `openssl`, because ring cannot generate RSA keys.
fn generate_rsa_key(path: &Path) -> Result<()> {
    let script = "openssl genrsa 2048 | openssl pkcs8 -topk8 -nocrypt -outform DER";
    let output = Command::new("/bin/sh").args(["-c", script]).output()?;
    ensure!(
        output.status.success(),
        "openssl failed to generate an RSA key: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(fs::write(path, output.stdout)?)
}

/// Hashes `request`, to simulate about 1 µs of work.
fn compute_reply(request: &[u8]) -> [u8; 8] {
    let mix = |hash: u64, &byte| hint::black_box((hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    request.iter().cycle().take(8 * MESSAGE_SIZE).fold(0, mix).to_le_bytes()
}

/// The deadline shared by all idle connections.
fn idle_deadline() -> Instant {
    static DEADLINE: std::sync::OnceLock<Instant> = std::sync::OnceLock::new();
    *DEADLINE.get_or_init(|| Instant::now() + IDLE_TIMEOUT)
}

impl BusyServerArgs {
    /// Runs in the child process, until EOF on stdin.
    pub fn run(&self) -> Result<()> {
        if let Some((backend, wait)) = names::ringloop_settings(&self.name) {
            let _group = on_ringloop::start(self, backend, wait)?;
            return counters::serve_queries(Vec::new);
        }
        ensure!(self.name == TOKIO, "unknown server {:?}", self.name);
        thread::spawn(|| process::exit(i32::from(counters::serve_queries(Vec::new).is_err())));
        on_tokio::serve(self)
    }

    fn tls_config(&self) -> Result<Arc<ServerConfig>> {
        let key = fs::read(&self.key)?;
        let certificate = rcgen::CertificateParams::new([tls::SERVER_NAME.to_owned()])?
            .self_signed(&rcgen::KeyPair::try_from(key.as_slice())?)?;
        tls::build_server_config(certificate.into(), PrivateKeyDer::Pkcs8(key.into()))
    }
}
