//! A cache of a 256 MiB disk serves 1,000 clients within a budget of 64 MiB, under tokio.
//!
//! A client sends a block's number, and the server sends the block straight from its cache.

use std::{
    collections::{HashMap, VecDeque},
    fs,
    hash::{BuildHasher, RandomState},
    net::SocketAddr,
    sync::LazyLock,
};

use pinwise::{
    Budget, ByteSize, Completion, Connection, ConnectionConfig, Device, Error, ErrorKind, Event,
    Frozen, Incoming, Operation, Pool, Request, Result, Worker,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const BUDGET: usize = 64 << 20;
const CACHE: usize = 56 << 20;
const BLOCK: usize = 16 << 10;
const BLOCKS: u64 = 16 << 10;
const CLIENTS: usize = 1000;
const READS: usize = 12;

fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// Stands in for a disk, with different bytes in every block.
fn disk(block: u64) -> Option<&'static [u8]> {
    static NOISE: LazyLock<Vec<u8>> =
        LazyLock::new(|| (1..BLOCKS + BLOCK as u64).map(|_| random() as u8).collect());
    NOISE.get(usize::try_from(block).ok()?..)?.get(..BLOCK)
}

/// Queues for one request at a time, and for a send whose completion is still on its way.
fn config() -> ConnectionConfig {
    ConnectionConfig::new().send_depth(2).receive_depth(1)
}

struct Cache {
    pool: Pool,
    blocks: HashMap<u64, Frozen>,
    oldest_first: VecDeque<u64>,
    misses: usize,
}

impl Cache {
    fn get(&mut self, block: u64) -> Result<&Frozen> {
        if !self.blocks.contains_key(&block) {
            let bytes = disk(block).ok_or_else(|| Error::protocol("no such block"))?;
            let mut buffer = loop {
                match self.pool.take(BLOCK) {
                    // Evicting is safe at any time: a block that is being sent lives until it has gone.
                    Err(error) if error.kind() == ErrorKind::OverBudget => {
                        self.blocks.remove(&self.oldest_first.pop_front().ok_or(error)?);
                    }
                    taken => break taken?,
                }
            };
            buffer.copy_from(bytes)?;
            self.blocks.insert(block, buffer.freeze());
            self.oldest_first.push_back(block);
            self.misses += 1;
        }
        Ok(&self.blocks[&block])
    }
}

fn accept(worker: &mut Worker, requests: &Pool, incoming: Incoming) -> Result<Connection> {
    let connection = worker.create(&config())?;
    worker.receive(&connection, requests.take(8)?, 0)?;
    worker.accept(incoming, &connection, &[])?;
    Ok(connection)
}

fn answer(worker: &mut Worker, cache: &mut Cache, received: Completion) -> Result<()> {
    let client = received.connection();
    let request = received.into_buffer()?;
    let number = request[..].try_into().map_err(|_| Error::protocol("no number"))?;
    worker.receive(client, request, 0)?;
    Ok(worker.post(client, Request::send(cache.get(u64::from_be_bytes(number))?))?)
}

/// Runs until the device fails. A client's failure ends that client alone.
async fn serve(mut worker: Worker, cache: &mut Cache) -> Result<()> {
    let requests = Pool::new(worker.device().domain())?;
    let mut clients = HashMap::new();
    loop {
        match worker.wait_tokio().await? {
            Event::Incoming(incoming) => match accept(&mut worker, &requests, incoming) {
                Ok(connection) => {
                    clients.insert(connection.id(), connection);
                }
                Err(error) => eprintln!("turned a client away: {error:#}"),
            },
            Event::Completed(done) if done.operation() == Operation::Receive => {
                let client = done.connection();
                if answer(&mut worker, cache, done).is_err() {
                    clients.remove(&client);
                }
            }
            Event::Closed(client, _) => {
                clients.remove(&client);
            }
            _ => {}
        }
    }
}

/// Every client reads random blocks, one after another, and checks each byte.
async fn read(device: &Device, server: SocketAddr) -> Result<()> {
    let mut worker = Worker::new(device)?;
    let pool = Pool::new(device.domain())?;
    let mut clients = HashMap::new();
    for _ in 0..CLIENTS {
        let connection = worker.create(&config())?;
        worker.connect(&connection, server, &[])?;
        clients.insert(connection.id(), (connection, 0));
    }
    let mut finished = 0;
    while finished < CLIENTS {
        let (client, buffer) = match worker.wait_tokio().await? {
            Event::Connected(client) => (client, pool.take(BLOCK)?),
            Event::Completed(done) if done.operation() == Operation::Receive => {
                let client = done.connection();
                let block = done.tag();
                let buffer = done.into_buffer()?;
                assert!(disk(block) == Some(&buffer), "block {block} has wrong bytes");
                (client, buffer)
            }
            Event::Closed(_, error) => return Err(error),
            _ => continue,
        };
        match clients.get_mut(&client) {
            Some((_, reads)) if *reads < READS => *reads += 1,
            _ => {
                finished += 1;
                continue;
            }
        }
        let block = random() % BLOCKS;
        worker.receive(client, buffer, block)?;
        worker.post(client, Request::send(&block.to_be_bytes()))?;
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // On `soft`, each end of a connection is a socket.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;

    // The cache takes all that it may, so its cap is what leaves room for connections.
    let device = Device::open("soft")?;
    let budget = Budget::new(BUDGET);
    let blocks = budget.owner_builder("blocks").cap(CACHE).build()?;
    let pool = Pool::builder(device.domain()).owner(&blocks).build()?;
    let mut cache =
        Cache { pool, blocks: HashMap::new(), oldest_first: VecDeque::new(), misses: 0 };
    let mut worker = Worker::new(&device.charged_to(&budget.owner("connections")))?;
    let listener = worker.listen("127.0.0.1:0".parse()?)?;

    tokio::select! {
        failed = serve(worker, &mut cache) => failed?,
        finished = read(&device, listener.local_addr()) => finished?,
    }

    let peak = budget.ledger().peak;
    let evicted = cache.misses - cache.blocks.len();
    assert!(peak <= BUDGET && evicted > 0);
    let reads = CLIENTS * READS;
    let misses = cache.misses;
    println!("{CLIENTS} clients checked {reads} blocks: {misses} misses, {evicted} evictions");
    println!("the server held at most {} of {}", ByteSize::from(peak), ByteSize::from(BUDGET));
    let status = fs::read_to_string("/proc/self/status")?;
    let resident = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no VmHWM")?;
    println!("resident at most, with the clients and their buffers: {}", resident.trim());
    Ok(())
}
