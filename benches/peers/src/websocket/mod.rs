//! WebSocket echo, fan-out and idle memory, beside three libraries on tokio.

mod client;
mod on_ringloop;
mod on_tokio;

use std::net::SocketAddr;
use std::process::{self, Command};
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use ringloop::Backend;
use ringloop_load::connection::Transport;
use ringloop_load::counters;
use ringloop_load::round::{self, RoundConfig};
use ringloop_load::server::ServerSpec;
use ringloop_load::workload::{LoadPattern, Workload};

use self::client::WebSocketClient;
use crate::echo;
use crate::experiment::{Experiment, Measure};
use crate::names;
use crate::row::Target::{self, Peer};
use crate::row::{CPU_PER_REQUEST, MEMORY, RATE, Row};

const FASTWEBSOCKETS: &str = "fastwebsockets";
const SOCKUDO: &str = "sockudo-ws";
const TUNGSTENITE: &str = "tokio-tungstenite";
const PEERS: &[&str] = &[FASTWEBSOCKETS, SOCKUDO, TUNGSTENITE];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum WebSocketService {
    Echo,
    /// An echo for which a peer may use large buffers.
    BulkEcho,
    /// Each message goes to every client.
    FanOut,
}

#[derive(Args)]
pub struct WebSocketServerArgs {
    service: WebSocketService,
    name: String,
    address: SocketAddr,
}

pub fn experiments() -> Vec<Experiment> {
    let throughput = |name, title, service, connections, size, depth| {
        let pattern =
            if service == WebSocketService::FanOut { LoadPattern::FanOut } else { LoadPattern::Closed };
        let workload = Workload::echo(pattern, connections, size).with_depth(depth);
        let rate = Row::new(format!("{title}, {workload}"), RATE, Peer(1.0));
        let cpu = Row::new(format!("{title}, {workload}: CPU for each"), CPU_PER_REQUEST, Target::None);
        Experiment::new(name, measure_service(service, workload), [rate, cpu].map(|row| row.peers(PEERS)))
    };
    let echo = |name, connections, size| {
        let service = if size > 1024 { WebSocketService::BulkEcho } else { WebSocketService::Echo };
        throughput(name, "WebSocket echo", service, connections, size, 1)
    };
    let fan_out =
        |name, depth| throughput(name, "WebSocket fan-out", WebSocketService::FanOut, 1000, 64, depth);
    let idle = Row::new("RSS, 10,000 idle WebSockets that each echoed 1 KiB", MEMORY, Peer(0.5)).peers(PEERS);
    let idle_workload = Workload::echo(LoadPattern::Idle, 10_000, 1024);
    vec![
        echo("websocket-round-trip", 1, 64),
        echo("websocket-64", 64, 64),
        echo("websocket-4k", 64, 4 << 10),
        echo("websocket-64k", 16, 64 << 10),
        echo("websocket-1m", 4, 1 << 20),
        fan_out("websocket-fan-out-single", 1),
        fan_out("websocket-fan-out-burst", 32),
        Experiment::new("websocket-idle", measure_service(WebSocketService::Echo, idle_workload), [idle])
            .with_duration_factor(4),
    ]
}

fn measure_service(service: WebSocketService, workload: Workload) -> impl Measure {
    move |name: &str, config: &RoundConfig| {
        round::reserve_descriptors(workload.connections)?;
        let program = std::env::current_exe()?;
        let argument = service.to_possible_value().context("the service has no command-line value")?;
        let command = |address: SocketAddr| {
            let mut command = Command::new(&program);
            command.args(["websocket-service", argument.get_name(), name, &address.to_string()]);
            command
        };
        let connect = |address| -> Result<Box<dyn Transport>> {
            Ok(Box::new(WebSocketClient::connect(address, workload.exchange.request_len(), config.timeout)?))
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

impl WebSocketServerArgs {
    /// Runs in the child process, until EOF on stdin.
    pub fn run(&self) -> Result<()> {
        if let Some((backend, wait)) = names::ringloop_settings(&self.name) {
            let group = on_ringloop::start(self.service, self.address, backend, wait)?;
            return counters::serve_queries(|| echo::read_counters(&group));
        }
        thread::spawn(|| process::exit(i32::from(counters::serve_queries(Vec::new).is_err())));
        on_tokio::serve(self.service, &self.name, self.address)
    }
}
