//! What the client's driver puts in a call: its caller, its message and its chunks.
//!
//! The [rules](super::rules) keep these without looking into them.

use pinwise::{Buffer, Error, Pool, Result};

use super::{
    Response,
    chunks::Chunks,
    rules::{Call, Parts},
    shape::Expected,
    short::{CallBytes, ReplyBytes, Short},
};
use crate::{Decoder, accept_reply};

pub(super) type Job = Call<Real>;

/// The parts of a call on a real connection.
pub(super) enum Real {}

impl Parts for Real {
    type Caller = pinwise_runtime::Reply<Response>;
    type Message = Message;
    type Loans = Box<Chunks>;

    #[inline]
    fn has_left(caller: &Self::Caller) -> bool {
        caller.is_cancelled()
    }
}

/// A call as it is sent.
#[derive(Debug)]
pub(super) struct Message {
    pub(super) program: u32,
    pub(super) version: u32,
    pub(super) body: CallBytes,
    pub(super) expected: Expected,
    /// The Send that answered it, with where its RPC message starts, unless that is in the Reply chunk.
    pub(super) inline_reply: Option<(Buffer, usize)>,
}

impl Job {
    /// The reply, once the chunks are back. Short data moves from its chunk to a buffer of `pool`.
    #[inline]
    pub(super) fn into_response(self, pool: &Pool) -> Result<Response> {
        let resent = self.was_resent();
        let (placed, long) = match self.loans {
            Some(chunks) => chunks.into_filled(pool)?,
            None => (None, None),
        };
        let found = self.message.inline_reply.or(long.map(|message| (message, 0)));
        let (message, at) = found.ok_or_else(|| Error::protocol("the reply has no RPC message"))?;
        let received = message.len() + placed.as_ref().map_or(0, |placed| placed.len());
        let mut decoder = Decoder::new(&message[at..]);
        accept_reply(self.terms.xid, &mut decoder)?;
        let header_len = decoder.position();
        let (message, results_at) = match Short::copy_of(&message[at..]) {
            Some(short) => (ReplyBytes::Short(short), header_len),
            None => (ReplyBytes::Pooled(message.freeze()), at + header_len),
        };
        let placed = placed.map(Buffer::freeze);
        Ok(Response { message, received, results_at, placed, resent })
    }
}
