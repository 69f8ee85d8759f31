//! The thread-safe API of a broadcast: subscribing, publishing and backpressure on publishers.
//!
//! 1. A message is queued for each loop that has subscribers, under one lock, so every loop sees one order.
//! 2. A message counts as pending until the last of those loops has delivered it or terminated.
//! 3. The registry's lock is taken before that of a loop's subscribers, and no user code runs under
//!    either.

use std::fmt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::task::Wake;

use bytes::Bytes;

use super::fan_out::{FanOut, FanOutItem};
use super::options::BroadcastOptions;
use super::pending::{self, PendingMemory};
use super::subscribers::{PublishedMessage, SubscriberState, Subscribers};
use crate::net::{Attachment, Conn, ConnId};
use crate::stream::{CloseReason, PauseReasons, SharedMessage};
use crate::sync::IgnorePoison;
use crate::task::{Refusal, Rejected, Reply, Scheduler, check_may_block};

/// The minimum bytes charged per pending message in addition to its length, so that empty messages are
/// bounded too. With more subscribers than this, the charge is one byte per subscriber, which bounds the
/// pending work.
const MIN_MESSAGE_OVERHEAD: usize = 128;

/// A group of connections, on any loops, that are all sent the same messages.
///
/// Any thread may publish, and clones are cheap. Subscribers get messages in the order that they were
/// published, across broadcasts too. A [slow](crate::SlowPolicy) subscriber delays no other.
///
/// ```
/// use ringloop::{Broadcast, Conn, Framing, Handler};
///
/// const LINES: Framing = Framing::lines(1024);
///
/// struct Chat(Broadcast);
///
/// impl Handler for Chat {
///     fn on_open(&mut self, conn: &mut Conn<'_>) {
///         self.0.subscribe(conn);
///     }
///
///     fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
///         let mut frames = LINES.frames(data);
///         while let Some(line) = frames.next(conn) {
///             self.0.publish_from(conn, [line, b"\n"].concat());
///         }
///         frames.consumed()
///     }
/// }
/// ```
#[derive(Clone, Default)]
pub struct Broadcast(Arc<Hub>);

#[derive(Default)]
struct Hub {
    options: BroadcastOptions,
    registry: Mutex<Registry>,
    not_full: Condvar,
    pending: AtomicUsize,
    dropped: Arc<AtomicU64>,
}

#[derive(Default)]
struct Registry {
    loops: Vec<LoopSubscribers>,
    subscribers: usize,
    /// A counter shared by messages and subscriptions, which orders them.
    sequence: u64,
    /// Dropping these resumes the connections that `publish_from` paused.
    paused: Vec<Reply<()>>,
    /// The hub has called `pending::register_waker` and has not been woken yet.
    has_waker: bool,
}

/// A broadcast's state for one loop.
#[derive(Clone)]
struct LoopSubscribers {
    subscribers: Arc<Subscribers>,
    fan_out: Arc<FanOut<PendingGuard>>,
}

impl Registry {
    fn next_sequence(&mut self) -> u64 {
        self.sequence += 1;
        self.sequence
    }

    fn find_current_loop(&self) -> Option<&LoopSubscribers> {
        self.loops.iter().find(|entry| entry.fan_out.is_current())
    }

    fn remove(&mut self, subscribers: &Arc<Subscribers>, id: ConnId) -> bool {
        let mut members = subscribers.members();
        let was_member = members.remove(&id).is_some();
        self.subscribers -= usize::from(was_member);
        if members.is_empty() {
            self.loops.retain(|other| !Arc::ptr_eq(&other.subscribers, subscribers));
        }
        was_member
    }
}

/// Ends a subscription with its connection.
#[derive(Clone)]
struct Subscription {
    hub: Arc<Hub>,
    subscribers: Arc<Subscribers>,
    id: ConnId,
    /// The sequence number, which distinguishes this subscription from a later one of the same connection.
    subscribed: u64,
}

impl Subscription {
    fn unsubscribe(&self) {
        if !self.is_spent() {
            self.hub.lock().remove(&self.subscribers, self.id);
        }
    }
}

impl Attachment for Subscription {
    fn is_spent(&self) -> bool {
        self.subscribers.members().get(&self.id).is_none_or(|member| member.subscribed != self.subscribed)
    }

    /// The messages that were published by now are ahead of the marker in the queue.
    fn on_finish(&self) {
        let subscription = self.clone();
        let guard = self.id.with(|conn| conn.output_guard());
        let marker = Scheduler::in_task().defer(move |_| {
            subscription.unsubscribe();
            drop(guard);
        });
        FanOut::<PendingGuard>::current().push(FanOutItem::Marker(marker));
    }

    fn on_close(&self, _: &CloseReason) {
        self.unsubscribe();
    }
}

/// Counts a message as pending.
struct PendingGuard {
    cost: usize,
    hub: Arc<Hub>,
    _memory: PendingMemory,
}

impl Drop for PendingGuard {
    fn drop(&mut self) {
        let cost = self.cost;
        let half = self.hub.options.max_pending / 2;
        let before = self.hub.pending.fetch_sub(cost, Relaxed);
        // Waking publishers at half lets each of them publish many messages for one wake-up.
        if before > half && before - cost <= half {
            self.hub.resume_publishers();
        }
    }
}

impl Hub {
    fn lock(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().unpoisoned()
    }

    fn is_full(&self) -> bool {
        self.pending.load(Relaxed) >= self.options.max_pending || pending::is_full()
    }

    /// Whether a publisher has to wait. If so, [`resume_publishers`](Self::resume_publishers) will be called.
    fn must_wait(self: &Arc<Self>, registry: &mut Registry) -> bool {
        if self.pending.load(Relaxed) >= self.options.max_pending {
            return true;
        }
        if !pending::is_full() {
            return false;
        }
        if !std::mem::replace(&mut registry.has_waker, true) {
            pending::register_waker(self.clone().into());
        }
        pending::is_full()
    }

    fn resume_publishers(&self) {
        let _resumed = std::mem::take(&mut self.lock().paused);
        self.not_full.notify_all();
    }
}

impl Wake for Hub {
    fn wake(self: Arc<Self>) {
        self.lock().has_waker = false;
        self.resume_publishers();
    }
}

impl Broadcast {
    /// A broadcast with no subscribers and the default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// [`new`](Self::new) with options.
    pub fn with_options(options: BroadcastOptions) -> Self {
        Self(Arc::new(Hub { options, ..Hub::default() }))
    }

    /// Sends `conn` every message that is published from now on, until it closes or unsubscribes.
    /// When it [finishes](Conn::finish), it still gets those that were published by then.
    ///
    /// Returns false if it was subscribed already, or is closed for writing.
    pub fn subscribe(&self, conn: &mut Conn<'_>) -> bool {
        if !conn.get(|state| state.accepts_writes()) {
            return false;
        }
        let id = conn.id();
        let mut registry = self.0.lock();
        let subscribers =
            registry.find_current_loop().map(|entry| entry.subscribers.clone()).unwrap_or_else(|| {
                let subscribers = Subscribers::new(self.0.options, self.0.dropped.clone());
                registry
                    .loops
                    .push(LoopSubscribers { subscribers: subscribers.clone(), fan_out: FanOut::current() });
                subscribers
            });
        if subscribers.members().contains_key(&id) {
            return false;
        }
        let subscribed = registry.next_sequence();
        subscribers.members().insert(id, SubscriberState { subscribed, dropped: 0 });
        registry.subscribers += 1;
        drop(registry);
        conn.with(|conn| {
            conn.state.notify_finish();
            conn.attach(Box::new(Subscription { hub: self.0.clone(), subscribers, id, subscribed }));
        });
        true
    }

    /// Sends `conn` nothing more, not even messages that are already queued for its loop.
    ///
    /// Returns false if it was not subscribed.
    pub fn unsubscribe(&self, conn: &mut Conn<'_>) -> bool {
        let mut registry = self.0.lock();
        let subscribers = registry.find_current_loop().map(|entry| entry.subscribers.clone());
        subscribers.is_some_and(|subscribers| registry.remove(&subscribers, conn.id()))
    }

    /// Queues `message` for every subscriber, and returns how many there are. It never blocks.
    ///
    /// # Errors
    /// Returns `message`, unsent, if the loops are [too far behind](BroadcastOptions::max_pending).
    pub fn publish(&self, message: impl Into<Bytes>) -> Result<usize, Rejected<Bytes>> {
        let message = message.into();
        let registry = self.0.lock();
        if self.0.is_full() {
            return Err(Rejected::new(Refusal::Full, message));
        }
        Ok(self.send(registry, message))
    }

    /// Like [`publish`](Self::publish), but waits for the loops to catch up.
    ///
    /// # Errors
    /// Returns `message` if that would block a loop's thread.
    pub fn publish_when_room(&self, message: impl Into<Bytes>) -> Result<usize, Rejected<Bytes>> {
        let message = message.into();
        let mut registry = self.0.lock();
        while self.0.must_wait(&mut registry) {
            if let Err(refusal) = check_may_block() {
                return Err(Rejected::new(refusal, message));
            }
            registry = self.0.not_full.wait(registry).unpoisoned();
        }
        Ok(self.send(registry, message))
    }

    /// Like [`publish`](Self::publish), for a message that came in on `source`. It is never refused.
    /// Instead `source` is [paused](Conn::is_paused) until the loops have caught up.
    pub fn publish_from(&self, source: &mut Conn<'_>, message: impl Into<Bytes>) -> usize {
        let message = message.into();
        let subscribers = self.send(self.0.lock(), message);
        if self.0.is_full() {
            self.pause_while_full(source);
        }
        subscribers
    }

    fn pause_while_full(&self, source: &mut Conn<'_>) {
        let mut registry = self.0.lock();
        // Checked under the lock, so that a concurrent `resume_publishers` cannot miss this connection.
        if self.0.must_wait(&mut registry) && !source.get(|state| state.is_paused_by(PauseReasons::GUARD)) {
            let guard = source.pause_guard();
            registry.paused.push(Scheduler::in_task().defer(move |_| drop(guard)));
        }
    }

    fn send(&self, mut registry: MutexGuard<'_, Registry>, payload: Bytes) -> usize {
        let cost = payload.len() + MIN_MESSAGE_OVERHEAD.max(registry.subscribers);
        self.0.pending.fetch_add(cost, Relaxed);
        // A loop's queue can have twice the capacity that it uses.
        let queued_bytes = 2 * size_of::<FanOutItem<PendingGuard>>() * registry.loops.len();
        let memory =
            PendingMemory::new(payload.len() + size_of::<PublishedMessage<PendingGuard>>() + queued_bytes);
        let published = registry.next_sequence();
        let message = Arc::new(PublishedMessage {
            shared: SharedMessage::new(payload),
            published,
            _guard: PendingGuard { cost, hub: self.0.clone(), _memory: memory },
        });
        for LoopSubscribers { subscribers, fan_out } in &registry.loops {
            fan_out.push(FanOutItem::Message(subscribers.clone(), message.clone()));
        }
        let subscribers = registry.subscribers;
        // This may be the last reference to the message, whose destructor takes the lock.
        drop(registry);
        subscribers
    }

    /// How many connections are subscribed. A closing one is removed before its `on_close`.
    pub fn subscribers(&self) -> usize {
        self.0.lock().subscribers
    }

    /// How many times a slow subscriber has missed a message under [`DropMessages`](crate::SlowPolicy::DropMessages).
    pub fn dropped(&self) -> u64 {
        self.0.dropped.load(Relaxed)
    }

    /// How many messages `conn` has missed since it subscribed, if it is subscribed.
    pub fn dropped_for(&self, conn: &Conn<'_>) -> Option<u64> {
        Some(self.0.lock().find_current_loop()?.subscribers.members().get(&conn.id())?.dropped)
    }
}

impl fmt::Debug for Broadcast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broadcast")
            .field("subscribers", &self.subscribers())
            .field("dropped", &self.dropped())
            .finish_non_exhaustive()
    }
}
