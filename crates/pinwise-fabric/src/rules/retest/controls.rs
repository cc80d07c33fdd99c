//! Good links that are tested beside the suspects, to learn what a link reaches without the survey's crowd.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{Case, MOST_PASSES, case::Yardsticks};
use crate::rules::{
    layout::{Layout, Port},
    log::Log,
    norms::{Norm, Norms, quantile},
    schedule::Jobs,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    /// Links as fast as a port can be.
    Best,
    /// Links of the slow quarter, where that is slower.
    Usual,
}

#[derive(Debug, Default)]
struct Group {
    /// Ranks and rail. Each pass takes another, so that one odd link decides nothing.
    candidates: Vec<([u32; 2], u16)>,
    planned: Option<([u32; 2], u16)>,
    bandwidths: Vec<f32>,
    latency_us: f32,
}

#[derive(Debug, Default)]
pub(super) struct Controls {
    /// By class and tier.
    groups: BTreeMap<(u16, Tier), Group>,
    /// By class, the bandwidths of what was retested only because it shares a link with a suspect.
    bystanders: BTreeMap<u16, Vec<f32>>,
}

impl Controls {
    pub(super) fn new(layout: &Layout, log: &Log, norms: &Norms, suspect: &HashSet<Port>) -> Self {
        let mut controls = Self::default();
        for (_, link) in log.survey(layout) {
            let norm = norms.of(link.class);
            let [Some(a), Some(b)] = link.readings.map(|it| it.bandwidth()) else { continue };
            let tier = if a.min(b) >= norm.relative_floor(norm.best) {
                Tier::Best
            } else if norm.has_tiers()
                && a.min(b) >= norm.relative_floor(norm.usual)
                && norm.relative_floor(a.max(b)) <= norm.usual
            {
                Tier::Usual
            } else {
                continue;
            };
            let candidates = &mut controls.groups.entry((link.class, tier)).or_default().candidates;
            if candidates.len() < MOST_PASSES
                && candidates.iter().all(|(ranks, _)| *ranks != link.ranks)
                && link.ports().iter().all(|port| !suspect.contains(port))
                && link.latency() <= Some(norm.relative_ceiling(norm.latency_us))
            {
                candidates.push((link.ranks, link.rail));
            }
        }
        controls
    }

    /// Adds the controls of `classes` to a pass.
    pub(super) fn plan(
        &mut self,
        classes: &BTreeSet<u16>,
        pass: usize,
        layout: &Layout,
        jobs: &mut Jobs,
    ) {
        for ((class, _), group) in &mut self.groups {
            group.candidates.retain(|(ranks, _)| ranks.iter().all(|&rank| layout.is_alive(rank)));
            if classes.contains(class) && !group.candidates.is_empty() {
                let (ranks, rail) = group.candidates[pass % group.candidates.len()];
                jobs.add(ranks, rail);
                group.planned = Some((ranks, rail));
            }
        }
    }

    /// Takes the results of a pass, in which `find` gives a link's index in the log.
    pub(super) fn learn(&mut self, log: &Log, find: impl Fn([u32; 2], u16) -> Option<usize>) {
        for group in self.groups.values_mut() {
            if let Some(link) = group.planned.take().and_then(|(ranks, rail)| find(ranks, rail)) {
                let link = &log.links[link];
                group.bandwidths.extend(link.readings.iter().filter_map(|it| it.bandwidth()));
                group.latency_us = group.latency_us.max(link.latency().unwrap_or(0.0));
            }
        }
    }

    pub(super) fn add_bystander(&mut self, class: u16, bandwidth: f32) {
        self.bystanders.entry(class).or_default().push(bandwidth);
    }

    /// `nearest` is the lowest latency of the case's retests.
    pub(super) fn yardsticks(
        &mut self,
        case: &Case,
        norm: &Norm,
        nearest: Option<f32>,
    ) -> Yardsticks {
        if case.subject.is_latency() {
            let groups = self.groups.range((case.class, Tier::Best)..=(case.class, Tier::Usual));
            let fair = groups.map(|(_, group)| group.latency_us).fold(norm.latency_us, f32::max);
            return Yardsticks { strict: norm.latency_us, fair };
        }
        // A port that has no good partner on its switch reaches only what links between switches do.
        let is_alone = nearest.is_some_and(|latency| !norm.is_near(latency));
        let is_port = case.subject.is_port();
        let tier =
            if norm.has_tiers() && (is_alone || !is_port) { Tier::Usual } else { Tier::Best };
        let surveyed = if is_port && tier == Tier::Best { norm.best } else { norm.usual };

        // If no link was usual in both directions, the survey's slow quarter was noise and no tier.
        let tier = if self.groups.contains_key(&(case.class, tier)) { tier } else { Tier::Best };
        let group = self.groups.get_mut(&(case.class, tier));
        let mut measured = group.and_then(|group| quantile(&mut group.bandwidths, 0.49));
        if measured.is_none() && !norm.has_tiers() {
            let bystanders = self.bystanders.get_mut(&case.class);
            measured = bystanders.and_then(|bandwidths| quantile(bandwidths, 0.49));
        }
        let fair = measured.unwrap_or(surveyed);
        Yardsticks { strict: fair.max(surveyed), fair }
    }
}
