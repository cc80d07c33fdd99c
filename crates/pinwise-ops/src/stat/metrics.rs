//! Ledgers in Prometheus's text format.

use std::collections::BTreeMap;

use pinwise_base::text::printable;

use super::{Holding, Stat};

/// The format wants each metric's series together, under one header.
#[derive(Default)]
struct Metrics(BTreeMap<String, String>);

impl Metrics {
    fn add(&mut self, name: &str, meaning: &str, labels: &str, value: u64) {
        let name = format!("pinwise_{name}");
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let series = format!("{name}{{{labels}}} {value}\n");
        let header = |name: &String| format!("# HELP {name} {meaning}\n# TYPE {name} {kind}\n");
        *self.0.entry(name).or_insert_with_key(header) += &series;
    }

    fn add_bytes(&mut self, prefix: &str, labels: &str, holding: &Holding) {
        for gauge in Holding::GAUGES {
            let name = format!("{prefix}{}_bytes", gauge.name);
            self.add(&name, gauge.meaning, labels, (gauge.get)(holding));
        }
    }
}

/// The processes' figures as metrics, labelled with `pid` and, in `pinwise_owner_*`, with `owner`.
pub fn prometheus(stats: &[Stat]) -> String {
    let mut metrics = Metrics::default();
    for Stat { pid, ledger, kernel, .. } in stats {
        let labels = format!("pid=\"{pid}\"");
        for (name, meaning, value) in [
            ("budget_bytes", "The budget's limit.", ledger.budget_bytes),
            ("peak_bytes", "The most bytes that were ever charged at once.", ledger.peak_bytes),
            ("vm_pin_bytes", "The kernel's VmPin.", kernel.vm_pin_bytes),
            ("resident_bytes", "The kernel's VmRSS plus huge pages.", kernel.resident_bytes),
        ] {
            metrics.add(name, meaning, &labels, value);
        }
        metrics.add_bytes("", &labels, &ledger.total);
        // Counts are not given by owner: they would fall whenever one of several namesakes ends.
        for (name, &count) in &ledger.total.counters {
            if name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_')) {
                let meaning = format!("The ledger's count of {}.", name.replace('_', " "));
                metrics.add(&format!("{name}_total"), &meaning, &labels, count);
            }
        }
        for owners in &ledger.owners {
            let name = printable(&owners.name).replace('\\', r"\\").replace('"', "\\\"");
            let labels = format!("{labels},owner=\"{name}\"");
            metrics.add_bytes("owner_", &labels, &owners.holding);
            metrics.add("owners", "Owners of this name.", &labels, owners.count);
            metrics.add("owner_reserve_bytes", "Bytes set aside.", &labels, owners.reserve_bytes);
            if let Some(cap) = owners.cap_bytes {
                metrics.add("owner_cap_bytes", "The most bytes that may be held.", &labels, cap);
            }
        }
    }
    metrics.0.into_values().collect()
}
