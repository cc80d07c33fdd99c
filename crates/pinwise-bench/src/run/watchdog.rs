//! What a measuring loop does now and then: read the clock, publish its progress, and notice a stop
//! or a dead peer.
//!
//! A loop counts its work, and comes here only after enough of it. That keeps the clock and the
//! shared atomics out of the cost of a request.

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

use crate::{Bench, control::sleep_on, stats::CountHistory};

/// Polls and requests between two readings of the clock.
const WORK_PER_READING: u32 = 256;
/// How often progress is published and the flags are read.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// How many checks a run survives once the control connection has ended. If the peer only finished,
/// its last message arrives in that time. If it failed, a failed request says more of the cause.
const GRACE_CHECKS: u32 = 5;
/// A loop that sees no progress offers its core this often, in case the peer shares it.
const YIELD: Duration = Duration::from_millis(1);
/// After this long with no progress, the loop naps between its turns. A peer that has stopped then
/// takes no core until the timeout.
const STALLED: Duration = Duration::from_secs(1);
/// The longest nap. No event would end it for a write that lands on a card.
const NAP: Duration = Duration::from_millis(1);

const NEVER_WORKED: &str = "check that the peer runs the same test. Then try -s 8: if that passes, a \
    link on the path has too small an MTU; if not, check the GIDs and any firewall";
const HAS_WORKED: &str = "the peer has stopped, or packets are being lost: check that it runs, the \
    MTU of every link on the path, and the counters in `pinwise doctor --watch 60`";

/// What the measuring threads and the one that watches the control connection tell each other.
///
/// No flag publishes other memory, so `Relaxed` is enough for all of them.
#[derive(Default)]
pub(super) struct SharedFlags {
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

/// One thread's clock, progress and timeouts.
pub(super) struct Watchdog<'a> {
    bench: &'a Bench,
    pub flags: &'a SharedFlags,
    peer_timeout: Duration,
    work: u32,
    /// The latest reading of the clock.
    pub now: Instant,
    check_due: Instant,
    yield_due: Instant,
    /// The count that is reported, as last seen and as last published.
    count: u64,
    published: u64,
    progress: u64,
    /// When the test was last seen to move.
    pub progressed: Instant,
    /// When it was last seen to move, or the device to serve the peer.
    active: Instant,
    pub history: CountHistory,
    checks_since_peer_left: u32,
    pub halted: bool,
}

impl<'a> Watchdog<'a> {
    pub(super) fn new(bench: &'a Bench, flags: &'a SharedFlags) -> Self {
        let now = Instant::now();
        Self {
            bench,
            flags,
            peer_timeout: bench.settings.peer_timeout(),
            work: 0,
            now,
            check_due: now,
            yield_due: now + YIELD,
            count: 0,
            published: 0,
            progress: 0,
            progressed: now,
            active: now,
            history: CountHistory::new(),
            checks_since_peer_left: 0,
            halted: false,
        }
    }

    /// Notes one turn of a loop that did `work`, and says whether it is time to [check](Self::check).
    #[inline(always)]
    pub(super) fn is_due(&mut self, work: u32) -> bool {
        // A turn counts for something even if it moved nothing, or an idle loop would never look up.
        self.work += work + 8;
        self.work >= WORK_PER_READING
    }

    /// Says whether the run is halted or `deadline` has passed. `count` is the messages to report,
    /// and `other` any further count that rises while the test moves.
    #[inline(never)]
    pub(super) fn check(
        &mut self,
        worker: &mut Worker,
        count: u64,
        other: u64,
        deadline: Option<Instant>,
    ) -> Result<bool> {
        self.work = 0;
        self.at(Instant::now(), count, other)?;
        self.history.pass(self.now, count);
        self.offer_core(worker)?;
        Ok(self.halted || deadline.is_some_and(|deadline| self.now >= deadline))
    }

    fn offer_core(&mut self, worker: &mut Worker) -> Result<()> {
        if self.now < self.yield_due {
            return Ok(());
        }
        if worker.take_served() {
            self.active = self.now;
        }
        // Both ends of a ping-pong wait out the gap.
        let gaps = 2 * Duration::from_micros(self.bench.settings.latency_gap_us.into());
        if self.now - self.active.max(self.progressed) > STALLED + gaps {
            return self.sleep(worker, Some(self.now + NAP));
        }
        thread::yield_now();
        self.yield_due = self.now + YIELD;
        Ok(())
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
        if now < self.check_due { Ok(()) } else { self.check_flags() }
    }

    #[cold]
    fn check_flags(&mut self) -> Result<()> {
        self.check_due = self.now + CHECK_INTERVAL;
        self.bench.monitor.add(self.count.saturating_sub(self.published));
        self.published = self.count;
        self.halted |= self.flags.halt.load(Relaxed) || self.bench.monitor.is_stopped();
        if let Some(error) = self.flags.peer_gone.get() {
            self.checks_since_peer_left += 1;
            if self.checks_since_peer_left > GRACE_CHECKS {
                return Err(error.clone());
            }
        }
        if self.now - self.progressed > self.peer_timeout {
            let verb = self.bench.settings.test.verb;
            let seconds = self.peer_timeout.as_secs();
            // A latency test counts the message that is still on its way.
            let (history, help) = if self.count <= 1 {
                ("the path has not been seen to work", NEVER_WORKED)
            } else {
                ("the path had worked until then", HAS_WORKED)
            };
            let message = format!("no {verb} completed or arrived for {seconds} s; {history}");
            return Err(Error::new(ErrorKind::TimedOut, message).with_help(help));
        }
        Ok(())
    }

    /// Sleeps until the device has something, or at the latest until `until`.
    #[inline(never)]
    pub(super) fn sleep(&mut self, worker: &mut Worker, until: Option<Instant>) -> Result<()> {
        let due = worker.arm(Wake::Any)?;
        let now = Instant::now();
        let left = due.into_iter().chain(until).map(|at| at.saturating_duration_since(now));
        let left = left.fold(CHECK_INTERVAL, Duration::min);
        // Time passes in a sleep, so the next turn must read the clock.
        self.work = WORK_PER_READING;
        if left.is_zero() {
            Ok(())
        } else {
            sleep_on(&mut [PollFd::new(worker, PollFlags::IN)], left)
        }
    }

    /// For the loop that follows the measuring, in which idleness is no failure. Its last turn did
    /// `work`.
    #[inline]
    pub(super) fn is_released(&mut self, worker: &mut Worker, work: u32) -> Result<bool> {
        if work > 0 {
            self.active = self.now;
        }
        if self.is_due(0) {
            self.work = 0;
            self.now = Instant::now();
            self.offer_core(worker)?;
        }
        Ok(self.flags.release.load(Relaxed))
    }

    #[inline]
    pub(super) fn peer_is_done(&self) -> bool {
        self.flags.peer_done.load(Relaxed)
    }
}
