//! The thread-local reference to the calling thread's scheduler.

use std::cell::RefCell;
use std::mem::{self, ManuallyDrop};
use std::ptr;
use std::rc::Rc;
use std::sync::Once;

use super::Scheduler;
use crate::sys;
use crate::task::fork::Generation;
use crate::task::remote::Remote;

thread_local! {
    /// It has no destructor, so a loop that lives in another thread-local can still shut down.
    static CURRENT: ManuallyDrop<RefCell<CurrentScheduler>> = const { ManuallyDrop::new(RefCell::new(CurrentScheduler::None)) };
}

/// Unlike `LocalKey::with`, this is inlined across crates.
#[inline(always)]
pub(super) fn with_current<T>(action: impl FnOnce(&RefCell<CurrentScheduler>) -> T) -> T {
    CURRENT.try_with(|current| action(current)).expect("`CURRENT` has no destructor")
}

#[derive(Default)]
pub(super) enum CurrentScheduler {
    #[default]
    None,
    Loop(Rc<Scheduler>),
    /// See [`Scheduler::wake_on_use`].
    Watched(Rc<Scheduler>, std::task::Waker),
}

impl Scheduler {
    /// Sets this scheduler as the calling thread's current one.
    pub fn enter(self: &Rc<Self>) {
        CURRENT.with(|current| current.replace(CurrentScheduler::Loop(self.clone())));
    }

    /// Drops the pending continuations and then the state, and clears the thread's current scheduler.
    pub fn leave(&self) {
        self.drop_state();
        // Repeat, in case an exit hook did not drop the state or created more.
        self.drop_state();
        CURRENT.with(|current| current.take());
    }

    /// Installs a fork handler that marks every loop as terminated in the child, and clears the thread's
    /// current scheduler without dropping it.
    pub fn install_fork_handler() {
        extern "C" fn on_fork_in_child() {
            Generation::advance();
            mem::forget(CURRENT.with(|current| current.take()));
        }
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| sys::at_fork(on_fork_in_child));
    }

    #[inline]
    pub fn current() -> Option<Rc<Self>> {
        let (scheduler, is_watched) = with_current(|current| match &*current.borrow() {
            CurrentScheduler::Loop(scheduler) => (Some(scheduler.clone()), false),
            other => (None, !matches!(other, CurrentScheduler::None)),
        });
        if is_watched {
            return Self::wake_watcher_and_get_current();
        }
        scheduler
    }

    #[cold]
    #[inline(never)]
    fn wake_watcher_and_get_current() -> Option<Rc<Self>> {
        Self::stop_watching()?.wake();
        Self::current()
    }

    /// Wakes `waker` at this thread's next call of [`Self::current`]. Code that holds no reference to the
    /// loop has no other way to submit work.
    pub fn wake_on_use(waker: std::task::Waker) {
        if let Some(scheduler) = Self::current() {
            CURRENT.with(|current| current.replace(CurrentScheduler::Watched(scheduler, waker)));
        }
    }

    /// Cancels [`Self::wake_on_use`]. Returns its waker, unless that has been woken.
    #[cold]
    pub fn stop_watching() -> Option<std::task::Waker> {
        CURRENT.with(|current| {
            let (unwatched, waker) = match current.take() {
                CurrentScheduler::Watched(scheduler, waker) => {
                    (CurrentScheduler::Loop(scheduler), Some(waker))
                }
                other => (other, None),
            };
            current.replace(unwatched);
            waker
        })
    }

    /// This thread's scheduler, if `remote` belongs to it.
    #[inline]
    pub fn current_for(remote: *const Remote) -> Option<Rc<Self>> {
        Self::current().filter(|scheduler| ptr::eq(&*scheduler.remote, remote))
    }

    /// Whether [`Self::current_for`] returns `Some`. The fast path does not clone the `Rc`.
    #[inline]
    pub fn is_current(remote: *const Remote) -> bool {
        #[cold]
        fn slow_path(remote: *const Remote) -> bool {
            Scheduler::current_for(remote).is_some()
        }
        with_current(
            |current| matches!(&*current.borrow(), CurrentScheduler::Loop(scheduler) if ptr::eq(&*scheduler.remote, remote)),
        ) || slow_path(remote)
    }

    /// The scheduler that is running the calling task.
    #[inline]
    pub fn in_task() -> Rc<Self> {
        Self::current().expect("tasks run on their loop's thread")
    }
}
