//! An engine's edge-triggered epoll instance, and its coarse clock. Nothing here waits: the caller
//! sleeps on the epoll descriptor.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::{Duration, Instant},
};

use pinwise_base::system::{NEVER, coarse_time};
use pinwise_verbs::{CALLER_TOKEN, Error, Result};
use rustix::{
    buffer::spare_capacity,
    event::{
        Timespec,
        epoll::{self, CreateFlags, EventData, EventFlags},
    },
    io::Errno,
};

use crate::{device::Medium, socket};

/// The most events that one look takes.
const BATCH: usize = 256;

/// What a socket belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token {
    /// By its number, which unlike its slot is not used again at once.
    Qp(u32),
    Listener(usize),
    Incoming(u64),
    Lingering(usize),
}

impl Token {
    /// The low two bits give the kind, and the rest the id.
    fn encode(self) -> EventData {
        EventData::new_u64(match self {
            Self::Qp(number) => u64::from(number) << 2,
            Self::Listener(slot) => (slot as u64) << 2 | 1,
            Self::Incoming(id) => id << 2 | 2,
            Self::Lingering(slot) => (slot as u64) << 2 | 3,
        })
    }

    fn decode(data: EventData) -> Self {
        let id = data.u64() >> 2;
        match data.u64() & 3 {
            0 => Self::Qp(id as u32),
            1 => Self::Listener(id as usize),
            2 => Self::Incoming(id),
            _ => Self::Lingering(id as usize),
        }
    }
}

pub(super) struct Poller {
    epoll: OwnedFd,
    interest: EventFlags,
    found: Vec<epoll::Event>,
    /// Sockets other than queue pairs' that have news, and have not been attended to.
    pub(super) due: Vec<Token>,
}

// SAFETY: the events' data are our tokens, never pointers.
unsafe impl Send for Poller {}

impl std::fmt::Debug for Poller {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Poller").field("epoll", &self.epoll).finish_non_exhaustive()
    }
}

impl Poller {
    pub(super) const BYTES: usize = BATCH * (size_of::<epoll::Event>() + size_of::<Token>());

    pub(super) fn new(medium: &Medium) -> Result<Self> {
        let mut interest = EventFlags::IN | EventFlags::RDHUP | EventFlags::ET;
        // A doorbell never waits for room, and each clearing of one would wake its ringer.
        interest.set(EventFlags::OUT, !medium.is_shm());
        let epoll = epoll::create(CreateFlags::CLOEXEC)
            .map_err(|cause| socket::failure("cannot create an epoll instance", cause))?;
        let found = Vec::with_capacity(BATCH);
        Ok(Self { epoll, interest, found, due: Vec::with_capacity(BATCH) })
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Watches a socket, or gives a watched one a new token. Its present state is reported.
    pub(super) fn watch(&self, socket: BorrowedFd<'_>, token: Token) -> Result<()> {
        let flags = self.interest;
        match epoll::add(&self.epoll, socket, token.encode(), flags) {
            Err(Errno::EXIST) => epoll::modify(&self.epoll, socket, token.encode(), flags),
            other => other,
        }
        .map_err(|cause| Error::os("cannot watch a socket", cause))
    }

    pub(super) fn forget(&self, socket: BorrowedFd<'_>) {
        // It can fail only if the socket was not watched.
        let _ = epoll::delete(&self.epoll, socket);
    }

    /// Takes what has happened, without waiting. Returns how many events there are, and whether
    /// there may be more.
    pub(super) fn poll_events(&mut self) -> Result<(usize, bool)> {
        self.found.clear();
        let now = Timespec { tv_sec: 0, tv_nsec: 0 };
        match epoll::wait(&self.epoll, spare_capacity(&mut self.found), Some(&now)) {
            Ok(count) => {
                // The caller may add descriptors of its own to our epoll set. The braces copy a
                // packed field.
                self.found.retain(|event| { event.data }.u64() != CALLER_TOKEN);
                Ok((self.found.len(), count == self.found.capacity()))
            }
            Err(Errno::INTR) => Ok((0, true)),
            Err(cause) => Err(Error::os("cannot poll the engine's sockets", cause)),
        }
    }

    pub(super) fn event(&self, index: usize) -> (Token, EventFlags) {
        let epoll::Event { data, flags, .. } = self.found[index];
        (Token::decode(data), flags)
    }
}

/// The time to within one tick of the kernel, for a fraction of the cost of reading it exactly.
#[derive(Debug)]
pub(super) struct Clock {
    tick: Duration,
    now: Instant,
    /// Whether a tick has passed since this was last cleared.
    pub(super) ticked: bool,
}

impl Clock {
    pub(super) fn new() -> Self {
        Self { tick: coarse_time(), now: Instant::now(), ticked: true }
    }

    #[inline]
    pub(super) fn update(&mut self) {
        let tick = coarse_time();
        if tick != self.tick {
            self.advance(tick);
        }
    }

    #[cold]
    #[inline(never)]
    fn advance(&mut self, tick: Duration) {
        self.tick = tick;
        self.now = Instant::now();
        self.ticked = true;
    }

    /// Makes the next update read the time exactly.
    pub(super) fn expire(&mut self) {
        self.tick = NEVER;
    }

    /// The time of the last update.
    #[inline]
    pub(super) fn now(&self) -> Instant {
        self.now
    }
}
