//! Addresses as people type them, and what each command says of one that it cannot reach. Every case
//! runs in a network of its own.

use std::collections::BTreeSet;

use tempfile::TempDir;

use crate::{
    docs::{can_isolate, isolated},
    harness::{Process, pinwise},
};

/// Each server with `{}` for its address, and a client of it with `{}` for the host and port.
const SERVERS: [(&str, &str); 6] = [
    ("bench serve --listen {}", "bench read-lat -n 5 {}"),
    ("rpc serve --listen {}", "rpc ping -c 1 {}"),
    ("block serve a=disk --listen {}", "block info rnbd://{}/a"),
    ("transfer serve --listen {}", "transfer bench -D 10ms --pages 1 {}"),
    ("nfs gateway --server localhost --listen {}", ""),
    ("rds echo --listen {}", ""),
];

/// Commands that connect to `{}`.
const CLIENTS: [&str; 10] = [
    "rpc ping --timeout 1 {}",
    "rpc bench --timeout 1 {}",
    "block info --timeout 1 rnbd://{}/a",
    "nfs ls --timeout 1 nfs://{}/",
    "nfs ls --timeout 1 --nfs-version 3 nfs://{}/",
    "transfer bench --timeout 1 {}",
    "bench write-bw {}",
    "bench write-bw -R {}",
    "rds stress --send-addr {}",
    "rds ping -c 1 -W 1 {}",
];

/// The other places for an address.
const OTHERS: [&str; 8] = [
    "bench write-bw --bind_source_ip {} ::1",
    "block info rnbd://[::1]/a --path {}",
    "fabric test --leader {}",
    "nfs gateway --listen ::1 --server {}",
    "rds ping --source {} ::1",
    "rds stress --recv-addr {}",
    "rpc serve --listen ::1 --allow {}",
    "rpc serve --listen ::1 --metrics {}:0",
];

const ONLY_IPV6: &str = "ip address del 127.0.0.1/8 dev lo";
const LINK: &str =
    "ip link add rail0 type veth peer name far0; ip address add 192.0.2.1/24 dev rail0";

/// Both streams of a script that succeeds.
fn run(script: &str) -> String {
    let home = TempDir::new().unwrap();
    let script = format!("set +v; exec 2>&1; truncate -s 1M disk\n{script}");
    let mut process = Process::spawn(&mut isolated(&script, home.path()));
    assert_eq!(process.status(), Some(0), "{script}\n{}", process.stdout());
    process.stdout()
}

fn line(command: &str, address: &str) -> String {
    format!("pinwise {}", command.replace("{}", address))
}

/// After `setup`, each command fails for `address`. Returns each with what it said.
fn failures<'a>(setup: &str, commands: &[&'a str], address: &str) -> Vec<(&'a str, String)> {
    let mut script = format!("{setup}\n");
    for command in commands {
        script += &format!("if {}; then exit 1; fi; echo =====\n", line(command, address));
    }
    let output = run(&script);
    commands.iter().copied().zip(output.split("=====").map(String::from)).collect()
}

#[track_caller]
fn assert_all_say(failures: Vec<(&str, String)>, words: &str, is_server_blamed: bool) {
    for (command, said) in failures {
        assert!(said.contains(words), "{command}: {said}");
        assert!(is_server_blamed || !said.contains("help: start"), "{command}: {said}");
    }
}

/// Starts each server at each spelling, and tries its client at `host`.
fn serve(setup: &str, spellings: &[&str], listening: &str, host: &str) {
    for (server, client) in SERVERS {
        for spelling in spellings {
            let mut script = format!("{setup}\n{} >log 2>&1 &\n", line(server, spelling));
            script += "await log; cat log\n";
            if !client.is_empty() {
                script += &line(client, &format!("{host}:7000"));
            }
            let said = run(&script);
            // An RDS socket has no wildcard.
            let bound = if server.starts_with("rds") { host } else { listening };
            assert!(said.contains(&format!("listening on {bound}:7000")), "{script}\n{said}");
        }
    }
}

#[test]
fn a_port_alone_listens_on_every_address() {
    if can_isolate() {
        serve("", &["7000", ":7000"], "0.0.0.0", "127.0.0.1");
        let said = run("pinwise rpc serve -l 0 --metrics 7000 >log 2>&1 &\nawait log; cat log");
        assert!(said.contains("http://0.0.0.0:7000/metrics"), "{said}");
    }
}

#[test]
fn ipv6_works_beside_ipv4() {
    if can_isolate() {
        serve("", &["[::1]:7000"], "[::1]", "[::1]");
    }
}

#[test]
fn a_host_with_only_ipv6_needs_no_option() {
    if can_isolate() {
        serve(ONLY_IPV6, &["7000"], "[::]", "[::1]");
        run(&format!(
            "{ONLY_IPV6}
            printf '127.0.0.1 both\\n::1 both\\n' >hosts; mount --bind hosts /etc/hosts
            pinwise rpc serve -l 20049 >log &
            await log; pinwise rpc ping -c 1 both
            pinwise bench send-lat --local -n 5; pinwise bench write-bw --local -n 5 -R
            ip address add 2001:db8::1 dev lo nodad
            pinwise rds stress >stress.log 2>&1 &
            until grep -qs waiting stress.log; do kill -0 $!; sleep 0.02; done
            pinwise rds stress -r 2001:db8::1 -s ::1 -p 4000 -T 100ms"
        ));
    }
}

#[test]
fn no_number_is_taken_for_an_ipv4_address() {
    if !can_isolate() {
        return;
    }
    let peers = [&CLIENTS[..], &OTHERS].concat();
    let all = [&peers[..], &SERVERS.map(|(server, _)| server)].concat();
    for (commands, text) in [(&all, "127.1"), (&all, "0177.0.0.1"), (&peers, "20049")] {
        for (command, said) in failures("", commands, text) {
            let is_refused =
                said.contains("neither a host's name") || said.contains("invalid value");
            assert!(is_refused && said.contains(text), "{command}: {said}");
        }
    }
}

/// The long options under `command` whose value is an address, by its help.
fn address_options(command: &str, found: &mut BTreeSet<String>) {
    let help = pinwise(&format!("{command} -h")).succeeds();
    for line in help.lines().map(str::trim).filter(|line| line.starts_with('-')) {
        let mut words = line.split_whitespace().skip_while(|word| !word.starts_with("--"));
        if let (Some(option), Some(value)) = (words.next(), words.next())
            && value.starts_with('<')
            && !option.ends_with("bus_id")
            && ["ADDR", "HOST", "CIDR"].iter().any(|kind| value.contains(kind))
        {
            found.insert(option.into());
        }
    }
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    for name in commands.map_while(|line| line.split_whitespace().next()) {
        if name != "help" {
            address_options(&format!("{command} {name}"), found);
        }
    }
}

#[test]
fn the_tables_have_every_option_that_takes_an_address() {
    let mut options = BTreeSet::new();
    address_options("", &mut options);
    assert!(options.len() > 6, "{options:?}");
    let commands = [&CLIENTS[..], &OTHERS, &SERVERS.map(|(server, _)| server)].concat();
    options.retain(|option| !commands.iter().any(|it| it.contains(&format!("{option} {{}}"))));
    assert!(options.is_empty(), "{options:?}");
}

#[test]
fn a_link_that_is_down_is_named() {
    if !can_isolate() {
        return;
    }
    let without_carrier = format!("{LINK}; ip link set rail0 up");
    // Without a carrier, each client takes its whole timeout.
    for (setup, clients) in [(LINK, &CLIENTS[..]), (&without_carrier, &CLIENTS[..1])] {
        assert_all_say(failures(setup, clients, "192.0.2.2"), "the link of rail0 is down", false);
    }
}

#[test]
fn a_missing_route_is_named() {
    if can_isolate() {
        let failures = failures("", &CLIENTS, "192.0.2.2");
        assert_all_say(failures, "this host has no route to 192.0.2.2", false);
    }
}

#[test]
fn a_silent_host_is_told_from_a_missing_server() {
    if !can_isolate() {
        return;
    }
    let up = format!(
        "{LINK}; ip link set rail0 up; ip link set far0 up
        until ip link show rail0 | grep -q 'state UP'; do sleep 0.02; done"
    );
    let clients = [CLIENTS[0], CLIENTS[2], CLIENTS[5], CLIENTS[6]];
    assert_all_say(failures(&up, &clients, "192.0.2.2"), "its link are up", false);
    assert_all_say(failures("", &CLIENTS[..9], "127.0.0.1"), "help: start", true);
}

#[test]
fn a_server_says_that_an_address_is_not_this_hosts() {
    if can_isolate() {
        let failures = failures("", &SERVERS.map(|(server, _)| server), "192.0.2.1:7000");
        assert_all_say(failures, "no interface of this host has 192.0.2.1", false);
    }
}
