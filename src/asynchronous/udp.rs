//! A UDP socket as futures see it.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};

use crate::socket2::Socket;

use tokio::sync::Notify;

use super::budget::await_budgeted;
use super::runtime::{Runtime, wrong_thread_error};
use super::slot::shutdown_error;
use crate::extension::{ByteQueue, LoopRef, ReplyRoute};
use crate::{Datagram, DatagramHandler, Ecn, Endpoint, Error, Udp, UdpHandle, UdpOptions, local};

/// While this many bytes or datagrams wait for a reader, further ones stay in the kernel's buffer.
const MAX_QUEUED_BYTES: usize = 128 * 1024;
const MAX_QUEUED_DATAGRAMS: usize = 256;

/// While this many errors wait for a reader, further ones are only counted.
const MAX_QUEUED_ERRORS: usize = 64;

/// A UDP socket. Several tasks of its loop may share it, and dropping it closes it.
///
/// Like a [`Stream`](super::Stream), it is `Send` and works only on the loop that opened it.
pub struct UdpSocket {
    handle: UdpHandle,
    owner: LoopRef,
    /// Its index in [`Runtime::udp_sockets`].
    key: usize,
    queue: Arc<RecvQueue>,
}

#[derive(Default)]
struct RecvQueue {
    /// Only the socket's loop locks it.
    received: Mutex<ReceivedDatagrams>,
    readable: Notify,
    writable: Notify,
}

#[derive(Default)]
struct ReceivedDatagrams {
    /// The length, the metadata and the reply route of each datagram in `bytes`.
    datagrams: VecDeque<(usize, Datagram<'static>, ReplyRoute)>,
    bytes: ByteQueue,
    errors: VecDeque<Error>,
    /// How many errors arrived while `errors` was full.
    unreported: usize,
}

impl Drop for ReceivedDatagrams {
    fn drop(&mut self) {
        if let Some(first) = self.errors.front() {
            let count = self.errors.len() + self.unreported;
            log::warn!(
                "a UDP socket was dropped with {count} errors that no receive took; the first: {first}"
            );
        }
    }
}

impl ReceivedDatagrams {
    fn is_full(&self) -> bool {
        self.bytes.len() >= MAX_QUEUED_BYTES || self.datagrams.len() >= MAX_QUEUED_DATAGRAMS
    }

    fn take(&mut self, buffer: &mut [u8], handle: &UdpHandle) -> io::Result<(usize, Datagram<'static>)> {
        // Errors go first, or a steady flow of datagrams would hide them.
        if let Some(error) = self.errors.pop_front() {
            return Err(into_os_error(error));
        }
        if self.unreported > 0 {
            let count = std::mem::take(&mut self.unreported);
            return Err(io::Error::other(format!(
                "{count} more errors arrived while {MAX_QUEUED_ERRORS} were queued"
            )));
        }
        let (length, datagram, route) = self.datagrams.pop_front().ok_or(ErrorKind::WouldBlock)?;
        // The sender may have written to another address since.
        handle.set_reply_route(datagram.from, route);
        let copied_len = length.min(buffer.len());
        buffer[..copied_len].copy_from_slice(&self.bytes.as_slice()[..copied_len]);
        self.bytes.consume(length);
        Ok((copied_len, datagram))
    }
}

struct RecvHandler(Arc<RecvQueue>);

impl DatagramHandler for RecvHandler {
    fn on_datagram(&mut self, socket: &Udp, datagram: Datagram<'_>) {
        let mut received = self.0.received.lock().unwrap_or_else(PoisonError::into_inner);
        let route = socket.handle().reply_route(datagram.from);
        received.datagrams.push_back((datagram.data.len(), datagram.with_data(&[]), route));
        received.bytes.append(datagram.data);
        if received.is_full() {
            socket.pause_reading();
        }
        let was_empty = received.datagrams.len() == 1;
        drop(received);
        if was_empty {
            self.0.readable.notify_waiters();
        }
    }

    fn on_error(&mut self, _: &Udp, error: Error) {
        let mut received = self.0.received.lock().unwrap_or_else(PoisonError::into_inner);
        if received.errors.len() < MAX_QUEUED_ERRORS {
            received.errors.push_back(error);
        } else {
            received.unreported += 1;
        }
        drop(received);
        self.0.readable.notify_waiters();
    }

    fn on_writable(&mut self, _: &Udp) {
        self.0.writable.notify_waiters();
    }

    fn on_close(&mut self, _: &Udp) {
        self.0.readable.notify_waiters();
        self.0.writable.notify_waiters();
    }
}

impl UdpSocket {
    /// Binds `endpoint`, or adopts a socket of the standard library, on this thread's loop.
    ///
    /// # Errors
    /// If the address is a name or cannot be bound, the loop has shut down or this thread runs none.
    pub fn bind(endpoint: impl Endpoint<Address = SocketAddr>) -> Result<Self, Error> {
        Self::bind_with(endpoint, UdpOptions::new())
    }

    /// [`bind`](Self::bind) with options.
    ///
    /// # Errors
    /// As for [`bind`](Self::bind), and if an option cannot be set.
    pub fn bind_with(
        endpoint: impl Endpoint<Address = SocketAddr>,
        options: UdpOptions,
    ) -> Result<Self, Error> {
        Self::open(|handler| local::bind_udp_with(endpoint, options, handler))
    }

    /// Makes a socket that receives only from `peer`, from a port that the kernel picks.
    ///
    /// # Errors
    /// If the address is a name or has no route, the loop has shut down or this thread runs none.
    pub fn connect(peer: impl Endpoint<Address = SocketAddr>) -> Result<Self, Error> {
        Self::connect_with(peer, UdpOptions::new())
    }

    /// [`connect`](Self::connect) with options.
    ///
    /// # Errors
    /// As for [`connect`](Self::connect), and if an option cannot be set.
    pub fn connect_with(
        peer: impl Endpoint<Address = SocketAddr>,
        options: UdpOptions,
    ) -> Result<Self, Error> {
        Self::open(|handler| local::connect_udp_with(peer, options, handler))
    }

    fn open(start: impl FnOnce(RecvHandler) -> Result<Udp, Error>) -> Result<Self, Error> {
        let (runtime, queue) = (Runtime::current()?, Arc::<RecvQueue>::default());
        let socket = start(RecvHandler(queue.clone()))?;
        let handle = socket.handle();
        let key = runtime.udp_sockets.borrow_mut().insert(socket);
        Ok(Self { handle, owner: runtime.owner.clone(), key, queue })
    }

    /// The address that it is bound to, with the port that the kernel picked for port 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.handle.local_addr()
    }

    /// The peer, if the socket is connected.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.handle.peer_addr()
    }

    /// Reads or sets any socket option, as [`Udp::with_socket`] does.
    ///
    /// # Errors
    /// If `action` fails, the socket has closed, or this is not its loop.
    pub fn with_socket<T>(&self, action: impl FnOnce(&Socket) -> io::Result<T>) -> io::Result<T> {
        self.socket()?.with_socket(action)
    }

    /// Waits for a datagram, and returns its length and its sender. What does not fit in `buffer`
    /// is lost.
    ///
    /// # Errors
    /// If the network reported a failure, such as "port unreachable" for a connected socket; the
    /// socket stays open then. Also if the loop has closed it, or this is not its loop.
    ///
    /// # Cancel safety
    /// Dropping the future loses no datagram. The next call gets it.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.recv_datagram(buffer).await.map(|datagram| (datagram.data.len(), datagram.from))
    }

    /// [`recv_from`](Self::recv_from) with all that is known of the datagram, such as its destination.
    ///
    /// # Errors
    /// As for [`recv_from`](Self::recv_from).
    ///
    /// # Cancel safety
    /// As for [`recv_from`](Self::recv_from).
    pub async fn recv_datagram<'a>(&self, buffer: &'a mut [u8]) -> io::Result<Datagram<'a>> {
        let taken = self.retry(&self.queue.readable, |socket| {
            let mut received = self.queue.received.lock().unwrap_or_else(PoisonError::into_inner);
            let taken = received.take(buffer, &self.handle);
            if received.datagrams.is_empty() {
                drop(received);
                socket.resume_reading();
            }
            taken
        });
        let (length, datagram) = taken.await?;
        Ok(datagram.with_data(&buffer[..length]))
    }

    /// [`recv_from`](Self::recv_from) without the sender.
    ///
    /// # Errors
    /// As for [`recv_from`](Self::recv_from).
    ///
    /// # Cancel safety
    /// As for [`recv_from`](Self::recv_from).
    pub async fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.recv_from(buffer).await?.0)
    }

    /// Sends `data` as one datagram. If the socket send buffer is full, it is queued, and if the
    /// [queue](UdpOptions::max_queued) is full, this waits. Further datagrams of the same length to the same
    /// peer in the same turn are queued too, so that they are sent together. A receive reports their failures.
    ///
    /// # Errors
    /// If the kernel refuses the datagram, the loop has closed the socket, or this is not its loop.
    ///
    /// # Cancel safety
    /// A future that is dropped has sent nothing.
    pub async fn send_to(&self, data: &[u8], to: SocketAddr) -> io::Result<()> {
        self.retry(&self.queue.writable, |socket| socket.send_eagerly(data, Some(to))).await
    }

    /// [`send_to`](Self::send_to) the peer that the socket is connected to.
    ///
    /// # Errors
    /// As for [`send_to`](Self::send_to), and if the socket is not connected.
    ///
    /// # Cancel safety
    /// As for [`send_to`](Self::send_to).
    pub async fn send(&self, data: &[u8]) -> io::Result<()> {
        self.retry(&self.queue.writable, |socket| socket.send_eagerly(data, None)).await
    }

    /// Marks the datagrams that are sent from now on, as [`Udp::set_ecn`] does.
    ///
    /// # Errors
    /// If this is not its loop.
    pub fn set_ecn(&self, ecn: Ecn) -> io::Result<()> {
        self.socket().map(|socket| socket.set_ecn(ecn))
    }

    /// Repeats `attempt` after each wake-up of `waiters`, until it would not block.
    async fn retry<T>(
        &self,
        waiters: &Notify,
        mut attempt: impl FnMut(&Udp) -> io::Result<T>,
    ) -> io::Result<T> {
        await_budgeted(async {
            loop {
                let outcome = attempt(&self.socket()?);
                if !would_block(&outcome) {
                    return outcome;
                }
                if !self.socket()?.is_open() {
                    return Err(shutdown_error());
                }
                // Only this thread wakes them, so nothing is missed between the attempt and the wait.
                waiters.notified().await;
            }
        })
        .await
    }

    fn socket(&self) -> io::Result<Udp> {
        let runtime = Runtime::existing().filter(|runtime| runtime.owner == self.owner);
        runtime
            .and_then(|runtime| runtime.udp_sockets.borrow().get(self.key).cloned())
            .ok_or_else(|| wrong_thread_error(&self.owner))
    }
}

/// An error from the operating system without added context, so that `raw_os_error` works.
fn into_os_error(error: Error) -> io::Error {
    let source = std::error::Error::source(&error).and_then(|source| source.downcast_ref::<io::Error>());
    source.and_then(io::Error::raw_os_error).map_or_else(|| error.into(), io::Error::from_raw_os_error)
}

fn would_block<T>(outcome: &io::Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

impl Drop for UdpSocket {
    fn drop(&mut self) {
        let key = self.key;
        self.owner.run_or_post(move || {
            let Some(runtime) = Runtime::existing() else { return };
            let socket = runtime.udp_sockets.borrow_mut().remove(key);
            socket.close();
        });
    }
}

impl fmt::Debug for UdpSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("UdpSocket").field(&self.local_addr()).finish()
    }
}
