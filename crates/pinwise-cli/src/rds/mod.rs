//! `pinwise rds`, and this program under the names of rds-tools.

mod echo;
mod info;
mod ping;
mod stress;

use std::{
    ffi::OsString,
    net::{IpAddr, SocketAddr},
    path::Path,
    process::ExitCode,
};

use clap::Parser;
use pinwise::{Budget, Device, Error, Result};
use pinwise_rds::{Node, NodeConfig};

use crate::{
    address,
    number::{self, time},
    output::remark,
};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    tool: Tool,
}

#[derive(Debug, clap::Subcommand)]
enum Tool {
    /// Ping hosts, through the process that owns the source address if there is one
    Ping(ping::Args),
    /// Show the sockets, connections, queues and counters of running processes
    Info(info::Args),
    /// Load the connection between two pinwise ends with requests and acknowledgements
    Stress(stress::Args),
    /// Send every message back to where it came from, until Ctrl-C or SIGTERM
    Echo(echo::Args),
    /// End running processes' connections, which are then made again with no message lost
    Reset(info::ResetArgs),
}

// One of the tools, with the program's own options.
#[derive(Debug, Parser)]
#[command(about = concat!("pinwise ", env!("CARGO_PKG_VERSION"), ", in place of a program of rds-tools"))]
struct Alone<T: clap::Args> {
    #[command(flatten)]
    args: T,
    /// The most memory to map, pin and give to queues [default: half of the machine's or the cgroup's]
    #[arg(long, value_name = "SIZE", value_parser = number::size)]
    memory: Option<u64>,
}

fn alone<T: clap::Args>(words: &[OsString], run: fn(&T) -> Result<ExitCode>) -> Result<ExitCode> {
    // rds-tools end with 1 after bad usage.
    let Alone { args, memory } = match Alone::try_parse_from(words) {
        Ok(parsed) => parsed,
        Err(error) => {
            return Ok(ExitCode::from(u8::from(error.print().is_err() || error.use_stderr())));
        }
    };
    if let Some(bytes) = memory {
        Budget::process().set_limit(bytes.try_into().unwrap_or(usize::MAX))?;
    }
    run(&args)
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    match &args.tool {
        Tool::Ping(args) => ping::run(args),
        Tool::Info(args) => info::run(args),
        Tool::Stress(args) => stress::run(args),
        Tool::Echo(args) => echo::run(args),
        Tool::Reset(args) => info::reset(args),
    }
}

/// Runs the tool that the program's name stands for, if it is one of rds-tools'.
pub(crate) fn stand_in(words: &[OsString]) -> Option<ExitCode> {
    let status = match Path::new(words.first()?).file_name()?.to_str()? {
        "rds-ping" => alone(words, ping::run),
        "rds-info" => alone(words, info::run),
        "rds-stress" => alone(words, stress::run),
        _ => return None,
    };
    Some(status.unwrap_or_else(|error| {
        remark("error", error);
        ExitCode::FAILURE
    }))
}

/// A node whose memory `pinwise stat` shows as its own.
fn node(device: &Device, config: NodeConfig) -> Result<Node> {
    Node::start(&device.charged_to(&Budget::process().owner("rds")), config)
}

/// A host with no port. A link-local address keeps its interface.
fn host(text: &str) -> Result<SocketAddr> {
    let mut address = address::resolve(text, 0)?;
    if address.port() != 0 {
        return Err(Error::invalid_input(format!("{text:?} has a port, and must be a host alone")));
    }
    address.set_ip(IpAddr::to_canonical(&address.ip()));
    Ok(address)
}

fn tos(text: &str) -> Result<u8, String> {
    number::integer(text)?.try_into().map_err(|_| "a type of service is at most 255".into())
}
