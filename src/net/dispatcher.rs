//! A slice of socket work: one quantum of the fair queue, and then the sends and callbacks that follow from it.
//!
//! 1. A slice that begins with small requests serves nothing else, so their replies are out before any heavy work begins, even
//!    if a task writes it. Users' watches are the exception: as in Netty, each turn calls all of them.
//! 2. A flush does what is owed to the sockets that this slice served. For the others it has a budget,
//!    and what does not fit joins a shared flow.
//! 3. Short quanta cost throughput, so they are used only while something is likely to be waiting for them.
//! 4. A waiting close and a due timeout run before each client is admitted, so neither can fall behind.

use std::rc::Rc;
use std::time::Duration;

use super::id::ConnId;
use super::reactor::{Reactor, Schedule};
use super::table::SENDS_PER_BATCH;
use super::work::{
    Job, LIFE_CYCLE_COST, List, Micros, QUANTUM, SHARE_COST, SHORT_QUANTUM, SMALL_BYTES, SharedFlow, Work,
    estimate_cost, to_micros,
};
use crate::clock::Time;
use crate::selector::{Due, Event, SocketId, Token};
use crate::task::{QueueKind, Scheduler, State};

/// How long quanta stay short after a small request, a watch, a timer or a task from another thread.
const SHORT_AFTER_REQUEST: Duration = Duration::from_secs(1);
/// The same after a new client, which has yet to show whether its requests are small.
const SHORT_AFTER_ACCEPT: Duration = Duration::from_millis(10);

/// A full batch of small replies. No order can help among equal requests, so they do not pay for one.
const BATCH_COST: Micros = SENDS_PER_BATCH as Micros * (SHARE_COST + 1);

pub(crate) struct Dispatcher {
    reactor: Rc<Reactor>,
    watches: Vec<SocketId>,
    /// What the flushes of this slice may still spend on sockets that it did not serve.
    flush_budget: Micros,
    short_quanta_until: Time,
}

/// What [`Dispatcher::dispatch`] has done.
pub(crate) struct Slice {
    pub end: Time,
    /// The cost of its jobs, which is zero if it only called watches.
    pub cost: Duration,
}

impl Dispatcher {
    pub fn new(reactor: Rc<Reactor>) -> Self {
        Self { reactor, watches: Vec::new(), flush_budget: QUANTUM, short_quanta_until: Time::ZERO }
    }

    /// Whether the next turn has something to do, whatever the selector finds.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.reactor.needs_flush() || !self.reactor.work().is_empty()
    }

    #[inline]
    fn now(&self) -> Time {
        self.reactor.scheduler.remote.clock.now()
    }

    #[inline]
    fn shorten_quanta(&mut self, until: Time) {
        self.short_quanta_until = self.short_quanta_until.max(until);
    }

    /// Calls the watches and serves one slice. Returns `None` if there was nothing to do.
    pub fn dispatch(&mut self, now: Time) -> Option<Slice> {
        self.collect(now);
        let has_watches = !self.watches.is_empty();
        if has_watches {
            self.shorten_quanta(now + SHORT_AFTER_REQUEST);
        }
        for socket in self.watches.drain(..) {
            take_completions(&self.reactor, socket, usize::MAX, || true);
        }
        let quantum = if now < self.short_quanta_until { SHORT_QUANTUM } else { QUANTUM };
        self.flush_budget = 2 * quantum;
        let list = self.reactor.work().begin_turn();
        match list {
            Some(list) => Some(self.serve(list, quantum)),
            None => has_watches.then(|| Slice { end: self.now(), cost: Duration::ZERO }),
        }
    }

    /// Charges connections for the tasks that have run for them.
    #[inline]
    pub fn charge_tasks(&self) {
        for (account, elapsed) in self.reactor.scheduler.meter.take_charges() {
            self.reactor.work().charge(SocketId(account), elapsed);
        }
    }

    /// Queues what has become due.
    fn collect(&mut self, now: Time) {
        let reactor = &*self.reactor;
        self.charge_tasks();
        reactor.work().set_time(now);
        while let Some(Due { socket, token, is_ending }) = { reactor.selector().next_due() } {
            let schedule = match token {
                Token::Connection(_) if is_ending => {
                    reactor.work().push_shared(SharedFlow::Closes, Work::Completions, Some(socket));
                    continue;
                }
                Token::Connection(_) => Schedule::Connection,
                Token::Source(_) => reactor.source(socket).expect("a source outlives its socket").schedule(),
            };
            match schedule {
                Schedule::Connection | Schedule::Datagrams => reactor.work().push(socket, Work::Completions),
                Schedule::Listener => reactor.work().push(socket, Work::Accept),
                Schedule::EveryTurn => self.watches.push(socket),
            }
        }
        self.queue_timeout(now);
    }

    #[inline]
    fn queue_timeout(&self, now: Time) {
        let reactor = &*self.reactor;
        if reactor.scheduler.has_due_timeout(now) && !reactor.work().has_jobs_of(SharedFlow::Timeouts) {
            reactor.work().push_shared(SharedFlow::Timeouts, Work::Timeout, None);
        }
    }

    fn serve(&mut self, list: List, quantum: Micros) -> Slice {
        let began = self.now();
        self.reactor.table.set_dispatch_time(began);
        if self.reactor.work().len() > 1 {
            self.reactor.scheduler.meter.sample_cpu_time(began);
        }
        let (mut now, mut spent, mut sends_and_writes) = (began, 0, 0);
        while to_micros(now - began) < QUANTUM
            && self.reactor.work().find_next(|job| fits_slice(job, spent, quantum))
        {
            let Some(job) = self.reactor.work().pop() else { continue };
            if !job.is_small && spent + job.estimate < quantum {
                self.announce_next_read();
            }
            if job.admits_clients() {
                self.shorten_quanta(now + SHORT_AFTER_ACCEPT);
            }
            let (flow, estimate) = ((job.shared_flow, job.socket), job.estimate);
            let mut accept_cost = 0;
            let bytes_read = self.run_job(job, now, &mut || {
                accept_cost += LIFE_CYCLE_COST;
                spent + accept_cost.max(to_micros(self.now() - now)) < quantum
            });
            let job_began = std::mem::replace(&mut now, self.now());
            let elapsed = self.reactor.scheduler.meter.measure(job_began, now);
            let cost = self.reactor.work().finish(flow, estimate.max(accept_cost), elapsed, bytes_read);
            spent += cost;
            if matches!(flow.0, Some(SharedFlow::Sends | SharedFlow::FanOut)) {
                sends_and_writes += cost;
            }
        }
        self.reactor.work().end_turn(now);
        if list == List::Small || self.reactor.scheduler.has_due_timer_or_remote_work(now) {
            self.shorten_quanta(now + SHORT_AFTER_REQUEST);
        }
        // A request may well lead to a send on another connection, as in a proxy.
        let batch_cost = if list == List::Small { BATCH_COST } else { quantum };
        self.flush_budget += (spent - sends_and_writes).min(2 * batch_cost);
        Slice { end: now, cost: Duration::from_micros(spent.into()) }
    }

    /// Lets the selector make the next job's read in the system call of this one's send.
    #[inline]
    fn announce_next_read(&self) {
        let work = self.reactor.work();
        if let Some(&Job { work: Work::Completions, socket: Some(socket), .. }) = work.peek() {
            let read_size = work.get_read_size(socket);
            drop(work);
            self.reactor.selector().hint_next_read(socket, read_size);
        }
    }

    /// Returns the bytes that were read. `may_accept` is asked after each client.
    #[inline]
    fn run_job(&self, job: Job, now: Time, may_accept: &mut dyn FnMut() -> bool) -> usize {
        if job.admits_clients() {
            self.free_resources(now);
        }
        let frees_resources = matches!(job.shared_flow, Some(SharedFlow::Closes | SharedFlow::Timeouts));
        let first_callback = frees_resources.then(|| self.reactor.table.dispatch_queue_len());
        let mut bytes_read = 0;
        match (job.work, job.socket) {
            (Work::Completions | Work::Accept, Some(socket)) => {
                let read_size = self.reactor.work().get_read_size(socket);
                bytes_read = take_completions(&self.reactor, socket, read_size, || {
                    let accepts_more = may_accept();
                    if accepts_more {
                        self.free_resources(now);
                    }
                    accepts_more
                });
            }
            (Work::Timeout, _) => {
                self.reactor.scheduler.run_timeout(now);
                self.queue_timeout(now);
            }
            (work, _) => self.reactor.do_deferred(work),
        }
        if let Some(id) = first_callback.and_then(|index| self.reactor.table.take_to_dispatch(index)) {
            self.complete_close(id);
        }
        bytes_read
    }

    /// Makes the callbacks that a close or a timeout has caused, and the last send that `on_close` waits for. They
    /// are most of its cost, so they are timed with it.
    fn complete_close(&self, id: ConnId) {
        self.reactor.run_queued_callbacks(id);
        let index = self.reactor.table.dispatch_queue_len();
        self.reactor.with(id, |conn| conn.state.is_closing().then(|| conn.send_part()));
        if let Some(id) = self.reactor.table.take_to_dispatch(index) {
            self.reactor.run_queued_callbacks(id);
        }
    }

    /// Runs a waiting close and a due timeout (4).
    fn free_resources(&self, now: Time) {
        for flow in [SharedFlow::Closes, SharedFlow::Timeouts] {
            if let Some(job) = { self.reactor.work().pop_shared(flow) } {
                self.run_job(job, now, &mut || false);
            }
        }
    }

    /// Makes one send for each connection that was written to, and the callbacks that are owed, as far
    /// as they are this slice's (2).
    pub fn flush(&mut self) {
        self.run_callbacks();
        let budget = &mut self.flush_budget;
        self.reactor.table.retain_sends(|work, id, socket, bytes| {
            if !work.is_served(socket) {
                if *budget == 0 {
                    work.defer_send(id, socket, bytes);
                    return false;
                }
                *budget = budget.saturating_sub(estimate_cost(bytes));
            }
            true
        });
        self.reactor.send_all();
        self.run_callbacks();
        // The next slice may be of small requests, and must not carry these.
        self.reactor.table.retain_sends(|work, id, socket, bytes| {
            if bytes >= SMALL_BYTES {
                work.defer_transfer(id, socket);
            }
            bytes < SMALL_BYTES
        });
        self.reactor.end_flush();
    }

    #[inline]
    fn run_callbacks(&mut self) {
        let count = self.reactor.table.dispatch_queue_len();
        if count == 0 {
            return;
        }
        let (table, mut now) = (&self.reactor.table, self.now());
        for id in std::iter::from_fn(|| table.next_to_dispatch()).take(count) {
            let socket = table.socket(id);
            let is_served = socket.is_some_and(|socket| table.work().is_served(socket));
            if !is_served && self.flush_budget == 0 {
                table.work().push_shared(SharedFlow::Closes, Work::Callbacks(id), socket);
                continue;
            }
            self.reactor.run_queued_callbacks(id);
            let began = std::mem::replace(&mut now, self.now());
            match socket {
                Some(socket) if is_served => {
                    let elapsed = self.reactor.scheduler.meter.measure(began, now);
                    table.work().charge(socket, elapsed);
                }
                _ => self.flush_budget = self.flush_budget.saturating_sub(1 + to_micros(now - began)),
            }
        }
    }
}

/// Whether a slice that has `spent` this much goes on with `job`. One that fills a quantum by itself gets its own
/// slice, so that the replies before it do not wait for it.
#[inline]
fn fits_slice(job: &Job, spent: Micros, quantum: Micros) -> bool {
    if job.is_small { spent < BATCH_COST } else { spent == 0 || spent.max(job.estimate) < quantum }
}

/// Queues `rest`, the continuation of the running task, behind the other tasks and the sockets' share of the time,
/// or for the next share of a costly connection that the task was [charged](crate::Conn::charge_task) to. A full queue does not refuse it.
///
/// # Panics
/// If this thread runs no loop.
pub fn yield_task(rest: impl FnOnce() + 'static) {
    let scheduler = Scheduler::in_task();
    if let Some(rest) = wait_for_share(&scheduler, rest) {
        let requeue = move || _ = Scheduler::in_task().post(rest);
        if let Err(rejected) = scheduler.push(QueueKind::Tail, requeue) {
            rejected.into_inner()();
        }
    }
}

/// If the running task works for a costly connection, has the `rest` of it wait for that connection's next
/// share, and otherwise hands it back.
fn wait_for_share<F: FnOnce() + 'static>(scheduler: &Scheduler, rest: F) -> Option<F> {
    let Some((account, elapsed)) = scheduler.meter.take_running() else { return Some(rest) };
    let (reactor, socket) = (Reactor::in_task(), SocketId(account));
    reactor.work().charge(socket, elapsed);
    if scheduler.remote.state() >= State::ShuttingDown || !reactor.work().is_costly(socket) {
        return Some(rest);
    }
    let metered = move || {
        Scheduler::in_task().meter.start(account);
        rest();
    };
    let post = Box::new(|| _ = Scheduler::in_task().post(metered));
    reactor.work().push(socket, Work::Call(post));
    None
}

/// Hands one share of a socket's completions to its owner, and returns the bytes that were read.
/// `may_accept` is asked after each client.
#[inline]
fn take_completions(
    reactor: &Reactor,
    socket: SocketId,
    read_size: usize,
    mut may_accept: impl FnMut() -> bool,
) -> usize {
    let (mut limit, mut bytes) = (read_size, 0);
    while let Some((token, event)) =
        { reactor.selector().next_completion(socket, crate::memory::limit_read_len(limit)) }
    {
        let is_client = matches!(event, Event::Accepted(_));
        match &event {
            Event::Received(buffer) => bytes += buffer.len(),
            Event::Spliced(length) => bytes += length,
            _ => {}
        }
        reactor.on_completion(token, event);
        limit = if is_client && !may_accept() { 0 } else { read_size.saturating_sub(bytes) };
    }
    bytes
}
