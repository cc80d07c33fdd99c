//! Ledgers as tables for a terminal. Names come from another process, so they are escaped.

use std::fmt;

use pinwise::ByteSize;
use pinwise_base::text::{columns, printable};

use super::{Holding, Stat, peers::Peer};

fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

fn row(name: String, holding: &Holding) -> Vec<String> {
    [name]
        .into_iter()
        .chain(Holding::GAUGES.iter().map(|gauge| size((gauge.get)(holding))))
        .collect()
}

fn traffic(peers: &[Peer]) -> String {
    let titles = [
        "peer",
        "protocol",
        "connections",
        "reconnects",
        "calls",
        "errors",
        "received",
        "sent",
        "mean",
        "p50",
        "p99",
    ];
    let bound = |micros: Option<u64>| match micros {
        Some(micros) => format!("<{}", time(micros as f64)),
        None => "longer".into(),
    };
    let mut rows = vec![titles.map(String::from).to_vec()];
    for peer in peers {
        let mut row = vec![peer.name(), printable(&format!("{} {}", peer.protocol, peer.role))];
        let counts = [peer.connections, peer.reconnects, peer.calls, peer.errors];
        row.extend(counts.map(|count| count.to_string()));
        row.extend([peer.received_bytes, peer.sent_bytes].map(size));
        if let Some(latency) = &peer.latency {
            row.extend([time(latency.mean_us), bound(latency.p50_us), bound(latency.p99_us)]);
        }
        rows.push(row);
    }
    columns(&rows, 2..titles.len())
}

fn time(micros: f64) -> String {
    match micros {
        ..1e3 => format!("{micros:.0} us"),
        1e3..1e6 => format!("{:.1} ms", micros / 1e3),
        _ => format!("{:.1} s", micros / 1e6),
    }
}

/// The process's name, with its subcommand.
fn command(stat: &Stat) -> String {
    match &stat.ledger.subcommand {
        Some(subcommand) => printable(&format!("{} {subcommand}", stat.command)),
        None => printable(&stat.command),
    }
}

impl fmt::Display for Stat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pid, ledger, kernel, .. } = self;
        let charged = size(ledger.total.charged_bytes);
        let budget = size(ledger.budget_bytes);
        let peak = size(ledger.peak_bytes);
        let command = command(self);
        writeln!(
            f,
            "process {pid} ({command}): {charged} of a budget of {budget}, at most {peak} so far\n"
        )?;

        let titles = Holding::GAUGES.iter().map(|gauge| gauge.name.replace('_', " "));
        let mut rows = vec![Vec::from_iter(["owner".into()].into_iter().chain(titles))];
        for owners in &ledger.owners {
            let mut name = printable(&owners.name);
            if owners.count > 1 {
                name += &format!(" (x{})", owners.count);
            }
            let mut row = row(name, &owners.holding);
            if owners.reserve_bytes > 0 {
                row.push(format!("reserve {}", size(owners.reserve_bytes)));
            }
            if let Some(cap) = owners.cap_bytes {
                row.push(format!("cap {}", size(cap)));
            }
            rows.push(row);
        }
        rows.push(row("total".into(), &ledger.total));
        writeln!(f, "{}", columns(&rows, 1..Holding::GAUGES.len() + 1))?;

        if !ledger.peers.is_empty() {
            writeln!(f, "{}", traffic(&ledger.peers))?;
        }

        for row in ledger.refused_connections.iter().filter(|row| row.count > 0) {
            let protocol = printable(&row.protocol);
            let limit = printable(&row.limit);
            writeln!(f, "refused connections: {} ({protocol}, limit {limit})", row.count)?;
        }

        let pinned = size(kernel.vm_pin_bytes);
        let resident = size(kernel.resident_bytes);
        writeln!(f, "kernel: VmPin {pinned}, resident {resident}")?;
        let counts = ledger.total.counters.iter().filter(|(_, count)| **count > 0);
        let counts: Vec<_> =
            counts.map(|(name, n)| format!("{} {n}", printable(name).replace('_', " "))).collect();
        if counts.is_empty() { Ok(()) } else { writeln!(f, "counts: {}", counts.join(", ")) }
    }
}

/// A table with one line for each process.
pub fn overview(stats: &[Stat]) -> String {
    let titles =
        ["pid", "budget", "charged", "in use", "registered", "VmPin", "resident", "command"];
    let line = |stat: &Stat| {
        let Stat { pid, ledger, kernel, .. } = stat;
        let sizes = [
            ledger.budget_bytes,
            ledger.total.charged_bytes,
            ledger.total.in_use_bytes,
            ledger.total.registered_bytes,
            kernel.vm_pin_bytes,
            kernel.resident_bytes,
        ];
        [pid.to_string()].into_iter().chain(sizes.map(size)).chain([command(stat)]).collect()
    };
    let rows = [titles.map(String::from).to_vec()].into_iter().chain(stats.iter().map(line));
    columns(&rows.collect::<Vec<_>>(), 0..titles.len() - 1)
}
