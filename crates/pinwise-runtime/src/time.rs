//! Deadlines and waits that work under any async runtime, for the calls that a transport offers.
//!
//! They are for the callers' side, and share one timer thread. A handler uses its `Context`'s
//! timers instead.

use std::{
    future::poll_fn,
    mem,
    pin::{Pin, pin},
    task::Poll,
    time::{Duration, Instant},
};

use futures_timer::Delay;
use pinwise::{Buffer, Pool, Result};

/// The longest wait, 136 years. Unlike `Duration::MAX`, it can be added to an `Instant`.
pub const FOREVER: Duration = Duration::from_secs(u32::MAX as u64);

/// The deadline `wait` after `now`. It does not overflow, whatever timeout a user has set.
#[inline]
pub fn after(now: Instant, wait: Duration) -> Instant {
    now + wait.min(FOREVER)
}

/// Waits for `time`, under any executor.
pub async fn sleep(time: Duration) {
    Delay::new(time.min(FOREVER)).await;
}

/// `None` if `future` takes longer than `limit`. One that is ready at once costs no timer.
pub async fn within<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    let mut timer = None;
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => {
            let start = || Delay::new(limit.min(FOREVER));
            Pin::new(timer.get_or_insert_with(start)).poll(cx).map(|()| None)
        }
    })
    .await
}

/// Waits up to `limit` for a buffer, and then fails with the budget's figures.
pub async fn take_within(pool: &Pool, len: usize, limit: Duration) -> Result<Buffer> {
    within(limit, pool.take_async(len)).await.unwrap_or_else(|| pool.take(len))
}

/// Returns to the executor once. Call it in a loop that may never have to wait, so that the loop's
/// future can still be cancelled.
pub async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
