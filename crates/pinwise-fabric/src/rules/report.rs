//! The result of a test.

use serde::Serialize;

use super::{
    Host, Status, blame, inventory,
    layout::{Layout, Port},
    log::Log,
    retest::{Retests, State},
    wording::{self, bandwidth},
};

/// What a test comes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Links were tested, and nothing was found.
    Healthy,
    /// There is a finding.
    Faulty,
    /// Nothing was found, but the test was cut short, or some rank had no link to test.
    Inconclusive,
}

/// What is wrong, the gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// Bytes arrived that were not sent.
    WrongBytes,
    /// The rank never joined.
    Absent,
    /// The rank's connection to the leader ended.
    Died,
    /// The rank stopped answering the leader.
    Hung,
    /// The rank said that it cannot go on.
    Failed,
    /// The host lacks a card that at least half of the hosts have.
    MissingCard,
    /// The port cannot be used.
    Down,
    /// Not even small messages pass.
    Unreachable,
    /// Small messages pass, and large ones do not.
    Mtu,
    /// Many of the port's links failed once, and passed later.
    Intermittent,
    /// The port has negotiated a lower rate than its like.
    LowRate,
    /// The bandwidth is low.
    Slow,
    /// The latency is high.
    HighLatency,
    /// A counter of the physical link's errors rose.
    LinkErrors,
    /// Another error counter rose far more than on other cards.
    PacketLoss,
}

/// What a fault is put on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scope {
    /// Every card of a rail.
    Rail,
    /// Cards that are good with each other, and bad with others.
    Group,
    /// A rank, or all of its cards.
    Host,
    /// One card, with its cable and switch port.
    Card,
    /// The path between two hosts.
    Pair,
}

/// Which way the traffic fails, as a suspect sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    /// What it sends.
    Send,
    /// What it receives.
    Receive,
    /// Both.
    Both,
}

impl Direction {
    pub(super) fn and(self, other: Self) -> Self {
        if self == other { self } else { Self::Both }
    }

    /// The same, as the other end sees it.
    pub fn reversed(self) -> Self {
        match self {
            Self::Send => Self::Receive,
            Self::Receive => Self::Send,
            Self::Both => Self::Both,
        }
    }
}

/// A rank, or one of its cards.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Suspect {
    /// The rank.
    pub rank: u32,
    /// The card. It is `None` for the whole of a host that has several, or none that is known.
    pub device: Option<String>,
}

impl Suspect {
    pub(super) fn host(rank: u32, layout: &Layout) -> Self {
        match &layout.hosts[rank as usize].cards[..] {
            [only] => Self { rank, device: Some(only.device.clone()) },
            _ => Self { rank, device: None },
        }
    }

    pub(super) fn card(port: Port, layout: &Layout) -> Self {
        Self { rank: port.rank, device: Some(layout.device(port).into()) }
    }
}

/// One fault.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Finding {
    /// What it is put on.
    pub scope: Scope,
    /// What is wrong.
    pub reason: Reason,
    /// As the first suspect sees it, where the fault has a direction.
    pub direction: Option<Direction>,
    /// One for a host or a card, two for a pair, and more for a group or a rail.
    pub suspects: Vec<Suspect>,
    /// What was seen. It may hold a peer's text.
    pub detail: String,
    /// What to do.
    pub remedy: &'static str,
}

impl Finding {
    pub(super) fn new(
        scope: Scope,
        reason: Reason,
        suspects: Vec<Suspect>,
        detail: String,
    ) -> Self {
        let remedy = wording::remedy(scope, reason);
        Self { scope, reason, direction: None, suspects, detail, remedy }
    }
}

/// How far an error counter of a card rose during the test.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CounterRise {
    /// The rank that read it.
    pub rank: u32,
    /// The card.
    pub device: String,
    /// The counter's name.
    pub counter: String,
    /// The rise.
    pub rise: u64,
}

/// A class of links that are compared with each other, and what its good ones reached in the survey.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Like {
    /// The link layer.
    pub kind: String,
    /// The rail, where the ports state no rate. Otherwise all rails of the kind and rate are alike.
    pub device: Option<String>,
    /// The ports' rate.
    pub port_bits_per_second: Option<u64>,
    /// Whether both ends are on one machine.
    pub same_host: bool,
    /// The median bandwidth.
    pub median_bytes_per_second: f32,
    /// The median latency.
    pub median_us: f32,
    /// A link below this was suspect.
    pub min_bytes_per_second: f32,
    /// A link above this was suspect.
    pub max_us: f32,
}

/// One direction of one test of a link.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Measurement<'a> {
    /// From 1.
    pub round: u32,
    /// Whether it came after the survey.
    pub retest: bool,
    /// The rank that sent.
    pub from: u32,
    /// The rank that received.
    pub to: u32,
    /// The index in [`Report::rails`].
    pub rail: u16,
    /// The index in [`Report::likes`].
    pub like: u16,
    /// What came of it.
    pub result: Status,
    /// The bandwidth, if it passed.
    pub bytes_per_second: Option<f32>,
    /// The latency, if it passed.
    pub latency_us: Option<f32>,
    /// Why it was unreachable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'a str>,
}

/// What [`Test`](super::Test) knows of the run itself.
#[derive(Debug)]
pub(super) struct Run {
    pub(super) is_complete: bool,
    pub(super) is_sample: bool,
    pub(super) rounds: u32,
    pub(super) counters: Vec<CounterRise>,
}

/// The findings of a test, and every measurement.
#[derive(Debug)]
pub struct Report {
    /// What the test comes to.
    pub verdict: Verdict,
    /// The faults, the gravest first.
    pub findings: Vec<Finding>,
    /// What the test could not see, and what it saw that is no fault. They may hold a peer's text.
    pub notes: Vec<String>,
    /// The classes of links.
    pub likes: Vec<Like>,
    /// Every error counter that rose.
    pub counters: Vec<CounterRise>,
    /// Whether the test ran to its end.
    pub is_complete: bool,
    /// Whether the survey was of a sample of the pairs.
    pub is_sample: bool,
    /// The rounds of the survey.
    pub survey_rounds: u32,
    /// The rounds after it.
    pub retest_rounds: u32,
    layout: Layout,
    log: Log,
}

impl Report {
    pub(super) fn new(layout: Layout, log: Log, retests: Retests, run: Run) -> Self {
        let mut notes = Vec::new();
        let mut findings = inventory::lost(&layout);
        findings.extend(inventory::cards(&layout, &mut notes));
        findings.extend(inventory::counters(&layout, &log, &run.counters));
        findings.extend(blame::findings(&layout, &log, &retests));
        findings.sort_by(|a, b| {
            (a.reason, a.scope, &a.suspects).cmp(&(b.reason, b.scope, &b.suspects))
        });

        let mut is_tested = vec![false; layout.hosts.len()];
        for link in log.links.iter().filter(|link| link.is_measured()) {
            for rank in link.ranks {
                is_tested[rank as usize] = true;
            }
        }
        let verdict = if !findings.is_empty() {
            Verdict::Faulty
        } else if run.is_complete && !is_tested.is_empty() && !is_tested.contains(&false) {
            Verdict::Healthy
        } else {
            Verdict::Inconclusive
        };

        let survey_rounds = log.links[..log.surveyed].last().map_or(0, |link| link.round);
        let mut report = Self {
            verdict,
            findings,
            notes,
            likes: likes(&layout, &retests),
            counters: run.counters,
            is_complete: run.is_complete,
            is_sample: run.is_sample,
            survey_rounds,
            retest_rounds: run.rounds - survey_rounds,
            layout,
            log,
        };
        report.note_limits(&is_tested);
        report.note_figures(&retests);
        report
    }

    /// Says what this test could not see.
    fn note_limits(&mut self, is_tested: &[bool]) {
        let tested = is_tested.iter().filter(|&&is_tested| is_tested).count();
        let machines = self.layout.hosts.iter().zip(is_tested).filter(|(_, tested)| **tested);
        let mut machines: Vec<u64> = machines.map(|(host, _)| host.machine).collect();
        machines.sort_unstable();
        machines.dedup();
        let mut note = |text: &str| self.notes.push(text.into());
        if !self.is_complete {
            note("the test was cut short, so some links were not tested, or not tested again");
        } else if tested == 0 {
            note("no link was tested: that takes two ranks with a working card on the same rail");
        } else if self.verdict == Verdict::Inconclusive {
            note(&format!("{} ranks had no link that was tested", is_tested.len() - tested));
        }
        match machines.len() {
            1 => note("all ranks are on one host, so no cable or switch was tested"),
            2 => note(
                "with two hosts a fault cannot be put on either, and a link that is slow both ways shows only beside another rail or --min-bandwidth",
            ),
            _ => {}
        }
        if self.is_sample {
            note(
                "a sample finds any bad host or card, but few bad pairs; --all-pairs tests them all",
            );
        }
    }

    /// Says what is odd about the figures, but no fault.
    fn note_figures(&mut self, retests: &Retests) {
        for (like, norm) in self.likes.iter().zip(&retests.norms.classes) {
            if like.same_host || norm.best == 0.0 {
                continue;
            }
            if norm.has_tiers() {
                self.notes.push(format!(
                    "cards reach {} with their best partner, but a quarter of the links only {}, as between switches or on a busy fabric",
                    bandwidth(norm.best),
                    bandwidth(norm.usual),
                ));
            }
            if let Some(rate) = like.port_bits_per_second.map(|rate| rate as f64)
                && f64::from(norm.best) * 8.0 < rate / 2.0
            {
                self.notes.push(format!(
                    "even good cards reach only {} of their {}; what all have in common is no finding without --min-bandwidth",
                    bandwidth(norm.best),
                    wording::bit_rate(rate),
                ));
            }
        }
        let unsettled = retests.cases.iter().filter(|case| {
            case.state == State::Open
                && !case.stands()
                && case.is_alive(&self.layout)
                && !retests.has_cause(case.subject, |port| port.stands())
        });
        let unsettled = unsettled.count();
        if unsettled > 0 {
            self.notes.push(format!("{unsettled} doubtful figures were not retested to the end"));
        }
    }

    /// Whether links were tested, and nothing was found.
    pub fn healthy(&self) -> bool {
        self.verdict == Verdict::Healthy
    }

    /// The hosts, by rank.
    pub fn hosts(&self) -> &[Host] {
        &self.layout.hosts
    }

    /// The name that most hosts have for each rail's card.
    pub fn rails(&self) -> impl ExactSizeIterator<Item = &str> {
        self.layout.rails.iter().map(|card| card.device.as_str())
    }

    /// The rail of a rank's card, by its index in [`Host::cards`].
    pub fn rail_of(&self, rank: u32, card: u16) -> Option<u16> {
        self.layout.rail_of(rank, card)
    }

    /// Whether a rank stayed to the end.
    pub fn stayed(&self, rank: u32) -> bool {
        self.layout.is_alive(rank)
    }

    /// Every measurement, in the order of the rounds.
    pub fn measurements(&self) -> impl Iterator<Item = Measurement<'_>> {
        let entries = self.log.entries();
        let entries = entries.filter(|&it| self.log.reading(it).status != Status::NotMeasured);
        entries.map(|entry| {
            let link = &self.log.links[entry.link];
            let reading = self.log.reading(entry);
            let [from, to] = self.log.ends(entry);
            Measurement {
                round: link.round,
                retest: entry.link >= self.log.surveyed,
                from: from.rank,
                to: to.rank,
                rail: link.rail,
                like: link.class,
                result: reading.status,
                bytes_per_second: reading.bandwidth(),
                latency_us: reading.latency(),
                error: self.log.error(entry),
            }
        })
    }
}

fn likes(layout: &Layout, retests: &Retests) -> Vec<Like> {
    let likes = (0..).zip(&layout.classes).map(|(id, class)| {
        let norm = retests.norms.of(id);
        let rail = &layout.rails[usize::from(class.rail)];
        Like {
            kind: rail.kind.clone(),
            device: class.bits_per_second.is_none().then(|| rail.device.clone()),
            port_bits_per_second: class.bits_per_second,
            same_host: class.is_local,
            median_bytes_per_second: norm.median,
            median_us: norm.median_latency_us,
            min_bytes_per_second: norm.floor(norm.usual),
            max_us: norm.ceiling(norm.latency_us),
        }
    });
    likes.collect()
}
