//! A loop that runs on the caller's own thread.

use std::fmt;
use std::time::Duration;

use super::driver::{Driver, LoopParts};
use super::handle::EventLoop;
use super::termination::{self, DEFAULT_SHUTDOWN_TIMEOUT, wrap_loop_error};
use crate::error::{Error, ErrorKind};
use crate::selector::Selector;
use crate::task::{Scheduler, ShutdownRequest, State};

/// A loop that the calling thread drives, until shutdown or one turn at a time. Create one with
/// [`Builder::build_local`](crate::Builder::build_local).
///
/// That thread is then the loop's thread, between turns too: [`local`](crate::local) works on it, and
/// blocking calls return errors. Dropping this shuts the loop down as dropping the last [`EventLoop`] does,
/// and the thread can then run another loop.
///
/// ```
/// # use std::time::Duration;
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let mut event_loop = ringloop::EventLoop::builder().build_local()?;
/// let answer = ringloop::local::submit(|| 42)?;
/// event_loop.turn(Duration::ZERO)?;
/// assert_eq!(answer.join()?, 42);
/// # Ok(())
/// # }
/// ```
pub struct LocalLoop {
    /// `None` once the loop has terminated.
    driver: Option<Driver>,
    handle: EventLoop,
}

impl LocalLoop {
    pub(super) fn start(
        handle: EventLoop,
        parts: LoopParts,
        selector: Box<dyn Selector>,
    ) -> Result<Self, Error> {
        if Scheduler::current().is_some() {
            return Err(Error::new(ErrorKind::WrongThread, "this thread runs a loop already"));
        }
        handle.remote().advance(State::Started)?;
        let (driver, started) = Driver::start(parts, selector);
        match started {
            Ok(()) => Ok(Self { driver: Some(driver), handle }),
            Err(error) => Err(wrap_loop_error(error)),
        }
    }

    /// The handle for listening, for shutting down, and for other threads.
    pub fn handle(&self) -> &EventLoop {
        &self.handle
    }

    /// Runs one turn, first waiting up to `max_wait` if no work is ready. Returns false once the loop has
    /// terminated.
    ///
    /// # Errors
    /// If the backend fails. The loop has then shut down.
    pub fn turn(&mut self, max_wait: Duration) -> Result<bool, Error> {
        let Some(driver) = &mut self.driver else { return Ok(false) };
        let deadline = driver.read_clock() + max_wait;
        let result = driver.turn(deadline);
        if let Ok(true) = result {
            return Ok(true);
        }
        self.driver.take().expect("the driver has just run a turn").finish(result).map_err(wrap_loop_error)
    }

    /// Runs turns until the loop has been shut down.
    ///
    /// # Errors
    /// As for [`turn`](Self::turn).
    pub fn run(mut self) -> Result<(), Error> {
        self.run_to_completion()
    }

    fn run_to_completion(&mut self) -> Result<(), Error> {
        self.driver.take().map_or(Ok(()), Driver::run).map_err(wrap_loop_error)
    }
}

impl Drop for LocalLoop {
    fn drop(&mut self) {
        termination::request_shutdown(
            self.handle.remotes(),
            ShutdownRequest::AfterDrain { timeout: DEFAULT_SHUTDOWN_TIMEOUT },
        );
        if let Err(error) = self.run_to_completion()
            && self.handle.remote().check_process().is_ok()
        {
            log::error!("{error}");
        }
    }
}

impl fmt::Debug for LocalLoop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LocalLoop").field(&self.handle).finish()
    }
}
