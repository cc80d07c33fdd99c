//! An `shm` engine against a peer that scribbles on its ring. A seeded test and a fuzz target run it.

use std::{
    collections::BTreeSet,
    fs::File,
    os::unix::fs::FileExt,
    ptr::NonNull,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
    thread,
};

use pinwise_verbs::{
    Access, Completion, ConnectOptions, CqId, Engine, Event, Inline, Op, QpId, QpKind, QpSpec,
    RecvRequest, Region, RegionOptions, Segment, SendFlags, SendRequest, Source, Status, Target,
    Wake,
};
use rustix::fs::{FallocateFlags, fallocate};

use super::{FILE_BYTES, MAX_PAYLOAD, Peer, offset, tagged, untagged};

/// The engine's memory is five parts of this size. The odd ones are registered, and the others hold
/// [`SECRET`].
const PART: usize = 40 << 10;
const SECRET: u8 = 0xee;
const DEPTH: usize = 64;

struct Victim {
    engine: Box<dyn Engine>,
    qp: QpId,
    cq: CqId,
    /// What the peer may read and write, and what the engine's own requests use.
    exposed: Box<dyn Region>,
    local: Box<dyn Region>,
    posted: u64,
    outstanding: BTreeSet<u64>,
    delivered: usize,
}

impl Victim {
    fn new(memory: &mut [u8]) -> Self {
        let device = pinwise_iwarp::open_shm(Some("")).unwrap();
        let domain = device.create_domain().unwrap();
        let mut engine = device.create_engine().unwrap();
        let cq = engine.create_cq(2 * DEPTH as u32, 0).unwrap().id;
        let start = NonNull::from(memory).cast::<u8>();
        let register = |part: usize, access| {
            // SAFETY: the part lies within the memory, which is left alone while the victim lives.
            unsafe {
                let start = start.add(part * PART);
                start.write_bytes(0, PART);
                let options = RegionOptions { access, ..RegionOptions::default() };
                domain.register(Source::Address { start, host_accessible: true }, PART, &options)
            }
        };
        let exposed = register(1, Access::all()).unwrap();
        let local = register(3, Access::empty()).unwrap();
        let spec = QpSpec {
            domain,
            kind: QpKind::Reliable,
            port: 1,
            send_cq: cq,
            recv_cq: cq,
            srq: None,
            send_depth: DEPTH as u32,
            recv_depth: DEPTH as u32,
            send_segments: 1,
            recv_segments: 1,
            inline: Inline::UpTo(0),
            old_post_send: false,
        };
        let qp = engine.create_qp(&spec).unwrap().id;
        let outstanding = BTreeSet::new();
        Self { engine, qp, cq, exposed, local, posted: 0, outstanding, delivered: 0 }
    }

    fn connect(&mut self) -> Peer {
        let (_, address) = self.engine.listen(([127, 0, 0, 1], 0).into()).unwrap();
        Peer::connect(address, || {
            self.engine.progress().unwrap();
            let Some(Event::Request { request, .. }) = self.engine.next_event() else {
                panic!("a good request was not reported");
            };
            self.engine.accept(request, self.qp, b"", &ConnectOptions::default()).unwrap();
        })
    }

    /// Posts `op`, or without one a receive, on the last `len` bytes of the local part.
    fn post(&mut self, op: Option<Op>, len: usize) {
        if self.outstanding.len() == DEPTH {
            return;
        }
        self.posted += 1;
        let id = self.posted;
        self.outstanding.insert(id);
        let keys = self.local.keys();
        let address = keys.local_address + (PART - len) as u64;
        let segments = [Segment { address, len: len as u32, key: keys.local_key }];
        // SAFETY: the segment lies in a region that outlives the engine, and the queues have room.
        unsafe {
            match op {
                Some(op) => {
                    let request = SendRequest { id, op, flags: SendFlags::SIGNALLED, segments: 1 };
                    self.engine.post_send(self.qp, &[request], &segments)
                }
                None => {
                    self.engine.post_recv(self.qp, &[RecvRequest { id, segments: 1 }], &segments)
                }
            }
        }
        .unwrap();
    }

    fn progress(&mut self) {
        self.engine.progress().unwrap();
        let mut completions = [Completion::default(); 2 * DEPTH];
        let count = self.engine.poll(self.cq, &mut completions).unwrap();
        for completion in &completions[..count] {
            assert!(self.outstanding.remove(&completion.id), "a request has completed twice");
            assert!(completion.len as usize <= PART);
            self.delivered += usize::from(completion.status == Status::Success);
        }
    }
}

/// Overwrites single bytes of the header at `latest`, and puts them back, until `is_over`.
fn race(file: &File, latest: &AtomicU64, is_over: &AtomicBool) {
    for round in (0..=u8::MAX).cycle().take_while(|_| !is_over.load(Ordering::Relaxed)) {
        let at = latest.load(Ordering::Relaxed) + 4 + u64::from(round % 24);
        let mut former = [0];
        file.read_exact_at(&mut former, at).unwrap();
        file.write_all_at(&[round], at).unwrap();
        file.write_all_at(&former, at).unwrap();
        thread::yield_now();
    }
}

/// Plays `script` as a series of choices, of which low bytes are the honest ones. If it `races`, a
/// thread also changes each header while the engine reads it. Returns how many requests succeeded.
///
/// # Panics
///
/// If the engine touches or shows a byte that is not registered, or completes a request other than once.
pub fn scribble(script: &[u8], races: bool) -> usize {
    let mut memory = vec![SECRET; 5 * PART];
    let mut victim = Victim::new(&mut memory);
    let mut peer = victim.connect();
    let latest = AtomicU64::new(offset(0));
    let is_over = AtomicBool::new(false);
    let file = peer.own.try_clone().unwrap();
    thread::scope(|scope| {
        if races {
            scope.spawn(|| race(&file, &latest, &is_over));
        }
        // Also after a panic, or the scope would never end.
        let _end = Finally(&is_over);
        play(script, &mut victim, &mut peer, &latest);
    });

    victim.engine.disconnect(victim.qp);
    victim.progress();
    assert!(victim.outstanding.is_empty(), "a request has not completed");
    let delivered = victim.delivered;
    drop(victim);
    let secret = [SECRET; PART];
    let mut guards = memory.chunks(PART).step_by(2);
    assert!(guards.all(|part| part == secret), "a byte has landed outside its region");
    let mut sent = vec![0; FILE_BYTES as usize];
    peer.theirs.read_exact_at(&mut sent, 0).unwrap();
    // The peer writes at most four such bytes in a row, which an aligned 64 cannot be made of.
    assert!(!sent.chunks(64).any(|line| *line == secret[..64]), "the peer was sent a secret");
    delivered
}

struct Finally<'a>(&'a AtomicBool);

impl Drop for Finally<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn play(script: &[u8], victim: &mut Victim, peer: &mut Peer, latest: &AtomicU64) {
    /// A first byte from this up chooses to misbehave.
    const ODD: u8 = 240;
    let keys = victim.exposed.keys();
    let mut sends = 0;
    let mut reads = 0;
    // It lets the engine speak.
    peer.put(&tagged(0, Target::default(), 0), b"");
    for &[kind, scale, place, ref word @ ..] in script.as_chunks::<7>().0 {
        let len = (usize::from(word[0]) << (scale % 8)).min(MAX_PAYLOAD);
        let wrong = u32::from_ne_bytes(word.map(|byte| if byte == SECRET { 0 } else { byte }));
        // It ends where the region does, so that any excess is out of bounds.
        let address = keys.remote_address + (PART - len) as u64;
        let target = Target { address, key: keys.remote_key };
        let start = offset(peer.written);
        latest.store(start, Ordering::Relaxed);
        match kind % 10 {
            0 | 1 => peer.put(&tagged(0, target, len), &vec![1; len]),
            2 | 3 => {
                victim.post(None, len);
                sends += 1;
                peer.put(&untagged(3, 0, sends, len), &vec![2; len]);
            }
            4 => {
                let sink = [7, 0, 0, len as u32, target.key].map(u32::to_be_bytes);
                let body = [sink.as_flattened(), &address.to_be_bytes()].concat();
                reads += 1;
                peer.put(&untagged(1, 1, reads, body.len()), &body);
            }
            5 => victim.post(Some(Op::Send), len),
            6 => victim.post(Some(Op::Write(target)), PART - len),
            7 => _ = victim.engine.arm(Wake::Any).unwrap(),
            _ => (0..2 * DEPTH).map_while(|_| peer.take()).for_each(drop),
        }
        if kind >= ODD {
            let place = u64::from(place);
            match scale / 32 {
                // Its indices and wishes, the record's mark and header, or the records to come.
                0 => peer.store([4, 8, 128][place as usize % 3], wrong),
                1 | 2 => peer.store(start + place % 14 * 4, wrong),
                3 | 4 => peer.own.write_all_at(&word[1..2], start + place % 52).unwrap(),
                5 => peer.store(offset(peer.written) + place % 32 * 4, wrong),
                6 => victim.post(Some(Op::Read(target)), len),
                _ => {
                    let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                    fallocate(&peer.own, hole, start + place, FILE_BYTES).unwrap();
                }
            }
        }
        victim.progress();
    }
}
