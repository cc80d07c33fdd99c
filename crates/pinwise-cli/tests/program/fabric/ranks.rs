//! Ranks that a launcher's variables bring together. Each job has a network of its own.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use super::{QUICK, assert_has, directions_passed, parse, suspects};
use crate::{
    docs::{can_isolate, isolated},
    harness::Process,
};

/// `rank N NAME [OPTIONS]` starts a rank, with its streams in `NAME.out` and `NAME.err`.
const FUNCTIONS: &str = r#"
set +ve
export WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500
rank() { RANK=$1 pinwise fabric test $QUICK "${@:3}" >"$2.out" 2>"$2.err" & }
until_true() { until eval "$1"; do sleep 0.02; done; }
listens() { until_true "ss -Hltn sport = :$1 | grep -q ."; }
joined() { until_true "grep -qs 'hosts here: 2' $1.err"; }
"#;

struct Run(TempDir);

impl Run {
    fn of(script: &str) -> Option<Self> {
        if !can_isolate() {
            return None;
        }
        let home = TempDir::new().unwrap();
        let mut command = isolated(&format!("{FUNCTIONS}{script}\nwait"), home.path());
        Process::spawn(command.env("QUICK", QUICK)).succeeds();
        Some(Self(home))
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn report(&self, name: &str) -> Value {
        let text = self.file(&format!("{name}.out"));
        assert!(!text.is_empty(), "{}", self.file(&format!("{name}.err")));
        parse(&text)
    }

    fn assert_whole(&self, name: &str, ranks: usize) {
        let report = self.report(name);
        assert_eq!(suspects(&report), [""; 0], "{report}");
        assert_eq!(directions_passed(&report), ranks * (ranks - 1), "{report}");
    }
}

#[test]
fn ranks_start_in_any_order_and_only_the_first_prints() {
    let script = "rank 2 c; c=$!; rank 1 b --name 'rack 7'; sleep 0.3; rank 0 a --plot map.svg
        wait $c; echo $? >status";
    let Some(run) = Run::of(script) else { return };
    run.assert_whole("a", 3);
    assert_eq!(run.report("a")["hosts"][1]["host"], "rack 7");
    assert_eq!(run.file("c.out") + &run.file("c.err") + &run.file("status"), "0\n");
    roxmltree::Document::parse(&run.file("map.svg")).unwrap();
}

#[test]
fn a_program_on_the_master_s_port_is_passed_over() {
    let script =
        "pinwise bench serve -d soft -l 127.0.0.1:29500 >/dev/null & store=$!; listens 29500
        rank 1 b; rank 2 c; rank 0 a; wait $!; kill $store";
    if let Some(run) = Run::of(script) {
        run.assert_whole("a", 3);
    }
}

#[test]
fn two_jobs_on_one_port_do_not_mix() {
    let script = "export WORLD_SIZE=2
        TORCHELASTIC_RUN_ID=x rank 0 x --wait 60; listens 29500
        TORCHELASTIC_RUN_ID=x rank 0 twin; wait $!
        TORCHELASTIC_RUN_ID=y rank 0 y --wait 60
        TORCHELASTIC_RUN_ID=y rank 1 y1 --name why; wait $!
        TORCHELASTIC_RUN_ID=x rank 1 x1 --name ex";
    let Some(run) = Run::of(script) else { return };
    for (job, name) in [("x", "ex"), ("y", "why")] {
        run.assert_whole(job, 2);
        assert_eq!(run.report(job)["hosts"][1]["host"], name);
    }
    assert_has(
        run.file("twin.err"),
        "another test with the same settings is running on port 29500",
    );
}

#[test]
fn neither_a_stranger_nor_a_double_gets_in_or_in_the_way() {
    let script = "export PINWISE_FABRIC_TOKEN=right
        rank 0 a --wait 60; listens 29500
        exec 3<>/dev/tcp/127.0.0.1/29500 4<>/dev/tcp/127.0.0.1/29500; echo 'GET / HTTP/1.0' >&4
        PINWISE_FABRIC_TOKEN=wrong rank 1 stranger; wait $!
        rank 1 one; rank 1 two; until_true 'grep -q refused one.err two.err'
        rank 2 c";
    let Some(run) = Run::of(script) else { return };
    run.assert_whole("a", 3);
    assert_has(run.file("stranger.err"), "its PINWISE_FABRIC_TOKEN is not that of rank 0");
    assert_has(
        run.file("one.err") + &run.file("two.err"),
        "another process has joined as that rank",
    );
}

#[test]
fn a_rank_that_never_comes_is_a_finding() {
    let script =
        "export WORLD_SIZE=4; rank 1 b; rank 3 d; rank 0 a --wait 3; wait $!; echo $? >status";
    let Some(run) = Run::of(script) else { return };
    let report = run.report("a");
    assert_eq!(suspects(&report), ["2 absent"]);
    assert_eq!(directions_passed(&report), 6);
    assert_eq!(run.file("status"), "1\n");
}

#[test]
fn a_rank_that_is_short_of_memory_has_failed_and_its_port_is_not_down() {
    let Some(run) = Run::of("rank 1 b --memory 300K; rank 2 c; rank 0 a --wait 60") else { return };
    let report = run.report("a");
    assert_eq!(suspects(&report), ["1 failed"]);
    assert_has(&report["suspects"], "--memory");
    assert_eq!(directions_passed(&report), 2);
}

#[test]
fn tcp_stands_in_only_where_no_host_has_a_card() {
    let script = r#"export WORLD_SIZE=2; QUICK=${QUICK#-d soft}
        mount -t tmpfs none /sys/bus
        rank 1 b; rank 0 cardless --wait 60; wait
        card=/sys/bus/pci/devices/0000:3b:00.0; mkdir -p $card; echo 0x020700 >$card/class
        rank 1 b; rank 0 driverless --wait 60; wait $!; echo $? >status"#;
    let Some(run) = Run::of(script) else { return };
    run.assert_whole("cardless", 2);
    assert_has(
        &run.report("cardless")["notes"],
        "no host has an RDMA device, so no card was tested",
    );
    let report = run.report("driverless");
    assert_eq!(suspects(&report), ["0 failed", "1 failed"]);
    assert_has(&report["suspects"], "a card at PCI 0000:3b:00.0, but no RDMA device");
    assert_eq!(run.file("status"), "1\n");
}

#[test]
fn ranks_say_so_when_the_leader_dies_stops_or_never_comes() {
    let script = r#"QUICK="-d soft --wait 60"
        rank 0 a; leader=$!; rank 1 killed; b=$!; joined a
        kill -KILL $leader; wait $b; echo $? >status
        rank 0 z --timeout 1; leader=$!; rank 1 stopped; b=$!; joined z
        kill -STOP $leader; wait $b; kill -KILL $leader; wait $leader
        QUICK= rank 1 alone --wait 0.1"#;
    let Some(run) = Run::of(script) else { return };
    assert_has(
        run.file("killed.err"),
        "error: rank 1: the leader has gone before the test was over",
    );
    assert_eq!(run.file("status"), "1\n");
    assert_has(run.file("stopped.err"), "error: rank 1: the leader has");
    assert_has(run.file("alone.err"), r#"rank 0 was not found at ["127.0.0.1"] within 400ms"#);
}

#[test]
fn a_signal_ends_the_test_with_what_is_known() {
    let script = r#"export WORLD_SIZE=2; QUICK="-d soft -D 20 --timeout 30 --json"
        rank 1 b; b=$!; rank 0 a; a=$!; until_true 'grep -q round a.err'
        kill $a; wait $a; echo $? >status; wait $b; echo $? >>status"#;
    let Some(run) = Run::of(script) else { return };
    assert_eq!(run.report("a")["verdict"], "inconclusive");
    assert_eq!(run.file("status"), "143\n0\n");
}
