//! Computes the due time of each request in a run. It does no I/O, and takes the time as an argument.

use std::time::{Duration, Instant};

use super::workload::LoadPattern;

/// How long after `end` an open-loop run may still send overdue requests.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);

/// A request that is scheduled later than this after its due time counts as generator lag.
const MAX_SEND_LAG: Duration = Duration::from_micros(200);

pub struct Schedule {
    pattern: LoadPattern,
    start: Instant,
    end: Instant,
    /// The number of requests issued on each connection.
    issued: Vec<u64>,
    /// Open loop: request `n` belongs to connection `n % connections`, and this is the next `n`.
    scheduled_count: u64,
    late_count: u64,
}

impl Schedule {
    pub fn new(pattern: LoadPattern, connections: usize, start: Instant, duration: Duration) -> Self {
        let issued = vec![0; connections];
        Self { pattern, start, end: start + duration, issued, scheduled_count: 0, late_count: 0 }
    }

    /// Issues the connection's next request and returns its due time, if it is due at `now`.
    pub fn take_due(&mut self, connection: usize, now: Instant) -> Option<Instant> {
        let issued = self.issued[connection];
        let due = match self.pattern {
            LoadPattern::Open { .. } => {
                let number = issued * self.issued.len() as u64 + connection as u64;
                self.open_loop_due(number, now).filter(|due| *due <= now)?
            }
            _ if issued == 0 || now < self.end => now,
            _ => return None,
        };
        self.issued[connection] += 1;
        Some(due)
    }

    /// The due time of the next open-loop request.
    pub fn next_send_time(&self, now: Instant) -> Option<Instant> {
        self.open_loop_due(self.scheduled_count, now)
    }

    /// If the next open-loop request is due at `now`, advances the schedule and returns its connection.
    pub fn pop_due_connection(&mut self, now: Instant) -> Option<usize> {
        let lag = now.checked_duration_since(self.next_send_time(now)?)?;
        self.late_count += u64::from(lag > MAX_SEND_LAG);
        self.scheduled_count += 1;
        Some(((self.scheduled_count - 1) % self.issued.len() as u64) as usize)
    }

    /// The fraction of open-loop requests that the generator scheduled more than `MAX_SEND_LAG` late.
    pub fn late_share(&self) -> f64 {
        self.late_count as f64 / self.scheduled_count.max(1) as f64
    }

    /// The lowest request count of any connection, divided by the mean.
    pub fn min_connection_share(&self) -> Option<f64> {
        let least = self.issued.iter().min()?;
        let total = self.issued.iter().sum::<u64>();
        (total > 0).then(|| (least * self.issued.len() as u64) as f64 / total as f64)
    }

    fn open_loop_due(&self, number: u64, now: Instant) -> Option<Instant> {
        let LoadPattern::Open { per_second } = self.pattern else { return None };
        let due = self.start + Duration::from_nanos((number as f64 * 1e9 / per_second as f64) as u64);
        (due < self.end && now < self.end + CATCH_UP_TIMEOUT).then_some(due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overdue_request_keeps_its_due_time() {
        let start = Instant::now();
        let millis = Duration::from_millis;
        let mut schedule = Schedule::new(LoadPattern::Open { per_second: 1000 }, 2, start, millis(6));
        assert_eq!(schedule.take_due(1, start), None);
        let overdue: Vec<_> = std::iter::from_fn(|| schedule.take_due(1, start + millis(100))).collect();
        assert_eq!(overdue, [1, 3, 5].map(|due| start + millis(due)));
    }
}
