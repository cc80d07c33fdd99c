//! The memory that one sending of a call lends to the server, and what comes back in it.
//!
//! This is where a call's rkeys are made and revoked. A reply is read only after the rkeys of its
//! Write and Reply chunks are revoked, so that the server cannot change it under the caller.

use pinwise::{Access, Buffer, ConnectionId, Error, Loan, Remote, Result, Worker};
use pinwise_runtime::SinkPool;

use super::shape::{Form, Shape};
use crate::{
    body::{Body, Source},
    buffers::coarse,
    encoder::MOST_ITEMS,
    wire::header::{Chunk, ChunkLists, Kind, ReadSegment},
};

/// What a revocation's completion is for. It travels as the work request's tag.
#[derive(Clone, Copy, Debug)]
enum RevokeTag {
    /// Nobody waits for it: the server has only read the chunk, or wrote nothing.
    Unawaited,
    Write {
        xid: u32,
    },
    Reply {
        xid: u32,
    },
}

impl RevokeTag {
    fn encode(self) -> u64 {
        match self {
            Self::Unawaited => 0,
            Self::Write { xid } => 1 << 32 | u64::from(xid),
            Self::Reply { xid } => 2 << 32 | u64::from(xid),
        }
    }

    fn decode(tag: u64) -> Self {
        let xid = tag as u32;
        match tag >> 32 {
            1 => Self::Write { xid },
            2 => Self::Reply { xid },
            _ => Self::Unawaited,
        }
    }
}

/// A chunk that the server writes.
#[derive(Debug, Default)]
struct Offer {
    loan: Option<Loan>,
    /// What the reply says is in it.
    written: usize,
    /// Once the server can no longer change it.
    returned: Option<Buffer>,
}

impl Offer {
    fn chunk(&self) -> Option<Chunk> {
        self.loan.as_ref().map(|loan| vec![loan.remote()])
    }

    /// Checks the chunk that a reply hands back against the one that was offered.
    fn note(&mut self, echoed: Option<&Chunk>, name: &str) -> Result<()> {
        let offered = self.loan.as_ref().map(Loan::remote);
        self.written = match (echoed.map_or(&[][..], Vec::as_slice), offered) {
            ([], _) => 0,
            ([segment], Some(offered)) if segment.len() <= offered.len() => segment.len(),
            _ => {
                return Err(Error::protocol(format!(
                    "the reply's {name} chunk exceeds the one offered"
                )));
            }
        };
        Ok(())
    }

    fn filled(self) -> Result<Option<Buffer>> {
        let Some(mut buffer) = self.returned.filter(|_| self.written > 0) else { return Ok(None) };
        buffer.set_len(self.written)?;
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
    /// Offers that are being revoked.
    awaited: u8,
}

impl Chunks {
    /// Lends what `shape` needs and is not lent yet, so that it can go on where a full queue or budget
    /// stopped it. It returns the header's lists.
    pub(super) fn lend(
        &mut self,
        worker: &mut Worker,
        connection: ConnectionId,
        sinks: &SinkPool,
        body: &Body,
        shape: Shape,
    ) -> Result<Kind> {
        for (offer, len) in [(&mut self.write, shape.write), (&mut self.reply, shape.reply)] {
            if let Some(len) = len
                && offer.loan.is_none()
            {
                let mut buffer = sinks.take(coarse(len.get()))?;
                buffer.set_len(len.get())?;
                offer.loan = Some(worker.lend(connection, buffer, Access::WRITE)?);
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
        let lists = ChunkLists {
            reads,
            writes: Vec::from_iter(self.write.chunk()),
            reply: self.reply.chunk(),
        };
        Ok(if shape.form == Form::Long { Kind::Long(lists) } else { Kind::Inline(lists) })
    }

    /// Whether the server could invalidate any of the keys without harm.
    pub(super) fn are_windows(&self) -> bool {
        let loans = self.items.iter().chain([&self.own, &self.write.loan, &self.reply.loan]);
        loans.flatten().all(Loan::is_window)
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

    /// Ends every loan. Those with something in them are [awaited](Self::are_back).
    pub(super) fn revoke(&mut self, worker: &mut Worker, xid: u32) -> Result<()> {
        for loan in [&mut self.own].into_iter().chain(&mut self.items).filter_map(Option::take) {
            worker.revoke(loan, RevokeTag::Unawaited.encode())?;
        }
        let offers = [
            (&mut self.write, RevokeTag::Write { xid }),
            (&mut self.reply, RevokeTag::Reply { xid }),
        ];
        for (offer, tag) in offers {
            if let Some(loan) = offer.loan.take() {
                let tag = if offer.written > 0 { tag } else { RevokeTag::Unawaited };
                worker.revoke(loan, tag.encode())?;
                self.awaited += u8::from(offer.written > 0);
            }
        }
        Ok(())
    }

    /// The call that awaits the revocation with this tag.
    pub(super) fn awaiter(tag: u64) -> Option<u32> {
        match RevokeTag::decode(tag) {
            RevokeTag::Unawaited => None,
            RevokeTag::Write { xid } | RevokeTag::Reply { xid } => Some(xid),
        }
    }

    pub(super) fn take_back(&mut self, tag: u64, buffer: Buffer) {
        let offer = match RevokeTag::decode(tag) {
            RevokeTag::Write { .. } => &mut self.write,
            _ => &mut self.reply,
        };
        offer.returned = Some(buffer);
        self.awaited -= 1;
    }

    pub(super) fn are_back(&self) -> bool {
        self.awaited == 0
    }

    /// What the server wrote to the Write chunk, and to the Reply chunk.
    pub(super) fn into_filled(self) -> Result<(Option<Buffer>, Option<Buffer>)> {
        Ok((self.write.filled()?, self.reply.filled()?))
    }
}
