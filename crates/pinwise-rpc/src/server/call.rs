//! A call as a service sees it.
//!
//! A `Call` may go to any thread. Answering it plans the reply there, and posts that to the
//! worker's mailbox: nothing here touches the connection.

use std::ops::{Deref, Range};

use pinwise::{Buffer, Frozen, Result};
use pinwise_runtime::Kept;

use super::{
    Peer,
    outgoing::{Outgoing, ReplyTo},
    peer::{Outbound, Shared},
    rules::Ticket,
};
use crate::{
    Auth, CallHeader, Decoder, Encoder, Refusal,
    body::Body,
    wire::{
        header::RdmaError,
        rpc::{CREDENTIAL_AT, emit_accepted},
    },
};

/// The bytes of a message, each kind with where they start.
#[derive(Debug)]
pub(super) enum MessageBytes {
    /// A copy, so that the receive can be posted again.
    Own(Buffer, usize),
    /// The receive itself, when memory is short.
    Kept(Kept, usize),
    Nothing,
}

impl MessageBytes {
    /// Leaves out the first `len` bytes.
    pub(super) fn skip(self, len: usize) -> Self {
        match self {
            Self::Own(buffer, at) => Self::Own(buffer, at + len),
            Self::Kept(kept, at) => Self::Kept(kept, at + len),
            Self::Nothing => Self::Nothing,
        }
    }
}

impl Deref for MessageBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Own(buffer, at) => &buffer[*at..],
            Self::Kept(kept, at) => &kept[*at..],
            Self::Nothing => &[],
        }
    }
}

/// A call that has arrived whole, chunks and all. It may be answered on any thread, and counts against
/// its client's credits until it is. Dropping it answers [`Refusal::System`].
#[derive(Debug)]
pub struct Call {
    header: CallHeader,
    message: MessageBytes,
    args_at: usize,
    peer: Peer,
    /// None once it is answered.
    unanswered: Option<(Ticket, ReplyTo)>,
}

impl Call {
    /// The call in `message`. If that is none, it is answered here.
    #[inline]
    pub(super) fn new(
        peer: &Peer,
        ticket: Ticket,
        reply_to: ReplyTo,
        message: MessageBytes,
    ) -> Option<Self> {
        let mut decoder = Decoder::new(&message);
        let answer = match CallHeader::parse(&mut decoder) {
            Ok(header) if header.xid == reply_to.xid => {
                let args_at = decoder.position();
                let unanswered = Some((ticket, reply_to));
                return Some(Self { header, message, args_at, peer: peer.clone(), unanswered });
            }
            Ok(_) => reply_to.fault(RdmaError::Chunk),
            Err(refusal) => reply_to.refusal(refusal, peer.0.inline),
        };
        drop(message);
        peer.0.post(Outbound::Reply(ticket, answer));
        None
    }

    /// Its program, version, procedure and XID.
    #[inline]
    pub fn header(&self) -> CallHeader {
        self.header
    }

    /// Who it says that it is from. It fails for other flavors than `AUTH_NONE` and `AUTH_SYS`.
    pub fn auth(&self) -> Result<Auth> {
        Auth::parse(&mut Decoder::new(self.message.get(CREDENTIAL_AT..).unwrap_or_default()))
    }

    /// Reads its arguments from their start.
    #[inline]
    pub fn args(&self) -> Decoder<'_> {
        Decoder::new(&self.message[self.args_at..])
    }

    /// The whole RPC message with its Read chunks in place, as a proxy would send it on over TCP.
    pub fn message(&self) -> &[u8] {
        &self.message
    }

    /// Frees its message before it is answered, as a proxy can once it has sent that on.
    /// It then has no arguments and no credential.
    pub fn release_message(&mut self) {
        self.message = MessageBytes::Nothing;
        self.args_at = 0;
    }

    /// Its connection, which can say whether the caller [has gone](Peer::gone).
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// How many Write chunks the client has offered for bulk data. A proxy needs to find no
    /// more bulk fields than this for [`relay`](Self::relay).
    pub fn write_chunks(&self) -> usize {
        let offered = self.unanswered.as_ref().and_then(|(_, reply_to)| reply_to.offered.as_ref());
        offered.map_or(0, |offered| offered.writes.len())
    }

    /// Starts on its results, for [`reply`](Self::reply).
    #[inline]
    pub fn results(&self) -> Encoder {
        let mut results = Encoder::new(&self.peer.0.buffers);
        emit_accepted(self.header.xid, 0, &mut results);
        results
    }

    /// Answers with its [`results`](Self::results).
    ///
    /// The client gets an answer even if this fails: `ERR_CHUNK` if the results are longer than it has
    /// made room for, or [`Refusal::System`] if the budget had no room for them.
    #[inline]
    pub fn reply(self, results: Encoder) -> Result<()> {
        self.send(results.finish()?)
    }

    /// Answers with a whole RPC reply, as a proxy has it. `bulk` lists where the data of its
    /// [bulk fields](Encoder::bulk) lies, in order. It fails as [`reply`](Self::reply) does.
    pub fn relay(self, reply: Frozen, bulk: &[Range<usize>]) -> Result<()> {
        self.send(Body::around(reply, bulk)?)
    }

    /// Answers that it was not run.
    pub fn refuse(mut self, refusal: Refusal) {
        self.answer(|reply_to, peer| reply_to.refusal(refusal, peer.inline));
    }

    /// Answers `ERR_CHUNK`, which says that the reply does not fit. A proxy uses it for a reply that is
    /// too long for it to read.
    pub fn overflow(mut self) {
        self.answer(|reply_to, _| reply_to.fault(RdmaError::Chunk));
    }

    #[inline]
    fn send(mut self, body: Body) -> Result<()> {
        let mut outcome = Ok(());
        self.answer(|reply_to, peer| {
            let (outgoing, made) = reply_to.results(body, peer.inline, &peer.buffers);
            outcome = made;
            outgoing
        });
        outcome
    }

    #[inline]
    fn answer(&mut self, make: impl FnOnce(ReplyTo, &Shared) -> Outgoing) {
        let Some((ticket, reply_to)) = self.unanswered.take() else { return };
        let peer = &self.peer.0;
        // A kept receive has to be back before the reply grants its credit again.
        self.message = MessageBytes::Nothing;
        peer.post(Outbound::Reply(ticket, make(reply_to, peer)));
    }
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        self.answer(|reply_to, peer| reply_to.refusal(Refusal::System, peer.inline));
    }
}
