//! `pinwise rpc`: a test server for RPC-over-RDMA, and two clients. This module only dispatches.

mod bench;
mod ping;
pub(crate) mod serve;
mod target;
mod test_program;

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
    /// Measure the rate and latency of calls
    Bench(bench::Args),
    /// Call a server's null procedure
    Ping(ping::Args),
    /// Answer `rpc ping` and `rpc bench`, until Ctrl-C or SIGTERM
    Serve(serve::Args),
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    match &args.command {
        Command::Bench(bench) => bench::run(bench, &args.common),
        Command::Ping(ping) => ping::run(ping, &args.common),
        Command::Serve(serve) => serve::run(serve, &args.common),
    }
}
