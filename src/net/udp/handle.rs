//! The thread-safe handle of a UDP socket.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::{fmt, io};

use super::ecn::Ecn;
use super::raw::RawSocket;
use super::routes::{ReplyRoute, RouteCache};
use super::sys::Transmit;
use crate::task::{Remote, Scheduler, State, run_on_each};

/// A handle to a UDP socket for any thread. Clones are cheap, and dropping them does not close the socket.
#[derive(Clone)]
pub struct UdpHandle(Arc<UdpShared>);

struct UdpShared {
    peer: Option<SocketAddr>,
    routes: RouteCache,
    /// One, or with `SO_REUSEPORT` all of a group.
    loops: Vec<Arc<Remote>>,
    /// Each loop's sockets. Weak, so that closing frees the port even if handles remain.
    sockets: Vec<Weak<[RawSocket]>>,
    /// Checked at start-up, for a socket that was closed before its loop registered it.
    is_closed: AtomicBool,
}

/// The close callback of each UDP socket of a loop, by [`UdpHandle::key`].
#[derive(Default)]
pub(super) struct CloseCallbacks(pub RefCell<HashMap<usize, Box<dyn Fn()>>>);

impl UdpHandle {
    pub(super) fn new(
        sockets: &[Arc<[RawSocket]>],
        loops: &[Arc<Remote>],
        addresses: Vec<SocketAddr>,
        peer: Option<SocketAddr>,
    ) -> Self {
        Self(Arc::new(UdpShared {
            peer,
            routes: RouteCache::new(addresses),
            loops: loops[..sockets.len()].to_vec(),
            sockets: sockets.iter().map(Arc::downgrade).collect(),
            is_closed: AtomicBool::new(false),
        }))
    }

    pub(super) fn key(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.0.is_closed.load(SeqCst)
    }

    /// The kernel copies a broadcast or a multicast to each loop's socket, and the first that is open delivers
    /// it. No loop takes that over during its shutdown, when its copies may have been delivered already.
    pub(super) fn delivers_broadcasts(&self, loop_index: usize) -> bool {
        let is_first_open = self.0.sockets[..loop_index].iter().all(|sockets| sockets.strong_count() == 0);
        loop_index == 0 || (is_first_open && self.0.loops[loop_index].state() < State::ShuttingDown)
    }

    /// The local address from which a reply to `peer` would be sent now. A handler that queues datagrams
    /// keeps this with each, since the peer may send to another address meanwhile.
    pub fn reply_route(&self, peer: SocketAddr) -> ReplyRoute {
        self.0.routes.get(Some(peer))
    }

    /// Restores a `route` that [`reply_route`](Self::reply_route) returned. A route from another socket may
    /// be ignored.
    pub fn set_reply_route(&self, peer: SocketAddr, route: ReplyRoute) {
        if route.socket() < self.0.routes.addresses().len() {
            self.0.routes.set(peer, route);
        }
    }

    #[inline]
    pub(super) fn routes(&self) -> &RouteCache {
        &self.0.routes
    }

    /// The address that it is bound to, with the port that the kernel picked for port 0. If a name resolved
    /// to several addresses, this is the first.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.routes.addresses()[0]
    }

    /// The peer, if the socket is connected.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.0.peer
    }

    /// Sends one datagram directly from the calling thread. It never blocks, and does not pass through the
    /// loop's queue. The source address is the one that `to` last sent to.
    ///
    /// # Errors
    /// [`WouldBlock`](io::ErrorKind::WouldBlock) if the socket send buffer is full,
    /// [`BrokenPipe`](io::ErrorKind::BrokenPipe) if the socket has closed, or what the kernel reports. The
    /// datagram has not been sent then.
    pub fn send_to(&self, data: &[u8], to: SocketAddr) -> io::Result<()> {
        self.send_now(data, Some(to), None)
    }

    /// [`send_to`](Self::send_to) the peer that the socket is connected to.
    ///
    /// # Errors
    /// As for [`send_to`](Self::send_to), and if the socket is not connected.
    pub fn send(&self, data: &[u8]) -> io::Result<()> {
        self.send_now(data, None, None)
    }

    pub(super) fn send_now(&self, data: &[u8], to: Option<SocketAddr>, ecn: Option<Ecn>) -> io::Result<()> {
        let sockets = self.0.sockets.iter().find_map(Weak::upgrade).ok_or(io::ErrorKind::BrokenPipe)?;
        let route = self.0.routes.get(to);
        sockets[route.socket()]
            .send(&[Transmit { data, to, from: route.source(), ecn, segment: None }])
            .map(drop)
    }

    /// [`Udp::close`](crate::Udp::close), on every loop that serves the address.
    ///
    /// On a thread with no loop, it blocks until they have done so. The address is then free, unless a full
    /// socket send buffer delays the flush. On a loop's thread, that holds only for a socket that this loop
    /// has begun to serve.
    pub fn close(&self) {
        self.0.is_closed.store(true, SeqCst);
        let handle = self.clone();
        run_on_each(&self.0.loops, move || {
            if let Some(close) = Scheduler::in_task().state::<CloseCallbacks>().0.borrow().get(&handle.key())
            {
                close();
            }
        });
        // A close queues the task that calls `on_close`. This no-op runs after that task.
        run_on_each(&self.0.loops, || ());
    }
}

impl fmt::Debug for UdpHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("UdpHandle").field(&self.local_addr()).finish()
    }
}
