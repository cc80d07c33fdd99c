//! Traffic in `stat` and in the metrics, and the HTTP server beside scrapers that misbehave.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use pinwise::{Budget, ErrorKind};
use pinwise_ops::{
    metrics::{self, MAX_SCRAPERS, Server},
    stat,
};
use pinwise_runtime::traffic::{MAX_PEERS, Role, Traffic};
use pinwise_testing::{PATIENCE, until};
use serde_json::json;

const SCRAPE: &[u8] = b"GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n";

fn send(server: SocketAddr, request: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(server).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    // The server may close before it has all of a request that it refuses.
    let _ = stream.write_all(request);
    stream
}

/// What comes until the connection ends, by a close or a reset.
fn answer(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8(bytes).unwrap()
}

#[test]
fn a_peers_traffic_shows_in_the_table_the_json_and_the_metrics() {
    let budget = Budget::new(usize::MAX);
    let traffic = Traffic::new("rpc", Role::Server, &budget);
    drop(traffic.meter([192, 0, 2, 7].into()));
    let mut meter = traffic.meter([192, 0, 2, 7].into());
    for micros in [[3; 98].as_slice(), &[100, 3000]].concat() {
        meter.call(Duration::from_micros(micros));
    }
    meter.received(2048);
    meter.sent(5);
    meter.error();
    stat::add_counter("own_things", || 42).unwrap();
    for bad in ["refusals", "Own", "", "own_total"] {
        assert_eq!(stat::add_counter(bad, || 0).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    stat::serve(&budget).unwrap();
    let stat = stat::read(std::process::id()).unwrap();

    let mut buckets = [0; 26];
    buckets[2] = 98;
    buckets[7] = 1;
    buckets[12] = 1;
    let expected = json!([{
        "protocol": "rpc", "role": "server", "peer": "192.0.2.7", "connections": 1, "reconnects": 1,
        "calls": 100, "errors": 1, "received_bytes": 2048, "sent_bytes": 5,
        "latency": {
            "mean_us": 33.94, "p50_us": 4, "p99_us": 128, "sum_ns": 3_394_000, "buckets": buckets,
        },
    }]);
    assert_eq!(json!(stat)["peers"], expected);
    let table = Vec::from_iter(stat.to_string().split_whitespace().map(String::from)).join(" ");
    let row = "192.0.2.7 rpc server 1 1 100 1 2 KiB 5 B 34 us <4 us <128 us";
    assert!(table.contains(row), "{table}");

    let text = metrics::text(&budget).unwrap();
    let labels = r#"protocol="rpc",role="server",peer="192.0.2.7""#;
    for line in [
        format!("pinwise_peer_calls_total{{{labels}}} 100"),
        format!("pinwise_peer_received_bytes_total{{{labels}}} 2048"),
        format!("pinwise_peer_latency_seconds_sum{{{labels}}} 0.003394"),
        format!("pinwise_peer_latency_seconds_bucket{{{labels},le=\"0.000128\"}} 99"),
        format!("pinwise_peer_latency_seconds_bucket{{{labels},le=\"+Inf\"}} 100"),
        "pinwise_own_things_total 42".into(),
    ] {
        assert!(text.lines().any(|ours| ours == line), "no {line} in {text}");
    }
}

#[test]
fn it_answers_scrapes_refuses_the_rest_and_frees_its_port() {
    let budget = Budget::new(1 << 20);
    let server = Server::start("127.0.0.1:0", &budget).unwrap();
    let address = server.local_addr();
    let page = answer(send(address, SCRAPE));
    assert!(page.starts_with("HTTP/1.1 200") && page.contains(metrics::CONTENT_TYPE), "{page}");
    assert!(page.contains("\npinwise_budget_bytes 1048576\n"), "{page}");
    for (request, status) in
        [("GET / HTTP/1.1", "404"), ("POST /metrics HTTP/1.1", "405"), ("\x16\x03\x01", "400")]
    {
        let refusal = answer(send(address, format!("{request}\r\n\r\n").as_bytes()));
        assert!(refusal.starts_with(&format!("HTTP/1.1 {status}")), "{refusal}");
    }
    let endless = format!("GET /metrics HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(1 << 20));
    assert!(!answer(send(address, endless.as_bytes())).contains("pinwise_"));

    budget.set_limit(2 << 20).unwrap();
    until("a fresh page", || answer(send(address, SCRAPE)).contains("budget_bytes 2097152"));
    assert_eq!(Server::start(address, &budget).unwrap_err().kind(), ErrorKind::AddressInUse);
    let _silent = send(address, b"");
    drop(server);
    until("the port", || TcpListener::bind(address).is_ok());
}

#[test]
fn scrapers_that_never_ask_or_never_read_keep_no_other_out() {
    // A page of megabytes, so that it does not all fit a socket's buffers.
    let budget = Budget::new(16 << 20);
    let traffic =
        Traffic::new("a protocol with a long name, for a long page", Role::Server, &budget);
    for n in 0..=MAX_PEERS as u32 {
        traffic.meter(Ipv4Addr::from_bits(0xc612_0000 + n).into()).call(Duration::ZERO);
    }
    let server = Server::start("127.0.0.1:0", &budget).unwrap();
    let address = server.local_addr();
    let first = send(address, b"GET /met");
    let _deaf = Vec::from_iter((0..4).map(|_| send(address, SCRAPE)));
    let _silent = Vec::from_iter((0..2 * MAX_SCRAPERS).map(|_| send(address, b"")));

    let page = answer(send(address, SCRAPE));
    assert_eq!(page.matches("\npinwise_peer_calls_total{").count(), MAX_PEERS + 1);
    assert!(page.contains("peer=\"(others)\""));
    assert_eq!(answer(first), "");
}
