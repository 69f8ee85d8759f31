//! TLS, UDP, Unix sockets, the proxy and broadcasts, each compared with a reference server on tokio.

mod idle_tls;
mod on_ringloop;
pub mod on_tokio;
mod transports;

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{self, Command};
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use ringloop::Backend;
use ringloop_load::counters;
use ringloop_load::round::{self, RoundConfig};
use ringloop_load::server::ServerSpec;
use ringloop_load::workload::{LoadPattern, Workload};

pub use self::on_ringloop::DatagramEcho;
use self::transports::Connector;
pub use self::transports::configure_socket;
use crate::echo;
use crate::experiment::{Experiment, Measure};
use crate::names::{self, BASELINE_SPLICE, TOKIO, TOKIO_LEAN};
use crate::row::Target::{Baseline, Peer};
use crate::row::{CPU_PER_REQUEST, RATE, Row};

/// Broadcast messages have no length prefix, so their size is fixed.
const MESSAGE_SIZE: usize = 64;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Service {
    Tls,
    Udp,
    Unix,
    Proxy,
    Broadcast,
}

/// The addresses that a server and its client share.
#[derive(Args)]
struct Endpoints {
    address: SocketAddr,
    /// The directory of the Unix socket
    #[arg(long, default_value = ".")]
    directory: PathBuf,
    /// The proxy's upstream address
    #[arg(long, default_value = "127.0.0.1:7001")]
    upstream: SocketAddr,
}

impl Endpoints {
    fn socket_path(&self) -> PathBuf {
        self.directory.join("echo.sock")
    }
}

#[derive(Args)]
pub struct ServiceArgs {
    service: Service,
    name: String,
    #[command(flatten)]
    endpoints: Endpoints,
}

pub fn experiments() -> Vec<Experiment> {
    use Service::*;
    let versus_tokio = |name, title, service, connections, size, depth| {
        let pattern = if service == Broadcast { LoadPattern::FanOut } else { LoadPattern::Closed };
        let workload = Workload::echo(pattern, connections, size).with_depth(depth);
        let row = Row::new(format!("{title}, {workload}"), RATE, Peer(1.0)).peers(&[TOKIO]);
        Experiment::new(name, measure_service(service, workload), [row])
    };
    let mut bulk_proxy = versus_tokio("proxy-1m", "Proxy", Proxy, 4, 1 << 20, 1);
    let cpu = Row::new("Proxy, CPU for 1 MiB each way", CPU_PER_REQUEST, Baseline(1.1));
    bulk_proxy.rows.push(cpu.peers(&[TOKIO]).baselines(&[BASELINE_SPLICE]));
    vec![
        versus_tokio("tls-round-trip", "TLS echo", Tls, 1, 64, 1),
        versus_tokio("tls-64", "TLS echo", Tls, 64, 64, 1),
        versus_tokio("tls-16k", "TLS echo", Tls, 64, 16 << 10, 1),
        versus_tokio("tls-1m", "TLS echo", Tls, 4, 1 << 20, 1),
        idle_tls::idle_memory_experiment(),
        versus_tokio("udp-round-trip", "UDP echo", Udp, 1, 64, 1),
        versus_tokio("udp-window", "UDP echo", Udp, 4, 64, 16),
        versus_tokio("unix-round-trip", "Unix-socket echo", Unix, 1, 64, 1),
        versus_tokio("unix-64", "Unix-socket echo", Unix, 64, 64, 1),
        versus_tokio("unix-1m", "Unix-socket echo", Unix, 4, 1 << 20, 1),
        versus_tokio("proxy-round-trip", "Proxy", Proxy, 1, 64, 1),
        versus_tokio("proxy-64", "Proxy", Proxy, 64, 64, 1),
        bulk_proxy,
        versus_tokio("broadcast-single", "Broadcast deliveries", Broadcast, 1000, MESSAGE_SIZE, 1),
        versus_tokio("broadcast-burst", "Broadcast deliveries", Broadcast, 1000, MESSAGE_SIZE, 32),
    ]
}

pub fn measure_tls(workload: Workload) -> impl Measure {
    measure_service(Service::Tls, workload)
}

fn measure_service(service: Service, workload: Workload) -> impl Measure {
    move |name: &str, config: &RoundConfig| {
        round::reserve_descriptors(2 * workload.connections)?;
        let program = std::env::current_exe()?;
        let directory = tempfile::tempdir()?;
        if service == Service::Proxy {
            on_ringloop::build_proxy()?;
        }
        let connector = Connector::new(service, &workload, config.timeout)?;
        let upstream = connector.upstream()?;
        let connect =
            |address| connector.connect(&Endpoints { address, directory: directory.path().into(), upstream });
        let argument = service.to_possible_value().context("the service has no command-line value")?;
        let command = |address: SocketAddr| {
            let mut command = Command::new(&program);
            command.args(["service", argument.get_name(), name, &address.to_string()]);
            command.args(["--upstream", &upstream.to_string(), "--directory"]).arg(directory.path());
            command
        };
        let server_spec = ServerSpec { command: &command, connect: &connect, has_counters: false };
        let sample = round::measure_round(&server_spec, &workload, config)?;
        let expects_io_uring = matches!(names::ringloop_settings(name), Some((Backend::IoUring, _)));
        ensure!(
            sample.uses_io_uring == expects_io_uring,
            "{name}: expected uses_io_uring={expects_io_uring}"
        );
        Ok(sample)
    }
}

impl ServiceArgs {
    /// Runs in the child process, until EOF on stdin.
    pub fn run(&self) -> Result<()> {
        let Self { service, name, endpoints } = self;
        if let Some((backend, wait)) = names::ringloop_settings(name) {
            let group = on_ringloop::start(*service, endpoints, backend, wait)?;
            return counters::serve_queries(|| echo::read_counters(&group));
        }
        if name == BASELINE_SPLICE {
            return crate::bulk::serve_splice_baseline(endpoints.address, endpoints.upstream);
        }
        ensure!(name == TOKIO || (name == TOKIO_LEAN && *service == Service::Tls), "unknown server {name:?}");
        thread::spawn(|| process::exit(i32::from(counters::serve_queries(Vec::new).is_err())));
        if name == TOKIO_LEAN {
            idle_tls::serve_lean(endpoints)
        } else {
            on_tokio::serve(*service, endpoints)
        }
    }
}

/// The harness detects readiness by connecting to the TCP port, so UDP and Unix servers bind it too.
fn bind_readiness_port(endpoints: &Endpoints) -> Result<()> {
    std::mem::forget(TcpListener::bind(endpoints.address)?);
    Ok(())
}
