//! The guarantees of docs/fairness.md, for random mixes of flows whose calls take from 1 µs to 10 ms.

mod simulation;

use fastrand::Rng;

use self::simulation::{FlowSpec, Kind, Totals, simulate};
use super::for_each_seed;
use crate::backend::Backend;
use crate::net::QUANTUM;

/// The most that the loop adds to a call's measured time, for its system calls.
const MAX_OVERHEAD: u64 = 16;

/// Backlogged connections in a crowded mix. An equal share beside them is less than 3% of the loop.
const CROWD_SIZE: usize = 40;

struct Mix {
    specs: Vec<FlowSpec>,
    io_ratio: u32,
    is_crowded: bool,
    /// The longest that a socket's call can hold the loop. An accept also runs a close and a timeout.
    max_call: u64,
    /// The same for the tasks.
    max_task_batch: u64,
}

/// Every order of magnitude from `min` to `max` is as likely.
fn draw_cost(rng: &mut Rng, min: u64, max: u64) -> u64 {
    (min as f64 * (max as f64 / min as f64).powf(rng.f64())).round() as u64
}

fn draw_mix(seed: u64) -> Mix {
    let rng = &mut Rng::with_seed(seed);
    let is_crowded = seed % 3 == 2;
    // The number of calls that it takes to compare two flows is the ratio of their costs.
    let (min_cost, max_cost) =
        if is_crowded { (30, 1000) } else { [(1, 300), (1, 10_000), (30, 10_000)][rng.usize(..3)] };
    let backlogged = |kind, cost| FlowSpec { kind, cost, client_count: 1, think_time: None };
    let (count, shared_cost) =
        (if is_crowded { CROWD_SIZE } else { rng.usize(2..=3) }, draw_cost(rng, 200, 1000));
    let draw = |rng: &mut Rng| draw_cost(rng, min_cost, max_cost);
    let mut specs = Vec::new();
    for _ in 0..count {
        specs.push(backlogged(Kind::Connection, if is_crowded { shared_cost } else { draw(rng) }));
    }
    let listener = Kind::Listener { close_cost: draw(rng) };
    for (kind, client_count) in [(Kind::Udp, 8), (listener, 4), (Kind::FanOut, 1), (Kind::Timeouts, 1)] {
        if rng.bool() {
            specs.push(FlowSpec { client_count, ..backlogged(kind, draw(rng)) });
        }
    }

    // A connection that needs a quarter of an equal share, or less.
    let cost = draw_cost(rng, 1, max_cost / 4);
    let think_time = Some(4 * (cost + MAX_OVERHEAD) * (specs.len() as u64 + 4));
    specs.push(FlowSpec { think_time, ..backlogged(Kind::Connection, cost) });
    // A UDP socket that needs 4% of the loop, or less.
    let (cost, client_count) = (draw_cost(rng, 1, 30), 16);
    let think_time = Some(25 * (cost + MAX_OVERHEAD) * client_count as u64);
    specs.push(FlowSpec { kind: Kind::Udp, cost, client_count, think_time });

    let get_cost = |spec: &FlowSpec| match spec.kind {
        Kind::Listener { close_cost } => spec.cost + close_cost,
        _ => spec.cost,
    };
    let timeout_cost = specs.iter().find(|spec| spec.kind == Kind::Timeouts).map_or(0, |spec| spec.cost);
    let max_call = specs.iter().map(get_cost).max().unwrap() + timeout_cost;
    let (task, max_task_batch) = match (rng.usize(..4), draw(rng)) {
        (0, _) => (None, 0),
        (1, cost) => (Some(backlogged(Kind::Timer, cost)), cost),
        (2, cost) => (Some(backlogged(Kind::Future, cost)), cost),
        (_, cost) => (Some(backlogged(Kind::Task, cost.div_ceil(64))), cost + 64),
    };
    let io_ratio = [25, 50, 75][rng.usize(..3)];
    if let Some(task) = task {
        // The sockets then have only their ratio of the loop to share.
        for think_time in specs.iter_mut().filter_map(|spec| spec.think_time.as_mut()) {
            *think_time = *think_time * 100 / u64::from(io_ratio);
        }
        specs.push(task);
    }
    Mix { specs, io_ratio, is_crowded, max_call, max_task_batch }
}

impl Mix {
    fn select<'a>(
        &'a self,
        totals: &'a [Totals],
        filter: fn(&FlowSpec) -> bool,
    ) -> Vec<(&'a FlowSpec, &'a Totals)> {
        self.specs.iter().zip(totals).filter(|(spec, _)| filter(spec)).collect()
    }

    /// What one slice can take: a quantum, and the calls that began in it.
    fn max_slice(&self) -> u64 {
        2 * u64::from(QUANTUM) + self.max_call
    }

    /// A sparse flow waits for the slice that is running, and the backlog gets as much time as the sparse flows.
    fn check_sparse_flows(&self, totals: &[Totals]) {
        let sparse = self.select(totals, |spec| spec.think_time.is_some());
        let get_burst = |(spec, _): &(&FlowSpec, _)| (spec.cost + MAX_OVERHEAD) * spec.client_count as u64;
        // In a crowd, flows of many clients take their time from the sparse list, and the backlog is owed as much.
        let slice_count = if self.is_crowded { 3 } else { 2 };
        let limit = slice_count * self.max_slice() + sparse.iter().map(get_burst).sum::<u64>();
        for (spec, totals) in sparse {
            assert!(
                totals.call_count > 0 && totals.max_wait <= limit,
                "{spec:?} waited over {limit}: {totals:?}"
            );
        }
    }

    fn check_equal_time(&self, totals: &[Totals]) {
        let backlogged = self.select(totals, |spec| spec.think_time.is_none() && !spec.kind.is_task());
        let has_listener = backlogged.iter().any(|(spec, _)| matches!(spec.kind, Kind::Listener { .. }));
        let get_range = |spec: &FlowSpec, totals: &Totals| {
            let overhead = totals.call_count * if spec.kind == Kind::Connection { 4 } else { MAX_OVERHEAD };
            let min_time = totals.time + if spec.kind == Kind::Connection { overhead } else { 0 };
            (min_time, totals.time + overhead)
        };
        let connections = backlogged.iter().filter(|(spec, _)| spec.kind == Kind::Connection);
        let times: Vec<_> = connections.map(|(spec, totals)| get_range(spec, totals).0).collect();
        let share = times.iter().sum::<u64>() / times.len() as u64;
        let slack = share / 5 + self.max_slice();
        assert!(share > slack, "a share of {share} is too short to compare");
        for (spec, totals) in backlogged {
            // Closes and timeouts have their own shares, and also run in the listener's.
            let flow_count = match spec.kind {
                Kind::Listener { .. } => 2,
                Kind::Timeouts if has_listener => 2,
                _ => 1,
            };
            let weight =
                if self.is_crowded && spec.kind != Kind::Connection { CROWD_SIZE as u64 / 8 + 1 } else { 1 };
            let (min_time, max_time) = get_range(spec, totals);
            let shares_timeouts =
                flow_count == 2 && self.specs.iter().any(|spec| spec.kind == Kind::Timeouts);
            let is_enough = max_time + slack >= share || (shares_timeouts && totals.call_count > 0);
            assert!(is_enough, "{spec:?} got less than a share of {share}: {totals:?}");
            assert!(
                min_time <= flow_count * weight * (share + slack),
                "{spec:?} got more than a share of {share}: {totals:?}"
            );
        }
    }

    fn check_closes(&self, totals: &[Totals]) {
        for (spec, totals) in self.select(totals, |spec| matches!(spec.kind, Kind::Listener { .. })) {
            assert!(totals.max_open_count <= 32, "{spec:?} left connections open: {totals:?}");
        }
    }

    fn check_io_ratio(&self, totals: &[Totals]) {
        let Some(&(spec, tasks)) = self.select(totals, |spec| spec.kind.is_task()).first() else { return };
        let sockets = self.select(totals, |spec| !spec.kind.is_task());
        let io_time: u64 = sockets.iter().map(|(_, totals)| totals.time).sum();
        let overhead: u64 = sockets.iter().map(|(_, totals)| totals.call_count * MAX_OVERHEAD).sum();
        let get_budget = |io_time| io_time * u64::from(100 - self.io_ratio) / u64::from(self.io_ratio);
        let expected = get_budget(io_time) * 4 / 5..=get_budget(io_time + overhead) * 5 / 4;
        assert!(
            expected.contains(&tasks.time),
            "{spec:?} at ratio {} expected {expected:?}: {tasks:?}",
            self.io_ratio
        );
    }
}

fn check_random_mixes(backend: Backend) {
    for_each_seed(18, |seed| {
        let mix = draw_mix(seed);
        let flow_count = mix.specs.len() as u64 * if mix.is_crowded { 2 } else { 1 };
        let io_time = (4 * mix.max_slice() * flow_count).max(30 * mix.max_task_batch);
        let has_tasks = mix.max_task_batch > 0;
        let to_loop_time = |time: u64| if has_tasks { time * 100 / u64::from(mix.io_ratio) } else { time };
        // The warm-up uses up the credit that flows start with.
        let (warm_up, duration) = (to_loop_time(40_000 + io_time / 4), to_loop_time(io_time));
        let Some(totals) = simulate(backend, mix.io_ratio, &mix.specs, warm_up, duration) else {
            assert!(backend == Backend::IoUring && std::env::var_os("CI").is_none(), "no {backend}");
            return eprintln!("SKIPPED: io_uring is not available");
        };
        mix.check_sparse_flows(&totals);
        mix.check_equal_time(&totals);
        mix.check_closes(&totals);
        mix.check_io_ratio(&totals);
    });
}

#[test]
#[cfg(feature = "io-uring")]
fn random_mixes_keep_the_guarantees_on_io_uring() {
    check_random_mixes(Backend::IoUring);
}

#[test]
fn random_mixes_keep_the_guarantees_on_epoll() {
    check_random_mixes(Backend::Epoll);
}
