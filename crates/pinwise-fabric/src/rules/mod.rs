//! Which pairs to test, and what their results mean. Nothing here does I/O or reads a clock.
//!
//! A [`Test`] goes through four steps:
//!
//! 1. The *survey* measures all pairs, or a sample, many at a time (`schedule`).
//! 2. Each class of like links gets its norms (`norms`), and what falls short is a suspect (`screen`).
//! 3. Suspects are tested again, with little else running, until cleared or confirmed (`retest`).
//! 4. What is confirmed is put on as few hosts, cards and pairs as explain it (`blame`).

mod blame;
mod input;
mod inventory;
mod layout;
mod log;
mod norms;
mod report;
mod retest;
mod schedule;
mod screen;
pub(crate) mod wording;

use std::collections::{BTreeMap, VecDeque};

pub use self::{
    input::{Card, Host, Loss, Outcome, Pair, Progress, Round, Settings},
    log::Status,
    report::{
        CounterRise, Direction, Finding, Like, Measurement, Reason, Report, Scope, Suspect, Verdict,
    },
    schedule::ALL_PAIRS_UP_TO,
};
use self::{
    layout::Layout,
    log::Log,
    retest::Retests,
    schedule::{Job, Survey},
};

/// The leader's view of one test: it gives out rounds, takes their outcomes, and ends in a [`Report`].
#[derive(Debug)]
pub struct Test {
    settings: Settings,
    layout: Layout,
    log: Log,
    phase: Phase,
    /// Rounds that are planned, and not yet given out.
    planned: VecDeque<Vec<Job>>,
    rounds: u32,
    is_sample: bool,
    /// The rise of each error counter, by rank, card and name.
    counters: BTreeMap<(u32, u16, String), u64>,
}

#[derive(Debug)]
enum Phase {
    /// The survey is planned with the first round, so that absent ranks cost no rounds.
    Gathering,
    Survey(Survey),
    Retests(Retests),
    Done(Retests),
}

impl Test {
    /// A test of `hosts`, which are in the order of their ranks.
    pub fn new(hosts: Vec<Host>, settings: Settings) -> Self {
        Self {
            settings,
            log: Log::new(hosts.len()),
            layout: Layout::new(hosts),
            phase: Phase::Gathering,
            planned: VecDeque::new(),
            rounds: 0,
            is_sample: false,
            counters: BTreeMap::new(),
        }
    }

    /// Closes the current round, and gives the next. What was not recorded counts as not measured.
    pub fn next_round(&mut self) -> Option<Round> {
        self.log.close_round();
        loop {
            let Some(mut jobs) = self.planned.pop_front() else {
                self.plan()?;
                continue;
            };
            jobs.retain(|job| job.ranks.iter().all(|&rank| self.layout.is_alive(rank)));
            if jobs.is_empty() {
                continue;
            }
            self.rounds += 1;
            let retest = matches!(self.phase, Phase::Retests(_));
            self.log.open_round(&jobs, self.rounds, retest, &mut self.layout);
            let pairs = jobs.iter().map(|job| self.layout.pair(job)).collect();
            return Some(Round { retest, pairs });
        }
    }

    /// Plans more rounds, or moves to the next phase. Returns `None` when the test is over.
    fn plan(&mut self) -> Option<()> {
        match &mut self.phase {
            Phase::Gathering => {
                let survey = Survey::new(&self.layout, self.settings.all_pairs);
                self.is_sample = survey.is_sample();
                self.phase = Phase::Survey(survey);
            }
            Phase::Survey(survey) => match survey.next(&self.layout, &self.log) {
                Some(rounds) => self.planned.extend(rounds),
                None => {
                    self.phase =
                        Phase::Retests(Retests::new(&self.layout, &self.log, &self.settings));
                }
            },
            Phase::Retests(retests) => match retests.next_pass(&self.layout, &self.log) {
                Some(rounds) => self.planned.extend(rounds),
                None => self.phase = Phase::Done(std::mem::take(retests)),
            },
            Phase::Done(_) => return None,
        }
        Some(())
    }

    /// Takes the outcome of one direction of a link of the current round. Any other is ignored, as is a
    /// figure that is negative or not a number.
    pub fn record(&mut self, from: u32, to: u32, from_card: u16, outcome: Outcome) {
        if let Some(rail) = self.layout.rail_of(from, from_card)
            && self.layout.is_alive(from)
            && self.layout.is_alive(to)
        {
            self.log.record(from, to, rail, outcome);
        }
    }

    /// Takes a rank out of the test. Nothing that its partners saw of it is held against them.
    pub fn lose(&mut self, rank: u32, loss: Loss, detail: &str) {
        if self.layout.is_alive(rank) {
            self.layout.lose(rank, loss, log::shortened(detail));
            self.log.forget_current(rank);
        }
    }

    /// Adds to the rise of an error counter of a card.
    pub fn count_errors(&mut self, rank: u32, card: u16, counter: &str, rise: u64) {
        /// More than any driver has, so only a peer that invents names meets it.
        const MOST_COUNTERS: usize = 128;

        if rise == 0 || self.layout.rail_of(rank, card).is_none() {
            return;
        }
        let key = (rank, card, counter.chars().take(64).collect());
        let of_card = self.counters.range((rank, card, String::new())..);
        let known = of_card.take_while(|(key, _)| (key.0, key.1) == (rank, card)).count();
        if known < MOST_COUNTERS || self.counters.contains_key(&key) {
            let total = self.counters.entry(key).or_default();
            *total = total.saturating_add(rise);
        }
    }

    /// How far the test is.
    pub fn progress(&self) -> Progress {
        let unplanned = match &self.phase {
            Phase::Survey(survey) => survey.rounds_left(),
            _ => 0,
        };
        Progress {
            round: self.rounds,
            rounds: self.rounds + (self.planned.len() + unplanned) as u32,
            retesting: matches!(self.phase, Phase::Retests(_)),
        }
    }

    /// The verdict. Before `next_round` has returned `None`, it is never "healthy".
    pub fn finish(self) -> Report {
        let is_complete = matches!(self.phase, Phase::Done(_));
        let retests = match self.phase {
            Phase::Retests(retests) | Phase::Done(retests) => retests,
            Phase::Gathering | Phase::Survey(_) => {
                Retests::new(&self.layout, &self.log, &self.settings)
            }
        };
        let counters = self.counters.into_iter();
        let counters = counters.map(|((rank, card, counter), rise)| CounterRise {
            rank,
            device: self.layout.hosts[rank as usize].cards[usize::from(card)].device.clone(),
            counter,
            rise,
        });
        let run = report::Run {
            is_complete,
            is_sample: self.is_sample,
            rounds: self.rounds,
            counters: counters.collect(),
        };
        Report::new(self.layout, self.log, retests, run)
    }
}
