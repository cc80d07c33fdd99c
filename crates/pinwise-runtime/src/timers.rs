//! Deadlines, in order.
//!
//! It reads no clock: the loop says what time it is. A timer is ordered by its deadline and then by
//! its serial number, which also makes it unique.

use std::{collections::BTreeMap, ops::Bound, time::Instant};

use pinwise::ConnectionId;

/// A timer that was [set](crate::Context::set_timer), by which to cancel it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timer {
    at: Instant,
    serial: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum TimerKind {
    Handler(u64),
    /// The one timer of its token that [`Timers::set_by`] keeps.
    Coalesced(u64),
    Handshake(ConnectionId),
}

/// How far one turn of the loop has come through its timers.
pub(crate) struct Pass {
    now: Instant,
    /// Timers from this serial number up were set during the pass.
    made: u64,
    after: Bound<Timer>,
}

#[derive(Default)]
pub(crate) struct Timers {
    pending: BTreeMap<Timer, TimerKind>,
    coalesced: BTreeMap<u64, Timer>,
    made: u64,
}

impl Timers {
    pub(crate) fn set(&mut self, at: Instant, kind: TimerKind) -> Timer {
        let timer = Timer { at, serial: self.made };
        self.made += 1;
        self.pending.insert(timer, kind);
        timer
    }

    #[inline]
    pub(crate) fn set_by(&mut self, at: Instant, token: u64) {
        if self.coalesced.get(&token).is_none_or(|timer| at < timer.at) {
            let timer = self.set(at, TimerKind::Coalesced(token));
            if let Some(later) = self.coalesced.insert(token, timer) {
                self.cancel(later);
            }
        }
    }

    pub(crate) fn cancel(&mut self, timer: Timer) -> bool {
        self.pending.remove(&timer).is_some()
    }

    pub(crate) fn next(&self) -> Option<Instant> {
        self.pending.first_key_value().map(|(timer, _)| timer.at)
    }

    /// Starts a pass over the timers that exist and are due `now`.
    pub(crate) fn pass(&self, now: Instant) -> Pass {
        Pass { now, made: self.made, after: Bound::Unbounded }
    }

    /// Takes the next timer of a pass. Those that were set since it began wait for the next, so a
    /// handler that keeps setting one in the past holds up neither the loop nor other timers.
    pub(crate) fn pop(&mut self, pass: &mut Pass) -> Option<TimerKind> {
        let rest = self.pending.range((pass.after, Bound::Unbounded)).map(|(&timer, _)| timer);
        let timer = rest.take_while(|t| t.at <= pass.now).find(|t| t.serial < pass.made)?;
        pass.after = Bound::Excluded(timer);
        let kind = self.pending.remove(&timer)?;
        if let TimerKind::Coalesced(token) = kind {
            self.coalesced.remove(&token);
        }
        Some(kind)
    }
}
