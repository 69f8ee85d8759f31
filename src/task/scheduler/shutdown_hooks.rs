//! A scheduler's shutdown hooks, which run in the order added.

use super::Scheduler;
use crate::panic::catch_and_log_panic;
use crate::task::runnable::{JobRef, Status};

impl Scheduler {
    pub(in crate::task) fn add_hook(&self, hook: JobRef) {
        let mut hooks = self.hooks.borrow_mut();
        if hooks.len() == hooks.capacity() {
            hooks.retain(|hook| hook.status() == Status::Pending);
            let live = hooks.len();
            hooks.reserve(live);
        }
        hooks.push_back(hook);
    }

    /// Runs hooks until none is left or `limit` have run. Returns how many did.
    pub fn run_hooks(&self, limit: usize) -> usize {
        let pending = std::iter::from_fn(|| self.hooks.borrow_mut().pop_front());
        let pending = pending.filter(|hook| hook.status() == Status::Pending);
        let mut count = 0;
        for hook in pending.take(limit) {
            catch_and_log_panic("a shutdown hook", || hook.run());
            count += 1;
        }
        count
    }
}
