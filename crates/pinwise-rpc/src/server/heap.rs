//! What a connection's calls keep on the heap, as it is charged to the budget.
//!
//! The charge follows the most that the connection has had since it was last idle, so a steady load
//! does not touch the ledger.

use pinwise::{Remote, Result};
use pinwise_runtime::HeapAccount;

use super::{link::Link, peer::Letter, scatter::Write};

// Vectors grow by doubling, so each entry counts twice.
/// A connection with empty queues. The 512 bytes are for its `Peer` and the runtime's tables.
pub(super) const IDLE: usize = 2 * size_of::<Link>() + 512;
/// A call outside its connection's queues: its reply's place in the mailbox.
const CALL: usize = 2 * size_of::<Letter>();
/// A segment in its list, and in the plan for reading or writing it.
const SEGMENT: usize = 2 * (size_of::<Remote>() + size_of::<Write>());

/// Linux's client puts up to 16 segments in a header, and one for padding.
const ORDINARY_SEGMENTS: usize = 20;

#[derive(Debug, Default)]
pub(super) struct Heap {
    /// The most calls in progress, and the most segments in one.
    calls: usize,
    segments: usize,
    pub(super) charged: usize,
    /// The budget has refused the latest growth.
    pub(super) is_short: bool,
}

impl Heap {
    /// Notes a call's segments, and says whether they must be paid for before the call is kept.
    ///
    /// Ordinary calls are taken although the budget is full, since their credits cannot be taken back.
    /// Their client is then granted fewer.
    pub(super) fn note_segments(&mut self, segments: usize) -> bool {
        self.segments = self.segments.max(segments);
        segments > ORDINARY_SEGMENTS
    }

    /// Has the budget cover `calls` in progress, and queues of `queue_bytes`.
    #[inline]
    pub(super) fn charge(
        &mut self,
        account: &mut HeapAccount,
        calls: u32,
        queue_bytes: usize,
    ) -> Result<()> {
        self.calls = self.calls.max(calls as usize);
        let bytes = IDLE + queue_bytes + self.calls * (CALL + self.segments * SEGMENT);
        let outcome = account.resize(&mut self.charged, bytes);
        self.is_short = outcome.is_err();
        outcome
    }

    /// Forgets its calls, of which none is in progress.
    pub(super) fn reset(&mut self) {
        self.calls = 0;
        self.segments = 0;
    }
}
