//! A path's messages, from their sending to their acknowledgement.
//!
//! It cuts them into fragments, chooses which ask for an acknowledgement, and starts over on a new
//! connection. It has no clock and does no I/O.

use std::{collections::VecDeque, mem, time::Instant};

use pinwise::{Charge, Error, Frozen, Owner, Remote, Result};

use super::{
    Frame, PortId, cost, offers,
    records::{self, OUTGOING_BYTES, RESTING_OUTGOING},
};
use crate::{
    Cookie,
    rdma::{Operation, Work},
    wire::{ACK_REQUIRED, Header, Offering, PING_PORT, RESERVED_PORT, RETRANSMITTED},
};

/// A stream of messages asks for an acknowledgement whenever they have cost this much.
const ACK_EVERY: usize = 128 << 10;

/// Who waits for a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sender {
    Socket(PortId),
    /// Nobody. It is given up if its path is down after this time.
    Until(Instant),
    /// Nobody, but its fragments have begun and must be finished.
    Cancelled,
}

pub(super) struct Outgoing {
    pub(super) sequence: u64,
    pub(super) source: u16,
    pub(super) destination: u16,
    pub(super) payload: Option<Frozen>,
    pub(super) cookie: Option<Cookie>,
    pub(super) rdma: Option<Box<Operation>>,
    pub(super) sender: Sender,
    /// What it counts for in the buffers.
    pub(super) charged: usize,
    /// Some of it has been on a connection, so the peer may have it.
    tried: bool,
    /// It waits for its destination's congestion to end, and counts in no send buffer meanwhile.
    pub(super) is_held: bool,
}

impl Outgoing {
    pub(super) fn new(sender: Sender, source: u16, destination: u16) -> Self {
        Self {
            sequence: 0,
            source,
            destination,
            payload: None,
            cookie: None,
            rdma: None,
            sender,
            charged: 0,
            tried: false,
            is_held: false,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.payload.as_ref().map_or(0, |payload| payload.len())
    }

    pub(super) fn is_tried(&self) -> bool {
        self.tried
    }

    pub(super) fn fail(&mut self, cause: &Error) {
        if let Some(rdma) = &mut self.rdma {
            rdma.end(Err(cause.clone()));
        }
    }
}

/// How far the message that is being sent has come.
struct Cursor {
    offset: usize,
    flags: u8,
    /// A read was posted for it, which its next fragment must not overtake.
    fence: bool,
    loan: Loan,
}

/// Whether the message that is being sent is lent, so that its rest can be offered.
#[derive(Clone, Copy)]
enum Loan {
    Unasked,
    Refused,
    Made(Remote),
}

pub(super) struct Outbox {
    /// By sequence number. The first `sent` are wholly on the present connection.
    pub(super) queue: VecDeque<Outgoing>,
    sent: usize,
    /// The cost of those.
    in_flight: usize,
    /// Messages that are held back for congested ports, in the order of their old numbers. Sockets are
    /// blocked from those ports meanwhile, so no later message to one of them is in the queue.
    pub(super) held: Vec<Outgoing>,
    cursor: Option<Cursor>,
    pub(super) next_sequence: u64,
    /// The cost of what was sent since the last request for an acknowledgement.
    unasked: usize,
    /// The latest such request on the present connection, until it is met.
    asked: Option<u64>,
    /// The message that the peer is fetching. No other starts until that is acknowledged.
    offered: Option<u64>,
    /// The messages from port 0.
    pub(super) replies: usize,
    growth: Charge,
}

impl Outbox {
    pub(super) fn new(next_sequence: u64, owner: &Owner) -> Self {
        Self {
            queue: VecDeque::new(),
            sent: 0,
            in_flight: 0,
            held: Vec::new(),
            cursor: None,
            next_sequence,
            unasked: 0,
            asked: None,
            offered: None,
            replies: 0,
            growth: Charge::empty(owner),
        }
    }

    pub(super) fn messages(&self) -> impl Iterator<Item = &Outgoing> {
        self.queue.iter().chain(&self.held)
    }

    pub(super) fn messages_mut(&mut self) -> impl Iterator<Item = &mut Outgoing> {
        self.queue.iter_mut().chain(&mut self.held)
    }

    /// How many messages there are, beside those from port 0.
    pub(super) fn owed(&self) -> usize {
        self.queue.len() + self.held.len() - self.replies
    }

    /// Makes room for one more message, and for the return of those that are held back.
    pub(super) fn reserve(&mut self) -> Result<()> {
        let len = self.queue.len() + self.held.len() + 1;
        records::reserve(&mut self.queue, &mut self.growth, len, RESTING_OUTGOING, OUTGOING_BYTES)
    }

    pub(super) fn push(&mut self, mut message: Outgoing) {
        message.sequence = self.next_sequence;
        self.next_sequence += 1;
        self.replies += usize::from(message.source == PING_PORT);
        self.queue.push_back(message);
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.sent < self.queue.len()
    }

    pub(super) fn is_within_message(&self) -> bool {
        self.cursor.is_some() || self.offered.is_some()
    }

    pub(super) fn note_loan(&mut self, whole: Option<Remote>) {
        if let Some(cursor) = &mut self.cursor {
            cursor.loan = whole.map_or(Loan::Refused, Loan::Made);
        }
    }

    pub(super) fn is_lending(&self) -> bool {
        self.offered.is_some() || matches!(self.cursor, Some(Cursor { loan: Loan::Made(_), .. }))
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.asked.is_some()
    }

    /// The next thing to post, and whether it starts a retransmission. `ask` demands an acknowledgement.
    /// No message starts while `window` is on its way: what has left cannot be held back.
    pub(super) fn next_frame(
        &mut self,
        ask: bool,
        window: usize,
        fragment: usize,
        least_offer: Option<usize>,
    ) -> Option<(Frame, bool)> {
        if self.in_flight >= window && self.cursor.is_none() || self.offered.is_some() {
            return None;
        }
        let is_last = self.sent + 1 == self.queue.len();
        let is_alone = self.queue.len() == 1;
        let message = self.queue.get_mut(self.sent)?;
        let len = message.len();
        let again = self.cursor.is_none() && message.tried;
        let cursor = self.cursor.get_or_insert_with(|| {
            self.unasked += cost(len);
            let mut flags = if again { RETRANSMITTED } else { 0 };
            // The last in the queue asks, as nothing follows that would. Others ask by the time a
            // window has gone, since no message starts beyond that.
            if ask || is_last || self.unasked >= ACK_EVERY.min(window) {
                self.unasked = 0;
                self.asked = Some(message.sequence);
                flags |= ACK_REQUIRED;
            }
            message.tried = true;
            Cursor { offset: 0, flags, fence: false, loan: Loan::Unasked }
        });
        if let Some(work) = message.rdma.as_mut().and_then(|rdma| rdma.start()) {
            cursor.fence = matches!(work, Work { write: false, .. });
            return Some((Frame::Rdma(work), false));
        }
        // An offer stops the queue for a round trip, so only a message that is alone there makes one.
        // The peer must acknowledge it at once, and a header has no room for a second extension.
        let head = least_offer.filter(|&least| len >= least).map(|_| offers::head(len));
        if let (Loan::Unasked, Some(payload)) = (cursor.loan, &message.payload)
            && head == Some(cursor.offset)
            && is_alone
            && cursor.flags & ACK_REQUIRED != 0
            && message.cookie.is_none()
            && message.rdma.is_none()
        {
            cursor.loan = Loan::Refused;
            return Some((Frame::Lend(payload.clone()), false));
        }
        let mut header = Header {
            sequence: message.sequence,
            len: len as u32,
            source: message.source,
            destination: message.destination,
            flags: cursor.flags,
            used_key: message.rdma.as_ref().map(|rdma| rdma.cookie.key()),
            cookie: message.cookie,
            ..Header::default()
        };
        let stop = head.filter(|&head| cursor.offset < head).unwrap_or(len);
        let range = cursor.offset..stop.min(cursor.offset + fragment);
        let fenced = mem::take(&mut cursor.fence);
        let payload = if let Loan::Made(whole) = cursor.loan {
            let address = whole.address() + cursor.offset as u64;
            header.offering = Offering::Rest { address, key: whole.key() };
            self.offered = Some(message.sequence);
            cursor.offset = len;
            None
        } else {
            cursor.offset = range.end;
            message.payload.as_ref().and_then(|payload| payload.slice(range).ok())
        };
        let solicited = cursor.offset == len;
        if solicited {
            self.cursor = None;
            self.sent += 1;
            self.in_flight += cost(len);
        }
        let ends_burst = solicited && is_last;
        Some((Frame::Send { header, payload, solicited, fenced, ends_burst }, again))
    }

    /// Takes the oldest message if `ack` covers it. A number that was never used covers nothing.
    pub(super) fn pop_acknowledged(&mut self, ack: u64) -> Option<Outgoing> {
        if ack >= self.next_sequence {
            return None;
        }
        // A message that was offered may have been cancelled since, and be in the queue no longer.
        self.offered.take_if(|offered| *offered <= ack);
        if self.sent == 0 {
            return None;
        }
        let message = self.queue.pop_front_if(|oldest| oldest.sequence <= ack)?;
        self.asked.take_if(|asked| *asked <= ack);
        self.sent -= 1;
        self.in_flight -= cost(message.len());
        self.replies -= usize::from(message.source == PING_PORT);
        Some(message)
    }

    /// Starts over, for a new connection.
    pub(super) fn rewind(&mut self) {
        self.sent = 0;
        self.in_flight = 0;
        self.cursor = None;
        self.unasked = 0;
        self.asked = None;
        self.offered = None;
    }

    /// Takes out the messages that `picks` names, showing each to `end`.
    pub(super) fn remove(
        &mut self,
        picks: impl Fn(&Outgoing) -> bool,
        mut end: impl FnMut(&mut Outgoing),
    ) {
        self.dequeue(&picks, &mut end);
        for mut it in self.held.extract_if(.., |message| picks(message)) {
            end(&mut it);
        }
    }

    /// Takes the messages to `congested` ports out of the queue, showing each to `note`. The first
    /// `grace` bytes of them stay, and as many more as it takes for the rest to fit in `room`.
    pub(super) fn hold_back(
        &mut self,
        congested: impl Fn(u16) -> bool,
        grace: usize,
        room: usize,
        mut note: impl FnMut(&mut Outgoing),
    ) {
        let is_stuck = |it: &Outgoing| it.source != PING_PORT && congested(it.destination);
        let backlog: usize = self.queue.iter().filter(|it| is_stuck(it)).map(|it| it.charged).sum();
        let stays = grace.max(backlog.saturating_sub(room));
        let mut passed = 0;
        let mut held = mem::take(&mut self.held);
        self.dequeue(
            |message| {
                let is_beyond = passed >= stays;
                passed += if is_stuck(message) { message.charged } else { 0 };
                // One that the peer may have must keep its number.
                is_beyond && is_stuck(message) && !message.tried
            },
            |message| {
                note(message);
                held.push(mem::replace(
                    message,
                    Outgoing::new(Sender::Cancelled, RESERVED_PORT, 0),
                ));
            },
        );
        // `resume` numbers them anew in this order, which must be that of their sending.
        held.sort_by_key(|message| message.sequence);
        self.held = held;
    }

    /// Queues again, under new numbers, what was held for ports that are not `congested`.
    pub(super) fn resume(
        &mut self,
        congested: impl Fn(u16) -> bool,
        mut note: impl FnMut(&mut Outgoing),
    ) {
        for mut message in mem::take(&mut self.held) {
            if congested(message.destination) {
                self.held.push(message);
            } else {
                note(&mut message);
                self.push(message);
            }
        }
    }

    fn dequeue(
        &mut self,
        mut picks: impl FnMut(&Outgoing) -> bool,
        mut end: impl FnMut(&mut Outgoing),
    ) {
        let sent = self.sent;
        let mut index = 0;
        let mut lost_request = false;
        self.queue.retain_mut(|message| {
            let place = index;
            index += 1;
            if !picks(message) {
                return true;
            }
            self.in_flight -= if place < sent { cost(message.len()) } else { 0 };
            end(message);
            // A message that is half sent stays, as the peer expects the rest of its fragments.
            if place == sent && self.cursor.is_some() {
                message.sender = Sender::Cancelled;
                return true;
            }
            self.sent -= usize::from(place < sent);
            self.replies -= usize::from(message.source == PING_PORT);
            lost_request |= place >= sent;
            false
        });
        self.asked.take_if(|asked| self.queue.front().is_none_or(|next| next.sequence > *asked));
        // What was sent counted on the last of the queue to ask for its acknowledgement. If that has
        // gone, an empty message to the reserved port asks in its place.
        let begun = self.sent + usize::from(self.cursor.is_some());
        if lost_request && begun > 0 && begun == self.queue.len() {
            self.push(Outgoing::new(Sender::Cancelled, PING_PORT, RESERVED_PORT));
        }
    }

    /// Whether it is empty but still has the room of a burst.
    pub(super) fn has_spare_capacity(&self) -> bool {
        self.queue.is_empty() && self.held.is_empty() && self.queue.capacity() > RESTING_OUTGOING
    }

    pub(super) fn shrink(&mut self) {
        if self.has_spare_capacity() {
            self.held = Vec::new();
            records::shrink(&mut self.queue, &mut self.growth, RESTING_OUTGOING);
        }
    }
}
