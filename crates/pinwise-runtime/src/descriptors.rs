//! A handler's own descriptors.
//!
//! They are kept in one epoll set, which the loop polls between turns and sleeps on beside the
//! worker. The set does not own them.

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::{Duration, Instant},
};

use pinwise::{Error, Result};
use rustix::{
    event::{
        Timespec,
        epoll::{self, CreateFlags, EventData, EventFlags},
    },
    io::Errno,
};

use crate::event_loop::SourceId;

/// While other work keeps a handler busy, its descriptors are polled this often.
const BUSY_POLL: Duration = Duration::from_micros(20);
/// Descriptors that are reported in one turn. The kernel takes the rest in rotation.
const BATCH: usize = 64;

/// What a descriptor is watched for, or is ready for. An error or a hang-up is reported as both,
/// whatever was asked, so that the next read or write finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ready {
    /// A read would not block.
    pub read: bool,
    /// A write would not block.
    pub write: bool,
}

impl Ready {
    /// For reading alone.
    pub const READ: Self = Self { read: true, write: false };
    /// For writing alone.
    pub const WRITE: Self = Self { read: false, write: true };
    /// For either.
    pub const BOTH: Self = Self { read: true, write: true };
}

/// The epoll set is made on first use, so a handler that watches nothing pays nothing.
#[derive(Default)]
pub(crate) struct Descriptors {
    set: Option<(SourceId, OwnedFd)>,
    /// None if the loop has seen the set readable since the last poll.
    next_poll: Option<Instant>,
}

impl Descriptors {
    pub(crate) fn watch(&mut self, fd: BorrowedFd<'_>, token: u64, wanted: Ready) -> Result<()> {
        let failed = |errno| Error::os("cannot watch the descriptor", errno);
        let (_, set) = match &mut self.set {
            Some(set) => set,
            none => {
                none.insert((SourceId::new(), epoll::create(CreateFlags::CLOEXEC).map_err(failed)?))
            }
        };
        let data = EventData::new_u64(token);
        let mut flags = EventFlags::empty();
        flags.set(EventFlags::IN, wanted.read);
        flags.set(EventFlags::OUT, wanted.write);
        match epoll::modify(&set, fd, data, flags) {
            Err(Errno::NOENT) => epoll::add(&set, fd, data, flags),
            changed => changed,
        }
        .map_err(failed)
    }

    pub(crate) fn unwatch(&mut self, fd: BorrowedFd<'_>) -> Result<()> {
        let removed =
            self.set.as_ref().map_or(Err(Errno::NOENT), |(_, set)| epoll::delete(set, fd));
        removed.map_err(|errno| Error::os("cannot stop watching the descriptor", errno))
    }

    #[inline]
    pub(crate) fn set(&self) -> Option<(SourceId, BorrowedFd<'_>)> {
        self.set.as_ref().map(|(id, set)| (*id, set.as_fd()))
    }

    pub(crate) fn note_readable(&mut self) {
        self.next_poll = None;
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.set.is_some() && self.next_poll.is_none()
    }

    /// As [`poll`](Self::poll). That is a system call, which a handler that `is_busy` cannot afford in
    /// every turn.
    #[inline]
    pub(crate) fn poll_if_due(
        &mut self,
        now: Instant,
        is_busy: bool,
        found: &mut Vec<(u64, Ready)>,
    ) -> Result<()> {
        if self.set.is_none() || is_busy && self.next_poll.is_some_and(|next| now < next) {
            return Ok(());
        }
        self.next_poll = Some(now + BUSY_POLL);
        self.poll(found)
    }

    /// Appends those that are ready now to `found`.
    pub(crate) fn poll(&self, found: &mut Vec<(u64, Ready)>) -> Result<()> {
        let Some((_, set)) = &self.set else { return Ok(()) };
        let mut room = [MaybeUninit::uninit(); BATCH];
        let events = match epoll::wait(set, &mut room, Some(&Timespec::default())) {
            Ok((events, _)) => events,
            Err(Errno::INTR) => return Ok(()),
            Err(errno) => return Err(Error::os("cannot poll the watched descriptors", errno)),
        };
        found.extend(events.iter().map(|&epoll::Event { flags, data, .. }| {
            let is = |flag| flags.intersects(flag | EventFlags::ERR | EventFlags::HUP);
            (data.u64(), Ready { read: is(EventFlags::IN), write: is(EventFlags::OUT) })
        }));
        Ok(())
    }
}
