//! Standard output and standard error. Results go to the first, and everything else to the second.
//! Nothing here panics when a reader has gone, as `println!` would.
//!
//! A command that has results waits for its readers, as they want every line. A server must go on whatever
//! its readers do, so it [detaches](detach) from them. The log never waits in either.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    fmt::Display,
    io::{self, Write},
    panic,
    path::{Path, PathBuf},
    process,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use clap::builder::{PathBufValueParser, TypedValueParser};
use pinwise::Error;

use crate::{log, spool::Spool};

/// The status that a shell shows for a program whose reader has gone.
pub(crate) const CLOSED_PIPE: u8 = 141;

/// How long the program's end waits for a reader that has fallen behind.
const LAST_CHANCE: Duration = Duration::from_secs(1);

// There is nowhere left to report a failure of standard error.
pub(crate) static STDERR: Spool = Spool::new(rustix::stdio::stderr, log::loss_line, drop);
static STDOUT: Spool = Spool::new(rustix::stdio::stdout, |_| String::new(), give_up);
static IS_STDERR_DETACHED: AtomicBool = AtomicBool::new(false);
static IS_STDOUT_DETACHED: AtomicBool = AtomicBool::new(false);

/// From now on no text waits for a stream that is full, a panic's included. While both streams have room,
/// lines still appear in the order of the calls, and before each returns.
pub(crate) fn detach() {
    IS_STDOUT_DETACHED.store(true, Ordering::Relaxed);
    detach_stderr();
}

/// As [`detach`], for a command that serves a peer and also has results, which must not be lost.
pub(crate) fn detach_stderr() {
    IS_STDERR_DETACHED.store(true, Ordering::Relaxed);
    panic::set_hook(Box::new(|panic| {
        let mut text = format!("thread {:?} {panic}", thread::current().name().unwrap_or("?"));
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            text += &format!("\n{backtrace}");
        }
        remark("error", text);
    }));
}

/// Writes what is still queued, if the readers take it soon. The program calls it as it ends.
pub(crate) fn finish() {
    log::finish();
    STDOUT.flush(LAST_CHANCE);
    STDERR.flush(LAST_CHANCE);
}

/// Ends the program from another thread than the first.
pub(crate) fn exit(status: u8) -> ! {
    finish();
    process::exit(status.into())
}

/// Prints results. If they cannot be written there is no point in going on, so the program ends.
pub(crate) fn print(text: &str) {
    if IS_STDOUT_DETACHED.load(Ordering::Relaxed) {
        STDOUT.push(text.into());
        STDOUT.flush(Duration::ZERO);
    } else {
        print_bytes(text.as_bytes());
    }
}

/// As [`print()`], for results that are not text.
pub(crate) fn print_bytes(bytes: &[u8]) {
    let mut stdout = io::stdout().lock();
    if let Err(cause) = stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        give_up(cause);
    }
}

/// Ends the program, whose standard output has failed.
pub(crate) fn give_up(cause: io::Error) {
    if cause.kind() == io::ErrorKind::BrokenPipe {
        process::exit(CLOSED_PIPE.into());
    }
    remark("error", Error::os("cannot write to standard output", cause));
    process::exit(1);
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
    let line = log::remark_line(label, text);
    if IS_STDERR_DETACHED.load(Ordering::Relaxed) {
        STDERR.push(line);
        STDERR.flush(Duration::ZERO);
    } else {
        // What was logged earlier goes first.
        STDERR.flush(Duration::ZERO);
        let _ = io::stderr().write_all(line.as_bytes());
    }
}

/// The parser of `--plot`. No viewer would open SVG under the name of another format.
pub(crate) fn svg_path() -> impl TypedValueParser<Value = PathBuf> {
    const OTHER_FORMATS: [&str; 6] = ["png", "jpg", "jpeg", "gif", "webp", "pdf"];
    PathBufValueParser::new().try_map(|path| {
        let extension = path.extension().unwrap_or_default();
        if OTHER_FORMATS.iter().any(|other| extension.eq_ignore_ascii_case(other)) {
            return Err(
                "a plot is SVG, so end its name in .svg; `rsvg-convert` makes PNG or PDF of it",
            );
        }
        Ok(path)
    })
}

/// The error for a file of results that cannot be written.
pub(crate) fn cannot_write(path: &Path, cause: io::Error) -> Error {
    Error::os(format_args!("cannot write {path:?}"), cause)
}
