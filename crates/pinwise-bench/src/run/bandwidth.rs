//! One thread's loop in a bandwidth test: sending, receiving or both.
//!
//! `pump` is the hot loop. The rest decides where the measured window opens and closes.

use std::{
    mem,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use pinwise::{Result, ServiceType};

use super::{
    batch::{Alike, Batch},
    context::{EVENTS_PER_TURN, Run, seconds},
    receiver::Receiver,
    sender::Sender,
    tally::{Mark, Span, Tally, ThreadResult},
};
use crate::{
    Length,
    stats::{CountHistory, Timeline},
};

/// On UC and UD, what has not come this long after the peer's last send is lost.
const LOST_AFTER: Duration = Duration::from_millis(500);

/// What was sent and what was received, each with its time.
#[derive(Clone, Copy)]
struct Marks {
    sent: Mark,
    received: Mark,
}

pub(super) struct BandwidthLoop<'r, 'a> {
    run: &'r mut Run<'a>,
    tx: Sender,
    rx: Receiver,
    batch: Batch,
    sends: bool,
    receives: bool,
    events_per_turn: u32,
    largest_poll: u32,
    /// Messages of the warm-up, which are not reported.
    warm: u64,
}

impl<'r, 'a> BandwidthLoop<'r, 'a> {
    pub(super) fn new(run: &'r mut Run<'a>) -> Self {
        Self {
            tx: Sender::new(run),
            rx: Receiver::new(run),
            batch: Batch::new(run.settings),
            sends: run.bench.sends(run.leads),
            receives: run.bench.receives(run.leads),
            events_per_turn: run.settings.poll_batch.unwrap_or(EVENTS_PER_TURN),
            largest_poll: 0,
            warm: 0,
            run,
        }
    }

    /// Takes the completions that are there, and returns how many. The first poll sends what was
    /// posted.
    #[inline(always)]
    fn reap(&mut self) -> Result<u32> {
        let mut taken = 0;
        while taken < self.events_per_turn {
            let most = self.events_per_turn - taken;
            let count = self.batch.take(self.run.worker, most)?;
            taken += count;
            for index in 0..self.batch.runs().len() {
                self.account(self.batch.runs()[index])?;
            }
            // Posting comes first once too few are outstanding for one to be signalled.
            let few = self.tx.sent - self.tx.done < self.run.settings.signal_every.into();
            if count == 0 || few && self.sends {
                break;
            }
        }
        self.largest_poll = self.largest_poll.max(taken);
        Ok(taken)
    }

    #[inline(always)]
    fn account(&mut self, alike: Alike) -> Result<()> {
        if alike.is_receive {
            self.rx.take(self.run, alike)
        } else if let Some(index) = alike.tag.credit_qp() {
            self.rx.credit_written(self.run, index)
        } else {
            self.tx.completed(self.run, alike.tag)
        }
    }

    /// The messages to report: those sent if this end sends, or else those received.
    fn count(&self) -> u64 {
        if self.sends { self.tx.done } else { self.rx.received }.saturating_sub(self.warm)
    }

    /// Ends a turn that did `work`, and says whether the run is halted or `deadline` has passed.
    #[inline(always)]
    fn end_turn(&mut self, work: u32, deadline: Option<Instant>) -> Result<bool> {
        if work == 0 && self.run.settings.events {
            let until = self.tx.wakes_at().into_iter().chain(deadline).min();
            self.run.watchdog.sleep(self.run.worker, until)?;
        }
        if !self.run.watchdog.is_due(work) {
            return Ok(false);
        }
        let count = self.count();
        self.run.watchdog.check(self.run.worker, count, self.tx.sent + self.rx.received, deadline)
    }

    /// Moves messages until `more` says no, `deadline` passes or the run is halted.
    ///
    /// It is never inlined, as `bench/instructions` finds it by name.
    #[inline(never)]
    fn pump(&mut self, deadline: Option<Instant>, more: impl Fn(&Self) -> bool) -> Result<()> {
        while more(self) && !self.run.watchdog.halted {
            let work = self.tx.post_round(self.run)? + self.reap()?;
            if self.end_turn(work, deadline)? {
                break;
            }
        }
        Ok(())
    }

    /// Takes completions, and posts no message, while `more` says so.
    fn drain(&mut self, more: fn(&Self) -> bool) -> Result<()> {
        while more(self) {
            let work = self.reap()?;
            self.end_turn(work, None)?;
        }
        Ok(())
    }

    /// Whether the only sender has finished, so that the time since is no part of any window.
    fn is_over(&self) -> bool {
        !self.sends && self.run.watchdog.peer_is_done()
    }

    /// The messages that are known to have arrived.
    fn mark(&mut self) -> Result<Marks> {
        if self.tx.fences {
            for index in 0..self.run.qps.len() {
                self.tx.fence(self.run, index)?;
            }
            self.drain(|this| this.tx.placed < this.tx.sent)?;
        }
        let now = Instant::now();
        let count = self.count();
        self.run.watchdog.history.pin(now, count);
        // A receiver learns late that the sender has finished. Its window ends at the last arrival.
        let idle = self.is_over() || (!self.sends && self.run.watchdog.halted);
        let heard = if idle { self.run.watchdog.progressed } else { now };
        let run = &*self.run;
        let is_counted = |index: &usize| {
            run.settings.per_port && run.settings.is_on_second_port(run.first + index)
        };
        let second = (0..run.qps.len()).filter(is_counted);
        let placed = second.clone().map(|index| self.tx.placed_on(index)).sum();
        let received = second.map(|index| self.rx.received_on(index)).sum();
        Ok(Marks {
            sent: Mark { count: self.tx.placed, on_second_port: placed, at: now },
            received: Mark { count: self.rx.received, on_second_port: received, at: heard },
        })
    }

    /// Runs until `deadline`, and marks the counts there.
    fn mark_at(&mut self, deadline: Instant) -> Result<Marks> {
        if Instant::now() < deadline {
            self.pump(Some(deadline), |this| !this.is_over())?;
        }
        self.mark()
    }

    fn tally(&mut self, from: Marks, to: Marks) -> Tally {
        Tally {
            sent: self.sends.then_some(Span { from: from.sent, to: to.sent }),
            received: self.receives.then_some(Span { from: from.received, to: to.received }),
            posts: mem::replace(&mut self.tx.posts, Timeline::new(None)),
            arrivals: mem::replace(&mut self.tx.arrivals, Timeline::new(None)),
            history: mem::replace(&mut self.run.watchdog.history, CountHistory::new()),
            largest_poll: mem::take(&mut self.largest_poll),
            cut_short: self.run.watchdog.halted,
            uncounted: 0,
        }
    }

    /// Moves `each` messages on each queue pair, which no figure will include.
    fn warm_up(&mut self, each: u64) -> Result<()> {
        self.warm = each * self.run.qps.len() as u64;
        if self.sends {
            self.tx.allow(self.run, Some(each));
            self.pump(None, |this| this.tx.placed < this.warm)?;
        } else {
            // One at a time, so that none of the measured messages is taken with them.
            let usual = mem::replace(&mut self.events_per_turn, 1);
            self.pump(None, |this| this.rx.received < this.warm && !this.has_lost_the_rest())?;
            self.events_per_turn = usual;
        }
        self.run.watchdog.history = CountHistory::new();
        Ok(())
    }

    /// Whether the messages that are still missing will never come, as UC and UD may drop them.
    fn has_lost_the_rest(&self) -> bool {
        let watchdog = &self.run.watchdog;
        let lossy = self.run.settings.service != ServiceType::Reliable;
        lossy && watchdog.peer_is_done() && watchdog.now - watchdog.progressed > LOST_AFTER
    }

    /// Runs until each queue pair has moved `each` messages.
    fn counted(&mut self, each: u64, mut from: Marks) -> Result<Tally> {
        let total = each * self.run.qps.len() as u64;
        self.pump(None, |this| this.tx.placed < this.tx.goal)?;
        let mut to = self.mark()?;
        self.run.watchdog.flags.done_sending.fetch_add(1, Relaxed);
        if self.receives {
            self.pump(None, |this| this.rx.received < total && !this.has_lost_the_rest())?;
            let whole = self.rx.received >= total;
            let now = Instant::now();
            let count = self.count();
            let at = if whole { now } else { self.run.watchdog.progressed };
            to.received = Mark { count: self.rx.received, at, ..to.received };
            if !self.sends {
                self.run.watchdog.history.pin(at, count);
            }
            self.drain(|this| this.rx.credits_in_flight > 0 && !this.run.watchdog.halted)?;
        }
        let uncounted = from.received.count.saturating_sub(self.warm);
        from.received.at = from.received.at.min(to.received.at);
        Ok(Tally { uncounted, ..self.tally(from, to) })
    }

    /// Runs one size, and gives `emit` each part but the last.
    pub(super) fn measure(&mut self, emit: &dyn Fn(ThreadResult)) -> Result<ThreadResult> {
        let settings = self.run.settings;
        let mut start = self.run.start;
        // A pinwise peer starts at the barrier, but stock perftest may first spend a while timing its
        // clock. So a server waits for a stock client's first message, as perftest's own server does.
        let follows = self.receives && !self.run.leads && !self.run.peer_is_pinwise;
        if follows {
            self.pump(None, |this| this.rx.received == 0 && !this.is_over())?;
            start = Instant::now();
            self.run.watchdog.history = CountHistory::new();
        }
        let warm = settings.warm_up_each();
        if warm > 0 {
            self.warm_up(warm)?;
            start = Instant::now();
        }
        if self.sends {
            let spent = if settings.is_two_sided() { warm } else { 0 };
            self.tx.allow(self.run, settings.quota().map(|each| each - spent));
        }
        let mut from = self.mark()?;
        from.received.at = start;
        let tally = match settings.length {
            Length::Count { iterations } => self.counted(iterations, from)?,
            Length::Timed { seconds: whole, margin_seconds: margin } => {
                let opened = self.mark_at(start + seconds(margin))?;
                let from = if self.run.watchdog.halted || margin == 0 { from } else { opened };
                let to = self.mark_at(start + seconds(whole - margin))?;
                let cut_short = self.run.watchdog.halted;
                self.mark_at(start + seconds(whole))?;
                Tally { cut_short, ..self.tally(from, to) }
            }
            Length::Endless { period_seconds } => loop {
                start += seconds(period_seconds);
                let to = self.mark_at(start)?;
                let tally = self.tally(from, to);
                if tally.cut_short || self.is_over() {
                    break Tally { cut_short: true, ..tally };
                }
                emit(ThreadResult::Bandwidth(Box::new(tally)));
                from = to;
                // `tally` took the history. This gives the next period's its first point.
                self.mark()?;
            },
        };
        Ok(ThreadResult::Bandwidth(Box::new(tally)))
    }

    /// Goes on taking messages, so that a peer that has not finished is not left waiting.
    pub(super) fn linger(&mut self) -> Result<()> {
        let mut work = 0;
        while !self.run.watchdog.is_released(self.run.worker, work)? {
            work = self.reap()?;
            if work == 0 && self.run.settings.events {
                self.run.watchdog.sleep(self.run.worker, None)?;
            }
        }
        self.rx.finish(self.run);
        Ok(())
    }

    /// Whether the peer may need this end to poll.
    pub(super) fn is_needed(&self) -> bool {
        self.receives || self.run.is_in_software()
    }
}
