//! A handler's own descriptors.
//!
//! They are kept in one epoll set, which the loop polls between turns and sleeps on beside the
//! worker. The set does not own them.

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use pinwise::{Error, Result};
use rustix::{
    event::{
        Timespec,
        epoll::{self, CreateFlags, EventData, EventFlags},
    },
    io::Errno,
};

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
    set: Option<OwnedFd>,
}

impl Descriptors {
    pub(crate) fn watch(&mut self, fd: BorrowedFd<'_>, token: u64, wanted: Ready) -> Result<()> {
        let failed = |errno| Error::os("cannot watch the descriptor", errno);
        let set = match &mut self.set {
            Some(set) => set,
            none => none.insert(epoll::create(CreateFlags::CLOEXEC).map_err(failed)?),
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
        let removed = self.set.as_ref().map_or(Err(Errno::NOENT), |set| epoll::delete(set, fd));
        removed.map_err(|errno| Error::os("cannot stop watching the descriptor", errno))
    }

    pub(crate) fn set(&self) -> Option<BorrowedFd<'_>> {
        self.set.as_ref().map(AsFd::as_fd)
    }

    /// Appends those that are ready now to `found`.
    pub(crate) fn poll(&self, found: &mut Vec<(u64, Ready)>) -> Result<()> {
        let Some(set) = &self.set else { return Ok(()) };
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
