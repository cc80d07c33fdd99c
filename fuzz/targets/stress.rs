//! What `rds stress` reads: control lines, the load that they state, and the messages of a task.

#![no_main]

// The program has no library, so its modules are compiled here, with the little that they take from there.
#[path = "../../crates/pinwise-cli/src/rds/stress/control.rs"]
#[expect(dead_code, reason = "only its reading is fuzzed")]
mod control;
#[path = "../../crates/pinwise-cli/src/rds/stress/load.rs"]
mod load;
#[path = "../../crates/pinwise-cli/src/number.rs"]
#[expect(dead_code, reason = "no flag is parsed")]
mod number;
#[path = "../../crates/pinwise-cli/src/rds/stress/task.rs"]
mod task;
mod rds {
    pub mod common {
        pub fn tos(_: &str) -> Result<u8, String> {
            unreachable!("no flag is parsed")
        }
    }
}
mod output {
    pub fn remark(_: &str, text: impl std::fmt::Display) {
        pinwise_fuzz::assert_printable(&format!("{text:#}"));
    }
}

use std::{
    io::Write,
    net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::LazyLock,
};

use pinwise::{Access, Budget, Device, ErrorKind};
use pinwise_fuzz::{Input, PATIENCE, assert_printable, loopback};
use pinwise_rds::{Cookie, LendOptions, Node, NodeConfig, SendOptions, Socket};
use serde_json::{Value, json};

use self::{
    control::{Control, Message},
    load::Load,
    task::{StopFlags, Tally, Task},
};

/// What a load is checked against.
const BUDGET: usize = 8 << 20;
const PORT: u16 = 4000;
const OURS: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2));
const THEIRS: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 3));

/// It is charged to the process's budget.
static SOFT: LazyLock<Device> = LazyLock::new(|| Device::open("soft").unwrap());
static LISTENER: LazyLock<TcpListener> = LazyLock::new(|| TcpListener::bind(loopback()).unwrap());
/// It has both ends' addresses, so a message arrives as it is sent.
static NODE: LazyLock<Node> = LazyLock::new(|| {
    Budget::process().set_limit(BUDGET).unwrap();
    let device = SOFT.charged_to(&Budget::new(1 << 30).owner("ends"));
    Node::start(&device, NodeConfig::new()).unwrap()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input::new(bytes);
    let node = &*NODE;
    let Some(load) = greet(input) else { return };
    let checked = load.check(input.or(PORT.into()) as u16);
    match checked.and_then(|()| load.check_memory(&SOFT)) {
        Ok(()) => work(node, &load, input),
        Err(error) => assert_printable(&format!("{error:#}")),
    }
    assert_eq!(node.pool().stats().bytes_in_use(), 0, "a buffer was lost");
});

fn stated(input: &mut Input) -> Value {
    let [request, ack, rdma] = [8, 8, 0].map(|least| least + input.size(20_000) as u64);
    let [depth, tasks, iovecs, mode] = [1, 1, 1, 0].map(|least| least + input.byte() % 3);
    json!({ "load": {
        "request": input.or(request), "ack": input.or(ack), "rdma": input.or(rdma),
        "depth": input.or(depth.into()), "tasks": input.or(tasks.into()),
        "iovecs": input.or(iovecs.into()), "mode": input.or(mode.into()), "tos": input.or(0),
        "one_way": input.flag(), "verify": input.flag(), "flow_control": input.flag(),
    }})
}

/// Has the waiting end read all that a client sends, and returns the load that it was given.
fn greet(input: &mut Input) -> Option<Load> {
    let why = String::from_utf8_lossy(&input.bytes()).into_owned();
    let messages = [stated(input), json!("ready"), json!("stop"), json!({ "failed": why })];
    let mut bytes = messages.map(|message| format!("{message}\n")).concat().into_bytes();
    input.damage(&mut bytes);
    bytes.splice(0..0, vec![b' '; if input.misbehaves() { input.size(5000) } else { 0 }]);
    // The second client ends the wait if the first is dropped.
    let good = format!("{}\n", stated(&mut Input::new(&[])));
    let _clients = [&bytes, good.as_bytes()].map(|bytes| {
        let mut client = TcpStream::connect(LISTENER.local_addr().unwrap()).unwrap();
        client.write_all(bytes).and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
        client
    });
    let (mut control, load) = Control::accept(LISTENER.try_clone().unwrap()).unwrap();
    let is_first = LISTENER.accept().is_ok();
    let messages = std::iter::repeat_with(|| control.receive(Some(PATIENCE)));
    let end = messages
        .inspect(|message| assert!(!matches!(message, Ok(Message::Failed(_)))))
        .find_map(Result::err);
    assert_printable(&format!("{:#}", end.unwrap()));
    is_first.then_some(load)
}

fn bind(node: &Node, host: IpAddr, port: u16) -> Socket {
    let socket = node.bind((host, port)).unwrap();
    socket.set_receive_buffer(usize::MAX);
    socket
}

/// A task's pattern, with none of its code.
fn pattern(number: u32, len: usize) -> Vec<u8> {
    (0..len as u32).map(|at| (at ^ at >> 8 ^ at >> 16).wrapping_add(number) as u8).collect()
}

/// Runs a task on messages that are queued for it, of which the last is sure to end it.
fn work(node: &Node, load: &Load, input: &mut Input) {
    let socket = bind(node, OURS, PORT);
    let asks = !load.one_way;
    let peers = Vec::from_iter((0..=load.tasks as u16).map(|it| bind(node, THEIRS, PORT + it)));
    let to = SocketAddr::new(OURS, PORT);
    let mut regions = Vec::new();
    let mut numbers = vec![[0; 2]; peers.len()];
    let mut count = 0;
    input.faults = 0;
    for _ in 0..input.byte() % 16 {
        // The last of the peers is none of the other end's tasks.
        let peer = usize::from(input.byte()) % peers.len();
        // An acknowledgement is honest only where nothing had to be written first.
        let may_ack = asks && !(load.verify && load.rdma > 0);
        let is_request = input.flag() || !may_ack && !input.misbehaves();
        let next = &mut numbers[peer][usize::from(is_request)];
        let number = std::mem::replace(next, *next + 1);
        let header = [[2 - u8::from(is_request), 0, 0, 0], u32::to_be_bytes(number)].concat();
        let mut message = [header, pattern(number, load.size_of(is_request) - 8)].concat();
        input.damage(&mut message);
        let mut options = SendOptions::new();
        if load.rdma > 0 && is_request && !input.misbehaves() {
            let len = (input.or(load.region() as u64) as usize).clamp(1, BUDGET);
            let terms = LendOptions::new(Access::READ | Access::WRITE).once(input.misbehaves());
            regions.push(peers[peer].lend(pattern(number, len).into(), terms).unwrap());
            options = options.cookie(Cookie(input.or(regions.last().unwrap().cookie().0)));
        }
        message.truncate(pinwise_rds::MAX_MESSAGE);
        peers[peer].send_with(&message, to, options).unwrap();
        count += u64::from(peer < load.tasks as usize);
    }
    peers[0].send_to(&[0], to).unwrap();

    let tally = Tally::default();
    let task =
        Task { socket: &socket, load, peer: (THEIRS, PORT), asks, trace: true, tally: &tally };
    let error = task.run(&StopFlags::default(), || ()).unwrap_err();
    assert_printable(&format!("{error:#}"));
    assert_ne!(error.kind(), ErrorKind::TimedOut, "{error}");
    let received = tally.received.into_inner();
    assert!(input.faults > 0 || received == count + 1, "{received} of {count}: {error}");
}
