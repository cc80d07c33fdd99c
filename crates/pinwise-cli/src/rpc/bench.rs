//! `pinwise rpc bench`: keeps calls in flight for a time, and checks every reply. Each connection's
//! load is a task that its client spawns.

use std::{
    collections::VecDeque,
    fmt,
    net::SocketAddr,
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise::{ByteSize, Error, Frozen, Result};
use pinwise_rpc::{Client, ClientConfig, Encode, Request, Response};
use serde::Serialize;

use super::{
    target::{Connected, Target},
    test_program::{self, Procedure},
};
use crate::{
    latency::{Latency, Times},
    number::{bytes, count, duration},
    output::show,
    service::Common,
    signals::Signals,
};

const LARGEST: usize = 1 << 20;

#[derive(Clone, Debug, clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    target: Target,
    /// What to call; all but `null` need `rpc serve` [default: null, or echo with --size]
    #[arg(long, value_enum, ignore_case = true)]
    procedure: Option<Procedure>,
    /// The data in a call, up to 1 MiB [default: 64k]
    #[arg(short, long, value_parser = bytes)]
    size: Option<usize>,
    /// The calls in flight on each connection, if the server grants that many credits
    #[arg(long, value_name = "N", value_parser = count, default_value = "64")]
    depth: u32,
    /// How long to run; Ctrl-C ends it early, with a result
    #[arg(short = 'D', long, value_name = "TIME", value_parser = duration, default_value = "30s")]
    duration: Duration,
}

#[derive(Debug, Serialize)]
struct Report {
    device: String,
    server: SocketAddr,
    procedure: Procedure,
    size_bytes: usize,
    connections: usize,
    depth: u32,
    /// The fewest that a connection had at the end.
    credits: u32,
    reconnects: u64,
    seconds: f64,
    calls: u64,
    calls_per_second: f64,
    /// In each direction that data goes.
    bytes_per_second: f64,
    #[serde(flatten)]
    latency: Latency,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            device, server, calls, seconds, connections, depth, credits, reconnects, ..
        } = self;
        writeln!(f, "{calls} calls to {server} in {seconds:.2} s on {device}")?;
        writeln!(
            f,
            "connections {connections}, depth {depth}, credits {credits}, reconnects {reconnects}"
        )?;
        write!(f, "{:.0} calls/s", self.calls_per_second)?;
        if self.size_bytes > 0 {
            let rate = self.bytes_per_second / f64::from(1 << 20);
            write!(f, " of {}, {rate:.1} MiB/s", ByteSize::from(self.size_bytes))?;
        }
        writeln!(f, "\n{}", self.latency)
    }
}

struct Load {
    args: Args,
    signals: Signals,
    procedure: Procedure,
    data: Frozen,
}

impl Load {
    fn request(&self, client: &Client) -> Request {
        let mut request = self.args.target.request(client, self.procedure as u32);
        let len = self.data.len();
        match self.procedure {
            Procedure::Null => {}
            Procedure::Read => {
                request.expect(4).expect_bulk(len).args().u32(len as u32);
            }
            Procedure::Write => {
                request.args().bulk(self.data.clone());
            }
            Procedure::Echo => {
                request.expect(4).expect_bulk(len).args().bulk(self.data.clone());
            }
        }
        request
    }

    fn check(&self, response: &Response) -> Result<()> {
        let right = match self.procedure {
            Procedure::Null => true,
            Procedure::Write => response.results().u32()? as usize == self.data.len(),
            Procedure::Read | Procedure::Echo => {
                response.results().bulk(LARGEST)? == &self.data[..]
            }
        };
        if right { Ok(()) } else { Err(Error::protocol("a reply has the wrong data")) }
    }

    /// Keeps one connection's calls in flight until `end`.
    async fn drive(self: Arc<Self>, client: Client, end: Instant) -> Result<Times> {
        let mut times = Times::new();
        let mut in_flight = VecDeque::new();
        for _ in 0..self.args.depth {
            in_flight
                .push_back((Instant::now(), client.submit_async(self.request(&client)).await?));
        }
        while let Some((sent, pending)) = in_flight.pop_front() {
            self.check(&pending.await?)?;
            let now = Instant::now();
            times.record(now - sent);
            if now < end && self.signals.caught().is_none() {
                in_flight.push_back((now, client.submit_async(self.request(&client)).await?));
            }
        }
        Ok(times)
    }

    fn run(self: Arc<Self>, clients: &[Client]) -> Result<Times> {
        let end = Instant::now() + self.args.duration;
        let mut tasks = Vec::new();
        let mut times = Times::new();
        for client in clients {
            tasks.push(client.spawn(self.clone().drive(client.clone(), end))?);
        }
        for task in tasks {
            times.0 += task.wait()?.0;
        }
        Ok(times)
    }
}

pub(super) fn run(args: &Args, common: &Common) -> Result<ExitCode> {
    let invalid = |message: String| Err(Error::invalid_input(message));
    let (procedure, size) = match (args.procedure, args.size) {
        (None | Some(Procedure::Null), None) => (Procedure::Null, 0),
        (Some(Procedure::Null), Some(_)) => return invalid("a null call has no --size".into()),
        (_, Some(size)) if size > LARGEST => {
            return invalid(format!("--size is {size} bytes, and may be {LARGEST} at most"));
        }
        // Another program's procedures with these numbers could do anything.
        _ if args.target.program != test_program::NUMBER => {
            return invalid("only null calls can be made to another program than `pinwise`".into());
        }
        (procedure, size) => (procedure.unwrap_or(Procedure::Echo), size.unwrap_or(64 << 10)),
    };
    let endpoint = common.endpoint()?;
    let Connected { server, device, clients } =
        args.target.connect(&endpoint, ClientConfig::new().depth(args.depth))?;
    crate::stat::answer();
    let signals = Signals::watch(|| {})?;
    let data = test_program::data(&clients[0].pool(), size)?;
    let load = Arc::new(Load { args: args.clone(), signals, procedure, data });
    let start = Instant::now();
    let times = load.run(&clients).map_err(|error| args.target.explain(error))?;
    let seconds = start.elapsed().as_secs_f64();

    let calls = times.0.len();
    let stats = clients.iter().map(Client::stats).collect::<Result<Vec<_>>>()?;
    let report = Report {
        device,
        server,
        procedure,
        size_bytes: size,
        connections: clients.len(),
        depth: args.depth,
        credits: stats.iter().map(|stats| stats.credits).min().unwrap_or(0),
        reconnects: stats.iter().map(|stats| stats.reconnects).sum(),
        seconds,
        calls,
        calls_per_second: calls as f64 / seconds,
        bytes_per_second: calls as f64 * size as f64 / seconds,
        latency: times.latency(),
    };
    show(&report, common.json);
    Ok(ExitCode::SUCCESS)
}
