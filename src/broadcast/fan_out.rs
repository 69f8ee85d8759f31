//! One loop's queue of undelivered messages from all broadcasts, and their delivery in budgeted slices.
//!
//! 1. Messages are delivered in FIFO order, so a subscriber sees one order across broadcasts.
//! 2. A task delivers them, so that later tasks run after them. Work beyond `TASK_BUDGET` in one turn is
//!    deferred, and interleaved with socket events until the queue is empty.
//! 3. No message is dropped under the lock, since its guard takes the broadcast's lock.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use super::subscribers::{DeliveryCursor, PublishedMessage, Subscribers};
use crate::net::{QUANTUM, Reactor, SHORT_QUANTUM, SharedFlow, to_nanos};
use crate::panic::discard;
use crate::sync::IgnorePoison;
use crate::task::{Remote, Reply, Scheduler, State};

/// The budget of one job of the fan-out's flow, which is charged for the measured time.
const JOB_BUDGET: usize = to_nanos(SHORT_QUANTUM);

/// The budget of one turn's tasks: about 500 subscribers.
const TASK_BUDGET: usize = to_nanos(QUANTUM / 2);

/// Each subscriber gets up to this many messages in a row, which keeps its send queue in the CPU cache.
const MAX_BATCH_LEN: usize = 256;

/// A queue whose capacity exceeds this is deallocated when it is empty.
const MAX_IDLE_CAPACITY: usize = 16 * 1024;

pub(super) enum FanOutItem<G> {
    Message(Arc<Subscribers>, Arc<PublishedMessage<G>>),
    /// Dropped once everything ahead of it has been delivered.
    Marker(#[expect(dead_code, reason = "its drop is the signal")] Reply<()>),
}

/// `G` is the guard of its messages.
pub(super) struct FanOut<G> {
    owner: Arc<Remote>,
    queue: Mutex<FanOutQueue<G>>,
}

struct FanOutQueue<G> {
    items: VecDeque<FanOutItem<G>>,
    /// A delivery task has been posted and has not started.
    has_task: bool,
    is_deferred: bool,
    /// A turn's number, and the budget that remains for its tasks.
    task_budget: (u64, usize),
    has_loop_ended: bool,
}

/// Consecutive messages of one broadcast, which are being delivered.
struct MessageBatch<G> {
    subscribers: Arc<Subscribers>,
    messages: Vec<Arc<PublishedMessage<G>>>,
    cursor: DeliveryCursor,
}

/// The loop's reference. Its drop discards the queued messages, so that they do not block publishers.
struct FanOutOwner<G>(Arc<FanOut<G>>);

impl<G> Drop for FanOutOwner<G> {
    fn drop(&mut self) {
        let mut queue = self.0.queue.lock().unpoisoned();
        queue.has_loop_ended = true;
        let items = std::mem::take(&mut queue.items);
        drop(queue);
        items.into_iter().for_each(discard);
    }
}

impl<G: Send + Sync + 'static> FanOut<G> {
    /// The fan-out of the calling thread's loop.
    pub fn current() -> Arc<Self> {
        let scheduler = Scheduler::in_task();
        let owned = scheduler.get().unwrap_or_else(|| {
            let queue = Mutex::new(FanOutQueue {
                items: VecDeque::new(),
                has_task: false,
                is_deferred: false,
                task_budget: (0, TASK_BUDGET),
                has_loop_ended: false,
            });
            let owned = Rc::new(FanOutOwner(Arc::new(Self { owner: scheduler.remote.clone(), queue })));
            scheduler.insert(owned.clone());
            owned
        });
        owned.0.clone()
    }

    pub fn is_current(&self) -> bool {
        self.owner.is_current()
    }

    /// The caller keeps a reference to the message (3).
    pub fn push(self: &Arc<Self>, item: FanOutItem<G>) {
        let mut queue = self.queue.lock().unpoisoned();
        if queue.has_loop_ended {
            return;
        }
        queue.items.push_back(item);
        if !queue.is_deferred && !std::mem::replace(&mut queue.has_task, true) {
            let fan_out = self.clone();
            let _ = self.owner.post(move || fan_out.run_as_task());
        }
    }

    fn run_as_task(self: Arc<Self>) {
        let turn = self.owner.counters.turns.get();
        let mut queue = self.queue.lock().unpoisoned();
        queue.has_task = false;
        if !queue.is_deferred {
            let budget = if queue.task_budget.0 == turn { queue.task_budget.1 } else { TASK_BUDGET };
            drop(queue);
            let budget = self.deliver_queued(None, budget);
            self.queue.lock().unpoisoned().task_budget = (turn, budget);
        }
    }

    /// Delivers messages within `budget`, and returns the remaining budget.
    fn deliver_queued(self: &Arc<Self>, mut unfinished: Option<MessageBatch<G>>, mut budget: usize) -> usize {
        let reactor = Reactor::in_task();
        let mut remaining_count = self.queue.lock().unpoisoned().items.len();
        if self.owner.state() >= State::ShuttingDown {
            // This may be the last turn, so deliver everything.
            budget = usize::MAX;
        }
        while budget > 0 {
            let Some(mut batch) = unfinished.take().or_else(|| self.pop_batch(&mut remaining_count)) else {
                break;
            };
            batch.cursor = batch.subscribers.deliver(&batch.messages, batch.cursor, &mut budget);
            reactor.check_memory();
            match batch.cursor {
                Some(_) => unfinished = Some(batch),
                None => batch.messages.into_iter().for_each(discard),
            }
        }
        let mut queue = self.queue.lock().unpoisoned();
        queue.is_deferred = unfinished.is_some() || !(queue.items.is_empty() || queue.has_task);
        if queue.is_deferred {
            drop(queue);
            let fan_out = self.clone();
            reactor.defer(SharedFlow::FanOut, move || _ = fan_out.deliver_queued(unfinished, JOB_BUDGET));
        } else if queue.items.is_empty() && queue.items.capacity() > MAX_IDLE_CAPACITY {
            queue.items = VecDeque::new();
        }
        budget
    }

    /// Takes no more than `remaining_count` items, since publishers may keep adding them.
    fn pop_batch(&self, remaining_count: &mut usize) -> Option<MessageBatch<G>> {
        let items = &mut self.queue.lock().unpoisoned().items;
        let mut batch = None::<MessageBatch<G>>;
        while *remaining_count > 0 {
            match (items.front()?, &mut batch) {
                (FanOutItem::Marker(_), None) => {}
                (FanOutItem::Message(subscribers, message), None) => {
                    batch = Some(MessageBatch {
                        subscribers: subscribers.clone(),
                        messages: vec![message.clone()],
                        cursor: None,
                    });
                }
                (FanOutItem::Message(to, message), Some(MessageBatch { subscribers, messages, .. }))
                    if Arc::ptr_eq(to, subscribers) && messages.len() < MAX_BATCH_LEN =>
                {
                    messages.push(message.clone());
                }
                _ => break,
            }
            items.pop_front();
            *remaining_count -= 1;
        }
        batch
    }
}
