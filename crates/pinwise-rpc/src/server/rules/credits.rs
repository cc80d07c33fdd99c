//! How many credits a client should have (RFC 8166, section 3.3.1).
//!
//! A credit cannot be taken back, and an unspent one holds a receive. So a client starts with few,
//! and gets twice what it has lately shown, or said, that it needs.

use std::time::{Duration, Instant};

/// What a quiet client is offered while memory lasts.
pub(crate) const LEAST: u32 = 4;
/// The same for a client that [probes](crate::wire::probe), and so can ask for more at any time.
const LEAST_IF_PROBING: u32 = 2;
const PERIOD: Duration = Duration::from_millis(100);
/// On a slow path a client is short of credits although few of its calls are ever here together.
/// So this many calls in a period count as one in progress.
const CALLS_PER_SLOT: u32 = 64;
/// A client that cannot probe, and has had all its credits in use for this long, gets the most with
/// the next reply. Doubling would make it wait for several more slow calls.
const BLOCKED: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(super) struct Credits {
    most: u32,
    /// What the client last asked for.
    requested: u32,
    /// What the last reply granted.
    granted: u32,
    /// Receives that are posted for the client.
    unspent: u32,
    /// Calls that have arrived and whose replies are not posted.
    in_progress: u32,
    /// The most that it has lately needed. It halves each period.
    need: u32,
    /// Calls in this period.
    calls: u32,
    period_began: Instant,
    /// When it spent the last credit that it knows of.
    blocked_since: Option<Instant>,
    has_probed: bool,
}

impl Credits {
    pub(super) fn new(most: u32, unspent: u32, now: Instant) -> Self {
        Self {
            most,
            requested: 1,
            granted: 1,
            unspent,
            in_progress: 0,
            need: 0,
            calls: 0,
            period_began: now,
            blocked_since: None,
            has_probed: false,
        }
    }

    pub(super) fn in_progress(&self) -> u32 {
        self.in_progress
    }

    /// The calls that it may come to have in progress with no further grant.
    pub(super) fn window(&self) -> u32 {
        self.unspent + self.in_progress
    }

    pub(super) fn unspent(&self) -> u32 {
        self.unspent
    }

    #[inline]
    pub(super) fn handle_call(&mut self, now: Instant, requested: u32) {
        if now >= self.period_began + PERIOD {
            let periods = (now - self.period_began).div_duration_f32(PERIOD) as u32;
            self.need = self.need.unbounded_shr(periods);
            self.calls = 0;
            self.period_began = now;
        }
        self.requested = requested;
        self.unspent = self.unspent.saturating_sub(1);
        self.in_progress += 1;
        self.calls += 1;
        self.need = self.need.max(self.in_progress).max(self.calls / CALLS_PER_SLOT);
        if self.in_progress >= self.granted.max(LEAST) && !self.has_probed {
            self.blocked_since.get_or_insert(now);
        }
    }

    /// The call that has just arrived says that the client has `demand` calls in flight or waiting.
    pub(super) fn handle_demand(&mut self, demand: u32) {
        self.has_probed = true;
        self.need = self.need.max(demand.min(self.most));
    }

    /// The receives that the client should have once `leaving` more replies are out. Under pressure
    /// its window halves.
    ///
    /// One is never advertised. It takes a backchannel reply, or the call that Linux sends in place of
    /// one that was interrupted.
    #[inline]
    pub(super) fn wanted(&mut self, now: Instant, leaving: u32, is_pressed: bool) -> u32 {
        if self.blocked_since.take().is_some_and(|since| now >= since + BLOCKED) && !is_pressed {
            self.need = self.most;
        }
        let least = if self.has_probed { LEAST_IF_PROBING } else { LEAST };
        let window = if is_pressed { self.in_progress / 2 } else { (2 * self.need).max(least) };
        let window = window.min(self.most).min(self.requested).max(1);
        window.saturating_sub(self.in_progress - leaving) + 1
    }

    pub(super) fn handle_receives(&mut self, unspent: u32) {
        self.unspent = unspent;
    }

    /// What to put in the next reply: the calls that the client may have outstanding once that reply
    /// has come. The receives for the `behind` replies that follow it are posted already.
    #[inline]
    pub(super) fn grant(&self, behind: u32) -> u32 {
        let unspent = self.unspent.saturating_sub(behind);
        // Less the call that this reply ends, and the receive that is never advertised.
        (unspent + self.in_progress).saturating_sub(2).max(1)
    }

    /// A reply has left with this grant.
    #[inline]
    pub(super) fn handle_posted(&mut self, granted: u32) {
        self.granted = granted;
        self.in_progress -= 1;
    }
}
