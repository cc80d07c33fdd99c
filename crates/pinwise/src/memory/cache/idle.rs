//! A region cache's idle regions: which one serves a request, and which is evicted first.
//!
//! It is a plain data structure, with no clock, lock or device of its own.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    hash::Hash,
    time::{Duration, Instant},
};

/// The marks between which a standing class is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Marks {
    pub(super) low: usize,
    pub(super) high: usize,
}

struct Class<T> {
    /// Each with when it fell idle, oldest first.
    idle: VecDeque<(Instant, T)>,
    standing: Option<Marks>,
}

/// Idle regions `T`, by their kind `K` and their size.
pub(super) struct IdleRegions<K, T> {
    kinds: HashMap<K, BTreeMap<usize, Class<T>>>,
    /// The smallest class, which serves any request that it holds.
    page: usize,
}

impl<K: Copy + Eq + Hash, T> IdleRegions<K, T> {
    pub(super) fn new(page: usize) -> Self {
        Self { kinds: HashMap::new(), page }
    }

    fn class(&mut self, kind: K, size: usize) -> &mut Class<T> {
        let classes = self.kinds.entry(kind).or_default();
        classes.entry(size).or_insert_with(|| Class { idle: VecDeque::new(), standing: None })
    }

    pub(super) fn stand(&mut self, kind: K, size: usize, marks: Marks) {
        self.class(kind, size).standing = Some(marks);
    }

    pub(super) fn idle(&self, kind: K, size: usize) -> usize {
        self.kinds.get(&kind).and_then(|classes| classes.get(&size)).map_or(0, |c| c.idle.len())
    }

    pub(super) fn put(&mut self, kind: K, size: usize, region: T, now: Instant) {
        self.class(kind, size).idle.push_back((now, region));
    }

    /// The smallest idle region of at least `len` bytes and at most twice that. With none, the size
    /// to make: that of a standing class that fits so, or else whole pages.
    pub(super) fn take(&mut self, kind: K, len: usize) -> Result<T, usize> {
        let mut standing = None;
        let fitting = len..=len.saturating_mul(2).max(self.page);
        if let Some(classes) = self.kinds.get_mut(&kind) {
            for (&size, class) in classes.range_mut(fitting) {
                // The most recently used one serves, so that the others can age out.
                if let Some((_, region)) = class.idle.pop_back() {
                    return Ok(region);
                }
                if standing.is_none() && class.standing.is_some() {
                    standing = Some(size);
                }
            }
        }
        Err(standing.unwrap_or(len.div_ceil(self.page).saturating_mul(self.page)))
    }

    /// The region that is least worth keeping: the longest idle, with standing classes last.
    pub(super) fn evict(&mut self) -> Option<T> {
        let classes = self.kinds.values_mut().flat_map(BTreeMap::values_mut);
        let candidates = classes
            .filter_map(|class| Some(((class.standing.is_some(), class.idle.front()?.0), class)));
        candidates.min_by_key(|(worth, _)| *worth)?.1.idle.pop_front().map(|(_, region)| region)
    }

    /// Removes what has been idle for `age`, down to the high mark in a standing class.
    pub(super) fn age(&mut self, now: Instant, age: Duration) -> Vec<T> {
        let mut aged = Vec::new();
        self.kinds.retain(|_, classes| {
            classes.retain(|_, class| {
                let keep = class.standing.map_or(0, |marks| marks.high);
                while class.idle.len() > keep
                    && let Some((_, region)) =
                        class.idle.pop_front_if(|(since, _)| now - *since >= age)
                {
                    aged.push(region);
                }
                class.standing.is_some() || !class.idle.is_empty()
            });
            !classes.is_empty()
        });
        aged
    }

    /// The standing classes that are below their low mark, each with how many reach its high one.
    pub(super) fn short(&self) -> Vec<(K, usize, usize)> {
        let classes =
            self.kinds.iter().flat_map(|(&kind, classes)| classes.iter().map(move |c| (kind, c)));
        classes
            .filter_map(|(kind, (&size, class))| {
                let marks = class.standing.filter(|marks| class.idle.len() < marks.low)?;
                Some((kind, size, marks.high - class.idle.len()))
            })
            .collect()
    }

    /// Removes every class of the kinds that `chosen` picks.
    pub(super) fn remove(&mut self, mut chosen: impl FnMut(&K) -> bool) -> Vec<T> {
        let classes =
            self.kinds.extract_if(|kind, _| chosen(kind)).flat_map(|(_, c)| c.into_values());
        classes.flat_map(|class| class.idle).map(|(_, region)| region).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: usize = 4096;
    const AGE: Duration = Duration::from_secs(30);

    #[test]
    fn reuse_is_bounded_by_fit() {
        let mut regions = IdleRegions::new(PAGE);
        let now = Instant::now();
        for size in [PAGE, 16 * PAGE, 1 << 30] {
            regions.put('a', size, size, now);
        }
        assert_eq!(regions.take('b', PAGE), Err(PAGE), "another kind");
        assert_eq!(regions.take('a', 1), Ok(PAGE), "the smallest class serves anything");
        assert_eq!(regions.take('a', PAGE), Err(PAGE));
        assert_eq!(regions.take('a', 8 * PAGE - 1), Err(8 * PAGE));
        assert_eq!(regions.take('a', 16 * PAGE + 1), Err(17 * PAGE));
        assert_eq!(regions.take('a', 8 * PAGE), Ok(16 * PAGE));
        assert_eq!(regions.take('a', 1 << 29), Ok(1 << 30));
    }

    #[test]
    fn odd_classes_age_out_and_standing_ones_keep_their_marks() {
        let mut regions = IdleRegions::new(PAGE);
        let start = Instant::now();
        regions.stand('s', 4 * PAGE, Marks { low: 2, high: 4 });
        assert_eq!(regions.take('s', 3 * PAGE), Err(4 * PAGE), "a miss makes the class's size");
        assert_eq!(regions.short(), [('s', 4 * PAGE, 4)]);
        for n in 0..6 {
            regions.put('s', 4 * PAGE, n, start);
        }
        regions.put('o', PAGE, 10, start + AGE / 2);
        regions.put('o', PAGE, 11, start + AGE);
        regions.put('o', PAGE, 12, start + AGE);
        assert_eq!(regions.age(start + AGE / 2, AGE), [0; 0]);
        assert_eq!(regions.age(start + AGE, AGE), [0, 1]);
        assert_eq!(regions.evict(), Some(10), "odd ones go first, though younger");
        assert_eq!(regions.age(start + 2 * AGE, AGE), [11, 12]);
        assert_eq!((0..2).map(|_| regions.evict()).collect::<Vec<_>>(), [Some(2), Some(3)]);
        assert_eq!(regions.short(), [], "at the low mark nothing is refilled");
        assert_eq!(regions.take('s', 4 * PAGE), Ok(5));
        assert_eq!(regions.short(), [('s', 4 * PAGE, 3)]);
        assert_eq!(regions.remove(|_| true), [4]);
    }
}
