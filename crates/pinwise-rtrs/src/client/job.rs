//! One request, from its submission until its caller has the answer. It posts its own work requests,
//! and lends and revokes a read's buffer.

use std::time::Instant;

use pinwise::{
    Access, Buffer, ConnectionId, Domain, Error, Exposed, Frozen, Loan, Remote, Request, Result,
    Worker,
};
use pinwise_runtime::Reply;

use crate::wire::{Geometry, Header, LONGEST_HEADER};

/// The room for one chunk's message and header in the client's own memory.
pub(super) const SLOT: usize = 512;
/// The most send slots that sending takes: a loan, and the request.
pub(super) const SENDS: usize = 2;

pub(super) enum Data {
    /// Kept until the response, to be repeated.
    Write(Option<Frozen>),
    /// A read with no data.
    Nothing,
    /// A read's buffer, while no server can reach it.
    Owned(Buffer),
    Lent(Loan),
    /// On its way back from a loan.
    Returning,
}

/// A chunk, as one path reaches it.
pub(super) struct Destination<'a> {
    pub(super) connection: ConnectionId,
    pub(super) domain: &'a Domain,
    pub(super) chunk: u16,
    pub(super) remote: Remote,
    pub(super) geometry: Geometry,
    /// The client's own room for each chunk's message.
    pub(super) slots: &'a Exposed,
}

pub(super) struct Job {
    message: Box<[u8]>,
    pub(super) data: Data,
    pub(super) since: Instant,
    /// None once it has timed out.
    reply: Option<Reply<Option<Buffer>>>,
    /// The connection that its buffer was last lent on, and that buffer's length.
    pub(super) lent: Option<(ConnectionId, usize)>,
    /// The response, while the buffer is still returning.
    pub(super) outcome: Option<Result<()>>,
}

impl Job {
    pub(super) fn new(message: &[u8], data: Data, reply: Reply<Option<Buffer>>) -> Self {
        Self {
            message: message.into(),
            data,
            since: Instant::now(),
            reply: Some(reply),
            lent: None,
            outcome: None,
        }
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.reply.as_ref().is_some_and(|reply| !reply.is_cancelled())
    }

    pub(super) fn is_write(&self) -> bool {
        matches!(self.data, Data::Write(_))
    }

    /// The bytes that it takes to the server.
    pub(super) fn bytes_sent(&self) -> usize {
        let data = if let Data::Write(Some(data)) = &self.data { data.len() } else { 0 };
        self.message.len() + data
    }

    /// The bytes that a response brings, while it awaits one.
    pub(super) fn bytes_awaited(&self) -> usize {
        if let Data::Lent(loan) = &self.data { loan.remote().len() } else { 0 }
    }

    pub(super) fn is_returning(&self) -> bool {
        matches!(self.data, Data::Returning)
    }

    pub(super) fn fail(&mut self, error: &Error) {
        if let Some(reply) = self.reply.take() {
            reply.send(Err(error.clone()));
        }
    }

    /// Takes the buffer of a read whose loan has ended, or fails for want of one.
    pub(super) fn set_buffer(&mut self, buffer: Result<Buffer>) {
        self.data = match buffer {
            Ok(buffer) => Data::Owned(buffer),
            Err(error) => {
                self.fail(&error);
                Data::Nothing
            }
        };
    }

    pub(super) fn finish(self, outcome: Result<()>) {
        let buffer = if let Data::Owned(buffer) = self.data { Some(buffer) } else { None };
        if let Some(reply) = self.reply {
            reply.send(outcome.map(|()| buffer));
        }
    }

    /// Writes it into a chunk.
    pub(super) fn send(&mut self, worker: &mut Worker, to: Destination<'_>) -> Result<()> {
        let Destination { connection, domain, chunk, remote, geometry, slots } = to;
        self.data = match std::mem::replace(&mut self.data, Data::Returning) {
            Data::Owned(buffer) => match worker.lend(connection, buffer, Access::WRITE) {
                Ok(loan) => {
                    self.lent = Some((connection, loan.remote().len()));
                    Data::Lent(loan)
                }
                Err(refused) => {
                    self.data = Data::Owned(refused.value);
                    return Err(refused.error);
                }
            },
            other => other,
        };
        let (is_write, source, target) = match &self.data {
            Data::Write(source) => (true, source.as_ref(), None),
            Data::Lent(loan) => (false, None, Some(loan.remote())),
            _ => (false, None, None),
        };
        // Data that is not from the present pool gets an MR for this once, which the post keeps.
        let unregistered = source.filter(|data| !data.is_registered(domain));
        let registered = unregistered.map(|data| data.registered(domain)).transpose()?;
        let source = registered.as_ref().or(source);
        let start = usize::from(chunk) * SLOT;
        let len = self.message.len();
        let header = &mut [0; LONGEST_HEADER];
        let header = Header { is_write, message: len as u16, target }.emit(header);
        slots.write_at(start, &self.message)?;
        slots.write_at(start + len, header)?;
        // A read leaves room for its data, and a write brings it.
        let skipped = target.map_or(0, |to| to.len());
        let brought = source.map_or(0, |data| data.len());
        let signal = geometry.pack(chunk, skipped + brought + len);
        let pieces = (source, slots.part(start..start + len + header.len())?);
        Ok(worker.post(
            connection,
            Request::write_with_immediate(pieces, remote.slice(skipped..)?, signal.emit()),
        )?)
    }

    /// Starts to take a read's buffer back. It comes in a completion with the chunk as its tag.
    pub(super) fn recall(&mut self, worker: &mut Worker, chunk: u16) {
        match std::mem::replace(&mut self.data, Data::Returning) {
            Data::Lent(loan) => {
                worker
                    .revoke(loan, chunk.into())
                    .expect("a loan is recalled before its connection is dropped");
            }
            other => self.data = other,
        }
    }
}
