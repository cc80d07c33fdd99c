//! `pinwise nfs cat`, `get` and `put`. `pinwise_nfs` copies; this adds signals, progress and the report.

use std::{path::Path, process::ExitCode, time::Instant};

use indicatif::ProgressBar;
use pinwise::{Error, ErrorKind, Result};
use pinwise_nfs::Kind;
use serde_json::json;

use super::{
    describe::text,
    remote::{RemotePath, Url},
};
use crate::{
    copying::{
        Once, check_no_json, check_uninterrupted, destination, exit_status, open_source,
        open_target, progress, run_copy, summary,
    },
    service::Common,
    signals::Interruption,
};

/// With `-` for the file this is `cat`.
pub(super) fn get(url: &Url, common: &Common, file: &Path) -> Result<ExitCode> {
    if file == "-" {
        check_no_json(common)?;
    }
    let interruption = Interruption::default();
    let outcome = url.with(common, |remote| {
        let began = Instant::now();
        let reader = remote.client.open(&remote.path)?;
        let file = destination(file, &remote.path);
        let local = open_target(&file, reader.attributes().mode, common, &interruption)?;
        crate::stat::answer();
        let is_stdout = local.is_stdout();
        let bar =
            if is_stdout { ProgressBar::hidden() } else { progress(reader.attributes().size) };
        let in_place = local.is_block_device();
        let copy = reader.save_async(local, move |done| bar.set_position(done));
        let size = run_copy(&interruption, in_place, copy)?;
        if is_stdout { Ok(()) } else { report(remote, "got", &file, size, began) }
    });
    exit_status(outcome, &interruption)
}

pub(super) fn put(url: &Url, common: &Common, path: &Path, once: Once) -> Result<ExitCode> {
    let source = open_source(path, once)?;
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
        crate::stat::answer();
        interruption.watch()?;
        let bar = source.size().map_or_else(endless_progress, progress);
        let watched = interruption.clone();
        let source = source.watch(move |done| {
            bar.set_position(done);
            check_uninterrupted(&watched)
        });
        let size = interruption.run(remote.client.put_from_async(&remote.path, source))?;
        report(remote, "put", path, size, began)
    });
    exit_status(outcome, &interruption)
}

fn endless_progress() -> ProgressBar {
    let style = indicatif::ProgressStyle::with_template(" {bytes}, {bytes_per_sec}");
    progress(u64::MAX).with_style(style.expect("the template is valid"))
}

fn report(remote: &RemotePath, verb: &str, file: &Path, bytes: u64, began: Instant) -> Result<()> {
    let (words, mut fields) = summary(file, bytes, began);
    let stats = remote.client.stats()?;
    let RemotePath { path, version, device, .. } = remote;
    let line = format!("{verb} {}: {words}, NFSv{version} on {device}\n", text(path));
    fields["reconnects"] = json!(stats.reconnects);
    fields["resent_calls"] = json!(stats.resent);
    remote.report(line, fields);
    Ok(())
}
