//! The same bytes under several rkeys: one for each card, or for each PD.
//!
//! Each further MR has a slot of its own over the same bytes, whose backing keeps the first slot. So
//! it is counted, posted and ended by itself, and a post finds its lkey with no search. The `unsafe`
//! code rests on exposed bytes never being borrowed, through any of those slots.

use std::{
    os::fd::BorrowedFd,
    ptr::NonNull,
    sync::{Arc, atomic::Ordering},
};

use pinwise_verbs::Source;

use super::{
    Buffer, Exposed, RegionOptions,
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
        // A device's memory is no allocation of ours, so this wraps.
        let start = ours.start.as_ptr().wrapping_add(span.offset);
        let start = NonNull::new(start).expect("the offset lies in the slot");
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
        let records = 2 * allocation(size_of_val(&**ours)) + allocation(16 + size_of::<Origin>());
        let records = domain.owner().charge_records(records, "a further MR")?;
        let pins =
            domain.supports(Features::PINS_MEMORY) && !options.resolve(access, false).on_demand;
        if pins {
            origin.pinned_by_others.fetch_add(1, Ordering::Relaxed);
        }
        let backing = Arc::new(Origin { slot: origin, pins, _records: records });
        // SAFETY: the backing keeps the bytes, and its registrations cover them. They are exposed, so
        // nothing borrows them, and the new slot is ours alone.
        unsafe {
            let mut slot = SlotRef::new(start, span.len, access_kind, backing);
            slot.get_unchecked_mut().never_inline = ours.never_inline;
            Ok(Self::new(slot, source, domain, access, options)?)
        }
    }
}
