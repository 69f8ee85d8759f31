//! Chooses where a socket's bytes are received, from the sizes of its recent reads.

use super::pool::BufferSize;

/// Changing the target costs a cancel and a new request, so it is lowered only after this many reads.
const READS_PER_WINDOW: u8 = 8;

/// Ordered by the read length that each fits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RecvTarget {
    /// The kernel selects a pool buffer when bytes arrive.
    Pool(BufferSize),
    /// The socket is polled, and read into the selector's shared buffer when it is dispatched.
    Direct,
}

impl RecvTarget {
    const SMALLEST: Self = Self::Pool(BufferSize::Small);

    /// The smallest target that fits a message of `length` bytes.
    pub fn for_length(length: usize) -> Self {
        BufferSize::ALL.into_iter().find(|size| length <= size.bytes()).map_or(Self::Direct, Self::Pool)
    }
}

pub(super) struct RecvSizer {
    target: RecvTarget,
    /// The number of reads in this window, and the smallest target that fits them all.
    read_count: u8,
    required: RecvTarget,
}

impl RecvSizer {
    pub const SMALL: Self = Self::new(RecvTarget::SMALLEST);
    pub const DIRECT: Self = Self::new(RecvTarget::Direct);

    const fn new(target: RecvTarget) -> Self {
        Self { target, read_count: 0, required: RecvTarget::SMALLEST }
    }

    pub fn target(&self) -> RecvTarget {
        self.target
    }

    /// Records a read that needed the target `required`. Returns whether `target` has changed.
    pub fn on_read(&mut self, required: RecvTarget) -> bool {
        let previous = self.target;
        self.read_count += 1;
        self.required = self.required.max(required);
        if self.read_count == READS_PER_WINDOW {
            *self = Self::new(self.required);
        }
        self.target != previous
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The target after each read, starting from `RecvSizer::DIRECT`.
    fn collect_targets(lengths: impl Iterator<Item = usize>) -> Vec<RecvTarget> {
        let mut sizer = RecvSizer::DIRECT;
        let read = |length| {
            sizer.on_read(RecvTarget::for_length(length));
            sizer.target()
        };
        lengths.map(read).collect()
    }

    #[test]
    fn target_fits_the_largest_read_of_the_window() {
        let (small, large) = (RecvTarget::Pool(BufferSize::Small), RecvTarget::Pool(BufferSize::Large));
        for (length, expected) in
            [(2048, small), (2049, large), (16_406, large), (30_000, RecvTarget::Direct)]
        {
            let targets = collect_targets([10, length, 10].into_iter().cycle().take(40));
            assert_eq!(targets[..7], [RecvTarget::Direct; 7]);
            assert_eq!(targets[7..], [expected; 33], "{length}");
        }
    }
}
