//! The counted range of memory behind every kind of buffer.
//!
//! The count is our own and not an `Arc`'s so that a slot can go back to where it came from whole,
//! and so that freezing and thawing allocate nothing.
//!
//! [`SlotRef`] is a hand-written shared pointer, and is `unsafe` throughout. Dropping the last
//! reference ends the slot's own MRs and returns it to its backing: a pool, an arena, a cache or a
//! foreign owner.

use std::{
    mem,
    ops::Deref,
    os::fd::BorrowedFd,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use super::{
    Buffer,
    contents::Contents,
    count::Count,
    gpu::OnGpu,
    pool::{OneSlotCache, Slab, ThinPointer},
    registration::{KEY_RECORDS, LocalKey, Range, Registration, Residency, end_all},
};
use crate::{Charge, Domain, Result, device::DomainId};

/// Whatever keeps slots' memory mapped. It is dropped after the last of them.
pub(super) trait Backing: Send + Sync {
    /// Registrations that cover every slot that it backs, and grant peers nothing.
    fn registrations(&self) -> &[Registration] {
        &[]
    }

    /// The charge for the mapping, if the library made it.
    fn mapping_charge(&self) -> Option<&Charge> {
        None
    }

    /// The charge for memory that came from outside the library, which its MRs share.
    fn residency(&self) -> Option<&Residency> {
        None
    }

    /// The slot whose bytes these are, if they are [exposed once more](super::sharing).
    fn origin(&self) -> Option<&SlotRef> {
        None
    }

    /// The dma-buf that the memory lies in, and its offset there.
    fn dma_buf(&self) -> Option<(BorrowedFd<'_>, u64)> {
        None
    }

    /// The memory, if it is a GPU's.
    fn gpu(&self) -> Option<&OnGpu> {
        None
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

/// A slot's backing. A pool's is told apart, as its slots go back by a shorter path.
enum SlotBacking {
    Pool(Arc<Slab>),
    Other(Arc<dyn Backing>),
}

impl Deref for SlotBacking {
    type Target = dyn Backing;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Pool(slab) => &**slab,
            Self::Other(backing) => &**backing,
        }
    }
}

/// What the processor may do with a slot's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AccessKind {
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
    pub(super) access_kind: AccessKind,
    /// A driver must not copy it with the processor, as it does for an inline send.
    pub(super) never_inline: bool,
    /// The MRs of further slots over its bytes that pin them.
    pub(super) pinned_by_others: AtomicU32,
    /// The lkey of its first MR, so that the usual post searches nothing.
    key: Option<LocalKey>,
    /// The next buffer of the same request, or of the same free list in a pool.
    pub(super) next: Option<Buffer>,
    /// Registrations of this slot alone. While it is exposed, the last is the one that peers use.
    own: Vec<Registration>,
    backing: SlotBacking,
    /// Where a pool's slot goes back by the shortest path: the one-slot cache of the thread that
    /// took it. It is `None` while the slot has registrations of its own, which must be ended
    /// first.
    one_slot: Option<NonNull<OneSlotCache<Buffer>>>,
}

// SAFETY: `one_slot` is `Sync`, and `start` is plain memory, both of which `backing`, which is
// `Send`, keeps alive.
unsafe impl Send for Slot {}
// SAFETY: a shared slot changes only its atomic count. The handles rule who touches the bytes.
unsafe impl Sync for Slot {}

impl Slot {
    /// A slot whose length is its capacity.
    ///
    /// # Safety
    ///
    /// While `backing` lives, and until it reclaims the slot, `capacity` bytes at `start` are
    /// initialised and may be used as `access_kind` says, and `backing`'s registrations cover them.
    /// They are zeros, or come from the slot's first holder.
    pub(super) unsafe fn new(
        start: NonNull<u8>,
        capacity: usize,
        access_kind: AccessKind,
        backing: Arc<dyn Backing>,
    ) -> Box<Self> {
        Self::with_backing(
            start,
            capacity,
            Contents::full(capacity),
            access_kind,
            SlotBacking::Other(backing),
        )
    }

    fn with_backing(
        start: NonNull<u8>,
        capacity: usize,
        contents: Contents,
        access_kind: AccessKind,
        backing: SlotBacking,
    ) -> Box<Self> {
        let mut slot = Box::new(Self {
            references: Count::one(),
            start,
            capacity,
            contents,
            access_kind,
            never_inline: access_kind == AccessKind::Device,
            pinned_by_others: AtomicU32::new(0),
            key: None,
            next: None,
            own: Vec::new(),
            backing,
            one_slot: None,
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
        match &self.backing {
            SlotBacking::Pool(slab) => Some(slab),
            SlotBacking::Other(_) => None,
        }
    }

    /// # Safety
    ///
    /// `one_slot` is one of the slot's class in its own pool, and the slot has no registrations of
    /// its own.
    #[inline]
    pub(super) unsafe fn set_one_slot(&mut self, one_slot: Option<&OneSlotCache<Buffer>>) {
        self.one_slot = one_slot.map(NonNull::from);
    }

    /// Its first `len` bytes, to register.
    pub(super) fn range(&self, len: usize) -> Range<'static> {
        let foreign = self.backing.residency().is_some();
        let gpu = self.gpu().map(|on_gpu| on_gpu.path);
        Range { records: KEY_RECORDS, gpu, ..Range::host(self.start, len, foreign) }
    }

    pub(super) fn gpu(&self) -> Option<&OnGpu> {
        self.backing.gpu()
    }

    pub(super) fn backing(&self) -> &dyn Backing {
        &*self.backing
    }

    /// Whether a device holds on to its pages, through this slot or another over the same bytes.
    pub(super) fn is_pinned(&self) -> bool {
        self.registrations().any(|it| it.pins)
            || self.pinned_by_others.load(Ordering::Relaxed) > 0
            || self.backing.origin().is_some_and(|origin| origin.is_pinned())
    }

    /// Another slot over the same bytes, with none of this one's MRs.
    ///
    /// # Safety
    ///
    /// The bytes are never borrowed, and the backing keeps them for as long as it lives.
    pub(super) unsafe fn twin(&self) -> SlotRef {
        let SlotBacking::Other(backing) = &self.backing else {
            unreachable!("a pool reclaims its slots");
        };
        // SAFETY: the caller's promise.
        unsafe { SlotRef::new(self.start, self.capacity, self.access_kind, backing.clone()) }
    }

    pub(super) fn is_anonymous(&self) -> bool {
        self.backing.is_anonymous()
    }

    pub(super) fn registrations(&self) -> impl Iterator<Item = &Registration> {
        self.backing.registrations().iter().chain(&self.own)
    }

    pub(super) fn mapping_charge(&self) -> Option<&Charge> {
        self.backing.mapping_charge()
    }

    /// Makes one more MR within the slot, charged to the domain's owner.
    ///
    /// The slot's mapping and its other MRs cannot go while it lives. So if the new MR could never
    /// fit beside those, the refusal is final.
    ///
    /// # Safety
    ///
    /// As for [`Registration::new`].
    pub(super) unsafe fn register(
        &self,
        domain: &Domain,
        mut range: Range<'_>,
        options: pinwise_verbs::RegionOptions,
    ) -> Result<Registration> {
        // Foreign memory is charged with its first MR.
        let residency = self.backing.residency();
        let paid = residency.and_then(|it| it.covering(&range)).filter(|_| !options.on_demand);
        range.foreign &= paid.is_none();
        // SAFETY: the caller's promise.
        let mut registration =
            unsafe { Registration::new(domain, range, options) }.map_err(|error| {
                let resident = residency.and_then(Residency::charge);
                let charges = self.registrations().map(Registration::charge);
                let charges = charges.chain(self.mapping_charge()).chain(resident.as_deref());
                let beside: Vec<_> = charges.map(Charge::held).collect();
                domain.owner().escalate(error, range.cost(domain, options.on_demand), &beside)
            })?;
        if let Some(residency) = residency {
            residency.join(&mut registration, paid);
        }
        Ok(registration)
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
        // The shortest path back to a pool would leave this MR registered.
        self.one_slot = None;
        self.own.reserve_exact(1);
        self.own.push(registration);
        self.refresh_key();
    }

    pub(super) fn last(&self) -> Option<&Registration> {
        self.own.last()
    }

    /// Lets go of what its last holder left on it, and says whether its backing may have it back.
    #[cold]
    fn strip(&mut self) -> bool {
        self.next = None;
        if self.own.is_empty() || self.backing.keeps_registrations() {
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
        if let Some(last) = self.own.last_mut() {
            last.end()?;
        }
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
        access_kind: AccessKind,
        backing: Arc<dyn Backing>,
    ) -> Self {
        // SAFETY: the caller's promise.
        Self::revive(unsafe { Slot::new(start, capacity, access_kind, backing) })
    }

    /// As [`new`](Self::new), for private bytes that go back to a pool. The slot is empty, so
    /// unless it `is_fresh` they may be anything.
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
        Self::revive(Slot::with_backing(
            start,
            capacity,
            contents,
            AccessKind::Private,
            SlotBacking::Pool(slab),
        ))
    }

    /// The only reference to a slot that its backing has reclaimed.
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

    /// Frees the slot without offering it to its backing.
    ///
    /// # Safety
    ///
    /// Nothing else refers to the slot, and it has no registrations of its own.
    pub(super) unsafe fn destroy(self) {
        // SAFETY: it came from `Box::leak`, and the caller promises that it is ours alone.
        drop(unsafe { Box::from_raw(mem::ManuallyDrop::new(self).0.as_ptr()) });
    }

    /// Leaves a pool's slot in its one-slot cache, if nothing more needs doing, and says whether it
    /// did.
    ///
    /// # Safety
    ///
    /// Nothing else refers to the slot, and if this succeeds it is not used again.
    #[inline]
    unsafe fn put_in_one_slot(mut raw: NonNull<Slot>) -> bool {
        // SAFETY: the caller's promise.
        let slot = unsafe { raw.as_mut() };
        let Some(one_slot) = slot.one_slot else { return false };
        if slot.next.is_some() || slot.slab().is_none_or(Slab::is_spare) {
            return false;
        }
        slot.contents = Contents::empty(0);
        // SAFETY: the slot keeps its cache alive until it has been handed over.
        let one_slot = unsafe { one_slot.as_ref() };
        // SAFETY: a pool's slot is private, and one that has a cache has no MR through which a peer
        // reaches it.
        let buffer = unsafe { Buffer::from_slot_unchecked(Self(raw)) };
        // A buffer that does not go in is forgotten, since the caller releases the slot instead.
        one_slot.put(buffer).map_err(mem::forget).is_ok()
    }

    /// # Safety
    ///
    /// Nothing else refers to the slot, and it is not used again.
    #[inline(never)]
    unsafe fn release(mut raw: NonNull<Slot>) {
        // SAFETY: the caller's promise.
        let slot = unsafe { raw.as_mut() };
        if (slot.next.is_some() || !slot.own.is_empty()) && !slot.strip() {
            // A device may still reach the bytes, so they and their backing stay for good.
            return;
        }
        // The bytes are not cleared. The next holder just cannot see them.
        slot.contents = Contents::empty(0);
        match &slot.backing {
            SlotBacking::Pool(_) => {
                // SAFETY: a pool's slot is private, and with its own registrations ended no peer
                // can reach it.
                Slab::take_back(unsafe { Buffer::from_slot_unchecked(Self(raw)) });
            }
            SlotBacking::Other(backing) => {
                // SAFETY: it came from `Box::leak`, and is ours alone. The clone keeps the backing
                // alive through a call that may drop the slot.
                backing.clone().reclaim(unsafe { Box::from_raw(raw.as_ptr()) })
            }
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

impl ThinPointer for SlotRef {
    #[inline]
    fn into_raw(self) -> NonNull<()> {
        mem::ManuallyDrop::new(self).0.cast()
    }

    #[inline]
    unsafe fn from_raw(pointer: NonNull<()>) -> Self {
        Self(pointer.cast())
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
                if !Self::put_in_one_slot(self.0) {
                    Self::release(self.0);
                }
            }
        }
    }
}
