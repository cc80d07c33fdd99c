//! The device's keys, and each engine's view of them.
//!
//! The [`Table`] is the truth. An engine copies the grants that its peers use into its own
//! [`View`], and touches granted memory only while it holds that view's lock, which it takes once
//! for a whole [`Pass`] over a socket. Revoking a key removes it from the table and then from each
//! view that copied it, so it returns only when no pass can still be using the key, and it never
//! disturbs an engine that has not used it.
//!
//! Locks are taken in this order: `revoking`, a view, `state`.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, Hasher, RandomState},
    sync::{Arc, Mutex, MutexGuard},
};

use pinwise_base::sync::lock;
use pinwise_verbs::{Access, WindowKind};
use slab::Slab;

use crate::wire::terminate::Fault;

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

/// Who presents a key. Both numbers come from [`Table::serial`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Holder {
    pub(crate) domain: u64,
    pub(crate) qp: u64,
}

/// What a key allows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    /// Where the first byte is in this process, with exposed provenance.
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
    fn admit(&self, holder: Holder) -> Result<(), Fault> {
        let admitted = self.domain == holder.domain && self.qp.is_none_or(|qp| qp == holder.qp);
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
    /// Bit `n` is set if a view whose slot is `n` modulo 64 may have a copy.
    viewers: u64,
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
            if key > SINK_KEY && !self.entries.contains_key(&key) {
                return key;
            }
        }
    }

    /// Forgets a key, and returns its viewers.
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
        entry.viewers
    }
}

#[derive(Debug, Default)]
struct Copies {
    /// Held while waiting for `grants`, so that a busy engine cannot starve a revocation.
    turnstile: Mutex<()>,
    grants: Mutex<KeyMap<Grant>>,
}

impl Copies {
    fn lock(&self) -> MutexGuard<'_, KeyMap<Grant>> {
        let _turn = lock(&self.turnstile);
        lock(&self.grants)
    }
}

type Views = Slab<Arc<Copies>>;

/// All the keys of one device.
#[derive(Debug, Default)]
pub(crate) struct Table {
    /// Held from the start of a revocation until the views have been purged, so that whoever finds
    /// a key gone knows that it is out of use too.
    revoking: Mutex<Views>,
    state: Mutex<State>,
}

impl Table {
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
        state.entries.insert(key, Entry { grant, owner, viewers: 0 });
        key
    }

    /// Revokes a region's key. If windows are bound to it, `force` revokes theirs too; without
    /// that, their number is the error.
    pub(crate) fn remove_region(&self, key: u32, force: bool) -> Result<(), usize> {
        let views = lock(&self.revoking);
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
        bound.into_iter().chain([key]).for_each(|key| self.revoke(&views, key));
        Ok(())
    }

    pub(crate) fn add_window(&self) -> u64 {
        let id = self.serial();
        lock(&self.state).windows.insert(id, None);
        id
    }

    pub(crate) fn remove_window(&self, id: u64) {
        let views = lock(&self.revoking);
        let key = lock(&self.state).windows.remove(&id).flatten();
        key.into_iter().for_each(|key| self.revoke(&views, key));
    }

    fn revoke(&self, views: &Views, key: u32) {
        let viewers = lock(&self.state).remove(key);
        for (_, copies) in views.iter().filter(|(slot, _)| viewers >> (slot % 64) & 1 != 0) {
            copies.lock().remove(&key);
        }
    }

    fn bind(&self, bind: &Bind, holder: Holder) -> Result<(), &'static str> {
        let views = lock(&self.revoking);
        let former = *lock(&self.state).windows.get(&bind.window).ok_or("it has been freed")?;
        match (bind.kind, former) {
            (WindowKind::Type2, Some(_)) => return Err("it is still bound"),
            (WindowKind::Type1, Some(key)) => self.revoke(&views, key),
            (_, None) => {}
        }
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
        grant.admit(holder).map_err(|_| "the region belongs to another domain")?;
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
            domain: holder.domain,
            qp: (bind.kind == WindowKind::Type2).then_some(holder.qp),
        };
        let owner = Owner::Window { id: bind.window, region: bind.region };
        state.entries.insert(bind.key, Entry { grant, owner, viewers: 0 });
        state.windows.insert(bind.window, Some(bind.key));
        Ok(())
    }
}

/// One engine's copies of the grants that its peers have used.
#[derive(Debug)]
pub(crate) struct View {
    table: Arc<Table>,
    copies: Arc<Copies>,
    slot: usize,
}

impl View {
    pub(crate) fn new(table: Arc<Table>) -> Self {
        let copies = Arc::<Copies>::default();
        copies.lock().reserve(16);
        let slot = lock(&table.revoking).insert(Arc::clone(&copies));
        Self { table, copies, slot }
    }

    pub(crate) fn table(&self) -> &Arc<Table> {
        &self.table
    }

    pub(crate) fn pass(&self, holder: Holder) -> Pass<'_> {
        Pass { view: self, holder, held: None, latest: None }
    }
}

impl Drop for View {
    fn drop(&mut self) {
        lock(&self.table.revoking).remove(self.slot);
    }
}

/// One connection's use of keys for a short while. It locks the view at the first key, and what it
/// has resolved stays valid until it is released or dropped.
pub(crate) struct Pass<'a> {
    view: &'a View,
    holder: Holder,
    held: Option<MutexGuard<'a, KeyMap<Grant>>>,
    latest: Option<(u32, Grant)>,
}

impl<'a> Pass<'a> {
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
        let view = self.view;
        let holder = self.holder;
        let copies = self.hold();
        let grant = match copies.get(&key) {
            Some(grant) => grant.admit(holder).map(|()| *grant)?,
            None => {
                let mut state = lock(&view.table.state);
                let entry = state.entries.get_mut(&key).ok_or(Fault::KEY)?;
                entry.grant.admit(holder)?;
                entry.viewers |= 1 << (view.slot % 64);
                copies.insert(key, entry.grant);
                entry.grant
            }
        };
        Ok(&self.latest.insert((key, grant)).1)
    }

    fn hold(&mut self) -> &mut MutexGuard<'a, KeyMap<Grant>> {
        self.held.get_or_insert_with(|| self.view.copies.lock())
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

    /// Revokes the key of a type-2 window of this connection. No other view can have a copy.
    pub(crate) fn invalidate(&mut self, key: u32) -> Result<(), Fault> {
        let view = self.view;
        let holder = self.holder;
        self.latest = None;
        let copies = self.hold();
        let mut state = lock(&view.table.state);
        let grant = state.entries.get(&key).ok_or(Fault::KEY)?.grant;
        grant.admit(holder)?;
        grant.qp.ok_or(Fault::CANNOT_INVALIDATE)?;
        copies.remove(&key);
        state.remove(key);
        Ok(())
    }

    /// Binds a window, or says why not. This [releases](Self::release) the pass.
    pub(crate) fn bind(&mut self, bind: &Bind) -> Result<(), &'static str> {
        self.release();
        self.view.table.bind(bind, self.holder)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn keys_do_not_repeat_and_follow_no_pattern() {
        let table = Table::default();
        let other = Table::default();
        let keys: Vec<u32> = (0..100_000).map(|_| table.issue()).collect();
        assert_eq!(keys.iter().collect::<HashSet<_>>().len(), keys.len());
        let steps: HashSet<u32> = keys.windows(2).map(|k| k[1].wrapping_sub(k[0])).collect();
        assert!(steps.len() > 99_900);
        assert_ne!([other.issue(), other.issue()], keys[..2]);
    }
}
