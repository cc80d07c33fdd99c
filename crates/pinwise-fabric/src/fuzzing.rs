//! What the fuzz target runs: a real agent and a real leader, each against honest messages with a few
//! bytes changed.

use std::{
    io::{Read, Write},
    net::{IpAddr, Ipv4Addr, TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use pinwise::{Address, Remote};
use serde::Serialize;

use crate::{
    Config, Hosts, Observer, Plan, Stage,
    agent::{Bounds, serve_leader},
    hosts,
    job::{Answer, Claim, Job},
    lead, output,
    rules::{Card, Host, Settings},
    wire::{self, Description, End, GREETING, Measured, Order, Reply, Rise, Route},
};

const HOME: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// A changed time may be an hour, so both ends are stopped after this.
const RUN_TIME: Duration = Duration::from_millis(500);

/// Nothing panics or hangs, and no text for people has a control character.
pub fn run(bytes: &[u8]) {
    match hosts::parse(&String::from_utf8_lossy(bytes)) {
        Ok(names) => assert_printable(&names.concat()),
        Err(error) => assert_printable(&format!("{error:#}")),
    }
    launcher(bytes);
    let _ = wire::decode::<Claim>(bytes);
    let _ = wire::decode::<Answer>(bytes);
    match bytes.split_first() {
        Some((choice, changes)) if choice % 2 == 0 => agent(changes),
        Some((_, changes)) => leader(changes),
        None => {}
    }
}

/// One launcher's variables, of which the first byte picks one to have the other bytes as its value.
fn launcher(bytes: &[u8]) {
    const LAUNCHERS: [&str; 3] = [
        "RANK=1 WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=29500",
        "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=a[1-4] SLURMD_NODENAME=a2",
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_MCA_orte_hnp_uri=1.0;tcp://127.0.0.1:1 \
         OMPI_MCA_orte_node_regex=a[1:1-4]@0(4) PMIX_NAMESPACE=prterun-a-1@1 PMIX_SERVER_URI2=1.1;",
    ];
    let Some((&choice, value)) = bytes.split_first() else { return };
    let words = LAUNCHERS[usize::from(choice % 3)].split(' ');
    let mut variables = Vec::from_iter(words.filter_map(|word| word.split_once('=')));
    let value = String::from_utf8_lossy(value);
    let changed = usize::from(choice / 3) % variables.len();
    variables[changed].1 = &value;
    let get = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
    match Job::from_variables(&get) {
        Ok(job) => assert!(job.is_none_or(|job| job.rank < job.size)),
        Err(error) => assert_printable(&format!("{error:#}")),
    }
}

fn assert_printable(text: &str) {
    assert!(!text.contains(|letter: char| letter.is_control() && letter != '\n'), "{text:?}");
}

/// Sends a message, after each of `changes` that names its `number`: that, a place and a byte.
fn send(
    mut stream: &TcpStream,
    message: &impl Serialize,
    number: u8,
    changes: &[u8],
) -> Option<()> {
    let mut frame = wire::encode(message);
    for &[named, at, byte] in changes.as_chunks().0 {
        if let Some(old) = frame.get_mut(4 + usize::from(at)).filter(|_| named % 16 == number % 16)
        {
            *old = byte;
        }
    }
    stream.write_all(&frame).ok()
}

fn receive<T: serde::de::DeserializeOwned>(mut stream: &TcpStream) -> Option<T> {
    let mut header = [0; 4];
    stream.read_exact(&mut header).ok()?;
    let mut body = vec![0; wire::body_len(header, wire::MAX_MESSAGE_BYTES).unwrap()];
    stream.read_exact(&mut body).ok()?;
    Some(wire::decode(&body).unwrap())
}

fn plan() -> Plan {
    Plan {
        devices: vec![pinwise::Device::SOFT.to_owned()],
        gpus: None,
        gid_index: None,
        tos: Some(32),
        duration: Duration::from_millis(1),
        window_bytes: None,
        timeout: Duration::from_millis(100),
    }
}

fn end() -> End {
    let address = Address::new(9, Some(HOME.into()), 1, 1);
    End { route: Route::Direct(address.to_bytes()), buffer: Remote::default().to_bytes() }
}

/// The agent gets as far as its allow list, which admits the peer's host and then no QP.
fn agent(changes: &[u8]) {
    let listener = TcpListener::bind((HOME, 0)).unwrap();
    let leader = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let peer = Ipv4Addr::new(127, 0, 0, 2).into();
    let open = |sends| Order::Open { cards: vec![0, 0], peer, sends, retest: false };
    let orders = [
        Order::Begin(plan()),
        open(true),
        Order::Connect(vec![None, None]),
        Order::Send { links: vec![true, false], spins: true },
        open(false),
        Order::Check(vec![524_288, 100]),
        open(true),
        Order::Connect(vec![Some(end()), None]),
        Order::Done,
    ];
    let script = move || {
        for (order, number) in orders.iter().zip(0..) {
            send(&leader, order, number, changes)?;
            while receive::<Reply>(&leader)? == Reply::Beat {}
        }
        Some(())
    };
    thread::scope(|scope| {
        scope.spawn(script);
        let end = Instant::now() + RUN_TIME;
        let admits = |ip| ip == peer && changes.len() % 8 != 7;
        let is_stopped = || Instant::now() > end;
        let bounds = Bounds { cards: None, gpus: false, admits: &admits, is_stopped: &is_stopped };
        if let Err(error) = serve_leader(listener.accept().unwrap().0, GREETING, bounds) {
            assert_printable(&format!("{error:#}"));
        }
    });
}

struct Deadline(Instant);

impl Observer for Deadline {
    fn progress(&self, _: Stage) {}

    fn tick(&self) -> bool {
        Instant::now() < self.0
    }
}

fn answer(listener: &TcpListener, machine: u64, changes: &[u8]) -> Option<()> {
    let (mut stream, _) = listener.accept().ok()?;
    stream.set_nodelay(true).ok()?;
    stream.read_exact(&mut [0; 16]).ok()?;
    send(&stream, &Reply::Beat, 0, &[])?;
    let card = Card { device: "card".into(), bits_per_second: Some(8000), ..Card::default() };
    let host = Host { name: "host".into(), machine, cards: vec![card] };
    let measured = Measured { bytes_per_second: 1000.0, latency_us: 2.5, written: 512 };
    let rises = vec![Rise { card: 0, counter: "retry".into(), by: 10 }];
    for number in 0..=u8::MAX {
        let reply = match receive(&stream)? {
            Order::Beat => Reply::Beat,
            Order::Begin(_) => {
                Reply::Begun(Description { host: host.clone(), ..Description::default() })
            }
            Order::Open { .. } => Reply::Opened(vec![Ok(end())]),
            Order::Connect(_) => Reply::Connected(vec![Ok(())]),
            Order::Send { .. } => Reply::Sent(vec![Ok(measured)], rises.clone()),
            Order::Check(_) => Reply::Checked(vec![true], rises.clone()),
            Order::Done => break,
        };
        send(&stream, &reply, number, changes)?;
    }
    Some(())
}

/// The first of three agents lies.
fn leader(changes: &[u8]) {
    let listeners = [(); 3].map(|()| TcpListener::bind((HOME, 0)).unwrap());
    let names = listeners.each_ref().map(|listener| listener.local_addr().unwrap().to_string());
    let config =
        Config { plan: plan(), settings: Settings::default(), wait: RUN_TIME, allow: Vec::new() };
    thread::scope(|scope| {
        for (listener, machine) in listeners.iter().zip(0..) {
            scope
                .spawn(move || answer(listener, machine, if machine == 0 { changes } else { &[] }));
        }
        let deadline = Deadline(Instant::now() + RUN_TIME);
        if let Ok(report) = lead(Hosts::Servers { names: &names, port: 0 }, &config, &deadline) {
            assert_printable(&output::text(&report));
            output::write_json(&report, std::io::sink()).unwrap();
        }
        // An agent that the leader has not reached still waits for a connection.
        for name in &names {
            let _ = TcpStream::connect(name);
        }
    });
}

#[cfg(test)]
mod tests {
    #[test]
    fn changed_digits_harm_neither_end() {
        let mut random = fastrand::Rng::with_seed(17);
        for choice in 0..24 {
            let change = |_| [random.u8(..16), random.u8(..120), random.u8(b'0'..=b'9')];
            let changes: Vec<u8> = (0..choice / 6).flat_map(change).collect();
            super::run(&[&[choice][..], &changes].concat());
        }
    }
}
