//! What ends a loop's sleep: its descriptors and its next deadline.
//!
//! A thread and a tokio task wait in their own ways, for the same things. A loop that is too busy to
//! sleep *glances* at the descriptors that it does not poll in every turn.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use pinwise::{Error, Wake};
use rustix::{
    event::{PollFd, PollFlags, Timespec},
    io::Errno,
};
use smallvec::SmallVec;

use super::EventLoop;

/// How often a busy loop looks at its parked workers, whose peers wait for an answer.
const PARKED_GLANCE: Duration = Duration::from_micros(25);
/// How often it looks at its listeners otherwise. Connecting takes longer than this anyway.
const GLANCE: Duration = Duration::from_micros(250);

/// Names a descriptor for the life of the process, which its number does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SourceId(u64);

impl SourceId {
    pub(crate) fn new() -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self(MADE.fetch_add(1, Ordering::Relaxed))
    }
}

/// What it means that a descriptor is readable.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Bell,
    Worker(usize),
    Parked,
    /// The handler with this key has a request to connect.
    Listener(usize),
    /// A descriptor that this handler watches is ready.
    Watched(usize),
}

/// Enough for a server on one card, so that its sleep allocates nothing.
pub(super) type Few<T> = SmallVec<[T; 8]>;

impl EventLoop {
    /// Arms the workers. It returns when the sleep must end, or None if there is work already.
    pub(super) fn prepare_to_sleep(&mut self) -> Option<Instant> {
        self.workers.park_idle(self.now);
        let mut until = self.next_upkeep;
        let mut limit = |due: Option<Instant>| until = due.map_or(until, |due| due.min(until));
        for &index in &self.workers.hot {
            let slot = &mut self.workers.slots[index];
            match slot.worker.arm(Wake::Any) {
                Ok(due) => limit(due),
                Err(error) => {
                    slot.failure.get_or_insert(error);
                    return None;
                }
            }
        }
        // After arming, which may be what brings the news of a dry queue.
        for &key in &self.handlers.attended {
            if let Some(hosted) = &mut self.handlers.table[key] {
                limit(hosted.refill_dry_queues(&mut self.workers, self.now));
            }
        }
        for &key in &self.handlers.active {
            match &self.handlers.table[key] {
                Some(hosted) if hosted.is_polled() && !hosted.has_input() => {
                    limit(hosted.next_turn());
                }
                _ => return None,
            }
        }
        limit(self.handlers.alarms.first().map(|&(alarm, _)| alarm));
        limit(self.workers.next_due());
        Some(until).filter(|&until| until > Instant::now())
    }

    /// Lists the descriptors that a turn does not poll, and with `all` the others too.
    pub(super) fn sources<'a>(
        &'a self,
        all: bool,
        mut add: impl FnMut(Source, SourceId, BorrowedFd<'a>),
    ) {
        if let Some((id, set)) = self.workers.parked_set() {
            add(Source::Parked, id, set);
        }
        for &key in &self.handlers.attended {
            let Some(hosted) = &self.handlers.table[key] else { continue };
            for (id, listener) in hosted.state.listeners.descriptors() {
                add(Source::Listener(key), id, listener);
            }
            if let Some((id, set)) = hosted.state.descriptors.set().filter(|_| all) {
                add(Source::Watched(key), id, set);
            }
        }
        for &index in self.workers.hot.iter().filter(|_| all) {
            let slot = &self.workers.slots[index];
            add(Source::Worker(index), slot.source, slot.worker.as_fd());
        }
    }

    pub(super) fn note_readable(&mut self, source: Source, now: Instant) {
        match source {
            Source::Bell => self.bell.silence(),
            // `soft` may be serving a peer's reads, of which no event tells.
            Source::Worker(index) => self.workers.touch(index, now),
            Source::Parked => {
                if let Err(error) = self.workers.unpark_readable(now) {
                    self.fail(&error);
                }
            }
            Source::Listener(key) => {
                if let Some(hosted) = self.handlers.activate(key) {
                    hosted.state.listeners.note_readable();
                }
            }
            Source::Watched(key) => {
                if let Some(hosted) = self.handlers.activate(key) {
                    hosted.state.descriptors.note_readable();
                }
            }
        }
    }

    /// Does the periodic work of a loop, whether or not it sleeps.
    pub(super) fn glance(&mut self) {
        if self.now >= self.next_upkeep {
            self.upkeep();
        }
        self.workers.park_idle(self.now);
        self.wait(None);
    }

    /// Notes that all descriptors have just been looked at.
    pub(super) fn postpone_glance(&mut self, now: Instant) {
        let period = if self.workers.has_parked() { PARKED_GLANCE } else { GLANCE };
        self.next_glance = self.next_upkeep.min(now + period);
        self.workers.unpark_due(now);
    }

    /// Blocks the thread until there is an input, or a deadline has come.
    pub(super) fn sleep(&mut self) {
        if let Some(until) = self.prepare_to_sleep()
            && self.bell.fall_asleep()
        {
            self.wait(Some(until));
        }
    }

    /// Sleeps on all descriptors `until` then, or with None only glances.
    fn wait(&mut self, until: Option<Instant>) {
        let mut sources = Few::new();
        let mut fds = Few::new();
        let mut add = |source, fd| {
            sources.push(source);
            fds.push(PollFd::from_borrowed_fd(fd, PollFlags::IN));
        };
        if let Some(eventfd) = self.bell.descriptor().filter(|_| until.is_some()) {
            add(Source::Bell, eventfd);
        }
        self.sources(until.is_some(), |source, _, fd| add(source, fd));

        let left = until.map(|until| until.saturating_duration_since(Instant::now()));
        let left = Timespec::try_from(left.unwrap_or_default()).ok();
        let polled =
            if fds.is_empty() { Ok(0) } else { rustix::event::poll(&mut fds, left.as_ref()) };
        let mut is_readable = fds.iter().map(|fd| !fd.revents().is_empty());
        sources.retain(|_| is_readable.next() == Some(true));
        drop(fds);

        if until.is_some() {
            self.bell.wake_up();
            self.now = Instant::now();
        }
        if let Some(errno) = polled.err().filter(|&errno| errno != Errno::INTR) {
            self.fail(&Error::os("cannot wait for the device", errno));
        }
        for source in sources {
            self.note_readable(source, self.now);
        }
        self.postpone_glance(self.now);
    }
}
