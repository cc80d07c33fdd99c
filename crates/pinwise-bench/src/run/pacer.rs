//! Holding a sender to `--rate_limit`.
//!
//! It has no clock of its own: the time is an argument.

use std::time::{Duration, Instant};

/// Lets a burst go once the time of those before it has passed. Time that was not used is not made
/// up for.
///
/// The last list of a counted run also waits out its own time. So the run takes as long as the limit
/// asks, whatever the size of a burst, and the receiver sees that too.
pub(super) struct Pacer {
    burst: u64,
    list: u64,
    seconds_each: f64,
    /// When the messages granted so far would have ended at the limit's rate.
    busy_until: Option<Instant>,
}

impl Pacer {
    /// `burst` is a multiple of `list`, as is every count of messages that are left.
    pub(super) fn new(burst: u32, list: u32, seconds_each: f64) -> Self {
        Self { burst: burst.into(), list: list.into(), seconds_each, busy_until: None }
    }

    /// Forgets the earlier bursts.
    pub(super) fn restart(&mut self) {
        self.busy_until = None;
    }

    fn time_of(&self, messages: u64) -> Duration {
        Duration::from_secs_f64(self.seconds_each * messages as f64)
    }

    /// When the next of the messages that are `left` may go, once the first has been asked for.
    pub(super) fn due(&self, left: u64) -> Option<Instant> {
        let own = if left <= self.list { self.time_of(left) } else { Duration::ZERO };
        self.busy_until.filter(|_| left > 0).map(|busy_until| busy_until + own)
    }

    /// How many of the messages that are `left` may go `now`.
    pub(super) fn grant(&mut self, now: Instant, left: u64) -> u64 {
        let busy_until = *self.busy_until.get_or_insert(now);
        if self.due(left).is_none_or(|due| now < due) {
            return 0;
        }
        let count = if left <= self.list { left } else { self.burst.min(left - self.list) };
        self.busy_until = Some(now.max(busy_until + self.time_of(count)));
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each burst's second and size, at one message a second, for a sender that asks at these times.
    fn bursts(
        burst: u32,
        list: u32,
        mut left: u64,
        times: impl Iterator<Item = u64>,
    ) -> Vec<(u64, u64)> {
        let mut pacer = Pacer::new(burst, list, 1.0);
        let start = Instant::now();
        let grants = times.map(|second| {
            let count = pacer.grant(start + Duration::from_secs(second), left);
            left -= count;
            (second, count)
        });
        grants.filter(|&(_, count)| count > 0).collect()
    }

    #[test]
    fn a_counted_run_ends_when_the_limit_says() {
        assert_eq!(bursts(10, 1, 30, 0..99), [(0, 10), (10, 10), (20, 9), (30, 1)]);
        assert_eq!(bursts(10, 1, 21, 0..99), [(0, 10), (10, 10), (21, 1)]);
        assert_eq!(bursts(128, 1, 5, 0..99), [(0, 4), (5, 1)]);
        assert_eq!(bursts(8, 4, 20, 0..99), [(0, 8), (8, 8), (20, 4)]);
        assert_eq!(bursts(4, 4, 4, 0..99), [(4, 4)]);
    }

    #[test]
    fn a_stall_is_not_made_up_for() {
        let seen = bursts(10, 1, u64::MAX, (0..1).chain(100..115));
        assert_eq!(seen, [(0, 10), (100, 10), (101, 10), (110, 10)]);
    }
}
