//! How many credits a client should have. It has no clock and does no I/O.
//!
//! A credit cannot be taken back, and an unspent one holds a receive. So a client starts with few,
//! and gets twice what it has lately shown that it needs.

use std::time::{Duration, Instant};

/// What a quiet client is offered while memory lasts.
pub(crate) const LEAST: u32 = 4;
const PERIOD: Duration = Duration::from_millis(100);
/// On a slow path a client is short of credits although few of its calls are ever here together.
/// So this many calls in a period count as one in progress.
const CALLS_PER_SLOT: u32 = 64;

#[derive(Debug)]
pub(super) struct Credits {
    most: u32,
    /// What the client last asked for.
    requested: u32,
    /// Calls that have arrived and whose replies are not posted.
    in_progress: u32,
    /// The most that it has lately needed. It halves each period.
    need: u32,
    calls: u32,
    period_began: Instant,
}

impl Credits {
    pub(super) fn new(most: u32, now: Instant) -> Self {
        Self { most, requested: 1, in_progress: 0, need: 0, calls: 0, period_began: now }
    }

    pub(super) fn in_progress(&self) -> u32 {
        self.in_progress
    }

    #[inline]
    pub(super) fn arrive(&mut self, now: Instant, requested: u32) {
        if now >= self.period_began + PERIOD {
            // The need halves for each period that has passed.
            let periods = (now - self.period_began).div_duration_f32(PERIOD) as u32;
            self.need = self.need.unbounded_shr(periods);
            self.calls = 0;
            self.period_began = now;
        }
        self.requested = requested;
        self.in_progress += 1;
        self.calls += 1;
        self.need = self.need.max(self.in_progress).max(self.calls / CALLS_PER_SLOT);
    }

    pub(super) fn finish(&mut self) {
        self.in_progress -= 1;
    }

    /// The receives that the client should have once `leaving` more replies are out. Under pressure
    /// its window halves.
    ///
    /// One is never advertised. It takes a backchannel reply, or the call that Linux sends in place of
    /// one that was interrupted.
    #[inline]
    pub(super) fn wanted(&self, leaving: u32, pressed: bool) -> u32 {
        let window =
            if pressed { self.in_progress / 2 } else { self.need.saturating_mul(2).max(LEAST) };
        window.min(self.most).min(self.requested).max(1).saturating_sub(self.in_progress - leaving)
            + 1
    }

    /// What to put in the next reply, if the client has `unspent` receives: the calls that it may have
    /// outstanding once that reply has come (RFC 8166, section 3.3.1).
    #[inline]
    pub(super) fn advertised(&self, unspent: u32) -> u32 {
        // Less the call that this reply ends, and the receive that is never advertised.
        (unspent + self.in_progress).saturating_sub(2).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A client that sends all that it may, up to `appetite`, and gets its replies together.
    fn round(
        credits: &mut Credits,
        unspent: &mut u32,
        now: Instant,
        calls: u32,
        pressed: bool,
    ) -> u32 {
        assert!(calls < *unspent, "a receive is posted for each call, and one to spare");
        for _ in 0..calls {
            credits.arrive(now, 128);
        }
        *unspent -= calls;
        let mut advertised = 0;
        for _ in 0..calls {
            *unspent = credits.wanted(1, pressed).max(*unspent);
            advertised = credits.advertised(*unspent);
            credits.finish();
        }
        advertised
    }

    #[test]
    fn a_busy_client_gets_more_and_a_quiet_or_pressed_one_fewer() {
        let start = Instant::now();
        let mut unspent = 2;
        let mut granted = 1;
        let mut credits = Credits::new(64, start);
        let mut next = |now, appetite: u32, pressed| {
            granted = round(&mut credits, &mut unspent, now, granted.min(appetite), pressed);
            granted
        };
        assert_eq!([(); 6].map(|()| next(start, 100, false)), [4, 8, 16, 32, 64, 64]);
        assert!(next(start, 100, true) <= 32);
        assert_eq!(next(start, 100, false), 64);
        let later = start + Duration::from_secs(5);
        for _ in 0..69 {
            next(later, 1, false);
        }
        assert_eq!(next(later, 1, false), LEAST);
    }
}
