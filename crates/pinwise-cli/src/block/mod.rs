//! `pinwise block`: its subcommands, and which module runs each.

mod bench;
mod copy;
mod remote;
mod serve;

use std::process::ExitCode;

use pinwise::Result;

pub(crate) use self::serve::Sizing;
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
    /// Export files or block devices, until Ctrl-C or SIGTERM
    Serve(serve::Args),
    /// Show a remote disk's size and limits
    Info(remote::Args),
    /// Copy a remote disk to a file
    Get(copy::Get),
    /// Copy a file to the start of a remote disk, and flush it
    Put(copy::Put),
    /// Measure a remote disk, or check it under load
    Bench(bench::Args),
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let common = &args.common;
    match &args.command {
        Command::Serve(args) => serve::run(args, common),
        Command::Info(args) => remote::info(args, common),
        Command::Get(args) => return copy::get(args, common),
        Command::Put(args) => return copy::put(args, common),
        Command::Bench(args) => bench::run(args, common),
    }
    .map(|()| ExitCode::SUCCESS)
}
