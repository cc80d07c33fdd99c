//! What a run tells its caller: the observer's trait, and the results as plain values. The names of
//! their fields are the keys of `--json`.

use std::{net::SocketAddr, time::Duration};

use pinwise::{
    Error, GidEntry, LinkLayer, Mtu, Transport,
    gpu::{Gpu, GpuPath},
};
use serde::Serialize;

use crate::{Key, Role, Settings, Usage};

/// Hears of a run's steps. It is called on the thread that runs the [`Bench`](crate::Bench), which
/// does no measuring.
pub trait Observer {
    /// The server is ready for a client at this address.
    fn listening(&mut self, address: SocketAddr);

    /// The server dropped a connection that did not speak the protocol, and still listens.
    fn turned_away(&mut self, why: &Error);

    /// Both ends are connected, and about to run.
    fn connected(&mut self, setup: &Setup);

    /// One size, or one period of an endless run, is done.
    fn measured(&mut self, row: &Row);

    /// Something that the user asked to be told, or should know to read the figures.
    fn note(&mut self, _text: &str) {}
}

/// What the two ends agreed and the device granted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// Which end this is.
    pub role: Role,
    /// Whether it plays the client's part in the test, which `--reversed` gives to the server.
    pub leads: bool,
    /// The settings, with a datagram's sizes cut to the agreed MTU.
    pub settings: Settings,
    /// This machine's name.
    pub host: String,
    /// The peer's, if it says.
    pub peer_host: Option<String>,
    /// The NUMA node that this end moved to.
    pub numa_node: Option<u32>,
    /// The cores that it may run on.
    pub cores: Vec<usize>,
    /// The rate of the processor's cycle counter, with `-C`.
    pub cycles_per_second: Option<f64>,
    /// The device's name.
    pub device: String,
    /// Its protocol family.
    pub transport: Transport,
    /// The port's link layer.
    pub link: LinkLayer,
    /// The path MTU.
    pub mtu: Mtu,
    /// The GID in use, where there is one.
    pub gid: Option<GidEntry>,
    /// With `-O`, that of the second port.
    pub second_gid: Option<GidEntry>,
    /// Why the first is that one, as a clause.
    pub gid_reason: Option<String>,
    /// Whether the host's processors do the device's work, as for `soft`, rxe and siw.
    pub is_software: bool,
    /// Whether requests are posted through `ibv_wr_*`.
    pub uses_wr_api: bool,
    /// The size of the huge pages that `--use_hugepages` got.
    pub huge_page_size: Option<usize>,
    /// The GPU that holds the buffers, and how the device reaches them.
    pub gpu: Option<(Gpu, GpuPath)>,
    /// The largest message that is sent inline.
    pub inline: u32,
    /// Reads and atomics that a queue pair may have on the wire.
    pub reads: u16,
    /// The peer's end of the control connection.
    pub peer: SocketAddr,
    /// `pinwise`, or perftest and its version.
    pub peer_program: String,
    /// The peer's device, if it says.
    pub peer_device: Option<String>,
    /// This end of each queue pair.
    pub local_keys: Vec<Key>,
    /// The peer's end of each.
    pub remote_keys: Vec<Key>,
}

/// One result.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Row {
    /// Of a bandwidth test.
    Bandwidth(Bandwidth),
    /// Of a latency test.
    Latency(Latency),
}

impl Row {
    /// What it cost this end.
    pub fn usage(&self) -> &Usage {
        match self {
            Self::Bandwidth(row) => &row.usage,
            Self::Latency(row) => &row.usage,
        }
    }
}

/// The bandwidth in one stretch of a run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Interval {
    /// When the stretch ended, from the start of the run.
    pub seconds: f64,
    /// Its average.
    pub bytes_per_second: f64,
}

/// The two halves of a bidirectional result.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Directions {
    /// Of this end's requests.
    pub local: Bandwidth,
    /// Of the peer's.
    pub remote: Bandwidth,
}

/// One port's part of a result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PortShare {
    /// Its average bandwidth.
    pub bytes_per_second: f64,
    /// Its average message rate.
    pub messages_per_second: f64,
}

impl PortShare {
    pub(crate) fn new(size: u32, messages_per_second: f64) -> Self {
        Self { bytes_per_second: messages_per_second * f64::from(size), messages_per_second }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            bytes_per_second: self.bytes_per_second + other.bytes_per_second,
            messages_per_second: self.messages_per_second + other.messages_per_second,
        }
    }
}

/// One bar of a latency histogram.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Bucket {
    /// Its upper edge. Its lower one is about 4% less.
    pub up_to_us: f64,
    /// The samples in it.
    pub count: u64,
}

/// The result of a bandwidth test.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Bandwidth {
    /// Bytes in a message.
    pub size: u32,
    /// Messages within the measured window, on all queue pairs together.
    pub iterations: u64,
    /// The window's length.
    pub seconds: f64,
    /// The average bandwidth.
    pub bytes_per_second: f64,
    /// The bandwidth of the fastest part of the run. Only the sender of a counted run has one.
    pub peak_bytes_per_second: Option<f64>,
    /// The average message rate.
    pub messages_per_second: f64,
    /// When the window began, from the start of the run.
    pub start_seconds: f64,
    /// Whether the run was stopped before its end.
    pub cut_short: bool,
    /// Messages that never came, on the receiver of a counted UC or UD run.
    pub lost: Option<u64>,
    /// The most completions that were taken between two rounds of posting.
    pub largest_poll: u32,
    /// With `-b`, the halves of which the rates are the sum.
    pub directions: Option<Box<Directions>>,
    /// With `--report-per-port`, the parts of ports 1 and 2.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ports: Option<[PortShare; 2]>,
    /// Up to 100 equal stretches of the run, margins included, or of one period of an endless run.
    /// They count this end's requests, or else its receives; a passive server has none.
    pub over_time: Vec<Interval>,
    /// What it cost this end.
    #[serde(flatten)]
    pub usage: Usage,
}

impl Bandwidth {
    pub(crate) fn new(size: u32, iterations: u64, window: Duration) -> Self {
        let seconds = window.as_secs_f64();
        let rate = if seconds > 0.0 { iterations as f64 / seconds } else { 0.0 };
        Self {
            size,
            iterations,
            seconds,
            bytes_per_second: rate * f64::from(size),
            peak_bytes_per_second: None,
            messages_per_second: rate,
            ..Self::default()
        }
    }

    /// The sum of this end's direction and the peer's.
    pub(crate) fn with_remote(self, remote: Self) -> Self {
        let peaks = self.peak_bytes_per_second.zip(remote.peak_bytes_per_second);
        let ports = self.ports.zip(remote.ports);
        let local = Self { over_time: Vec::new(), ..self.clone() };
        Self {
            bytes_per_second: self.bytes_per_second + remote.bytes_per_second,
            peak_bytes_per_second: peaks.map(|(ours, theirs)| ours + theirs),
            messages_per_second: self.messages_per_second + remote.messages_per_second,
            ports: ports.map(|(ours, theirs)| [0, 1].map(|port| ours[port].plus(theirs[port]))),
            directions: Some(Box::new(Directions { local, remote })),
            ..self
        }
    }

    /// The five words of perftest's report record, and two more for each port if it is `per_port`.
    pub(crate) fn to_words(&self, gigabits: bool, per_port: bool) -> Vec<u64> {
        let unit = if gigabits { 1e9 / 8.0 } else { f64::from(1 << 20) };
        let rates = |bytes: f64, messages: f64| [bytes / unit, messages / 1e6].map(f64::to_bits);
        let peak = self.peak_bytes_per_second.unwrap_or(0.0) / unit;
        let mut words = vec![self.size.into(), self.iterations, peak.to_bits()];
        words.extend(rates(self.bytes_per_second, self.messages_per_second));
        if per_port {
            for port in self.ports.unwrap_or_default() {
                words.extend(rates(port.bytes_per_second, port.messages_per_second));
            }
        }
        words
    }

    /// The inverse, for sane figures. The peer's bandwidths are in whichever unit it displays, so
    /// only their ratio is used.
    pub(crate) fn from_words(words: &[u64]) -> Option<Self> {
        let (&[size, iterations, peak, average, rate], per_port) = words.split_first_chunk()?;
        let sane = |bits| Some(f64::from_bits(bits)).filter(|n| (0.0..1e15).contains(n));
        let peak = sane(peak)?;
        let average = sane(average)?;
        let rate = sane(rate)? * 1e6;
        let size = u32::try_from(size).ok()?;
        let bytes_per_second = rate * f64::from(size);
        let share = |rate| Some(PortShare::new(size, sane(rate)? * 1e6));
        let ports = match *per_port {
            [_, first, _, second] => Some([share(first)?, share(second)?]),
            _ => None,
        };
        let seconds = if rate > 0.0 { iterations as f64 / rate } else { 0.0 };
        Some(Self {
            size,
            iterations,
            seconds: sane(seconds.to_bits())?,
            bytes_per_second,
            peak_bytes_per_second: Some(bytes_per_second * peak / average)
                .filter(|n| n.is_normal()),
            ports,
            messages_per_second: rate,
            ..Self::default()
        })
    }
}

/// The result of a latency test, in microseconds. Sends and writes are half a round trip; reads
/// and atomics are a whole one.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Latency {
    /// Bytes in a message.
    pub size: u32,
    /// Round trips within the measured window.
    pub iterations: u64,
    /// Those that were timed.
    pub samples: u64,
    /// Their total time.
    pub seconds: f64,
    /// The best sample.
    pub min_us: f64,
    /// The worst sample.
    pub max_us: f64,
    /// The median.
    pub median_us: f64,
    /// The mean.
    pub mean_us: f64,
    /// The standard deviation.
    pub stdev_us: f64,
    /// The 99th percentile.
    pub p99_us: f64,
    /// The 99.9th percentile.
    pub p99_9_us: f64,
    /// When the window began, from the start of the run.
    pub start_seconds: f64,
    /// Whether the run was stopped before its end.
    pub cut_short: bool,
    /// The buckets that hold any sample, rising.
    pub distribution: Vec<Bucket>,
    /// With `-H` or `-U` in a counted run, every sample in the order taken.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub samples_us: Vec<f64>,
    /// What it cost this end.
    #[serde(flatten)]
    pub usage: Usage,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_in_gigabits_means_the_same() {
        let words = |peak: f64, average: f64| {
            [1 << 20, 4000, peak.to_bits(), average.to_bits(), 0.001f64.to_bits()]
        };
        let mut row = Bandwidth::new(1 << 20, 4000, Duration::from_secs(4));
        row.peak_bytes_per_second = Some(2.0 * row.bytes_per_second);
        assert_eq!(row.to_words(false, false), words(2000.0, 1000.0));
        assert_eq!(row.to_words(true, false), words(16.777216, 8.388608));
        assert_eq!(Bandwidth::from_words(&words(16.0, 8.0)), Some(row.clone()));
        assert_eq!(Bandwidth::from_words(&words(f64::NAN, 8.0)), None);
        let endless = [8, u64::MAX, 0, 0, 1e-300f64.to_bits()];
        assert_eq!(Bandwidth::from_words(&endless), None);

        row.ports = Some([750.0, 250.0].map(|rate| PortShare::new(row.size, rate)));
        let longer = row.to_words(false, true);
        assert_eq!(longer[5..], [750.0, 0.00075, 250.0, 0.00025].map(f64::to_bits));
        assert_eq!(Bandwidth::from_words(&longer), Some(row));
    }
}
