//! `TaskHandle`s of timers scheduled on the loop thread, from before a job is allocated until after
//! termination.

use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::Duration;

use ringloop::testing::TestLoop;
use ringloop::{JoinError, Status, local};

use crate::support::allocations;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_result_is_retained_for_its_handle_after_loop_termination() {
    let test = TestLoop::new();
    let value = Rc::new(());
    let [joined, dropped, detached] = [(); 3].map(|()| {
        let value = value.clone();
        local::schedule(SECOND, move || value).unwrap()
    });
    drop(detached);
    assert_eq!((joined.status(), Rc::strong_count(&value)), (Status::Pending, 4));
    test.advance(SECOND);
    assert_eq!((test.handle().metrics().timers_fired, Rc::strong_count(&value)), (3, 3));
    drop(test);
    assert_eq!((joined.cancel(), joined.status()), (false, Status::Done));
    assert!(Rc::ptr_eq(&joined.join().unwrap(), &value));
    drop(dropped);
    assert_eq!(Rc::strong_count(&value), 1);
}

#[test]
fn cancel_or_termination_drops_the_closure_whether_or_not_it_was_awaited() {
    for (is_awaited, is_cancelled) in [(false, false), (false, true), (true, false), (true, true)] {
        let test = TestLoop::new();
        let owner = Rc::new(());
        let captured = owner.clone();
        let mut timer = local::schedule(3600 * SECOND, move || drop(captured)).unwrap();
        if is_awaited {
            assert!(pin!(&mut timer).poll(&mut Context::from_waker(Waker::noop())).is_pending());
        }
        if is_cancelled {
            assert!(timer.cancel());
        } else {
            test.shut_down();
        }
        assert_eq!((Rc::strong_count(&owner), test.handle().metrics().pending_timers), (1, 0));
        assert_eq!((timer.cancel(), timer.status()), (false, Status::Cancelled));
        assert!(matches!(timer.join(), Err(JoinError::Cancelled)));
    }
}

#[test]
fn scheduling_and_cancelling_allocates_nothing() {
    let _test = TestLoop::new();
    let round =
        || (0..100).for_each(|number| assert!(local::schedule(SECOND, move || number).unwrap().cancel()));
    assert_eq!(allocations::min_over_rounds(|| allocations::count_during(round)), 0);
}

#[test]
fn a_cancelled_closure_may_own_the_handles_of_other_timers() {
    let test = TestLoop::new();
    let inner = local::schedule(SECOND, || ()).unwrap();
    assert!(local::schedule(SECOND, move || drop(inner)).unwrap().cancel());
    test.advance(SECOND);
    assert_eq!(test.handle().metrics().timers_fired, 1);
}

#[test]
fn a_stale_handle_does_not_affect_the_timer_that_reuses_its_slot() {
    let test = TestLoop::new();
    let old = local::schedule(SECOND, || 1).unwrap();
    test.advance(SECOND);
    let new = local::schedule(SECOND, || 2).unwrap();
    assert!(!old.cancel());
    assert_eq!(old.join().unwrap(), 1);
    test.advance(SECOND);
    assert_eq!(new.join().unwrap(), 2);
}
