//! `pinwise plan rpc`: the options that describe an RPC server's load, or its clients'.

use std::process::ExitCode;

use pinwise::{Device, Error, Result};
use pinwise_rpc::{ClientConfig, Footprint, RuntimeConfig};

use super::report::{Common, report};
use crate::{
    number::{bytes, integer},
    rpc::serve::Sizes,
};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Plan the clients' end, with --credits calls in flight on each, in place of the server's
    #[arg(long, conflicts_with = "workers")]
    client: bool,
    #[command(flatten)]
    sizes: Sizes,
    /// The connections that have calls in flight at once [default: all]
    #[arg(long, value_name = "N", value_parser = integer)]
    busy: Option<u64>,
    /// The data that one call moves
    #[arg(short, long, value_parser = bytes, default_value = "64k")]
    size: usize,
}

pub(super) fn run(args: &Args, common: &Common) -> Result<ExitCode> {
    let Args { sizes, size, .. } = args;
    let longest = sizes.max_message;
    if *size > longest {
        return Err(Error::invalid_input(format!(
            "--size is {size} bytes, and a call may have {longest}"
        )));
    }
    let footprint = |device: &Device| {
        if !args.client {
            return Footprint::server(device, sizes.config(RuntimeConfig::new()));
        }
        let mut config = ClientConfig::new().depth(sizes.credits).max_message(longest);
        if let Some(bytes) = sizes.inline {
            config = config.inline_size(bytes);
        }
        Footprint::clients(device, config)
    };
    let busy = args.busy.and_then(|busy| busy.try_into().ok()).unwrap_or(usize::MAX);
    report(|device| Ok(footprint(device)?.busy(busy, *size)), common)
}
