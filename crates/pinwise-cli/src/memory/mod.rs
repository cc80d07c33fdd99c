//! `pinwise bench memory`: what the memory manager costs, in time and in bytes.
//!
//! It reports figures and does not judge them. A row that needs a fresh process starts this program
//! again.

mod buffers;
mod child;
mod connections;
mod echo;
mod figure;
mod steady;

use std::process::ExitCode;

use clap::ValueEnum;
use pinwise::{Device, ErrorKind, Result};
use serde_json::json;

use self::{
    child::Role,
    figure::{Figure, Row, Verdict},
};
use crate::{number::size, output::print, process::end_with_parent};

#[derive(Debug, clap::Args)]
#[command(
    after_help = "The exit status is 1 if a row fails to run. A row that is skipped does not count as failed."
)]
pub(crate) struct Args {
    /// The rows to measure [default: all]
    #[arg(value_delimiter = ',', ignore_case = true)]
    rows: Vec<Row>,
    /// The device; `idle` and `crowd` always use `soft` [default: the first; `soft` only if there is no other]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// The large message of `idle`
    #[arg(short, long, value_parser = size, default_value = "256k")]
    size: u64,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
    // Set only by this command, in the child processes that it measures.
    #[arg(long, hide = true)]
    role: Option<Role>,
}

impl Row {
    fn measure(self, device: &Device, size: usize) -> Vec<Figure> {
        let name = device.name();
        let soft = Device::SOFT;
        let parts = match self {
            Self::Take => vec![(name, buffers::take(device))],
            Self::Slots => vec![(name, buffers::slots(device))],
            Self::Steady => vec![(name, steady::measure(device))],
            Self::Burst => vec![(name, buffers::burst(device))],
            Self::Idle => [1000, 10_000].map(|n| (soft, connections::idle(n, size))).into(),
            Self::Crowd => vec![(soft, connections::crowd(10_000))],
        };
        let figures = parts.into_iter().flat_map(|(device, figures)| {
            let figures = figures.unwrap_or_else(|error| {
                use ErrorKind::{OverBudget, SystemLimit, Unsupported};
                let verdict = match error.kind() {
                    OverBudget | SystemLimit | Unsupported => Verdict::Skipped,
                    _ => Verdict::Failed,
                };
                vec![Figure::absent("not measured", verdict, format!("{error:#}"))]
            });
            figures.into_iter().map(move |figure| figure.of(self, device))
        });
        figures.collect()
    }
}

/// The whole life of a child process.
fn run_child(role: Role, device: &Device, size: usize) -> ExitCode {
    let outcome = end_with_parent().and_then(|()| match role {
        Role::Take => buffers::time_takes(device).map(child::answer),
        Role::Steady => steady::work(device),
        Role::Server => echo::serve(device, size),
        Role::Client => echo::run_client(device, size),
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            child::fail(&error);
            ExitCode::FAILURE
        }
    }
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let device = crate::devices::open(args.device.as_deref())?;
    let size = usize::try_from(args.size).unwrap_or(usize::MAX);
    if let Some(role) = args.role {
        return Ok(run_child(role, &device, size));
    }
    crate::stat::answer();
    let mut figures = Vec::new();
    for row in if args.rows.is_empty() { Row::value_variants() } else { &args.rows } {
        for figure in row.measure(&device, size) {
            if !args.json {
                if figures.is_empty() {
                    print(&Figure::titles());
                }
                print(&figure.to_string());
            }
            figures.push(figure);
        }
    }
    if args.json {
        print(&format!("{}\n", json!({ "figures": figures })));
    }
    let failed = figures.iter().any(|figure| figure.verdict == Verdict::Failed);
    Ok(ExitCode::from(u8::from(failed)))
}
