//! The fair queue of socket work. It does no I/O and reads no clock.
//!
//! 1. Every job belongs to a flow: a socket, or one of the loop's [`SharedFlow`]s. The flow is charged for it.
//! 2. A flow that has used less than an equal share goes first, and the others get equal time.
//! 3. A job may outlive its socket. It then does nothing, or serves the next owner of the id early.

mod flow;
mod lists;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use strum::EnumCount;

pub(crate) use self::flow::{BYTES_PER_MICRO, SHARE_COST, SMALL_BYTES, estimate_cost};
use self::flow::{Flags, Flow, Rate};
pub(crate) use self::lists::List;
use self::lists::Lists;
use super::id::ConnId;
use crate::clock::Time;
use crate::selector::{INITIAL_SOCKETS, SocketId};
use crate::task::MeasuredTime;

/// Time on the loop, measured or estimated, in microseconds.
pub(crate) type Micros = u32;

/// How long a turn serves its list, unless one call takes longer.
pub(crate) const QUANTUM: Micros = 250;
/// The same while small requests may be waiting for the turn to end. A share that is shorter is small.
pub(crate) const SHORT_QUANTUM: Micros = 24;

/// The estimated cost of opening or closing a connection, with the system calls that follow it.
pub(super) const LIFE_CYCLE_COST: Micros = 4 * SHARE_COST;

#[inline]
pub(super) fn to_micros(time: Duration) -> Micros {
    time.as_secs().min(1000) as Micros * 1_000_000 + time.subsec_micros()
}

#[inline]
pub(crate) const fn to_nanos(time: Micros) -> usize {
    time as usize * 1000
}

/// Work that the loop does for many connections. Each kind is one flow, which keeps its jobs in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount)]
pub(crate) enum SharedFlow {
    /// Clients that another loop has accepted.
    Opens,
    /// The library's own timers.
    Timeouts,
    /// Sockets whose peers have left, and callbacks that a flush had no time for.
    Closes,
    /// Sends that a flush had no time for.
    Sends,
    FanOut,
}

pub(super) enum Work {
    /// Takes a socket's completions from the selector.
    Completions,
    /// The same for a listener.
    Accept,
    Send(ConnId),
    Callbacks(ConnId),
    /// Runs the first of the library's timers that are due.
    Timeout,
    Call(Box<dyn FnOnce()>),
    /// Stands in a list for the next job of a shared flow. [`WorkQueue::pop`] never returns it.
    Next(SharedFlow),
}

pub(super) struct Job {
    pub work: Work,
    /// The socket that it serves.
    pub socket: Option<SocketId>,
    /// The flow that is charged for it, if that is not its socket.
    pub shared_flow: Option<SharedFlow>,
    pub estimate: Micros,
    pub is_small: bool,
    /// For a paced job, how much longer each flow has been served than it had to wait for.
    pub excess_wait: Micros,
}

impl Job {
    #[inline]
    pub fn admits_clients(&self) -> bool {
        matches!(self.work, Work::Accept) || self.shared_flow == Some(SharedFlow::Opens)
    }
}

pub(super) struct WorkQueue {
    lists: Lists,
    /// By socket.
    flows: Vec<Flow>,
    shared_flows: [(Flow, VecDeque<Job>); SharedFlow::COUNT],
    /// The shared flow whose job is running. It joins a list again once that has been charged.
    running: Option<SharedFlow>,
    served: Vec<SocketId>,
    /// What this turn's jobs have cost that their list has yet to be charged.
    list_cost: Micros,
    /// This turn has come to the end of its first list.
    has_switched: bool,
    /// How many jobs waited when the last turn began, and how many of them were small.
    last_len: usize,
    last_small_count: usize,
    /// Measures idle time: it wraps, and runs by the cost of each job, and with the loop's clock while there is none.
    clock: Micros,
    /// The loop's clock at the last [`Self::set_time`] or [`Self::end_turn`].
    loop_time: Time,
}

impl Default for WorkQueue {
    fn default() -> Self {
        Self {
            lists: Lists::default(),
            flows: Vec::new(),
            shared_flows: std::array::from_fn(|_| (Flow::new(Flags::SHARED), VecDeque::new())),
            running: None,
            served: Vec::new(),
            list_cost: 0,
            has_switched: false,
            last_len: 0,
            last_small_count: 0,
            clock: 0,
            loop_time: Time::ZERO,
        }
    }
}

impl WorkQueue {
    /// Gives a socket a new flow. It must come before anything else about the socket.
    pub fn add_socket(&mut self, socket: SocketId, serves_many_clients: bool) {
        let flow = Flow::new(if serves_many_clients { Flags::SHARED } else { Flags::empty() });
        if socket.index() >= self.flows.len() {
            self.flows.reserve(INITIAL_SOCKETS.saturating_sub(self.flows.len()));
            self.flows.resize(socket.index() + 1, flow);
        }
        self.flows[socket.index()] = flow;
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.lists.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn has_small_jobs(&self) -> bool {
        self.lists.small_count() > 0
    }

    #[inline]
    pub fn has_jobs_of(&self, flow: SharedFlow) -> bool {
        !self.shared_flows[flow as usize].1.is_empty()
    }

    /// Must come before the sockets that have become due are pushed.
    #[inline]
    pub fn set_time(&mut self, now: Time) {
        // The sockets of the last turn were not idle during the rest of it.
        for socket in &self.served {
            self.flows[socket.index()].begin_idle_time(self.clock);
        }
        let elapsed = now - std::mem::replace(&mut self.loop_time, now);
        if self.is_empty() {
            self.advance_clock(to_micros(elapsed));
        }
    }

    #[inline]
    fn advance_clock(&mut self, time: Micros) {
        self.clock = self.clock.wrapping_add(time);
    }

    /// Queues a share of `socket`. The continuation of earlier work is never small.
    #[inline]
    pub fn push(&mut self, socket: SocketId, work: Work) {
        let flow = &mut self.flows[socket.index()];
        let estimate = flow.settle().min(QUANTUM);
        let is_small = flow.flags.contains(Flags::SMALL) && matches!(work, Work::Completions);
        self.enqueue(Job {
            work,
            socket: Some(socket),
            shared_flow: None,
            estimate,
            is_small,
            excess_wait: 0,
        });
    }

    pub fn push_shared(&mut self, flow: SharedFlow, work: Work, socket: Option<SocketId>) {
        self.push_estimated(flow, work, socket, LIFE_CYCLE_COST);
    }

    fn push_estimated(&mut self, flow: SharedFlow, work: Work, socket: Option<SocketId>, estimate: Micros) {
        let job = Job { work, socket, shared_flow: Some(flow), estimate, is_small: false, excess_wait: 0 };
        self.shared_flows[flow as usize].1.push_back(job);
        self.schedule(flow);
    }

    /// Puts a shared flow in a list, unless it has no job, is in one or is being served.
    fn schedule(&mut self, flow: SharedFlow) {
        let (account, jobs) = &self.shared_flows[flow as usize];
        if let Some(&Job { estimate, .. }) = jobs.front()
            && !account.has_job()
            && self.running != Some(flow)
        {
            let work = Work::Next(flow);
            self.enqueue(Job {
                work,
                socket: None,
                shared_flow: Some(flow),
                estimate,
                is_small: false,
                excess_wait: 0,
            });
        }
    }

    #[inline]
    fn get_flow(&mut self, shared_flow: Option<SharedFlow>, socket: Option<SocketId>) -> &mut Flow {
        match shared_flow {
            Some(flow) => &mut self.shared_flows[flow as usize].0,
            None => &mut self.flows[socket.expect("a job has a flow").index()],
        }
    }

    /// Chooses the list of `job` (2).
    #[inline]
    fn enqueue(&mut self, job: Job) {
        // The flows of the last turn compete too, and are on their way back.
        let others = self.len().max(self.last_len.saturating_sub(1));
        let small_count = self.lists.small_count().max(self.last_small_count.saturating_sub(1));
        let (clock, virtual_time) = (self.clock, self.lists.virtual_time() as Micros);
        let flow = self.get_flow(job.shared_flow, job.socket);
        let rate = Rate::new(flow.flags, others as u32, small_count as u32);
        match flow.add_job(clock, virtual_time, rate) {
            delay if rate.weight > 1 => self.lists.push_paced(job, delay),
            0 => self.lists.push_sparse(job),
            delay => self.lists.push_backlog(job, delay),
        }
    }

    /// Has a send of `bytes` that was taken out of the flush wait behind the others.
    pub fn defer_send(&mut self, id: ConnId, socket: SocketId, bytes: usize) {
        self.flows[socket.index()].flags |= Flags::SEND_DEFERRED;
        self.push_estimated(SharedFlow::Sends, Work::Send(id), Some(socket), estimate_cost(bytes));
    }

    /// Has the next send of a transfer wait for a share of its socket.
    pub fn defer_transfer(&mut self, id: ConnId, socket: SocketId) {
        let flow = &mut self.flows[socket.index()];
        flow.flags |= Flags::SEND_DEFERRED | Flags::UNSETTLED;
        flow.begin_idle_time(self.clock);
        self.push(socket, Work::Send(id));
    }

    /// Returns whether a send was deferred, which the caller now puts back.
    #[inline]
    pub fn recall_send(&mut self, socket: SocketId) -> bool {
        let Some(Flow { flags, .. }) = self.flows.get_mut(socket.index()) else { return false };
        let was_deferred = flags.contains(Flags::SEND_DEFERRED);
        *flags -= Flags::SEND_DEFERRED;
        was_deferred
    }

    /// Begins a turn, and picks the list that it serves.
    #[inline]
    pub fn begin_turn(&mut self) -> Option<List> {
        for socket in self.served.drain(..) {
            self.flows[socket.index()].flags -= Flags::SERVED_THIS_TURN;
        }
        self.has_switched = false;
        self.last_len = self.len();
        self.last_small_count = self.lists.small_count();
        self.lists.begin_turn()
    }

    /// The job that this turn would serve next.
    #[inline]
    pub fn peek(&self) -> Option<&Job> {
        self.lists.peek()
    }

    /// Whether the turn has a next job that `fits`. Once in a turn, that may be the first of another list.
    #[inline]
    pub fn find_next(&mut self, fits: impl Fn(&Job) -> bool) -> bool {
        if let Some(job) = self.lists.peek() {
            return fits(job);
        }
        if std::mem::replace(&mut self.has_switched, true) {
            return false;
        }
        self.lists.charge(std::mem::take(&mut self.list_cost));
        self.lists.switch(fits)
    }

    /// Takes the job that [`Self::find_next`] has found, unless that has nothing to do in this turn.
    /// [`Self::finish`] must follow.
    #[inline]
    pub fn pop(&mut self) -> Option<Job> {
        let (job, debt_left) = self.lists.pop()?;
        if job.excess_wait > 0 {
            let others = self.len() as u32;
            self.get_flow(job.shared_flow, job.socket).refund_wait(job.excess_wait, others);
        }
        // The clients that a listener has accepted are sparse. It waits for them, so that they cannot pile up.
        if matches!(job.work, Work::Accept)
            && self.lists.current() == List::Backlog
            && self.lists.len_of(List::Sparse) > 0
        {
            self.get_flow(None, job.socket).add_debt(debt_left);
            self.lists.push_sparse(job);
            return None;
        }
        let clock = self.clock;
        let flow = self.get_flow(job.shared_flow, job.socket);
        flow.begin_share(debt_left);
        flow.begin_idle_time(clock);
        let Work::Next(shared_flow) = job.work else {
            self.mark_served(job.socket);
            return Some(job);
        };
        let job = self.pop_shared(shared_flow)?;
        self.running = Some(shared_flow);
        Some(job)
    }

    /// Takes the next job of `flow`. Out of its turn, that is part of the running job's cost.
    pub fn pop_shared(&mut self, flow: SharedFlow) -> Option<Job> {
        let job = self.shared_flows[flow as usize].1.pop_front()?;
        self.mark_served(job.socket);
        Some(job)
    }

    #[inline]
    fn mark_served(&mut self, socket: Option<SocketId>) {
        if let Some(socket) = socket {
            self.flows[socket.index()].flags |= Flags::SERVED_THIS_TURN;
            self.served.push(socket);
        }
    }

    /// The most bytes to read for one share of `socket`.
    #[inline]
    pub fn get_read_size(&self, socket: SocketId) -> usize {
        self.flows[socket.index()].read_size()
    }

    /// Charges a job that took `elapsed`, and is estimated at `estimate`. Returns its cost.
    #[inline]
    pub fn finish(
        &mut self,
        (shared_flow, socket): (Option<SharedFlow>, Option<SocketId>),
        estimate: Micros,
        elapsed: MeasuredTime,
        bytes_read: usize,
    ) -> Micros {
        let flow = self.get_flow(shared_flow, socket);
        let time = flow.add_time(to_micros(elapsed.time), to_micros(elapsed.off_cpu));
        flow.add_read(bytes_read);
        let cost = estimate.max(estimate_cost(bytes_read)).max(SHARE_COST + time);
        self.advance_clock(cost);
        self.list_cost += cost;
        if let Some(shared_flow) = self.running.take() {
            let flow = &mut self.shared_flows[shared_flow as usize].0;
            flow.settle();
            flow.add_debt(estimate.saturating_sub(SHARE_COST + time));
            flow.begin_idle_time(self.clock);
            self.schedule(shared_flow);
        }
        cost
    }

    #[inline]
    pub fn end_turn(&mut self, now: Time) {
        self.loop_time = now;
        self.lists.charge(std::mem::take(&mut self.list_cost));
    }

    /// Whether this turn has taken on a job of `socket`, and so what follows from that too.
    #[inline]
    pub fn is_served(&self, socket: SocketId) -> bool {
        self.flows[socket.index()].flags.contains(Flags::SERVED_THIS_TURN)
    }

    /// Whether more work for `socket` should wait for a share.
    pub fn is_costly(&self, socket: SocketId) -> bool {
        !self.flows[socket.index()].is_small_so_far()
    }

    /// Charges `socket` for a task or a callback that has followed from its share.
    #[inline]
    pub fn charge(&mut self, socket: SocketId, elapsed: MeasuredTime) {
        let flow = &mut self.flows[socket.index()];
        let time = flow.add_time(to_micros(elapsed.time), to_micros(elapsed.off_cpu));
        self.clock = self.clock.wrapping_add(time);
        flow.begin_idle_time(self.clock);
        // The turn was charged for the job's estimate, which covers up to a quantum.
        if time > QUANTUM {
            self.lists.charge(time - QUANTUM);
        }
    }

    #[inline]
    pub fn charge_sent(&mut self, socket: SocketId, bytes: usize) {
        self.flows[socket.index()].add_bytes(bytes);
    }

    /// Removes every job but those that wait on the selector or the clock.
    pub fn take_deferred(&mut self) -> Vec<Work> {
        let waits =
            |job: &Job| matches!(job.work, Work::Completions | Work::Accept | Work::Timeout | Work::Next(_));
        let (waiting, mut deferred): (Vec<_>, Vec<_>) = self.lists.take_all().into_iter().partition(waits);
        for (_, jobs) in &mut self.shared_flows {
            let (waiting, more): (VecDeque<_>, VecDeque<_>) = jobs.drain(..).partition(waits);
            *jobs = waiting;
            deferred.extend(more);
        }
        waiting.into_iter().for_each(|job| self.lists.push_sparse(job));
        deferred.into_iter().map(|job| job.work).collect()
    }

    pub fn shrink(&mut self) {
        self.lists.shrink();
        self.shared_flows.iter_mut().for_each(|(_, jobs)| jobs.shrink_to_fit());
    }
}
