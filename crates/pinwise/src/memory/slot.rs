//! The counted range of memory behind every kind of buffer.
//!
//! The count is our own and not an `Arc`'s so that a slot can go back to where it came from whole,
//! and so that freezing and thawing allocate nothing.

use std::{mem, ops::Deref, ptr::NonNull, sync::Arc};

use super::{
    Buffer,
    contents::Contents,
    count::Count,
    pool::{Front, Slab, Word},
    registration::{KEY_RECORDS, LocalKey, Range, Registration, end_all},
};
use crate::{Charge, Domain, Result, device::DomainId};

/// Whatever keeps slots' memory mapped. It is dropped after the last of them.
pub(super) trait Home: Send + Sync {
    /// Registrations that cover every slot of this home, and grant peers nothing.
    fn registrations(&self) -> &[Registration] {
        &[]
    }

    /// The charge for the mapping, if the library made it.
    fn mapping_charge(&self) -> Option<&Charge> {
        None
    }

    /// Whether the memory came from outside the library.
    fn is_foreign(&self) -> bool {
        false
    }

    /// Whether the memory is private and anonymous, the only kind whose pages the kernel frees and
    /// refills with zeros when they are dropped from the mapping.
    fn is_anonymous(&self) -> bool {
        false
    }

    /// Whether it takes slots back with their own registrations, which it then answers for.
    fn keeps_registrations(&self) -> bool {
        false
    }

    /// Takes back a slot that nothing refers to and that, unless it
    /// [keeps registrations](Self::keeps_registrations), no device or peer can reach.
    fn reclaim(&self, slot: Box<Slot>) {
        drop(slot);
    }
}

/// A slot's home. A pool's is told apart, as its slots go back by a shorter path.
enum Origin {
    Pool(Arc<Slab>),
    Other(Arc<dyn Home>),
}

impl Deref for Origin {
    type Target = dyn Home;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Pool(slab) => &**slab,
            Self::Other(home) => &**home,
        }
    }
}

/// What the processor may do with a slot's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    /// Ours alone: they may be a `&mut [u8]`.
    Private,
    /// Read and write them, but others may too, so never through a reference.
    Shared,
    /// Read them. The device may not write them either.
    ReadOnly,
    /// Nothing: only a device reaches them.
    Device,
}

pub(super) struct Slot {
    references: Count,
    pub(super) start: NonNull<u8>,
    pub(super) capacity: usize,
    pub(super) contents: Contents,
    pub(super) reach: Reach,
    /// A driver must not copy it with the processor, as it does for an inline send.
    pub(super) never_inline: bool,
    /// The key of its first registration, so that the usual post searches nothing.
    key: Option<LocalKey>,
    /// The next buffer of the same request, or of the same shelf in a pool.
    pub(super) next: Option<Buffer>,
    /// Registrations of this slot alone. While it is exposed, the last is the one that peers use.
    own: Vec<Registration>,
    home: Origin,
    /// Where a pool's slot goes back by the shortest path: before the shelf of the thread that took it.
    /// It is `None` while the slot has registrations of its own, which must be ended first.
    front: Option<NonNull<Front<Buffer>>>,
}

// SAFETY: `front` is `Sync`, and `start` is plain memory, both of which `home`, which is `Send`, keeps alive.
unsafe impl Send for Slot {}
// SAFETY: a shared slot changes only its atomic count. The handles rule who touches the bytes.
unsafe impl Sync for Slot {}

impl Slot {
    /// A slot whose length is its capacity.
    ///
    /// # Safety
    ///
    /// While `home` lives, and until it reclaims the slot, `capacity` bytes at `start` are
    /// initialised and may be used as `reach` says, and `home`'s registrations cover them. They
    /// are zeros, or come from the slot's first holder.
    pub(super) unsafe fn new(
        start: NonNull<u8>,
        capacity: usize,
        reach: Reach,
        home: Arc<dyn Home>,
    ) -> Box<Self> {
        Self::from_origin(start, capacity, Contents::full(capacity), reach, Origin::Other(home))
    }

    fn from_origin(
        start: NonNull<u8>,
        capacity: usize,
        contents: Contents,
        reach: Reach,
        home: Origin,
    ) -> Box<Self> {
        let mut slot = Box::new(Self {
            references: Count::one(),
            start,
            capacity,
            contents,
            reach,
            never_inline: reach == Reach::Device,
            key: None,
            next: None,
            own: Vec::new(),
            home,
            front: None,
        });
        slot.refresh_key();
        slot
    }

    /// The bytes in use.
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.contents.len()
    }

    /// The key by which requests in `domain` name the first byte.
    #[inline]
    pub(super) fn key(&self, domain: DomainId) -> Option<LocalKey> {
        match self.key {
            Some(key) if key.domain == domain => Some(key),
            _ => self.search(domain),
        }
    }

    fn search(&self, domain: DomainId) -> Option<LocalKey> {
        self.registrations().find(|r| r.domain() == domain).map(|r| r.key_at(self.start))
    }

    /// Its slab, if it is a pool's.
    #[inline]
    pub(super) fn slab(&self) -> Option<&Slab> {
        match &self.home {
            Origin::Pool(slab) => Some(slab),
            Origin::Other(_) => None,
        }
    }

    /// # Safety
    ///
    /// `front` is one of the slot's class in its own pool, and the slot has no registrations of its own.
    #[inline]
    pub(super) unsafe fn set_front(&mut self, front: Option<&Front<Buffer>>) {
        self.front = front.map(NonNull::from);
    }

    /// Its first `len` bytes, to register.
    pub(super) fn range(&self, len: usize) -> Range<'static> {
        Range { records: KEY_RECORDS, ..Range::host(self.start, len, self.home.is_foreign()) }
    }

    pub(super) fn is_anonymous(&self) -> bool {
        self.home.is_anonymous()
    }

    pub(super) fn registrations(&self) -> impl Iterator<Item = &Registration> {
        self.home.registrations().iter().chain(&self.own)
    }

    pub(super) fn mapping_charge(&self) -> Option<&Charge> {
        self.home.mapping_charge()
    }

    /// Makes one more MR within the slot, charged to the domain's owner.
    ///
    /// The slot's mapping and its other MRs cannot go while it lives. So if the new MR could never fit
    /// beside those, the refusal is final.
    ///
    /// # Safety
    ///
    /// As for [`Registration::new`].
    pub(super) unsafe fn register(
        &self,
        domain: &Domain,
        range: Range<'_>,
        options: pinwise_verbs::RegionOptions,
    ) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { Registration::new(domain, range, options) }.map_err(|error| {
            let charges =
                self.registrations().map(Registration::charge).chain(self.mapping_charge());
            let beside: Vec<_> = charges.map(Charge::held).collect();
            domain.owner().judge(error, range.cost(domain, options.on_demand), &beside)
        })
    }

    pub(super) fn has_own_registrations(&self) -> bool {
        !self.own.is_empty()
    }

    fn refresh_key(&mut self) {
        let key = self.registrations().next().map(|first| first.key_at(self.start));
        self.key = key;
    }

    /// Adds a registration that covers every byte that can be posted while it lasts.
    pub(super) fn push(&mut self, registration: Registration) {
        self.front = None;
        self.own.reserve_exact(1);
        self.own.push(registration);
        self.refresh_key();
    }

    pub(super) fn last(&self) -> Option<&Registration> {
        self.own.last()
    }

    /// Lets go of what its last holder left on it, and says whether its home may have it back.
    #[cold]
    fn strip(&mut self) -> bool {
        self.next = None;
        if self.own.is_empty() || self.home.keeps_registrations() {
            return true;
        }
        let ended = end_all(&mut self.own);
        // A slot may lie idle for long, and the list's room is not charged.
        self.own.shrink_to_fit();
        self.refresh_key();
        ended
    }

    /// Ends the registration that was added last, or leaves it in place.
    pub(super) fn pop(&mut self) -> Result<()> {
        self.own.last_mut().map_or(Ok(()), Registration::end)?;
        self.own.pop();
        self.refresh_key();
        Ok(())
    }
}

/// One counted reference to a slot.
pub(super) struct SlotRef(NonNull<Slot>);

// SAFETY: as for `Arc<Slot>`: the slot is `Send` and `Sync`, and its count is atomic.
unsafe impl Send for SlotRef {}
// SAFETY: as above.
unsafe impl Sync for SlotRef {}

impl SlotRef {
    /// The only reference to a new slot.
    ///
    /// # Safety
    ///
    /// As for [`Slot::new`].
    pub(super) unsafe fn new(
        start: NonNull<u8>,
        capacity: usize,
        reach: Reach,
        home: Arc<dyn Home>,
    ) -> Self {
        // SAFETY: the caller's promise.
        Self::revive(unsafe { Slot::new(start, capacity, reach, home) })
    }

    /// As [`new`](Self::new), for private bytes that go back to a pool. The slot is empty, so unless it
    /// `is_fresh` they may be anything.
    ///
    /// # Safety
    ///
    /// As for `new`, until the slot is [destroyed](Self::destroy).
    pub(super) unsafe fn pooled(
        start: NonNull<u8>,
        capacity: usize,
        is_fresh: bool,
        slab: Arc<Slab>,
    ) -> Self {
        let contents = Contents::empty(if is_fresh { capacity } else { 0 });
        Self::revive(Slot::from_origin(
            start,
            capacity,
            contents,
            Reach::Private,
            Origin::Pool(slab),
        ))
    }

    /// The only reference to a slot that its home has reclaimed.
    #[inline]
    pub(super) fn revive(slot: Box<Slot>) -> Self {
        Self(NonNull::from(Box::leak(slot)))
    }

    #[inline]
    pub(super) fn same(&self, other: &Self) -> bool {
        self.0 == other.0
    }

    /// The slot, if nothing else refers to it.
    #[inline]
    pub(super) fn get_mut(&mut self) -> Option<&mut Slot> {
        let only = self.references.is_one();
        // SAFETY: no other reference exists, and none can be made while ours is borrowed.
        only.then(|| unsafe { self.get_unchecked_mut() })
    }

    /// # Safety
    ///
    /// Nothing else refers to the slot.
    #[inline]
    pub(super) unsafe fn get_unchecked_mut(&mut self) -> &mut Slot {
        // SAFETY: the caller's promise.
        unsafe { self.0.as_mut() }
    }

    /// Frees the slot without offering it to its home.
    ///
    /// # Safety
    ///
    /// Nothing else refers to the slot, and it has no registrations of its own.
    pub(super) unsafe fn destroy(self) {
        // SAFETY: it came from `Box::leak`, and the caller promises that it is ours alone.
        drop(unsafe { Box::from_raw(mem::ManuallyDrop::new(self).0.as_ptr()) });
    }

    /// Leaves a pool's slot in its front, if nothing more needs doing, and says whether it did.
    ///
    /// # Safety
    ///
    /// Nothing else refers to the slot, and if this succeeds it is not used again.
    #[inline]
    unsafe fn put_in_front(mut raw: NonNull<Slot>) -> bool {
        // SAFETY: the caller's promise.
        let slot = unsafe { raw.as_mut() };
        let Some(front) = slot.front else { return false };
        if slot.next.is_some() || slot.slab().is_none_or(Slab::is_spare) {
            return false;
        }
        slot.contents = Contents::empty(0);
        // SAFETY: as in `release`. The slot keeps its front alive until it has been handed over.
        let (front, buffer) = unsafe { (front.as_ref(), Buffer::from_slot_unchecked(Self(raw))) };
        front.put(buffer).map_err(mem::forget).is_ok()
    }

    /// # Safety
    ///
    /// Nothing else refers to the slot, and it is not used again.
    #[inline(never)]
    unsafe fn release(mut raw: NonNull<Slot>) {
        // SAFETY: the caller's promise.
        let slot = unsafe { raw.as_mut() };
        if (slot.next.is_some() || !slot.own.is_empty()) && !slot.strip() {
            // A device may still reach the bytes, so they and their home stay for good.
            return;
        }
        slot.contents = Contents::empty(0);
        match &slot.home {
            Origin::Pool(_) => {
                // SAFETY: a pool's slot is private, and with its own registrations ended no peer
                // can reach it.
                Slab::take_back(unsafe { Buffer::from_slot_unchecked(Self(raw)) });
            }
            // SAFETY: it came from `Box::leak`, and is ours alone. The clone keeps the home alive
            // through a call that may drop the slot.
            Origin::Other(home) => home.clone().reclaim(unsafe { Box::from_raw(raw.as_ptr()) }),
        }
    }
}

impl Deref for SlotRef {
    type Target = Slot;

    #[inline]
    fn deref(&self) -> &Slot {
        // SAFETY: our share of the count keeps the slot alive.
        unsafe { self.0.as_ref() }
    }
}

impl Word for SlotRef {
    #[inline]
    fn into_word(self) -> NonNull<()> {
        mem::ManuallyDrop::new(self).0.cast()
    }

    #[inline]
    unsafe fn from_word(word: NonNull<()>) -> Self {
        Self(word.cast())
    }
}

impl Clone for SlotRef {
    #[inline]
    fn clone(&self) -> Self {
        self.references.add();
        Self(self.0)
    }
}

impl Drop for SlotRef {
    #[inline]
    fn drop(&mut self) {
        if self.references.remove() {
            // SAFETY: ours was the last reference, and every other holder's use happened before.
            unsafe {
                if !Self::put_in_front(self.0) {
                    Self::release(self.0);
                }
            }
        }
    }
}
