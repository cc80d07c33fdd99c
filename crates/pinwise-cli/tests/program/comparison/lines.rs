//! Seeded command lines for perftest: mostly ones that it runs, in all the ways that scripts spell them.

use std::fmt;

use fastrand::Rng;
use pinwise_bench::{Kind, Test, Verb};

/// A test, and the options of each end.
#[derive(Debug)]
pub(super) struct Case {
    pub test: Test,
    pub server: Vec<String>,
    pub client: Vec<String>,
}

impl Case {
    pub(super) fn program(&self) -> String {
        format!("ib_{}", self.test.name().replace('-', "_"))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}] [{}]", self.program(), self.server.join(" "), self.client.join(" "))
    }
}

/// Which ends get an option.
#[derive(Clone, Copy, PartialEq)]
enum Ends {
    Both,
    /// Both, or either alone.
    Any,
    /// Both, or the client alone if the server is only a target.
    Work,
}

use Ends::{Any, Both, Work};

/// An option: the tests that take it, its ends, its spellings, and its values if it has any.
type Entry = (fn(Test) -> bool, Ends, &'static str, &'static str);

const ALL: fn(Test) -> bool = |_| true;
const BANDWIDTH: fn(Test) -> bool = |test| test.kind == Kind::Bandwidth;
const LATENCY: fn(Test) -> bool = |test| test.kind == Kind::Latency;
const SEND: fn(Test) -> bool = |test| test.verb == Verb::Send;
const FETCH: fn(Test) -> bool = |test| test.verb.fetches();
const PUSH: fn(Test) -> bool = |test| !test.verb.fetches();

#[rustfmt::skip]
const OPTIONS: &[Entry] = &[
    (ALL, Both, "-R --rdma_cm --rdma", ""),
    (ALL, Both, "-R", ""),
    (ALL, Both, "-z --comm_rdma_cm --com", ""),
    (PUSH, Both, "-c --connection --con", "RC UC"),
    (SEND, Both, "-c --connection", "UD"),
    (ALL, Both, "--reversed --rev", ""),
    (BANDWIDTH, Both, "-b --bidirectional --bi", ""),
    (BANDWIDTH, Both, "-q --qp", "1 2 3 0x4"),
    (BANDWIDTH, Both, "-O --dualport --dua", ""),
    (ALL, Both, "-x --gid-index --gid", "0 1 257"),
    (ALL, Both, "--ipv6 --ip", ""),
    (ALL, Any, "-m --mtu", "256 512 1024 2048 4096 0 1500 9000"),
    (ALL, Any, "-m", "4096"),
    (ALL, Any, "-i --ib-port", "1 01"),
    (ALL, Any, "-S --sl", "0 3 256"),
    (ALL, Any, "--tclass --tcl", "0 106 362"),
    (ALL, Any, "-u --qp-timeout", "0 14 20 274"),
    (ALL, Any, "--retry_count --ret", "0 5 7 100"),
    (ALL, Any, "--flow_label", "0 77 1048576"),
    (ALL, Any, "--pkey_index --pk", "0 4000"),
    (ALL, Any, "--dlid", "0"),
    (ALL, Any, "-T --tos", "0 41 255"),
    (ALL, Any, "-t --tx-depth --tx", "4 16 128 1000"),
    (BANDWIDTH, Any, "-Q --cq-mod --cq", "1 2 100"),
    (BANDWIDTH, Any, "-l --post_list", "1 2 4"),
    (BANDWIDTH, Any, "--recv_post_list", "1 2 4"),
    (SEND, Any, "-r --rx-depth", "31 64 512"),
    (ALL, Any, "-r", "1"),
    (SEND, Any, "--use-srq --use-", ""),
    (PUSH, Any, "-I --inline_size", "0 16 64 912"),
    (SEND, Any, "--inline_recv", "32"),
    (FETCH, Any, "-o --outs", "1 4 0 -1 1000"),
    (|test| test.verb == Verb::Atomic, Work, "-A --atomic_type", "FETCH_AND_ADD CMP_AND_SWAP"),
    (|test| test.verb != Verb::Write, Any, "-e --events --ev", ""),
    (ALL, Any, "--mr_per_qp --mr", ""),
    (ALL, Any, "--use_old_post_send --use_ol", ""),
    (ALL, Any, "--disable_pcie_relaxed --dis", ""),
    (ALL, Any, "--mmap-offset", "4096"),
    (ALL, Any, "--wait_destroy", "0"),
    (ALL, Any, "-f --margin", "0 1"),
    (ALL, Any, "--latency_gap", "0"),
    (LATENCY, Any, "--latency_gap", "10"),
    (ALL, Any, "--rate_limit", "10 2.5 100"),
    (ALL, Any, "--rate_limit_type", "HW"),
    (ALL, Any, "--rate_units", "g"),
    (ALL, Any, "--burst_size", "0"),
    (ALL, Any, "-w --limit_bw", "0 0G 0.0Gb/s none"),
    (ALL, Any, "-y --limit_msgrate", "0 0Mpps 0x"),
    (ALL, Any, "--report_gbits --report_gbit --report_g", ""),
    (ALL, Any, "--report-both", ""),
    (ALL, Any, "--cpu_util --cpu", ""),
    (BANDWIDTH, Any, "-N --noPeak --no", ""),
    (LATENCY, Any, "-H --report-histogrm -U --report-unsorted", ""),
    (ALL, Any, "--source_ip -j -J --remote_ip", "192.0.2.1"),
    (ALL, Any, "-Z -P --tcp --promiscuous --vlan_en", ""),
    (ALL, Any, "-B -E --local_mac", "02:00:00:00:00:01"),
    (ALL, Any, "-L --hop_limit --reply_every", "64"),
];

fn pick<'a>(random: &mut Rng, choices: &'a str) -> &'a str {
    random.choice(Vec::from_iter(choices.split(' '))).unwrap()
}

/// An option with its value apart or attached.
fn spell(random: &mut Rng, names: &str, values: &str) -> Vec<String> {
    let name = pick(random, names);
    match pick(random, values) {
        "" => vec![name.into()],
        value if random.bool() => vec![name.into(), value.into()],
        value if name.starts_with("--") => vec![format!("{name}={value}")],
        value => vec![format!("{name}{value}")],
    }
}

pub(super) fn generate(seed: u64) -> Case {
    let random = &mut Rng::with_seed(seed);
    let test = random.choice(Vec::from_iter(Test::all())).unwrap();
    let mut entries = Vec::from_iter(OPTIONS.iter().filter(|entry| entry.0(test)).copied());
    random.shuffle(&mut entries);
    entries.truncate(random.usize(1..7));
    let has = |entries: &[Entry], name| entries.iter().any(|entry| entry.2.starts_with(name));
    // perftest takes -T only with -R.
    if has(&entries, "-T") {
        entries.push((ALL, Both, "-R", ""));
    }
    // With the connection manager, perftest's --reversed has the end without a host dial.
    if has(&entries, "-R") || has(&entries, "-z") {
        entries.retain(|entry| !entry.2.starts_with("--reversed"));
    }
    let is_target = !SEND(test) && !test.is_ping_pong() && !has(&entries, "--reversed");

    entries.push(match random.u8(..24) {
        0 => (ALL, Work, "-D --duration", "1"),
        _ => (ALL, Work, "-n --iters --it", "8 20 0x10 014 40"),
    });
    match (test.verb, random.u8(..12)) {
        (Verb::Atomic, ..3) => entries.push((ALL, Any, "-s --size", "8")),
        (Verb::Atomic, _) | (_, 0) => {}
        _ => entries.push((ALL, Work, "-s --size --siz", "1 2 64 100 0x100 1K 1024 64bytes 8G")),
    }
    // Without it, perftest fails where it cannot time the processor's clock.
    entries.push((ALL, Both, "-F --CPU-freq", ""));
    random.shuffle(&mut entries);

    let mut case = Case { test, server: Vec::new(), client: Vec::new() };
    for (_, ends, names, values) in entries {
        let words = spell(random, names, values);
        let roll = random.u8(..4);
        let may_differ = ends == Any || (ends == Work && is_target);
        if !(may_differ && roll < 2) {
            case.server.extend(words.clone());
        }
        if !(ends == Any && roll == 2) {
            case.client.extend(words);
        }
    }
    case
}
