//! Owners, and how a charge is admitted or refused.
//!
//! An owner is a handle to one account. Admitting a charge locks the accounts, and may free the
//! idle memory of any pool or cache with that lock released. Only counting is cheap enough for the
//! data path.

use std::{
    fmt,
    sync::{
        Arc, LazyLock, Weak,
        atomic::{AtomicUsize, Ordering},
    },
};

use super::{
    Budget, Charge, Cost, Counter, IdleMemory,
    accounts::{Account, Addition, Limit},
    attempt::{self, Item},
    ledger::AtomicCounters,
    lock,
    locked::locked_memory_limit,
    search::Search,
};
use crate::{ByteSize, Error, ErrorKind, Result};

/// A name in a [`Budget`]'s ledger, to which memory is charged: a subsystem, a pool or a peer.
///
/// Things are charged to the owner of the [`Device`](crate::Device::charged_to) or
/// [`Domain`](crate::Domain::charged_to) that they are made from. Clones are the same owner. It
/// leaves the ledger, and its reserve ends, when they and all its charges are gone.
#[derive(Clone)]
pub struct Owner(Arc<Entry>);

impl PartialEq for Owner {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Owner {}

struct Entry {
    budget: Budget,
    index: usize,
    counters: Arc<AtomicCounters>,
    /// Its reserve, until as much locked memory has been set aside too, and then 0.
    unlocked_reserve: AtomicUsize,
}

/// The settings of an [`Owner`].
#[derive(Clone, Debug)]
#[must_use]
pub struct OwnerBuilder {
    budget: Budget,
    name: String,
    reserve: usize,
    cap: usize,
}

impl OwnerBuilder {
    pub(super) fn new(budget: &Budget, name: String) -> Self {
        Self { budget: budget.clone(), name, reserve: 0, cap: usize::MAX }
    }

    /// Bytes of the budget that no other owner can take. Reserve what one operation needs to
    /// finish, and pressure from others can never deadlock this owner.
    ///
    /// Once the owner is [attached](crate::Device::charged_to) to a device that pins, as much of
    /// the process's locked-memory limit is set aside too. While that does not fit, the owner's new
    /// domains, pools and registrations on such a device are refused. A reserve that serves only
    /// `soft` or the heap takes no locked memory.
    pub fn reserve(mut self, bytes: usize) -> Self {
        self.reserve = bytes;
        self
    }

    /// The most that it may hold, so that it cannot starve the rest.
    pub fn cap(mut self, bytes: usize) -> Self {
        self.cap = bytes;
        self
    }

    /// Opens it in the ledger. It fails as a charge does if the reserve does not fit.
    pub fn build(self) -> Result<Owner> {
        let Self { budget, name, reserve, cap } = self;
        let owner = Owner::open(&budget, name, cap);
        let attempt = || format!("reserve {} for {:?}", ByteSize::from(reserve), owner.name());
        owner.admit(Addition { reserve, ..Addition::default() }, &attempt)?;
        owner.0.unlocked_reserve.store(reserve, Ordering::Relaxed);
        owner.note_taken(reserve);
        Ok(owner)
    }
}

impl Owner {
    pub(super) fn open(budget: &Budget, name: String, cap: usize) -> Self {
        let counters = Arc::<AtomicCounters>::default();
        let account = Account {
            name,
            reserve: 0,
            locked_reserve: 0,
            cap,
            held: Cost::default(),
            counters: counters.clone(),
        };
        let index = budget.accounts().by_index.insert(account);
        Self(Arc::new(Entry {
            budget: budget.clone(),
            index,
            counters,
            unlocked_reserve: AtomicUsize::new(0),
        }))
    }

    /// The owner of whatever is given no other, named `program`, in the
    /// [process's budget](Budget::process).
    pub fn program() -> &'static Self {
        static PROGRAM: LazyLock<Owner> = LazyLock::new(|| Budget::process().owner("program"));
        &PROGRAM
    }

    /// Its name.
    pub fn name(&self) -> String {
        self.budget().accounts().by_index[self.0.index].name.clone()
    }

    /// The budget that it draws on.
    pub fn budget(&self) -> &Budget {
        &self.0.budget
    }

    /// How many more bytes it could be charged now, without any idle memory being freed. For memory
    /// that is to be registered, ask [`Domain::available`](crate::Domain::available).
    pub fn available(&self) -> usize {
        self.budget().accounts().room(self.0.index)
    }

    /// How many more bytes it could pin now, without any idle memory being freed.
    pub(crate) fn lockable(&self) -> usize {
        let Some(limit) = locked_memory_limit() else { return usize::MAX };
        self.budget().accounts().lockable(self.0.index, limit)
    }

    /// The index of its account.
    pub(super) fn index(&self) -> usize {
        self.0.index
    }

    /// Tells it apart from every other owner that is alive, in any budget.
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Charges `bytes` of the program's own memory, so that one budget covers that too.
    pub fn charge(&self, bytes: usize) -> Result<Charge> {
        let cost = Cost { other: bytes, ..Cost::default() };
        self.pay(cost, &|| format!("take {}", ByteSize::from(bytes)))
    }

    /// Charges what the library's records of `what` take from the heap.
    pub(crate) fn charge_records(&self, bytes: usize, what: &str) -> Result<Charge> {
        let cost = Cost { queues: bytes, ..Cost::default() };
        self.pay(cost, &|| format!("take {} for {what}", ByteSize::from(bytes)))
    }

    /// Charges `cost`, freeing idle memory as needed. `attempt` follows "cannot" in a refusal.
    pub(crate) fn pay(&self, cost: Cost, attempt: &dyn Fn() -> String) -> Result<Charge> {
        if cost.pinned > 0 {
            self.reserve_locked_memory()?;
        }
        self.admit(Addition { cost, ..Addition::default() }, attempt)?;
        attempt::taken(self, cost.item());
        Ok(Charge { owner: self.clone(), cost })
    }

    /// Sets as much locked memory aside as the owner has reserved, unless that has been done. It is
    /// called when the owner meets a device that pins.
    pub(crate) fn reserve_locked_memory(&self) -> Result<()> {
        let locked_reserve = self.0.unlocked_reserve.load(Ordering::Relaxed);
        if locked_reserve == 0 {
            return Ok(());
        }
        self.admit(Addition { locked_reserve, ..Addition::default() }, &|| {
            let size = ByteSize::from(locked_reserve);
            format!("reserve {size} of locked memory for {:?}", self.name())
        })?;
        self.0.unlocked_reserve.store(0, Ordering::Relaxed);
        Ok(())
    }

    /// Adds to the account, once that fits the budget and the locked-memory limit.
    pub(super) fn admit(&self, addition: Addition, what: &dyn Fn() -> String) -> Result<()> {
        let budget = self.budget();
        let index = self.0.index;
        let bytes = addition.bytes();
        let pinned = addition.pinned();
        // Reading the limit is a system call, which a charge that pins nothing is spared.
        let lock_limit = if pinned > 0 { locked_memory_limit() } else { None };
        let mut search = None;
        loop {
            let mut accounts = budget.accounts();
            let Err(short) = accounts.add(index, addition, lock_limit) else { return Ok(()) };
            // With no slack it could not fit even an idle budget, so nobody loses idle memory for
            // it.
            let slack = accounts.ceiling(index, lock_limit).less(bytes, pinned);
            // Holders refund what they free, which takes this lock.
            drop(accounts);
            if slack.is_some() && search.get_or_insert_with(|| Search::new(self)).release_for(short)
            {
                continue;
            }
            self.count(Counter::Refusals, 1);
            // Before the lock, as the text may ask for the owner's name.
            let what = what();
            let error = budget.accounts().refusal(index, short, &what);
            let Some(slack) = slack else { return Err(error.with_kind(ErrorKind::SystemLimit)) };
            attempt::refused(self, slack);
            return Err(error);
        }
    }

    pub(super) fn refund(&self, cost: Cost) {
        self.budget().accounts().refund(self.0.index, cost);
        self.budget().wake();
    }

    /// Turns the `OverBudget` of one step into `SystemLimit`, if the whole that it is part of can
    /// never fit. A waiter would otherwise wait for ever.
    ///
    /// The whole takes at least `least` of this owner. It also depends on the charges `beside` it,
    /// which cannot be freed first: those of its pool, its worker, or the arena that a lent buffer
    /// lies in.
    pub(crate) fn escalate(&self, error: Error, least: Cost, beside: &[(&Self, Cost)]) -> Error {
        if error.kind() != ErrorKind::OverBudget {
            return error;
        }
        let mut own = least;
        let mut in_budget = least.charged();
        let mut in_process = least.pinned;
        for &(owner, cost) in beside {
            in_process = in_process.saturating_add(cost.pinned);
            if owner.budget().is(self.budget()) {
                in_budget = in_budget.saturating_add(cost.charged());
            }
            if owner.is(self) {
                own = own.combine(cost, usize::saturating_add);
            }
        }
        let lock_limit = locked_memory_limit();
        let accounts = self.budget().accounts();
        let ceiling = accounts.ceiling(self.0.index, lock_limit);
        let cap = accounts.by_index[self.0.index].cap;
        let (needed, most, limit) = if own.charged() > ceiling.bytes {
            (
                own.charged(),
                ceiling.bytes,
                if ceiling.bytes == cap { Limit::Cap } else { Limit::Budget },
            )
        } else if in_budget > accounts.limit {
            (in_budget, accounts.limit, Limit::Budget)
        } else if least.pinned > 0 && own.pinned > ceiling.pinned {
            (own.pinned, ceiling.pinned, Limit::LockedMemory)
        } else if let Some(limit) =
            lock_limit.filter(|&limit| least.pinned > 0 && in_process > limit)
        {
            (in_process, limit, Limit::LockedMemory)
        } else {
            return error;
        };
        let needed = ByteSize::from(needed);
        let most = ByteSize::from(most);
        let message = format!("{error}; in all that needs {needed}, and at most {most} can be had");
        limit.error(ErrorKind::SystemLimit, message)
    }

    /// Notes for a waiter's attempt that `bytes` of idle memory are in use again.
    #[inline]
    pub(crate) fn note_taken(&self, bytes: usize) {
        if attempt::is_running() {
            attempt::taken(self, Item::Other { bytes });
        }
    }

    /// Notes for a waiter's attempt that `bytes` have fallen idle.
    #[inline]
    pub(crate) fn note_returned(&self, bytes: usize) {
        if attempt::is_running() {
            attempt::given_back(self, Item::Other { bytes });
        }
    }

    /// Lists a holder of this owner's idle memory with the budget, for as long as it lives.
    pub(crate) fn hold_idle(&self, holder: Weak<dyn IdleMemory>) {
        let mut holders = lock(&self.budget().0.holders);
        // Sweeping only when the list is full keeps the cost of each call constant.
        if holders.len() == holders.capacity() {
            holders.retain(|(_, holder)| holder.strong_count() > 0);
        }
        holders.push((self.0.index, holder));
    }

    #[inline]
    pub(crate) fn count(&self, counter: Counter, amount: usize) {
        self.0.counters.add(counter, amount as u64);
        if matches!(counter, Counter::InUse) {
            self.note_taken(amount);
        }
    }

    /// Takes back part of a [`Counter::InUse`].
    pub(crate) fn uncount(&self, counter: Counter, amount: usize) {
        self.0.counters.add(counter, (amount as u64).wrapping_neg());
        self.note_returned(amount);
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let reserve = self.budget.accounts().close(self.index);
        attempt::reserve_ended(&self.budget, self.index, reserve);
        self.budget.wake();
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Owner").field(&self.name()).finish()
    }
}
