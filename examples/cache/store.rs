//! The keys and channels, shared by the clients of all loops.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ringloop::{Broadcast, Bytes, local};

/// How often [`Store::sweep`] should run.
pub const SWEEP_PERIOD: Duration = Duration::from_millis(100);
/// Enough shards to make lock contention rare, and to keep the rehash of one table short.
const SHARD_COUNT: usize = 64;
/// Keeps a sweep to a few milliseconds when many keys expire together.
const MAX_SWEEP_PER_SHARD: usize = 128;

pub struct Store {
    shards: [Mutex<Shard>; SHARD_COUNT],
    channels: Mutex<HashMap<Vec<u8>, Broadcast>>,
}

#[derive(Default)]
pub struct Shard {
    pub entries: HashMap<Box<[u8]>, Entry>,
    /// The keys that expire, soonest first.
    deadlines: BTreeSet<(Instant, Box<[u8]>)>,
}

pub struct Entry {
    value: Bytes,
    deadline: Option<Instant>,
}

impl Default for Store {
    fn default() -> Self {
        Self { shards: std::array::from_fn(|_| Mutex::default()), channels: Mutex::default() }
    }
}

impl Store {
    pub fn get(&self, key: &[u8]) -> Option<Bytes> {
        self.lock_shard(key).entries.get(key).filter(|entry| entry.is_live()).map(|entry| entry.value.clone())
    }

    pub fn set(&self, key: &[u8], value: Bytes, deadline: Option<Instant>) {
        let mut shard = self.lock_shard(key);
        let entry = Entry { value, deadline };
        let previous = match shard.entries.get_mut(key) {
            Some(slot) => Some(std::mem::replace(slot, entry)),
            None => shard.entries.insert(key.into(), entry),
        };
        shard.remove_deadline(key, previous.as_ref());
        if let Some(deadline) = deadline {
            shard.deadlines.insert((deadline, key.into()));
            // Removing two keys per insert keeps up with any write rate, which the periodic sweep would not.
            shard.remove_expired(2);
        }
    }

    /// Returns whether the key existed and had not expired.
    pub fn remove(&self, key: &[u8]) -> bool {
        let mut shard = self.lock_shard(key);
        let removed = shard.entries.remove(key);
        shard.remove_deadline(key, removed.as_ref());
        removed.is_some_and(|entry| entry.is_live())
    }

    /// Frees keys that have expired.
    pub fn sweep(&self) {
        self.shards.iter().for_each(|shard| shard.lock().unwrap().remove_expired(MAX_SWEEP_PER_SHARD));
    }

    /// The channels that have subscribers, by name.
    pub fn lock_channels(&self) -> MutexGuard<'_, HashMap<Vec<u8>, Broadcast>> {
        self.channels.lock().unwrap()
    }

    pub fn lock_shard(&self, key: &[u8]) -> MutexGuard<'_, Shard> {
        // A weak hash is enough to select the shard, since each `HashMap` has its own collision-resistant
        // hash.
        let mix = |hash: usize, byte: &u8| hash.wrapping_mul(31).wrapping_add(usize::from(*byte));
        self.shards[key.iter().fold(0, mix) % SHARD_COUNT].lock().unwrap()
    }
}

impl Shard {
    fn remove_deadline(&mut self, key: &[u8], entry: Option<&Entry>) {
        if let Some(deadline) = entry.and_then(|entry| entry.deadline) {
            self.deadlines.remove(&(deadline, key.into()));
        }
    }

    fn remove_expired(&mut self, max_count: usize) {
        let now = local::now();
        for _ in 0..max_count {
            let is_due = self.deadlines.first().is_some_and(|(deadline, _)| *deadline <= now);
            let Some((_, key)) = is_due.then(|| self.deadlines.pop_first()).flatten() else { return };
            self.entries.remove(&key);
        }
    }
}

impl Entry {
    fn is_live(&self) -> bool {
        self.deadline.is_none_or(|deadline| local::now() < deadline)
    }
}
