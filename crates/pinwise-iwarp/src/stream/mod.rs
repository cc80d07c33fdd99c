//! One connection after its MPA handshake: an RDMAP stream over a TCP socket, or over rings.
//!
//! A stream keeps only positions. The bytes in transit are in the kernel or the rings, in the
//! caller's memory, or in the engine's [`Buffers`], which never grow.

mod batch;
mod cork;
mod failure;
mod framer;
mod inbound;
mod message_timer;
mod receive;
mod receive_buffer;
mod rings;
mod transmit;
mod unsent;

use std::time::{Duration, Instant};

use pinwise_verbs::{Op, SendFlags, Status, Target};
use rustix::io::Errno;
use socket2::Socket;

pub(crate) use self::{
    batch::Buffers,
    failure::{ClosedSocket, Failure},
    receive_buffer::ReceiveBuffer,
    unsent::{LOW_LIMIT, Lease},
};
use self::{cork::Cork, inbound::Inbound, receive::Reader, transmit::Outbound};
use crate::{
    device::MAX_MESSAGE,
    keys::KeyGuard,
    queues::{Payload, QpAttrs, Queues, Request, UNREADABLE, Work},
    settings::Settings,
    shm::{self, Rings},
    wire::{
        frame::{CRC_BYTES, MAX_HEADER, MAX_PAYLOAD},
        mpa::Startup,
        rdmap::GREETING,
        terminate::Fault,
    },
};

/// The first pause before an initiator repeats an empty Write. Each is twice the one before.
const FIRST_NUDGE: Duration = Duration::from_millis(4);
/// How many of those it sends at most.
const NUDGES: u32 = 12;
/// How long a responder holds its frames for an initiator that promised no first frame.
const HOLD: Duration = Duration::from_millis(500);

/// What a stream works on besides itself.
pub(crate) struct Context<'a> {
    pub(crate) attrs: &'a mut QpAttrs,
    pub(crate) queues: &'a mut Queues,
    pub(crate) keys: KeyGuard<'a>,
    /// The time, to within a few milliseconds.
    pub(crate) now: Instant,
}

/// What is known of the other end. Its first frame tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Peer {
    Unknown,
    /// It began with the [`GREETING`], so it has every extension.
    Pinwise,
    Other,
}

/// What this end does until it hears the peer's first frame.
#[derive(Clone, Copy, Debug)]
enum Opening {
    /// An initiator repeats empty Writes: Linux's siw overlooks a frame that arrives right behind
    /// its reply until more bytes come.
    Nudging {
        at: Instant,
        sent: u32,
    },
    /// A responder may not speak first (RFC 5044 section 7.1.2). If the initiator promised no
    /// first frame it may be waiting for ours, so the hold ends, when it is surely ready.
    Holding {
        until: Option<Instant>,
    },
    Over,
}

#[derive(Debug)]
pub(crate) struct Stream {
    pub(crate) socket: Socket,
    /// On `shm`, these carry the frames. The socket is then only their doorbell.
    pub(crate) rings: Option<Rings>,
    /// The doorbell has rung since it was last cleared.
    pub(crate) has_rung: bool,
    /// Its last turn of sending ended at a full ring.
    was_blocked: bool,
    pub(crate) settings: Settings,
    /// The socket may have bytes, or its end, to read.
    pub(crate) readable: bool,
    /// The socket has refused bytes, and has not said since that it has room.
    pub(crate) blocked: bool,
    /// Its last turn ended with more that the socket might take.
    pub(crate) has_backlog: bool,
    /// The bytes that it has read and sent in this turn. Each direction stops at `turn_limit`.
    pub(crate) moved: usize,
    pub(crate) turn_limit: usize,
    /// When it last had a large turn.
    pub(crate) bulk_at: Option<Instant>,
    pub(crate) cork: Cork,
    pub(crate) receive_buffer: ReceiveBuffer,
    /// When the peer was found to have stopped sending.
    hung_up: Option<Instant>,
    /// Why the socket takes no more bytes. What it has received is still read.
    broken: Option<Errno>,
    /// Since when work has waited on the peer with no sign of life.
    waiting_since: Option<Instant>,
    /// Whether the peer's first frame is what establishes the connection.
    expects_first_frame: bool,
    responder: bool,
    peer: Peer,
    opening: Opening,
    /// The most payload in one of our frames.
    frame_payload: u32,
    /// Each frame gets a TCP segment to itself.
    aligned: bool,
    /// Lets more of our bytes wait in the kernel.
    lease: Option<Lease>,
    outbound: Outbound,
    inbound: Inbound,
    reader: Reader,
}

impl Stream {
    fn new(
        socket: Socket,
        rings: Option<Rings>,
        settings: Settings,
        opening: Opening,
        expects_first_frame: bool,
    ) -> Self {
        let (receive_buffer, largest) = match rings {
            Some(_) => (ReceiveBuffer::unused(), shm::MAX_PAYLOAD),
            None => {
                crate::socket::unpace_if_local(&socket);
                (ReceiveBuffer::lock(&socket), MAX_PAYLOAD)
            }
        };
        Self {
            receive_buffer,
            socket,
            rings,
            has_rung: false,
            was_blocked: false,
            settings,
            readable: true,
            blocked: false,
            has_backlog: false,
            moved: 0,
            turn_limit: usize::MAX,
            bulk_at: None,
            cork: Cork::default(),
            hung_up: None,
            broken: None,
            waiting_since: None,
            expects_first_frame,
            responder: matches!(opening, Opening::Holding { .. }),
            peer: Peer::Unknown,
            opening,
            frame_payload: settings.mtu.map_or(largest, |mtu| mtu.bytes()),
            aligned: false,
            lease: None,
            outbound: Outbound::default(),
            inbound: Inbound::default(),
            reader: Reader::default(),
        }
    }

    /// The stream of an initiator that has its reply. The greeting is its "ready" message (RFC 6581
    /// section 9.2), and an empty Read behind it makes any peer answer.
    pub(crate) fn initiate(
        socket: Socket,
        rings: Option<Rings>,
        settings: Settings,
        queues: &mut Queues,
    ) -> Self {
        let opening = Opening::Nudging { at: Instant::now() + FIRST_NUDGE, sent: 0 };
        let mut stream = Self::new(socket, rings, settings, opening, settings.ord > 0);
        stream.post_empty(queues, Op::Write, GREETING);
        if stream.expects_first_frame {
            stream.post_empty(queues, Op::Read, 0);
        } else {
            stream.align_frames_if_crc();
        }
        stream
    }

    /// The stream of a responder that has sent `reply`.
    pub(crate) fn respond(
        socket: Socket,
        rings: Option<Rings>,
        settings: Settings,
        reply: &Startup,
    ) -> Self {
        let promised = reply.enhanced.is_some_and(|enhanced| enhanced.peer_to_peer);
        let until = (!promised).then(|| Instant::now() + HOLD);
        let mut stream = Self::new(socket, rings, settings, Opening::Holding { until }, promised);
        if !promised {
            stream.align_frames_if_crc();
        }
        stream
    }

    /// Takes note of the peer's first frame.
    #[cold]
    fn handle_first_frame(&mut self, greeting: bool, queues: &mut Queues) {
        self.opening = Opening::Over;
        if !self.expects_first_frame {
            self.peer = Peer::Other;
        } else if greeting {
            self.peer = Peer::Pinwise;
            if self.responder {
                self.post_empty(queues, Op::Write, GREETING);
            }
        } else {
            self.peer = Peer::Other;
            self.align_frames_if_crc();
        }
    }

    /// Linux's siw miscomputes the CRC of a frame whose trailer spans two socket buffers, so with
    /// CRCs a peer that is not pinwise gets frames aligned with segments (RFC 5044 section 5.1).
    fn align_frames_if_crc(&mut self) {
        if self.settings.crc {
            // A frame is a multiple of 4 bytes, so the MSS is rounded down to one.
            let room = self.socket.tcp_mss().unwrap_or(0).max(256) & !3;
            self.frame_payload = self.frame_payload.min(room - (MAX_HEADER + CRC_BYTES) as u32);
            self.aligned = true;
        }
    }

    pub(crate) fn is_established(&self) -> bool {
        self.peer != Peer::Unknown || !self.expects_first_frame
    }

    /// Whether a Send is waiting for a receive. Nothing behind it is read meanwhile.
    pub(crate) fn is_stalled(&self) -> bool {
        self.inbound.stalled.is_some()
    }

    /// Takes note that the peer will send no more. What it has sent is still read.
    pub(crate) fn hang_up(&mut self, now: Instant) {
        self.hung_up.get_or_insert(now);
        self.readable = true;
    }

    fn post_empty(&mut self, queues: &mut Queues, op: fn(Target) -> Op, address: u64) {
        // No receiver checks the key of an empty segment (RFC 5041 section 5.2).
        let op = op(Target { address, key: 1 });
        let request = Request {
            id: 0,
            work: Work::Op(op),
            payload: Payload::EMPTY,
            len: 0,
            flags: SendFlags::empty(),
            awaits: matches!(op, Op::Read(_)),
            internal: true,
        };
        self.outbound.push(queues, request);
    }

    /// Queues one of the caller's requests.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        queues: &mut Queues,
        id: u64,
        flags: SendFlags,
        mut work: Work,
        payload: Payload,
        len: u64,
    ) {
        // A request that cannot be carried out is still queued, so that it fails in its place in
        // the order.
        let is_foreign = self.peer != Peer::Pinwise;
        let mut awaits = false;
        if let Work::Op(op) = work
            && !matches!(op, Op::Write(_) | Op::Send)
        {
            match op {
                Op::Read(_) => awaits = true,
                Op::FetchAdd(..) | Op::CompareSwap(..) if len == 8 => awaits = true,
                Op::FetchAdd(..) | Op::CompareSwap(..) => {
                    work = Work::Impossible(
                        Status::LocalLength,
                        "an atomic needs 8 bytes for its result",
                    );
                }
                // RFC 7306 has no negotiation, so an empty Read follows, to see the peer survive.
                Op::WriteImmediate(..) => awaits = is_foreign,
                Op::SendImmediate(_) if is_foreign => {
                    let why = "a send with immediate data is an extension of iWARP that only \
                               pinwise has, and the peer is not pinwise";
                    work = Work::Impossible(Status::RemoteUnsupported, why);
                }
                _ => {}
            }
        }
        if awaits && self.settings.ord == 0 {
            let why = "the peer accepted the connection with a responder depth of 0, so it serves \
                       no reads or atomics, and cannot confirm immediate data";
            work = Work::Impossible(Status::RemoteUnsupported, why);
        }
        if len > MAX_MESSAGE.into() {
            work = match len {
                UNREADABLE => {
                    Work::Impossible(Status::LocalProtection, "its mapped file was truncated")
                }
                _ => Work::Impossible(Status::LocalLength, "a message may have at most 2 GiB"),
            };
        }
        let len = len as u32;
        self.outbound
            .push(queues, Request { id, work, payload, len, flags, awaits, internal: false });
    }

    /// Starts or stops the clock of work that waits on the peer.
    #[inline]
    fn watch_peer(&mut self, now: Instant) {
        if self.blocked || self.outbound.awaited() > 0 {
            self.waiting_since.get_or_insert(now);
        } else {
            self.waiting_since = None;
        }
    }

    fn silence_deadline(&self) -> Option<Instant> {
        Some(self.waiting_since? + self.settings.progress_timeout?)
            .filter(|_| self.is_established())
    }

    /// A peer that has gone cannot be left waiting for ever, whatever the RNR setting.
    fn stall_deadline(&self) -> Option<Instant> {
        let (since, _) = self.inbound.stalled?;
        let retries = self.settings.rnr_timeout.map(|timeout| since + timeout);
        let gone = self.hung_up.map(|at| at.max(since) + self.settings.peer_timeout / 2);
        earliest(retries, gone)
    }

    /// When [`expire`](Self::expire) next has something to do.
    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        // This follows every turn, and most leave nothing to time.
        let is_quiet = matches!(self.opening, Opening::Over)
            && self.is_established()
            && self.waiting_since.is_none()
            && self.lease.is_none()
            && self.inbound.message_timer.is_none()
            && !self.is_stalled();
        if is_quiet { None } else { self.earliest_timer() }
    }

    fn earliest_timer(&self) -> Option<Instant> {
        let opening = match self.opening {
            Opening::Nudging { at, .. } => Some(at),
            Opening::Holding { until } => until,
            Opening::Over => None,
        };
        let setup = (!self.is_established()).then_some(self.settings.deadline);
        let peer = earliest(self.silence_deadline(), self.message_deadline());
        let own = earliest(self.stall_deadline(), self.lease.as_ref().map(|lease| lease.until));
        earliest(earliest(opening, setup), earliest(peer, own))
    }

    /// Runs the timers that are due.
    pub(crate) fn expire(&mut self, cx: &mut Context<'_>) -> Result<(), Box<Failure>> {
        let due = |deadline: Option<Instant>| deadline.is_some_and(|at| at <= cx.now);
        if !self.is_established() && self.settings.deadline <= cx.now {
            return Err(Failure::new(self.settings.timeout_error("the peer's first frame")));
        }
        if let Some((_, header)) = self.inbound.stalled.filter(|_| due(self.stall_deadline())) {
            return Err(Failure::refuse(Fault::NO_BUFFER, Some(header)));
        }
        if due(self.silence_deadline()) {
            return Err(self.silence());
        }
        if due(self.message_deadline()) {
            return Err(self.stopped_in_mid_message());
        }
        if let Some(lease) = self.lease.take_if(|lease| lease.until <= cx.now) {
            self.lease = lease.renew(&self.socket, cx.now);
        }
        match self.opening {
            Opening::Nudging { at, sent } if at <= cx.now => {
                self.post_empty(cx.queues, Op::Write, 0);
                let at = cx.now + FIRST_NUDGE * (2 << sent);
                let sent = sent + 1;
                self.opening =
                    if sent < NUDGES { Opening::Nudging { at, sent } } else { Opening::Over };
            }
            // The initiator has sent nothing in all this time, so it is waiting for us.
            Opening::Holding { until } if due(until) => self.opening = Opening::Over,
            _ => {}
        }
        Ok(())
    }
}

#[inline]
pub(crate) fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        _ => a.or(b),
    }
}
