//! Against Linux's own RDS in a second guest. `lab/scenarios/rds-kernel` runs these, in order.
//!
//! Linux dials a peer that has gone for ever, which holds up its other connections. So nodes live until
//! the process ends, and each test has types of service or addresses of its own.

use std::{
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpStream},
    process::Command,
    sync::{
        LazyLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use pinwise::{Access, Buffer, Device, ErrorKind};
use pinwise_rds::{
    ConnectionInfo, ConnectionState, LendOptions, MAX_MESSAGE, Node, NodeConfig, Rdma, SendOptions,
    Socket,
};
use pinwise_testing::until;

const KERNEL: &str = "198.18.0.2";
const KERNEL6: &str = "fd00:198:18::2";
const HERE: &str = "198.18.0.13";
const HERE6: &str = "fd00:198:18::3";
const WITH_CREDITS: &str = "198.18.0.23";
const RESET: &str = "198.18.0.43";
const PATIENCE: Duration = Duration::from_secs(60);
const SIZES: [usize; 13] = [
    0,
    1,
    16,
    17,
    4095,
    4096,
    4097,
    8191,
    8192,
    8193,
    MAX_MESSAGE - 4096,
    MAX_MESSAGE - 1,
    MAX_MESSAGE,
];

fn new_node(config: NodeConfig) -> Node {
    Node::start(Device::open("rxe0").unwrap(), config).unwrap()
}

static NODE: LazyLock<Node> = LazyLock::new(|| new_node(NodeConfig::new()));
static CREDITED: LazyLock<Node> = LazyLock::new(|| new_node(NodeConfig::new().flow_control(true)));

fn at(host: &str, port: u16) -> SocketAddr {
    SocketAddr::new(host.parse().unwrap(), port)
}

fn bind(node: &Node, host: &str, tos: u8) -> Socket {
    let socket = node.bind(at(host, 0)).unwrap();
    socket.set_tos(tos);
    socket.set_read_timeout(Some(PATIENCE));
    socket.set_write_timeout(Some(PATIENCE));
    socket
}

fn connection(node: &Node, tos: u8) -> ConnectionInfo {
    node.info().unwrap().connections.into_iter().find(|it| it.tos == tos).unwrap()
}

/// As the agent makes them.
fn pattern(len: usize, seed: usize) -> Vec<u8> {
    static CYCLE: LazyLock<Vec<u8>> =
        LazyLock::new(|| Vec::from_iter(0..251).repeat(MAX_MESSAGE / 251 + 2));
    CYCLE[seed % 251..][..len].to_vec()
}

/// A kernel socket, worked through `rds-socket agent`.
struct Kernel(BufReader<TcpStream>);

impl Kernel {
    fn bind(host: &str, port: u16, tos: u8) -> Self {
        let stream = TcpStream::connect((KERNEL, 7000)).unwrap();
        stream.set_read_timeout(Some(2 * PATIENCE)).unwrap();
        let mut kernel = Self(BufReader::new(stream));
        kernel.order(format!("bind {host} {port} {tos}"));
        kernel
    }

    fn echo(host: &str, port: u16, tos: u8) -> SocketAddr {
        Self::bind(host, port, tos).0.get_mut().write_all(b"echo\n").unwrap();
        at(host, port)
    }

    fn ask(&mut self, line: impl AsRef<str>) -> String {
        self.0.get_mut().write_all(format!("{}\n", line.as_ref()).as_bytes()).unwrap();
        (&mut self.0).lines().next().unwrap().unwrap()
    }

    fn order(&mut self, line: impl AsRef<str>) {
        assert_eq!(self.ask(&line), "ok", "{}", line.as_ref());
    }

    fn send(&mut self, to: SocketAddr, len: usize, seed: usize) -> String {
        self.ask(format!("send {} {} {len} {seed}", to.ip(), to.port()))
    }

    fn counter(&mut self, name: &str) -> u64 {
        self.ask(format!("counter {name}")).parse().unwrap()
    }
}

/// This end speaks first, and so connects.
fn dial(node: &Node, here: &str, kernel: &str, tos: u8, sizes: &[usize]) {
    let echo = Kernel::echo(kernel, 4000 + u16::from(tos), tos);
    let socket = bind(node, here, tos);
    socket.send_to(&[], at(kernel, 0)).unwrap();
    let pong = socket.recv().unwrap();
    assert_eq!((pong.len(), pong.source(), pong.tos()), (0, at(kernel, 0), tos));
    for &len in sizes {
        socket.send_to(&pattern(len, len), echo).unwrap();
        let back = socket.recv().unwrap();
        assert!(*back == pattern(len, len) && (back.source(), back.tos()) == (echo, tos), "{len}");
    }
    socket.flush().unwrap();
    assert_eq!(connection(node, tos).connects, 1);
}

/// The kernel does.
fn be_dialled(node: &Node, here: &str, tos: u8, sizes: &[usize]) {
    let mut kernel = Kernel::bind(KERNEL, 0, tos);
    let socket = bind(node, here, tos);
    assert_eq!(kernel.send(at(here, 0), 0, 0), "ok");
    assert_eq!(kernel.ask("recv"), "0 0 0");
    for &len in sizes {
        assert_eq!(kernel.send(socket.local_addr(), len, 5), "ok");
        let message = socket.recv().unwrap();
        assert!(*message == pattern(len, 5) && message.tos() == tos, "{len}");
        socket.send_to(&message, message.source()).unwrap();
        let seed = if len == 0 { 0 } else { 5 };
        let port = socket.local_addr().port();
        assert_eq!(kernel.ask("recv"), format!("{len} {seed} {port}"));
    }
    assert_eq!(connection(node, tos).connects, 1);
}

fn run(line: &str) -> String {
    let output = Command::new("sh").args(["-c", line]).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs the lab"]
fn a_binds_ask_once_until_the_addresses_change() {
    for _ in 0..528 {
        drop([(); 8].map(|()| NODE.bind(at(HERE, 0)).unwrap()));
    }
    let counters = NODE.info().unwrap().counters;
    assert_eq!((counters.binds, counters.address_checks), (4224, 1));
    // The kernel numbers its ids in turn, so none was made between the two listeners.
    drop(NODE.bind(at(HERE6, 0)).unwrap());
    let ids = run("rdma resource show cm_id");
    let number = |address: &str| -> u32 {
        let line =
            ids.lines().find(|line| line.contains("LISTEN") && line.contains(address)).unwrap();
        line.split_whitespace()
            .skip_while(|&word| word != "cm-idn")
            .nth(1)
            .unwrap()
            .parse()
            .unwrap()
    };
    assert_eq!(number(HERE6), number(HERE) + 1, "{ids}");

    let outcome = || NODE.bind("198.18.0.33:0").map(drop).map_err(|error| error.kind());
    assert_eq!([outcome(), outcome()], [Err(ErrorKind::NotFound); 2]);
    assert_eq!(NODE.info().unwrap().counters.address_checks, 3);
    run("ip addr add 198.18.0.33/24 dev eth0");
    until("the new address", || outcome().is_ok());
    run("ip addr del 198.18.0.33/24 dev eth0");
    assert_eq!(outcome(), Err(ErrorKind::NotFound));
    assert_eq!(NODE.bind("127.0.0.1:0").unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
#[ignore = "needs the lab"]
fn b_pings_and_echoes_with_either_end_connecting() {
    dial(&NODE, HERE, KERNEL, 0, &SIZES);
    be_dialled(&NODE, HERE, 4, &SIZES);
    dial(&NODE, HERE, KERNEL, 104, &[5000]);
    assert_eq!(connection(&NODE, 104).service_level, 8);
    assert_eq!(connection(&NODE, 0).credits, None);
}

#[test]
#[ignore = "needs the lab"]
fn c_ipv6_with_either_end_connecting() {
    dial(&NODE, HERE6, KERNEL6, 6, &[0, 4097, 100_000]);
    let mut kernel = Kernel::bind(KERNEL6, 5000, 7);
    let socket = bind(&NODE, HERE6, 7);
    assert_eq!(kernel.send(socket.local_addr(), 10_000, 3), "ok");
    let message = socket.recv().unwrap();
    assert!(*message == pattern(10_000, 3) && message.source() == at(KERNEL6, 5000));
    assert_eq!(kernel.send(at(HERE6, 0), 0, 0), "ok");
    assert_eq!(kernel.ask("wait"), "0");
}

#[test]
#[ignore = "needs the lab"]
fn d_a_slow_reader_congests_its_own_port_at_either_end() {
    // This end dialled the first, and the kernel the second.
    congest(0);
    congest(4);
}

fn congest(tos: u8) {
    let mut kernel = Kernel::bind(KERNEL, 5001 + 100 * u16::from(tos), tos);
    let slow = bind(&NODE, HERE, tos);
    let other = bind(&NODE, HERE, tos);
    let port = slow.local_addr().port();
    let there = at(KERNEL, 5001 + 100 * u16::from(tos));
    slow.set_receive_buffer(16 << 10);
    let sent =
        (0..1000).take_while(|&seed| kernel.send(slow.local_addr(), 4000, seed) == "ok").count();
    assert_eq!(kernel.send(slow.local_addr(), 1, 0), "ENOBUFS");
    assert_eq!(kernel.send(other.local_addr(), 10, 1), "ok");
    assert_eq!(*other.recv().unwrap(), pattern(10, 1));
    for seed in 0..sent {
        assert_eq!(*slow.recv().unwrap(), pattern(4000, seed));
    }
    until("the kernel to send again", || kernel.send(slow.local_addr(), 1, 9) == "ok");
    assert_eq!(*slow.recv().unwrap(), [9]);

    kernel.order("rcvbuf 8192");
    let refusal = |seed| {
        slow.flush().unwrap();
        slow.try_send(&pattern(4000, seed), there, SendOptions::new()).err()
    };
    let (sent, error) = (0..200).find_map(|seed| Some((seed, refusal(seed)?))).unwrap();
    assert!(error.to_string().contains("congested"), "{error}");
    slow.send_to(&[], at(KERNEL, 0)).unwrap();
    assert_eq!(slow.recv().unwrap().source().port(), 0);
    thread::scope(|scope| {
        scope.spawn(|| slow.send_to(&pattern(4000, sent), there).unwrap());
        (0..=sent).for_each(|seed| assert_eq!(kernel.ask("recv"), format!("4000 {seed} {port}")));
    });
}

#[test]
#[ignore = "needs the lab"]
fn e_rdma_reads_and_writes_in_each_direction() {
    // This end dialled the first, and the kernel the second.
    read_and_write(0);
    read_and_write(4);
}

fn read_and_write(tos: u8) {
    const LEN: usize = 70_000;
    let mut kernel = Kernel::bind(KERNEL, 5002 + 100 * u16::from(tos), tos);
    let socket = bind(&NODE, HERE, tos);
    let port = socket.local_addr().port();
    let there = at(KERNEL, 5002 + 100 * u16::from(tos));
    let transfer = |kernel: &mut Kernel, make: &dyn Fn(_) -> Rdma| {
        kernel.order(format!("lend {HERE} {port} {LEN} 1"));
        let rdma = make(socket.recv().unwrap().cookie().unwrap());
        let notification = socket.send_rdma(rdma, &[7], there).unwrap().wait(PATIENCE).unwrap();
        assert_eq!(kernel.ask("recv"), format!("1 7 {port}"));
        notification.into_buffer().unwrap()
    };
    let read =
        transfer(&mut kernel, &|cookie| Rdma::read(cookie, 10, Buffer::from(vec![0; LEN - 10])));
    assert!(*read == pattern(LEN - 10, 11));
    transfer(&mut kernel, &|cookie| Rdma::write(cookie, 0, Buffer::from(pattern(LEN, 2))));
    assert_eq!(kernel.ask("contents"), format!("{LEN} 2"));

    let lend = |kernel: &mut Kernel, access, order: String| {
        let region = socket
            .lend(Buffer::from(pattern(LEN, 3)), LendOptions::new(access).once(true))
            .unwrap();
        socket.send_with(&[], there, SendOptions::new().cookie(region.cookie())).unwrap();
        assert_eq!(kernel.ask("recv"), format!("0 0 {port}"));
        kernel.order(order);
        assert_eq!((socket.recv().unwrap().len(), region.is_open()), (1, false));
        assert_eq!(kernel.ask("recv"), "status 0");
        region.revoke().unwrap()
    };
    lend(&mut kernel, Access::READ, format!("rdma read {HERE} {port} 10 {} 0", LEN - 10));
    assert_eq!(kernel.ask("contents"), format!("{} 13", LEN - 10));
    let written = lend(&mut kernel, Access::WRITE, format!("rdma write {HERE} {port} 0 {LEN} 4"));
    assert!(*written == pattern(LEN, 4));
    assert_eq!(connection(&NODE, tos).connects, 1);
}

#[test]
#[ignore = "needs the lab"]
fn f_credits_are_used_only_if_both_ends_have_them_on() {
    let mut kernel = Kernel::bind(KERNEL, 0, 0);
    dial(&CREDITED, WITH_CREDITS, KERNEL, 10, &[MAX_MESSAGE]);
    assert_eq!(connection(&CREDITED, 10).credits, None);

    kernel.order("credits 1");
    dial(&NODE, HERE, KERNEL, 11, &[100_000]);
    assert_eq!(kernel.counter("ib_tx_credit_updates"), 0);
    // More fragments than the kernel has receives.
    dial(&CREDITED, WITH_CREDITS, KERNEL, 12, &[MAX_MESSAGE; 5]);
    be_dialled(&CREDITED, WITH_CREDITS, 13, &[0, 4097, MAX_MESSAGE]);
    kernel.order("credits 0");
    assert!([12, 13].iter().all(|&tos| connection(&CREDITED, tos).credits.is_some()));
    assert!(
        kernel.counter("ib_tx_credit_updates") > 2 && kernel.counter("ib_rx_credit_updates") > 10
    );
}

#[test]
#[ignore = "needs the lab"]
fn g_twenty_reconnects_under_load_lose_and_repeat_nothing() {
    const WINDOW: usize = 32;
    let echo = Kernel::echo(KERNEL, 5003, 20);
    let socket = bind(&new_node(NodeConfig::new()), RESET, 20);
    let node = socket.node().clone();
    let echo_is_back = AtomicUsize::new(0);
    let message = |number: usize| {
        [&number.to_be_bytes()[..], &pattern(number * 1237 % 20_000, number)].concat()
    };
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let load = scope.spawn(|| {
            for number in 0..WINDOW {
                socket.send_to(&message(number), echo).unwrap();
            }
            let mut sent = WINDOW;
            let mut received = 0;
            while received < sent {
                assert!(*socket.recv().unwrap() == message(received), "message {received}");
                received += 1;
                echo_is_back.store(received, Relaxed);
                if !stop.load(Relaxed) {
                    socket.send_to(&message(sent), echo).unwrap();
                    sent += 1;
                }
            }
        });
        for round in 1..=20 {
            let is_up = || {
                let it = connection(&node, 20);
                it.state == ConnectionState::Up && it.connects >= round
            };
            until("the connection", || {
                echo_is_back.load(Relaxed) > 0 && is_up() || load.is_finished()
            });
            let seen = echo_is_back.load(Relaxed);
            until("echoes", || echo_is_back.load(Relaxed) > seen + 4 || load.is_finished());
            node.reset(None);
        }
        stop.store(true, Relaxed);
    });
    socket.flush().unwrap();
    let counters = node.info().unwrap().counters;
    let connects = connection(&node, 20).connects;
    println!("{} echoes over {connects} connections: {counters:?}", echo_is_back.load(Relaxed));
    assert!(
        connects > 20 && counters.send_retransmitted > 0 && socket.try_recv().unwrap().is_none()
    );
}
