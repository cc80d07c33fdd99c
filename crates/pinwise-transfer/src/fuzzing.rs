//! What the target in `fuzz/` runs. The crate's tests run it too, on bytes from a seed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise::{Budget, Error, Result};

#[cfg(fuzzing)]
pub use crate::rules::simulation::schedule;
use crate::{
    Ranges, Ticket,
    rules::{
        Direction,
        initiator::{InitiatorIo, Order, Peer, Post, Timeouts},
        table::Table,
        target::{Ending, Offer, Target, TargetIo},
        walk::Plan,
    },
    wire::{Claim, Hello, Key, LeaseId, NoticeId, Opened, PathId, Refusal, Reply, Request},
};

const BUDGET: usize = 64 << 10;
const SECRET: LeaseId = 1 << 127 | 7;
const SECOND: Duration = Duration::from_secs(1);

/// Whatever decodes is the same after a round trip.
pub fn wire(bytes: &[u8]) {
    let mut out = Vec::new();
    if let Ok(request) = Request::decode(bytes) {
        request.encode(&mut out);
        assert_eq!(Request::decode(&out).unwrap(), request);
    } else if let Ok(reply) = Reply::decode(bytes) {
        reply.encode(&mut out);
        assert_eq!(Reply::decode(&out).unwrap(), reply);
    }
    if let Ok(hello) = Hello::decode(&[b"pwtx", bytes].concat()) {
        assert_eq!(Hello::decode(&hello.encode()).unwrap(), hello);
    }
    let _ = String::from_utf8_lossy(bytes).parse::<Ticket>();
    let sealed = [bytes, &crc_fast::crc32_iscsi(bytes).to_be_bytes()].concat();
    if let Ok(ticket) = Ticket::from_bytes(&sealed) {
        assert_eq!(ticket.to_bytes(), sealed);
        assert_eq!(ticket.to_string().parse::<Ticket>().unwrap(), ticket);
    }
}

/// A device that only records.
#[derive(Default)]
struct Recorder {
    closing: Vec<PathId>,
    dialled: PathId,
    keys: usize,
    ended: usize,
    /// The tag of the latest request.
    tag: u8,
}

impl TargetIo for Recorder {
    type Lease = ();
    type Key = ();

    fn send(&mut self, _: PathId, reply: &Reply) {
        let mut out = Vec::new();
        reply.encode(&mut out);
        assert!(out.len() <= crate::wire::REPLY_BYTES);
    }

    fn close(&mut self, path: PathId, _: Error) {
        self.closing.push(path);
    }

    fn open_key(&mut self, _: PathId, (): &()) -> Result<(Key, ()), Refusal> {
        self.keys += 1;
        Ok((Key::default(), ()))
    }

    fn end_key(&mut self, _: PathId, _: LeaseId, (): ()) -> bool {
        self.keys -= 1;
        true
    }

    fn deliver(&mut self, (): &(), _: Vec<u8>) -> Result<(), Refusal> {
        Ok(())
    }

    fn ended(&mut self, (): (), _: Ending) {
        assert_eq!(self.keys, 0, "a key outlived its lease");
        self.ended += 1;
    }
}

/// An owner against peers that send what they like. Without the secret they get no key, and with it they
/// cannot keep the lease from ending.
pub fn hostile_initiators(script: &[u8]) {
    let owner = Budget::new(BUDGET).owner("owner");
    let mut now = Instant::now();
    let mut target = Target::new(1, false, SECOND, &owner);
    let io = &mut Recorder::default();
    let ranges = Ranges::pages(vec![u64::MAX; 500], 1);
    target.offer(now, Offer { id: SECRET, ranges, expiry: None, listing: None, user: () }, io);
    for &[kind, a, b, c] in script.as_chunks().0 {
        let path = PathId::from(a % 4);
        let claim = Claim {
            engine: (b & 1).into(),
            lease: [SECRET, SECRET + 1, 0, 7][usize::from(b >> 1) % 4],
        };
        let is_right = claim == Claim { engine: 1, lease: SECRET };
        let id = NoticeId { sender: (a >> 2).into(), sequence: c.into() };
        let request = match kind % 8 {
            0 if target.admit(&Hello { path, claim }).is_ok() => {
                assert!(is_right, "a peer with no ticket was let in");
                target.handle_accepted(now, path);
                continue;
            }
            1 => Request::Open { tag: a, claim, from: 3 * u32::from(c) },
            2 => Request::Notice { tag: a, claim, id, floor: (b >> 3).into(), message: vec![c] },
            3 => Request::Query { tag: a, claim, id },
            4 => Request::Fence { tag: a, path: (c % 4).into() },
            5 if c == 0 => {
                target.revoke(now, SECRET, Ending::Revoked, io);
                continue;
            }
            5 => Request::Released,
            _ => {
                for path in std::mem::take(&mut io.closing) {
                    target.handle_closed(path, io);
                }
                continue;
            }
        };
        let keys = io.keys;
        if target.handle_request(now, path, request, io).is_err() {
            target.handle_closed(path, io);
        }
        assert!(is_right || io.keys <= keys, "a peer with no ticket got a key");
    }
    target.revoke(now, SECRET, Ending::Revoked, io);
    now += crate::rules::GRACE;
    target.handle_timer(now, io);
    for path in std::mem::take(&mut io.closing) {
        target.handle_closed(path, io);
    }
    assert_eq!((io.ended, owner.available()), (1, BUDGET));
}

const LOCAL_BYTES: u64 = 12;

impl InitiatorIo for Recorder {
    type User = ();

    fn dial(&mut self, _: usize, _: Claim) -> Result<PathId> {
        self.dialled += 1;
        Ok(self.dialled)
    }

    fn close(&mut self, path: PathId, _: Error) {
        self.closing.push(path);
    }

    fn send(&mut self, _: PathId, request: &Request) {
        if let Request::Open { tag, .. }
        | Request::Notice { tag, .. }
        | Request::Query { tag, .. }
        | Request::Fence { tag, .. } = request
        {
            self.tag = *tag;
        }
    }

    fn room(&mut self, _: PathId) -> usize {
        64
    }

    fn distance(&self, _: PathId, (): &()) -> u8 {
        u8::MAX
    }

    fn post(&mut self, _: PathId, (): &(), post: Post<'_>) -> Result<()> {
        assert!(post.pieces.iter().all(|piece| piece.local + piece.len <= LOCAL_BYTES));
        Ok(())
    }

    fn notice_id(&mut self) -> NoticeId {
        NoticeId::default()
    }

    fn finish(&mut self, (): (), _: Result<Option<Arc<Table>>>) {
        self.ended += 1;
    }
}

/// An initiator against an owner that replies what it likes. Its transfers keep to their own memory, and
/// end by their deadlines.
pub fn hostile_owner(script: &[u8]) {
    let owner = Budget::new(BUDGET).owner("initiator");
    let mut now = Instant::now();
    let mut peer = Peer::new(now, 1, Timeouts { stall: SECOND, idle: SECOND }, 0, &owner);
    let io = &mut Recorder::default();
    let lost = || Error::protocol("lost");
    let number = |byte: u8| [0, 1, 2, 3, 4, 6, 12, u64::MAX][usize::from(byte % 8)];
    let mut started = 0;
    for &[kind, a, b, c] in script.as_chunks().0 {
        let path = io.dialled;
        let claim = if a & 1 == 0 { Claim { engine: 1, lease: SECRET } } else { Claim::DIRECTORY };
        let tag = io.tag.wrapping_sub(a >> 6);
        let reply = match kind % 12 {
            0 => {
                let whole = Ranges::from(0..LOCAL_BYTES);
                let direction = if b & 1 == 0 { Direction::Write } else { Direction::Read };
                let plan = Plan {
                    direction,
                    local: whole.clone(),
                    remote: whole,
                    lease_bytes: LOCAL_BYTES,
                };
                let plan = claim.is_secret().then_some(plan);
                let notice = (plan.is_some() && b & 2 == 0).then(Vec::new);
                peer.start(
                    now,
                    Order { claim, plan, is_fresh: a & 3 == 3, notice, deadline: now + SECOND },
                    (),
                );
                started += 1;
                None
            }
            1..4 => {
                let words = [c, c >> 3, a >> 1, b >> 5].map(number)
                    [..number(b >> 3).min(4) as usize]
                    .to_vec();
                let count = if kind < 128 { words.len() as u32 } else { number(kind >> 4) as u32 };
                let opened =
                    Opened { claim, key: Key::default(), page_bytes: number(b), count, words };
                Some(Reply::Opened { tag, opened })
            }
            4 => Some(Reply::Done { tag }),
            5 => Some(Reply::Unseen { tag }),
            6 => Reply::decode(&[132, tag, b % 8]).ok(),
            7 => Some(Reply::Recall { engine: claim.engine, leases: vec![claim.lease] }),
            8 => {
                peer.handle_completion(now, path);
                None
            }
            9 => {
                peer.handle_closed(now, path, lost(), None);
                None
            }
            _ => {
                now += Duration::from_millis(c.into());
                peer.handle_connected(path);
                peer.handle_timer(now, io);
                None
            }
        };
        if reply.is_some_and(|reply| peer.handle_reply(now, path, reply).is_err()) {
            peer.handle_closed(now, path, lost(), None);
        }
        peer.pump(now, io);
    }
    for _ in 0..3 {
        now += SECOND;
        peer.handle_timer(now, io);
        for path in std::mem::take(&mut io.closing) {
            peer.handle_closed(now, path, lost(), None);
        }
        peer.pump(now, io);
    }
    assert_eq!(io.ended, started, "a transfer outlived its deadline");
}

#[cfg(test)]
#[test]
fn bytes_from_a_seed_break_nothing() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut bytes = vec![0; random.usize(2..400)];
        random.fill(&mut bytes);
        hostile_initiators(&bytes);
        hostile_owner(&bytes);
        bytes[0] = random.choice([1, 2, 3, 4, 5, 129, 130, 131, 132, 133]).unwrap();
        (0..bytes.len().min(80)).for_each(|len| wire(&bytes[..len]));
    }
}
