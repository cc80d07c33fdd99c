//! `pinwise block bench`: load on a remote disk, timed or verified. All of it runs on one thread.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use pinwise::{ByteSize, Error, Frozen, Result};
use pinwise_base::text::printable;
use pinwise_rnbd::{Disk, Mode};
use pinwise_rtrs::PathStatus;
use pinwise_runtime::block;
use serde::Serialize;
use serde_json::json;

use super::remote::{self, RemoteDisk};
use crate::{
    latency::Times,
    number::{count, duration, size},
    service::Common,
    signals::Signals,
};

const MAX_DEPTH: u32 = 4096;
/// Verifying keeps 4 bytes for each.
const MAX_VERIFIED_BLOCKS: u64 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Op {
    /// Read
    Read,
    /// Overwrite the disk
    Write,
    /// Overwrite the disk with numbered versions of each block, and check that reads find the latest
    Verify,
}

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    remote: remote::Args,
    /// What to do. All but `read` destroy the disk's contents
    #[arg(long, value_enum, ignore_case = true, default_value = "read")]
    op: Op,
    /// The bytes of each request
    #[arg(short, long, value_parser = size, default_value = "4k")]
    size: u64,
    /// Requests in flight, at most 4096
    #[arg(long, value_name = "N", value_parser = count, default_value = "16")]
    depth: u32,
    /// How long to run; Ctrl-C ends it early, with a result
    #[arg(short = 'D', long, value_name = "TIME", value_parser = duration, default_value = "5s")]
    duration: Duration,
    /// Use only this much of the disk's start [default: all]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    span: Option<u64>,
    /// Go through the blocks in order, and not at random
    #[arg(long)]
    sequential: bool,
}

/// What all jobs share. A job has one request in flight, and blocks of its own.
struct Run<'a> {
    args: &'a Args,
    disk: &'a Disk,
    blocks: u64,
    /// Tells this run's data from an earlier one's.
    seed: u64,
    deadline: Instant,
    signals: Signals,
    times: RefCell<Times>,
    verified: Cell<u64>,
}

impl Run<'_> {
    fn fill(&self, block: u64, version: u32, bytes: &mut [u8]) {
        fastrand::Rng::with_seed(self.seed ^ (block << 32 | u64::from(version))).fill(bytes);
    }

    async fn contents(&self, block: u64, version: u32) -> Result<Frozen> {
        let mut buffer = self.disk.session().take_async(self.args.size as usize).await?;
        buffer.set_len(self.args.size as usize)?;
        self.fill(block, version, &mut buffer);
        Ok(buffer.freeze())
    }

    async fn verify(&self, block: u64, version: u32) -> Result<()> {
        let at = block * self.args.size;
        let mut expected = vec![0; self.args.size as usize];
        let found = self.disk.read_async(at, expected.len()).await?;
        let mut holds = |version| {
            self.fill(block, version, &mut expected);
            expected == found[..]
        };
        if holds(version) {
            self.verified.update(|verified| verified + 1);
            return Ok(());
        }
        let older = (1..version).rev().take(1000).find(|&older| holds(older));
        let what = older.map_or("other bytes".into(), |older| format!("version {older}"));
        let message =
            format!("the block at {at} holds {what}, and version {version} was acknowledged");
        Err(Error::protocol(message))
    }

    async fn job(&self, job: u64, source: Option<&Frozen>) -> Result<()> {
        let Args { op, size, depth, sequential, .. } = *self.args;
        let own = (self.blocks - job).div_ceil(depth.into());
        // The version that each of its blocks was last acknowledged with. They count from 1, and 0 is unwritten.
        let mut versions = vec![0; if op == Op::Verify { own as usize } else { 0 }];
        let mut random = fastrand::Rng::with_seed(job);
        let block_of = |index| index * u64::from(depth) + job;
        for turn in 0.. {
            let start = Instant::now();
            if turn > 0 && (start >= self.deadline || self.signals.caught().is_some()) {
                break;
            }
            let index = if sequential { turn % own } else { random.u64(..own) };
            let block = block_of(index);
            match (versions.get_mut(index as usize), source) {
                (Some(&mut version @ 1..), _) if random.bool() => {
                    self.verify(block, version).await?
                }
                (Some(version), _) => {
                    *version += 1;
                    self.disk
                        .write_async(block * size, &self.contents(block, *version).await?)
                        .await?;
                }
                (None, Some(source)) => self.disk.write_async(block * size, source).await?,
                (None, None) => {
                    self.disk.read_async(block * size, size as usize).await?;
                }
            }
            self.times.borrow_mut().record(start.elapsed());
        }
        for (index, &version) in (0..).zip(&versions).filter(|(_, version)| **version > 0) {
            self.verify(block_of(index), version).await?;
        }
        Ok(())
    }
}

/// The blocks to use.
fn check(args: &Args, disk: &Disk) -> Result<u64> {
    let size = args.size;
    let depth = args.depth;
    let info = disk.info();
    let most = disk.max_io_size() as u64;
    let span = args.span.unwrap_or(info.size);
    let why = if !(1..=most).contains(&size) || !size.is_multiple_of(info.block_size.into()) {
        format!(
            "the size is {size}, and this disk takes multiples of {} up to {most}",
            info.block_size
        )
    } else if depth > MAX_DEPTH {
        format!("the depth is {depth}, and may be at most {MAX_DEPTH}")
    } else if span > info.size {
        format!("the span is {span} bytes, and the disk has {}", info.size)
    } else if span / size < depth.into() {
        format!("{span} bytes hold fewer than {depth} blocks of {size}: lower the depth")
    } else if args.op == Op::Verify && span / size > MAX_VERIFIED_BLOCKS {
        format!(
            "at most {MAX_VERIFIED_BLOCKS} blocks can be verified, and not {}: set --span",
            span / size
        )
    } else {
        return Ok(span / size);
    };
    Err(Error::invalid_input(why))
}

pub(super) fn run(args: &Args, common: &Common) -> Result<()> {
    let mode = if args.op == Op::Read { Mode::ReadOnly } else { Mode::ReadWrite };
    let opened @ RemoteDisk { disk, device, .. } = &args.remote.open(common, mode)?;
    let blocks = check(args, disk)?;
    let signals = Signals::watch(|| {})?;
    let start = Instant::now();
    let run = Run {
        args,
        disk,
        blocks,
        seed: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
        deadline: start + args.duration,
        signals,
        times: Times::new().into(),
        verified: Cell::new(0),
    };
    let source = (args.op == Op::Write).then(|| block(run.contents(0, 0))).transpose()?;
    block(try_join_all((0..args.depth.into()).map(|job| run.job(job, source.as_ref()))))?;
    let seconds = start.elapsed().as_secs_f64();
    let paths = disk.session().paths()?;
    disk.close()?;
    let times = run.times.borrow();
    let verified = run.verified.get();
    let requests = times.0.len();
    let latency = times.latency();
    let depth = args.depth;
    let rate = requests as f64 / seconds;
    let size = ByteSize(args.size);
    let device = printable(device);
    let bytes = rate * args.size as f64;
    let mut text = format!("{requests} requests in {seconds:.2} s on {device}, depth {depth}\n");
    text += &format!("{rate:.0} requests/s of {size}, {}/s\n{latency}\n", ByteSize(bytes as u64));
    if args.op == Op::Verify {
        text += &format!("{verified} reads verified\n");
    }
    let mut path_fields = Vec::new();
    for PathStatus { address, device, requests, losses, .. } in &paths {
        text += &format!("path {address}: {requests} requests, lost {losses} times\n");
        path_fields.push(
            json!({ "address": address.to_string(), "device": device, "requests": requests, "losses": losses }),
        );
    }
    let mut fields = json!({
        "op": args.op,
        "size_bytes": args.size,
        "depth": depth,
        "seconds": seconds,
        "requests": requests,
        "requests_per_second": rate,
        "bytes_per_second": bytes,
        "verified_reads": verified,
        "paths": path_fields,
    });
    latency.add_to(&mut fields);
    opened.report(common, &text, fields);
    Ok(())
}
