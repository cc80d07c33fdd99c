//! Tests suspects again until each is cleared or confirmed.
//!
//! A *pass* tests each open case once, and beside them a *control*: a link that was good in the survey. Alone, a
//! link may be much faster than in the survey's crowd, so only a control says what to expect of it. One good
//! result clears a case, since noise only ever makes a link look worse.

mod case;
mod controls;

use std::collections::{BTreeSet, HashMap, HashSet};

pub(super) use self::case::{Case, State};
use self::controls::Controls;
use super::{
    Reason, Settings, Status,
    layout::{Layout, Port},
    log::Log,
    norms::Norms,
    schedule::{self, Job, Jobs},
    screen::{self, Lead, Subject},
};

/// These two bound the retests, however much is bad. Cases share rounds if there are more than a pass has.
const MOST_PASSES: usize = 6;
const ROUNDS_PER_PASS: usize = 8;
/// How many pairs share a round of the first pass, if more do not have to.
const PAIRS_AT_FIRST: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Retests {
    pub(super) norms: Norms,
    pub(super) cases: Vec<Case>,
    /// The rails on which every port is suspect, so that none can be tested against a good one.
    pub(super) bad_rails: BTreeSet<u16>,
    /// Each subject's index in `cases`.
    known: HashMap<Subject, usize>,
    /// Links that fell short, and have no case while a suspect port explains them.
    waiting: Vec<Lead>,
    /// By rail, the ports that the survey had nothing against.
    good: Vec<Vec<Port>>,
    controls: Controls,
    passes: usize,
    /// Where the current pass starts in the log.
    pass_start: usize,
    /// The cases of the current pass, and the ranks that test each.
    trials: Vec<(usize, [u32; 2])>,
}

impl Retests {
    pub(super) fn new(layout: &Layout, log: &Log, settings: &Settings) -> Self {
        let norms = Norms::new(layout, log, settings);
        let ports = screen::ports(layout, log, &norms);
        let suspect: HashSet<Port> = ports.iter().map(|lead| lead.subject.ports()[0]).collect();
        let mut retests = Self {
            waiting: screen::links(layout, log, &norms),
            controls: Controls::new(layout, log, &norms, &suspect),
            pass_start: log.surveyed,
            norms,
            ..Self::default()
        };
        let subjects: HashSet<Subject> = ports.iter().map(|lead| lead.subject).collect();
        retests.good = layout.rail_ids().map(|rail| good_ports(rail, &subjects, layout)).collect();

        let mut sample = Vec::new();
        for lead in ports {
            let rail = lead.subject.ports()[0].rail;
            if retests.good[usize::from(rail)].is_empty() {
                retests.bad_rails.insert(rail);
                sample.push(lead);
            } else {
                retests.open(lead, true, log);
            }
        }
        // Where all are bad, each port's best link tells as much as all of its links would.
        let is_on_bad_rail =
            |lead: &Lead| retests.bad_rails.contains(&lead.subject.ports()[0].rail);
        retests.waiting.retain(|lead| !is_on_bad_rail(lead));
        for Lead { subject, entry } in sample {
            let ends = log.ends(entry);
            let subject = if subject.is_latency() {
                Subject::LinkLatency([ends[0].min(ends[1]), ends[0].max(ends[1])])
            } else {
                Subject::Link(ends)
            };
            retests.open(Lead { subject, entry }, true, log);
        }
        retests.open_unexplained(log);
        retests
    }

    fn open(&mut self, lead: Lead, is_from_survey: bool, log: &Log) {
        let index = *self.known.entry(lead.subject).or_insert(self.cases.len());
        if index == self.cases.len() {
            self.cases.push(Case::new(lead, is_from_survey, log));
        }
    }

    fn case(&self, subject: Subject) -> Option<&Case> {
        self.known.get(&subject).map(|&index| &self.cases[index])
    }

    /// Whether `subject` is a link, and one of its ports has a case of which `holds` is true.
    pub(super) fn has_cause(&self, subject: Subject, holds: impl Fn(&Case) -> bool) -> bool {
        subject.causes().into_iter().any(|cause| self.case(cause).is_some_and(&holds))
    }

    /// Opens a case for each waiting link that no suspect port explains.
    fn open_unexplained(&mut self, log: &Log) {
        for lead in std::mem::take(&mut self.waiting) {
            if self.has_cause(lead.subject, |port| port.state != State::Cleared) {
                self.waiting.push(lead);
            } else {
                self.open(lead, true, log);
            }
        }
    }

    /// Judges the pass that has ended, and plans another if there is need and room for it.
    pub(super) fn next_pass(&mut self, layout: &Layout, log: &Log) -> Option<Vec<Vec<Job>>> {
        self.judge(layout, log);
        if self.passes == MOST_PASSES {
            return None;
        }
        self.passes += 1;
        self.pass_start = log.links.len();

        let is_due = |case: &Case| {
            case.state == State::Open
                && case.is_alive(layout)
                && !self.has_cause(case.subject, |port| port.state == State::Confirmed)
        };
        let mut due: Vec<usize> =
            (0..self.cases.len()).filter(|&index| is_due(&self.cases[index])).collect();
        // If not all fit, ports go before links, and cases that have begun are brought to an end.
        due.sort_by_key(|&index| {
            let case = &self.cases[index];
            (!case.subject.is_port(), std::cmp::Reverse(case.retests.len()))
        });

        let mut jobs = Jobs::default();
        let by_figure = due.iter().map(|&index| &self.cases[index]);
        let by_figure = by_figure.filter(|case| case.reason.is_a_figure());
        let classes: BTreeSet<u16> = by_figure.map(|case| case.class).collect();
        self.controls.plan(&classes, self.passes, layout, &mut jobs);

        let mut chosen = HashMap::new();
        for index in due {
            let case = &self.cases[index];
            let port = case.subject.ports()[0];
            let partner = match case.subject.ports() {
                [_, other] => Some(other.rank),
                _ => self.partner(case, chosen.get(&port.rank).copied(), layout, log),
            };
            if let Some(partner) = partner {
                if case.subject.is_port() {
                    chosen.insert(port.rank, partner);
                }
                jobs.add([port.rank, partner], port.rail);
                self.trials.push((index, [port.rank, partner]));
            }
        }
        // Most suspects are noise, which a first look clears even with a few other pairs running.
        let first_look = jobs.list.len().div_ceil(PAIRS_AT_FIRST).clamp(2, ROUNDS_PER_PASS);
        let rounds = if self.passes == 1 { first_look } else { ROUNDS_PER_PASS };
        (!self.trials.is_empty()).then(|| schedule::spread(jobs.list, rounds, layout))
    }

    /// A good partner for a port: one that it has not been retested with, and did best with in the survey.
    /// `chosen` is that of another port of the same rank, with which it can share a round.
    fn partner(&self, case: &Case, chosen: Option<u32>, layout: &Layout, log: &Log) -> Option<u32> {
        let port = case.subject.ports()[0];
        let good = &self.good[usize::from(port.rail)];
        let is_good = |&rank: &u32| {
            let other = Port { rank, ..port };
            let sides = [Subject::Sending(other), Subject::Receiving(other)];
            // A port that was good in the survey may have broken since.
            let has_broken = sides.iter().filter_map(|&side| self.case(side)).any(Case::is_failing);
            // A link that is bad by itself says nothing of either port.
            let links = [
                Subject::Link([port, other]),
                Subject::Link([other, port]),
                Subject::LinkLatency([port.min(other), port.max(other)]),
            ];
            let is_bad_link = links
                .iter()
                .filter_map(|&link| self.case(link))
                .any(|link| link.state != State::Cleared && !link.retests.is_empty());
            !is_bad_link
                && rank != port.rank
                && layout.is_alive(rank)
                && good.binary_search(&other).is_ok()
                && layout.class([port.rank, rank], port.rail)
                    == layout.classes[usize::from(case.class)]
                && !has_broken
        };
        let other_end = |link: usize| {
            let [a, b] = log.links[link].ranks;
            if a == port.rank { b } else { a }
        };
        let surveyed = screen::ranked(case.subject, layout, log, &self.norms);
        let is_new = |rank: &u32| case.retests.iter().all(|entry| other_end(entry.link) != *rank);
        let pick = |ranks: Vec<u32>| ranks.iter().copied().find(is_new).or(ranks.first().copied());

        // Where links between switches are slower, only a partner on its own switch shows what a port can do.
        let norm = self.norms.of(case.class);
        if norm.has_tiers() && case.reason == Reason::Slow {
            let near = surveyed.iter().filter(|&&entry| {
                log.links[entry.link].latency().is_some_and(|latency| norm.is_near(latency))
            });
            let near: Vec<u32> = near.map(|entry| other_end(entry.link)).filter(is_good).collect();
            if !near.is_empty() {
                return pick(near);
            }
        }

        let surveyed = surveyed.iter().map(|entry| other_end(entry.link));
        let (before, after) = good.split_at(good.partition_point(|other| *other < port));
        let neighbours = after.iter().chain(before).take(16).map(|other| other.rank);
        pick(chosen.into_iter().chain(surveyed).chain(neighbours).filter(is_good).collect())
    }

    /// Gives each case of the pass its result.
    fn judge(&mut self, layout: &Layout, log: &Log) {
        let mut results = HashMap::new();
        for (index, link) in log.links.iter().enumerate().skip(self.pass_start) {
            if link.is_alive(layout) {
                results.insert((link.ranks, link.rail), index);
            }
        }
        let find =
            |[a, b]: [u32; 2], rail: u16| results.get(&([a.min(b), a.max(b)], rail)).copied();
        self.controls.learn(log, find);
        self.learn_from_bystanders(log);

        let mut doubtful = Vec::new();
        for (index, ranks) in std::mem::take(&mut self.trials) {
            let case = &mut self.cases[index];
            let port = case.subject.ports()[0];
            let Some(link) = find(ranks, port.rail) else { continue };
            let entry = case.subject.entry(link, log);
            let is_void = log.reading(entry).status == Status::NotMeasured
                || case.subject.is_latency() && log.links[link].latency().is_none();
            if is_void {
                continue;
            }
            let norm = self.norms.of(case.class);
            let tried = case.retests.iter().map(|entry| entry.link).chain([link]);
            let nearest = tried.filter_map(|link| log.links[link].latency()).reduce(f32::min);
            let yardsticks = self.controls.yardsticks(case, &norm, nearest);
            case.add(entry, &norm, yardsticks, log);
            if case.state != State::Cleared && !self.bad_rails.contains(&port.rail) {
                doubtful.push(case.subject);
            }
        }

        // A link that is bad again may have a port that broke late in the survey, so both are tried.
        for cause in doubtful.iter().flat_map(Subject::causes) {
            if let [entry, _, ..] = screen::ranked(cause, layout, log, &self.norms)[..] {
                self.open(Lead { subject: cause, entry }, false, log);
            }
        }
        self.open_unexplained(log);
    }

    /// Two hosts leave no pair for a control, but a suspect link's other direction can serve as one.
    fn learn_from_bystanders(&mut self, log: &Log) {
        for entry in log.entries().skip(2 * self.pass_start) {
            let subject = Subject::Link(log.ends(entry));
            if let Some(bandwidth) = log.reading(entry).bandwidth()
                && self.case(subject).is_none()
                && !self.has_cause(subject, |_| true)
            {
                self.controls.add_bystander(log.links[entry.link].class, bandwidth);
            }
        }
    }
}

/// The ports of a rail that can serve as partners for the `suspects`.
fn good_ports(rail: u16, suspects: &HashSet<Subject>, layout: &Layout) -> Vec<Port> {
    let good_in = |directions: usize| {
        let ports = layout.ports_on(rail).filter(|&port| {
            let sides = [Subject::Sending(port), Subject::Receiving(port)];
            let good = sides.iter().filter(|side| !suspects.contains(side)).count();
            good >= directions && !suspects.contains(&Subject::PortLatency(port))
        });
        ports.collect::<Vec<Port>>()
    };
    let good = good_in(2);
    // Beside one bad host of three, one disturbed figure makes the other two suspect in a direction each.
    if good.is_empty() && layout.cards_on(rail).len() > 2 { good_in(1) } else { good }
}

impl Reason {
    /// Whether it is a matter of degree, which noise can cause.
    pub(super) fn is_a_figure(self) -> bool {
        matches!(self, Self::Slow | Self::HighLatency)
    }
}
