//! Posting one transport message.

use pinwise::{ConnectionId, Request, Result, Worker};

use crate::{body::Body, buffers::Buffers};

/// Messages up to this size travel in the work request: a null call and its reply do.
pub(crate) const IN_REQUEST: u32 = 96;

/// A Send.
pub(crate) struct Sending<'a> {
    pub(crate) connection: ConnectionId,
    /// What the connection's work requests hold.
    pub(crate) in_request: usize,
    /// What follows the header, and how many of its items are left out.
    pub(crate) body: Option<(&'a Body, usize)>,
    pub(crate) invalidate: Option<u32>,
    /// Asks for a completion with this tag.
    pub(crate) tag: Option<u64>,
}

impl Sending<'_> {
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
        if len <= self.in_request && self.invalidate.is_none() {
            if let Some((body, reduced)) = self.body {
                body.pieces(reduced).for_each(|piece| head.extend_from_slice(piece.bytes()));
            }
            let request = Request::send(&head[..]).tag(tag).signalled(signalled);
            return Ok(worker.post(self.connection, request)?);
        }
        let mut buffer = buffers.for_send(len)?;
        buffer.extend_from(head)?;
        if let Some((body, reduced)) = self.body {
            body.pieces(reduced).try_for_each(|piece| buffer.extend_from(piece.bytes()))?;
        }
        let request = match self.invalidate {
            Some(key) => Request::send_with_invalidate(buffer, key),
            None => Request::send(buffer),
        };
        Ok(worker.post(self.connection, request.tag(tag).signalled(signalled))?)
    }
}
