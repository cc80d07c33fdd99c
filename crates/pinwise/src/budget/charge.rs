//! What things cost, and the receipt that an owner holds for them.
//!
//! A [`Charge`] refunds its owner when dropped. That takes the budget's lock and wakes waiters, so
//! drop one with no lock held that they might need.

use std::fmt;

use super::{
    Owner,
    accounts::Addition,
    attempt::{self, Item},
};
use crate::{ByteSize, Result};

/// What the allocator takes for a request of `bytes`: glibc adds a word, and rounds up to two.
pub(crate) const fn allocation(bytes: usize) -> usize {
    if bytes == 0 { 0 } else { bytes.saturating_add(8 + 15) & !15 }
}

/// What one mapping, registration or queue takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cost {
    pub(crate) mapped: usize,
    /// Queues, and the records of workers and of what else a device is given.
    pub(crate) queues: usize,
    /// Memory that the library did not map: what is handed over, and the user's own charges.
    pub(crate) other: usize,
    // The rest describe memory that is counted above, or not counted against the budget.
    pub(crate) huge_pages: usize,
    pub(crate) registered: usize,
    pub(crate) pinned: usize,
}

impl Cost {
    /// What counts against the budget.
    pub(crate) fn charged(&self) -> usize {
        self.mapped.saturating_add(self.queues).saturating_add(self.other)
    }

    pub(super) fn item(&self) -> Item {
        Item::Charge { bytes: self.charged(), pinned: self.pinned }
    }

    pub(crate) fn combine(self, with: Self, op: fn(usize, usize) -> usize) -> Self {
        Self {
            mapped: op(self.mapped, with.mapped),
            queues: op(self.queues, with.queues),
            other: op(self.other, with.other),
            huge_pages: op(self.huge_pages, with.huge_pages),
            registered: op(self.registered, with.registered),
            pinned: op(self.pinned, with.pinned),
        }
    }
}

/// Bytes that are charged to an [`Owner`], until this is dropped.
#[must_use = "dropping a charge gives it back"]
pub struct Charge {
    pub(super) owner: Owner,
    pub(super) cost: Cost,
}

impl Charge {
    /// A charge of no bytes, to [resize](Self::resize).
    pub fn empty(owner: &Owner) -> Self {
        Self { owner: owner.clone(), cost: Cost::default() }
    }

    /// How many bytes it stands for.
    pub fn bytes(&self) -> usize {
        self.cost.charged()
    }

    pub(crate) fn owner(&self) -> &Owner {
        &self.owner
    }

    /// Who pays it, and for what.
    pub(crate) fn held(&self) -> (&Owner, Cost) {
        (&self.owner, self.cost)
    }

    /// Makes it stand for `bytes`. Only growth can fail, and then changes
    /// nothing.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        let change = Cost { other: bytes.abs_diff(self.cost.other), ..Cost::default() };
        if bytes > self.cost.other {
            self.add(change, &|| format!("take {}", ByteSize::from(change.other)))
        } else {
            drop(self.part_with(change));
            Ok(())
        }
    }

    /// Adds `bytes` to a charge for [records](Owner::charge_records).
    pub(crate) fn grow(&mut self, bytes: usize) -> Result<()> {
        let more = Cost { queues: bytes, ..Cost::default() };
        self.add(more, &|| format!("take {} for records", ByteSize::from(bytes)))
    }

    fn add(&mut self, more: Cost, what: &dyn Fn() -> String) -> Result<()> {
        self.owner.admit(Addition { cost: more, ..Addition::default() }, what)?;
        self.replace(self.cost.combine(more, usize::saturating_add));
        Ok(())
    }

    /// Takes over another charge of the same owner.
    pub(crate) fn absorb(&mut self, mut other: Self) {
        debug_assert!(self.owner.is(&other.owner));
        self.replace(self.cost.combine(other.cost, usize::saturating_add));
        // Emptied, so that dropping it refunds nothing.
        other.replace(Cost::default());
    }

    /// Parts with up to `bytes` of a charge for queues or records.
    pub(crate) fn split(&mut self, bytes: usize) -> Self {
        self.part_with(Cost { queues: bytes.min(self.cost.queues), ..Cost::default() })
    }

    /// Parts with all that it has for memory that the library did not map.
    pub(crate) fn split_foreign(&mut self) -> Self {
        self.part_with(Cost { other: self.cost.other, ..Cost::default() })
    }

    fn part_with(&mut self, cost: Cost) -> Self {
        self.replace(self.cost.combine(cost, usize::saturating_sub));
        attempt::taken(&self.owner, cost.item());
        Self { owner: self.owner.clone(), cost }
    }

    /// Gives back up to `bytes` of a charge for queues or records.
    pub(crate) fn shrink(&mut self, bytes: usize) {
        drop(self.split(bytes));
    }

    /// Changes what the receipt says, and tells a running attempt. The account is the caller's to
    /// change.
    fn replace(&mut self, cost: Cost) {
        if self.cost != Cost::default() {
            attempt::given_back(&self.owner, self.cost.item());
        }
        if cost != Cost::default() {
            attempt::taken(&self.owner, cost.item());
        }
        self.cost = cost;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.cost != Cost::default() {
            attempt::given_back(&self.owner, self.cost.item());
            self.owner.refund(self.cost);
        }
    }
}

impl fmt::Debug for Charge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Charge").field("owner", &self.owner).field("bytes", &self.bytes()).finish()
    }
}
