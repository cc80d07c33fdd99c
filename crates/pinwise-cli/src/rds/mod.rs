//! `pinwise rds`, and this program under the names of rds-tools.

mod common;
mod echo;
mod info;
mod ping;
mod stress;

use std::{ffi::OsString, path::Path, process::ExitCode};

use clap::Parser;
use pinwise::{Budget, Result};

use crate::{log, number, output::remark};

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
struct Standalone<T: clap::Args> {
    #[command(flatten)]
    args: T,
    /// The most memory to map, pin and give to queues [default: half of the machine's or the cgroup's]
    #[arg(long, value_name = "SIZE", value_parser = number::size)]
    memory: Option<u64>,
}

fn run_standalone<T: clap::Args>(
    words: &[OsString],
    run: fn(&T) -> Result<ExitCode>,
) -> Result<ExitCode> {
    // rds-tools end with 1 after bad usage.
    let Standalone { args, memory } = match Standalone::try_parse_from(words) {
        Ok(parsed) => parsed,
        Err(error) => {
            return Ok(ExitCode::from(u8::from(error.print().is_err() || error.use_stderr())));
        }
    };
    log::start(log::Settings { flags: vec!["memory".into()], ..Default::default() });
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
        "rds-ping" => run_standalone(words, ping::run),
        "rds-info" => run_standalone(words, info::run),
        "rds-stress" => run_standalone(words, stress::run),
        _ => return None,
    };
    Some(status.unwrap_or_else(|error| {
        remark("error", log::name_flag(error));
        ExitCode::FAILURE
    }))
}
