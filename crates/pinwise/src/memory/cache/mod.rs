//! An MR cache: regions with keys of their own, kept registered for the next request that fits.
//!
//! A [`RegionCache`] maps the memory of its regions, so it needs no hook on `munmap`. It registers,
//! charges the budget and reads the clock, all outside its lock. [`idle`] decides what is kept. The
//! MRs of [`lent`] lie in memory that is the lender's.

mod idle;
mod lent;

use std::{
    collections::HashMap,
    fmt, mem,
    ops::RangeInclusive,
    sync::{Arc, Mutex, MutexGuard, Weak},
    time::{Duration, Instant},
};

use pinwise_base::sync::lock;

use self::idle::{IdleRegions, Marks};
pub(super) use self::lent::{Lease, LentRegions};
use super::{
    Arena, Buffer, Exposed, RegionOptions,
    contents::Contents,
    page_size,
    registration::Registration,
    slot::{AccessKind, Backing, Slot, SlotRef},
};
use crate::{
    Access, ByteSize, Charge, Domain, Error, ErrorKind, Owner, Result,
    budget::{Counter, IdleMemory},
    device::DomainId,
};

/// Small regions share mappings of this size. One of over a quarter of it has a mapping to itself.
const CHUNK: usize = 1 << 20;

/// An MR cache: memory that needs an MR of its own, kept registered for the next request that fits.
///
/// Regions are told apart by domain, attributes and size. None serves a request of less than half
/// its size, other than those of one page. The cache owns its memory, so it needs no hook on
/// `munmap`.
///
/// **The rkey of an exposed region ends when the region is dropped.** So by default only a
/// [standing](Self::keep_ready) class, whose regions no peer has seen, gives hits to
/// [`expose`](Self::expose). A protocol that knows when its peer is done with a region can
/// [reuse rkeys](RegionCacheBuilder::reuse_keys).
///
/// Hits, misses, evictions and waste are in the owner's [`Counters`](crate::Counters).
///
/// ```
/// use pinwise::{Access, Budget, Device, RegionCache, RegionOptions};
///
/// # fn main() -> pinwise::Result<()> {
/// let budget = Budget::new(64 << 20);
/// let cache = RegionCache::builder(&budget.owner("chunks")).reuse_keys(true).build();
/// let peer = Device::open("soft")?.create_domain()?;
/// for _ in 0..10 {
///     let region = cache.expose(&peer, 100_000, Access::WRITE, RegionOptions::new())?;
/// }
/// assert_eq!(budget.ledger().counters.cache_hits, 9);
/// # Ok(()) }
/// ```
#[doc(alias("MR cache", "registration cache", "rcache"))]
#[derive(Clone)]
pub struct RegionCache(Arc<Shared>);

/// The settings of a [`RegionCache`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RegionCacheBuilder {
    owner: Owner,
    max_bytes: usize,
    max_regions: usize,
    age: Duration,
    reuse_keys: bool,
    keep_contents: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    domain: DomainId,
    access: Access,
    options: RegionOptions,
}

struct Shared {
    this: Weak<Self>,
    settings: RegionCacheBuilder,
    /// Guards the idle regions and the totals. Nothing is made or freed while it is held.
    state: Mutex<State>,
}

struct State {
    idle_regions: IdleRegions<Kind, IdleRegion>,
    /// The domains that have standing classes.
    domains: HashMap<DomainId, Domain>,
    chunks: Vec<Arena>,
    /// Of all regions: idle, handed out, or being made.
    bytes: usize,
    regions: usize,
}

/// The backing of one region's slot, and its share of the cache's bounds.
struct Entry {
    cache: Weak<Shared>,
    kind: Kind,
    size: usize,
    /// Its MR may stay registered for the next holder.
    reusable: bool,
    /// The region's range of an arena. It is never touched, as the slot stands in for it.
    memory: Option<Buffer>,
}

/// An idle region. Dropping it deregisters it before its memory goes.
struct IdleRegion {
    slot: Option<Box<Slot>>,
    owner: Owner,
}

impl RegionCacheBuilder {
    /// The most bytes in its regions, idle or not. By default only the budget bounds them.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.max_bytes = bytes;
        self
    }

    /// The most regions, idle or not; 4096 by default.
    pub fn max_regions(mut self, count: usize) -> Self {
        self.max_regions = count;
        self
    }

    /// How long an idle region is kept, beyond a standing class's high mark; 30 s by default. See
    /// [`Budget::maintain`](crate::Budget::maintain).
    pub fn ageing(mut self, period: Duration) -> Self {
        self.age = period;
        self
    }

    /// Whether an [exposed](RegionCache::expose) region keeps its rkey when it is dropped, to serve
    /// the same domain again with no registration. It is off by default.
    ///
    /// The peer can then still reach a dropped region. A late write of its lands in the bytes of
    /// the next holder, and a late read sees them. So drop a region only once the peer is known to
    /// be done with it, and [revoke](Exposed::revoke) it otherwise, as after a timeout.
    ///
    /// Give each peer a [domain](crate::Device::create_domain) of its own. A device's default
    /// domain is taken to serve many peers, so there an rkey is never reused.
    pub fn reuse_keys(mut self, on: bool) -> Self {
        self.reuse_keys = on;
        self
    }

    /// Whether all who [take](RegionCache::take) from it count as one holder, so that
    /// [lengthening](Buffer::set_len) a buffer clears nothing. It is off by default.
    ///
    /// A buffer then shows zeros, or what was written to an earlier buffer of this cache, and never
    /// bytes from elsewhere. Use it for a cache whose buffers only one peer writes.
    pub fn keep_contents(mut self, on: bool) -> Self {
        self.keep_contents = on;
        self
    }

    /// An empty cache.
    pub fn build(self) -> RegionCache {
        let idle_regions = IdleRegions::new(page_size());
        let domains = HashMap::new();
        let state =
            Mutex::new(State { idle_regions, domains, chunks: Vec::new(), bytes: 0, regions: 0 });
        let shared = Arc::new_cyclic(|this| Shared { this: this.clone(), settings: self, state });
        shared.settings.owner.hold_idle(shared.this.clone());
        RegionCache(shared)
    }
}

impl RegionCache {
    /// A builder for a cache whose memory and registrations are charged to `owner`.
    pub fn builder(owner: &Owner) -> RegionCacheBuilder {
        let age = Duration::from_secs(30);
        RegionCacheBuilder {
            owner: owner.clone(),
            max_bytes: usize::MAX,
            max_regions: 4096,
            age,
            reuse_keys: false,
            keep_contents: false,
        }
    }

    /// An empty buffer of at least this capacity, registered by itself with `domain` and these
    /// attributes. It returns to the cache when dropped.
    ///
    /// At the cache's bounds, idle regions are evicted first, and then it fails with
    /// [`ErrorKind::OverBudget`], which can be [waited out](crate::Budget::wait_timeout).
    pub fn take(&self, domain: &Domain, capacity: usize, options: RegionOptions) -> Result<Buffer> {
        let mut slot = self.0.find(domain, capacity, Access::empty(), options)?;
        if self.0.settings.keep_contents {
            // A region starts as zeros, and leaves this cache only to be freed.
            slot.contents = Contents::empty(slot.capacity);
        }
        // SAFETY: the slot is private and unshared, and its one registration grants peers nothing.
        Ok(unsafe { Buffer::from_slot_unchecked(SlotRef::revive(slot)) })
    }

    /// As [`take`](Self::take), for `len` zeros that the peers of `domain` can reach. The key opens
    /// the whole region, which may be up to twice as long, and is zeros too.
    /// [Revoking](Exposed::revoke) it takes it out of the cache.
    pub fn expose(
        &self,
        domain: &Domain,
        len: usize,
        access: Access,
        options: RegionOptions,
    ) -> Result<Exposed> {
        if access.is_empty() {
            let error = Error::invalid_input("cannot expose a region with no rights");
            return Err(error.with_help("`RegionCache::take` gives memory that peers cannot reach"));
        }
        let mut slot = self.0.find(domain, len, access, options)?;
        // SAFETY: the slot is unshared and holds `len`, and its one registration covers its
        // capacity.
        unsafe {
            slot.contents.open(slot.start, len, slot.capacity);
            Ok(Exposed::registered(SlotRef::revive(slot)))
        }
    }

    /// Makes a standing class of regions of `size` bytes, with an empty `access` for
    /// [`take`](Self::take), and fills it. Whenever [`Budget::maintain`](crate::Budget::maintain)
    /// finds fewer idle than the start of `idle`, it refills them to its end, as far as that evicts
    /// nothing.
    pub fn keep_ready(
        &self,
        domain: &Domain,
        size: usize,
        access: Access,
        options: RegionOptions,
        idle: RangeInclusive<usize>,
    ) -> Result<()> {
        let (low, high) = idle.into_inner();
        if size == 0 || low > high {
            let message = format!("cannot keep between {low} and {high} regions of {size} bytes");
            return Err(Error::invalid_input(message));
        }
        let kind = Kind { domain: domain.id(), access, options };
        let size = size.div_ceil(page_size()).saturating_mul(page_size());
        let idle = self.0.state().idle_regions.idle(kind, size);
        self.0.fill(domain, kind, size, high.saturating_sub(idle))?;
        let mut state = self.0.state();
        state.idle_regions.stand(kind, size, Marks { low, high });
        state.domains.entry(domain.id()).or_insert_with(|| domain.clone());
        Ok(())
    }

    /// Frees the idle regions of a domain whose peer has gone, and ends its standing classes.
    pub fn forget(&self, domain: &Domain) {
        let mut state = self.0.state();
        let gone = state.idle_regions.remove(|kind| kind.domain == domain.id());
        // This may be the last handle to the PD, which is then freed after the lock.
        let _domain = state.domains.remove(&domain.id());
        drop(state);
        self.0.discard(gone);
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn find(
        &self,
        domain: &Domain,
        len: usize,
        access: Access,
        options: RegionOptions,
    ) -> Result<Box<Slot>> {
        if len == 0 {
            return Err(Error::invalid_input("cannot take a region of length 0"));
        }
        let kind = Kind { domain: domain.id(), access, options };
        let owner = &self.settings.owner;
        let found = self.state().idle_regions.take(kind, len);
        let slot = match found.map(IdleRegion::into_slot) {
            Ok(slot) => {
                owner.count(Counter::CacheHits, 1);
                slot
            }
            Err(size) => {
                owner.count(Counter::CacheMisses, 1);
                self.make(domain, kind, size, true)?
            }
        };
        owner.count(Counter::CacheWasteBytes, slot.capacity - len);
        Ok(slot)
    }

    /// Counts a new region against the bounds, evicting for it if allowed.
    fn admit(&self, size: usize, may_evict: bool) -> Result<()> {
        let RegionCacheBuilder { max_bytes, max_regions, .. } = self.settings;
        let hopeless = size > max_bytes || max_regions == 0;
        loop {
            let mut state = self.state();
            if size <= max_bytes - state.bytes && state.regions < max_regions {
                state.bytes += size;
                state.regions += 1;
                return Ok(());
            }
            let victim = if may_evict && !hopeless { state.idle_regions.evict() } else { None };
            let regions = state.regions;
            let bytes = ByteSize::from(state.bytes);
            drop(state);
            if victim.is_none() {
                let size = ByteSize::from(size);
                let bound = if regions < max_regions {
                    ByteSize::from(max_bytes).to_string()
                } else {
                    format!("{max_regions} regions")
                };
                let message = format!(
                    "cannot take a region of {size}: the cache is bounded at {bound}, and has {bytes} \
                     in {regions} regions"
                );
                let kind = if hopeless { ErrorKind::SystemLimit } else { ErrorKind::OverBudget };
                return Err(
                    Error::new(kind, message).with_help("raise `max_bytes` or `max_regions`")
                );
            }
            self.discard(victim);
        }
    }

    fn make(&self, domain: &Domain, kind: Kind, size: usize, may_evict: bool) -> Result<Box<Slot>> {
        self.admit(size, may_evict)?;
        // An MR that grants peers nothing is safe to keep: windows bound to it have ended by then.
        let reusable = kind.access.is_empty() || (self.settings.reuse_keys && !domain.is_default());
        let mut entry = Entry { cache: self.this.clone(), kind, size, reusable, memory: None };
        let start = entry.memory.insert(self.memory(size)?).slot().start;
        // SAFETY: the entry keeps the buffer, whose bytes are zeros, and never touches it.
        let mut slot = unsafe { Slot::new(start, size, AccessKind::Private, Arc::new(entry)) };
        slot.contents = Contents::empty(size);
        let domain = domain.charged_to(&self.settings.owner);
        let options = kind.options.resolve(kind.access, false);
        // SAFETY: whatever holds the slot ends its registrations before dropping it, and a slot
        // with rights for peers is handed out only as `Exposed`.
        let mut registration = unsafe { Registration::new(&domain, slot.range(size), options)? };
        registration.cached = true;
        slot.push(registration);
        Ok(slot)
    }

    fn memory(&self, size: usize) -> Result<Buffer> {
        let map = |len| Arena::builder(len).owner(&self.settings.owner).build();
        if size > CHUNK / 4 {
            return map(size)?.take_zeroed(size);
        }
        // Taking from a chunk is charged, and so may come back here to free idle regions.
        let chunks = self.state().chunks.clone();
        if let Some(buffer) =
            chunks.into_iter().rev().find_map(|chunk| chunk.take_zeroed(size).ok())
        {
            return Ok(buffer);
        }
        // A whole chunk is a convenience, which a tight budget does without.
        let chunk = map(CHUNK.min(self.settings.owner.available() / 2).max(size))?;
        let buffer = chunk.take_zeroed(size)?;
        self.state().chunks.push(chunk);
        Ok(buffer)
    }

    fn fill(&self, domain: &Domain, kind: Kind, size: usize, count: usize) -> Result<()> {
        for _ in 0..count {
            let slot = self.make(domain, kind, size, false)?;
            self.put_idle(kind, slot);
        }
        Ok(())
    }

    fn put_idle(&self, kind: Kind, slot: Box<Slot>) {
        let owner = self.settings.owner.clone();
        let size = slot.capacity;
        let now = Instant::now();
        owner.uncount(Counter::InUse, size);
        self.state().idle_regions.put(kind, size, IdleRegion { slot: Some(slot), owner }, now);
        self.settings.owner.budget().wake();
    }

    /// Frees evicted regions, and the mappings that are then empty. Returns the regions' bytes.
    fn discard(&self, evicted: impl IntoIterator<Item = IdleRegion>) -> usize {
        let mut bytes = 0;
        for region in evicted {
            self.settings.owner.count(Counter::CacheEvictions, 1);
            bytes += region.slot.as_ref().map_or(0, |slot| slot.capacity);
        }
        // They are unmapped on return, when the lock has been released.
        let _empty: Vec<_> =
            self.state().chunks.extract_if(.., |chunk| chunk.is_unused()).collect();
        bytes
    }
}

impl IdleMemory for Shared {
    fn release(&self, wanted: usize) {
        // A region's pins go at once, but its mapping only with the last region in it.
        let owner = &self.settings.owner;
        let mut unpinned = self.discard(None);
        let enough = owner.available().saturating_add(wanted);
        while unpinned < wanted || owner.available() < enough {
            let victim = self.state().idle_regions.evict();
            let Some(victim) = victim else { return };
            unpinned += self.discard([victim]);
        }
    }

    fn maintain(&self) {
        let aged = self.state().idle_regions.age(Instant::now(), self.settings.age);
        self.discard(aged);
        let short = self.state().idle_regions.short();
        for (kind, size, count) in short {
            let domain = self.state().domains.get(&kind.domain).cloned();
            let Some(domain) = domain else { continue };
            // Refilling stays within what is free, so as not to push out another's idle memory.
            // What fails now is tried again next time, and reported to whoever misses meanwhile.
            let count = count.min(domain.charged_to(&self.settings.owner).available() / 2 / size);
            let _ = self.fill(&domain, kind, size, count);
        }
    }
}

impl Backing for Entry {
    fn is_anonymous(&self) -> bool {
        self.memory.as_ref().is_some_and(|memory| memory.slot().is_anonymous())
    }

    fn mapping_charge(&self) -> Option<&Charge> {
        self.memory.as_ref()?.slot().mapping_charge()
    }

    fn keeps_registrations(&self) -> bool {
        true
    }

    fn reclaim(&self, mut slot: Box<Slot>) {
        // The holder may have added registrations, or revoked ours.
        while slot.last().is_some_and(|last| !last.cached || !self.reusable) {
            if slot.pop().is_err() {
                // The device may still reach the bytes, so they are never used again.
                mem::forget(slot);
                return;
            }
        }
        match self.cache.upgrade().filter(|_| slot.last().is_some()) {
            Some(cache) => cache.put_idle(self.kind, slot),
            None => end(slot),
        }
    }
}

/// Deregisters and frees a region, or leaks it if the device will not let go.
fn end(mut slot: Box<Slot>) {
    if slot.pop().is_err() {
        mem::forget(slot);
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // The memory goes first, so that a waiter who is woken finds it free.
        self.memory = None;
        let Some(cache) = self.cache.upgrade() else { return };
        let mut state = cache.state();
        state.bytes -= self.size;
        state.regions -= 1;
        drop(state);
        cache.settings.owner.budget().wake();
    }
}

impl IdleRegion {
    fn into_slot(mut self) -> Box<Slot> {
        self.take_slot().expect("only dropping takes the slot")
    }

    fn take_slot(&mut self) -> Option<Box<Slot>> {
        self.slot.take().inspect(|slot| self.owner.count(Counter::InUse, slot.capacity))
    }
}

impl Drop for IdleRegion {
    fn drop(&mut self) {
        if let Some(slot) = self.take_slot() {
            end(slot);
        }
    }
}

impl fmt::Debug for RegionCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.0.state();
        f.debug_struct("RegionCache")
            .field("regions", &state.regions)
            .field("bytes", &state.bytes)
            .finish()
    }
}
