//! `pinwise doctor`: its options and exit status. The checks are in `pinwise_ops::doctor`.

use std::{process::ExitCode, time::Duration};

use crate::{number::time, output::show};

#[derive(Debug, clap::Args)]
#[command(
    after_help = "The exit status is 0 if a device other than `soft` is usable, and 1 if not."
)]
pub(crate) struct Args {
    /// Check this device alone
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// How long to watch the error counters for a rise
    #[arg(long, value_name = "TIME", value_parser = time, default_value = "1s")]
    watch: Duration,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> ExitCode {
    let device = args.device.as_deref().map(str::trim);
    let report = pinwise_ops::doctor::examine(device, args.watch);
    show(&report, args.json);
    ExitCode::from(u8::from(!report.usable))
}
