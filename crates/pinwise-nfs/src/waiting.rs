//! Waits that work under any runtime.
//!
//! It has the client's clock for retries, and starts its threads for blocking work.

use std::{
    thread,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_runtime::{Backoff, time::sleep};
pub(crate) use pinwise_runtime::{block, time::within};

/// Spaces out the repeats of a call that the server has put off, for a limited time.
pub(crate) struct RetryDeadline {
    limit: Duration,
    since: Option<Instant>,
    backoff: Backoff,
}

impl RetryDeadline {
    pub(crate) fn new(limit: Duration) -> Self {
        let backoff = Backoff::new(Duration::from_millis(4), Duration::from_secs(1));
        Self { limit, since: None, backoff }
    }

    /// Waits before the next try, or fails with `cause` once the time is up.
    pub(crate) async fn pause(&mut self, cause: Error) -> Result<()> {
        let left = self.limit.saturating_sub(self.since.get_or_insert_with(Instant::now).elapsed());
        if left.is_zero() {
            let cause = cause.context(format_args!("gave up after {:?}", self.limit));
            return Err(cause.with_kind(ErrorKind::TimedOut));
        }
        sleep(self.backoff.next_delay().min(left)).await;
        Ok(())
    }
}

/// Why a call is made again after its name was seen unchanged.
pub(crate) fn lost_reply() -> Error {
    Error::new(ErrorKind::Disconnected, "the connection was lost before the server answered")
}

/// Starts blocking work on a thread of its own. It runs to its end even if the result is dropped.
pub(crate) fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    on_thread_and_then(|| Ok((work()?, ())), drop)
}

/// As [`on_thread`]. Once the result is on its way, the thread goes on with what `work` has kept.
pub(crate) fn on_thread_and_then<T: Send + 'static, Kept>(
    work: impl FnOnce() -> Result<(T, Kept)> + Send + 'static,
    then: impl FnOnce(Kept) + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let (sender, receiver) = async_channel::bounded(1);
    let started = thread::Builder::new().name("nfs".into()).spawn(move || match work() {
        Ok((result, kept)) => {
            drop(sender.try_send(Ok(result)));
            then(kept);
        }
        Err(error) => drop(sender.try_send(Err(error))),
    });
    async move {
        started.map_err(|cause| Error::os("cannot start a thread", cause))?;
        receiver.recv().await.map_err(|_| Error::new(ErrorKind::System, "a thread panicked"))?
    }
}
