//! The callback trait of a UDP socket.

use std::net::SocketAddr;
use std::time::SystemTime;

use super::ecn::Ecn;
use super::socket::Udp;
use crate::error::Error;

/// The logic of one UDP socket. Only [`on_datagram`](Self::on_datagram) has to be written.
///
/// ```
/// use ringloop::{Datagram, DatagramHandler, EventLoopGroup, Udp};
///
/// struct Echo;
///
/// impl DatagramHandler for Echo {
///     fn on_datagram(&mut self, socket: &Udp, datagram: Datagram<'_>) {
///         socket.send_to(datagram.data, datagram.from).ok();
///     }
/// }
///
/// let group = EventLoopGroup::new()?;
/// let server = group.bind_udp("127.0.0.1:0", || Echo)?;
/// # Ok::<(), ringloop::Error>(())
/// ```
///
/// Callbacks run on the socket's loop, one at a time, and never inside one another. One socket serves many
/// peers, so a panic is logged and loses only the datagram that caused it.
#[expect(unused_variables, reason = "the names document the arguments")]
pub trait DatagramHandler: 'static {
    /// The socket is ready. This is the first callback.
    fn on_open(&mut self, socket: &Udp) {}

    /// A datagram has arrived. It may be empty.
    fn on_datagram(&mut self, socket: &Udp, datagram: Datagram<'_>);

    /// A queued datagram could not be sent, or the network reported a failure. The socket stays open.
    ///
    /// A connected socket receives ICMP "port unreachable" here, with the kind
    /// [`ConnectionRefused`](std::io::ErrorKind::ConnectionRefused). The default logs a warning, at most once
    /// a minute, and the errors between at debug level.
    fn on_error(&mut self, socket: &Udp, error: Error) {
        socket.log_error(&error);
    }

    /// A send failed with `WouldBlock`, and the send queue is now empty.
    fn on_writable(&mut self, socket: &Udp) {}

    /// The socket has closed, or its loop is shutting down. This is the last callback, and comes
    /// exactly once.
    fn on_close(&mut self, socket: &Udp) {}
}

/// A received datagram, borrowed for the duration of a callback.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Datagram<'a> {
    /// Its bytes, up to [`max_datagram`](crate::UdpOptions::max_datagram).
    pub data: &'a [u8],
    /// The sender's address.
    pub from: SocketAddr,
    /// The address that it was sent to: one of the host's, a multicast group or a broadcast address.
    pub to: SocketAddr,
    /// Its length as it was sent.
    pub full_length: usize,
    /// The congestion mark that it arrived with.
    pub ecn: Ecn,
    /// When the kernel received it, if the socket has asked for [`timestamps`](crate::UdpOptions::timestamps).
    pub received_at: Option<SystemTime>,
}

impl Datagram<'_> {
    /// The same datagram with its bytes at `data`, such as a copy that outlives the callback.
    pub fn with_data(self, data: &[u8]) -> Datagram<'_> {
        let Self { data: _, from, to, full_length, ecn, received_at } = self;
        Datagram { data, from, to, full_length, ecn, received_at }
    }

    /// Whether it was truncated, because it was longer than
    /// [`max_datagram`](crate::UdpOptions::max_datagram).
    pub fn is_truncated(&self) -> bool {
        self.data.len() < self.full_length
    }
}
