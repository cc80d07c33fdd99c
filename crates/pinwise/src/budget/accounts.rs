//! A budget's accounts: the arithmetic of limits, reserves and caps.
//!
//! An account commits `max(charged, reserve)`, and the sum of all commitments stays within the
//! limit. Everything here runs under the budget's lock, and takes [`LOCKED`] within it when pins
//! change. It frees nothing and wakes nobody.

use std::sync::Arc;

use pinwise_base::{sync::lock, system::RAISE_LOCKED_MEMORY};
use slab::Slab;

use super::{
    Cost,
    ledger::AtomicCounters,
    locked::{LOCKED, LockedUse, NotPinned},
};
use crate::{ByteSize, Error, ErrorKind};

/// What can refuse a charge.
#[derive(Clone, Copy)]
pub(super) enum Limit {
    Budget,
    Cap,
    LockedMemory,
}

impl Limit {
    /// An error that names this limit, and says how to lift it.
    pub(super) fn error(self, kind: ErrorKind, message: String) -> Error {
        let (name, help) = match self {
            Self::Budget => ("memory", "raise the budget with `--memory` or `Budget::set_limit`"),
            Self::Cap => ("cap", "raise the owner's cap, or free what it holds"),
            Self::LockedMemory => ("locked_memory", RAISE_LOCKED_MEMORY),
        };
        Error::new(kind, message).with_limit(name).with_help(help)
    }
}

pub(super) struct Account {
    pub(super) name: String,
    pub(super) reserve: usize,
    /// What is set aside of the locked-memory limit: `reserve` once the owner is attached to a
    /// device that pins, and until then 0.
    pub(super) locked_reserve: usize,
    /// `usize::MAX` if it has none.
    pub(super) cap: usize,
    pub(super) held: Cost,
    pub(super) counters: Arc<AtomicCounters>,
}

impl Account {
    /// What the other owners cannot have.
    fn committed(&self) -> usize {
        self.held.charged().max(self.reserve)
    }

    fn locked_use(&self) -> LockedUse {
        LockedUse { pinned: self.held.pinned, reserve: self.locked_reserve }
    }
}

/// What an account asks for in one step.
#[derive(Clone, Copy, Default)]
pub(super) struct Addition {
    pub(super) cost: Cost,
    /// Of the budget, for an account that holds nothing yet.
    pub(super) reserve: usize,
    /// Of the locked-memory limit, for an account that pins nothing yet.
    pub(super) locked_reserve: usize,
}

impl Addition {
    /// What it takes of the budget.
    pub(super) fn bytes(self) -> usize {
        self.cost.charged().saturating_add(self.reserve)
    }

    /// What it takes of the locked-memory limit.
    pub(super) fn pinned(self) -> usize {
        self.cost.pinned.saturating_add(self.locked_reserve)
    }
}

/// Which limit a charge would pass, and by how much.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shortfall {
    Cap(usize),
    Budget(usize),
    Locked(NotPinned),
}

impl Shortfall {
    /// Whether a charge has come nearer to fitting since it was `before`. The limits are checked in
    /// the order of the variants.
    pub(super) fn is_less_than(self, before: Self) -> bool {
        let distance = |short| match short {
            Self::Cap(bytes) => (2, bytes),
            Self::Budget(bytes) => (1, bytes),
            Self::Locked(refused) => (0, refused.excess),
        };
        distance(self) < distance(before)
    }
}

/// The most that an owner could be charged and could pin, if everything that can be freed were.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ceiling {
    pub(super) bytes: usize,
    pub(super) pinned: usize,
}

impl Ceiling {
    /// What that much would leave of it, if it fits.
    pub(super) fn less(self, bytes: usize, pinned: usize) -> Option<Self> {
        Some(Self {
            bytes: self.bytes.checked_sub(bytes)?,
            pinned: self.pinned.checked_sub(pinned)?,
        })
    }
}

pub(super) struct Accounts {
    pub(super) limit: usize,
    pub(super) by_index: Slab<Account>,
    /// The sum of the accounts' commitments. Invariant: at most `limit`.
    committed: usize,
    reserved: usize,
    pub(super) charged: usize,
    pub(super) peak: usize,
    /// The counts of owners that are gone.
    pub(super) past: AtomicCounters,
}

impl Accounts {
    pub(super) fn new(limit: usize) -> Self {
        let by_index = Slab::new();
        let past = AtomicCounters::default();
        Self { limit, by_index, committed: 0, reserved: 0, charged: 0, peak: 0, past }
    }

    pub(super) fn committed(&self) -> usize {
        self.committed
    }

    /// Applies a change to one account, and keeps the sums true.
    fn update(&mut self, index: usize, change: impl FnOnce(&mut Account)) {
        let account = &mut self.by_index[index];
        self.committed -= account.committed();
        self.reserved -= account.reserve;
        self.charged -= account.held.charged();
        change(account);
        self.committed += account.committed();
        self.reserved += account.reserve;
        self.charged += account.held.charged();
        self.peak = self.peak.max(self.charged);
    }

    /// Removes an account that holds nothing, and returns the reserve that it had.
    pub(super) fn close(&mut self, index: usize) -> usize {
        let locked_use = self.by_index[index].locked_use();
        if locked_use != LockedUse::default() {
            lock(&LOCKED).replace(locked_use, LockedUse::default());
        }
        let reserve = self.by_index[index].reserve;
        self.update(index, |account| account.reserve = 0);
        self.past.absorb(&self.by_index.remove(index).counters);
        reserve
    }

    /// The most that the account could hold, as the others stand.
    fn share(&self, account: &Account) -> usize {
        self.limit - (self.committed - account.committed())
    }

    /// How much more the account could be charged now.
    pub(super) fn room(&self, index: usize) -> usize {
        let account = &self.by_index[index];
        self.share(account).min(account.cap) - account.held.charged()
    }

    /// How much more the account could pin now.
    pub(super) fn lockable(&self, index: usize, lock_limit: usize) -> usize {
        lock(&LOCKED).room(self.by_index[index].locked_use(), lock_limit)
    }

    /// Whether the account could hold `bytes` more.
    fn check(&self, index: usize, bytes: usize) -> Result<(), Shortfall> {
        let account = &self.by_index[index];
        let held = account.held.charged().saturating_add(bytes);
        let room = self.share(account);
        if held > account.cap {
            Err(Shortfall::Cap(held - account.cap))
        } else if held > room {
            Err(Shortfall::Budget(held - room))
        } else {
            Ok(())
        }
    }

    /// Adds to the account, if that fits its cap, the budget and the locked-memory limit.
    pub(super) fn add(
        &mut self,
        index: usize,
        mut addition: Addition,
        lock_limit: Option<usize>,
    ) -> Result<(), Shortfall> {
        // Two threads may attach the same owner at once, and its reserve counts only once.
        if self.by_index[index].locked_reserve > 0 {
            addition.locked_reserve = 0;
        }
        self.check(index, addition.bytes())?;
        let Addition { cost, reserve, locked_reserve } = addition;
        let wanted = addition.pinned();
        if wanted > 0 {
            let before = self.by_index[index].locked_use();
            let mut locked = lock(&LOCKED);
            let limit = lock_limit.unwrap_or(usize::MAX);
            // With no limit, reserves of other budgets are in nobody's way, however large.
            if lock_limit.is_some() || before.pinned.checked_add(cost.pinned).is_none() {
                locked.check(before, wanted, limit).map_err(Shortfall::Locked)?;
            }
            let pinned = before.pinned + cost.pinned;
            locked.replace(before, LockedUse { pinned, reserve: before.reserve + locked_reserve });
        }
        // `registered` has no limit and so could overflow. Wrapping keeps each refund exact even
        // then.
        self.update(index, |account| {
            account.held = account.held.combine(cost, usize::wrapping_add);
            account.reserve += reserve;
            account.locked_reserve += locked_reserve;
        });
        Ok(())
    }

    pub(super) fn refund(&mut self, index: usize, cost: Cost) {
        let before = self.by_index[index].locked_use();
        self.update(index, |account| {
            account.held = account.held.combine(cost, usize::wrapping_sub)
        });
        if cost.pinned > 0 {
            lock(&LOCKED).replace(before, self.by_index[index].locked_use());
        }
    }

    pub(super) fn ceiling(&self, index: usize, lock_limit: Option<usize>) -> Ceiling {
        let account = &self.by_index[index];
        let pinned = |limit| lock(&LOCKED).ceiling(account.locked_use(), limit);
        Ceiling {
            bytes: account.cap.min(self.limit - (self.reserved - account.reserve)),
            pinned: lock_limit.map_or(usize::MAX, pinned),
        }
    }

    /// `cannot {attempt}` with the limit that refused it, and the numbers on both sides.
    pub(super) fn refusal(&self, index: usize, short: Shortfall, attempt: &str) -> Error {
        let account = &self.by_index[index];
        let size = |bytes: usize| ByteSize::from(bytes);
        let (why, limit) = match short {
            Shortfall::Cap(_) => (
                format!(
                    "{:?} is capped at {}, and holds {}",
                    account.name,
                    size(account.cap),
                    size(account.held.charged())
                ),
                Limit::Cap,
            ),
            Shortfall::Budget(_) => {
                let mut why = format!(
                    "the memory budget is {}, and {} is held or reserved",
                    size(self.limit),
                    size(self.committed)
                );
                let largest = self.by_index.iter().map(|(_, a)| a).max_by_key(|a| a.committed());
                if let Some(largest) = largest.filter(|account| account.committed() > 0) {
                    why += &format!(", {} of it by {:?}", size(largest.committed()), largest.name);
                }
                (why, Limit::Budget)
            }
            Shortfall::Locked(refused) => (refused.why(), Limit::LockedMemory),
        };
        limit.error(ErrorKind::OverBudget, format!("cannot {attempt}: {why}"))
    }
}
