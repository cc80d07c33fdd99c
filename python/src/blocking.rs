//! Waits without the GIL, in a way that Ctrl-C interrupts.

use std::time::{Duration, Instant};

use pinwise::Result;
use pinwise_transfer::Transfer;
use pyo3::prelude::*;

/// The longest that a signal waits for its handler, which Python runs only between two waits.
const SLICE: Duration = Duration::from_millis(100);

/// Calls `attempt` with a time to wait, until it gives a value. `None` means that `timeout` passed.
pub(crate) fn wait<T: Send>(
    py: Python<'_>,
    timeout: Duration,
    attempt: impl Fn(Duration) -> Option<T> + Sync,
) -> PyResult<Option<T>> {
    let started = Instant::now();
    let mut left = timeout;
    loop {
        if let Some(value) = py.detach(|| attempt(left.min(SLICE))) {
            return Ok(Some(value));
        }
        py.check_signals()?;
        left = timeout.saturating_sub(started.elapsed());
        if left.is_zero() {
            return Ok(None);
        }
    }
}

/// Waits for a transfer to end. If a signal's handler raises, the transfer is cancelled first.
pub(crate) fn finish(py: Python<'_>, transfer: &Transfer) -> PyResult<Result<()>> {
    let outcome = wait(py, Duration::MAX, |slice| transfer.wait_timeout(slice));
    if let Ok(Some(outcome)) = outcome {
        return Ok(outcome);
    }
    let cancelled = py.detach(|| transfer.cancel());
    outcome.map(|_| cancelled)
}

/// Starts a transfer and [finishes](finish) it. One that is short gives up the GIL only once,
/// since getting it back from a busy thread takes milliseconds.
pub(crate) fn run(
    py: Python<'_>,
    start: impl FnOnce() -> Result<Transfer> + Send,
) -> PyResult<Result<()>> {
    let started = py.detach(|| {
        let transfer = start()?;
        match transfer.wait_timeout(SLICE) {
            Some(outcome) => outcome.map(|()| None),
            None => Ok(Some(transfer)),
        }
    });
    match started {
        Ok(Some(transfer)) => finish(py, &transfer),
        ended => Ok(ended.map(|_| ())),
    }
}
