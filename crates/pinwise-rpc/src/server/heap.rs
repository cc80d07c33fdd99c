//! What connections and their calls keep on the heap, as it is charged to the budget.
//!
//! Everything is paid for before it is kept. A credit cannot be taken back, so the records that
//! every call needs are paid for when its credit is granted. A call's chunk lists are paid for when
//! it arrives. Until they can be, the call stays in its receive buffer, which the credit covers.
//! So a full budget slows a client, and never costs it a call or its connection.

use pinwise::{Buffer, Owner, Remote, Result};
use pinwise_runtime::HeapAccount;

use super::{
    admission::Admission,
    connection::{ClientConnection, Deferred, PendingReads, Waiting},
    outgoing::Outgoing,
    peer::{CALLBACKS, Outbound},
    scatter::Write,
};

// Vectors grow by doubling, so each entry counts twice.
/// A connection with no credits. The 512 bytes are for its `Peer` and the runtime's tables.
const CONNECTION: usize = 2 * size_of::<ClientConnection>() + CALLBACKS * size_of::<Buffer>() + 512;
/// Any call: its place among the deferred, and its reply's in the mailbox and the outbox.
const CREDIT: usize = 2 * (size_of::<Deferred>() + size_of::<Outbound>() + size_of::<Outgoing>());
/// A call with chunks, in the two queues that only such calls pass through.
const QUEUED: usize = 2 * (size_of::<Waiting>() + size_of::<PendingReads>());
/// A segment in its list, and in the plan for reading or writing it.
const SEGMENT: usize = 2 * (size_of::<Remote>() + size_of::<Write>());

/// What is paid ahead for chunk lists, so that calls with short ones go on in a full budget.
const HEADROOM: usize = 16 << 10;

/// The records of a connection that may have `window` calls in progress.
pub(crate) const fn connection_bytes(window: usize) -> usize {
    CONNECTION + window * CREDIT
}

/// The further records of a call whose chunks have this many segments.
pub(crate) const fn chunk_bytes(segments: usize) -> usize {
    QUEUED + segments * SEGMENT
}

/// What a server with no connection is charged at most: the headroom, its scratch buffer, and the
/// steps that its accounts keep to spare.
pub(crate) const fn server_bytes(inline: usize) -> usize {
    5 * HEADROOM + inline
}

/// The server's charges. They are apart, so that credits cannot use up the chunk lists' headroom.
pub(super) struct Accounts {
    credits: HeapAccount,
    chunks: HeapAccount,
    /// The segments of all calls in progress.
    segments: usize,
}

impl Accounts {
    pub(super) fn new(owner: &Owner, inline: usize) -> Result<Self> {
        let mut chunks = HeapAccount::new(owner).with_headroom(HEADROOM)?;
        // The scratch buffer for headers. With it the account is never empty, and so keeps a step
        // to spare: one call at a time does not touch the ledger.
        chunks.resize(&mut 0, inline)?;
        Ok(Self { credits: HeapAccount::new(owner), chunks, segments: 0 })
    }

    /// Refunds all of a connection that has ended, once the service has none of its calls.
    pub(super) fn release(&mut self, heap: &Heap) {
        self.credits.release(heap.for_credits);
        self.chunks.release(heap.for_chunks);
        self.segments -= heap.segments;
    }
}

/// One connection's part of the [`Accounts`].
#[derive(Debug, Default)]
pub(super) struct Heap {
    /// Unspent credits and calls in progress together must stay within this.
    window: u32,
    /// The calls with chunks that its queues may have room for.
    queued: usize,
    /// The segments of its calls in progress.
    segments: usize,
    for_credits: usize,
    for_chunks: usize,
}

impl Heap {
    #[inline]
    pub(super) fn window(&self) -> u32 {
        self.window
    }

    /// Only growth can fail, and then changes nothing.
    pub(super) fn set_window(&mut self, accounts: &mut Accounts, window: u32) -> Result<()> {
        accounts.credits.resize(&mut self.for_credits, connection_bytes(window as usize))?;
        self.window = window;
        Ok(())
    }

    /// Pays for a call with chunks that joins `queued` others, and says whether it could.
    pub(super) fn add_call(
        &mut self,
        accounts: &mut Accounts,
        admission: &Admission,
        queued: usize,
        segments: usize,
    ) -> bool {
        let own = self.segments * SEGMENT;
        if !admission.has_room_for_lists(own, accounts.segments * SEGMENT, segments * SEGMENT) {
            return false;
        }
        // A queue starts with room for four, which is twice two.
        let queued = self.queued.max(queued + 1).max(2);
        let bytes = queued * QUEUED + own + segments * SEGMENT;
        if accounts.chunks.resize(&mut self.for_chunks, bytes).is_err() {
            return false;
        }
        self.queued = queued;
        self.segments += segments;
        accounts.segments += segments;
        true
    }

    /// Refunds the segments of a call whose reply is posted.
    pub(super) fn remove_call(&mut self, accounts: &mut Accounts, segments: usize) {
        self.segments -= segments;
        accounts.segments -= segments;
        self.refund_chunks(accounts);
    }

    /// Refunds the queues of calls with chunks, which have been freed.
    pub(super) fn remove_queues(&mut self, accounts: &mut Accounts) {
        self.queued = 0;
        self.refund_chunks(accounts);
    }

    fn refund_chunks(&mut self, accounts: &mut Accounts) {
        let bytes = self.queued * QUEUED + self.segments * SEGMENT;
        accounts.chunks.resize(&mut self.for_chunks, bytes).expect("only growth can fail");
    }
}
