//! Catches panics in user code, so that they do not unwind through the loop.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use crate::sync::IgnorePoison;

thread_local! {
    /// The messages of the panics caught on this thread. `Some` only while a test loop records them.
    pub(crate) static CAUGHT_PANICS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// A panic that was caught in a task.
pub struct Panic {
    message: String,
    // The mutex only makes the payload `Sync`, so that errors holding it can be boxed as usual.
    payload: Mutex<Box<dyn Any + Send>>,
}

impl Panic {
    #[cold]
    fn new(payload: Box<dyn Any + Send>) -> Box<Self> {
        let literal = payload.downcast_ref::<&str>().copied();
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let message = literal.or(formatted).unwrap_or("no message").to_owned();
        let _ = CAUGHT_PANICS
            .try_with(|caught| caught.borrow_mut().as_mut().map(|messages| messages.push(message.clone())));
        Box::new(Self { message, payload: Mutex::new(payload) })
    }

    /// The text given to `panic!`.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The value to pass to [`std::panic::resume_unwind`].
    pub fn into_payload(self) -> Box<dyn Any + Send> {
        self.payload.into_inner().unpoisoned()
    }
}

impl fmt::Debug for Panic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Panic").field(&self.message).finish()
    }
}

/// Runs `user_code`, and catches its panic. On a test loop, a caught panic fails the test.
///
/// # Errors
/// If `user_code` panics.
#[inline]
pub fn catch<T>(user_code: impl FnOnce() -> T) -> Result<T, Box<Panic>> {
    catch_unwind(AssertUnwindSafe(user_code)).map_err(Panic::new)
}

/// Runs `user_code`. If it panics, logs "`source` panicked" with the message, and returns `None`.
#[inline]
pub fn catch_and_log_panic<T>(source: &str, user_code: impl FnOnce() -> T) -> Option<T> {
    catch(user_code).map_err(|panic| log_panic(source, panic)).ok()
}

/// Drops a value whose `Drop` may be user code.
pub(crate) fn discard<T>(value: T) {
    catch_and_log_panic("a destructor", || drop(value));
}

#[cold]
fn log_panic(source: &str, panic: Box<Panic>) {
    log::error!("{source} panicked: {}", panic.message());
    // The payload's own destructor may panic too. Leaking the second payload ends the chain.
    if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(panic))) {
        std::mem::forget(second);
    }
}
