//! Runs a mixed load for `SOAK_SECONDS`, and checks that memory and descriptor counts do not grow.
//!
//! ```text
//! SOAK_SECONDS=600 cargo test --release --test process soak -- --ignored
//! ```

use std::io::Write;
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{env, thread};

use ringloop::{Backend, EventLoopGroup, IdleKind, Options};

use super::fixtures::*;
use super::overload::echo_and_reset;
use super::process::*;
use crate::support::*;

/// The growth allowed after warm-up, for the allocator and the loops' spare buffers.
const MEMORY_SLACK: usize = 4 * MIB;

/// Runs one round of every kind of client and task.
fn run_mixed_load(group: &EventLoopGroup, address: SocketAddr, round: u64) {
    thread::scope(|scope| {
        scope.spawn(|| (0..20).for_each(|index| echo_and_reset(address, round * 20 + index)));
        scope.spawn(|| {
            let data = random_bytes(round, MIB);
            assert!(exchange(&connect(address), &data) == data);
        });
        let non_reader = connect(address);
        fill_send_buffer(&non_reader);
        let echo_clients = [(); 20].map(|()| connect(address));
        for message in (0..10).map(|index| random_bytes(round + index, 100)) {
            echo_clients.iter().for_each(|client| assert_echoes(client, &message));
        }
        reset(non_reader);

        let outbound = group.next().connect(address, on_data(|conn, _| conn.close())).unwrap();
        outbound.write(b"from a loop");
        for _ in 0..100 {
            assert!(group.next().schedule(LONG_TIMEOUT, || ()).unwrap().cancel());
            group.next().execute(|| ()).unwrap();
        }
        assert_eq!(
            group.next().schedule(Duration::from_millis(1), move || round).unwrap().join().unwrap(),
            round
        );
        wait_until("the outbound connection closes", || outbound.is_closed());
    });
}

fn run_soak(backend: Backend, duration: Duration) {
    let group = build_group(backend, 2);
    let options = Options::new().idle(IdleKind::All, Duration::from_millis(5));
    let address = group.listen_with(ANY_PORT, options, || Echo).unwrap().local_addr();
    let persistent_client = connect(address);
    assert_echoes(&persistent_client, b"first");
    let start_time = Instant::now();
    let idle_descriptors = count_descriptors();
    let mut memory_samples = Vec::new();
    while start_time.elapsed() < duration {
        let round_start = Instant::now();
        run_mixed_load(&group, address, memory_samples.len() as u64);
        assert_echoes(&persistent_client, b"throughout");
        wait_until("the round's sockets close", || {
            group.metrics().connections == 1 && count_descriptors() == idle_descriptors
        });
        memory_samples.push(resident_bytes());
        println!("round {} passed", memory_samples.len());
        // Sleeping for 80% of the time leaves CPU for other processes.
        thread::sleep(4 * round_start.elapsed());
    }
    let quarter_peaks: Vec<_> = memory_samples
        .chunks(memory_samples.len().div_ceil(4))
        .map(|part| *part.iter().max().unwrap())
        .collect();
    let metrics = group.metrics();
    let connections: u64 = metrics.closed_connections().map(|(_, count)| count).sum();
    let report = format!(
        "{backend}: {connections} connections, {} MiB echoed, {idle_descriptors} descriptors, peak KiB by quarter {:?}\n",
        metrics.bytes_sent as usize / MIB,
        quarter_peaks.iter().map(|bytes| bytes / KIB).collect::<Vec<_>>(),
    );
    std::io::stderr().write_all(report.as_bytes()).unwrap();
    assert!(
        quarter_peaks[3] <= quarter_peaks[0].max(quarter_peaks[1]) + MEMORY_SLACK,
        "the last quarter's peak exceeds the first half's by more than {MEMORY_SLACK} bytes"
    );
}

fn read_soak_duration() -> Duration {
    let seconds = env::var("SOAK_SECONDS").unwrap_or("600".into());
    let seconds = seconds.trim().parse().ok().filter(|&seconds| seconds >= 10);
    Duration::from_secs(seconds.expect("SOAK_SECONDS is a whole number, 10 or more"))
}

#[test]
#[ignore = "takes ten minutes"]
fn io_uring_leaks_nothing_under_mixed_load() {
    if ring_is_available() {
        run_in_child(|| run_soak(Backend::IoUring, read_soak_duration()));
    }
}

#[test]
#[ignore = "takes ten minutes"]
fn epoll_leaks_nothing_under_mixed_load() {
    run_in_child(|| run_soak(Backend::Epoll, read_soak_duration()));
}
