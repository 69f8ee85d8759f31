//! Opening UDP sockets on a group, on a loop, or on this thread's loop.

use std::net::SocketAddr;
use std::slice;
use std::sync::Arc;

use super::group::EventLoopGroup;
use super::handle::EventLoop;
use crate::error::Error;
use crate::net::Endpoint;
use crate::net::udp::{DatagramHandler, Side, Udp, UdpHandle, UdpOptions, start_here, start_on};

impl EventLoopGroup {
    /// Binds a UDP socket, or adopts a [`UdpSocket`](std::net::UdpSocket), and has the next loop serve it. `factory` makes
    /// the handler on that loop. With [`UdpOptions::reuse_port`], every loop has a socket.
    ///
    /// A host name binds all its addresses, for one handler. It is resolved by this call, which blocks
    /// for that, and is refused on a loop's thread.
    ///
    /// # Errors
    /// If the address is malformed or cannot be bound, or the group has shut down.
    pub fn bind_udp<H: DatagramHandler>(
        &self,
        endpoint: impl Endpoint<Address = SocketAddr>,
        factory: impl Fn() -> H + Send + Sync + 'static,
    ) -> Result<UdpHandle, Error> {
        self.bind_udp_with(endpoint, UdpOptions::new(), factory)
    }

    /// [`bind_udp`](Self::bind_udp) with options.
    ///
    /// # Errors
    /// As for [`bind_udp`](Self::bind_udp), and if an option cannot be set.
    pub fn bind_udp_with<H: DatagramHandler>(
        &self,
        endpoint: impl Endpoint<Address = SocketAddr>,
        options: UdpOptions,
        factory: impl Fn() -> H + Send + Sync + 'static,
    ) -> Result<UdpHandle, Error> {
        let loops = if options.has_socket_per_loop() { self.loops() } else { slice::from_ref(self.next()) };
        let loops: Vec<_> = loops.iter().map(|event_loop| event_loop.remote().clone()).collect();
        let factories = std::iter::repeat(Arc::new(factory)).map(|factory| move || factory());
        start_on(&loops, Side::Local, endpoint, &options, factories)
    }
}

impl EventLoop {
    /// [`EventLoopGroup::bind_udp`] on this loop.
    ///
    /// # Errors
    /// If the address is malformed or cannot be bound, or the loop has shut down.
    pub fn bind_udp<H: DatagramHandler>(
        &self,
        endpoint: impl Endpoint<Address = SocketAddr>,
        factory: impl FnOnce() -> H + Send + 'static,
    ) -> Result<UdpHandle, Error> {
        self.bind_udp_with(endpoint, UdpOptions::new(), factory)
    }

    /// [`bind_udp`](Self::bind_udp) with options.
    ///
    /// # Errors
    /// As for [`bind_udp`](Self::bind_udp), and if an option cannot be set.
    pub fn bind_udp_with<H: DatagramHandler>(
        &self,
        endpoint: impl Endpoint<Address = SocketAddr>,
        options: UdpOptions,
        factory: impl FnOnce() -> H + Send + 'static,
    ) -> Result<UdpHandle, Error> {
        start_on(slice::from_ref(self.remote()), Side::Local, endpoint, &options, [factory])
    }

    /// Creates a UDP socket that is connected to `peer`, on an ephemeral port. A name is resolved as for
    /// [`bind_udp`](Self::bind_udp), and its first address with a route is used.
    ///
    /// # Errors
    /// If the address is malformed or has no route, or the loop has shut down.
    pub fn connect_udp(
        &self,
        peer: impl Endpoint<Address = SocketAddr>,
        handler: impl DatagramHandler + Send,
    ) -> Result<UdpHandle, Error> {
        self.connect_udp_with(peer, UdpOptions::new(), handler)
    }

    /// [`connect_udp`](Self::connect_udp) with options.
    ///
    /// # Errors
    /// As for [`connect_udp`](Self::connect_udp), and if an option cannot be set.
    pub fn connect_udp_with(
        &self,
        peer: impl Endpoint<Address = SocketAddr>,
        options: UdpOptions,
        handler: impl DatagramHandler + Send,
    ) -> Result<UdpHandle, Error> {
        start_on(slice::from_ref(self.remote()), Side::Peer, peer, &options, [|| handler])
    }
}

/// Binds a UDP socket on this thread's loop, as [`EventLoop::bind_udp`] does.
///
/// # Errors
/// If the address is a name or cannot be bound, the loop has shut down or this thread runs no loop.
pub fn bind_udp(
    endpoint: impl Endpoint<Address = SocketAddr>,
    handler: impl DatagramHandler,
) -> Result<Udp, Error> {
    bind_udp_with(endpoint, UdpOptions::new(), handler)
}

/// [`bind_udp`] with options.
///
/// # Errors
/// As for [`bind_udp`], and if an option cannot be set.
pub fn bind_udp_with(
    endpoint: impl Endpoint<Address = SocketAddr>,
    options: UdpOptions,
    handler: impl DatagramHandler,
) -> Result<Udp, Error> {
    start_here(Side::Local, endpoint, &options, handler)
}

/// Connects a UDP socket on this thread's loop, as [`EventLoop::connect_udp`] does.
///
/// # Errors
/// If the address is a name or has no route, the loop has shut down or this thread runs no loop.
pub fn connect_udp(
    peer: impl Endpoint<Address = SocketAddr>,
    handler: impl DatagramHandler,
) -> Result<Udp, Error> {
    connect_udp_with(peer, UdpOptions::new(), handler)
}

/// [`connect_udp`] with options.
///
/// # Errors
/// As for [`connect_udp`], and if an option cannot be set.
pub fn connect_udp_with(
    peer: impl Endpoint<Address = SocketAddr>,
    options: UdpOptions,
    handler: impl DatagramHandler,
) -> Result<Udp, Error> {
    start_here(Side::Peer, peer, &options, handler)
}
