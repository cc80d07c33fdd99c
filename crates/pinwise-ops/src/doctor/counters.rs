//! A port's error counters: which of its files in `/sys` speak of trouble, and whether they rise.

use std::collections::BTreeMap;

use super::{Check, Level, Node};

/// Drivers name their counters as they please, so those that count trouble are known by a part of the
/// name. The first match holds.
const TROUBLES: [(&[&str], &str); 4] = [
    (
        &[
            "symbol_error",
            "link_error",
            "link_downed",
            "link_integrity",
            "port_rcv_errors",
            "physical_errors",
            "crc",
        ],
        "the link itself is faulty: reseat or replace the cable and its transceivers",
    ),
    (
        &["rnr", "out_of_buffer"],
        "a receiver ran out of posted receives: give it more, or send it less at once",
    ),
    (
        &["seq", "timeout", "retry", "duplicate", "discard", "overrun", "dropped"],
        "packets are being lost: look for congestion or a dead peer, and on RoCE check PFC, ECN and the MTU along the path",
    ),
    (
        &["err"],
        "requests are failing: look in the programs' logs for bad keys, lengths or partitions",
    ),
];

fn remedy(counter: &str) -> Option<&'static str> {
    // These have "err" in them by chance, and rxe's `ack_deferred` rises with healthy traffic.
    let counter = counter.to_lowercase().replace("deferred", "").replace("interrupt", "");
    let known = TROUBLES.iter().find(|(parts, _)| parts.iter().any(|part| counter.contains(part)));
    known.map(|(_, remedy)| *remedy)
}

/// A port's counts of trouble at one moment.
pub(super) struct Sample {
    pub(super) port: Node,
    counts: BTreeMap<String, u64>,
}

impl Sample {
    pub(super) fn take(port: Node) -> Self {
        let files = ["counters", "hw_counters"].into_iter().flat_map(|set| port.at(set).children());
        let troubles = files.filter(|file| remedy(&file.name()).is_some());
        let counts = troubles.filter_map(|file| Some((file.name(), file.number()?))).collect();
        Self { port, counts }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    /// Reads the counters again, and reports on both readings.
    pub(super) fn compare(self, mut check: Check<'_>) {
        let now = Self::take(self.port).counts;
        let mut rising = BTreeMap::<_, Vec<_>>::new();
        let mut old = Vec::new();
        for (name, &count) in now.iter().filter(|(_, count)| **count > 0) {
            match (count.saturating_sub(*self.counts.get(name).unwrap_or(&count)), remedy(name)) {
                (rise @ 1.., Some(remedy)) => {
                    rising.entry(remedy).or_default().push(format!("{name} by {rise} to {count}"));
                }
                _ => old.push(format!("{name} {count}")),
            }
        }
        for (remedy, counters) in &rising {
            check.found(Level::Warning, format!("rising: {}", counters.join(", ")), *remedy);
        }
        if !old.is_empty() {
            let remedy = "run `pinwise doctor --watch 60` under load; a counter at its maximum rises no further until it is reset";
            check.found(
                Level::Note,
                format!("counted earlier, not rising: {}", old.join(", ")),
                remedy,
            );
        } else if rising.is_empty() {
            check.ok(match now.len() {
                0 => "the driver has no error counters".into(),
                count => format!("all {count} error counters are zero"),
            });
        }
    }
}
