//! The settings of a UDP socket, and their defaults.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::{fmt, io};

use socket2::Socket;

use super::sys;
use crate::stream::SocketHook;

/// No UDP datagram is longer than this, since its header has 16 bits for the length.
pub(super) const MAX_DATAGRAM_LEN: usize = u16::MAX as usize;

/// Settings for a UDP socket.
///
/// ```
/// use std::net::Ipv4Addr;
/// use ringloop::UdpOptions;
///
/// let options = UdpOptions::new()
///     .join_multicast_v4(Ipv4Addr::new(239, 1, 2, 3), Ipv4Addr::UNSPECIFIED)
///     .configure_socket(|socket| socket.set_recv_buffer_size(8 << 20));
/// ```
#[derive(Clone)]
#[must_use]
pub struct UdpOptions {
    pub(super) max_datagram: usize,
    pub(super) max_queued: usize,
    pub(super) offload: bool,
    timestamps: bool,
    reuse_port: bool,
    memberships: Vec<Membership>,
    socket_hook: Option<Arc<SocketHook>>,
}

/// A multicast group, and the interface to join it on.
#[derive(Clone, Copy, Debug)]
enum Membership {
    V4(Ipv4Addr, Ipv4Addr),
    V6(Ipv6Addr, u32),
}

impl Default for UdpOptions {
    fn default() -> Self {
        Self {
            max_datagram: MAX_DATAGRAM_LEN,
            max_queued: 1024 * 1024,
            offload: true,
            timestamps: false,
            reuse_port: false,
            memberships: Vec::new(),
            socket_hook: None,
        }
    }
}

impl UdpOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Truncates received datagrams to `bytes`, and [reports it](crate::Datagram::is_truncated). By default
    /// every datagram arrives whole.
    pub fn max_datagram(self, bytes: usize) -> Self {
        Self { max_datagram: bytes.min(MAX_DATAGRAM_LEN), ..self }
    }

    /// Limits the send queue to `bytes`, beyond which sends fail with `WouldBlock`. Each datagram counts 64
    /// bytes more than its length, and an empty queue accepts a datagram of any length. The default is 1 MiB.
    pub fn max_queued(self, bytes: usize) -> Self {
        Self { max_queued: bytes, ..self }
    }

    /// Lets consecutive datagrams to one peer pass through the kernel as one, using GSO to send and GRO to
    /// receive. Peers and handlers still see separate datagrams. It is on by default; turn it off for a
    /// faulty network driver, or to see each datagram in a packet capture.
    pub fn offload(self, offload: bool) -> Self {
        Self { offload, ..self }
    }

    /// Makes the kernel record [when each datagram arrived](crate::Datagram::received_at). This disables GRO,
    /// which would give several datagrams one timestamp.
    pub fn timestamps(self, timestamps: bool) -> Self {
        Self { timestamps, ..self }
    }

    /// Sets `SO_REUSEPORT`. Each loop of a group then has its own socket and handler, and the kernel spreads
    /// the senders over them. A broadcast or a multicast is delivered once, to the first loop whose socket is
    /// open. A socket that joins a multicast group through these options is not replicated.
    pub fn reuse_port(self, reuse: bool) -> Self {
        Self { reuse_port: reuse, ..self }
    }

    /// Joins `group` on the interface that has the address `interface`, or with
    /// [`Ipv4Addr::UNSPECIFIED`] on the one that the routing table picks.
    ///
    /// Bind to the group's address or the unspecified one. The port can be shared with other receivers, and
    /// the socket receives only the groups that it has joined itself.
    pub fn join_multicast_v4(mut self, group: Ipv4Addr, interface: Ipv4Addr) -> Self {
        self.memberships.push(Membership::V4(group, interface));
        self
    }

    /// [`join_multicast_v4`](Self::join_multicast_v4) for IPv6, where `interface` is an index, or 0.
    pub fn join_multicast_v6(mut self, group: Ipv6Addr, interface: u32) -> Self {
        self.memberships.push(Membership::V6(group, interface));
        self
    }

    /// Sets any other socket option, just before the socket is bound or connected.
    pub fn configure_socket(self, hook: impl Fn(&Socket) -> io::Result<()> + Send + Sync + 'static) -> Self {
        Self { socket_hook: Some(Arc::new(hook)), ..self }
    }

    pub(crate) fn has_socket_per_loop(&self) -> bool {
        self.reuse_port && self.memberships.is_empty()
    }

    /// Not called for an adopted socket, which may later pass to a program that cannot split GRO messages.
    pub(super) fn request_gro(&self, socket: &Socket) {
        if self.offload && !self.timestamps {
            // If this fails, the kernel delivers one datagram per message.
            let _ = sys::enable(socket.as_fd(), sys::GRO);
        }
    }

    /// Sets the options on `socket`. It runs user code, in `socket_hook`.
    pub(super) fn apply(&self, socket: &Socket) -> io::Result<()> {
        if self.reuse_port {
            socket.set_reuse_port(true)?;
        }
        if self.timestamps {
            sys::enable(socket.as_fd(), sys::TIMESTAMP)?;
        }
        self.memberships.iter().try_for_each(|membership| membership.join(socket))?;
        self.socket_hook.as_ref().map_or(Ok(()), |hook| hook(socket))
    }
}

impl Membership {
    fn join(self, socket: &Socket) -> io::Result<()> {
        socket.set_reuse_address(true)?;
        let (joined, group, interface): (_, &dyn fmt::Display, &dyn fmt::Display) = match &self {
            Self::V4(group, interface) => (
                socket.join_multicast_v4(group, interface).and(socket.set_multicast_all_v4(false)),
                group,
                interface,
            ),
            Self::V6(group, interface) => (
                socket.join_multicast_v6(group, *interface).and(socket.set_multicast_all_v6(false)),
                group,
                interface,
            ),
        };
        joined.map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("joining multicast group {group} on interface {interface}: {error}"),
            )
        })
    }
}

impl fmt::Debug for UdpOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UdpOptions")
            .field("max_datagram", &self.max_datagram)
            .field("max_queued", &self.max_queued)
            .field("offload", &self.offload)
            .field("timestamps", &self.timestamps)
            .field("reuse_port", &self.reuse_port)
            .field("memberships", &self.memberships)
            .finish_non_exhaustive()
    }
}
