//! A latency probe: a client that sends one small request every `REQUEST_INTERVAL` under background load.

use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::connection::{ConnectFn, Connection, RETRY_INTERVAL};
use super::exchange::{CHUNK_SIZE, Exchange};
use super::reply_error::ReplyError;
use super::stats::Latencies;

const REQUEST_INTERVAL: Duration = Duration::from_micros(500);

/// Unmeasured requests sent before the background load starts.
const WARM_UP_REQUESTS: usize = 10;

pub struct ProbeClient<'a> {
    pub server: SocketAddr,
    pub connect: ConnectFn<'a>,
    pub exchange: &'a Exchange,
    /// Opens a new connection for each request, and includes the connect in its latency.
    pub reconnects: bool,
    pub timeout: Duration,
}

/// The probe client's measurements.
pub struct ProbeResult {
    pub latencies: Latencies,
    /// Real-time priority was denied, so the latencies include waiting for the load generator's CPU.
    pub priority_denied: bool,
}

impl ProbeClient<'_> {
    /// Sends requests from another thread while `load` runs on this one.
    pub fn run_during<T>(&self, load: impl FnOnce() -> Result<T>) -> Result<(T, ProbeResult)> {
        let (ready_sender, ready_receiver) = mpsc::channel::<()>();
        let (stop_sender, stop_receiver) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let client = scope.spawn(move || {
                let priority_denied = !raise_priority();
                let mut connection = None;
                let mut buffer = vec![0; CHUNK_SIZE];
                for _ in 0..WARM_UP_REQUESTS {
                    self.measure_round_trip(&mut connection, &mut buffer)?;
                }
                let mut latencies = Latencies::default();
                drop(ready_sender);
                while stop_receiver.recv_timeout(REQUEST_INTERVAL) == Err(RecvTimeoutError::Timeout)
                    || latencies.count() == 0
                {
                    latencies.record(self.measure_round_trip(&mut connection, &mut buffer)?);
                }
                anyhow::Ok(ProbeResult { latencies, priority_denied })
            });
            let _ = ready_receiver.recv();
            let run_result = load();
            drop(stop_sender);
            let probe_result = client.join().expect("the probe thread panicked");
            Ok((run_result?, probe_result.context("the probe client failed")?))
        })
    }

    fn measure_round_trip(
        &self,
        cached_connection: &mut Option<Connection>,
        buffer: &mut [u8],
    ) -> Result<Duration> {
        let start_time = Instant::now();
        let mut connection = match cached_connection.take() {
            Some(connection) => connection,
            None => Connection::new((self.connect)(self.server)?, self.exchange.cursor(0), 1),
        };
        connection.queue_request(self.exchange, start_time);
        while connection.in_flight() > 0 {
            ensure!(start_time.elapsed() < self.timeout, ReplyError::Timeout(self.timeout));
            connection.flush(self.exchange)?;
            connection.wait_readable(if connection.has_unsent() {
                RETRY_INTERVAL
            } else {
                REQUEST_INTERVAL * 20
            })?;
            connection.receive_replies(self.exchange, buffer, |_| ())?;
        }
        let elapsed = start_time.elapsed();
        *cached_connection = (!self.reconnects && !connection.has_final_reply()).then_some(connection);
        Ok(elapsed)
    }
}

/// Sets `SCHED_FIFO`, so that the calling thread preempts the load generator. It runs `chrt` because no safe
/// wrapper has the system call.
fn raise_priority() -> bool {
    let thread = rustix::thread::gettid().as_raw_pid().to_string();
    let status = Command::new("chrt").args(["--fifo", "--pid", "1", &thread]).stderr(Stdio::null()).status();
    status.is_ok_and(|status| status.success())
}
