//! Posting receives, to a connection's own queue or to an SRQ, singly or as a list.
//!
//! This is the hot path, and part of the memory core. A receive is checked and recorded as a send
//! is in [`post`](super::post), but goes to the device at once. The usual one takes an
//! inlined short way, and any other goes as a list of one.

use std::panic::{self, AssertUnwindSafe};

use pinwise_verbs::{RecvRequest, Segment};

use super::{
    ConnectionId, SharedReceives, Worker, conn_mut,
    connection::{Conn, RequestInfo},
    refusals::{
        cannot_post, cannot_receive, queue_full, too_long, too_many_segments, unpaged, unregistered,
    },
    request::{Opcode, WrId},
    shared::{self, SharedQueue},
};
use crate::{
    Error, Refused, Result, Sink,
    device::DomainId,
    memory::segments::{self, Extent, Shape},
};

/// The largest message of any RDMA transport.
const MAX_RECEIVE: usize = 1 << 31;

/// Room to build a list in, which is kept so that posting allocates nothing.
#[derive(Default)]
pub(super) struct ReceiveList {
    requests: Vec<RecvRequest>,
    segments: Vec<Segment>,
}

/// What a receive queue asks of the memory that is posted to it.
#[derive(Clone, Copy)]
struct Rules {
    domain: DomainId,
    /// The most segments.
    limit: u32,
    /// The memory may be paged on demand.
    pages_in: bool,
}

/// A connection's own receive queue, or an SRQ.
trait ReceiveQueue {
    fn rules(&self) -> Rules;

    /// Whether it takes one more receive.
    fn has_room(&self) -> bool;

    /// Why it does not.
    fn refusal(&self) -> Error;

    /// Takes a receive's memory, and returns its `wr_id`. It has room.
    fn add(&mut self, sink: impl Sink, tag: u64) -> u64;

    /// The SGE of a receive of one piece that passes every check by the shortest way.
    #[inline(always)]
    fn describe_usual(&self, sink: &impl Sink) -> Option<Segment> {
        let piece = sink.only()?;
        // An empty piece has no SGE. Its length wraps here.
        let last = piece.len(Extent::Capacity).wrapping_sub(1);
        if !self.has_room() || last / MAX_RECEIVE > 0 || piece.is_read_only() {
            return None;
        }
        piece.by_usual_key(Extent::Capacity, self.rules().domain)
    }

    /// Checks any receive, takes its memory, and adds it to `list`.
    #[inline]
    fn admit<M: Sink>(
        &mut self,
        list: &mut ReceiveList,
        sink: M,
        tag: u64,
    ) -> Result<(), Refused<M>> {
        if !self.has_room() {
            return Err(Refused::new(self.refusal(), sink));
        }
        let shape = Shape::of(&sink, Extent::Capacity);
        let before = list.segments.len();
        if let Err(error) = describe(&sink, shape, self.rules(), |sge| list.segments.push(sge)) {
            list.segments.truncate(before);
            return Err(Refused::new(error, sink));
        }
        let id = self.add(sink, tag);
        list.requests.push(RecvRequest { id, segments: shape.segments as u16 });
        Ok(())
    }
}

impl ReceiveQueue for Conn {
    #[inline(always)]
    fn rules(&self) -> Rules {
        let pages_in = self.unpaged & Opcode::Receive.bit() == 0;
        Rules { domain: self.domain, limit: self.qp.sizes.recv_segments, pages_in }
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        self.receives.outstanding() < self.receive_limit
    }

    fn refusal(&self) -> Error {
        cannot_receive(self)
    }

    #[inline(always)]
    fn add(&mut self, sink: impl Sink, tag: u64) -> u64 {
        let opcode = Opcode::Receive;
        let id = self.wr_id(opcode, self.receives.posted().wrapping_add(1));
        self.receives.add(id, sink, Extent::Capacity, RequestInfo { tag, len: 0 }, true);
        id
    }
}

impl ReceiveQueue for SharedQueue {
    #[inline(always)]
    fn rules(&self) -> Rules {
        Rules { domain: self.domain.id(), limit: self.srq.segments, pages_in: self.pages_in }
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        self.broken.is_none() && !self.in_flight.is_full()
    }

    fn refusal(&self) -> Error {
        self.broken.clone().unwrap_or_else(queue_full)
    }

    #[inline(always)]
    fn add(&mut self, sink: impl Sink, tag: u64) -> u64 {
        let opcode = Opcode::SharedReceive;
        let number = self.in_flight.add(sink, RequestInfo { tag, len: 0 });
        WrId { owner: self.id.index(), opcode, number }.pack()
    }
}

/// Checks the memory of a receive, and gives `each` of its SGEs.
#[inline(always)]
fn describe(sink: &impl Sink, shape: Shape, rules: Rules, each: impl FnMut(Segment)) -> Result<()> {
    let opcode = Opcode::Receive;
    if shape.len > MAX_RECEIVE {
        Err(too_long(opcode, shape.len, MAX_RECEIVE))
    } else if shape.segments > rules.limit as usize {
        Err(too_many_segments(opcode, shape.segments, rules.limit))
    } else if shape.read_only {
        Err(cannot_post(opcode, "its memory is read-only"))
    } else if !rules.pages_in && segments::is_paged(sink, rules.domain) {
        Err(unpaged(opcode))
    } else if !segments::by_key(sink, Extent::Capacity, rules.domain, each) {
        Err(unregistered(opcode, shape.len, 0))
    } else {
        Ok(())
    }
}

/// Passes the caller's `sinks` to `take` until it refuses one, and holds back a panic of theirs.
/// What was taken is on the queue's record, so the device must get it too before that panic goes
/// on.
#[inline]
fn take_each<T, E>(
    sinks: impl IntoIterator<Item = T>,
    take: impl FnMut(T) -> Result<(), E>,
) -> std::thread::Result<Result<(), E>> {
    panic::catch_unwind(AssertUnwindSafe(|| sinks.into_iter().try_for_each(take)))
}

impl Worker {
    /// Posts a receive (`ibv_post_recv`), which offers memory for the peer's next send.
    ///
    /// It goes to the device at once, and may be posted as soon as the connection is
    /// [created](Self::create). A [`Buffer`](crate::Buffer) offers its whole capacity. `tag` comes
    /// back in the completion.
    ///
    /// On a datagram connection the message starts 40 bytes in, behind room for a route header. In
    /// a `Buffer` that room reads as zeros.
    #[doc(alias = "ibv_post_recv")]
    #[inline(always)]
    pub fn receive<M: Sink>(
        &mut self,
        connection: impl Into<ConnectionId>,
        sink: M,
        tag: u64,
    ) -> Result<(), Refused<M>> {
        let id = connection.into();
        // SAFETY: it only gets a receive.
        if let Some(conn) = unsafe { self.conns.receiving(id) }
            && let Some(segment) = conn.describe_usual(&sink)
        {
            let segments = [segment];
            let requests = [RecvRequest { id: conn.add(sink, tag), segments: 1 }];
            // SAFETY: the queue has a free slot, the SGE is keyed in its domain, and
            // `conn.receives` holds the memory, which nobody can borrow, until it is retired.
            if let Err(error) = unsafe { self.engine.post_recv(conn.qp.id, &requests, &segments) } {
                self.fail_post(id, error);
            }
            return Ok(());
        }
        std::hint::cold_path();
        self.receive_list(id, [(sink, tag)])
    }

    /// Posts a receive to an SRQ (`ibv_post_srq_recv`), for whichever of its connections is sent to
    /// next. It is otherwise as [`receive`](Self::receive).
    #[doc(alias = "ibv_post_srq_recv")]
    #[inline]
    pub fn receive_shared<M: Sink>(
        &mut self,
        queue: &SharedReceives,
        sink: M,
        tag: u64,
    ) -> Result<(), Refused<M>> {
        let id = queue.id();
        if let Some(srq) = self.shared.get_mut(id.index()).filter(|srq| srq.id == id)
            && let Some(segment) = srq.describe_usual(&sink)
        {
            let request = RecvRequest { id: srq.add(sink, tag), segments: 1 };
            // SAFETY: as in `receive`, with the SRQ's table holding the memory.
            let posted =
                unsafe { self.engine.post_shared_recv(srq.srq.id, &[request], &[segment]) };
            if let Err(error) = posted {
                self.break_shared(id, error);
            }
            return Ok(());
        }
        std::hint::cold_path();
        self.receive_shared_list(queue, [(sink, tag)])
    }

    /// Posts a chain of receives in one `ibv_post_recv`: as [`receive`](Self::receive) for each
    /// sink and tag.
    ///
    /// The first that is refused comes back. Those before it are posted, and the rest are left in
    /// the iterator. If the iterator panics, those that it gave before are posted too.
    #[doc(alias = "ibv_post_recv")]
    #[inline(never)]
    pub fn receive_list<M: Sink>(
        &mut self,
        connection: impl Into<ConnectionId>,
        sinks: impl IntoIterator<Item = (M, u64)>,
    ) -> Result<(), Refused<M>> {
        let id = connection.into();
        let list = &mut self.receive_list;
        list.requests.clear();
        list.segments.clear();
        let outcome = take_each(sinks, |(sink, tag)| match conn_mut(&mut self.conns, id) {
            Ok(conn) => conn.admit(list, sink, tag),
            Err(error) => Err(Refused::new(error, sink)),
        });
        if !list.requests.is_empty() {
            let conn = &self.conns[id.index()];
            // SAFETY: each request has a free slot, fits the queue and is keyed in its domain, and
            // `conn.receives` holds the memory, which nobody can borrow, until it is retired.
            let posted =
                unsafe { self.engine.post_recv(conn.qp.id, &list.requests, &list.segments) };
            if let Err(error) = posted {
                self.fail_post(id, error);
            }
        }
        outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))
    }

    /// As [`receive_list`](Self::receive_list), for an SRQ (`ibv_post_srq_recv`).
    #[doc(alias = "ibv_post_srq_recv")]
    #[inline(never)]
    pub fn receive_shared_list<M: Sink>(
        &mut self,
        queue: &SharedReceives,
        sinks: impl IntoIterator<Item = (M, u64)>,
    ) -> Result<(), Refused<M>> {
        let id = queue.id();
        let list = &mut self.receive_list;
        list.requests.clear();
        list.segments.clear();
        let outcome = take_each(sinks, |(sink, tag)| match shared::find(&mut self.shared, id) {
            Ok(srq) => srq.admit(list, sink, tag),
            Err(error) => Err(Refused::new(error, sink)),
        });
        if !list.requests.is_empty() {
            let srq = self.shared[id.index()].srq.id;
            // SAFETY: as in `receive_list`, with the SRQ's table holding the memory.
            let posted =
                unsafe { self.engine.post_shared_recv(srq, &list.requests, &list.segments) };
            if let Err(error) = posted {
                self.break_shared(id, error);
            }
        }
        outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))
    }
}
