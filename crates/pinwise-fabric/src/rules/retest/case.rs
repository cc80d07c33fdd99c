//! One suspicion, and the evidence that settles it.

use crate::rules::{
    Reason,
    layout::Layout,
    log::{Entry, Log},
    norms::Norm,
    screen::{Lead, Subject},
};

/// How many retests in a row confirm a failure, a figure that is plainly bad, and one that noise might explain.
const FAILURES: usize = 2;
const PLAIN_FIGURES: usize = 3;
const DOUBTFUL_FIGURES: usize = 5;
/// Figures are plainly bad if they miss by this share of the yardstick, and by this many times their own spread.
const PLAIN_MISS: f32 = 1.0 / 3.0;
const PLAIN_SPREADS: f32 = 4.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::rules) enum State {
    Open,
    Cleared,
    Confirmed,
}

/// What a case's figure is held against.
#[derive(Clone, Copy, Debug)]
pub(super) struct Yardsticks {
    /// Meeting this clears it at once. One disturbed control cannot make it easy.
    pub(super) strict: f32,
    /// Missing this every time confirms it. It follows the controls when the whole fabric is disturbed.
    pub(super) fair: f32,
}

#[derive(Debug)]
pub(in crate::rules) struct Case {
    pub(in crate::rules) subject: Subject,
    pub(in crate::rules) class: u16,
    pub(in crate::rules) state: State,
    /// That of `best`.
    pub(in crate::rules) reason: Reason,
    /// The best of its retests, or of the survey before any.
    pub(in crate::rules) best: Entry,
    pub(in crate::rules) retests: Vec<Entry>,
    /// What its like reach.
    pub(in crate::rules) yardstick: f32,
    pub(in crate::rules) has_failed_in_survey: bool,
    /// False for a port that is only tried because one of its links is bad.
    is_from_survey: bool,
}

impl Case {
    pub(super) fn new(Lead { subject, entry }: Lead, is_from_survey: bool, log: &Log) -> Self {
        Self {
            subject,
            class: log.links[entry.link].class,
            state: State::Open,
            reason: subject.reason(entry, log),
            best: entry,
            retests: Vec::new(),
            yardstick: 0.0,
            has_failed_in_survey: log.reading(entry).has_failed(),
            is_from_survey,
        }
    }

    pub(in crate::rules) fn is_alive(&self, layout: &Layout) -> bool {
        self.subject.ports().iter().all(|port| layout.is_alive(port.rank))
    }

    /// Whether it has been bad with two partners, and good with none.
    pub(super) fn is_failing(&self) -> bool {
        self.state != State::Cleared && self.retests.len() >= 2
    }

    /// Whether it is a finding. A failure that there was no room to retest is one; a figure is not.
    pub(in crate::rules) fn stands(&self) -> bool {
        match self.state {
            State::Confirmed => true,
            State::Open => self.is_from_survey && !self.reason.is_a_figure(),
            State::Cleared => false,
        }
    }

    /// Takes the result of a retest.
    pub(super) fn add(&mut self, entry: Entry, norm: &Norm, yardsticks: Yardsticks, log: &Log) {
        self.retests.push(entry);
        let subject = self.subject;
        let figures = self.retests.iter().filter_map(|&it| Some((subject.figure(it, log)?, it)));
        let mut figures: Vec<(f32, Entry)> = figures.collect();
        figures.sort_by(|a, b| a.0.total_cmp(&b.0));
        let best = if subject.is_latency() { figures.first() } else { figures.last() };
        self.best = best.map_or(entry, |&(_, entry)| entry);
        self.reason = subject.reason(self.best, log);
        self.yardstick = yardsticks.fair;

        let Some(&(best, _)) = best else {
            if self.retests.len() >= FAILURES {
                self.state = State::Confirmed;
            }
            return;
        };
        let meets = |yardstick| {
            if subject.is_latency() {
                best <= norm.ceiling(yardstick)
            } else {
                best >= norm.floor(yardstick)
            }
        };
        let miss = (best - yardsticks.fair).abs();
        let spread = figures[figures.len() - 1].0 - figures[0].0;
        let is_plain = miss >= PLAIN_MISS * yardsticks.fair && miss >= PLAIN_SPREADS * spread;
        let needed = if is_plain { PLAIN_FIGURES } else { DOUBTFUL_FIGURES };

        let is_enough = self.retests.len() >= needed;
        if meets(yardsticks.strict) || meets(yardsticks.fair) && is_enough {
            self.state = State::Cleared;
        } else if is_enough {
            self.state = State::Confirmed;
        }
    }
}
