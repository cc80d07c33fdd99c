//! One connection of the client: posting what the rules offer, and reading what comes back.
//!
//! It decides nothing about the order or the fate of calls. It only says what went wrong.

use std::sync::Arc;

use pinwise::{ByteSize, ConnectionId, Error, ErrorKind, Features, Result, Worker};
use pinwise_runtime::{PeerSinks, traffic::Meter};

use super::{
    job::{Job, Real},
    rules::{Obstacle, Transmit},
    shape::{Form, Shape},
};
use crate::{
    Auth, CallHeader, Decoder, Encode,
    body::Body,
    buffers::Buffers,
    send::SendRequest,
    wire::{
        header::{ChunkLists, Header, Kind, RdmaError},
        private_data::Thresholds,
        probe::Probe,
    },
};

/// A connection that is up.
pub(super) struct Link {
    pub(super) id: ConnectionId,
    pub(super) inline: Thresholds,
    /// The QP's `max_inline_data`.
    pub(super) max_inline_data: usize,
    /// The size of its receives.
    pub(super) receive_size: usize,
    /// The credits that each header asks for.
    pub(super) depth: u32,
    /// The server has been told that it may invalidate rkeys.
    pub(super) allows_invalidation: bool,
    /// Registered with this connection's card.
    pub(super) buffers: Arc<Buffers>,
    /// They end with the connection, so the next one starts with none of this server's bytes.
    pub(super) sinks: PeerSinks,
    pub(super) meter: Meter,
    /// Scratch for a header.
    pub(super) head: Vec<u8>,
}

impl Link {
    #[inline]
    pub(super) fn post_receive(&self, worker: &mut Worker) -> Result<(), Obstacle> {
        let buffer = self.buffers.pool.take(self.receive_size);
        let posted = buffer.and_then(|buffer| Ok(worker.receive(self.id, buffer, 0)?));
        posted.map_err(|error| self.obstacle(worker, error))
    }

    /// Lends a call's chunks, and posts its Send. After an obstacle it can be called again.
    #[inline]
    pub(super) fn send(
        &mut self,
        worker: &mut Worker,
        transmit: Transmit<'_, Real>,
    ) -> Result<(), Obstacle> {
        let Transmit { xid, probe, call, .. } = transmit;
        if let Some(demand) = probe {
            let posted = self.post_probe(worker, xid, demand, call);
            return posted.map_err(|error| self.obstacle(worker, error));
        }
        let shape = Shape::of(&call.message.body, call.message.expected, self.inline);
        let mut kind = Kind::Plain;
        if shape.has_chunks() {
            kind = self.lend(worker, call, shape).map_err(|error| self.obstacle(worker, error))?;
            let are_windows = call.loans.as_ref().is_none_or(|chunks| chunks.are_windows());
            if self.allows_invalidation && !are_windows {
                return Err(Obstacle::Invalidation);
            }
        }
        self.head.clear();
        Header::emit(xid, self.depth, &kind, &mut self.head);
        let body = &call.message.body;
        let inline = match shape.form {
            Form::Whole => Some((body, 0)),
            Form::Reduced => Some((body, body.items.len())),
            Form::Long => None,
        };
        self.post(worker, inline).map_err(|error| self.obstacle(worker, error))?;
        self.meter.sent(body.len(0));
        Ok(())
    }

    fn lend(&mut self, worker: &mut Worker, call: &mut Job, shape: Shape) -> Result<Kind> {
        if shape.form != Form::Whole {
            call.message.body.register(&self.buffers)?;
        }
        let chunks = call.loans.get_or_insert_default();
        chunks.lend(worker, self.id, &mut self.sinks, &call.message.body, shape)
    }

    /// A probe goes to the program of the call that waits behind it, which the server is sure to have.
    #[cold]
    fn post_probe(&mut self, worker: &mut Worker, xid: u32, demand: u32, next: &Job) -> Result<()> {
        self.head.clear();
        Header::emit(xid, self.depth, &Kind::Plain, &mut self.head);
        let next = CallHeader::parse(&mut Decoder::new(&next.message.body.own))?;
        let null = CallHeader::new(xid, next.program, next.version, 0);
        null.emit(&Auth::None, &mut self.head);
        let host_progress = worker.device().supports(Features::HOST_PROGRESS);
        self.head.raw(&Probe { demand, host_progress }.emit());
        self.post(worker, None)
    }

    #[inline]
    fn post(&mut self, worker: &mut Worker, body: Option<(&Body, usize)>) -> Result<()> {
        let request = SendRequest {
            connection: self.id,
            max_inline_data: self.max_inline_data,
            body,
            invalidate: None,
            tag: None,
        };
        request.post(worker, &self.buffers, &mut self.head)
    }

    #[cold]
    fn obstacle(&self, worker: &mut Worker, error: Error) -> Obstacle {
        match error.kind() {
            ErrorKind::QueueFull => Obstacle::Queue,
            ErrorKind::OverBudget => Obstacle::Memory(error),
            // A connection that has failed has no room.
            _ if worker.send_room(self.id) > 0 => Obstacle::Call(error),
            _ => Obstacle::Connection(error),
        }
    }
}

/// Checks a reply's header against what its call offered.
#[inline]
pub(super) fn note_reply(call: &mut Job, kind: &Kind) -> Result<()> {
    match kind {
        Kind::Plain => match &mut call.loans {
            Some(chunks) => chunks.note(&ChunkLists::default(), false),
            None => Ok(()),
        },
        Kind::Inline(lists) => call.loans.get_or_insert_default().note(lists, false),
        Kind::Long(lists) => call.loans.get_or_insert_default().note(lists, true),
        Kind::Error(RdmaError::Version { low, high }) => {
            let what = format!("the server has versions {low} to {high} of RPC-over-RDMA, not 1");
            Err(Error::new(ErrorKind::Unsupported, what))
        }
        Kind::Error(RdmaError::Chunk) | Kind::Done => Err(chunk_error(call)),
    }
}

#[cold]
fn chunk_error(call: &Job) -> Error {
    let sent = ByteSize::from(call.message.body.len(0));
    let reply = ByteSize::from(call.message.expected.whole());
    Error::protocol(format!(
        "the server answered ERR_CHUNK: it takes no call of {sent}, or its reply is longer than the \
         {reply} expected"
    ))
    .with_help(
        "say how long the reply can be, with `expect` or `expect_bulk` on the request; if that is \
         right, raise the server's longest message (`--max-message`)",
    )
    .with_limit("max_message")
}
