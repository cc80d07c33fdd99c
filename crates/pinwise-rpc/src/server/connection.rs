//! One client's connection: its calls from their arrival to the service, and its replies from there out.
//!
//! A call passes through `deferred` if its records cannot be paid for, `waiting` until it is
//! admitted, and `fetching` while its Read chunks are read. A call without chunks skips all three.
//! Its reply waits in `outbox` for the send queue. All of this runs on the server's thread.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use pinwise::{
    Assembly, Buffer, Completion, ConnectionId, Error, ErrorKind, Operation, Remote, Request,
    Result,
};
use pinwise_runtime::{Context, Kept, Message};

use super::{
    Call, Peer, ServerStats, Service,
    admission::Admission,
    call::MessageBytes,
    config::GUARANTEED,
    credits::Credits,
    gather::Gather,
    heap::{Accounts, Heap},
    outgoing::{Outgoing, ReplyTo},
};
use crate::{
    buffers::Buffers,
    send::SendRequest,
    wire::{
        header::{ChunkLists, Header, Kind, RdmaError, capacity},
        rpc::is_reply,
    },
};

/// What the connections share.
pub(super) struct Core {
    pub(super) service: Box<dyn Service>,
    pub(super) buffers: Arc<Buffers>,
    pub(super) admission: Admission,
    pub(super) heap: Accounts,
    pub(super) max_message: usize,
    pub(super) stats: ServerStats,
    /// New calls are dropped, for their clients to send to the next server.
    pub(super) draining: bool,
    /// Scratch for a header.
    pub(super) head: Vec<u8>,
}

/// A call that stays in its receive buffer until there is memory for its chunk lists, or for the
/// start of its reply.
pub(super) struct Deferred {
    message: Kept,
    /// None for a call without chunks.
    segments: Option<usize>,
}

/// A call with chunks that waits to be admitted.
pub(super) struct Waiting {
    reply_to: ReplyTo,
    inline: MessageBytes,
    gather: Option<Gather>,
}

/// A call whose chunks are being read.
pub(super) struct PendingReads {
    reply_to: ReplyTo,
    message: Assembly,
    /// Those that are not posted yet.
    reads: VecDeque<(usize, Remote)>,
}

/// The tag of a reply's Send that is signalled. Its completion frees what the call was admitted for.
#[derive(Clone, Copy, Debug)]
struct ReplyTag {
    cost: usize,
}

impl ReplyTag {
    /// Tells it from the tag of any other work request, which is 0.
    const MARK: u64 = 1 << 63;

    fn encode(self) -> u64 {
        Self::MARK | self.cost as u64
    }

    fn decode(tag: u64) -> Option<Self> {
        (tag & Self::MARK != 0).then_some(Self { cost: (tag & !Self::MARK) as usize })
    }
}

pub(super) struct ClientConnection {
    pub(super) peer: Peer,
    /// The QP's `max_inline_data`.
    pub(super) max_inline_data: usize,
    /// Both ends allow Send with Invalidate (RFC 8797).
    may_invalidate: bool,
    credits: Credits,
    pub(super) heap: Heap,
    deferred: VecDeque<Deferred>,
    waiting: VecDeque<Waiting>,
    fetching: VecDeque<PendingReads>,
    outbox: VecDeque<Outgoing>,
    callbacks: VecDeque<Buffer>,
    /// The callback that is not answered yet, and when it went out.
    called_back: Option<(u32, Instant)>,
    /// The cost of its admitted calls.
    held: usize,
    /// The part of that which is with the service.
    serving: usize,
    /// Signalled sends that have not completed.
    unfinished: usize,
    /// When it was first found waiting for the client, since the client last did its part.
    stalled_since: Option<Instant>,
    /// Whether it is in the driver's list of those with something to do.
    pub(super) listed: bool,
}

impl ClientConnection {
    pub(super) fn new(peer: Peer, may_invalidate: bool, credits: Credits) -> Self {
        Self {
            peer,
            max_inline_data: 0,
            may_invalidate,
            credits,
            heap: Heap::default(),
            deferred: VecDeque::new(),
            waiting: VecDeque::new(),
            fetching: VecDeque::new(),
            outbox: VecDeque::new(),
            callbacks: VecDeque::new(),
            called_back: None,
            held: 0,
            serving: 0,
            unfinished: 0,
            stalled_since: None,
            listed: false,
        }
    }

    #[inline]
    pub(super) fn id(&self) -> ConnectionId {
        self.peer.connection()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.credits.in_progress() == 0 && self.unfinished == 0
    }

    /// What its end frees at once. The rest comes with the service's answers.
    pub(super) fn held_here(&self) -> usize {
        self.held - self.serving
    }

    fn waits_for_memory(&self) -> bool {
        !self.deferred.is_empty() || !self.waiting.is_empty()
    }

    /// Frees the room that its queues no longer need, and refunds that.
    pub(super) fn shrink(&mut self, cx: &mut Context<'_>, core: &mut Core) {
        if self.waiting.is_empty() && self.fetching.is_empty() {
            self.waiting.shrink_to_fit();
            self.fetching.shrink_to_fit();
            self.heap.remove_queues(&mut core.heap);
        }
        // Credits are never taken back, so a grant of 0 only asks how many are unspent.
        let Ok(unspent) = cx.grant(self.id(), 0) else { return };
        let window = (unspent + self.credits.in_progress()).max(GUARANTEED);
        // A busy client's window wavers, and its queues would only grow again.
        if self.is_idle() || window <= self.heap.window() / 2 {
            self.deferred.shrink_to_fit();
            self.outbox.shrink_to_fit();
            let _ = self.heap.set_window(&mut core.heap, window);
        }
    }

    #[inline]
    pub(super) fn arrive(
        &mut self,
        cx: &mut Context<'_>,
        core: &mut Core,
        message: &mut Message,
    ) -> Result<()> {
        let now = cx.now();
        let (header, rest) = match Header::parse(message) {
            Ok(parsed) => parsed,
            Err(malformed) => {
                let (xid, fault) = malformed.answer.ok_or(malformed.error)?;
                self.credits.arrive(now, 1);
                self.outbox.push_back(ReplyTo { xid, ..ReplyTo::default() }.fault(fault));
                return Ok(());
            }
        };
        let (lists, is_long) = match header.kind {
            Kind::Inline(_) if is_reply(rest) => {
                return self.handle_non_call(cx, core, header.xid, Some(rest));
            }
            Kind::Error(_) | Kind::Done => return self.handle_non_call(cx, core, header.xid, None),
            _ if core.draining => return Ok(()),
            Kind::Inline(lists) => (lists, false),
            Kind::Long(lists) => (lists, true),
        };
        self.credits.arrive(now, header.credits);
        core.stats.calls += 1;

        let segments = (is_long || lists != ChunkLists::default()).then(|| lists.segments());
        // Calls with chunks keep their order, or short lists could starve a long one.
        let may_pass = segments.is_none() || self.deferred.is_empty();
        if !(may_pass && self.make_room(core, segments)) {
            self.deferred.push_back(Deferred { message: cx.keep(message)?, segments });
            return Ok(());
        }
        let at = message.len() - rest.len();
        // A copy lets the receive be posted again. Keeping it is the fallback, as that needs no new
        // memory but counts against the connection's share.
        let inline = match core.buffers.pool.take(rest.len()) {
            Ok(mut copy) => copy.extend_from(rest).map(|()| MessageBytes::Own(copy))?,
            Err(_) => MessageBytes::Kept(cx.keep(message)?, at),
        };
        if segments.is_none() {
            self.serve(cx, core, ReplyTo { xid: header.xid, ..ReplyTo::default() }, inline);
        } else {
            self.queue_call(core, header.xid, lists, is_long, inline);
        }
        Ok(())
    }

    /// Whether a call with these `segments` can be taken now. If so, they are paid for.
    #[inline]
    fn make_room(&mut self, core: &mut Core, segments: Option<usize>) -> bool {
        let Some(segments) = segments else { return core.buffers.can_answer() };
        let queued = self.waiting.len() + self.fetching.len();
        self.heap.add_call(&mut core.heap, &core.admission, queued, segments)
    }

    /// Queues for admission a call whose chunk lists are paid for.
    fn queue_call(
        &mut self,
        core: &Core,
        xid: u32,
        mut lists: ChunkLists,
        is_long: bool,
        inline: MessageBytes,
    ) {
        let mut reply_to = ReplyTo {
            xid,
            invalidate: lists.only_rkey().filter(|_| self.may_invalidate),
            segments: lists.segments() as u32,
            ..ReplyTo::default()
        };
        let reads = std::mem::take(&mut lists.reads);
        let mut gather = None;
        if is_long || !reads.is_empty() {
            let inline_len = (!is_long).then_some(inline.len());
            let Ok(plan) = Gather::plan(&reads, inline_len, core.max_message) else {
                self.outbox.push_back(reply_to.fault(RdmaError::Chunk));
                return;
            };
            reply_to.cost = plan.len;
            gather = Some(plan);
        }
        let offers = lists.writes.iter().chain(&lists.reply);
        let offered = offers.fold(0_usize, |sum, chunk| sum.saturating_add(capacity(chunk)));
        // The client chooses the sizes of its chunks, so what they cost is capped.
        reply_to.cost += offered.min(core.max_message);
        reply_to.offered = lists;
        self.waiting.push_back(Waiting { reply_to, inline, gather });
    }

    /// Takes the deferred calls that there is memory for now.
    fn resume(&mut self, cx: &mut Context<'_>, core: &mut Core) -> Result<()> {
        while let Some(&Deferred { segments, .. }) = self.deferred.front()
            && self.make_room(core, segments)
            && let Some(Deferred { message, .. }) = self.deferred.pop_front()
        {
            // It parsed as a call when it arrived.
            let (header, rest) = Header::parse(&message).map_err(|malformed| malformed.error)?;
            let at = message.len() - rest.len();
            let inline = MessageBytes::Kept(message, at);
            let xid = header.xid;
            match header.kind {
                Kind::Long(lists) => self.queue_call(core, xid, lists, true, inline),
                Kind::Inline(lists) if segments.is_some() => {
                    self.queue_call(core, xid, lists, false, inline)
                }
                _ => self.serve(cx, core, ReplyTo { xid, ..ReplyTo::default() }, inline),
            }
        }
        Ok(())
    }

    /// Takes a message that is no call. It has used the receive to spare, which is replaced.
    fn handle_non_call(
        &mut self,
        cx: &mut Context<'_>,
        core: &mut Core,
        xid: u32,
        reply: Option<&[u8]>,
    ) -> Result<()> {
        if let (Some(_), Some(reply)) =
            (self.called_back.take_if(|(awaited, _)| *awaited == xid), reply)
        {
            core.service.called_back(&mut super::Context::of(cx), &self.peer, reply);
        }
        let unspent = cx.grant(self.id(), 0)?;
        cx.grant(self.id(), unspent + 1).map(drop)
    }

    #[inline]
    fn serve(
        &mut self,
        cx: &mut Context<'_>,
        core: &mut Core,
        reply_to: ReplyTo,
        message: MessageBytes,
    ) {
        let cost = reply_to.cost;
        match Call::new(&self.peer, reply_to, message) {
            Ok(call) => {
                self.serving += cost;
                core.service.call(&mut super::Context::of(cx), call);
            }
            Err(answer) => self.outbox.push_back(*answer),
        }
    }

    /// Starts the calls that there is memory for, and says whether any is left waiting.
    pub(super) fn admit(&mut self, cx: &mut Context<'_>, core: &mut Core) -> Result<bool> {
        if !self.deferred.is_empty() {
            self.resume(cx, core)?;
        }
        while let Some(next) = self.waiting.front()
            && core.admission.has_room(self.held, next.reply_to.cost)
            && core.buffers.can_answer()
        {
            let buffer =
                next.gather.as_ref().map(|plan| core.buffers.pool.take(plan.len)).transpose();
            let is_short =
                buffer.as_ref().is_err_and(|error| error.kind() == ErrorKind::OverBudget);
            if is_short {
                break;
            }
            let Some(Waiting { reply_to, inline, gather }) = self.waiting.pop_front() else {
                break;
            };
            self.held += reply_to.cost;
            core.admission.hold(reply_to.cost);
            match (buffer, gather) {
                (Ok(Some(mut buffer)), Some(Gather { len, copies, reads })) => {
                    buffer.set_len(len)?;
                    for (at, range) in copies {
                        buffer[at..at + range.len()].copy_from_slice(&inline[range]);
                    }
                    if reads.is_empty() {
                        self.serve(cx, core, reply_to, MessageBytes::Own(buffer))
                    } else {
                        let message = buffer.assemble();
                        let reads = reads.into();
                        self.fetching.push_back(PendingReads { reply_to, message, reads });
                    }
                }
                // It could never fit.
                (Err(_), _) => {
                    self.outbox
                        .push_back(reply_to.refusal(crate::Refusal::System, self.peer.0.inline));
                }
                _ => self.serve(cx, core, reply_to, inline),
            }
        }
        Ok(self.waits_for_memory())
    }

    pub(super) fn complete(
        &mut self,
        cx: &mut Context<'_>,
        core: &mut Core,
        done: Completion,
    ) -> Result<()> {
        done.result()?;
        self.stalled_since = None;
        if done.operation() == Operation::Read {
            // Only a call's last Read is signalled, and a QP completes its requests in order.
            let fetch = self.fetching.pop_front();
            let whole =
                fetch.and_then(|fetch| Some((fetch.reply_to, fetch.message.finish().ok()?)));
            let (reply_to, message) =
                whole.ok_or_else(|| Error::protocol("reads ended out of their order"))?;
            self.serve(cx, core, reply_to, MessageBytes::Own(message));
        } else if let Some(ReplyTag { cost }) = ReplyTag::decode(done.tag()) {
            self.unfinished -= 1;
            self.held -= cost;
            core.admission.release(cost);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn queue_reply(&mut self, reply: Outgoing) {
        self.serving -= reply.cost;
        self.outbox.push_back(reply);
    }

    pub(super) fn queue_callback(&mut self, message: Buffer) {
        self.callbacks.push_back(message);
    }

    /// Grants the credits that go with the next `leaving` replies, and returns the unspent ones. It
    /// grants none whose records the budget has refused.
    #[inline]
    fn grant(&mut self, cx: &mut Context<'_>, core: &mut Core, leaving: u32) -> Result<u32> {
        let mut wanted = self.credits.wanted(leaving, self.waits_for_memory());
        let staying = self.credits.in_progress() - leaving;
        if staying + wanted > self.heap.window()
            && self.heap.set_window(&mut core.heap, staying + wanted).is_err()
        {
            wanted = self.heap.window().saturating_sub(staying);
        }
        cx.grant(self.id(), wanted)
    }

    /// Posts all that it can. It fails with `QueueFull` or `OverBudget` where it can go on later.
    #[inline]
    pub(super) fn post(&mut self, cx: &mut Context<'_>, core: &mut Core) -> Result<()> {
        let connection = self.id();
        let max_inline_data = self.max_inline_data;
        let send_request =
            |tag| SendRequest { connection, max_inline_data, body: None, invalidate: None, tag };

        // One grant serves all the replies that are sure to go now.
        let mut unspent = 0;
        let mut covered = 0;
        while let Some(reply) = self.outbox.front_mut() {
            // The Writes go first on the same QP, so their data is placed before the Send arrives.
            reply.write(cx.worker(), connection)?;
            if covered == 0 {
                covered = self.outbox.len().min(cx.worker().send_room(connection)).max(1) as u32;
                unspent = self.grant(cx, core, covered)?;
            }
            let reply = &self.outbox[0];
            let is_last = self.outbox.len() == 1;
            // The replies behind it are as good as gone, and their credits are in `unspent`.
            let credits = self.credits.advertised(unspent.saturating_sub(covered - 1));
            // A completion is needed to free the cost, and for a shutdown to know that all has left.
            let is_signalled = reply.cost > 0 || core.draining && is_last;
            let tag = is_signalled.then_some(ReplyTag { cost: reply.cost }.encode());
            reply.send(cx.worker(), &core.buffers, &mut core.head, credits, send_request(tag))?;
            core.stats.rdma_errors += u64::from(reply.is_rdma_error());
            self.unfinished += usize::from(tag.is_some());
            if reply.segments > 0 {
                self.heap.remove_call(&mut core.heap, reply.segments as usize);
            }
            self.credits.finish();
            self.outbox.pop_front();
            covered -= 1;
            // While a signalled Send is outstanding, only a completion shows that the client reads.
            self.stalled_since = self.stalled_since.filter(|_| self.unfinished > 0);
        }

        for fetch in &mut self.fetching {
            while let Some(&(at, from)) = fetch.reads.front() {
                let request = Request::read(fetch.message.part(at..at + from.len())?, from);
                cx.worker().post(connection, request.signalled(fetch.reads.len() == 1))?;
                fetch.reads.pop_front();
            }
        }

        if let (None, Some(message)) = (self.called_back, self.callbacks.front()) {
            core.head.clear();
            let xid = crate::Decoder::new(message).u32()?;
            Header::emit(xid, 1, &Kind::Inline(ChunkLists::default()), &mut core.head);
            core.head.extend_from_slice(message);
            send_request(None).post(cx.worker(), &core.buffers, &mut core.head)?;
            self.callbacks.pop_front();
            self.peer.0.callbacks.fetch_sub(1, Ordering::Relaxed);
            self.called_back = Some((xid, cx.now()));
        }
        Ok(())
    }

    /// Fails if the client has not done its part for `limit`.
    pub(super) fn check_progress(&mut self, now: Instant, limit: Duration) -> Result<()> {
        if self.fetching.is_empty() && self.outbox.is_empty() && self.unfinished == 0 {
            self.stalled_since = None;
        } else if now.duration_since(*self.stalled_since.get_or_insert(now)) >= limit {
            let peer = self.peer.address();
            let message = format!("{peer} has taken no reply and served no chunk for {limit:?}");
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        Ok(())
    }

    /// Whether it has a call that waits for memory which only others hold.
    pub(super) fn is_crowded_out(&self) -> bool {
        self.waits_for_memory() && self.held == 0
    }

    /// Gives up on a callback that has had no answer for `limit`, and says whether more wait.
    pub(super) fn expire_callback(&mut self, now: Instant, limit: Duration) -> bool {
        self.called_back.take_if(|(_, since)| now.duration_since(*since) >= limit);
        !self.callbacks.is_empty()
    }
}
