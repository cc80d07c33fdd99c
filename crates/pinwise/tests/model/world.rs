//! Everything that a history has made, what the model expects of it, and the checks.

use std::ops::Range;

use bytes::Bytes;
use pinwise::{
    Arena, Budget, Buffer, Charge, Connection, Device, Domain, Exposed, Features, Frozen, Listener,
    Loan, Owner, Pool, Refused, RegionCache, Result, SharedReceives, Usage, Worker,
};
use pinwise_testing::faulty::Faults;

use crate::pair::{End, contents, local_ip};

/// Where some live memory is, and what it holds.
#[derive(Clone, Debug)]
pub(crate) struct Mark {
    pub(crate) range: Range<usize>,
    pub(crate) first: u8,
    pub(crate) rest: u8,
}

impl Mark {
    pub(crate) fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![self.rest; self.range.len()];
        bytes[0] = self.first;
        bytes
    }
}

pub(crate) enum Memory {
    Buffer(Buffer),
    Frozen(Frozen),
    Bytes(Bytes),
    Exposed(Exposed),
}

impl Memory {
    pub(crate) fn verify(&self, mark: &Mark) {
        let is_intact = match self {
            Self::Buffer(buffer) => buffer[..] == mark.bytes(),
            Self::Frozen(frozen) => frozen[..] == mark.bytes(),
            Self::Bytes(bytes) => bytes[..] == mark.bytes(),
            Self::Exposed(exposed) => contents(exposed) == mark.bytes(),
        };
        assert!(is_intact, "someone else wrote to {mark:?}");
    }
}

pub(crate) struct ConnectedPair {
    pub(crate) to_b: Connection,
    pub(crate) to_a: Connection,
    /// From `a` to `b`.
    pub(crate) loans: Vec<(Loan, Mark)>,
}

pub(crate) struct World {
    pub(crate) faults: Faults,
    pub(crate) budget: Budget,
    /// The highest that the limit ever is.
    pub(crate) most: usize,
    pub(crate) owners: Vec<Owner>,
    /// The device's default one, and one for a single peer.
    pub(crate) domains: [Domain; 2],
    pub(crate) pools: Vec<Pool>,
    pub(crate) arenas: Vec<Arena>,
    pub(crate) caches: Vec<RegionCache>,
    pub(crate) charges: Vec<Charge>,
    pub(crate) held: Vec<(Memory, Mark)>,
    pub(crate) pairs: Vec<ConnectedPair>,
    pub(crate) shared_receives: Option<SharedReceives>,
    pub(crate) listener: Listener,
    pub(crate) a: End,
    pub(crate) b: End,
    marks: usize,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl World {
    pub(crate) fn new(limit: usize, failure_rate: u8, seed: u64, features: Features) -> Self {
        let faults = Faults::default();
        faults.state().extra_features = features;
        let device = Device::from_provider(faults.device(4096)).unwrap();
        let limit = limit + 2 * Worker::estimate(&device) + Worker::estimate_listener(&device);
        let budget = Budget::new(limit);
        let owners = vec![
            budget.owner("plain"),
            budget.owner_builder("reserved").reserve(256 << 10).build().unwrap(),
            budget.owner_builder("capped").cap(700 << 10).build().unwrap(),
            budget.owner_builder("both").reserve(64 << 10).cap(2 << 20).build().unwrap(),
        ];
        let device = device.charged_to(&owners[0]);
        let mut b = End::new(&device);
        let world = Self {
            domains: [device.domain().clone(), device.create_domain().unwrap()],
            a: End::new(&device),
            listener: b.worker.listen((local_ip(), 0).into()).unwrap(),
            b,
            faults,
            budget,
            most: limit,
            owners,
            pools: Vec::new(),
            arenas: Vec::new(),
            caches: Vec::new(),
            charges: Vec::new(),
            held: Vec::new(),
            pairs: Vec::new(),
            shared_receives: None,
            marks: 0,
        };
        let mut state = world.faults.state();
        state.failure_rate = failure_rate;
        state.seed = seed;
        drop(state);
        world
    }

    pub(crate) fn mark(&mut self, start: usize, len: usize) -> Mark {
        self.marks += 1;
        let byte = (1 + self.marks % 255) as u8;
        Mark { range: start..start + len, first: byte, rest: byte }
    }

    /// Takes in a new buffer, which must show nothing of an earlier holder's.
    pub(crate) fn adopt(&mut self, mut buffer: Buffer) {
        buffer.set_len(buffer.capacity()).unwrap();
        assert!(buffer[..] == vec![0; buffer.len()], "a new buffer holds old bytes");
        self.keep(buffer);
    }

    /// Holds a buffer, with all of its slot written anew.
    pub(crate) fn keep(&mut self, mut buffer: Buffer) {
        let mark = self.mark(buffer.as_ptr().addr(), buffer.capacity());
        buffer.copy_from(&mark.bytes()).unwrap();
        self.held.push((Memory::Buffer(buffer), mark));
    }

    /// Takes the buffer from `a`'s next completion.
    pub(crate) fn comes_back(&mut self, mark: Mark) {
        let buffer = self.a.done(&mut self.b).into_buffer().unwrap();
        assert_eq!(buffer.as_ptr().addr(), mark.range.start);
        self.held.push((Memory::Buffer(buffer), mark));
    }

    pub(crate) fn hand_back(&mut self, refused: Refused<Buffer>, mark: Mark) -> Result<bool> {
        self.held.push((Memory::Buffer(refused.value), mark));
        Err(refused.error)
    }

    pub(crate) fn any(
        &mut self,
        which: usize,
        fits: impl Fn(&Memory) -> bool,
    ) -> Option<(Memory, Mark)> {
        let count = self.held.len();
        let index = (0..count).map(|k| (which + k) % count).find(|&k| fits(&self.held[k].0))?;
        let (memory, mark) = self.held.swap_remove(index);
        memory.verify(&mark);
        Some((memory, mark))
    }

    pub(crate) fn any_buffer(&mut self, which: usize) -> Option<(Buffer, Mark)> {
        match self.any(which, |memory| matches!(memory, Memory::Buffer(_)))? {
            (Memory::Buffer(buffer), mark) => Some((buffer, mark)),
            _ => None,
        }
    }

    pub(crate) fn reserve_left(&self, owner: &Owner) -> usize {
        let report = self.budget.ledger().owners.into_iter().find(|o| o.name == owner.name());
        report.map(|report| report.reserve.saturating_sub(report.usage.charged)).unwrap()
    }

    pub(crate) fn check(&self) {
        let ledger = self.budget.ledger();
        let device = self.faults.state();
        let committed = ledger.owners.iter().map(|owner| owner.usage.charged.max(owner.reserve));
        assert!(committed.sum::<usize>() <= ledger.limit && ledger.peak <= self.most, "{ledger:?}");
        for owner in &ledger.owners {
            assert!(owner.cap.is_none_or(|cap| owner.usage.charged <= cap), "{owner:?}");
            assert!(owner.usage.in_use <= owner.usage.mapped, "{owner:?}");
        }
        assert!(device.peak <= ledger.peak, "the device saw {} bytes: {ledger:?}", device.peak);
        assert_eq!(device.registered(), ledger.total.registered);

        let lent = self.pairs.iter().flat_map(|pair| &pair.loans).map(|(_, mark)| mark);
        let mut live: Vec<_> = self.held.iter().map(|(_, mark)| mark).chain(lent).collect();
        live.sort_by_key(|mark| mark.range.start);
        for pair in live.windows(2) {
            assert!(!overlap(&pair[0].range, &pair[1].range), "{pair:?} overlap");
        }
        let open = device.regions.iter().filter(|(_, (.., access))| !access.is_empty());
        for (_, (_, bytes, _)) in open {
            let reached = self.held.iter().filter(|(_, mark)| overlap(bytes, &mark.range));
            let mut reached = reached.map(|(memory, _)| memory);
            assert!(reached.all(|m| matches!(m, Memory::Exposed(_))), "peers reach private memory");
        }
    }

    /// Drops everything, with the sources before or after their buffers, and finds nothing left.
    pub(crate) fn finish(mut self) {
        for (memory, mark) in &self.held {
            memory.verify(mark);
        }
        let budget = self.budget.clone();
        let faults = self.faults.clone();
        if self.marks.is_multiple_of(2) {
            let sources = (std::mem::take(&mut self.pools), std::mem::take(&mut self.caches));
            drop(self);
            for pool in sources.0.iter() {
                pool.check_returned().unwrap();
            }
            assert_eq!(budget.ledger().total.in_use, 0);
        } else {
            drop(self);
        }
        let ledger = budget.ledger();
        let device = faults.state();
        assert_eq!((ledger.total, ledger.owners.len()), (Usage::default(), 0));
        assert_eq!((device.regions.len(), device.windows, device.queues), (0, 0, 0));
    }
}
