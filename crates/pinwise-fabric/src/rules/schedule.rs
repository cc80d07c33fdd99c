//! The rounds of the survey, and how pairs are packed into rounds.

use std::collections::{BTreeMap, HashSet};

use super::{
    layout::{Layout, Port},
    log::Log,
};

/// With more ranks than this, the default is a sample of the pairs.
pub const ALL_PAIRS_UP_TO: usize = 64;

/// Two ranks, and the rails that they test.
#[derive(Clone, Debug)]
pub(super) struct Job {
    pub(super) ranks: [u32; 2],
    pub(super) rails: Vec<u16>,
}

/// Links that are to be tested, gathered into one job for each pair of ranks.
#[derive(Debug, Default)]
pub(super) struct Jobs {
    /// In the order in which they were first asked for.
    pub(super) list: Vec<Job>,
    places: BTreeMap<[u32; 2], usize>,
}

impl Jobs {
    pub(super) fn add(&mut self, [a, b]: [u32; 2], rail: u16) {
        let ranks = [a.min(b), a.max(b)];
        let place = *self.places.entry(ranks).or_insert(self.list.len());
        if place == self.list.len() {
            self.list.push(Job { ranks, rails: Vec::new() });
        }
        let rails = &mut self.list[place].rails;
        if let Err(index) = rails.binary_search(&rail) {
            rails.insert(index, rail);
        }
    }
}

#[derive(Debug)]
pub(super) struct Survey {
    ranks: Vec<u32>,
    is_sample: bool,
    /// A step pairs each rank once. It is one round, unless ranks share cards.
    step: usize,
    steps: usize,
    rounds_per_step: usize,
}

impl Survey {
    pub(super) fn new(layout: &Layout, all_pairs: bool) -> Self {
        let ranks = 0..layout.hosts.len() as u32;
        let mut ranks: Vec<u32> =
            ranks.filter(|&rank| !layout.common_rails(&[rank]).is_empty()).collect();
        let is_sample = !all_pairs && ranks.len() > ALL_PAIRS_UP_TO;
        let steps = if is_sample {
            // An absent rank keeps its place, so that those after it keep their neighbours.
            ranks = (0..layout.hosts.len() as u32).collect();
            2 * ranks.len().next_power_of_two().ilog2() as usize
        } else {
            ranks.len().next_multiple_of(2).saturating_sub(1)
        };
        Self { ranks, is_sample, step: 0, steps, rounds_per_step: 1 }
    }

    pub(super) fn is_sample(&self) -> bool {
        self.is_sample
    }

    pub(super) fn rounds_left(&self) -> usize {
        self.steps.saturating_sub(self.step) * self.rounds_per_step
    }

    /// The rounds of the next step.
    pub(super) fn next(&mut self, layout: &Layout, log: &Log) -> Option<Vec<Vec<Job>>> {
        let step = self.step;
        self.step += 1;
        if step > self.steps {
            return None;
        }
        if step == self.steps {
            return Some(pack(fill_gaps(layout, log), layout));
        }
        let count = self.ranks.len();
        let pairs = if !self.is_sample {
            round_robin(count, step)
        } else if step < self.steps / 2 {
            at_distance(count, 1 << step)
        } else {
            at_random(count, step as u64)
        };
        let jobs = pairs.into_iter().map(|pair| {
            let ranks = pair.map(|index| self.ranks[index]);
            Job { ranks, rails: layout.common_rails(&ranks) }
        });
        let rounds = pack(jobs.filter(|job| !job.rails.is_empty()).collect(), layout);
        self.rounds_per_step = rounds.len().max(1);
        Some(rounds)
    }
}

/// One step of the circle method. With an odd count, the rank that would meet the centre rests.
fn round_robin(count: usize, step: usize) -> Vec<[usize; 2]> {
    let circle = count.next_multiple_of(2) - 1;
    let across =
        (1..=circle / 2).map(|gap| [(step + gap) % circle, (step + circle - gap) % circle]);
    across.chain((circle < count).then_some([step, circle])).collect()
}

/// Pairs whose indices differ in one bit. Neighbouring ranks tend to share a switch, so the bits go through
/// the tiers of the fabric. Those whose partner would be past the end pair up with each other.
fn at_distance(count: usize, bit: usize) -> Vec<[usize; 2]> {
    let lower = (0..count).filter(|index| index & bit == 0);
    let (paired, left): (Vec<_>, Vec<_>) = lower.partition(|index| index + bit < count);
    let (first, second) = left.split_at(left.len() / 2);
    let rest = first.iter().zip(second).map(|(&a, &b)| [a, b]);
    paired.into_iter().map(|index| [index, index + bit]).chain(rest).collect()
}

/// Pairs that owe nothing to the order of the ranks. They are the same in every run.
fn at_random(count: usize, seed: u64) -> Vec<[usize; 2]> {
    let mut order: Vec<usize> = (0..count).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut order);
    order.as_chunks().0.to_vec()
}

/// Links for the ports that have met fewer than two partners, though their rail has more. That happens in a
/// sample, on a rail that few hosts have.
fn fill_gaps(layout: &Layout, log: &Log) -> Vec<Job> {
    let mut met = vec![[None; 2]; layout.port_count()];
    for (_, link) in log.survey(layout) {
        let [a, b] = link.ports();
        for (port, partner) in [(a, b.rank), (b, a.rank)] {
            let met = &mut met[layout.index(port)];
            if !met.contains(&Some(partner)) {
                *met = [Some(partner), met[0]];
            }
        }
    }
    let mut jobs = Jobs::default();
    for rail in layout.rail_ids() {
        let ports: Vec<Port> = layout.ports_on(rail).collect();
        for (index, &port) in ports.iter().enumerate() {
            let met = met[layout.index(port)];
            for offset in [1, ports.len() - 1] {
                let partner = ports[(index + offset) % ports.len()].rank;
                if met.contains(&None) && partner != port.rank && !met.contains(&Some(partner)) {
                    jobs.add([port.rank, partner], rail);
                }
            }
        }
    }
    jobs.list
}

/// A round that is being filled.
#[derive(Debug, Default)]
struct Filling {
    jobs: Vec<Job>,
    seats: HashSet<u32>,
}

impl Filling {
    fn has_room(&self, job: &Job, layout: &Layout) -> bool {
        job.ranks.iter().all(|&rank| !self.seats.contains(&layout.seat(rank)))
    }

    fn add(&mut self, job: Job, layout: &Layout) {
        self.seats.extend(job.ranks.map(|rank| layout.seat(rank)));
        self.jobs.push(job);
    }
}

/// All of `jobs`, in few rounds.
fn pack(jobs: Vec<Job>, layout: &Layout) -> Vec<Vec<Job>> {
    let mut rounds: Vec<Filling> = Vec::new();
    for job in jobs {
        let index = rounds.iter().position(|round| round.has_room(&job, layout));
        let index = index.unwrap_or(rounds.len());
        if index == rounds.len() {
            rounds.push(Filling::default());
        }
        rounds[index].add(job, layout);
    }
    rounds.into_iter().map(|round| round.jobs).collect()
}

/// `jobs` in at most `most` rounds, each as nearly alone as that allows. Late ones that fit in none are left
/// out.
pub(super) fn spread(jobs: Vec<Job>, most: usize, layout: &Layout) -> Vec<Vec<Job>> {
    let mut rounds: Vec<Filling> = (0..most).map(|_| Filling::default()).collect();
    for job in jobs {
        let open = rounds.iter_mut().filter(|round| round.has_room(&job, layout));
        if let Some(round) = open.min_by_key(|round| round.jobs.len()) {
            round.add(job, layout);
        }
    }
    rounds.into_iter().map(|round| round.jobs).filter(|jobs| !jobs.is_empty()).collect()
}
