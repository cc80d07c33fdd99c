//! Telling the server's operator that a disk fails, without a line for every request.
//!
//! An export's I/O threads and its syncing thread share one log. They lock it only after a failure.

use std::sync::{Arc, Mutex};

use pinwise::Error;
use pinwise_base::sync::lock;

type Report = Box<dyn Fn(&str, &Error) + Send>;

/// Whom all exports tell, if anyone.
pub(crate) type Reporter = Arc<Mutex<Option<Report>>>;

/// Passes on the first of one export's errors with each errno.
pub(crate) struct FailureLog {
    export: String,
    reporter: Reporter,
    seen: Mutex<Vec<Option<i32>>>,
}

impl FailureLog {
    pub(crate) fn new(export: &str, reporter: Reporter) -> Self {
        Self { export: export.into(), reporter, seen: Mutex::default() }
    }

    pub(crate) fn record(&self, error: &Error) {
        let mut seen = lock(&self.seen);
        if seen.contains(&error.raw_os_error()) {
            return;
        }
        seen.push(error.raw_os_error());
        if let Some(report) = &*lock(&self.reporter) {
            report(&self.export, error);
        }
    }
}
