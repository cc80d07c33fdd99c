//! Deadlines, in order.

use std::{collections::BTreeMap, time::Instant};

use pinwise::ConnectionId;

/// A timer that was [set](crate::Context::set_timer), by which to cancel it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timer {
    at: Instant,
    serial: u64,
}

impl Timer {
    /// When it is due.
    pub fn deadline(self) -> Instant {
        self.at
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Alarm {
    Handler(u64),
    Handshake(ConnectionId),
}

#[derive(Default)]
pub(crate) struct Timers {
    pending: BTreeMap<Timer, Alarm>,
    made: u64,
}

impl Timers {
    pub(crate) fn set(&mut self, at: Instant, alarm: Alarm) -> Timer {
        let timer = Timer { at, serial: self.made };
        self.made += 1;
        self.pending.insert(timer, alarm);
        timer
    }

    pub(crate) fn cancel(&mut self, timer: Timer) -> bool {
        self.pending.remove(&timer).is_some()
    }

    pub(crate) fn next(&self) -> Option<Instant> {
        self.pending.first_key_value().map(|(timer, _)| timer.at)
    }

    /// Tells the timers that exist now from later ones.
    pub(crate) fn mark(&self) -> u64 {
        self.made
    }

    /// Takes the earliest if it is due and was set before `mark`, so that a handler that keeps setting
    /// timers in the past cannot hold up the loop.
    pub(crate) fn pop(&mut self, now: Instant, mark: u64) -> Option<Alarm> {
        let first = self.pending.first_entry()?;
        (first.key().at <= now && first.key().serial < mark).then(|| first.remove())
    }
}
