//! Word for a worker that a handle was dropped, on whichever thread.
//!
//! What the handle stood for may hold memory that others wait for, so a worker that sleeps is woken.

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

use super::handles::Dropped;
use crate::{Error, ErrorKind, Result};

pub(super) struct Mailbox {
    /// Spares the worker the lock while there is no mail.
    has_mail: AtomicBool,
    /// The worker has armed and not polled since. While it is awake, mail costs no system call.
    is_asleep: AtomicBool,
    /// Guards setting `is_asleep` too, so that mail either is seen before a sleep or ends it.
    mail: Mutex<Mail>,
    /// The worker owns it, so that handles which outlive the worker keep no descriptor open.
    eventfd: Weak<OwnedFd>,
}

#[derive(Default)]
struct Mail {
    dropped: Vec<Dropped>,
    /// The eventfd is readable.
    has_rung: bool,
}

impl Mailbox {
    /// A mailbox, and the eventfd through which it makes the engine's `epoll` instance readable.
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
        let mailbox = Self {
            has_mail: AtomicBool::new(false),
            is_asleep: AtomicBool::new(false),
            mail: Mutex::default(),
            eventfd: Arc::downgrade(&fd),
        };
        Ok((Arc::new(mailbox), fd))
    }

    #[inline]
    pub(super) fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Relaxed)
    }

    /// Has the next mail end a sleep, and says whether the worker may sleep: not if there is mail already.
    pub(super) fn arm(&self) -> bool {
        let mail = lock(&self.mail);
        self.is_asleep.store(mail.dropped.is_empty(), Ordering::Relaxed);
        mail.dropped.is_empty()
    }

    #[inline]
    pub(super) fn disarm(&self) {
        self.is_asleep.store(false, Ordering::Relaxed);
    }

    /// Swaps the mail for an empty list, whose room is used again.
    pub(super) fn take(&self, empty: Vec<Dropped>) -> Vec<Dropped> {
        let mut mail = lock(&self.mail);
        self.has_mail.store(false, Ordering::Relaxed);
        if mem::take(&mut mail.has_rung)
            && let Some(fd) = self.eventfd.upgrade()
        {
            // It fails only if there is nothing to read, which is the aim.
            let _ = io::read(&*fd, &mut [0; 8]);
        }
        mem::replace(&mut mail.dropped, empty)
    }

    pub(super) fn put(&self, dropped: Dropped) {
        let mut mail = lock(&self.mail);
        mail.dropped.push(dropped);
        self.has_mail.store(true, Ordering::Relaxed);
        if self.is_asleep.load(Ordering::Relaxed)
            && !mem::replace(&mut mail.has_rung, true)
            && let Some(fd) = self.eventfd.upgrade()
        {
            // The count is at most 1, so the write cannot fail.
            let _ = io::write(&*fd, &1u64.to_ne_bytes());
        }
    }
}
