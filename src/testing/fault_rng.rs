//! Randomises the behaviour that a kernel may vary. Without a seed, no fault is injected.

use fastrand::Rng;

#[derive(Default)]
pub(super) struct FaultRng(Option<Rng>);

impl FaultRng {
    pub fn seeded(seed: u64) -> Self {
        Self(Some(Rng::with_seed(seed)))
    }

    pub fn one_in(&mut self, cases: u32) -> bool {
        self.0.as_mut().is_some_and(|rng| rng.u32(..cases) == 0)
    }

    /// A number in `0..=max`, or zero without a seed.
    pub fn pick_up_to(&mut self, max: usize) -> usize {
        self.0.as_mut().map_or(0, |rng| rng.usize(..=max))
    }

    /// How many of `length` bytes to transfer at once: at least one, unless `length` is zero. The
    /// distribution is log-uniform, so single bytes are common and a megabyte still takes few steps.
    pub fn pick_chunk_len(&mut self, length: usize) -> usize {
        let (Some(rng), Some(magnitude)) = (&mut self.0, length.checked_ilog2()) else { return length };
        let max = 1 << rng.u32(..=magnitude + 2);
        rng.usize(1..=max).min(length)
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        if let Some(rng) = &mut self.0 {
            rng.shuffle(items);
        }
    }
}
