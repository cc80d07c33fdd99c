//! Charging the budget for what a handler keeps on the heap.
//!
//! An account belongs to one thread. It takes the budget's lock only when it needs another step, or
//! has two to spare.

use pinwise::{Charge, Owner, Result};

/// The budget is asked for this much at a time.
const STEP: usize = 16 << 10;

/// One charge for many small things whose sizes change, such as each connection's queues.
///
/// Each holder keeps a `usize` that says what it is charged, and [resizes](Self::resize) that before it
/// allocates. The account pays in steps of 16 KiB, so most changes do not touch the ledger. Dropping
/// the account refunds everything.
///
/// ```
/// let owner = pinwise::Budget::new(1 << 20).owner("server");
/// let mut account = pinwise_runtime::HeapAccount::new(&owner);
/// let mut queue = Vec::<u64>::new();
/// let mut charged = 0;
///
/// account.resize(&mut charged, 1000 * size_of::<u64>())?;
/// queue.reserve_exact(1000);
/// assert!(account.resize(&mut charged, 2 << 20).is_err());
///
/// drop(queue);
/// account.release(charged);
/// # Ok::<(), pinwise::Error>(())
/// ```
#[derive(Debug)]
pub struct HeapAccount {
    /// Whole steps.
    paid: Charge,
    used: usize,
    headroom: usize,
}

impl HeapAccount {
    /// An empty account that charges `owner`.
    pub fn new(owner: &Owner) -> Self {
        Self { paid: Charge::empty(owner), used: 0, headroom: 0 }
    }

    /// Keeps `bytes` paid ahead whenever it can, so that holders can still grow in the moments when
    /// buffers fill the budget.
    pub fn with_headroom(mut self, bytes: usize) -> Result<Self> {
        self.headroom = bytes;
        self.pay_for(bytes)?;
        Ok(self)
    }

    /// Changes what one holder is `charged` to `bytes`. Only growth can fail, and then changes nothing.
    /// A holder ends by shrinking to 0.
    #[inline]
    pub fn resize(&mut self, charged: &mut usize, bytes: usize) -> Result<()> {
        if bytes == *charged {
            return Ok(());
        }
        let used = self.used - *charged + bytes;
        if bytes < *charged {
            // A step to spare keeps a size that wavers from charging and refunding each time.
            let most = STEP * ((used + self.headroom).div_ceil(STEP) + usize::from(used > 0));
            if most < self.paid.bytes() {
                self.paid.resize(most)?;
            }
        } else if self.pay_for(used + self.headroom).is_err() {
            // The headroom is for this case, and is paid for again by a later call.
            self.pay_for(used)?;
        }
        self.used = used;
        *charged = bytes;
        Ok(())
    }

    /// Refunds all that a holder is `charged`.
    pub fn release(&mut self, mut charged: usize) {
        self.resize(&mut charged, 0).expect("only growth can fail");
    }

    /// Pays for `bytes` in all, unless that has been done.
    fn pay_for(&mut self, bytes: usize) -> Result<()> {
        if bytes <= self.paid.bytes() {
            return Ok(());
        }
        self.paid.resize(bytes.next_multiple_of(STEP))
    }
}

#[cfg(test)]
mod tests {
    use pinwise::{Budget, ErrorKind};

    use super::*;

    #[test]
    fn a_refused_growth_takes_nothing() {
        let owner = Budget::new(1 << 20).owner("handler");
        let idle = owner.available();
        HeapAccount::new(&owner).with_headroom(2 << 20).unwrap_err();
        let mut account = HeapAccount::new(&owner);
        account.resize(&mut 0, 2 << 20).unwrap_err();
        assert_eq!(owner.available(), idle);
    }

    #[test]
    fn the_headroom_serves_while_the_budget_is_full_and_all_else_is_refunded() {
        const HEADROOM: usize = 4 * STEP;
        let budget = Budget::new(1 << 20);
        let owner = budget.owner("handler");
        let mut account = HeapAccount::new(&owner).with_headroom(HEADROOM).unwrap();
        let idle = owner.available();
        let mut charged = 0;

        let buffers = owner.charge(idle).unwrap();
        account.resize(&mut charged, HEADROOM).unwrap();
        let refusal = account.resize(&mut charged, HEADROOM + 1).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::OverBudget);
        assert_eq!(charged, HEADROOM);

        drop(buffers);
        account.resize(&mut charged, 500_000).unwrap();
        assert!(owner.available() <= idle - 500_000);
        account.release(charged);
        assert_eq!(owner.available(), idle);
    }
}
