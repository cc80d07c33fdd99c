//! One thread's part in a bandwidth test: sending, receiving or both.

use std::{
    mem,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use pinwise::{Operation, Result, ServiceType};

use super::{
    EVENTS_PER_TURN, Part, Run,
    receiver::{CREDIT, Receiver},
    seconds,
    sender::Sender,
    tally::{Mark, Tally},
};
use crate::{
    Length,
    lanes::completion,
    stats::{Series, Timeline},
};

/// On UC and UD, what has not come this long after the peer's last send is lost.
const LOST_AFTER: Duration = Duration::from_millis(500);

/// What was sent and what was received, each with its time.
type Marks = [Mark; 2];

pub(super) struct Flow<'r, 'a> {
    run: &'r mut Run<'a>,
    tx: Sender,
    rx: Receiver,
    sends: bool,
    receives: bool,
    events_per_turn: u32,
    largest_poll: u32,
    /// Messages of the warm-up, which are not reported.
    warm: u64,
}

impl<'r, 'a> Flow<'r, 'a> {
    pub(super) fn new(run: &'r mut Run<'a>) -> Self {
        Self {
            tx: Sender::new(run),
            rx: Receiver::new(run),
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
            let Some(event) = self.run.worker.poll()? else { break };
            let Some(done) = completion(event)? else { continue };
            taken += 1;
            if self.receives {
                if let Operation::Receive | Operation::ReceiveWrite = done.operation() {
                    self.rx.take(self.run, &done)?;
                    continue;
                } else if done.tag() & CREDIT != 0 {
                    self.rx.credit_written(self.run, done.tag())?;
                    continue;
                }
            }
            self.tx.completed(self.run, done.tag())?;
            // Posting comes first once too few are outstanding for one to be signalled.
            let few = self.tx.sent - self.tx.done < self.run.settings.signal_every.into();
            if few && self.run.worker.queued_events() == 0 {
                break;
            }
        }
        self.largest_poll = self.largest_poll.max(taken);
        Ok(taken)
    }

    fn count(&self) -> u64 {
        if self.sends { self.tx.done } else { self.rx.received }.saturating_sub(self.warm)
    }

    /// Ends a turn that did `work`, and says whether the run is halted or `deadline` has passed.
    #[inline(always)]
    fn rest(&mut self, work: u32, deadline: Option<Instant>) -> Result<bool> {
        if work == 0 && self.run.settings.events {
            let until = self.tx.wakes_at().into_iter().chain(deadline).min();
            self.run.watch.sleep(self.run.worker, until)?;
        }
        if !self.run.watch.is_due(work) {
            return Ok(false);
        }
        self.run.watch.look(self.count(), self.tx.sent + self.rx.received, deadline)
    }

    /// Moves messages until `more` says no, `deadline` passes or the run is halted.
    #[inline(never)]
    fn pump(&mut self, deadline: Option<Instant>, more: impl Fn(&Self) -> bool) -> Result<()> {
        while more(self) && !self.run.watch.halted {
            let work = self.tx.post_round(self.run)? + self.reap()?;
            if self.rest(work, deadline)? {
                break;
            }
        }
        Ok(())
    }

    /// Takes completions, and posts no message, while `more` says so.
    fn drain(&mut self, more: fn(&Self) -> bool) -> Result<()> {
        while more(self) {
            let work = self.reap()?;
            self.rest(work, None)?;
        }
        Ok(())
    }

    /// Whether the only sender has finished, so that the time since is no part of any window.
    fn is_over(&self) -> bool {
        !self.sends && self.run.watch.peer_is_done()
    }

    /// The messages that are known to have arrived.
    fn mark(&mut self) -> Result<Marks> {
        if self.tx.fences {
            (0..self.run.lanes.len()).try_for_each(|index| self.tx.fence(self.run, index))?;
            self.drain(|this| this.tx.placed < this.tx.sent)?;
        }
        let now = Instant::now();
        let count = self.count();
        self.run.watch.series.pin(now, count);
        let idle = self.is_over() || (!self.sends && self.run.watch.halted);
        let heard = if idle { self.run.watch.progressed } else { now };
        Ok([(self.tx.placed, now), (self.rx.received, heard)])
    }

    fn mark_at(&mut self, deadline: Instant) -> Result<Marks> {
        if Instant::now() < deadline {
            self.pump(Some(deadline), |this| !this.is_over())?;
        }
        self.mark()
    }

    fn tally(&mut self, from: Marks, to: Marks) -> Tally {
        let [posts, arrivals] = [&mut self.tx.posts, &mut self.tx.arrivals]
            .map(|timeline| mem::replace(timeline, Timeline::new(None)));
        Tally {
            sent: self.sends.then_some((from[0], to[0])),
            received: self.receives.then_some((from[1], to[1])),
            posts,
            arrivals,
            series: mem::replace(&mut self.run.watch.series, Series::new()),
            largest_poll: mem::take(&mut self.largest_poll),
            cut_short: self.run.watch.halted,
            uncounted: 0,
        }
    }

    /// Moves `each` messages on each queue pair, which no figure will include.
    fn warm_up(&mut self, each: u64) -> Result<()> {
        self.warm = each * self.run.lanes.len() as u64;
        if self.sends {
            self.tx.allow(self.run, Some(each));
            self.pump(None, |this| this.tx.placed < this.warm)?;
        } else {
            // One at a time, so that none of the measured messages is taken with them.
            let usual = mem::replace(&mut self.events_per_turn, 1);
            self.pump(None, |this| this.rx.received < this.warm && !this.has_lost_the_rest())?;
            self.events_per_turn = usual;
        }
        self.run.watch.series = Series::new();
        Ok(())
    }

    fn has_lost_the_rest(&self) -> bool {
        let watch = &self.run.watch;
        let lossy = self.run.settings.service != ServiceType::Reliable;
        lossy && watch.peer_is_done() && watch.now - watch.progressed > LOST_AFTER
    }

    fn counted(&mut self, each: u64, mut from: Marks) -> Result<Tally> {
        let total = each * self.run.lanes.len() as u64;
        self.pump(None, |this| this.tx.placed < this.tx.goal)?;
        let mut to = self.mark()?;
        self.run.watch.signals.done_sending.fetch_add(1, Relaxed);
        if self.receives {
            self.pump(None, |this| this.rx.received < total && !this.has_lost_the_rest())?;
            let whole = self.rx.received >= total;
            let now = Instant::now();
            let count = self.count();
            to[1] = (self.rx.received, if whole { now } else { self.run.watch.progressed });
            if !self.sends {
                self.run.watch.series.pin(to[1].1, count);
            }
            self.drain(|this| this.rx.credits_in_flight > 0 && !this.run.watch.halted)?;
        }
        let uncounted = from[1].0.saturating_sub(self.warm);
        from[1].1 = from[1].1.min(to[1].1);
        Ok(Tally { uncounted, ..self.tally(from, to) })
    }

    /// Runs one size, and gives `emit` each part but the last.
    pub(super) fn measure(&mut self, emit: &dyn Fn(Part)) -> Result<Part> {
        let settings = self.run.settings;
        let mut start = self.run.start;
        // pinwise starts at the barrier. Stock perftest may first spend a while on its clock. As its
        // server does, this one lets the client begin a bidirectional test.
        let follows = self.receives && !self.run.leads && !self.run.peer_is_pinwise;
        if follows {
            self.pump(None, |this| this.rx.received == 0 && !this.is_over())?;
            start = Instant::now();
            self.run.watch.series = Series::new();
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
        from[1].1 = start;
        let tally = match settings.length {
            Length::Count { iterations } => self.counted(iterations, from)?,
            Length::Timed { seconds: whole, margin_seconds: margin } => {
                let opened = self.mark_at(start + seconds(margin))?;
                let from = if self.run.watch.halted || margin == 0 { from } else { opened };
                let to = self.mark_at(start + seconds(whole - margin))?;
                let cut_short = self.run.watch.halted;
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
                emit(Part::Bandwidth(Box::new(tally)));
                (from, _) = (to, self.mark()?);
            },
        };
        Ok(Part::Bandwidth(Box::new(tally)))
    }

    /// Goes on taking messages, so that a peer that has not finished is not left waiting.
    pub(super) fn linger(&mut self) -> Result<()> {
        while !self.run.watch.is_released() {
            if self.reap()? == 0 && self.run.settings.events {
                self.run.watch.sleep(self.run.worker, None)?;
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
