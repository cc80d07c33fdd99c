//! The memory that a worker's connections share, as their rules see it.
//!
//! Everything is paid for before it is kept. A credit cannot be taken back, so the records that
//! every call needs are paid for when its credit is granted. A call's chunk lists are paid for when
//! it starts. Until then they are only bytes in a buffer, which the credit covers. So a full budget
//! slows a client, and never costs it a call or its connection.

use pinwise::{Owner, Result};
use pinwise_runtime::{Admission, HeapAccount};

/// What is paid ahead for chunk lists, so that calls with short ones go on in a full budget.
const HEADROOM: usize = 16 << 10;

/// What the driver and the service keep on the heap.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Records {
    /// For a connection with no credits.
    pub(crate) connection: usize,
    /// For each call that it may have in progress.
    pub(crate) credit: usize,
}

impl Records {
    /// For a connection that may have `window` calls in progress.
    pub(crate) const fn of_window(self, window: u32) -> usize {
        self.connection.saturating_add(self.credit.saturating_mul(window as usize))
    }
}

/// One worker's accounts, and the admission that all workers share.
#[derive(Debug)]
pub(crate) struct Memory {
    pub(super) admission: Admission,
    pub(super) records: Records,
    /// The two are apart, so that credits cannot use up the chunk lists' headroom.
    pub(super) credits: HeapAccount,
    pub(super) lists: HeapAccount,
}

impl Memory {
    /// `scratch` is what the worker itself keeps.
    pub(crate) fn new(
        admission: Admission,
        owner: &Owner,
        records: Records,
        scratch: usize,
    ) -> Result<Self> {
        let mut lists = HeapAccount::new(owner).with_headroom(HEADROOM)?;
        // With this the account is never empty, and so keeps a step to spare: one call at a time
        // does not touch the ledger.
        lists.resize(&mut 0, scratch)?;
        Ok(Self { admission, records, credits: HeapAccount::new(owner), lists })
    }

    /// What a worker with no connection is charged at most: the headroom, its scratch, and the steps
    /// that its accounts keep to spare.
    pub(crate) const fn estimate(scratch: usize) -> usize {
        5 * HEADROOM + scratch
    }

    pub(crate) fn admission(&self) -> &Admission {
        &self.admission
    }

    /// For a server with a budget of its own.
    #[cfg(test)]
    pub(crate) fn for_test(budget: &pinwise::Budget) -> Self {
        let config = pinwise_runtime::AdmissionConfig::new(budget.limit(), 64 << 10).small(8 << 10);
        let records = Records { connection: 1024, credit: 1024 };
        Self::new(Admission::new(config), &budget.owner("server"), records, 4096).unwrap()
    }
}
