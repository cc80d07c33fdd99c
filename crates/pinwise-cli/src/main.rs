//! The `pinwise` program.
//!
//! Each command is a module with its `Args` and its `run`. `cli` gathers the arguments, and this
//! module dispatches. Commands print only through `output`.

#![forbid(unsafe_code)]

mod address;
mod bench;
mod block;
mod cli;
mod copying;
mod devices;
mod doctor;
mod fabric;
mod latency;
mod log;
mod manual;
mod memory;
mod metrics;
mod nfs;
mod number;
mod output;
mod plan;
mod process;
mod rds;
mod rpc;
mod service;
mod signals;
mod spool;
mod stat;
mod transfer;

use std::{ffi::OsString, process::ExitCode};

use clap::CommandFactory;
use pinwise::{Budget, Error, Result};

use crate::cli::{Cli, Command};

fn run() -> Result<ExitCode> {
    let words: Vec<OsString> = std::env::args_os().collect();
    // Under the name of a perftest or rds-tools program, it takes that program's command line.
    if let Some(status) = bench::perftest::stand_in(&words).or_else(|| rds::stand_in(&words)) {
        return Ok(status);
    }
    let (cli, invocation) = Cli::read(words)?.unwrap_or_else(|usage| usage.exit());
    pinwise_ops::stat::set_subcommand(&invocation.subcommand);
    if invocation.is_server {
        output::detach();
    }
    // The server of `bench --local` has its client's options, but the log and the port are the client's.
    let is_helper = bench::is_local_server();
    if !is_helper {
        log::start(invocation.log);
    }
    use Command::{Completions, Devices, Doctor, Manual, Plan, Stat};
    let has_budget =
        !matches!(cli.command, Completions(_) | Devices(_) | Doctor(_) | Manual(_) | Stat(_));
    if let Some(bytes) = cli.memory {
        if !has_budget {
            let error = Error::invalid_input("this command has no budget to limit");
            return Err(error.with_help("leave out --memory"));
        }
        Budget::process().set_limit(bytes.try_into().unwrap_or(usize::MAX))?;
    }
    if let Some(address) = cli.metrics.as_deref().filter(|_| !is_helper) {
        if !has_budget || matches!(cli.command, Plan(_)) {
            let error = Error::invalid_input("this command has no metrics to serve");
            return Err(error.with_help("leave out --metrics"));
        }
        metrics::start(address)?;
    }
    match cli.command {
        Command::Bench(args) => return bench::run(&args),
        Command::Block(args) => return block::run(&args),
        Command::Completions(args) => manual::completions(&args, Cli::command()),
        Command::Devices(args) => devices::run(&args)?,
        Command::Doctor(args) => return doctor::run(&args),
        Command::Fabric(args) => return fabric::run(&args),
        Command::Manual(args) => manual::pages(&args, Cli::command())?,
        Command::Nfs(args) => return nfs::run(&args),
        Command::Plan(args) => return plan::run(&args),
        Command::Rds(args) => return rds::run(&args),
        Command::Rpc(args) => return rpc::run(&args),
        Command::Stat(args) => stat::run(&args)?,
        Command::Transfer(args) => return transfer::run(&args),
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    let status = run().unwrap_or_else(|error| {
        // The counts of repeats belong before the last word.
        log::finish();
        output::remark("error", log::name_flag(error));
        ExitCode::FAILURE
    });
    output::finish();
    status
}
