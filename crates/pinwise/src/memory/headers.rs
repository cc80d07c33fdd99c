//! Paying for the headers of an arena's buffers, which for small buffers outweigh the buffers.
//!
//! A header is a buffer's record on the heap. This module only counts them, under the arena's lock.

use super::{page_size, slot::Slot};
use crate::{Charge, budget::allocation};

/// A buffer's slot, and its part of the list of free ranges: a B-tree whose nodes may be half
/// empty.
const HEADER: usize = allocation(size_of::<Slot>()) + 5 * size_of::<usize>();

/// Headers are paid for a base page at a time, so that few takes go to the budget.
#[derive(Default)]
pub(super) struct Headers {
    /// How many the mapping's own charge stands for.
    included: usize,
    live: usize,
    /// Whole pages.
    pub(super) charge: Option<Charge>,
    /// Pages at the arena's end that are never touched, so that their charge pays for headers
    /// instead.
    pub(super) forfeited: usize,
}

impl Headers {
    /// The first few come with an arena of `capacity`, so that one that fills a budget is of some
    /// use.
    pub(super) fn new(capacity: usize) -> Self {
        Self { included: (capacity >> 16).clamp(1, 8), ..Self::default() }
    }

    fn paid(&self) -> usize {
        self.charge.as_ref().map_or(0, Charge::bytes) + self.forfeited * page_size()
    }

    fn owed(&self, live: usize) -> usize {
        live.saturating_sub(self.included) * HEADER
    }

    pub(super) fn has_room(&self) -> bool {
        self.owed(self.live + 1) <= self.paid()
    }

    pub(super) fn add(&mut self) {
        self.live += 1;
    }

    /// Counts one off, and returns how many pages are no longer needed. One is kept to spare, so
    /// that taking and dropping a buffer in turn does not go to the budget each time.
    pub(super) fn remove(&mut self) -> usize {
        self.live -= 1;
        let kept = if self.live < self.included { 0 } else { self.owed(self.live) + page_size() };
        self.paid().saturating_sub(kept) / page_size()
    }
}
