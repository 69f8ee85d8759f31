//! The error from ring setup, and advice for each errno.

use std::io;

use rustix::io::Errno;

use crate::error::{Error, ErrorKind};

/// The name of the setup step that failed, and its error.
pub(super) struct SetupError(pub &'static str, pub io::Error);

pub(super) fn label_error<T>(name: &'static str, result: io::Result<T>) -> Result<T, SetupError> {
    result.map_err(|error| SetupError(name, error))
}

impl From<SetupError> for Error {
    fn from(SetupError(step, cause): SetupError) -> Self {
        let advice = match Errno::from_io_error(&cause) {
            Some(Errno::PERM | Errno::ACCESS) => {
                "allow the io_uring calls in the container's seccomp profile, and set the sysctl kernel.io_uring_disabled to 0"
            }
            Some(Errno::NOSYS) => {
                "allow the io_uring calls in the container's seccomp profile, and use a kernel built with io_uring"
            }
            Some(Errno::NOMEM) => "raise the memlock limit (ulimit -l)",
            Some(Errno::MFILE | Errno::NFILE) => "raise the limit on open files (ulimit -n)",
            _ => "the kernel is too old or faulty; use a current Linux 6.1 or later",
        };
        let message = format!("io_uring is unavailable: {step} failed: {cause}; {advice}");
        Self::new(ErrorKind::BackendUnavailable, message).caused_by(cause)
    }
}
