//! A one-slot cache: room for one idle item, which goes in and comes out in one atomic step.
//!
//! It is the fastest path of a pool: a thread that takes and drops one buffer at a time locks
//! nothing. The `unsafe` code turns items into pointers and back. `tests/loom.rs` compiles this
//! file over loom's atomics.

use std::{
    marker::PhantomData,
    ptr::{self, NonNull},
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use super::sync::AtomicPtr;

const EMPTY: *mut () = ptr::null_mut();
/// Empty, and nothing can be put there.
const BARRED: *mut () = ptr::without_provenance_mut(1);

/// An item that is one pointer, aligned to more than a byte.
pub(crate) trait ThinPointer: Sized {
    fn into_raw(self) -> NonNull<()>;

    /// # Safety
    ///
    /// `pointer` came from [`into_raw`](Self::into_raw), and is used only once.
    unsafe fn from_raw(pointer: NonNull<()>) -> Self;
}

/// Holds one item, or is empty, or is barred.
///
/// A thread that must hear of the next idle item, such as a waiter, [bars](Self::bar) the cache
/// first. So a thread that gets its item in has nobody to tell. An item that is here when this is
/// dropped is leaked.
pub(crate) struct OneSlotCache<T>(AtomicPtr<()>, PhantomData<T>);

// SAFETY: an item is only moved in and out, and never reached while it is here.
unsafe impl<T: Send> Sync for OneSlotCache<T> {}

#[inline]
fn item(pointer: *mut ()) -> Option<NonNull<()>> {
    NonNull::new(pointer).filter(|_| pointer.addr() > BARRED.addr())
}

impl<T: ThinPointer> OneSlotCache<T> {
    pub(super) fn barred() -> Self {
        Self(AtomicPtr::new(BARRED), PhantomData)
    }

    #[inline]
    pub(super) fn take(&self) -> Option<T> {
        let seen = item(self.0.load(Relaxed))?;
        // The item that was seen may since have been freed and another made at its address, so only
        // the pointer that comes out may be used.
        let taken = self.0.compare_exchange(seen.as_ptr(), EMPTY, Acquire, Relaxed).ok()?;
        // SAFETY: `put` stored it, so it is not null, and this thread is the one that took it out.
        Some(unsafe { T::from_raw(NonNull::new_unchecked(taken)) })
    }

    /// Leaves an item, unless this is full or barred. Its last step is the one that hands it over.
    #[inline]
    pub(crate) fn put(&self, item: T) -> Result<(), T> {
        if self.0.load(Relaxed) != EMPTY {
            return Err(item);
        }
        let pointer = item.into_raw();
        match self.0.compare_exchange(EMPTY, pointer.as_ptr(), Release, Relaxed) {
            Ok(_) => Ok(()),
            // SAFETY: it was made just above, and nobody else has seen it.
            Err(_) => Err(unsafe { T::from_raw(pointer) }),
        }
    }

    /// Keeps items out until it is [opened](Self::open), and returns the one that was here.
    pub(super) fn bar(&self) -> Option<T> {
        // SAFETY: as in `take`.
        item(self.0.swap(BARRED, Acquire)).map(|pointer| unsafe { T::from_raw(pointer) })
    }

    /// Calls of this and of [`bar`](Self::bar) must take turns, or an item may be leaked.
    #[inline]
    pub(super) fn open(&self) {
        if self.0.load(Relaxed) == BARRED {
            self.0.store(EMPTY, Relaxed);
        }
    }

    pub(super) fn len(&self) -> usize {
        item(self.0.load(Relaxed)).is_some().into()
    }
}
