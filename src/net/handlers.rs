//! The handlers of a loop's connections. A handler is taken out of its slot while its callback runs.

use std::any::type_name;
use std::cell::{Cell, RefCell};
use std::panic::Location;

use super::handler::{DynHandler, Handler, HandlerType, find};
use super::id::ConnId;
use crate::panic::{catch_and_log_panic, discard};
use crate::selector::INITIAL_SOCKETS;

/// A check that a connection's handler has the type that a closure expects.
struct HandlerTypeCheck {
    is_match: fn(&mut dyn Handler) -> bool,
    name: &'static str,
    location: &'static Location<'static>,
}

impl HandlerTypeCheck {
    #[track_caller]
    fn of<H: Handler>() -> Self {
        Self {
            is_match: |handler| find::<H>(handler).is_some(),
            name: type_name::<H>(),
            location: Location::caller(),
        }
    }

    #[track_caller]
    fn assert(&self, handler: &mut dyn DynHandler) {
        let Self { is_match, name, location } = self;
        assert!(
            is_match(handler),
            "the closure takes a {name}, but the connection's handler is a {} ({location}); \
             a handler that wraps another has to implement Handler::inner_handler",
            (handler.handler_type().name)()
        );
    }
}

pub(super) struct Handlers {
    /// Indexed by `ConnId::slot`.
    slots: RefCell<Vec<Option<Box<dyn DynHandler>>>>,
    /// The type of the handler whose callback is running.
    running: Cell<Option<HandlerType>>,
    /// Deferred until the running callback returns, since `inner_handler` cannot be called before then.
    pending_checks: RefCell<Vec<HandlerTypeCheck>>,
}

impl Handlers {
    pub fn new() -> Self {
        let slots = Vec::with_capacity(INITIAL_SOCKETS).into();
        Self { slots, running: Cell::default(), pending_checks: RefCell::default() }
    }

    /// Replaces the handler of `id`. The previous one is dropped as soon as it is not running.
    pub fn set(&self, id: ConnId, handler: Option<Box<dyn DynHandler>>) {
        let mut slots = self.slots.borrow_mut();
        let slot = id.slot as usize;
        if slot >= slots.len() {
            slots.resize_with(slot + 1, || None);
        }
        let previous = std::mem::replace(&mut slots[slot], handler);
        drop(slots);
        discard(previous);
    }

    /// Runs `callback` with the handler of `id`. Returns `None` if it panics, or there is none.
    #[inline]
    pub fn call<T>(
        &self,
        id: ConnId,
        callback: impl FnOnce(&mut dyn DynHandler, HandlerType) -> T,
    ) -> Option<T> {
        let mut handler = self.slots.borrow_mut()[id.slot as usize].take()?;
        let handler_type = handler.handler_type();
        self.running.set(Some(handler_type));
        let mut result = catch_and_log_panic("a handler", || callback(&mut *handler, handler_type));
        if !self.pending_checks.borrow().is_empty() {
            result = self.run_type_checks(&mut *handler).and(result);
        }
        let mut slots = self.slots.borrow_mut();
        match &mut slots[id.slot as usize] {
            empty @ None => *empty = Some(handler),
            Some(_) => {
                drop(slots);
                discard(handler);
            }
        }
        result
    }

    #[cold]
    fn run_type_checks(&self, handler: &mut dyn DynHandler) -> Option<()> {
        let pending_checks = self.pending_checks.take();
        catch_and_log_panic("a handler", || pending_checks.iter().for_each(|check| check.assert(handler)))
    }

    /// # Panics
    /// If the handler of `id` is not an `H` and wraps none: at once, or when its callback returns.
    #[track_caller]
    pub fn assert_has<H: Handler>(&self, id: ConnId) {
        match &mut self.slots.borrow_mut()[id.slot as usize] {
            Some(handler) => HandlerTypeCheck::of::<H>().assert(&mut **handler),
            None if self.running.get().is_some_and(HandlerType::is::<H>) => {}
            None => self.pending_checks.borrow_mut().push(HandlerTypeCheck::of::<H>()),
        }
    }

    pub fn shrink_to(&self, capacity: usize) {
        let mut slots = self.slots.borrow_mut();
        slots.truncate(capacity);
        slots.shrink_to(capacity);
    }
}
