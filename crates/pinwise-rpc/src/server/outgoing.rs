//! A reply on its way to the client.
//!
//! A reply is planned on the thread that answers the call. The connection's worker then posts its RDMA
//! Writes and its Send, and can stop and go on wherever the send queue fills.

use pinwise::{ConnectionId, Request, Result, Worker};

use super::scatter::{Scatter, unused};
use crate::{
    Refusal,
    body::Body,
    buffers::Buffers,
    send::SendRequest,
    wire::{
        header::{ChunkLists, Header, Kind, RdmaError, SMALLEST},
        rpc::emit_accepted,
    },
};

/// What the transport remembers of a call in order to answer it.
#[derive(Debug, Default)]
pub(super) struct ReplyTo {
    pub(super) xid: u32,
    /// Its Write and Reply chunks, if it has any.
    pub(super) offered: Option<Box<ChunkLists>>,
    /// The rkey that the reply is to invalidate.
    pub(super) invalidate: Option<u32>,
}

#[derive(Debug)]
enum Content {
    /// Results that go whole in a Send with no chunks.
    Plain(Body),
    Scattered(Body, Box<Scatter>),
    /// An RPC reply so short that it is made when it is posted.
    Refusal(Refusal, Kind),
    /// The same, for a [probe](crate::wire::probe).
    Granted,
    RdmaError(RdmaError),
}

/// What a reply says, for the counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Results,
    Refusal,
    Granted,
    RdmaError,
}

#[derive(Debug)]
pub(super) struct Outgoing {
    xid: u32,
    content: Content,
    invalidate: Option<u32>,
}

impl ReplyTo {
    /// For a call that has no chunks.
    #[inline]
    pub(super) fn inline(xid: u32) -> Self {
        Self { xid, ..Self::default() }
    }

    /// Plans the reply, so that only its connection can still keep it from being sent.
    ///
    /// If that fails it returns the error, and another answer: `ERR_CHUNK` if the reply does not fit, or
    /// `SYSTEM_ERR` if the budget refuses it.
    #[inline]
    pub(super) fn results(
        self,
        body: Body,
        inline: usize,
        buffers: &Buffers,
    ) -> (Outgoing, Result<()>) {
        if self.offered.is_none() && SMALLEST + body.len(0) <= inline {
            return (self.with(Content::Plain(body)), Ok(()));
        }
        self.scattered(body, inline, buffers)
    }

    fn scattered(
        mut self,
        mut body: Body,
        inline: usize,
        buffers: &Buffers,
    ) -> (Outgoing, Result<()>) {
        if self.offered.is_some()
            && let Err(error) = body.register(buffers)
        {
            let error = error.context("cannot copy the reply to registered memory");
            return (self.refusal(Refusal::System, inline), Err(error));
        }
        match Scatter::plan(&body, self.offered.take().unwrap_or_default(), inline) {
            Ok(plan) => (self.with(Content::Scattered(body, Box::new(plan))), Ok(())),
            Err(error) => (self.fault(RdmaError::Chunk), Err(error)),
        }
    }

    pub(super) fn refusal(mut self, refusal: Refusal, inline: usize) -> Outgoing {
        /// The longest refusal.
        const ROOM: usize = 32;
        let Some(mut lists) = self.offered.take() else {
            return self.with(Content::Refusal(refusal, Kind::Plain));
        };
        // The chunks go back unused (RFC 8166, sections 4.3.2 and 4.3.3).
        lists.writes = lists.writes.drain(..).map(unused).collect();
        lists.reply = lists.reply.take().map(unused);
        if lists.header_len() + ROOM > inline {
            return self.fault(RdmaError::Chunk);
        }
        self.with(Content::Refusal(refusal, Kind::Inline(lists)))
    }

    pub(super) fn granted(self) -> Outgoing {
        self.with(Content::Granted)
    }

    pub(super) fn fault(self, fault: RdmaError) -> Outgoing {
        Self { invalidate: None, ..self }.with(Content::RdmaError(fault))
    }

    #[inline]
    fn with(self, content: Content) -> Outgoing {
        Outgoing { xid: self.xid, content, invalidate: self.invalidate }
    }
}

impl Outgoing {
    #[inline]
    pub(super) fn outcome(&self) -> Outcome {
        match self.content {
            Content::Plain(_) | Content::Scattered(..) => Outcome::Results,
            Content::Refusal(..) => Outcome::Refusal,
            Content::Granted => Outcome::Granted,
            Content::RdmaError(_) => Outcome::RdmaError,
        }
    }

    /// The bytes that go to the client's chunks.
    #[inline]
    pub(super) fn written_len(&self) -> usize {
        let Content::Scattered(_, plan) = &self.content else { return 0 };
        plan.writes.iter().map(|write| write.range.len()).sum()
    }

    /// The length of its results, wherever they go.
    #[inline]
    pub(super) fn results_len(&self) -> usize {
        let (Content::Plain(body) | Content::Scattered(body, _)) = &self.content else { return 0 };
        body.len(0)
    }

    /// Posts the writes that are not posted yet.
    #[inline]
    pub(super) fn write(&mut self, worker: &mut Worker, connection: ConnectionId) -> Result<()> {
        let Content::Scattered(body, plan) = &mut self.content else { return Ok(()) };
        while let Some(write) = plan.writes.get(plan.posted) {
            let part = write.memory(body).part(write.range.clone())?;
            worker.post(connection, Request::write(part, write.to).signalled(false))?;
            plan.posted += 1;
        }
        Ok(())
    }

    /// Posts the Send, as `send_request` says, which has no body yet.
    #[inline]
    pub(super) fn send(
        &self,
        worker: &mut Worker,
        buffers: &Buffers,
        head: &mut Vec<u8>,
        credits: u32,
        send_request: SendRequest<'_>,
    ) -> Result<()> {
        head.clear();
        let mut inline = None;
        match &self.content {
            Content::Plain(body) => {
                Header::emit(self.xid, credits, &Kind::Plain, head);
                inline = Some((body, 0));
            }
            Content::Scattered(body, plan) => {
                Header::emit(self.xid, credits, &plan.kind, head);
                inline = matches!(plan.kind, Kind::Inline(_)).then_some((body, plan.reduced));
            }
            Content::Refusal(refusal, kind) => {
                Header::emit(self.xid, credits, kind, head);
                refusal.emit(self.xid, head);
            }
            Content::Granted => {
                Header::emit(self.xid, credits, &Kind::Plain, head);
                emit_accepted(self.xid, 0, head);
            }
            Content::RdmaError(fault) => {
                Header::emit(self.xid, credits, &Kind::Error(*fault), head)
            }
        }
        SendRequest { body: inline, invalidate: self.invalidate, ..send_request }
            .post(worker, buffers, head)
    }
}
