//! How many references a slot has.
//!
//! It is the protocol of `Arc`'s strong count, but a sole holder gives up its reference with one
//! load and no write. `tests/loom.rs` compiles this file over loom's atomics.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::{AtomicUsize, fence};

/// Each call is made by the holder of one of the references.
pub(super) struct Count(AtomicUsize);

impl Count {
    #[inline]
    pub(super) fn one() -> Self {
        Self(AtomicUsize::new(1))
    }

    /// Whether the caller's is the only reference. If so, every other holder's use happened before.
    #[inline]
    pub(super) fn is_one(&self) -> bool {
        self.0.load(Acquire) == 1
    }

    #[inline]
    pub(super) fn add(&self) {
        // Only forgotten clones can get this far, and a count that wrapped would free live memory.
        if self.0.fetch_add(1, Relaxed) > isize::MAX as usize {
            std::process::abort();
        }
    }

    /// Gives up the caller's reference, and says whether it was the last. If so, every other
    /// holder's use happened before, and the count is left at one for the slot's next holder.
    #[inline]
    pub(super) fn remove(&self) -> bool {
        self.is_one() || self.remove_shared()
    }

    /// As [`remove`](Self::remove), where others are likely to hold references too.
    #[inline]
    pub(super) fn remove_shared(&self) -> bool {
        if self.0.fetch_sub(1, Release) != 1 {
            return false;
        }
        // Pairs with the other holders' `Release`, so that their reads precede the slot's reuse.
        fence(Acquire);
        self.0.store(1, Relaxed);
        true
    }
}
