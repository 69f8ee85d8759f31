//! The three lists in which jobs wait, and which of them a turn serves.
//!
//! 1. The first list that has a job goes first, unless a later one is owed time.
//! 2. While a list is served, a later one that waits is owed as much time. The backlog is owed less if it
//!    has fewer flows, so that each of them is owed what one flow of the served list got.
//! 3. The backlog is start-time fair queuing: a job starts at the virtual time plus its flow's debt, and
//!    the earliest goes first.
//! 4. A flow that counts as many must not wait for a round of the backlog, in which the virtual time may stand
//!    still. It is paced instead: it waits outside the lists until its debt is repaid, and is then sparse.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};

use super::{Job, Micros, QUANTUM, Work};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum List {
    /// Sparse flows whose shares are small, in order of arrival.
    Small,
    /// The other sparse flows, by the time at which each would finish if all shared the loop equally.
    Sparse,
    /// Flows that need more than an equal share.
    Backlog,
}

const LISTS: [List; 3] = [List::Small, List::Sparse, List::Backlog];

struct Ranked {
    /// The finish time in the sparse list, and the virtual start time in the backlog.
    rank: u64,
    arrival: u64,
    job: Job,
}

impl Ord for Ranked {
    fn cmp(&self, other: &Self) -> Ordering {
        (other.rank, other.arrival).cmp(&(self.rank, self.arrival))
    }
}

impl PartialOrd for Ranked {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ranked {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Ranked {}

pub(super) struct Lists {
    small: VecDeque<Job>,
    sparse: BinaryHeap<Ranked>,
    backlog: BinaryHeap<Ranked>,
    /// Ranked by the fluid time at which each is sparse again (4).
    paced: Vec<(u64, Job)>,
    backlog_small_count: usize,
    /// The start of the first job in the backlog's last turn.
    virtual_time: u64,
    /// The nanoseconds that each flow would have had so far, if all that waited had shared the loop equally.
    fluid_time: u64,
    arrival_count: u64,
    /// `owed[earlier][later]`, in microseconds (2).
    owed: [[i64; 3]; 2],
    /// The list of the last turn, and its length when that began.
    current: (List, usize),
}

impl Default for Lists {
    fn default() -> Self {
        // A steady exchange must not allocate when it first comes to another list.
        Self {
            small: VecDeque::with_capacity(8),
            sparse: BinaryHeap::with_capacity(8),
            backlog: BinaryHeap::with_capacity(8),
            paced: Vec::new(),
            backlog_small_count: 0,
            virtual_time: 0,
            fluid_time: 0,
            arrival_count: 0,
            owed: Default::default(),
            current: (List::Backlog, 0),
        }
    }
}

impl Lists {
    #[inline]
    pub fn len(&self) -> usize {
        self.small.len() + self.sparse.len() + self.backlog.len() + self.paced.len()
    }

    #[inline]
    pub fn len_of(&self, list: List) -> usize {
        match list {
            List::Small => self.small.len(),
            List::Sparse => self.sparse.len(),
            List::Backlog => self.backlog.len(),
        }
    }

    /// The small jobs in all lists.
    #[inline]
    pub fn small_count(&self) -> usize {
        self.small.len() + self.backlog_small_count
    }

    #[inline]
    pub fn virtual_time(&self) -> u64 {
        self.virtual_time
    }

    #[inline]
    pub fn push_sparse(&mut self, job: Job) {
        if job.is_small {
            return self.small.push_back(job);
        }
        let rank = self.fluid_time + u64::from(job.estimate) * 1000;
        self.arrival_count += 1;
        self.sparse.push(Ranked { rank, arrival: self.arrival_count, job });
    }

    /// `job` waits until each other flow of the backlog has been served for `delay`.
    #[inline]
    pub fn push_backlog(&mut self, job: Job, delay: Micros) {
        let rank = self.virtual_time + u64::from(delay);
        self.arrival_count += 1;
        self.backlog_small_count += usize::from(job.is_small);
        self.backlog.push(Ranked { rank, arrival: self.arrival_count, job });
    }

    /// `job` waits until each flow could have been served for `delay`, after any paced job of its own flow (4).
    pub fn push_paced(&mut self, job: Job, delay: Micros) {
        let is_same_flow = |other: &Job| (other.shared_flow, other.socket) == (job.shared_flow, job.socket);
        let earlier = self.paced.iter().filter(|(_, other)| is_same_flow(other));
        let rank = earlier.map(|&(rank, _)| rank).fold(self.fluid_time, u64::max) + u64::from(delay) * 1000;
        if rank > self.fluid_time { self.paced.push((rank, job)) } else { self.push_weighted(job, true) }
    }

    /// A burst of sparse jobs can also take a whole round, so a flow that counts as many goes before them if it
    /// `has_credit`, and otherwise follows the first. A listener waits for the clients that it has accepted.
    fn push_weighted(&mut self, job: Job, has_credit: bool) {
        if job.is_small || matches!(job.work, Work::Accept) {
            return self.push_sparse(job);
        }
        let rank = self.sparse.peek().map_or(self.fluid_time, |first| first.rank);
        let rank = rank.saturating_sub(has_credit.into());
        let arrival = self.sparse.peek().map_or(self.arrival_count, |first| first.arrival);
        self.sparse.push(Ranked { rank, arrival: arrival + 1, job });
    }

    /// Makes the paced jobs sparse that have waited long enough, or the first if there is no other job.
    fn release_paced(&mut self) {
        if self.len() == self.paced.len() {
            let first = self.paced.iter().map(|&(rank, _)| rank).min();
            self.fluid_time = self.fluid_time.max(first.unwrap_or(0));
        }
        while let Some(index) = self.paced.iter().position(|&(rank, _)| rank <= self.fluid_time) {
            let (rank, mut job) = self.paced.remove(index);
            job.excess_wait = ((self.fluid_time - rank) / 1000) as Micros;
            self.push_weighted(job, false);
        }
    }

    /// Picks the list of the next turn (1).
    #[inline]
    pub fn begin_turn(&mut self) -> Option<List> {
        if !self.paced.is_empty() {
            self.release_paced();
        }
        let mut waiting = LISTS.into_iter().filter(|&list| self.len_of(list) > 0);
        let first = waiting.next()?;
        let list = waiting.find(|&later| self.owed[first as usize][later as usize] > 0).unwrap_or(first);
        self.select(list);
        Some(list)
    }

    /// Goes on with another list when the turn's has no job left, if `fits` accepts its first job. Equal flows
    /// can be on both sides of an equal share, and that must not split their batch.
    #[inline]
    pub fn switch(&mut self, fits: impl Fn(&Job) -> bool) -> bool {
        let (list, job) = match (self.current.0, self.small.front()) {
            (List::Backlog, Some(job)) => (List::Small, Some(job)),
            (List::Backlog, None) => (List::Sparse, self.sparse.peek().map(|first| &first.job)),
            _ => (List::Backlog, self.backlog.peek().map(|first| &first.job)),
        };
        let may_switch = job.is_some_and(|job| fits(job) && (job.is_small || self.current.0 != List::Small));
        if may_switch {
            self.select(list);
        }
        may_switch
    }

    #[inline]
    fn select(&mut self, list: List) {
        if let (List::Backlog, Some(first)) = (list, self.backlog.peek()) {
            self.virtual_time = first.rank;
        }
        self.current = (list, self.len_of(list));
    }

    #[inline]
    pub fn current(&self) -> List {
        self.current.0
    }

    /// The next job of the turn. In the backlog that is one within a quantum of the virtual time, since the
    /// flows that this turn has served may come back with an earlier start than the rest.
    #[inline]
    pub fn peek(&self) -> Option<&Job> {
        let last_start = self.virtual_time + u64::from(QUANTUM);
        match self.current.0 {
            List::Small => self.small.front(),
            List::Sparse => Some(&self.sparse.peek()?.job),
            List::Backlog => Some(&self.backlog.peek().filter(|first| first.rank <= last_start)?.job),
        }
    }

    /// Takes the first job of the turn's list. Also returns the debt that it has not waited for.
    #[inline]
    pub fn pop(&mut self) -> Option<(Job, Micros)> {
        match self.current.0 {
            List::Small => Some((self.small.pop_front()?, 0)),
            List::Sparse => Some((self.sparse.pop()?.job, 0)),
            List::Backlog => {
                let Ranked { rank, job, .. } = self.backlog.pop()?;
                self.backlog_small_count -= usize::from(job.is_small);
                Some((job, (rank - self.virtual_time) as Micros))
            }
        }
    }

    /// Records that the turn's list has been served for `cost` (2).
    #[inline]
    pub fn charge(&mut self, cost: Micros) {
        if cost == 0 {
            return;
        }
        let (served, flow_count) = self.current;
        self.fluid_time += u64::from(cost) * 1000 / (self.len() as u64 + 1);
        for earlier in &mut self.owed[..served as usize] {
            let owed = &mut earlier[served as usize];
            *owed = (*owed).max(0) - i64::from(cost);
        }
        for &later in &LISTS[served as usize + 1..] {
            let weight =
                if later == List::Backlog { self.backlog.len().clamp(1, flow_count) } else { flow_count };
            let limit = if self.len_of(later) == 0 { 0 } else { i64::MAX };
            let owed = &mut self.owed[served as usize][later as usize];
            *owed = limit.min(*owed + (cost as usize * weight).div_ceil(flow_count) as i64);
        }
    }

    /// Removes every job, in the order of the lists.
    pub fn take_all(&mut self) -> Vec<Job> {
        self.backlog_small_count = 0;
        let ranked = std::iter::from_fn(|| self.sparse.pop().or_else(|| self.backlog.pop()));
        let paced = self.paced.drain(..).map(|(_, job)| job);
        self.small.drain(..).chain(ranked.map(|ranked| ranked.job)).chain(paced).collect()
    }

    pub fn shrink(&mut self) {
        self.small.shrink_to_fit();
        self.sparse.shrink_to_fit();
        self.backlog.shrink_to_fit();
    }
}
