//! How other threads reach a handler.
//!
//! A thread first leaves its command, wake-up, buffer or request to connect, and then notifies the
//! handler's inbox, which rings the bell of its loop. The inbox also records why the handler ended,
//! for the calls that still wait. It has no descriptor, so a loop can have thousands.

mod answered;
mod bell;
mod word;

use std::{
    fmt, mem,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU8},
    },
    task::{Poll, Wake, Waker},
};

use pinwise::{Error, ErrorKind};
use pinwise_base::sync::lock;
use slab::Slab;

pub(crate) use self::bell::Bell;
use self::word::Flag;
use crate::{event_loop::current, executor::Executor, server::Arrival, wake_soon};

/// Whom a waker wakes.
#[derive(Clone, Copy)]
pub(crate) enum Woken {
    Token(u64),
    Task(usize),
}

pub(crate) struct Inbox {
    pub(crate) executor: Executor,
    /// Its key is on the bell's list, or the handler has yet to look since it was.
    notified: Flag,
    bell: Arc<Bell>,
    /// The handler's place in its loop.
    key: usize,
    mail: Mutex<Mail>,
    /// Why the handler has ended.
    end: OnceLock<Error>,
    /// Those who wait for that.
    watchers: Mutex<Slab<Waker>>,
}

#[derive(Default)]
struct Mail {
    /// The wakers that have been woken, each at most once.
    woken: Vec<Arc<InboxWaker>>,
    arrivals: Vec<Arrival>,
}

impl Inbox {
    /// It starts notified, so that the handler's first turn reads it.
    pub(crate) fn new(bell: &Arc<Bell>, executor: Executor) -> Arc<Self> {
        Arc::new(Self {
            executor,
            notified: Flag::new(true),
            bell: bell.clone(),
            key: bell.take_key(),
            mail: Mutex::default(),
            end: OnceLock::new(),
            watchers: Mutex::default(),
        })
    }

    pub(crate) fn key(&self) -> usize {
        self.key
    }

    /// Whether this thread is running the handler's loop.
    pub(crate) fn is_served_here(&self) -> bool {
        current::is(&self.bell)
    }

    /// Wakes a caller whose answer is ready: at the end of the turn, on a loop's thread.
    #[inline]
    pub(crate) fn wake_caller(&self, caller: Waker) {
        if self.is_served_here() {
            self.bell.answered.push(caller);
        } else {
            wake_soon(caller);
        }
    }

    /// For a caller that has its answer: wakes the others that were answered in the same turn.
    #[inline]
    pub(crate) fn help_to_wake(&self) {
        self.bell.answered.help();
    }

    pub(crate) fn notify(&self) {
        if self.notified.raise() {
            self.bell.ring_for(self.key);
        }
    }

    /// Whether it was notified since the last call. If so, what was left before is visible.
    #[inline]
    pub(crate) fn take_notification(&self) -> bool {
        self.notified.take()
    }

    pub(crate) fn waker(self: &Arc<Self>, token: u64) -> Waker {
        self.waker_of(Woken::Token(token))
    }

    pub(crate) fn waker_of(self: &Arc<Self>, target: Woken) -> Waker {
        let inbox = Arc::downgrade(self);
        Arc::new(InboxWaker { inbox, target, queued: Flag::new(false) }).into()
    }

    /// Gives the handler a request to connect. If it has ended, the request is rejected.
    pub(crate) fn hand_over(&self, arrival: Arrival) {
        let mut mail = lock(&self.mail);
        if self.end.get().is_none() {
            mail.arrivals.push(arrival);
        }
        drop(mail);
        self.notify();
    }

    /// Lists the woken, lets them be woken again, and returns the requests to connect.
    pub(crate) fn take_mail(&self, woken: &mut Vec<Woken>) -> Vec<Arrival> {
        let mut mail = lock(&self.mail);
        woken.extend(mail.woken.drain(..).map(|waker| {
            waker.queued.take();
            waker.target
        }));
        mem::take(&mut mail.arrivals)
    }

    /// Records that the handler ends, by a `failure` or a shutdown. The first cause stands.
    pub(crate) fn close(&self, failure: Option<Error>) {
        let shut_down = || Error::new(ErrorKind::Disconnected, "the worker has shut down");
        self.end.get_or_init(|| failure.unwrap_or_else(shut_down));
        let mail = mem::take(&mut *lock(&self.mail));
        drop(mail);
        let watchers: Vec<_> = lock(&self.watchers).iter().map(|(_, it)| it.clone()).collect();
        for watcher in watchers {
            watcher.wake();
        }
    }

    pub(crate) fn cause(&self) -> Option<Error> {
        self.end.get().cloned()
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Inbox").field(&self.key).finish()
    }
}

/// Waits for a handler's end.
pub(crate) struct EndWatch {
    inbox: Arc<Inbox>,
    /// Its place among the watchers, once it has had to wait.
    place: Option<usize>,
}

impl EndWatch {
    pub(crate) fn new(inbox: &Arc<Inbox>) -> Self {
        Self { inbox: inbox.clone(), place: None }
    }

    pub(crate) fn poll(&mut self, waker: &Waker) -> Poll<Error> {
        let mut watchers = lock(&self.inbox.watchers);
        match self.place {
            Some(place) => watchers[place].clone_from(waker),
            None => self.place = Some(watchers.insert(waker.clone())),
        }
        drop(watchers);
        // Only now, or an end between the look and the entry would be missed.
        self.inbox.cause().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for EndWatch {
    fn drop(&mut self) {
        if let Some(place) = self.place {
            // A waker's last reference may own a task, so it is dropped after the lock.
            let _waker = lock(&self.inbox.watchers).remove(place);
        }
    }
}

struct InboxWaker {
    /// Weak, as the inbox holds the wakers that are queued.
    inbox: Weak<Inbox>,
    target: Woken,
    queued: Flag,
}

impl Wake for InboxWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.queued.raise()
            && let Some(inbox) = self.inbox.upgrade()
        {
            lock(&inbox.mail).woken.push(self.clone());
            inbox.notify();
        }
    }
}
