//! The parts of an image that can be overwritten without changing file system metadata.

use std::collections::BTreeMap;
use std::ops::Range;

/// Bounds the memory that a guest can claim with scattered writes. Forgetting a range is safe:
/// it only makes writes to it synchronous.
const MAX_RANGES: usize = 1 << 17;

/// A moment at which no erasure was running.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Epoch(u64);

#[derive(Default)]
pub struct Extents {
    /// Start to end. No two ranges touch.
    ranges: BTreeMap<u64, u64>,
    erasures_begun: u64,
    erasures_ended: u64,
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

    pub fn epoch(&self) -> Option<Epoch> {
        (self.erasures_begun == self.erasures_ended).then_some(Epoch(self.erasures_begun))
    }

    /// Records a synchronous write that began in `epoch`, unless an erasure may have undone it.
    pub fn record_write(&mut self, range: Range<u64>, epoch: Option<Epoch>) {
        if epoch.is_some() && epoch == self.epoch() {
            self.insert(range);
        }
    }

    pub fn begin_erasure(&mut self, range: &Range<u64>) {
        self.erasures_begun += 1;
        while let Some((&start, &end)) = self.ranges.range(..range.end).next_back()
            && end > range.start
        {
            self.ranges.remove(&start);
            self.keep(start..range.start);
            self.keep(range.end..end);
        }
    }

    pub fn end_erasure(&mut self) {
        self.erasures_ended += 1;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_write_that_overlapped_an_erasure_in_time_is_not_recorded() {
        let mut extents = Extents::default();
        let before = extents.epoch();
        extents.begin_erasure(&(0..8));
        let during = extents.epoch();
        extents.record_write(0..8, during);
        extents.end_erasure();
        extents.record_write(0..8, before);
        extents.record_write(0..8, during);
        assert!(!extents.covers(&(0..1)));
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
                    extents.record_write(range, extents.epoch());
                    bitmap |= bits;
                } else {
                    extents.begin_erasure(&range);
                    extents.end_erasure();
                    bitmap &= !bits;
                }
            }
        }
    }
}
