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
use crate::{Decoder, accept_reply, body::Body, buffers::FIRST};

pub(super) type Job = Call<Real>;

// A call is moved at each step of its life, and a longer one by a call of `memcpy`.
const _: () = assert!(size_of::<Job>() <= 128);

/// The Send that answered a call, with where its RPC message starts.
pub(super) type InlineReply = (Buffer, usize);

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
    pub(super) body: Body,
    pub(super) expected: Expected,
}

impl Job {
    /// The reply, once the chunks are back. Short data moves from its chunk to a buffer of `pool`.
    ///
    /// Its RPC message is in `inline`, or else with the chunks.
    #[inline]
    pub(super) fn into_response(
        self,
        inline: Option<InlineReply>,
        pool: &Pool,
    ) -> Result<Response> {
        let resent = self.was_resent();
        let (placed, kept) = match self.loans {
            Some(chunks) => chunks.into_filled(pool)?,
            None => (None, None),
        };
        let found = inline.or(kept);
        let (mut message, at) =
            found.ok_or_else(|| Error::protocol("the reply has no RPC message"))?;
        let mut decoder = Decoder::new(&message[at..]);
        accept_reply(self.terms.xid, &mut decoder)?;
        let mut results_at = at + decoder.position();
        // Short results move to the buffer of their call. A caller that keeps them then holds little,
        // and each buffer goes back to the pool on the thread that took it.
        if message.len() - results_at <= FIRST
            && let Ok(mut own) = self.message.body.own.thaw()
            && own.capacity() == FIRST
        {
            own.copy_from(&message[results_at..])?;
            message = own;
            results_at = 0;
        }
        let placed = placed.map(Buffer::freeze);
        Ok(Response { message: message.freeze(), results_at, placed, resent })
    }
}
