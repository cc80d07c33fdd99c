//! A budget's figures, as a report.
//!
//! The counters are relaxed atomics, which any thread adds to. Only taking a snapshot locks the
//! accounts.

use std::sync::atomic::{AtomicU64, Ordering};

use super::{Budget, Cost};

/// Who holds what in a [`Budget`], at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ledger {
    /// The budget's limit.
    pub limit: usize,
    /// The most that was ever charged at once.
    pub peak: usize,
    /// The sum of the owners' bytes.
    pub total: Usage,
    /// The sum of the owners' counts, those of past owners included.
    pub counters: Counters,
    /// Every owner.
    pub owners: Vec<OwnerReport>,
}

/// One owner's part of a [`Ledger`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OwnerReport {
    /// Its name, which need not be unique.
    pub name: String,
    /// What is set aside for it.
    pub reserve: usize,
    /// The most that it may hold.
    pub cap: Option<usize>,
    /// Its bytes.
    pub usage: Usage,
    /// Its counts.
    pub counters: Counters,
}

/// Bytes that are held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// What counts against the budget: `mapped + queues + other`.
    pub charged: usize,
    /// The library's mappings, whole, whether or not their pages have been touched.
    pub mapped: usize,
    /// Send, receive and completion queues when full, by the provider's estimate. Also workers and
    /// listeners, and the records of windows, loans and arenas' buffers.
    pub queues: usize,
    /// Memory that was handed over and registered, pools' own records, and the program's own
    /// [charges](crate::Owner::charge).
    pub other: usize,
    /// The part of `mapped` that is handed out as buffers, by their capacity.
    pub in_use: usize,
    /// The part of `mapped` that is in huge pages from the system's pools.
    pub huge_pages: usize,
    /// Known to a device: each registration, rounded out to whole pages.
    pub registered: usize,
    /// What the kernel counts in `VmPin`: the registrations that pin. `soft` pins nothing. Most
    /// cards also pin their queues, which `VmPin` counts and this does not.
    pub pinned: usize,
}

impl Usage {
    pub(crate) fn of(cost: Cost, in_use: usize) -> Self {
        let Cost { mapped, queues, other, huge_pages, registered, pinned } = cost;
        Self {
            charged: cost.charged(),
            mapped,
            queues,
            other,
            in_use,
            huge_pages,
            registered,
            pinned,
        }
    }
}

macro_rules! counters {
    ($($(#[$doc:meta])* $variant:ident $field:ident,)*) => {
        /// How often things happened.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $field: u64,)*
        }

        impl Counters {
            /// Each count with its field's name, for exporting.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($field), self.$field),)*].into_iter()
            }

            fn absorb(&mut self, other: &Self) {
                $(self.$field += other.$field;)*
            }
        }

        #[derive(Clone, Copy)]
        pub(crate) enum Counter {
            $($variant,)*
            /// Not a count but a level: bytes in arenas' buffers.
            /// It must be last, as it gives the length of the array.
            InUse,
        }

        impl AtomicCounters {
            fn read(&self) -> Counters {
                Counters { $($field: self.get(Counter::$variant),)* }
            }
        }
    };
}

counters! {
    /// Mappings made.
    Mappings mappings,
    /// MRs registered.
    Registrations registrations,
    /// Charges that the budget, a cap or the locked-memory limit refused.
    Refusals refusals,
    /// Oversize allocations: buffers above every class of their pool, each mapped and registered by
    /// itself.
    #[doc(alias = "oversize_allocations")]
    HardWayCalls hard_way_calls,
    /// The bytes that were asked for in oversize allocations.
    #[doc(alias = "oversize")]
    HardWayBytes hard_way_bytes,
    /// Regions that a cache had ready.
    CacheHits cache_hits,
    /// Regions that a cache had to register on the spot.
    CacheMisses cache_misses,
    /// Idle regions that a cache gave up, for room or for age.
    CacheEvictions cache_evictions,
    /// Bytes by which a cache's regions exceeded what was asked.
    CacheWasteBytes cache_waste_bytes,
    /// Loans made through a memory window.
    WindowLoans window_loans,
    /// Loans that took a registration of their own.
    RegistrationLoans registration_loans,
    /// Loans for which no idle window was ready, so that one was allocated.
    WindowMisses window_misses,
}

/// One owner's counts, which need no lock.
#[derive(Default)]
pub(super) struct AtomicCounters([AtomicU64; Counter::InUse as usize + 1]);

impl AtomicCounters {
    #[inline]
    pub(super) fn add(&self, counter: Counter, amount: u64) {
        self.0[counter as usize].fetch_add(amount, Ordering::Relaxed);
    }

    fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize].load(Ordering::Relaxed)
    }

    pub(super) fn absorb(&self, other: &Self) {
        for (sum, part) in self.0.iter().zip(&other.0) {
            sum.fetch_add(part.load(Ordering::Relaxed), Ordering::Relaxed);
        }
    }
}

pub(super) fn snapshot(budget: &Budget) -> Ledger {
    // Taken first, since a live holder keeps its owner's account index from being used again.
    let holders = budget.holders();
    let accounts = budget.accounts();
    let limit = accounts.limit;
    let peak = accounts.peak;
    let mut counters = accounts.past.read();
    let mut cost = Cost::default();
    let mut owners: slab::Slab<_> = (accounts.by_index.iter())
        .map(|(index, account)| {
            cost = cost.combine(account.held, usize::saturating_add);
            let report = OwnerReport {
                name: account.name.clone(),
                reserve: account.reserve,
                cap: (account.cap != usize::MAX).then_some(account.cap),
                usage: Usage::of(account.held, account.counters.get(Counter::InUse) as usize),
                counters: account.counters.read(),
            };
            (index, report)
        })
        .collect();
    drop(accounts);
    // Only now that the accounts are unlocked, as a holder takes a lock of its own.
    for (index, holder) in &holders {
        if let Some(owner) = owners.get_mut(*index) {
            owner.usage.in_use += holder.in_use();
        }
    }
    let owners: Vec<_> = owners.drain().collect();
    for owner in &owners {
        counters.absorb(&owner.counters);
    }
    let total = Usage::of(cost, owners.iter().map(|owner| owner.usage.in_use).sum());
    Ledger { limit, peak, total, counters, owners }
}
