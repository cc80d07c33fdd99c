//! `pinwise transfer`, on `soft`.

use std::{
    io::{Read, Write},
    net::TcpStream,
    process::Command,
    time::Duration,
};

use pinwise_gpu_stand_in as stand_in;
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{PROGRAM, Process, pinwise, wait_for};

fn address_of(server: &mut Process) -> String {
    server.wait_for("}\n");
    let said: Value = serde_json::from_str(&server.stdout()).unwrap();
    said["listening"][0].as_str().unwrap().into()
}

fn serve(options: &str) -> (Process, String) {
    let mut server = pinwise(&format!("transfer serve -l 127.0.0.1:0 -d soft --json {options}"));
    let address = address_of(&mut server);
    (server, address)
}

fn bench(address: &str, options: &str) -> Process {
    pinwise(&format!("transfer bench {address} -d soft {options}"))
}

#[test]
fn bench_verifies_writes_and_reads_of_any_shape() {
    let (server, address) = serve("");
    server.stderr().find("only this host").expect("a note");
    for (options, op, page_bytes, depth) in [
        ("--pages 32", "write", 65536, 1),
        ("--op READ --pages 1000 -s 4097 --depth 3", "read", 4097, 3),
        ("--pages 1 --page-size 1 --depth 64", "write", 1, 64),
    ] {
        let report = bench(&address, &format!("-D 50ms --json {options}")).json();
        assert_eq!(report["op"], op);
        assert_eq!(report["page_bytes"], page_bytes);
        assert_eq!(report["verified_transfers"], 2 * depth);
        assert!(report["transfers"].as_u64() >= Some(depth), "{report}");
        assert!(report["paths"][0]["bytes"].as_u64() >= Some(3 * page_bytes), "{report}");
    }
    let report = bench(&address, "-D 50ms --pages 8 --verify --json").json();
    assert_eq!(report["verified_transfers"], report["transfers"].as_u64().unwrap() + 2);
    assert!(bench(&address, "-D 50ms --pages 8").succeeds().contains(" writes of 8 x 64"));
    server.signal(Signal::TERM);
    server.succeeds();
    bench(&address, "").fails(&[&address, "transfer serve"]);
}

#[test]
fn a_server_bounds_its_clients_and_takes_their_pages_back() {
    let (mut server, address) = serve("--memory 32M --max-clients 1 --handshake-timeout 100 -v");
    bench(&address, "--pages 40 -s 1M").fails(&["the server says", "budget"]);
    bench(&address, "--pages 1 -s 1 --depth 1025").fails(&["1024"]);

    let mut stray = TcpStream::connect(&address).unwrap();
    server.wait_for("a client has failed");
    bench(&address, "--pages 1").fails(&["--max-clients"]);
    stray.write_all(b"GET / HTTP/1.0\n").unwrap();
    let mut answers = String::new();
    stray.read_to_string(&mut answers).unwrap();
    assert!(answers.contains("not `pinwise transfer`"), "{answers}");

    // This one is killed with most of the budget, which the next needs.
    let charged = || {
        let stat = pinwise(&format!("stat {} --json", server.pid())).json();
        stat["peak_bytes"].as_u64().unwrap()
    };
    let killed = bench(&address, "--pages 20 -s 1M -D 3600");
    wait_for("its pages", || (charged() > 20 << 20).then_some(()));
    killed.signal(Signal::KILL);
    wait_for("room", || {
        (bench(&address, "--pages 20 -s 1M -D 1ms").status() == Some(0)).then_some(())
    });
}

#[test]
fn a_caller_that_never_asks_for_pages_loses_its_place_at_the_handshakes_timeout() {
    let (_server, address) = serve("--handshake-timeout 100ms");
    let mut stray = TcpStream::connect(&address).unwrap();
    stray.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let mut answers = String::new();
    stray.read_to_string(&mut answers).unwrap();
    assert!(answers.contains("timed out"), "{answers}");
}

#[test]
fn the_oldest_caller_that_has_not_asked_for_pages_makes_way() {
    let (mut server, address) = serve("--max-handshakes 2 --handshake-timeout 3600");
    let mut strays = [(); 3].map(|()| TcpStream::connect(&address).unwrap());
    let mut answers = String::new();
    strays[0].read_to_string(&mut answers).unwrap();
    assert!(answers.contains("--max-handshakes"), "{answers}");
    server.wait_for("flag=--max-handshakes");

    // A client takes the place of the second, and the third keeps its own.
    bench(&address, "--pages 1 -D 1ms").succeeds();
    strays[1].read_to_string(&mut answers).unwrap();
    assert_eq!(answers.matches("--max-handshakes").count(), 2, "{answers}");
    strays[2].write_all(b"\n").unwrap();
    strays[2].read_to_string(&mut answers).unwrap();
    assert!(answers.contains("not `pinwise transfer`"), "{answers}");
}

#[test]
fn allow_keeps_tickets_from_other_networks() {
    let (_server, address) = serve("--allow 192.0.2.0/24");
    bench(&address, "--pages 1").fails(&["127.0.0.1 is not admitted", "--allow"]);
}

#[test]
fn pages_may_be_in_a_gpu_at_either_end() {
    let run = |line: &str| {
        let mut command = Command::new(PROGRAM);
        command.args(line.split(' ')).args(["-d", "soft", "--json"]);
        if !stand_in::wants_real_gpu() {
            command.env("LD_LIBRARY_PATH", stand_in::folder());
        }
        Process::spawn(&mut command)
    };
    let mut server = run("transfer serve -l 127.0.0.1:0 --gpu cuda:0");
    let address = address_of(&mut server);
    for options in ["--op write", "--op read --gpu CUDA", "--op write --gpu cuda:0"] {
        let report = run(&format!("transfer bench {address} -D 50ms --pages 16 {options}")).json();
        assert_eq!(report["gpu"].is_string(), options.contains("--gpu"));
    }
}
