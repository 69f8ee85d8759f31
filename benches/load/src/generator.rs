//! The load generator: one thread that sends requests and measures their latency.
//!
//! A small request costs one send, one receive and no allocation.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::event::epoll::{Event, EventData, EventFlags};

use super::connection::{ConnectFn, Connection};
use super::exchange::CHUNK_SIZE;
use super::poller::{EVENT_BATCH, Poller, WaitConfig};
use super::reply_error::ReplyError;
use super::schedule::Schedule;
use super::stats::Latencies;
use super::workload::{LoadPattern, Workload};

/// The number of concurrent connects. It is below the smallest common listen backlog.
const CONNECT_BATCH: usize = 100;

/// Open-loop requests sent between two polls for replies.
const SEND_BATCH: usize = 16;

/// A set of open connections that can generate load.
pub trait LoadGenerator {
    /// Sends requests for `duration`, then waits for the outstanding replies.
    fn run(&mut self, duration: Duration) -> Result<RunResult>;
}

/// The client-side measurements of one run.
pub struct RunResult {
    pub latencies: Latencies,
    pub elapsed: Duration,
    pub min_connection_share: Option<f64>,
    /// The generator was the bottleneck: it was saturated, or lagged behind its schedule.
    pub is_generator_bound: bool,
}

impl RunResult {
    /// Whether the generator's `idle` time was under 5% of `elapsed`.
    pub fn is_saturated(idle: Duration, elapsed: Duration) -> bool {
        idle < elapsed / 20
    }
}

pub struct RequestGenerator<'a> {
    server: SocketAddr,
    connect: ConnectFn<'a>,
    workload: &'a Workload,
    wait_config: WaitConfig,
    poller: Poller,
    connections: Vec<Connection>,
    buffer: Vec<u8>,
}

/// The state of one run, which starts and ends with nothing in flight.
struct RunState {
    schedule: Schedule,
    latencies: Latencies,
    reconnects: bool,
    in_flight_count: usize,
    last_progress: Instant,
    idle: Duration,
}

impl<'a> RequestGenerator<'a> {
    /// Opens the workload's connections and completes a request on each.
    pub fn connect(
        server: SocketAddr,
        connect: ConnectFn<'a>,
        workload: &'a Workload,
        wait_config: WaitConfig,
    ) -> Result<Self> {
        let poller = Poller::new(wait_config)?;
        let connections = Vec::with_capacity(workload.connections);
        let mut generator =
            Self { server, connect, workload, wait_config, poller, connections, buffer: vec![0; CHUNK_SIZE] };
        for first in (0..workload.connections).step_by(CONNECT_BATCH) {
            let batch = first..workload.connections.min(first + CONNECT_BATCH);
            for index in batch.clone() {
                let cursor = workload.exchange.cursor(index);
                generator.connections.push(Connection::new(connect(server)?, cursor, workload.depth));
                generator.register(index)?;
            }
            generator.run_requests(LoadPattern::Closed, batch, Duration::ZERO)?;
        }
        Ok(generator)
    }

    fn run_requests(
        &mut self,
        pattern: LoadPattern,
        first_senders: Range<usize>,
        duration: Duration,
    ) -> Result<RunState> {
        let mut events = Vec::with_capacity(EVENT_BATCH);
        let mut run = RunState::new(pattern, self.connections.len(), duration);
        for index in first_senders {
            self.send_due(&mut run, index, Instant::now())?;
        }
        loop {
            let now = self.send_scheduled(&mut run)?;
            let next_send_time = run.schedule.next_send_time(now);
            if run.in_flight_count == 0 && next_send_time.is_none() {
                return Ok(run);
            }
            if !self.process_events(&mut run, &mut events)? {
                self.poller.wait(next_send_time.unwrap_or(run.last_progress + self.wait_config.timeout))?;
                run.idle += now.elapsed();
            }
            let is_overdue = run.in_flight_count > 0 && now >= run.last_progress + self.wait_config.timeout;
            ensure!(!is_overdue, ReplyError::Timeout(self.wait_config.timeout));
        }
    }

    /// Sends up to `SEND_BATCH` open-loop requests that are due, and returns the current time.
    fn send_scheduled(&mut self, run: &mut RunState) -> Result<Instant> {
        let mut now = Instant::now();
        for _ in 0..SEND_BATCH {
            let Some(index) = run.schedule.pop_due_connection(now) else { break };
            self.send_due(run, index, now)?;
            now = Instant::now();
        }
        Ok(now)
    }

    /// Reads from and writes to the sockets that are ready. Returns whether there were any.
    fn process_events(&mut self, run: &mut RunState, events: &mut Vec<Event>) -> Result<bool> {
        self.poll(events)?;
        let mut made_progress = !events.is_empty() && !self.polls_socket_directly();
        // Batching all reads before all writes costs less kernel time than alternating them.
        for &event in events.iter() {
            made_progress |= self.handle_readable(run, event)?;
        }
        for event in events.drain(..) {
            self.send_due(run, event.data.u64() as usize, Instant::now())?;
        }
        Ok(made_progress)
    }

    /// Returns whether any read succeeded.
    fn handle_readable(&mut self, run: &mut RunState, event: Event) -> Result<bool> {
        let index = event.data.u64() as usize;
        let flags = event.flags;
        let connection = &mut self.connections[index];
        let exchange = &self.workload.exchange;
        if self.workload.pattern == LoadPattern::Churn && connection.in_flight() == 0 {
            return Ok(false); // No request is in flight, so EOF is not an error.
        }
        let mut answered_at = None;
        let mut record = |due| run.record(due, *answered_at.get_or_insert_with(Instant::now));
        let has_read = flags.intersects(EventFlags::IN | EventFlags::ERR | EventFlags::HUP)
            && connection.receive_replies(exchange, &mut self.buffer, &mut record)?;
        // With edge triggering, a FIN that arrives with the last bytes raises no second event.
        if flags.contains(EventFlags::RDHUP) && connection.in_flight() > 0 {
            connection.receive_replies(exchange, &mut self.buffer, record)?;
        }
        Ok(has_read)
    }

    /// Sends the connection's due requests in one write, up to `depth` in flight.
    fn send_due(&mut self, run: &mut RunState, index: usize, now: Instant) -> Result<()> {
        let Workload { depth, exchange, .. } = self.workload;
        let connection = &mut self.connections[index];
        let mut needs_socket = connection.has_final_reply();
        while connection.in_flight() < *depth {
            let Some(due) = run.schedule.take_due(index, now) else { break };
            needs_socket |= run.reconnects;
            connection.queue_request(exchange, due);
            if run.in_flight_count == 0 {
                run.last_progress = now;
            }
            run.in_flight_count += 1;
        }
        if connection.in_flight() == 0 {
            return Ok(());
        }
        if needs_socket {
            connection.reconnect((self.connect)(self.server)?, exchange);
            self.register(index)?;
        }
        let sent = self.connections[index].flush(exchange);
        // The write can fail with a reset while the final reply is still unread. Read it, then reconnect.
        let readable = Event { flags: EventFlags::IN, data: EventData::new_u64(index as u64) };
        if sent.is_err()
            && self.handle_readable(run, readable).is_ok()
            && self.connections[index].has_final_reply()
        {
            return self.send_due(run, index, now);
        }
        sent
    }

    /// A single socket is busy-polled with `read`, since epoll would add latency to each round trip.
    fn polls_socket_directly(&self) -> bool {
        self.wait_config.spin && self.workload.connections == 1
    }

    fn register(&self, index: usize) -> Result<()> {
        if self.polls_socket_directly() {
            return Ok(());
        }
        self.poller.register(&*self.connections[index].transport, index)
    }

    fn poll(&self, events: &mut Vec<Event>) -> Result<()> {
        if self.polls_socket_directly() {
            events.push(Event { flags: EventFlags::IN, data: EventData::new_u64(0) });
            return Ok(());
        }
        self.poller.poll(events)
    }
}

impl LoadGenerator for RequestGenerator<'_> {
    fn run(&mut self, duration: Duration) -> Result<RunResult> {
        let pattern = self.workload.pattern;
        let start = Instant::now();
        let is_closed_loop = matches!(pattern, LoadPattern::Closed | LoadPattern::Churn);
        let first_senders = if is_closed_loop { 0..self.connections.len() } else { 0..0 };
        let run = self.run_requests(pattern, first_senders, duration)?;
        std::thread::sleep(duration.saturating_sub(start.elapsed()));
        let elapsed = start.elapsed();
        let never_idle = pattern != LoadPattern::Idle && RunResult::is_saturated(run.idle, elapsed);
        Ok(RunResult {
            elapsed,
            min_connection_share: run.schedule.min_connection_share(),
            is_generator_bound: never_idle || run.schedule.late_share() > 0.05,
            latencies: run.latencies,
        })
    }
}

impl RunState {
    fn new(pattern: LoadPattern, connections: usize, duration: Duration) -> Self {
        let latencies = Latencies::default();
        let start = Instant::now();
        let schedule = Schedule::new(pattern, connections, start, duration);
        let reconnects = pattern == LoadPattern::Churn;
        Self {
            schedule,
            latencies,
            reconnects,
            in_flight_count: 0,
            last_progress: start,
            idle: Duration::ZERO,
        }
    }

    fn record(&mut self, due: Instant, answered: Instant) {
        self.latencies.record(answered - due);
        self.in_flight_count -= 1;
        self.last_progress = answered;
    }
}
