//! A snapshot of the counters of one or more loops.

use std::time::Duration;

use crate::counters::{CLOSE_REASON_SLOTS, TURN_BUCKETS};
use crate::stream::CloseReason;
use crate::task::{QueueKind, Remote};

macro_rules! metrics {
    ($remote:ident, $counters:ident; $($(#[$doc:meta])+ $name:ident: $type:ty = $value:expr,)+) => {
        /// The counters of one loop, or their sum for a group. Totals count from the loop's start, so
        /// subtract two snapshots for a rate.
        ///
        /// Fields are read one by one while the loop runs, so the snapshot is not atomic. A duration is added
        /// when its interval ends.
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Metrics {
            $($(#[$doc])+ pub $name: $type,)+
            closed: [u64; CLOSE_REASON_SLOTS],
            turn_times: [u64; TURN_BUCKETS],
        }

        impl Metrics {
            pub(super) fn from_loops<'a>(loops: impl IntoIterator<Item = &'a Remote>) -> Self {
                let mut sum = Self::default();
                for $remote in loops {
                    let $counters = &$remote.counters;
                    $(sum.$name += $value;)+
                    let totals = sum.closed.iter_mut().chain(&mut sum.turn_times);
                    let counts = $counters.closed.iter().chain(&$counters.turn_times);
                    for (total, count) in totals.zip(counts) {
                        *total += count.get();
                    }
                }
                sum
            }
        }
    };
}

metrics! {
    remote, counters;
    /// Turns completed.
    turns: u64 = counters.turns.get(),
    /// Time spent on sockets: handlers, reads and sends.
    io_time: Duration = counters.io_time.time(),
    /// Time spent on tasks, timers and tail tasks.
    task_time: Duration = counters.task_time.time(),
    /// Time spent spinning for work.
    spin_time: Duration = counters.spin_time.time(),
    /// Time spent asleep.
    sleep_time: Duration = counters.sleep_time.time(),
    /// Tasks and tail tasks started.
    tasks: u64 = counters.tasks_run.iter().map(|count| count.get()).sum::<u64>(),
    /// Tasks that are waiting now.
    pending_tasks: u64 = remote.pending(QueueKind::Task) as u64,
    /// Tail tasks that are waiting now.
    pending_tail_tasks: u64 = remote.pending(QueueKind::Tail) as u64,
    /// Timers that are set now, the library's own included.
    pending_timers: u64 = counters.pending_timers.get(),
    /// Timers that expired.
    timers_fired: u64 = counters.timers_fired.get(),
    /// The total time from those timers' deadlines until they were moved to the task queue.
    timer_lateness: Duration = counters.timer_lateness.time(),
    /// Connections that are open now.
    connections: u64 = counters.connections.get(),
    /// Bytes read from connections.
    bytes_received: u64 = counters.bytes_received.get(),
    /// Bytes that the kernel accepted from connections' send queues.
    bytes_sent: u64 = counters.bytes_sent.get(),
    /// Sends on connections. Each may carry many writes.
    sends: u64 = counters.sends.get(),
    /// Bytes in the connections' send queues now.
    queued_output: u64 = counters.queued_output.get(),
    /// Bytes that were written and then dropped, other than by an `abort`.
    undelivered_bytes: u64 = counters.undelivered_bytes.get(),
    /// Times that receiving was stopped because a paused connection got more input.
    pauses: u64 = counters.pauses.get(),
    /// Times that a receive found the ring's buffers all in use. Nothing is lost by that.
    buffer_exhaustions: u64 = counters.buffer_exhaustions.get(),
    /// System calls that the loop made to wait and for its connections' I/O.
    system_calls: u64 = counters.system_calls.get(),
    /// Times that another thread wrote to the eventfd to wake the loop.
    wakeups: u64 = remote.wakeups(),
    /// Tasks and callbacks that were seen to pass the [stall threshold](crate::Builder::stall_threshold),
    /// whether they were reported or not.
    stalls: u64 = counters.stalls.get(),
}

impl Metrics {
    /// How many connections have closed for each [reason](CloseReason::name).
    pub fn closed_connections(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        CloseReason::NAMES.iter().copied().zip(self.closed)
    }

    /// A histogram of turn durations, excluding the wait for work. An event that arrives during a turn waits
    /// for its end, so the highest non-empty bucket shows the worst delay that the loop has added.
    ///
    /// Each item is a bucket's inclusive upper bound and its count, which is not cumulative. The bounds
    /// double from 1 µs to about 4 s, and the last is [`Duration::MAX`].
    pub fn turn_times(&self) -> impl Iterator<Item = (Duration, u64)> + use<> {
        let limits = (0..TURN_BUCKETS - 1).map(|bucket| Duration::from_micros(1 << bucket));
        limits.chain([Duration::MAX]).zip(self.turn_times)
    }

    /// The percentage of busy time spent on I/O, for comparison with the configured I/O ratio. `None` before
    /// any work.
    pub fn io_ratio(&self) -> Option<f64> {
        let working = self.io_time + self.task_time;
        (!working.is_zero()).then(|| 100.0 * self.io_time.div_duration_f64(working))
    }
}
