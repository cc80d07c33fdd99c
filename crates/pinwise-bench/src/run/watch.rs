//! What a measuring loop must do now and then: mind the time, the peer and the stop flag.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result, Wake, Worker};
use rustix::event::{PollFd, PollFlags};

use crate::{Bench, control::sleep_on, stats::Series};

/// Polls and requests between two readings of the clock.
const WORK_PER_READING: u32 = 256;
/// How often progress is published and the signals are read.
const CHORES: Duration = Duration::from_millis(50);
/// How long a run goes on once the control connection has ended. By then the peer's last message has
/// arrived if it merely finished, or a failed request has said more than that end could.
const GRACE_ROUNDS: u32 = 5;
/// A loop that sees no progress offers its core this often, in case the peer shares it.
const YIELD: Duration = Duration::from_millis(1);

/// What the measuring threads and the one that minds the control connection tell each other.
#[derive(Default)]
pub(super) struct Signals {
    /// Measuring is to end early.
    pub halt: AtomicBool,
    /// The peer has sent its last message.
    pub peer_done: AtomicBool,
    /// Why the control connection ended.
    pub peer_gone: OnceLock<Error>,
    /// Threads that have sent their last message.
    pub done_sending: AtomicU32,
    /// The peer needs nothing more of this end's queue pairs.
    pub release: AtomicBool,
}

pub(super) struct Watch<'a> {
    bench: &'a Bench,
    pub signals: &'a Signals,
    patience: Duration,
    work: u32,
    /// The latest reading of the clock.
    pub now: Instant,
    chores_due: Instant,
    yield_due: Instant,
    /// The count that is reported, as last seen and as last published.
    count: u64,
    published: u64,
    progress: u64,
    /// When the test was last seen to move.
    pub progressed: Instant,
    pub series: Series,
    rounds_alone: u32,
    pub halted: bool,
}

impl<'a> Watch<'a> {
    pub(super) fn new(bench: &'a Bench, signals: &'a Signals) -> Self {
        let now = Instant::now();
        Self {
            bench,
            signals,
            patience: bench.settings.patience(),
            work: 0,
            now,
            chores_due: now,
            yield_due: now + YIELD,
            count: 0,
            published: 0,
            progress: 0,
            progressed: now,
            series: Series::new(),
            rounds_alone: 0,
            halted: false,
        }
    }

    /// Notes one turn of a loop that did `work`, and says whether it is time to [look](Self::look).
    #[inline(always)]
    pub(super) fn is_due(&mut self, work: u32) -> bool {
        self.work += work + 8;
        self.work >= WORK_PER_READING
    }

    /// Says whether the run is halted or `deadline` has passed. `count` is the messages to report,
    /// and `other` any further count that rises while the test moves.
    #[inline(never)]
    pub(super) fn look(
        &mut self,
        count: u64,
        other: u64,
        deadline: Option<Instant>,
    ) -> Result<bool> {
        self.work = 0;
        self.at(Instant::now(), count, other)?;
        self.series.pass(self.now, count);
        self.offer_core();
        Ok(self.halted || deadline.is_some_and(|deadline| self.now >= deadline))
    }

    fn offer_core(&mut self) {
        if self.now >= self.yield_due {
            thread::yield_now();
            self.yield_due = self.now + YIELD;
        }
    }

    /// For a loop that has read the clock itself.
    #[inline]
    pub(super) fn at(&mut self, now: Instant, count: u64, other: u64) -> Result<()> {
        self.now = now;
        self.count = count;
        if count + other != self.progress {
            self.progress = count + other;
            self.progressed = now;
            self.yield_due = now + YIELD;
        }
        if now < self.chores_due { Ok(()) } else { self.chores() }
    }

    #[cold]
    fn chores(&mut self) -> Result<()> {
        self.chores_due = self.now + CHORES;
        self.bench.monitor.add(self.count.saturating_sub(self.published));
        self.published = self.count;
        self.halted |= self.signals.halt.load(Relaxed) || self.bench.monitor.is_stopped();
        if let Some(error) = self.signals.peer_gone.get() {
            self.rounds_alone += 1;
            if self.rounds_alone > GRACE_ROUNDS {
                return Err(error.clone());
            }
        }
        if self.now - self.progressed > self.patience {
            let verb = self.bench.settings.test.verb;
            let seconds = self.patience.as_secs();
            let message = format!("no {verb} completed or arrived for {seconds} s");
            return Err(Error::new(ErrorKind::TimedOut, message)
                .with_help("check that the peer runs, and with the same test and options"));
        }
        Ok(())
    }

    /// Sleeps until the device has something, or at the latest until `until`.
    #[inline(never)]
    pub(super) fn sleep(&mut self, worker: &mut Worker, until: Option<Instant>) -> Result<()> {
        let due = worker.arm(Wake::Any)?;
        let now = Instant::now();
        let left = due.into_iter().chain(until).map(|at| at.saturating_duration_since(now));
        let left = left.fold(CHORES, Duration::min);
        self.work = WORK_PER_READING;
        if left.is_zero() {
            Ok(())
        } else {
            sleep_on(&mut [PollFd::new(worker, PollFlags::IN)], left)
        }
    }

    /// For the loop that follows the measuring, in which idleness is no failure.
    #[inline]
    pub(super) fn is_released(&mut self) -> bool {
        if self.is_due(0) {
            self.work = 0;
            self.now = Instant::now();
            self.offer_core();
        }
        self.signals.release.load(Relaxed)
    }

    #[inline]
    pub(super) fn peer_is_done(&self) -> bool {
        self.signals.peer_done.load(Relaxed)
    }
}
