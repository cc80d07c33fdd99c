//! The counters of a connection or a peer, as they are written and as they are read.

use std::{
    array,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// What has passed between this process and a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Finished calls, requests or datagrams.
    pub calls: u64,
    /// Calls that failed, and connections that ended by a fault.
    pub errors: u64,
    /// Payload from the peer.
    pub received_bytes: u64,
    /// Payload to the peer.
    pub sent_bytes: u64,
    /// How long the calls took, of those that were timed.
    pub latency: Latency,
}

/// A histogram whose buckets double: up to 1 µs, up to 2 µs, and so on up to 2²⁴ µs, or 17 s. The last
/// bucket has whatever took longer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Latency {
    /// The calls in each bucket alone.
    pub buckets: [u64; Self::BUCKETS],
    /// The sum of their latencies, in nanoseconds. It wraps after 584 years.
    pub sum_ns: u64,
}

impl Latency {
    /// How many buckets there are.
    pub const BUCKETS: usize = 26;

    /// The longest latency in a bucket, or None for the last.
    pub fn bound(bucket: usize) -> Option<Duration> {
        (bucket < Self::BUCKETS - 1).then(|| Duration::from_micros(1 << bucket))
    }

    #[inline]
    fn bucket(nanos: u64) -> usize {
        // The bits in (whole microseconds, rounded up) - 1: 1 µs has none, 2 µs one, 3 and 4 µs two.
        let bits = u64::BITS - (nanos.saturating_sub(1) / 1000).leading_zeros();
        (bits as usize).min(Self::BUCKETS - 1)
    }
}

/// Counters that any thread may read while they are written. The alignment keeps two connections, which
/// may be on two cores, out of one cache line.
#[derive(Debug, Default)]
#[repr(C, align(64))]
pub(super) struct Cells {
    /// Whether several threads may write. A connection's own cells have one writer.
    is_shared: bool,
    pub(super) received_bytes: AtomicU64,
    pub(super) sent_bytes: AtomicU64,
    pub(super) untimed_calls: AtomicU64,
    pub(super) errors: AtomicU64,
    latency_ns: AtomicU64,
    buckets: [AtomicU64; Latency::BUCKETS],
}

impl Cells {
    pub(super) fn shared() -> Self {
        Self { is_shared: true, ..Self::default() }
    }

    #[inline]
    pub(super) fn add(&self, cell: &AtomicU64, amount: u64) {
        if self.is_shared {
            cell.fetch_add(amount, Relaxed);
        } else {
            cell.store(cell.load(Relaxed).wrapping_add(amount), Relaxed);
        }
    }

    #[inline]
    pub(super) fn add_latency(&self, latency: Duration) {
        let nanos = u64::try_from(latency.as_nanos()).unwrap_or(u64::MAX);
        self.add(&self.latency_ns, nanos);
        self.add(&self.buckets[Latency::bucket(nanos)], 1);
    }

    fn all(&self) -> impl Iterator<Item = &AtomicU64> {
        let Self { received_bytes, sent_bytes, untimed_calls, errors, latency_ns, .. } = self;
        [received_bytes, sent_bytes, untimed_calls, errors, latency_ns]
            .into_iter()
            .chain(&self.buckets)
    }

    pub(super) fn absorb(&self, other: &Self) {
        for (cell, more) in self.all().zip(other.all()) {
            self.add(cell, more.load(Relaxed));
        }
    }

    pub(super) fn read(&self) -> Counts {
        let buckets = array::from_fn(|bucket| self.buckets[bucket].load(Relaxed));
        Counts {
            calls: self.untimed_calls.load(Relaxed) + buckets.iter().sum::<u64>(),
            errors: self.errors.load(Relaxed),
            received_bytes: self.received_bytes.load(Relaxed),
            sent_bytes: self.sent_bytes.load(Relaxed),
            latency: Latency { buckets, sum_ns: self.latency_ns.load(Relaxed) },
        }
    }
}
