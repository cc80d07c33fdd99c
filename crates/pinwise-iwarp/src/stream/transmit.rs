//! Sending: requests and responses become frames, many to a system call.
//!
//! Frames are not kept. A [`Cursor`] says which comes next, and if the socket takes only part of a
//! batch, the cursor goes back to the frame that was cut, to make it again later.

use std::os::fd::AsFd;

use pinwise_base::racy;
use pinwise_verbs::{Op, SendFlags, Status};
use rustix::{io::Errno, net};

use super::{
    Buffers, Context, Failure, Opening, Stream,
    batch::Batch,
    cork,
    framer::{Cursor, Framer, Stop},
};
use crate::{
    list::{List, Node},
    queues::{Queues, Request, Response, Work},
    wire::frame::CutCrc,
};

/// One turn of one connection ends after this many batches or bytes.
const ROUNDS: usize = 64;
const TURN_BYTES: usize = 4 << 20;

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
    /// With CRCs, that of the part that has been sent.
    sent_crc: CutCrc,
}

impl Default for Outbound {
    fn default() -> Self {
        Self {
            requests: List::default(),
            responses: List::default(),
            owed: 0,
            answered: 0,
            cursor: Cursor::START,
            skip: 0,
            sent_crc: CutCrc::default(),
        }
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
        self.cursor.read_requests.wrapping_sub(self.answered)
    }

    /// Whether nobody waits for what is queued. A caller whose last request is unsignalled has more
    /// to post, or it would never learn of that one's end.
    fn is_mid_stream(&self, queues: &Queues) -> bool {
        let last = queues.requests.get(self.requests.tail());
        self.owed == 0
            && last.is_some_and(|last| {
                !last.flags.intersects(SendFlags::SIGNALLED | SendFlags::SOLICITED)
            })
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
                cx.queues.end(cx.attrs.send_cq, cx.attrs, request.id, Status::Success);
            }
        }
    }

    /// Lets go of what has been sent in full.
    #[inline]
    pub(super) fn retire(&mut self, cx: &mut Context<'_>) {
        // Completions are in order, so a request that awaits its response holds back those behind
        // it.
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

impl Stream {
    /// Sends what it can, and says whether its turn ended with more that the socket might take.
    #[inline(always)]
    pub(crate) fn transmit(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut Buffers,
    ) -> Result<bool, Box<Failure>> {
        let more = self.outbound.cursor.has_more()
            && !self.blocked
            && self.broken.is_none()
            && !matches!(self.opening, Opening::Holding { .. })
            && match self.rings {
                Some(_) => self.send_records(cx, buffers)?,
                None => {
                    let outcome = self.send_batches(cx, buffers);
                    self.cork.end_turn(&self.socket);
                    outcome?
                }
            };
        self.flush_ring();
        self.watch_peer(cx.now);
        Ok(more)
    }

    fn send_batches(
        &mut self,
        cx: &mut Context<'_>,
        Buffers { batch, leases, .. }: &mut Buffers,
    ) -> Result<bool, Box<Failure>> {
        let mut bytes_left = self.turn_limit.min(TURN_BYTES);
        for _ in 0..ROUNDS {
            // The last batch has been sent, so a revocation need not wait for the whole turn.
            cx.keys.release();
            let mut cursor = self.outbound.cursor;
            let mut stop = self.fill(&mut cursor, cx, batch, self.aligned, self.settings.crc);
            if batch.faulted {
                return Err(racy::BusError.into());
            }
            if batch.has_gpu_pieces && self.settings.crc {
                batch.fill_gaps(cx.keys.gpu_staging()).map_err(Failure::new)?;
            }
            let out = &mut self.outbound;
            if batch.len() > 0 {
                // The first frame was partly sent, and its source may have changed since.
                if self.settings.crc && out.skip > 0 {
                    let (_, end, _) = batch.frame_at(0);
                    out.sent_crc.reseal(&mut batch.staged()[..end], out.skip);
                }
                let mid_stream = batch.small_frames().is_some_and(|count| count >= cork::FRAMES)
                    && cursor.read_requests == out.answered
                    && out.is_mid_stream(cx.queues);
                // Staging holds only about two segments, so a third would be a short one.
                if matches!(stop, Stop::Full)
                    && batch.small_frames().is_some()
                    && batch.len() < bytes_left
                    && !self.aligned
                    && cursor.has_more()
                {
                    self.cork.join_batches(&self.socket);
                }
                let mut flags = net::SendFlags::empty();
                flags.set(net::SendFlags::MORE, self.cork.holds(mid_stream, cx.now));
                // TCP adds nothing later to the segment of a frame that is to have one to itself.
                flags.set(net::SendFlags::EOR, self.aligned);
                let socket = self.socket.as_fd();
                let outcome = if batch.has_gpu_pieces {
                    let staging = cx.keys.gpu_staging();
                    batch.send_from_gpu(staging, socket, out.skip, flags).map_err(Failure::new)?
                } else {
                    batch.send(socket, out.skip, flags)
                };
                let sent = match outcome {
                    Ok(sent) => sent,
                    Err(Errno::AGAIN) => 0,
                    Err(Errno::INTR) => continue,
                    Err(Errno::FAULT) => return Err(Failure::lost(Errno::FAULT)),
                    Err(errno) => {
                        // The peer may have sent a Terminate that gives the cause, so reading goes
                        // on.
                        self.broken = Some(errno);
                        self.hang_up(cx.now);
                        return Ok(true);
                    }
                };
                if sent > 0 && (out.skip > 0 || out.cursor.begun) {
                    // The socket was full, so room in it means that the peer is taking bytes.
                    self.waiting_since = None;
                }
                self.moved += sent;
                // A cut batch counts whole, as making it has cost as much.
                bytes_left = bytes_left.saturating_sub(batch.len());
                let skipped = std::mem::take(&mut out.skip);
                let end = skipped + sent;
                // The socket cut the batch. Go back to the frame that holds the first unsent byte.
                if end < batch.len() {
                    let (start, frame_end, cut) = batch.frame_at(end);
                    cursor = cut;
                    out.skip = end - start;
                    if self.settings.crc {
                        let frame = &batch.staged()[start..frame_end];
                        out.sent_crc.add(frame, skipped.saturating_sub(start)..out.skip);
                    }
                    // A peer that has been taking nothing gets no lease: filling that would pass
                    // for a sign of life.
                    let mut has_room = false;
                    if self.lease.is_none() && (sent > 0 || self.waiting_since.is_none()) {
                        self.lease = leases.take(&self.socket, cx.now);
                        has_room = self.lease.is_some();
                    }
                    // The socket will announce room only if want of room is what cut the batch.
                    self.blocked = !(has_room || sent > 0 && racy::may_fault());
                    stop = Stop::Full;
                }
            }
            out.cursor = cursor;
            out.retire(cx);
            match stop {
                _ if self.blocked => return Ok(false),
                Stop::Full if bytes_left == 0 => break,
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
        if out.skip == 0 {
            return Some(Vec::new());
        }
        // Making it with a CRC has it staged whole. Without CRCs, nobody checks the field.
        self.fill(&mut out.cursor.clone(), cx, batch, true, true);
        if batch.faulted || batch.len() <= out.skip {
            return None;
        }
        if batch.has_gpu_pieces {
            batch.fill_gaps(cx.keys.gpu_staging()).ok()?;
        }
        out.sent_crc.reseal(batch.staged(), out.skip);
        Some(batch.staged()[out.skip..].to_vec())
    }

    /// Makes a batch of the frames from `cursor` on, or of just one if `single`.
    fn fill(
        &self,
        cursor: &mut Cursor,
        cx: &mut Context<'_>,
        batch: &mut Batch,
        single: bool,
        crc: bool,
    ) -> Stop {
        batch.clear(crc, if single { 1 } else { self.turn_limit });
        let mut framer = Framer { sink: batch, cursor, limit: self.frame_payload };
        framer.fill(cx, self.outbound.answered, self.settings.ord)
    }
}
