//! The fan-out workload: one connection publishes, and latency is measured from publish to delivery.
//!
//! A batch is published when every subscriber has received the previous one.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::connection::{ConnectFn, Connection};
use super::exchange::CHUNK_SIZE;
use super::generator::{LoadGenerator, RunResult};
use super::poller::{EVENT_BATCH, Poller, WaitConfig};
use super::reply_error::ReplyError;
use super::stats::Latencies;
use super::workload::Workload;

/// The delay before the first publish, for servers that do not acknowledge a subscription.
const SUBSCRIBE_DELAY: Duration = Duration::from_millis(20);

pub struct FanOutGenerator<'a> {
    workload: &'a Workload,
    timeout: Duration,
    poller: Poller,
    subscribers: Vec<Connection>,
    /// Its input is discarded.
    publisher: Connection,
    buffer: Vec<u8>,
}

impl<'a> FanOutGenerator<'a> {
    pub fn connect(
        server: SocketAddr,
        connect: ConnectFn<'_>,
        workload: &'a Workload,
        wait_config: WaitConfig,
    ) -> Result<Self> {
        let poller = Poller::new(wait_config)?;
        let open_connection = |index| {
            let transport = match &workload.subscribe {
                Some(subscribe) if index < workload.connections => subscribe.wrap_transport(connect(server)?),
                _ => connect(server)?,
            };
            let mut connection = Connection::new(transport, workload.exchange.cursor(0), workload.depth);
            connection.wait_connected(wait_config.timeout)?;
            poller.register(&*connection.transport, index)?;
            Ok(connection)
        };
        let subscribers = (0..workload.connections).map(open_connection).collect::<Result<_>>()?;
        let publisher = open_connection(workload.connections)?;
        std::thread::sleep(SUBSCRIBE_DELAY);
        Ok(Self {
            workload,
            timeout: wait_config.timeout,
            poller,
            subscribers,
            publisher,
            buffer: vec![0; CHUNK_SIZE],
        })
    }

    /// Publishes `depth` messages, and waits for every delivery. Returns the generator's idle time.
    fn publish_batch(&mut self, latencies: &mut Latencies) -> Result<Duration> {
        let Workload { depth, exchange, .. } = self.workload;
        let published = Instant::now();
        let mut idle = Duration::ZERO;
        (0..*depth).for_each(|_| self.publisher.queue_without_reply(exchange));
        self.publisher.flush(exchange)?;
        for subscriber in &mut self.subscribers {
            (0..*depth).for_each(|_| subscriber.expect_reply(published));
        }
        let expected_count = latencies.count() + (depth * self.subscribers.len()) as u64;
        let mut events = Vec::with_capacity(EVENT_BATCH);
        let mut last_delivery = published;
        while latencies.count() < expected_count {
            let now = Instant::now();
            self.poller.poll(&mut events)?;
            if events.is_empty() {
                self.poller.wait(last_delivery + self.timeout)?;
                idle += now.elapsed();
            }
            for event in events.drain(..) {
                let Some(subscriber) = self.subscribers.get_mut(event.data.u64() as usize) else {
                    self.publisher.discard_input(&mut self.buffer)?;
                    self.publisher.flush(exchange)?;
                    continue;
                };
                let mut delivered = None;
                subscriber.receive_replies(exchange, &mut self.buffer, |published| {
                    last_delivery = *delivered.get_or_insert_with(Instant::now);
                    latencies.record(last_delivery - published);
                })?;
            }
            ensure!(now < last_delivery + self.timeout, ReplyError::Timeout(self.timeout));
        }
        Ok(idle)
    }
}

impl LoadGenerator for FanOutGenerator<'_> {
    fn run(&mut self, duration: Duration) -> Result<RunResult> {
        let start = Instant::now();
        let mut latencies = Latencies::default();
        let mut idle = self.publish_batch(&mut latencies)?;
        while start.elapsed() < duration {
            idle += self.publish_batch(&mut latencies)?;
        }
        let elapsed = start.elapsed();
        Ok(RunResult {
            latencies,
            elapsed,
            min_connection_share: None,
            is_generator_bound: RunResult::is_saturated(idle, elapsed),
        })
    }
}
