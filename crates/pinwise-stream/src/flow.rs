//! The rules of flow control, with no I/O and no clock: who may send what, and when to tell the peer.
//!
//! There are three counts in each direction. *Credits* say that a receive is posted. They come back as
//! soon as a message is handled, whether or not anybody reads, so one direction never holds up the other.
//! The *window* bounds the bytes that have come in Sends and are unread. *Offers* are bounded in number,
//! and their bytes wait at the sender.

use std::num::Wrapping;

use pinwise::{Error, Result};

use crate::wire::{Body, CREDITS, Flags, Header, OFFERS, Parsed, WINDOW};

type Count = Wrapping<u32>;

/// One total of each kind, for one direction.
#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    messages: Count,
    bytes: Count,
    offers: Count,
}

/// What a receiver tells its sender: how far messages and bytes may go, and the offers that it has
/// fetched.
const AT_FIRST: Counts =
    Counts { messages: Wrapping(CREDITS), bytes: Wrapping(WINDOW as u32), offers: Wrapping(0) };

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
        }
    }

    /// Checks a message against what the peer was allowed, and returns how many more of this end's
    /// offers it has fetched. The runtime has checked its credit.
    pub(crate) fn handle_message(&mut self, message: &Parsed<'_>) -> Result<u32> {
        let header = &message.header;
        let now = Counts {
            messages: Wrapping(header.message_limit.get()),
            bytes: Wrapping(header.byte_limit.get()),
            offers: Wrapping(header.fetched.get()),
        };
        let is_behind = |now: Count, before: Count| ((now - before).0 as i32) < 0;
        if is_behind(now.messages, self.heard.messages) || is_behind(now.bytes, self.heard.bytes) {
            return Err(Error::protocol("the peer took back credits that it had granted"));
        }
        let fetched = now.offers - self.heard.offers;
        if fetched > self.sent.offers - self.heard.offers {
            return Err(Error::protocol("the peer claims to have fetched more than was offered"));
        }
        match message.body {
            Body::Bytes([]) => {}
            _ if self.peer_has_ended => {
                return Err(Error::protocol("the peer wrote after the end of its stream"));
            }
            Body::Bytes(bytes)
                if bytes.len() > (self.told.bytes - self.received.bytes).0 as usize =>
            {
                return Err(Error::protocol("the peer sent more bytes than its window allows"));
            }
            Body::Offer(_) if (self.received.offers - self.told.offers).0 == OFFERS => {
                return Err(Error::protocol(format!("the peer made over {OFFERS} offers at once")));
            }
            Body::Bytes(bytes) => self.received.bytes += bytes.len() as u32,
            Body::Offer(_) => self.received.offers += 1,
        }
        self.received.messages += 1;
        self.peer_has_ended |= message.flags.contains(Flags::END);
        self.heard = now;
        Ok(fetched.0)
    }

    /// Receives are posted for this many more of the peer's messages.
    pub(crate) fn handle_grant(&mut self, unspent: u32) {
        self.to_tell.messages = self.received.messages + Wrapping(unspent);
    }

    /// Of the bytes that came in Sends, this many are still unread.
    pub(crate) fn handle_unread(&mut self, unread: usize) {
        self.to_tell.bytes = self.received.bytes + Wrapping((WINDOW - unread) as u32);
    }

    /// One more of the peer's offers has been fetched whole.
    pub(crate) fn handle_fetched(&mut self) {
        self.to_tell.offers += 1;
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

    pub(crate) fn may_offer(&self) -> bool {
        (self.sent.offers - self.heard.offers).0 < OFFERS
    }

    /// Whether the peer needs a message even if there is nothing to put in it: half of its credits or
    /// its window could be renewed, or it can free a buffer.
    pub(crate) fn owes_update(&self) -> bool {
        let left = (self.told.messages - self.received.messages).0;
        let possible = (self.to_tell.messages - self.received.messages).0;
        self.can_grant() && left <= possible / 2
            || (self.to_tell.bytes - self.told.bytes).0 as usize >= WINDOW / 2
            || self.to_tell.offers != self.told.offers
    }

    /// Spends a credit on a message with this many `bytes` of the stream in it, and returns its header.
    pub(crate) fn send(&mut self, flags: Flags, bytes: usize) -> Header {
        self.sent.messages += 1;
        self.sent.bytes += bytes as u32;
        self.sent.offers += u32::from(flags.contains(Flags::OFFER));
        self.told = self.to_tell;
        Header {
            flags: flags.bits().into(),
            message_limit: self.told.messages.0.into(),
            byte_limit: self.told.bytes.0.into(),
            fetched: self.told.offers.0.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use fastrand::Rng;
    use pinwise::Remote;
    use zerocopy::IntoBytes;

    use super::*;
    use crate::wire::{PAYLOAD, parse};

    /// An end with something to write, a reader that may be stalled, and its messages on their way.
    struct End {
        flow: Flow,
        bytes_to_write: usize,
        offers_to_make: u32,
        reads: bool,
        unread: usize,
        unfetched: u32,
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
                offers: counts.offers + start,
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
                offers_to_make: rng.u32(..40),
                reads: rng.u8(..4) > 0,
                unread: 0,
                unfetched: 0,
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
                3 if self.reads && self.unfetched > 0 => {
                    self.unfetched -= 1;
                    self.flow.handle_fetched();
                    true
                }
                _ => false,
            }
        }

        fn receive(&mut self, peer: &mut Self) -> bool {
            let Some(message) = peer.in_transit.pop_front() else { return false };
            self.receives = self.receives.checked_sub(1).expect("a Send found no receive");
            let message = parse(&message).unwrap();
            self.flow.handle_message(&message).unwrap();
            match message.body {
                Body::Bytes(bytes) => self.unread += bytes.len(),
                Body::Offer(_) => self.unfetched += 1,
            }
            assert!(self.unread <= WINDOW && self.unfetched <= OFFERS);
            true
        }

        fn send(&mut self, rng: &mut Rng) -> bool {
            let wanted = if rng.u8(..8) == 0 { rng.u32(CREDITS..12) } else { CREDITS };
            self.receives = self.receives.max(wanted);
            self.flow.handle_grant(self.receives);
            self.flow.handle_unread(self.unread);
            if !self.flow.may_send() {
                return false;
            }
            let len = self.bytes_to_write.min(self.flow.window()).min(rng.usize(1..=PAYLOAD));
            let message = if len > 0 {
                self.bytes_to_write -= len;
                [self.flow.send(Flags::empty(), len).as_bytes(), &vec![0; len]].concat()
            } else if self.offers_to_make > 0 && self.flow.may_offer() {
                self.offers_to_make -= 1;
                let remote = Remote::new(0, 1, 1).to_bytes();
                [self.flow.send(Flags::OFFER, 0).as_bytes(), &remote].concat()
            } else if self.flow.owes_update() {
                self.flow.send(Flags::empty(), 0).as_bytes().to_vec()
            } else {
                return false;
            };
            self.in_transit.push_back(message);
            true
        }

        fn has_written_all(&self) -> bool {
            let flow = &self.flow;
            (self.bytes_to_write, self.offers_to_make) == (0, 0)
                && flow.sent.offers == flow.heard.offers
        }
    }

    #[test]
    fn all_that_is_read_gets_through_in_any_order_and_then_both_ends_fall_silent() {
        for seed in 0..1000 {
            let rng = &mut Rng::with_seed(seed);
            let mut a = End::new(rng);
            let mut b = End::new(rng);
            let mut actions: Vec<u8> = (0..8).collect();
            let is_silent = (0..20_000).any(|_| {
                rng.shuffle(&mut actions);
                !actions.iter().any(|&action| match action {
                    ..4 => a.step(&mut b, action, rng),
                    _ => b.step(&mut a, action - 4, rng),
                })
            });
            assert!(is_silent, "seed {seed}: updates call for updates without end");
            assert!(!b.reads || a.has_written_all(), "seed {seed}: {:?}", a.flow);
            assert!(!a.reads || b.has_written_all(), "seed {seed}: {:?}", b.flow);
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
                let mut message = peer.send(flags, 0).as_bytes().to_vec();
                let len = if flags.is_empty() { rng.usize(..PAYLOAD) } else { Remote::BYTES };
                message.resize(message.len() + len, 1);
                if rng.u8(..16) == 0 {
                    message[rng.usize(..size_of::<Header>())] = rng.u8(..);
                    message.truncate(rng.usize(..2 * message.len()));
                }
                let Ok(fetched) = parse(&message).and_then(|it| flow.handle_message(&it)) else {
                    break;
                };
                assert_eq!(fetched, 0);
                assert!(
                    flow.received.bytes.0 as usize <= WINDOW && flow.received.offers.0 <= OFFERS
                );
            }
        }
    }
}
