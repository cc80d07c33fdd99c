//! Calls from ordinary tokio tasks on `soft`, with default settings, beside one multiplexed TCP socket.
//!
//!     cargo run --release -p pinwise-rpc --example tokio_compare [ROUNDS [SECONDS [WORD]]]
//!
//! The servers are in a second process, each on one thread. The two sides of a ratio take turns, and the
//! figures are medians. With `WORD`, only the rows whose names have it are run.

mod tcp;

use std::{
    env,
    error::Error,
    io::{self, BufRead, BufReader, Read},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use pinwise::{Device, Frozen, Pool};
use pinwise_rpc::{
    Call, Client, ClientConfig, Context, Encode, Endpoint, Server, ServerConfig, Service,
};
use tokio::{net::TcpListener, task::JoinSet};

type Outcome = Result<(), Box<dyn Error>>;

const PROGRAM: u32 = 0x2000_0003;
/// Returns as much bulk data as a word asks for.
const READ: u32 = 1;
/// Takes a second.
const SLEEP: u32 = 2;

const TASKS: usize = 64;
const REPLY: usize = 4 << 10;
const BOUND: usize = 4 << 20;
const MAX_MESSAGE: usize = BOUND + (64 << 10);
const FILLER: u8 = 7;

struct Program(Frozen);

impl Service for Program {
    fn call(&mut self, _: &mut Context<'_>, call: Call) {
        let mut results = call.results();
        if call.header().procedure == SLEEP {
            thread::spawn(move || {
                thread::sleep(Duration::from_secs(1));
                call.reply(results)
            });
            return;
        }
        if call.header().procedure == READ
            && let Ok(data) = call.args().u32().and_then(|len| self.0.slice(..len as usize))
        {
            results.bulk(data);
        }
        let _ = call.reply(results);
    }
}

/// Prints the two servers' addresses, and serves until its input ends.
#[tokio::main(flavor = "current_thread")]
async fn serve() -> Outcome {
    let device = Device::open("soft")?;
    let mut data = Pool::new(device.domain())?.take_zeroed(REPLY)?;
    data.fill(FILLER);
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("{}", listener.local_addr()?);
    tokio::spawn(tcp::serve(listener, data.to_vec()));
    let config = ServerConfig::new().max_message(MAX_MESSAGE);
    let server = Server::start(&device, "127.0.0.1:0", config, Program(data.freeze()))?;
    println!("{}", server.local_addr());
    tokio::task::spawn_blocking(|| io::stdin().read(&mut [0])).await??;
    Ok(())
}

/// One side of a ratio.
#[derive(Clone)]
enum Caller {
    Rpc { client: Client, bound: usize },
    Tcp(tcp::Client),
}

impl Caller {
    async fn call(&self, len: usize) {
        let check =
            |data: &[u8]| assert!(data.len() == len && data.ends_with(&[FILLER][..len.min(1)]));
        match self {
            Self::Rpc { client, .. } if len == 0 => {
                client.call_async(client.request(PROGRAM, 1, 0)).await.unwrap();
            }
            Self::Rpc { client, bound } => {
                let mut request = client.request(PROGRAM, 1, READ);
                request.expect_bulk(*bound).args().u32(len as u32);
                check(client.call_async(request).await.unwrap().results().bulk(len).unwrap());
            }
            Self::Tcp(client) => check(&client.call(len).await),
        }
    }

    /// Calls a second, from `tasks` tasks that each make one call at a time.
    async fn rate(&self, tasks: usize, len: usize, time: Duration) -> f64 {
        let start = Instant::now();
        let mut running = JoinSet::new();
        for _ in 0..tasks {
            let caller = self.clone();
            running.spawn(async move {
                let mut calls = 0_u32;
                while !calls.is_multiple_of(16) || start.elapsed() < time {
                    caller.call(len).await;
                    calls += 1;
                }
                f64::from(calls)
            });
        }
        running.join_all().await.iter().sum::<f64>() / start.elapsed().as_secs_f64()
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[tokio::main]
async fn measure(rounds: usize, time: Duration, word: &str) -> Outcome {
    let mut command = Command::new(env::current_exe()?);
    let mut servers = command.arg("serve").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(servers.stdout.take().ok_or("no pipe")?).lines();
    let mut address = || lines.next().ok_or("the servers did not start");
    let tcp_server = address()??.parse()?;
    let plain = Caller::Tcp(tcp::Client::connect(tcp_server, false).await?);
    let tcp = Caller::Tcp(tcp::Client::connect(tcp_server, true).await?);
    let server = address()??.parse()?;

    let device = Device::open("soft")?;
    let config = ClientConfig::new().max_message(MAX_MESSAGE);
    let on_tokio = Endpoint::from(&device).on_tokio();
    let client = Client::connect_async(on_tokio, server, config.clone()).await?;
    let in_task = Caller::Rpc { client, bound: REPLY };
    let client = Client::connect_async(&device, server, config).await?;
    let exact = Caller::Rpc { client: client.clone(), bound: REPLY };
    let generous = Caller::Rpc { client: client.clone(), bound: BOUND };
    for (name, tasks, len, ours, theirs) in [
        ("null calls from 64 tasks, over batched TCP", TASKS, 0, &exact, &tcp),
        ("4 KiB replies to 64 tasks, over batched TCP", TASKS, REPLY, &exact, &tcp),
        ("null calls from 1 task, over batched TCP", 1, 0, &exact, &tcp),
        ("null calls from 64 tasks, over plain TCP", TASKS, 0, &exact, &plain),
        ("4 KiB replies to 64 tasks, over plain TCP", TASKS, REPLY, &exact, &plain),
        ("on_tokio: null calls from 64 tasks, over batched TCP", TASKS, 0, &in_task, &tcp),
        ("on_tokio: 4 KiB replies to 64 tasks, over batched TCP", TASKS, REPLY, &in_task, &tcp),
        ("on_tokio: null calls from 1 task, over batched TCP", 1, 0, &in_task, &tcp),
        ("a 4 MiB bound in 1 task, over an exact one", 1, REPLY, &generous, &exact),
        ("a 4 MiB bound in 64 tasks, over an exact one", TASKS, REPLY, &generous, &exact),
    ] {
        if !name.contains(word) {
            continue;
        }
        ours.rate(tasks, len, time / 4).await;
        let mut pairs = Vec::new();
        for _ in 0..rounds {
            pairs.push((ours.rate(tasks, len, time).await, theirs.rate(tasks, len, time).await));
        }
        let ratio = median(pairs.iter().map(|(ours, theirs)| ours / theirs).collect());
        let (ours, theirs) = pairs.into_iter().unzip();
        println!("{name}: {:.0} and {:.0} calls/s, {ratio:.2}x", median(ours), median(theirs));
    }

    let name = "null calls from 1 blocking thread";
    if name.contains(word) {
        let rate = |_| {
            let start = Instant::now();
            let mut calls = 0.0;
            while start.elapsed() < time {
                client.call(client.request(PROGRAM, 1, 0)).unwrap();
                calls += 1.0;
            }
            calls / start.elapsed().as_secs_f64()
        };
        println!("{name}: {:.0} calls/s", median((0..rounds).map(rate).collect()));
    }

    let name = "32 calls of 1 s on a new client";
    if name.contains(word) {
        let client = Client::connect_async(&device, server, ClientConfig::new()).await?;
        let start = Instant::now();
        let mut calls = JoinSet::new();
        for _ in 0..32 {
            let client = client.clone();
            calls.spawn(async move { client.call_async(client.request(PROGRAM, 1, SLEEP)).await });
        }
        for outcome in calls.join_all().await {
            outcome?;
        }
        println!("{name}: {:.2?}", start.elapsed());
    }
    // This closes its input first.
    servers.wait()?;
    Ok(())
}

fn main() -> Outcome {
    let argument = |index| env::args().nth(index);
    if argument(1).as_deref() == Some("serve") {
        return serve();
    }
    let rounds = argument(1).map_or(Ok(5), |text| text.parse::<usize>())?.max(1);
    let seconds = argument(2).map_or(Ok(0.5), |text| text.parse())?;
    measure(rounds, Duration::try_from_secs_f64(seconds)?, &argument(3).unwrap_or_default())
}
