//! Every measurement, in 20 bytes each.

use std::{collections::HashMap, ops::Range};

use serde::Serialize;

use super::{
    Outcome,
    layout::{Layout, Port},
    schedule::Job,
};

/// How many errors' texts are kept. A fabric that is dead has millions, all alike.
const MOST_ERRORS: usize = 100_000;

/// What came of one direction of a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// No outcome was recorded.
    #[default]
    NotMeasured,
    /// The bytes arrived, and were right.
    Passed,
    /// Bytes arrived that were not sent.
    WrongBytes,
    /// Small messages passed, and large ones did not.
    Mtu,
    /// Not even small messages passed.
    Unreachable,
}

/// One direction of a link. The figures count only if it has passed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reading {
    pub(super) status: Status,
    pub(super) bytes_per_second: f32,
    pub(super) latency_us: f32,
}

impl Reading {
    pub(super) fn bandwidth(&self) -> Option<f32> {
        (self.status == Status::Passed).then_some(self.bytes_per_second)
    }

    pub(super) fn latency(&self) -> Option<f32> {
        (self.status == Status::Passed).then_some(self.latency_us)
    }

    pub(super) fn has_failed(&self) -> bool {
        !matches!(self.status, Status::Passed | Status::NotMeasured)
    }
}

/// One test of a link.
#[derive(Debug)]
pub(super) struct Link {
    pub(super) ranks: [u32; 2],
    pub(super) rail: u16,
    pub(super) class: u16,
    pub(super) round: u32,
    /// By the index in `ranks` of the sender.
    pub(super) readings: [Reading; 2],
}

impl Link {
    pub(super) fn ports(&self) -> [Port; 2] {
        self.ranks.map(|rank| Port { rank, rail: self.rail })
    }

    /// A round trip crosses both directions, so the lower of the two figures is the less disturbed.
    pub(super) fn latency(&self) -> Option<f32> {
        self.readings.iter().filter_map(Reading::latency).reduce(f32::min)
    }

    pub(super) fn is_measured(&self) -> bool {
        self.readings.iter().any(|reading| reading.status != Status::NotMeasured)
    }

    pub(super) fn is_alive(&self, layout: &Layout) -> bool {
        self.ranks.iter().all(|&rank| layout.is_alive(rank))
    }
}

/// Where a [`Reading`] is in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Entry {
    pub(super) link: usize,
    /// The index in the link's `ranks` of the sender.
    pub(super) sender: usize,
}

#[derive(Debug)]
pub(super) struct Log {
    pub(super) links: Vec<Link>,
    /// How many of `links` are the survey's. The rest are retests.
    pub(super) surveyed: usize,
    errors: HashMap<Entry, String>,
    /// Each rank's links in the current round.
    current: Vec<Range<usize>>,
}

impl Log {
    pub(super) fn new(ranks: usize) -> Self {
        Self { links: Vec::new(), surveyed: 0, errors: HashMap::new(), current: vec![0..0; ranks] }
    }

    pub(super) fn open_round(
        &mut self,
        jobs: &[Job],
        round: u32,
        retest: bool,
        layout: &mut Layout,
    ) {
        for &Job { ranks, ref rails } in jobs {
            let start = self.links.len();
            for &rail in rails {
                let class = layout.class_id(ranks, rail);
                self.links.push(Link { ranks, rail, class, round, readings: Default::default() });
            }
            for rank in ranks {
                self.current[rank as usize] = start..self.links.len();
            }
        }
        if !retest {
            self.surveyed = self.links.len();
        }
    }

    pub(super) fn close_round(&mut self) {
        self.current.fill(0..0);
    }

    pub(super) fn record(&mut self, from: u32, to: u32, rail: u16, outcome: Outcome) {
        let mut current = self.current[from as usize].clone();
        let Some(link) = current.find(|&link| self.links[link].rail == rail) else { return };
        let ranks = self.links[link].ranks;
        let sender = usize::from(ranks[1] == from);
        if ranks[1 - sender] != to {
            return;
        }
        let failed = |status| Reading { status, ..Reading::default() };
        self.links[link].readings[sender] = match outcome {
            Outcome::Passed { bytes_per_second, latency_us } => {
                let figures = [bytes_per_second as f32, latency_us as f32];
                if !figures.iter().all(|figure| figure.is_finite() && *figure >= 0.0) {
                    return;
                }
                let [bytes_per_second, latency_us] = figures;
                Reading { status: Status::Passed, bytes_per_second, latency_us }
            }
            Outcome::WrongBytes => failed(Status::WrongBytes),
            Outcome::LargeLost => failed(Status::Mtu),
            Outcome::Unreachable(error) => {
                if self.errors.len() < MOST_ERRORS {
                    self.errors.insert(Entry { link, sender }, shortened(&error));
                }
                failed(Status::Unreachable)
            }
        };
    }

    /// Drops what was recorded of a rank's pair in the current round.
    pub(super) fn forget_current(&mut self, rank: u32) {
        for link in self.current[rank as usize].clone() {
            self.links[link].readings = Default::default();
        }
    }

    pub(super) fn reading(&self, entry: Entry) -> &Reading {
        &self.links[entry.link].readings[entry.sender]
    }

    /// The sender's port and the receiver's.
    pub(super) fn ends(&self, entry: Entry) -> [Port; 2] {
        let ports = self.links[entry.link].ports();
        [ports[entry.sender], ports[1 - entry.sender]]
    }

    pub(super) fn error(&self, entry: Entry) -> Option<&str> {
        let is_current = self.reading(entry).status == Status::Unreachable;
        is_current.then(|| self.errors.get(&entry))?.map(String::as_str)
    }

    /// Both directions of every link, in the order of their rounds.
    pub(super) fn entries(&self) -> impl Iterator<Item = Entry> + use<> {
        (0..self.links.len()).flat_map(|link| [0, 1].map(|sender| Entry { link, sender }))
    }

    /// The survey's links with their indices, but for those of lost ranks, which may have been failing.
    pub(super) fn survey(&self, layout: &Layout) -> impl Iterator<Item = (usize, &Link)> {
        let links = self.links[..self.surveyed].iter().enumerate();
        links.filter(|(_, link)| link.is_alive(layout) && link.is_measured())
    }
}

/// A peer's text, cut to a length that is safe to keep many of.
pub(super) fn shortened(text: &str) -> String {
    text.chars().take(300).collect()
}
