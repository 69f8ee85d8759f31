//! Caches the local address that each peer sent to, for use as the source address of replies.

use std::collections::HashMap;
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;

use super::sys::LocalIp;
use crate::sync::IgnorePoison;

/// Every loop that serves the address, and every handle, shares the table.
const SHARD_COUNT: usize = 16;
/// Senders in one generation of a shard. A hash table of 2,048 slots holds this many.
const GENERATION_CAPACITY: usize = 1792;

/// The socket and the source address from which a datagram is sent.
#[derive(Clone, Copy, PartialEq)]
pub struct ReplyRoute {
    socket: u16,
    source: Option<LocalIp>,
}

impl ReplyRoute {
    pub(super) fn new(socket: usize, source: Option<LocalIp>) -> Self {
        Self { socket: socket as u16, source }
    }

    /// The index of the bound address.
    pub(super) fn socket(self) -> usize {
        self.socket.into()
    }

    /// Set where the bound address is unspecified.
    pub(super) fn source(self) -> Option<LocalIp> {
        self.source
    }
}

pub(crate) struct RouteCache {
    addresses: Vec<SocketAddr>,
    /// Empty if there is only one address to send from.
    shards: Vec<Mutex<RouteShard>>,
}

/// An IPv4 sender has one key, whether or not it is written as an IPv6 address.
type PeerKey = (IpAddr, u16);

/// When `recent` is full it replaces `older`, which evicts the least recently used senders.
#[derive(Default)]
struct RouteShard {
    recent: HashMap<PeerKey, ReplyRoute>,
    older: HashMap<PeerKey, ReplyRoute>,
}

impl RouteShard {
    fn insert(&mut self, key: PeerKey, route: ReplyRoute) {
        if self.recent.len() == GENERATION_CAPACITY {
            mem::swap(&mut self.recent, &mut self.older);
            self.recent.clear();
        }
        self.recent.insert(key, route);
    }

    fn get(&mut self, key: PeerKey) -> Option<ReplyRoute> {
        let recent = self.recent.get(&key).copied();
        recent.or_else(|| self.older.get(&key).copied().inspect(|&route| self.insert(key, route)))
    }
}

impl RouteCache {
    pub(super) fn new(addresses: Vec<SocketAddr>) -> Self {
        let has_multiple_sources = addresses.len() > 1 || addresses[0].ip().to_canonical().is_unspecified();
        let shards =
            (0..if has_multiple_sources { SHARD_COUNT } else { 0 }).map(|_| Mutex::default()).collect();
        Self { addresses, shards }
    }

    pub(super) fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    pub fn set(&self, sender: SocketAddr, route: ReplyRoute) {
        if let Some((shard, key)) = self.find_shard(sender) {
            shard.lock().unpoisoned().insert(key, route);
        }
    }

    /// For a `peer` that is not cached, selects the first address that best matches its family and loopback
    /// scope.
    pub fn get(&self, peer: Option<SocketAddr>) -> ReplyRoute {
        let Some((shard, key)) = peer.and_then(|peer| self.find_shard(peer)) else {
            return ReplyRoute::new(0, None);
        };
        let cached = shard.lock().unpoisoned().get(key);
        cached.unwrap_or_else(|| {
            let mismatch =
                |ip: IpAddr| (ip.is_ipv4() != key.0.is_ipv4(), ip.is_loopback() != key.0.is_loopback());
            let best = (0..self.addresses.len()).min_by_key(|&index| mismatch(self.addresses[index].ip()));
            ReplyRoute::new(best.unwrap_or(0), None)
        })
    }

    fn find_shard(&self, peer: SocketAddr) -> Option<(&Mutex<RouteShard>, PeerKey)> {
        let ip = peer.ip().to_canonical();
        let low_bits = match ip {
            IpAddr::V4(ip) => ip.to_bits(),
            IpAddr::V6(ip) => ip.to_bits() as u32,
        };
        // The multiplication mixes every bit into the top byte.
        let hash = (low_bits ^ u32::from(peer.port())).wrapping_mul(0x9E37_79B9) >> 24;
        Some((self.shards.get(hash as usize * SHARD_COUNT / 256)?, (ip, peer.port())))
    }
}

impl std::fmt::Debug for ReplyRoute {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ReplyRoute").field("socket", &self.socket()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recent_and_active_senders_stay_cached_in_bounded_memory() {
        let routes = RouteCache::new(vec![([0, 0, 0, 0], 53).into()]);
        let sender = |number: u32| SocketAddr::from((number.to_be_bytes(), 4000));
        let is_cached = |number| routes.get(Some(sender(number))).socket() == 1;
        for number in 0..200_000 {
            routes.set(sender(number), ReplyRoute::new(1, None));
            assert!(number % 10_000 != 0 || is_cached(0));
        }
        assert!((175_000..200_000).rev().all(is_cached) && !is_cached(1));
        for shard in &routes.shards {
            let shard = shard.lock().unwrap();
            assert!(shard.recent.capacity() + shard.older.capacity() <= 2 * GENERATION_CAPACITY);
        }
    }
}
