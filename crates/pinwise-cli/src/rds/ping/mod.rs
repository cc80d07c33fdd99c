//! `pinwise rds ping`.
//!
//! Only one process can own an RDS address. If another owns the source, the pings go through that
//! process. Otherwise this one starts a node of its own, which it marks as transient.

mod strays;

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr, UdpSocket},
    process::{self, ExitCode},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use pinwise::{Cards, Error, ErrorKind, Result};
use pinwise_base::system::explain_unreachable;
use pinwise_base::text::{columns, printable};
use pinwise_rds::{Node, NodeConfig, Ping, Round, monitor};
use serde_json::json;

use self::strays::{History, Stray};
use crate::{
    number,
    output::{self, print, remark},
    rds::common,
    service::Common,
    signals::Signals,
};

/// How often a round is tried while its source changes hands, and the pause before each new try.
const TRIES: u32 = 20;
const HANDOVER: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
#[command(
    after_help = "The exit status is 0 if each host answered at least once on each type of service."
)]
pub(super) struct Args {
    /// More than one host or type of service is shown as a matrix
    #[arg(required = true, value_name = "HOST")]
    hosts: Vec<String>,
    /// Rounds to send; 0 for no end [default: no end, or 1 for a matrix]
    #[arg(short, long, value_name = "N", value_parser = number::size)]
    count: Option<u64>,
    /// From the start of one round to the next: seconds, or with `ms` or `us`
    #[arg(short, long, value_name = "TIME", value_parser = number::time, default_value = "1")]
    interval: Duration,
    /// The address to send from [default: that of the route to each host]
    #[arg(short = 'I', long, value_name = "ADDR")]
    source: Option<String>,
    /// Types of service, such as `4` or `0,2,4-7`
    #[arg(short = 'Q', long, value_name = "LIST", value_parser = number::list, default_value = "0")]
    tos: number::List,
    /// How long a round waits for its answers
    #[arg(short = 'W', long, value_name = "TIME", value_parser = number::time, default_value = "5")]
    timeout: Duration,
    #[command(flatten)]
    common: Common,
}

/// Asks the routing table, and sends nothing.
fn source_for(mut host: SocketAddr) -> Result<SocketAddr> {
    host.set_port(1);
    let any = if host.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
    let found = UdpSocket::bind(any).and_then(|it| it.connect(host).and_then(|()| it.local_addr()));
    let mut source = found.map_err(|cause| {
        let error =
            Error::os(format_args!("cannot find a source address for {}", host.ip()), cause);
        explain_unreachable(error.with_help("give one with -I"), host, "check the address")
    })?;
    source.set_port(0);
    Ok(source)
}

/// One round from one source.
struct Outcome {
    source: IpAddr,
    device: String,
    /// The process that sent it, if that is another.
    through: Option<u32>,
    pings: Vec<Ping>,
}

impl Outcome {
    fn origin(&self) -> String {
        let through =
            self.through.map(|pid| format!(", through process {pid}")).unwrap_or_default();
        format!("from {} on {}{through}", self.source, printable(&self.device))
    }
}

struct Owner {
    pid: u32,
    /// A service's address is left free while it is down, so that it can start again.
    is_service: bool,
}

struct Pinger<'a> {
    common: &'a Common,
    /// Opened once there is an address that no other process owns.
    cards: Option<Cards>,
    /// One for each card that has such an address.
    nodes: Vec<Node>,
    /// Which of them each source last went through.
    node_of: HashMap<IpAddr, usize>,
    /// The last owner of each source.
    owners: HashMap<IpAddr, Owner>,
    /// Of each source, with the process that it last went through.
    histories: HashMap<IpAddr, (Option<u32>, History)>,
}

impl Pinger<'_> {
    /// Another ping may take the source, or give it up, at any moment. There is no round while its
    /// service is down.
    fn ping(&mut self, source: IpAddr, round: &Round) -> Result<Option<Outcome>> {
        let owner = || monitor::owner(source).filter(|&pid| pid != process::id());
        let mut tries = 1;
        loop {
            let through = owner();
            match (through, self.owners.get(&source)) {
                (None, Some(Owner { is_service: true, .. })) => return Ok(None),
                (Some(pid), known) if known.is_none_or(|known| known.pid != pid) => {
                    let nodes = monitor::info(pid).unwrap_or_default();
                    let is_service = nodes.iter().any(|node| !node.transient);
                    self.owners.insert(source, Owner { pid, is_service });
                }
                _ => {}
            }
            let error = match self.ping_through(through, round) {
                Ok((device, pings)) => return Ok(Some(Outcome { source, device, through, pings })),
                Err(error) => error,
            };
            thread::sleep(HANDOVER);
            let lost_race =
                through.is_none() && error.kind() == ErrorKind::AddressInUse && tries < 3;
            if tries == TRIES || owner() == through && !lost_race {
                return Err(error);
            }
            tries += 1;
        }
    }

    /// The late and repeated answers that have come by the end of a round.
    fn strays(&mut self, number: u64, outcome: &Outcome) -> Vec<Stray> {
        let (through, history) = self.histories.entry(outcome.source).or_default();
        if std::mem::replace(through, outcome.through) != outcome.through {
            *history = History::default();
        }
        history.add(number, &outcome.pings, |after| match outcome.through {
            // If it has ended, the next round says so.
            Some(pid) => monitor::answers(pid, outcome.source, after).unwrap_or_default(),
            None => self.nodes[self.node_of[&outcome.source]].answers(after),
        })
    }

    /// This process's node on the card that has `source`.
    fn node_for(&mut self, source: SocketAddr) -> Result<&Node> {
        let cards = match &self.cards {
            Some(cards) => cards,
            None => self.cards.insert(common::cards(self.common.device().as_deref())?),
        };
        let device = cards.with_address(source)?;
        let known = self.nodes.iter().position(|node| *node.device() == device);
        let index = known.unwrap_or(self.nodes.len());
        if known.is_none() {
            self.nodes.push(Node::start(&device, NodeConfig::new().transient(true))?);
        }
        self.node_of.insert(source.ip(), index);
        Ok(&self.nodes[index])
    }

    fn ping_through(&mut self, owner: Option<u32>, round: &Round) -> Result<(String, Vec<Ping>)> {
        let Some(pid) = owner else {
            let node = self.node_for(round.source())?;
            return Ok((node.device().name().into(), node.ping(round)?));
        };
        let (device, pings) = monitor::ping(pid, round).map_err(|error| blame_owner(pid, error))?;
        match self.common.device().as_deref().map(str::trim).filter(|&wanted| wanted != device) {
            None => Ok((device, pings)),
            Some(wanted) => {
                let device = printable(&device);
                let message =
                    format!("process {pid} owns the source address on {device}, not {wanted}");
                Err(Error::new(ErrorKind::AddressInUse, message))
            }
        }
    }
}

/// Explains why a ping needs an answer from another process, when that process gives none.
fn blame_owner(pid: u32, error: Error) -> Error {
    if error.kind() != ErrorKind::TimedOut {
        return error;
    }
    error.with_help(format!(
        "process {pid} owns the source address, so pings go through it: resume or end it, or \
         choose another address with -I"
    ))
}

fn matrix(outcome: &Outcome, tos: &[u8]) -> String {
    let heads = tos.iter().map(|tos| format!("ToS {tos}"));
    let mut rows = vec![Vec::from_iter(["usec".into()].into_iter().chain(heads))];
    let mut failures = String::new();
    for row in outcome.pings.chunks(tos.len()) {
        let cell = |ping: &Ping| {
            ping.round_trip.as_ref().map_or("-".into(), |it| it.as_micros().to_string())
        };
        rows.push([row[0].host.to_string()].into_iter().chain(row.iter().map(cell)).collect());
        let failure = row.iter().find_map(|ping| ping.round_trip.as_ref().err());
        if let Some(why) = failure {
            failures += &format!("{}: {}\n", row[0].host, printable(why));
        }
    }
    format!("Pings {}\n{}{failures}", outcome.origin(), columns(&rows, 1..usize::MAX))
}

fn line(number: u64, ping: &Ping) -> String {
    match &ping.round_trip {
        Ok(time) => format!(" {number:3}: {} usec\n", time.as_micros()),
        Err(why) => format!(" {number:3}: ERROR: {}\n", printable(why)),
    }
}

/// As rds-ping prints it. Beside a matrix it says which cell it is for.
fn stray_line(stray: &Stray, is_matrix: bool) -> String {
    let Stray { round, host, tos, round_trip_us, duplicate } = stray;
    let cell = if is_matrix { format!(" ({host}, ToS {tos})") } else { String::new() };
    format!(" {round:3}: {round_trip_us:.0} usec{}{cell}\n", if *duplicate { " DUP!" } else { "" })
}

fn json_line(number: u64, outcome: &Outcome, strays: &[Stray]) -> String {
    let ping = |Ping { host, tos, round_trip, .. }: &Ping| {
        let usec = round_trip.as_ref().ok().map(|time| time.as_secs_f64() * 1e6);
        json!({ "host": host, "tos": tos, "round_trip_us": usec, "error": round_trip.as_ref().err() })
    };
    let Outcome { source, device, through, pings } = outcome;
    let pings = Vec::from_iter(pings.iter().map(ping));
    let round = json!({ "round": number, "source": source, "device": device, "through_pid": through, "pings": pings, "strays": strays });
    format!("{round}\n")
}

/// The hosts, grouped by the address that each is pinged from.
fn sources(args: &Args) -> Result<Vec<(SocketAddr, Vec<IpAddr>)>> {
    let given = args.source.as_deref().map(common::host).transpose()?;
    let mut groups: Vec<(SocketAddr, Vec<IpAddr>)> = Vec::new();
    for host in &args.hosts {
        let host = common::host(host)?;
        let source = given.map_or_else(|| source_for(host), Ok)?;
        match groups.iter_mut().find(|(known, _)| *known == source) {
            Some((_, hosts)) => hosts.push(host.ip()),
            None => groups.push((source, vec![host.ip()])),
        }
    }
    Ok(groups)
}

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    let tos: Result<Vec<u8>, _> =
        args.tos.0.iter().map(|tos| common::tos(&tos.to_string())).collect();
    let tos = tos.map_err(Error::invalid_input)?;
    let round = |(source, hosts): (SocketAddr, Vec<_>)| {
        (
            source.ip(),
            hosts.len() * tos.len(),
            Round::new(source, hosts).tos(tos.clone()).timeout(args.timeout),
        )
    };
    let rounds = Vec::from_iter(sources(args)?.into_iter().map(round));
    let mut answered = vec![false; args.hosts.len() * tos.len()];
    let is_matrix = answered.len() > 1;
    let count = args.count.unwrap_or(is_matrix.into());

    let passed = Arc::new(AtomicBool::new(false));
    let so_far = passed.clone();
    Signals::watch(move || output::exit((!so_far.load(Ordering::Relaxed)).into()))?;
    crate::stat::answer();
    let mut pinger = Pinger {
        common: &args.common,
        cards: None,
        nodes: Vec::new(),
        node_of: HashMap::new(),
        owners: HashMap::new(),
        histories: HashMap::new(),
    };
    let mut next = Instant::now();
    for number in (1..).take_while(|&number| count == 0 || number <= count) {
        thread::sleep(next.saturating_duration_since(Instant::now()));
        next = Instant::now() + args.interval;
        let mut marks = answered.iter_mut();
        let mut text = String::new();
        for (source, cells, round) in &rounds {
            let Some(outcome) = pinger.ping(*source, round)? else {
                remark(
                    "warning",
                    format_args!("no round {number}: the service that owned {source} has ended"),
                );
                // This source's cells keep their marks.
                marks.nth(cells - 1);
                continue;
            };
            for (ping, mark) in outcome.pings.iter().zip(&mut marks) {
                *mark |= ping.round_trip.is_ok();
            }
            let strays = pinger.strays(number, &outcome);
            if args.common.json {
                text += &json_line(number, &outcome, &strays);
                continue;
            }
            let (earlier, own): (Vec<_>, Vec<_>) = strays.iter().partition(|it| it.round < number);
            text.extend(earlier.iter().map(|stray| stray_line(stray, is_matrix)));
            if is_matrix {
                text += &matrix(&outcome, &tos);
            } else {
                if number == 1 {
                    remark("pinging", outcome.origin());
                }
                text.extend(outcome.pings.iter().map(|ping| line(number, ping)));
            }
            text.extend(own.iter().map(|stray| stray_line(stray, is_matrix)));
        }
        passed.store(!answered.contains(&false), Ordering::Relaxed);
        print(&text);
    }
    Ok(ExitCode::from(u8::from(answered.contains(&false))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_owner_is_named_with_the_way_round_it() {
        let error = blame_owner(42, Error::new(ErrorKind::TimedOut, "timed out after 10s"));
        let help = error.help().unwrap();
        assert!(help.contains("process 42 owns the source address") && help.contains("-I"));
        assert!(blame_owner(42, Error::invalid_input("too many hosts")).help().is_none());
    }
}
