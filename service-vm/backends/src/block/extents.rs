//! The parts of an image that can be overwritten without changing file system metadata.

use std::collections::BTreeMap;
use std::ops::Range;

/// Bounds the memory that a guest can claim with scattered writes. Forgetting a range is safe:
/// it only makes writes to it synchronous.
const MAX_RANGES: usize = 1 << 17;

#[derive(Default)]
pub struct Extents {
    /// Start to end. No two ranges touch.
    ranges: BTreeMap<u64, u64>,
}

impl Extents {
    pub fn is_full(&self) -> bool {
        self.ranges.len() >= MAX_RANGES
    }

    pub fn covers(&self, range: &Range<u64>) -> bool {
        self.ranges.range(..=range.start).next_back().is_some_and(|(_, &end)| end >= range.end)
    }

    pub fn insert(&mut self, mut range: Range<u64>) {
        while let Some((&start, &end)) = self.ranges.range(..=range.end).next_back()
            && end >= range.start
        {
            self.ranges.remove(&start);
            range = range.start.min(start)..range.end.max(end);
        }
        self.keep(range);
    }

    fn keep(&mut self, range: Range<u64>) {
        if !range.is_empty() && !self.is_full() {
            self.ranges.insert(range.start, range.end);
        }
    }

    /// The whole of the gap that holds `offset`, or else of the next one.
    pub fn gap_from(&self, offset: u64) -> Range<u64> {
        let start = self.ranges.range(..=offset).next_back().map_or(0, |(_, &end)| end);
        start..self.ranges.range(start..).next().map_or(u64::MAX, |(&next, _)| next)
    }

    pub fn remove(&mut self, range: &Range<u64>) {
        while let Some((&start, &end)) = self.ranges.range(..range.end).next_back()
            && end > range.start
        {
            self.ranges.remove(&start);
            self.keep(start..range.start);
            self.keep(range.end..end);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_gap_reaches_from_one_range_to_the_next() {
        let mut extents = Extents::default();
        [2..4, 8..9].into_iter().for_each(|range| extents.insert(range));
        let gaps = [0, 2, 4, 7, 8].map(|offset| extents.gap_from(offset));
        assert_eq!(gaps, [0..2, 4..8, 4..8, 4..8, 9..u64::MAX]);
    }

    #[test]
    fn scattered_writes_take_bounded_memory() {
        let mut extents = Extents::default();
        (0..MAX_RANGES as u64 + 9).for_each(|index| extents.insert(2 * index..2 * index + 1));
        assert_eq!(extents.ranges.len(), MAX_RANGES);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_set_agrees_with_a_bitmap(steps: Vec<(bool, u8, u8)>) {
            let (mut extents, mut bitmap) = (Extents::default(), 0u64);
            for (writes, start, len) in steps {
                let (start, len) = (u64::from(start % 48), u64::from(len % 16 + 1));
                let (range, bits) = (start..start + len, ((1 << len) - 1) << start);
                prop_assert_eq!(extents.covers(&range), bitmap & bits == bits);
                if writes {
                    extents.insert(range);
                    bitmap |= bits;
                } else {
                    extents.remove(&range);
                    bitmap &= !bits;
                }
            }
        }
    }
}
