//! Signal callbacks that run on a loop.

use std::any::type_name;
use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use super::handle::EventLoop;
use super::signals::SignalFd;
use crate::error::Error;
use crate::net::{Reactor, Schedule, Watch};
use crate::panic::catch_and_log_panic;
use crate::selector::{Interest, Readiness};
use crate::task::is_in_layer;

/// A signal that can have a [callback](EventLoop::on_signal).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum Signal {
    /// SIGHUP, which usually asks for a reload.
    Hangup = libc::SIGHUP,
    /// SIGINT.
    Interrupt = libc::SIGINT,
    /// SIGQUIT.
    Quit = libc::SIGQUIT,
    /// SIGTERM.
    Terminate = libc::SIGTERM,
    /// SIGUSR1.
    User1 = libc::SIGUSR1,
    /// SIGUSR2.
    User2 = libc::SIGUSR2,
    /// SIGWINCH.
    WindowChange = libc::SIGWINCH,
}

/// Keeps a loop's signal handlers installed after its watches close, so that a signal cannot kill the process
/// during shutdown.
#[derive(Default)]
struct RetainedSignals(RefCell<Vec<Rc<SignalFd>>>);

impl EventLoop {
    /// Runs `callback` on this loop whenever `signal` is delivered, until the loop shuts down. Signals that
    /// arrive close together may be coalesced into one call.
    ///
    /// The signal is caught even if it was ignored. A handler that the program has installed still runs, and
    /// the previous action is restored when the loop terminates.
    ///
    /// # Errors
    /// If the signal cannot be caught, or the loop has shut down.
    pub fn on_signal(&self, signal: Signal, callback: impl FnMut() + Send + 'static) -> Result<(), Error> {
        self.remote().check_process()?;
        if self.in_event_loop() && !is_in_layer() {
            return on_signal(signal, callback);
        }
        let caught = open_signal_fd(signal)?;
        let start = move || {
            if let Err(error) = watch_signal(&Reactor::in_task(), caught, callback) {
                log::error!("cannot register the callback for signal {signal:?}: {error}");
            }
        };
        Ok(self.remote().post(start)?)
    }
}

/// Runs `callback` whenever `signal` is delivered, as [`EventLoop::on_signal`] does.
///
/// # Errors
/// If the signal cannot be caught, the loop has shut down or this thread runs no loop.
pub fn on_signal(signal: Signal, callback: impl FnMut() + 'static) -> Result<(), Error> {
    let reactor = Reactor::try_current()?;
    watch_signal(&reactor, open_signal_fd(signal)?, callback)
}

fn open_signal_fd(signal: Signal) -> Result<(OwnedFd, SignalFd), Error> {
    let caught =
        SignalFd::new(signal as i32).and_then(|signal_fd| Ok((signal_fd.try_clone_fd()?, signal_fd)));
    caught.map_err(|error| Error::io(format_args!("catch signal {signal:?}"), error))
}

fn watch_signal<F: FnMut() + 'static>(
    reactor: &Reactor,
    (fd, signal_fd): (OwnedFd, SignalFd),
    mut callback: F,
) -> Result<(), Error> {
    let signal_fd = Rc::new(signal_fd);
    let retained = signal_fd.clone();
    let on_ready = move |_| {
        if signal_fd.take() {
            // A panic in one call does not cancel the watch.
            catch_and_log_panic("a signal's callback", &mut callback);
        }
        Some(Readiness::Exhausted)
    };
    Watch::add(reactor, fd, Interest::READABLE, type_name::<F>, Schedule::EveryTurn, Box::new(on_ready))?;
    reactor.scheduler.state::<RetainedSignals>().0.borrow_mut().push(retained);
    Ok(())
}
