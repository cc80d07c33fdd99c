//! The rules of flow control, with no I/O and no clock: who may send what, and when to tell the peer.
//!
//! There are three counts in each direction. *Credits* say that a receive is posted. They come back as
//! soon as a message is handled, whether or not anybody reads, so one direction never holds up the other.
//! The *window* bounds the bytes that have come in Sends and are unread. *Slots* take the large writes:
//! a writer says how many it wants, and its peer lends them as its memory and its reader allow.

use std::{collections::VecDeque, num::Wrapping};

use pinwise::{Error, Remote, Result};

use crate::wire::{Body, CREDITS, Flags, Header, Parsed, SLOTS, WINDOW};

type Count = Wrapping<u32>;

/// One total of each kind, for one direction.
#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    messages: Count,
    bytes: Count,
    slots: Count,
}

/// What a receiver tells its sender: how far messages and bytes may go, and the slots that it has
/// revoked.
const AT_FIRST: Counts =
    Counts { messages: Wrapping(CREDITS), bytes: Wrapping(WINDOW as u32), slots: Wrapping(0) };

/// The slots that a writer asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Wanted {
    pub(crate) slots: u32,
    pub(crate) len: u32,
    /// It has run out since its last Write, and needs one more however many are unread.
    pub(crate) is_waiting: bool,
}

/// What a message from the peer does to the slots that it was lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Used {
    /// It is done with this many of the oldest.
    pub(crate) slots: usize,
    /// The bytes in the first of them.
    pub(crate) written: usize,
}

#[derive(Debug)]
pub(crate) struct Flow {
    sent: Counts,
    /// What the peer last told this end.
    heard: Counts,
    received: Counts,
    /// What this end last told the peer.
    told: Counts,
    /// What it could tell the peer now.
    to_tell: Counts,
    peer_has_ended: bool,

    /// The peer's slots that this end may write, oldest first.
    slots: VecDeque<Remote>,
    wanted: Wanted,
    told_wanted: Wanted,
    /// What the peer's count of revoked slots must reach for all written bytes to be safe.
    unconfirmed: Option<Count>,
    /// The peer has been asked to tell when it does.
    has_asked_to_flush: bool,

    /// The lengths of the slots that the peer has been told of and has not used, oldest first.
    lent: VecDeque<usize>,
    /// Those that it has written, and whose revocations have not completed. Empty ones must not hold up
    /// the count: a reader that has read all and drops the stream has only one message left to say so.
    revoking: usize,
    peer_wants: Wanted,
    peer_is_flushing: bool,
}

fn is_behind(count: Count, other: Count) -> bool {
    ((count - other).0 as i32) < 0
}

impl Flow {
    pub(crate) fn new() -> Self {
        Self {
            sent: Counts::default(),
            heard: AT_FIRST,
            received: Counts::default(),
            told: AT_FIRST,
            to_tell: AT_FIRST,
            peer_has_ended: false,
            slots: VecDeque::new(),
            wanted: Wanted::default(),
            told_wanted: Wanted::default(),
            unconfirmed: None,
            has_asked_to_flush: false,
            lent: VecDeque::new(),
            revoking: 0,
            peer_wants: Wanted::default(),
            peer_is_flushing: false,
        }
    }

    /// Checks a message against what the peer was allowed. The runtime has checked its credit.
    pub(crate) fn handle_message(&mut self, message: &Parsed<'_>) -> Result<Used> {
        let header = &message.header;
        let now = Counts {
            messages: Wrapping(header.message_limit.get()),
            bytes: Wrapping(header.byte_limit.get()),
            slots: Wrapping(header.revoked.get()),
        };
        if is_behind(now.messages, self.heard.messages) || is_behind(now.bytes, self.heard.bytes) {
            return Err(Error::protocol("the peer took back credits that it had granted"));
        }
        if now.slots - self.heard.slots > self.sent.slots - self.heard.slots {
            return Err(Error::protocol("the peer claims to have revoked more than was used"));
        }
        let used = self.check_used(header)?;
        let has_bytes = used.written > 0 || matches!(message.body, Body::Bytes([_, ..]));
        if has_bytes && self.peer_has_ended {
            return Err(Error::protocol("the peer wrote after the end of its stream"));
        }
        if header.wanted_slots.get() > SLOTS {
            return Err(Error::protocol(format!("the peer asked for over {SLOTS} slots")));
        }
        match message.body {
            Body::Bytes(bytes)
                if bytes.len() > (self.told.bytes - self.received.bytes).0 as usize =>
            {
                return Err(Error::protocol("the peer sent more bytes than its window allows"));
            }
            Body::Slots(slots) if self.slots.len() + slots.len() > SLOTS as usize => {
                return Err(Error::protocol(format!("the peer lent over {SLOTS} slots at once")));
            }
            Body::Bytes(bytes) => self.received.bytes += bytes.len() as u32,
            Body::Slots(slots) => self.slots.extend(slots.iter()),
        }
        self.received.messages += 1;
        self.received.slots += used.slots as u32;
        self.lent.drain(..used.slots);
        self.revoking += usize::from(used.written > 0);
        self.peer_wants = Wanted {
            slots: header.wanted_slots.get(),
            len: header.wanted_len.get(),
            is_waiting: message.flags.contains(Flags::WAITING),
        };
        self.peer_has_ended |= message.flags.contains(Flags::END);
        self.peer_is_flushing |= message.flags.contains(Flags::FLUSH);
        self.heard = now;
        self.unconfirmed.take_if(|awaited| !is_behind(now.slots, *awaited));
        Ok(used)
    }

    fn check_used(&self, header: &Header) -> Result<Used> {
        let slots = (Wrapping(header.used.get()) - self.received.slots).0 as usize;
        if slots > self.lent.len() {
            return Err(Error::protocol("the peer claims to have used more slots than were lent"));
        }
        let written = header.written.get() as usize;
        let room = if slots > 0 { self.lent[0] } else { 0 };
        if written > room {
            return Err(Error::protocol(
                "the peer claims to have written more than its slot holds",
            ));
        }
        Ok(Used { slots, written })
    }

    /// Receives are posted for this many more of the peer's messages.
    pub(crate) fn handle_grant(&mut self, unspent: u32) {
        self.to_tell.messages = self.received.messages + Wrapping(unspent);
    }

    /// Of the bytes that came in Sends, this many are still unread.
    pub(crate) fn handle_unread(&mut self, unread: usize) {
        self.to_tell.bytes = self.received.bytes + Wrapping((WINDOW - unread) as u32);
    }

    /// The revocation of a slot that the peer has written has completed.
    pub(crate) fn handle_revoked(&mut self) {
        self.revoking -= 1;
        // A window's and an MR's may complete out of their order.
        if self.revoking == 0 {
            self.to_tell.slots = self.received.slots;
        }
    }

    /// A buffer with this capacity is the next to leave. Each time that one finds no slot, the writer
    /// asks for twice as many. So it comes to have what its path needs, and one if that will do.
    pub(crate) fn handle_buffer(&mut self, capacity: usize) {
        self.wanted.len = self.wanted.len.max(capacity as u32);
        if self.wanted.slots == 0 || self.slots.is_empty() && !self.wanted.is_waiting {
            self.wanted.slots = (2 * self.wanted.slots).clamp(1, SLOTS);
            self.wanted.is_waiting = true;
        }
    }

    /// No large write is expected, so the next message gives all slots back.
    pub(crate) fn handle_idle(&mut self) {
        self.wanted = Wanted::default();
    }

    fn credits(&self) -> u32 {
        (self.heard.messages - self.sent.messages).0
    }

    fn can_grant(&self) -> bool {
        self.to_tell.messages != self.told.messages
    }

    /// The last credit goes only to a message that grants some. Else both ends could be left with none.
    pub(crate) fn may_send(&self) -> bool {
        self.credits() > u32::from(!self.can_grant())
    }

    /// Whether the next message takes the last credit that is sure to be usable.
    pub(crate) fn is_nearly_starved(&self) -> bool {
        self.credits() <= 2
    }

    /// The bytes that may go in Sends now.
    pub(crate) fn window(&self) -> usize {
        (self.heard.bytes - self.sent.bytes).0 as usize
    }

    /// Where the next large write goes.
    pub(crate) fn slot(&self) -> Option<Remote> {
        self.slots.front().copied()
    }

    pub(crate) fn peer_wants(&self) -> Wanted {
        self.peer_wants
    }

    /// Whether the peer has said that it has all that was written to its slots.
    pub(crate) fn is_confirmed(&self) -> bool {
        self.unconfirmed.is_none()
    }

    /// Whether a flush would wait for ever without a message that has [`Flags::FLUSH`].
    pub(crate) fn must_ask_to_flush(&self) -> bool {
        !self.is_confirmed() && !self.has_asked_to_flush
    }

    /// Whether the peer needs a message even if there is nothing to put in it: half of its credits or
    /// its window could be renewed, its flush can end, or it should lend more or can free its slots.
    pub(crate) fn owes_update(&self) -> bool {
        let left = (self.told.messages - self.received.messages).0;
        let possible = (self.to_tell.messages - self.received.messages).0;
        self.can_grant() && left <= possible / 2
            || (self.to_tell.bytes - self.told.bytes).0 as usize >= WINDOW / 2
            || self.peer_is_flushing && self.to_tell.slots != self.told.slots
            || self.wanted != self.told_wanted
            || self.wanted.slots == 0 && !self.slots.is_empty()
    }

    /// The next message lends a slot of `len` bytes.
    pub(crate) fn lend(&mut self, len: usize) {
        self.lent.push_back(len);
    }

    /// Spends a credit on a message, and returns its header. It has this many `bytes` of the stream in
    /// it, and follows a Write of so many to the [next slot](Self::slot).
    pub(crate) fn send(&mut self, mut flags: Flags, bytes: usize, written: usize) -> Header {
        self.sent.messages += 1;
        self.sent.bytes += bytes as u32;
        if written > 0 {
            self.slots.pop_front();
            self.sent.slots += 1;
            self.wanted.is_waiting = false;
            self.unconfirmed = Some(self.sent.slots);
            self.has_asked_to_flush = false;
        }
        if self.wanted.slots == 0 {
            self.sent.slots += self.slots.len() as u32;
            self.slots.clear();
        }
        self.has_asked_to_flush |= flags.contains(Flags::FLUSH);
        self.peer_is_flushing &= self.revoking > 0;
        self.told = self.to_tell;
        self.told_wanted = self.wanted;
        flags.set(Flags::WAITING, self.wanted.is_waiting);
        Header {
            flags: flags.bits().into(),
            message_limit: self.told.messages.0.into(),
            byte_limit: self.told.bytes.0.into(),
            revoked: self.told.slots.0.into(),
            used: self.sent.slots.0.into(),
            written: (written as u32).into(),
            wanted_slots: self.wanted.slots.into(),
            wanted_len: self.wanted.len.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use zerocopy::IntoBytes;

    use super::*;
    use crate::wire::{PAYLOAD, parse};

    /// An end with something to write, a reader that may be stalled, and its messages on their way.
    struct End {
        flow: Flow,
        bytes_to_write: usize,
        buffers_to_write: u32,
        reads: bool,
        unread: usize,
        /// Slots with bytes that are not read yet.
        unread_slots: usize,
        receives: u32,
        in_transit: VecDeque<Vec<u8>>,
    }

    impl End {
        fn new(rng: &mut Rng) -> Self {
            // Every count wraps early in the run.
            let start = Wrapping(u32::MAX - 5);
            let shift = |counts: Counts| Counts {
                messages: counts.messages + start,
                bytes: counts.bytes + start,
                slots: counts.slots + start,
            };
            let zero = shift(Counts::default());
            let first = shift(AT_FIRST);
            Self {
                flow: Flow {
                    sent: zero,
                    received: zero,
                    heard: first,
                    told: first,
                    to_tell: first,
                    ..Flow::new()
                },
                bytes_to_write: rng.usize(..100_000),
                buffers_to_write: rng.u32(..40),
                reads: rng.u8(..4) > 0,
                unread: 0,
                unread_slots: 0,
                receives: CREDITS,
                in_transit: VecDeque::new(),
            }
        }

        /// Does one of the things that it can do, and says whether there was any.
        fn step(&mut self, peer: &mut Self, action: u8, rng: &mut Rng) -> bool {
            match action {
                0 => self.receive(peer),
                1 => self.send(rng),
                2 if self.reads && self.unread > 0 => {
                    self.unread -= rng.usize(1..=self.unread);
                    true
                }
                3 if self.reads && self.unread_slots > 0 => {
                    self.unread_slots -= 1;
                    true
                }
                4 if self.flow.revoking > 0 => {
                    self.flow.handle_revoked();
                    true
                }
                _ => false,
            }
        }

        fn receive(&mut self, peer: &mut Self) -> bool {
            let Some(message) = peer.in_transit.pop_front() else { return false };
            self.receives = self.receives.checked_sub(1).expect("a Send found no receive");
            let message = parse(&message).unwrap();
            let used = self.flow.handle_message(&message).unwrap();
            self.unread_slots += usize::from(used.written > 0);
            if let Body::Bytes(bytes) = message.body {
                self.unread += bytes.len();
            }
            assert!(self.unread <= WINDOW && self.unread_slots <= SLOTS as usize);
            true
        }

        fn send(&mut self, rng: &mut Rng) -> bool {
            let wanted = if rng.u8(..8) == 0 { rng.u32(CREDITS..12) } else { CREDITS };
            self.receives = self.receives.max(wanted);
            self.flow.handle_grant(self.receives);
            self.flow.handle_unread(self.unread);
            match self.buffers_to_write {
                0 => self.flow.handle_idle(),
                _ => self.flow.handle_buffer(1),
            }
            if !self.flow.may_send() {
                return false;
            }
            let len = self.bytes_to_write.min(self.flow.window()).min(rng.usize(1..=PAYLOAD));
            let flow = &mut self.flow;
            let in_use = flow.lent.len() + self.unread_slots;
            let message = if len > 0 {
                self.bytes_to_write -= len;
                [flow.send(Flags::empty(), len, 0).as_bytes(), &vec![0; len]].concat()
            } else if self.buffers_to_write > 0 && flow.slot().is_some() {
                self.buffers_to_write -= 1;
                flow.send(Flags::empty(), 0, 1).as_bytes().to_vec()
            } else if in_use < flow.peer_wants().slots as usize {
                flow.lend(1);
                [flow.send(Flags::LENDS, 0, 0).as_bytes(), &Remote::new(0, 1, 1).to_bytes()]
                    .concat()
            } else if flow.must_ask_to_flush() {
                flow.send(Flags::FLUSH, 0, 0).as_bytes().to_vec()
            } else if flow.owes_update() {
                flow.send(Flags::empty(), 0, 0).as_bytes().to_vec()
            } else {
                return false;
            };
            self.in_transit.push_back(message);
            true
        }

        fn has_written_all(&self, peer: &Self) -> bool {
            (self.bytes_to_write, self.buffers_to_write) == (0, 0)
                && self.flow.is_confirmed()
                && peer.flow.lent.is_empty()
        }
    }

    #[test]
    fn all_that_is_read_gets_through_in_any_order_and_then_both_ends_fall_silent() {
        for seed in 0..1000 {
            let rng = &mut Rng::with_seed(seed);
            let mut a = End::new(rng);
            let mut b = End::new(rng);
            let mut actions: Vec<u8> = (0..10).collect();
            let is_silent = (0..20_000).any(|_| {
                rng.shuffle(&mut actions);
                !actions.iter().any(|&action| match action {
                    ..5 => a.step(&mut b, action, rng),
                    _ => b.step(&mut a, action - 5, rng),
                })
            });
            assert!(is_silent, "seed {seed}: updates call for updates without end");
            assert!(!b.reads || a.has_written_all(&b), "seed {seed}: {:?}", a.flow);
            assert!(!a.reads || b.has_written_all(&a), "seed {seed}: {:?}", b.flow);
        }
    }

    #[test]
    fn any_bytes_are_refused_or_stay_within_the_limits() {
        let rng = &mut Rng::with_seed(1);
        for _ in 0..2000 {
            let mut flow = Flow::new();
            let mut peer = Flow::new();
            loop {
                let flags = Flags::from_bits_retain(rng.u32(..2));
                flow.lend(1000);
                let written = rng.usize(..=1000);
                let mut message = peer.send(flags, 0, written).as_bytes().to_vec();
                let len = if flags.is_empty() { rng.usize(..PAYLOAD) } else { Remote::BYTES };
                message.resize(message.len() + len, 1);
                if rng.u8(..16) == 0 {
                    message[rng.usize(..size_of::<Header>())] = rng.u8(..);
                    message.truncate(rng.usize(..2 * message.len()));
                }
                let lent = flow.lent.len();
                let Ok(used) = parse(&message).and_then(|it| flow.handle_message(&it)) else {
                    break;
                };
                assert!(used.slots <= lent && used.written <= 1000);
                assert!(flow.received.bytes.0 as usize <= WINDOW);
                assert!(flow.slots.len() <= SLOTS as usize && flow.peer_wants.slots <= SLOTS);
            }
        }
    }

    #[test]
    fn a_reader_that_has_read_all_confirms_it_while_empty_slots_are_being_revoked() {
        let tell = |to: &mut Flow, header: Header, body: &[u8]| {
            to.handle_message(&parse(&[header.as_bytes(), body].concat()).unwrap()).unwrap()
        };
        let mut writer = Flow::new();
        let mut reader = Flow::new();
        writer.handle_buffer(1);
        reader.lend(1);
        reader.lend(1);
        let slots = Remote::new(0, 1, 1).to_bytes().repeat(2);
        tell(&mut writer, reader.send(Flags::LENDS, 0, 0), &slots);
        tell(&mut reader, writer.send(Flags::FLUSH, 0, 1), b"");
        writer.handle_idle();
        let given_back = tell(&mut reader, writer.send(Flags::END, 0, 0), b"");
        assert_eq!(given_back, Used { slots: 1, written: 0 });
        assert!(!writer.is_confirmed());

        reader.handle_revoked();
        tell(&mut writer, reader.send(Flags::DROPPED, 0, 0), b"");
        assert!(writer.is_confirmed());
    }

    #[test]
    fn a_writer_asks_for_more_slots_only_when_it_has_run_out() {
        let mut flow = Flow::new();
        let mut wanted_after_a_write = |has_slot: bool| {
            if !has_slot {
                flow.handle_buffer(1);
                flow.handle_buffer(1);
            }
            flow.slots.push_back(Remote::new(0, 1, 1));
            flow.handle_buffer(1);
            flow.send(Flags::empty(), 0, 1).wanted_slots.get()
        };
        let has_slot = [false, true, true, false, true, false, false, false, false];
        assert_eq!(has_slot.map(&mut wanted_after_a_write), [1, 1, 1, 2, 2, 4, 8, 16, 16]);
    }
}
