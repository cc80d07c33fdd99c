//! Issues, checks and revokes the device's rkeys (STags). All of a peer's access to memory is
//! decided here. This module is shared between threads, does no I/O and touches no granted memory.
//!
//! The [`KeyTable`] holds every key. An engine cached the grants that its peers use into its own
//! [`KeyCache`], and touches granted memory only while a [`KeyGuard`] holds that cache's lock. It
//! takes the lock once for a whole turn of a connection.
//!
//! Revoking a key removes it from the table, and then from each cache that copied it. So revoking
//! returns only when no guard can still be using the key, and does not disturb an engine that has
//! never used it.
//!
//! Locks are taken in this order: `revoking`, a cache, `state`.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, Hasher, RandomState},
    sync::{Arc, Mutex, MutexGuard},
};

use pinwise_base::sync::lock;
use pinwise_verbs::{Access, WindowKind};
use slab::Slab;

use crate::{gpu::GpuStaging, wire::terminate::Fault};

/// The key that read responses are addressed to. No region has it: a response goes to the oldest
/// outstanding read, so a read's target needs no remote rights.
pub(crate) const SINK_KEY: u32 = 0x100;

/// Keys are random and only we insert them, so spreading their bits is hash enough.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        let word = bytes.iter().fold(self.0, |word, &byte| word << 8 | u64::from(byte));
        self.0 = word.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

type KeyMap<T> = HashMap<u32, T, BuildHasherDefault<KeyHasher>>;

/// Who presents a key. Both numbers come from [`KeyTable::serial`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Accessor {
    pub(crate) domain: u64,
    pub(crate) qp: u64,
}

/// What a key allows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    /// Where the first byte is in this process, with exposed provenance. A GPU's address is tagged.
    pub(crate) start: usize,
    /// What peers call that byte.
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) access: Access,
    pub(crate) domain: u64,
    /// The only queue pair that it works on, for a type-2 window.
    pub(crate) qp: Option<u64>,
}

impl Grant {
    #[inline(always)]
    fn admit(&self, accessor: Accessor) -> Result<(), Fault> {
        let admitted = self.domain == accessor.domain && self.qp.is_none_or(|qp| qp == accessor.qp);
        if admitted { Ok(()) } else { Err(Fault::FOREIGN_KEY) }
    }
}

#[derive(Debug)]
enum Owner {
    /// `bindable` holds the rights that windows may grant, if any may be bound.
    Region {
        bindable: Option<Access>,
        windows: usize,
    },
    Window {
        id: u64,
        region: u32,
    },
}

#[derive(Debug)]
struct Entry {
    grant: Grant,
    owner: Owner,
    /// Bit `n` is set if a cache whose slot is `n` modulo 64 may have a copy.
    cached_by: u64,
}

/// A posted request to bind a window.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bind {
    pub(crate) window: u64,
    pub(crate) kind: WindowKind,
    pub(crate) key: u32,
    pub(crate) region: u32,
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) access: Access,
}

#[derive(Debug, Default)]
struct State {
    entries: KeyMap<Entry>,
    /// Every window, with its key if it is bound.
    windows: HashMap<u64, Option<u32>>,
    secret: RandomState,
    issued: u32,
    serial: u64,
}

impl State {
    /// A counter, enciphered by a Feistel network with a secret round function: no key can be
    /// worked out from others, and none comes again until all 2^32 have been used.
    fn issue(&mut self) -> u32 {
        loop {
            self.issued = self.issued.wrapping_add(1);
            let key = (0..6u32).fold(self.issued, |word, round| {
                let mixed = self.secret.hash_one(round << 16 | word & 0xffff) as u32 & 0xffff;
                word.rotate_left(16) ^ mixed
            });
            // Once the counter has wrapped, a key may still be in use.
            if key > SINK_KEY && !self.entries.contains_key(&key) {
                return key;
            }
        }
    }

    /// Forgets a key, and returns the mask of the caches that may hold it.
    fn remove(&mut self, key: u32) -> u64 {
        let Some(entry) = self.entries.remove(&key) else { return 0 };
        if let Owner::Window { id, region } = entry.owner {
            self.windows.entry(id).and_modify(|bound| *bound = None);
            if let Some(Entry { owner: Owner::Region { windows, .. }, .. }) =
                self.entries.get_mut(&region)
            {
                *windows -= 1;
            }
        }
        entry.cached_by
    }
}

#[derive(Debug, Default)]
struct CachedGrants {
    /// Held while waiting for `grants`, so that a busy engine cannot starve a revocation.
    turnstile: Mutex<()>,
    grants: Mutex<KeyMap<Grant>>,
}

impl CachedGrants {
    fn lock(&self) -> MutexGuard<'_, KeyMap<Grant>> {
        let _turn = lock(&self.turnstile);
        lock(&self.grants)
    }
}

type Caches = Slab<Arc<CachedGrants>>;

/// All the keys of one device.
#[derive(Debug, Default)]
pub(crate) struct KeyTable {
    /// Held from the start of a revocation until the caches have been purged, so that whoever finds
    /// a key gone knows that it is out of use too.
    revoking: Mutex<Caches>,
    state: Mutex<State>,
    /// What the grants of GPU memory are reached through.
    pub(crate) gpu_staging: GpuStaging,
}

impl KeyTable {
    /// A number that the device gives out once.
    pub(crate) fn serial(&self) -> u64 {
        let mut state = lock(&self.state);
        state.serial += 1;
        state.serial
    }

    /// A key for a [`Bind`].
    pub(crate) fn issue(&self) -> u32 {
        lock(&self.state).issue()
    }

    pub(crate) fn add_region(&self, grant: Grant, bindable: Option<Access>) -> u32 {
        let mut state = lock(&self.state);
        let key = state.issue();
        let owner = Owner::Region { bindable, windows: 0 };
        state.entries.insert(key, Entry { grant, owner, cached_by: 0 });
        key
    }

    /// Revokes a region's key. If windows are bound to it, `force` revokes theirs too; without
    /// that, their number is the error.
    pub(crate) fn remove_region(&self, key: u32, force: bool) -> Result<(), usize> {
        let caches = lock(&self.revoking);
        let mut bound = Vec::new();
        let state = lock(&self.state);
        if let Some(&Entry { owner: Owner::Region { windows: count @ 1.., .. }, .. }) =
            state.entries.get(&key)
        {
            if !force {
                return Err(count);
            }
            bound.extend(state.entries.iter().filter_map(|(&window, entry)| {
                matches!(entry.owner, Owner::Window { region, .. } if region == key)
                    .then_some(window)
            }));
        }
        drop(state);
        for window_key in bound {
            self.revoke(&caches, window_key);
        }
        self.revoke(&caches, key);
        Ok(())
    }

    pub(crate) fn add_window(&self) -> u64 {
        let id = self.serial();
        lock(&self.state).windows.insert(id, None);
        id
    }

    pub(crate) fn remove_window(&self, id: u64) {
        let caches = lock(&self.revoking);
        let key = lock(&self.state).windows.remove(&id).flatten();
        if let Some(key) = key {
            self.revoke(&caches, key);
        }
    }

    fn revoke(&self, caches: &Caches, key: u32) {
        // The table goes first, so that no cache can copy the key again. Its lock is released
        // before a cache's is taken, as the lock order demands.
        let cached_by = lock(&self.state).remove(key);
        for (_, cached) in caches.iter().filter(|(slot, _)| cached_by >> (slot % 64) & 1 != 0) {
            cached.lock().remove(&key);
        }
    }

    fn bind(&self, bind: &Bind, accessor: Accessor) -> Result<(), &'static str> {
        let caches = lock(&self.revoking);
        let former = *lock(&self.state).windows.get(&bind.window).ok_or("it has been freed")?;
        match (bind.kind, former) {
            (WindowKind::Type2, Some(_)) => return Err("it is still bound"),
            (WindowKind::Type1, Some(key)) => self.revoke(&caches, key),
            (_, None) => {}
        }
        // Binding a type-1 window to no bytes only unbinds it.
        if bind.len == 0 && bind.kind == WindowKind::Type1 {
            return Ok(());
        }
        let mut state = lock(&self.state);
        if state.entries.contains_key(&bind.key) {
            return Err("its new key is in use");
        }
        let Some(Entry { grant, owner: Owner::Region { bindable, windows }, .. }) =
            state.entries.get_mut(&bind.region)
        else {
            return Err("the region has been deregistered");
        };
        grant.admit(accessor).map_err(|_| "the region belongs to another domain")?;
        if !bindable.ok_or("the region was not registered as bindable")?.contains(bind.access) {
            return Err("the region is read-only");
        }
        if bind.offset.checked_add(bind.len).is_none_or(|end| end > grant.len) {
            return Err("the range lies outside the region");
        }
        *windows += 1;
        let grant = Grant {
            start: grant.start + bind.offset as usize,
            address: grant.address.wrapping_add(bind.offset),
            len: bind.len,
            access: bind.access,
            domain: accessor.domain,
            qp: (bind.kind == WindowKind::Type2).then_some(accessor.qp),
        };
        let owner = Owner::Window { id: bind.window, region: bind.region };
        state.entries.insert(bind.key, Entry { grant, owner, cached_by: 0 });
        state.windows.insert(bind.window, Some(bind.key));
        Ok(())
    }
}

/// One engine's copies of the grants that its peers have used.
#[derive(Debug)]
pub(crate) struct KeyCache {
    table: Arc<KeyTable>,
    cached: Arc<CachedGrants>,
    slot: usize,
}

impl KeyCache {
    pub(crate) fn new(table: Arc<KeyTable>) -> Self {
        let cached = Arc::<CachedGrants>::default();
        cached.lock().reserve(16);
        let slot = lock(&table.revoking).insert(Arc::clone(&cached));
        Self { table, cached, slot }
    }

    pub(crate) fn table(&self) -> &Arc<KeyTable> {
        &self.table
    }

    pub(crate) fn guard(&self, accessor: Accessor) -> KeyGuard<'_> {
        KeyGuard { cache: self, accessor, held: None, latest: None }
    }
}

impl Drop for KeyCache {
    fn drop(&mut self) {
        lock(&self.table.revoking).remove(self.slot);
    }
}

/// One connection's use of keys for a short while. It locks the cache at the first key, and what it
/// has resolved stays valid until it is released or dropped.
pub(crate) struct KeyGuard<'a> {
    cache: &'a KeyCache,
    accessor: Accessor,
    held: Option<MutexGuard<'a, KeyMap<Grant>>>,
    latest: Option<(u32, Grant)>,
}

impl<'a> KeyGuard<'a> {
    /// Checks the key, its domain, the rights and the bounds, and returns where the range is.
    #[inline(always)]
    pub(crate) fn resolve(
        &mut self,
        key: u32,
        address: u64,
        len: u32,
        access: Access,
    ) -> Result<*mut u8, Fault> {
        let grant = match &self.latest {
            Some((latest, grant)) if *latest == key => grant,
            _ => self.look_up(key)?,
        };
        if !grant.access.contains(access) {
            return Err(Fault::RIGHTS);
        }
        // The address and the length are the peer's, so no sum may wrap.
        let end = address.checked_sub(grant.address).and_then(|at| at.checked_add(len.into()));
        match end {
            Some(end) if end <= grant.len => {
                Ok(std::ptr::with_exposed_provenance_mut(grant.start + end as usize - len as usize))
            }
            _ if address.checked_add(len.into()).is_none() => Err(Fault::WRAP),
            _ => Err(Fault::BOUNDS),
        }
    }

    fn look_up(&mut self, key: u32) -> Result<&Grant, Fault> {
        let cache = self.cache;
        let accessor = self.accessor;
        let cached = self.hold();
        let grant = match cached.get(&key) {
            Some(grant) => grant.admit(accessor).map(|()| *grant)?,
            None => {
                let mut state = lock(&cache.table.state);
                let entry = state.entries.get_mut(&key).ok_or(Fault::KEY)?;
                entry.grant.admit(accessor)?;
                // This is set under the table's lock, so a revocation either sees it or has already
                // removed the key.
                entry.cached_by |= 1 << (cache.slot % 64);
                cached.insert(key, entry.grant);
                entry.grant
            }
        };
        Ok(&self.latest.insert((key, grant)).1)
    }

    fn hold(&mut self) -> &mut MutexGuard<'a, KeyMap<Grant>> {
        self.held.get_or_insert_with(|| self.cache.cached.lock())
    }

    pub(crate) fn gpu_staging(&self) -> &'a GpuStaging {
        &self.cache.table.gpu_staging
    }

    /// Whether anything that it has resolved is still protected.
    pub(crate) fn is_held(&self) -> bool {
        self.held.is_some()
    }

    /// Lets revocations go ahead. What it has resolved must not be used again.
    pub(crate) fn release(&mut self) {
        self.latest = None;
        self.held = None;
    }

    /// Revokes the key of a type-2 window of this connection. No other cache can have a copy.
    pub(crate) fn invalidate(&mut self, key: u32) -> Result<(), Fault> {
        let cache = self.cache;
        let accessor = self.accessor;
        self.latest = None;
        let cached = self.hold();
        let mut state = lock(&cache.table.state);
        let grant = state.entries.get(&key).ok_or(Fault::KEY)?.grant;
        grant.admit(accessor)?;
        // Only a type-2 window is tied to a QP. A peer must not invalidate an MR or a type-1
        // window.
        grant.qp.ok_or(Fault::CANNOT_INVALIDATE)?;
        cached.remove(&key);
        state.remove(key);
        Ok(())
    }

    /// Binds a window, or says why not. This [releases](Self::release) the guard.
    pub(crate) fn bind(&mut self, bind: &Bind) -> Result<(), &'static str> {
        self.release();
        self.cache.table.bind(bind, self.accessor)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn keys_do_not_repeat_and_follow_no_pattern() {
        let table = KeyTable::default();
        let other = KeyTable::default();
        let keys: Vec<u32> = (0..100_000).map(|_| table.issue()).collect();
        assert_eq!(keys.iter().collect::<HashSet<_>>().len(), keys.len());
        let steps: HashSet<u32> = keys.windows(2).map(|k| k[1].wrapping_sub(k[0])).collect();
        assert!(steps.len() > 99_900);
        assert_ne!([other.issue(), other.issue()], keys[..2]);
    }
}
