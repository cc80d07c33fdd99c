//! `pinwise rds` on `soft`. Each process has a loopback address of its own.

use std::{
    io::Write,
    net::{IpAddr, SocketAddr, TcpStream},
    time::Duration,
};

use pinwise::Device;
use pinwise_rds::{Node, NodeConfig, Socket};
use pinwise_testing::own_host;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Process, called, pinwise, rows, wait_for};

fn echo(options: &str) -> (Process, IpAddr) {
    let address = own_host();
    let mut echo = pinwise(&format!("rds echo -d soft --listen {address}:4000 {options}"));
    echo.wait_for("listening");
    (echo, address)
}

fn client() -> Socket {
    let socket = Node::start(Device::open("soft").unwrap(), NodeConfig::new())
        .unwrap()
        .bind((own_host(), 0))
        .unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60)));
    socket
}

fn last_json(text: &str) -> Value {
    serde_json::from_str(text.lines().last().unwrap()).unwrap()
}

#[test]
fn ping_prints_a_line_for_each_answer_under_either_name() {
    let (_echo, peer) = echo("");
    let options = format!("-d soft -c 3 -i 1msec -W 60 -Q 4 -I {} {peer}", own_host());
    for text in [
        pinwise(&format!("rds ping {options}")).succeeds(),
        called(&format!("rds-ping {options}")).succeeds(),
    ] {
        let lines = Vec::from_iter(text.lines().map(|line| (&line[..6], line.ends_with(" usec"))));
        assert_eq!(lines, [("   1: ", true), ("   2: ", true), ("   3: ", true)]);
    }
    let mut silence =
        called(&format!("rds-ping -d soft -c 1 -W 0.3 -I {} {}", own_host(), own_host()));
    assert_eq!(silence.status(), Some(1));
    assert!(silence.stdout().starts_with("   1: ERROR: no answer within 300ms"));
}

#[test]
fn ping_shows_an_answer_that_comes_after_its_round() {
    let (peer, theirs) = echo("");
    let (_owner, owned) = echo("");
    let ping = |source, json| {
        pinwise(&format!("rds ping -d soft -i 0.1 -W 0.1 {json} -I {source} {theirs}"))
    };
    let mut alone = ping(own_host(), "");
    let mut through = ping(owned, "--json");
    alone.wait_for(" usec");
    through.wait_for(r#""error":null"#);
    peer.signal(Signal::STOP);
    for ping in [&alone, &through] {
        let unanswered = || ping.stdout().matches("no answer").count();
        let before = unanswered();
        wait_for("rounds with no answer", || (unanswered() > before + 2).then_some(()));
    }
    peer.signal(Signal::CONT);
    wait_for("a line for a round that had failed", || {
        let text = alone.stdout();
        let mut failed = text.lines().filter_map(|line| line.split_once(" ERROR"));
        failed.any(|(round, _)| text.matches(round).count() == 2).then_some(())
    });
    wait_for("a late answer with its time", || {
        let text = through.stdout();
        let mut rounds = text.lines().flat_map(serde_json::from_str::<Value>);
        let is_late = |it: &Value| {
            it["duplicate"] == false && it["round_trip_us"].as_f64().unwrap() > 100_000.0
        };
        rounds.any(|round| round["strays"].as_array().unwrap().iter().any(is_late)).then_some(())
    });
    assert!(!alone.stdout().contains("DUP!"));
}

#[test]
fn monitoring_goes_through_the_owner_of_the_address() {
    let (mut owner, ours) = echo("");
    let (_peer, theirs) = echo("");
    let pid = owner.pid();
    let round = pinwise(&format!("rds ping --json -W 60 -Q 0,20 -I {ours} {theirs} {ours}")).json();
    assert_eq!((&round["through_pid"], &round["device"]), (&json!(pid), &json!("soft")));
    assert!(
        round["pings"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["round_trip_us"].is_f64())
            .eq([true; 4])
    );

    let absent = own_host();
    let mut matrix = pinwise(&format!("rds ping -W 2 -Q 0,20 -I {ours} {theirs} {absent}"));
    assert_eq!(matrix.status(), Some(1));
    let words = |text: &str, line| {
        Vec::from_iter(text.lines().nth(line).unwrap().split_whitespace().map(String::from))
    };
    assert_eq!(words(&matrix.stdout(), 1), ["usec", "ToS", "0", "ToS", "20"]);
    assert_eq!(words(&matrix.stdout(), 3), [&absent.to_string(), "-", "-"]);

    let table = called(&format!("rds-info -I {pid}")).succeeds();
    assert_eq!(words(&table, 2), ["LocalAddr", "RemoteAddr", "Tos", "SL", "LocalDev", "RemoteDev"]);
    assert_eq!(words(&table, 4)[..4], [&ours.to_string(), &theirs.to_string(), "20", "4"]);
    let node = pinwise(&format!("rds info --json -cn {pid}")).json()["nodes"][0].take();
    assert_eq!((&node["connections"][1]["connects"], &node["sockets"]), (&json!(1), &Value::Null));
    pinwise(&format!("rds info -kv {pid}")).fails(&["-v adds columns to -I"]);
    let all = pinwise(&format!("rds info {pid}")).succeeds();
    assert!(
        ["Counters:", "RDS Sockets:", "--C-", "Retransmit Message Queue:"]
            .iter()
            .all(|it| all.contains(it))
    );
    assert_eq!(
        pinwise(&format!("rds reset --pid {pid} {theirs}")).succeeds(),
        "connections reset: 2\n"
    );
    assert!(pinwise(&format!("stat {pid}")).succeeds().contains("\nrds "));

    pinwise(&format!("rds echo -d soft --listen {ours}:5000"))
        .fails(&[&format!("process {pid} (pinwise)"), "owns"]);
    pinwise(&format!("rds ping -d mlx5_9 -c 1 -I {ours} {ours}")).fails(&["on soft, not mlx5_9"]);
    owner.signal(Signal::TERM);
    assert_eq!(owner.status(), Some(0));
}

#[test]
fn pings_that_start_together_share_their_source() {
    let (_echo, peer) = echo("");
    let source = own_host();
    let ping =
        |count| pinwise(&format!("rds ping -d soft -c {count} -i 20ms -W 60 -I {source} {peer}"));
    for (count, ping) in [2, 10, 20].map(|count| (count, ping(count))) {
        assert_eq!(ping.succeeds().matches(" usec\n").count(), count);
    }
}

#[test]
fn echo_serves_others_while_a_client_does_not_read_and_drains_at_the_end() {
    let (mut echo, address) = echo("--json --flow-control");
    let to = SocketAddr::new(address, 4000);
    let slow = client();
    let quick = client();
    slow.set_receive_buffer(1000);
    for number in 0..200 {
        slow.send_to(&[number; 5000], to).unwrap();
        slow.flush().unwrap();
    }
    quick.set_tos(8);
    quick.send_to(&[1; 1 << 20], to).unwrap();
    let back = quick.recv().unwrap();
    assert!(*back == [1; 1 << 20] && back.tos() == 8);

    echo.signal(Signal::TERM);
    pinwise_testing::until("the port to close", || TcpStream::connect((address, 18634)).is_err());
    slow.set_receive_buffer(1 << 20);
    for number in 0..200 {
        assert!(*slow.recv().unwrap() == [number; 5000]);
    }
    assert_eq!(echo.status(), Some(0));
    assert_eq!(
        last_json(&echo.stdout()),
        json!({ "device": "soft", "echoed": 201, "dropped": 0, "unacknowledged": 0 })
    );
}

#[test]
fn echo_holds_empty_messages_within_its_budget() {
    const BUDGET: usize = 4 << 20;
    let (echo, address) = echo(&format!("--memory {BUDGET} --receive-buffer 1G"));
    let to = SocketAddr::new(address, 4000);
    let resident = || pinwise_testing::heap::resident_bytes(echo.pid());
    let slow = client();
    slow.send_to(&[], to).unwrap();
    slow.recv().unwrap();
    let before = resident();

    // Its port congests at once, so the echoes are held, each in a record and no buffer.
    slow.set_receive_buffer(1);
    slow.set_write_timeout(Some(Duration::from_secs(2)));
    let sent = (0..150_000).take_while(|_| slow.send_to(&[], to).is_ok()).count();
    assert!(sent > 5000, "only {sent} were sent");
    let grown = resident().saturating_sub(before);
    assert!(grown <= BUDGET + BUDGET / 10, "{sent} messages took {grown} bytes");

    // While nothing moves it sleeps, save for the upkeep of each second.
    let sleeps = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", echo.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        line.unwrap().trim().parse::<u64>().unwrap()
    };
    pinwise_testing::until("it rests", || {
        let before = sleeps();
        std::thread::sleep(Duration::from_millis(300));
        sleeps() <= before + 1
    });
}

#[test]
fn echo_gives_up_on_a_client_that_has_gone() {
    let (mut echo, address) = echo("--json");
    let to = SocketAddr::new(address, 4000);
    let gone = client();
    let pid = echo.pid();
    let node = || pinwise(&format!("rds info --json {pid}")).json()["nodes"][0].take();
    // The first echo congests its port, so the second waits until the client has gone.
    gone.set_receive_buffer(1000);
    gone.send_to(&[1; 5000], to).unwrap();
    wait_for("congestion", || (node()["counters"]["cong_update_received"] == 2).then_some(()));
    gone.send_to(&[2; 5000], to).unwrap();
    assert_eq!(gone.node().shutdown(Duration::from_secs(60)).unwrap().messages, 0);
    for is_owed in [true, false] {
        wait_for("the echo to be queued, and then given up", || {
            std::thread::sleep(Duration::from_millis(200));
            (node()["send_queue"].as_array().unwrap().is_empty() != is_owed).then_some(())
        });
    }
    echo.signal(Signal::TERM);
    assert_eq!(echo.status(), Some(0));
    assert_eq!(
        last_json(&echo.stdout()),
        json!({ "device": "soft", "echoed": 2, "dropped": 1, "unacknowledged": 0 })
    );
}

fn waiting(options: &str) -> (Process, String) {
    let address = own_host();
    let mut waiting = called(&format!("rds-stress --device soft -r {address} {options}"));
    waiting.wait_for("waiting");
    (waiting, format!("rds stress --device soft -r {} -s {address}", own_host()))
}

#[test]
fn stress_verifies_messages_and_transfers_in_both_directions() {
    let (passive, active) = waiting("--json");
    let text = pinwise(&format!(
        "{active} -t 2 -d 3 -q 5k -a 8 -D 20k -Q 2 -v -c -z -T 0.5 --flow-control"
    ))
    .succeeds();
    let row = &rows(&text.replace("(average)", ""))[0];
    assert!(
        text.contains("tx+rx K/s")
            && row.len() == 9
            && row[0] == 2.0
            && row[1..8].iter().all(|&it| it > 0.0)
            && row[8] >= 0.0,
        "{text}"
    );
    let average = last_json(&passive.succeeds())["average"].take();
    assert!(average["round_trip_us"].as_f64().unwrap() > 0.0 && average["cpu_percent"].is_null());
}

#[test]
fn stress_moves_a_region_with_several_buffers() {
    let (passive, active) = waiting("--json -z");
    let active = pinwise(&format!("{active} -o -d 2 -D 5000 -I 3 -v -z -T 0.5 --json"));
    let [asking, _] = [active, passive].map(|end| last_json(&end.succeeds())["average"].take());
    let rate = |key: &str| asking[key].as_f64().unwrap();
    let lent = rate("rdma_in_bytes_per_second") + rate("rdma_out_bytes_per_second");
    // The sums are not read at one instant, so a request may be in only one of them.
    let slack = 2.0 / rate("seconds") + rate("tx_per_second") / 4.0;
    assert!((lent / 15_000.0 - rate("tx_per_second")).abs() <= slack, "{asking}");
    assert!(rate("rx_per_second") <= rate("tx_per_second") + 2.0 * slack, "{asking}");
}

#[test]
fn stress_runs_at_a_real_time_priority_or_says_why_not() {
    let mut end = pinwise(&format!("rds stress --device soft -R -r {}", own_host()));
    let said =
        wait_for("its first line", || end.stderr().split_once('\n').map(|it| it.0.to_owned()));
    if !said.contains("waiting") {
        end.fails(&["real-time priority", "CAP_SYS_NICE"]);
        return;
    }
    for thread in std::fs::read_dir(format!("/proc/{}/task", end.pid())).unwrap() {
        let stat = std::fs::read_to_string(thread.unwrap().path().join("stat")).unwrap();
        let fields = Vec::from_iter(stat.rsplit(") ").next().unwrap().split(' '));
        assert_eq!(fields[37..39], ["1", "2"], "the priority, and SCHED_RR");
    }
    end.signal(Signal::TERM);
    assert_eq!(end.status(), Some(0));
}

#[test]
fn stress_goes_one_way_past_stray_callers_until_a_signal() {
    let (passive, active) = waiting("--json -z");
    let address = active.rsplit(' ').next().unwrap();
    let _silent = [(); 40].map(|()| TcpStream::connect((address, 4000)).unwrap());
    TcpStream::connect((address, 4000)).unwrap().write_all(b"GET / HTTP/1.0\r\n").unwrap();
    let mut active = pinwise(&format!("{active} --json -o -D 4k -M 1 -T 0"));
    active.wait_for("interval");
    passive.signal(Signal::TERM);
    let [asking, answering] =
        [active, passive].map(|end| last_json(&end.succeeds())["average"].take());
    let has = |end: &Value| {
        ["round_trip_us", "rdma_out_bytes_per_second", "rdma_in_bytes_per_second"]
            .map(|key| end[key] != 0.0)
    };
    assert_eq!([has(&asking), has(&answering)], [[true, true, false], [false, false, true]]);
}

#[test]
fn stress_tells_each_end_why_the_other_failed() {
    let (passive, active) = waiting("--memory 8M");
    pinwise(&format!("{active} -d 64 -q 1M"))
        .fails(&["the other end failed", "the budget is 8 MiB"]);
    passive.fails(&["the budget is 8 MiB"]);

    let (passive, active) = waiting("");
    let mut active = pinwise(&active);
    active.wait_for("tsks");
    drop(passive);
    active.fails(&[]);
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let peer = own_host();
    pinwise(&format!("rds ping -Q 256 {peer}")).fails(&["at most 255"]);
    pinwise(&format!("rds ping {peer}:7")).fails(&["has a port"]);
    pinwise(&format!("rds ping -d soft -W 601 -I {} {peer}", own_host()))
        .fails(&["the limit is 600s"]);
    pinwise("rds echo -d soft --listen 0.0.0.0:4000").fails(&["the address of one host"]);
    pinwise(&format!("rds stress --device soft -s {peer} -q 2M")).fails(&["from 8 to 1048576"]);
    pinwise(&format!("rds stress --device soft -s {peer}")).fails(&["cannot reach", "there first"]);
    pinwise(&format!("rds stress --device soft -s {peer} -D 1k -I 513")).fails(&["at most 512"]);
    pinwise(&format!("rds stress --device soft -s {peer} -D 1G -I 2")).fails(&["-D times -I"]);
    pinwise(&format!("rds stress -r {peer} -t 4")).fails(&["--send-addr"]);
    pinwise("plan rds -d soft -s 2M").fails(&["RDS allows 1048576"]);
    assert_eq!(called("rds-ping").status(), Some(1));
}

#[test]
fn the_plan_is_what_a_trial_takes() {
    let plan = pinwise("plan rds -d soft -c 132 --sockets 2 --try --json").json();
    assert_eq!(plan["queues_bytes"], plan["trial"]["queues_bytes"]);
    assert_eq!(plan["registered_bytes"], plan["trial"]["registered_bytes"]);
    assert!(plan["charged_bytes"].as_u64().unwrap() < 132 * (5 << 20) / 10);
}

#[test]
fn a_ping_leaves_the_address_of_a_service_that_restarts() {
    let (service, address) = echo("");
    let mut ping = pinwise(&format!("rds ping -d soft -i 20ms -I {address} {address}"));
    ping.wait_for(" usec");
    drop(service);
    ping.wait_for("has ended");
    let mut service = pinwise(&format!("rds echo -d soft --listen {address}:4000"));
    service.wait_for("listening");
}
