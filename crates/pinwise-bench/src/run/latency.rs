//! The loop of the latency tests, which have one queue pair and one message in flight. It reads the
//! clock once for each round trip.

use std::time::{Duration, Instant};

use pinwise::{Error, ErrorKind, Operation, Result};

use super::{
    context::{Run, seconds},
    tally::ThreadResult,
};
use crate::{Length, Verb, qps::completion, stats::Samples};

/// How much sooner than this end a stock peer may finish a timed `write-lat`, which it ends without
/// a word.
const CLOCK_SKEW: Duration = Duration::from_secs(1);

/// A warm-up leaves out a tenth of a counted run, up to this many round trips.
const WARM_UP: u64 = 100;

/// How often `write-lat` looks at its memory between polls of a card that owes it no completion.
const LOOKS_PER_POLL: u32 = 64;

struct LatencyLoop<'r, 'a> {
    run: &'r mut Run<'a>,
    verb: Verb,
    /// Whether a write arrives without this end's polling.
    is_on_card: bool,
    quota: u64,
    deadline: Option<Instant>,
    sent: u64,
    /// The requests that have completed. A request's tag is its number, counted from 1.
    done: u64,
    /// The peer's messages that have taken a receive.
    arrived: u64,
    /// The peer's messages, or the results of fetches, that the loop has waited for.
    answered: u64,
    receives_posted: u64,
    unsignalled: u32,
    gap: Duration,
    /// The pauses within the current round trip.
    paused: Duration,
}

impl LatencyLoop<'_, '_> {
    /// Polls until `ready`. Returns false if the run ends first.
    #[inline(always)]
    fn wait(&mut self, ready: impl Fn(&Self) -> Result<bool>) -> Result<bool> {
        while !ready(self)? {
            match self.poll() {
                // What arrived before the peer left still counts.
                Err(error) => return if ready(self)? { Ok(true) } else { Err(error) },
                Ok(_) if self.deadline.is_some() && self.run.watchdog.peer_is_done() => {
                    return Ok(false);
                }
                Ok(false) if self.run.settings.events => {
                    self.run.watchdog.sleep(self.run.worker, self.deadline)?;
                }
                Ok(_) => {}
            }
            if self.run.watchdog.is_due(0)
                && self.run.watchdog.check(self.sent, 0, self.deadline)?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Takes an event, and says whether there was one.
    #[inline(always)]
    fn poll(&mut self) -> Result<bool> {
        let Some(event) = self.run.worker.poll()? else { return Ok(false) };
        match completion(event)? {
            Some(done)
                if matches!(done.operation(), Operation::Receive | Operation::ReceiveWrite) =>
            {
                self.run.check_immediate(&done)?;
                if self.run.settings.validate {
                    self.run.verify_arrived(0, self.arrived, done.bytes(), done.bytes())?;
                }
                self.arrived += 1;
            }
            Some(done) => self.done = done.tag(),
            None => {}
        }
        Ok(true)
    }

    /// Waits for the peer's next message, or for the answer to this end's fetch.
    #[inline(always)]
    fn await_peer(&mut self) -> Result<bool> {
        let number = self.answered;
        let size = self.run.size;
        let came = match self.verb {
            Verb::Read | Verb::Atomic => self.wait(|this| Ok(this.done > number))?,
            _ if self.run.settings.is_two_sided() => self.wait(|this| Ok(this.arrived > number))?,
            // A write is seen by its last byte, which counts from 1.
            _ => {
                let memory = &self.run.qps[0].memory;
                let last = self.run.layout.target() + size - 1;

                self.wait(|this| {
                    let looks =
                        if this.is_on_card && this.done == this.sent { LOOKS_PER_POLL } else { 1 };
                    for _ in 0..looks {
                        if memory.load_u8(last)? == (number + 1) as u8 {
                            return Ok(true);
                        }
                    }
                    Ok(false)
                })?
            }
        };
        if came && self.run.settings.validate {
            match self.verb {
                _ if self.run.settings.watches_memory() => {
                    self.run.verify_arrived(0, number, size, size - 1)?
                }
                _ => self.run.verify_completed(0, number)?,
            }
        }
        self.answered += u64::from(came);
        Ok(came)
    }

    /// Replaces the receives that have been used.
    #[inline(always)]
    fn replenish(&mut self) -> Result<()> {
        let run = &mut self.run;
        let wanted = (self.arrived + u64::from(run.settings.rx_depth)).min(self.quota);
        if run.settings.is_two_sided() && self.receives_posted < wanted {
            run.receive_slots.post(
                run.worker,
                &run.qps[0],
                0,
                &mut 0,
                wanted - self.receives_posted,
            )?;
            self.receives_posted = wanted;
        }
        Ok(())
    }

    /// Waits out `--latency_gap`. In a ping-pong the peer does the same within each round trip.
    #[cold]
    fn pause(&mut self) {
        let start = Instant::now();
        while start.elapsed() < self.gap {
            std::hint::spin_loop();
        }
        self.paused = start.elapsed() + self.gap * u32::from(!self.verb.fetches());
    }

    /// Sends the next message, once the queue has room, and returns the time just before.
    #[inline(always)]
    fn post(&mut self) -> Result<Option<Instant>> {
        let settings = self.run.settings;
        if !self.wait(|this| Ok(this.sent - this.done < settings.tx_depth.into()))? {
            return Ok(None);
        }
        // The answer needs a receive. If one is still posted, replacing the used ones can wait until
        // the message is on its way.
        if self.receives_posted == self.arrived {
            self.replenish()?;
        }
        if !self.gap.is_zero() {
            self.pause();
        }
        let held = settings.validate.then(|| self.run.prepare(0, self.sent)).transpose()?;
        self.sent += 1;
        self.unsignalled += 1;
        let signal = self.unsignalled == settings.signal_every || self.sent == self.quota;
        if signal {
            self.unsignalled = 0;
        }
        let qp = &self.run.qps[0];
        let size = self.run.size;
        if settings.watches_memory() {
            qp.memory.store_u8(size - 1, self.sent as u8)?;
        }
        let local = qp.memory.part(..size)?;
        let request = self.run.operation.request(local, qp.remote, self.sent as u32, held);
        // The clock is read before the post. If it were read after, a delay between the two would
        // make the next sample shorter than any round trip.
        let now = Instant::now();
        self.run.worker.post(&qp.connection, request.tag(self.sent).signalled(signal))?;
        self.run.worker.flush();
        Ok(Some(now))
    }

    /// A sample runs from one post to the next. It is recorded while the message is in flight.
    fn measure(&mut self, samples: &mut Samples, window: Option<(Instant, Instant)>) -> Result<()> {
        // The server writes first; in the other tests the client leads.
        let leads = self.run.leads != (self.verb == Verb::Write);
        let untimed =
            if self.run.settings.warm_up { (self.quota / 10).clamp(1, WARM_UP) } else { 0 };
        let mut previous = None;
        while self.sent < self.quota
            && (leads || self.await_peer()?)
            && let Some(now) = self.post()?
        {
            if let Some(previous) = previous
                && window.is_none_or(|(from, to)| from <= previous && now <= to)
            {
                samples.record(previous, (now - previous).saturating_sub(self.paused));
            }
            self.replenish()?;
            self.run.watchdog.at(now, self.sent, 0)?;
            previous = (self.sent > untimed).then_some(now);
            let over = self.run.watchdog.halted || self.deadline.is_some_and(|end| now >= end);
            if over || (leads && !self.await_peer()?) {
                return Ok(());
            }
        }
        self.wait(|this| Ok(this.done == this.sent || this.deadline.is_some())).map(drop)
    }
}

pub(super) fn latency(run: &mut Run<'_>) -> Result<ThreadResult> {
    let settings = run.settings;
    let size = run.size as u32;
    let mut samples = Samples::new(settings.quota().filter(|_| settings.keep_samples));
    let start = Instant::now();
    let verb = settings.test.verb;
    let (window, deadline) = match settings.length {
        Length::Timed { seconds: whole, margin_seconds: margin } => {
            let end = start + seconds(whole);
            let margin = seconds(margin);
            (Some((start + margin, end - margin)), Some(end))
        }
        _ => (None, None),
    };
    let mut round_trips = LatencyLoop {
        verb,
        is_on_card: !run.is_in_software(),
        quota: settings.quota().unwrap_or(u64::MAX),
        deadline,
        sent: 0,
        done: 0,
        arrived: 0,
        answered: 0,
        receives_posted: settings.rx_depth.into(),
        unsignalled: 0,
        gap: Duration::from_micros(settings.latency_gap_us.into()),
        paused: Duration::ZERO,
        run,
    };
    let measured = round_trips.measure(&mut samples, window);
    let may_have_left = verb == Verb::Write && !round_trips.run.peer_is_pinwise;
    if !(may_have_left && deadline.is_some_and(|end| Instant::now() + CLOCK_SKEW >= end)) {
        measured?;
    }
    // Sends and writes are reported as half a round trip, as perftest reports them.
    let legs = if verb.fetches() { 1 } else { 2 };
    let cut_short = round_trips.run.watchdog.halted && round_trips.sent < round_trips.quota;
    let Some(mut row) = samples.summary(size, legs, start) else {
        let none = Error::new(ErrorKind::TimedOut, "no round trip could be timed");
        return if cut_short {
            Ok(ThreadResult::Latency(None))
        } else {
            Err(none.with_help("raise -D, or lower -s"))
        };
    };
    row.iterations = if deadline.is_some() { row.samples } else { round_trips.sent };
    row.cut_short = cut_short;
    Ok(ThreadResult::Latency(Some(Box::new(row))))
}
