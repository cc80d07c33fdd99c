//! A made-up fabric with three tiers of switches, noise and planted faults, on which the rules can run.

use std::collections::{BTreeSet, HashMap};

use pinwise_fabric::rules::{
    Card, Direction, Host, Loss, Outcome, Reason, Report, Round, Scope, Settings, Test,
};

const BITS_PER_SECOND: u64 = 400_000_000_000;
const BYTES_PER_SECOND: f64 = 48.5e9;

/// What a fault does to the traffic that it touches.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Effect {
    /// The bandwidth is at most this share.
    Slow(f64),
    /// The latency is higher by this many microseconds.
    Late(f64),
    Unreachable,
    Mtu,
    WrongBytes,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    /// A rank's card on a rail, or all of its cards.
    Port {
        rank: u32,
        rail: Option<u16>,
        direction: Direction,
        effect: Effect,
    },
    /// The direction is as the first rank sees it, which is the lower.
    Pair {
        ranks: [u32; 2],
        rail: u16,
        direction: Direction,
        effect: Effect,
    },
    /// The uplink of a leaf switch.
    Uplink {
        leaf: u32,
        rail: u16,
        effect: Effect,
    },
    /// The rank is lost in this round, or before the first if it is 0.
    Lost {
        rank: u32,
        round: u32,
        loss: Loss,
    },
    Down {
        rank: u32,
        rail: u16,
    },
    Missing {
        rank: u32,
        rail: u16,
    },
    HalfRate {
        rank: u32,
        rail: u16,
    },
    SymbolErrors {
        rank: u32,
        rail: u16,
    },
}

/// A finding, without its words: the reason, scope, direction, ranks and card.
pub(crate) type Summary = (Reason, Scope, Option<Direction>, Vec<u32>, Option<String>);

#[derive(Clone, Debug)]
pub(crate) struct Model {
    pub(crate) hosts: u32,
    pub(crate) rails: u16,
    /// Hosts on a leaf switch. A pod has 16 leaves.
    pub(crate) leaf: u32,
    /// The share of the bandwidth that is left between leaves: always, and while many pairs run.
    pub(crate) between_leaves: f64,
    pub(crate) crowded: f64,
    /// The standard deviation of every figure, as a share of it.
    pub(crate) noise: f64,
    /// The share of measurements that something disturbs badly.
    pub(crate) outliers: f64,
    pub(crate) faults: Vec<Fault>,
    pub(crate) seed: u64,
}

impl Model {
    pub(crate) fn new(hosts: u32, rails: u16, seed: u64) -> Self {
        Self {
            hosts,
            rails,
            leaf: 32,
            between_leaves: 1.0,
            crowded: 1.0,
            noise: 0.015,
            outliers: 0.01,
            faults: Vec::new(),
            seed,
        }
    }

    /// Plants `count` faults of all kinds, each on hosts of its own. Rank 0 is the leader, and has none.
    pub(crate) fn plant(&mut self, count: usize) {
        use Direction::{Both, Receive, Send};

        let mut random = fastrand::Rng::with_seed(self.seed);
        // A sample is sure to hold the pair of two ranks that differ only in the lowest bit.
        let mut evens: Vec<u32> = (2..self.hosts - 1).step_by(2).collect();
        random.shuffle(&mut evens);
        let first_kind = random.usize(..16);
        for (index, &rank) in evens.iter().take(count).enumerate() {
            let rail = random.u16(..self.rails);
            let card =
                |direction, effect| Fault::Port { rank, rail: Some(rail), direction, effect };
            let pair = |direction, effect| Fault::Pair {
                ranks: [rank, rank + 1],
                rail,
                direction,
                effect,
            };
            self.faults.push(match (first_kind + index) % 16 {
                0 => card(Send, Effect::Slow(0.5)),
                1 => card(Receive, Effect::Slow(0.75)),
                2 => pair(Both, Effect::Slow(0.3)),
                3 => card(Both, Effect::Mtu),
                4 => Fault::Lost { rank, round: 3, loss: Loss::Died },
                5 => card(Both, Effect::Late(12.0)),
                6 => card(Receive, Effect::WrongBytes),
                7 => card(Both, Effect::Unreachable),
                8 => Fault::Port { rank, rail: None, direction: Both, effect: Effect::Slow(0.6) },
                9 => pair(Send, Effect::Mtu),
                10 => Fault::Lost { rank, round: 0, loss: Loss::Absent },
                11 => Fault::Down { rank, rail },
                12 => Fault::HalfRate { rank, rail },
                13 => Fault::SymbolErrors { rank, rail },
                14 if self.rails > 1 => Fault::Missing { rank, rail },
                _ => Fault::Lost { rank, round: 2, loss: Loss::Hung },
            });
        }
    }

    /// What a right report has.
    pub(crate) fn expected(&self) -> BTreeSet<Summary> {
        let whole = (self.rails == 1).then(|| device(0));
        let card = |reason, rank, rail| (reason, Scope::Card, None, vec![rank], Some(device(rail)));
        let summary = |&fault: &Fault| match fault {
            Fault::Port { rank, rail, direction, effect } => {
                let device = rail.map(device).or(whole.clone());
                let scope = if device.is_some() { Scope::Card } else { Scope::Host };
                (effect.reason(), scope, Some(direction), vec![rank], device)
            }
            Fault::Pair { ranks, rail, direction, effect } => {
                (effect.reason(), Scope::Pair, Some(direction), ranks.into(), Some(device(rail)))
            }
            Fault::Uplink { leaf, rail, effect } => {
                let ranks = (leaf * self.leaf..(leaf + 1) * self.leaf).collect();
                (effect.reason(), Scope::Group, None, ranks, Some(device(rail)))
            }
            Fault::Lost { rank, loss, .. } => match loss {
                Loss::Absent => (Reason::Absent, Scope::Host, None, vec![rank], None),
                Loss::Died => (Reason::Died, Scope::Host, None, vec![rank], whole.clone()),
                Loss::Hung => (Reason::Hung, Scope::Host, None, vec![rank], whole.clone()),
                Loss::Failed => (Reason::Failed, Scope::Host, None, vec![rank], whole.clone()),
            },
            Fault::Down { rank, rail } => card(Reason::Down, rank, rail),
            Fault::Missing { rank, rail } => card(Reason::MissingCard, rank, rail),
            Fault::HalfRate { rank, rail } => card(Reason::LowRate, rank, rail),
            Fault::SymbolErrors { rank, rail } => card(Reason::LinkErrors, rank, rail),
        };
        self.faults.iter().map(summary).collect()
    }

    pub(crate) fn run(&self, settings: Settings) -> Report {
        let mut by_rank = HashMap::<u32, Vec<Fault>>::new();
        for &fault in &self.faults {
            for rank in fault.ranks(self.leaf) {
                by_rank.entry(rank).or_default().push(fault);
            }
        }
        let faults_of = |rank| by_rank.get(&rank).map_or(&[][..], Vec::as_slice);
        let hosts: Vec<Host> =
            (0..self.hosts).map(|rank| self.host(rank, faults_of(rank))).collect();
        let mut test = Test::new(hosts.clone(), settings);
        let mut random = fastrand::Rng::with_seed(self.seed);

        let mut number = 0;
        self.strike(&mut test, number);
        while let Some(Round { pairs, .. }) = test.next_round() {
            number += 1;
            let is_crowded = 4 * pairs.len() > self.hosts as usize;
            for pair in &pairs {
                for (cards, sender) in pair.links.iter().flat_map(|cards| [(cards, 0), (cards, 1)])
                {
                    let ends = [pair.ranks[sender], pair.ranks[1 - sender]];
                    let name = &hosts[ends[0] as usize].cards[usize::from(cards[sender])].device;
                    let rail = name["mlx5_".len()..].parse().expect("a card of the model");
                    let faults = faults_of(ends[0]).iter().chain(faults_of(ends[1]));
                    let effects = faults.filter_map(|it| it.effect(ends, rail, number, self.leaf));
                    let outcome = self.measure(ends, effects, is_crowded, &mut random);
                    test.record(ends[0], ends[1], cards[sender], outcome);
                }
            }
            self.strike(&mut test, number);
        }
        test.finish()
    }

    /// Tells the rules of the faults that a leader would learn of by the end of this round.
    fn strike(&self, test: &mut Test, number: u32) {
        for &fault in &self.faults {
            match fault {
                // A rank that hangs is noticed a round late.
                Fault::Lost { rank, round, loss }
                    if round + u32::from(loss == Loss::Hung) == number =>
                {
                    test.lose(rank, loss, "");
                }
                Fault::SymbolErrors { rank, rail } => {
                    test.count_errors(rank, rail, "symbol_error", 7)
                }
                _ => {}
            }
        }
    }

    fn host(&self, rank: u32, faults: &[Fault]) -> Host {
        let card = |rail| Card {
            device: device(rail),
            kind: "InfiniBand".into(),
            bits_per_second: Some(BITS_PER_SECOND),
            down: None,
        };
        let mut cards: Vec<Card> = (0..self.rails).map(card).collect();
        for &fault in faults {
            match fault {
                Fault::Lost { round: 0, .. } => cards.clear(),
                Fault::Missing { rail, .. } => cards.retain(|card| card.device != device(rail)),
                Fault::Down { rail, .. } => {
                    cards[usize::from(rail)].down = Some("the port is down".into());
                }
                Fault::HalfRate { rail, .. } => {
                    cards[usize::from(rail)].bits_per_second = Some(BITS_PER_SECOND / 2);
                }
                _ => {}
            }
        }
        Host { name: format!("gpu{rank:04}"), machine: rank.into(), cards }
    }

    fn measure(
        &self,
        ends: [u32; 2],
        effects: impl Iterator<Item = Effect>,
        is_crowded: bool,
        random: &mut fastrand::Rng,
    ) -> Outcome {
        let [a, b] = ends.map(|rank| rank / self.leaf);
        let switches = 1 + 2 * u32::from(a != b) + 2 * u32::from(a / 16 != b / 16);
        let mut latency_us = 0.7 + 0.4 * f64::from(switches);
        let mut share = if a == b { 1.0 } else { self.between_leaves };
        if a != b && is_crowded {
            share *= self.crowded;
        }
        for effect in effects {
            match effect {
                Effect::Slow(most) => share = share.min(most),
                Effect::Late(more) => latency_us += more,
                Effect::Unreachable => return Outcome::Unreachable("no answer in 1 s".into()),
                Effect::Mtu => return Outcome::LargeLost,
                Effect::WrongBytes => return Outcome::WrongBytes,
            }
        }
        if random.f64() < self.outliers {
            share *= 0.2 + 0.7 * random.f64();
            latency_us *= 1.0 + 9.0 * random.f64();
        }
        // The sum of three even draws is nearly normal, with a deviation of one half.
        let mut jitter =
            || 1.0 + self.noise * 2.0 * (random.f64() + random.f64() + random.f64() - 1.5);
        Outcome::Passed {
            bytes_per_second: BYTES_PER_SECOND * share * jitter(),
            latency_us: latency_us * jitter(),
        }
    }
}

impl Fault {
    pub(crate) fn ranks(self, hosts_per_leaf: u32) -> std::ops::Range<u32> {
        match self {
            Self::Uplink { leaf, .. } => leaf * hosts_per_leaf..(leaf + 1) * hosts_per_leaf,
            Self::Pair { ranks: [rank, _], .. }
            | Self::Port { rank, .. }
            | Self::Lost { rank, .. }
            | Self::Down { rank, .. }
            | Self::Missing { rank, .. }
            | Self::HalfRate { rank, .. }
            | Self::SymbolErrors { rank, .. } => rank..rank + 1,
        }
    }

    /// What it does from `ends[0]` to `ends[1]`, one of which is among its `ranks`.
    fn effect(self, ends: [u32; 2], on: u16, number: u32, hosts_per_leaf: u32) -> Option<Effect> {
        let touches = |rank, direction| match direction {
            Direction::Send => ends[0] == rank,
            Direction::Receive => ends[1] == rank,
            Direction::Both => true,
        };
        match self {
            Self::Port { rank, rail, direction, effect } => {
                (rail.is_none_or(|rail| rail == on) && touches(rank, direction)).then_some(effect)
            }
            Self::Pair { ranks, rail, direction, effect } => {
                (rail == on && ends.contains(&ranks[1]) && touches(ranks[0], direction))
                    .then_some(effect)
            }
            Self::Uplink { rail, effect, .. } => (rail == on
                && ends[0] / hosts_per_leaf != ends[1] / hosts_per_leaf)
                .then_some(effect),
            Self::Lost { round, .. } => (number >= round).then_some(Effect::Unreachable),
            Self::HalfRate { rail, .. } => (rail == on).then_some(Effect::Slow(0.5)),
            Self::Down { .. } | Self::Missing { .. } | Self::SymbolErrors { .. } => None,
        }
    }
}

impl Effect {
    fn reason(self) -> Reason {
        match self {
            Self::Slow(_) => Reason::Slow,
            Self::Late(_) => Reason::HighLatency,
            Self::Unreachable => Reason::Unreachable,
            Self::Mtu => Reason::Mtu,
            Self::WrongBytes => Reason::WrongBytes,
        }
    }
}

fn device(rail: u16) -> String {
    format!("mlx5_{rail}")
}

pub(crate) fn found(report: &Report) -> BTreeSet<Summary> {
    let summaries = report.findings.iter().map(|finding| {
        let ranks = finding.suspects.iter().map(|suspect| suspect.rank).collect();
        let device = finding.suspects[0].device.clone();
        (finding.reason, finding.scope, finding.direction, ranks, device)
    });
    summaries.collect()
}
