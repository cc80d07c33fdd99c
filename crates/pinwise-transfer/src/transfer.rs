//! The initiator's handle to a transfer, and how its outcome gets there.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use pinwise::{Error, Result};
use pinwise_base::sync::lock;

use crate::{
    Engine,
    shared::{Command, closed},
    ticket::Addresses,
    wait::Signal,
};

/// The result of work that the engine does in one or more [`Part`]s. It is known once all have ended.
pub(crate) struct Outcome {
    state: Mutex<State>,
    signal: Signal,
}

struct State {
    parts: usize,
    first_failure: Option<Error>,
}

impl Outcome {
    pub(crate) fn new() -> (Arc<Self>, Part) {
        let state = Mutex::new(State { parts: 1, first_failure: None });
        let outcome = Arc::new(Self { state, signal: Signal::default() });
        (outcome.clone(), Part { outcome, result: None })
    }

    fn get(&self) -> Option<Result<()>> {
        let state = lock(&self.state);
        (state.parts == 0).then(|| state.first_failure.clone().map_or(Ok(()), Err))
    }

    pub(crate) fn wait(&self) -> Result<()> {
        self.signal.wait(|| self.get())
    }
}

/// The engine's side of an [`Outcome`]. One that is dropped unfinished has failed.
pub(crate) struct Part {
    outcome: Arc<Outcome>,
    result: Option<Result<()>>,
}

impl Part {
    pub(crate) fn is_of(&self, outcome: &Arc<Outcome>) -> bool {
        Arc::ptr_eq(&self.outcome, outcome)
    }

    /// One more part of the same outcome.
    pub(crate) fn sibling(&self) -> Self {
        lock(&self.outcome.state).parts += 1;
        Self { outcome: self.outcome.clone(), result: None }
    }

    pub(crate) fn finish(mut self, result: Result<()>) {
        self.result = Some(result);
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        let mut state = lock(&self.outcome.state);
        if let Err(error) = self.result.take().unwrap_or_else(|| Err(closed())) {
            state.first_failure.get_or_insert(error);
        }
        state.parts -= 1;
        let is_last = state.parts == 0;
        drop(state);
        if is_last {
            self.outcome.signal.raise();
        }
    }
}

/// A batch that has been [submitted](Engine::submit). Wait for it, or `await` it.
///
/// Once it has ended in any way, nothing of it touches this end's memory. Dropping it
/// [cancels](Self::cancel) it, and blocks until that is so. After a failure, any of its bytes may or may
/// not have moved.
#[must_use = "dropping a transfer cancels it"]
pub struct Transfer {
    outcome: Arc<Outcome>,
    peer: Addresses,
    engine: Engine,
}

impl Transfer {
    /// Sends the command that `make` builds around the transfer's first part.
    pub(crate) fn start(
        engine: &Engine,
        peer: Addresses,
        make: impl FnOnce(Part) -> Command,
    ) -> Result<Self> {
        let (outcome, part) = Outcome::new();
        engine.shared().send(make(part))?;
        Ok(Self { outcome, peer, engine: engine.clone() })
    }

    /// Blocks until it has ended, which it does soon after its deadline at the latest.
    pub fn wait(&self) -> Result<()> {
        self.outcome.wait()
    }

    /// As [`wait`](Self::wait), for at most `timeout`. After `None` the transfer is still running.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<()>> {
        self.outcome.signal.wait_timeout(timeout, || self.outcome())
    }

    /// As [`wait`](Self::wait), under any executor. Dropping this future leaves the transfer running.
    pub async fn wait_async(&self) -> Result<()> {
        self.outcome.signal.wait_async(|| self.outcome()).await
    }

    /// How it has ended, if it has.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.outcome.get()
    }

    /// Ends it, and returns its outcome: [`Cancelled`](pinwise::ErrorKind::Cancelled), unless it had got
    /// too far for that. What it has in flight gets 20 ms to drain, and then its queue pairs are
    /// destroyed.
    pub fn cancel(&self) -> Result<()> {
        self.start_cancelling();
        self.wait()
    }

    /// Starts to [cancel](Self::cancel) it, and returns at once.
    pub fn start_cancelling(&self) {
        if self.outcome().is_none() {
            let command =
                Command::Cancel { peer: self.peer.clone(), outcome: self.outcome.clone() };
            // An engine that has closed has ended its transfers.
            let _ = self.engine.shared().send(command);
        }
    }
}

impl IntoFuture for Transfer {
    type Output = Result<()>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.wait_async().await })
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let _ = self.cancel();
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer")
            .field("peer", &self.peer)
            .field("outcome", &self.outcome())
            .finish()
    }
}
