//! A thread-safe wrapper of one kernel UDP socket.
//!
//! The kernel reports an ICMP error by failing the socket's next call, whatever its destination, and discards
//! the error if that call is in the middle of a batch. So a failed send is retried, and ICMP errors are read
//! from the error queue instead.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::io::Errno;
use socket2::Socket;

use super::sys::{self, MessageArray, RecvMeta, Transmit};
use crate::error::Error;

/// After this many failed attempts, the error is attributed to the datagram itself.
const MAX_SEND_ATTEMPTS: usize = 3;
/// `ECONNREFUSED` comes from an earlier datagram, unless a packet filter returns it.
const MAX_SEND_ATTEMPTS_WHEN_REFUSED: usize = 64;
/// The maximum `recvmmsg` calls per `read_error_queue`. The socket is reported ready again if more remain.
const MAX_ERROR_BATCHES: usize = 8;

pub(super) struct RawSocket {
    socket: Socket,
    has_gso: bool,
    /// A call has failed or sent a partial batch since the error queue was last read.
    may_have_errors: AtomicBool,
}

impl RawSocket {
    /// `socket` is bound or connected.
    pub fn new(socket: Socket, offload: bool) -> io::Result<Self> {
        if let Some(local) = socket.local_addr()?.as_socket() {
            let enable = |v4, v6| sys::enable_ip(socket.as_fd(), local.is_ipv6(), v4, v6);
            enable(sys::V4_ECN, sys::V6_ECN)?;
            if socket.peer_addr().is_ok() {
                enable(sys::V4_ERRORS, sys::V6_ERRORS)?;
            } else if local.ip().to_canonical().is_unspecified() {
                enable(sys::V4_DESTINATION, sys::V6_DESTINATION)?;
            }
        }
        // A kernel without GSO would send the whole as one datagram. A segment length that the program has
        // set applies to each of its sends, so those cannot be merged either.
        let has_gso = offload && sys::get_option(socket.as_fd(), sys::GSO).is_ok_and(|segment| segment == 0);
        Ok(Self { socket, has_gso, may_have_errors: AtomicBool::new(false) })
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub fn has_gso(&self) -> bool {
        self.has_gso
    }

    /// Returns how many of `messages` were sent. An error applies to the first, which was not sent.
    pub fn send(&self, messages: &[Transmit<'_>]) -> io::Result<usize> {
        let sent = self.send_with_retries(messages);
        match (sent.as_ref().map_err(Errno::from_io_error), messages[0]) {
            // The source address is no longer assigned to this host, so let the kernel select one.
            (Err(Some(Errno::INVAL | Errno::NETUNREACH | Errno::NODEV)), first)
                if first.from.is_some() && first.segment.is_none() =>
            {
                self.send_with_retries(&[Transmit { from: None, ..first }])
            }
            _ => sent,
        }
    }

    fn send_with_retries(&self, messages: &[Transmit<'_>]) -> io::Result<usize> {
        let mut attempts = 0;
        loop {
            let sent = sys::send_messages(self.socket.as_fd(), messages);
            if !sent.as_ref().is_ok_and(|&count| count == messages.len()) {
                self.may_have_errors.store(true, Relaxed);
            }
            attempts += 1;
            let limit = match sent.as_ref().map_err(io::Error::kind) {
                Ok(_) | Err(ErrorKind::WouldBlock) => 1,
                Err(ErrorKind::ConnectionRefused) => MAX_SEND_ATTEMPTS_WHEN_REFUSED,
                Err(_) => MAX_SEND_ATTEMPTS,
            };
            if attempts >= limit {
                return sent;
            }
        }
    }

    /// Receives one message into each buffer. Returns `None` after an error, which it reports.
    pub fn receive<'a>(
        &self,
        buffers: impl Iterator<Item = &'a mut [u8]>,
        report: impl Fn(Error),
    ) -> Option<MessageArray<RecvMeta>> {
        match sys::receive_messages(self.socket.as_fd(), buffers, 0) {
            Ok(metas) => Some(metas),
            // Readiness with no datagram means that the error queue is not empty.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.read_error_queue(report);
                Some(MessageArray::new())
            }
            Err(error) => {
                // With a full receive buffer, the kernel does not add the error to the error queue.
                if !self.read_error_queue(&report) {
                    report(Error::io("reach the peer", error));
                }
                None
            }
        }
    }

    /// Reports queued ICMP errors if `may_have_errors` is set.
    pub fn check_errors(&self, report: impl Fn(Error)) {
        if self.may_have_errors.load(Relaxed) {
            self.read_error_queue(report);
        }
    }

    /// Reports the ICMP errors in the error queue, and returns whether there were any. Other entries
    /// are dropped, or they would keep the socket ready.
    pub fn read_error_queue(&self, report: impl Fn(Error)) -> bool {
        self.may_have_errors.store(false, Relaxed);
        let mut has_reported = false;
        for _ in 0..MAX_ERROR_BATCHES {
            let buffers = std::iter::repeat_with(Default::default);
            let entries =
                sys::receive_messages(self.socket.as_fd(), buffers, libc::MSG_ERRQUEUE).unwrap_or_default();
            for entry in &entries {
                if let (Some(errno), Some(peer)) = (entry.icmp_error, entry.peer) {
                    report(Error::io(format_args!("reach {peer}"), io::Error::from_raw_os_error(errno)));
                    has_reported = true;
                }
            }
            if !entries.is_full() {
                break;
            }
        }
        has_reported
    }
}
