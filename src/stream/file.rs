//! A file range in a send queue. The reactor reads and sends it.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

/// How the next bytes of a file are accessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileAccess {
    /// The file is immutable, so `sendfile` can send cached bytes. The bytes before `cached_until` were in the page
    /// cache at the last check.
    Direct { cached_until: u64 },
    /// The bytes are read into memory, because the file may change or `sendfile` has failed.
    Read,
    /// A read is in progress on another thread.
    ReadPending,
}

pub(crate) struct FilePart {
    pub file: Arc<File>,
    /// The range that has been neither sent nor read.
    pub range: Range<u64>,
    pub access: FileAccess,
}

impl FilePart {
    pub fn new(file: Arc<File>, range: Range<u64>, is_immutable: bool) -> Self {
        let access = if is_immutable { FileAccess::Direct { cached_until: 0 } } else { FileAccess::Read };
        Self { file, range, access }
    }

    pub fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }
}
