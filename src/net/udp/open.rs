//! Binds, connects or adopts UDP sockets, and registers them with loops.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::{io, slice};

use socket2::{SockAddr, Socket, Type};

use super::driver::{OpenedSocket, UdpDriver};
use super::handle::UdpHandle;
use super::handler::DatagramHandler;
use super::options::UdpOptions;
use super::raw::RawSocket;
use super::socket::Udp;
use super::sys;
use crate::error::{Error, ErrorKind};
use crate::net::bind::{self, bind_all};
use crate::net::endpoint::sealed::FromSockAddr;
use crate::net::endpoint::{Endpoint, Target};
use crate::net::reactor::Reactor;
use crate::task::{Refusal, Remote, State, check_may_block};

/// Whether an endpoint is the address to bind or to connect to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Local,
    Peer,
}

/// Creates sockets for the first of `loops`, or for each if `options.has_socket_per_loop()`.
fn open_sockets(
    side: Side,
    target: Target,
    options: &UdpOptions,
    loops: &[Arc<Remote>],
) -> Result<Vec<OpenedSocket>, Error> {
    let action = format!("{} {target} for UDP", if side == Side::Local { "bind" } else { "connect to" });
    if matches!(target, Target::Name { .. }) && check_may_block().is_err() {
        let advice = "resolving a name would block this loop; resolve it with spawn_blocking first";
        return Err(Error::new(ErrorKind::WrongThread, format_args!("cannot {action}: {advice}")));
    }
    let to_error = |error| Error::io(&action, error);
    let sockets = make_sockets(side, target, options, loops.len()).map_err(to_error)?;
    let addresses = sockets[0].iter().map(|raw| SocketAddr::from_sock_addr(&raw.socket().local_addr()?));
    let addresses = addresses.collect::<Result<_, _>>().map_err(to_error)?;
    let peer = sockets[0][0].socket().peer_addr().ok().and_then(|peer| peer.as_socket());
    let handle = UdpHandle::new(&sockets, loops, addresses, peer);
    let &UdpOptions { max_datagram, max_queued, .. } = options;
    Ok(sockets
        .into_iter()
        .enumerate()
        .map(|(loop_index, sockets)| OpenedSocket {
            sockets,
            loop_index,
            handle: handle.clone(),
            max_datagram,
            max_queued,
        })
        .collect())
}

/// Returns each loop's sockets, one for each address.
fn make_sockets(
    side: Side,
    target: Target,
    options: &UdpOptions,
    loops: usize,
) -> io::Result<Vec<Arc<[RawSocket]>>> {
    if let Target::Existing(socket) = target {
        return Ok(vec![[RawSocket::new(adopt(socket, options)?, options.offload)?].into()]);
    }
    let create_socket = |address: &SockAddr| {
        let socket = Socket::new(address.domain(), Type::DGRAM.nonblocking(), None)?;
        options.request_gro(&socket);
        if loops > 1 {
            // Each loop's socket receives every broadcast, which only its destination identifies.
            sys::enable_ip(socket.as_fd(), address.is_ipv6(), sys::V4_DESTINATION, sys::V6_DESTINATION)?;
        }
        options.apply(&socket)?;
        if side == Side::Local { socket.bind(address) } else { socket.connect(address) }?;
        Ok(socket)
    };
    let (target, copies) = match side {
        Side::Local => (target, if options.has_socket_per_loop() { loops } else { 1 }),
        // Convert a name to `Target::Ip`, so that `bind_all` stops at the first address that connects.
        Side::Peer => (Target::Ip(target.resolve()?.iter().filter_map(SockAddr::as_socket).collect()), 1),
    };
    let mut by_address = bind_all(&target, copies, create_socket)?;
    (0..copies)
        .map(|_| {
            by_address.iter_mut().map(|copies| RawSocket::new(copies.remove(0), options.offload)).collect()
        })
        .collect()
}

fn adopt(socket: Socket, options: &UdpOptions) -> io::Result<Socket> {
    bind::adopt(&socket, Type::DGRAM)?;
    options.apply(&socket)?;
    // The first send would bind it in the same way, but too late for `local_addr` to know the port.
    if let Some(unbound) = socket.local_addr()?.as_socket().filter(|address| address.port() == 0) {
        let any: IpAddr =
            if unbound.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        socket.bind(&SocketAddr::new(any, 0).into())?;
    }
    Ok(socket)
}

/// Each socket takes one of `factories`, which creates its handler on its loop.
pub(crate) fn start_on<H: DatagramHandler, F: FnOnce() -> H + Send + 'static>(
    loops: &[Arc<Remote>],
    side: Side,
    endpoint: impl Endpoint,
    options: &UdpOptions,
    factories: impl IntoIterator<Item = F>,
) -> Result<UdpHandle, Error> {
    loops[0].check_process()?;
    // A request that is served during a drain may need a socket.
    if loops[0].state() >= State::Shutdown {
        return Err(Refusal::ShutDown.into());
    }
    let sockets = open_sockets(side, endpoint.into_target()?, options, loops)?;
    let handle = sockets[0].handle.clone();
    for ((opened, owner), factory) in sockets.into_iter().zip(loops).zip(factories) {
        let start = move || {
            let address = opened.handle.local_addr();
            if let Err(error) = UdpDriver::start(opened, factory()) {
                log::error!("the UDP socket on {address} has closed: {error}");
            }
        };
        owner.post(start).inspect_err(|_| handle.close())?;
    }
    Ok(handle)
}

pub(crate) fn start_here(
    side: Side,
    endpoint: impl Endpoint,
    options: &UdpOptions,
    handler: impl DatagramHandler,
) -> Result<Udp, Error> {
    let scheduler = Reactor::try_current()?.scheduler.clone();
    scheduler.check_open()?;
    UdpDriver::start(
        open_sockets(side, endpoint.into_target()?, options, slice::from_ref(&scheduler.remote))?.remove(0),
        handler,
    )
}
