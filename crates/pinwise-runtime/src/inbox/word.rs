//! The atomic state that says whether a loop is awake, asleep or notified, and which of its handlers is.
//!
//! It makes no system call itself, so that loom can check every interleaving.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

// `tests/loom.rs` puts loom's in its place.
use super::{AtomicBool, AtomicU8};

const AWAKE: u8 = 0;
const NOTIFIED: u8 = 1;
const ASLEEP: u8 = 2;

/// It works as `Thread::unpark` does: any thread notifies it, and one takes that and sleeps.
pub(super) struct WakeWord(AtomicU8);

impl WakeWord {
    /// It starts notified, so that the first turn reads the inbox.
    pub(super) fn new() -> Self {
        Self(AtomicU8::new(NOTIFIED))
    }

    /// Notifies it, and says whether the loop sleeps and so has to be woken.
    pub(super) fn notify(&self) -> bool {
        self.0.swap(NOTIFIED, AcqRel) == ASLEEP
    }

    /// Whether it was notified since the last call. If so, what was left before is visible.
    #[inline]
    pub(super) fn take_notification(&self) -> bool {
        // The load keeps an idle turn from writing to the cache line.
        self.0.load(Relaxed) == NOTIFIED && self.0.swap(AWAKE, AcqRel) == NOTIFIED
    }

    /// Marks the loop as asleep, unless it has been notified. Only then may it sleep.
    pub(super) fn fall_asleep(&self) -> bool {
        self.0.compare_exchange(AWAKE, ASLEEP, AcqRel, Acquire).is_ok()
    }

    /// Marks the loop as awake, and says whether a notification waits, which the next turn then takes.
    pub(super) fn wake_up(&self) -> bool {
        self.0.compare_exchange(ASLEEP, AWAKE, AcqRel, Acquire) == Err(NOTIFIED)
    }
}

/// A flag that any thread raises and one takes. Only the first of several raisers has to tell the taker.
pub(super) struct Flag(AtomicBool);

impl Flag {
    pub(super) fn new(is_raised: bool) -> Self {
        Self(AtomicBool::new(is_raised))
    }

    /// Raises it, and says whether it was down.
    pub(super) fn raise(&self) -> bool {
        !self.0.swap(true, AcqRel)
    }

    /// Lowers it, and says whether it was raised. If so, what every raiser left before is visible.
    #[inline]
    pub(super) fn take(&self) -> bool {
        // The load keeps an idle turn from writing to the cache line.
        self.0.load(Relaxed) && self.0.swap(false, AcqRel)
    }
}
