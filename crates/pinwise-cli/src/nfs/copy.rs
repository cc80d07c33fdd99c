//! `pinwise nfs cat`, `get` and `put`. `pinwise_nfs` copies; this adds signals, progress and the report.

use std::{ffi::OsString, path::Path, process::ExitCode, time::Instant};

use indicatif::ProgressBar;
use pinwise::{Error, ErrorKind, Result};
use pinwise_nfs::Kind;
use rustix::io::Errno;
use serde_json::{Value, json};

use super::{
    describe::text,
    remote::{RemotePath, Server, Url},
};
use crate::{
    copying::{
        Once, check_no_json, check_uninterrupted, destination, exit_status, open_source,
        open_target, progress, run_copy, summary,
    },
    service::Common,
    signals::{Interruption, run_until},
};

/// A file of this size comes in one call, sooner than `pinwise stat` could ask.
const AT_ONCE: u64 = 64 << 10;

/// With `-` for the file this is `cat`.
pub(super) fn get(
    server: &Server,
    url: &OsString,
    common: &Common,
    file: &Path,
) -> Result<ExitCode> {
    if file == "-" {
        check_no_json(common)?;
    }
    let interruption = Interruption::default();
    let outcome = server.with_all(std::slice::from_ref(url), common, |remote, _| {
        let began = Instant::now();
        let reader = remote.client.open(&remote.path);
        let reader = if file == "-" { reader } else { reader.map_err(suggest_recursion) }?;
        let file = destination(file, &remote.path);
        let local = open_target(&file, reader.attributes().mode, common, &interruption)?;
        if reader.attributes().size > AT_ONCE {
            crate::stat::answer();
        }
        let is_stdout = local.is_stdout();
        let bar =
            if is_stdout { ProgressBar::hidden() } else { progress(reader.attributes().size) };
        let in_place = local.is_block_device();
        let copy = reader.save_async(local, move |done| bar.set_position(done));
        let size = run_copy(&interruption, in_place, copy)?;
        if is_stdout { Ok(()) } else { report_one(remote, "got", &file, size, began) }
    });
    exit_status(outcome, &interruption)
}

pub(super) fn put(url: &Url, common: &Common, path: &Path, once: Once) -> Result<ExitCode> {
    let source = open_source(path, once).map_err(suggest_recursion)?;
    let interruption = Interruption::default();
    let outcome = url.with(common, |remote| {
        let began = Instant::now();
        // With a final slash, a link to a directory counts as one.
        let is_directory = match remote.client.stat(remote.path.join("")) {
            Err(error) if error.kind() == ErrorKind::TimedOut => return Err(error),
            found => found.is_ok_and(|found| found.kind == Kind::Directory),
        };
        if is_directory {
            let name = path.file_name().filter(|_| path != "-").ok_or_else(|| {
                Error::invalid_input("the URL is a directory, and the input has no name")
                    .with_help("add one to the URL")
            })?;
            remote.path.push(name);
        }
        if source.size().is_none_or(|size| size > AT_ONCE) {
            crate::stat::answer();
        }
        interruption.watch()?;
        let bar = source.size().map_or_else(endless_progress, progress);
        let watched = interruption.clone();
        let source = source.watch(move |done| {
            bar.set_position(done);
            check_uninterrupted(&watched)
        });
        let size = run_until(&interruption, remote.client.put_from_async(&remote.path, source))?;
        report_one(remote, "put", path, size, began)
    });
    exit_status(outcome, &interruption)
}

fn suggest_recursion(error: Error) -> Error {
    let is_folder = error.raw_os_error() == Some(Errno::ISDIR.raw_os_error());
    if is_folder { error.with_help("copy recursively, with `-r`") } else { error }
}

fn endless_progress() -> ProgressBar {
    let style = indicatif::ProgressStyle::with_template(" {bytes}, {bytes_per_sec}");
    progress(u64::MAX).with_style(style.expect("the template is valid"))
}

fn report_one(
    remote: &RemotePath,
    verb: &str,
    file: &Path,
    bytes: u64,
    began: Instant,
) -> Result<()> {
    report(remote, &format!("{verb} {}", text(&remote.path)), file, bytes, began, json!({}))
}

/// Says `what` was done, or prints `fields`, with what every copy reports.
pub(super) fn report(
    remote: &RemotePath,
    what: &str,
    file: &Path,
    bytes: u64,
    began: Instant,
    mut fields: Value,
) -> Result<()> {
    let (words, common) = summary(file, bytes, bytes, began);
    for (key, value) in common.as_object().into_iter().flatten() {
        fields[key] = value.clone();
    }
    if remote.wants_json() {
        let stats = remote.client.stats()?;
        fields["reconnects"] = json!(stats.reconnects);
        fields["resent_calls"] = json!(stats.resent);
    }
    let RemotePath { version, device, .. } = remote;
    remote.report(format!("{what}: {words}, NFSv{version} on {device}\n"), fields);
    Ok(())
}
