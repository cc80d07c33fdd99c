//! The benchmarks through the real libmlx5 and librdmacm, over a fake card. Stock perftest also runs
//! against itself, which shows that the fake suits more than pinwise.

use std::{
    env, fs,
    io::{Read, Write},
    net::{Ipv6Addr, TcpListener, TcpStream},
    path::Path,
    process::{self, Child, Command, Output, Stdio},
    sync::atomic::{AtomicU16, Ordering},
    thread,
    time::{Duration, Instant},
};

use pinwise_fake_cards::{Card, Machine, Release, Setup};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::harness::{Process, rows};

const TESTS: [&str; 8] = [
    "write-bw",
    "read-bw",
    "send-bw",
    "atomic-bw",
    "write-lat",
    "read-lat",
    "send-lat",
    "atomic-lat",
];
/// Every run has 20 requests of 8 bytes.
const SIZE: [&str; 5] = ["-F", "-s", "8", "-n", "20"];

#[derive(Clone, Copy, Debug)]
enum Program {
    Pinwise,
    Stock,
}

/// A machine, unless a part of it is not installed.
pub(crate) fn machine(card: Card, release: Release) -> Option<Machine> {
    machine_with_ports(card, release, 1)
}

pub(crate) fn machine_with_ports(card: Card, release: Release, ports: u8) -> Option<Machine> {
    let lacks_perftest = !Path::new("/usr/bin/ib_write_bw").exists();
    if let Some(remedy) = release.missing().or(lacks_perftest.then_some("install perftest")) {
        assert!(env::var("PINWISE_REQUIRE_TESTS").as_deref() != Ok("1"), "{remedy}");
        let _ = writeln!(std::io::stderr(), "skipped a run on a fake card: {remedy}");
        return None;
    }
    let mut setup = Setup::new(&[card], release);
    setup.adapters[0].ports = ports;
    Some(Machine::start(setup).unwrap())
}

/// `line` is a test and its options.
fn command(machine: &Machine, program: Program, line: &str) -> Command {
    let mut words = line.split(' ');
    let test = words.next().unwrap();
    let mut command = machine.command("timeout");
    command.arg("120");
    match program {
        Program::Pinwise => command.args([env!("CARGO_BIN_EXE_pinwise"), "bench", test]),
        Program::Stock => command.arg(format!("ib_{}", test.replace('-', "_"))),
    };
    command.args(SIZE).args(words).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Stock perftest cannot be given port 0. The system hands out none of these by itself.
pub(crate) fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    loop {
        let offset = (process::id() as u16).wrapping_mul(128);
        let port = 22_000 + offset.wrapping_add(NEXT.fetch_add(1, Ordering::Relaxed)) % 8192;
        if TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).is_ok()
            || TcpListener::bind(("0.0.0.0", port)).is_ok()
        {
            return port;
        }
    }
}

/// `listens` says whether the connection manager does.
pub(crate) fn wait_until_listening(server: &mut Child, port: u16, listens: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(100);
    let suffix = format!(":{port:04X}");
    let is_listening = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[1].ends_with(&suffix) && fields[3] == "0A"
    };
    while server.try_wait().unwrap().is_none() && Instant::now() < deadline {
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
        if tables.iter().flatten().any(|table| table.lines().any(is_listening)) || listens() {
            return;
        }
        thread::sleep(Duration::from_millis(10));
    }
}

pub(crate) fn listens_on(machine: &Machine, port: u16) -> bool {
    machine.listeners().unwrap().iter().any(|address| address.port() == port)
}

fn has_result(output: &Output) -> bool {
    let text = String::from_utf8_lossy(&output.stdout);
    output.status.success()
        && text.lines().any(|row| row.split_whitespace().take(2).eq(["8", "20"]))
}

/// The server's output and the client's.
fn run_pair(machine: &Machine, [server, client]: [Program; 2], line: &str) -> [Output; 2] {
    let port = free_port();
    let line = format!("{line} -p {port}");
    let mut serving = command(machine, server, &line).spawn().unwrap();
    wait_until_listening(&mut serving, port, || listens_on(machine, port));
    let asked = command(machine, client, &line).arg("127.0.0.1").output().unwrap();
    [serving.wait_with_output().unwrap(), asked]
}

fn run_pairs(card: Card, programs: [Program; 2], lines: &[&str]) {
    let Some(machine) = machine(card, Release::System) else { return };
    for line in lines {
        let [served, asked] = run_pair(&machine, programs, line);
        assert!(has_result(&asked) && served.status.success(), "{line}\n{asked:?}\n{served:?}");
    }
    assert_eq!(machine.take_faults(), [""; 0]);
}

/// The fields of each end's last row, with stock perftest at one end and then at the other. The
/// fake's ports reach only their like, so each queue pair must be on the same port as perftest's.
fn rows_on_two_ports(card: Card, line: &str) -> Vec<Vec<f64>> {
    let Some(machine) = machine_with_ports(card, Release::System, 2) else { return Vec::new() };
    let mut found = Vec::new();
    for programs in [[Program::Pinwise, Program::Stock], [Program::Stock, Program::Pinwise]] {
        let outputs = run_pair(&machine, programs, line);
        assert!(outputs.iter().all(|end| end.status.success()), "{line}: {outputs:?}");
        let tables = outputs.map(|end| String::from_utf8(end.stdout).unwrap());
        let shared = tables.each_ref().map(|table| {
            let starts = [" Dual-port", " Number of qps", " GID index2", " #bytes", "-----"];
            let lines = table.lines().filter(|it| starts.iter().any(|start| it.starts_with(start)));
            Vec::from_iter(lines)
        });
        assert_eq!(shared[0], shared[1], "{line}");
        found.extend(tables.iter().map(|table| rows(table).pop().expect("a row")));
    }
    assert_eq!(machine.take_faults(), [""; 0]);
    found
}

#[test]
fn stock_perftest_is_met_on_two_ports() {
    for (card, line, messages) in [
        (Card::Mlx5, "write-bw -O -q 3", 120.0),
        (Card::Mlx5, "send-bw -O -c UD", 40.0),
        (Card::Mlx5, "atomic-bw -O -z", 40.0),
        (Card::Mlx5Ib, "read-bw -O -b -z -x 0", 40.0),
        (Card::Mlx5Ib, "send-bw -O --use-srq -x 0", 40.0),
    ] {
        for row in rows_on_two_ports(card, line) {
            assert_eq!(row[..2], [8.0, messages], "{line}");
        }
    }
}

#[test]
fn the_ports_shares_add_up_at_both_ends() {
    for line in [
        "write-bw -O -D 1 --report-per-port",
        "read-bw -O -b -D 1 --report-per-port",
        "send-bw -O -D 1 --report-per-port",
    ] {
        for row in rows_on_two_ports(Card::Mlx5Ib, &format!("{line} -Q 1 -t 4")) {
            let [.., all, _, first, _, second] = row[..] else { panic!("{line}: {row:?}") };
            let adds_up = (all - first - second).abs() < 3e-6;
            assert!(row.len() == 9 && first > 0.0 && second > 0.0 && adds_up, "{line}: {row:?}");
        }
    }
}

/// After the last barrier stock perftest times the processor's clock, which takes seconds on a loaded
/// machine. Here it is stopped for that long, by a relay of the control connection.
#[test]
fn a_timed_ping_pong_waits_for_a_stock_peer_that_starts_late() {
    const EXCHANGES_BEFORE_THE_RUN: usize = 8;
    let Some(machine) = machine(Card::Mlx5, Release::System) else { return };
    for programs in [[Program::Pinwise, Program::Stock], [Program::Stock, Program::Pinwise]] {
        let relay = TcpListener::bind("127.0.0.1:0").unwrap();
        let line = |port: u16| format!("send-lat -D 2 -p {port}");
        let port = free_port();
        let mut server = command(&machine, programs[0], &line(port)).spawn().unwrap();
        wait_until_listening(&mut server, port, || false);
        let mut client = command(&machine, programs[1], &line(relay.local_addr().unwrap().port()));
        let client = client.arg("127.0.0.1").spawn().unwrap();
        let stock = if matches!(programs[0], Program::Stock) { &server } else { &client };
        // `timeout` leads a group of itself and its program.
        let signal = |signal| kill_process_group(Pid::from_child(stock), signal).unwrap();

        let asking = relay.accept().unwrap().0;
        let answering = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let read = |mut from: &TcpStream| {
            let mut record = [0; 512];
            from.read(&mut record).map(|len| record[..len].to_vec()).unwrap()
        };
        // One more exchange ends the test.
        for exchange in 1..=EXCHANGES_BEFORE_THE_RUN + 1 {
            (&answering).write_all(&read(&asking)).unwrap();
            let answer = read(&answering);
            if exchange == EXCHANGES_BEFORE_THE_RUN {
                signal(Signal::STOP);
            }
            (&asking).write_all(&answer).unwrap();
            if exchange == EXCHANGES_BEFORE_THE_RUN {
                thread::sleep(Duration::from_millis(2500));
                signal(Signal::CONT);
            }
        }
        let outputs = [server, client].map(|end| end.wait_with_output().unwrap());
        assert!(outputs.iter().all(|end| end.status.success()), "{programs:?}: {outputs:?}");
    }
}

#[test]
fn stock_perftest_runs_against_itself() {
    let both = [Program::Stock; 2];
    run_pairs(Card::Mlx5, both, &["write-lat", "read-bw", "send-bw --use-srq", "send-lat -c UD"]);
    run_pairs(
        Card::Mlx5Ib,
        both,
        &["write-bw -c UC", "atomic-lat", "send-lat -c UD", "read-lat -e"],
    );
}

#[test]
fn stock_perftest_is_served_on_roce_and_serves_on_infiniband() {
    run_pairs(Card::Mlx5, [Program::Pinwise, Program::Stock], &TESTS);
    run_pairs(Card::Mlx5Ib, [Program::Stock, Program::Pinwise], &TESTS);
}

#[test]
fn stock_perftest_is_met_in_the_other_ways() {
    let lines = ["write-bw -R", "send-lat -c UD", "send-lat -c UD -R", "write-lat -c UC"];
    run_pairs(Card::Mlx5, [Program::Stock, Program::Pinwise], &lines);
    run_pairs(Card::Mlx5Ib, [Program::Pinwise, Program::Stock], &lines);
}

#[test]
fn a_server_that_stays_up_serves_pinwise_and_stock_perftest() {
    for card in [Card::Mlx5, Card::Mlx5Ib] {
        let Some(machine) = machine(card, Release::System) else { return };
        let port = free_port();
        let mut serve = machine.command(env!("CARGO_BIN_EXE_pinwise"));
        serve.args(["bench", "serve", "-p", &port.to_string(), "--perftest", "read-bw -s 8 -n 20"]);
        let mut server = Process::spawn(&mut serve);
        server.wait_for("listening on");
        let others = ["write-bw -R", "read-lat -z", "send-lat -c UD -R", "send-bw -c UC -x 0"];
        let ours = TESTS.iter().chain(&others).map(|line| (Program::Pinwise, *line));
        for (program, line) in ours.chain([(Program::Stock, "read-bw"); 2]) {
            let line = format!("{line} -p {port} 127.0.0.1");
            let output = command(&machine, program, &line).output().unwrap();
            assert!(has_result(&output), "{line}\n{output:?}\n{}", server.stderr());
        }
        assert_eq!(machine.take_faults(), [""; 0]);
    }
}

#[test]
fn every_test_runs_locally_with_every_release() {
    let others = [
        "write-bw --data_validation",
        "read-bw --data_validation -R",
        "send-bw --data_validation",
        "send-bw --use-srq",
        "send-lat -c UD",
        "send-lat -e",
    ];
    let machines = Release::ALL.map(|release| (Card::Mlx5, release));
    for (card, release) in machines.into_iter().chain([(Card::Mlx5Ib, Release::System)]) {
        let Some(machine) = machine(card, release) else { continue };
        for line in TESTS.iter().chain(&others) {
            let output = command(&machine, Program::Pinwise, line).arg("--local").output().unwrap();
            let is_on_card =
                String::from_utf8_lossy(&output.stdout).contains(machine.setup().device());
            assert!(has_result(&output) && is_on_card, "{line} on {}: {output:?}", machine.setup());
        }
        assert_eq!(machine.take_faults(), [""; 0]);
    }
}

#[test]
fn the_header_says_whether_requests_go_through_ibv_wr() {
    let Some(machine) = machine(Card::Mlx5, Release::System) else { return };
    for (line, expected) in [
        ("write-bw", "ON"),
        ("write-bw --use_old_post_send", "OFF"),
        ("write-bw -l 4", "OFF"),
        ("write-bw -c UC", "OFF"),
    ] {
        let output = command(&machine, Program::Pinwise, line).arg("--local").output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        let said = text.lines().find_map(|row| row.split_once("ibv_wr* API"));
        let said = said.and_then(|(_, rest)| rest.split_whitespace().nth(1));
        assert_eq!(said, Some(expected), "{line}: {output:?}");
    }
}
