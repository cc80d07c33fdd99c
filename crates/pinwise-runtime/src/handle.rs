//! Commands from other threads.
//!
//! Everything here runs on the callers' threads. It touches only the command
//! queue and the inbox, never the worker.

use std::{
    cell::Cell,
    fmt,
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Refused, Result};

use crate::{
    Answer, Reply, answer,
    event_loop::{Spin, current},
    executor::Blocking,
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
    pub(crate) replies_stay: bool,
}

impl<C> Handle<C> {
    /// Says that the handler keeps each [`Reply`] itself or in its own tasks, and so drops it when it
    /// ends. Answers then do not watch for that end, which saves each a lock that all callers share.
    ///
    /// A reply that is given to another thread all the same holds its caller until it is sent or dropped.
    #[must_use]
    pub fn replies_stay(self) -> Self {
        Self { replies_stay: true, ..self }
    }

    /// Queues a command, or gives it back with [`ErrorKind::QueueFull`] or the worker's end.
    pub fn try_send(&self, command: C) -> Result<(), Refused<C>> {
        match self.queue.try_push(command) {
            Ok(is_first) => {
                if is_first {
                    self.inbox.notify();
                }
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
        // Before it is queued, so that a call that fails here has done nothing.
        self.inbox.executor.check_wait()?;
        let is_first = self.queue.push(command).await.map_err(|_| self.refusal())?;
        if is_first {
            self.inbox.notify();
        }
        Ok(())
    }

    /// Queues the command that `make` builds around a [`Reply`], and returns its answer to await later,
    /// so that one thread can have many calls in flight.
    pub async fn submit_async<T>(&self, make: impl FnOnce(Reply<T>) -> C) -> Result<Answer<T>> {
        let (reply, answer) = answer::channel(&self.inbox, self.replies_stay);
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
        Self { queue: self.queue.clone(), inbox: self.inbox.clone(), ..*self }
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

/// A thread that waits for a future.
struct Caller {
    thread: Thread,
    is_woken: AtomicBool,
}

impl Caller {
    fn new() -> Arc<Self> {
        Arc::new(Self { thread: thread::current(), is_woken: AtomicBool::new(false) })
    }

    fn take_wake(&self) -> bool {
        self.is_woken.load(Ordering::Relaxed) && self.is_woken.swap(false, Ordering::Acquire)
    }
}

impl Wake for Caller {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

/// Runs a future on this thread. After `timeout` it drops the future and fails with
/// [`ErrorKind::TimedOut`].
///
/// If the thread's last wait was short, it polls for up to 50 µs before it sleeps, and gives way to any
/// other thread meanwhile.
///
/// On a thread that clients share it fails at once, without polling the future: the wait would stop
/// them all, and perhaps the very one that is to answer. Likewise, a call on a loop that is a task of tokio
/// fails on the threads that run that runtime's tasks.
pub fn block_on<T>(timeout: Duration, future: impl Future<Output = Result<T>>) -> Result<T> {
    thread_local! {
        static CALLER: Arc<Caller> = Caller::new();
        static SPIN: Cell<Option<Spin>> = const { Cell::new(None) };
    }

    if current::is_shared() {
        return Err(would_stop_loop());
    }
    let _blocking = Blocking::begin();
    let began = Instant::now();
    let deadline = after(began, timeout);
    let mut spin = SPIN.take().unwrap_or_else(|| Spin::for_caller(began));
    spin.note_work(began);
    // A client that lives in a thread-local variable may be dropped after this one.
    let caller = CALLER.try_with(Arc::clone).unwrap_or_else(|_| Caller::new());
    let waker = Waker::from(caller.clone());
    let mut future = pin!(future);
    let mut has_waited = false;
    let result = loop {
        if let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            break result;
        }
        let now = Instant::now();
        if now >= deadline {
            break Err(Error::new(ErrorKind::TimedOut, format!("no answer within {timeout:?}")));
        }
        has_waited = true;
        // A handler that blocks must not hold back the answers that it has sent.
        current::wake_deferred();
        while !caller.take_wake() {
            if !spin.goes_on(Instant::now()) {
                thread::park_timeout(deadline - now);
                caller.take_wake();
                break;
            }
        }
    };
    if has_waited {
        spin.note_wait(began.elapsed());
    }
    SPIN.set(Some(spin));
    result
}
