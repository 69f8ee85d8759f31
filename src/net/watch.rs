//! Readiness watches on descriptors that are not connections.

use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use super::id::next_serial;
use super::reactor::{Reactor, Schedule, Source, Stop};
use super::work::Work;
use crate::counters::Label;
use crate::error::Error;
use crate::panic::{catch_and_log_panic, discard};
use crate::selector::{Event, Interest, Kind, Readiness, SocketId, Token};
use crate::task::{Scheduler, is_in_layer};

/// Returns what it learned of the descriptor, or `None` to end the watch.
type Callback = Box<dyn FnMut(Interest) -> Option<Readiness>>;

struct Watcher {
    watch: Watch,
    interest: Cell<Interest>,
    label: Label,
    schedule: Schedule,
    /// A [`Watch::raise_readable`] waits for its turn.
    is_raised: Cell<bool>,
    /// It was cancelled inside a layer, and a task will remove it.
    is_cancelled: Cell<bool>,
    /// Out while it runs.
    callback: Cell<Option<Callback>>,
}

/// Names a watch made by [`local::watch`](crate::local::watch). Dropping it changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watch {
    socket: SocketId,
    serial: u64,
    not_send: PhantomData<*const ()>,
}

impl Watch {
    pub(crate) fn add(
        reactor: &Reactor,
        fd: OwnedFd,
        interest: Interest,
        label: Label,
        schedule: Schedule,
        callback: Callback,
    ) -> Result<Self, Error> {
        reactor.scheduler.check_open()?;
        let socket = reactor.selector().add(fd, Kind::Other, Token::UNSET);
        let socket = socket.map_err(|error| Error::io("watch the descriptor", error))?;
        let watch = Self { socket, serial: next_serial(), not_send: PhantomData };
        reactor.add_source(
            socket,
            Rc::new(Watcher {
                watch,
                interest: interest.into(),
                label,
                schedule,
                is_raised: Cell::new(false),
                is_cancelled: Cell::new(false),
                callback: Some(callback).into(),
            }),
        );
        reactor.selector().poll(socket, interest, Readiness::Unknown);
        Ok(watch)
    }

    fn find(self, reactor: &Reactor) -> Option<Rc<Watcher>> {
        let source: Rc<dyn Any> = reactor.source(self.socket)?;
        source.downcast::<Watcher>().ok().filter(|watcher| watcher.watch == self)
    }

    /// Unlike [`Reactor::current`], this also works inside a layer, where the selector is borrowed.
    fn find_on_this_loop(self) -> Option<(Rc<Reactor>, Rc<Watcher>)> {
        let reactor = Scheduler::current()?.get::<Reactor>()?;
        let watcher = self.find(&reactor)?;
        Some((reactor, watcher))
    }

    /// Ends the watch, and drops its source and its callback. Returns false if it had ended.
    pub fn cancel(self) -> bool {
        let Some((reactor, watcher)) = self.find_on_this_loop() else { return false };
        if is_in_layer() {
            watcher.interest.set(Interest::empty());
            _ = reactor.scheduler.post(move || _ = self.cancel());
        } else {
            reactor.remove_source(self.socket);
            reactor.selector().close(self.socket);
            discard(watcher.callback.take());
        }
        !watcher.is_cancelled.replace(true)
    }

    /// Has the callback called in its turn as if the descriptor were readable, for input that its owner holds.
    pub(crate) fn raise_readable(self) {
        let reactor = Reactor::in_task();
        if self.find(&reactor).is_none_or(|watcher| watcher.is_raised.replace(true)) {
            return;
        }
        let call = move || {
            let reactor = Reactor::in_task();
            if let Some(watcher) = self.find(&reactor) {
                watcher.is_raised.set(false);
                watcher.on_event(&reactor, Event::Ready(Interest::READABLE));
            }
        };
        reactor.work().push(self.socket, Work::Call(Box::new(call)));
    }

    /// Changes the directions that are watched. Returns false if the watch has ended.
    pub fn set_interest(self, interest: Interest) -> bool {
        let Some((reactor, watcher)) = self.find_on_this_loop() else { return false };
        if watcher.is_cancelled.get() {
            return false;
        }
        watcher.interest.set(interest);
        if is_in_layer() {
            return reactor.scheduler.post(move || _ = self.set_interest(watcher.interest.get())).is_ok();
        }
        // A callback that is running has yet to use up the readiness, so the poll waits for its end.
        if let Some(callback) = watcher.callback.take() {
            watcher.callback.set(Some(callback));
            reactor.selector().poll(self.socket, interest, Readiness::Unknown);
        }
        true
    }
}

impl Source for Watcher {
    fn schedule(&self) -> Schedule {
        self.schedule
    }

    fn on_event(self: Rc<Self>, reactor: &Reactor, event: Event) {
        let Event::Ready(ready) = event else { unreachable!("a watch did not ask for {event:?}") };
        let (before, ready) = (self.interest.get(), ready & self.interest.get());
        if ready.is_empty() {
            return;
        }
        let Some(mut callback) = self.callback.take() else { return };
        reactor.scheduler.remote.counters.enter_callback(self.label);
        let known = catch_and_log_panic("a watch", || callback(ready)).flatten();
        match known {
            Some(known) if self.watch.find(reactor).is_some() => {
                self.callback.set(Some(callback));
                let known = if before.contains(self.interest.get()) { known } else { Readiness::Unknown };
                reactor.selector().poll(self.watch.socket, self.interest.get(), known);
            }
            _ => {
                self.watch.cancel();
                discard(callback);
            }
        }
    }

    fn on_shutdown(self: Rc<Self>, _: &Reactor, stage: Stop) {
        if stage == Stop::Watching {
            self.watch.cancel();
        }
    }
}
