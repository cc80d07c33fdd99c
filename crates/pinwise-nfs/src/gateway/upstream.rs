//! One TCP connection to the server, with the calls that travel on it.
//!
//! A call is unsent, then awaiting its reply; it is held instead while its XID stands for another call. This
//! module reads and writes the socket, which does not block. The time is an argument.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
    io::{self, BufReader, IoSlice},
    mem,
    net::{SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Frozen, Pool, Result};
use pinwise_rpc::{Call, Decoder, Peer, Ready};
use tracing::warn;

use super::{
    bulk,
    dial::SourcePort,
    origin::Origin,
    outstanding::{self, Outstanding, Verdict},
    records::{Record, Records, Step},
};
use crate::tcp::{self, mark};

/// Messages in one system call, and reads in one turn.
const BATCH: usize = 64;
/// Short replies are read several at a time through this much.
const STAGING: usize = 2048;
/// How much of a call is in its fingerprint: its header, and more of its arguments than servers compare.
const FINGERPRINTED: usize = 512;
/// The most XIDs that a connection keeps with no call waiting for them: about 3 MiB.
const MAX_ORPHANS: usize = 16 << 10;

/// What a connection with no call keeps, with the gateway's tables of it.
pub(super) const IDLE_BYTES: usize = 2 * size_of::<Upstream>() + STAGING;
/// What a call keeps. It may leave room in each of the three queues, which grow by doubling.
pub(super) const CALL_BYTES: usize =
    2 * (size_of::<Unsent>() + 2 * size_of::<Relayed>()) + outstanding::XID_BYTES;

/// A call, with the XID that the server sees.
struct Relayed {
    call: Call,
    xid: u32,
    fingerprint: u64,
    received: Instant,
    /// Its client has gone while it was queued.
    is_orphan: bool,
}

impl Relayed {
    fn is_overdue(&self, now: Instant, limit: Duration) -> bool {
        now.duration_since(self.received) >= limit
    }
}

enum Unsent {
    Call(Relayed),
    CallbackReply(Box<[u8]>),
}

impl Unsent {
    /// The record's mark and XID, and the rest of it.
    fn parts(&self) -> ([[u8; 4]; 2], &[u8]) {
        let message = match self {
            Self::Call(relayed) => relayed.call.message(),
            Self::CallbackReply(reply) => reply,
        };
        let (&own_xid, rest) = message.split_first_chunk().expect("the transport has read its XID");
        let xid = match self {
            Self::Call(relayed) => relayed.xid.to_be_bytes(),
            Self::CallbackReply(_) => own_xid,
        };
        ([mark(message.len()), xid], rest)
    }

    fn record_len(&self) -> usize {
        8 + self.parts().1.len()
    }
}

/// Its queues are bounded by its clients' credits, and paid for when those are granted.
pub(super) struct Upstream {
    pub(super) source: SourcePort,
    /// The port that the kernel gave it, if any would do.
    pub(super) borrowed_port: Option<u16>,
    server: SocketAddr,
    /// The client whose own connection this is, and who gets the server's callbacks.
    client: Option<Peer>,
    /// None until its source port is free.
    stream: Option<BufReader<TcpStream>>,
    pool: Pool,
    max_message: usize,
    unsent: VecDeque<Unsent>,
    /// How much of the first of those, with its mark, is written.
    written: usize,
    /// What the callback replies among them take.
    callback_bytes: usize,
    /// When the server last sent a whole message.
    last_heard: Option<Instant>,
    awaiting: VecDeque<Relayed>,
    /// Those whose XIDs stand for other calls.
    held: Vec<Relayed>,
    outstanding: Outstanding,
    fingerprints: RandomState,
    records: Records,
    /// What the budget is charged for its [`uncovered_bytes`](Self::uncovered_bytes).
    pub(super) charged: usize,
    /// Whether it has had a call since the last sweep.
    is_used: bool,
    /// Why there was no room for the next reply.
    pub(super) starved: Option<Error>,
    pub(super) watched: Option<Ready>,
    /// Whether the user has been told that it waits for its port.
    pub(super) is_reported: bool,
}

impl Upstream {
    /// A fixed source port makes it every client's who has that port, and any other makes it `peer`'s.
    pub(super) fn new(peer: &Peer, source: SourcePort, server: SocketAddr) -> Self {
        Self {
            source,
            borrowed_port: None,
            server,
            max_message: peer.max_message(),
            client: (!matches!(source, SourcePort::Fixed(_))).then(|| peer.clone()),
            stream: None,
            pool: peer.pool().clone(),
            unsent: VecDeque::new(),
            written: 0,
            callback_bytes: 0,
            last_heard: None,
            awaiting: VecDeque::new(),
            held: Vec::new(),
            outstanding: Outstanding::default(),
            fingerprints: RandomState::new(),
            records: Records::default(),
            charged: 0,
            is_used: false,
            starved: None,
            watched: None,
            is_reported: false,
        }
    }

    pub(super) fn socket(&self) -> Option<&TcpStream> {
        self.stream.as_ref().map(BufReader::get_ref)
    }

    pub(super) fn client(&self) -> Option<&Peer> {
        self.client.as_ref()
    }

    pub(super) fn pool(&self) -> &Pool {
        &self.pool
    }

    pub(super) fn set_socket(&mut self, socket: TcpStream) {
        self.stream = Some(BufReader::with_capacity(STAGING, socket));
    }

    /// While it is starved it still writes, as that frees buffers. With nothing to write it is not
    /// watched at all, or a hang-up would be reported for ever.
    pub(super) fn wants(&self) -> Option<Ready> {
        match (self.starved.is_some(), self.unsent.is_empty()) {
            (true, true) => None,
            (true, false) => Some(Ready::WRITE),
            (false, true) => Some(Ready::READ),
            (false, false) => Some(Ready::BOTH),
        }
    }

    fn calls(&self) -> impl Iterator<Item = &Relayed> {
        let unsent = self.unsent.iter().filter_map(|unsent| match unsent {
            Unsent::Call(relayed) => Some(relayed),
            Unsent::CallbackReply(_) => None,
        });
        unsent.chain(&self.awaiting).chain(&self.held)
    }

    /// The clients that its end would leave waiting. Some come more than once.
    pub(super) fn dependents(&self) -> impl Iterator<Item = &Peer> {
        let waiting = self.calls().filter(|relayed| !relayed.is_orphan);
        self.client.iter().chain(waiting.map(|relayed| relayed.call.peer()))
    }

    /// The clients that have waited `limit` for a reply. Some come more than once.
    pub(super) fn overdue(&self, now: Instant, limit: Duration) -> impl Iterator<Item = &Peer> {
        let overdue = self.calls().filter(move |it| !it.is_orphan && it.is_overdue(now, limit));
        overdue.map(|relayed| relayed.call.peer())
    }

    pub(super) fn has_unanswered(&self) -> bool {
        self.outstanding.has_unanswered()
    }

    pub(super) fn push_call(&mut self, call: Call, origin: &Origin, now: Instant) {
        let message = call.message();
        let own_xid = call.header().xid;
        let (xid, fingerprint) = if self.client.is_some() {
            // One client's XIDs are its own affair.
            (own_xid, 0)
        } else {
            let head = &message[..message.len().min(FINGERPRINTED)];
            let fingerprint = self.fingerprints.hash_one((origin.id, message.len(), head));
            (origin.xid(own_xid, message), fingerprint)
        };
        self.is_used = true;
        self.queue(Relayed { call, xid, fingerprint, received: now, is_orphan: false }, now);
    }

    fn queue(&mut self, relayed: Relayed, now: Instant) {
        match self.outstanding.handle_call(relayed.xid, relayed.fingerprint, now) {
            Verdict::Send => self.unsent.push_back(Unsent::Call(relayed)),
            Verdict::Share => self.await_reply(relayed),
            Verdict::Hold => self.held.push(relayed),
        }
    }

    fn await_reply(&mut self, mut relayed: Relayed) {
        if !relayed.is_orphan {
            relayed.call.release_message();
            self.awaiting.push_back(relayed);
        }
    }

    fn retry_held(&mut self, now: Instant) {
        for relayed in mem::take(&mut self.held) {
            self.queue(relayed, now);
        }
    }

    pub(super) fn push_callback_reply(&mut self, reply: &[u8]) {
        let replies = self.unsent.iter().filter(|it| matches!(it, Unsent::CallbackReply(_)));
        // A client answers one callback at a time, so only a server that never reads gets this far.
        if replies.count() < BATCH {
            self.callback_bytes += reply.len();
            self.unsent.push_back(Unsent::CallbackReply(reply.into()));
        }
    }

    /// Lets go of the calls whose connections have ended, but not of their XIDs. Those that are queued
    /// are still written: a repeat may be counting on them, and they stay ahead of what comes later.
    pub(super) fn forget_departed(&mut self) {
        let has_caller = |relayed: &Relayed| !relayed.call.peer().is_gone();
        self.awaiting.retain(has_caller);
        self.held.retain(has_caller);
        for unsent in &mut self.unsent {
            if let Unsent::Call(relayed) = unsent {
                relayed.is_orphan = !has_caller(relayed);
            }
        }
        self.shrink();
    }

    /// Frees the room of queues that are less than half full, since the credits that paid for it may
    /// have ended.
    fn shrink(&mut self) {
        self.unsent.shrink_to(2 * self.unsent.len());
        self.awaiting.shrink_to(2 * self.awaiting.len());
        self.held.shrink_to(2 * self.held.len());
        self.outstanding.shrink();
    }

    /// The heap that no client's credits pay for: callbacks' replies, and XIDs with no call. While it has
    /// such XIDs it may outlive its clients, so then it pays for itself too.
    pub(super) fn uncovered_bytes(&self) -> usize {
        let orphans =
            self.outstanding.len().saturating_sub(self.unsent.len() + self.awaiting.len());
        let itself = if orphans > 0 { IDLE_BYTES } else { 0 };
        self.callback_bytes + orphans * outstanding::XID_BYTES + itself
    }

    /// Whether only a new connection to the server can help. One overdue call is no such case.
    fn needs_reset(&self, now: Instant, limit: Duration) -> bool {
        let is_overdue = |relayed: &Relayed| relayed.is_overdue(now, limit);
        let is_silent = self.last_heard.is_none_or(|at| now.duration_since(at) >= limit);
        let calls = self.calls().count();
        (is_silent && self.calls().any(is_overdue))
            // Its XID is a tombstone's, which nothing else frees. Its client would be held again.
            || self.held.iter().any(is_overdue)
            || self.outstanding.len() > calls + MAX_ORPHANS
            // Nobody notices this one. The second `limit` is for an overdue call's client to come back in.
            || (calls == 0 && self.outstanding.are_all_older(now, limit.saturating_mul(2)))
    }

    /// Fails if the connection must be reset, and else says whether another sweep is needed. Once it has
    /// been idle from one sweep to the next, it frees its queues.
    pub(super) fn sweep(&mut self, now: Instant, limit: Duration) -> Result<bool> {
        self.outstanding.expire(now, limit);
        if self.needs_reset(now, limit) {
            return Err(self.starved.take().unwrap_or_else(|| no_answer(limit)));
        }
        self.retry_held(now);
        let was_used = mem::take(&mut self.is_used);
        if was_used || !self.outstanding.is_empty() || !self.unsent.is_empty() {
            self.shrink();
            return Ok(true);
        }
        self.unsent.shrink_to_fit();
        self.held.shrink_to_fit();
        self.awaiting.shrink_to_fit();
        self.outstanding = Outstanding::default();
        Ok(false)
    }

    /// Writes what the socket takes at once.
    pub(super) fn write(&mut self) -> Result<()> {
        let Some(socket) = self.socket().filter(|_| !self.unsent.is_empty()) else { return Ok(()) };
        let mut heads = [[[0; 4]; 2]; BATCH];
        let mut slices = [IoSlice::new(&[]); 2 * BATCH];
        for ((pair, head), unsent) in slices.chunks_mut(2).zip(&mut heads).zip(&self.unsent) {
            let (mark_and_xid, rest) = unsent.parts();
            *head = mark_and_xid;
            pair[0] = IoSlice::new(head.as_flattened());
            pair[1] = IoSlice::new(rest);
        }
        let mut slices = &mut slices[..2 * BATCH.min(self.unsent.len())];
        IoSlice::advance_slices(&mut slices, self.written);
        match tcp::send(socket, slices) {
            Ok(len) => self.written += len,
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Err(cause) => return Err(Error::os("cannot write to the NFS server", cause)),
        }
        while let Some(sent) = self.unsent.pop_front_if(|it| it.record_len() <= self.written) {
            self.written -= sent.record_len();
            match sent {
                Unsent::Call(relayed) => {
                    self.outstanding.handle_written(relayed.xid);
                    self.await_reply(relayed);
                }
                Unsent::CallbackReply(reply) => self.callback_bytes -= reply.len(),
            }
        }
        Ok(())
    }

    /// Relays what the server has sent.
    pub(super) fn read(&mut self, now: Instant) -> Result<()> {
        self.starved = None;
        let mut relayed = false;
        for reads in 0.. {
            let Some(stream) = &mut self.stream else { break };
            // What is staged would not make the socket ready again.
            if reads >= BATCH && stream.buffer().is_empty() {
                break;
            }
            match self.records.advance(stream, &self.pool, self.max_message) {
                Ok(Step::Whole(record)) => {
                    self.last_heard = Some(now);
                    self.relay(record)?;
                    relayed = true;
                }
                Ok(Step::More) => {}
                Ok(Step::Blocked) => break,
                Err(error) if error.kind() == ErrorKind::OverBudget => {
                    self.starved = Some(error);
                    break;
                }
                // The server's last replies go out first. Its end is still there in the next turn.
                Err(_) if relayed && stream.buffer().is_empty() => break,
                Err(error) => return Err(error),
            }
        }
        self.retry_held(now);
        Ok(())
    }

    fn relay(&mut self, record: Record) -> Result<()> {
        let Record { mut bytes, len } = record;
        let mut head = Decoder::new(&bytes);
        let xid = head.u32()?;
        // The direction is 0 for a call, which from the server is a callback.
        if !head.bool()? {
            if let Some(client) = &self.client
                && let Err(error) = check_whole(&bytes, len).and_then(|()| client.call_back(&bytes))
            {
                let peer = client.address();
                warn!(%peer, server = %self.server, %error, "cannot relay a callback");
            }
            return Ok(());
        }

        let is_repeated = self.outstanding.handle_reply(xid);
        let Some(first) = self.take_caller(xid) else { return Ok(()) };
        // Back to the client's own XID.
        bytes[..4].copy_from_slice(&first.header().xid.to_be_bytes());
        let reply = bytes.freeze();
        // Whoever else waits under this XID has sent the very same call.
        while is_repeated && let Some(repeat) = self.take_caller(xid) {
            answer(repeat, reply.clone(), len, self.server);
        }
        answer(first, reply, len, self.server);
        Ok(())
    }

    fn take_caller(&mut self, xid: u32) -> Option<Call> {
        let index = self.awaiting.iter().position(|relayed| relayed.xid == xid)?;
        self.awaiting.remove(index).map(|relayed| relayed.call)
    }
}

/// Why a client is made to send its calls again.
pub(super) fn no_answer(limit: Duration) -> Error {
    Error::new(ErrorKind::TimedOut, format!("a call has had no answer for {limit:?}"))
        .with_limit("timeout")
}

/// Fails if only the head of a message of `len` bytes was `kept`.
fn check_whole(kept: &[u8], len: usize) -> Result<()> {
    if len == kept.len() {
        return Ok(());
    }
    let what = format!("the NFS server's message takes {len} bytes, more than the gateway relays");
    Err(Error::protocol(what).with_limit("max_message"))
}

fn answer(call: Call, reply: Frozen, len: usize, server: SocketAddr) {
    let peer = call.peer().address();
    let outcome = match check_whole(&reply, len) {
        Ok(()) => {
            let bulk = bulk::find(call.header(), &reply, call.write_chunks());
            call.relay(reply, &bulk)
        }
        Err(error) => {
            call.overflow();
            Err(error)
        }
    };
    if let Err(error) = outcome {
        warn!(%peer, %server, %error, limit = error.limit(), "cannot relay a reply");
    }
}
