//! Keeps the process within its buffer budget. Under pressure, each loop reviews its connections that hold memory.
//!
//! 1. New work waits, and is admitted in order. That begins in `Connection` and in the listener.
//! 2. Uploads are read oldest first, as many as could double. One always is, so they cannot deadlock.
//! 3. A connection that makes progress is closed only at [`PressureLevel::Critical`].
//! 4. A loop acts only on its own connections, and closes none if they hold too little to matter.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::id::ConnId;
use super::progress::Progress;
use super::table::Table;
use crate::clock::Time;
use crate::memory::{self, PressureLevel, buffer_budget, buffer_usage};
use crate::stream::{CloseReason, PauseReasons};
use crate::sync::IgnorePoison;
use crate::task::{Remote, Scheduler};

const REVIEW_INTERVAL: Duration = Duration::from_millis(50);
/// Waiting requests are admitted this far apart, so that each can take its memory before the next.
const ADMISSION_INTERVAL: Duration = Duration::from_micros(100);
/// A connection with less input than this is not paused as an upload.
const MIN_UPLOAD: usize = 16 * 1024;

static LOOPS: Mutex<Vec<Weak<Member>>> = Mutex::new(Vec::new());

/// What a loop tells the others.
struct Member {
    remote: Arc<Remote>,
    is_reviewing: AtomicBool,
    /// The largest download in progress. It is exempt, so that one large reply does not stop all other work.
    largest_download: AtomicUsize,
    /// The input of the requests that wait. It is exempt, or they could wait for themselves.
    waiting_bytes: AtomicUsize,
}

pub(super) struct Pressure {
    member: Arc<Member>,
    reviews: RefCell<Reviews>,
}

/// What lasts from one review to the next.
#[derive(Default)]
struct Reviews {
    last_time: Time,
    last_total: usize,
    holders: Vec<Progress>,
    /// Connections that are paused for admission, the oldest first.
    waiting: VecDeque<ConnId>,
    has_paused_uploads: bool,
}

fn get_members() -> Vec<Arc<Member>> {
    LOOPS.lock().unpoisoned().iter().filter_map(Weak::upgrade).collect()
}

fn publish_exemptions(members: &[Arc<Member>]) {
    let largest = members.iter().map(|member| member.largest_download.load(Relaxed)).max().unwrap_or(0);
    let waiting: usize = members.iter().map(|member| member.waiting_bytes.load(Relaxed)).sum();
    memory::update_exemptions(largest, waiting);
}

fn with_current(action: impl FnOnce(&Pressure, &Table)) {
    if let Some(pressure) = Scheduler::in_task().get::<Pressure>() {
        action(&pressure, &Table::in_task());
    }
}

impl Pressure {
    pub fn new(remote: Arc<Remote>) -> Self {
        let member = Arc::new(Member {
            remote,
            is_reviewing: false.into(),
            largest_download: 0.into(),
            waiting_bytes: 0.into(),
        });
        let mut loops = LOOPS.lock().unpoisoned();
        loops.retain(|member| member.strong_count() > 0);
        loops.push(Arc::downgrade(&member));
        Self { member, reviews: RefCell::default() }
    }

    /// Follows anything that may have taken memory.
    #[inline]
    pub fn check(&self, table: &Table) {
        if memory::needs_budget_check() {
            self.on_pressure(table);
        }
    }

    #[cold]
    fn on_pressure(&self, table: &Table) {
        if !self.member.is_reviewing.load(Relaxed) {
            self.start_reviews(table);
        } else if memory::total_bytes().abs_diff(self.reviews.borrow().last_total) > buffer_budget() / 64 {
            self.review(table);
        }
    }

    /// Reviews now, and then at intervals until the pressure is over and nothing waits.
    pub fn start_reviews(&self, table: &Table) {
        if !self.member.is_reviewing.swap(true, Relaxed) {
            self.review(table);
            self.on_timer(table);
        }
    }

    fn on_timer(&self, table: &Table) {
        let now = self.member.remote.clock.now();
        if self.reviews.borrow().last_time + REVIEW_INTERVAL <= now {
            self.review(table);
        }
        let mut reviews = self.reviews.borrow_mut();
        let deadline = match reviews.waiting.pop_front_if(|_| !memory::is_pressure_at(PressureLevel::Medium))
        {
            Some(id) => {
                table.with(id, |conn| conn.state.set_paused(PauseReasons::ADMISSION, false));
                now + ADMISSION_INTERVAL
            }
            None if memory::needs_budget_check() || reviews.last_time < now || reviews.has_paused_uploads => {
                reviews.last_time + REVIEW_INTERVAL
            }
            None => {
                *reviews = Reviews::default();
                return self.stop_reviews();
            }
        };
        Scheduler::in_task().set_timer(deadline, || with_current(Self::on_timer));
    }

    fn stop_reviews(&self) {
        self.member.largest_download.store(0, Relaxed);
        self.member.waiting_bytes.store(0, Relaxed);
        if self.member.is_reviewing.swap(false, Relaxed) {
            publish_exemptions(&get_members());
        }
    }

    fn review(&self, table: &Table) {
        let (reviews, members) = (&mut *self.reviews.borrow_mut(), get_members());
        let now = self.member.remote.clock.now();
        if memory::is_pressure_at(PressureLevel::Low) {
            table.clear_pools();
        }
        self.member.waiting_bytes.store(reviews.update_holders(table, now), Relaxed);
        let downloads =
            reviews.holders.iter().filter(|holder| !holder.is_falling_behind() && !holder.is_stalled(now));
        let largest_download = downloads.map(|holder| holder.holdings.output).max().unwrap_or(0);
        self.member.largest_download.store(largest_download, Relaxed);
        publish_exemptions(&members);

        let loop_share = buffer_budget() / members.len();
        if memory::is_pressure_at(PressureLevel::Medium) || reviews.has_paused_uploads {
            let is_candidate = |holder: &&Progress| {
                holder.is_stalled(now)
                    || (holder.is_falling_behind() && memory::is_pressure_at(PressureLevel::Medium))
            };
            let mut candidates: Vec<_> = reviews.holders.iter().filter(is_candidate).collect();
            candidates.sort_by_key(|holder| Reverse(holder.holdings.total()));
            close_in_order(table, &candidates, loop_share / 16, "made no progress");
        }
        if memory::is_pressure_at(PressureLevel::Critical) {
            let is_candidate = |holder: &&Progress| holder.holdings.total() >= MIN_UPLOAD;
            let mut candidates: Vec<_> = reviews.holders.iter().rev().filter(is_candidate).collect();
            candidates.sort_by_key(|holder| !holder.is_idle);
            close_in_order(table, &candidates, loop_share, "were the newest");
        }
        reviews.ration_uploads(table);
        (reviews.last_time, reviews.last_total) = (now, memory::total_bytes());

        // The memory may be held on a loop that is asleep.
        for member in members
            .iter()
            .filter(|member| memory::is_pressure_at(PressureLevel::Low) && !member.is_reviewing.load(Relaxed))
        {
            let _ = member.remote.post(|| with_current(Self::check));
        }
    }
}

impl Drop for Pressure {
    fn drop(&mut self) {
        self.stop_reviews();
    }
}

impl Reviews {
    /// Returns how much input the waiting connections hold.
    fn update_holders(&mut self, table: &Table, now: Time) -> usize {
        let mut previous: HashMap<_, _> = self.holders.drain(..).map(|holder| (holder.id, holder)).collect();
        let mut waiting_bytes = 0;
        self.waiting.clear();
        for id in table.trim_holders(<[_]>::to_vec) {
            self.holders.extend(table.with(id, |conn| {
                let mut holder = previous.remove(&id).unwrap_or_else(|| Progress::new(conn, now));
                holder.update(conn, now);
                if conn.state.is_paused_by(PauseReasons::ADMISSION) {
                    self.waiting.push_back(id);
                    waiting_bytes += holder.holdings.input;
                }
                holder
            }));
        }
        waiting_bytes
    }

    fn ration_uploads(&mut self, table: &Table) {
        let is_rationing = memory::is_pressure_at(PressureLevel::Low);
        let (mut headroom, mut is_first) = (-memory::usage_above(PressureLevel::Medium), true);
        self.has_paused_uploads = false;
        self.holders.sort_by_key(Progress::upload_start);
        for holder in &self.holders {
            table.with(holder.id, |conn| {
                let is_upload = holder.holdings.input >= MIN_UPLOAD && conn.state.is_open();
                let mut should_pause = false;
                if is_rationing
                    && is_upload
                    && !holder.is_idle
                    && !conn.state.is_paused_by(PauseReasons::ADMISSION)
                {
                    headroom -= holder.holdings.input as isize;
                    should_pause = headroom < 0 && !is_first;
                    is_first = false;
                }
                conn.state.set_paused(PauseReasons::MEMORY, should_pause);
                self.has_paused_uploads |= should_pause;
            });
        }
    }
}

/// Closes `candidates` until the pressure is over, or the rest hold no more than `spared_bytes`.
fn close_in_order(table: &Table, candidates: &[&Progress], spared_bytes: usize, cause: &str) {
    let mut held_bytes: usize = candidates.iter().map(|holder| holder.holdings.total()).sum();
    // Memory outside the connection is freed when its owner hears of the close.
    let (mut deferred_bytes, mut closed_count) = (0, 0);
    let (usage, budget) = (buffer_usage(), buffer_budget());
    for holder in candidates {
        if held_bytes <= spared_bytes || memory::usage_above(PressureLevel::Low) <= deferred_bytes as isize {
            break;
        }
        table.with(holder.id, |conn| conn.abort(CloseReason::MemoryLimit(budget)));
        table.clear_pools();
        deferred_bytes += table.get(holder.id, |state| state.memory_usage().total()).unwrap_or(0);
        held_bytes -= holder.holdings.total();
        closed_count += 1;
    }
    if closed_count > 0 {
        log::warn!(
            "buffers held {usage} bytes with a budget of {budget}, so {closed_count} connections that {cause} were closed"
        );
    }
}
