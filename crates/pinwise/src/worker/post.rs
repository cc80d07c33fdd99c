//! Posting work requests: handing memory to the device.
//!
//! This is the hot path, and part of the memory core. A send is checked, recorded in its queue's
//! `InFlight` and staged in the worker's [`Batch`], which goes to the device as one list. A receive
//! goes at once. The `unsafe` calls rest on those checks, and on the record being made before the
//! device sees the request.

use std::sync::LazyLock;

use pinwise_verbs::{Engine, Op, RecvRequest, Segment, SendFlags, SendRequest, Target};

use super::{
    ConnectionId, Request, SharedReceives, Worker, conn_mut,
    connection::{Conn, Failure, RequestInfo, State},
    request::{Opcode, WrId},
};
use crate::{
    ByteSize, Error, ErrorKind, Refused, Result, Sink,
    memory::{
        parts::Memory,
        segments::{self, Extent, Shape},
    },
};

/// Requests that are staged before the device gets them unasked.
pub(super) const BATCH_REQUESTS: usize = 256;
/// Room for staged requests' borrowed bytes, made on first use.
pub(super) const BATCH_BYTES: usize = 16 << 10;
/// The largest message of any RDMA transport.
const MAX_RECEIVE: usize = 1 << 31;

/// Requests of one connection that its `InFlight` holds and the device has not seen yet.
#[derive(Default)]
pub(super) struct Batch {
    /// The index of that connection.
    owner: usize,
    pub(super) requests: Vec<SendRequest>,
    pub(super) segments: Vec<Segment>,
    /// Borrowed bytes of inline requests. Segments point into it, so it never grows while any are
    /// staged.
    pub(super) copies: Vec<u8>,
    /// A buffer is staged behind the last signalled request, and would never come back.
    needs_signal: bool,
    /// Scratch for one receive.
    receive: Vec<Segment>,
}

impl Worker {
    /// Posts a work request to the send queue (`ibv_post_send`) of a connection that is up.
    ///
    /// The request is staged. [`flush`](Self::flush), [`poll`](Self::poll) or any wait sends it,
    /// together with others staged since.
    ///
    /// A refused request comes back whole, and the connection is unharmed. After
    /// [`ErrorKind::QueueFull`], [`Event::Writable`](crate::Event::Writable) says when to try
    /// again.
    #[doc(alias = "ibv_post_send")]
    #[inline(always)]
    pub fn post<M: Memory>(
        &mut self,
        connection: impl Into<ConnectionId>,
        request: Request<M>,
    ) -> Result<(), Refused<Request<M>>> {
        self.stage(connection.into(), Opcode::of(&request.op), request)
    }

    #[inline(always)]
    pub(super) fn stage<M: Memory>(
        &mut self,
        id: ConnectionId,
        opcode: Opcode,
        request: Request<M>,
    ) -> Result<(), Refused<Request<M>>> {
        let shape = Shape::of(&request.memory, Extent::InUse);
        let batch = &self.batch;
        if batch.owner != id.index()
            || batch.requests.len() == BATCH_REQUESTS
            || shape.borrowed > batch.copies.capacity() - batch.copies.len()
        {
            self.restart_batch(id, shape.borrowed);
        }
        let batch = &mut self.batch;
        let conn = match conn_mut(&mut self.conns, id) {
            Ok(conn) => conn,
            Err(error) => return Err(Refused::new(error, request)),
        };
        if conn.allowed & opcode.bit() == 0 {
            return Err(Refused::new(not_allowed(conn, opcode, &self.device), request));
        }
        if conn.sends.outstanding() >= conn.send_depth {
            conn.owes_writable = true;
            return Err(Refused::new(queue_full(), request));
        }
        if let Err(error) = check(conn, opcode, &request, shape) {
            return Err(Refused::new(error, request));
        }

        let mut flags = request.flags;
        let small = (1..=conn.inline as usize).contains(&shape.len);
        let fits_inline = small && !opcode.fetches() && !shape.never_inline;
        // Some devices cannot invalidate from an inline send, so there a key comes first.
        let try_key = !fits_inline || opcode == Opcode::SendInvalidate;
        if !(try_key
            && segments::by_key(&request.memory, Extent::InUse, conn.domain, &mut batch.segments))
        {
            if !fits_inline {
                return Err(Refused::new(unregistered(opcode, shape.len, conn.inline), request));
            }
            flags |= SendFlags::INLINE;
            segments::by_pointer(&request.memory, &mut batch.copies, &mut batch.segments);
        }

        if opcode == Opcode::Read && conn.opens_targets {
            let first = batch.segments.len() - shape.segments;
            let own = &mut batch.segments[first..];
            // SAFETY: a read's memory is a sink. It has just been keyed, and is added next.
            let opened =
                unsafe { conn.sends.open_targets(&request.memory, &conn.cold.domain, 1, own) };
            if let Err(error) = opened {
                batch.segments.truncate(first);
                return Err(Refused::new(error, request));
            }
        }

        // Nothing can refuse the request from here on, so its memory is taken.
        let info = RequestInfo { tag: request.tag, len: shape.len as u32, opcode };
        let report = flags.contains(SendFlags::SIGNALLED);
        batch.needs_signal |= conn.sends.add(request.memory, Extent::InUse, info, report);
        let number = conn.sends.posted();
        if conn.signal(report) {
            flags |= SendFlags::SIGNALLED;
            batch.needs_signal = false;
        }
        let id = WrId { owner: id.index(), opcode, number }.pack();
        batch.requests.push(SendRequest {
            id,
            op: request.op,
            flags,
            segments: shape.segments as u16,
        });
        Ok(())
    }

    /// Submits what is staged, and begins a batch for `id` with room for its `borrowed` bytes.
    fn restart_batch(&mut self, id: ConnectionId, borrowed: usize) {
        self.submit();
        self.batch.owner = id.index();
        if borrowed > 0 {
            // Only what fits the inline size is ever copied.
            let inline = self.conn(id).map_or(0, |conn| conn.inline as usize);
            self.batch.copies.reserve(BATCH_BYTES.max(inline));
        }
    }

    /// Hands the queued requests to the device as one list, which on a card rings one doorbell and
    /// starts them. Unlike [`flush`](Self::flush), it lets `soft` go on collecting requests for one
    /// system call.
    #[doc(alias = "doorbell")]
    #[inline]
    pub fn submit(&mut self) {
        let batch = &mut self.batch;
        let Some(last) = batch.requests.last_mut() else { return };
        let conn = &mut self.conns[batch.owner];
        if batch.needs_signal {
            last.flags |= SendFlags::SIGNALLED;
            conn.last_signalled = conn.sends.posted();
            batch.needs_signal = false;
        }
        // SAFETY: `stage` checked each request against the connection's state, verbs, sizes and
        // free slots, and the connection cannot close while requests are staged. Each segment is
        // keyed in its domain, or inline and readable. `conn.sends` holds the memory until it is
        // retired, and only a `Sink`, which nobody can borrow meanwhile, is written.
        let posted = unsafe { self.engine.post_send(conn.qp.id, &batch.requests, &batch.segments) };
        batch.requests.clear();
        batch.segments.clear();
        batch.copies.clear();
        if let Err(error) = posted {
            conn.fail(&mut *self.engine, Failure::Post(error));
        }
    }

    /// Sends every queued request (`ibv_post_send`), as far as the network takes them without
    /// waiting.
    #[doc(alias = "ibv_post_send")]
    #[inline]
    pub fn flush(&mut self) {
        self.submit();
        self.engine.flush();
    }

    /// How many more requests the connection's send queue takes at present; 0 unless it is up.
    #[inline]
    pub fn send_room(&self, connection: impl Into<ConnectionId>) -> usize {
        let conn = self.conn(connection.into()).ok().filter(|conn| conn.allowed != 0);
        conn.map_or(0, |conn| conn.send_depth.saturating_sub(conn.sends.outstanding()) as usize)
    }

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
        let list = &mut self.batch.receive;
        let conn = match conn_mut(&mut self.conns, connection.into()) {
            Ok(conn) => conn,
            Err(error) => return Err(Refused::new(error, sink)),
        };
        if conn.receives.outstanding() >= conn.receive_depth || conn.is_closed() {
            return Err(Refused::new(cannot_receive(conn), sink));
        }
        if let Err(error) = describe_receive(&sink, conn.receive_rules(), list) {
            return Err(Refused::new(error, sink));
        }
        let opcode = Opcode::Receive;
        conn.receives.add(sink, Extent::Capacity, RequestInfo { tag, len: 0, opcode }, true);
        let id = WrId { owner: conn.id.index(), opcode, number: conn.receives.posted() }.pack();
        let request = RecvRequest { id, segments: list.len() as u16 };
        // SAFETY: the queue has a free slot, the list fits it and is keyed in its domain, and
        // `conn.receives` holds the memory, which nobody can borrow, until it is retired.
        if let Err(error) = unsafe { self.engine.post_recv(conn.qp.id, &[request], list) } {
            conn.fail(&mut *self.engine, Failure::Post(error));
        }
        Ok(())
    }

    /// Posts a receive to an SRQ (`ibv_post_srq_recv`), for whichever of its connections is sent to
    /// next. It is otherwise as [`receive`](Self::receive).
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn receive_shared<M: Sink>(
        &mut self,
        queue: &SharedReceives,
        sink: M,
        tag: u64,
    ) -> Result<(), Refused<M>> {
        let list = &mut self.batch.receive;
        let checked = super::shared::find(&mut self.shared, queue.id()).and_then(|shared| {
            shared.broken.clone().map_or(Ok(()), Err)?;
            describe_receive(&sink, shared.receive_rules(), list)?;
            Ok((shared.in_flight.vacant().ok_or_else(queue_full)?, shared))
        });
        let (entry, shared) = match checked {
            Ok(found) => found,
            Err(error) => return Err(Refused::new(error, sink)),
        };
        let opcode = Opcode::SharedReceive;
        shared.in_flight.add(entry, sink, RequestInfo { tag, len: 0, opcode });
        let id = WrId { owner: queue.id().index(), opcode, number: entry }.pack();
        let request = RecvRequest { id, segments: list.len() as u16 };
        // SAFETY: as in `receive`, with the SRQ's table holding the memory.
        if let Err(error) = unsafe { self.engine.post_shared_recv(shared.srq.id, &[request], list) }
        {
            self.break_shared(queue.id(), error);
        }
        Ok(())
    }
}

/// What a receive queue asks of the memory that is posted to it.
#[derive(Clone, Copy)]
pub(super) struct ReceiveRules {
    pub(super) domain: crate::device::DomainId,
    /// The most segments.
    pub(super) limit: u32,
    /// The memory may be paged on demand.
    pub(super) pages_in: bool,
}

impl Conn {
    #[inline(always)]
    fn pages_in(&self, opcode: Opcode) -> bool {
        self.unpaged & opcode.bit() == 0
    }

    #[inline(always)]
    pub(super) fn receive_rules(&self) -> ReceiveRules {
        let pages_in = self.pages_in(Opcode::Receive);
        ReceiveRules { domain: self.domain, limit: self.qp.sizes.recv_segments, pages_in }
    }

    /// Whether the latest request is signalled: if `asked`, or if it ends a queue's worth of
    /// unsignalled ones, which would never free a slot.
    #[inline(always)]
    pub(super) fn signal(&mut self, asked: bool) -> bool {
        let number = self.sends.posted();
        let signalled = asked || number.wrapping_sub(self.last_signalled) >= self.longest_run;
        if signalled {
            self.last_signalled = number;
        }
        signalled
    }

    /// Stops the connection. Its requests come back, and the failure is reported, once it has
    /// closed.
    #[cold]
    pub(super) fn fail(&mut self, engine: &mut dyn Engine, failure: Failure) {
        if !self.is_closed() && self.cold.failure.is_none() {
            self.cold.failure = Some(failure);
            engine.disconnect(self.qp.id);
        }
    }
}

/// Refuses what the device would fail, since a failed work request ends the whole connection.
#[inline(always)]
pub(super) fn check<M: Memory>(
    conn: &Conn,
    opcode: Opcode,
    request: &Request<M>,
    shape: Shape,
) -> Result<()> {
    let remote_len = request.remote_len;
    let Shape { len, segments, .. } = shape;
    if len > conn.max_message as usize {
        return Err(too_long(opcode, len, conn.max_message as usize));
    }
    if len > remote_len {
        return Err(beyond_remote(opcode, len, remote_len));
    }
    // Every queue takes one segment, which spares the usual request the comparison.
    if segments > 1 {
        let limit = if opcode.fetches() { conn.read_segments } else { conn.qp.sizes.send_segments };
        if segments > limit as usize {
            return Err(too_many_segments(opcode, segments, limit));
        }
    }
    if opcode.fetches() && shape.read_only {
        return Err(cannot_post(opcode, "its memory is read-only"));
    }
    if !conn.pages_in(opcode) && segments::is_paged(&request.memory, conn.domain) {
        return Err(unpaged(opcode));
    }
    match request.op {
        Op::FetchAdd(Target { address, .. }, _) | Op::CompareSwap(Target { address, .. }, ..)
            if len != 8 || segments != 1 || address % 8 != 0 =>
        {
            Err(cannot_post(
                opcode,
                "it needs 8 bytes in one piece, and a remote address that 8 divides",
            ))
        }
        _ => Ok(()),
    }
}

/// Checks the memory of a receive, and puts its SGEs in `out`.
#[inline(always)]
pub(super) fn describe_receive(
    sink: &impl Memory,
    ReceiveRules { domain, limit, pages_in }: ReceiveRules,
    out: &mut Vec<Segment>,
) -> Result<()> {
    let shape = Shape::of(sink, Extent::Capacity);
    out.clear();
    if shape.len > MAX_RECEIVE {
        Err(too_long(Opcode::Receive, shape.len, MAX_RECEIVE))
    } else if shape.segments > limit as usize {
        Err(too_many_segments(Opcode::Receive, shape.segments, limit))
    } else if shape.read_only {
        Err(cannot_post(Opcode::Receive, "its memory is read-only"))
    } else if !pages_in && segments::is_paged(sink, domain) {
        Err(unpaged(Opcode::Receive))
    } else if !segments::by_key(sink, Extent::Capacity, domain, out) {
        Err(unregistered(Opcode::Receive, shape.len, 0))
    } else {
        Ok(())
    }
}

/// A full queue is part of the steady state, so reporting it allocates nothing.
pub(super) fn queue_full() -> Error {
    static FULL: LazyLock<Error> = LazyLock::new(|| {
        Error::new(ErrorKind::QueueFull, "cannot post: the queue is at its depth")
            .with_help("wait for completions, or make the queue deeper")
    });
    FULL.clone()
}

#[cold]
pub(super) fn cannot_post(opcode: Opcode, why: &str) -> Error {
    Error::invalid_input(format!("cannot post the {opcode}: {why}"))
}

#[cold]
pub(super) fn not_allowed(conn: &Conn, opcode: Opcode, device: &crate::Device) -> Error {
    match (&conn.state, opcode.lacks(device.capabilities().features, conn.cold.service)) {
        (State::Closed(cause), _) => {
            cause.clone().context(format_args!("cannot post the {opcode}"))
        }
        (_, Some(feature)) => {
            cannot_post(opcode, &format!("{} does not support {feature}", device.name()))
                .with_kind(ErrorKind::Unsupported)
        }
        (_, None) => cannot_post(opcode, "the connection is not up yet")
            .with_help("wait for `Event::Connected`, or call `wait_connected`"),
    }
}

#[cold]
pub(super) fn cannot_receive(conn: &Conn) -> Error {
    match &conn.state {
        State::Closed(cause) => cause.clone().context("cannot post the receive"),
        _ if conn.receive_depth == 0 => {
            cannot_post(Opcode::Receive, "the connection has no receive queue")
        }
        _ => queue_full(),
    }
}

#[cold]
fn unpaged(opcode: Opcode) -> Error {
    cannot_post(opcode, "the device has no on-demand paging for it on this kind of queue")
        .with_kind(ErrorKind::Unsupported)
        .with_help("register the memory without on-demand paging")
}

#[cold]
fn too_long(opcode: Opcode, len: usize, limit: usize) -> Error {
    let why = format!("it has {len} bytes, and the device allows {}", ByteSize::from(limit));
    cannot_post(opcode, &why).with_kind(ErrorKind::DeviceLimit).with_help("split the message")
}

#[cold]
fn beyond_remote(opcode: Opcode, len: usize, remote_len: usize) -> Error {
    cannot_post(opcode, &format!("it has {len} bytes, and the remote range {remote_len}"))
}

#[cold]
fn too_many_segments(opcode: Opcode, segments: usize, limit: u32) -> Error {
    cannot_post(opcode, &format!("it has {segments} pieces, and the queue takes {limit}"))
        .with_help("raise `send_segments` or `receive_segments` in the `ConnectionConfig`")
}

#[cold]
pub(super) fn unregistered(opcode: Opcode, len: usize, inline: u32) -> Error {
    let mut why = String::from("its memory is not registered with the connection's domain");
    if opcode == Opcode::Receive {
        why += ", or takes no receives there: it has a chosen address, or is a GPU's and \
                MLX5_SCATTER_TO_CQE=0 is not in the environment";
    } else if !opcode.fetches() {
        why += &format!(", and its {len} bytes exceed the {inline} that can go inline");
    }
    cannot_post(opcode, &why)
        .with_help("take it from a registered arena, or call `Buffer::register`")
}
