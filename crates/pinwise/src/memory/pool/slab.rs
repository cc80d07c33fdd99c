//! A run of an arena's pages that is cut into slots of one class, and how those slots come back.
//!
//! Returning a buffer is on the hot path. It touches no reference count, which is what its `unsafe`
//! code is for.

use std::{
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use super::{
    Core,
    free_list::{Linked, Tier},
    thread_shard,
};
use crate::{
    Arena, Buffer, Charge,
    budget::attempt,
    memory::{
        arena::Piece,
        registration::Registration,
        slot::{Backing, Slot, SlotRef},
    },
};

/// Small slots are cut this many bytes at a time.
const LEAST: usize = 16 << 10;

/// What the allocator adds to each allocation, and an `Arc` to its value.
const OVERHEAD: usize = 16;

/// How a slab is cut.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) size: usize,
    pub(super) slots: usize,
    /// Whole base pages.
    pub(super) len: usize,
}

impl Shape {
    /// The slab by which a class grows.
    pub(super) fn step(size: usize, page: usize) -> Self {
        let len = (size * (LEAST / size).max(1)).next_multiple_of(page);
        Self { size, slots: len / size, len }
    }

    pub(super) fn exactly(size: usize, slots: usize, page: usize) -> Option<Self> {
        Some(Self { size, slots, len: size.checked_mul(slots)?.checked_next_multiple_of(page)? })
    }

    /// What the records of the slab and its slots take from the heap.
    pub(super) fn headers(self) -> usize {
        let slab = size_of::<Slab>() + size_of::<super::SlabEntry>() + 2 * OVERHEAD;
        self.slots.saturating_mul(size_of::<Slot>() + OVERHEAD).saturating_add(slab)
    }
}

/// Room for a slab.
pub(super) struct Placement {
    /// The number of the arena that it was cut from.
    pub(super) generation: u64,
    pub(super) piece: Piece,
}

/// Its pages go back to the arena when the last of its slots is destroyed.
pub(in crate::memory) struct Slab {
    /// Recent demand did without it, so its slots are taken last and it can age out.
    spare: AtomicBool,
    /// The last round of ageing would like its buffers moved, and no attempt has failed since.
    pub(super) leaving: AtomicBool,
    /// `None` for the one slot of an oversize buffer.
    class: Option<u8>,
    pub(super) shape: Shape,
    /// The number of its arena, counting up as the pool grows.
    pub(super) generation: u64,
    piece: Piece,
    _headers: Charge,
    core: Arc<Core>,
}

impl Slab {
    pub(super) fn new(
        core: &Arc<Core>,
        class: Option<usize>,
        shape: Shape,
        Placement { generation, piece }: Placement,
        headers: Charge,
    ) -> (Arc<Self>, Vec<Buffer>) {
        assert!(shape.size * shape.slots <= piece.len());
        if class.is_none() {
            core.oversize_buffers.fetch_add(1, Relaxed);
            core.oversize_bytes.fetch_add(shape.len, Relaxed);
        }
        let slab = Arc::new(Self {
            spare: AtomicBool::new(false),
            leaving: AtomicBool::new(false),
            class: class.map(|class| class as u8),
            shape,
            generation,
            piece,
            _headers: headers,
            core: core.clone(),
        });
        let slot = |index: usize| {
            // SAFETY: the slots lie apart within the piece, which the slab keeps for them alone.
            // The arena's registrations cover it and grant peers nothing.
            unsafe {
                let start = slab.piece.start().add(index * shape.size);
                let slot = SlotRef::pooled(start, shape.size, slab.piece.is_fresh(), slab.clone());
                Buffer::from_slot_unchecked(slot)
            }
        };
        let buffers = (0..shape.slots).map(slot).collect();
        (slab, buffers)
    }

    /// The slab of a pool's buffer.
    #[inline]
    pub(super) fn of(buffer: &Buffer) -> &Self {
        buffer.slot().slab().expect("a pool holds only its own buffers")
    }

    /// Orders slabs by how much they are worth keeping: those of the oldest arena come first.
    pub(super) fn rank(&self) -> (u64, usize) {
        (self.generation, self.piece.start().addr().get())
    }

    pub(super) fn arena(&self) -> &Arena {
        self.piece.arena()
    }

    #[inline]
    pub(super) fn tier(&self) -> Tier {
        if self.is_spare() { Tier::Spare } else { Tier::Active }
    }

    pub(super) fn set_tier(&self, tier: Tier) {
        self.spare.store(tier == Tier::Spare, Relaxed);
    }

    /// Whether its buffers are to lie apart from the others while they are idle.
    #[inline]
    pub(in crate::memory) fn is_spare(&self) -> bool {
        self.spare.load(Relaxed)
    }

    /// Its class, if it belongs to `core`.
    pub(super) fn class_in(&self, core: &Arc<Core>) -> Option<usize> {
        self.class.filter(|_| Arc::ptr_eq(&self.core, core)).map(usize::from)
    }

    /// Puts an emptied buffer in a free list, with no count of any `Arc` touched.
    #[inline]
    pub(in crate::memory) fn take_back(buffer: Buffer) {
        // SAFETY: the buffer keeps its slab, and so the pool's core, alive. Once it is in a free
        // list another thread could destroy it, but only after locking that list. Neither the slab
        // nor the core is used here after that lock is released.
        let slab = unsafe { NonNull::from(Self::of(&buffer)).as_ref() };
        let Some(class) = slab.class else { return buffer.destroy() };
        let core = &*slab.core;
        let mut list = core.free_lists.lock_near(thread_shard(), class.into());
        // Whoever closes the pool, makes a slab spare or is about to wait says so first, and then
        // locks every list and bars its cache. So either we see that here, or they find this
        // buffer.
        if core.closed.load(Relaxed) {
            drop(list);
            return Self::retire(buffer);
        }
        let owner = &core.source.owner;
        // The owner is cloned, since waking comes after the lock, when the core may be gone.
        let waiting =
            owner.budget().has_waiters().then(|| (owner.clone(), core.item(slab.shape.size)));
        if waiting.is_none() {
            list.open_one_slot();
        }
        list.push(slab.tier(), buffer);
        drop(list);
        if let Some((owner, item)) = waiting {
            attempt::given_back(&owner, item);
            owner.budget().wake();
        }
    }

    /// Destroys a buffer that has outlived its pool.
    #[cold]
    fn retire(buffer: Buffer) {
        let core = &Self::of(&buffer).core;
        // Closing holds this lock until it has counted the buffer as out.
        drop(core.inventory());
        core.out_after_closing.fetch_sub(buffer.capacity(), Relaxed);
        buffer.destroy();
    }
}

impl Backing for Slab {
    fn registrations(&self) -> &[Registration] {
        self.arena().registrations()
    }

    fn mapping_charge(&self) -> Option<&Charge> {
        self.arena().mapping_charge()
    }

    fn is_anonymous(&self) -> bool {
        self.arena().is_anonymous()
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        if self.class.is_none() {
            self.core.oversize_buffers.fetch_sub(1, Relaxed);
            self.core.oversize_bytes.fetch_sub(self.shape.len, Relaxed);
        }
    }
}

impl Linked for Buffer {
    #[inline]
    fn link(&mut self) -> &mut Option<Self> {
        &mut self.slot_mut().next
    }
}
