//! The counted references to a slot.
//!
//! [`SlotRef`] is a hand-written shared pointer, and is `unsafe` throughout. Dropping the last
//! reference ends the slot's own MRs and returns it to its backing: a pool, an arena, a cache or a
//! foreign owner.

use std::{mem, ops::Deref, ptr::NonNull, sync::Arc};

use super::{AccessKind, Backing, Slot, SlotBacking};
use crate::memory::{
    Buffer,
    contents::Contents,
    pool::{Slab, ThinPointer},
};

/// One counted reference to a slot.
pub(in crate::memory) struct SlotRef(NonNull<Slot>);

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
    pub(in crate::memory) unsafe fn new(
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
    pub(in crate::memory) unsafe fn pooled(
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
    pub(in crate::memory) fn revive(slot: Box<Slot>) -> Self {
        Self(NonNull::from(Box::leak(slot)))
    }

    #[inline]
    pub(in crate::memory) fn as_ptr(&self) -> *const Slot {
        self.0.as_ptr()
    }

    /// Drops it, with no call unless it is the last reference.
    #[inline(always)]
    pub(in crate::memory) fn drop_inline(self) {
        let this = mem::ManuallyDrop::new(self);
        if this.references.remove_shared() {
            std::hint::cold_path();
            // SAFETY: the count is left at one, for the reference that is given up here.
            unsafe { Self::give_up(this.0) };
        }
    }

    /// # Safety
    ///
    /// The caller owns a reference to the slot, and does not use it again.
    #[inline(never)]
    unsafe fn give_up(raw: NonNull<Slot>) {
        // SAFETY: the caller's promise keeps the slot alive.
        if unsafe { raw.as_ref() }.references.remove() {
            // SAFETY: ours was the last reference, and every other holder's use happened before.
            unsafe {
                if !Self::put_in_one_slot(raw) {
                    Self::release(raw);
                }
            }
        }
    }

    /// The slot, if nothing else refers to it.
    #[inline]
    pub(in crate::memory) fn get_mut(&mut self) -> Option<&mut Slot> {
        let only = self.references.is_one();
        // SAFETY: no other reference exists, and none can be made while ours is borrowed.
        only.then(|| unsafe { self.get_unchecked_mut() })
    }

    /// # Safety
    ///
    /// Nothing else refers to the slot.
    #[inline]
    pub(in crate::memory) unsafe fn get_unchecked_mut(&mut self) -> &mut Slot {
        // SAFETY: the caller's promise.
        unsafe { self.0.as_mut() }
    }

    /// Frees the slot without offering it to its backing.
    ///
    /// # Safety
    ///
    /// Nothing else refers to the slot, and it has no registrations of its own.
    pub(in crate::memory) unsafe fn destroy(self) {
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
    // Passing the pointer by value lets whatever holds this reference stay in registers.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is such a reference.
        unsafe { Self::give_up(self.0) };
    }
}
