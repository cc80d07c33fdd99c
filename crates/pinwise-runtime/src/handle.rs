//! Commands from other threads, and their answers.
//!
//! Everything here runs on the callers' threads, apart from `Reply`. It touches only the command
//! queue and the inbox, never the worker.

use std::{
    fmt,
    future::poll_fn,
    pin::{Pin, pin},
    sync::{Arc, Mutex, PoisonError},
    task::{Context, Poll, Wake, Waker, ready},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Refused, Result};

use crate::{
    inbox::Inbox,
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
        let (sender, receiver) = oneshot::channel();
        self.send_async(make(Reply(Some(sender)))).await?;
        Ok(Answer { receiver: Mutex::new(receiver.into_future()), inbox: self.inbox.clone() })
    }

    /// Queues the command that `make` builds around a [`Reply`], and waits for the answer.
    pub async fn call_async<T>(&self, make: impl FnOnce(Reply<T>) -> C) -> Result<T> {
        self.submit_async(make).await?.wait_async().await
    }

    /// As [`call_async`](Self::call_async), blocking for up to `timeout`. Never call it from the
    /// handler itself.
    pub fn call<T>(&self, timeout: Duration, make: impl FnOnce(Reply<T>) -> C) -> Result<T> {
        block_on(timeout, self.call_async(make))
    }

    /// Waits for the worker to end, and returns why. A shutdown is [`ErrorKind::Disconnected`].
    pub async fn stopped_async(&self) -> Error {
        self.inbox.closed().await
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

/// The mutexes around an outcome and its receiver are never locked. They make [`Reply`] and [`Answer`]
/// `Sync` whenever `T` is `Send`.
type Outcome<T> = Mutex<Result<T>>;

/// Where the answer to one [call](Handle::call) goes. Dropping it fails the call.
#[derive(Debug)]
pub struct Reply<T>(Option<oneshot::Sender<Outcome<T>>>);

impl<T> Reply<T> {
    /// Ends the call.
    pub fn send(mut self, answer: Result<T>) {
        if let Some(sender) = self.0.take() {
            let _ = sender.send(Mutex::new(answer));
        }
    }

    /// Whether the caller has given up, so that the work can be skipped.
    pub fn is_cancelled(&self) -> bool {
        self.0.as_ref().is_none_or(oneshot::Sender::is_closed)
    }
}

/// Unwinding drops a reply before the loop has caught the panic and recorded it.
impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        if let Some(sender) = self.0.take().filter(|_| thread::panicking()) {
            let error = Error::new(ErrorKind::System, "the call's handler panicked");
            let _ = sender.send(Mutex::new(Err(error)));
        }
    }
}

/// The answer to a command that is [submitted](Handle::submit_async). Dropping it cancels the call.
#[must_use = "dropping an answer cancels its call"]
pub struct Answer<T> {
    receiver: Mutex<oneshot::AsyncReceiver<Outcome<T>>>,
    inbox: Arc<Inbox>,
}

impl<T> Answer<T> {
    /// Waits for it. If this future is dropped unfinished, nothing is lost and it can be called again.
    pub async fn wait_async(&mut self) -> Result<T> {
        let Self { receiver, inbox } = self;
        let receiver = receiver.get_mut().unwrap_or_else(PoisonError::into_inner);
        let mut closed = pin!(inbox.closed());
        let outcome = poll_fn(|cx| {
            if let Poll::Ready(outcome) = Pin::new(&mut *receiver).poll(cx) {
                return Poll::Ready(outcome.ok());
            }
            // The reply may be in the hands of a thread that outlives the worker. And an answer may
            // have come just before the end.
            ready!(closed.as_mut().poll(cx));
            match Pin::new(&mut *receiver).poll(cx) {
                Poll::Ready(outcome) => Poll::Ready(outcome.ok()),
                Poll::Pending => Poll::Ready(None),
            }
        });
        match outcome.await {
            Some(outcome) => outcome.into_inner().unwrap_or_else(PoisonError::into_inner),
            None => Err(inbox.cause().unwrap_or_else(|| {
                Error::new(ErrorKind::Disconnected, "the handler dropped the call unanswered")
            })),
        }
    }
}

impl<T> fmt::Debug for Answer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Answer").finish_non_exhaustive()
    }
}

/// Runs a future on this thread. After `timeout` it drops the future and fails with
/// [`ErrorKind::TimedOut`].
pub fn block_on<T>(timeout: Duration, future: impl Future<Output = Result<T>>) -> Result<T> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    thread_local! {
        static WAKER: Waker = Arc::new(Unpark(thread::current())).into();
    }

    let deadline = after(Instant::now(), timeout);
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(result) =
            WAKER.with(|w| future.as_mut().poll(&mut Context::from_waker(w)))
        {
            return result;
        }
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(Error::new(ErrorKind::TimedOut, format!("no answer within {timeout:?}")));
        }
        thread::park_timeout(left);
    }
}
