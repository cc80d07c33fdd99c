//! The memory that one sending of a call lends to the server, and what comes back in it.
//!
//! This is where a call's rkeys are made and revoked. A reply is read only after the rkeys of its
//! Write and Reply chunks are revoked, so that the server cannot change it under the caller.

use pinwise::{Access, Buffer, ConnectionId, Error, Loan, Pool, Remote, Result, Worker};
use pinwise_runtime::PeerSinks;
use smallvec::{SmallVec, smallvec};

use super::{
    job::InlineReply,
    shape::{Form, Shape},
};
use crate::{
    body::{Body, Source},
    buffers::coarse,
    encoder::MOST_ITEMS,
    wire::header::{Chunk, ChunkLists, Kind, ReadSegment},
};

/// Data is copied out of a chunk whose buffer is at least this many times as long. A caller that keeps
/// short replies then holds no more memory under a generous bound than under an exact one.
const COPY_RATIO: usize = 8;

/// The tag of a revocation that nobody waits for: the server has only read the chunk, or wrote nothing.
const UNAWAITED: u64 = 0;

/// The chunks that the server writes. The value is the upper half of a revocation's tag, whose lower
/// half names the call.
#[derive(Clone, Copy, Debug)]
pub(super) enum Written {
    Write = 1,
    Reply = 2,
}

/// A chunk that the server writes.
#[derive(Debug, Default)]
struct Offer {
    /// With the part of it that the server is told of.
    loan: Option<(Loan, Remote)>,
    /// What the reply says is in it.
    written: usize,
    /// Once the server can no longer change it, or its revocation has failed.
    returned: Option<Result<Buffer>>,
}

impl Offer {
    fn chunk(&self) -> Option<Chunk> {
        self.loan.as_ref().map(|&(_, offered)| smallvec![offered])
    }

    /// Checks the chunk that a reply hands back against the one that was offered.
    fn note(&mut self, echoed: Option<&Chunk>, name: &str) -> Result<()> {
        self.written = match (echoed.map_or(&[][..], Chunk::as_slice), &self.loan) {
            ([], _) => 0,
            ([segment], Some((_, offered))) if segment.len() <= offered.len() => segment.len(),
            _ => {
                return Err(Error::protocol(format!(
                    "the reply's {name} chunk exceeds the one offered"
                )));
            }
        };
        Ok(())
    }

    fn filled(self, pool: &Pool) -> Result<Option<Buffer>> {
        let Some(mut buffer) = self.returned.transpose()? else { return Ok(None) };
        buffer.set_len(self.written)?;
        let capacity = coarse(self.written);
        // The copy only saves memory, so a full budget does without it.
        if capacity <= buffer.capacity() / COPY_RATIO
            && let Ok(mut copy) = pool.take(capacity)
        {
            copy.copy_from(&buffer)?;
            return Ok(Some(copy));
        }
        Ok(Some(buffer))
    }
}

#[derive(Debug, Default)]
pub(super) struct Chunks {
    /// What the server reads: the message's own bytes, and its items.
    own: Option<Loan>,
    items: [Option<Loan>; MOST_ITEMS],
    write: Offer,
    reply: Offer,
    /// It waits here while the chunks are being revoked.
    pub(super) inline_reply: Option<InlineReply>,
}

impl Chunks {
    /// Lends what `shape` needs and is not lent yet, so that it can go on where a full queue or budget
    /// stopped it. It returns the header's lists.
    pub(super) fn lend(
        &mut self,
        worker: &mut Worker,
        connection: ConnectionId,
        sinks: &mut PeerSinks,
        body: &Body,
        shape: Shape,
    ) -> Result<Kind> {
        for (offer, len) in [(&mut self.write, shape.write), (&mut self.reply, shape.reply)] {
            if let Some(len) = len
                && offer.loan.is_none()
            {
                let loan = worker.lend(connection, sinks.take(len.get())?, Access::WRITE)?;
                let offered = loan.remote().slice(..len.get())?;
                offer.loan = Some((loan, offered));
            }
        }
        let mut lend = |source, memory| -> Result<Remote> {
            let slot = match source {
                Source::Own => &mut self.own,
                Source::Item(index) => &mut self.items[index as usize],
            };
            Ok(match slot {
                Some(loan) => loan.remote(),
                none => none.insert(worker.lend_frozen(connection, memory)?).remote(),
            })
        };
        let mut reads = Vec::new();
        match shape.form {
            Form::Whole => {}
            Form::Reduced => {
                for (index, (item, position)) in body.items.iter().zip(body.positions()).enumerate()
                {
                    if !item.data.is_empty() {
                        let memory = lend(Source::Item(index as u32), &item.data)?;
                        reads.push(ReadSegment { position, memory });
                    }
                }
            }
            Form::Long => {
                for piece in body.pieces(0) {
                    let memory = lend(piece.source, piece.memory)?.slice(piece.range)?;
                    reads.push(ReadSegment { position: 0, memory });
                }
            }
        }
        let lists = Box::new(ChunkLists {
            reads,
            writes: SmallVec::from_iter(self.write.chunk()),
            reply: self.reply.chunk(),
        });
        Ok(if shape.form == Form::Long { Kind::Long(lists) } else { Kind::Inline(lists) })
    }

    /// Whether the server could invalidate any of the keys without harm.
    pub(super) fn are_windows(&self) -> bool {
        let offers = [&self.write, &self.reply].into_iter().filter_map(|offer| offer.loan.as_ref());
        let read = self.items.iter().chain([&self.own]).flatten();
        read.chain(offers.map(|(loan, _)| loan)).all(Loan::is_window)
    }

    /// Takes in a reply's lists. A `long` one is in the Reply chunk.
    pub(super) fn note(&mut self, lists: &ChunkLists, long: bool) -> Result<()> {
        if !lists.reads.is_empty() || lists.writes.len() > 1 {
            return Err(Error::protocol("the reply has chunks that the call did not offer"));
        }
        self.write.note(lists.writes.first(), "Write")?;
        self.reply.note(lists.reply.as_ref(), "Reply")?;
        if long == (self.reply.written > 0) {
            Ok(())
        } else {
            Err(Error::protocol("the reply's type disagrees with its Reply chunk"))
        }
    }

    /// Ends every loan, and says how many have something in them. Those come back with the call's
    /// `tag`.
    pub(super) fn revoke(&mut self, worker: &mut Worker, tag: u32) -> Result<u32> {
        for loan in [&mut self.own].into_iter().chain(&mut self.items).filter_map(Option::take) {
            worker.revoke(loan, UNAWAITED)?;
        }
        let mut awaited = 0;
        for (offer, chunk) in [(&mut self.write, Written::Write), (&mut self.reply, Written::Reply)]
        {
            let Some((loan, _)) = offer.loan.take() else { continue };
            if offer.written == 0 {
                worker.revoke(loan, UNAWAITED)?;
            } else {
                worker.revoke(loan, (chunk as u64) << 32 | u64::from(tag))?;
                awaited += 1;
            }
        }
        Ok(awaited)
    }

    /// The tag of the call that awaits this revocation, and which of its chunks that is.
    pub(super) fn awaiter(revocation: u64) -> Option<(u32, Written)> {
        let mut chunks = [Written::Write, Written::Reply].into_iter();
        let chunk = chunks.find(|&chunk| chunk as u64 == revocation >> 32)?;
        Some((revocation as u32, chunk))
    }

    pub(super) fn take_back(&mut self, chunk: Written, buffer: Result<Buffer>) {
        let offer = match chunk {
            Written::Write => &mut self.write,
            Written::Reply => &mut self.reply,
        };
        offer.returned = Some(buffer);
    }

    /// The bytes of the reply that are here.
    pub(super) fn received(&self) -> usize {
        let inline = self.inline_reply.as_ref().map_or(0, |(message, _)| message.len());
        inline + self.write.written + self.reply.written
    }

    /// What the server wrote to the Write chunk, and the RPC message if that is here.
    pub(super) fn into_filled(self, pool: &Pool) -> Result<(Option<Buffer>, Option<InlineReply>)> {
        let long = self.reply.filled(pool)?.map(|message| (message, 0));
        Ok((self.write.filled(pool)?, self.inline_reply.or(long)))
    }
}
