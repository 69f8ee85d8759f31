//! The policy for releasing unused capacity.
//!
//! A loop trims once a period while it is active. A buffer shrinks only after a whole period in which most
//! of it was unused, so a steady load never reallocates.

use std::mem;

pub(crate) const PAGE: usize = 4096;

/// A value that retains capacity between uses.
pub(crate) trait Trim {
    /// Ends a trim period, and frees the capacity that was unused in it. Returns the approximate number of freed
    /// bytes that the memory budget does not track.
    fn trim(&self) -> usize;
}

/// The peak length of a buffer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Peak {
    in_period: usize,
    since_shrink: usize,
}

impl Peak {
    #[inline]
    pub fn record(&mut self, len: usize) {
        self.in_period = self.in_period.max(len);
    }

    /// Ends a trim period for a buffer of `len` elements and `capacity_bytes`. If the buffer should shrink, returns
    /// the decrease of its peak length.
    pub fn end_period(&mut self, len: usize, capacity_bytes: usize) -> Option<usize> {
        let peak = mem::replace(&mut self.in_period, len).max(len);
        self.since_shrink = self.since_shrink.max(peak);
        let should_shrink =
            capacity_bytes > PAGE && self.since_shrink / 4 >= peak && self.since_shrink > peak;
        should_shrink.then(|| mem::replace(&mut self.since_shrink, peak) - peak)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_shrinks_once_after_a_whole_period_of_low_use() {
        let mut peak = Peak::default();
        let decisions = [1000, 900, 300, 1000, 10, 10, 0, 0].map(|len| {
            peak.record(len);
            peak.end_period(0, 2 * PAGE)
        });
        assert_eq!(decisions, [None, None, None, None, Some(990), None, Some(10), None]);
    }
}
