//! Ledgers and traffic as Prometheus's metrics.

use std::{collections::BTreeSet, fmt, time::Duration};

use pinwise_base::text::printable;
use pinwise_runtime::traffic::Latency;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet, prometheus_text},
    metrics::MetricType,
    registry::Registry,
};

use super::{Holding, Owners, Stat, peers::Peer};

const REFUSED: &str = "refused_connections";

type Labels = Vec<(&'static str, String)>;

/// The processes' figures as metrics, labelled with `pid`; in `pinwise_owner_*` also with `owner`, and in
/// `pinwise_peer_*` with `protocol`, `role` and `peer`.
pub fn prometheus(stats: &[Stat]) -> String {
    let labelled = stats.iter().map(|stat| (vec![("pid", stat.pid.to_string())], stat.clone()));
    encode(labelled.collect())
}

/// The text format's version 0.0.4, for processes that each have these labels.
pub(crate) fn encode(processes: Vec<(Labels, Stat)>) -> String {
    let mut registry = Registry::with_prefix("pinwise");
    registry.register_collector(Box::new(Processes(processes)));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
    text
}

#[derive(Debug)]
struct Processes(Vec<(Labels, Stat)>);

/// The series of a group of metrics, such as one for each owner.
struct Series<'a, T>(Vec<(Labels, &'a T)>);

impl<T> Series<'_, T> {
    /// Encodes one gauge or counter, for the items that have a `value`.
    fn encode(
        &self,
        encoder: &mut DescriptorEncoder<'_>,
        kind: MetricType,
        (name, meaning): (&str, &str),
        value: impl Fn(&T) -> Option<u64>,
    ) -> fmt::Result {
        let values = self.0.iter().filter_map(|(labels, item)| Some((labels, value(item)?)));
        let mut values = values.peekable();
        if values.peek().is_none() {
            return Ok(());
        }
        let mut metric = encoder.encode_descriptor(name, meaning, None, kind)?;
        for (labels, value) in values {
            let mut series = metric.encode_family(labels)?;
            match kind {
                MetricType::Counter => series.encode_counter::<NoLabelSet, _, u64>(&value, None)?,
                // The encoder fails for a gauge beyond this, as a budget without a limit is.
                _ => series.encode_gauge(&i64::try_from(value).unwrap_or(i64::MAX))?,
            }
        }
        Ok(())
    }

    fn gauge(
        &self,
        encoder: &mut DescriptorEncoder<'_>,
        name: &str,
        meaning: &str,
        value: impl Fn(&T) -> u64,
    ) -> fmt::Result {
        self.encode(encoder, MetricType::Gauge, (name, meaning), |item| Some(value(item)))
    }

    fn counter(
        &self,
        encoder: &mut DescriptorEncoder<'_>,
        name: &str,
        meaning: &str,
        value: impl Fn(&T) -> u64,
    ) -> fmt::Result {
        self.encode(encoder, MetricType::Counter, (name, meaning), |item| Some(value(item)))
    }
}

impl Collector for Processes {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut processes = Series(Vec::new());
        let mut owners = Series(Vec::new());
        let mut peers = Series(Vec::new());
        let mut refusals = Series(Vec::new());
        for (labels, stat) in &self.0 {
            processes.0.push((labels.clone(), stat));
            for owner in &stat.ledger.owners {
                let more = [("owner", printable(&owner.name))];
                owners.0.push(([labels, &more[..]].concat(), owner));
            }
            for peer in &stat.ledger.peers {
                let more = [
                    ("protocol", printable(&peer.protocol)),
                    ("role", printable(&peer.role)),
                    ("peer", peer.name()),
                ];
                peers.0.push(([labels, &more[..]].concat(), peer));
            }
            for row in &stat.ledger.refused_connections {
                let more =
                    [("protocol", printable(&row.protocol)), ("limit", printable(&row.limit))];
                refusals.0.push(([labels, &more[..]].concat(), row));
            }
        }
        encode_processes(&mut encoder, &processes)?;
        encode_owners(&mut encoder, &owners)?;
        let meaning = "Requests to connect that were refused.";
        refusals.counter(&mut encoder, REFUSED, meaning, |it| it.count)?;
        encode_peers(&mut encoder, &peers)
    }
}

fn encode_processes(to: &mut DescriptorEncoder<'_>, all: &Series<'_, Stat>) -> fmt::Result {
    all.gauge(to, "budget_bytes", "The budget's limit.", |it| it.ledger.budget_bytes)?;
    let meaning = "The most bytes that were ever charged at once.";
    all.gauge(to, "peak_bytes", meaning, |it| it.ledger.peak_bytes)?;
    all.gauge(to, "vm_pin_bytes", "The kernel's VmPin.", |it| it.kernel.vm_pin_bytes)?;
    let meaning = "The kernel's VmRSS plus huge pages.";
    all.gauge(to, "resident_bytes", meaning, |it| it.kernel.resident_bytes)?;
    for gauge in Holding::GAUGES {
        let name = format!("{}_bytes", gauge.name);
        all.gauge(to, &name, gauge.meaning, |it| (gauge.get)(&it.ledger.total))?;
    }
    // Counts are not given by owner: they would fall whenever one of several namesakes ends.
    let names = all.0.iter().flat_map(|(_, stat)| stat.ledger.total.counters.keys());
    for name in BTreeSet::from_iter(names.filter(|name| is_counter_name(name))) {
        let meaning = format!("The count of {}.", name.replace('_', " "));
        let count = |stat: &Stat| stat.ledger.total.counters.get(name).copied();
        all.encode(to, MetricType::Counter, (name, &meaning), count)?;
    }
    Ok(())
}

/// Whether a name, which may come from another process, makes a valid metric that is not taken.
pub(super) fn is_counter_name(name: &str) -> bool {
    let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    let is_taken = name.starts_with("peer_") || name == REFUSED;
    is_plain && !name.is_empty() && !is_taken && !name.ends_with("_total")
}

fn encode_owners(to: &mut DescriptorEncoder<'_>, all: &Series<'_, Owners>) -> fmt::Result {
    for gauge in Holding::GAUGES {
        let name = format!("owner_{}_bytes", gauge.name);
        all.gauge(to, &name, gauge.meaning, |it| (gauge.get)(&it.holding))?;
    }
    all.gauge(to, "owners", "Owners of this name.", |it| it.count)?;
    all.gauge(to, "owner_reserve_bytes", "Bytes set aside.", |it| it.reserve_bytes)?;
    let cap = ("owner_cap_bytes", "The most bytes that may be held.");
    all.encode(to, MetricType::Gauge, cap, |it| it.cap_bytes)
}

fn encode_peers(to: &mut DescriptorEncoder<'_>, all: &Series<'_, Peer>) -> fmt::Result {
    all.gauge(to, "peer_connections", "Connections that are open.", |it| it.connections)?;
    let meaning = "Connections that took the place of one that had ended.";
    all.counter(to, "peer_reconnects", meaning, |it| it.reconnects)?;
    all.counter(to, "peer_calls", "Finished calls, requests or datagrams.", |it| it.calls)?;
    let meaning = "Calls that failed, and connections that ended by a fault.";
    all.counter(to, "peer_errors", meaning, |it| it.errors)?;
    all.counter(to, "peer_received_bytes", "Payload from the peer.", |it| it.received_bytes)?;
    all.counter(to, "peer_sent_bytes", "Payload to the peer.", |it| it.sent_bytes)?;

    let timed = all.0.iter().filter_map(|(labels, peer)| Some((labels, peer.latency.as_ref()?)));
    let mut timed = timed.peekable();
    if timed.peek().is_none() {
        return Ok(());
    }
    let meaning = "How long calls took.";
    let mut metric =
        to.encode_descriptor("peer_latency_seconds", meaning, None, MetricType::Histogram)?;
    for (labels, latency) in timed {
        // Another process's counts may be anything, and the encoder adds them up.
        let Some(calls) = latency.buckets.into_iter().try_fold(0, u64::checked_add) else {
            continue;
        };
        let seconds = |bound: Duration| bound.as_micros() as f64 / 1e6;
        let bounds = (0..).map(|bucket| Latency::bound(bucket).map_or(f64::INFINITY, seconds));
        let buckets = Vec::from_iter(bounds.zip(latency.buckets));
        let sum = latency.sum_ns as f64 / 1e9;
        metric.encode_family(labels)?.encode_histogram::<NoLabelSet>(sum, calls, &buckets, None)?;
    }
    Ok(())
}
