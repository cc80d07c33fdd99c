//! How much a server's worker has to do.
//!
//! The worker writes it, and the one that listens reads it for each request to connect. Neither takes
//! a lock.

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crate::count::{Count, Unit};

/// Busyness is the share of this much time that a handler's turns took.
const WINDOW: Duration = Duration::from_millis(50);

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

fn millis(at: Instant) -> u64 {
    at.saturating_duration_since(*EPOCH).as_millis() as u64
}

#[derive(Debug, Default)]
pub(super) struct Load {
    /// Its connections, and the requests that are on their way to it. Sealed once it retires.
    pub(super) connections: Count,
    /// Its affinities, which may outlive their connections.
    pub(super) affinities: Count,
    percent_busy: AtomicU32,
    /// When that was measured. A worker that sleeps measures nothing.
    measured: AtomicU64,
}

impl Load {
    pub(super) fn percent_busy(&self, now: Instant) -> usize {
        let age = millis(now).saturating_sub(self.measured.load(Relaxed));
        let is_fresh = u128::from(age) <= 4 * WINDOW.as_millis();
        if is_fresh { self.percent_busy.load(Relaxed) as usize } else { 0 }
    }
}

/// A handler's own end of its load. It does nothing unless the handler is one of several workers.
#[derive(Default)]
pub(crate) struct LoadMeter(Option<Box<Meter>>);

struct Meter {
    load: Arc<Load>,
    window_start: Instant,
    busy: Duration,
    may_retire: bool,
    last_used: Instant,
}

impl LoadMeter {
    pub(super) fn start(&mut self, now: Instant, may_retire: bool) -> Arc<Load> {
        LazyLock::force(&EPOCH);
        let load = Arc::<Load>::default();
        self.0 = Some(Box::new(Meter {
            load: load.clone(),
            window_start: now,
            busy: Duration::ZERO,
            may_retire,
            last_used: now,
        }));
        load
    }

    pub(crate) fn is_measured(&self) -> bool {
        self.0.is_some()
    }

    /// Counts the time since `began` as work.
    #[inline]
    pub(crate) fn note_work(&mut self, began: Instant) {
        let Some(meter) = &mut self.0 else { return };
        let now = Instant::now();
        meter.busy += now - began;
        let window = now - meter.window_start;
        if window >= WINDOW {
            let percent = 100.0 * meter.busy.div_duration_f32(window);
            meter.load.percent_busy.store(percent as u32, Relaxed);
            meter.load.measured.store(millis(now), Relaxed);
            meter.window_start = now;
            meter.busy = Duration::ZERO;
        }
    }

    pub(crate) fn count_connection(&mut self, now: Instant) -> Option<Unit> {
        let meter = self.0.as_mut()?;
        meter.last_used = now;
        meter.load.connections.take()
    }

    /// Whether it is an extra worker that has had nobody to serve for `time`. Ask once a second.
    pub(crate) fn has_been_unused(&mut self, now: Instant, time: Duration) -> bool {
        let Some(meter) = self.0.as_mut().filter(|meter| meter.may_retire) else { return false };
        if meter.load.connections.get() > 0 || meter.load.affinities.get() > 0 {
            meter.last_used = now;
        }
        now >= meter.last_used + time
    }

    /// Makes sure that it is given no more requests, unless one is on its way.
    pub(crate) fn retire(&self) -> bool {
        self.0.as_ref().is_some_and(|meter| meter.load.connections.seal())
    }
}
