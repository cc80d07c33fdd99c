//! The latency tests: one message at a time.

use std::time::{Duration, Instant};

use pinwise::{Error, ErrorKind, Operation, Request, Result};

use super::{Run, post_receive, quota, seconds};
use crate::{Length, Role, Row, Verb, lanes::completion, stats::Samples};

/// How much sooner than this end a stock peer may finish a timed `write-lat`, which it ends without
/// a word.
const CLOCK_SKEW: Duration = Duration::from_secs(1);

struct Rally<'a> {
    run: Run<'a>,
    verb: Verb,
    quota: u64,
    deadline: Option<Instant>,
    sent: u64,
    done: u64,
    /// Messages from the peer: that have arrived, and that have been dealt with.
    arrived: u64,
    answered: u64,
    receives_posted: u64,
    unsignalled: u32,
}

impl Rally<'_> {
    /// Polls until `ready`. Returns false if a timed run ends first.
    #[inline(always)]
    fn wait(&mut self, ready: impl Fn(&Self) -> Result<bool>) -> Result<bool> {
        while !ready(self)? {
            match self.poll() {
                // What arrived before the peer left still counts.
                Err(error) => return if ready(self)? { Ok(true) } else { Err(error) },
                Ok(()) if self.deadline.is_some() && self.run.watch.peer_is_done() => {
                    return Ok(false);
                }
                Ok(()) if self.run.watch.turn(0, self.sent, self.deadline)? => return Ok(false),
                Ok(()) => {}
            }
        }
        Ok(true)
    }

    #[inline(always)]
    fn poll(&mut self) -> Result<()> {
        let Some(event) = self.run.worker.poll()? else { return Ok(()) };
        match completion(event)? {
            Some(done) if done.operation() == Operation::Receive => {
                if self.run.settings.validate {
                    self.run.verify_arrived(0, self.arrived, done.bytes(), done.bytes())?;
                }
                self.arrived += 1;
            }
            Some(done) => self.done = done.tag(),
            None => {}
        }
        Ok(())
    }

    /// Waits for the peer's next message, or for the answer to this end's fetch.
    #[inline(always)]
    fn await_peer(&mut self) -> Result<bool> {
        let (number, size) = (self.answered, self.run.size);
        let came = match self.verb {
            Verb::Send => self.wait(|this| Ok(this.arrived > number))?,
            Verb::Read | Verb::Atomic => self.wait(|this| Ok(this.done > number))?,
            // A write is seen by its last byte, which counts from 1.
            Verb::Write => {
                let (memory, last) =
                    (&self.run.lanes[0].memory, self.run.layout.target() + size - 1);
                self.wait(|_| Ok(memory.load_u8(last)? == (number + 1) as u8))?
            }
        };
        if came && self.run.settings.validate {
            match self.verb {
                Verb::Write => self.run.verify_arrived(0, number, size, size - 1)?,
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
        while self.verb == Verb::Send && self.receives_posted < wanted {
            post_receive(run.worker, &run.lanes[0], run.layout.target(), run.size, 0)?;
            self.receives_posted += 1;
        }
        Ok(())
    }

    /// Sends the next message, once the queue has room.
    #[inline(always)]
    fn post(&mut self) -> Result<bool> {
        let settings = self.run.settings;
        if !self.wait(|this| Ok(this.sent - this.done < settings.tx_depth.into()))? {
            return Ok(false);
        }
        // Otherwise that waits until the message is on its way.
        if self.receives_posted == self.arrived {
            self.replenish()?;
        }
        if settings.validate {
            self.run.prepare(0, self.sent)?;
        }
        self.sent += 1;
        self.unsignalled += 1;
        let signal = self.unsignalled == settings.signal_every || self.sent == self.quota;
        if signal {
            self.unsignalled = 0;
        }
        let (lane, size) = (&self.run.lanes[0], self.run.size);
        let local = lane.memory.part(..size)?;
        let request = match self.verb {
            Verb::Write => {
                lane.memory.store_u8(size - 1, self.sent as u8)?;
                Request::write(local, lane.remote)
            }
            Verb::Read => Request::read(local, lane.remote),
            Verb::Send => Request::send(local),
            Verb::Atomic => Request::fetch_add(local, lane.remote, 1),
        };
        self.run.worker.post(&lane.connection, request.tag(self.sent).signalled(signal))?;
        self.run.worker.flush();
        Ok(true)
    }

    /// A sample runs from one post to the next. The clock is read, and the sample recorded, while
    /// the message is in flight.
    fn play(&mut self, samples: &mut Samples, window: Option<(Instant, Instant)>) -> Result<()> {
        // The server writes first; in the other tests the client leads.
        let leads = (self.run.role == Role::Server) == (self.verb == Verb::Write);
        let mut previous = None;
        while self.sent < self.quota && (leads || self.await_peer()?) && self.post()? {
            let now = Instant::now();
            if let Some(previous) = previous
                && window.is_none_or(|(from, to)| from <= previous && now <= to)
            {
                samples.record(now - previous);
            }
            self.replenish()?;
            self.run.watch.at(now, self.sent)?;
            previous = Some(now);
            if self.deadline.is_some_and(|end| now >= end) || (leads && !self.await_peer()?) {
                return Ok(());
            }
        }
        self.wait(|this| Ok(this.done == this.sent || this.deadline.is_some())).map(drop)
    }
}

pub(crate) fn latency(run: Run<'_>, emit: &mut dyn FnMut(Row)) -> Result<()> {
    let (settings, size, mut samples) = (run.settings, run.size as u32, Samples::new());
    let (start, verb) = (Instant::now(), settings.test.verb);
    let (window, deadline) = match settings.length {
        Length::Timed { seconds: whole, margin_seconds: margin } => {
            let (end, margin) = (start + seconds(whole), seconds(margin));
            (Some((start + margin, end - margin)), Some(end))
        }
        _ => (None, None),
    };
    let mut rally = Rally {
        verb,
        quota: quota(settings).unwrap_or(u64::MAX),
        deadline,
        sent: 0,
        done: 0,
        arrived: 0,
        answered: 0,
        receives_posted: settings.rx_depth.into(),
        unsignalled: 0,
        run,
    };
    let played = rally.play(&mut samples, window);
    let may_have_left = verb == Verb::Write && !rally.run.peer_is_pinwise;
    if !(may_have_left && deadline.is_some_and(|end| Instant::now() + CLOCK_SKEW >= end)) {
        played?;
    }
    let legs = if verb.fetches() { 1 } else { 2 };
    let mut row = samples.summary(size, legs).ok_or_else(|| {
        Error::new(ErrorKind::TimedOut, "no round trip could be timed")
            .with_help("raise -D, or lower -s")
    })?;
    row.iterations = quota(settings).unwrap_or(row.samples);
    emit(Row::Latency(row));
    Ok(())
}
