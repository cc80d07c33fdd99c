//! How other threads wake a loop, and tell it which of its handlers to look at.
//!
//! Ringing costs a system call only if the loop sleeps.

use std::{
    fmt, mem,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Mutex},
    task::Waker,
};

use pinwise::{Error, Result};
use pinwise_base::sync::lock;
use rustix::event::{EventfdFlags, eventfd};
use slab::Slab;

use super::{answered::Answered, word::WakeWord};
use crate::event_loop::Newcomer;

pub(crate) struct Bell {
    word: WakeWord,
    /// None for a loop that is a task.
    eventfd: Option<OwnedFd>,
    rung: Mutex<Rung>,
    pub(super) answered: Arc<Answered>,
}

#[derive(Default)]
struct Rung {
    /// The keys of the handlers that have been notified.
    notified: Vec<usize>,
    newcomers: Vec<Newcomer>,
    /// The keys in use.
    keys: Slab<()>,
    task: Option<Waker>,
    /// The loop has ended, and takes no newcomers.
    is_closed: bool,
}

impl Bell {
    pub(crate) fn new(has_thread: bool) -> Result<Arc<Self>> {
        let make = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let eventfd = (has_thread.then(make).transpose())
            .map_err(|errno| Error::os("cannot make a worker's wake-up descriptor", errno))?;
        Ok(Arc::new(Self {
            word: WakeWord::new(),
            eventfd,
            rung: Mutex::default(),
            answered: Arc::default(),
        }))
    }

    pub(super) fn take_key(&self) -> usize {
        lock(&self.rung).keys.insert(())
    }

    /// A late notification with this key costs its next holder a turn, which is harmless.
    pub(crate) fn release_key(&self, key: usize) {
        lock(&self.rung).keys.remove(key);
    }

    pub(super) fn ring_for(&self, key: usize) {
        lock(&self.rung).notified.push(key);
        self.ring();
    }

    pub(crate) fn send(&self, newcomer: Newcomer) {
        let mut rung = lock(&self.rung);
        if !rung.is_closed {
            rung.newcomers.push(newcomer);
        }
        drop(rung);
        self.ring();
    }

    pub(crate) fn ring(&self) {
        if !self.word.notify() {
            return;
        }
        if let Some(eventfd) = &self.eventfd {
            // It fails only if the count is full, and then the descriptor is readable.
            let _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
        } else if let Some(task) = self.take_task() {
            task.wake();
        }
    }

    fn take_task(&self) -> Option<Waker> {
        lock(&self.rung).task.take()
    }

    /// Names the task that a ring wakes.
    #[cfg(feature = "tokio")]
    pub(crate) fn set_task(&self, waker: &Waker) {
        lock(&self.rung).task = Some(waker.clone());
    }

    /// If it has been rung since the last call, swaps the notified keys with an `empty` list and
    /// returns the newcomers.
    #[inline]
    pub(crate) fn answer(&self, empty: &mut Vec<usize>) -> Option<Vec<Newcomer>> {
        if !self.word.take_notification() {
            return None;
        }
        let mut rung = lock(&self.rung);
        mem::swap(&mut rung.notified, empty);
        Some(mem::take(&mut rung.newcomers))
    }

    /// Takes no more newcomers, and returns those that wait.
    pub(crate) fn close(&self) -> Vec<Newcomer> {
        let mut rung = lock(&self.rung);
        rung.is_closed = true;
        mem::take(&mut rung.newcomers)
    }

    /// Says that the loop sleeps from now on, unless the bell has been rung.
    pub(crate) fn fall_asleep(&self) -> bool {
        self.word.fall_asleep()
    }

    /// Says that the loop is awake, and returns whether the bell has been rung.
    pub(crate) fn wake_up(&self) -> bool {
        self.word.wake_up()
    }

    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.eventfd.as_ref().map(AsFd::as_fd)
    }

    /// Makes the descriptor unreadable again.
    pub(crate) fn silence(&self) {
        if let Some(eventfd) = &self.eventfd {
            let _ = rustix::io::read(eventfd, &mut [0; 8]);
        }
    }
}

impl fmt::Debug for Bell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bell").finish_non_exhaustive()
    }
}
