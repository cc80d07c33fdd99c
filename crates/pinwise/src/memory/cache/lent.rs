//! The region cache's MRs for lent memory.
//!
//! A device with [`UNBOUNDED_WINDOWS`](crate::Features::UNBOUNDED_WINDOWS) lets a window's key
//! reach all of its MR, so there a window is bound to an MR of the lent bytes alone. Such an MR
//! grants peers nothing, and is harmless while no window is bound to it. It is therefore kept for
//! the next loan of the same range, whoever holds that range by then.
//!
//! These MRs belong to the registration that they lie in, such as an arena's, and end just before
//! it. So they neither keep memory mapped nor outlive it.

use std::{
    collections::HashMap,
    ptr::NonNull,
    sync::{Arc, Mutex},
};

use pinwise_base::sync::lock;
use pinwise_verbs::RegionOptions;

use crate::{
    Domain, Error, ErrorKind, Owner, Result,
    budget::{Counter, IdleMemory},
    memory::{
        registration::{KEY_RECORDS, Range, Registration},
        slot::Slot,
    },
};

/// The most MRs that are kept within one registration, beyond those in use.
const MOST_REGIONS: usize = 4096;
/// The cached MRs add up to at most this many times the length of the registration around them. One
/// MR for each of its buffers would add up to that length once.
const MOST_OVERLAP: usize = 2;

/// The cached MRs within one registration.
#[derive(Debug)]
pub(in crate::memory) struct LentRegions {
    /// Who pays for that registration.
    owner: Owner,
    options: RegionOptions,
    most_bytes: usize,
    /// Guards the MRs. It is held while one is deregistered, so that `end` cannot overtake an
    /// eviction on another thread, and never while one is registered or its charge is given back.
    state: Mutex<State>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct RangeKey {
    address: usize,
    len: usize,
}

#[derive(Debug, Default)]
struct State {
    regions: HashMap<RangeKey, Entry>,
    /// The sum of their lengths.
    bytes: usize,
    /// Counts lookups, to tell which MR was used least recently.
    clock: u64,
}

#[derive(Debug)]
struct Entry {
    /// Each lease holds a clone.
    registration: Arc<Registration>,
    last_used: u64,
}

/// Keeps a cached MR from being evicted. It must last until no window is bound to that MR.
pub(in crate::memory) struct Lease {
    registration: Arc<Registration>,
    /// Dropped after `registration`, when the MR may have fallen idle.
    _wake: WakeOnDrop,
}

struct WakeOnDrop(Owner);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.note_returned(KEY_RECORDS);
        self.0.budget().wake();
    }
}

impl Lease {
    pub(in crate::memory) fn registration(&self) -> &Registration {
        &self.registration
    }
}

impl LentRegions {
    /// For a registration of `len` bytes that `owner` pays for. Its MRs will have these `options`.
    pub(in crate::memory) fn new(owner: &Owner, len: usize, options: RegionOptions) -> Arc<Self> {
        let regions = Arc::new(Self {
            owner: owner.clone(),
            options,
            most_bytes: len.saturating_mul(MOST_OVERLAP),
            state: Mutex::default(),
        });
        owner.hold_idle(Arc::<Self>::downgrade(&regions));
        regions
    }

    /// The MR of exactly `len` bytes at `start`, which is registered if it is not cached.
    ///
    /// # Safety
    ///
    /// The range lies in `slot` and in the registration, which is `domain`'s and grants peers
    /// nothing.
    pub(in crate::memory) unsafe fn lease(
        &self,
        slot: &Slot,
        domain: &Domain,
        start: NonNull<u8>,
        len: usize,
    ) -> Result<Lease> {
        let key = RangeKey { address: start.addr().get(), len };
        let lease = |registration| Lease { registration, _wake: WakeOnDrop(self.owner.clone()) };
        let cached = lock(&self.state).find(key);
        if let Some(registration) = cached {
            self.owner.count(Counter::CacheHits, 1);
            self.owner.note_taken(KEY_RECORDS);
            return Ok(lease(registration));
        }
        self.owner.count(Counter::CacheMisses, 1);
        self.evict(|state| {
            state.regions.len() >= MOST_REGIONS || state.bytes.saturating_add(len) > self.most_bytes
        });
        // Memory that was handed over is charged for with the registration around it.
        let range = Range { records: KEY_RECORDS, ..Range::host(start, len, false) };
        // SAFETY: the registration keeps the range mapped until it has ended, which takes `end` to
        // succeed. Peers are granted nothing.
        let made = unsafe { slot.register(&domain.charged_to(&self.owner), range, self.options)? };
        let made = Arc::new(made);

        let mut state = lock(&self.state);
        if let Some(registration) = state.find(key) {
            // Another thread has lent the same frozen bytes meanwhile. No window has met our MR.
            drop(state);
            return Ok(lease(registration));
        }
        let entry = Entry { registration: made.clone(), last_used: state.clock };
        state.regions.insert(key, entry);
        state.bytes += len;
        Ok(lease(made))
    }

    /// Deregisters idle MRs, the least recently used first, for as long as `goes_on` says.
    fn evict(&self, mut goes_on: impl FnMut(&State) -> bool) {
        // Declared before the guard, so that their charges are refunded after it is released.
        let mut evicted = Vec::new();
        let mut state = lock(&self.state);
        if !goes_on(&state) {
            return;
        }
        let mut by_age: Vec<_> =
            state.regions.iter().map(|(&key, entry)| (entry.last_used, key)).collect();
        by_age.sort_unstable();
        for (_, key) in by_age {
            if state.regions.get_mut(&key).is_some_and(|entry| try_end(&mut entry.registration)) {
                evicted.push(state.regions.remove(&key));
                state.bytes -= key.len;
                if !goes_on(&state) {
                    break;
                }
            }
        }
        drop(state);
        self.owner.count(Counter::CacheEvictions, evicted.len());
    }

    /// Deregisters them all. After an error the memory must never be freed or reused.
    pub(in crate::memory) fn end(&self) -> Result<()> {
        self.evict(|_| true);
        if lock(&self.state).regions.is_empty() {
            return Ok(());
        }
        let message = "cannot deregister the region of a loan: a window may still be bound to it";
        Err(Error::new(ErrorKind::System, message))
    }
}

/// Deregisters an MR unless it is leased, and says whether it is gone.
fn try_end(registration: &mut Arc<Registration>) -> bool {
    Arc::get_mut(registration).is_some_and(|idle| idle.end().is_ok())
}

impl State {
    fn find(&mut self, key: RangeKey) -> Option<Arc<Registration>> {
        self.clock += 1;
        let entry = self.regions.get_mut(&key)?;
        entry.last_used = self.clock;
        Some(entry.registration.clone())
    }
}

impl IdleMemory for LentRegions {
    /// Only their records are charged to the budget: their memory is with its mapping.
    fn release(&self, wanted: usize) {
        let before = lock(&self.state).regions.len();
        self.evict(|state| {
            before.saturating_sub(state.regions.len()) < wanted.div_ceil(KEY_RECORDS)
        });
    }

    fn unpin(&self, wanted: usize) {
        let before = lock(&self.state).bytes;
        self.evict(|state| before.saturating_sub(state.bytes) < wanted);
    }

    /// They age with their arena.
    fn maintain(&self) {}
}
