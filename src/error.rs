//! The error type for setting up loops and sockets.

use std::{fmt, io};

/// The category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting, address or environment value cannot be used.
    InvalidInput,
    /// A backend cannot start on this machine or in this build.
    BackendUnavailable,
    /// A system call failed with this kind of error.
    Io(io::ErrorKind),
    /// A bounded queue is full.
    Full,
    /// The loop has shut down.
    ShutDown,
    /// The call needs a loop's thread and was made elsewhere, or would block a loop's thread.
    WrongThread,
}

/// An error whose message names the failed operation, the offending value and, if there is one, the fix.
///
/// `Debug` prints the same single line as `Display`, so `main` can return it.
pub struct Error {
    kind: ErrorKind,
    message: String,
    source: Option<io::Error>,
}

impl Error {
    /// An error of `kind` that displays as `message`.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string(), source: None }
    }

    pub(crate) fn closed_for_writing() -> Self {
        Self::new(ErrorKind::Io(io::ErrorKind::BrokenPipe), "the connection is closed for writing")
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// An error with the message "cannot `action`: `source`".
    pub(crate) fn io(action: impl fmt::Display, source: impl Into<io::Error>) -> Self {
        let source = source.into();
        Self::new(ErrorKind::Io(source.kind()), format_args!("cannot {action}: {source}")).caused_by(source)
    }

    pub(crate) fn caused_by(self, source: io::Error) -> Self {
        Self { source: Some(source), ..self }
    }

    /// The category of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_ref().map(|source| source as _)
    }
}

impl From<io::Error> for Error {
    fn from(source: io::Error) -> Self {
        Self::new(ErrorKind::Io(source.kind()), &source).caused_by(source)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::Io(kind) => kind,
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// A copy with the same OS code, or else with the same kind and message.
pub(crate) fn clone_io_error(error: &io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(code) => io::Error::from_raw_os_error(code),
        None => io::Error::new(error.kind(), error.to_string()),
    }
}

/// Finds `text` among `choices`, ignoring case, `-` and `_`.
pub(crate) fn parse_choice<T: Copy + fmt::Display>(text: &str, choices: &[T]) -> Result<T, Error> {
    let normalize = |name: &str| name.trim().to_lowercase().replace(['-', '_'], "");
    let names: Vec<_> = choices.iter().map(T::to_string).collect();
    match names.iter().position(|name| normalize(name) == normalize(text)) {
        Some(index) => Ok(choices[index]),
        None => Err(Error::invalid(format_args!("{text:?} is not one of {}", names.join(", ")))),
    }
}
