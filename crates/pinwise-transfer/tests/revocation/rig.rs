//! Rounds of trouble, and the memory that they watch.
//!
//! A round ends something in one slot of the region, and at once gives that slot a pattern. The slots
//! take turns, so each pattern must also last through the next rounds, in case a byte is very late.

use std::{
    env,
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use pinwise::Device;
use pinwise_testing::{PATIENCE, any_port, pattern};
use pinwise_transfer::{Engine, Ranges, Region};

use crate::{
    link::{Link, Side, Trouble},
    peer::Peer,
};

/// A transfer has more pages than a queue holds, so it cannot finish while its process is stopped.
const PAGES: usize = 1024;
const PAGE: usize = 1024;
pub(crate) const SLOT: usize = PAGES * PAGE;
const SLOTS: usize = 3;

/// Transfers carry these by turns, so a slot that holds both is in mid-transfer.
pub(crate) const FILLS: [u8; 2] = [0xa1, 0xb2];
/// What a reader must never see.
pub(crate) const SECRET: u8 = 0xee;

pub(crate) fn slot(index: usize) -> Range<u64> {
    (index * SLOT) as u64..((index + 1) * SLOT) as u64
}

/// The pages of a slot, in an order in which no two merge.
pub(crate) fn shuffled(index: usize) -> Ranges {
    let pages: Vec<_> = (0..PAGES).map(|at| (index * PAGES + at * 389 % PAGES) as u64).collect();
    Ranges::pages(pages, PAGE as u64)
}

pub(crate) fn contents(region: &Region, index: usize) -> Vec<u8> {
    let mut bytes = vec![0; SLOT];
    region.read_at(index * SLOT, &mut bytes).unwrap();
    bytes
}

/// Whether the bytes are not all the same.
pub(crate) fn is_torn(bytes: &[u8]) -> bool {
    bytes[1..] != bytes[..bytes.len() - 1]
}

pub(crate) struct Rig {
    pub engine: Engine,
    pub region: Region,
    pub peer: Peer,
    /// The slot of this round.
    pub slot: usize,
    link: Link,
    /// What each slot must still hold, and the trouble of the round that left it.
    guards: [Option<(Vec<u8>, Trouble)>; SLOTS],
    trouble: Trouble,
}

impl Rig {
    pub(crate) fn new(device: &Device, peer: Peer) -> Self {
        let (link, engine) = Link::with_engine(device, any_port(), Side::Test);
        let region = engine.register(vec![0; SLOTS * SLOT]).unwrap();
        let guards = Default::default();
        Self { engine, region, peer, slot: 0, link, guards, trouble: Trouble::None }
    }

    pub(crate) fn fill(&self, byte: u8) {
        self.region.write_at(self.slot * SLOT, &vec![byte; SLOT]).unwrap();
    }

    /// Waits for the slot's first byte to land, unless it is `too_late`. It looks often, as the rest
    /// follows within a millisecond.
    pub(crate) fn await_bytes(&self, too_late: impl Fn() -> bool) {
        let deadline = Instant::now() + PATIENCE;
        let mut first = [0];
        while first == [0] && !too_late() {
            assert!(Instant::now() < deadline, "no byte has landed");
            thread::sleep(Duration::from_micros(50));
            self.region.read_at(self.slot * SLOT, &mut first).unwrap();
        }
    }

    pub(crate) fn disturb(&mut self, trouble: Trouble) {
        self.trouble = trouble;
        match trouble {
            Trouble::None => {}
            Trouble::Stopped => self.peer.stop(),
            Trouble::Delayed | Trouble::CutOff => self.set_links(trouble),
        }
    }

    pub(crate) fn resume(&mut self) {
        match self.trouble {
            Trouble::None => {}
            Trouble::Stopped => self.peer.resume(),
            Trouble::Delayed | Trouble::CutOff => self.set_links(Trouble::None),
        }
    }

    fn set_links(&mut self, trouble: Trouble) {
        self.link.suffer(trouble);
        self.peer.ask(&format!("suffer {trouble:?}"));
    }

    /// Gives the slot a pattern that must last, and says whether it was in mid-transfer.
    pub(crate) fn guard(&mut self) -> bool {
        let landed = contents(&self.region, self.slot);
        let guard = pattern(self.slot, SLOT);
        self.region.write_at(self.slot * SLOT, &guard).unwrap();
        self.guards[self.slot] = Some((guard, self.trouble));
        is_torn(&landed)
    }

    fn check_guards(&self) {
        for (index, guard) in self.guards.iter().enumerate() {
            let Some((guard, trouble)) = guard else { continue };
            let now = contents(&self.region, index);
            let changed = || now.iter().zip(guard).filter(|(now, then)| now != then).count();
            assert!(
                now == *guard,
                "{} bytes landed late, from a peer that was {trouble:?}",
                changed()
            );
        }
    }

    /// Plays `round` until it has said `wanted` times that it fell in mid-transfer. Returns the rounds.
    pub(crate) fn play(
        &mut self,
        wanted: usize,
        mut round: impl FnMut(&mut Self) -> bool,
    ) -> usize {
        let mut rounds = 0;
        let mut hits = 0;
        while hits < wanted {
            assert!(rounds < 2000 + 100 * hits, "only {hits} of {rounds} fell in mid-transfer");
            self.slot = rounds % SLOTS;
            self.guards[self.slot] = None;
            self.fill(0);
            hits += usize::from(round(self));
            rounds += 1;
            self.check_guards();
        }
        rounds
    }
}

/// `PINWISE_TEST_REVOCATIONS`, or else `usual`.
pub(crate) fn revocations(usual: usize) -> usize {
    env::var("PINWISE_TEST_REVOCATIONS").map_or(usual, |text| text.parse().unwrap())
}

/// Plays `wanted` rounds in mid-transfer, shared among the troubles that this device can be given. Each
/// trouble has a peer of its own.
pub(crate) fn in_every_trouble<R: FnMut(&mut Rig) -> bool>(
    device: &Device,
    wanted: usize,
    round: impl Fn(Trouble) -> R + Sync,
) {
    let is_remote = env::var_os("PINWISE_TEST_PEER").is_some();
    // Between two processes of one host, a card's traffic passes nothing that could hold it up.
    let has_link = is_remote || device.name() == "soft";
    let troubles: &[_] = if has_link { &Trouble::ALL } else { &[Trouble::Stopped, Trouble::None] };
    let share = wanted.div_ceil(troubles.len());
    let play = |trouble: Trouble| {
        let remote = if trouble == Trouble::Stopped { None } else { Peer::remote() };
        let mut rig = Rig::new(device, remote.unwrap_or_else(|| Peer::child(device)));
        let rounds = rig.play(share, round(trouble));
        println!("{}, {trouble:?}: {share} of {rounds} rounds were in mid-transfer", device.name());
    };
    if is_remote {
        troubles.iter().copied().for_each(play);
        return;
    }
    // Most of a round is waiting.
    thread::scope(|scope| {
        for &trouble in troubles {
            scope.spawn(move || play(trouble));
        }
    });
}
