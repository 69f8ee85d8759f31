//! A server in a child process that cannot outlive this one.

use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStderr, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process_group};

use super::connection::ConnectFn;
use super::counters::{self, Counters};
use super::cpus;
use super::reply_error::ReplyError;
use super::usage::ProcessSet;

const CONNECT_RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// How long to wait after a failure for the server to exit and write its error to stderr.
const EXIT_GRACE_PERIOD: Duration = Duration::from_millis(100);

/// How to start a server, and how to connect to it.
pub struct ServerSpec<'a> {
    /// Builds the command that listens on the given address.
    pub command: &'a dyn Fn(SocketAddr) -> Command,
    pub connect: ConnectFn<'a>,
    /// The server calls [`counters::serve_queries`].
    pub has_counters: bool,
}

pub struct Server {
    pub address: SocketAddr,
    child: Child,
    counters: Option<BufReader<ChildStdout>>,
    last_error_line: Arc<Mutex<String>>,
    group: ProcessGroup,
}

impl Server {
    /// Starts the server on `cpus`, and waits until it accepts connections.
    pub fn start(server_spec: &ServerSpec<'_>, cpus: &[usize], timeout: Duration) -> Result<Self> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .and_then(|listener| listener.local_addr())
            .context("cannot find a free port on loopback")?;
        let group = ProcessGroup::new().context("cannot start sh")?;
        let mut command = (server_spec.command)(address);
        command
            .process_group(group.id().as_raw_pid())
            .stdin(Stdio::piped())
            .stdout(if server_spec.has_counters { Stdio::piped() } else { Stdio::null() })
            .stderr(Stdio::piped());
        let mut child = cpus::run_on_cpus(cpus, || command.spawn().context("cannot start the server"))?;
        let counters = child.stdout.take().map(BufReader::new);
        let last_error_line = child.stderr.take().map(track_last_line).unwrap_or_default();
        let mut server = Self { address, child, counters, last_error_line, group };
        server.wait_until_listening(timeout).map_err(|error| server.add_error_context(error))?;
        Ok(server)
    }

    pub fn processes(&self) -> Result<ProcessSet> {
        ProcessSet::in_group(self.group.id().as_raw_pid())
    }

    pub fn counters(&mut self) -> Result<Counters> {
        match (&mut self.child.stdin, &mut self.counters) {
            (Some(input), Some(output)) => counters::query_counters(input, output),
            _ => Ok(Counters::new()),
        }
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        ensure!(self.child.try_wait()?.is_none(), "the server stopped");
        Ok(())
    }

    /// Adds to `error` the server's exit status, if any, and its last line of stderr.
    pub fn add_error_context(&mut self, error: anyhow::Error) -> anyhow::Error {
        thread::sleep(EXIT_GRACE_PERIOD);
        let status = self.child.try_wait().ok().flatten();
        let last_stderr_line = self.last_error_line.lock().map(|line| line.clone()).unwrap_or_default();
        RoundError { cause: error, status, last_stderr_line }.into()
    }

    fn wait_until_listening(&mut self, timeout: Duration) -> Result<()> {
        let address = self.address;
        let start = Instant::now();
        loop {
            self.ensure_running().context("the server did not start")?;
            // Reject a TCP self-connect, in which the ephemeral source port equals the destination port.
            let probe = TcpStream::connect_timeout(&address, timeout);
            if probe.and_then(|probe| probe.local_addr()).is_ok_and(|local| local != address) {
                return Ok(());
            }
            ensure!(start.elapsed() < timeout, "the server did not listen on {address} within {timeout:?}");
            thread::sleep(CONNECT_RETRY_INTERVAL);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.group.kill();
        // Covers a server that has left the process group. Both calls fail only if it has already exited.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The cause of a failed round, with the server's exit status and last line of stderr.
#[derive(Debug)]
pub struct RoundError {
    cause: anyhow::Error,
    status: Option<ExitStatus>,
    last_stderr_line: String,
}

impl RoundError {
    /// The cause, if it is a `ReplyError` and the server is still running.
    pub fn reply_error(&self) -> Option<&ReplyError> {
        if self.status.is_some() { None } else { self.cause.downcast_ref() }
    }
}

impl fmt::Display for RoundError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.cause)?;
        if let Some(status) = self.status {
            write!(f, " ({status})")?;
        }
        if !self.last_stderr_line.is_empty() {
            write!(f, "; stderr: {}", self.last_stderr_line)?;
        }
        Ok(())
    }
}

impl std::error::Error for RoundError {}

/// A process group that is killed when this process exits, even by SIGKILL.
///
/// Its leader is a shell that waits for EOF on a pipe from this process, and then kills the group.
struct ProcessGroup {
    leader: Child,
}

impl ProcessGroup {
    fn new() -> io::Result<Self> {
        let leader = Command::new("/bin/sh")
            .args(["-c", "read -r line; kill -s KILL 0"])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self { leader })
    }

    fn id(&self) -> Pid {
        Pid::from_child(&self.leader)
    }

    fn kill(&self) {
        // The leader is reaped only on drop, so the group id cannot have been reused.
        let _ = kill_process_group(self.id(), Signal::KILL);
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.kill();
        let _ = self.leader.wait();
    }
}

/// Drains the server's stderr, so that its writes never block, and keeps the last message line.
fn track_last_line(errors: ChildStderr) -> Arc<Mutex<String>> {
    let last = Arc::<Mutex<String>>::default();
    let shared = Arc::clone(&last);
    thread::spawn(move || {
        for line in BufReader::new(errors).split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(line.trim_ascii_end());
            // Skip backtrace lines, which would replace the panic message before them.
            let is_trace =
                [" ", "\t", "note:", "stack backtrace:"].iter().any(|start| line.starts_with(start));
            let is_message = !line.is_empty() && !is_trace;
            if is_message && let Ok(mut last) = shared.lock() {
                *last = line.chars().take(300).collect();
            }
        }
    });
    last
}
