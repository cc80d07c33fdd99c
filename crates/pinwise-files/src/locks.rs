//! Noticing that another program has locked a target.
//!
//! Linux has two families of advisory locks, which do not see each other: `flock`, and the byte ranges
//! of `fcntl`. A lock of either family, shared or exclusive, says that the target is in use.

use std::{
    fs::{File, TryLockError},
    thread,
    time::Duration,
};

use pinwise::Result;
use rustix::process::{FlockType, fcntl_getlk};

use crate::rules;

const TRIES: u32 = 25;
const PAUSE: Duration = Duration::from_millis(20);

/// Whether `is_busy` holds for half a second. A lock or claim that ends sooner is only a probe: udev's
/// after a device has changed, or another copy's.
pub(crate) fn stays_busy(mut is_busy: impl FnMut() -> bool) -> bool {
    for _ in 0..TRIES {
        if !is_busy() {
            return false;
        }
        thread::sleep(PAUSE);
    }
    true
}

/// Fails if another program has locked `file`. Otherwise `file` holds an exclusive `flock` until it is
/// closed, as that family has no way to ask without taking.
pub(crate) fn lock_unused(file: &File) -> Result<()> {
    // Other errors come from file systems that lack the family, where nobody else holds such a lock.
    let is_locked = || {
        matches!(fcntl_getlk(file, &FlockType::WriteLock.into()), Ok(Some(_)))
            || matches!(file.try_lock(), Err(TryLockError::WouldBlock))
    };
    if stays_busy(is_locked) { Err(rules::locked()) } else { Ok(()) }
}
