//! `--hosts`, with a `pinwise bench serve` on loopback for each.

use std::{fs, net::TcpListener, path::Path, process::Command};

use pinwise_gpu_stand_in as stand_in;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{QUICK, assert_has, directions_passed, parse, suspects};
use crate::{
    docs::{can_isolate, isolated},
    harness::{PROGRAM, Process, pinwise, wait_for},
};

/// A server with the stand-in as its GPUs' driver, and its address.
pub(super) fn serve(options: &str) -> (Process, String) {
    let mut command = Command::new(PROGRAM);
    command.args(format!("bench serve -d soft -l 127.0.0.1:0 --json {options}").split_whitespace());
    let server = Process::spawn(command.env("LD_LIBRARY_PATH", stand_in::folder()));
    let announced: Value = wait_for("the port", || serde_json::from_str(&server.stdout()).ok());
    (server, announced["listening"][0].as_str().unwrap().to_owned())
}

fn list(servers: &[(Process, String)]) -> String {
    servers.iter().map(|(_, address)| address.as_str()).collect::<Vec<_>>().join(",")
}

pub(super) fn report(mut leader: Process) -> Value {
    let status = leader.status();
    assert!(!leader.stdout().is_empty(), "{}", leader.stderr());
    let report = parse(&leader.stdout());
    assert_eq!(status, Some(i32::from(report["verdict"] != "healthy")));
    report
}

#[test]
fn servers_in_a_file_are_tested_again_and_again() {
    let servers = ["", "", ""].map(serve);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("hosts");
    let lines = list(&servers).replace(',', " # rack 1\r\n\r\n");
    fs::write(&path, format!("\u{feff}{lines}\r\n{}", servers[0].1)).unwrap();
    for option in ["--hostfile", "--tos 32 --hosts"] {
        let report = report(pinwise(&format!("fabric test {QUICK} {option} {}", path.display())));
        assert_eq!((suspects(&report), directions_passed(&report)), (vec![], 6), "{report}");
        assert_eq!(report["hosts"][2]["host"], servers[2].1);
    }
}

#[test]
fn absolute_limits_fail_links_that_are_all_alike() {
    let servers = ["", ""].map(serve);
    for (limit, reason) in
        [("--min-bandwidth 9000", "slow"), ("--max-latency 0.01", "high_latency")]
    {
        let report =
            report(pinwise(&format!("fabric test {QUICK} {limit} --hosts {}", list(&servers))));
        assert_eq!(report["suspects"][0]["reason"], reason, "{report}");
    }
}

#[test]
fn each_server_that_cannot_take_part_says_why() {
    let servers =
        ["--allow-gpus", "--allow-gpus", "", "--allow 192.0.2.0/24", "--allow-gpus"].map(serve);
    let hosts = list(&servers);
    let [_first, _second, _without_gpus, _strict, (gone, _)] = servers;
    drop(gone);
    let report =
        report(pinwise(&format!("fabric test {QUICK} --gpu cuda --wait 1 --hosts {hosts}")));
    let mut found = suspects(&report);
    found.sort();
    assert_eq!(found, ["2 failed", "3 failed", "4 absent"], "{report}");
    for cause in ["start it with --allow-gpus", "--allow", "start `pinwise bench serve` there"] {
        assert_has(&report["suspects"], cause);
    }
    // The stand-in's addresses fault if the processor touches them.
    assert_eq!(directions_passed(&report), 2);
}

#[test]
fn a_gpu_or_a_gid_that_is_not_there_is_named() {
    let servers = ["--allow-gpus", "--allow-gpus"].map(serve);
    for (option, cause) in [("--gpu rocm:77", "77"), ("-x 999", "the port has no GID 999")] {
        let report =
            report(pinwise(&format!("fabric test {QUICK} {option} --hosts {}", list(&servers))));
        assert_eq!(directions_passed(&report), 0);
        assert_has(&report, cause);
    }
}

#[test]
fn one_port_of_a_device_can_be_named() {
    let servers = ["", ""].map(serve);
    let options = QUICK.replace("-d soft", "-d soft:1,soft:7");
    let report = report(pinwise(&format!("fabric test {options} --hosts {}", list(&servers))));
    assert_eq!(report["rails"], json!(["soft", "soft:7"]));
    assert_eq!(suspects(&report), ["0 down", "1 down"], "{report}");
    assert_eq!(report["suspects"][0]["device"], "soft:7");
    assert_eq!(directions_passed(&report), 2);
}

#[test]
fn hosts_that_die_or_stop_in_mid_run_do_not_hold_up_the_rest() {
    let servers = ["", "", "", ""].map(serve);
    let mut leader =
        pinwise(&format!("fabric test -d soft -D 1 --json --hosts {}", list(&servers)));
    leader.wait_for("progress: round");
    servers[1].0.signal(Signal::KILL);
    servers[2].0.signal(Signal::STOP);
    let report = report(leader);
    assert_eq!(suspects(&report), ["1 died", "2 hung"], "{report}");
    assert!(directions_passed(&report) >= 2);
}

#[test]
fn a_listener_that_never_answers_has_hung() {
    let silent = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [a, b] = silent.each_ref().map(|listener| listener.local_addr().unwrap());
    let report =
        report(pinwise(&format!("fabric test --json --timeout 0.2 --hosts {a} --hosts {b}")));
    assert_eq!(suspects(&report), ["0 hung", "1 hung"]);
}

#[test]
fn hosts_may_be_separate_words_and_a_silent_one_does_not_hide_those_after_it() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let first = silent.local_addr().unwrap();
    let servers = ["", ""].map(serve);
    let others = list(&servers).replace(',', " ");
    let mut leader = pinwise(&format!("fabric test --hosts {first} {others} {QUICK}"));
    leader.wait_for("hosts here: 2 of 3");
    drop(silent);
    let report = report(leader);
    assert_eq!((suspects(&report), directions_passed(&report)), (vec!["0 failed".into()], 2));
    assert_eq!(report["hosts"][2]["host"], servers[1].1);
}

#[test]
fn a_count_of_slots_is_not_mistaken_for_a_missing_server() {
    if !can_isolate() {
        return;
    }
    let script = "pinwise fabric test --json --wait 2 --hosts 127.0.0.1:8,127.0.0.2:8";
    let report = report(Process::spawn(&mut isolated(script, Path::new("/"))));
    assert_has(&report["suspects"][0], "not a count of slots");
}

#[test]
fn what_cannot_be_a_test_is_refused_at_once() {
    for (options, cause) in [
        ("", "there are no hosts to test"),
        ("--hosts 127.0.0.1,127.0.0.1", "two hosts or more"),
        ("--hostfile /dev/null", "\"/dev/null\" has none"),
        ("--hosts 127.0.0.[1-99999999]", "at most 16384 hosts"),
        ("--hosts /dev/zero", "longer than 4 MiB"),
        ("--hosts 127.0.0.[1-2] --plot /nonexistent/map.svg", "cannot write"),
        ("--hosts 127.0.0.[1-2] --plot /nonexistent/map.PNG", "a plot is SVG"),
        ("--hosts 127.0.0.[1-2] -D 1h", "the duration is 3600s"),
        ("--hosts 127.0.0.[1-2] --allow 127.0.0.1", "cannot be used with"),
    ] {
        pinwise(&format!("fabric test {options}")).fails(&[cause]);
    }
}
