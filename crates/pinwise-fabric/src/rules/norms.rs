//! What is normal for each class of links, learned from the survey.
//!
//! Switch tiers make the figures of a healthy fabric fall into several clusters, so there are two yardsticks.
//! A bad port caps all of its links, so its *best* link is held against the other ports' best. A single link
//! may cross every tier, so it is held against the slow quarter of the links.

use super::{
    Settings,
    layout::{Layout, Port},
    log::{Link, Log},
};

/// The share of its yardstick by which a bandwidth may fall short, on a steady and on a noisy fabric.
const MARGINS: [f32; 2] = [0.10, 0.35];
/// The same within one machine, where the scheduler decides more than the device does.
const LOCAL_MARGIN: f32 = 0.6;
/// How many times the usual latency is still normal, on a steady and on a noisy fabric.
const LATENCY_FACTORS: [f32; 2] = [2.0, 8.0];
/// What waking a thread may add to the latency of a software device.
const SOFTWARE_SLACK_US: f32 = 500.0;
/// A link within one switch has at most this many times the latency that ports have to their nearest.
const NEAR: f32 = 1.25;
/// With fewer figures than this, one bad pair could be a whole quarter, so the median is the yardstick.
const FEW: usize = 40;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Norm {
    /// What a good port reaches with its best partner.
    pub(super) best: f32,
    /// What three quarters of the links between good ports reach.
    pub(super) usual: f32,
    pub(super) median: f32,
    /// What three quarters of the links between good ports stay within.
    pub(super) latency_us: f32,
    pub(super) median_latency_us: f32,
    /// What a port has to its nearest partner.
    pub(super) near_latency_us: f32,
    margin: f32,
    latency_factor: f32,
    latency_slack_us: f32,
    min_bytes_per_second: Option<f32>,
    max_latency_us: Option<f32>,
}

impl Norm {
    /// The least bandwidth that passes beside `yardstick`.
    pub(super) fn floor(&self, yardstick: f32) -> f32 {
        self.relative_floor(yardstick).max(self.min_bytes_per_second.unwrap_or(0.0))
    }

    pub(super) fn relative_floor(&self, yardstick: f32) -> f32 {
        yardstick * (1.0 - self.margin)
    }

    /// The highest latency that passes beside `yardstick`.
    pub(super) fn ceiling(&self, yardstick: f32) -> f32 {
        self.relative_ceiling(yardstick).min(self.max_latency_us.unwrap_or(f32::MAX))
    }

    pub(super) fn relative_ceiling(&self, yardstick: f32) -> f32 {
        yardstick * self.latency_factor + self.latency_slack_us
    }

    pub(super) fn is_near(&self, latency_us: f32) -> bool {
        latency_us <= self.near_latency_us * NEAR
    }

    /// Whether many links between good ports are slower than a good port can be.
    pub(super) fn has_tiers(&self) -> bool {
        self.usual < self.relative_floor(self.best)
    }
}

/// What one port reached in the survey, in the class of links that asks the most of it.
#[derive(Clone, Debug, Default)]
pub(super) struct Record {
    pub(super) class: Option<u16>,
    /// Its links of that class, as indices in the log.
    pub(super) links: Vec<u32>,
    /// The most that it sent, and the most that it received.
    pub(super) best: [Option<f32>; 2],
    pub(super) latency_us: Option<f32>,
}

#[derive(Debug, Default)]
pub(super) struct Norms {
    /// By class.
    pub(super) classes: Vec<Norm>,
    /// By [`Layout::index`].
    pub(super) records: Vec<Record>,
}

impl Norms {
    pub(super) fn new(layout: &Layout, log: &Log, settings: &Settings) -> Self {
        let mut norms = Self { classes: Vec::new(), records: records(layout, log) };
        for class in 0..layout.classes.len() {
            let norm = norms.learn(class as u16, layout, log);
            norms.classes.push(Norm {
                min_bytes_per_second: settings.min_bytes_per_second.map(|least| least as f32),
                max_latency_us: settings.max_latency_us.map(|most| most as f32),
                ..norm
            });
        }
        norms
    }

    /// The norm of a class. One that only a retest has met has none, and everything passes it.
    pub(super) fn of(&self, class: u16) -> Norm {
        let lenient = Norm { latency_slack_us: f32::MAX, ..Norm::default() };
        self.classes.get(usize::from(class)).copied().unwrap_or(lenient)
    }

    fn learn(&self, id: u16, layout: &Layout, log: &Log) -> Norm {
        let class = layout.classes[usize::from(id)];
        let links = || log.survey(layout).map(|(_, link)| link).filter(|link| link.class == id);
        let records = || self.records.iter().filter(|record| record.class == Some(id));

        // The two directions of a link cross the same tiers, so their difference is noise.
        let bandwidth_noise = noise(links().map(|link| link.readings.map(|it| it.bandwidth())));
        let latency_noise = noise(links().map(|link| link.readings.map(|it| it.latency())));
        let margin = (3.0 * bandwidth_noise).clamp(MARGINS[0], MARGINS[1]);
        let is_software = class.bits_per_second.is_none() || class.is_local;
        let mut bests: Vec<f32> = records().flat_map(|record| record.best).flatten().collect();
        let mut nearest: Vec<f32> = records().filter_map(|record| record.latency_us).collect();
        let mut norm = Norm {
            best: quantile(&mut bests, 0.75).unwrap_or(0.0),
            near_latency_us: quantile(&mut nearest, 0.49).unwrap_or(0.0),
            margin: if class.is_local { LOCAL_MARGIN } else { margin },
            latency_factor: (2.0 * (4.0 * latency_noise).exp())
                .clamp(LATENCY_FACTORS[0], LATENCY_FACTORS[1]),
            latency_slack_us: if is_software { SOFTWARE_SLACK_US } else { 0.0 },
            ..Norm::default()
        };

        // The links of ports that look bad must not lower the yardstick for single links.
        let record = |port: Port| {
            Some(&self.records[layout.index(port)]).filter(|record| record.class == Some(id))
        };
        let is_slow = |port, side: usize| {
            record(port).is_some_and(|it| it.best[side] < Some(norm.relative_floor(norm.best)))
        };
        let far = Some(norm.relative_ceiling(norm.near_latency_us));
        let is_far = |port| record(port).is_some_and(|record| record.latency_us > far);
        let mut bandwidths = Vec::new();
        let mut latencies = Vec::new();
        for link in links() {
            let ports = link.ports();
            for sender in [0, 1] {
                if !is_slow(ports[sender], 0) && !is_slow(ports[1 - sender], 1) {
                    bandwidths.extend(link.readings[sender].bandwidth());
                }
            }
            if !ports.into_iter().any(is_far) {
                latencies.extend(link.latency());
            }
        }
        let slow_share = if bandwidths.len() < FEW { 0.5 } else { 0.25 };
        let far_share = if 2 * latencies.len() < FEW { 0.49 } else { 0.75 };
        norm.usual = quantile(&mut bandwidths, slow_share).unwrap_or(norm.best);
        norm.median = quantile(&mut bandwidths, 0.5).unwrap_or(norm.best);
        norm.latency_us = quantile(&mut latencies, far_share).unwrap_or(norm.near_latency_us);
        norm.median_latency_us = quantile(&mut latencies, 0.5).unwrap_or(norm.near_latency_us);
        norm
    }
}

fn records(layout: &Layout, log: &Log) -> Vec<Record> {
    // A link over a cable shows more of a port than one within the machine, and a fast one more than a slow.
    let demand = |class: u16| {
        let class = layout.classes[usize::from(class)];
        (!class.is_local, class.bits_per_second)
    };
    let mut records = vec![Record::default(); layout.port_count()];
    for (index, link) in log.survey(layout) {
        for (end, port) in link.ports().into_iter().enumerate() {
            let record = &mut records[layout.index(port)];
            if record.class.map(demand) < Some(demand(link.class)) {
                *record = Record { class: Some(link.class), ..Record::default() };
            }
            if record.class == Some(link.class) {
                record.add(index, link, end);
            }
        }
    }
    records
}

impl Record {
    fn add(&mut self, index: usize, link: &Link, end: usize) {
        self.links.push(index as u32);
        for (best, sender) in self.best.iter_mut().zip([end, 1 - end]) {
            *best = best.iter().copied().chain(link.readings[sender].bandwidth()).reduce(f32::max);
        }
        self.latency_us = self.latency_us.into_iter().chain(link.latency()).reduce(f32::min);
    }
}

/// The relative standard deviation of a figure, from pairs that should be equal. For normal noise it is
/// within 5% of the median difference, which outliers do not move.
fn noise(pairs: impl Iterator<Item = [Option<f32>; 2]>) -> f32 {
    let differences = pairs.filter_map(|[a, b]| Some((a? / b?).ln().abs()));
    let mut differences: Vec<f32> = differences.filter(|it| it.is_finite()).collect();
    quantile(&mut differences, 0.49).unwrap_or(0.0)
}

/// The value that `share` of `values` are below. It reorders them.
pub(super) fn quantile(values: &mut [f32], share: f32) -> Option<f32> {
    let last = values.len().checked_sub(1)?;
    let index = ((last as f32 * share).round() as usize).min(last);
    Some(*values.select_nth_unstable_by(index, f32::total_cmp).1)
}
