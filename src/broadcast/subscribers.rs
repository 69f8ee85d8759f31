//! A broadcast's subscribers on one loop.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use super::options::{BroadcastOptions, SlowPolicy};
use crate::net::{BYTES_PER_MICRO, ConnId, ConnMut, Reactor, estimate_cost, to_nanos};
use crate::stream::{CloseReason, MERGE_LIMIT, MIN_SHARED_LEN, SharedMessage};
use crate::sync::IgnorePoison;

/// The estimated nanoseconds of a write that only appends to a send queue, and of one that may have to
/// allocate it.
const MERGE_COST: usize = 16;
const WRITE_COST: usize = 250;

pub(super) struct PublishedMessage<G> {
    pub shared: SharedMessage,
    /// The broadcast's sequence number when it was published.
    pub published: u64,
    /// Dropped when every loop is done with it.
    pub _guard: G,
}

pub(super) struct Subscribers {
    options: BroadcastOptions,
    dropped: Arc<AtomicU64>,
    /// Only the loop takes this lock, so publishers never wait for a delivery.
    members: Mutex<BTreeMap<ConnId, SubscriberState>>,
}

/// The position at which a delivery resumes: a subscriber, and the index of its next message.
pub(super) type DeliveryCursor = Option<(ConnId, usize)>;

#[derive(Clone, Copy)]
pub(super) struct SubscriberState {
    /// The broadcast's sequence number when it subscribed.
    pub subscribed: u64,
    pub dropped: u64,
}

impl Subscribers {
    pub fn new(options: BroadcastOptions, dropped: Arc<AtomicU64>) -> Arc<Self> {
        Arc::new(Self { options, dropped, members: Mutex::default() })
    }

    pub fn members(&self) -> MutexGuard<'_, BTreeMap<ConnId, SubscriberState>> {
        self.members.lock().unpoisoned()
    }

    /// Writes each of `messages` to the members that subscribed before it was published, from `cursor` on.
    /// Returns where it stopped, if their estimated nanoseconds exceed `budget`.
    pub fn deliver<G>(
        &self,
        messages: &[Arc<PublishedMessage<G>>],
        cursor: DeliveryCursor,
        budget: &mut usize,
    ) -> DeliveryCursor {
        let reactor = Reactor::in_task();
        let options = &self.options;
        let first = cursor.map_or(Bound::Unbounded, |(id, _)| Bound::Included(id));
        for (&id, member) in self.members().range_mut((first, Bound::Unbounded)) {
            let mut next = match cursor {
                Some((stopped_at, next)) if stopped_at == id => next,
                _ => messages.partition_point(|message| message.published < member.subscribed),
            };
            while let Some(PublishedMessage { shared, .. }) = messages.get(next).map(Arc::as_ref) {
                if *budget == 0 {
                    return Some((id, next));
                }
                let payload = shared.payload();
                let may_merge = payload.len() < MIN_SHARED_LEN && options.max_backlog >= MERGE_LIMIT;
                let result = if may_merge && reactor.try_merge(id, shared) {
                    DeliveryResult::Merged
                } else {
                    reactor
                        .with(id, |conn| deliver_message(conn, shared, options))
                        .unwrap_or(DeliveryResult::Written)
                };
                if result == DeliveryResult::Dropped {
                    member.dropped += 1;
                    self.dropped.fetch_add(1, Relaxed);
                }
                let cost = match result {
                    DeliveryResult::Merged => MERGE_COST,
                    DeliveryResult::Written | DeliveryResult::Dropped => WRITE_COST,
                    DeliveryResult::SentQueuedBytes(bytes) => to_nanos(estimate_cost(bytes)),
                };
                *budget =
                    budget.saturating_sub(cost + payload.len().min(MIN_SHARED_LEN) * 1000 / BYTES_PER_MICRO);
                next += usize::from(!matches!(result, DeliveryResult::SentQueuedBytes(_)));
            }
        }
        None
    }
}

#[derive(Clone, Copy, PartialEq)]
enum DeliveryResult {
    Merged,
    Written,
    /// The subscriber is slow, and the policy is `DropMessages`.
    Dropped,
    /// This many queued bytes were sent instead, and the write must be retried.
    SentQueuedBytes(usize),
}

#[inline]
fn deliver_message(
    conn: &mut ConnMut<'_>,
    message: &SharedMessage,
    options: &BroadcastOptions,
) -> DeliveryResult {
    let payload = message.payload();
    let is_slow = |conn: &ConnMut<'_>| conn.state.limited_send_queue_len(payload.len()) > options.max_backlog;
    // Queuing is far faster than sending, so send first. Bytes that wait only for this loop's flush must not
    // accumulate, or make the subscriber count as slow.
    if (conn.state.send_queue_len() + payload.len().min(MIN_SHARED_LEN) > MERGE_LIMIT || is_slow(conn))
        && let sent @ 1.. = conn.send_part()
    {
        return DeliveryResult::SentQueuedBytes(sent);
    }
    match (is_slow(conn) && conn.state.accepts_writes()).then_some(options.slow_policy) {
        None => conn.write_shared_message(message),
        Some(SlowPolicy::Disconnect) => conn.abort(CloseReason::SlowSubscriber(options.max_backlog)),
        Some(SlowPolicy::DropMessages) => return DeliveryResult::Dropped,
    }
    DeliveryResult::Written
}
