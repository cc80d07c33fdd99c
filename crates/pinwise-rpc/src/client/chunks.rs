//! The memory that one sending of a call lends to the server, and what comes back in it.

use pinwise::{Access, Buffer, ConnectionId, Error, Loan, Remote, Result, Worker};
use pinwise_runtime::SinkPool;

use super::shape::{Form, Shape};
use crate::{
    body::Body,
    buffers::coarse,
    encoder::MOST_ITEMS,
    wire::header::{Chunk, Kind, Lists, ReadSegment},
};

/// A revocation's tag is the call's XID, and above it one of these.
const SOURCE: u64 = 0;
const WRITE: u64 = 1;
const REPLY: u64 = 2;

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
    /// By [`Piece::source`](crate::body::Piece::source).
    sources: [Option<Loan>; 1 + MOST_ITEMS],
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
            if len > 0 && offer.loan.is_none() {
                let mut buffer = sinks.take(coarse(len))?;
                buffer.set_len(len)?;
                offer.loan = Some(worker.lend(connection, buffer, Access::WRITE)?);
            }
        }
        let mut lend = |source: usize, memory| -> Result<Remote> {
            Ok(match &mut self.sources[source] {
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
                        reads.push(ReadSegment { position, memory: lend(index + 1, &item.data)? });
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
        let lists =
            Lists { reads, writes: Vec::from_iter(self.write.chunk()), reply: self.reply.chunk() };
        Ok(if shape.form == Form::Long { Kind::Long(lists) } else { Kind::Inline(lists) })
    }

    /// Whether the server could invalidate any of the keys without harm.
    pub(super) fn are_windows(&self) -> bool {
        let loans = self.sources.iter().chain([&self.write.loan, &self.reply.loan]);
        loans.flatten().all(Loan::is_window)
    }

    /// Takes in a reply's lists. A `long` one is in the Reply chunk.
    pub(super) fn note(&mut self, lists: &Lists, long: bool) -> Result<()> {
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
        let tag = |which: u64| which << 32 | u64::from(xid);
        for loan in self.sources.iter_mut().filter_map(Option::take) {
            worker.revoke(loan, tag(SOURCE))?;
        }
        for (offer, which) in [(&mut self.write, WRITE), (&mut self.reply, REPLY)] {
            if let Some(loan) = offer.loan.take() {
                worker.revoke(loan, tag(if offer.written > 0 { which } else { SOURCE }))?;
                self.awaited += u8::from(offer.written > 0);
            }
        }
        Ok(())
    }

    /// The call that awaits the revocation with this tag.
    pub(super) fn awaiter(tag: u64) -> Option<u32> {
        (tag >> 32 != SOURCE).then_some(tag as u32)
    }

    pub(super) fn take_back(&mut self, tag: u64, buffer: Buffer) {
        let offer = if tag >> 32 == WRITE { &mut self.write } else { &mut self.reply };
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
