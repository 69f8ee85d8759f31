//! The clients that generate background load. A burst ends when the server has processed all of it.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::net::sockopt;

use super::{Burst, CHUNK_SIZE, DOWNLOAD_SIZE, IDLE_TIMEOUT, MESSAGE_SIZE, compute_reply};

/// The number of connects before waiting for the server to accept. It is below the listen backlog.
const CONNECT_BATCH: usize = 2500;
const PIPELINE_ROUNDS: u64 = 3;

/// The probe client starts this long before the idle timeouts expire.
const PROBE_LEAD_TIME: Duration = Duration::from_millis(30);

pub struct BurstClients {
    burst: Burst,
    server: SocketAddr,
    count: usize,
    timeout: Duration,
    created: Instant,
    streams: Vec<TcpStream>,
    hellos: Vec<Vec<u8>>,
}

impl BurstClients {
    pub fn prepare(burst: Burst, server: SocketAddr, count: usize, timeout: Duration) -> Result<Self> {
        let start_time = Instant::now();
        let mut clients = Self {
            burst,
            server,
            count,
            timeout,
            created: start_time,
            streams: Vec::new(),
            hellos: Vec::new(),
        };
        match burst {
            Burst::Datagrams | Burst::Connects => {}
            Burst::Handshakes => {
                clients.hellos = (0..count).map(|_| build_client_hello()).collect::<Result<_>>()?
            }
            _ => clients.connect_all()?,
        }
        if burst == Burst::Timeouts {
            ensure!(
                start_time.elapsed() < IDLE_TIMEOUT - PROBE_LEAD_TIME,
                "connecting took longer than IDLE_TIMEOUT ({IDLE_TIMEOUT:?}) minus PROBE_LEAD_TIME ({PROBE_LEAD_TIME:?})"
            );
            thread::sleep((IDLE_TIMEOUT - PROBE_LEAD_TIME).saturating_sub(start_time.elapsed()));
        }
        Ok(clients)
    }

    fn connect_one(&self) -> Result<TcpStream> {
        let stream = TcpStream::connect(self.server)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(self.timeout))?;
        stream.set_write_timeout(Some(self.timeout))?;
        // Closing with RST leaves no socket in TIME_WAIT.
        sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
        Ok(stream)
    }

    /// Waits for the one byte that the server sends on each accepted connection.
    fn connect_all(&mut self) -> Result<()> {
        for first in (0..self.count).step_by(CONNECT_BATCH) {
            for _ in first..self.count.min(first + CONNECT_BATCH) {
                self.streams.push(self.connect_one()?);
            }
            self.streams[first..].iter().try_for_each(|mut stream| stream.read_exact(&mut [0]))?;
        }
        Ok(())
    }

    /// Returns the number of completed operations and the elapsed time. Only transfers use `duration`.
    pub fn run(&mut self, duration: Duration) -> Result<(u64, Duration)> {
        let mut start_time = Instant::now();
        let mut operation_count = self.count as u64;
        match self.burst {
            Burst::FanOut => {
                self.streams[0].write_all(&[1; MESSAGE_SIZE])?;
                self.expect_bytes(&[1; MESSAGE_SIZE])?;
            }
            Burst::Handshakes => {
                self.streams = (0..self.count).map(|_| self.connect_one()).collect::<Result<_>>()?;
                self.streams
                    .iter()
                    .zip(&self.hellos)
                    .try_for_each(|(mut stream, hello)| stream.write_all(hello))?;
                // The record header of the server's first flight, which it sends after signing.
                self.expect_bytes(&[0x16, 3, 3])?;
            }
            Burst::Pipelines => {
                let replies = compute_reply(&[1; MESSAGE_SIZE]).repeat(CHUNK_SIZE / MESSAGE_SIZE);
                for _ in 0..PIPELINE_ROUNDS {
                    self.send_to_all(&[1; CHUNK_SIZE])?;
                    self.expect_bytes(&replies)?;
                }
                operation_count *= PIPELINE_ROUNDS * (CHUNK_SIZE / MESSAGE_SIZE) as u64;
            }
            Burst::Datagrams => operation_count = self.flood_datagrams()?,
            Burst::Connects => self.connect_all()?,
            Burst::Closes => {
                self.streams.iter().try_for_each(|stream| stream.shutdown(Shutdown::Write))?;
                self.expect_eof()?;
            }
            Burst::Timeouts => {
                start_time = self.created + IDLE_TIMEOUT;
                self.expect_eof()?;
            }
            Burst::Downloads | Burst::Uploads => operation_count = self.run_transfers(duration)?,
        }
        Ok((operation_count, start_time.elapsed()))
    }

    fn send_to_all(&self, data: &[u8]) -> Result<()> {
        Ok(self.streams.iter().try_for_each(|mut stream| stream.write_all(data))?)
    }

    fn expect_bytes(&self, expected: &[u8]) -> Result<()> {
        let mut received = vec![0; expected.len()];
        for mut stream in &self.streams {
            stream.read_exact(&mut received)?;
            ensure!(received == expected, "the reply differs from the {} expected bytes", expected.len());
        }
        Ok(())
    }

    fn expect_eof(&self) -> Result<()> {
        for mut stream in &self.streams {
            ensure!(stream.read(&mut [0])? == 0, "expected EOF, but the server sent data");
        }
        Ok(())
    }

    /// Returns the number of echoed datagrams. The others were dropped at a full socket buffer.
    fn flood_datagrams(&self) -> Result<u64> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket.connect(self.server)?;
        socket.set_nonblocking(true)?;
        let mut echoed = 0;
        for sent in 1..=self.count {
            socket.send(&[1; MESSAGE_SIZE])?;
            if sent.is_multiple_of(128) {
                echoed += std::iter::from_fn(|| socket.recv(&mut [0; MESSAGE_SIZE]).ok()).count() as u64;
            }
        }
        Ok(echoed)
    }

    /// Transfers in one direction on every connection for `duration`, and returns the total in MiB. Each
    /// request byte downloads 1 MiB, and a client keeps two requests in flight.
    fn run_transfers(&self, duration: Duration) -> Result<u64> {
        let start_time = Instant::now();
        let mut buffer = vec![1; 4 * CHUNK_SIZE];
        let mut transferred = vec![0; self.count];
        if self.burst == Burst::Downloads {
            self.send_to_all(&[1; 2])?;
        }
        self.streams.iter().try_for_each(|stream| stream.set_nonblocking(true))?;
        while start_time.elapsed() < duration {
            for (mut stream, transferred) in self.streams.iter().zip(&mut transferred) {
                let is_download = self.burst == Burst::Downloads;
                let length = match if is_download { stream.read(&mut buffer) } else { stream.write(&buffer) }
                {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                    length => length?,
                };
                ensure!(length > 0, "the server closed a connection");
                if is_download && *transferred % DOWNLOAD_SIZE + length >= DOWNLOAD_SIZE {
                    stream.write_all(&[1])?;
                }
                *transferred += length;
            }
        }
        Ok((transferred.iter().sum::<usize>() / DOWNLOAD_SIZE) as u64)
    }
}

/// A ClientHello, which triggers all of the server's expensive handshake work.
fn build_client_hello() -> Result<Vec<u8>> {
    let mut hello = Vec::new();
    ringloop_load::tls::Client::new(&[])?.create_session()?.write_tls(&mut hello)?;
    Ok(hello)
}
