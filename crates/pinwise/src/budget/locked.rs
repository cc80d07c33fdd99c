//! The process's locked-memory limit, which all budgets share.
//!
//! The arithmetic is that of a budget: an owner commits what it pins or what it has reserved,
//! whichever is more. A reserve counts here only once its owner is attached to a device that pins.

use std::sync::Mutex;

pub use pinwise_base::system::locked_memory_limit;

use crate::ByteSize;

/// Taken after a budget's accounts, and only when pins or reserves change.
pub(super) static LOCKED: Mutex<Locked> = Mutex::new(Locked::NONE);

/// What one owner pins, and what it has reserved of the limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct LockedUse {
    pub(super) pinned: usize,
    pub(super) reserve: usize,
}

impl LockedUse {
    fn committed(self) -> usize {
        self.pinned.max(self.reserve)
    }
}

/// The sums over all owners. They are wide because each budget may reserve up to `usize::MAX`.
///
/// `committed` can be above the limit, as when the limit was lowered after reserves were made.
#[derive(Clone, Copy, Debug)]
pub(super) struct Locked {
    pinned: u128,
    reserved: u128,
    committed: u128,
}

/// What `used` leaves of `limit`.
fn left(limit: usize, used: u128) -> usize {
    (limit as u128).saturating_sub(used) as usize
}

impl Locked {
    const NONE: Self = Self { pinned: 0, reserved: 0, committed: 0 };

    pub(super) fn replace(&mut self, before: LockedUse, after: LockedUse) {
        self.pinned = self.pinned + after.pinned as u128 - before.pinned as u128;
        self.reserved = self.reserved + after.reserve as u128 - before.reserve as u128;
        self.committed = self.committed + after.committed() as u128 - before.committed() as u128;
    }

    /// How much more the owner of `locked_use` could pin now.
    pub(super) fn room(&self, locked_use: LockedUse, limit: usize) -> usize {
        let unused_reserve = locked_use.reserve.saturating_sub(locked_use.pinned);
        // An owner may use its own reserve besides what nobody has committed. But reserves can
        // exceed a lowered limit, so what is really pinned bounds the answer too.
        left(limit, self.committed).saturating_add(unused_reserve).min(left(limit, self.pinned))
    }

    /// How much it could pin in all, if everything else were unpinned.
    pub(super) fn ceiling(&self, locked_use: LockedUse, limit: usize) -> usize {
        // Others' reserves stay even when they pin nothing. Where the reserves together exceed the
        // limit, the owner can still reach its own.
        left(limit, self.reserved - locked_use.reserve as u128).max(locked_use.reserve.min(limit))
    }

    /// Whether the owner of `locked_use` could pin, or reserve, `wanted` more.
    pub(super) fn check(
        &self,
        locked_use: LockedUse,
        wanted: usize,
        limit: usize,
    ) -> Result<(), NotPinned> {
        let room = self.room(locked_use, limit);
        if wanted <= room {
            return Ok(());
        }
        let pinned = self.pinned.min(usize::MAX as u128) as usize;
        let set_aside = (self.committed - self.pinned).min(usize::MAX as u128) as usize;
        Err(NotPinned { wanted, excess: wanted - room, pinned, set_aside, limit })
    }
}

/// Pages that the locked-memory limit has no room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct NotPinned {
    wanted: usize,
    pub(super) excess: usize,
    pinned: usize,
    set_aside: usize,
    limit: usize,
}

impl NotPinned {
    pub(super) fn why(self) -> String {
        let wanted = ByteSize::from(self.wanted);
        let pinned = ByteSize::from(self.pinned);
        let limit = ByteSize::from(self.limit);
        let mut why =
            format!("that pins {wanted}, this process may lock {limit}, and {pinned} is in use");
        if self.set_aside > 0 {
            why += &format!(", with {} more reserved", ByteSize::from(self.set_aside));
        }
        why
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reserve_is_kept_from_others_and_open_to_its_owner() {
        let mut locked = Locked::NONE;
        let control = LockedUse { pinned: 10, reserve: 30 };
        locked.replace(LockedUse::default(), control);
        assert_eq!(locked.room(LockedUse::default(), 100), 70);
        let bulk = LockedUse { pinned: 70, reserve: 0 };
        locked.replace(LockedUse::default(), bulk);
        assert_eq!([locked.room(bulk, 100), locked.room(control, 100)], [0, 20]);
        assert_eq!([locked.ceiling(bulk, 100), locked.ceiling(control, 100)], [70, 100]);
        assert_eq!(
            locked.check(bulk, 5, 100).unwrap_err().why(),
            "that pins 5 B, this process may lock 100 B, and 80 B is in use, with 20 B more reserved"
        );
    }

    #[test]
    fn reserves_beyond_the_limit_never_let_it_be_passed() {
        let mut locked = Locked::NONE;
        let huge = LockedUse { pinned: 40, reserve: usize::MAX };
        locked.replace(LockedUse::default(), huge);
        locked.replace(LockedUse::default(), huge);
        assert_eq!([locked.room(huge, 100), locked.room(LockedUse::default(), 100)], [20, 0]);
        assert_eq!(locked.ceiling(huge, 100), 100);
    }
}
