//! A multiset of address ranges that tracks the length of their union.

use std::collections::BTreeMap;
use std::ops::Range;

/// Maps an address to the number of ranges that cover the interval from it to the next key. Adjacent entries have
/// different counts.
pub(super) struct RangeSet(BTreeMap<usize, usize>);

impl RangeSet {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Adds `range` if `change` is 1, and removes it if that is -1. Returns the change in the union's length.
    pub fn update(&mut self, range: Range<usize>, change: isize) -> isize {
        for address in [range.start, range.end] {
            self.0.insert(address, self.count_before(address + 1));
        }
        let mut end = range.end;
        let mut changed_len = 0;
        for (&start, count) in self.0.range_mut(range.clone()).rev() {
            let was_covered = *count > 0;
            *count = count.strict_add_signed(change);
            if was_covered != (*count > 0) {
                changed_len += end - start;
            }
            end = start;
        }
        for address in [range.start, range.end] {
            if self.0.get(&address) == Some(&self.count_before(address)) {
                self.0.remove(&address);
            }
        }
        changed_len as isize * change
    }

    fn count_before(&self, address: usize) -> usize {
        self.0.range(..address).next_back().map_or(0, |(_, &count)| count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_overlapping_ranges_count_as_their_union() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut set = RangeSet::new();
        let mut ranges = Vec::<Range<usize>>::new();
        let mut union_len = 0;
        for round in 0.. {
            if round < 2000 && random.usize(..12) >= ranges.len() {
                let start = random.usize(..60);
                ranges.push(start..start + random.usize(1..20));
                union_len += set.update(ranges[ranges.len() - 1].clone(), 1);
            } else if ranges.is_empty() {
                break;
            } else {
                union_len += set.update(ranges.swap_remove(random.usize(..ranges.len())), -1);
            }
            let expected =
                (0..80).filter(|address| ranges.iter().any(|range| range.contains(address))).count();
            assert_eq!(union_len, expected as isize);
        }
        assert!(set.0.is_empty());
    }
}
