//! One client connection of the load generator.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::exchange::{Exchange, ExchangeCursor};
use super::reply_error::ReplyError;

/// The polling interval of a connect or handshake, which can progress without the socket becoming readable.
pub const RETRY_INTERVAL: Duration = Duration::from_micros(20);

/// A non-blocking byte stream to the server.
pub trait Transport: Read + Write {
    /// The sockets to register with the poller.
    fn sockets(&self) -> Vec<BorrowedFd<'_>>;

    /// Whether a short read implies that the next read would block.
    fn short_read_drains(&self) -> bool {
        true
    }

    /// Advances the connect and any handshake. Returns `WouldBlock` until both are complete.
    fn finish_connect(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts a non-blocking connect. Requests can be queued at once, and the first I/O call returns any error.
pub type ConnectFn<'a> = &'a (dyn Fn(SocketAddr) -> Result<Box<dyn Transport>> + Sync);

pub struct Connection {
    pub transport: Box<dyn Transport>,
    cursor: ExchangeCursor,
    unsent_bytes: usize,
    /// The due time of each in-flight request, oldest first.
    in_flight: VecDeque<Instant>,
}

impl Connection {
    pub fn new(transport: Box<dyn Transport>, cursor: ExchangeCursor, depth: usize) -> Self {
        Self { transport, cursor, unsent_bytes: 0, in_flight: VecDeque::with_capacity(depth) }
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub fn has_unsent(&self) -> bool {
        self.unsent_bytes > 0
    }

    /// Whether the server has sent its final reply on this connection, as with `Connection: close`.
    pub fn has_final_reply(&self) -> bool {
        self.cursor.has_final_reply()
    }

    /// Replaces the transport, and queues the in-flight requests again.
    pub fn reconnect(&mut self, transport: Box<dyn Transport>, exchange: &Exchange) {
        self.transport = transport;
        self.cursor.restart(exchange);
        self.unsent_bytes = self.in_flight.len() * exchange.request_len();
    }

    /// Blocks until the connect and any handshake are complete.
    pub fn wait_connected(&mut self, timeout: Duration) -> Result<()> {
        let start_time = Instant::now();
        while map_io_result(self.transport.finish_connect(), "connect to")?.is_none() {
            ensure!(start_time.elapsed() < timeout, ReplyError::Timeout(timeout));
            self.wait_readable(RETRY_INTERVAL)?;
        }
        Ok(())
    }

    pub fn wait_readable(&self, timeout: Duration) -> Result<()> {
        let sockets = self.transport.sockets();
        let timeout = timeout.try_into()?;
        retry_on_intr(|| poll(&mut [PollFd::new(&sockets[0], PollFlags::IN)], Some(&timeout)))?;
        Ok(())
    }

    pub fn queue_request(&mut self, exchange: &Exchange, due: Instant) {
        self.queue_without_reply(exchange);
        self.expect_reply(due);
    }

    pub fn queue_without_reply(&mut self, exchange: &Exchange) {
        self.unsent_bytes += exchange.request_len();
    }

    /// Expects a reply to a request with the due time `due`, sent on this connection or another.
    pub fn expect_reply(&mut self, due: Instant) {
        self.in_flight.push_back(due);
    }

    /// Sends queued bytes until none remain or the write would block.
    pub fn flush(&mut self, exchange: &Exchange) -> Result<()> {
        while self.unsent_bytes > 0 {
            let bytes = exchange.next_send_bytes(&self.cursor, self.unsent_bytes);
            let Some(sent) = map_io_result(self.transport.write(bytes), "send to")? else { break };
            self.cursor.advance(sent);
            self.unsent_bytes -= sent;
        }
        map_io_result(self.transport.flush(), "send to").map(drop)
    }

    /// Reads all available input, and calls `on_reply` with the due time of each completed request. Returns
    /// whether any read succeeded.
    pub fn receive_replies(
        &mut self,
        exchange: &Exchange,
        buffer: &mut [u8],
        mut on_reply: impl FnMut(Instant),
    ) -> Result<bool> {
        let mut has_read = false;
        while !self.has_final_reply()
            && let Some(len) = map_io_result(self.transport.read(buffer), "receive from")?
        {
            for _ in 0..exchange.receive(&mut self.cursor, &buffer[..len])? {
                on_reply(self.in_flight.pop_front().ok_or(ReplyError::ExtraData)?);
            }
            ensure!(!(self.in_flight.is_empty() && self.cursor.has_partial_reply()), ReplyError::ExtraData);
            has_read = true;
            if len < buffer.len() && (self.transport.short_read_drains() || self.in_flight.is_empty()) {
                break;
            }
        }
        Ok(has_read)
    }

    pub fn discard_input(&mut self, buffer: &mut [u8]) -> Result<()> {
        while let Some(len) = map_io_result(self.transport.read(buffer), "receive from")? {
            ensure!(len > 0, ReplyError::Closed);
        }
        Ok(())
    }
}

/// Maps `WouldBlock` to `None`, and a disconnect to `ReplyError::Closed`.
fn map_io_result<T>(result: io::Result<T>, action: &str) -> Result<Option<T>> {
    let Err(error) = result else { return Ok(result.ok()) };
    match error.kind() {
        ErrorKind::WouldBlock => Ok(None),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            bail!(ReplyError::Closed)
        }
        _ => match error.downcast::<ReplyError>() {
            Ok(error) => bail!(error),
            Err(error) => Err(error).with_context(|| format!("cannot {action} the server")),
        },
    }
}

impl<S: Read + Write + AsFd> Transport for S {
    fn sockets(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.as_fd()]
    }

    fn finish_connect(&mut self) -> io::Result<()> {
        self.write(&[]).map(drop)
    }
}

pub fn connect_tcp(server: SocketAddr) -> Result<Box<dyn Transport>> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)
        .context("cannot open a socket")?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    // Close with RST. Otherwise TIME_WAIT sockets exhaust the ephemeral ports within a second of the churn
    // workload, and slow later rounds.
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
    match net::connect(&socket, &server) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(Box::new(TcpStream::from(socket))),
        Err(error) => Err(error).context("cannot connect to the server"),
    }
}
