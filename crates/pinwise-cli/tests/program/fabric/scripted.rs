//! The program against a leader or agents that follow a script, and so can lie or be thousands.

use std::{
    env, fs,
    io::{ErrorKind, Read, Write},
    net::{IpAddr, Ipv4Addr, TcpListener, TcpStream},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::{
    assert_has, parse,
    servers::{report, serve},
    suspects,
};
use crate::harness::{PROGRAM, Process, pinwise};

fn send(mut stream: &TcpStream, message: &Value) -> Option<()> {
    let body = message.to_string();
    stream.write_all(&[&(body.len() as u32).to_be_bytes(), body.as_bytes()].concat()).ok()
}

fn receive(mut stream: &TcpStream) -> Option<Value> {
    let mut header = [0; 4];
    stream.read_exact(&mut header).ok()?;
    let mut body = vec![0; u32::from_be_bytes(header) as usize];
    stream.read_exact(&mut body).ok()?;
    serde_json::from_slice(&body).ok()
}

fn reply(stream: &TcpStream) -> Value {
    std::iter::from_fn(|| receive(stream)).find(|reply| reply != "Beat").unwrap()
}

pub(super) fn ask(stream: &TcpStream, order: Value) -> Value {
    send(stream, &order).unwrap();
    reply(stream)
}

fn greet(server: &str, version: u8) -> TcpStream {
    let mut stream = TcpStream::connect(server).unwrap();
    stream.write_all(&[b"pinwise-fabric\0", &[version][..]].concat()).unwrap();
    stream
}

/// Its measurements would outlast the agent's patience with a silent leader, but for `window_bytes`.
pub(super) fn begin(server: &str) -> TcpStream {
    let stream = greet(server, 1);
    let seconds = |count: u32| json!({"secs": count, "nanos": 0});
    let plan = json!({
        "devices": [], "duration": seconds(60), "window_bytes": 1 << 20, "timeout": seconds(20)
    });
    assert_has(ask(&stream, json!({"Begin": plan})), "Begun");
    stream
}

pub(super) fn open(cards: &[u16], peer: &str) -> Value {
    json!({"Open": {"cards": cards, "peer": peer, "sends": true, "retest": false}})
}

/// On `soft` the LID is a TCP port.
pub(super) fn end_at(ip: impl Into<IpAddr>, lid: u16) -> Value {
    let address = pinwise::Address::new(lid, Some(ip.into().into()), 1, 1);
    json!({"route": {"Direct": address.to_bytes()}, "buffer": pinwise::Remote::default().to_bytes()})
}

#[test]
fn a_server_sends_nothing_to_an_address_that_it_does_not_admit() {
    let (_server, address) = serve("--allow 127.0.0.1");
    let bystander = TcpListener::bind("127.0.0.9:0").unwrap();
    let end = end_at(Ipv4Addr::new(127, 0, 0, 9), bystander.local_addr().unwrap().port());
    let leader = begin(&address);
    assert_has(ask(&leader, open(&[0], "127.0.0.9")), "--allow does not admit 127.0.0.9");
    assert_has(ask(&leader, open(&[0], "127.0.0.1")), "Direct");
    assert_has(ask(&leader, json!({"Connect": [end]})), "--allow does not admit 127.0.0.9");
    assert_has(ask(&leader, json!({"Send": {"links": [true], "spins": true}})), "Unreachable");
    bystander.set_nonblocking(true).unwrap();
    assert_eq!(bystander.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn a_server_refuses_bad_orders_and_goes_on() {
    let (_server, address) = serve("");
    for (order, cause) in [
        (open(&[0; 9], "127.0.0.1"), "more than 8 links"),
        (open(&[7], "127.0.0.1"), "a card that cannot be used"),
        (json!({"Check": [4_000_000_000u32]}), "other links than are open"),
    ] {
        assert_has(ask(&begin(&address), order), cause);
    }
    assert_has(receive(&greet(&address, 9)).unwrap(), "version 9 of the protocol");
}

#[test]
fn a_measurement_ends_once_it_has_moved_enough() {
    let (_server, address) = serve("");
    let sender = begin(&address);
    let receiver = begin(&address);
    let mut order = open(&[0], "127.0.0.1");
    let from = ask(&sender, order.clone());
    order["Open"]["sends"] = false.into();
    let to = ask(&receiver, order);
    send(&receiver, &json!({"Connect": [from["Opened"][0]["Ok"]]})).unwrap();
    assert_has(ask(&sender, json!({"Connect": [to["Opened"][0]["Ok"]]})), "Ok");
    assert_has(reply(&receiver), "Ok");
    let sent = ask(&sender, json!({"Send": {"links": [true], "spins": false}}));
    assert_eq!(sent["Sent"][0][0]["Ok"]["written"], 512 << 10, "{sent}");
    assert_eq!(ask(&receiver, json!({"Check": [512 << 10]}))["Checked"][0][0], true);
}

#[test]
fn a_host_that_beats_and_never_opens_its_cards_has_hung() {
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [a, b] = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
    for listener in listeners {
        thread::spawn(move || act(&listener, 0, |_, reply| *reply = json!("Beat")));
    }
    let started = Instant::now();
    let report = report(pinwise(&format!("fabric test --json --timeout 0.5 --hosts {a},{b}")));
    assert_eq!(suspects(&report), ["0 hung", "1 hung"]);
    assert!(started.elapsed() < Duration::from_secs(100), "it was given the time for GPUs");
}

/// An agent with eight cards, whose every link has the same speed. `lie` may change each reply.
fn act(listener: &TcpListener, rank: usize, lie: fn(usize, &mut Value)) -> Option<()> {
    let (mut stream, _) = listener.accept().ok()?;
    stream.set_nodelay(true).ok()?;
    stream.read_exact(&mut [0; 16]).ok()?;
    send(&stream, &json!("Beat"))?;
    let mut links = 0;
    loop {
        let order = receive(&stream).filter(|order| order != "Done")?;
        let name = order.as_object().and_then(|order| order.keys().next());
        let mut reply = match name.map_or("Beat", String::as_str) {
            "Begin" => {
                let card = |n| json!({"device": format!("card{n}"), "kind": "InfiniBand"});
                let cards: Vec<_> = (0..8).map(card).collect();
                let host = json!({"name": "", "machine": rank, "cards": cards});
                json!({"Begun": {"host": host, "is_fallback": false, "core_set": rank, "cores": 1}})
            }
            "Open" => {
                links = order["Open"]["cards"].as_array()?.len();
                json!({"Opened": vec![json!({"Ok": end_at(Ipv4Addr::LOCALHOST, 1)}); links]})
            }
            "Connect" => json!({"Connected": vec![json!({"Ok": null}); links]}),
            "Send" => {
                let measured = json!({"bytes_per_second": 48e9, "latency_us": 2.0, "written": 8});
                json!({"Sent": [vec![json!({"Ok": measured}); links], []]})
            }
            "Check" => json!({"Checked": [vec![true; links], []]}),
            _ => json!("Beat"),
        };
        lie(rank, &mut reply);
        send(&stream, &reply)?;
    }
}

/// Leads that many scripted agents, with a low soft limit on descriptors.
fn lead(count: usize, lie: fn(usize, &mut Value)) -> Value {
    pinwise_bench::raise_descriptor_limit();
    let mut hosts = String::new();
    for rank in 0..count {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        hosts += &format!("{}\n", listener.local_addr().unwrap());
        let agent = thread::Builder::new().stack_size(256 << 10);
        agent.spawn(move || act(&listener, rank, lie)).unwrap();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, hosts).unwrap();
    let line =
        r#"ulimit -Sn 32; exec "$0" fabric test --json --wait 60 --timeout 60 --hostfile "$1""#;
    let mut leader =
        Process::spawn(Command::new("sh").args(["-c", line, PROGRAM]).arg(file.path()));
    leader.status();
    assert!(!leader.stdout().is_empty(), "{}", leader.stderr());
    parse(&leader.stdout())
}

#[test]
fn a_leader_has_more_hosts_than_its_soft_limit_on_descriptors() {
    let count = env::var("PINWISE_TEST_HOSTS").map_or(34, |count| count.parse().unwrap());
    let report = lead(count, |_, _| {});
    assert_eq!(report["verdict"], "healthy");
    assert_eq!(report["hosts"].as_array().unwrap().len(), count);
}

#[test]
fn an_agent_s_word_counts_only_against_itself() {
    let report = lead(10, |rank, reply| {
        let (pointer, value) = match rank {
            1 => ("/Opened", json!([])),
            2 => ("/Sent/0/0/Ok/bytes_per_second", json!(-1)),
            3 => ("/Connected", json!("\u{1b}[2J")),
            4 => ("/Sent/1", json!([{"card": 900, "counter": "symbol_error", "by": u64::MAX}])),
            5 => ("/Begun/host/cards/1/device", json!("card0")),
            _ => return,
        };
        if let Some(place) = reply.pointer_mut(pointer) {
            *place = value;
        }
    });
    let mut found = suspects(&report);
    found.sort();
    assert_eq!(found, ["1 failed", "2 failed", "3 failed", "5 failed"]);
}
