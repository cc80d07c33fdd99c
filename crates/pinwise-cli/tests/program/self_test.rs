//! `doctor --self-test`, on `soft` and through vendors' real libraries over fake cards.

use std::{fs, process::Command};

use pinwise_fake_cards::{Card, Incident, Machine, Release};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{
    fake_mlx5::machine,
    harness::{PROGRAM, Process, pinwise, wait_for},
};

/// A limit that no healthy case reaches, however loaded the machine is.
const AMPLE: &str = "--timeout 120";

/// Starts it under a locked-memory limit, which holds even for root.
fn start(machine: &Machine, locked_kib: u32, options: &str) -> Process {
    let is_root = rustix::process::geteuid().is_root();
    let drop_right = if is_root { "setpriv --bounding-set -ipc_lock" } else { "" };
    let line = format!("ulimit -l {locked_kib}; exec {drop_right} $0 doctor --self-test {options}");
    Process::spawn(machine.command("sh").args(["-ec", &line, PROGRAM]))
}

fn failed_report(mut process: Process) -> Value {
    assert_eq!(process.status(), Some(1), "{}{}", process.stdout(), process.stderr());
    let report: Value = serde_json::from_str(&process.stdout()).unwrap();
    assert_eq!(report["passed"], false);
    report
}

/// The reasons of the first device's cases that had this result.
fn reasons<'a>(report: &'a Value, result: &str) -> Vec<&'a str> {
    let cases = report["devices"][0]["cases"].as_array().unwrap().iter();
    let cases = cases.filter(|case| case["result"] == result);
    cases.map(|case| case["reason"].as_str().unwrap_or_default()).collect()
}

#[test]
fn soft_passes_when_it_is_named() {
    let text = pinwise(&format!("doctor --self-test -d soft {AMPLE}")).succeeds();
    for words in [
        concat!("pinwise ", env!("CARGO_PKG_VERSION")),
        "passed     transfer::writes_of_every_size\n",
        "send_and_write: the device lacks unreliable_connected\n",
        "soft passed: ",
    ] {
        assert!(text.contains(words), "no {words:?} in {text}");
    }
}

#[test]
fn soft_never_stands_in_for_a_card() {
    let report = failed_report(pinwise(&format!("doctor --self-test -d none0 --json {AMPLE}")));
    assert!(report["devices"][0]["reason"].as_str().unwrap().contains("none0"), "{report}");

    let Some(machine) = machine(Card::Mlx5, Release::System) else { return };
    machine.inject(Incident::LinkDown(0)).unwrap();
    let report = failed_report(start(&machine, 4096, &format!("--json {AMPLE}")));
    assert_eq!(report["devices"].as_array().unwrap().len(), 1);
    assert_eq!(report["devices"][0]["reason"], "it has no active port");
}

#[test]
fn mlx5_passes_within_4_mib_and_without_an_address_on_infiniband() {
    for (card, is_direct, skips) in [(Card::Mlx5, false, 0), (Card::Mlx5Ib, true, 6)] {
        let Some(machine) = machine(card, Release::Newest) else { return };
        let mut process = start(&machine, 4096, &format!("--json {AMPLE}"));
        assert_eq!(process.status(), Some(0), "{}", process.stdout());
        let report = process.json();
        let device = &report["devices"][0];
        assert_eq!(report["locked_memory_bytes"], 4 << 20);
        assert_eq!(device["name"], machine.setup().device());
        assert_eq!(device["driver"], "mlx5_core");
        assert_eq!(device["rdma_core"], "65.0");
        assert_eq!(device["port"]["connects_directly"], is_direct);
        assert_eq!(reasons(&report, "skipped").len(), skips, "{report}");
        assert_eq!(reasons(&report, "passed").len(), pinwise_suite::short().count() - skips);
        assert_eq!(machine.take_faults(), [""; 0]);
    }
}

#[test]
fn a_card_that_moves_nothing_fails_and_is_given_up() {
    // It has the fewest segments, and no case may ask it for more.
    let Some(machine) = machine(Card::Erdma, Release::System) else { return };
    let report = failed_report(start(&machine, 4096, "--json --timeout 3"));
    // On a stalled machine, even describing the card may run out of time.
    if report["devices"][0]["reason"].is_null() {
        assert!(reasons(&report, "failed").len() >= 3, "{report}");
        assert!(reasons(&report, "skipped").contains(&"3 cases have run out of time"), "{report}");
    }
    for words in ["127.0.0.1", "allows at most"] {
        assert!(!report.to_string().contains(words), "{report}");
    }
}

#[test]
fn too_little_locked_memory_is_named_as_the_cause() {
    let Some(machine) = machine(Card::Mlx5Ib, Release::System) else { return };
    let report = failed_report(start(&machine, 64, &format!("--json {AMPLE}")));
    let reason = report["devices"][0]["reason"].as_str().unwrap();
    assert!(reason.contains("4 MiB of locked memory, and the limit is 64 KiB"), "{reason}");
}

#[test]
fn a_crash_fails_one_case_and_the_rest_still_run() {
    let Some(machine) = machine(Card::Mlx5Ib, Release::System) else { return };
    // The first case that sends waits for the card, until its process is killed.
    machine.inject(Incident::Stall(0)).unwrap();
    let process = start(&machine, 4096, &format!("--json {AMPLE}"));
    let child = wait_for("the first case that sends", || {
        fs::read_dir("/proc").unwrap().flatten().find_map(|entry| {
            let read = |file| fs::read_to_string(entry.path().join(file)).unwrap_or_default();
            let is_child = read("status").contains(&format!("PPid:\t{}\n", process.pid()));
            let is_it = is_child && read("cmdline").contains("every_granted_slot");
            is_it.then(|| entry.file_name().to_str()?.parse().ok()).flatten()
        })
    });
    kill_process(Pid::from_raw(child).unwrap(), Signal::KILL).unwrap();
    machine.inject(Incident::Resume(0)).unwrap();
    let report = failed_report(process);
    assert_eq!(reasons(&report, "failed"), ["crashed with SIGKILL"]);
    assert!(reasons(&report, "passed").len() > 30, "{report}");
}

#[test]
fn options_that_would_be_ignored_are_refused() {
    for options in [["--self-test", "--watch=2"], ["--json", "--timeout=2"]] {
        Process::spawn(Command::new(PROGRAM).arg("doctor").args(options)).fails(&["--self-test"]);
    }
}
