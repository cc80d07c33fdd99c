//! Standard output and standard error. Results go to the first, and everything else to the second.
//! Nothing here panics when a reader has gone, as `println!` would.

use std::{
    fmt::Display,
    io::{self, Write},
    path::Path,
    process,
};

use pinwise::Error;

/// The status that a shell shows for a program whose reader has gone.
pub(crate) const CLOSED_PIPE: u8 = 141;

/// Prints results. If they cannot be written there is no point in going on, so the program ends.
pub(crate) fn print(text: &str) {
    print_bytes(text.as_bytes());
}

/// As [`print()`], for results that are not text.
pub(crate) fn print_bytes(bytes: &[u8]) {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Ok(()) => {}
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => {
            process::exit(CLOSED_PIPE.into())
        }
        Err(cause) => {
            remark("error", Error::os("cannot write to standard output", cause));
            process::exit(1);
        }
    }
}

/// Prints one line of JSON.
pub(crate) fn print_json(value: &impl serde::Serialize) {
    print(&format!("{}\n", serde_json::json!(value)));
}

/// Prints a report as its table, or as JSON.
pub(crate) fn show(report: &(impl Display + serde::Serialize), json: bool) {
    if json { print_json(report) } else { print(&report.to_string()) }
}

/// Prints to standard error, after `label`. An [`Error`] comes with its help.
pub(crate) fn remark(label: &str, text: impl Display) {
    // There is nowhere left to report a failure of this.
    let _ = writeln!(io::stderr(), "{label}: {text:#}");
}

/// The error for a file of results that cannot be written.
pub(crate) fn cannot_write(path: &Path, cause: io::Error) -> Error {
    Error::os(format_args!("cannot write {path:?}"), cause)
}
