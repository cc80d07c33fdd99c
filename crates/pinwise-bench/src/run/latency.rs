//! The loop of the latency tests, which have one queue pair and one message in flight. It reads the
//! clock once for each round trip.
//!
//! It is compiled once for each operation, so that a round trip does not ask which test it is in.

use std::time::{Duration, Instant};

use pinwise::{Completion, Error, ErrorKind, Event, Exposed, Part, Result, Status};

use super::{
    context::{Operation, Run, seconds, with_constant},
    tally::ThreadResult,
};
use crate::{
    Length, Verb,
    qps::{TestQp, completion},
    stats::Samples,
};

/// How much sooner than this end a stock peer may finish a timed `write-lat`, which it ends without
/// a word.
const CLOCK_SKEW: Duration = Duration::from_secs(1);

/// A warm-up leaves out a tenth of a counted run, up to this many round trips.
const WARM_UP: u64 = 100;

/// How often `write-lat` looks at its memory between polls of a card that owes it no completion.
const LOOKS_PER_POLL: u32 = 64;

/// The longest run that only notes the time of each post, and leaves its statistics until it has
/// ended. That takes 1 MiB. Any other run records each sample while the next message is in flight.
const MOST_STAMPS: u64 = 1 << 16;

struct LatencyLoop<'r, 'a> {
    run: &'r mut Run<'a>,
    qp: &'a TestQp,
    /// The memory of every request.
    local: Part<'a, Exposed>,
    /// The offset of the last byte of the peer's writes.
    last_byte: usize,
    validate: bool,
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
    /// The number of the next request that is signalled.
    signal_at: u64,
    /// The depth of the send queue.
    depth: u64,
    gap: Option<Duration>,
    /// The pauses within the current round trip.
    paused: Duration,
    /// The time of each post, with room for the whole run or for none of it.
    stamps: Vec<Instant>,
    samples: Samples,
    /// The posts of the warm-up.
    untimed: u64,
    /// The part of a timed run that counts.
    window: Option<(Instant, Instant)>,
    /// When the current sample began.
    previous: Option<Instant>,
}

impl LatencyLoop<'_, '_> {
    /// Polls until `ready`. Returns false if the run ends first.
    #[inline(always)]
    fn wait(&mut self, ready: impl Fn(&Self) -> Result<bool>) -> Result<bool> {
        while !ready(self)? {
            match self.poll() {
                // What arrived before the peer left still counts.
                Err(error) => return if ready(self)? { Ok(true) } else { Err(error) },
                Ok(true) => {}
                Ok(false) if self.idle()? => {}
                Ok(false) => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Follows a poll that found nothing, and says whether the run goes on.
    #[inline(always)]
    fn idle(&mut self) -> Result<bool> {
        let run = &mut *self.run;
        if self.deadline.is_some() && run.watchdog.peer_is_done() {
            return Ok(false);
        }
        if run.settings.events {
            run.watchdog.sleep(run.worker, self.deadline)?;
        }
        Ok(!run.watchdog.is_due(0)
            || !run.watchdog.check(run.worker, self.sent, 0, self.deadline)?)
    }

    /// Takes an event, and says whether there was one.
    #[inline(always)]
    fn poll(&mut self) -> Result<bool> {
        match self.run.worker.poll() {
            Ok(Some(Event::Completed(ref done))) if done.status() == Status::Success => {
                self.count(done).map(|()| true)
            }
            Ok(None) => Ok(false),
            other => unusual(other),
        }
    }

    #[inline(always)]
    fn count(&mut self, done: &Completion) -> Result<()> {
        use pinwise::Operation::{Receive, ReceiveWrite};
        if matches!(done.operation(), Receive | ReceiveWrite) {
            self.run.check_immediate(done.immediate().is_some())?;
            if self.validate {
                self.run.verify_arrived(0, self.arrived, done.bytes(), done.bytes())?;
            }
            self.arrived += 1;
        } else {
            self.done = done.tag();
        }
        Ok(())
    }

    /// Whether the peer's next write has landed. It is seen by its last byte, which counts from 1.
    #[inline(always)]
    fn is_written(&self) -> Result<bool> {
        let mut looks = 0;
        while self.qp.memory.load_u8(self.last_byte)? != (self.answered + 1) as u8 {
            looks += 1;
            if looks == LOOKS_PER_POLL || !self.is_on_card || self.done != self.sent {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Waits for the peer's next message, or for the answer to this end's fetch.
    #[inline(always)]
    fn await_peer(&mut self, operation: Operation) -> Result<bool> {
        let came = if operation.fetches() {
            self.wait(|this| Ok(this.done > this.answered))?
        } else if operation.takes_receive() {
            self.wait(|this| Ok(this.arrived > this.answered))?
        } else {
            self.wait(
                #[inline(always)]
                |this| this.is_written(),
            )?
        };
        if came && self.validate {
            let size = self.run.size;
            match operation {
                Operation::Write => self.run.verify_arrived(0, self.answered, size, size - 1)?,
                _ => self.run.verify_completed(0, self.answered)?,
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
        if self.receives_posted < wanted {
            run.receive_slots.post(
                run.worker,
                self.qp,
                0,
                &mut 0,
                wanted - self.receives_posted,
                1,
            )?;
            self.receives_posted = wanted;
        }
        Ok(())
    }

    /// Waits out `--latency_gap`. In a ping-pong the peer does the same within each round trip.
    #[cold]
    fn pause(&mut self, gap: Duration) {
        let start = Instant::now();
        while start.elapsed() < gap {
            std::hint::spin_loop();
        }
        self.paused = start.elapsed() + gap * u32::from(!self.run.operation.fetches());
    }

    /// Sends the next message, once the queue has room, and returns the time just before.
    #[inline(always)]
    fn post(&mut self, operation: Operation) -> Result<Option<Instant>> {
        if !self.wait(|this| Ok(this.sent - this.done < this.depth))? {
            return Ok(None);
        }
        // The answer needs a receive. If one is still posted, replacing the used ones can wait until
        // the message is on its way.
        if operation.takes_receive() && self.receives_posted == self.arrived {
            self.replenish()?;
        }
        if let Some(gap) = self.gap {
            self.pause(gap);
        }
        let held = if self.validate { Some(self.run.prepare(0, self.sent)?) } else { None };
        self.sent += 1;
        let signal = self.sent == self.signal_at;
        if signal {
            self.signal_at = self.quota.min(self.sent + u64::from(self.run.settings.signal_every));
        }
        if matches!(operation, Operation::Write) {
            self.qp.memory.store_u8(self.run.size - 1, self.sent as u8)?;
        }
        // The clock is read before the post. If it were read after, a delay between the two would
        // make the next sample shorter than any round trip.
        let now = Instant::now();
        let request = operation.request(self.local, self.qp.remote, self.sent as u32, held);
        let worker = &mut *self.run.worker;
        worker.post(&self.qp.connection, request.tag(self.sent).signalled(signal))?;
        worker.flush();
        Ok(Some(now))
    }

    /// Records the sample that ends with post `number`. A sample runs from one post to the next.
    fn record(&mut self, number: u64, now: Instant) {
        if let Some(previous) = self.previous
            && self.window.is_none_or(|(from, to)| from <= previous && now <= to)
        {
            self.samples.record(previous, (now - previous).saturating_sub(self.paused));
        }
        self.previous = (number > self.untimed).then_some(now);
    }

    /// Takes the time of the latest post, and says whether the run goes on.
    #[inline(always)]
    fn note(&mut self, now: Instant) -> Result<bool> {
        if self.stamps.len() < self.stamps.capacity() {
            self.stamps.push(now);
            return Ok(true);
        }
        self.record(self.sent, now);
        self.run.watchdog.at(now, self.sent, 0)?;
        Ok(!self.run.watchdog.halted && self.deadline.is_none_or(|end| now < end))
    }

    /// Whether this end posts first. In `write-lat` that is the server, and otherwise the client.
    fn leads(&self) -> bool {
        self.run.leads != (self.run.settings.test.verb == Verb::Write)
    }

    #[inline(never)]
    fn ping_pong(&mut self, operation: impl Fn() -> Operation) -> Result<()> {
        let operation = operation();
        let leads = self.leads();
        while self.sent < self.quota
            && (leads || self.await_peer(operation)?)
            && let Some(now) = self.post(operation)?
        {
            if operation.takes_receive() {
                self.replenish()?;
            }
            if !self.note(now)? || (leads && !self.await_peer(operation)?) {
                return Ok(());
            }
        }
        self.finish()
    }

    /// Waits for the last requests of a counted run that was not halted.
    #[inline(never)]
    fn finish(&mut self) -> Result<()> {
        if self.deadline.is_none() && !self.run.watchdog.halted {
            self.wait(|this| Ok(this.done == this.sent))?;
        }
        Ok(())
    }

    /// Waits until the peer is seen to run, which for the end that leads takes one round trip. Stock
    /// perftest first times the processor's clock, and on a loaded machine that may outlast a short `-D`.
    #[cold]
    fn meet_peer(&mut self) -> Result<bool> {
        let operation = self.run.operation;
        if self.leads() {
            Ok(self.post(operation)?.is_some() && self.await_peer(operation)?)
        } else if operation.takes_receive() {
            self.wait(|this| Ok(this.arrived > 0))
        } else {
            self.wait(Self::is_written)
        }
    }

    fn measure(&mut self) -> Result<()> {
        if let Length::Timed { seconds: whole, margin_seconds: margin } = self.run.settings.length {
            if !self.run.operation.fetches() && !self.meet_peer()? {
                return Ok(());
            }
            let start = Instant::now();
            let end = start + seconds(whole);
            self.window = Some((start + seconds(margin), end - seconds(margin)));
            self.deadline = Some(end);
        }
        let measured = with_constant!(self.run.operation, |operation| self.ping_pong(operation));
        for (number, stamp) in (1..).zip(std::mem::take(&mut self.stamps)) {
            self.record(number, stamp);
        }
        measured
    }
}

/// Takes what a poll gave, other than a request that succeeded.
#[cold]
fn unusual(polled: Result<Option<Event>>) -> Result<bool> {
    polled?.map_or(Ok(false), |event| completion(event).map(|_| true))
}

pub(super) fn latency(run: &mut Run<'_>) -> Result<ThreadResult> {
    let settings = run.settings;
    let size = run.size as u32;
    let samples = Samples::new(settings.quota().filter(|_| settings.keep_samples));
    let quota = settings.quota().unwrap_or(u64::MAX);
    let gap =
        Some(Duration::from_micros(settings.latency_gap_us.into())).filter(|gap| !gap.is_zero());
    // A pause belongs to one sample, and a stamp does not tell of it.
    let room = if quota <= MOST_STAMPS && gap.is_none() { quota } else { 0 };
    // Written once, so that no page fault falls into a sample.
    let mut stamps = vec![run.start; room as usize];
    stamps.clear();
    let start = Instant::now();
    let verb = settings.test.verb;
    let qp = &run.qps[0];
    let mut round_trips = LatencyLoop {
        qp,
        local: qp.memory.part(..run.size)?,
        last_byte: (run.layout.target() + run.size).saturating_sub(1),
        validate: settings.validate,
        is_on_card: !run.is_in_software(),
        quota,
        deadline: None,
        sent: 0,
        done: 0,
        arrived: 0,
        answered: 0,
        receives_posted: settings.rx_depth.into(),
        signal_at: quota.min(settings.signal_every.into()),
        depth: settings.tx_depth.into(),
        gap,
        paused: Duration::ZERO,
        stamps,
        samples,
        untimed: if settings.warm_up { (quota / 10).clamp(1, WARM_UP) } else { 0 },
        window: None,
        previous: None,
        run,
    };
    let measured = round_trips.measure();
    let deadline = round_trips.deadline;
    let may_have_left = verb == Verb::Write && !round_trips.run.peer_is_pinwise;
    if !(may_have_left && deadline.is_some_and(|end| Instant::now() + CLOCK_SKEW >= end)) {
        measured?;
    }
    // Sends and writes are reported as half a round trip, as perftest reports them.
    let legs = if verb.fetches() { 1 } else { 2 };
    let cut_short = round_trips.run.watchdog.halted && round_trips.sent < round_trips.quota;
    let Some(mut row) = round_trips.samples.summary(size, legs, start) else {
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
