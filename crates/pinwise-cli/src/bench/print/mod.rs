//! Shows a test's results: as perftest's table, as JSON, in perftest's JSON file, as a plot and as
//! a progress bar.
//!
//! It writes to standard output, to standard error and to the files that the options name. It reads
//! the options, and knows nothing of how the test is run.

mod console;
pub(super) mod json;
mod perftest_json;
mod plot;
mod progress;
mod report;
mod rows;
mod summary;
mod table;

pub(super) use console::Console;
pub(super) use report::Persona;
