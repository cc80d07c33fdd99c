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
        let line = format!("{option} bench write-bw --local -d soft --siz 16M");
        pinwise(&line).fails(&["budget is 8 MiB"]);
    }
    pinwise("devices --memory lots").fails(&["not a size"]);
    pinwise("devices --memory 1G").fails(&["no budget to limit"]);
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

#[test]
fn a_plan_agrees_with_the_ledger_of_what_it_describes() {
    for workload in [
        "-c 50 --depth 8 -s 1100",
        "-c 300 -s 64k --shared-receives 64 --busy 2",
        "--depth 1 -s 5M",
    ] {
        let plan = pinwise(&format!("plan -d soft {workload} --try --json")).json();
        for figure in ["charged_bytes", "queues_bytes", "registered_bytes"] {
            let ratio = plan[figure].as_f64().unwrap() / plan["trial"][figure].as_f64().unwrap();
            assert!((0.95..=1.05).contains(&ratio), "{workload}: {plan}");
        }
        let parts = plan["parts"].as_array().unwrap().iter();
        assert_eq!(
            plan["charged_bytes"],
            parts.map(|part| part["bytes"].as_u64().unwrap()).sum::<u64>()
        );
    }
}

#[test]
fn a_plan_that_does_not_fit_says_what_would() {
    let plan = |options: &str| verdict(&format!("plan -d soft -s 64k {options}"));
    let (status, refused) = plan("-c 100 --memory 64M");
    assert_eq!((status, &refused["fits"]), (Some(1), &false.into()));
    let most = refused["max_connections"].as_u64().unwrap();
    assert_eq!(plan(&format!("-c {most} --memory 64M --try")).0, Some(0));
    assert_eq!(plan(&format!("-c {} --memory 64M", most + 1)).0, Some(1));
    let advice = refused["limits"][0]["remedy"].as_str().unwrap().split('`').nth(1).unwrap();
    assert_eq!(plan(&format!("-c 100 {advice} --try")).0, Some(0));

    let (status, deep) = verdict("plan -d soft -s 1 --depth 4000000000");
    let mut limits = deep["limits"].as_array().unwrap().iter();
    let depth = limits.find(|limit| limit["name"] == "queue_depth").unwrap();
    assert_eq!((status, &depth["of"], &depth["fits"]), (Some(1), &"device".into(), &false.into()));
    assert_eq!(deep["max_connections"], 0);
    pinwise("plan -c 0").fails(&["from 1"]);
    assert!(pinwise("plan -d soft --depth 7").succeeds().contains("7 operations x (1 message)"));
}

#[test]
fn the_memory_benchmark_runs_chosen_rows_and_explains_a_skip() {
    let (status, report) = verdict("bench memory slots,burst -d soft --memory 32M");
    let figures = report["figures"].as_array().unwrap();
    let verdicts: Vec<_> = figures.iter().map(|figure| &figure["verdict"]).collect();
    assert_eq!(
        (status, verdicts),
        (Some(0), vec![&"measured".into(), &"measured".into(), &"skipped".into()])
    );
    assert!((1.0..1.15).contains(&figures[0]["value"].as_f64().unwrap()));
    assert!((1.0..=2.0).contains(&figures[1]["value"].as_f64().unwrap()));
    assert!(figures.iter().all(|figure| figure.get("target").is_none()), "{report}");
    assert!(figures[2]["detail"].as_str().unwrap().contains("budget is 32 MiB"));
    // These are refused in a second process, which was given the same budget.
    let table = pinwise("bench memory idle -d soft --memory 1M").succeeds();
    assert!(table.contains("skipped") && table.contains("budget is 1 MiB"), "{table}");
}

#[test]
fn the_memory_benchmark_fails_when_a_row_cannot_run() {
    // A tracer that ends at once leaves `steady` with nothing to count.
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("/bin/false", folder.path().join("strace")).unwrap();
    let mut command = Command::new(PROGRAM);
    command.args(["bench", "memory", "steady", "-d", "soft"]).env("PATH", folder.path());
    let output = command.output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1), "{table}");
    assert!(table.contains("failed") && table.contains("did not trace"), "{table}");
}
