//! `pinwise rpc`, `pinwise plan rpc` and `pinwise nfs gateway`, on `soft`.

use std::net::TcpListener;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Process, pinwise};

fn listening(line: &str) -> (Process, String, Value) {
    let mut server = pinwise(&format!("{line} -d soft --json"));
    server.wait_for("}\n");
    let said: Value = serde_json::from_str(&server.stdout()).unwrap();
    (server, said["listening"][0].as_str().unwrap().into(), said)
}

#[test]
fn a_server_answers_pings_and_stat_until_it_is_told_to_end() {
    let (server, address, _) = listening("rpc serve --listen [::1]:0 --inline 8KiB --credits 1");
    let ping = |options| pinwise(&format!("rpc ping {address} -d soft -i 0 {options}"));
    let report = ping("-c 4 --connections 2 --inline 16k --json").json();
    for (key, value) in [("answered", 8), ("credits", 1), ("call_inline_bytes", 8192)] {
        assert_eq!(report[key], value, "{report}");
    }
    assert!(report["min_us"].as_f64().unwrap() <= report["median_us"].as_f64().unwrap());
    let mut endless = ping("-c 0");
    endless.wait_for("reply 5 ");
    endless.signal(Signal::INT);
    assert!(endless.succeeds().contains(" calls on soft"));
    assert!(ping("").succeeds().contains("answered 3 of 3 calls on soft"));
    ping("--program nfs").fails(&["does not offer the program"]);
    ping("--program-version 2").fails(&["only versions 1 to 1"]);
    ping("--inline 1500").fails(&["whole number of KiB"]);
    assert!(
        pinwise(&format!("stat {} --json", server.pid())).json()["peak_bytes"].as_u64() > Some(0)
    );
    server.signal(Signal::TERM);
    server.succeeds();
    ping("").fails(&[&address]);
    pinwise("rpc serve -d soft --listen 127.0.0.1:0 --memory 4M")
        .fails(&["needs a budget of 7 MiB, and the budget is 4 MiB"]);
}

#[test]
fn bench_runs_each_procedure() {
    let (_server, address, _) = listening("rpc serve --listen 127.0.0.1:0 --memory 32M");
    let bench =
        |options| pinwise(&format!("rpc bench {address} -d soft -D 100ms --depth 8 {options}"));
    for (options, procedure, size) in [
        ("--json", "null", 0),
        ("--json -s 4097", "echo", 4097),
        ("--json --procedure READ -s 1M", "read", 1 << 20),
        ("--json --procedure write --connections 3", "write", 65536),
    ] {
        let report = bench(options).json();
        assert_eq!(
            (&report["procedure"], &report["size_bytes"]),
            (&procedure.into(), &size.into())
        );
        assert!(report["calls"].as_u64() >= Some(8) && report["reconnects"] == 0, "{report}");
    }
    bench("-s 2M").fails(&["2097152", "1048576"]);
    bench("--procedure null -s 8").fails(&["no --size"]);
    bench("--procedure write --program nfs").fails(&["only null calls"]);
}

#[test]
fn allow_keeps_other_networks_out() {
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    let gateway =
        format!("nfs gateway --server {} --listen 127.0.0.1:0", upstream.local_addr().unwrap());
    assert_eq!(listening(&gateway).2["allow"], serde_json::json!(["127.0.0.0/8", "::1/128"]));
    for line in [&gateway, "rpc serve --listen 127.0.0.1:0"] {
        let (_server, address, _) = listening(&format!("{line} --allow 192.0.2.0/24,127.0.0.9"));
        pinwise(&format!("rpc ping {address} -d soft")).fails(&["rejected"]);
    }
}

#[test]
fn a_plan_follows_the_load_and_matches_a_trial() {
    let plan =
        |options| pinwise(&format!("plan rpc -d soft --memory 1G -c 100 --json {options}")).json();
    let charged = |plan: &Value| plan["charged_bytes"].as_u64().unwrap();
    let idle = plan("--busy 0 --try");
    let busy = plan("--busy 10");
    let clients = plan("--client --busy 10");
    assert_eq!(charged(&idle), charged(&idle["trial"]));
    assert!(charged(&idle) < 100 * (128 << 10));
    assert!([busy, clients].iter().all(|plan| charged(plan) > 10 * 64 * (64 << 10)));
}
