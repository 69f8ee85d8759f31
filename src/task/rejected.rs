//! The error that returns rejected work to the caller.

use std::{fmt, io};

use crate::error::{Error, ErrorKind};

/// Why a loop did not accept a piece of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[non_exhaustive]
pub enum Refusal {
    /// The queue is at its capacity.
    #[strum(to_string = "the queue is full")]
    Full,
    /// The loop has shut down.
    #[strum(to_string = "the loop has shut down")]
    ShutDown,
    /// The loop's thread could not be started, for this reason. The call can be retried.
    #[strum(to_string = "cannot start a thread: {0}")]
    NoThread(io::ErrorKind),
    /// The call only works on a loop's thread.
    #[strum(to_string = "this thread runs no loop; make the call from a task or a handler")]
    NotOnLoop,
    /// The call would have blocked a loop's thread.
    #[strum(to_string = "a loop's thread may not wait; use the form that does not block")]
    WouldBlock,
    /// A repeating timer was given a period of zero.
    #[strum(to_string = "a repeating timer needs a period above zero")]
    ZeroPeriod,
    /// The loop was built before a `fork`, and this process is the child.
    #[strum(to_string = "the loop belongs to the parent process; build loops and groups after the fork")]
    Forked,
}

impl std::error::Error for Refusal {}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let kind = match refusal {
            Refusal::Full => ErrorKind::Full,
            Refusal::ShutDown | Refusal::Forked => ErrorKind::ShutDown,
            Refusal::NoThread(cause) => ErrorKind::Io(cause),
            Refusal::NotOnLoop | Refusal::WouldBlock => ErrorKind::WrongThread,
            Refusal::ZeroPeriod => ErrorKind::InvalidInput,
        };
        Self::new(kind, refusal)
    }
}

/// A closure that was not accepted, and why. It has not run and never will, unless it is resubmitted.
pub struct Rejected<F> {
    reason: Refusal,
    work: F,
}

impl<F> Rejected<F> {
    /// `work` was refused for `reason`.
    pub fn new(reason: Refusal, work: F) -> Self {
        Self { reason, work }
    }

    /// Why it was refused.
    pub fn reason(&self) -> Refusal {
        self.reason
    }

    /// Takes the closure back.
    pub fn into_inner(self) -> F {
        self.work
    }
}

impl<F> fmt::Debug for Rejected<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rejected").field(&self.reason).finish()
    }
}

impl<F> fmt::Display for Rejected<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.reason.fmt(f)
    }
}

impl<F> std::error::Error for Rejected<F> {}

impl<F> From<Rejected<F>> for Error {
    fn from(rejected: Rejected<F>) -> Self {
        rejected.reason.into()
    }
}

impl<F> From<Rejected<F>> for io::Error {
    fn from(rejected: Rejected<F>) -> Self {
        Error::from(rejected).into()
    }
}
