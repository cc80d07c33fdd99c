//! What `get` and `put` share in the program: `-`, a progress bar and a report.

use std::{
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Instant,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use pinwise::{Budget, ByteSize, Error, ErrorKind, Result};
use pinwise_files::{Source, Target};
use rustix::io::Errno;
use serde_json::{Value, json};

use crate::{
    output::{CLOSED_PIPE, remark},
    service::Common,
    signals::{self, Interruption},
};

// The flag of each copy that reads its source twice. A doc comment would become the help of `nfs put`.
#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Once {
    /// Do not read the source a second time to see that it has not changed. Only for a source that nothing writes
    #[arg(long)]
    pub read_once: bool,
}

/// JSON has only Unicode, so a name that is not UTF-8 also gets `KEY_hex` with its bytes.
pub(crate) fn put_name(object: &mut Value, key: &str, name: &Path) {
    object[key] = json!(name.to_string_lossy());
    if name.to_str().is_none() {
        let bytes = name.as_os_str().as_bytes().iter();
        object[format!("{key}_hex")] = json!(bytes.map(|b| format!("{b:02x}")).collect::<String>());
    }
}

/// What every copy reports, as words and as JSON. Of its `bytes`, those that were not `moved` were holes.
pub(crate) fn summary(file: &Path, bytes: u64, moved: u64, began: Instant) -> (String, Value) {
    let seconds = began.elapsed().as_secs_f64();
    let mut size = ByteSize(bytes).to_string();
    if moved < bytes {
        size += &format!(" ({} moved)", ByteSize(moved));
    }
    let rate = ByteSize((moved as f64 / seconds) as u64);
    let peak = Budget::process().ledger().peak;
    let mut fields = json!({ "bytes": bytes, "seconds": seconds, "peak_memory_bytes": peak });
    put_name(&mut fields, "file", file);
    (format!("{size} in {seconds:.2} s, {rate}/s"), fields)
}

/// The file to put, or standard input for `-`.
pub(crate) fn open_source(path: &Path, once: Once) -> Result<Source> {
    let source = if path == "-" { Source::stdin() } else { Source::open(path) }?;
    Ok(if once.read_once { source.read_once() } else { source })
}

/// The file to get into, or standard output for `-`. Unless it is a stream, signals are now watched for.
pub(crate) fn open_target(
    path: &Path,
    mode: u32,
    common: &Common,
    interruption: &Interruption,
) -> Result<Target> {
    let target = if path == "-" { Target::stdout() } else { Target::create(path, mode) }?;
    if target.is_stdout() {
        check_no_json(common)?;
    }
    // Otherwise there is nothing to clean up or to tell, and a signal must end a write that a pipe holds up.
    if target.has_draft() || target.is_block_device() {
        interruption.watch()?;
    }
    Ok(target)
}

/// Runs a copy until it ends or a signal comes. If it writes a disk `in_place`, an interruption says
/// what that leaves.
pub(crate) fn run_copy(
    interruption: &Interruption,
    in_place: bool,
    copy: impl Future<Output = Result<u64>>,
) -> Result<u64> {
    match signals::run_until(interruption, copy) {
        Err(error) if in_place && interruption.caught().is_some() => {
            Err(Error::new(error.kind(), "interrupted: the disk may be partly written"))
        }
        outcome => outcome,
    }
}

/// For a [watcher](Source::watch), since the second reading gives a signal no other chance.
pub(crate) fn check_uninterrupted(interruption: &Interruption) -> io::Result<()> {
    if interruption.caught().is_some() { Err(io::Error::other("interrupted")) } else { Ok(()) }
}

/// The exit status of a copy. One that a signal or its reader has ended has that of the signal.
pub(crate) fn exit_status(outcome: Result<()>, interruption: &Interruption) -> Result<ExitCode> {
    let Err(error) = outcome else { return Ok(ExitCode::SUCCESS) };
    if let Some(signal) = interruption.caught() {
        remark("error", error);
        return Ok(signals::status(signal).into());
    }
    // A lost connection can have the same errno, but is told only once its calls have timed out.
    let is_closed_pipe = error.raw_os_error() == Some(Errno::PIPE.raw_os_error());
    if is_closed_pipe && error.kind() == ErrorKind::Disconnected {
        return Ok(CLOSED_PIPE.into());
    }
    Err(error)
}

/// Standard output can hold a file or a report, and not both.
pub(crate) fn check_no_json(common: &Common) -> Result<()> {
    if !common.json {
        return Ok(());
    }
    let error = Error::invalid_input("standard output is for the file, so there can be no JSON");
    Err(error.with_help("use `get URL FILE --json`"))
}

/// `file`, or if that is a directory, the last name of `remote` in it.
pub(crate) fn destination(file: &Path, remote: &Path) -> PathBuf {
    let name = remote.file_name().filter(|_| file != "-" && file.is_dir());
    name.map_or(file.into(), |name| file.join(name))
}

/// A bar of bytes. It shows only on a terminal, and is cleared when dropped.
pub(crate) fn progress(total: u64) -> ProgressBar {
    let template = " [{bar:30}] {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    (ProgressBar::new(total).with_style(style.progress_chars("=> ")))
        .with_finish(ProgressFinish::AndClear)
}
