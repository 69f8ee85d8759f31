//! Charges for payloads that the program allocated, and that several connections may hold.
//!
//! 1. Each byte is charged once, regardless of how many reservations on any loop include it.
//! 2. A thread takes locks only for its first reservation of a range, and only those of that range's shards.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use super::account::{self, MemoryReservation};
use super::ranges::RangeSet;
use crate::sync::IgnorePoison;

/// A payload of at least this length that has other owners is assumed to be cached by the application.
const MIN_BORROWED_LEN: usize = 1024 * 1024;
/// Addresses are assigned to the shards round-robin, in regions of this length.
const REGION_LEN: usize = 4 * 1024 * 1024;
const MAX_RECENT_RANGES: usize = 1024;

/// Each shard holds two sets, indexed by `is_borrowed`. The shard count is prime, since heaps are aligned to powers
/// of two.
static SHARDS: [Mutex<[RangeSet; 2]>; 61] = [const { Mutex::new([RangeSet::new(), RangeSet::new()]) }; _];

thread_local! {
    static RECENT_RANGES: RefCell<HashMap<RangeKey, Weak<ChargedRange>>> = RefCell::default();
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct RangeKey {
    addresses: Range<usize>,
    is_borrowed: bool,
}

#[derive(Debug)]
struct ChargedRange(RangeKey);

impl ChargedRange {
    fn new(key: RangeKey) -> Arc<Self> {
        let range = Self(key);
        range.update_shards(1);
        Arc::new(range)
    }

    fn update_shards(&self, change: isize) {
        let RangeKey { addresses: Range { mut start, end }, is_borrowed } = self.0;
        while start < end {
            let region = start / REGION_LEN;
            let part = start..end.min((region + 1) * REGION_LEN);
            start = part.end;
            let mut sets = SHARDS[region % SHARDS.len()].lock().unpoisoned();
            account::update_counters(
                sets[usize::from(is_borrowed)].update(part, change) as usize,
                is_borrowed,
            );
        }
    }
}

impl Drop for ChargedRange {
    fn drop(&mut self) {
        self.update_shards(-1);
    }
}

/// A charge for a payload that others may hold too, in whole or in part. It must not outlive the payload.
#[derive(Debug)]
pub struct SharedReservation(Charge);

#[derive(Debug)]
enum Charge {
    Unique(MemoryReservation),
    Range(Arc<ChargedRange>),
}

impl SharedReservation {
    /// For `bytes` that have no other owner.
    pub fn unique(bytes: usize) -> Self {
        Self(Charge::Unique(MemoryReservation::new(bytes)))
    }

    /// Counts the `addresses` that no other reservation includes.
    ///
    /// With `may_borrow`, a payload of 1 MiB or more is assumed to be retained by the application. It then counts
    /// only while the process is near its memory limit.
    pub fn new(addresses: Range<*const u8>, may_borrow: bool) -> Self {
        let addresses = addresses.start.addr()..addresses.end.addr();
        let key = RangeKey { is_borrowed: may_borrow && addresses.len() >= MIN_BORROWED_LEN, addresses };
        let recent = RECENT_RANGES.try_with(|recent| {
            let mut recent = recent.borrow_mut();
            recent.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
                if recent.len() == MAX_RECENT_RANGES {
                    recent.clear();
                }
                let range = ChargedRange::new(key.clone());
                recent.insert(key.clone(), Arc::downgrade(&range));
                range
            })
        });
        Self(Charge::Range(recent.unwrap_or_else(|_| ChargedRange::new(key))))
    }

    /// The length of the payload.
    pub fn bytes(&self) -> usize {
        match &self.0 {
            Charge::Unique(reservation) => reservation.bytes(),
            Charge::Range(range) => range.0.addresses.len(),
        }
    }

    /// Whether the payload is assumed to be retained by the application.
    pub fn is_borrowed(&self) -> bool {
        matches!(&self.0, Charge::Range(range) if range.0.is_borrowed)
    }
}
