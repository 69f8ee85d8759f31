//! Sleeps never complete early, and leak no timers.

use std::future::pending;
use std::time::Instant;

use ringloop::asynchronous::{interval, sleep_until, spawn_local};

use super::*;

on_both_backends!(
    fn a_sleep_is_never_early(backend: Backend) {
        run_on_loop(backend, async {
            for micros in (0..2000).step_by(37) {
                let start = Instant::now();
                let delay = Duration::from_micros(micros);
                sleep(delay).await;
                assert!(start.elapsed() >= delay);
            }
        });
    }

    fn timeout_returns_the_value_or_an_error_with_its_duration(backend: Backend) {
        run_on_loop(backend, async {
            assert_eq!(timeout(Duration::ZERO, async { 7 }).await, Ok(7));
            assert_eq!(timeout(Duration::MAX, sleep(MILLISECOND)).await, Ok(()));
            let error = io::Error::from(timeout(MILLISECOND, pending::<()>()).await.unwrap_err());
            assert_eq!((error.kind(), &*error.to_string()), (io::ErrorKind::TimedOut, "timed out after 1ms"));
        });
    }

    fn future_that_exhausts_its_poll_budget_still_times_out(backend: Backend) {
        let task = async {
            loop {
                sleep(Duration::ZERO).await;
            }
        };
        assert!(run_on_loop(backend, async { timeout(MILLISECOND, task).await }).is_err());
    }

    fn a_dropped_sleep_removes_its_timer_from_any_thread(backend: Backend) {
        run_on_loop(backend, async {
            sleep(MILLISECOND).await;
            let before = metrics().pending_timers;
            let mut local_sleep = sleep(Duration::MAX);
            let mut remote_sleep = sleep(Duration::MAX);
            assert!(
                poll_once(&mut local_sleep).await.is_none() && poll_once(&mut remote_sleep).await.is_none()
            );
            assert_eq!(metrics().pending_timers, before + 2);
            drop(local_sleep);
            thread::spawn(move || drop(remote_sleep));
            poll_until(|| metrics().pending_timers == before).await;
        });
    }

    fn sleep_can_be_reset_to_an_earlier_or_later_deadline(backend: Backend) {
        run_on_loop(backend, async {
            for first in [MILLISECOND, Duration::MAX] {
                let mut sleep = sleep(first);
                let deadline = Instant::now() + 5 * MILLISECOND;
                poll_once(&mut sleep).await;
                sleep.reset(deadline);
                sleep.await;
                assert!(Instant::now() >= deadline);
            }
        });
    }

    fn a_sleep_wakes_the_task_that_polled_it_last(backend: Backend) {
        let other_loop = build_loop(backend);
        run_on_loop(backend, async {
            let deadline = Instant::now() + 20 * MILLISECOND;
            let mut local_sleep = sleep_until(deadline);
            let mut remote_sleep = sleep_until(deadline);
            poll_once(&mut local_sleep).await;
            poll_once(&mut remote_sleep).await;
            let local_sleep = spawn_local(local_sleep).unwrap();
            let remote_sleep = other_loop.spawn(remote_sleep).unwrap();
            local_sleep.await.unwrap();
            remote_sleep.await.unwrap();
            assert!(Instant::now() >= deadline);
        });
    }

    fn interval_skips_no_tick_after_cancellation_or_delay(backend: Backend) {
        run_on_loop(backend, async {
            let mut interval = interval(MILLISECOND);
            let first = interval.tick().await;
            sleep(3 * MILLISECOND).await;
            for count in 1..=10 {
                let due = loop {
                    if let Ok(due) = timeout(MILLISECOND / 10, interval.tick()).await {
                        break due;
                    }
                };
                assert_eq!(due, first + count * MILLISECOND);
                assert!(Instant::now() >= due);
            }
        });
    }
);

#[test]
fn sleeps_follow_the_virtual_clock_of_a_test_loop() {
    let test = ringloop::testing::TestLoop::new();
    let hour = Duration::from_secs(3600);
    let task = spawn_local(sleep(hour)).unwrap();
    test.advance(hour - Duration::from_nanos(1));
    assert!(!task.is_finished());
    test.advance(Duration::from_nanos(1));
    task.join().unwrap();
}
