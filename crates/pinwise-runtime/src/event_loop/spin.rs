//! Whether a loop with nothing to do polls on, or sleeps.
//!
//! Polling saves the wake-up of the next input, which costs more than a short call does. But on a
//! core that another thread wants, it delays the very work that the loop is waiting for. So by default
//! the loop offers its core between polls, and stops polling for a while if the offer is taken.

use std::{
    thread,
    time::{Duration, Instant},
};

use crate::time::after;

/// How long the default policy polls after the last work.
const DEFAULT_SPIN: Duration = Duration::from_micros(50);

/// After this long with no work, the loop spins again only once it has had [`WARM_UP`] busy turns, or
/// a command. A lone heartbeat and its answer would cost more in spinning than in work.
const IDLE_PERIOD: Duration = Duration::from_millis(10);
const WARM_UP: u8 = 3;

/// A yield that takes this long has given the core to a thread that does not soon give it back.
const LONG_YIELD: Duration = Duration::from_micros(500);
/// The loop then sleeps at once for this many times as long, which bounds what such yields cost it.
const ABSTINENCE: u32 = 50;
const LONGEST_ABSTINENCE: Duration = Duration::from_millis(250);

pub(super) struct Spin {
    /// None for the default policy.
    fixed: Option<Duration>,
    until: Instant,
    /// Busy turns that are still to pass before it spins again.
    cold: u8,
    abstains_until: Instant,
}

impl Spin {
    pub(super) fn new(fixed: Option<Duration>, now: Instant) -> Self {
        Self { fixed, until: now, cold: 0, abstains_until: now }
    }

    pub(super) fn warm_up(&mut self) {
        self.cold = 0;
    }

    pub(super) fn note_work(&mut self, now: Instant) {
        let may_spin = self.cold == 0 && now >= self.abstains_until;
        let spin = if may_spin { self.fixed.unwrap_or(DEFAULT_SPIN) } else { Duration::ZERO };
        self.until = after(now, spin);
        self.cold = self.cold.saturating_sub(1);
    }

    pub(super) fn note_sleep(&mut self, woke: Instant) {
        if woke.saturating_duration_since(self.until) > IDLE_PERIOD {
            self.cold = WARM_UP;
        }
    }

    /// Whether to poll again after a turn without work, which began at `now`.
    pub(super) fn goes_on(&mut self, now: Instant) -> bool {
        if now >= self.until {
            return false;
        }
        if self.fixed.is_none() {
            let before = Instant::now();
            thread::yield_now();
            self.note_yield(before, Instant::now());
        }
        true
    }

    fn note_yield(&mut self, before: Instant, after: Instant) {
        let away = after - before;
        if away >= LONG_YIELD {
            self.abstains_until = after + (away * ABSTINENCE).min(LONGEST_ABSTINENCE);
        }
    }
}
