//! `pinwise bench serve`, and its clients.

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

use pinwise_bench::Test;
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Process, called, client, pinwise, rows, wait_for};

const CLIENT_VERSION: &[u8; 16] = b"6.06\0pinwise\0\x01\0\0";

/// A server on `soft`, and its port.
fn serve(options: &str) -> (Process, u16) {
    let mut server = pinwise(&format!("bench serve -d soft -l 127.0.0.1:0 --json -v {options}"));
    server.wait_for("budget_bytes");
    let announced: Value = wait_for("the port", || serde_json::from_str(&server.stdout()).ok());
    let address = announced["listening"][0].as_str().unwrap();
    (server, address.rsplit_once(':').unwrap().1.parse().unwrap())
}

/// A client in the middle of a run.
fn running(line: &str, port: u16) -> Process {
    let mut client = client(&format!("{line} -D 1000 -e"), port);
    client.wait_for("remote address");
    client
}

/// A connection that has asked for a `write-bw` with these options, in JSON.
fn ask(port: u16, options: &str) -> TcpStream {
    let request = format!(
        r#"{{"test":"write-bw","device":"soft","is_routed":true,"forces_ethernet":false,"options":{{{options}}}}}"#
    );
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    exchange(&mut stream, CLIENT_VERSION);
    stream.write_all(&(request.len() as u16).to_be_bytes()).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

fn exchange(stream: &mut TcpStream, record: &[u8]) {
    stream.write_all(record).unwrap();
    stream.read_exact(&mut vec![0; record.len()]).unwrap();
}

fn rest(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    let _ = stream.read_to_end(&mut bytes);
    String::from_utf8_lossy(&bytes).into_owned()
}

#[test]
fn every_test_runs_with_its_clients_options() {
    let (server, port) = serve("");
    let plain = Test::all().flat_map(|test| [format!("{test}"), format!("{test} -R")]);
    let others = [
        "write-bw -b -q 4 --threads 2 --mr_per_qp",
        "send-bw --reversed --use-srq -q 2 -r 8",
        "send-bw -R -q 3 --threads 2 --data_validation",
        "write-bw --write_with_imm -z --crc",
        "atomic-bw -A CMP_AND_SWAP --data_validation",
    ];
    let lines = Vec::from_iter(plain.chain(others.map(String::from)));
    for batch in lines.chunks(2) {
        let clients = batch.iter().map(|line| client(&format!("{line} -s 8 -n 20 --json"), port));
        for client in Vec::from_iter(clients) {
            let report = client.json();
            let queue_pairs = report["settings"]["queue_pairs"].as_u64().unwrap();
            assert_eq!(report["results"][0]["iterations"], 20 * queue_pairs, "{report}");
        }
    }
    let table = called(&format!("ib_read_bw -d soft -a -n 5 -p {port} 127.0.0.1")).succeeds();
    assert_eq!(rows(&table).len(), 23);

    let stat = wait_for("the last test to be counted", || {
        let stat = pinwise(&format!("stat {} --json", server.pid())).json();
        (stat["peers"][0]["calls"] == lines.len() + 1).then_some(stat)
    });
    assert_eq!(stat["peers"][0]["errors"], 0);
    server.signal(Signal::TERM);
    server.succeeds();
}

#[test]
fn what_is_past_a_limit_is_refused_with_the_reason() {
    let (server, port) = serve("--memory 16M --max-duration 1m");
    for (options, words) in [
        ("-s 8M", ["at most 7.", "the server's --memory"]),
        ("-q 1000 --threads 1000", ["1000 threads", "lower --threads"]),
        ("-D 60", ["-D 60 does not fit the 60s", "--max-duration"]),
        ("--use_hugepages", ["huge pages", "--allow-huge-pages"]),
    ] {
        client(&format!("write-bw {options}"), port).fails(&words);
    }
    for (options, words) in [
        (r#""cuda":0"#, "--allow-gpus"),
        (r#""map_file":"x""#, "unknown field `map_file`"),
        (r#""cores":[0]"#, "unknown field `cores`"),
        (r#""queue_pairs":16385"#, "from 1 to 16384"),
    ] {
        let answer = rest(ask(port, options));
        assert!(answer.contains(words), "{answer}");
    }
    client("write-bw -s 1M -n 5", port).succeeds();
    assert!(server.stderr().contains("refused a test"), "{}", server.stderr());
}

#[test]
fn a_clients_file_is_its_own() {
    let (server, port) = serve("");
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(1 << 20).unwrap();
    let _client = running(&format!("write-bw -s 8 --mmap {}", file.path().display()), port);
    let maps = fs::read_to_string(format!("/proc/{}/maps", server.pid())).unwrap();
    assert!(!maps.contains(file.path().to_str().unwrap()));
}

#[test]
fn only_admitted_hosts_are_served_or_sent_to() {
    let (server, port) = serve("--allow 127.0.0.1");
    for manager in ["", "-z"] {
        client(&format!("write-bw --bind_source_ip 127.0.0.9 {manager}"), port)
            .fails(&["127.0.0.9 is not on its allow list", "--allow"]);
    }
    let mut stream = ask(port, "");
    for record in [&4096u32.to_be_bytes()[..], &64u32.to_be_bytes(), b"5\0", &[0; 512]] {
        exchange(&mut stream, record);
    }
    let gid = "00:00:00:00:00:00:00:00:00:00:ff:ff:7f:00:00:09";
    // On `soft`, a key's LID is the TCP port to dial.
    let bystander = TcpListener::bind("127.0.0.9:0").unwrap();
    let lid = bystander.local_addr().unwrap().port();
    let key = format!("{lid:04x}:0001:000011:000001:00000001:0000000000001000:{gid}:00000000:\0");
    exchange(&mut stream, key.as_bytes());
    let answer = rest(stream);
    assert!(answer.contains("127.0.0.9, which is not admitted"), "{answer}");
    bystander.set_nonblocking(true).unwrap();
    assert!(bystander.accept().is_err());
    let stat = pinwise(&format!("stat {} --json", server.pid())).json();
    let mut refusals = stat["refused_connections"].as_array().unwrap().iter();
    assert!(refusals.any(|row| row["limit"] == "allow" && row["count"] != 0), "{stat}");
}

#[test]
fn idle_stopped_killed_and_greedy_clients_cost_only_themselves() {
    let (_server, port) = serve("--memory 32M --max-clients 6 --max-clients-per-host 3");
    let _silent = [(); 50].map(|()| TcpStream::connect(("127.0.0.1", port)).unwrap());
    let greedy = running("write-bw -s 8M -t 1", port);
    greedy.signal(Signal::STOP);
    client("write-bw -s 4M", port).fails(&["other clients leave it", "try again later"]);
    let stopped = [(); 2].map(|()| {
        let client = wait_for("a place", || {
            let client = client("send-bw -s 8 -D 1000 -e", port);
            wait_for("the client", || {
                let runs = client.stdout().contains("remote address");
                (runs || client.stderr().contains("error")).then_some(runs)
            })
            .then_some(client)
        });
        client.signal(Signal::STOP);
        client
    });
    client("read-lat", port).fails(&["3 clients from 127.0.0.1", "--max-clients-per-host"]);
    client("write-bw -n 5 --bind_source_ip 127.0.0.2", port).succeeds();

    drop((greedy, stopped));
    wait_for("the killed clients' shares", || {
        (client("write-bw -s 8M -n 5", port).status() == Some(0)).then_some(())
    });
}

#[test]
fn a_client_is_cut_off_once_it_has_had_its_time() {
    let (_server, port) = serve("--max-duration 1s");
    let endless =
        ["write-bw --run_infinitely", "send-lat -n 4000000000", "send-bw -n 4000000000 -R"];
    for client in endless.map(|line| client(&format!("{line} -s 8 -e"), port)) {
        client.fails(&["the test has had the 1s"]);
    }
}

#[test]
fn a_signal_lets_short_tests_finish_and_fails_the_rest() {
    let (server, port) = serve("");
    let long = running("read-bw -s 8", port);
    let mut short = client("read-bw -s 8 -D 1 -e", port);
    short.wait_for("remote address");
    server.signal(Signal::TERM);
    short.succeeds();
    long.fails(&["shutting down"]);
    server.succeeds();
}

#[test]
fn stock_perftest_is_refused_in_the_log_unless_its_test_is_named() {
    let (mut server, port) = serve("");
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.write_all(b"6.06\0\0\0\0\0\0\0\0\0\0\0\0").unwrap();
    assert_eq!(rest(stream), "");
    server.wait_for("perftest 6.06, which does not say what test it runs");
    pinwise("bench serve -d soft --perftest links").fails(&["--perftest"]);
}
