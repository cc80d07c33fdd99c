//! What arriving frames mean: DDP's checks (RFC 5041 section 7.1), placement, and RDMAP's
//! operations (RFC 5040 section 5, RFC 7306). It writes to registered memory in `unsafe` code, and
//! never touches the socket.

use std::{
    ptr,
    sync::atomic::{Ordering, fence},
    time::Instant,
};

use pinwise_base::racy;
use pinwise_verbs::{Access, Completion, Extra, Op, Status};
use zerocopy::FromBytes;

use super::{Context, Failure, Peer, Stream, message_timer::MessageTimer, receive::SMALL_FRAME};
use crate::{
    gpu::{self, Piece},
    keys::SINK_KEY,
    placement::{Arrived, Targets, copy_end_last},
    queues::{Payload, Receive, Receives, Request, Response, Work},
    wire::{
        frame::{Header, Place},
        rdmap::{AtomicRequest, AtomicResponse, GREETING, Immediate, ReadRequest, opcode, queue},
        terminate::{Fault, Terminate},
    },
};

/// What becomes of a frame once its header has been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Admission {
    /// Its payload is to be placed, and then it is to be finished.
    Data,
    /// It was a whole message of the protocol's own.
    Handled,
    /// It needs a receive, and must be offered again.
    Stalled,
}

#[derive(Debug, Default)]
pub(super) struct Inbound {
    /// Messages that have ended on each untagged queue.
    pub(super) sends: u32,
    read_requests: u32,
    atomic_responses: u32,
    /// The receive that the Send under way fills, and how much its earlier frames brought.
    pub(super) receive: Option<Receive>,
    received: u32,
    /// The immediate data that came ahead of that Send.
    immediate: Option<u32>,
    /// What the earlier frames of the read response under way brought.
    read: u32,
    /// The length so far of the Write under way, and that of the last whole one.
    writing: u32,
    written: u32,
    /// The bytes of every frame of a Write that was admitted.
    admitted: u64,
    /// The peer has answered a request of RFC 7306.
    pub(super) knows_extensions: bool,
    /// Since when this frame has waited for a receive.
    pub(super) stalled: Option<(Instant, Header)>,
    /// The clock of the message under way.
    pub(super) message_timer: Option<MessageTimer>,
}

impl Stream {
    pub(crate) fn peer_written(&self) -> u64 {
        self.inbound.admitted
    }

    /// Checks a whole frame and carries it out, unless it must wait for a receive.
    #[inline(always)]
    pub(super) fn handle_frame(
        &mut self,
        cx: &mut Context<'_>,
        header: &Header,
        payload: Arrived<'_>,
    ) -> Result<Admission, Box<Failure>> {
        let admission = self.admit(cx, header, Some(payload))?;
        if admission == Admission::Data {
            self.place(cx, header, 0, payload)?;
            self.finish(cx, header)?;
        }
        Ok(admission)
    }

    /// Checks a frame. `payload` is given if the frame is whole, as small ones always are.
    #[inline(always)]
    pub(super) fn admit(
        &mut self,
        cx: &mut Context<'_>,
        header: &Header,
        payload: Option<Arrived<'_>>,
    ) -> Result<Admission, Box<Failure>> {
        if self.peer == Peer::Unknown {
            let greeting = matches!(header.place, Place::Tagged { address: GREETING, .. });
            self.handle_first_frame(
                greeting && header.len == 0 && header.opcode == opcode::WRITE,
                cx.queues,
            );
        }
        let refuse = |fault| Failure::refuse(fault, Some(*header));
        match (header.opcode, header.place) {
            (opcode::WRITE, Place::Tagged { .. }) => {
                // A whole frame is checked as it is placed.
                if payload.is_none() {
                    self.target(cx, header, 0, header.len, |_, _| {})?;
                }
                self.inbound.admitted += u64::from(header.len);
                Ok(Admission::Data)
            }
            (opcode::READ_RESPONSE, Place::Tagged { key, address }) => {
                self.admit_read_response(cx, header, key, address).map(|()| Admission::Data)
            }
            (
                opcode::SEND..=opcode::SEND_SOLICITED_INVALIDATE,
                Place::Untagged { queue, msn, offset, .. },
            ) => {
                let inbound = &self.inbound;
                Position { queue, msn, offset }
                    .check(queue::SEND, inbound.sends, inbound.received)
                    .map_err(refuse)?;
                let Some(room) = self.claim_receive(cx, header)? else {
                    return Ok(Admission::Stalled);
                };
                // The offset equals what earlier frames brought, so it does not exceed the room.
                if header.len > room - offset {
                    return Err(Failure::too_long(*header, offset, room));
                }
                Ok(Admission::Data)
            }
            (_, Place::Untagged { queue, msn, offset, .. }) => {
                self.control(cx, header, Position { queue, msn, offset }, payload)
            }
            (_, Place::Tagged { .. }) => Err(refuse(Fault::OPCODE)),
        }
    }

    /// Whether this frame begins a Send, and its shared queue has no more than one receive.
    pub(super) fn wants_last_shared_receive(&self, cx: &Context<'_>, header: &Header) -> bool {
        matches!(cx.attrs.receives, Receives::Shared(_))
            && matches!(header.opcode, opcode::SEND..=opcode::SEND_SOLICITED_INVALIDATE)
            && self.inbound.receive.is_none()
            && cx.queues.next_receives(cx.attrs).nth(1).is_none()
    }

    /// Makes sure that the message under way has a receive, and returns its length.
    #[inline(always)]
    fn claim_receive(
        &mut self,
        cx: &mut Context<'_>,
        header: &Header,
    ) -> Result<Option<u32>, Box<Failure>> {
        let inbound = &mut self.inbound;
        if inbound.receive.is_none() {
            inbound.receive = cx.queues.take_receive(cx.attrs);
        }
        match &inbound.receive {
            Some(_) => {}
            None if self.settings.rnr_timeout.is_some_and(|time| time.is_zero()) => {
                return Err(Failure::refuse(Fault::NO_BUFFER, Some(*header)));
            }
            None => inbound.stalled = Some((Instant::now(), *header)),
        }
        Ok(inbound.receive.as_ref().map(|receive| receive.len))
    }

    /// The oldest request on the wire that awaits a response.
    fn awaited_request<'a>(&self, cx: &'a Context<'_>) -> Option<&'a Request> {
        cx.queues
            .requests
            .get(self.outbound.requests.head())
            .filter(|_| self.outbound.awaited() > 0)
    }

    fn admit_read_response(
        &self,
        cx: &Context<'_>,
        header: &Header,
        key: u32,
        address: u64,
    ) -> Result<(), Box<Failure>> {
        let wanted = match self.awaited_request(cx) {
            Some(Request { work: Work::Op(Op::Read(_)), len, .. }) => *len,
            Some(Request { work: Work::Op(Op::WriteImmediate(..)), .. }) => 0,
            _ => return Err(self.bad_response(Fault::OPCODE, header)),
        };
        // A response goes to the oldest read's own segments. The peer's key and address must only
        // agree with that.
        let left = wanted - self.inbound.read;
        if header.len > 0 && key != SINK_KEY {
            Err(self.bad_response(Fault::TAGGED_KEY, header))
        } else if header.len > 0 && address != u64::from(self.inbound.read)
            || header.len > left
            || header.last && header.len < left
        {
            Err(self.bad_response(Fault::TAGGED_BOUNDS, header))
        } else {
            Ok(())
        }
    }

    /// Visits the memory for `len` bytes at `offset` in the payload of an admitted frame. It may
    /// be written until the key guard is released.
    #[inline(always)]
    pub(super) fn target(
        &self,
        cx: &mut Context<'_>,
        header: &Header,
        offset: u32,
        len: u32,
        mut visit: impl FnMut(*mut u8, usize),
    ) -> Result<(), Box<Failure>> {
        let store = &cx.queues.store;
        let inbound = &self.inbound;
        match (header.place, &inbound.receive) {
            _ if len == 0 => {}
            (Place::Tagged { key, address }, _) if header.opcode == opcode::WRITE => {
                let start = cx.keys.resolve(key, address, header.len, Access::WRITE);
                let start =
                    start.map_err(|fault| Failure::refuse(fault.tagged(), Some(*header)))?;
                visit(start.wrapping_add(offset as usize), len as usize);
            }
            (Place::Tagged { .. }, _) => {
                let read = &cx.queues.requests[self.outbound.requests.head()];
                store.pieces(&read.payload, inbound.read + offset, len, visit);
            }
            (Place::Untagged { .. }, receive) => {
                let receive = receive.as_ref().expect("an admitted Send has a receive");
                store.pieces(&receive.payload, inbound.received + offset, len, visit);
            }
        }
        Ok(())
    }

    /// Copies `bytes` to `offset` in the payload of an admitted frame.
    #[inline(always)]
    pub(super) fn place(
        &self,
        cx: &mut Context<'_>,
        header: &Header,
        offset: u32,
        bytes: Arrived<'_>,
    ) -> Result<(), Box<Failure>> {
        let limit = cx.queues.landing.limit();
        let mut rest = bytes;
        let mut placed = true;
        self.target(
            cx,
            header,
            offset,
            bytes.len() as u32,
            #[inline(always)]
            |at, len| {
                let part = rest.split_off(len);
                // SAFETY: `target` gives `len` writable bytes, which are not those that arrived, and below
                // the limit they are the host's.
                placed = placed && limit.admits(at) && unsafe { copy_end_last(part, at) }.is_ok();
            },
        )?;
        if placed { Ok(()) } else { self.place_slowly(cx, *header, offset, bytes) }
    }

    /// Does [`place`](Self::place) over, where a GPU is involved or a page is lost.
    #[cold]
    fn place_slowly(
        &self,
        cx: &mut Context<'_>,
        header: Header,
        offset: u32,
        bytes: Arrived<'_>,
    ) -> Result<(), Box<Failure>> {
        let mut targets = Targets::default();
        self.target(cx, &header, offset, bytes.len() as u32, |at, len| targets.push(at, len))?;
        // SAFETY: `target` gives memory that the peer may write, as long as `bytes`.
        unsafe { cx.land(&targets, bytes, self.piece(&header, offset)) }
    }

    /// What the bytes from `offset` in an admitted frame are, for their order on a GPU.
    pub(super) fn piece(&self, header: &Header, offset: u32) -> Piece {
        match (header.opcode, offset, self.inbound.writing) {
            (opcode::WRITE, 0, 0) => Piece::StartOfWrite,
            (opcode::WRITE, ..) => Piece::RestOfWrite,
            _ => Piece::Announced,
        }
    }

    /// Ends an admitted frame whose payload has been placed.
    #[inline(always)]
    pub(super) fn finish(
        &mut self,
        cx: &mut Context<'_>,
        header: &Header,
    ) -> Result<(), Box<Failure>> {
        let inbound = &mut self.inbound;
        match header.place {
            Place::Tagged { .. } if header.opcode == opcode::WRITE => {
                inbound.writing = inbound.writing.saturating_add(header.len);
                if header.last {
                    inbound.written = std::mem::take(&mut inbound.writing);
                }
            }
            Place::Tagged { .. } if header.last => {
                inbound.read = 0;
                let awaited_request = &cx.queues.requests[self.outbound.requests.head()];
                inbound.knows_extensions |=
                    matches!(awaited_request.work, Work::Op(Op::WriteImmediate(..)));
                self.outbound.answer(cx);
            }
            Place::Tagged { .. } => inbound.read += header.len,
            Place::Untagged { invalidate, .. } if header.last => {
                let mut extra = inbound.immediate.take().map_or(Extra::None, Extra::Immediate);
                // The key must be gone before the completion says so.
                if let opcode::SEND_INVALIDATE | opcode::SEND_SOLICITED_INVALIDATE = header.opcode {
                    cx.settle()?;
                    let outcome = cx.keys.invalidate(invalidate);
                    outcome.map_err(|fault| Failure::refuse(fault, Some(*header)))?;
                    extra = Extra::Invalidated(invalidate);
                }
                let len = std::mem::take(&mut inbound.received) + header.len;
                inbound.deliver(cx, len, extra);
            }
            Place::Untagged { .. } => inbound.received += header.len,
        }
        if header.last {
            inbound.stop_clock();
        }
        Ok(())
    }

    /// Handles an untagged frame that is no Send.
    fn control(
        &mut self,
        cx: &mut Context<'_>,
        header: &Header,
        position: Position,
        payload: Option<Arrived<'_>>,
    ) -> Result<Admission, Box<Failure>> {
        let refuse = |fault| Failure::refuse(fault, Some(*header));
        let inbound = &mut self.inbound;
        let (queue, ended) = match header.opcode {
            opcode::READ_REQUEST | opcode::ATOMIC_REQUEST => {
                (queue::REQUEST, inbound.read_requests)
            }
            opcode::IMMEDIATE | opcode::IMMEDIATE_SOLICITED => (queue::SEND, inbound.sends),
            opcode::ATOMIC_RESPONSE => (queue::ATOMIC_RESPONSE, inbound.atomic_responses),
            opcode::TERMINATE => (queue::TERMINATE, 0),
            _ => return Err(refuse(Fault::OPCODE)),
        };
        position.check(queue, ended, 0).map_err(refuse)?;
        let malformed = || refuse(Fault::UNSPECIFIED);
        let small = header.last && header.frame_size() <= SMALL_FRAME;
        let mut copy = [0; SMALL_FRAME];
        let payload = payload.filter(|_| small).and_then(|payload| payload.copy_into(&mut copy));
        let payload = payload.ok_or_else(malformed)?;
        let msn = position.msn;
        if queue == queue::REQUEST {
            // The IRD bounds the responses that a peer can make us hold.
            if self.outbound.owed >= self.settings.ird {
                return Err(Failure::too_many_reads(*header, self.settings.ird));
            }
            inbound.read_requests = msn;
        }
        match header.opcode {
            opcode::READ_REQUEST => {
                let request = ReadRequest::read_from_bytes(payload).map_err(|_| malformed())?;
                let key = request.source_key.get();
                let address = request.source_address.get();
                // An empty read has no key to check. Any other is checked again as its response is
                // sent.
                if request.len != 0 {
                    let outcome = cx.keys.resolve(key, address, request.len.get(), Access::READ);
                    outcome.map_err(|fault| Failure::refuse_read(fault, *header, request))?;
                }
                self.outbound.owe(cx.queues, Response::Read { request, msn });
            }
            opcode::ATOMIC_REQUEST => {
                let request = AtomicRequest::read_from_bytes(payload).map_err(|_| malformed())?;
                let original = run_atomic(cx, header, &request)?.into();
                let response = AtomicResponse { id: request.id, original };
                self.outbound.owe(cx.queues, Response::Atomic(response));
            }
            opcode::ATOMIC_RESPONSE => {
                let response = AtomicResponse::read_from_bytes(payload).map_err(|_| malformed())?;
                inbound.atomic_responses = msn;
                inbound.knows_extensions = true;
                self.atomic_response(cx, header, response)?;
            }
            opcode::TERMINATE => {
                return Err(self.terminated(cx, Terminate::parse(payload).ok_or_else(malformed)?));
            }
            _ => {
                let data = Immediate::read_from_bytes(payload).map_err(|_| malformed())?;
                // Immediate data is a message of its own, and cannot arrive inside a Send.
                if inbound.receive.is_some() || inbound.immediate.is_some() {
                    return Err(refuse(Fault::OPCODE));
                }
                if self.peer == Peer::Pinwise && data.purpose == Immediate::FOR_NEXT_SEND {
                    inbound.sends = msn;
                    inbound.immediate = Some(data.value.get());
                } else if self.claim_receive(cx, header)?.is_some() {
                    let len = std::mem::take(&mut self.inbound.written);
                    self.inbound.deliver(cx, len, Extra::WriteImmediate(data.value.get()));
                } else {
                    return Ok(Admission::Stalled);
                }
            }
        }
        self.inbound.stop_clock();
        Ok(Admission::Handled)
    }

    fn atomic_response(
        &mut self,
        cx: &mut Context<'_>,
        header: &Header,
        response: AtomicResponse,
    ) -> Result<(), Box<Failure>> {
        let request = self
            .awaited_request(cx)
            .filter(|awaited_request| {
                matches!(awaited_request.work, Work::Op(Op::FetchAdd(..) | Op::CompareSwap(..)))
            })
            .filter(|_| response.id == self.outbound.answered.wrapping_add(1))
            .ok_or_else(|| self.bad_response(Fault::STREAM, header))?;
        let value = response.original.get().to_ne_bytes();
        let value = Arrived::from(&value[..]);
        let payload = request.payload;
        match payload {
            Payload::Range(start) if !gpu::is_tagged(start) => {
                // SAFETY: an atomic's 8 bytes are ours to write until it completes.
                unsafe { copy_end_last(value, ptr::with_exposed_provenance_mut(start)) }?;
            }
            _ => {
                let mut targets = Targets::default();
                cx.queues.store.pieces(&payload, 0, 8, |at, len| targets.push(at, len));
                // SAFETY: as above, for segments that total 8 bytes.
                unsafe { cx.land(&targets, value, Piece::Announced) }?;
            }
        }
        self.outbound.answer(cx);
        Ok(())
    }
}

impl Inbound {
    /// If a message is under way, what its whole frames have brought.
    #[inline]
    pub(super) fn under_way(&self) -> Option<u32> {
        if self.receive.is_some() || self.immediate.is_some() {
            return Some(self.received);
        }
        Some(self.writing.saturating_add(self.read)).filter(|&bytes| bytes > 0)
    }

    /// Whether a Send that is whole needs nothing but its receive: no other message has begun or waits.
    #[inline(always)]
    pub(super) fn is_between_messages(&self) -> bool {
        // On `shm`, a message that has begun has a timer unless it is stalled.
        self.message_timer.is_none() && self.stalled.is_none()
    }

    /// Takes note that a message has ended. Others between the frames of a Send win it no time.
    #[inline(always)]
    fn stop_clock(&mut self) {
        if self.message_timer.is_some() && self.receive.is_none() {
            self.message_timer = None;
        }
    }

    /// Ends a message on the Send queue by completing its receive.
    #[inline(always)]
    fn deliver(&mut self, cx: &mut Context<'_>, len: u32, extra: Extra) {
        self.sends = self.sends.wrapping_add(1);
        if let Some(Receive { id, payload, .. }) = self.receive.take() {
            cx.queues.store.release(&payload);
            let status = Status::Success;
            let qp_number = cx.attrs.number;
            let completion = Completion { id, status, vendor_code: 0, qp_number, len, extra };
            cx.queues.complete(cx.attrs.recv_cq, completion);
        }
    }
}

/// Where an untagged segment says that it belongs: DDP's QN, MSN and MO.
#[derive(Clone, Copy)]
struct Position {
    queue: u32,
    msn: u32,
    offset: u32,
}

impl Position {
    /// Checks it against the `queue` that its opcode uses, the messages that have `ended` there,
    /// and the bytes that its message has `received`. Frames come in order, so only one position
    /// is valid.
    #[inline(always)]
    fn check(self, queue: u32, ended: u32, received: u32) -> Result<(), Fault> {
        if self.queue != queue {
            Err(Fault::QUEUE)
        } else if self.msn != ended.wrapping_add(1) {
            Err(Fault::SEQUENCE)
        } else if self.offset != received {
            Err(Fault::OFFSET)
        } else {
            Ok(())
        }
    }
}

/// Carries an atomic out, and returns the word's former value.
fn run_atomic(
    cx: &mut Context<'_>,
    header: &Header,
    request: &AtomicRequest,
) -> Result<u64, Box<Failure>> {
    let refuse = |fault| Failure::refuse(fault, Some(*header));
    if !request.is_known() {
        return Err(refuse(Fault::OPCODE));
    }
    let address = request.address.get();
    let word = cx.keys.resolve(request.key.get(), address, 8, Access::ATOMIC).map_err(refuse)?;
    // With a chosen address, the peer's address and the real one need not be aligned alike.
    if !address.is_multiple_of(8) || !word.addr().is_multiple_of(8) {
        return Err(refuse(Fault::STREAM));
    }
    cx.settle()?;
    if gpu::is_tagged(word.addr()) {
        // SAFETY: the word is granted until the key guard is released.
        let outcome = unsafe { gpu::run_atomic(word.addr(), |former| request.apply(former)) };
        return outcome.map_err(Failure::new);
    }
    // RFC 7306's masks have no processor instruction, so every atomic is a compare-and-swap loop.
    let mut former = 0u64;
    // SAFETY: the word is aligned, and granted until the key guard is released.
    unsafe {
        racy::copy(word, (&raw mut former).cast(), 8)?;
        while let Some(new) = request.apply(former) {
            let held = racy::compare_swap(word.cast(), former, new)?;
            if held == former {
                break;
            }
            former = held;
        }
    }
    fence(Ordering::Acquire);
    Ok(former)
}
