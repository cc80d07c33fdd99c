//! `pinwise transfer bench`: keeps transfers of shuffled pages in flight for a time.
//!
//! A verified round has new bytes, which are compared once its transfers have ended. One comes before the
//! clock starts, and so also makes the connections, and one comes after it has stopped.

use std::{
    collections::VecDeque,
    fmt,
    net::{SocketAddr, TcpStream},
    process::ExitCode,
    time::{Duration, Instant},
};

use pinwise::{ByteSize, Error, Result, gpu::Gpu};
use pinwise_base::system::explain_unreachable;
use pinwise_base::text::printable;
use pinwise_transfer::{Batch, Config, Engine, Ranges, Ticket, Transfer};
use serde::Serialize;

use super::{
    cache::{Cache, Placement, Shape, random},
    control::{Control, Op, PORT, Request},
};
use crate::{
    address::resolve,
    latency::{Latency, Times},
    number::{bytes, count, duration},
    output::show,
    service::Common,
    signals::Signals,
};

/// How often the server hears that the run goes on.
const HEARTBEAT: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Where `transfer serve` listens, by default on port 18520
    #[arg(value_name = "HOST[:PORT]")]
    server: String,
    /// Whether to write the server's pages, or read them
    #[arg(long, value_enum, ignore_case = true, default_value = "write")]
    op: Op,
    /// The pages in a transfer
    #[arg(long, value_name = "N", value_parser = count, default_value = "256")]
    pages: u32,
    /// The size of a page
    #[arg(short = 's', long, value_name = "SIZE", value_parser = bytes, default_value = "64k")]
    page_size: usize,
    /// The transfers in flight, up to 1024
    #[arg(long, value_name = "N", value_parser = count, default_value = "1")]
    depth: u32,
    /// Verify every transfer, and count the time that takes [default: the first and the last]
    #[arg(long)]
    verify: bool,
    /// How long to run; Ctrl-C ends it early, with a result
    #[arg(short = 'D', long, value_name = "TIME", value_parser = duration, default_value = "30s")]
    duration: Duration,
    /// How long a transfer may take
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "30s")]
    timeout: Duration,
    #[command(flatten)]
    placement: Placement,
}

#[derive(Debug, Serialize)]
struct Path {
    device: String,
    peer: SocketAddr,
    bytes: u64,
}

#[derive(Debug, Serialize)]
struct Report {
    server: SocketAddr,
    op: Op,
    #[serde(flatten)]
    shape: Shape,
    gpu: Option<&'static str>,
    seconds: f64,
    transfers: u64,
    verified_transfers: u64,
    bytes_per_second: f64,
    pages_per_second: f64,
    #[serde(flatten)]
    latency: Latency,
    /// Those that are up at the end.
    paths: Vec<Path>,
    lost_paths: u64,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { server, transfers, verified_transfers, seconds, lost_paths, .. } = self;
        let Shape { pages, page_bytes, depth } = self.shape;
        let (verb, way) = match self.op {
            Op::Write => ("writes", "to"),
            Op::Read => ("reads", "from"),
        };
        let page = ByteSize::from(page_bytes);
        writeln!(f, "{transfers} {verb} of {pages} x {page} {way} {server} in {seconds:.2} s")?;
        writeln!(f, "depth {depth}, verified {verified_transfers}, lost paths {lost_paths}")?;
        if let Some(gpu) = self.gpu {
            writeln!(f, "pages in {gpu}")?;
        }
        for Path { device, peer, bytes } in &self.paths {
            writeln!(f, "{} to {peer}: {}", printable(device), ByteSize::from(*bytes as usize))?;
        }
        let rate = self.bytes_per_second / f64::from(1 << 20);
        writeln!(f, "{rate:.1} MiB/s, {:.0} pages/s\n{}", self.pages_per_second, self.latency)
    }
}

struct Load<'a> {
    args: &'a Args,
    engine: Engine,
    cache: Cache,
    control: Control,
    /// The server's pages and ours, for each transfer in flight.
    lanes: Vec<(Ticket, Ranges)>,
    verified: u64,
}

impl Load<'_> {
    fn submit(&self, lane: usize) -> Result<(Instant, Transfer)> {
        let start = Instant::now();
        let (ticket, pages) = &self.lanes[lane];
        let batch = match self.args.op {
            Op::Write => Batch::write(ticket, &self.cache.region, pages.clone()),
            Op::Read => Batch::read(ticket, &self.cache.region, pages.clone()).silent(),
        };
        Ok((start, self.engine.submit(batch.timeout(self.args.timeout))?))
    }

    /// Starts a transfer in every lane, and follows each with another for as long as it `goes_on`.
    fn transfer(&mut self, times: &mut Times, goes_on: impl Fn(Instant) -> bool) -> Result<()> {
        let mut in_flight = VecDeque::new();
        for lane in 0..self.lanes.len() {
            in_flight.push_back((lane, self.submit(lane)?));
        }
        let mut heard = Instant::now();
        while let Some((lane, (start, transfer))) = in_flight.pop_front() {
            let now = loop {
                let outcome = transfer.wait_timeout(HEARTBEAT).transpose()?;
                let now = Instant::now();
                if now - heard >= HEARTBEAT {
                    self.control.send(&Request::Alive)?;
                    heard = now;
                }
                if outcome.is_some() {
                    break now;
                }
            };
            times.record(now - start);
            if goes_on(now) {
                in_flight.push_back((lane, self.submit(lane)?));
            }
        }
        Ok(())
    }

    fn verified_round(&mut self, times: &mut Times) -> Result<()> {
        let seed = random();
        match self.args.op {
            Op::Write => self.cache.fill(seed)?,
            Op::Read => self.control.ask(&Request::Fill(seed))?,
        }
        self.transfer(times, |_| false)?;
        match self.args.op {
            Op::Write => self.control.ask(&Request::Check(seed))?,
            Op::Read => self.cache.check(seed)?,
        }
        self.verified += self.lanes.len() as u64;
        Ok(())
    }

    /// The times of the transfers, and of them all.
    fn run(&mut self, signals: &Signals) -> Result<(Times, Duration)> {
        self.verified_round(&mut Times::new())?;
        let mut times = Times::new();
        let duration = self.args.duration;
        let start = Instant::now();
        let goes_on = |now: Instant| now - start < duration && signals.caught().is_none();
        if self.args.verify {
            while times.0.is_empty() || goes_on(Instant::now()) {
                self.verified_round(&mut times)?;
            }
        } else {
            self.transfer(&mut times, goes_on)?;
        }
        let elapsed = start.elapsed();
        self.verified_round(&mut Times::new())?;
        Ok((times, elapsed))
    }
}

pub(super) fn run(args: &Args, common: &Common) -> Result<ExitCode> {
    let server = resolve(&args.server, PORT)?;
    let endpoint = common.endpoint()?;
    let gpu = args.placement.open()?;
    // It measures the device that it reports, also where the server is on this host.
    let engine = Engine::start(&endpoint, Config::new().shared_memory(false))?;
    let shape = Shape { pages: args.pages, page_bytes: args.page_size, depth: args.depth };
    let cache = Cache::new(&engine, &endpoint, gpu, shape)?;

    let socket = TcpStream::connect_timeout(&server, args.timeout).map_err(|cause| {
        let error = Error::os(format_args!("cannot connect to {server}"), cause);
        explain_unreachable(error, server, "start `pinwise transfer serve` there")
    })?;
    let mut control = Control::new(socket)?;
    // The server speaks first, to admit or refuse.
    control.answer()?;
    control.send(&Request::Lease { shape, op: args.op })?;
    let mut lanes = Vec::new();
    for pages in cache.transfers() {
        lanes.push((control.answer()?.parse()?, pages));
    }
    crate::stat::answer();
    let signals = Signals::watch(|| {})?;
    let mut load = Load { args, engine, cache, control, lanes, verified: 0 };
    let (times, elapsed) = load.run(&signals)?;

    let stats = load.engine.stats();
    let paths = stats.paths.iter().map(|path| Path {
        device: path.device.clone(),
        peer: path.peer,
        bytes: path.bytes,
    });
    let seconds = elapsed.as_secs_f64();
    let transfers = times.0.len();
    let pages_per_second = transfers as f64 * f64::from(args.pages) / seconds;
    let report = Report {
        server,
        op: args.op,
        shape,
        gpu: gpu.map(Gpu::name),
        seconds,
        transfers,
        verified_transfers: load.verified,
        bytes_per_second: pages_per_second * args.page_size as f64,
        pages_per_second,
        latency: times.latency(),
        paths: paths.collect(),
        lost_paths: stats.lost_paths,
    };
    show(&report, common.json);
    Ok(ExitCode::SUCCESS)
}
