//! A count that several threads share, of things that each hold a unit of it.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// No unit can be taken at this value.
const SEALED: usize = usize::MAX;

#[derive(Clone, Debug, Default)]
pub(crate) struct Count(Arc<AtomicUsize>);

/// One of a [`Count`], until it is dropped.
#[derive(Debug)]
pub(crate) struct Unit(Count);

impl Count {
    pub(crate) fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// Adds one, unless the count has reached `limit`.
    pub(crate) fn take_below(&self, limit: usize) -> Option<Unit> {
        let next = |count: usize| (count < limit).then(|| count + 1);
        self.0.try_update(Relaxed, Relaxed, next).ok().map(|_| Unit(self.clone()))
    }

    /// Adds one, unless it is sealed.
    pub(crate) fn take(&self) -> Option<Unit> {
        self.take_below(SEALED)
    }

    /// If the count is 0, makes sure that it never grows again.
    pub(crate) fn seal(&self) -> bool {
        self.0.compare_exchange(0, SEALED, Relaxed, Relaxed).is_ok()
    }

    pub(crate) fn is_sealed(&self) -> bool {
        self.get() == SEALED
    }
}

impl Drop for Unit {
    fn drop(&mut self) {
        (self.0).0.fetch_sub(1, Relaxed);
    }
}
