//! Whether a loop with nothing to do polls on, or sleeps.
//!
//! Polling saves the wake-up of the next input, which costs more than a short call does. But on a
//! core that another thread wants, it delays the very work that the loop is waiting for. So by default
//! the loop offers its core between polls, which costs nothing if nobody takes it.
//!
//! A thread that computes for long keeps an offered core for its whole time slice, whereas it gives
//! way at once to a loop that wakes from sleep. Beside such a thread the loop does not poll on.

use std::{
    thread,
    time::{Duration, Instant},
};

/// How long the default policy polls after the last work.
const DEFAULT_SPIN: Duration = Duration::from_micros(50);

/// After work that woke nobody, the loop keeps its core for this long. A peer on `shm` answers within
/// that time, which is less than a switch to a waiting caller and back takes.
const KEEP_CORE: Duration = Duration::from_micros(2);

/// A wait of this long, with its wake-ups, would have ended within the polling.
const SHORT_WAIT: Duration = Duration::from_micros(150);

/// After this long with no work, the loop spins again only once it has had [`WARM_UP`] busy turns, or
/// a command. A lone heartbeat and its answer would cost more in spinning than in work.
const IDLE_PERIOD: Duration = Duration::from_millis(10);
const WARM_UP: u8 = 3;

/// A yield that takes this long has lost the core for a time slice.
const LONG_YIELD: Duration = Duration::from_millis(1);
/// Such yields may take one part in this many of the loop's time.
const LONG_YIELD_SHARE: u32 = 50;
/// They may take this much at once, so that a rare one, as a hypervisor causes, changes nothing.
const LONG_YIELD_BURST: Duration = Duration::from_millis(8);

/// One loop's or one waiter's policy.
#[derive(Debug)]
pub struct Spin {
    /// None for the default policy.
    fixed: Option<Duration>,
    until: Instant,
    yields_from: Instant,
    /// Busy turns that are still to pass before it spins again.
    cold: u8,
    /// When the long yields so far will be within their share.
    repaid_at: Instant,
}

impl Spin {
    /// One that polls for a `fixed` time without yielding, or else by the default policy.
    pub fn new(fixed: Option<Duration>, now: Instant) -> Self {
        // Unlike `Duration::MAX`, this can be added to an `Instant`.
        let fixed = fixed.map(|time| time.min(Duration::from_secs(u32::MAX.into())));
        Self { fixed, until: now, yields_from: now, cold: 0, repaid_at: now }
    }

    /// For a thread that waits for answers. It polls only once one has come quickly.
    pub fn for_caller(now: Instant) -> Self {
        Self { cold: 1, ..Self::new(None, now) }
    }

    /// Notes how long a caller has waited, which is the best guess of its next wait.
    pub fn note_wait(&mut self, wait: Duration) {
        self.cold = u8::from(wait > SHORT_WAIT);
    }

    /// Lets the next work start the polling, even after a lull.
    pub fn warm_up(&mut self) {
        self.cold = 0;
    }

    /// Starts the time of polling anew.
    pub fn note_work(&mut self, now: Instant) {
        let is_crowded = self.repaid_at > now + LONG_YIELD_BURST * LONG_YIELD_SHARE;
        let may_spin = self.cold == 0 && !is_crowded;
        let spin = if may_spin { self.fixed.unwrap_or(DEFAULT_SPIN) } else { Duration::ZERO };
        self.until = now + spin;
        self.yields_from = now;
        self.cold = self.cold.saturating_sub(1);
    }

    /// Notes that no thread waits for the core on account of the latest work.
    pub fn keep_core(&mut self, now: Instant) {
        self.yields_from = now + KEEP_CORE;
    }

    /// Notes the end of a sleep, which may have been a lull.
    pub fn note_sleep(&mut self, woke: Instant) {
        if woke.saturating_duration_since(self.until) > IDLE_PERIOD {
            self.cold = WARM_UP;
        }
    }

    /// Whether to poll again after a turn without work, which began at `now`.
    pub fn goes_on(&mut self, now: Instant) -> bool {
        if now >= self.until {
            return false;
        }
        if self.fixed.is_none() && now >= self.yields_from {
            let before = Instant::now();
            thread::yield_now();
            self.note_yield(before, Instant::now());
        }
        true
    }

    fn note_yield(&mut self, before: Instant, after: Instant) {
        let away = after - before;
        if away >= LONG_YIELD {
            // A process that was stopped for an hour must not stay without polling for days.
            let debt = away.min(LONG_YIELD_BURST / 2) * LONG_YIELD_SHARE;
            self.repaid_at = self.repaid_at.max(after) + debt;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICE: Duration = Duration::from_millis(3);

    fn spins(spin: &mut Spin, now: Instant) -> bool {
        spin.note_work(now);
        spin.until > now
    }

    #[test]
    fn beside_a_busy_thread_little_time_goes_to_yields() {
        let start = Instant::now();
        let mut spin = Spin::new(None, start);
        let mut now = start;
        let mut lost = Duration::ZERO;
        while now - start < Duration::from_secs(10) {
            if spins(&mut spin, now) {
                spin.note_yield(now, now + SLICE);
                lost += SLICE;
                now += SLICE;
            }
            now += Duration::from_micros(100);
        }
        assert!(lost < Duration::from_millis(220), "{lost:?}");
        assert!(spins(&mut spin, now + Duration::from_millis(200)));
    }

    #[test]
    fn one_long_absence_changes_nothing() {
        let start = Instant::now();
        let mut spin = Spin::new(None, start);
        let back = start + Duration::from_secs(3600);
        spin.note_yield(start, back);
        assert!(spins(&mut spin, back));
    }

    #[test]
    fn a_lone_input_after_a_lull_starts_no_polling() {
        let start = Instant::now();
        let mut spin = Spin::new(None, start);
        let later = start + 2 * IDLE_PERIOD;
        spin.note_sleep(later);
        assert!(!spins(&mut spin, later));
        spin.warm_up();
        assert!(spins(&mut spin, later));
    }
}
