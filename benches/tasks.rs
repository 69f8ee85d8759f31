//! Tasks, timers and wake-ups, through the loop's handle and through `local`.

mod support;

use std::hint::black_box;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ringloop::{EventLoop, local};
use support::{create_loops, measure_time};

const BATCH_SIZE: u64 = 10_000;
const LONG_DELAY: Duration = Duration::from_secs(3600);

/// Returns when everything queued so far has run, tail tasks included.
fn wait_for_queued_tasks(event_loop: &EventLoop) {
    let (sender, receiver) = mpsc::channel();
    event_loop.execute(move || local::execute_tail(move || sender.send(()).unwrap()).unwrap()).unwrap();
    receiver.recv().unwrap();
}

type Submit = fn(&EventLoop, u64);

fn make_small_task(number: u64) -> impl FnOnce() + Send {
    move || _ = black_box(number)
}

fn make_large_task(number: u64) -> impl FnOnce() + Send {
    let numbers = [number; 64];
    move || _ = black_box(numbers)
}

const HANDLE_METHODS: [(&str, Submit); 5] = [
    ("execute", |handle, number| handle.execute(make_small_task(number)).unwrap()),
    ("execute 512 B", |handle, number| handle.execute(make_large_task(number)).unwrap()),
    ("execute_lazy", |handle, number| handle.execute_lazy(make_small_task(number)).unwrap()),
    ("execute_tail", |handle, number| handle.execute_tail(make_small_task(number)).unwrap()),
    ("submit", |handle, number| drop(handle.submit(make_small_task(number)).unwrap())),
];

const LOCAL_METHODS: [(&str, Submit); 5] = [
    ("local::execute", |_, number| local::execute(make_small_task(number)).unwrap()),
    ("local::execute_tail", |_, number| local::execute_tail(make_small_task(number)).unwrap()),
    ("local::submit", |_, number| drop(local::submit(make_small_task(number)).unwrap())),
    ("local::schedule and fire", |_, number| {
        drop(local::schedule(Duration::ZERO, make_small_task(number)).unwrap())
    }),
    (
        "local::spawn_blocking",
        |_, number| while local::spawn_blocking(make_small_task(number), drop).is_err() {},
    ),
];

/// Times a batch of submissions made on the loop's thread, until they have run.
fn run_batch_on_loop(event_loop: &EventLoop, submit: Submit) {
    let handle = event_loop.clone();
    event_loop
        .submit(move || (0..BATCH_SIZE).for_each(|number| submit(&handle, number)))
        .unwrap()
        .join()
        .unwrap();
    // Timers are queued one turn later, so wait twice.
    wait_for_queued_tasks(event_loop);
    wait_for_queued_tasks(event_loop);
}

fn bench_local_tasks(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("on the loop");
    group.throughput(Throughput::Elements(BATCH_SIZE));
    for (backend, event_loop) in create_loops() {
        for (name, submit) in HANDLE_METHODS.into_iter().chain(LOCAL_METHODS) {
            group.bench_function(format!("{name}/{backend}"), |bencher| {
                bencher.iter(|| run_batch_on_loop(&event_loop, submit))
            });
        }
    }
}

fn bench_remote_tasks(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("from outside");
    group.throughput(Throughput::Elements(BATCH_SIZE));
    for (backend, event_loop) in create_loops() {
        let with_one_producer = HANDLE_METHODS.map(|method| (method, 1));
        for ((name, submit), producers) in
            with_one_producer.into_iter().chain([2, 8].map(|count| (HANDLE_METHODS[0], count)))
        {
            group.bench_function(format!("{name}/{producers} producers/{backend}"), |bencher| {
                bencher.iter_custom(|batches| {
                    let produce = || {
                        (0..batches * BATCH_SIZE / producers).for_each(|number| submit(&event_loop, number))
                    };
                    measure_time(|| {
                        thread::scope(|scope| (0..producers).for_each(|_| _ = scope.spawn(produce)));
                        wait_for_queued_tasks(&event_loop);
                    })
                });
            });
        }
    }
}

fn bench_timer_cancel(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("set and cancel a timer");
    group.throughput(Throughput::Elements(BATCH_SIZE));
    let through_handle: Submit =
        |handle, number| _ = handle.schedule(LONG_DELAY, make_small_task(number)).unwrap().cancel();
    let through_local: Submit =
        |_, number| _ = local::schedule(LONG_DELAY, make_small_task(number)).unwrap().cancel();
    for pending in [0, 100_000, 1_000_000] {
        for (backend, event_loop) in create_loops() {
            for number in 0..pending {
                event_loop
                    .schedule(LONG_DELAY / 2 + Duration::from_micros(number * 7919 % 1_000_003), || ())
                    .unwrap();
            }
            for (name, submit) in [("handle", through_handle), ("local", through_local)] {
                group.bench_function(format!("{name}/{pending} pending/{backend}"), |bencher| {
                    bencher.iter(|| run_batch_on_loop(&event_loop, submit));
                });
            }
            group.bench_function(format!("outside/{pending} pending/{backend}"), |bencher| {
                bencher.iter(|| {
                    (0..BATCH_SIZE).for_each(|number| through_handle(&event_loop, number));
                    wait_for_queued_tasks(&event_loop);
                });
            });
        }
    }
}

fn bench_wake_up(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("submit and join");
    for (backend, event_loop) in create_loops() {
        let round_trip = || event_loop.submit(|| ()).unwrap().join().unwrap();
        group.bench_function(format!("back to back/{backend}"), |bencher| bencher.iter(round_trip));
        group.bench_function(format!("asleep/{backend}"), |bencher| {
            let measure_after_sleep = |_| {
                thread::sleep(Duration::from_micros(300));
                measure_time(round_trip)
            };
            bencher.iter_custom(|count| (0..count).map(measure_after_sleep).sum());
        });
    }
}

criterion_group! {
    name = benches;
    config = support::criterion();
    targets = bench_local_tasks, bench_remote_tasks, bench_timer_cancel, bench_wake_up
}
criterion_main!(benches);
