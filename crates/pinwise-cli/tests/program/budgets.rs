//! A budget that is too small is refused at the start, and the one that the error names works.

use pinwise_testing::own_host;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::harness::{Process, pinwise};

const DEVICES: [&str; 2] = ["soft", "shm"];

fn between<'a>(text: &'a str, before: &str, after: &str) -> &'a str {
    let found = text.split_once(before).and_then(|(_, rest)| rest.split_once(after));
    found.unwrap_or_else(|| panic!("no {before:?} in {text}")).0
}

/// Runs `line` with `small`, and returns the option that its refusal asks for.
fn named_budget(line: &str, small: &str) -> String {
    let error = pinwise(&format!("{line} --memory {small}")).fails(&["with `--memory`"]);
    format!("--memory {}M", between(&error, "needs a budget of ", " MiB"))
}

/// Starts a server with the budget that it names when it is given `small`, and returns its address.
fn serve(line: &str, small: &str) -> (Process, String) {
    let mut server = pinwise(&format!("{line} --json {}", named_budget(line, small)));
    server.wait_for("}\n");
    let said: Value = serde_json::from_str(&server.stdout()).unwrap();
    (server, said["listening"][0].as_str().unwrap().into())
}

#[test]
fn an_rpc_server_takes_its_longest_calls_in_the_budget_that_it_names() {
    for (device, small, longest, size) in [
        ("soft", "1M", "1088k", "1M"),
        ("soft", "6.38M", "1088k", "1M"),
        ("soft", "400k", "64k", "60k"),
        ("shm", "1M", "64k", "60k"),
    ] {
        let line = format!("rpc serve -d {device} -l 127.0.0.1:0 --max-message {longest}");
        pinwise(&format!("{line} --memory 100k")).fails(&["or lower `--max-message`"]);
        let (_server, address) = serve(&line, small);
        pinwise(&format!("rpc bench -d {device} -D 50ms -s {size} {address}")).succeeds();
    }
}

#[test]
fn a_call_that_is_too_long_is_explained_without_the_library() {
    let (_server, address) = serve("rpc serve -d soft -l 127.0.0.1:0 --max-message 64k", "100k");
    let bench = pinwise(&format!("rpc bench -d soft -s 65537 {address}"));
    assert!(!bench.fails(&["ERR_CHUNK", "`--max-message`"]).contains("`expect"));
}

#[test]
fn rds_echo_answers_in_the_budget_that_it_names() {
    for (device, small) in [("soft", "1M"), ("shm", "2M")] {
        let host = own_host();
        let _server = serve(&format!("rds echo -d {device} -l {host}:4000"), small);
        let ping = format!("rds ping -d {device} -c 1 -W 60 -I {} {host}", own_host());
        pinwise(&format!("{ping} {}", named_budget(&ping, small))).succeeds();
    }
}

#[test]
fn rds_stress_carries_a_load_in_the_budget_that_it_names() {
    for (device, small, load) in [
        ("soft", "1300k", ""),
        ("shm", "2300k", ""),
        ("soft", "2M", "-q 500001 -a 300001"),
        ("shm", "3500k", "-q 500001 -a 300001"),
        ("soft", "2M", "-t 2 -d 4 -D 100k -I 2"),
    ] {
        let host = own_host();
        let stress = format!("rds stress --device {device} -z");
        let active = format!("{stress} -r {} -s {host} -T 0.1 {load}", own_host());
        let memory = named_budget(&active, small);
        let mut passive = pinwise(&format!("{stress} -r {host} {memory}"));
        passive.wait_for("waiting");
        pinwise(&format!("{active} {memory}")).succeeds();
        passive.succeeds();
    }
    named_budget(&format!("rds stress --device soft -r {}", own_host()), "1M");
}

#[test]
fn a_disk_is_served_in_the_budget_that_its_server_names() {
    let image = NamedTempFile::new().unwrap();
    image.as_file().set_len(1 << 20).unwrap();
    let export = format!("a={}", image.path().display());
    for device in DEVICES {
        // One session's share grows with the budget.
        for sessions in [32, 1] {
            let line = format!("block serve -d {device} -l 127.0.0.1:0 --max-sessions {sessions}");
            let (_server, address) = serve(&format!("{line} {export}"), "100k");
            pinwise(&format!("block info -d {device} rnbd://{address}/a")).succeeds();
        }
    }
}

#[test]
fn pages_and_benchmarks_are_served_in_the_budget_that_their_server_names() {
    for device in DEVICES {
        let (_server, address) =
            serve(&format!("transfer serve -d {device} -l 127.0.0.1:0"), "300k");
        pinwise(&format!("transfer bench -d {device} --pages 1 -s 4k -D 50ms {address}"))
            .succeeds();

        let (_server, address) = serve(&format!("bench serve -d {device} -l 127.0.0.1:0"), "300k");
        let (host, port) = address.split_once(':').unwrap();
        pinwise(&format!("bench write-bw -d {device} -s 64 -n 5 -p {port} {host}")).succeeds();
    }
}

#[test]
fn a_plan_fits_the_budget_that_it_names() {
    let rtrs = "rtrs -c 100 --max-sessions 100 --client-cpus 8";
    for workload in ["-c 100", "rds -c 100", "rpc -c 100", rtrs, "transfer -c 500"] {
        let line = format!("plan {workload} -d soft");
        let mut short = pinwise(&format!("{line} --memory 8M"));
        assert_eq!(short.status(), Some(1), "{line}");
        let table = short.stdout();
        let memory = between(between(&table, "process's budget", "\n"), "raise it with `", "`");
        pinwise(&format!("{line} {memory}")).succeeds();
    }
}
