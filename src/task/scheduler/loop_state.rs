//! A scheduler's loop-local values and continuations, and the exit hooks that run when they are dropped.

use std::rc::Rc;

use super::{Continuation, ExitHook, Scheduler};
use crate::panic::{catch_and_log_panic, discard};

impl Scheduler {
    /// Drops the state inside the exit hooks, with the last added outermost.
    pub(super) fn drop_state(&self) {
        let hook = self.exit_hooks.borrow_mut().pop();
        match hook {
            Some(hook) => _ = catch_and_log_panic("an exit hook", || hook(&mut || self.drop_state())),
            None => self.state.clear(|| {
                while !self.continuations.borrow().is_empty() {
                    self.continuations.take().into_iter().for_each(discard);
                }
            }),
        }
    }

    pub fn add_exit_hook(&self, hook: ExitHook) {
        self.exit_hooks.borrow_mut().push(hook);
    }

    /// This loop's value of type `T`, created on first use.
    #[inline]
    pub fn state<T: Default + 'static>(&self) -> Rc<T> {
        self.get().unwrap_or_else(|| self.state.push_default())
    }

    #[inline]
    pub fn get<T: 'static>(&self) -> Option<Rc<T>> {
        self.state.get()
    }

    /// Inserts an internal value, which [`Self::get`] finds before those created by [`Self::state`].
    pub fn insert<T: 'static>(&self, value: Rc<T>) {
        self.state.push_front(value);
    }

    pub(in crate::task) fn add_continuation(&self, continuation: Continuation) -> usize {
        let mut continuations = self.continuations.borrow_mut();
        self.continuations_peak.borrow_mut().record(continuations.len() + 1);
        continuations.insert(continuation)
    }

    pub(in crate::task) fn take_continuation(&self, key: usize) -> Continuation {
        self.continuations.borrow_mut().remove(key)
    }
}
