//! The answer to one call, on its way from a handler to its caller.
//!
//! The two ends share one allocation. The caller is woken at the end of the handler's turn, together
//! with the others that it has answered.

use std::{
    fmt,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Waker, ready},
    thread,
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_base::sync::lock;

use crate::inbox::{EndWatch, Inbox};

struct Shared<T> {
    slot: Mutex<Slot<T>>,
    is_cancelled: AtomicBool,
    inbox: Arc<Inbox>,
}

struct Slot<T> {
    outcome: Option<Result<T>>,
    /// The reply has been sent or dropped.
    is_final: bool,
    caller: Option<Waker>,
}

pub(crate) fn channel<T>(inbox: &Arc<Inbox>, reply_stays: bool) -> (Reply<T>, Answer<T>) {
    let slot = Mutex::new(Slot { outcome: None, is_final: false, caller: None });
    let shared =
        Arc::new(Shared { slot, is_cancelled: AtomicBool::new(false), inbox: inbox.clone() });
    let end = (!reply_stays).then(|| EndWatch::new(inbox));
    (Reply(Some(shared.clone())), Answer { shared, end })
}

/// Where the answer to one [call](crate::Handle::call) goes. Dropping it fails the call.
pub struct Reply<T>(Option<Arc<Shared<T>>>);

impl<T> Reply<T> {
    /// Ends the call. From a handler, the caller is woken at the end of the turn.
    pub fn send(mut self, answer: Result<T>) {
        self.finish(Some(answer));
    }

    /// Whether the caller has given up, so that the work can be skipped.
    pub fn is_cancelled(&self) -> bool {
        self.0.as_ref().is_none_or(|shared| shared.is_cancelled.load(Ordering::Acquire))
    }

    fn finish(&mut self, outcome: Option<Result<T>>) {
        let Some(shared) = self.0.take() else { return };
        let mut slot = lock(&shared.slot);
        slot.outcome = outcome;
        slot.is_final = true;
        let caller = slot.caller.take();
        drop(slot);
        if let Some(caller) = caller {
            shared.inbox.wake_caller(caller);
        }
    }
}

/// Unwinding drops a reply before the loop has caught the panic and recorded it.
impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        let panicked = || Err(Error::new(ErrorKind::System, "the call's handler panicked"));
        if self.0.is_some() {
            self.finish(thread::panicking().then(panicked));
        }
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").finish_non_exhaustive()
    }
}

/// The answer to a command that is [submitted](crate::Handle::submit_async), as a future. Dropping it
/// cancels the call.
#[must_use = "dropping an answer cancels its call"]
pub struct Answer<T> {
    shared: Arc<Shared<T>>,
    /// None if the handler's end is sure to drop the reply.
    end: Option<EndWatch>,
}

impl<T> Answer<T> {
    /// Waits for it. If this future is dropped unfinished, nothing is lost and it can be called again.
    pub async fn wait_async(&mut self) -> Result<T> {
        self.await
    }

    fn poll_reply(&mut self, waker: &Waker) -> Poll<Result<T>> {
        let mut slot = lock(&self.shared.slot);
        if !slot.is_final {
            let stale = slot.caller.replace(waker.clone());
            drop(slot);
            drop(stale);
            return Poll::Pending;
        }
        let unanswered =
            || Error::new(ErrorKind::Disconnected, "the handler dropped the call unanswered");
        let outcome = slot.outcome.take();
        drop(slot);
        let inbox = &self.shared.inbox;
        inbox.help_to_wake();
        Poll::Ready(outcome.unwrap_or_else(|| Err(inbox.cause().unwrap_or_else(unanswered))))
    }
}

impl<T> Future for Answer<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        if let Poll::Ready(outcome) = self.poll_reply(cx.waker()) {
            return Poll::Ready(outcome);
        }
        self.shared.inbox.executor.check_wait()?;
        let Some(end) = &mut self.end else { return Poll::Pending };
        // The reply may be in the hands of a thread that outlives the handler. And an answer may have
        // come just before the end.
        let cause = ready!(end.poll(cx.waker()));
        match self.poll_reply(cx.waker()) {
            Poll::Pending => Poll::Ready(Err(cause)),
            outcome => outcome,
        }
    }
}

impl<T> Drop for Answer<T> {
    fn drop(&mut self) {
        self.shared.is_cancelled.store(true, Ordering::Release);
    }
}

impl<T> fmt::Debug for Answer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Answer").finish_non_exhaustive()
    }
}
