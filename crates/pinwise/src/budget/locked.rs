//! The process's locked-memory limit, which all budgets share.
//!
//! The arithmetic is that of a budget: an owner commits what it pins or what it has reserved,
//! whichever is more. A reserve counts here only once its owner is attached to a device that pins.

use std::sync::Mutex;

pub use pinwise_base::system::locked_memory_limit;

use crate::ByteSize;

/// Taken after a budget's books, and only when pins or reserves change.
pub(super) static LOCKED: Mutex<Locked> = Mutex::new(Locked::NONE);

/// One owner's part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Stake {
    pub(super) pinned: usize,
    pub(super) reserve: usize,
}

impl Stake {
    fn committed(self) -> usize {
        self.pinned.max(self.reserve)
    }
}

/// The sums of all stakes. They are wide because each budget may reserve up to `usize::MAX`.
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

    pub(super) fn replace(&mut self, before: Stake, after: Stake) {
        self.pinned = self.pinned + after.pinned as u128 - before.pinned as u128;
        self.reserved = self.reserved + after.reserve as u128 - before.reserve as u128;
        self.committed = self.committed + after.committed() as u128 - before.committed() as u128;
    }

    /// How much more the owner of `stake` could pin now.
    pub(super) fn room(&self, stake: Stake, limit: usize) -> usize {
        let unused_reserve = stake.reserve.saturating_sub(stake.pinned);
        left(limit, self.committed).saturating_add(unused_reserve).min(left(limit, self.pinned))
    }

    /// How much it could pin in all, if everything else were unpinned.
    pub(super) fn ceiling(&self, stake: Stake, limit: usize) -> usize {
        left(limit, self.reserved - stake.reserve as u128).max(stake.reserve.min(limit))
    }

    /// Whether the owner of `stake` could pin, or reserve, `wanted` more.
    pub(super) fn check(&self, stake: Stake, wanted: usize, limit: usize) -> Result<(), NotPinned> {
        let room = self.room(stake, limit);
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
        let [wanted, pinned, limit] = [self.wanted, self.pinned, self.limit].map(ByteSize::from);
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
        let control = Stake { pinned: 10, reserve: 30 };
        locked.replace(Stake::default(), control);
        assert_eq!(locked.room(Stake::default(), 100), 70);
        let bulk = Stake { pinned: 70, reserve: 0 };
        locked.replace(Stake::default(), bulk);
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
        let huge = Stake { pinned: 40, reserve: usize::MAX };
        locked.replace(Stake::default(), huge);
        locked.replace(Stake::default(), huge);
        assert_eq!([locked.room(huge, 100), locked.room(Stake::default(), 100)], [20, 0]);
        assert_eq!(locked.ceiling(huge, 100), 100);
    }
}
