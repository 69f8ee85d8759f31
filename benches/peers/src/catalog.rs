//! Every experiment and every target.

use ringloop_load::cpus::CpuPlacement;
use ringloop_load::round::RoundConfig;
use ringloop_load::workload::{LoadPattern, Workload};

use crate::experiment::{Experiment, Measure};
use crate::names::*;
use crate::row::Target::{Absolute, Baseline, OwnEpoll, OwnSleep, Peer};
use crate::row::*;
use crate::servers::{measure_allocations, measure_echo};
use crate::tasks::{self, Work};

pub const PEERS: &[&str] = &[TOKIO, TOKIO_LEAN, MONOIO, COMPIO, RINGLINE];
const BASELINES: &[&str] = &[BASELINE_EPOLL, BASELINE_RING];
const SPINNING_BASELINES: &[&str] = &[BASELINE_EPOLL_SPIN, BASELINE_RING_SPIN];

/// The highest count per operation that prints as zero. Querying the counter itself allocates.
const ZERO_ALLOCATIONS_THRESHOLD: f64 = 0.0004;

pub fn experiments() -> Vec<Experiment> {
    let groups = [
        crate::busy::experiments(),
        latency_experiments(),
        throughput_experiments(),
        crate::sweep::experiments(),
        footprint_experiments(),
        task_experiments(),
        timer_and_wake_up_experiments(),
        spin_cost_experiments(),
    ];
    groups
        .into_iter()
        .flatten()
        .chain(crate::async_servers::experiments())
        .chain(crate::services::experiments())
        .chain(crate::bulk::experiments())
        .chain(crate::websocket::experiments())
        .chain(crate::udp_stream::experiments())
        .collect()
}

fn latency_experiments() -> Vec<Experiment> {
    let versus_peers = |title, metric, ratio| {
        Row::new(title, metric, Peer(ratio)).peers(PEERS).baselines(SPINNING_BASELINES)
    };
    let sleeping =
        |title, target| Row::new(title, P50, target).subjects(SLEEPING).peers(PEERS).baselines(BASELINES);
    let round_trip = [
        versus_peers("Round trip p50, 1 connection, 64 B", P50, 0.5),
        sleeping("Round trip p50, `Wait::Sleep`", Baseline(1.05)),
        ring_against_epoll("round trip", 0.95),
    ];
    let paced = [
        versus_peers("p50 at 30,000 requests/s, 64 connections", P50, 0.5),
        versus_peers("p99 at 30,000 requests/s, 64 connections", P99, 1.0),
        sleeping("p50 at 30,000 requests/s, `Wait::Sleep`", Target::None),
    ];
    vec![
        Experiment::new("round-trip", measure_echo(Workload::echo(LoadPattern::Closed, 1, 64)), round_trip),
        Experiment::new(
            "paced",
            measure_echo(Workload::echo(LoadPattern::Open { per_second: 30_000 }, 64, 64)),
            paced,
        ),
    ]
}

fn throughput_experiments() -> Vec<Experiment> {
    let echo = |connections, size| Workload::echo(LoadPattern::Closed, connections, size);
    let mut busy = build_saturated_experiment("echo-256", echo(256, 64));
    let system_calls =
        Row::new("System calls per request, 256 busy connections", SYSTEM_CALLS, Absolute(0.05));
    busy.rows.push(system_calls.applies_to(AppliesTo::Ring));
    // On one core the rate depends on the cost of both sides, so a client bottleneck cannot mask a cheaper
    // server.
    let shared = [
        Row::new("Saturated echo, 256 connections, client on the same core", RATE, Target::None)
            .peers(PEERS)
            .baselines(BASELINES),
        Row::new("System calls per request, client on the same core", SYSTEM_CALLS, Target::None),
    ];
    let churn = [
        Row::new("Connect, one echo, close", RATE, Peer(1.5)).peers(PEERS).baselines(SPINNING_BASELINES),
        ring_against_epoll("connect, one echo, close", 0.95),
    ];
    vec![
        build_saturated_experiment("echo-4", echo(4, 64)),
        busy,
        Experiment::new("echo-one-core", measure_on_one_core(measure_echo(echo(256, 64))), shared),
        build_saturated_experiment("echo-5000", echo(5000, 64)),
        build_saturated_experiment("echo-pipelined", echo(64, 64).with_depth(16)),
        build_saturated_experiment("echo-1m", echo(4, 1 << 20)),
        Experiment::new("churn", measure_echo(Workload::echo(LoadPattern::Churn, 1, 64)), churn),
    ]
}

fn build_saturated_experiment(name: &'static str, workload: Workload) -> Experiment {
    let ring_ratio = if workload.connections >= 64 { 1.0 } else { 0.95 };
    let own_epoll = Row::new(format!("epoll against its baseline: {workload}"), RATE, Baseline(0.97));
    let rows = [
        Row::new(format!("Saturated echo, {workload}"), RATE, Peer(1.0)).peers(PEERS).baselines(BASELINES),
        ring_against_epoll(&workload.to_string(), ring_ratio),
        own_epoll.baselines(&[BASELINE_EPOLL]).applies_to(AppliesTo::Epoll),
    ];
    Experiment::new(name, measure_echo(workload), rows)
}

fn ring_against_epoll(work: &str, ratio: f64) -> Row {
    Row::new(format!("Ring against epoll: {work}"), RATE, OwnEpoll(ratio)).applies_to(AppliesTo::Ring)
}

fn footprint_experiments() -> Vec<Experiment> {
    let idle = [
        Row::new("RSS, 10,000 idle connections that each echoed 1 KiB", MEMORY, Peer(0.5)),
        Row::new("CPU of an idle server", CPU_SHARE, Absolute(0.005)),
        // iowait is system-wide and counted in ticks. A ring wait that is accounted as iowait shows as 100%.
        Row::new("iowait of an idle server", IOWAIT, Absolute(0.05)),
    ];
    let idle = idle.map(|row| row.peers(PEERS).baselines(BASELINES));
    let zero_allocations =
        |title| [Row::new(title, ALLOCATIONS, Absolute(ZERO_ALLOCATIONS_THRESHOLD)).peers(&[TOKIO])];
    let echo = measure_allocations(Workload::echo(LoadPattern::Closed, 256, 64));
    let [remote, local] = [Work::RemoteExecute, Work::LocalExecute].map(tasks::measure_allocations);
    vec![
        Experiment::new("idle", measure_echo(Workload::echo(LoadPattern::Idle, 10_000, 1024)), idle)
            .with_duration_factor(4),
        Experiment::new("allocations-echo", echo, zero_allocations("Heap allocations per message")),
        Experiment::new(
            "allocations-remote",
            remote,
            zero_allocations("Heap allocations per task from another thread"),
        ),
        Experiment::new(
            "allocations-local",
            local,
            zero_allocations("Heap allocations per task on the loop thread"),
        ),
    ]
}

fn task_experiments() -> Vec<Experiment> {
    let versus_tokio = |name, work, title, ratio| {
        Experiment::new(
            name,
            tasks::measure_tasks(work),
            [Row::new(title, TIME_PER_OPERATION, Peer(ratio)).peers(&[TOKIO])],
        )
    };
    vec![
        versus_tokio("execute-remote", Work::RemoteExecute, "`execute` from another thread, sustained", 0.5),
        versus_tokio("execute-local", Work::LocalExecute, "`execute` on the loop thread, 32 at a time", 0.5),
        versus_tokio("timer-cancel", Work::SetAndCancel, "Set a timer and cancel another of 100,000", 0.5),
    ]
}

fn timer_and_wake_up_experiments() -> Vec<Experiment> {
    let sleeping = |title, target| Row::new(title, P50, target).peers(&[TOKIO]).baselines(&[BASELINE_SLEEP]);
    let spinning =
        |title, nanos| Row::new(title, P50, Absolute(nanos)).subjects(SPINNING).baselines(&[BASELINE_SPIN]);
    let lateness = [
        sleeping("Lateness of a 200 µs timer, p50", Peer(0.05)),
        spinning("Lateness of a 200 µs timer, p50, `Wait::Spin`", 1000.0),
    ];
    let wake_up = [
        sleeping("Waking an idle loop from another thread, p50", Baseline(1.05)),
        spinning("Waking an idle loop, p50, `Wait::Spin`", 500.0),
    ];
    vec![
        Experiment::new("timer-lateness", tasks::measure_tasks(Work::TimerLateness), lateness),
        Experiment::new("wake-up", tasks::measure_tasks(Work::WakeUp), wake_up),
    ]
}

/// The adaptive wait policy must add little CPU time where spinning cannot reduce latency.
fn spin_cost_experiments() -> Vec<Experiment> {
    let row = |case| [Row::new(format!("CPU per request {case}"), CPU_PER_REQUEST, OwnSleep(1.2))];
    let paced = |per_second| measure_echo(Workload::echo(LoadPattern::Open { per_second }, 1, 64));
    let one_core = measure_on_one_core(measure_echo(Workload::echo(LoadPattern::Closed, 1, 64)));
    vec![
        Experiment::new("adaptive-100", paced(100), row("at 100 requests/s")).with_duration_factor(2),
        Experiment::new("adaptive-1000", paced(1000), row("at 1,000 requests/s")),
        Experiment::new("adaptive-one-core", one_core, row("with client and server on one core")),
    ]
}

fn measure_on_one_core(measure: impl Measure) -> impl Measure {
    move |name: &str, config: &RoundConfig| {
        let placement = CpuPlacement::shared(config.placement.server[..1].to_vec());
        measure(name, &RoundConfig { placement, ..*config })
    }
}
