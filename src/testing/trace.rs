//! The log of I/O events between a test loop and its peers.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt;

use arrayvec::ArrayVec;

use crate::clock::{Clock, Time};

/// How many bytes of a read or a send are kept.
const MAX_PREFIX_LEN: usize = 40;

pub(super) struct Trace {
    /// The test's clock.
    pub clock: Clock,
    entries: RefCell<Vec<TraceEntry>>,
}

struct TraceEntry {
    time: Time,
    connection: usize,
    description: Cow<'static, str>,
    length: usize,
    prefix: ArrayVec<u8, MAX_PREFIX_LEN>,
}

impl Default for Trace {
    fn default() -> Self {
        Self { clock: Clock::manual(), entries: RefCell::default() }
    }
}

impl Trace {
    pub fn record(&self, connection: usize, description: impl Into<Cow<'static, str>>, bytes: &[u8]) {
        let prefix = bytes.iter().copied().take(MAX_PREFIX_LEN).collect();
        let entry = TraceEntry {
            time: self.clock.now(),
            connection,
            description: description.into(),
            length: bytes.len(),
            prefix,
        };
        self.entries.borrow_mut().push(entry);
    }

    /// The last `count` entries, one per line.
    pub fn tail(&self, count: usize) -> String {
        let entries = self.entries.borrow();
        entries[entries.len().saturating_sub(count)..].iter().map(|entry| format!("{entry}\n")).collect()
    }
}

impl fmt::Display for TraceEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} #{} {}", self.time - Time::ZERO, self.connection, self.description)?;
        match self.length {
            0 => Ok(()),
            1..=MAX_PREFIX_LEN => write!(f, " \"{}\"", self.prefix.escape_ascii()),
            length => write!(f, " \"{}\"... ({length} bytes)", self.prefix.escape_ascii()),
        }
    }
}
