//! Posting one transport message.
//!
//! The client and the server both post their Sends here, as inline data where the QP allows that.

use pinwise::{ConnectionId, Request, Result, Worker};

use crate::{body::Body, buffers::Buffers};

/// The inline data to ask of a QP (`max_inline_data`). A null call and its reply fit in it.
///
/// It has nothing to do with RPC's inline size, which is the longest Send.
pub(crate) const MAX_INLINE_DATA: u32 = 96;

/// A Send.
pub(crate) struct SendRequest<'a> {
    pub(crate) connection: ConnectionId,
    /// The QP's `max_inline_data`.
    pub(crate) max_inline_data: usize,
    /// What follows the header, and how many of its items are left out.
    pub(crate) body: Option<(&'a Body, usize)>,
    /// An rkey of the peer's, for a Send with Invalidate.
    pub(crate) invalidate: Option<u32>,
    /// Asks for a completion with this tag.
    pub(crate) tag: Option<u64>,
}

impl SendRequest<'_> {
    /// `head` holds the header, and serves as scratch.
    ///
    /// The message is copied into one piece. At the inline size that costs less than the larger send
    /// queue that a gather list would take.
    #[inline]
    pub(crate) fn post(
        self,
        worker: &mut Worker,
        buffers: &Buffers,
        head: &mut Vec<u8>,
    ) -> Result<()> {
        let len = head.len() + self.body.map_or(0, |(body, reduced)| body.len(reduced));
        let tag = self.tag.unwrap_or(0);
        let signalled = self.tag.is_some();
        if len <= self.max_inline_data && self.invalidate.is_none() {
            if let Some((body, reduced)) = self.body {
                body.copy(reduced, |bytes| head.extend_from_slice(bytes));
            }
            let request = Request::send(&head[..]).tag(tag).signalled(signalled);
            return Ok(worker.post(self.connection, request)?);
        }
        let mut buffer = buffers.for_send(len)?;
        buffer.extend_from(head)?;
        if let Some((body, reduced)) = self.body {
            body.copy(reduced, |bytes| buffer.extend_from(bytes).expect("it was taken for them"));
        }
        let request = match self.invalidate {
            Some(key) => Request::send_with_invalidate(buffer, key),
            None => Request::send(buffer),
        };
        Ok(worker.post(self.connection, request.tag(tag).signalled(signalled))?)
    }
}
