//! Loop termination: what it waits for, and how loop-local state is dropped.

use std::any::Any;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use ringloop::testing::TestLoop;
use ringloop::{EventLoopGroup, State, local};

use crate::support::*;

/// On drop, sends `ID` and whether the current thread runs a loop.
#[derive(Default)]
struct DropReporter<const ID: u8>(RefCell<Option<Sender<(u8, bool)>>>);

impl<const ID: u8> Drop for DropReporter<ID> {
    fn drop(&mut self) {
        self.0.take().unwrap().send((ID, local::event_loop().is_some())).unwrap();
    }
}

fn shut_down_with_pending_blocking_work() -> (TestLoop, Rc<RefCell<Vec<u8>>>) {
    let test = TestLoop::new();
    let results = Rc::<RefCell<Vec<u8>>>::default();
    test.hold_blocking_work(true);
    let shared_results = results.clone();
    local::spawn_blocking(|| 7, move |value| shared_results.borrow_mut().push(value.unwrap())).unwrap();
    test.shut_down();
    (test, results)
}

#[test]
fn a_shutdown_waits_for_blocking_work_and_its_result() {
    let (test, results) = shut_down_with_pending_blocking_work();
    test.advance(Duration::from_secs(8));
    assert_eq!(test.handle().state(), State::ShuttingDown);
    test.hold_blocking_work(false);
    assert_eq!((test.handle().state(), results.take()), (State::Terminated, vec![7]));
}

#[test]
fn a_shutdown_waits_for_blocking_work_for_nine_seconds() {
    let (test, results) = shut_down_with_pending_blocking_work();
    test.advance(Duration::from_secs(9) - Duration::from_nanos(1));
    assert_eq!(test.handle().state(), State::ShuttingDown);
    test.advance(Duration::from_nanos(1));
    assert_eq!((test.handle().state(), results.take()), (State::Terminated, vec![]));
}

#[test]
fn state_is_dropped_on_its_loop_in_reverse_creation_order() {
    let test = TestLoop::new();
    let (dropped, drops) = mpsc::channel();
    local::state::<DropReporter<2>>().0.replace(Some(dropped.clone()));
    local::state::<DropReporter<1>>().0.replace(Some(dropped.clone()));
    local::state::<DropReporter<3>>().0.replace(Some(dropped));
    drop(test);
    assert_eq!(drops.iter().collect::<Vec<_>>(), [(3, true), (1, true), (2, true)]);
}

#[test]
fn state_that_recreates_itself_on_drop_does_not_prevent_termination() {
    #[derive(Default)]
    struct RecreatedOnDrop;

    impl Drop for RecreatedOnDrop {
        fn drop(&mut self) {
            local::state::<Self>();
        }
    }

    let test = TestLoop::new();
    local::state::<RecreatedOnDrop>();
    let handle = test.handle().clone();
    drop(test);
    assert_eq!(handle.state(), State::Terminated);
}

on_both_backends!(
    fn every_loop_of_a_group_accepts_tasks_while_blocking_work_is_pending(backend: Backend) {
        let group = build_group(backend, 2);
        let (release, released) = mpsc::channel();
        let (done_tx, done_rx) = mpsc::channel();
        let first = group.next();
        let second = group.next().clone();
        let submit_to_second = move |_| second.execute(move || done_tx.send(()).unwrap()).unwrap();
        call_on_loop(first, || {
            local::spawn_blocking(move || receive_event(&released), submit_to_second).unwrap()
        });
        begin_shutdown(&group);
        (0..100).for_each(|_| call_on_loop(group.next(), || ()));
        release.send(()).unwrap();
        receive_event(&done_rx);
        assert!(group.await_termination(TEST_TIMEOUT).unwrap());
    }

    fn blocking_work_that_drops_the_last_handle_does_not_wait_for_itself(backend: Backend) {
        let event_loop = build_loop(backend);
        let (handle_tx, handle_rx) = mpsc::channel();
        let (done_tx, done_rx) = mpsc::channel();
        let finish = move |_| done_tx.send(()).unwrap();
        call_on_loop(&event_loop, || {
            local::spawn_blocking(move || drop(receive_event(&handle_rx)), finish).unwrap()
        });
        handle_tx.send(event_loop).unwrap();
        receive_event(&done_rx);
    }

    fn dropping_a_group_times_out_on_a_blocked_loop_which_still_runs_its_tasks(backend: Backend) {
        let builder = EventLoopGroup::builder().backend(backend).loops(1);
        let group = builder.shutdown_timeout(MILLISECOND).build().unwrap();
        let release = block_loop(group.next());
        let queued = group.next().submit(|| "ran").unwrap();
        group.shutdown_now();
        drop(group);
        drop(release);
        assert_eq!(queued.join().unwrap(), "ran");
    }

    fn a_loop_in_a_thread_local_shuts_down_when_its_thread_ends(backend: Backend) {
        thread_local! {
            static STORED_VALUES: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
        }
        let (dropped, drops) = mpsc::channel();
        let store_loop = move || {
            // Thread-locals are destroyed in the reverse order of their first use.
            STORED_VALUES.take();
            let event_loop = loop_builder(backend).build_local().unwrap();
            local::on_shutdown(|| local::state::<DropReporter<1>>().0.replace(Some(dropped))).unwrap();
            STORED_VALUES.set(vec![Box::new(event_loop)]);
        };
        thread::spawn(store_loop).join().unwrap();
        assert_eq!(drops.try_recv(), Ok((1, true)));
    }
);
