//! What a measuring loop must do now and then: mind the time, and the peer.

use std::{
    thread,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};

use crate::{Settings, Test, control::Control};

/// Polls and requests between two readings of the clock.
const WORK_PER_READING: u32 = 256;
/// How often the control connection is looked at.
const CHORES: Duration = Duration::from_millis(250);
/// A loop that sees no progress offers its core this often, in case the peer shares it.
const YIELD: Duration = Duration::from_millis(1);

pub(super) struct Watch<'a> {
    control: &'a mut Control,
    test: Test,
    patience: Duration,
    work: u32,
    /// The latest reading of the clock.
    now: Instant,
    chores_due: Instant,
    yield_due: Instant,
    progress: u64,
    progressed: Instant,
}

impl<'a> Watch<'a> {
    pub(super) fn new(control: &'a mut Control, settings: &Settings) -> Self {
        let now = Instant::now();
        Self {
            control,
            test: settings.test,
            patience: settings.patience(),
            work: 0,
            now,
            chores_due: now + CHORES,
            yield_due: now + YIELD,
            progress: 0,
            progressed: now,
        }
    }

    /// Notes one turn of a loop that did `work`, and says whether `deadline` has passed. `progress`
    /// is any count that rises while the test moves.
    #[inline(always)]
    pub(super) fn turn(
        &mut self,
        work: u32,
        progress: u64,
        deadline: Option<Instant>,
    ) -> Result<bool> {
        self.work += work + 8;
        if self.work < WORK_PER_READING {
            return Ok(false);
        }
        self.look(progress, deadline)
    }

    #[inline(never)]
    fn look(&mut self, progress: u64, deadline: Option<Instant>) -> Result<bool> {
        self.work = 0;
        self.at(Instant::now(), progress)?;
        if self.now >= self.yield_due {
            thread::yield_now();
            self.yield_due = self.now + YIELD;
        }
        Ok(deadline.is_some_and(|deadline| self.now >= deadline))
    }

    /// For a loop that has read the clock itself.
    #[inline]
    pub(super) fn at(&mut self, now: Instant, progress: u64) -> Result<()> {
        self.now = now;
        if progress != self.progress {
            (self.progress, self.progressed, self.yield_due) = (progress, now, now + YIELD);
        }
        if now < self.chores_due { Ok(()) } else { self.chores() }
    }

    #[cold]
    fn chores(&mut self) -> Result<()> {
        // An end is seen in one round and reported in the next. By then the peer's last message has
        // arrived if it merely finished, or a failed request has said more than this could.
        if let Some(error) = self.control.ended() {
            return Err(error.clone());
        }
        self.chores_due = self.now + CHORES;
        self.control.listen(Duration::ZERO);
        if self.control.beats {
            self.control.beat();
        }
        if self.now - self.progressed > self.patience {
            let (verb, seconds) = (self.test.verb, self.patience.as_secs());
            let message = format!("no {verb} completed or arrived for {seconds} s");
            return Err(Error::new(ErrorKind::TimedOut, message)
                .with_help("check that the peer runs, and with the same test and options"));
        }
        Ok(())
    }

    /// When the test was last seen to move.
    pub(super) fn progressed(&self) -> Instant {
        self.progressed
    }

    /// Whether the client has finished its run, and waits for this end.
    #[inline]
    pub(super) fn peer_is_done(&self) -> bool {
        self.control.has_record()
    }
}
