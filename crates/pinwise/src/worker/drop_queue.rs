//! Tells a worker that a handle was dropped, on whichever thread, and has the worker act on it.
//!
//! What the handle stood for may hold memory that others wait for, so a worker that sleeps is woken
//! through an eventfd. A worker that is awake pays one relaxed load for each poll.

use std::{
    mem,
    os::fd::{BorrowedFd, OwnedFd},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use pinwise_base::{sync::lock, system::RAISE_DESCRIPTORS};
use pinwise_verbs::CALLER_TOKEN;
use rustix::{
    event::{EventfdFlags, epoll, eventfd},
    io::{self, Errno},
};

use super::{ConnectionId, Event, Worker, connection::State, handles::Dropped};
use crate::{Error, ErrorKind, Result};

pub(super) struct DropQueue {
    /// Spares the worker the lock while the queue is empty.
    has_pending: AtomicBool,
    /// The worker has armed and not polled since. While it is awake, a drop costs no system call.
    is_asleep: AtomicBool,
    /// Guards setting `is_asleep` too, so that a drop either is seen before a sleep or ends it.
    pending: Mutex<Pending>,
    /// The worker owns it, so that handles which outlive the worker keep no descriptor open.
    eventfd: Weak<OwnedFd>,
}

#[derive(Default)]
struct Pending {
    dropped: Vec<Dropped>,
    /// The eventfd is readable.
    is_signalled: bool,
}

impl DropQueue {
    /// An empty queue, and the eventfd through which it makes the engine's `epoll` instance
    /// readable.
    pub(super) fn new(epoll: BorrowedFd<'_>) -> Result<(Arc<Self>, Arc<OwnedFd>)> {
        let make = || {
            let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            epoll::add(epoll, &fd, epoll::EventData::new_u64(CALLER_TOKEN), epoll::EventFlags::IN)?;
            Ok(Arc::new(fd))
        };
        let fd = make().map_err(|errno: Errno| {
            let error = Error::os("cannot make a worker's eventfd", errno);
            match errno {
                Errno::MFILE => {
                    error.with_kind(ErrorKind::SystemLimit).with_help(RAISE_DESCRIPTORS)
                }
                _ => error,
            }
        })?;
        let drop_queue = Self {
            has_pending: AtomicBool::new(false),
            is_asleep: AtomicBool::new(false),
            pending: Mutex::default(),
            eventfd: Arc::downgrade(&fd),
        };
        Ok((Arc::new(drop_queue), fd))
    }

    #[inline]
    pub(super) fn has_pending(&self) -> bool {
        self.has_pending.load(Ordering::Relaxed)
    }

    /// Has the next drop end a sleep, and says whether the worker may sleep: only if the queue is
    /// empty.
    pub(super) fn arm(&self) -> bool {
        let pending = lock(&self.pending);
        self.is_asleep.store(pending.dropped.is_empty(), Ordering::Relaxed);
        pending.dropped.is_empty()
    }

    #[inline]
    pub(super) fn disarm(&self) {
        self.is_asleep.store(false, Ordering::Relaxed);
    }

    /// Swaps the queued drops for an empty list, whose room is used again.
    pub(super) fn take(&self, empty: Vec<Dropped>) -> Vec<Dropped> {
        let mut pending = lock(&self.pending);
        self.has_pending.store(false, Ordering::Relaxed);
        if mem::take(&mut pending.is_signalled)
            && let Some(fd) = self.eventfd.upgrade()
        {
            // It fails only if there is nothing to read, which is the aim.
            let _ = io::read(&*fd, &mut [0; 8]);
        }
        mem::replace(&mut pending.dropped, empty)
    }

    pub(super) fn put(&self, dropped: Dropped) {
        let mut pending = lock(&self.pending);
        pending.dropped.push(dropped);
        self.has_pending.store(true, Ordering::Relaxed);
        if self.is_asleep.load(Ordering::Relaxed)
            && !mem::replace(&mut pending.is_signalled, true)
            && let Some(fd) = self.eventfd.upgrade()
        {
            // The count is at most 1, so the write cannot fail.
            let _ = io::write(&*fd, &1u64.to_ne_bytes());
        }
    }
}

impl Worker {
    /// Acts on the handles that were dropped.
    #[inline(always)]
    pub(super) fn handle_drops(&mut self) {
        while self.drop_queue.has_pending() {
            self.handle_pending_drops();
        }
    }

    #[cold]
    fn handle_pending_drops(&mut self) {
        // Staged requests go out first, as no connection may close while it has any.
        self.flush();
        self.settle();
        let mut listeners = Vec::new();
        let mut closed = Vec::new();
        let mut pending = self.drop_queue.take(mem::take(&mut self.spare_drops));
        let only_loans = pending.iter().all(|dropped| matches!(dropped, Dropped::Loan { .. }));
        for dropped in pending.drain(..) {
            match dropped {
                Dropped::Loan { connection, index, offered } => {
                    self.start_revoking(connection, index, offered, None)
                }
                Dropped::Connection(id) => {
                    let conn = &mut self.conns[id.index()];
                    conn.orphaned = true;
                    conn.allow(0);
                    match conn.state {
                        State::Closed(_) => closed.push(id),
                        _ => self.engine.disconnect(conn.qp.id),
                    }
                }
                Dropped::Listener(id) => {
                    self.engine.close_listener(id);
                    self.listeners.remove(&id);
                    listeners.push(id);
                }
                Dropped::Shared(id) => self.leave_shared(id),
            }
        }
        self.spare_drops = pending;
        if only_loans {
            return;
        }
        // Nobody wants the events of a dropped handle. An SRQ's completions stay, as their receives
        // belong to the SRQ, whose user must post others in their stead.
        let conns = &self.conns;
        let orphan = |id: ConnectionId| conns.get(id.index()).filter(|l| l.id == id && l.orphaned);
        self.events.retain(|event| match event {
            Event::Completed(done) => {
                orphan(done.connection).is_none_or(|l| l.cold.shared.is_some())
            }
            Event::Connected(id) | Event::Writable(id) | Event::Closed(id, _) => {
                orphan(*id).is_none()
            }
            Event::Incoming(incoming) => {
                incoming.listener.is_none_or(|id| !listeners.contains(&id))
            }
            Event::Device(_) => true,
        });
        for id in closed {
            self.remove(id);
        }
        self.trim_tables();
    }
}
