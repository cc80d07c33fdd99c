//! How slices are cut and spread, over links of fixed rates in virtual time.

use pinwise::Budget;

use super::*;
use crate::{
    Ranges,
    rules::walk::Plan,
    wire::{Opened, Reply},
};

const CLAIM: Claim = Claim { engine: 1, lease: 1 << 127 };
const MIB: u64 = 1 << 20;
const HOUR: Duration = Duration::from_secs(3600);

/// A path's id is its rail's index.
struct Links {
    now: Instant,
    /// Each rail's MiB a second, and its distance.
    rails: Vec<(u64, u8)>,
    /// When each slice in flight ends, and its path.
    completions: BTreeSet<(Instant, PathId)>,
    opens: Vec<(PathId, u8)>,
    posted: Vec<(PathId, Piece)>,
    is_done: bool,
}

impl Links {
    fn with_peer(rails: &[(u64, u8)]) -> (Self, Peer<()>) {
        let now = Instant::now();
        let links = Self {
            now,
            rails: rails.to_vec(),
            completions: BTreeSet::new(),
            opens: Vec::new(),
            posted: Vec::new(),
            is_done: false,
        };
        let timeouts = Timeouts { stall: HOUR, idle: HOUR };
        (links, Peer::new(now, rails.len(), timeouts, 0, &Budget::new(1 << 20).owner("test")))
    }
}

impl InitiatorIo for Links {
    type User = ();

    fn dial(&mut self, rail: usize, _: Claim) -> Result<PathId> {
        Ok(rail as PathId)
    }

    fn close(&mut self, _: PathId, cause: Error) {
        panic!("{cause}");
    }

    fn send(&mut self, path: PathId, request: &Request) {
        let &Request::Open { tag, .. } = request else { panic!("{request:?}") };
        self.opens.push((path, tag));
    }

    fn room(&mut self, _: PathId) -> usize {
        256
    }

    fn distance(&self, path: PathId, (): &()) -> u8 {
        self.rails[path as usize].1
    }

    fn post(&mut self, path: PathId, (): &(), post: Post<'_>) -> Result<()> {
        let bytes: u64 = post.pieces.iter().map(|piece| piece.len).sum();
        let last = self.completions.iter().rev().find(|&&(_, on)| on == path);
        let start = last.map_or(self.now, |&(end, _)| end);
        let seconds = bytes as f64 / (self.rails[path as usize].0 * MIB) as f64;
        self.completions.insert((start + Duration::from_secs_f64(seconds), path));
        self.posted.extend(post.pieces.iter().map(|&piece| (path, piece)));
        Ok(())
    }

    fn notice_id(&mut self) -> NoticeId {
        unreachable!("the transfers are silent")
    }

    fn finish(&mut self, (): (), outcome: Result<Option<Arc<Table>>>) {
        self.is_done = outcome.is_ok();
    }
}

/// Writes `local` to a lease of the `pages`, twice. Returns the second write's seconds and pieces.
fn write(rails: &[(u64, u8)], local: &Ranges, pages: &[u64]) -> (f64, Vec<(PathId, Piece)>) {
    let (seconds, posted) = write_each(&[rails, rails], local, pages);
    (seconds[1], posted)
}

/// Writes once with each state of the rails. Returns every write's seconds, and the last one's pieces.
fn write_each(
    states: &[&[(u64, u8)]],
    local: &Ranges,
    pages: &[u64],
) -> (Vec<f64>, Vec<(PathId, Piece)>) {
    let (io, peer) = &mut Links::with_peer(states[0]);
    let lease_bytes = local.bytes();
    let remote = (0..lease_bytes).into();
    let plan =
        Some(Plan { direction: Direction::Write, local: local.clone(), remote, lease_bytes });
    let order =
        Order { claim: CLAIM, plan, is_fresh: false, notice: None, deadline: io.now + HOUR };
    let opened = Opened {
        claim: CLAIM,
        key: Key::default(),
        page_bytes: lease_bytes / pages.len() as u64,
        count: pages.len() as u32,
        words: pages.to_vec(),
    };
    let mut seconds = Vec::new();
    for rails in states {
        let start = io.now;
        io.rails = rails.to_vec();
        io.posted.clear();
        io.is_done = false;
        peer.start(io.now, order.clone(), ());
        peer.pump(io.now, io);
        for path in 0..rails.len() {
            peer.handle_connected(path as PathId);
        }
        peer.pump(io.now, io);
        while !io.is_done {
            if let Some((path, tag)) = io.opens.pop() {
                peer.handle_reply(io.now, path, Reply::Opened { tag, opened: opened.clone() })
                    .unwrap();
            } else {
                let (end, path) = io.completions.pop_first().expect("it is under way");
                io.now = end;
                peer.handle_completion(end, path);
            }
            peer.pump(io.now, io);
        }
        seconds.push((io.now - start).as_secs_f64());
    }
    (seconds, io.posted.clone())
}

#[test]
fn a_rail_that_was_slow_once_is_soon_used_again() {
    // The first gets no slice at that rate, and the second only the short ones at a transfer's end.
    for slow in [[(1000, 0), (1, 0)], [(1000, 0), (10, 0)]] {
        let mut states: Vec<&[(u64, u8)]> = vec![&[(1000, 0), (1000, 0)]; 150];
        states[0] = &slow;
        let (seconds, _) = write_each(&states, &(0..8 * MIB).into(), &[0]);
        assert!(seconds[149] < 0.0044, "{seconds:?}");
    }
}

#[test]
fn measuring_a_rail_that_stays_slow_costs_little() {
    let states: Vec<&[(u64, u8)]> = vec![&[(1000, 0), (10, 0)]; 1000];
    let (seconds, _) = write_each(&states, &(0..8 * MIB).into(), &[0]);
    let total: f64 = seconds.iter().sum();
    assert!(total < 8.0 * 1.04, "{total}");
}

#[test]
fn ranges_merge_where_they_are_neighbours_at_both_ends() {
    let (_, posted) =
        write(&[(100, 0)], &Ranges::pages([0, 1, 2, 3, 8, 9], 10), &[4, 5, 6, 0, 1, 2]);
    let pieces: Vec<_> = posted.iter().map(|(_, it)| [it.local, it.remote, it.len]).collect();
    assert_eq!(pieces, [[0, 40, 30], [30, 0, 10], [80, 10, 20]]);
}

#[test]
fn rails_of_any_rates_add_up() {
    for rates in [&[100, 100][..], &[300, 100], &[10, 1000], &[50, 100, 200, 400]] {
        let rails: Vec<_> = rates.iter().map(|&rate| (rate, 0)).collect();
        let (seconds, _) = write(&rails, &(0..32 * MIB).into(), &[0]);
        let share = 32.0 / seconds / rates.iter().sum::<u64>() as f64;
        assert!(share > 0.97, "{rates:?} gave {share}");
    }
}

#[test]
fn a_far_card_gets_only_what_the_near_one_has_no_room_for() {
    let rails = [(100, 3), (100, 0)];
    let far_bytes = |bytes| {
        let (_, posted) = write(&rails, &(0..bytes).into(), &[0]);
        posted.iter().filter(|(path, _)| *path == 0).map(|(_, piece)| piece.len).sum::<u64>()
    };
    assert_eq!([far_bytes(64), far_bytes(MIB / 2)], [0, 0]);
    assert!(far_bytes(32 * MIB) > 14 * MIB);
}

#[test]
fn a_pump_visits_few_of_the_jobs_that_wait_to_open_their_leases() {
    let (io, peer) = &mut Links::with_peer(&[(100, 0)]);
    for lease in 0..1000 {
        let claim = Claim { lease, ..CLAIM };
        let deadline = io.now + HOUR;
        peer.start(
            io.now,
            Order { claim, plan: None, is_fresh: false, notice: None, deadline },
            (),
        );
    }
    peer.pump(io.now, io);
    peer.handle_connected(0);
    // A turn clears a pause that is over, which shows who has had one.
    peer.jobs.values_mut().for_each(|job| job.retry_at = Some(io.now));
    peer.pump(io.now, io);
    let visited = peer.jobs.values().filter(|job| job.retry_at.is_none()).count();
    assert!((io.opens.len()..50).contains(&visited) && !io.opens.is_empty(), "{visited}");
}
