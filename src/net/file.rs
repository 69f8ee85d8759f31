//! Sending a file without ever waiting for the disk on the loop.
//!
//! Cached bytes are read on the loop, with a flag that fails instead of waiting, and the rest on the blocking
//! pool. `sendfile` queues references to the page cache, so a later write to the file would change bytes that
//! count as sent. It is used only for the cached pages of a file that is declared immutable, on a plain socket.

use std::fs::{File, Metadata};
use std::io::{self, IoSliceMut};
use std::ops::{Bound, Range, RangeBounds};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::buffer::spare_capacity;
use rustix::fs::{OFlags, fcntl_getfl, fstatfs};
use rustix::io::{Errno, ReadWriteFlags, pread, preadv2, retry_on_intr};

use super::conn::Conn;
use super::conn_mut::ConnMut;
use super::table::Table;
use crate::error::{Error, ErrorKind};
use crate::selector::is_call_unsupported;
use crate::stream::{BYTES_PER_SEND, CloseReason, FileAccess, FilePart, MIN_DIRECT_SEND_LEN};
use crate::sys;

/// The number of bytes whose page cache residency is checked in one call.
const CACHE_CHECK_BYTES: u64 = 2 * 1024 * 1024;
/// The maximum length of one read on the loop.
const MAX_CACHED_READ: usize = 127 * 1024;
/// The maximum length of one read on the blocking pool.
const MAX_BLOCKING_READ: usize = 512 * 1024;

/// The file argument of [`Conn::write_file`]. A [`File`] or an `Arc<File>` converts into one whose bytes are
/// copied. Clones share the file.
#[derive(Clone, Debug)]
pub struct FileSource {
    file: Arc<File>,
    is_immutable: bool,
}

impl FileSource {
    /// Declares that no process writes to `file` or truncates it, so that `sendfile` can send it with no copy.
    /// Renaming another file over it, or deleting it, is harmless.
    ///
    /// The declaration must hold until the peer has read the bytes, which can be after the connection has
    /// closed. Otherwise the peer may receive the changed bytes, with no error on either side.
    pub fn immutable(file: impl Into<Arc<File>>) -> Self {
        Self { file: file.into(), is_immutable: true }
    }
}

impl<F: Into<Arc<File>>> From<F> for FileSource {
    fn from(file: F) -> Self {
        Self { file: file.into(), is_immutable: false }
    }
}

impl Conn<'_> {
    /// Sends `range` of `file`, such as `..` for all of it, in order with other writes. The file's own
    /// position is not used, so many connections can share one `Arc<File>`.
    ///
    /// The range is read in chunks, as the peer reads it. A change to the file affects only the chunks that
    /// have not been read, so none after a flush. [`FileSource::immutable`] avoids the copy.
    ///
    /// What is unread counts in the [send queue](Self::backlog) and takes no memory. If the file shrinks or a
    /// read fails, the connection is reset.
    ///
    /// # Errors
    /// If it is not a regular file, is in procfs or sysfs, is not open for reading or is open with `O_DIRECT`.
    /// Also if `range` is not within it, or the connection is closed for writing. Nothing is written then.
    pub fn write_file(
        &mut self,
        file: impl Into<FileSource>,
        range: impl RangeBounds<u64>,
    ) -> Result<(), Error> {
        let FileSource { file, is_immutable } = file.into();
        let metadata = file.metadata().map_err(|error| Error::io("find the file's length", error))?;
        check_readable(&file, &metadata)?;
        let part = FilePart::new(file, resolve_range(range, &metadata)?, is_immutable);
        // Copy a range shorter than `MIN_DIRECT_SEND_LEN`, so that it is merged with adjacent writes.
        let short = (part.len() < MIN_DIRECT_SEND_LEN).then(|| read_cached(&part, part.len())).flatten();
        let is_written = match short.filter(|bytes| bytes.len() == part.len()) {
            Some(bytes) => self.write(&bytes),
            None if part.len() == 0 => self.write(&[]),
            None => self.with(|conn| conn.write_file(part)),
        };
        is_written.then_some(()).ok_or_else(Error::closed_for_writing)
    }
}

/// Fails for a file whose reads are certain to fail, or to disagree with its length.
fn check_readable(file: &File, metadata: &Metadata) -> Result<(), Error> {
    let flags = fcntl_getfl(file).map_err(|error| Error::io("get the file's status flags", error))?;
    let is_generated = || {
        let is_pseudo = |magic| [libc::PROC_SUPER_MAGIC as u32, libc::SYSFS_MAGIC as u32].contains(&magic);
        metadata.blocks() == 0 && fstatfs(file).is_ok_and(|file_system| is_pseudo(file_system.f_type as u32))
    };
    let message = if !metadata.is_file() {
        "only a regular file can be sent"
    } else if flags.contains(OFlags::PATH) {
        "cannot send a file that is open with O_PATH; open it for reading"
    } else if flags.contains(OFlags::WRONLY) {
        "cannot send a file that is open write-only; open it for reading"
    } else if flags.contains(OFlags::DIRECT) {
        "cannot send a file that is open with O_DIRECT, which needs aligned reads; open it without that flag"
    } else if is_generated() {
        "cannot send a file in procfs or sysfs, whose length is unknown; read it and write the bytes"
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::InvalidInput, message))
}

fn resolve_range(range: impl RangeBounds<u64>, metadata: &Metadata) -> Result<Range<u64>, Error> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => metadata.len(),
    };
    if start > end || end > metadata.len() {
        return Err(Error::invalid(format_args!(
            "the range {start}..{end} is not within a file of {} bytes",
            metadata.len()
        )));
    }
    Ok(start..end)
}

/// Up to `limit` bytes from the start of `part`, if any can be read without blocking.
fn read_cached(part: &FilePart, limit: usize) -> Option<Vec<u8>> {
    let file = part.file.as_fd();
    let offset = part.range.start;
    let length = part.len().min(limit);
    match sys::read_nowait(file, offset, length) {
        // A file system without RWF_NOWAIT, such as tmpfs, may still report what is cached.
        Err(Errno::OPNOTSUPP) if sys::is_cached(file, offset, length as u64).unwrap_or(false) => {
            read_blocking(&part.file, offset, length).ok()
        }
        result => result.ok().filter(|bytes| !bytes.is_empty()),
    }
}

/// Reads between 1 and `limit` bytes at `offset`, and may wait for the disk.
fn read_blocking(file: &File, offset: u64, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(limit);
    retry_on_intr(|| pread(file, spare_capacity(&mut bytes), offset))?;
    bytes.truncate(limit);
    if bytes.is_empty() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(bytes) }
}

/// Whether `sendfile` would find all of `range` in memory.
fn is_resident(file: &File, range: Range<u64>) -> io::Result<bool> {
    // A page counts as cached while its read is in flight. Such pages are at the end of the readahead window,
    // so test the last byte.
    let is_last_byte_resident = || {
        let read = preadv2(file, &mut [IoSliceMut::new(&mut [0])], range.end - 1, ReadWriteFlags::NOWAIT);
        matches!(read, Ok(1) | Err(Errno::OPNOTSUPP))
    };
    Ok(sys::is_cached(file.as_fd(), range.start, range.end - range.start)? && is_last_byte_resident())
}

/// Whether the next `length` bytes can be sent with `sendfile`. It caches the result in `part.access`.
fn can_sendfile(part: &mut FilePart, length: usize) -> bool {
    let FileAccess::Direct { cached_until } = part.access else { return false };
    let start = part.range.start;
    let required_end = start + length as u64;
    if cached_until >= required_end {
        return true;
    }
    for end in [part.range.end.min(start + CACHE_CHECK_BYTES), required_end] {
        match is_resident(&part.file, start..end) {
            Ok(false) => continue,
            Ok(true) => part.access = FileAccess::Direct { cached_until: end },
            Err(_) => part.access = FileAccess::Read,
        }
        return part.access != FileAccess::Read;
    }
    false
}

impl ConnMut<'_> {
    fn write_file(&mut self, part: FilePart) -> bool {
        if self.state.admit_write(0, &mut self.io.buffers) {
            self.state.write(&mut self.io.buffers, |output, _| output.push_file(part));
        }
        self.state.accepts_writes()
    }

    /// Sends or reads the next chunk of a file, if one is at the front of the send queue.
    #[inline]
    pub(super) fn advance_file(&mut self) {
        let Some((part, _)) = self.state.poll_file() else { return };
        if part.access == FileAccess::Read || !self.try_send_file() {
            self.read_file();
        }
    }

    fn try_send_file(&mut self) -> bool {
        let is_nonblocking = self.make_nonblocking();
        let Some((part, true)) = self.state.poll_file() else { return false };
        let length = part.len().min(BYTES_PER_SEND);
        let (Ok(socket), true) =
            (self.io.selector.fd(self.socket), is_nonblocking && can_sendfile(part, length))
        else {
            return false;
        };
        self.io.buffers.counters.system_calls.add(1);
        let send = || rustix::fs::sendfile(socket, &part.file, Some(&mut { part.range.start }), length);
        let sent = match sys::without_sigpipe(length, send) {
            Err(Errno::AGAIN) => Ok(0),
            // Fall back to a read, which reports the file's error if there is one.
            result
                if result == Ok(0)
                    || result.is_err_and(|errno| {
                        is_call_unsupported(errno) || errno == Errno::IO || errno == Errno::BADF
                    }) =>
            {
                part.access = FileAccess::Read;
                return false;
            }
            result => result,
        };
        if sent != Ok(length) {
            // The pages may be evicted before the socket is writable again.
            part.access = FileAccess::Direct { cached_until: 0 };
        }
        self.on_sent(length, sent, 0);
        true
    }

    fn read_file(&mut self) {
        let Some((part, _)) = self.state.poll_file() else { return };
        let access = part.access;
        self.io.buffers.counters.system_calls.add(1);
        if let Some(bytes) = read_cached(part, MAX_CACHED_READ) {
            return self.state.on_file_read(bytes.into(), access);
        }
        part.access = FileAccess::ReadPending;
        let id = self.id;
        let offset = part.range.start;
        let length = part.len().min(MAX_BLOCKING_READ);
        // Weak, so that a queued read does not keep the file of a closed connection open.
        let file = Arc::downgrade(&part.file);
        let read = move || read_blocking(&*file.upgrade().ok_or(io::ErrorKind::BrokenPipe)?, offset, length);
        let scheduler = &self.io.scheduler;
        let reply = scheduler.defer(move |result| {
            if let Ok(result) = result {
                Table::in_task().with(id, |conn| conn.finish_file_read(result, access));
            }
        });
        let send_result = |result: Result<_, _>| {
            reply.send(result.unwrap_or_else(|_| Err(io::Error::other("the read panicked"))));
        };
        // A connection has one read at a time, which bounds them.
        if let Err(rejected) = scheduler.pools.spawn_exempt(&scheduler.remote, read, send_result) {
            // No thread can be started. Waiting for the disk is better than losing an accepted range.
            self.finish_file_read(rejected.into_inner()(), access);
        }
    }

    fn finish_file_read(&mut self, result: io::Result<Vec<u8>>, access: FileAccess) {
        match result {
            Ok(bytes) => self.state.on_file_read(bytes.into(), access),
            Err(error) => self.on_file_error(error),
        }
    }

    fn on_file_error(&mut self, error: io::Error) {
        let message = match error.kind() {
            io::ErrorKind::UnexpectedEof => "the file shrank while it was being sent".to_owned(),
            _ => format!("cannot read the file that is being sent: {error}"),
        };
        self.abort(CloseReason::Io(io::Error::new(error.kind(), message)));
    }
}
