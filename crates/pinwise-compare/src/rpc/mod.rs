//! Calls from ordinary tokio tasks or from a thread, by RPC or on one multiplexed TCP socket.
//!
//! ```text
//! rpc serve KIND ADDRESS
//! rpc call  KIND ADDRESS STYLE TASKS SIZE SECONDS    prints calls a second
//! ```
//!
//! KIND is `tcp` or a device, and a server has one thread. SIZE is that of a reply's data. STYLE is
//! `async`, `on-tokio` for an endpoint that runs there, `generous` for calls that allow for the largest
//! reply, or `blocking`, whose tasks are threads. TCP is always `async`.

mod tcp;

use std::{net::SocketAddr, thread};

use pinwise::{Device, Frozen, Pool};
use pinwise_rpc::{
    Call, Client, ClientConfig, Context, Encode, Endpoint, Request, Response, Server, ServerConfig,
    Service,
};
use tokio::{net::TcpListener, task::JoinSet};

use crate::{Result, USAGE, block_on, clock::Clock};

const PROGRAM: u32 = 0x2000_0003;
/// Returns as much bulk data as a word asks for.
const READ: u32 = 1;
const BOUND: usize = 4 << 20;
const MAX_MESSAGE: usize = BOUND + (64 << 10);
const FILLER: u8 = 7;

struct Program(Frozen);

impl Service for Program {
    fn call(&mut self, _: &mut Context<'_>, call: Call) {
        let mut results = call.results();
        if call.header().procedure == READ
            && let Ok(data) = call.args().u32().and_then(|len| self.0.slice(..len as usize))
        {
            results.bulk(data);
        }
        let _ = call.reply(results);
    }
}

fn serve(kind: &str, address: SocketAddr) -> Result {
    let bytes = vec![FILLER; BOUND];
    if kind == "tcp" {
        return block_on(async { Ok(tcp::serve(TcpListener::bind(address).await?, bytes).await?) });
    }
    let device = Device::open(kind)?;
    let mut data = Pool::new(device.domain())?.take(BOUND)?;
    data.copy_from(&bytes)?;
    let config = ServerConfig::new().max_message(MAX_MESSAGE);
    let _server = Server::start(&device, address, config, Program(data.freeze()))?;
    loop {
        thread::park();
    }
}

fn check(data: &[u8], len: usize) {
    assert!(data.len() == len && data.last().is_none_or(|&byte| byte == FILLER));
}

#[derive(Clone)]
struct Reads {
    client: Client,
    len: usize,
    bound: usize,
}

impl Reads {
    fn request(&self) -> Request {
        if self.len == 0 {
            return self.client.request(PROGRAM, 1, 0);
        }
        let mut request = self.client.request(PROGRAM, 1, READ);
        request.expect_bulk(self.bound).args().u32(self.len as u32);
        request
    }

    fn check(&self, reply: pinwise::Result<Response>) {
        let reply = reply.expect("the server answers");
        if self.len > 0 {
            check(reply.results().bulk(self.len).expect("the reply has data"), self.len);
        }
    }

    fn in_thread(&self, mut clock: Clock) -> f64 {
        while clock.tick() {
            self.check(self.client.call(self.request()));
        }
        clock.rate()
    }

    async fn in_task(self, mut clock: Clock) -> f64 {
        while clock.tick() {
            self.check(self.client.call_async(self.request()).await);
        }
        clock.rate()
    }
}

async fn over_tcp(client: tcp::Client, len: usize, mut clock: Clock) -> f64 {
    while clock.tick() {
        check(&client.call(len).await, len);
    }
    clock.rate()
}

/// Each caller's calls a second.
#[tokio::main]
async fn call(
    kind: &str,
    address: SocketAddr,
    style: &str,
    tasks: usize,
    len: usize,
    seconds: &str,
) -> Result<Vec<f64>> {
    let mut running = JoinSet::new();
    if kind == "tcp" {
        let client = tcp::Client::connect(address).await?;
        let clock = Clock::start(seconds)?;
        running.extend((0..tasks).map(|_| over_tcp(client.clone(), len, clock)));
        return Ok(running.join_all().await);
    }
    let mut endpoint = Endpoint::from(&Device::open(kind)?);
    if style == "on-tokio" {
        endpoint = endpoint.on_tokio();
    }
    let config = ClientConfig::new().max_message(MAX_MESSAGE);
    let client = Client::connect_async(endpoint, address, config).await?;
    let reads = Reads { client, len, bound: if style == "generous" { BOUND } else { len } };
    let clock = Clock::start(seconds)?;
    for _ in 0..tasks {
        let reads = reads.clone();
        if style == "blocking" {
            running.spawn_blocking(move || reads.in_thread(clock));
        } else {
            running.spawn(reads.in_task(clock));
        }
    }
    Ok(running.join_all().await)
}

pub(crate) fn run(words: &[&str]) -> Result {
    match *words {
        ["serve", kind, address] => serve(kind, address.parse()?),
        ["call", kind, address, style, tasks, len, seconds] => {
            let rates = call(kind, address.parse()?, style, tasks.parse()?, len.parse()?, seconds)?;
            println!("{}", rates.iter().sum::<f64>());
            Ok(())
        }
        _ => Err(USAGE.into()),
    }
}
