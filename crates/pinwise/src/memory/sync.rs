//! The atomics and cells under a slot's count and a pool's free lists.
//!
//! They are named in this one place so that `tests/loom.rs` can put loom's types in their stead.

pub(super) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, fence};
use std::{hint, thread, time::Duration};

pub(super) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub(super) fn new(value: T) -> Self {
        Self(value.into())
    }

    #[inline]
    pub(super) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}

/// Gives another thread time to finish, after `failures` tries. In the end it sleeps, since that
/// thread may have a lower priority and share this one's core.
#[cold]
pub(super) fn pause(failures: usize) {
    match failures {
        0..200 => hint::spin_loop(),
        200..300 => thread::yield_now(),
        _ => thread::sleep(Duration::from_micros(50)),
    }
}
