//! `pinwise plan rds`: the options that describe an RDS node's load.

use std::process::ExitCode;

use pinwise::Result;
use pinwise_rds::{Footprint, NodeConfig};

use super::report::{Common, report};
use crate::number::{bytes, count, integer};

/// A node has one connection for each peer and type of service.
#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// The sockets whose send and receive buffers are full at once
    #[arg(long, value_name = "N", value_parser = integer, default_value = "1")]
    sockets: u64,
    /// The size of their messages
    #[arg(short, long, value_parser = bytes, default_value = "4k")]
    size: usize,
    /// Fragments in flight on a connection [default: 29 on a card and 253 for its first few, 126 on `soft`]
    #[arg(long, value_name = "N", value_parser = count)]
    depth: Option<u32>,
}

pub(super) fn run(args: &Args, common: &Common) -> Result<ExitCode> {
    let mut config = NodeConfig::new();
    if let Some(depth) = args.depth {
        config = config.send_depth(depth);
    }
    let sockets = args.sockets.try_into().unwrap_or(usize::MAX);
    report(|device| Footprint::node(device, config.clone())?.busy(sockets, args.size), common)
}
