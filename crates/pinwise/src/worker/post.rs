//! Posting work requests: handing memory to the device.
//!
//! This is the hot path, and part of the memory core. A send is checked, recorded in its queue's
//! `InFlight` and staged in the worker's [`Batch`], which goes to the device as one list. The
//! `unsafe` calls rest on those checks, and on the record being made before the device sees the
//! request.
//!
//! The usual request has one piece of memory, and follows another on the same connection. Its
//! checks are a few comparisons, which are inlined into the caller and only ever say yes. Every
//! other request, and every refusal, goes through [`Worker::stage`].
//!
//! [`Batch`]: super::batch::Batch

use std::hint::cold_path;

use pinwise_verbs::{Engine, Op, Segment, SendFlags, SendRequest, Target};

use super::{
    ConnectionId, Request, Worker,
    batch::Batch,
    conn_mut,
    connection::{Conn, Failure, RequestInfo},
    refusals::{
        beyond_remote, cannot_post, not_allowed, too_long, too_many_segments, unpaged, unregistered,
    },
    request::Opcode,
};
use crate::{
    Device, Error, Refused, Result,
    memory::{
        parts::{Memory, Piece},
        segments::{self, Extent, InlineBytes, Shape},
    },
};

impl Worker {
    /// Posts a work request to the send queue (`ibv_post_send`) of a connection that is up.
    ///
    /// The request is staged. [`flush`](Self::flush), [`poll`](Self::poll) or any wait sends it,
    /// together with others staged since.
    ///
    /// A refused request comes back whole, and the connection is unharmed. After
    /// [`ErrorKind::QueueFull`](crate::ErrorKind::QueueFull),
    /// [`Event::Writable`](crate::Event::Writable) says when to try again.
    #[doc(alias = "ibv_post_send")]
    #[inline(always)]
    pub fn post<M: Memory>(
        &mut self,
        connection: impl Into<ConnectionId>,
        request: Request<M>,
    ) -> Result<(), Refused<Request<M>>> {
        let id = connection.into();
        let opcode = Opcode::of(&request.op);
        if request.memory.only().is_some() {
            // The piece is read after the switch, whose call would make the compiler read it again.
            if (self.conns.posting_id() == id || self.switch_batch(id))
                && let Some(piece) = request.memory.only()
                && let len = piece.len(Extent::InUse)
                && len <= request.remote_len
                // SAFETY: it is the one that `id` names, and only gets a request.
                && let conn = unsafe { self.conns.posting() }
                && let Some(usual) = describe_usual(conn, &mut self.batch, &request, piece)
            {
                let (segment, inline) = usual;
                let staged = Staged { len, segments: 1, last: Some(segment), inline };
                // SAFETY: it has passed the checks, and the batch has room for it.
                unsafe { commit(conn, &mut self.batch, opcode, request, staged) };
                return Ok(());
            }
            cold_path();
        }
        self.stage(id, opcode, request.rebuilt())
    }

    /// Checks and stages any request.
    #[inline(never)]
    pub(super) fn stage<M: Memory>(
        &mut self,
        id: ConnectionId,
        opcode: Opcode,
        request: Request<M>,
    ) -> Result<(), Refused<Request<M>>> {
        let shape = Shape::of(&request.memory, Extent::InUse);
        if self.conns.posting_id() != id || !self.batch.has_room_for_list(shape) {
            self.switch_batch(id);
        }
        let conn = match conn_mut(&mut self.conns, id) {
            Ok(conn) => conn,
            Err(error) => return Err(Refused::new(error, request)),
        };
        if shape.borrowed > 0 && self.batch.is_empty() {
            self.batch.reserve_copies(conn.inline);
        }
        let batch = &mut self.batch;
        if let Err(error) = check(conn, opcode, &request, shape, &self.device) {
            return Err(Refused::new(error, request));
        }
        // SAFETY: the batch had room, or else it is empty and has room for any request that passes
        // the check. The request is committed next.
        let inline = match unsafe { describe(conn, batch, opcode, &request.memory, shape) } {
            Ok(inline) => inline,
            Err(error) => return Err(Refused::new(error, request)),
        };
        let staged = Staged { len: shape.len, segments: shape.segments, last: None, inline };
        // SAFETY: as above.
        unsafe { commit(conn, batch, opcode, request, staged) };
        Ok(())
    }

    /// Submits what is staged, and begins a batch for a connection. Says whether `id` names one.
    #[cold]
    #[inline(never)]
    fn switch_batch(&mut self, id: ConnectionId) -> bool {
        self.submit();
        let Some(conn) = self.conns.post_to(id) else { return false };
        self.batch.qp = conn.qp.id;
        true
    }

    /// Hands the queued requests to the device as one list, which on a card rings one doorbell and
    /// starts them. Unlike [`flush`](Self::flush), it lets `soft` go on collecting requests for one
    /// system call.
    #[doc(alias = "doorbell")]
    #[inline(always)]
    pub fn submit(&mut self) {
        if !self.batch.is_ready() {
            if self.batch.is_empty() {
                return;
            }
            self.signal_last();
        }
        let qp = self.batch.qp;
        let (requests, segments) = self.batch.take();
        // SAFETY: `stage` checked each request against the connection's state, verbs, sizes and
        // free slots, and the connection cannot close while requests are staged. Each segment is
        // keyed in its domain, or inline and readable. Its `InFlight` holds the memory until it is
        // retired, and only a `Sink`, which nobody can borrow meanwhile, is written.
        if let Err(error) = unsafe { self.engine.post_send(qp, requests, segments) } {
            self.fail_post(self.conns.posting_id(), error);
        }
    }

    /// Signals the last staged request, if a buffer would otherwise never come back.
    #[cold]
    #[inline(never)]
    fn signal_last(&mut self) {
        let index = self.conns.posting_id().index();
        let conn = &mut self.conns[index];
        let posted = conn.sends.posted();
        let age = |number: u32| posted.wrapping_sub(number);
        if self.batch.take_stranded().is_some_and(|it| age(it) < age(conn.last_signalled)) {
            self.batch.signal_last();
            conn.last_signalled = posted;
        }
    }

    /// Stops a connection to which the device has refused a post.
    #[cold]
    #[inline(never)]
    pub(super) fn fail_post(&mut self, id: ConnectionId, error: Error) {
        self.conns[id.index()].fail(&mut *self.engine, Failure::Post(error));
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
}

impl Conn {
    /// The `flags` of request `number`, which is the latest. It is signalled unasked if it ends a
    /// queue's worth of unsignalled ones, which would never free a slot.
    #[inline(always)]
    pub(super) fn signal(&mut self, number: u32, flags: SendFlags) -> SendFlags {
        if !flags.contains(SendFlags::SIGNALLED) {
            if number.wrapping_sub(self.last_signalled) < self.longest_run {
                return flags;
            }
            cold_path();
        }
        self.last_signalled = number;
        flags | SendFlags::SIGNALLED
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

/// The SGEs of a request that has passed the checks.
struct Staged {
    len: usize,
    segments: usize,
    /// The last of them, unless the batch has them all.
    last: Option<Segment>,
    /// The flag that says whether they are inline.
    inline: SendFlags,
}

/// Takes a request's memory and stages it. Nothing can refuse it any more.
///
/// # Safety
///
/// The batch is this connection's, and has room for the request, whose SGEs are as `staged` says.
#[inline(always)]
unsafe fn commit<M: Memory>(
    conn: &mut Conn,
    batch: &mut Batch,
    opcode: Opcode,
    request: Request<M>,
    staged: Staged,
) {
    let Request { memory, op, flags, tag, .. } = request;
    let Staged { len, segments, last, inline } = staged;
    let number = conn.sends.posted().wrapping_add(1);
    let id = conn.wr_id(opcode, number);
    let report = flags.contains(SendFlags::SIGNALLED) && !opcode.is_internal();
    let info = RequestInfo { tag, len: len as u32 };
    // This comes before any store, after which all that the checks have read would be read again.
    if conn.sends.add(id, memory, Extent::InUse, info, report) && !report {
        batch.strand(number);
    }
    let flags = conn.signal(number, flags | inline);
    // SAFETY: the caller's promise.
    unsafe { batch.push(SendRequest { id, op, flags, segments: segments as u16 }, last) };
}

/// The SGE of a request whose one `piece` passes every check by the shortest way, and the flag that
/// says whether that is inline. The batch then has room for the request.
#[inline(always)]
fn describe_usual<M>(
    conn: &Conn,
    batch: &mut Batch,
    request: &Request<M>,
    piece: Piece<'_>,
) -> Option<(Segment, SendFlags)> {
    let opcode = Opcode::of(&request.op);
    let len = piece.len(Extent::InUse);
    if !batch.has_room()
        || conn.sends.outstanding() >= *conn.usual_depths.get(opcode as usize)?
        || is_bad_atomic(&request.op, len, 1)
    {
        return None;
    }
    // An empty piece has no SGE. Its length wraps here, and so passes neither limit.
    let last = len.wrapping_sub(1);
    if opcode.fetches() {
        if piece.is_read_only() {
            return None;
        }
    } else if last < conn.inline {
        let bytes = piece.inline_bytes()?;
        if matches!(bytes, InlineBytes::Borrowed(_)) && !batch.has_room_to_copy(len) {
            return None;
        }
        // SAFETY: the room was just checked.
        return Some((unsafe { batch.inline(bytes, len) }, SendFlags::INLINE));
    }
    if last >= conn.max_message {
        return None;
    }
    Some((piece.by_usual_key(Extent::InUse, conn.domain)?, SendFlags::empty()))
}

#[inline(always)]
fn is_bad_atomic(op: &Op, len: usize, segments: usize) -> bool {
    match op {
        Op::FetchAdd(Target { address, .. }, _) | Op::CompareSwap(Target { address, .. }, ..) => {
            len != 8 || segments != 1 || address % 8 != 0
        }
        _ => false,
    }
}

/// Refuses what the device would fail, since a failed work request ends the whole connection.
#[inline(always)]
fn check<M: Memory>(
    conn: &mut Conn,
    opcode: Opcode,
    request: &Request<M>,
    shape: Shape,
    device: &Device,
) -> Result<()> {
    let remote_len = request.remote_len;
    let Shape { len, segments, .. } = shape;
    if conn.allowed & opcode.bit() == 0 {
        return Err(not_allowed(conn, opcode, device));
    }
    if conn.sends.outstanding() >= conn.send_depth {
        return Err(conn.refuse_for_room());
    }
    if len > conn.max_message {
        return Err(too_long(opcode, len, conn.max_message));
    }
    if len > remote_len {
        return Err(beyond_remote(opcode, len, remote_len));
    }
    // Every queue takes one segment, which spares the usual request the comparison.
    if segments > 1 {
        let limit = if opcode.fetches() { conn.read_segments } else { conn.send_segments };
        if segments > limit as usize {
            return Err(too_many_segments(opcode, segments, limit));
        }
    }
    if opcode.fetches() && shape.read_only {
        return Err(cannot_post(opcode, "its memory is read-only"));
    }
    if conn.unpaged & opcode.bit() != 0 && segments::is_paged(&request.memory, conn.domain) {
        return Err(unpaged(opcode));
    }
    if is_bad_atomic(&request.op, len, segments) {
        let why = "it needs 8 bytes in one piece, and a remote address that 8 divides";
        return Err(cannot_post(opcode, why));
    }
    Ok(())
}

/// Stages a request's SGEs, or else nothing, and returns the flag that says whether they are inline.
///
/// # Safety
///
/// The batch has room for the request's SGEs, and for its borrowed bytes if they can go inline. If
/// this succeeds, the request is added to the connection's sends next.
#[inline(always)]
unsafe fn describe(
    conn: &mut Conn,
    batch: &mut Batch,
    opcode: Opcode,
    memory: &impl Memory,
    shape: Shape,
) -> Result<SendFlags> {
    let small = (1..=conn.inline).contains(&shape.len);
    let fits_inline = small && !opcode.fetches() && !shape.never_inline;
    // Some devices cannot invalidate from an inline send, so there a key comes first.
    if !fits_inline || opcode == Opcode::SendInvalidate {
        let mark = batch.mark();
        // SAFETY: the caller's promise.
        let push = |segment| unsafe { batch.push_segment(segment) };
        let keyed = segments::by_key(memory, Extent::InUse, conn.domain, push);
        if keyed && !(opcode == Opcode::Read && conn.opens_targets) {
            return Ok(SendFlags::empty());
        }
        // SAFETY: only those SGEs have been staged since, here and below.
        let forget = |batch: &mut Batch| unsafe { batch.forget_segments(mark) };
        forget(batch);
        if keyed {
            // SAFETY: the caller's promise. A read's memory is a sink, and it is keyed.
            let opened = unsafe {
                let push = |segment| batch.push_segment(segment);
                conn.sends.open_targets(memory, &conn.cold.domain, push)
            };
            opened.inspect_err(|_| forget(batch))?;
            return Ok(SendFlags::empty());
        }
        if !fits_inline {
            return Err(unregistered(opcode, shape.len, conn.inline));
        }
    }
    // SAFETY: the caller's promise.
    segments::by_pointer(memory, |bytes, len| unsafe {
        let segment = batch.inline(bytes, len);
        batch.push_segment(segment);
    });
    Ok(SendFlags::INLINE)
}
