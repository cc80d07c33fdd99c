//! Which ranges of an arena are free.
//!
//! It is a first-fit allocator of offsets, and touches no memory. Taking the lowest range leaves
//! the end of the arena untouched, and so not resident, for as long as possible.

use std::collections::BTreeMap;

/// A buffer smaller than a page starts on its own cache line.
const LINE: usize = 64;

/// The size and alignment of the slot for `len` bytes where base pages are `page` bytes.
pub(super) fn slot_for(len: usize, page: usize) -> Option<(usize, usize)> {
    let size = len.max(1).checked_next_multiple_of(LINE)?;
    if size < page {
        Some((size, LINE))
    } else {
        Some((size.checked_next_multiple_of(page)?, page))
    }
}

/// Free ranges, by offset. No two touch.
#[derive(Debug)]
pub(super) struct Extents(BTreeMap<usize, usize>);

impl Extents {
    pub(super) fn new(len: usize) -> Self {
        Self(BTreeMap::from([(0, len)]))
    }

    /// The start and end of the lowest free range that fits, and the offset to use.
    fn find(&self, size: usize, align: usize) -> Option<(usize, usize, usize)> {
        self.0.iter().find_map(|(&start, &len)| {
            let at = start.next_multiple_of(align);
            (at.checked_add(size)? <= start + len).then_some((start, start + len, at))
        })
    }

    /// Whether the [slot](slot_for) for `len` bytes could be taken.
    pub(super) fn has_slot(&self, len: usize, page: usize) -> bool {
        slot_for(len, page).is_some_and(|(size, align)| self.find(size, align).is_some())
    }

    /// Takes the lowest range that fits, and returns its offset.
    pub(super) fn take(&mut self, size: usize, align: usize) -> Option<usize> {
        let (start, end, at) = self.find(size, align)?;
        self.0.remove(&start);
        // What alignment skipped stays free, as does what is left after the slot.
        for (from, to) in [(start, at), (at + size, end)] {
            if from < to {
                self.0.insert(from, to - from);
            }
        }
        Some(at)
    }

    /// Takes the `size` bytes before `end`, if a free range ends there and has that many.
    pub(super) fn take_before(&mut self, end: usize, size: usize) -> bool {
        let Some((&start, len)) = self.0.range_mut(..end).next_back() else { return false };
        if start + *len != end || *len < size {
            return false;
        }
        *len -= size;
        if *len == 0 {
            self.0.remove(&start);
        }
        true
    }

    /// Frees a range, and merges it with its free neighbours.
    pub(super) fn give(&mut self, offset: usize, size: usize) {
        let len = size + self.0.remove(&(offset + size)).unwrap_or(0);
        match self.0.range_mut(..offset).next_back() {
            Some((&start, before)) if start + *before == offset => *before += len,
            _ => {
                self.0.insert(offset, len);
            }
        }
    }

    pub(super) fn free(&self) -> usize {
        self.0.values().sum()
    }

    pub(super) fn largest(&self) -> usize {
        self.0.values().copied().max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn slots_follow_the_base_page_size() {
        assert_eq!(slot_for(0, 4096), Some((64, 64)));
        assert_eq!(slot_for(4090, 4096), Some((4096, 4096)));
        assert_eq!(slot_for(8193, 4096), Some((12288, 4096)));
        assert_eq!(slot_for(8193, 65536), Some((8256, 64)));
        assert_eq!(slot_for(65537, 65536), Some((131_072, 65536)));
        assert_eq!(slot_for(usize::MAX - 100, 4096), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::with_cases(64)
        })]

        #[test]
        fn live_slots_never_overlap_and_all_comes_back(
            page in prop::sample::select(vec![4096, 16384, 65536]),
            steps in prop::collection::vec((0..200_000usize, any::<bool>()), 1..200),
        ) {
            const LEN: usize = 4 << 20;
            let mut extents = Extents::new(LEN);
            let mut live = Vec::new();
            for (len, give) in steps {
                if give && !live.is_empty() {
                    let (offset, size) = live.swap_remove(len % live.len());
                    extents.give(offset, size);
                    continue;
                }
                let (size, align) = slot_for(len >> (len % 12), page).unwrap();
                if let Some(at) = extents.take(size, align) {
                    prop_assert!(at % align == 0 && at + size <= LEN);
                    prop_assert!(live.iter().all(|&(o, s)| at + size <= o || o + s <= at));
                    live.push((at, size));
                }
            }
            prop_assert_eq!(extents.free(), LEN - live.iter().map(|slot| slot.1).sum::<usize>());
            for (offset, size) in live {
                extents.give(offset, size);
            }
            prop_assert_eq!(extents.largest(), LEN);
        }
    }
}
