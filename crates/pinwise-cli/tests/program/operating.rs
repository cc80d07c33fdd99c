use std::process::Command;

use serde_json::Value;

use crate::harness::{PROGRAM, local, pinwise, server};

/// The exit status and the JSON of a command that may fail.
fn verdict(line: &str) -> (Option<i32>, Value) {
    let output = Command::new(PROGRAM).args(line.split(' ')).arg("--json").output().unwrap();
    (output.status.code(), serde_json::from_slice(&output.stdout).unwrap())
}

#[test]
fn the_budget_bounds_a_run_wherever_the_option_stands() {
    local("write-bw -n 5 -s 1M --memory 8MiB").succeeds();
    local("write-bw -s 16M --memory 8m").fails(&["budget is 8 MiB", "--memory"]);
    for option in ["--memory 8192k", "--memory=8M"] {
        let line = format!("{option} bench write-bw --local -d soft --si 16M");
        pinwise(&line).fails(&["budget is 8 MiB"]);
    }
    pinwise("devices --memory lots").fails(&["not a size"]);
}

#[test]
fn stat_reads_a_waiting_server() {
    let (server, _) = server("write-bw --memory 48M");
    let pid = server.pid();
    let stat = pinwise(&format!("stat {pid} --json")).json();
    assert_eq!((&stat["pid"], &stat["budget_bytes"]), (&pid.into(), &(48 << 20).into()));
    assert!(stat["registered_bytes"].is_u64() && stat["resident_bytes"].as_u64().unwrap() > 0);
    assert!(pinwise(&format!("stat {pid}")).succeeds().contains("a budget of 48 MiB"));
    let metrics = pinwise(&format!("stat {pid} --prometheus")).succeeds();
    assert!(metrics.contains(&format!("pinwise_budget_bytes{{pid=\"{pid}\"}} 50331648\n")));
    drop(server);
    pinwise(&format!("stat {pid}")).fails(&["no process"]);
}

#[test]
fn soft_passes_its_trial_but_not_the_health_check() {
    let (status, report) = verdict("doctor -d soft");
    assert_eq!((status, &report["usable"]), (Some(1), &false.into()));
    assert_eq!(
        (&report["findings"][0]["check"], &report["findings"][0]["level"]),
        (&"trial".into(), &"ok".into())
    );
    let (status, report) = verdict("doctor -d mlx9_9");
    assert_eq!((status, &report["findings"][0]["level"]), (Some(1), &"failure".into()));
}
