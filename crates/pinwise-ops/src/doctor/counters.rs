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

/// The counters of one port that speak of trouble, to be read again and again.
#[derive(Debug)]
pub struct ErrorCounters(Sample);

impl ErrorCounters {
    /// Reads them for the first time. A device that `/sys` does not show has none.
    pub fn of(device: &str, port: u8) -> Self {
        Self(Sample::take(Node::new(format!("/sys/class/infiniband/{device}/ports/{port}"))))
    }

    /// Those that have risen since the last reading, each with its rise.
    pub fn take_rises(&mut self) -> Vec<(String, u64)> {
        let earlier = std::mem::take(&mut self.0.counts);
        self.0 = Sample::take(self.0.port.clone());
        let rises = self.0.counts.iter().filter_map(|(name, count)| {
            // One that was reset in between has not risen.
            let rise = count.checked_sub(*earlier.get(name)?)?;
            (rise > 0).then(|| (name.clone(), rise))
        });
        rises.collect()
    }
}

/// A port's counts of trouble at one moment.
#[derive(Debug)]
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

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn each_rise_of_an_error_counter_is_taken_once() {
        let port = tempfile::tempdir().unwrap();
        let folder = port.path().join("counters");
        fs::create_dir(&folder).unwrap();
        let set = |name: &str, count: u64| fs::write(folder.join(name), count.to_string()).unwrap();
        set("symbol_error", 5);
        set("link_downed", 2);
        set("port_xmit_data", 1);
        let mut counters = ErrorCounters(Sample::take(Node::new(port.path())));
        set("symbol_error", 8);
        set("link_downed", 0);
        set("port_xmit_data", 900);
        assert_eq!(counters.take_rises(), [("symbol_error".to_owned(), 3)]);
        assert_eq!(counters.take_rises(), []);
    }
}
