//! What the client's driver puts in a call: its caller, its message and its chunks.
//!
//! The [rules](super::rules) keep these without looking into them.

use pinwise::{Buffer, Error, Pool, Result};

use super::{
    Response,
    chunks::Chunks,
    rules::{Call, Parts},
    shape::Expected,
};
use crate::{Decoder, accept_reply, body::Body};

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
    pub(super) body: Body,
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
        let mut decoder = Decoder::new(&message[at..]);
        accept_reply(self.terms.xid, &mut decoder)?;
        let results_at = at + decoder.position();
        let placed = placed.map(Buffer::freeze);
        Ok(Response { message: message.freeze(), results_at, placed, resent })
    }
}
