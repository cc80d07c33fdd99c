//! Watching the rings of `shm`'s connections.
//!
//! A connection that has lately had work is *polled*: every turn looks at its rings, which takes no
//! system call. Any other has asked its peer for the doorbell, and costs a turn nothing.

use std::time::{Duration, Instant};

use super::{SoftEngine, State};

/// A connection stays polled until the engine has looked at rings this many times since its last
/// work. For one connection that is about a millisecond, and for many it is as long in all.
const COLD_AFTER: u64 = 1 << 16;
/// How often idle rings give their pages back.
const TRIM_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct PolledRings {
    pub(super) slots: Vec<u32>,
    /// How many times any ring has been looked at.
    looks: u64,
    /// When pages are next given back, unless no ring has any.
    trim_at: Option<Instant>,
}

impl PolledRings {
    pub(super) fn forget(&mut self, slot: usize) {
        self.slots.retain(|&polled| polled as usize != slot);
    }
}

impl SoftEngine {
    /// Takes note that an open connection on `shm` has had work.
    #[inline(always)]
    pub(super) fn keep_polling(&mut self, slot: usize) {
        let until = self.polled.looks + COLD_AFTER;
        if self.qps[slot].polled_until.replace(until).is_none() {
            self.start_polling(slot);
        }
    }

    #[cold]
    fn start_polling(&mut self, slot: usize) {
        self.polled.slots.push(slot as u32);
        if let State::Open(stream) = &mut self.qps[slot].state
            && let Some(rings) = &mut stream.rings
        {
            rings.withdraw_wish();
        }
        let at = *self.polled.trim_at.get_or_insert(self.clock.now() + TRIM_EVERY);
        self.wake_by(at);
    }

    /// Looks at each polled connection once.
    #[inline(always)]
    pub(super) fn poll_rings(&mut self) {
        let count = self.polled.slots.len();
        self.polled.looks += count as u64;
        // From the back, so that one which leaves the list moves none that is still to come.
        for index in (0..count).rev() {
            let slot = self.polled.slots[index] as usize;
            let qp = &mut self.qps[slot];
            let State::Open(stream) = &mut qp.state else { continue };
            if !stream.rings_have_news() {
                if qp.polled_until < Some(self.polled.looks) {
                    self.stop_polling(index);
                }
            } else if count == 1 && !qp.ready {
                // It has nobody to take turns with.
                self.serve(slot, true);
            } else {
                self.make_ready(slot);
            }
        }
    }

    /// Leaves every connection to its doorbell, except those that turn out to have news.
    pub(super) fn stop_polling_all(&mut self) {
        for index in (0..self.polled.slots.len()).rev() {
            self.stop_polling(index);
        }
    }

    fn stop_polling(&mut self, index: usize) {
        let slot = self.polled.slots.swap_remove(index) as usize;
        let qp = &mut self.qps[slot];
        qp.polled_until = None;
        if let State::Open(stream) = &mut qp.state {
            stream.ask_for_doorbell();
            // What came just before the peer could see the wish rings no doorbell.
            if stream.rings_have_news() {
                self.make_ready(slot);
            }
        }
    }

    /// Frees the pages of idle rings, if that is due.
    pub(super) fn sweep_rings(&mut self) {
        let now = self.clock.now();
        if self.polled.trim_at.take_if(|at| *at <= now).is_some() {
            // One that is polled may write again without starting the timer.
            let mut goes_on = !self.polled.slots.is_empty();
            for (_, qp) in &mut self.qps {
                if let State::Open(stream) = &mut qp.state
                    && let Some(rings) = &mut stream.rings
                {
                    goes_on |= rings.trim();
                }
            }
            self.polled.trim_at = goes_on.then(|| now + TRIM_EVERY);
        }
        if let Some(at) = self.polled.trim_at {
            self.wake_by(at);
        }
    }
}
