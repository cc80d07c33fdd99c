//! The same bytes under several rkeys: one for each card, or for each PD.
//!
//! Each further MR has a slot of its own over the same bytes, whose backing keeps the first slot. So
//! it is counted, posted and ended by itself, and a post finds its lkey with no search. The `unsafe`
//! code rests on every such slot being of the first one's kind: exposed bytes are never borrowed, and
//! frozen ones never written.

use std::{
    os::fd::BorrowedFd,
    ptr::NonNull,
    sync::{Arc, atomic::Ordering},
};

use pinwise_verbs::Source;

use super::{
    Buffer, Exposed, Frozen, RegionOptions,
    parts::Span,
    registration::{Registration, Residency},
    slot::{AccessKind, Backing, SlotRef},
};
use crate::{Access, Charge, Domain, Features, Result, budget::allocation};

/// The backing of a further MR's slot.
struct Origin {
    slot: SlotRef,
    /// The MR counts in the origin's `pinned_by_others`.
    pins: bool,
    /// For this, and for the slot.
    _records: Charge,
}

impl Backing for Origin {
    fn registrations(&self) -> &[Registration] {
        self.slot.backing().registrations()
    }

    fn mapping_charge(&self) -> Option<&Charge> {
        self.slot.mapping_charge()
    }

    fn residency(&self) -> Option<&Residency> {
        self.slot.backing().residency()
    }

    fn is_anonymous(&self) -> bool {
        self.slot.is_anonymous()
    }

    fn origin(&self) -> Option<&SlotRef> {
        Some(&self.slot)
    }

    fn dma_buf(&self) -> Option<(BorrowedFd<'_>, u64)> {
        self.slot.backing().dma_buf()
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        if self.pins {
            self.slot.pinned_by_others.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

/// The address of a span's first byte.
fn start_of(span: Span<'_>) -> NonNull<u8> {
    // A device's memory is no allocation of ours, so this wraps.
    let start = span.slot.start.as_ptr().wrapping_add(span.offset);
    NonNull::new(start).expect("the offset lies in the slot")
}

/// A new slot over `span`, which keeps `origin`, for an MR of `domain`.
///
/// # Safety
///
/// `origin` keeps the span's bytes, which may be used as `access_kind` says while it is shared.
unsafe fn further_slot(
    span: Span<'_>,
    origin: SlotRef,
    access_kind: AccessKind,
    domain: &Domain,
    on_demand: bool,
) -> Result<SlotRef> {
    // The origin may be a new slot too, and an `Arc` has two counts.
    let records = 2 * allocation(size_of_val(&*origin)) + allocation(16 + size_of::<Origin>());
    let records = domain.owner().charge_records(records, "a further MR")?;
    let pins = domain.supports(Features::PINS_MEMORY) && !on_demand;
    if pins {
        origin.pinned_by_others.fetch_add(1, Ordering::Relaxed);
    }
    let backing = Arc::new(Origin { slot: origin, pins, _records: records });
    // SAFETY: the caller's promise. The backing's registrations cover the bytes, and the new slot is
    // ours alone.
    unsafe {
        let mut slot = SlotRef::new(start_of(span), span.len, access_kind, backing);
        slot.get_unchecked_mut().never_inline = span.slot.never_inline;
        Ok(slot)
    }
}

impl Frozen {
    /// The same bytes, to be posted on `domain`'s connections, with no copy.
    ///
    /// It is a clone if they [are registered](Self::is_registered) there. Otherwise it has an MR of
    /// this slice (`ibv_reg_mr`), which ends with it. That is charged as in [`Exposed::expose`].
    #[doc(alias = "ibv_reg_mr")]
    pub fn registered(&self, domain: &Domain) -> Result<Self> {
        if self.is_registered(domain) {
            return Ok(self.clone());
        }
        let span = self.span();
        let origin = span.slot.backing().origin().unwrap_or(span.slot).clone();
        let options = RegionOptions::new().resolve(Access::empty(), true);
        // SAFETY: the origin cannot thaw while the new slot refers to it. That slot is ours alone, and
        // ends its MR, through which the device only reads, before it lets go.
        unsafe {
            let mut slot = further_slot(span, origin, AccessKind::ReadOnly, domain, false)?;
            let registration = slot.register(domain, slot.range(span.len), options)?;
            slot.get_unchecked_mut().push(registration);
            Ok(Self::new(slot))
        }
    }
}

impl Buffer {
    /// Turns its bytes in use into [`Exposed`] memory that has no MR or rkey yet, to be
    /// [exposed](Exposed::expose) through any number of cards and PDs.
    ///
    /// It stays tied to none of them, so each can be lost or revoked by itself.
    /// [`Exposed::revoke`] gives the buffer back once they are all gone.
    pub fn share(self) -> Exposed {
        let slot = self.freeze().span().slot.clone();
        // SAFETY: the buffer is given up, and the frozen view has gone unread.
        unsafe { Exposed::unregistered(slot) }
    }
}

impl Exposed {
    /// Exposes the same bytes once more, as an MR of `domain` with an rkey and rights of its own.
    ///
    /// The domain may be of any card. The result is posted on that domain's connections, and its rkey
    /// opens only this slice. It ends when the result is [deregistered](Self::deregister) or dropped,
    /// whatever becomes of the other MRs. The memory stays until the last of them has gone.
    ///
    /// The budget is charged for the bytes once, and under 1 KiB for each MR. But the kernel counts
    /// every MR's pages against the locked-memory limit, so [`Domain::lockable`] falls each time.
    ///
    /// If `self` came from [`Buffer::expose`], the result also keeps that first rkey open, as a clone
    /// would. Start from [`Buffer::share`] to avoid that.
    ///
    /// ```
    /// use pinwise::{Access, Buffer, Device};
    ///
    /// # fn main() -> pinwise::Result<()> {
    /// let cards = [Device::open("soft")?, Device::open("soft")?];
    /// let memory = Buffer::from(vec![7; 1 << 20]).share();
    /// let first = memory.expose(cards[0].domain(), Access::READ)?;
    /// let second = memory.expose(cards[1].domain(), Access::READ)?;
    /// first.deregister()?;
    /// assert_eq!(second.remote().len(), 1 << 20);
    /// # Ok(()) }
    /// ```
    #[doc(alias("ibv_reg_mr", "multi-rail"))]
    pub fn expose(&self, domain: &Domain, access: Access) -> Result<Self> {
        self.expose_with(domain, access, RegionOptions::new())
    }

    /// As [`expose`](Self::expose), with the registration's attributes.
    pub fn expose_with(
        &self,
        domain: &Domain,
        access: Access,
        options: RegionOptions,
    ) -> Result<Self> {
        let span = self.span();
        let ours = span.slot;
        if let Some(on_gpu) = ours.gpu() {
            // Another device may need another path to it.
            let memory = on_gpu.memory.slice(span.offset..span.offset + span.len)?;
            return Self::from_gpu(&memory, domain, access, options);
        }
        let origin = match ours.backing().origin() {
            Some(origin) => origin.clone(),
            None if ours.access_kind == AccessKind::Private => ours.clone(),
            // SAFETY: memory that never was a buffer belongs to its backing and not to one slot.
            None => unsafe { ours.twin() },
        };
        let start = start_of(span);
        let source = match ours.backing().dma_buf() {
            Some((fd, base)) => {
                let within = start.addr().get() - origin.start.addr().get();
                Source::DmaBuf { fd, offset: base + within as u64 }
            }
            None => {
                Source::Address { start, host_accessible: ours.access_kind != AccessKind::Device }
            }
        };
        // The new slot must never turn into a buffer: others reach its bytes.
        let access_kind = match ours.access_kind {
            AccessKind::Private => AccessKind::Shared,
            other => other,
        };
        let on_demand = options.resolve(access, false).on_demand;
        // SAFETY: the bytes are exposed, so nothing borrows them, and the new slot is ours alone.
        unsafe {
            let slot = further_slot(span, origin, access_kind, domain, on_demand)?;
            Ok(Self::new(slot, source, domain, access, options)?)
        }
    }
}
