//! `pinwise block get` and `put`. `pinwise_rnbd` copies; this adds signals, progress and the report.

use std::{
    cell::Cell,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Instant,
};

use indicatif::ProgressBar;
use pinwise::Result;
use pinwise_base::text::printable;
use pinwise_rnbd::{Disk, Mode, Progress, Readings};

use super::remote::{self, RemoteDisk};
use crate::{
    copying::{
        Once, check_uninterrupted, destination, exit_status, open_source, open_target, progress,
        run_copy, summary,
    },
    output::remark,
    service::Common,
    signals::Interruption,
};

#[derive(Debug, clap::Args)]
pub(super) struct Get {
    #[command(flatten)]
    remote: remote::Args,
    /// The local file, a directory for it, or `-` for standard output. A file is replaced only once the copy is whole, and runs of zeros become holes
    file: PathBuf,
    #[command(flatten)]
    once: Once,
}

#[derive(Debug, clap::Args)]
pub(super) struct Put {
    /// A file or block device, no larger than the disk
    file: PathBuf,
    #[command(flatten)]
    remote: remote::Args,
    /// Write even if one other client has the disk open for writing
    #[arg(long)]
    migration: bool,
    #[command(flatten)]
    once: Once,
}

/// The line and the fields that a copy ends with.
fn copied(
    opened: &RemoteDisk,
    verb: &str,
    file: &Path,
    bytes: u64,
    moved: u64,
    began: Instant,
) -> (String, serde_json::Value) {
    let (words, mut fields) = summary(file, bytes, moved, began);
    fields["moved_bytes"] = moved.into();
    let name = printable(&opened.name);
    let device = printable(&opened.device);
    (format!("{verb} {name}: {words}, on {device}\n"), fields)
}

fn show(bar: &ProgressBar, moved: &Cell<u64>, progress: Progress) {
    match progress {
        Progress::Moved(bytes) => moved.set(bytes),
        Progress::Copied(done) | Progress::Compared(done) => {
            // The second reading, or a new start.
            if done < bar.position() {
                bar.reset();
            }
            bar.set_position(done);
        }
        Progress::Restarted => bar.suspend(|| {
            remark("warning", "the server lost the session before the flush: copying again");
        }),
        _ => {}
    }
}

pub(super) fn get(args: &Get, common: &Common) -> Result<ExitCode> {
    let opened @ RemoteDisk { disk, name, .. } = &args.remote.open(common, Mode::ReadOnly)?;
    let path = &destination(&args.file, name.as_ref());
    let interruption = Interruption::default();
    let local = open_target(path, Disk::IMAGE_MODE, common, &interruption)?;
    let is_stdout = local.is_stdout();
    let readings = if args.once.read_once { Readings::One } else { Readings::Two };
    let began = Instant::now();
    let bar = progress(disk.info().size);
    let in_place = local.is_block_device();
    let moved = &Cell::new(0);
    let copy = disk.get_into_async(local, readings, move |progress| show(&bar, moved, progress));
    let outcome = run_copy(&interruption, in_place, copy);
    if let Ok(size) = outcome {
        let (line, fields) = copied(opened, "got", path, size, moved.get(), began);
        if is_stdout {
            remark("note", line.trim_end());
        } else {
            opened.report(common, &line, fields);
        }
    }
    exit_status(outcome.map(drop), &interruption)
}

pub(super) fn put(args: &Put, common: &Common) -> Result<ExitCode> {
    let source = open_source(&args.file, args.once)?;
    let mode = if args.migration { Mode::Migration } else { Mode::ReadWrite };
    let opened @ RemoteDisk { disk, .. } = &args.remote.open(common, mode)?;
    let interruption = Interruption::default();
    interruption.watch()?;
    let watched = interruption.clone();
    let source = source.watch(move |_| check_uninterrupted(&watched));
    let began = Instant::now();
    let bar = progress(source.size().unwrap_or(0));
    let moved = &Cell::new(0);
    let copy = async {
        let size = disk.put_from_async(source, move |progress| show(&bar, moved, progress)).await?;
        disk.close_async().await?;
        Ok(size)
    };
    let outcome = run_copy(&interruption, true, copy);
    if let Ok(size) = outcome {
        let (line, fields) = copied(opened, "put", &args.file, size, moved.get(), began);
        opened.report(common, &line, fields);
    }
    exit_status(outcome.map(drop), &interruption)
}
