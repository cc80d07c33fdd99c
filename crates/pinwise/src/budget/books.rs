//! The arithmetic of limits, reserves and caps.

use std::sync::Arc;

use slab::Slab;

use super::{Cost, ledger::Tallies};
use crate::{ByteSize, Error, ErrorKind};

pub(super) struct Account {
    pub(super) name: String,
    pub(super) reserve: usize,
    pub(super) cap: usize,
    pub(super) held: Cost,
    pub(super) tallies: Arc<Tallies>,
}

impl Account {
    /// What the other owners cannot have.
    fn committed(&self) -> usize {
        self.held.charged().max(self.reserve)
    }
}

/// Which limit a charge would pass, and by how much.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shortfall {
    Cap(usize),
    Budget(usize),
}

pub(super) struct Books {
    pub(super) limit: usize,
    pub(super) accounts: Slab<Account>,
    /// The sum of the accounts' commitments. Invariant: at most `limit`.
    committed: usize,
    reserved: usize,
    pub(super) charged: usize,
    pub(super) peak: usize,
    /// The counts of owners that are gone.
    pub(super) past: Tallies,
}

impl Books {
    pub(super) fn new(limit: usize) -> Self {
        let (accounts, past) = (Slab::new(), Tallies::default());
        Self { limit, accounts, committed: 0, reserved: 0, charged: 0, peak: 0, past }
    }

    pub(super) fn committed(&self) -> usize {
        self.committed
    }

    /// Applies a change to one account, and keeps the sums true.
    fn update(&mut self, index: usize, change: impl FnOnce(&mut Account)) {
        let account = &mut self.accounts[index];
        self.committed -= account.committed();
        self.reserved -= account.reserve;
        self.charged -= account.held.charged();
        change(account);
        self.committed += account.committed();
        self.reserved += account.reserve;
        self.charged += account.held.charged();
        self.peak = self.peak.max(self.charged);
    }

    pub(super) fn close(&mut self, index: usize) {
        self.update(index, |account| account.reserve = 0);
        self.past.absorb(&self.accounts.remove(index).tallies);
    }

    /// The most that the account could hold, as the others stand.
    fn share(&self, account: &Account) -> usize {
        self.limit - (self.committed - account.committed())
    }

    pub(super) fn room(&self, index: usize) -> usize {
        let account = &self.accounts[index];
        self.share(account).min(account.cap) - account.held.charged()
    }

    /// Whether the account could hold `bytes` more.
    pub(super) fn check(&self, index: usize, bytes: usize) -> Result<(), Shortfall> {
        let account = &self.accounts[index];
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

    pub(super) fn charge(&mut self, index: usize, cost: Cost) {
        self.update(index, |account| {
            account.held = account.held.combine(cost, usize::wrapping_add)
        });
    }

    pub(super) fn refund(&mut self, index: usize, cost: Cost) {
        self.update(index, |account| {
            account.held = account.held.combine(cost, usize::wrapping_sub)
        });
    }

    /// Sets aside `bytes`, which [`check`](Self::check) has allowed, for an account that holds nothing.
    pub(super) fn reserve(&mut self, index: usize, bytes: usize) {
        self.update(index, |account| account.reserve = bytes);
    }

    /// Whether `bytes` would fit if everything that can be freed were.
    pub(super) fn could_ever_fit(&self, index: usize, bytes: usize) -> bool {
        let account = &self.accounts[index];
        bytes <= account.cap.min(self.limit - (self.reserved - account.reserve))
    }

    /// `cannot {attempt}` with the limit that refused it, and the numbers on both sides.
    pub(super) fn refusal(
        &self,
        index: usize,
        bytes: usize,
        short: Shortfall,
        attempt: &str,
    ) -> Error {
        let account = &self.accounts[index];
        let size = |bytes: usize| ByteSize::from(bytes);
        let (why, help) = match short {
            Shortfall::Cap(_) => (
                format!(
                    "{:?} is capped at {}, and holds {}",
                    account.name,
                    size(account.cap),
                    size(account.held.charged())
                ),
                "raise the owner's cap, or free what it holds",
            ),
            Shortfall::Budget(_) => {
                let mut why = format!(
                    "the memory budget is {}, and {} is held or reserved",
                    size(self.limit),
                    size(self.committed)
                );
                let largest = self.accounts.iter().map(|(_, a)| a).max_by_key(|a| a.committed());
                if let Some(largest) = largest.filter(|account| account.committed() > 0) {
                    why += &format!(", {} of it by {:?}", size(largest.committed()), largest.name);
                }
                (why, "raise the budget with `--memory` or `Budget::set_limit`")
            }
        };
        let kind = match self.could_ever_fit(index, bytes) {
            true => ErrorKind::OverBudget,
            false => ErrorKind::SystemLimit,
        };
        Error::new(kind, format!("cannot {attempt}: {why}")).with_help(help)
    }
}
