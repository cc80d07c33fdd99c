//! `pinwise doctor`: its options and exit status. The checks are in `pinwise_ops::doctor`, and the
//! modules here are those of `--self-test`.

mod child;
mod isolate;
mod redact;
mod report;
mod self_test;

use std::{process::ExitCode, time::Duration};

use pinwise::Result;

use crate::{
    number::{duration, time},
    output::show,
};

#[derive(Debug, clap::Args)]
#[command(
    after_help = "The exit status is 0 if a device other than `soft` is usable, and 1 if not. \
    With --strict, it is also 1 for any failure or warning. With --self-test, it is 0 if a device was tested and none failed."
)]
pub(crate) struct Args {
    /// Check this device alone
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// How long to watch the error counters for a rise
    #[arg(long, value_name = "TIME", value_parser = time, default_value = "1s")]
    watch: Duration,
    /// Fail on any failure or warning, such as a dead port beside a good one
    #[arg(long, conflicts_with = "self_test")]
    strict: bool,
    /// Test each card against itself, and print a report for a bug, in place of the checks
    #[arg(long, conflicts_with = "watch")]
    self_test: bool,
    /// How long one case of the self-test may take
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "10s")]
    #[arg(requires = "self_test")]
    timeout: Duration,
    /// Be a child of the self-test, for this step
    #[arg(long, hide = true, requires_all = ["self_test", "device"])]
    step: Option<String>,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let device = args.device.as_deref().map(str::trim);
    if let (Some(step), Some(device)) = (&args.step, device) {
        child::run(device, step, args.timeout);
    }
    let is_well = if args.self_test {
        let report = self_test::run(device, args.timeout)?;
        show(&report, args.json);
        report.passed
    } else {
        let report = pinwise_ops::doctor::examine(device, args.watch);
        show(&report, args.json);
        if args.strict { report.healthy } else { report.usable }
    };
    Ok(ExitCode::from(u8::from(!is_well)))
}
