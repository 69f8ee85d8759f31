//! The echo servers, each on one thread and with `TCP_NODELAY`.

mod baseline_epoll;
mod baseline_ring;
mod compio;
mod monoio;
mod ringline;
pub mod tokio;

use std::net::{SocketAddr, TcpListener};
use std::process::{self, Command};
use std::thread;

use anyhow::{Result, bail, ensure};
use ringloop::Backend;
use ringloop_load::connection::connect_tcp;
use ringloop_load::counters;
use ringloop_load::round::{self, RoundConfig};
use ringloop_load::server::ServerSpec;
use ringloop_load::workload::Workload;
use rustix::net::{self, sockopt};

use crate::allocations;
use crate::async_servers::AsyncServer;
use crate::echo;
use crate::experiment::Measure;
use crate::names::{self, *};

/// The receive buffer size. Pages that are never written are not resident.
pub const BUFFER_SIZE: usize = 64 << 10;

const BACKLOG: i32 = 4096;

/// Serves until the process ends.
type ServeFn = fn(SocketAddr) -> Result<()>;

/// Every server except ringloop's, with the kernel interface that it is expected to use.
const SERVERS: &[(&str, Backend, ServeFn)] = &[
    (TOKIO, Backend::Epoll, tokio::serve_plain),
    (TOKIO_LEAN, Backend::Epoll, tokio::serve_lean),
    (MONOIO, Backend::IoUring, monoio::serve),
    (COMPIO, Backend::IoUring, compio::serve),
    (RINGLINE, Backend::IoUring, ringline::serve),
    (BASELINE_EPOLL, Backend::Epoll, |address| baseline_epoll::serve(address, IdleMode::Sleep)),
    (BASELINE_EPOLL_SPIN, Backend::Epoll, |address| baseline_epoll::serve(address, IdleMode::Spin)),
    (BASELINE_RING, Backend::IoUring, |address| baseline_ring::serve(address, IdleMode::Sleep)),
    (BASELINE_RING_SPIN, Backend::IoUring, |address| baseline_ring::serve(address, IdleMode::Spin)),
];

#[derive(Clone, Copy, PartialEq)]
enum IdleMode {
    Sleep,
    Spin,
}

/// Runs `workload` against the named server, in a child process.
pub fn measure_echo(workload: Workload) -> impl Measure {
    measure_with_flags(workload, &[])
}

pub fn measure_allocations(workload: Workload) -> impl Measure {
    measure_with_flags(workload, &["--count-allocations"])
}

pub fn measure_with_flags(workload: Workload, flags: &'static [&str]) -> impl Measure {
    move |name: &str, config: &RoundConfig| {
        let program = std::env::current_exe()?;
        let command = |address: SocketAddr| {
            let mut command = Command::new(&program);
            command.args(["serve", name, &address.to_string()]).args(flags);
            command
        };
        round::reserve_descriptors(workload.connections)?;
        let server_spec = ServerSpec { command: &command, connect: &connect_tcp, has_counters: true };
        let sample = round::measure_round(&server_spec, &workload, config)?;
        let backend = match names::ringloop_settings(name) {
            Some((backend, _)) => backend,
            None => find_server(name)?.0,
        };
        ensure!(sample.uses_io_uring == (backend == Backend::IoUring), "{name} did not run on {backend}");
        Ok(sample)
    }
}

/// Runs the named server in the child process, until EOF on stdin.
pub fn serve(name: &str, address: SocketAddr, async_server: Option<AsyncServer>) -> Result<()> {
    if let Some((backend, wait)) = names::ringloop_settings(name) {
        let group = match async_server {
            Some(async_server) => async_server.start(address, backend, wait)?,
            None => {
                let group = echo::build_group(backend, wait, 1)?;
                group.listen(address, || echo::Echo)?;
                group
            }
        };
        return counters::serve_queries(|| {
            echo::read_counters(&group).into_iter().chain(allocations::counter()).collect()
        });
    }
    let (_, serve) = find_server(name)?;
    thread::spawn(|| {
        let result = counters::serve_queries(|| Vec::from_iter(allocations::counter()));
        process::exit(i32::from(result.is_err()));
    });
    // Only tokio has the async servers. A baseline always runs its plain echo.
    async_server
        .filter(|_| name == TOKIO)
        .map_or_else(|| serve(address), |async_server| async_server.serve_on_tokio(address))
}

fn find_server(name: &str) -> Result<(Backend, ServeFn)> {
    match SERVERS.iter().find(|server| server.0 == name) {
        Some(&(_, backend, serve)) => Ok((backend, serve)),
        None => bail!("unknown server {name:?}"),
    }
}

/// Accepted sockets inherit `TCP_NODELAY` from this listener, which saves a system call for each.
pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    sockopt::set_tcp_nodelay(&listener, true)?;
    net::listen(&listener, BACKLOG)?;
    Ok(listener)
}
