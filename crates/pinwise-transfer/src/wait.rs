//! Waiting for the engine's thread, from a thread or from a task.
//!
//! The blocking waits work on any thread, also where the runtime's own would refuse to block: a drop
//! that returned early would break the promise.

use std::{
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use event_listener::{Event, Listener};
use pinwise_runtime::{time::after, wake_soon};

/// How long a thread polls before it sleeps. A short transfer takes less than sleeping and waking do.
const SPIN: Duration = Duration::from_micros(60);

/// Tells waiters that the state beside it has changed.
#[derive(Default)]
pub(crate) struct Signal(Arc<Waiters>);

#[derive(Default)]
struct Waiters(Event);

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.0.notify(usize::MAX);
    }
}

impl Signal {
    /// On the engine's thread it takes effect once the turn's messages have been sent, as a woken
    /// thread may take the core.
    pub(crate) fn raise(&self) {
        wake_soon(self.0.clone().into());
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
        let deadline = after(start, timeout);
        loop {
            // Listen before looking, or a change between the two would be missed.
            let listener = self.0.0.listen();
            if let Some(found) = look() {
                return Some(found);
            }
            if listener.wait_deadline(deadline).is_none() {
                return look();
            }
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
        loop {
            let listener = self.0.0.listen();
            if let Some(found) = look() {
                return found;
            }
            listener.await;
        }
    }
}

/// Runs a future on this thread.
pub(crate) fn block<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}
