//! The totals of a copy of a tree, its failures, and its watcher.
//!
//! It keeps only the first failure, as their number is the server's choice.

use std::{
    io,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use pinwise::{Error, ErrorKind, Result};
use rustix::io::Errno;

use super::{TreeEvent, TreeTotals};
use crate::status;

pub(super) type Watcher = Box<dyn FnMut(TreeEvent<'_>, &TreeTotals) -> io::Result<()> + Send>;

#[derive(Clone)]
pub(super) struct Tally(Arc<Mutex<State>>);

struct State {
    totals: TreeTotals,
    watcher: Watcher,
    first_failure: Option<Error>,
    /// Why the copy cannot go on.
    stop: Option<Error>,
}

impl State {
    fn tell(&mut self, event: TreeEvent<'_>) {
        if let Err(cause) = (self.watcher)(event, &self.totals) {
            self.stop.get_or_insert(Error::new(ErrorKind::Cancelled, cause.to_string()));
        }
    }
}

/// Whether each further file would wait out the timeout. A server that puts off one file is still there.
pub(super) fn is_server_gone(error: &Error) -> bool {
    error.kind() == ErrorKind::TimedOut && !status::is(error, Errno::AGAIN)
}

pub(super) fn cannot_copy(path: &Path, error: Error) -> Error {
    error.context(format_args!("cannot copy {path:?}"))
}

impl Tally {
    pub(super) fn new(watcher: Watcher) -> Self {
        let state =
            State { totals: TreeTotals::default(), watcher, first_failure: None, stop: None };
        Self(Arc::new(Mutex::new(state)))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn tell(&self, event: TreeEvent<'_>) {
        self.state().tell(event);
    }

    pub(super) fn count(&self, change: impl FnOnce(&mut TreeTotals)) {
        let mut state = self.state();
        change(&mut state.totals);
        state.tell(TreeEvent::Progress);
    }

    pub(super) fn count_file(&self, bytes: u64) {
        self.count(|totals| {
            totals.files += 1;
            totals.bytes += bytes;
        });
    }

    /// Adds to the bytes that are expected. Sizes are the server's word, so their sum may overflow.
    pub(super) fn expect(&self, bytes: u64) {
        self.count(|totals| totals.expected_bytes = totals.expected_bytes.saturating_add(bytes));
    }

    pub(super) fn fail(&self, path: &Path, error: Error) {
        let mut state = self.state();
        if state.stop.is_some() {
            return;
        }
        let error = cannot_copy(path, error);
        if is_server_gone(&error) {
            state.stop = Some(error);
            return;
        }
        state.totals.failed += 1;
        state.tell(TreeEvent::Failed { path, error: &error });
        state.first_failure.get_or_insert(error);
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.state().stop.is_some()
    }

    pub(super) fn outcome(&self) -> Result<TreeTotals> {
        let mut state = self.state();
        if let Some(error) = state.stop.take() {
            return Err(error);
        }
        match (state.first_failure.take(), state.totals.failed) {
            (None, _) => Ok(state.totals),
            (Some(error), 1) => Err(error),
            (Some(error), count) => {
                Err(error.context(format_args!("the first of {count} failures")))
            }
        }
    }

    /// For a file of which `expected` bytes have been [announced](Self::expect).
    pub(super) fn meter(&self, expected: u64) -> Meter {
        Meter { tally: self.clone(), expected, moved: 0 }
    }
}

/// One file's part of the progress. Dropped, it takes back the bytes that were expected and did not come.
pub(super) struct Meter {
    tally: Tally,
    expected: u64,
    moved: u64,
}

impl Meter {
    /// Bytes that are read again count once. It fails if the copy has been stopped.
    pub(super) fn reach(&mut self, position: u64) -> io::Result<()> {
        let more = position.saturating_sub(self.moved);
        self.moved += more;
        self.tally.count(|totals| totals.moved_bytes += more);
        if self.tally.is_stopped() { Err(io::Error::other("the copy was stopped")) } else { Ok(()) }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let totals = &mut self.tally.state().totals;
        let others = totals.expected_bytes.saturating_sub(self.expected);
        totals.expected_bytes = others.saturating_add(self.moved);
    }
}
