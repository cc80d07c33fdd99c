//! Traffic by peer, as it travels and as `pinwise stat` prints it in JSON.

use std::net::IpAddr;

use pinwise::Budget;
use pinwise_runtime::traffic::{self, PeerTraffic};
use serde::{Deserialize, Serialize};

use super::{OTHERS, shorten};

/// One peer of one protocol.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Peer {
    pub protocol: String,
    pub role: String,
    /// None for the peers that have no row of their own.
    pub peer: Option<IpAddr>,
    pub connections: u64,
    pub reconnects: u64,
    pub calls: u64,
    pub errors: u64,
    pub received_bytes: u64,
    pub sent_bytes: u64,
    /// None if no call was timed.
    pub latency: Option<Latency>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Latency {
    pub mean_us: f64,
    /// The bound of the bucket that holds the median, or None for the last bucket.
    pub p50_us: Option<u64>,
    pub p99_us: Option<u64>,
    pub sum_ns: u64,
    pub buckets: [u64; traffic::Latency::BUCKETS],
}

impl Latency {
    fn of(latency: &traffic::Latency) -> Option<Self> {
        let traffic::Latency { buckets, sum_ns, .. } = *latency;
        let calls: u64 = buckets.iter().sum();
        let percentile = |percent: u64| {
            let rank = (calls * percent).div_ceil(100);
            let mut so_far = 0;
            let bucket = buckets.iter().position(|count| {
                so_far += count;
                so_far >= rank
            })?;
            Some(traffic::Latency::bound(bucket)?.as_micros() as u64)
        };
        (calls > 0).then(|| Self {
            mean_us: (sum_ns / calls) as f64 / 1e3,
            p50_us: percentile(50),
            p99_us: percentile(99),
            sum_ns,
            buckets,
        })
    }
}

impl Peer {
    fn of(row: &PeerTraffic) -> Self {
        Self {
            protocol: row.protocol.into(),
            role: row.role.name().into(),
            peer: row.peer,
            connections: row.connections,
            reconnects: row.reconnects,
            calls: row.counts.calls,
            errors: row.counts.errors,
            received_bytes: row.counts.received_bytes,
            sent_bytes: row.counts.sent_bytes,
            latency: Latency::of(&row.counts.latency),
        }
    }

    /// Its address, as tables and labels show it.
    pub(super) fn name(&self) -> String {
        self.peer.map_or(OTHERS.into(), |peer| peer.to_string())
    }

    fn key(&self) -> (&str, &str, bool, Option<IpAddr>) {
        (&self.protocol, &self.role, self.peer.is_none(), self.peer)
    }
}

pub(super) fn of(budget: &Budget) -> Vec<Peer> {
    traffic::report(budget).iter().map(Peer::of).collect()
}

/// Holds another process's rows to what one of ours would send: short names, and each row once.
pub(super) fn tidy(peers: &mut Vec<Peer>) {
    for peer in peers.iter_mut() {
        shorten(&mut peer.protocol);
        shorten(&mut peer.role);
    }
    peers.sort_by(|a, b| a.key().cmp(&b.key()));
    peers.dedup_by(|a, b| a.key() == b.key());
}
