//! The latest answers to pings, which outlive their sockets so that late ones and repeats can be shown.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    time::{Duration, Instant},
};

use pinwise::Charge;

use super::{Key, Protocol, records};
use crate::{Answer, Round};

/// A round's own answers, and as many from earlier ones.
const KEPT: usize = 2 * Round::MOST_PINGS;

pub(super) struct Answers {
    epoch: Instant,
    /// No two have the same time.
    latest: VecDeque<Answer>,
    growth: Charge,
}

impl Answers {
    pub(super) fn note(&mut self, now: Instant, key: Key, port: u16) {
        let earliest =
            self.latest.back().map_or(Duration::ZERO, |it| it.at) + Duration::from_nanos(1);
        let len = self.latest.len() + 1;
        let has_room = len <= KEPT
            && records::reserve(&mut self.latest, &mut self.growth, len, 0, size_of::<Answer>())
                .is_ok();
        if !has_room && self.latest.pop_front().is_none() {
            return;
        }
        let to = SocketAddr::new(key.local, port);
        let at = earliest.max(now - self.epoch);
        self.latest.push_back(Answer { to, host: key.remote, tos: key.tos, at });
    }
}

impl Protocol {
    /// Keeps answers from now on, and returns the instant that their times count from.
    pub(crate) fn keep_answers(&mut self, now: Instant) -> Instant {
        let none = || Answers {
            epoch: now,
            latest: VecDeque::new(),
            growth: Charge::empty(self.pool.owner()),
        };
        self.answers.get_or_insert_with(none).epoch
    }

    pub(crate) fn answers(&self, after: Duration) -> Vec<Answer> {
        let Some(Answers { latest, .. }) = &self.answers else { return Vec::new() };
        latest.range(latest.partition_point(|it| it.at <= after)..).cloned().collect()
    }
}
