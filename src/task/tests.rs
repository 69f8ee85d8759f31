//! Tests of scheduler behaviour that the public API cannot reach.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::mpsc;
use std::task::Waker;
use std::thread;
use std::time::Duration;

use super::{ActivityLevel, GroupShutdown, PendingWork, ReplyError, Scheduler};
use crate::testing::TestLoop;
use crate::trim::Trim;
use crate::{EventLoop, State};

#[test]
fn blocked_lookup_delays_neither_blocking_work_nor_shutdown() {
    let event_loop = EventLoop::builder().blocking_pool(1, 0).build().unwrap();
    let (_release_sender, release_receiver) = mpsc::channel::<()>();
    let (done_sender, done_receiver) = mpsc::channel();
    let spawn = move || {
        let scheduler = Scheduler::in_task();
        scheduler.spawn_lookup(move || release_receiver.recv(), drop).unwrap();
        scheduler.spawn_blocking(|| (), move |_| done_sender.send(()).unwrap()).unwrap();
    };
    event_loop.execute(spawn).unwrap();
    done_receiver.recv().unwrap();
    event_loop.shutdown_gracefully(Duration::ZERO, Duration::MAX).unwrap();
    assert!(event_loop.await_termination(Duration::from_secs(60)).unwrap());
}

#[test]
fn unsent_reply_reports_whether_its_thread_panicked() {
    let test = TestLoop::new();
    let (outcome, outcomes) = mpsc::channel();
    let [sent, dropped, held] = [outcome.clone(), outcome.clone(), outcome]
        .map(|outcome| Scheduler::in_task().defer(move |value| outcome.send(value).unwrap()));
    sent.send(1);
    drop(dropped);
    thread::spawn(move || panic!("while holding {held:?}")).join().unwrap_err();
    test.settle();
    assert_eq!(
        outcomes.iter().collect::<Vec<_>>(),
        [Ok(1), Err(ReplyError::Dropped), Err(ReplyError::Panicked)]
    );
}

#[test]
fn dropping_the_last_pending_work_ends_the_drain() {
    let test = TestLoop::new();
    let pending = PendingWork::new(test.handle().remote());
    test.shut_down();
    assert_eq!(test.handle().state(), State::ShuttingDown);
    drop(pending);
    test.settle();
    assert_eq!(test.handle().state(), State::Terminated);
}

#[test]
fn group_activity_is_the_maximum_over_its_loops() {
    let mut first = GroupShutdown::new(vec![Waker::noop().clone()]);
    let mut second = first.clone();
    assert_eq!(first.set_activity(ActivityLevel::Idle), ActivityLevel::Accepted);
    // The second loop transfers its accepted connection to the first.
    first.set_activity(ActivityLevel::Accepted);
    assert_eq!(second.set_activity(ActivityLevel::Dialled), ActivityLevel::Accepted);
    assert_eq!(first.set_activity(ActivityLevel::Idle), ActivityLevel::Dialled);
    assert_eq!(second.set_activity(ActivityLevel::Idle), ActivityLevel::Idle);
}

#[derive(Default)]
struct TrimCount(Cell<usize>);

impl Trim for TrimCount {
    fn trim(&self) -> usize {
        self.0.update(|count| count + 1);
        0
    }
}

#[test]
fn a_loop_trims_twice_after_activity_and_then_stops() {
    let test = TestLoop::new();
    let count = Rc::<TrimCount>::default();
    Scheduler::in_task().add_trim(Rc::<TrimCount>::downgrade(&count));
    for expected in [2, 4] {
        crate::local::execute(|| ()).unwrap();
        test.advance(Duration::from_secs(3600));
        assert_eq!(count.0.get(), expected);
    }
}

#[test]
fn loop_that_is_never_idle_still_trims() {
    fn requeue_forever() {
        let _ = crate::local::execute(requeue_forever);
    }

    let mut event_loop = EventLoop::builder().build_local().unwrap();
    let count = Rc::<TrimCount>::default();
    Scheduler::in_task().add_trim(Rc::<TrimCount>::downgrade(&count));
    requeue_forever();
    let start = std::time::Instant::now();
    while count.0.get() == 0 {
        assert!(start.elapsed() < Duration::from_secs(60));
        event_loop.turn(Duration::ZERO).unwrap();
    }
    assert!(start.elapsed() >= Duration::from_millis(900));
}
