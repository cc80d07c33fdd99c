//! From the protocol's frames to a send queue.
//!
//! Every work request of a node is posted here, on the worker's thread. Most Sends are unsignalled.

use std::time::Instant;

use pinwise::{
    Assembly, Buffer, Completion, ConnectionId, Error, ErrorKind, Frozen, Loan, Pool, Request,
    Result, Source, Worker,
};
use pinwise_runtime::Turns;
use slab::Slab;

use crate::{
    protocol::{Fetch, Frame, PathConnection, Protocol},
    rdma::{InFlight, Work},
    wire::HEADER,
};

/// The tags of every Send and revocation, and of the read of an offer. That of a socket's RDMA Read or Write is its
/// index in `transfers`.
const SEND: u64 = u64::MAX;
const FETCH: u64 = u64::MAX - 1;

/// One connection's send queue.
pub(super) struct Queue {
    pub(super) conn: PathConnection,
    pub(super) connection: ConnectionId,
    /// The QP's `max_inline_data`.
    pub(super) inline: usize,
    /// Every so many requests one is signalled, so that the queue never runs empty.
    pub(super) signal_every: u32,
    unsignalled: u32,
    /// One of those refers to a buffer, which only a later completion frees.
    holds_memory: bool,
    /// Completions that are to come.
    pub(super) awaited: u32,
    /// A read whose target can be registered only once another read has ended. Nothing may pass it.
    refused_read: Option<Box<Work>>,
    /// The message that the peer has been offered.
    loan: Option<Box<Loan>>,
    /// The message that is being read from the peer.
    fetching: Option<Assembly>,
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Some(read) = self.refused_read.take() {
            let message = "the connection ended before the read could be posted";
            read.in_flight
                .complete(Some(read.buffer), Err(Error::new(ErrorKind::Disconnected, message)));
        }
    }
}

impl Queue {
    pub(super) fn new(conn: PathConnection, connection: ConnectionId) -> Self {
        Self {
            conn,
            connection,
            inline: 0,
            signal_every: 1,
            unsignalled: 0,
            holds_memory: false,
            awaited: 0,
            refused_read: None,
            loan: None,
            fetching: None,
        }
    }

    fn fetch(&mut self, worker: &mut Worker, fetch: Fetch) -> Result<()> {
        let Fetch { buffer, filled, rest } = fetch;
        let message = self.fetching.insert(buffer.assemble());
        worker.post(self.connection, Request::read(message.part(filled..)?, rest).tag(FETCH))?;
        self.awaited += 1;
        Ok(())
    }

    /// The message that `completion` has fetched, if it is that of a fetch.
    pub(super) fn take_fetched(&mut self, completion: &Completion) -> Option<Result<Buffer>> {
        let message = self.fetching.take_if(|_| completion.tag() == FETCH)?;
        Some(completion.result().and_then(|()| Ok(message.finish()?)))
    }

    fn post(
        &mut self,
        worker: &mut Worker,
        request: Request<impl Source>,
        signal: bool,
    ) -> Result<()> {
        self.unsignalled += 1;
        let signal = signal || self.unsignalled >= self.signal_every;
        worker.post(self.connection, request.signalled(signal))?;
        if signal {
            self.unsignalled = 0;
            self.holds_memory = false;
            self.awaited += 1;
        }
        Ok(())
    }
}

pub(super) struct Poster {
    /// Tried in turn for a header.
    pools: [Pool; 2],
    /// Taken before a frame is, as a frame cannot be put back.
    next_header: Option<Buffer>,
    /// Each with whether it is a write.
    transfers: Slab<(InFlight, bool)>,
    /// A shutdown must know when each acknowledgement has left.
    pub(super) is_closing: bool,
}

impl Poster {
    pub(super) fn new(pools: [Pool; 2]) -> Self {
        Self { pools, next_header: None, transfers: Slab::new(), is_closing: false }
    }

    /// Posts what a connection has, as far as its queue has room. It is false if there was no
    /// memory to go on. The bytes count against the connection's turn.
    pub(super) fn fill(
        &mut self,
        worker: &mut Worker,
        now: Instant,
        protocol: &mut Protocol,
        queue: &mut Queue,
        turns: &mut Turns<ConnectionId>,
    ) -> Result<bool> {
        if let Some(loan) = queue.loan.take_if(|_| !protocol.is_lending(queue.conn)) {
            worker.revoke(*loan, SEND)?;
            queue.awaited += 1;
        }
        if let Some(read) = queue.refused_read.take()
            && !self.transfer(worker, queue, *read)?
        {
            return Ok(false);
        }
        // The fragments of a message mostly have the same header.
        let mut shared: Option<Frozen> = None;
        for _ in 0..worker.send_room(queue.connection) {
            let ready = self.next_header.take();
            let Some(mut buffer) =
                ready.or_else(|| self.pools.iter().find_map(|it| it.take(HEADER).ok()))
            else {
                return Ok(false);
            };
            match protocol.poll_frame(now, queue.conn) {
                None => {
                    self.next_header = Some(buffer);
                    break;
                }
                Some(Frame::Rdma(work)) => {
                    turns.spend(work.buffer.len());
                    if !self.transfer(worker, queue, work)? {
                        return Ok(false);
                    }
                }
                Some(Frame::Lend(message)) => {
                    // Where a loan pins the message once more, there may be no room for that.
                    queue.loan = worker.lend_frozen(queue.connection, &message).ok().map(Box::new);
                    protocol.handle_lent(queue.conn, queue.loan.as_ref().map(|loan| loan.remote()));
                }
                Some(Frame::Fetch(fetch)) => {
                    turns.spend(fetch.rest.len());
                    queue.fetch(worker, fetch)?;
                }
                Some(Frame::Send { header, payload, solicited, fenced, ends_burst }) => {
                    let header = header.emit();
                    let bytes = payload.as_deref().unwrap_or_default();
                    turns.spend(HEADER + bytes.len());
                    let is_inline = HEADER + bytes.len() <= queue.inline;
                    queue.holds_memory |= !is_inline;
                    let signal = ends_burst && (queue.holds_memory || self.is_closing);
                    if is_inline {
                        let request = send((&header, bytes), solicited, fenced);
                        queue.post(worker, request, signal)?;
                    } else if let Some(same) = shared.as_ref().filter(|it| it[..] == header) {
                        queue.post(
                            worker,
                            send((same, payload.as_ref()), solicited, fenced),
                            signal,
                        )?;
                    } else {
                        buffer.copy_from(&header)?;
                        let header = &*shared.insert(buffer.freeze());
                        let request = send((header, payload.as_ref()), solicited, fenced);
                        queue.post(worker, request, signal)?;
                        continue;
                    }
                }
            }
            self.next_header = Some(buffer);
        }
        Ok(!protocol.take_shortage())
    }

    /// It is false if the queue keeps the work until there is memory.
    fn transfer(&mut self, worker: &mut Worker, queue: &mut Queue, work: Work) -> Result<bool> {
        let Work { buffer, remote, write, in_flight } = work;
        let request =
            if write { Request::write(buffer, remote) } else { Request::read(buffer, remote) };
        match worker.post(queue.connection, request.tag(self.transfers.vacant_key() as u64)) {
            Ok(()) => {
                self.transfers.insert((in_flight, write));
                queue.awaited += 1;
                Ok(true)
            }
            // Some cards pin a read's target a second time, until that read ends.
            Err(refused)
                if refused.error.kind() == ErrorKind::OverBudget
                    && self.transfers.iter().any(|(_, &(_, is_write))| !is_write) =>
            {
                let buffer = refused.value.into_memory();
                queue.refused_read = Some(Box::new(Work { buffer, remote, write, in_flight }));
                Ok(false)
            }
            Err(refused) => {
                in_flight.complete(Some(refused.value.into_memory()), Err(refused.error.clone()));
                Err(refused.error)
            }
        }
    }

    pub(super) fn complete(&mut self, mut completion: Completion) {
        if let Some((in_flight, _)) = self.transfers.try_remove(completion.tag() as usize) {
            in_flight.complete(completion.take_buffer(), completion.result());
        }
    }
}

fn send<M: Source>(memory: M, solicited: bool, fenced: bool) -> Request<M> {
    Request::send(memory).solicited(solicited).fenced(fenced).tag(SEND)
}
