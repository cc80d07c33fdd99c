//! Cuts work requests and responses into DDP segments, and adds those to a batch or a ring. It
//! moves a [`Cursor`], and makes no system call.

use pinwise_verbs::{Access, Op, SendFlags, Status, Target};
use zerocopy::IntoBytes;

use super::{Context, Failure, batch::COPY_LIMIT};
use crate::{
    keys::SINK_KEY,
    list::Node,
    queues::{Queues, Request, Response, Work},
    wire::{
        frame::{Header, Place},
        rdmap::{AtomicRequest, Immediate, ReadRequest, opcode, queue},
        terminate::Fault,
    },
};

/// The two queues that take turns, a whole message at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Requests,
    Responses,
}

/// A position in the outgoing stream of frames.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cursor {
    /// The first request and the first response that have not been sent in full.
    pub(super) request: Node,
    pub(super) response: Node,
    /// How far into its payload the message under way is.
    pub(super) offset: u32,
    /// Messages sent on each untagged queue.
    pub(super) sends: u32,
    pub(super) read_requests: u32,
    atomic_responses: u32,
    /// Which of its request's messages is under way, if the request has several.
    pub(super) step: u8,
    /// Whose turn it is, and whether it has begun.
    pub(super) source: Source,
    pub(super) begun: bool,
}

impl Cursor {
    pub(super) const START: Self = Self {
        request: Node::END,
        response: Node::END,
        offset: 0,
        sends: 0,
        read_requests: 0,
        atomic_responses: 0,
        step: 0,
        source: Source::Requests,
        begun: false,
    };

    /// Whether any request or response is still to be sent.
    #[inline(always)]
    pub(super) fn has_more(&self) -> bool {
        self.request != Node::END || self.response != Node::END
    }

    #[inline(always)]
    fn next_step(&mut self) {
        self.step += 1;
        self.offset = 0;
    }

    #[inline(always)]
    pub(super) fn end_turn(&mut self, next: Source) {
        self.offset = 0;
        self.step = 0;
        self.source = next;
        self.begun = false;
    }
}

/// Where frames go: a batch for the socket, or a ring.
pub(super) trait Sink {
    /// Whether it takes no more frames. If not, it takes one of any size.
    fn is_full(&mut self) -> bool;

    /// Starts the frame that `cursor` stands at. Its payload and [`end`](Self::end) follow.
    fn begin(&mut self, cursor: &Cursor, header: &Header);

    /// Adds a piece of the payload of the frame with this header.
    ///
    /// # Safety
    ///
    /// The pieces total the header's length. Each is readable, or a GPU's and registered. If it is
    /// a GPU's or the payload exceeds [`COPY_LIMIT`], it stays so until the frames have been sent.
    unsafe fn payload(&mut self, header: &Header, at: *const u8, len: usize);

    fn end(&mut self, header: &Header);

    /// Whether [`small`](Self::small) may be called.
    #[inline(always)]
    fn takes_small(&self) -> bool {
        true
    }

    /// Adds a whole frame, whose payload of at most [`COPY_LIMIT`] is in one piece of the host's memory.
    ///
    /// # Safety
    ///
    /// The payload is readable.
    #[inline(always)]
    unsafe fn small(&mut self, cursor: Cursor, header: &Header, payload: *const u8) {
        self.begin(&cursor, header);
        // SAFETY: the caller's promise.
        unsafe { self.payload(header, payload, header.len as usize) };
        self.end(header);
    }
}

/// Why the making of frames ends.
pub(super) enum Stop {
    Full,
    /// Nothing more may be sent now.
    Idle,
    /// The next message cannot be sent, ever.
    Failed(Box<Failure>),
}

/// The header of a plain Write or Send that fits in one frame. A Send is counted in `sends`.
#[inline(always)]
pub(super) fn plain_header(op: &Op, solicited: bool, len: u32, sends: &mut u32) -> Option<Header> {
    let (opcode, place) = match *op {
        Op::Write(Target { key, address }) => (opcode::WRITE, Place::Tagged { key, address }),
        Op::Send => {
            *sends = sends.wrapping_add(1);
            let opcode = if solicited { opcode::SEND_SOLICITED } else { opcode::SEND };
            (opcode, Place::Untagged { queue: queue::SEND, msn: *sends, offset: 0, invalidate: 0 })
        }
        _ => return None,
    };
    Some(Header { opcode, last: true, len, place })
}

/// Adds the frames at a cursor to a sink, and moves the cursor on.
pub(super) struct Framer<'a, S> {
    pub(super) sink: &'a mut S,
    pub(super) cursor: &'a mut Cursor,
    /// The most payload in a frame.
    pub(super) limit: u32,
}

impl<S: Sink> Framer<'_, S> {
    /// Makes frames while it may. `answered` reads and atomics have had their responses, and `ord`
    /// may await theirs.
    #[inline(always)]
    pub(super) fn fill(&mut self, cx: &mut Context<'_>, answered: u32, ord: u8) -> Stop {
        loop {
            if self.sink.takes_small() && !self.cursor.begun && self.cursor.response == Node::END {
                self.small_requests(cx.queues);
            }
            if self.sink.is_full() {
                return Stop::Full;
            }
            let cursor = &mut *self.cursor;
            if !cursor.begun {
                // A fenced request waits for every response. A read or atomic waits while the ORD
                // is used up.
                let awaited = cursor.read_requests.wrapping_sub(answered);
                let request = cx.queues.requests.get(cursor.request).is_some_and(|request| {
                    let fenced = request.flags.contains(SendFlags::FENCE)
                        || matches!(request.work, Work::Impossible(..));
                    awaited == 0 || !fenced && (!request.awaits || awaited < ord.into())
                });
                match (request, cursor.response != Node::END) {
                    (false, false) => return Stop::Idle,
                    (true, false) => cursor.source = Source::Requests,
                    (false, true) => cursor.source = Source::Responses,
                    // Both have work, so they alternate and neither can starve the other.
                    (true, true) => {}
                }
                cursor.begun = true;
            }
            let node = cursor.request;
            if cursor.source == Source::Responses {
                if let Err(failure) = self.response(cx) {
                    return Stop::Failed(failure);
                }
            } else if let request @ Request { work: Work::Op(op), .. } = &cx.queues.requests[node]
                && !matches!(op, Op::LocalInvalidate(_))
            {
                if self.request(cx.queues, request, op) {
                    self.cursor.request = cx.queues.requests.next(node);
                    self.cursor.end_turn(Source::Responses);
                }
            } else if let Some(stop) = local_work(cursor, cx) {
                return stop;
            }
        }
    }

    /// Frames a run of plain small writes and sends. It does nothing that
    /// [`request`](Self::request) would not, but keeps the position in registers, which the message
    /// rate depends on.
    #[inline(never)]
    fn small_requests(&mut self, queues: &Queues) {
        let start = Cursor { source: Source::Requests, begun: true, ..*self.cursor };
        let mut node = start.request;
        let mut sends = start.sends;
        let limit = self.limit.min(COPY_LIMIT);
        while !self.sink.is_full()
            && let Some(request) = queues.requests.get(node)
            && request.len <= limit
            && !request.flags.intersects(SendFlags::FENCE | SendFlags::SOLICITED)
            && let Some(payload) = queues.store.only_piece(&request.payload)
        {
            let cursor = Cursor { request: node, sends, ..start };
            let Work::Op(op) = &request.work else { break };
            let Some(header) = plain_header(op, false, request.len, &mut sends) else { break };
            // SAFETY: the poster keeps the segment readable until the request completes.
            unsafe { self.sink.small(cursor, &header, payload) };
            node = queues.requests.next(node);
        }
        if node != start.request {
            self.cursor.request = node;
            self.cursor.sends = sends;
            self.cursor.source = Source::Responses;
        }
    }

    /// Says whether that was the request's last frame.
    #[inline(always)]
    fn request(&mut self, queues: &Queues, request: &Request, op: &Op) -> bool {
        let solicited = request.flags.contains(SendFlags::SOLICITED);
        let id = self.cursor.read_requests.wrapping_add(1);
        match (*op, self.cursor.step) {
            (Op::Write(target), _) => return self.write(queues, request, target),
            (Op::Send, _) | (Op::SendImmediate(_), 1..) => {
                let opcode = if solicited { opcode::SEND_SOLICITED } else { opcode::SEND };
                return self.send(queues, request, opcode, 0);
            }
            (Op::SendInvalidate(key), _) => {
                let opcode = if solicited {
                    opcode::SEND_SOLICITED_INVALIDATE
                } else {
                    opcode::SEND_INVALIDATE
                };
                return self.send(queues, request, opcode, key);
            }
            // iWARP has no Send with immediate data. The value goes ahead, as a message of its own.
            (Op::SendImmediate(value), 0) => {
                self.immediate(value, Immediate::FOR_NEXT_SEND, false);
                return false;
            }
            // This is a Write and then an Immediate Data message (RFC 7306 section 6). For a peer
            // that is not pinwise, an empty Read follows to confirm it.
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
                self.read_or_atomic(opcode::ATOMIC_REQUEST, body.as_bytes());
            }
            (Op::CompareSwap(Target { key, address }, compare, swap), _) => {
                let body = AtomicRequest::compare_swap(id, key, address, compare, swap);
                self.read_or_atomic(opcode::ATOMIC_REQUEST, body.as_bytes());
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
        let msn = self.cursor.sends.wrapping_add(1);
        let offset = self.cursor.offset;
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
        self.sink.begin(self.cursor, &header);
        queues.store.pieces(&request.payload, self.cursor.offset, header.len, |at, len| {
            // SAFETY: the poster keeps the segments readable until the request completes, which is
            // after its batch has been sent; inline data is short enough to be copied now.
            unsafe { self.sink.payload(&header, at, len) }
        });
        self.sink.end(&header);
        self.cursor.offset += header.len;
        header.last
    }

    #[inline(always)]
    fn next_segment(&self, opcode: u8, total: u32, place: Place) -> Header {
        let left = total - self.cursor.offset;
        Header { opcode, last: left <= self.limit, len: left.min(self.limit), place }
    }

    fn control(&mut self, opcode: u8, queue: u32, msn: u32, body: &[u8]) {
        let header = whole(opcode, queue, msn, body);
        self.sink.begin(self.cursor, &header);
        // SAFETY: a message of the protocol's own is short enough to be copied now.
        unsafe { self.sink.payload(&header, body.as_ptr(), body.len()) };
        self.sink.end(&header);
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
        // The local segments are not named on the wire: the response goes to the oldest read.
        let body = ReadRequest {
            sink_key: SINK_KEY.into(),
            sink_address: 0.into(),
            len: len.into(),
            source_key: source.key.into(),
            source_address: source.address.into(),
        };
        self.read_or_atomic(opcode::READ_REQUEST, body.as_bytes());
    }

    fn read_or_atomic(&mut self, opcode: u8, body: &[u8]) {
        let msn = self.cursor.read_requests.wrapping_add(1);
        self.control(opcode, queue::REQUEST, msn, body);
        self.cursor.read_requests = msn;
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
        let key = read.source_key.get();
        let address = read.source_address.get().wrapping_add(offset);
        let source = (header.len > 0)
            .then(|| cx.keys.resolve(key, address, header.len, Access::READ))
            .transpose()?;
        self.sink.begin(self.cursor, &header);
        if let Some(source) = source {
            // SAFETY: the range is granted, and the key guard stays held until the batch has been
            // sent.
            unsafe { self.sink.payload(&header, source, header.len as usize) };
        }
        self.sink.end(&header);
        self.cursor.offset += header.len;
        Ok(header.last)
    }
}

/// The header of an untagged message of one segment.
fn whole(opcode: u8, queue: u32, msn: u32, body: &[u8]) -> Header {
    let place = Place::Untagged { queue, msn, offset: 0, invalidate: 0 };
    Header { opcode, last: true, len: body.len() as u32, place }
}

/// Takes one step with a request that puts nothing on the wire.
fn local_work(cursor: &mut Cursor, cx: &mut Context<'_>) -> Option<Stop> {
    let node = cursor.request;
    let outcome = match cx.queues.requests[node].work {
        Work::Impossible(status, why) => {
            return Some(Stop::Failed(Failure::impossible(node, status, why)));
        }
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
        outcome.map_or_else(|why| Work::Impossible(Status::Bind, why), |()| Work::Done);
    None
}
