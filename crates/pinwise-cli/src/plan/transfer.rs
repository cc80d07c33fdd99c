//! `pinwise plan transfer`: the options that describe a transfer engine's peers.

use std::process::ExitCode;

use pinwise::Result;
use pinwise_transfer::Footprint;

use super::report::{Common, report};

/// An engine has one connection for each peer and card. The memory that it registers is not in its budget.
#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Plan for the end that starts transfers, with -c peers [default: the end that gives leases]
    #[arg(long)]
    initiator: bool,
}

pub(super) fn run(args: &Args, common: &Common) -> Result<ExitCode> {
    let footprint = if args.initiator { Footprint::initiator } else { Footprint::target };
    report(|device| Ok(footprint(device)), common)
}
