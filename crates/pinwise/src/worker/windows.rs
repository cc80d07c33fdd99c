//! A worker's pools of unbound type-2 memory windows (MWs), so that a loan asks nothing of the
//! kernel.
//!
//! There is a pool for each PD and owner. The worker takes and returns windows. The budget destroys
//! idle ones from whichever thread is short of memory, so each pool has a lock.

use std::{
    collections::BTreeMap,
    mem,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use pinwise_base::sync::lock;
use pinwise_verbs::WindowKind;

use super::lend::LOAN_RECORDS;
use crate::{
    Domain, Result,
    budget::{Counter, IdleMemory},
    device::DomainId,
    memory::grant::LoanWindow,
};

/// Before the worker sleeps, a pool that has fewer idle windows than this is refilled.
const LOW: usize = 4;
/// What a refill reaches. The budget leaves a pool this many, so that loans go on under pressure.
const HIGH: usize = 8;
/// Idle windows in all of a worker's pools. One that comes back beyond this is destroyed.
const MOST: usize = 4096;
/// Windows that no loan has needed for this long are destroyed.
const AGE: Duration = Duration::from_secs(30);
/// A window's rkey changes in 8 bits, so it repeats at the 256th binding. This is well short of
/// that.
const LOANS_IN_AN_EPOCH: u64 = 128;

/// Windows of two owners never mix, so that the budget finds them under the owner who pays.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PoolId {
    domain: DomainId,
    owner: usize,
}

impl PoolId {
    fn of(domain: &Domain) -> Self {
        Self { domain: domain.id(), owner: domain.owner().id() }
    }
}

/// The part of a pool that the budget can reach.
struct IdleWindows {
    /// No window is made or destroyed under this lock: its charge may call back here, or wake
    /// waiters.
    windows: Mutex<Vec<LoanWindow>>,
    /// The idle windows of all the worker's pools.
    total: Arc<AtomicUsize>,
}

impl IdleWindows {
    fn len(&self) -> usize {
        lock(&self.windows).len()
    }

    /// Destroys up to `count` windows, and leaves at least `keep`.
    fn destroy(&self, count: usize, keep: usize) {
        let mut windows = lock(&self.windows);
        let left = windows.len().saturating_sub(count).max(keep).min(windows.len());
        let surplus = windows.split_off(left);
        // The list's room is paid for by the windows in it.
        windows.shrink_to(2 * left.max(HIGH));
        drop(windows);
        self.total.fetch_sub(surplus.len(), Relaxed);
    }
}

impl IdleMemory for IdleWindows {
    fn release(&self, wanted: usize) {
        self.destroy(wanted.div_ceil(LOAN_RECORDS), HIGH);
    }

    /// The worker refills and ages them.
    fn maintain(&self) {}
}

struct WindowPool {
    domain: Domain,
    idle: Arc<IdleWindows>,
    /// The fewest that were idle at once in this period.
    unneeded: usize,
    /// A loan has taken a window in this period.
    used: bool,
}

impl WindowPool {
    fn new(domain: &Domain, total: &Arc<AtomicUsize>) -> Self {
        let idle = Arc::new(IdleWindows { windows: Mutex::default(), total: total.clone() });
        domain.owner().hold_idle(Arc::<IdleWindows>::downgrade(&idle));
        Self { domain: domain.clone(), idle, unneeded: 0, used: true }
    }

    fn push(&self, window: LoanWindow) {
        // Counted first, as the budget may count it off as soon as it is in the list.
        self.idle.total.fetch_add(1, Relaxed);
        lock(&self.idle.windows).push(window);
        self.domain.owner().budget().wake();
    }
}

#[derive(Default)]
pub(super) struct WindowPools {
    /// A tree, as there is usually one, which a comparison finds sooner than a hash.
    pools: BTreeMap<PoolId, WindowPool>,
    idle: Arc<AtomicUsize>,
    /// Pools that have fallen below the low mark.
    low: Vec<PoolId>,
    period_ends: Option<Instant>,
    /// How many windows have been taken.
    taken: u64,
    /// How many windows have been made.
    made: u64,
}

impl WindowPools {
    /// A number that changes between any two loans that have the same rkey. An rkey comes back when
    /// its window has been bound often enough, or when a new window gets that of a destroyed one.
    pub(super) fn key_epoch(&self) -> u64 {
        self.taken / LOANS_IN_AN_EPOCH + self.made
    }

    fn idle(&self) -> usize {
        self.idle.load(Relaxed)
    }

    /// An unbound window of `domain`. There is none if the pool is empty and the device makes no
    /// more.
    pub(super) fn take(&mut self, domain: &Domain) -> Result<Option<LoanWindow>> {
        let id = PoolId::of(domain);
        let pool = self.pools.entry(id).or_insert_with(|| WindowPool::new(domain, &self.idle));
        let mut idle = lock(&pool.idle.windows);
        let mut window = idle.pop();
        let left = idle.len();
        drop(idle);
        pool.unneeded = pool.unneeded.min(left);
        pool.used = true;
        if left < LOW && self.low.last() != Some(&id) && self.low.len() < MOST {
            self.low.push(id);
        }
        self.taken += 1;
        if window.is_some() {
            self.idle.fetch_sub(1, Relaxed);
        } else {
            self.made += 1;
            domain.owner().count(Counter::WindowMisses, 1);
            window = make(domain)?;
        }
        if window.is_some() {
            domain.owner().note_taken(LOAN_RECORDS);
        }
        Ok(window)
    }

    /// Takes back an unbound window, or destroys it if its pool is gone or the pools are full.
    pub(super) fn give(&mut self, domain: &Domain, window: Option<LoanWindow>) {
        if let Some(window) = window
            && let Some(pool) = self.pools.get(&PoolId::of(domain))
            && self.idle() < MOST
        {
            domain.owner().note_returned(LOAN_RECORDS);
            pool.push(window);
        }
    }

    /// Refills and ages the pools, off the hot path. Returns when to call it again.
    pub(super) fn maintain(&mut self) -> Option<Instant> {
        if self.pools.is_empty() {
            return None;
        }
        while let Some(id) = self.low.pop() {
            self.refill(id);
        }
        let now = Instant::now();
        if *self.period_ends.get_or_insert(now + AGE) <= now {
            self.age();
            self.period_ends = (!self.pools.is_empty()).then(|| now + AGE);
        }
        self.period_ends
    }

    fn refill(&mut self, id: PoolId) {
        let Some(pool) = self.pools.get(&id).filter(|pool| pool.idle.len() < LOW) else { return };
        for _ in pool.idle.len()..HIGH {
            // A refill pushes out nobody's idle memory.
            if self.idle() >= MOST || pool.domain.owner().available() < LOAN_RECORDS {
                return;
            }
            let Ok(Some(window)) = make(&pool.domain) else { return };
            pool.push(window);
            self.made += 1;
        }
    }

    /// Ends a period: destroys the windows that it did not need, and the pools that it did not use.
    fn age(&mut self) {
        self.pools.retain(|_, pool| {
            if !mem::take(&mut pool.used) {
                pool.idle.destroy(usize::MAX, 0);
                return false;
            }
            pool.idle.destroy(pool.unneeded.saturating_sub(HIGH), HIGH);
            pool.unneeded = pool.idle.len();
            true
        });
    }
}

/// None if the device makes no more.
fn make(domain: &Domain) -> Result<Option<LoanWindow>> {
    let records = domain.owner().charge_records(LOAN_RECORDS, "a loan")?;
    let raw = domain.raw().create_window(WindowKind::Type2).ok();
    Ok(raw.map(|raw| LoanWindow { raw, _records: records }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Budget, Device};

    #[test]
    fn a_pool_refills_then_shrinks_to_what_is_needed() {
        let device = Device::open("soft").unwrap();
        let domain = device.domain();
        let mut windows = WindowPools::default();
        let burst: Vec<_> = (0..100).map(|_| windows.take(domain).unwrap()).collect();
        assert!(windows.maintain().is_some());
        assert_eq!(windows.idle(), HIGH);
        for window in burst {
            windows.give(domain, window);
        }
        windows.age();
        assert_eq!(windows.idle(), 100 + HIGH, "they were all needed in that period");
        let one = windows.take(domain).unwrap();
        windows.give(domain, one);
        windows.age();
        assert_eq!(windows.idle(), 1 + HIGH);
        windows.age();
        assert_eq!((windows.idle(), windows.maintain()), (0, None));
    }

    #[test]
    fn a_waiter_is_woken_by_windows_that_fall_idle_and_frees_them() {
        use std::{
            pin::pin,
            task::{Context, Waker},
        };

        let budget = Budget::new(100 * LOAN_RECORDS);
        let device = Device::open("soft").unwrap().charged_to(&budget.owner("loans"));
        let mut windows = WindowPools::default();
        let mut burst: Vec<_> = (0..100).map(|_| windows.take(device.domain()).unwrap()).collect();
        for window in burst.drain(..50) {
            windows.give(device.domain(), window);
        }
        let other = budget.owner("other");
        drop(other.charge(40 * LOAN_RECORDS).unwrap());
        assert_eq!(windows.idle(), 10);

        let mut waiting = pin!(budget.wait_async(|| other.charge((100 - HIGH) * LOAN_RECORDS)));
        let mut context = Context::from_waker(Waker::noop());
        assert!(waiting.as_mut().poll(&mut context).is_pending());
        for window in burst {
            windows.give(device.domain(), window);
        }
        assert!(waiting.poll(&mut context).is_ready());
        assert_eq!(windows.idle(), HIGH);
    }
}
