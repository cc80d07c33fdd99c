//! `pinwise nfs get` and `put` with `-r` or several sources. `pinwise_nfs` copies; this adds signals, one
//! progress bar and the report.

use std::{
    ffi::OsString,
    mem,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_nfs::{TreeEvent, TreeOptions, TreeTotals};
use serde_json::{Value, json};

use super::{
    copy::report,
    describe::text,
    remote::{RemotePath, Server, Url},
    url::explain,
};
use crate::{
    copying::{Once, check_uninterrupted, exit_status, progress, put_name},
    output::remark,
    service::Common,
    signals::{Interruption, run_until},
};

/// How many failures the JSON names.
const MAX_NAMED: usize = 1000;
/// The totals change with each file, far more often than a terminal should be written.
const DRAWING_PERIOD: Duration = Duration::from_millis(100);

/// What the watcher has been told.
#[derive(Default)]
struct Record {
    totals: TreeTotals,
    targets: Vec<PathBuf>,
    failures: Vec<Value>,
}

fn lock(record: &Mutex<Record>) -> MutexGuard<'_, Record> {
    record.lock().expect("a watcher that panics ends the program")
}

fn check_named(paths: &[impl AsRef<Path>]) -> Result<()> {
    if paths.iter().all(|path| path.as_ref() != "-") {
        return Ok(());
    }
    let error =
        Error::invalid_input("`-` stands for one file, so it takes neither -r nor other sources");
    Err(error.with_help("for a file of that name, write ./-"))
}

pub(super) fn get(
    server: &Server,
    urls: &[OsString],
    common: &Common,
    local: &Path,
    recursive: bool,
) -> Result<ExitCode> {
    check_named(&[local])?;
    let interruption = Interruption::default();
    let outcome = server.with_all(urls, common, |remote, sources| {
        let options = TreeOptions::new().recursive(recursive);
        run(remote, "got", local, sources, options, &interruption, |options| {
            run_until(&interruption, remote.client.get_tree_async(sources, local, options))
        })
    });
    exit_status(outcome, &interruption)
}

pub(super) fn put(
    url: &Url,
    common: &Common,
    sources: &[PathBuf],
    recursive: bool,
    once: Once,
) -> Result<ExitCode> {
    check_named(sources)?;
    let interruption = Interruption::default();
    let outcome = url.with(common, |remote| {
        let options = TreeOptions::new().recursive(recursive).read_once(once.read_once);
        run(remote, "put", &sources[0], &[], options, &interruption, |options| {
            run_until(&interruption, remote.client.put_tree_async(sources, &remote.path, options))
        })
    });
    exit_status(outcome, &interruption)
}

/// Watches `copy`, and reports what it did. `typed` are the sources that came from URLs.
fn run(
    remote: &RemotePath,
    verb: &str,
    local: &Path,
    typed: &[PathBuf],
    options: TreeOptions,
    interruption: &Interruption,
    copy: impl FnOnce(TreeOptions) -> Result<TreeTotals>,
) -> Result<()> {
    let began = Instant::now();
    crate::stat::answer();
    interruption.watch()?;
    let record = Arc::new(Mutex::new(Record::default()));
    let watcher = {
        let record = record.clone();
        let interruption = interruption.clone();
        let typed = typed.to_vec();
        let bar = progress(0);
        let mut next_drawing = began + DRAWING_PERIOD;
        move |event: TreeEvent<'_>, totals: &TreeTotals| {
            let mut record = lock(&record);
            record.totals = *totals;
            match event {
                TreeEvent::Landing { target, .. } => record.targets.push(target.into()),
                TreeEvent::Failed { path, error } => {
                    let mut error = error.clone();
                    if typed.iter().any(|source| source == path) {
                        error = explain(error, &[path.into()]);
                    }
                    if record.failures.len() < MAX_NAMED {
                        let mut failure = json!({ "error": error.to_string() });
                        put_name(&mut failure, "path", path);
                        record.failures.push(failure);
                    }
                    bar.suspend(|| remark("error", error));
                }
                _ if Instant::now() < next_drawing => {}
                _ => {
                    next_drawing = Instant::now() + DRAWING_PERIOD;
                    bar.update(|bar| {
                        bar.set_len(totals.expected_bytes);
                        bar.set_pos(totals.moved_bytes);
                    });
                }
            }
            check_uninterrupted(&interruption)
        }
    };
    let outcome = copy(options.watch(watcher));
    let Record { totals, targets, failures } = mem::take(&mut *lock(&record));
    match outcome {
        Err(error) if interruption.caught().is_some() => {
            // The server may still do a rename that has been sent, and a local batch is published whole.
            let files = count(totals.files, "file");
            let message = format!("interrupted after {files}, not counting those in flight");
            return Err(
                Error::new(error.kind(), message).with_help("the same command copies the rest")
            );
        }
        // It has not begun, or has not come to its end.
        Err(error) if totals.failed == 0 || error.kind() == ErrorKind::TimedOut => {
            return Err(error);
        }
        _ => {}
    }
    let place = match &targets[..] {
        [target] => text(target),
        _ => text(targets[0].parent().filter(|it| *it != "").unwrap_or(".".as_ref())),
    };
    let what = format!("{verb} {} to {place}", describe(&totals));
    let fields = json!({
        "files": totals.files,
        "folders": totals.folders,
        "links": totals.links,
        "skipped": totals.skipped,
        "failed": totals.failed,
        "stale_drafts": totals.stale_drafts,
        "targets": targets.iter().map(|target| target.to_string_lossy()).collect::<Vec<_>>(),
        "failures": failures,
    });
    report(remote, &what, local, totals.bytes, began, fields)?;
    match totals.failed {
        0 => Ok(()),
        1 => Err(Error::new(ErrorKind::System, "1 entry was not copied")),
        failed => Err(Error::new(ErrorKind::System, format!("{failed} entries were not copied"))),
    }
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Such as `3 files, 1 link (2 up to date, 1 failed)`.
fn describe(totals: &TreeTotals) -> String {
    let mut made = vec![count(totals.files, "file")];
    for (number, noun) in [(totals.folders, "folder"), (totals.links, "link")] {
        made.extend((number > 0).then(|| count(number, noun)));
    }
    let mut others = Vec::new();
    for (number, words) in [(totals.skipped, "up to date"), (totals.failed, "failed")] {
        others.extend((number > 0).then(|| format!("{number} {words}")));
    }
    if totals.stale_drafts > 0 {
        others.push(format!("{} removed", count(totals.stale_drafts, "stale draft")));
    }
    let made = made.join(", ");
    if others.is_empty() { made } else { format!("{made} ({})", others.join(", ")) }
}
