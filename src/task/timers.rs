//! A timer queue, ordered by deadline and then by first insertion.
//!
//! 1. Most timeouts are cancelled long before they are due. So a timer whose deadline is past `horizon` only
//!    sets a bit in `distant`, with O(1) insertion and removal. All of them move to the heap when
//!    `distant_from` is reached.
//! 2. Removing a timer from the heap leaves a stale key. Stale keys are purged when they outnumber the live
//!    ones, so removal is amortised O(1).

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::iter;
use std::num::NonZeroU64;
use std::time::Duration;

use super::slots::PagedSlab;
use crate::clock::Time;
use crate::trim::Peak;

/// A deadline within this interval of the current time is inserted directly into the heap.
const HEAP_HORIZON: Duration = Duration::from_millis(250);

/// The tie-breaker for equal deadlines, unique within a queue. Its low bit is the `TimerKind`, so that a
/// `TimerId` fits in two registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank(NonZeroU64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TimerId {
    pub(super) rank: Rank,
    slot: usize,
}

/// Which of a loop's two queues a timer is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TimerKind {
    /// When it is due, it joins the task queue.
    User,
    /// An internal timeout. Thousands can be due at once, so they are interleaved with socket events instead.
    Timeout,
}

impl TimerId {
    #[inline]
    pub(super) fn kind(self) -> TimerKind {
        if self.rank.0.get() & 1 == TimerKind::User as u64 { TimerKind::User } else { TimerKind::Timeout }
    }
}

struct TimerEntry<T> {
    rank: Rank,
    deadline: Time,
    value: T,
}

/// A bit for each slot.
#[derive(Default)]
struct SlotSet {
    words: Vec<u64>,
    len: usize,
}

impl SlotSet {
    #[inline]
    fn insert(&mut self, slot: usize) {
        if slot / 64 >= self.words.len() {
            self.words.resize(slot / 64 + 1, 0);
        }
        self.words[slot / 64] |= 1 << (slot % 64);
        self.len += 1;
    }

    #[inline]
    fn remove(&mut self, slot: usize) -> bool {
        let bit = 1 << (slot % 64);
        let Some(word) = self.words.get_mut(slot / 64).filter(|word| **word & bit != 0) else { return false };
        *word ^= bit;
        self.len -= 1;
        true
    }

    fn drain(&mut self) -> impl Iterator<Item = usize> {
        self.len = 0;
        self.words.drain(..).enumerate().flat_map(|(index, mut word)| {
            iter::from_fn(move || {
                let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
                word &= word - 1;
                Some(index * 64 + bit)
            })
        })
    }

    /// Shrinks the capacity to `slots`, which must exceed every member.
    fn shrink_to(&mut self, slots: usize) {
        self.words.truncate(slots.div_ceil(64));
        self.words.shrink_to_fit();
    }
}

pub(super) struct TimerQueue<T> {
    heap: BinaryHeap<Reverse<(Time, TimerId)>>,
    distant: SlotSet,
    /// No distant deadline is earlier than this.
    distant_from: Time,
    /// A new deadline past this is distant.
    horizon: Time,
    values: PagedSlab<TimerEntry<T>>,
    next_rank: NonZeroU64,
    /// Set by `pin_first`. It is ordered before every key in `heap`.
    pinned: Option<(Time, TimerId)>,
    peak: Peak,
}

#[inline]
fn is_live<T>(values: &PagedSlab<TimerEntry<T>>, id: TimerId) -> bool {
    values.get(id.slot).is_some_and(|entry| entry.rank == id.rank)
}

impl<T> TimerQueue<T> {
    pub fn new(kind: TimerKind) -> Self {
        Self {
            heap: BinaryHeap::new(),
            distant: SlotSet::default(),
            distant_from: Time::NEVER,
            horizon: Time::NEVER,
            values: PagedSlab::new(),
            next_rank: NonZeroU64::MIN.saturating_add(1 + kind as u64),
            pinned: None,
            peak: Peak::default(),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// A timer that is reinserted passes its previous `rank`.
    #[inline(always)]
    pub fn insert(&mut self, deadline: Time, rank: Option<Rank>, make: impl FnOnce() -> T) -> TimerId {
        self.next_rank = self.next_rank.saturating_add(2);
        let rank = rank.unwrap_or(Rank(self.next_rank));
        let slot = self.values.insert(|| TimerEntry { rank, deadline, value: make() });
        self.peak.record(self.values.len());
        let id = TimerId { rank, slot };
        if deadline > self.horizon {
            self.distant.insert(slot);
            self.distant_from = self.distant_from.min(deadline);
        } else {
            self.heap.push(Reverse((deadline, id)));
        }
        id
    }

    #[inline(always)]
    pub fn remove(&mut self, id: TimerId) -> Option<T> {
        if !is_live(&self.values, id) {
            return None;
        }
        if self.distant.remove(id.slot) {
            if self.distant.len == 0 {
                self.distant_from = Time::NEVER;
            }
        } else if self.heap.len() > 2 * (self.values.len() - 1 - self.distant.len) + 64 {
            self.purge_stale_keys(id);
        }
        Some(self.values.remove(id.slot)?.value)
    }

    #[cold]
    fn purge_stale_keys(&mut self, removed_id: TimerId) {
        self.heap.retain(|&Reverse((_, id))| id != removed_id && is_live(&self.values, id));
    }

    /// Makes [`Self::first`] account for every deadline up to `now`.
    #[inline]
    pub fn advance(&mut self, now: Time) {
        self.horizon = now + HEAP_HORIZON;
        if self.distant_from <= now {
            self.distant_from = Time::NEVER;
            self.heap.extend(self.distant.drain().map(|slot| {
                let TimerEntry { rank, deadline, .. } =
                    *self.values.get(slot).expect("a slot in `distant` is occupied");
                Reverse((deadline, TimerId { rank, slot }))
            }));
        }
    }

    /// A lower bound on the next deadline. It is early if the timer that set `distant_from` was removed.
    #[inline]
    pub fn next_deadline(&mut self) -> Time {
        self.first().map_or(Time::NEVER, |(deadline, _)| deadline).min(self.distant_from)
    }

    #[inline]
    pub fn first(&mut self) -> Option<(Time, TimerId)> {
        self.pinned.take_if(|(_, id)| !is_live(&self.values, *id));
        if self.pinned.is_some() {
            return self.pinned;
        }
        while let Some(&Reverse((deadline, id))) = self.heap.peek() {
            if is_live(&self.values, id) {
                return Some((deadline, id));
            }
            self.heap.pop();
        }
        None
    }

    /// Keeps the first timer first, even if an earlier deadline is inserted. It must not be reinserted with
    /// the same rank, since its key stays in the heap.
    pub fn pin_first(&mut self) {
        self.pinned = self.first();
    }

    #[inline]
    pub fn get_mut(&mut self, id: TimerId) -> Option<&mut T> {
        self.values.get_mut(id.slot).filter(|entry| entry.rank == id.rank).map(|entry| &mut entry.value)
    }

    pub fn pop(&mut self) -> Option<T> {
        let (_, id) = self.first()?;
        if self.pinned.take().is_none() {
            self.heap.pop();
        }
        self.remove(id)
    }

    fn capacity_in_bytes(&self) -> usize {
        self.heap.capacity() * size_of::<(Time, TimerId)>() + self.values.capacity_in_bytes()
    }

    /// Returns the bytes freed.
    pub fn trim(&mut self) -> usize {
        let before = self.capacity_in_bytes();
        if self.peak.end_period(self.len(), before).is_some() {
            self.heap.shrink_to_fit();
            self.values.shrink();
            self.distant.shrink_to(self.values.end());
        }
        before - self.capacity_in_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn time_at(seconds: u64) -> Time {
        Time::ZERO + Duration::from_secs(seconds)
    }

    #[test]
    fn timers_pop_by_deadline_then_by_first_insertion() {
        let mut timers = TimerQueue::new(TimerKind::User);
        let repeating = timers.insert(time_at(1), None, || "repeating");
        timers.insert(time_at(3), None, || "last");
        timers.insert(time_at(2), None, || "second");
        assert_eq!(timers.pop(), Some("repeating"));
        timers.insert(time_at(2), Some(repeating.rank), || "repeating");
        assert_eq!(iter::from_fn(|| timers.pop()).collect::<Vec<_>>(), ["repeating", "second", "last"]);
    }

    #[test]
    fn near_and_distant_timers_match_a_sorted_set_model() {
        let mut timers = TimerQueue::new(TimerKind::User);
        let mut model = std::collections::BTreeSet::new();
        let mut random = fastrand::Rng::with_seed(1);
        let mut now = Time::ZERO;
        for step in 0..20_000 {
            let deadline = now + Duration::from_millis(random.u64(..20) * 50);
            model.insert((deadline, timers.insert(deadline, None, || step), step));
            if let Some(&removed) = model.iter().nth(random.usize(..3 * model.len())) {
                assert_eq!(timers.remove(removed.1), model.take(&removed).map(|(.., step)| step));
            }
            now = now + Duration::from_millis(random.u64(..3) * 10);
            timers.advance(now);
            while model.first().is_some_and(|&(deadline, ..)| deadline <= now) {
                assert_eq!(timers.pop(), model.pop_first().map(|(.., step)| step));
            }
            assert!(now < timers.next_deadline());
            assert!(model.first().is_none_or(|&(deadline, ..)| timers.next_deadline() <= deadline));
        }
    }

    #[test]
    fn a_stale_id_does_not_remove_the_next_value_in_its_slot() {
        let mut timers = TimerQueue::new(TimerKind::User);
        let stale = timers.insert(time_at(1), None, || "old");
        assert_eq!(timers.remove(stale), Some("old"));
        timers.insert(time_at(2), None, || "new");
        assert_eq!(timers.remove(stale), None);
        assert_eq!(timers.first().map(|(deadline, _)| deadline), Some(time_at(2)));
    }

    #[test]
    fn stale_key_count_is_bounded_by_live_key_count() {
        let mut timers = TimerQueue::new(TimerKind::User);
        (0..100).for_each(|second| _ = timers.insert(time_at(second), None, || ()));
        for _ in 0..100_000 {
            let id = timers.insert(time_at(1000), None, || ());
            timers.remove(id);
            assert!(timers.heap.len() <= 265);
        }
    }

    #[test]
    fn stale_keys_are_purged_when_live_timers_fire() {
        let mut timers = TimerQueue::new(TimerKind::User);
        (0..1000).for_each(|_| _ = timers.insert(time_at(1), None, || ()));
        for _ in 0..1000 {
            let id = timers.insert(time_at(1000), None, || ());
            timers.remove(id);
        }
        (0..999).for_each(|_| _ = timers.pop());
        assert!(timers.heap.len() <= 66);
    }

    #[test]
    fn trim_frees_pages_once_their_last_timers_are_removed() {
        let mut timers = TimerQueue::new(TimerKind::User);
        let ids = Vec::from_iter((1..=10_000).map(|second| timers.insert(time_at(second), None, || ())));
        ids.chunks(500).flat_map(|ids| &ids[..499]).for_each(|&id| _ = timers.remove(id));
        let trim_two_periods = |timers: &mut TimerQueue<()>| timers.trim() + timers.trim();
        assert!(trim_two_periods(&mut timers) > 0);
        assert_eq!(trim_two_periods(&mut timers), 0, "the remaining timers retain their pages");
        while timers.pop().is_some() {}
        assert!(trim_two_periods(&mut timers) > 0);
        assert_eq!(timers.capacity_in_bytes(), 0);
    }
}
