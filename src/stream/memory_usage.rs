//! The memory that closing a connection would free.

/// Whether memory holds input or output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Bytes from the peer. Pausing reads stops their growth.
    Input,
    /// Bytes for the peer.
    Output,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct MemoryUsage {
    pub input: usize,
    pub output: usize,
}

impl MemoryUsage {
    #[inline]
    pub fn total(self) -> usize {
        self.input + self.output
    }
}
