//! The `pinwise` program.

#![forbid(unsafe_code)]

mod bench;
mod devices;
mod number;
mod output;

use std::{ffi::OsString, process::ExitCode};

use clap::{Parser, Subcommand};
use pinwise::Result;

/// RDMA that pins only what it uses.
#[derive(Debug, Parser)]
#[command(name = "pinwise", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Measure bandwidth or latency, against pinwise or stock perftest
    Bench(Box<bench::Args>),
    /// List the RDMA devices, with their ports, GIDs, features and limits
    Devices(devices::Args),
}

fn run() -> Result<()> {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    if words.get(1).is_some_and(|command| command == "bench") {
        bench::spell_out(&mut words[2..])?;
    }
    match Cli::parse_from(words).command {
        Command::Bench(args) => bench::run(&args),
        Command::Devices(args) => devices::run(&args),
    }
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::remark("error", error);
            ExitCode::FAILURE
        }
    }
}
