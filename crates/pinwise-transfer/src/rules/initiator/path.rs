//! A rail, which is a pair of addresses, and the connection that it has at present.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use pinwise::Error;
use pinwise_runtime::Backoff;
use smallvec::SmallVec;

use super::{InitiatorIo, job::JobId};
use crate::{
    rules::walk::Extent,
    wire::{Claim, PathId, Request, WINDOW},
};

/// A slice below this size measures latency, and not the rate.
const LEAST_SAMPLE: u64 = 16 << 10;

/// A rate is the mean over about this long a time.
const RATE_MEMORY: f64 = 0.1;

/// A rate that is this old is forgotten.
const RATE_LIFE: Duration = Duration::from_secs(5);

/// How long a path is passed over before it is measured again, at first. One sample may have been slow
/// only because a thread was not running. Each time that the path stays unused, it waits four times longer.
const FIRST_REST: Duration = Duration::from_millis(20);

pub(super) struct Rail {
    pub(super) path: Option<Path>,
    pub(super) retry_at: Instant,
    pub(super) backoff: Backoff,
    /// How sure it is that the peer does not want connections here.
    pub(super) refusals: u8,
}

impl Rail {
    pub(super) fn many(now: Instant, count: usize, seed: u64) -> Vec<Self> {
        (0..count).map(|rail| Self::new(now, seed ^ rail as u64)).collect()
    }

    fn new(now: Instant, seed: u64) -> Self {
        let backoff = Backoff::new(Duration::from_millis(2), Duration::from_secs(1)).seed(seed);
        Self { path: None, retry_at: now, backoff, refusals: 0 }
    }

    pub(super) fn forgive(&mut self, now: Instant) {
        self.retry_at = now;
        self.backoff.reset();
        self.refusals = 0;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Dialling,
    Up,
    Closing,
}

/// What a request was for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Asked {
    Open(Claim),
    Notice(JobId),
    Query(JobId),
    Fence(PathId),
}

pub(super) struct Slice {
    pub(super) job: JobId,
    pub(super) claim: Claim,
    pub(super) extent: Extent,
    pub(super) is_write: bool,
    /// A notice went right behind it, and its job remembers it.
    pub(super) is_covered: bool,
}

pub(super) struct Path {
    pub(super) id: PathId,
    pub(super) state: State,
    /// What it was dialled with, until it is up.
    pub(super) dialled_for: Option<Claim>,
    /// In the order of their completions.
    pub(super) slices: VecDeque<Slice>,
    pub(super) bytes_in_flight: u64,
    pub(super) asked: SmallVec<[(u8, Asked); WINDOW]>,
    next_tag: u8,
    /// The leases of a recall, which is answered once their slices have drained.
    pub(super) recalled: Option<Vec<Claim>>,
    /// When it last made progress, or was given work after having none.
    pub(super) progress: Instant,
    /// When the oldest slice came to be the oldest.
    draining_since: Instant,
    drained_bytes: f64,
    drained_seconds: f64,
    sampled: Option<Instant>,
    /// How long it may be idle while others work, before its rate is forgotten.
    rest: Duration,
}

impl Path {
    pub(super) fn new(now: Instant, id: PathId, claim: Claim) -> Self {
        Self {
            id,
            state: State::Dialling,
            dialled_for: Some(claim),
            slices: VecDeque::new(),
            bytes_in_flight: 0,
            asked: SmallVec::new(),
            next_tag: 0,
            recalled: None,
            progress: now,
            draining_since: now,
            drained_bytes: 0.0,
            drained_seconds: 0.0,
            sampled: None,
            rest: FIRST_REST,
        }
    }

    pub(super) fn is_up(&self) -> bool {
        self.state == State::Up
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.slices.is_empty() || !self.asked.is_empty()
    }

    pub(super) fn can_ask(&self) -> bool {
        self.is_up() && self.asked.len() < WINDOW
    }

    pub(super) fn carries(&self, job: JobId) -> bool {
        self.slices.iter().any(|slice| slice.job == job)
            || self.asked.iter().any(|&(_, asked)| asked == Asked::Notice(job))
    }

    /// Sends the request that `make` builds around a tag, and returns the tag.
    pub(super) fn ask(
        &mut self,
        now: Instant,
        asked: Asked,
        make: impl FnOnce(u8) -> Request,
        io: &mut impl InitiatorIo,
    ) -> u8 {
        if !self.is_busy() {
            self.progress = now;
        }
        // A fence is answered late, so its tag can come round while it is in use.
        while self.asked.iter().any(|&(tag, _)| tag == self.next_tag) {
            self.next_tag = self.next_tag.wrapping_add(1);
        }
        let tag = self.next_tag;
        self.next_tag = tag.wrapping_add(1);
        self.asked.push((tag, asked));
        io.send(self.id, &make(tag));
        tag
    }

    pub(super) fn push_slice(&mut self, now: Instant, slice: Slice) {
        if !self.is_busy() {
            self.progress = now;
        }
        if self.slices.is_empty() {
            self.draining_since = now;
            if self.rate(now).is_some() {
                // It was chosen for its rate, and not to be measured.
                self.rest = FIRST_REST;
            }
        }
        self.bytes_in_flight += slice.extent.bytes;
        self.slices.push_back(slice);
    }

    /// Takes the oldest slice, which has completed.
    pub(super) fn pop_slice(&mut self, now: Instant) -> Option<Slice> {
        let slice = self.slices.pop_front()?;
        self.bytes_in_flight -= slice.extent.bytes;
        // A covered slice may complete as soon as it has left, which says nothing of the path.
        if slice.extent.bytes >= LEAST_SAMPLE && !slice.is_covered {
            let seconds = (now - self.draining_since).as_secs_f64();
            // Idle time counts too, or a path that gets little work would keep a bad sample for long.
            let kept = match self.sampled.filter(|_| self.rate(now).is_some()) {
                Some(at) => RATE_MEMORY / (RATE_MEMORY + (now - at).as_secs_f64()),
                None => 0.0,
            };
            self.drained_bytes = self.drained_bytes * kept + slice.extent.bytes as f64;
            self.drained_seconds = self.drained_seconds * kept + seconds;
            self.sampled = Some(now);
        }
        self.draining_since = now;
        self.progress = now;
        Some(slice)
    }

    /// A path of this rate has completed a slice. A slower one that has rested is then unmeasured again.
    pub(super) fn note_passed_over(&mut self, now: Instant, by_rate: f64) {
        let has_rested =
            self.slices.is_empty() && self.sampled.is_some_and(|at| now >= at + self.rest);
        if has_rested && self.rate(now).is_some_and(|rate| rate < by_rate) {
            self.sampled = None;
            self.rest = RATE_LIFE.min(4 * self.rest);
        }
    }

    /// The bytes a second at which it has lately drained.
    pub(super) fn rate(&self, now: Instant) -> Option<f64> {
        let is_fresh = self.sampled.is_some_and(|sampled| now < sampled + RATE_LIFE);
        (is_fresh && self.drained_seconds > 0.0).then(|| self.drained_bytes / self.drained_seconds)
    }

    /// Answers the recall, if nothing of its leases is in flight any more.
    pub(super) fn release_if_drained(&mut self, io: &mut impl InitiatorIo) {
        let slices = &self.slices;
        let is_drained =
            |claims: &mut Vec<Claim>| !slices.iter().any(|it| claims.contains(&it.claim));
        if self.state == State::Up && self.recalled.take_if(is_drained).is_some() {
            io.send(self.id, &Request::Released);
        }
    }

    pub(super) fn close(&mut self, cause: Error, io: &mut impl InitiatorIo) {
        if self.state != State::Closing {
            self.state = State::Closing;
            io.close(self.id, cause);
        }
    }
}
