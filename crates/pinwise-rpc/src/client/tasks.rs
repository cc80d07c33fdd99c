//! Callers' futures that run on the client's thread.
//!
//! This is a small executor, which the driver polls when one of the loop's wakers fires.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{self, Poll, Waker},
};

use pinwise::Result;
use pinwise_runtime::{Context, Reply};
use slab::Slab;

pub(super) type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Runs `work` until it ends, or is found to have lost its `caller`.
pub(super) fn task<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
    caller: Reply<T>,
) -> Task {
    Box::pin(async move {
        let mut work = pin!(work);
        let outcome = poll_fn(|cx| {
            if caller.is_cancelled() { Poll::Ready(None) } else { work.as_mut().poll(cx).map(Some) }
        });
        if let Some(outcome) = outcome.await {
            caller.send(outcome);
        }
    })
}

/// A task's place is its waker's token. A stale one costs another task a poll, which is harmless.
#[derive(Default)]
pub(super) struct Tasks(Slab<(Task, Waker)>);

impl Tasks {
    pub(super) fn start(&mut self, cx: &Context<'_>, task: Task) {
        let waker = cx.waker(self.0.vacant_key() as u64);
        waker.wake_by_ref();
        self.0.insert((task, waker));
    }

    pub(super) fn poll(&mut self, token: u64) {
        if let Some((task, waker)) = self.0.get_mut(token as usize)
            && task.as_mut().poll(&mut task::Context::from_waker(waker)).is_ready()
        {
            drop(self.0.remove(token as usize));
        }
    }
}
