//! Every server under a small budget, while its clients are killed, stopped, cut off and garbled.
//!
//! Each test takes a few seconds, or as many as `PINWISE_SOAK_SECONDS` says. Its clients are processes that
//! run the same test again, with their part in `PINWISE_SOAK_CLIENT`.

mod clients;
mod relay;
mod upstream;
mod waiting;

use std::{
    env, fs,
    io::Write,
    net::{IpAddr, SocketAddr, TcpStream},
    os::fd::AsFd,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use pinwise_testing::shm;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde_json::Value;
use tempfile::TempDir;

use self::{
    clients::{Part, Work},
    relay::{Fault, Relay},
};
use crate::harness::{Process, pinwise, wait_for};

const CLIENT: &str = "PINWISE_SOAK_CLIENT";
const BUDGET: u64 = 16 << 20;
/// What the budget does not count: stacks, the allocator's slack, and `soft`'s staging buffers.
const HEAP: u64 = 4 << 20;
/// The one small completion queue that a worker keeps.
const LAST_QUEUE: u64 = 8 << 10;
/// An SRQ of 512 that is down to its reserve is kept, and its first connection has had it charged for
/// its completions.
const USED_SRQ: u64 = 40 << 10;
/// The most seconds for which a pool keeps idle memory. Only a soak that is longer waits for that to go.
const AGEING: u64 = 60;
const TIMEOUT: Duration = Duration::from_secs(100);
/// The first is left in peace.
const CLIENTS: usize = 5;

/// What lies between the clients and the server.
#[derive(Clone, Copy, PartialEq)]
enum Network {
    /// `soft`, through a relay that has every fault.
    Hostile,
    /// The same, but it changes no byte.
    Lossy,
    /// `shm`, where only processes fail.
    Shared,
}

impl Network {
    fn device(self) -> &'static str {
        if self == Self::Shared { "shm" } else { "soft" }
    }
}

#[test]
fn rpc_serve() {
    soak(Network::Hostile, clients::rpc, 0, rpc_server);
}

#[test]
fn rpc_serve_on_shm() {
    soak(Network::Shared, clients::rpc, 0, rpc_server);
}

fn rpc_server(host: IpAddr, network: Network) -> (Process, SocketAddr) {
    listening(&format!("rpc serve --listen {host}:0"), network)
}

#[test]
fn nfs_gateway() {
    soak(Network::Hostile, clients::nfs, 0, |host, network| {
        listening(&format!("nfs gateway --listen {host}:0 --server {}", upstream::start()), network)
    });
}

#[test]
fn block_serve() {
    soak(Network::Hostile, clients::block, 0, block_server);
}

#[test]
fn block_serve_on_shm() {
    soak(Network::Shared, clients::block, 0, block_server);
}

fn block_server(host: IpAddr, network: Network) -> (Process, SocketAddr) {
    let folder = TempDir::new().unwrap();
    let export = |slot: usize| {
        let path = folder.path().join(slot.to_string());
        fs::File::create(&path).unwrap().set_len(clients::LONGEST as u64).unwrap();
        format!(" {slot}={}", path.display())
    };
    let exports = String::from_iter((0..CLIENTS).map(export));
    let line = format!("block serve --listen {host}:0 --max-sessions 8 --threads 2{exports}");
    listening(&line, network)
}

#[test]
fn bench_serve() {
    soak(Network::Hostile, clients::bench, 0, bench_server);
}

#[test]
fn bench_serve_as_a_fabric_agent() {
    // A garbled order would have the agent dial some other test's port.
    soak(Network::Lossy, clients::fabric, 0, bench_server);
}

fn bench_server(host: IpAddr, network: Network) -> (Process, SocketAddr) {
    listening(&format!("bench serve --listen {host}:0 --max-clients 16"), network)
}

#[test]
fn transfer_serve() {
    soak(Network::Hostile, clients::transfer, 0, |host, network| {
        listening(&format!("transfer serve --listen {host}:0"), network)
    });
}

#[test]
fn rds_echo() {
    // A node keeps its congestion map and one header ready, in memory that it set aside at its start.
    soak(Network::Hostile, clients::rds, (8 << 10) + 64, |host, network| {
        let line = format!("rds echo --listen {host}:{}", clients::ECHO_PORT);
        (listening(&line, network).0, (host, 18634).into())
    });
}

fn seconds() -> u64 {
    env::var("PINWISE_SOAK_SECONDS").map_or(2, |text| text.parse().unwrap())
}

fn listening(line: &str, network: Network) -> (Process, SocketAddr) {
    let mut server = pinwise(&format!("{line} -d {} --memory {BUDGET}", network.device()));
    let address = |said: &str| said.split_once("listening on ")?.1.split_once(' ')?.0.parse().ok();
    server.wait_for("listening on");
    let address = wait_for("the address", || address(&server.stdout()));
    (server, address)
}

/// What a server holds: by the kernel's account, and by its ledger's.
#[derive(Debug)]
struct Holding {
    descriptors: usize,
    /// Its mappings of `shm`'s files.
    rings: usize,
    resident: u64,
    queues: u64,
    in_use: u64,
    charged: u64,
    peak: u64,
}

impl Holding {
    fn of(server: &Process) -> Self {
        let pid = server.pid();
        let open = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
        // The gateway makes an epoll set for its first client, and keeps it.
        let descriptors = open
            .flat_map(|it| it.path().read_link())
            .filter(|to| to != "anon_inode:[eventpoll]")
            .count();
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let rings = maps.matches("/memfd:").count();
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let anonymous = status.split_once("RssAnon:").expect("the server has ended").1;
        let resident = anonymous.split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10;
        let stat: Value = pinwise(&format!("stat {pid} --json")).json();
        let bytes = |name| stat[format!("{name}_bytes")].as_u64().unwrap();
        Self {
            descriptors,
            rings,
            resident,
            queues: bytes("queues"),
            in_use: bytes("in_use"),
            charged: bytes("charged"),
            peak: bytes("peak"),
        }
    }
}

struct Client {
    process: Process,
    relay: Relay,
    /// Its bytes have been changed on their way, so it may be given wrong ones.
    is_garbled: bool,
}

impl Client {
    fn start(slot: usize, server: SocketAddr, relayed: bool) -> Self {
        let IpAddr::V4(host) = server.ip() else { unreachable!() };
        let own = IpAddr::from((host.to_bits() + 1 + slot as u32).to_be_bytes());
        let relay = Relay::start(own, server);
        let server = if relayed { relay.address } else { server };
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
        let process = Process::spawn(command.env(CLIENT, format!("{slot} {own} {server}")));
        Self { process, relay, is_garbled: false }
    }

    /// The exchanges that it has checked.
    fn progress(&self) -> usize {
        let stderr = self.process.stderr();
        assert!(self.is_garbled || !stderr.contains("panicked"), "{stderr}");
        self.process.stdout().matches(clients::CHECKED).count()
    }

    fn wait_for_progress(&self) {
        let before = self.progress();
        wait_for("a client to be served", || (self.progress() > before).then_some(()));
    }
}

/// A connection that sends noise, at once or behind a good MPA request, or nothing.
fn noise(server: SocketAddr, network: Network, random: &mut fastrand::Rng) -> Box<dyn Write> {
    let mut bytes = vec![0; random.choice([0, 10, 100, 5000]).unwrap()];
    random.fill(&mut bytes);
    let asks = random.bool();
    let mut socket: Box<dyn Write> = if network == Network::Shared {
        let socket = shm::connect(server);
        if asks {
            shm::send_startup(&socket, "MPA ID Req Frame", Some(shm::ring().as_fd()));
        }
        Box::new(socket)
    } else {
        if asks {
            bytes.splice(0..0, *b"MPA ID Req Frame\0\x01\0\x38");
        }
        Box::new(TcpStream::connect(server).unwrap())
    };
    let _ = socket.write_all(&bytes);
    socket
}

/// From its first client on, the server may keep `kept` more bytes in use.
fn soak(
    network: Network,
    work: Work,
    kept: u64,
    start: impl FnOnce(IpAddr, Network) -> (Process, SocketAddr),
) {
    if let Ok(part) = env::var(CLIENT) {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        return clients::run(work, network.device(), &Part::parse(&part));
    }
    let seconds = seconds();
    // One process owns an RDS address, so these are apart from every other test's.
    let [.., high, low] = std::process::id().to_be_bytes();
    let (mut server, address) = start([127, high & 63 | 64, low, 1].into(), network);
    let is_relayed = network != Network::Shared;
    let at_first = Holding::of(&server);
    println!("at first {at_first:?}");
    let mut clients = Vec::from_iter(
        (0..CLIENTS).map(|slot| Client::start(slot, address, is_relayed && slot > 0)),
    );
    clients.iter().for_each(Client::wait_for_progress);

    let began = Instant::now();
    let mut random = fastrand::Rng::with_seed(1);
    let mut noisy_sockets = Vec::new();
    let mut rounds = 0;
    let mut most_resident = 0;
    let mut checked = 0;
    while rounds < 12 || began.elapsed() < Duration::from_secs(seconds) {
        let slot = random.usize(1..CLIENTS);
        let client = &mut clients[slot];
        match rounds % 6 {
            0 => client.process.signal(Signal::STOP),
            1 if is_relayed => client.relay.set(Fault::Silent),
            2 if network == Network::Hostile => {
                client.progress();
                client.is_garbled = true;
                client.relay.set(Fault::Garbling);
            }
            3 if is_relayed => client.relay.cut(),
            4 if !client.is_garbled => {
                client.relay.set(Fault::Clear);
                client.process.signal(Signal::CONT);
            }
            _ => {
                checked += clients.remove(slot).progress();
                clients.insert(slot, Client::start(slot, address, is_relayed));
            }
        }
        noisy_sockets.push(noise(address, network, &mut random));
        noisy_sockets.drain(..noisy_sockets.len().saturating_sub(20));
        thread::sleep(Duration::from_millis(random.u64(20..150)));
        if rounds % 6 == 5 {
            clients[0].wait_for_progress();
            most_resident = most_resident.max(Holding::of(&server).resident);
        }
        rounds += 1;
    }
    assert!(
        most_resident <= at_first.resident + BUDGET + HEAP,
        "{most_resident} bytes were resident"
    );

    // Each place is served again. An RDS server then need not wait to give up what it owes an address.
    checked += clients.drain(..).map(|client| client.progress()).sum::<usize>();
    drop(noisy_sockets);
    clients.extend((0..CLIENTS).map(|slot| Client::start(slot, address, false)));
    clients.iter().for_each(Client::wait_for_progress);
    for client in &clients {
        client.process.signal(Signal::TERM);
    }
    for client in clients.drain(..) {
        client.process.succeeds();
    }

    let began = Instant::now();
    let at_last = wait_for("the server to give everything back", || {
        thread::sleep(Duration::from_millis(200));
        let now = Holding::of(&server);
        assert!(began.elapsed() < TIMEOUT, "it held {at_first:?}, and now {now:?}");
        let is_back = now.descriptors <= at_first.descriptors
            && now.rings <= at_first.rings
            && now.queues <= at_first.queues + LAST_QUEUE + USED_SRQ
            && now.in_use <= at_first.in_use + kept;
        let has_aged = now.charged <= at_first.charged + LAST_QUEUE + USED_SRQ
            && now.resident <= at_first.resident + HEAP;
        (is_back && (has_aged || seconds < AGEING)).then_some(now)
    });
    println!("{rounds} faults, {checked} exchanges, at most {most_resident} bytes resident");
    println!("at last  {at_last:?}");
    assert!(at_last.peak <= BUDGET);
    server.signal(Signal::TERM);
    assert_eq!(server.status(), Some(0), "{}", server.stderr());
}
