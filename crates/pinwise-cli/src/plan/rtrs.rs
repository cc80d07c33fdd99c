//! `pinwise plan rtrs`: the plan of an RTRS server, beside what Linux's server would pin.

use std::{fmt, process::ExitCode};

use pinwise::{ByteSize, Device, Result};
use pinwise_ops::plan::Plan;
use pinwise_rtrs::{Footprint, RuntimeConfig};
use serde::Serialize;

use super::report::{Common, report_as};
use crate::block::Sizing;

/// What Linux's server pins for a session by default: 512 chunks of 128 KiB.
const LINUX_CHUNKS: u64 = 64 << 20;

/// `--connections` counts sessions here. The sizes are those of `block serve` with the same options.
#[derive(Debug, clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    sizing: Sizing,
    /// The paths of each session
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=128), default_value = "1")]
    paths: u8,
    /// The cards that each session's paths come by
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=128), default_value = "1")]
    cards: u8,
    /// Each client's processors: Linux makes a connection for each, on every path
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..1024), default_value = "2")]
    client_cpus: u16,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    plan: Plan,
    max_sessions: u32,
    queue_depth: u32,
    max_io_size_bytes: usize,
    linux_chunks_bytes: u64,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sessions = self.max_sessions;
        let depth = self.queue_depth;
        let io = ByteSize::from(self.max_io_size_bytes);
        writeln!(f, "The server admits {sessions} sessions, each with {depth} requests of {io}.")?;
        writeln!(f, "Below, a session counts as one connection.\n\n{}", self.plan)?;
        let count = self.plan.connections;
        let linux = ByteSize(self.linux_chunks_bytes);
        writeln!(
            f,
            "Linux's server would pin {linux} of chunks by default ({count} x 64 MiB), beside its queues."
        )
    }
}

pub(super) fn run(args: &Args, common: &Common) -> Result<ExitCode> {
    let config = args.sizing.config(RuntimeConfig::new())?;
    // Each card takes a path at least.
    let paths = args.paths.max(args.cards).into();
    let make = |device: &Device| {
        let profile = Footprint::server(device, config.clone())?;
        Ok(profile.paths(paths, args.client_cpus).cards(args.cards.into()))
    };
    report_as(make, common, |plan, profile| {
        let sizes = profile.sizes();
        Report {
            plan,
            max_sessions: sizes.sessions,
            queue_depth: sizes.queue_depth,
            max_io_size_bytes: sizes.max_io_size,
            linux_chunks_bytes: u64::from(common.connections) * LINUX_CHUNKS,
        }
    })
}
