//! The pipe through which a loop splices bytes from one socket to another.
//!
//! It is emptied before the next completion is processed, so all connections of a loop share one.

use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::io::{Errno, Result};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

use crate::sys::without_sigpipe;

/// A pipe holds one packet per page of capacity. This is enough for a full-size read of small packets.
const PIPE_CAPACITY: usize = 512 * 1024;

pub(crate) struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl Pipe {
    pub fn new() -> Result<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // On failure the pipe keeps its default capacity, which also works.
        let _ = fcntl_setpipe_size(&writer, PIPE_CAPACITY);
        Ok(Self { reader, writer })
    }

    /// Splices up to `limit` bytes from `socket`, which must be non-blocking. Returns `None` if the caller
    /// must fall back to `recv`: at urgent data, for example, `splice` returns 0 as it does at EOF.
    pub fn fill(&self, socket: BorrowedFd<'_>, limit: usize) -> Option<Result<usize>> {
        match splice(socket, None, &self.writer, None, limit, SpliceFlags::NONBLOCK) {
            Ok(0) | Err(Errno::AGAIN) => None,
            Err(errno) if is_call_unsupported(errno) => None,
            result => Some(result),
        }
    }

    /// Splices up to `length` bytes into `socket`, which must be non-blocking. Returns the number sent.
    pub fn send(&self, socket: BorrowedFd<'_>, length: usize) -> Result<usize> {
        match without_sigpipe(length, || {
            splice(&self.reader, None, socket, None, length, SpliceFlags::NONBLOCK)
        }) {
            Err(errno) if errno == Errno::AGAIN || is_call_unsupported(errno) => Ok(0),
            result => result,
        }
    }

    /// Reads the pipe's contents, which must be `length` bytes.
    pub fn take(&self, length: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(length);
        if length > 0 {
            let read = rustix::io::read(&self.reader, spare_capacity(&mut bytes));
            assert_eq!(read, Ok(length), "the pipe holds fewer bytes than were spliced into it");
        }
        bytes
    }
}

/// Whether `errno` is a failure of the call itself, as when seccomp or a file system disallows it, and not a
/// socket error.
pub(crate) fn is_call_unsupported(errno: Errno) -> bool {
    matches!(
        errno,
        Errno::INTR | Errno::INVAL | Errno::NOSYS | Errno::PERM | Errno::ACCESS | Errno::OPNOTSUPP
    )
}
