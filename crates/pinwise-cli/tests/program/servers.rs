//! What holds for every server: peers that stall, signals, and idling.

use std::{
    any::Any,
    fs,
    io::{self, Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc, RwLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use pinwise::{Connection, ConnectionConfig, Event, Worker};
use pinwise_rds::{Node, NodeConfig};
use pinwise_testing::{PATIENCE, own_host, soft, until};
use rustix::process::Signal;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::harness::{Process, pinwise};

const RDS_PORT: u16 = 18634;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Rpc,
    Gateway,
    Block,
    Echo,
}

/// A server over TCP that answers every call with no results, except while its gate is shut.
#[derive(Default)]
struct Upstream {
    calls: AtomicUsize,
    gate: RwLock<()>,
}

impl Upstream {
    fn start(self: Arc<Self>) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let upstream = self.clone();
                thread::spawn(move || upstream.serve(stream));
            }
        });
        address
    }

    fn serve(&self, mut stream: TcpStream) -> io::Result<()> {
        loop {
            let mut mark = [0; 4];
            stream.read_exact(&mut mark)?;
            let mut call = vec![0; (u32::from_be_bytes(mark) ^ 1 << 31) as usize];
            stream.read_exact(&mut call)?;
            self.calls.fetch_add(1, SeqCst);
            drop(self.gate.read());
            stream
                .write_all(&[&[128, 0, 0, 24], &call[..4], &[0, 0, 0, 1], &[0; 16][..]].concat())?;
        }
    }
}

struct Server {
    kind: Kind,
    process: Process,
    /// What it says that it listens on, and where `soft` does.
    address: SocketAddr,
    port: SocketAddr,
    upstream: Arc<Upstream>,
    _image: NamedTempFile,
}

impl Server {
    /// A `small` one has room for few clients.
    fn start(kind: Kind, small: bool) -> Self {
        let host = own_host();
        let image = NamedTempFile::new().unwrap();
        let upstream = Arc::<Upstream>::default();
        image.as_file().set_len(1 << 20).unwrap();
        let (line, limit) = match kind {
            Kind::Rpc => ("rpc serve".into(), "--memory 7M --inline 32k"),
            Kind::Gateway => (
                format!("nfs gateway --server {}", upstream.clone().start()),
                "--memory 7M --inline 32k",
            ),
            Kind::Block => (
                format!("block serve disk={}", image.path().display()),
                "--max-sessions 2 --memory 8M",
            ),
            Kind::Echo => ("rds echo".into(), "--memory 2M"),
        };
        let limit = if small { limit } else { "" };
        let mut process =
            pinwise(&format!("{line} {limit} -d soft -l {host}:0 --allow 127.0.0.0/8,::1 --json"));
        process.wait_for("}\n");
        let said: Value = serde_json::from_str(&process.stdout()).unwrap();
        assert!(
            said["device"] == "soft"
                && said["allow"][1] == "::1/128"
                && said["budget_bytes"].is_u64(),
            "{said}"
        );
        let address = said["listening"][0].as_str().unwrap().parse().unwrap();
        let port = if kind == Kind::Echo { (host, RDS_PORT).into() } else { address };
        Self { kind, process, address, port, upstream, _image: image }
    }

    /// A command that succeeds if it is served.
    fn visit(&self) -> Process {
        pinwise(&match self.kind {
            Kind::Rpc | Kind::Gateway => {
                format!("rpc ping -d soft -c 1 --timeout 60 {}", self.address)
            }
            Kind::Block => format!("block info -d soft rnbd://{}/disk", self.address),
            Kind::Echo => {
                format!("rds ping -d soft -c 1 -W 60 -I {} {}", own_host(), self.address.ip())
            }
        })
    }

    /// A client that has been served, and stays.
    fn client(&self) -> Box<dyn Any> {
        match self.kind {
            Kind::Rpc | Kind::Gateway => {
                let client =
                    pinwise_rpc::Client::connect(soft(), self.address, Default::default()).unwrap();
                client.call(client.request(0x2070_7769, 1, 0)).unwrap();
                Box::new(client)
            }
            Kind::Block => {
                let session =
                    pinwise_rtrs::Client::connect(soft(), self.address, Default::default());
                let disk = pinwise_rnbd::Disk::open(
                    session.unwrap(),
                    "disk",
                    pinwise_rnbd::Mode::ReadOnly,
                )
                .unwrap();
                disk.read(0, 4096).unwrap();
                Box::new(disk)
            }
            Kind::Echo => {
                let socket =
                    Node::start(soft(), NodeConfig::new()).unwrap().bind((own_host(), 0)).unwrap();
                socket.set_read_timeout(Some(PATIENCE));
                socket.send_to(b"hello", self.address).and_then(|_| socket.recv()).unwrap();
                Box::new(socket)
            }
        }
    }

    /// Makes a request to connect that is in good order, of a peer that will never send a message.
    fn stall(&self, worker: &mut Worker, source: IpAddr, number: u8) -> Connection {
        let octets = |address| match address {
            IpAddr::V4(address) => address.octets(),
            IpAddr::V6(_) => unreachable!(),
        };
        let data = match self.kind {
            Kind::Rpc | Kind::Gateway => Vec::new(),
            Kind::Block => {
                [&b"\0\0\xbd\x1b\0\x02\0\0\x01\0\x01\0"[..], &[number; 32], &[1; 12]].concat()
            }
            Kind::Echo => {
                [&octets(source)[..], &octets(self.port.ip()), &[4, 1, 0, 3, number], &[0; 19]]
                    .concat()
            }
        };
        let connection =
            worker.create(&ConnectionConfig::new().source((source, 0).into())).unwrap();
        // An RDS node sends its congestion map at once.
        for _ in 0..2 {
            let mut buffer = pinwise::Buffer::from(vec![0; 8192]);
            buffer.register(worker.device().domain()).unwrap();
            worker.receive(&connection, buffer, 0).unwrap();
        }
        worker.connect(&connection, self.port, &data).unwrap();
        connection
    }

    fn is_listening(&self) -> bool {
        TcpStream::connect(self.port).is_ok()
    }

    /// The nanoseconds that its threads have run, and how often they have gone to sleep.
    fn usage(&self) -> [u64; 2] {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.process.pid())).unwrap();
        tasks.flatten().fold([0, 0], |[time, sleeps], task| {
            let read = |name| fs::read_to_string(task.path().join(name)).unwrap();
            let first =
                |text: &str| text.split_whitespace().next().unwrap().parse::<u64>().unwrap();
            let status = read("status");
            [
                time + first(&read("schedstat")),
                sleeps + first(status.split_once("\nvoluntary_ctxt_switches:").unwrap().1),
            ]
        })
    }
}

/// These tests mostly wait, so the servers take them side by side.
fn each_server(test: impl Fn(Kind) + Sync) {
    thread::scope(|scope| {
        for kind in [Kind::Rpc, Kind::Gateway, Kind::Block, Kind::Echo] {
            let test = &test;
            thread::Builder::new()
                .name(format!("{kind:?}"))
                .spawn_scoped(scope, move || test(kind))
                .unwrap();
        }
    });
}

#[test]
fn sockets_that_never_speak_are_few_and_brief_and_let_a_client_by() {
    const KEPT: usize = 256;
    let maximum = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    let limit = rustix::process::Rlimit { current: maximum, maximum };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    each_server(|kind| {
        let server = Server::start(kind, false);
        let descriptors =
            || fs::read_dir(format!("/proc/{}/fd", server.process.pid())).unwrap().count();
        let before = descriptors();
        let silent =
            Vec::from_iter((0..KEPT + 40).map(|_| TcpStream::connect(server.port).unwrap()));
        server.visit().succeeds();
        assert!(descriptors() <= before + KEPT + 4, "{} from {before}", descriptors());
        for mut socket in silent {
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            assert_eq!(socket.read(&mut [0]).unwrap(), 0);
        }
    });
}

#[test]
fn connections_that_never_begin_make_way_and_clients_do_not() {
    each_server(|kind| {
        let server = Server::start(kind, true);
        let source = own_host();
        let mut worker = Worker::new(&soft()).unwrap();
        let _resident = server.client();
        let mut stalled = Vec::new();
        let mut is_full = false;
        while !is_full {
            stalled.push(server.stall(
                &mut worker,
                source,
                stalled.len().try_into().expect("it is never full"),
            ));
            is_full = loop {
                match worker.wait(PATIENCE).unwrap().unwrap() {
                    Event::Connected(_) => break false,
                    Event::Closed(..) => break true,
                    _ => {}
                }
            };
        }
        until("room for a client", || {
            while worker.poll().unwrap().is_some() {}
            thread::sleep(Duration::from_millis(300));
            server.visit().status() == Some(0)
        });
        let log = match kind {
            Kind::Echo => pinwise(&format!("rds info -Iv {}", server.process.pid())).succeeds(),
            _ => {
                until("the log", || server.process.stderr().contains("made way"));
                server.process.stderr()
            }
        };
        let oldest = worker.info(&stalled[0]).unwrap().local_addr.unwrap();
        let first = log.lines().find(|line| line.contains("made way"));
        assert!(first.is_some_and(|line| line.contains(&oldest.to_string())), "{oldest}: {log}");
    });
}

#[test]
fn a_signal_ends_a_server_in_good_order_whoever_is_attached() {
    each_server(|kind| {
        for signal in [Signal::TERM, Signal::INT] {
            let mut server = Server::start(kind, false);
            let mut worker = Worker::new(&soft()).unwrap();
            let _client = server.client();
            let _silent = TcpStream::connect(server.port).unwrap();
            let stalled = server.stall(&mut worker, own_host(), 1);
            worker.wait_connected(&stalled).unwrap();
            server.process.signal(signal);
            assert_eq!(server.process.status(), Some(0), "{}", server.process.stderr());
        }
    });
}

#[test]
fn a_drain_takes_no_newcomer_answers_what_is_in_flight_and_has_an_end() {
    for is_answered in [true, false] {
        let mut server = Server::start(Kind::Gateway, false);
        let upstream = server.upstream.clone();
        let mut shut = Some(upstream.gate.write().unwrap());
        let visit = server.visit();
        until("the call", || upstream.calls.load(SeqCst) == 1);
        let signalled = Instant::now();
        server.process.signal(Signal::TERM);
        until("the port to close", || !server.is_listening());
        if is_answered {
            shut = None;
            visit.succeeds();
        }
        assert_eq!(server.process.status(), Some(0));
        assert!(shut.is_none() || signalled.elapsed() >= Duration::from_secs(5));
    }
}

/// With `--nocapture` it prints each server's share of a core.
#[test]
fn an_idle_server_hardly_wakes() {
    const CLIENTS: usize = 16;
    /// One round of RTRS's heartbeats.
    const WINDOW: Duration = Duration::from_secs(5);
    each_server(|kind| {
        let server = Server::start(kind, false);
        let _clients = [(); CLIENTS].map(|()| server.client());
        thread::sleep(Duration::from_millis(1500));
        let before = server.usage();
        let began = Instant::now();
        thread::sleep(WINDOW);
        let after = server.usage();
        let seconds = began.elapsed().as_secs_f64();
        let [nanoseconds, sleeps] = [0, 1].map(|at| (after[at] - before[at]) as f64 / seconds);
        let percent = nanoseconds / 1e7;
        println!(
            "{kind:?} with {CLIENTS} clients: {percent:.4}% of a core, {sleeps:.1} wakings a second"
        );
        // The share depends on the build and the machine, so here it only shows that nothing spins.
        assert!(sleeps < 30.0 && percent < 2.0);
    });
}
