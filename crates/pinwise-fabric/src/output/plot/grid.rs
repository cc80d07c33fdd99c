//! The cells of the heat maps. With many hosts a cell is a block of them, and shows the worst that is in it.

use std::{collections::HashMap, iter};

use crate::rules::{Measurement, Reason, Report, Status};

/// The most rows of a map. More would be too thin to point at.
const MOST_ROWS: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Cell {
    #[default]
    Untested,
    /// `merit` is 1 for the median of its like, and less for worse.
    Figure {
        merit: f32,
        value: f32,
    },
    /// The card is missing or down, or its rank is lost.
    Gone,
    Failed(Status),
}

impl Cell {
    fn merit(self) -> f32 {
        match self {
            Self::Untested => f32::MAX,
            Self::Figure { merit, .. } => merit,
            Self::Gone => -1.0,
            Self::Failed(Status::WrongBytes) => -3.0,
            Self::Failed(_) => -2.0,
        }
    }

    fn keep_worse(&mut self, other: Self) {
        if other.merit() < self.merit() {
            *self = other;
        }
    }

    /// No success outweighs wrong bytes.
    fn keep_better(&mut self, other: Self) {
        let wrong = Self::Failed(Status::WrongBytes);
        let is_better = other.merit() > self.merit() && *self != wrong;
        if is_better || *self == Self::Untested || other == wrong {
            *self = other;
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Metric {
    Bandwidth,
    Latency,
}

impl Metric {
    /// Every measurement with its cell. A round trip crosses both directions, so both show the lower latency.
    fn cells(self, report: &Report) -> impl Iterator<Item = (Measurement<'_>, Cell)> {
        let mut measurements = report.measurements().peekable();
        let links = iter::from_fn(move || {
            let first = measurements.next()?;
            let reverse = (first.round, first.rail, first.to);
            let second = measurements.next_if(|it| (it.round, it.rail, it.from) == reverse);
            Some([Some(first), second])
        });
        links.flat_map(move |link| {
            let lowest = link.iter().flatten().filter_map(|it| it.latency_us).reduce(f32::min);
            link.into_iter()
                .flatten()
                .map(move |it| (it, self.cell(&Measurement { latency_us: lowest, ..it }, report)))
        })
    }

    fn cell(self, measurement: &Measurement<'_>, report: &Report) -> Cell {
        let like = &report.likes[usize::from(measurement.like)];
        let (Some(bandwidth), Some(latency)) =
            (measurement.bytes_per_second, measurement.latency_us)
        else {
            return Cell::Failed(measurement.result);
        };
        let (merit, value) = match self {
            Self::Bandwidth => (bandwidth / like.median_bytes_per_second, bandwidth),
            // On a software device, latencies that are many times the median can be normal.
            Self::Latency if latency <= like.max_us => {
                ((like.median_us / latency).max(1.0), latency)
            }
            Self::Latency => (like.median_us / latency, latency),
        };
        Cell::Figure { merit: if merit.is_finite() { merit } else { 1.0 }, value }
    }
}

#[derive(Debug)]
pub(super) struct Grid {
    pub(super) hosts_per_row: usize,
    /// By the sender's row and the receiver's: the worst link.
    pub(super) pairs: Vec<Vec<Cell>>,
    /// By row and rail: the worst card, each at its best when sending and when receiving.
    pub(super) cards: Vec<Vec<[Cell; 2]>>,
}

impl Grid {
    pub(super) fn new(report: &Report, metric: Metric) -> Self {
        let hosts = report.hosts().len();
        let rails = report.rails().len();
        // A power of two keeps the hosts of a switch together.
        let hosts_per_row = hosts.div_ceil(MOST_ROWS).next_power_of_two();
        let rows = hosts.div_ceil(hosts_per_row);
        let row = |rank: u32| rank as usize / hosts_per_row;

        // A link that was tested again counts at its best, so that noise which was cleared does not show.
        let key = |it: &Measurement<'_>| (it.from, it.to, it.rail);
        let retests = report.measurements().filter(|it| it.retest);
        let mut retested: HashMap<_, _> = retests.map(|it| (key(&it), Cell::Untested)).collect();
        for (measurement, cell) in metric.cells(report) {
            if let Some(best) = retested.get_mut(&key(&measurement)) {
                best.keep_better(cell);
            }
        }

        let mut pairs = vec![vec![Cell::Untested; rows]; rows];
        let mut ports = vec![vec![[Cell::Untested; 2]; rails]; hosts];
        for (measurement, cell) in metric.cells(report) {
            let Measurement { from, to, rail, .. } = measurement;
            let cell = retested.get(&key(&measurement)).copied().unwrap_or(cell);
            pairs[row(from)][row(to)].keep_worse(cell);
            // A link within a host would hide a bad cable.
            let is_local = report.likes[usize::from(measurement.like)].same_host;
            if !is_local || report.likes.iter().all(|like| like.same_host) {
                for (side, rank) in [from, to].into_iter().enumerate() {
                    let port = &mut ports[rank as usize][usize::from(rail)][side];
                    if *port == Cell::Untested || cell.merit() > port.merit() {
                        *port = cell;
                    }
                }
            }
        }
        mark_gone(report, &mut ports);

        let mut cards = vec![vec![[Cell::Untested; 2]; rails]; rows];
        for (rank, ports) in (0..).zip(ports) {
            let worst = cards[row(rank)].iter_mut().flatten();
            for (worst, cell) in worst.zip(ports.into_iter().flatten()) {
                worst.keep_worse(cell);
            }
        }
        Self { hosts_per_row, pairs, cards }
    }
}

fn mark_gone(report: &Report, ports: &mut [Vec<[Cell; 2]>]) {
    for (rank, ports) in (0..).zip(ports.iter_mut()) {
        let cards = &report.hosts()[rank as usize].cards;
        if !report.stayed(rank) || cards.is_empty() {
            ports.fill([Cell::Gone; 2]);
        }
        for (index, _) in (0..).zip(cards).filter(|(_, card)| card.down.is_some()) {
            if let Some(rail) = report.rail_of(rank, index) {
                ports[usize::from(rail)] = [Cell::Gone; 2];
            }
        }
    }
    let missing = report.findings.iter().filter(|it| it.reason == Reason::MissingCard);
    for suspect in missing.flat_map(|finding| &finding.suspects) {
        if let Some(rail) = report.rails().position(|it| Some(it) == suspect.device.as_deref()) {
            ports[suspect.rank as usize][rail] = [Cell::Gone; 2];
        }
    }
}
