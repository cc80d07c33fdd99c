//! What the driver keeps of one connection beside its rules, and what that costs.

use std::collections::VecDeque;

use pinwise::{Assembly, Buffer, ConnectionId, Remote};
use pinwise_runtime::traffic::Meter;

use crate::server::{
    Peer,
    call::MessageBytes,
    outgoing::{Outgoing, ReplyTo},
    peer::{CALLBACKS, Outbound},
    rules::{Backchannel, Records, Rules, Ticket},
    scatter::{Scatter, Write},
};
use crate::wire::header::ChunkLists;

/// A call that waits is its whole Send, header and all.
pub(super) type ClientRules = Rules<MessageBytes, Outgoing>;

// Vectors grow by doubling, so each entry counts twice.
/// What the server keeps. The 1 KiB is for a connection's `Peer`, its signalled Sends, and the
/// runtime's tables.
pub(crate) const RECORDS: Records = Records {
    connection: 2 * size_of::<Client>() + CALLBACKS * size_of::<(u32, Buffer)>() + 1024,
    credit: ClientRules::CREDIT_BYTES + 2 * (size_of::<(usize, Outbound)>() + size_of::<usize>()),
};

/// The further records of a call whose chunks have this many segments. Each is in its list, and in the
/// plan for reading or writing it.
pub(crate) const fn list_bytes(segments: usize) -> usize {
    size_of::<(Fetch, ChunkLists, Scatter)>()
        + 2 * segments * (size_of::<Remote>() + size_of::<Write>())
}

/// A call whose chunks are being read.
pub(super) struct Fetch {
    pub(super) ticket: Ticket,
    pub(super) reply_to: ReplyTo,
    pub(super) message: Assembly,
    /// The Reads that are not posted yet, each with its place in the message.
    pub(super) reads: VecDeque<(usize, Remote)>,
}

pub(super) struct Client {
    pub(super) peer: Peer,
    pub(super) rules: ClientRules,
    pub(super) backchannel: Backchannel<Buffer>,
    /// Boxed, so that only calls with chunks pay for their size.
    pub(super) fetches: VecDeque<Box<Fetch>>,
    /// What to read to see whether the client runs, until that is posted.
    pub(super) probe: Option<Remote>,
    /// None unless the connection is up.
    pub(super) meter: Option<Meter>,
    /// The QP's `max_inline_data`.
    pub(super) max_inline_data: usize,
    /// Both ends allow Send with Invalidate (RFC 8797).
    pub(super) may_invalidate: bool,
    pub(super) takes_empty_reads: bool,
    /// It is in the driver's list of those that wait for the budget.
    pub(super) is_starved: bool,
}

impl Client {
    #[inline]
    pub(super) fn id(&self) -> ConnectionId {
        self.peer.connection()
    }

    #[inline]
    pub(super) fn count_received(&mut self, bytes: usize) {
        if let Some(meter) = &mut self.meter {
            meter.received(bytes);
        }
    }
}

/// A server that ends tells its handlers too.
impl Drop for Client {
    fn drop(&mut self) {
        self.peer.0.mark_gone();
    }
}
