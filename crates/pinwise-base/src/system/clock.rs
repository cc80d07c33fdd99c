//! A monotonic clock that is cheap enough for a polling loop. It is read through the vDSO, with no
//! system call.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The time since boot, as of the kernel's last tick. It costs a few instructions, so a polling
/// loop may read it at every turn.
#[inline]
pub fn coarse_time() -> Duration {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// A time that [`coarse_time`] never shows.
pub const NEVER: Duration = Duration::MAX;
