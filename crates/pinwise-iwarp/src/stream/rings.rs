//! A stream on `shm`: frames go into our ring and come out of the peer's, whole and with one copy
//! at each end. `framer` makes them and `inbound` checks them, as on TCP.

use std::{collections::VecDeque, os::fd::AsFd, ptr};

use libc::iovec;
use pinwise_base::racy;
use pinwise_base::turns::QUANTUM;
use pinwise_verbs::{Completion, Segment, SendFlags, SendRequest};

use super::{
    Buffers, Context, Failure, Peer, Stream,
    batch::PIECES,
    framer::{Cursor, Framer, Sink, Stop, plain_header},
    inbound::Admission,
};
use crate::{
    device::MAX_SEGMENTS,
    gpu,
    placement::{Arrived, copy_end_last},
    queues::{Payload, QpAttrs, Queues, Receive, Receives},
    shm::{self, RING_BYTES, Rings, Wants, sweep},
    wire::{
        frame::{Header, Place},
        terminate::Terminate,
    },
};

/// Writes frames into a ring.
struct RingSink<'a> {
    rings: &'a mut Rings,
    /// Where the next byte of the present frame's payload goes. It is null until the record has been
    /// begun, for which the payload's source must be known.
    next: *mut u8,
    /// The bytes of records that it has written, and at how many it stops.
    bytes: usize,
    limit: usize,
    /// A payload could not be read, so nothing more may be published.
    faulted: bool,
    /// Pieces of GPU memory, each followed by its place in the ring. Nothing is published before
    /// they have been fetched.
    gaps: &'a mut Vec<iovec>,
}

impl Sink for RingSink<'_> {
    #[inline(always)]
    fn is_full(&mut self) -> bool {
        self.bytes >= self.limit || !self.rings.has_room()
    }

    #[inline(always)]
    fn begin(&mut self, _: &Cursor, _: &Header) {
        self.next = ptr::null_mut();
    }

    #[inline(always)]
    unsafe fn payload(&mut self, header: &Header, at: *const u8, len: usize) {
        if self.next.is_null() {
            self.next = self.rings.begin(header, at);
        }
        if gpu::is_tagged(at.addr()) {
            self.gaps.push(iovec { iov_base: at.cast_mut().cast(), iov_len: len });
            self.gaps.push(iovec { iov_base: self.next.cast(), iov_len: len });
            if self.gaps.len() > PIECES - 2 * MAX_SEGMENTS {
                self.limit = 0;
            }
            // The records of one fetch must fit in a lane, however fast the peer frees room.
            self.limit = self.limit.min((RING_BYTES - shm::MAX_PAYLOAD) as usize);
        // SAFETY: the caller vouches for the source, and the record has room for the whole payload.
        } else if unsafe { racy::copy(at, self.next, len) }.is_err() {
            self.faulted = true;
            self.limit = 0;
        }
        self.next = self.next.wrapping_add(len);
    }

    #[inline(always)]
    fn end(&mut self, header: &Header) {
        if self.next.is_null() {
            self.rings.begin(header, ptr::null());
        }
        let is_whole = self.gaps.is_empty() && !self.faulted;
        self.bytes += self.rings.commit(header, is_whole) as usize;
    }
}

impl Stream {
    /// Puts a plain Send or Write of one frame straight into the ring, if nothing is queued before
    /// it. If this says so, the request is complete. If not, nothing has been done.
    ///
    /// # Safety
    ///
    /// The segment is readable, or a GPU's.
    #[inline(always)]
    pub(crate) unsafe fn post_to_ring(&mut self, request: &SendRequest, segment: &Segment) -> bool {
        let Some(rings) = &mut self.rings else { return false };
        let cursor = &mut self.outbound.cursor;
        // Before the peer's first frame, the queue decides whether this end may speak.
        if self.peer == Peer::Unknown
            || !self.outbound.requests.is_empty()
            || cursor.begun
            || segment.len > self.frame_payload
            || gpu::is_tagged(segment.address as usize)
            || !rings.has_room()
        {
            return false;
        }
        let mut sends = cursor.sends;
        let solicited = request.flags.contains(SendFlags::SOLICITED);
        let Some(header) = plain_header(&request.op, solicited, segment.len, &mut sends) else {
            return false;
        };
        let from = ptr::with_exposed_provenance(segment.address as usize);
        // SAFETY: the caller vouches for the source, and the record has room for it.
        if unsafe { racy::copy(from, rings.begin(&header, from), segment.len as usize) }.is_err() {
            // The queue meets the fault again, and reports it.
            return false;
        }
        cursor.sends = sends;
        rings.commit(&header, true);
        true
    }

    /// Lets the peer see all that is in our ring, and wakes it if it sleeps.
    #[inline(always)]
    pub(crate) fn flush_ring(&mut self) {
        if self.rings.as_mut().is_some_and(Rings::flush) {
            shm::ring_doorbell(self.socket.as_fd());
        }
    }

    /// As `send_batches`, into the ring.
    pub(super) fn send_records(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut Buffers,
    ) -> Result<bool, Box<Failure>> {
        let Some(rings) = &mut self.rings else { return Ok(false) };
        // These have completed, so a failure below must not take them back.
        rings.publish();
        cx.keys.release();
        let out = &mut self.outbound;
        let limit = self.turn_limit.min(RING_BYTES as usize);
        let gaps = buffers.batch.spare_pieces();
        let mut sink =
            RingSink { rings, next: ptr::null_mut(), bytes: 0, limit, faulted: false, gaps };
        let mut cursor = out.cursor;
        let mut framer = Framer { sink: &mut sink, cursor: &mut cursor, limit: self.frame_payload };
        let stop = framer.fill(cx, out.answered, self.settings.ord);

        let RingSink { rings, bytes, faulted, gaps, .. } = sink;
        let outcome = if faulted {
            Err(racy::BusError.into())
        } else if gaps.is_empty() {
            Ok(())
        } else {
            // SAFETY: the requests have not completed and the key guard is still held, so the
            // pieces are registered. Their places are in records that are not yet published.
            unsafe { gpu::fetch::scatter(cx.keys.gpu_staging(), gaps) }.map_err(Failure::new)
        };
        outcome.inspect_err(|_| rings.retract())?;
        if bytes > 0 && self.was_blocked {
            // The ring was full, so room in it means that the peer is taking records.
            self.waiting_since = None;
        }
        let has_more = matches!(stop, Stop::Full) && cursor.has_more();
        self.blocked = has_more && !rings.has_room();
        self.was_blocked = self.blocked;
        self.moved += bytes;
        out.cursor = cursor;
        out.retire(cx);
        match stop {
            Stop::Full | Stop::Idle => Ok(has_more && !self.blocked),
            Stop::Failed(failure) => Err(failure),
        }
    }

    /// Adds the last record, for which a ring always has room.
    pub(super) fn send_terminate_record(rings: &mut Rings, terminate: &Terminate) {
        let (header, body) = terminate.frame();
        let to = rings.begin(&header, body.as_ptr());
        // SAFETY: the record has room for the body, which is our own.
        let _ = unsafe { racy::copy(body.as_ptr(), to, body.len()) };
        rings.commit(&header, true);
    }

    /// Takes small, plain Sends from a ring that has a record straight to their completions, for as long as nothing
    /// else is involved: no key, timer, GPU or failure. Returns the bytes of their records.
    ///
    /// It does nothing that [`receive_records`](Self::receive_records) would not, and leaves to that
    /// whatever it does not expect. The latency and the rate of small messages depend on it.
    ///
    /// `complete` is given the CQ and each completion, and says whether it can take another.
    #[inline(always)]
    pub(crate) fn deliver_small_sends(
        &mut self,
        attrs: &mut QpAttrs,
        queues: &mut Queues,
        mut complete: impl FnMut(&mut VecDeque<Completion>, Completion) -> bool,
    ) -> u32 {
        let Some(rings) = &mut self.rings else { return 0 };
        let inbound = &mut self.inbound;
        if !inbound.is_between_messages()
            || self.waiting_since.is_some()
            || self.peer == Peer::Unknown
        {
            return 0;
        }
        let list = match &mut attrs.receives {
            Receives::Own(list) => list,
            Receives::Shared(index) => &mut queues.shared[*index].receives,
        };
        let completions = &mut queues.completions[attrs.recv_cq].entries;
        let mut bytes = 0;
        while let msn = inbound.sends.wrapping_add(1)
            && let Some(payload) = rings.small_send(msn)
            && let Some(&Receive { id, payload: Payload::Range(to), len: room }) =
                queues.receives.get(list.head())
            && let len = payload.len() as u32
            && len <= room
            && !gpu::is_tagged(to)
            // SAFETY: the receive is ours to write until it completes, and has room.
            && unsafe { copy_end_last(payload, ptr::with_exposed_provenance_mut(to)) }.is_ok()
        {
            queues.receives.pop(list);
            inbound.sends = msn;
            let qp_number = attrs.number;
            let has_room =
                complete(completions, Completion { id, qp_number, len, ..Completion::default() });
            bytes += rings.consume(len);
            if !rings.has_record() || !has_room || bytes as usize >= QUANTUM {
                break;
            }
        }
        if bytes > 0 && rings.give_room() {
            shm::ring_doorbell(self.socket.as_fd());
        }
        bytes
    }

    /// As `receive`, from the peer's ring. A Send that finds no receive simply stays there.
    #[inline(always)]
    pub(super) fn receive_records(&mut self, cx: &mut Context<'_>) -> Result<bool, Box<Failure>> {
        self.inbound.stalled = None;
        self.readable = false;
        let limit = self.turn_limit.min(RING_BYTES as usize);
        let mut bytes = 0;
        let mut outcome = self.handle_records(cx, limit, &mut bytes);
        // Even after a failure, no copy to a GPU may outlast the turn.
        if let Err(failure) = cx.settle() {
            outcome = Err(failure);
        }
        outcome?;
        if bytes > 0 {
            self.moved += bytes;
            self.waiting_since = None;
            if self.rings.as_mut().is_some_and(Rings::give_room) {
                shm::ring_doorbell(self.socket.as_fd());
            }
        }
        self.watch_message(0, cx.now);
        Ok(bytes > 0)
    }

    #[inline(always)]
    fn handle_records(
        &mut self,
        cx: &mut Context<'_>,
        limit: usize,
        bytes: &mut usize,
    ) -> Result<(), Box<Failure>> {
        while let Some(rings) = self.rings.as_ref().filter(|rings| rings.has_record()) {
            if *bytes >= limit {
                self.readable = true;
                return Ok(());
            }
            // SAFETY: the stream keeps its rings, and the payload is not used after this round.
            let record = unsafe { rings.record() };
            let (header, payload) = record.map_err(|fault| Failure::refuse(fault, None))?;
            if header.len >= sweep::LEAST_PAYLOAD && matches!(header.place, Place::Tagged { .. }) {
                self.handle_long_record(cx, &header, payload)?;
            } else if self.handle_frame(cx, &header, payload)? == Admission::Stalled {
                return Ok(());
            }
            if let Some(rings) = &mut self.rings {
                *bytes += rings.consume(header.len) as usize;
            }
        }
        // The socket's end was seen before the ring was found empty, so no record can follow.
        if self.hung_up.is_some() { Err(self.ended(cx, None, false)) } else { Ok(()) }
    }

    /// As `handle_frame`, for a long segment of a Write or a Read response, which never stalls.
    #[inline(never)]
    fn handle_long_record(
        &mut self,
        cx: &mut Context<'_>,
        header: &Header,
        payload: Arrived<'_>,
    ) -> Result<(), Box<Failure>> {
        self.admit(cx, header, Some(payload))?;
        let mut first = ptr::null_mut();
        self.target(cx, header, 0, 1, |at, _| first = at)?;
        let sweep = self.rings.as_mut().map(|rings| &mut rings.sweep);
        let is_sweep =
            sweep.is_some_and(|it| it.note(first.addr(), header.len, self.inbound.sends));
        self.place(cx, header, 0, if is_sweep { payload.past_cache() } else { payload })?;
        self.finish(cx, header)
    }

    /// Whether the peer's ring has a record.
    #[inline(always)]
    pub(crate) fn has_record(&self) -> bool {
        self.rings.as_ref().is_some_and(Rings::has_record)
    }

    /// Whether its rings have a record that it can use, or room that it has waited for.
    #[inline(always)]
    pub(crate) fn rings_have_news(&mut self) -> bool {
        let Some(rings) = &mut self.rings else { return false };
        if self.blocked && rings.has_room() {
            self.blocked = false;
            return true;
        }
        rings.has_record() && self.inbound.stalled.is_none()
    }

    /// Flushes, and asks the peer to ring the doorbell at any news. Look for news once more afterwards.
    pub(crate) fn ask_for_doorbell(&mut self) {
        self.flush_ring();
        // Doing this now keeps the call out of the time that waking takes.
        if std::mem::take(&mut self.has_rung) {
            shm::clear_doorbell(self.socket.as_fd());
        }
        let wants = Wants { record: !self.is_stalled(), room: self.blocked };
        if let Some(rings) = &mut self.rings {
            rings.wish(wants);
        }
    }
}
