//! What Debian's perftest runs, runs under its names here too, and beside it at either end.
//!
//! The device is a fake mlx5 card with two ports, on RoCE and on InfiniBand in turn.
//! `PINWISE_PERFTEST_SEEDS=0..400` runs more lines.
//! With `PINWISE_PERFTEST_HOST`, an address of this machine, they run on its own card.

mod lines;

use std::{
    env,
    ops::Range,
    os::unix::fs::symlink,
    path::Path,
    process::{Command, Output, Stdio},
    sync::Mutex,
    thread,
};

use pinwise_bench::Test;
use pinwise_fake_cards::{Card, Machine, Release};
use tempfile::TempDir;

use self::lines::{Case, generate};
use crate::{
    fake_mlx5::{free_port, listens_on, machine, machine_with_ports, wait_until_listening},
    harness::{PROGRAM, rows},
};

const STOCK: &str = "/usr/bin";
/// perftest waits for ever in many of its failures.
const STOCK_TIMEOUT: u32 = 15;
const TIMEOUT: u32 = 120;
/// The lines of the table that must be as perftest prints them.
const SETTINGS: [&str; 6] =
    [" Dual-port", " Number of qps", " Connection type", " Mtu", " Link type", " rdma_cm QPs"];

/// A folder in which pinwise has perftest's names.
fn links() -> TempDir {
    let folder = TempDir::new().unwrap();
    for test in Test::all() {
        let case = Case { test, server: Vec::new(), client: Vec::new() };
        symlink(PROGRAM, folder.path().join(case.program())).unwrap();
    }
    folder
}

/// Where the lines run.
enum Host {
    Fake(Machine),
    /// This machine, by the address of its card.
    Real(String),
}

impl Host {
    fn listens(&self, port: u16) -> bool {
        match self {
            Self::Fake(machine) => listens_on(machine, port),
            Self::Real(_) => {
                let ids = Command::new("rdma").args(["resource", "show", "cm_id"]).output();
                String::from_utf8_lossy(&ids.unwrap().stdout).contains(&format!(":{port} "))
            }
        }
    }

    /// The server's and the client's output, with the programs of these folders.
    fn run(&self, case: &Case, [server, client]: [&Path; 2], seconds: u32) -> [Output; 2] {
        let port = free_port();
        let (command, address): (&dyn Fn() -> Command, _) = match self {
            Self::Fake(machine) => (&|| machine.command("timeout"), "127.0.0.1"),
            Self::Real(address) => (&|| Command::new("timeout"), address.as_str()),
        };
        let end = |folder: &Path, options: &[String]| {
            let mut command = command();
            command.arg(seconds.to_string()).arg(folder.join(case.program())).args(options);
            command.arg(format!("-p{port}")).stdout(Stdio::piped()).stderr(Stdio::piped());
            command
        };
        let mut serving = end(server, &case.server).spawn().unwrap();
        wait_until_listening(&mut serving, port, || self.listens(port));
        let asked = end(client, &case.client).arg(address).output().unwrap();
        if !asked.status.success() {
            // `timeout` passes this on. It fails if the server has ended already.
            let pid = rustix::process::Pid::from_child(&serving);
            let _ = rustix::process::kill_process(pid, rustix::process::Signal::TERM);
        }
        [serving.wait_with_output().unwrap(), asked]
    }
}

/// What the end that leads says of the run, but for the times. None if either end has failed.
fn summary(case: &Case, outputs: &[Output; 2]) -> Option<Vec<String>> {
    let is_reversed = case.client.iter().any(|word| word.starts_with("--rev"));
    let is_timed =
        case.client.iter().any(|it| it.starts_with("-D") || it.starts_with("--duration"));
    let table = String::from_utf8_lossy(&outputs[usize::from(!is_reversed)].stdout);
    let settings = table.lines().filter(|line| SETTINGS.iter().any(|it| line.starts_with(it)));
    let mut summary = Vec::from_iter(settings.map(|it| it.split_whitespace().collect::<String>()));
    // perftest shows the MTU that was asked for even where the connection manager chooses it.
    if summary.iter().any(|line| line == "rdma_cmQPs:ON") {
        summary.retain(|line| !line.starts_with("Mtu"));
    }
    let row = rows(&table).into_iter().rfind(|row| row.len() >= 4)?;
    summary.push(format!("{:?}", &row[..if is_timed { 1 } else { 2 }]));
    outputs.iter().all(|output| output.status.success()).then_some(summary)
}

fn shown(outputs: &[Output; 2]) -> String {
    let end =
        |it: &Output| format!("{}: {}", it.status, String::from_utf8_lossy(&it.stderr).trim());
    format!("  server {}\n  client {}", end(&outputs[0]), end(&outputs[1]))
}

/// None if perftest does not run this line. Otherwise what went otherwise than with perftest.
fn compare(host: &Host, case: &Case, ours: &Path) -> Option<Vec<String>> {
    let stock = Path::new(STOCK);
    let seconds = if matches!(host, Host::Real(_)) { 2 * STOCK_TIMEOUT } else { STOCK_TIMEOUT };
    let outputs = host.run(case, [stock, stock], seconds);
    let Some(expected) = summary(case, &outputs) else {
        println!("perftest does not run {case}\n{}", shown(&outputs));
        return None;
    };
    let pairs = [("both", [ours, ours]), ("server", [ours, stock]), ("client", [stock, ours])];
    let differences = pairs.into_iter().filter_map(|(ends, folders)| {
        let outputs = host.run(case, folders, TIMEOUT);
        let found = summary(case, &outputs);
        let is_quiet =
            folders.iter().zip(&outputs).all(|(it, end)| *it != ours || end.stderr.is_empty());
        (found.as_ref() != Some(&expected) || !is_quiet).then(|| {
            format!(
                "pinwise as {ends}: {case}\n  {found:?}\n  not {expected:?}\n{}",
                shown(&outputs)
            )
        })
    });
    Some(differences.collect())
}

fn seeds() -> Range<u64> {
    let Ok(text) = env::var("PINWISE_PERFTEST_SEEDS") else { return 0..20 };
    let (first, end) = text.split_once("..").expect("a range such as 0..400");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn what_perftest_runs_runs_here_and_beside_it() {
    let hosts = match env::var("PINWISE_PERFTEST_HOST") {
        Ok(address) => vec![Some(Host::Real(address))],
        Err(_) => {
            let host = |card| machine_with_ports(card, Release::System, 2).map(Host::Fake);
            [Card::Mlx5, Card::Mlx5Ib].map(host).into()
        }
    };
    let Some(hosts) = hosts.into_iter().collect::<Option<Vec<_>>>() else { return };
    let ours = links();
    let left = Mutex::new(seeds());
    let outcomes = Mutex::new(Vec::new());
    // Much of perftest's run is sleep. A real device may be software, which needs the cores too.
    let at_once = if matches!(hosts[0], Host::Real(_)) { 2 } else { 3 };
    thread::scope(|scope| {
        for _ in 0..at_once {
            scope.spawn(|| {
                loop {
                    let Some(seed) = left.lock().unwrap().next() else { break };
                    let host = &hosts[seed as usize % hosts.len()];
                    let case = generate(seed);
                    let outcome = compare(host, &case, ours.path());
                    for difference in outcome.iter().flatten() {
                        eprintln!("seed {seed}, {difference}");
                    }
                    if outcome.as_ref().is_some_and(Vec::is_empty) {
                        println!("seed {seed} agrees: {case}");
                    }
                    outcomes.lock().unwrap().extend(outcome.map(|differences| differences.len()));
                }
            });
        }
    });
    let outcomes = outcomes.into_inner().unwrap();
    println!("perftest ran {} of {} lines", outcomes.len(), seeds().count());
    assert_eq!(outcomes.iter().sum::<usize>(), 0, "runs differed");
    assert!(3 * outcomes.len() >= seeds().count(), "perftest ran too few lines");
}

/// Each program gets as far as looking for a device that is not there. That takes no time, so these
/// are many more.
#[test]
fn what_perftest_parses_parses_here() {
    if machine(Card::Mlx5, Release::System).is_none() {
        return;
    }
    let ours = links();
    let mut parsed = 0;
    for case in (1000..1400).map(generate) {
        let complaint = |folder: &Path| {
            let mut command = Command::new(folder.join(case.program()));
            let output = command.args(&case.client).args(["-d", "absent_0", "127.0.0.1"]).output();
            String::from_utf8(output.unwrap().stderr).unwrap()
        };
        let stock = complaint(Path::new(STOCK));
        if stock.contains("Did not detect devices") || stock.contains("absent_0") {
            let ours = complaint(ours.path());
            assert!(ours.contains("absent_0"), "{case}: {ours}");
            parsed += 1;
        } else {
            println!(
                "perftest does not parse {case}: {}",
                stock.lines().next().unwrap_or_default()
            );
        }
    }
    assert!(parsed > 300, "perftest parsed only {parsed} lines");
}
