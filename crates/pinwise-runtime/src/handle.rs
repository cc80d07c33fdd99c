//! Commands from other threads.
//!
//! Everything here runs on the callers' threads. It touches only the command
//! queue and the inbox, never the worker.

use std::{
    fmt,
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Refused, Result};

use crate::{
    Answer, Reply, answer,
    event_loop::current,
    inbox::{EndWatch, Inbox},
    queue::{Queue, Refusal},
    time::after,
};

/// Submits commands to one worker's [`Handler`](crate::Handler), from any thread, through a bounded
/// queue. Once the worker has ended, every call fails with the cause.
///
/// Its futures work under any runtime, and [`block_on`] makes a blocking call of any of them. They are
/// safe to drop: a command is queued whole or not at all, and an answer that nobody awaits is dropped,
/// which frees its buffers.
pub struct Handle<C> {
    pub(crate) queue: Arc<Queue<C>>,
    pub(crate) inbox: Arc<Inbox>,
}

impl<C> Handle<C> {
    /// Queues a command, or gives it back with [`ErrorKind::QueueFull`] or the worker's end.
    pub fn try_send(&self, command: C) -> Result<(), Refused<C>> {
        match self.queue.try_push(command) {
            Ok(()) => {
                self.inbox.notify();
                Ok(())
            }
            Err(Refusal::Full(command)) => {
                let depth = self.queue.depth();
                let message = format!("cannot submit the command: the worker has {depth} waiting");
                Err(Refused::new(Error::new(ErrorKind::QueueFull, message), command))
            }
            Err(Refusal::Closed(command)) => Err(Refused::new(self.refusal(), command)),
        }
    }

    /// Queues a command, waiting for room.
    pub async fn send_async(&self, command: C) -> Result<()> {
        self.queue.push(command).await.map_err(|_| self.refusal())?;
        self.inbox.notify();
        Ok(())
    }

    /// Queues the command that `make` builds around a [`Reply`], and returns its answer to await later,
    /// so that one thread can have many calls in flight.
    pub async fn submit_async<T>(&self, make: impl FnOnce(Reply<T>) -> C) -> Result<Answer<T>> {
        let (reply, answer) = answer::channel(&self.inbox);
        self.send_async(make(reply)).await?;
        Ok(answer)
    }

    /// Queues the command that `make` builds around a [`Reply`], and waits for the answer.
    pub async fn call_async<T>(&self, make: impl FnOnce(Reply<T>) -> C) -> Result<T> {
        self.submit_async(make).await?.await
    }

    /// As [`call_async`](Self::call_async), blocking for up to `timeout`. It fails at once
    /// on the handler's own thread.
    pub fn call<T>(&self, timeout: Duration, make: impl FnOnce(Reply<T>) -> C) -> Result<T> {
        if self.inbox.is_served_here() {
            return Err(would_stop_loop());
        }
        block_on(timeout, self.call_async(make))
    }

    /// Waits for the worker to end, and returns why. A shutdown is [`ErrorKind::Disconnected`].
    pub async fn stopped_async(&self) -> Error {
        let mut end = EndWatch::new(&self.inbox);
        poll_fn(|cx| end.poll(cx.waker())).await
    }

    pub(crate) fn is_running(&self) -> bool {
        self.inbox.cause().is_none()
    }

    fn refusal(&self) -> Error {
        let stopping = || Error::new(ErrorKind::Disconnected, "the worker is shutting down");
        self.inbox.cause().unwrap_or_else(stopping)
    }
}

impl<C> Clone for Handle<C> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), inbox: self.inbox.clone() }
    }
}

impl<C> fmt::Debug for Handle<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("queued", &self.queue.len()).finish()
    }
}

fn would_stop_loop() -> Error {
    Error::invalid_input("cannot block the thread of an event loop that others wait for")
        .with_help("await the call's `_async` form, or make the call on another thread")
}

/// Runs a future on this thread. After `timeout` it drops the future and fails with
/// [`ErrorKind::TimedOut`].
///
/// On a thread that clients share it fails at once, without polling the future: the wait would stop
/// them all, and perhaps the very one that is to answer.
pub fn block_on<T>(timeout: Duration, future: impl Future<Output = Result<T>>) -> Result<T> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    fn unparker() -> Waker {
        Arc::new(Unpark(thread::current())).into()
    }
    thread_local! {
        static WAKER: Waker = unparker();
    }

    if current::is_shared() {
        return Err(would_stop_loop());
    }
    let deadline = after(Instant::now(), timeout);
    let mut future = pin!(future);
    loop {
        let mut poll = |waker: &Waker| future.as_mut().poll(&mut Context::from_waker(waker));
        // A client that lives in a thread-local variable may be dropped after this one.
        if let Poll::Ready(result) = WAKER.try_with(&mut poll).unwrap_or_else(|_| poll(&unparker()))
        {
            return result;
        }
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(Error::new(ErrorKind::TimedOut, format!("no answer within {timeout:?}")));
        }
        // A handler that blocks must not hold back the answers that it has sent.
        current::wake_deferred();
        thread::park_timeout(left);
    }
}
