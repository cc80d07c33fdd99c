//! Sending: requests and responses become frames, many to a system call.
//!
//! Frames are not kept. A [`Cursor`] says which comes next, and if the socket takes only part of a
//! batch, the cursor goes back to the frame that was cut, to make it again later.

use std::os::fd::AsFd;

use pinwise_verbs::{Access, Op, SendFlags, Status, Target};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::{Buffers, Context, Failure, Opening, Stream, batch::Batch};
use crate::{
    keys::SINK_KEY,
    list::{List, Node},
    queues::{Queues, Request, Response, Work},
    wire::{
        frame::{Header, Place},
        rdmap::{AtomicRequest, Immediate, ReadRequest, opcode, queue},
        terminate::Fault,
    },
};

/// The most system calls in one turn of one connection.
const ROUNDS: usize = 4;

/// The two queues that take turns, a whole message at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Source {
    Requests,
    Responses,
}

/// A position in the outgoing stream of frames.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cursor {
    /// The first request and the first response that have not been sent in full.
    pub(super) request: Node,
    response: Node,
    /// How far into its payload the message under way is.
    offset: u32,
    /// Messages sent on each untagged queue.
    sends: u32,
    asks: u32,
    atomic_responses: u32,
    /// Which of its request's messages is under way, if the request has several.
    step: u8,
    /// Whose turn it is, and whether it has begun.
    source: Source,
    begun: bool,
}

impl Cursor {
    #[inline(always)]
    fn next_step(&mut self) {
        self.step += 1;
        self.offset = 0;
    }

    #[inline(always)]
    fn end_turn(&mut self, next: Source) {
        (self.offset, self.step, self.source, self.begun) = (0, 0, next, false);
    }
}

#[derive(Debug)]
pub(super) struct Outbound {
    /// Every request that has not completed. Completions are in order, so if any awaits a response
    /// the first does.
    pub(super) requests: List,
    pub(super) responses: List,
    pub(super) owed: u8,
    /// Read and atomic requests that have been answered.
    pub(super) answered: u32,
    pub(super) cursor: Cursor,
    /// How much of the cursor's frame has been sent.
    skip: usize,
    /// With CRCs, that frame as it was first made.
    held: Vec<u8>,
}

impl Default for Outbound {
    fn default() -> Self {
        let cursor = Cursor {
            request: Node::END,
            response: Node::END,
            offset: 0,
            sends: 0,
            asks: 0,
            atomic_responses: 0,
            step: 0,
            source: Source::Requests,
            begun: false,
        };
        let (requests, responses) = Default::default();
        Self { requests, responses, owed: 0, answered: 0, cursor, skip: 0, held: Vec::new() }
    }
}

impl Outbound {
    #[inline(always)]
    pub(super) fn push(&mut self, queues: &mut Queues, request: Request) {
        let node = queues.requests.push(&mut self.requests, request);
        if self.cursor.request == Node::END {
            self.cursor.request = node;
        }
    }

    pub(super) fn owe(&mut self, queues: &mut Queues, response: Response) {
        let node = queues.responses.push(&mut self.responses, response);
        self.owed += 1;
        if self.cursor.response == Node::END {
            self.cursor.response = node;
        }
    }

    /// Read and atomic requests on the wire.
    #[inline]
    pub(super) fn awaited(&self) -> u32 {
        self.cursor.asks.wrapping_sub(self.answered)
    }

    /// Whether the request under way has sent its first message, and has others to follow.
    pub(super) fn past_data(&self) -> bool {
        self.cursor.step > 0
    }

    /// How many messages on the Send queue belonged to requests that have completed.
    pub(super) fn sends_before(&self, queues: &Queues) -> u32 {
        let Cursor { request: next, sends, step, .. } = self.cursor;
        let partial = match queues.requests.get(next).map(|request| request.work) {
            Some(Work::Op(Op::SendImmediate(_))) => step >= 1,
            Some(Work::Op(Op::WriteImmediate(..))) => step >= 2,
            _ => false,
        };
        let sent = queues.requests.iter(&self.requests).take_while(|&(node, _)| node != next);
        sends.wrapping_sub(sent.map(|(_, r)| r.send_messages()).sum::<u32>() + u32::from(partial))
    }

    /// Completes the first request, whose response has arrived.
    pub(super) fn answer(&mut self, cx: &mut Context<'_>) {
        self.answered = self.answered.wrapping_add(1);
        self.complete_first(cx);
        self.retire(cx);
    }

    #[inline(always)]
    fn complete_first(&mut self, cx: &mut Context<'_>) {
        if let Some(request) = cx.queues.requests.pop(&mut self.requests) {
            cx.queues.store.release(&request.payload);
            if request.flags.contains(SendFlags::SIGNALLED) {
                cx.queues.end(cx.home.send_cq, cx.home, request.id, Status::Success);
            }
        }
    }

    /// Lets go of what the kernel has taken in full.
    #[inline]
    fn retire(&mut self, cx: &mut Context<'_>) {
        while self.requests.head() != self.cursor.request
            && !cx.queues.requests[self.requests.head()].awaits
        {
            self.complete_first(cx);
        }
        while self.responses.head() != self.cursor.response {
            cx.queues.responses.pop(&mut self.responses);
            self.owed -= 1;
        }
    }
}

/// Why a batch ends.
enum Stop {
    Full,
    /// Nothing more may be sent now.
    Idle,
    /// The next message cannot be sent, ever.
    Failed(Box<Failure>),
}

impl Stream {
    /// Sends what it can, and says whether its turn ended with more that the socket might take.
    #[inline]
    pub(crate) fn transmit(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut Buffers,
    ) -> Result<bool, Box<Failure>> {
        let Cursor { request, response, .. } = self.outbound.cursor;
        let more = (request != Node::END || response != Node::END)
            && !self.blocked
            && self.broken.is_none()
            && !matches!(self.opening, Opening::Holding { .. })
            && self.send_batches(cx, buffers)?;
        self.watch_peer(cx.now);
        Ok(more)
    }

    fn send_batches(
        &mut self,
        cx: &mut Context<'_>,
        Buffers { batch, spares, .. }: &mut Buffers,
    ) -> Result<bool, Box<Failure>> {
        for _ in 0..if self.aligned { 16 * ROUNDS } else { ROUNDS } {
            cx.keys.release();
            let mut cursor = self.outbound.cursor;
            let stop = self.fill(&mut cursor, cx, batch, self.aligned, self.settings.crc);
            let out = &mut self.outbound;
            if batch.len() > 0 {
                if !out.held.is_empty() {
                    batch.staged()[..out.held.len()].copy_from_slice(&out.held);
                }
                let sent = match batch.send(self.socket.as_fd(), out.skip, self.aligned) {
                    Ok(sent) => sent,
                    Err(Errno::AGAIN) => 0,
                    Err(Errno::INTR) => continue,
                    Err(Errno::FAULT) => return Err(Failure::lost(Errno::FAULT)),
                    Err(errno) => {
                        self.broken = Some(errno);
                        self.hang_up(cx.now);
                        return Ok(true);
                    }
                };
                if out.skip > 0 || out.cursor.begun {
                    spares.give_back(std::mem::take(&mut out.held));
                    // The socket was full, so room in it means that the peer is taking bytes.
                    self.waiting_since = self.waiting_since.filter(|_| sent == 0);
                }
                let end = std::mem::take(&mut out.skip) + sent;
                if end < batch.len() {
                    let (start, frame_end, cut) = batch.frame_at(end);
                    (cursor, out.skip, self.blocked) = (cut, end - start, true);
                    if self.settings.crc && end > start {
                        out.held = spares.fill(&batch.staged()[start..frame_end]);
                    }
                }
            }
            out.cursor = cursor;
            out.retire(cx);
            match stop {
                _ if self.blocked => return Ok(false),
                Stop::Full => {}
                Stop::Idle => return Ok(false),
                Stop::Failed(failure) => return Err(failure),
            }
        }
        Ok(true)
    }

    /// The rest of a frame that was cut, or `None` if its source has been revoked.
    pub(super) fn rest_of_frame(&self, cx: &mut Context<'_>, batch: &mut Batch) -> Option<Vec<u8>> {
        let out = &self.outbound;
        if out.skip == 0 || !out.held.is_empty() {
            return Some(out.held[out.skip..].to_vec());
        }
        // Making it with a CRC has it staged whole, and nobody checks the field.
        self.fill(&mut out.cursor.clone(), cx, batch, true, true);
        batch.staged().get(out.skip..).map(<[u8]>::to_vec)
    }

    /// Makes the frames from `cursor` on, or just one if `single`.
    fn fill(
        &self,
        cursor: &mut Cursor,
        cx: &mut Context<'_>,
        batch: &mut Batch,
        single: bool,
        crc: bool,
    ) -> Stop {
        batch.clear();
        let mut framer = Framer { batch, cursor, limit: self.frame_payload, crc };
        loop {
            if framer.batch.is_full() || single && framer.batch.len() > 0 {
                return Stop::Full;
            }
            let cursor = &mut *framer.cursor;
            if !cursor.begun {
                let awaited = cursor.asks.wrapping_sub(self.outbound.answered);
                let request = cx.queues.requests.get(cursor.request).is_some_and(|request| {
                    let fenced = request.flags.contains(SendFlags::FENCE)
                        || matches!(request.work, Work::Doomed(..));
                    awaited == 0
                        || !fenced && (!request.awaits || awaited < self.settings.ord.into())
                });
                match (request, cursor.response != Node::END) {
                    (false, false) => return Stop::Idle,
                    (true, false) => cursor.source = Source::Requests,
                    (false, true) => cursor.source = Source::Responses,
                    (true, true) => {}
                }
                cursor.begun = true;
            }
            let node = cursor.request;
            if cursor.source == Source::Responses {
                if let Err(failure) = framer.response(cx) {
                    return Stop::Failed(failure);
                }
            } else if let request @ Request { work: Work::Op(op), .. } = &cx.queues.requests[node]
                && !matches!(op, Op::LocalInvalidate(_))
            {
                if framer.request(cx.queues, request, op) {
                    framer.cursor.request = cx.queues.requests.next(node);
                    framer.cursor.end_turn(Source::Responses);
                }
            } else if let Some(stop) = local_work(cursor, cx) {
                return stop;
            }
        }
    }
}

/// Takes one step with a request that puts nothing on the wire.
fn local_work(cursor: &mut Cursor, cx: &mut Context<'_>) -> Option<Stop> {
    let node = cursor.request;
    let outcome = match cx.queues.requests[node].work {
        Work::Doomed(status, why) => return Some(Stop::Failed(Failure::doomed(node, status, why))),
        // The batch points at granted memory, which binding would stop protecting.
        Work::Bind(_) | Work::Op(_) if cx.keys.is_held() => return Some(Stop::Full),
        Work::Bind(bind) => cx.keys.bind(&bind),
        Work::Op(Op::LocalInvalidate(key)) => {
            let outcome = cx.keys.invalidate(key);
            cx.keys.release();
            outcome.map_err(|_| "the key is not that of a type-2 window bound on this connection")
        }
        Work::Op(_) | Work::Done => {
            cursor.request = cx.queues.requests.next(node);
            cursor.end_turn(Source::Responses);
            return None;
        }
    };
    cursor.begun = false;
    cx.queues.requests[node].work =
        outcome.map_or_else(|why| Work::Doomed(Status::Bind, why), |()| Work::Done);
    None
}

/// Adds the frame at a cursor to a batch, and moves the cursor on.
struct Framer<'a> {
    batch: &'a mut Batch,
    cursor: &'a mut Cursor,
    limit: u32,
    crc: bool,
}

impl Framer<'_> {
    /// Says whether that was the request's last frame.
    #[inline(always)]
    fn request(&mut self, queues: &Queues, request: &Request, op: &Op) -> bool {
        let solicited = request.flags.contains(SendFlags::SOLICITED);
        let id = self.cursor.asks.wrapping_add(1);
        match (*op, self.cursor.step) {
            (Op::Write(target), _) => return self.write(queues, request, target),
            (Op::Send, _) | (Op::SendImmediate(_), 1..) => {
                let opcode = if solicited { opcode::SEND_SOLICITED } else { opcode::SEND };
                return self.send(queues, request, opcode, 0);
            }
            (Op::SendInvalidate(key), _) => {
                let opcode = match solicited {
                    true => opcode::SEND_SOLICITED_INVALIDATE,
                    false => opcode::SEND_INVALIDATE,
                };
                return self.send(queues, request, opcode, key);
            }
            (Op::SendImmediate(value), 0) => {
                self.immediate(value, Immediate::FOR_NEXT_SEND, false);
                return false;
            }
            (Op::WriteImmediate(target, _), 0) => {
                if self.write(queues, request, target) {
                    self.cursor.next_step();
                }
                return false;
            }
            (Op::WriteImmediate(_, value), 1) => {
                self.immediate(value, [0; 4], solicited);
                return !request.awaits;
            }
            (Op::WriteImmediate(target, _), 2..) => self.read(target, 0),
            (Op::Read(target), _) => self.read(target, request.len),
            (Op::FetchAdd(Target { key, address }, add), _) => {
                let body = AtomicRequest::fetch_add(id, key, address, add);
                self.ask(opcode::ATOMIC_REQUEST, body.as_bytes());
            }
            (Op::CompareSwap(Target { key, address }, compare, swap), _) => {
                let body = AtomicRequest::compare_swap(id, key, address, compare, swap);
                self.ask(opcode::ATOMIC_REQUEST, body.as_bytes());
            }
            (Op::LocalInvalidate(_), _) => {}
        }
        true
    }

    #[inline(always)]
    fn write(&mut self, queues: &Queues, request: &Request, target: Target) -> bool {
        let address = target.address.wrapping_add(self.cursor.offset.into());
        self.data(queues, request, opcode::WRITE, Place::Tagged { key: target.key, address })
    }

    #[inline(always)]
    fn send(&mut self, queues: &Queues, request: &Request, opcode: u8, invalidate: u32) -> bool {
        let (msn, offset) = (self.cursor.sends.wrapping_add(1), self.cursor.offset);
        let place = Place::Untagged { queue: queue::SEND, msn, offset, invalidate };
        let last = self.data(queues, request, opcode, place);
        if last {
            self.cursor.sends = msn;
        }
        last
    }

    #[inline(always)]
    fn data(&mut self, queues: &Queues, request: &Request, opcode: u8, place: Place) -> bool {
        let header = self.next_segment(opcode, request.len, place);
        self.batch.begin(self.cursor, &header);
        queues.store.pieces(&request.payload, self.cursor.offset, header.len, |at, len| {
            // SAFETY: the poster keeps the segments readable until the request completes, which is
            // after its batch has been sent; inline data is short enough to be copied now.
            unsafe { self.batch.payload(&header, self.crc, at, len) }
        });
        self.batch.end(&header, self.crc);
        self.cursor.offset += header.len;
        header.last
    }

    #[inline(always)]
    fn next_segment(&self, opcode: u8, total: u32, place: Place) -> Header {
        let left = total - self.cursor.offset;
        Header { opcode, last: left <= self.limit, len: left.min(self.limit), place }
    }

    fn control(&mut self, opcode: u8, queue: u32, msn: u32, body: &[u8]) {
        self.batch.control(self.cursor, &whole(opcode, queue, msn, body), body, self.crc);
    }

    fn immediate(&mut self, value: u32, purpose: [u8; 4], solicited: bool) {
        let opcode = if solicited { opcode::IMMEDIATE_SOLICITED } else { opcode::IMMEDIATE };
        let msn = self.cursor.sends.wrapping_add(1);
        self.control(
            opcode,
            queue::SEND,
            msn,
            Immediate { value: value.into(), purpose }.as_bytes(),
        );
        self.cursor.sends = msn;
        self.cursor.next_step();
    }

    fn read(&mut self, source: Target, len: u32) {
        let body = ReadRequest {
            sink_key: SINK_KEY.into(),
            sink_address: 0.into(),
            len: len.into(),
            source_key: source.key.into(),
            source_address: source.address.into(),
        };
        self.ask(opcode::READ_REQUEST, body.as_bytes());
    }

    fn ask(&mut self, opcode: u8, body: &[u8]) {
        let msn = self.cursor.asks.wrapping_add(1);
        self.control(opcode, queue::REQUEST, msn, body);
        self.cursor.asks = msn;
    }

    fn response(&mut self, cx: &mut Context<'_>) -> Result<(), Box<Failure>> {
        let node = self.cursor.response;
        match cx.queues.responses[node] {
            Response::Atomic(body) => {
                let msn = self.cursor.atomic_responses.wrapping_add(1);
                self.control(opcode::ATOMIC_RESPONSE, queue::ATOMIC_RESPONSE, msn, body.as_bytes());
                self.cursor.atomic_responses = msn;
            }
            Response::Read { request, msn } => {
                let done = self.read_response(cx, &request).map_err(|fault| {
                    let header =
                        whole(opcode::READ_REQUEST, queue::REQUEST, msn, request.as_bytes());
                    Failure::refuse_read(fault, header, request)
                })?;
                if !done {
                    return Ok(());
                }
            }
        }
        self.cursor.response = cx.queues.responses.next(node);
        self.cursor.end_turn(Source::Requests);
        Ok(())
    }

    /// The key was checked when the request arrived, but may have been revoked since.
    fn read_response(&mut self, cx: &mut Context<'_>, read: &ReadRequest) -> Result<bool, Fault> {
        let offset = u64::from(self.cursor.offset);
        let address = read.sink_address.get().wrapping_add(offset);
        let place = Place::Tagged { key: read.sink_key.get(), address };
        let header = self.next_segment(opcode::READ_RESPONSE, read.len.get(), place);
        let (key, address) =
            (read.source_key.get(), read.source_address.get().wrapping_add(offset));
        let source = (header.len > 0)
            .then(|| cx.keys.resolve(key, address, header.len, Access::READ))
            .transpose()?;
        self.batch.begin(self.cursor, &header);
        if let Some(source) = source {
            // SAFETY: the range is granted, and the pass stays held until the batch has been sent.
            unsafe { self.batch.payload(&header, self.crc, source, header.len as usize) };
        }
        self.batch.end(&header, self.crc);
        self.cursor.offset += header.len;
        Ok(header.last)
    }
}

/// The header of an untagged message of one segment.
fn whole(opcode: u8, queue: u32, msn: u32, body: &[u8]) -> Header {
    let place = Place::Untagged { queue, msn, offset: 0, invalidate: 0 };
    Header { opcode, last: true, len: body.len() as u32, place }
}
