//! `pinwise plan`: predicts a workload's memory. It opens the device to learn its limits, and makes
//! queues and buffers only with `--try`.

mod rds;
mod report;
mod rpc;
mod rtrs;
mod transfer;

use std::process::ExitCode;

use pinwise::Result;
use pinwise_ops::plan::Messages;

use self::report::{Common, report};
use crate::number::{count, integer, size};

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
#[command(after_help = "The exit status is 0 if the workload fits, and 1 if not.")]
pub(crate) struct Args {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    messages: MessageArgs,
    #[command(subcommand)]
    profile: Option<Transport>,
}

#[derive(Debug, clap::Subcommand)]
enum Transport {
    /// Predict the memory of an RDS node
    Rds(rds::Args),
    /// Predict the memory of an RPC server, such as the NFS gateway, or of its clients
    Rpc(rpc::Args),
    /// Predict the memory of an RTRS server, such as `block serve`, with -c sessions
    Rtrs(rtrs::Args),
    /// Predict the memory of a transfer engine on one card, with -c peers
    Transfer(transfer::Args),
}

/// The options of plain sends and receives.
#[derive(Debug, clap::Args)]
struct MessageArgs {
    /// Messages in flight on a connection, in each direction
    #[arg(long, value_name = "N", value_parser = count, default_value = "16")]
    depth: u32,
    /// The largest message
    #[arg(short, long, visible_alias = "message-size", value_parser = size, default_value = "4k")]
    size: u64,
    /// Let all connections draw on this many receives [default: each has its own]
    #[arg(long, value_name = "N", value_parser = count)]
    shared_receives: Option<u32>,
    /// The connections that send at once [default: all]
    #[arg(long, value_name = "N", value_parser = integer)]
    busy: Option<u64>,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    match &args.profile {
        Some(Transport::Rds(profile)) => return rds::run(profile, &args.common),
        Some(Transport::Rpc(profile)) => return rpc::run(profile, &args.common),
        Some(Transport::Rtrs(profile)) => return rtrs::run(profile, &args.common),
        Some(Transport::Transfer(profile)) => return transfer::run(profile, &args.common),
        None => {}
    }
    let MessageArgs { depth, size, shared_receives, busy } = args.messages;
    let wide = |number: u64| usize::try_from(number).unwrap_or(usize::MAX);
    let mut messages = Messages::new(depth, wide(size)).busy(busy.map_or(usize::MAX, wide));
    if let Some(count) = shared_receives {
        messages = messages.shared_receives(count);
    }
    report(|_| Ok(messages.clone()), &args.common)
}
