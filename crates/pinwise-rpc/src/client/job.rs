//! A call on the client's thread.
//!
//! A `Job` lives from its submission until its caller is answered. It keeps its message, so that it
//! can be sent again on a new connection.

use std::time::{Duration, Instant};

use pinwise::{Buffer, Error, Result};
use pinwise_runtime::Reply;

use super::{Response, calls::Tracked, chunks::Chunks, shape::Expected};
use crate::{Decoder, accept_reply, body::Body};

#[derive(Debug)]
pub(super) struct Job {
    pub(super) xid: u32,
    pub(super) body: Body,
    pub(super) expected: Expected,
    pub(super) timeout: Duration,
    pub(super) deadline: Instant,
    /// None once the caller has been told.
    pub(super) caller: Option<Reply<Response>>,
    /// How often it has been sent.
    pub(super) attempts: u32,
    pub(super) at_most_once: bool,
    /// What it has lent on the present connection.
    pub(super) chunks: Option<Box<Chunks>>,
}

impl Job {
    pub(super) fn fail(&mut self, error: Error) {
        if let Some(caller) = self.caller.take() {
            caller.send(Err(error));
        }
    }

    /// Answers the caller, once the chunks are back. `inline` is the Send that came, with where its
    /// RPC message starts.
    #[inline]
    pub(super) fn finish(mut self, inline: Option<(Buffer, usize)>) {
        if let Some(caller) = self.caller.take() {
            caller.send(self.into_response(inline));
        }
    }

    #[inline]
    fn into_response(self, inline: Option<(Buffer, usize)>) -> Result<Response> {
        let (placed, long) = self.chunks.map_or(Ok((None, None)), |chunks| chunks.into_filled())?;
        let found = inline.or(long.map(|message| (message, 0)));
        let (message, at) = found.ok_or_else(|| Error::protocol("the reply has no RPC message"))?;
        let mut decoder = Decoder::new(&message[at..]);
        accept_reply(self.xid, &mut decoder)?;
        let results_at = at + decoder.position();
        Ok(Response { message, results_at, placed, resent: self.attempts > 1 })
    }
}

impl Tracked for Job {
    fn xid(&self) -> u32 {
        self.xid
    }

    fn deadline(&self) -> Instant {
        self.deadline
    }

    fn is_abandoned(&self) -> bool {
        self.caller.as_ref().is_none_or(Reply::is_cancelled)
    }
}
