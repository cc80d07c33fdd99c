//! One hard limit on memory, and a ledger of who holds what.
//!
//! An [`Owner`] is charged before anything is mapped, registered or given to a queue, and the
//! [`Charge`] refunds it when dropped. A charge that does not fit first has idle memory freed
//! ([`search`]), and is then refused. A caller may wait and try again ([`waiting`]). Nothing here
//! is on the path of a post or a poll, and nothing here is `unsafe`.

mod accounts;
pub(crate) mod attempt;
mod charge;
mod ledger;
mod limits;
mod locked;
mod owner;
mod search;
mod waiting;

use std::{
    fmt,
    sync::{Arc, LazyLock, Mutex, MutexGuard, Weak},
    time::{Duration, Instant},
};

use pinwise_base::sync::lock;

use self::{accounts::Accounts, waiting::Waiters};
pub use self::{
    charge::Charge,
    ledger::{Counters, Ledger, OwnerReport, Usage},
    limits::machine_memory,
    locked::locked_memory_limit,
    owner::{Owner, OwnerBuilder},
    waiting::Waiter,
};
pub(crate) use self::{
    charge::{Cost, allocation},
    ledger::Counter,
};
use crate::{ByteSize, Error, ErrorKind, Result};

/// A holder of memory that nobody is using, such as a pool.
///
/// The budget calls it with no lock of its own held, on whichever thread is short of memory. So a
/// holder never charges, registers or maps while it holds a lock that these calls take.
pub(crate) trait IdleMemory: Send + Sync {
    /// Frees idle memory until about `wanted` bytes are freed or none is left.
    fn release(&self, wanted: usize);

    /// As [`release`](Self::release), where the locked-memory limit or the device is what is short.
    fn unpin(&self, wanted: usize) {
        self.release(wanted);
    }

    /// Does what is due off the hot path: refilling, and ageing out.
    fn maintain(&self);

    /// The bytes that it has handed out and that [`Counter::InUse`] leaves out, as counting them
    /// there would slow its hot path.
    fn in_use(&self) -> usize {
        0
    }
}

/// A hard limit on the memory that the library maps, pins and gives to queues.
///
/// Everything is charged to a named [`Owner`] before it is made. At the limit, idle memory in pools
/// and caches goes first. Then the call fails with [`ErrorKind::OverBudget`], and a caller who
/// would rather wait wraps it in [`wait_timeout`](Self::wait_timeout) or
/// [`wait_async`](Self::wait_async). What could never fit fails with [`ErrorKind::SystemLimit`], at
/// once. The limit is never passed.
///
/// Pinned pages are also counted against the process's locked-memory limit, in the same way.
///
/// ```
/// use pinwise::{Arena, Budget, Device, ErrorKind};
///
/// # fn main() -> pinwise::Result<()> {
/// let budget = Budget::new(64 << 20);
/// let device = Device::open("soft")?.charged_to(&budget.owner("block cache"));
/// let arena = Arena::new(device.domain(), 48 << 20)?;
/// let second = Arena::new(device.domain(), 48 << 20);
/// assert_eq!(second.unwrap_err().kind(), ErrorKind::OverBudget);
/// assert_eq!(budget.ledger().total.charged, 48 << 20);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Budget(Arc<Shared>);

/// Every budget, as they share the locked-memory limit.
static BUDGETS: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

struct Shared {
    /// Guards every owner's charges. Making or freeing a mapping, a registration or a queue takes
    /// it; the data path does not.
    accounts: Mutex<Accounts>,
    /// Guards the list alone, and is not held while a holder is called.
    holders: Mutex<Vec<(usize, Weak<dyn IdleMemory>)>>,
    waiters: Waiters,
    /// When maintenance last began.
    maintained: Mutex<Option<Instant>>,
}

impl Budget {
    /// A budget of `limit` bytes, apart from the process's.
    pub fn new(limit: usize) -> Self {
        let shared = Arc::new(Shared {
            accounts: Mutex::new(Accounts::new(limit)),
            holders: Mutex::default(),
            waiters: Waiters::default(),
            maintained: Mutex::default(),
        });
        let mut budgets = lock(&BUDGETS);
        // Sweeping only when the list is full keeps the cost of each call constant.
        if budgets.len() == budgets.capacity() {
            budgets.retain(|budget| budget.strong_count() > 0);
        }
        budgets.push(Arc::downgrade(&shared));
        Self(shared)
    }

    fn all() -> Vec<Self> {
        lock(&BUDGETS).iter().filter_map(Weak::upgrade).map(Self).collect()
    }

    /// Whether `other` is this budget, or a clone of it.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The budget of whatever is not [charged to](crate::Device::charged_to) another. Its limit
    /// starts as half of the [machine's or the cgroup's memory](machine_memory).
    pub fn process() -> &'static Self {
        static PROCESS: LazyLock<Budget> = LazyLock::new(|| Budget::new(machine_memory() / 2));
        &PROCESS
    }

    /// Its limit in bytes.
    pub fn limit(&self) -> usize {
        self.accounts().limit
    }

    /// Changes the limit. It fails if more than that is held or reserved, once idle memory is
    /// freed.
    pub fn set_limit(&self, limit: usize) -> Result<()> {
        let excess = self.accounts().committed().saturating_sub(limit);
        if excess > 0 {
            self.release_idle();
        }
        let mut accounts = self.accounts();
        if accounts.committed() > limit {
            let limit = ByteSize::from(limit);
            let held = ByteSize::from(accounts.committed());
            let message = format!("cannot lower the budget to {limit}: {held} is held or reserved");
            return Err(Error::new(ErrorKind::OverBudget, message));
        }
        let has_changed = accounts.limit != limit;
        accounts.limit = limit;
        drop(accounts);
        if has_changed {
            self.wake_now();
        }
        Ok(())
    }

    /// A new owner with no reserve and no cap.
    pub fn owner(&self, name: impl Into<String>) -> Owner {
        Owner::open(self, name.into(), usize::MAX)
    }

    /// A builder for a new owner with a reserve or a cap.
    pub fn owner_builder(&self, name: impl Into<String>) -> OwnerBuilder {
        OwnerBuilder::new(self, name.into())
    }

    /// Who holds what, now.
    pub fn ledger(&self) -> Ledger {
        ledger::snapshot(self)
    }

    /// Frees all idle memory of its pools and caches.
    pub fn release_idle(&self) {
        attempt::releasing(|| {
            for (_, holder) in self.holders() {
                holder.unpin(usize::MAX);
            }
        });
    }

    /// Calls `make`, and if the device or the system is out of room, frees idle memory and calls it
    /// once more. Nothing is freed for a size that is merely too large.
    pub(crate) fn retry_after_releasing<T>(
        &self,
        mut make: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        match make() {
            // Only a refusal by the kernel or the driver has an errno, and `EINVAL` means a bad
            // size.
            Err(error)
                if matches!(error.kind(), ErrorKind::DeviceLimit | ErrorKind::SystemLimit)
                    && error.raw_os_error().is_some_and(|errno| errno != libc::EINVAL) =>
            {
                self.release_idle();
                make()
            }
            made => made,
        }
    }

    /// Lets its pools and caches refill and age. The library starts no threads, so a program that
    /// has them calls this about once a second, from any thread; `pinwise-runtime` does.
    pub fn maintain(&self) {
        self.maintain_every(Duration::ZERO);
    }

    /// As [`maintain`](Self::maintain), unless anyone began to within the last `period`. That
    /// visits every pool, so this is the call for each of many loops that share a budget.
    pub fn maintain_every(&self, period: Duration) {
        let mut last = lock(&self.0.maintained);
        if last.is_some_and(|last| last.elapsed() < period) {
            return;
        }
        *last = Some(Instant::now());
        drop(last);
        for (_, holder) in self.holders() {
            holder.maintain();
        }
    }

    fn accounts(&self) -> MutexGuard<'_, Accounts> {
        lock(&self.0.accounts)
    }

    /// The live holders of idle memory, each with its owner's account index.
    fn holders(&self) -> Vec<(usize, Arc<dyn IdleMemory>)> {
        let holders = lock(&self.0.holders);
        holders.iter().filter_map(|(owner, holder)| Some((*owner, holder.upgrade()?))).collect()
    }
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Budget").field(&format_args!("{}", ByteSize::from(self.limit()))).finish()
    }
}
