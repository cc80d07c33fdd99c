//! The counted range of memory behind every kind of buffer.
//!
//! The count is our own and not an `Arc`'s so that a slot can go back to where it came from whole,
//! and so that freezing and thawing allocate nothing.

mod reference;

use std::{
    ops::Deref,
    os::fd::BorrowedFd,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

pub(super) use self::reference::SlotRef;
use super::{
    Buffer,
    contents::Contents,
    count::Count,
    gpu::OnGpu,
    pool::{OneSlotCache, Slab},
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

/// The lkey of a slot's first MR, so that the usual post searches nothing. One of an MR with
/// on-demand paging is not kept here, as a post must check more of those.
#[derive(Clone, Copy, Default)]
pub(super) struct UsualKey {
    /// `None` if there is no such lkey.
    pub(super) domain: Option<DomainId>,
    pub(super) address: u64,
    pub(super) key: u32,
    pub(super) takes_receives: bool,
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
    pub(super) usual_key: UsualKey,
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
            usual_key: UsualKey::default(),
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
        let UsualKey { address, key, takes_receives, .. } = self.usual_key;
        if self.usual_key.domain == Some(domain) {
            Some(LocalKey { domain, address, key, takes_receives })
        } else {
            self.search(domain)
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
        let first = self.registrations().next().filter(|first| !first.options().on_demand);
        self.usual_key = first.map_or_else(UsualKey::default, |first| {
            let LocalKey { domain, address, key, takes_receives } = first.key_at(self.start);
            UsualKey { domain: Some(domain), address, key, takes_receives }
        });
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
