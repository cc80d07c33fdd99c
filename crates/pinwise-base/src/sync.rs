//! Locks a mutex without spreading one thread's panic to every other user of the lock.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks data that is whole after every step, and so also after a panic elsewhere.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
