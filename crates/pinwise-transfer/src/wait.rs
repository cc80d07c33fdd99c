//! Waiting for the engine's thread, from a thread or from a task.
//!
//! The blocking waits work on any thread, also where the runtime's own would refuse to block: a drop
//! that returned early would break the promise.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use pinwise_base::sync::lock;
use pinwise_runtime::wake_soon;
use slab::Slab;
use smallvec::SmallVec;

/// How long a thread polls before it sleeps. A short transfer takes less than sleeping and waking do.
const SPIN: Duration = Duration::from_micros(60);

/// Tells waiters that the state beside it has changed.
#[derive(Default)]
pub(crate) struct Signal(Arc<Waiters>);

#[derive(Default)]
struct Waiters(Mutex<Slab<Waker>>);

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        // A woken thread may take this core at once, and must not then find the lock held.
        let wakers: SmallVec<[Waker; 2]> = lock(&self.0).iter().map(|(_, it)| it.clone()).collect();
        for waker in wakers {
            waker.wake();
        }
    }
}

/// A waker's place among the waiters, which it leaves when this is dropped.
struct Listening<'a> {
    waiters: &'a Waiters,
    key: usize,
}

impl Drop for Listening<'_> {
    fn drop(&mut self) {
        // The waker's own drop runs foreign code, so it comes after the lock's.
        let _waker = lock(&self.waiters.0).remove(self.key);
    }
}

impl Signal {
    /// On the engine's thread it takes effect once the turn's messages have been sent, as a woken
    /// thread may take the core.
    pub(crate) fn raise(&self) {
        wake_soon(self.0.clone().into());
    }

    /// Listen before looking, or a change between the two would be missed.
    fn listen(&self, waker: Waker) -> Listening<'_> {
        let key = lock(&self.0.0).insert(waker);
        Listening { waiters: &self.0, key }
    }

    /// Blocks until `look` finds something, for at most `timeout`.
    pub(crate) fn wait_timeout<T>(
        &self,
        timeout: Duration,
        look: impl Fn() -> Option<T>,
    ) -> Option<T> {
        if let Some(found) = look() {
            return Some(found);
        }
        let start = Instant::now();
        while start.elapsed() < SPIN.min(timeout) {
            // The engine's thread may be waiting for this very core.
            thread::yield_now();
            if let Some(found) = look() {
                return Some(found);
            }
        }
        let _listening = self.listen(unparker());
        loop {
            if let Some(found) = look() {
                return Some(found);
            }
            thread::park_timeout(timeout.checked_sub(start.elapsed())?);
        }
    }

    pub(crate) fn wait<T>(&self, look: impl Fn() -> Option<T>) -> T {
        loop {
            if let Some(found) = self.wait_timeout(Duration::MAX, &look) {
                return found;
            }
        }
    }

    pub(crate) async fn wait_async<T>(&self, look: impl Fn() -> Option<T>) -> T {
        let mut listening = None;
        poll_fn(move |cx| {
            listening.replace(self.listen(cx.waker().clone()));
            look().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// What wakes this thread from `park`.
fn unparker() -> Waker {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    Waker::from(Arc::new(Unpark(thread::current())))
}

/// Runs a future on this thread.
pub(crate) fn block<T>(future: impl Future<Output = T>) -> T {
    let waker = unparker();
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}
