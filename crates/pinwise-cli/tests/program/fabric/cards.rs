//! Agents on fake mlx5 cards, through the real libmlx5. One server stands for several hosts.

use std::net::Ipv6Addr;

use pinwise_fake_cards::{Card, Incident, Machine, Release, Setup};
use serde_json::{Value, json};

use super::{
    assert_has,
    scripted::{ask, begin, end_at, open},
    servers::report,
    suspects,
};
use crate::{
    fake_mlx5::machine,
    harness::{PROGRAM, Process, pinwise, wait_for},
};

/// The server, and its addresses.
fn serve(machine: &Machine) -> (Process, Vec<String>) {
    let mut command = machine.command(PROGRAM);
    command.args("bench serve --json --allow 127.0.0.0/8".split(' '));
    command.args((1..=3).map(|host| format!("--listen=127.0.0.{host}:0")));
    let server = Process::spawn(&mut command);
    let announced: Value = wait_for("the ports", || serde_json::from_str(&server.stdout()).ok());
    (server, serde_json::from_value(announced["listening"].clone()).unwrap())
}

/// Its first card is on RoCE, and its second on InfiniBand.
fn mixed_machine() -> Option<Machine> {
    machine(Card::Mlx5, Release::System)?;
    Some(Machine::start(Setup::new(&[Card::Mlx5, Card::Mlx5Ib], Release::System)).unwrap())
}

fn rails_passed(report: &Value) -> [usize; 2] {
    let all = report["measurements"].as_array().unwrap();
    let passed = all.iter().filter(|it| it["result"] == "passed" && it["retest"] == false);
    [0, 1].map(|rail| passed.clone().filter(|it| it["rail"] == rail).count())
}

#[test]
fn roce_and_infiniband_rails_pass_and_one_that_is_down_everywhere_is_one_fault() {
    let Some(machine) = mixed_machine() else { return };
    let (_server, hosts) = serve(&machine);
    let line = format!("fabric test -D 5ms --timeout 30 --json --hosts {}", hosts.join(","));
    let whole = report(pinwise(&line));
    assert_eq!(suspects(&whole), [""; 0], "{whole}");
    assert_eq!(rails_passed(&whole), [6, 6]);
    let kinds = [0, 1].map(|card| &whole["hosts"][0]["cards"][card]["kind"]);
    assert_eq!(kinds, ["RoCE", "InfiniBand"]);

    machine.inject(Incident::LinkDown(1)).unwrap();
    let half = report(pinwise(&line));
    assert_eq!(suspects(&half), ["0 down", "1 down", "2 down"], "{half}");
    assert_eq!(half["suspects"][0]["scope"], "rail");
    assert_eq!(rails_passed(&half), [6, 0]);
    assert_eq!(machine.take_faults(), [""; 0]);
}

#[test]
fn a_mistyped_device_is_answered_with_those_that_there_are() {
    let Some(machine) = mixed_machine() else { return };
    let (_server, hosts) = serve(&machine);
    let line = format!("fabric test -d mlx_0 --timeout 30 --json --hosts {}", hosts.join(","));
    let detail = &report(pinwise(&line))["suspects"][0]["detail"];
    for adapter in &machine.setup().adapters {
        assert_has(detail, &adapter.name);
    }
}

#[test]
fn a_card_takes_a_link_local_gid_on_trust_and_no_multicast_lid() {
    let Some(machine) = mixed_machine() else { return };
    let (_server, hosts) = serve(&machine);
    let leader = begin(&hosts[0]);
    assert_has(ask(&leader, open(&[0, 1], "127.0.0.1")), "Direct");
    let link_local = Ipv6Addr::new(0xfe80, 0, 0, 0, 0x2fa, 0xceff, 0xfe00, 1);
    let ends = [0, 0xc001].map(|lid| end_at(link_local, lid));
    let reply = ask(&leader, json!({"Connect": ends}));
    assert!(!reply["Connected"][0].to_string().contains("--allow"), "{reply}");
    assert_has(&reply["Connected"][1], "multicast");
}
