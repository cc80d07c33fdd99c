//! Post lists: many like work requests for the price of one set of checks.
//!
//! This is part of the memory core, and the loop that a benchmark runs. Its `unsafe` calls rest on
//! checks that are made once for the whole series.

use pinwise_verbs::{Op, Segment, SendFlags, SendRequest};

use super::{
    ConnectionId, Request, Worker, conn_mut,
    connection::{Failure, RequestInfo},
    post::{BATCH_REQUESTS, cannot_post, check, not_allowed, queue_full, unregistered},
    request::{Opcode, WrId},
};
use crate::{
    Result,
    memory::{
        parts::Memory,
        segments::{self, Extent, Shape},
    },
};

/// How many messages that each ring a doorbell are prepared at once. The first waits for them all.
const SINGLES_PER_CALL: usize = 32;

/// A post list (chained WRs): how one range of memory is cut into many like work requests.
///
/// [`Worker::post_series`] and [`Worker::receive_series`] take it.
///
/// Each message lies at the same offset in the local and the remote range. Where the next one would
/// not fit both, it starts again at 0.
#[doc(alias("post list", "post_list"))]
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Series {
    pub(super) count: u32,
    pub(super) len: usize,
    pub(super) start: usize,
    pub(super) stride: usize,
    pub(super) list: usize,
    first_signal: u32,
    signal_every: u32,
}

impl Series {
    /// `count` messages of `len` bytes, one behind the other.
    #[inline]
    pub fn new(count: u32, len: usize) -> Self {
        let list = BATCH_REQUESTS;
        let never = u32::MAX;
        Self { count, len, start: 0, stride: len, list, first_signal: never, signal_every: never }
    }

    /// The first message lies at `start`, and each other one `stride` after the one before.
    #[inline]
    pub fn offsets(self, start: usize, stride: usize) -> Self {
        Self { start, stride, ..self }
    }

    /// Hands the device this many at once, from 1 to the default of 256.
    #[inline]
    pub fn lists_of(self, requests: usize) -> Self {
        Self { list: requests.clamp(1, BATCH_REQUESTS), ..self }
    }

    /// Signals message number `first`, counted from 1, and from there one in `every`. The last is
    /// also signalled if the request is.
    #[doc(alias("cq_mod", "selective signalling"))]
    #[inline]
    pub fn signal(self, first: u32, every: u32) -> Self {
        Self { first_signal: first.max(1), signal_every: every.max(1), ..self }
    }
}

/// A series that has been checked, at its next message.
#[derive(Clone, Copy)]
struct Cursor {
    /// The message at offset 0.
    segment: Segment,
    remote: u64,
    offset: u64,
    stride: u64,
    last_offset: u64,
    /// The packed id without its number.
    id: u64,
    number: u32,
    next_signal: u32,
    /// The signal that was asked for, which the queue's own need may come before.
    next_asked: u32,
    signal_every: u32,
    longest_run: u32,
    last_signalled: u32,
    flags: SendFlags,
}

#[inline(always)]
fn remote_address(op: &mut Op) -> Option<&mut u64> {
    match op {
        Op::Write(target)
        | Op::WriteImmediate(target, _)
        | Op::Read(target)
        | Op::FetchAdd(target, _)
        | Op::CompareSwap(target, ..) => Some(&mut target.address),
        _ => None,
    }
}

impl Cursor {
    /// Plans the next signal, for at most a queue's worth after the last.
    #[inline(always)]
    fn plan_signal(&mut self) {
        let asked = self.next_asked.wrapping_sub(self.last_signalled);
        self.next_signal = self.last_signalled.wrapping_add(asked.min(self.longest_run));
    }

    /// Turns a copy of an earlier message into the next one.
    #[inline(always)]
    fn advance(&mut self, request: &mut SendRequest, segment: &mut Segment) {
        self.number = self.number.wrapping_add(1);
        request.id = self.id | u64::from(self.number);
        request.flags = self.flags;
        if self.number == self.next_signal {
            request.flags |= SendFlags::SIGNALLED;
            self.last_signalled = self.number;
            if self.number == self.next_asked {
                self.next_asked = self.number.wrapping_add(self.signal_every);
            }
            self.plan_signal();
        }
        segment.address = self.segment.address.wrapping_add(self.offset);
        if let Some(address) = remote_address(&mut request.op) {
            *address = self.remote.wrapping_add(self.offset);
        }
        self.offset += self.stride;
        if self.offset > self.last_offset {
            self.offset = 0;
        }
    }
}

impl Worker {
    /// Posts a chain of like work requests (`ibv_post_send` with a list).
    ///
    /// It posts the request many times, each for a part of its memory, and [submits](Self::submit)
    /// them. That memory is one range of a [`Frozen`](crate::Frozen) or an
    /// [`Exposed`](crate::Exposed).
    ///
    /// The messages take the tags that count up from the request's. One completion stands for its
    /// own message and for all earlier ones, so several that end together are reported once, and
    /// the last is always reported when it or a later request has been signalled. If the series is
    /// refused, none of it is posted.
    #[doc(alias = "ibv_post_send")]
    pub fn post_series<M: Memory + Copy>(
        &mut self,
        connection: impl Into<ConnectionId>,
        request: Request<M>,
        series: Series,
    ) -> Result<()> {
        self.submit();
        let id = connection.into();
        let batch = &mut self.batch;
        let conn = conn_mut(&mut self.conns, id)?;
        let Request { memory, mut op, mut flags, tag, remote_len } = request;
        let opcode = Opcode::of(&op);
        let whole = Shape::of(&memory, Extent::InUse);
        let Series { count, len, start, stride, list, .. } = series;
        if conn.allowed & opcode.bit() == 0 {
            return Err(not_allowed(conn, opcode, &self.device));
        }
        if count > conn.send_depth.saturating_sub(conn.sends.outstanding()) {
            // Unsignalled requests at the end of the queue free their slots only behind a later
            // one.
            let unsignalled = conn.sends.posted().wrapping_sub(conn.last_signalled);
            if count > conn.longest_run.saturating_sub(unsignalled) {
                return Err(cannot_post(opcode, "the series would never fit")
                    .with_help("post at most `send_room`"));
            }
            conn.owes_writable = true;
            return Err(queue_full());
        }
        if whole.segments != 1 || whole.borrowed > 0 || opcode == Opcode::SendInvalidate {
            return Err(cannot_post(
                opcode,
                "a series needs one piece of shared memory, and ends no key",
            ));
        }
        let last_offset = whole.len.min(remote_len).checked_sub(len);
        let Some(last_offset) = last_offset.filter(|&last| len > 0 && start <= last) else {
            return Err(cannot_post(
                opcode,
                "the first message of the series is empty, or does not fit",
            ));
        };
        check(conn, opcode, &request, Shape { len, ..whole })?;
        if matches!(opcode, Opcode::FetchAdd | Opcode::CompareSwap) && (start | stride) % 8 != 0 {
            return Err(cannot_post(opcode, "it needs offsets that 8 divides"));
        }
        if count == 0 {
            return Ok(());
        }

        if len <= conn.inline as usize && !opcode.fetches() && !whole.never_inline {
            flags |= SendFlags::INLINE;
            segments::by_pointer(&memory, &mut batch.copies, &mut batch.segments);
        } else if !segments::by_key(&memory, Extent::InUse, conn.domain, &mut batch.segments) {
            return Err(unregistered(opcode, len, conn.inline));
        }
        let mut segment = [Segment { len: len as u32, ..batch.segments[0] }];
        batch.segments.clear();
        if opcode == Opcode::Read && conn.opens_targets {
            // SAFETY: a read's memory is a sink. It has just been keyed, and is added next.
            unsafe { conn.sends.open_targets(&memory, &conn.cold.domain, count, &mut segment)? };
        }
        let [segment] = segment;

        // No queue is this deep, and so the distances between numbers cannot wrap.
        let far = 1 << 30;
        let before = conn.sends.posted();
        let mut cursor = Cursor {
            segment,
            remote: remote_address(&mut op).map_or(0, |address| *address),
            offset: start as u64,
            stride: stride.min(last_offset + 1) as u64,
            last_offset: last_offset as u64,
            id: WrId { owner: id.index(), opcode, number: 0 }.pack(),
            number: before,
            next_signal: 0,
            next_asked: before.wrapping_add(series.first_signal.min(far)),
            signal_every: series.signal_every.min(far),
            // The first message is signalled if that is overdue.
            longest_run: conn.longest_run.max(before.wrapping_sub(conn.last_signalled) + 1),
            last_signalled: conn.last_signalled,
            flags: flags - SendFlags::SIGNALLED,
        };
        cursor.plan_signal();
        cursor.longest_run = conn.longest_run;
        let info =
            RequestInfo { tag: tag.wrapping_add((count - 1).into()), len: len as u32, opcode };
        conn.sends.add_series(memory, count, info);

        let engine = &mut *self.engine;
        let qp = conn.qp.id;
        let template = SendRequest { id: 0, op, flags, segments: 1 };
        let mut left = count as usize;
        let mut posted = Ok(());
        let step = if list == 1 { SINGLES_PER_CALL } else { list };
        while left > 0 && posted.is_ok() {
            batch.requests.resize(step.min(left), template);
            batch.segments.resize(step.min(left), segment);
            for (request, segment) in batch.requests.iter_mut().zip(&mut batch.segments) {
                cursor.advance(request, segment);
            }
            left -= batch.requests.len();
            if left == 0 && flags.contains(SendFlags::SIGNALLED) {
                let last = batch.requests.len() - 1;
                batch.requests[last].flags = flags;
                cursor.last_signalled = cursor.number;
            }
            // SAFETY: the connection's state, verbs, sizes and free slots were checked for the
            // whole series. No offset passes `last_offset`, so each segment lies in the memory,
            // which is keyed in the domain, or inline and readable. `conn.sends` holds it until the
            // last message is retired, and only a `Sink`, which nobody can borrow meanwhile, is
            // written.
            posted = unsafe {
                if list == 1 {
                    engine.post_send_singly(qp, &batch.requests, &batch.segments)
                } else {
                    engine.post_send(qp, &batch.requests, &batch.segments)
                }
            };
        }
        batch.requests.clear();
        batch.segments.clear();
        conn.last_signalled = cursor.last_signalled;
        if let Err(error) = posted {
            conn.fail(engine, Failure::Post(error));
        }
        Ok(())
    }
}
