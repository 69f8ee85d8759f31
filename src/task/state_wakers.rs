//! Futures that wait for a loop to reach a state.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use slab::Slab;

use crate::panic::catch_and_log_panic;
use crate::sync::IgnorePoison;

/// No waker is cloned, woken or dropped under the lock, since those are user code.
#[derive(Default)]
pub(crate) struct StateWakers(Mutex<Slab<Option<Waker>>>);

impl StateWakers {
    pub fn wake_all(&self) {
        let wakers: Vec<_> =
            self.0.lock().unpoisoned().iter_mut().filter_map(|(_, waker)| waker.take()).collect();
        for waker in wakers {
            catch_and_log_panic("a waker", || waker.wake());
        }
    }

    /// Waits until `condition` holds. It is checked after each `wake_all`.
    pub fn wait_until<C: Fn() -> bool + Unpin>(
        self: Arc<Self>,
        condition: C,
    ) -> impl Future<Output = ()> + Unpin {
        StateWait { wakers: self, key: None, condition }
    }
}

struct StateWait<C> {
    wakers: Arc<StateWakers>,
    key: Option<usize>,
    condition: C,
}

impl<C: Fn() -> bool + Unpin> Future for StateWait<C> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let Self { wakers, key, condition } = self.get_mut();
        let waker = context.waker().clone();
        let _previous = {
            let mut slab = wakers.0.lock().unpoisoned();
            let key = *key.get_or_insert_with(|| slab.insert(None));
            slab[key].replace(waker)
        };
        // Checked after the waker is registered, so that no wake-up is lost.
        if condition() { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl<C> Drop for StateWait<C> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            let _waker = self.wakers.0.lock().unpoisoned().remove(key);
        }
    }
}
