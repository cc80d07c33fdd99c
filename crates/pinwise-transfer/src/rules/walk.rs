//! Cuts a batch into work requests, a few at a time.
//!
//! What is left of a batch is a cursor and a length, however many ranges that spans. So is each slice
//! in flight, which can therefore be walked again if its path is lost.

use super::{Direction, table::Table};
use crate::Ranges;

/// What a transfer moves. Both lists have been checked, and have the same number of bytes.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) direction: Direction,
    /// In the initiator's region.
    pub(crate) local: Ranges,
    /// In the lease's run of bytes.
    pub(crate) remote: Ranges,
    /// The length that `remote` was checked against.
    pub(crate) lease_bytes: u64,
}

/// One work request, as offsets in the two regions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) local: u64,
    pub(crate) remote: u64,
    pub(crate) len: u64,
}

/// A byte in a list of ranges.
#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    index: usize,
    within: u64,
}

impl Cursor {
    /// Its offset, and the bytes from there to the end of its range. The list must have more bytes.
    #[inline]
    fn look(&mut self, ranges: &Ranges) -> (u64, u64) {
        loop {
            let (offset, len) = ranges.get(self.index);
            if self.within < len {
                return (offset + self.within, len - self.within);
            }
            *self = Self { index: self.index + 1, within: 0 };
        }
    }
}

/// A run of a plan's bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Extent {
    local: Cursor,
    remote: Cursor,
    pub(super) bytes: u64,
}

impl Extent {
    pub(super) fn whole(plan: &Plan) -> Self {
        Self { bytes: plan.local.bytes(), ..Self::default() }
    }

    /// Splits off its start, of at most `most_bytes` in `most_pieces`, and puts those in `pieces`.
    /// Ranges that are neighbours at both ends become one piece.
    pub(super) fn take(
        &mut self,
        plan: &Plan,
        table: &Table,
        most_bytes: u64,
        most_pieces: usize,
        pieces: &mut Vec<Piece>,
    ) -> Self {
        let mut taken = Self { bytes: 0, ..*self };
        let wanted = self.bytes.min(most_bytes);
        pieces.clear();
        while taken.bytes < wanted {
            let (local, local_len) = self.local.look(&plan.local);
            let (at, lease_len) = self.remote.look(&plan.remote);
            let (remote, remote_len) = table.locate(at);
            let len = local_len.min(lease_len).min(remote_len).min(wanted - taken.bytes);
            let is_full = pieces.len() == most_pieces;
            match pieces.last_mut() {
                Some(last)
                    if last.local + last.len == local
                        && last.remote.wrapping_add(last.len) == remote =>
                {
                    last.len += len;
                }
                _ if is_full => break,
                _ => pieces.push(Piece { local, remote, len }),
            }
            self.local.within += len;
            self.remote.within += len;
            taken.bytes += len;
        }
        self.bytes -= taken.bytes;
        taken
    }
}
