//! `pinwise transfer`: a benchmark of the transfer engine, and its server. This module only dispatches.

mod bench;
mod cache;
mod control;
mod handshakes;
mod serve;

use std::process::ExitCode;

use pinwise::Result;

use crate::service::Common;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    common: Common,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Measure transfers of shuffled pages, and verify their bytes
    Bench(bench::Args),
    /// Lease pages to `transfer bench`, until Ctrl-C or SIGTERM
    Serve(serve::Args),
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    match &args.command {
        Command::Bench(bench) => bench::run(bench, &args.common),
        Command::Serve(serve) => serve::run(serve, &args.common),
    }
}
