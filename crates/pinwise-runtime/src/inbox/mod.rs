//! How other threads reach a worker's loop.
//!
//! A thread first leaves its command, wake-up or buffer, and then notifies the inbox. The inbox
//! also records why the loop ended, for the calls that still wait.

mod word;

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU8, Ordering},
    },
    task::{Wake, Waker},
};

use event_listener::Event;
use pinwise::{Error, Result};
use pinwise_base::sync::lock;
use rustix::event::{EventfdFlags, eventfd};

use self::word::WakeWord;

/// Wakes one loop. That takes a write to its eventfd only if the loop sleeps.
pub(crate) struct Inbox {
    word: WakeWord,
    descriptor: OwnedFd,
    /// The wakers that have been woken, each at most once.
    woken: Mutex<Vec<(u64, Arc<AtomicBool>)>>,
    /// Why the loop has ended.
    end: OnceLock<Error>,
    ended: Event,
}

impl Inbox {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|errno| Error::os("cannot make a worker's wake-up descriptor", errno))?;

        Ok(Arc::new(Self {
            word: WakeWord::new(),
            descriptor,
            woken: Mutex::default(),
            end: OnceLock::new(),
            ended: Event::new(),
        }))
    }

    pub(crate) fn notify(&self) {
        if self.word.notify() {
            // It fails only if the count is full, and then the descriptor is readable.
            let _ = rustix::io::write(&self.descriptor, &1u64.to_ne_bytes());
        }
    }

    /// Whether it was notified since the last call. If so, what was left before is visible.
    #[inline]
    pub(crate) fn take_notification(&self) -> bool {
        self.word.take_notification()
    }

    /// Unless it has been notified, calls `sleep`, which says whether the descriptor became readable.
    pub(crate) fn sleep(&self, sleep: impl FnOnce(BorrowedFd<'_>) -> Result<bool>) -> Result<()> {
        if self.word.sleep(|| sleep(self.descriptor.as_fd())).unwrap_or(Ok(false))? {
            let _ = rustix::io::read(&self.descriptor, &mut [0; 8]);
        }
        Ok(())
    }

    pub(crate) fn waker(self: &Arc<Self>, token: u64) -> Waker {
        Arc::new(TokenWaker { inbox: self.clone(), token, queued: Arc::default() }).into()
    }

    /// Moves the tokens of the woken to `tokens`, and lets them be woken again.
    pub(crate) fn take_woken(&self, tokens: &mut Vec<u64>) {
        tokens.extend(lock(&self.woken).drain(..).map(|(token, queued)| {
            // A swap, so that it acquires what was written before a wake that found the flag set.
            queued.swap(false, Ordering::AcqRel);
            token
        }));
    }

    /// Records why the loop ends. The first cause stands.
    pub(crate) fn close(&self, cause: Error) {
        let _ = self.end.set(cause);
        self.ended.notify(usize::MAX);
    }

    pub(crate) fn cause(&self) -> Option<Error> {
        self.end.get().cloned()
    }

    pub(crate) async fn closed(&self) -> Error {
        loop {
            // Listen before looking, or a `close` between the two would be missed.
            event_listener::listener!(self.ended => ended);
            match self.cause() {
                Some(cause) => return cause,
                None => ended.await,
            }
        }
    }
}

struct TokenWaker {
    inbox: Arc<Inbox>,
    token: u64,
    queued: Arc<AtomicBool>,
}

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.queued.swap(true, Ordering::AcqRel) {
            lock(&self.inbox.woken).push((self.token, self.queued.clone()));
            self.inbox.notify();
        }
    }
}
