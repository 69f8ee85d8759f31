//! The parameters of a workload.

use std::fmt;
use std::sync::Arc;

use super::exchange::Exchange;
use super::hello::Hello;
use super::units;

/// When requests are sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LoadPattern {
    /// Closed loop: each reply triggers the next request.
    Closed,
    /// Open loop: requests are due at a fixed rate, independent of the replies.
    Open { per_second: u64 },
    /// Like `Closed`, with a new connection for every request.
    Churn,
    /// One request on each connection, which then stays idle.
    Idle,
    /// An additional connection publishes the requests, and every other connection receives a reply to each.
    FanOut,
}

#[derive(Clone, Debug)]
pub struct Workload {
    pub pattern: LoadPattern,
    pub connections: usize,
    /// The maximum number of in-flight requests per connection.
    pub depth: usize,
    pub exchange: Exchange,
    /// The exchange of a concurrent `ProbeClient`. If it is set, the reported latencies are the probe's.
    pub probe: Option<Exchange>,
    /// The subscribe request of each fan-out subscriber.
    pub subscribe: Option<Arc<Hello>>,
}

impl Workload {
    /// Echoes of `size` bytes, one at a time on each connection.
    pub fn echo(pattern: LoadPattern, connections: usize, size: usize) -> Self {
        Self { pattern, connections, depth: 1, exchange: Exchange::echo(size), probe: None, subscribe: None }
    }

    pub fn with_depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    pub fn with_probe(self, exchange: Exchange) -> Self {
        Self { probe: Some(exchange), ..self }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let connections = units::format_count(self.connections as f64);
        let plural = units::plural_suffix(self.connections);
        let size = units::format_bytes(self.exchange.request_len() as f64);
        if self.probe.is_some() {
            f.write_str("one quiet client beside ")?;
        }
        let noun = if self.pattern == LoadPattern::FanOut { "subscriber" } else { "connection" };
        write!(f, "{connections} {noun}{plural}, {size}")?;
        if self.depth > 1 {
            write!(f, ", {} deep", self.depth)?;
        }
        match self.pattern {
            LoadPattern::Closed | LoadPattern::FanOut => Ok(()),
            LoadPattern::Open { per_second } => write!(f, ", {}/s", units::format_count(per_second as f64)),
            LoadPattern::Churn => f.write_str(", reconnecting for each request"),
            LoadPattern::Idle => f.write_str(" once, then silent"),
        }
    }
}
