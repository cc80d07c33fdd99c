//! `pinwise stat`, which asks other processes for their ledgers, and the call by which a command
//! lets itself be asked.

use pinwise::{Budget, Result};
use pinwise_ops::stat;
use serde_json::json;

use crate::output::{print, remark, show};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The process [default: one line for each that answers]
    pid: Option<u32>,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
    /// Print Prometheus's text format in place of the table
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
}

/// Lets `pinwise stat` read this process. A command that cannot offer that still does its own work.
pub(crate) fn answer() {
    if let Err(error) = stat::serve(Budget::process()) {
        remark("warning", error);
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let read = |pid| stat::read(pid).inspect_err(|error| remark("warning", error)).ok();
    let stats = match args.pid {
        Some(pid) => vec![stat::read(pid)?],
        None => stat::processes()?.into_iter().filter_map(read).collect(),
    };
    match args.pid {
        _ if args.prometheus => print(&stat::prometheus(&stats)),
        Some(_) => show(&stats[0], args.json),
        None if args.json => print(&format!("{}\n", json!({ "processes": stats }))),
        None => print(&stat::overview(&stats)),
    }
    Ok(())
}
