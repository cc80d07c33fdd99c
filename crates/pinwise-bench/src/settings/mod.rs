//! The checked settings, with perftest's defaults filled in.
//!
//! They are plain values, and know nothing of any device.

mod check;
mod gpu;
mod options;
mod overlook;
mod refuse;
#[cfg(test)]
mod tests;

use std::{net::IpAddr, path::PathBuf, time::Duration};

pub use gpu::GpuChoice;
pub use options::{Options, RateUnit};
use pinwise::{Error, LinkLayer, Mtu, Result, ServiceType};
use serde::{Serialize, Serializer};

use crate::{Kind, Test, Verb};

/// How long a test runs at each size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "mode", rename_all = "snake_case")]
pub enum Length {
    /// For a number of messages.
    Count {
        /// How many on each queue pair.
        iterations: u64,
    },
    /// For a time, of which only the middle is measured.
    Timed {
        /// The whole time.
        seconds: u32,
        /// What is left out at each end.
        margin_seconds: u32,
    },
    /// Until it is stopped.
    Endless {
        /// The time between rows.
        period_seconds: u32,
    },
}

/// A test's checked settings. See [`Options`] for the flag behind each.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Settings {
    /// The test.
    #[serde(skip)]
    pub test: Test,
    /// The device's port.
    #[serde(skip)]
    pub device_port: u8,
    /// Whether the second half of the queue pairs is on port 2.
    pub dual_port: bool,
    /// Whether a row also has each port's share.
    #[serde(skip)]
    pub per_port: bool,
    /// The message sizes to run, rising.
    pub sizes: Vec<u32>,
    /// How long each size runs.
    #[serde(flatten)]
    pub length: Length,
    /// Queue pairs, on both ports together.
    pub queue_pairs: u32,
    /// Requests outstanding on each queue pair.
    pub tx_depth: u32,
    /// Receives posted on each queue pair; 0 where the test needs none.
    pub rx_depth: u32,
    /// One request in this many is signalled.
    pub signal_every: u32,
    /// Requests handed to the device at once.
    pub post_list: u32,
    /// The inline size, if one was demanded.
    #[serde(skip)]
    pub inline: Option<u32>,
    /// The path MTU, if one was demanded.
    #[serde(skip)]
    pub mtu: Option<Mtu>,
    /// The GID, if one was demanded.
    #[serde(skip)]
    pub gid_index: Option<u16>,
    /// Whether everything goes through the connection manager.
    pub connection_manager: bool,
    /// Whether the buffers are on huge pages.
    pub huge_pages: bool,
    /// Whether each queue pair has a region of its own.
    pub region_per_queue_pair: bool,
    /// Whether this end asks for CRC32C.
    pub crc: bool,
    /// Whether every message's bytes are checked.
    pub validate: bool,
    /// Whether validation tells more.
    pub validation_details: bool,
    /// Whether both ends send.
    pub bidirectional: bool,
    /// Whether the ends swap their parts.
    pub reversed: bool,
    /// Measuring threads.
    pub threads: u32,
    /// Whether the first messages go unmeasured.
    pub warm_up: bool,
    /// How long the queue pairs outlive the test.
    pub wait_destroy_seconds: u32,
    /// RC, UC or UD.
    #[serde(serialize_with = "service_name")]
    pub service: ServiceType,
    /// Whether the ends talk through the connection manager, as they do with `-z` or `-R`.
    pub managed_control: bool,
    /// The limit on reads and atomics, if one was demanded.
    pub reads: Option<u32>,
    /// The service level, if one was demanded.
    pub service_level: Option<u8>,
    /// The type of service or traffic class, if one was demanded.
    pub tos: Option<u8>,
    /// The code of the acknowledgement timeout, if one was demanded.
    pub ack_timeout: Option<u8>,
    /// The retry count, if one was demanded.
    pub retries: Option<u8>,
    /// The partition key's index, if one was demanded.
    pub pkey_index: Option<u16>,
    /// The flow labels, which queue pairs take in turn.
    pub flow_labels: Vec<u32>,
    /// Whether an IPv6 GID comes first.
    pub prefer_ipv6: bool,
    /// Whether the control connection is over IPv6.
    pub ipv6_control: bool,
    /// This end's address, if one was demanded.
    pub source: Option<IpAddr>,
    /// The link layer, if one was forced.
    #[serde(skip)]
    pub link: Option<LinkLayer>,
    /// The peer's LID, if one was forced.
    pub peer_lid: Option<u16>,
    /// Whether a client sends perftest 6.28 the shorter parameter record.
    #[serde(skip)]
    pub short_parameter_record: bool,
    /// Whether the atomic is compare-and-swap, not fetch-and-add.
    pub compare_swap: bool,
    /// Whether sends or writes carry immediate data.
    pub immediate: bool,
    /// Whether each thread's queue pairs share one receive queue.
    pub shared_receives: bool,
    /// Receives handed to the device at once.
    pub receive_list: u32,
    /// Whether waits sleep.
    pub events: bool,
    /// The completion vector.
    pub vector: u32,
    /// Whether regions are paged on demand.
    pub on_demand: bool,
    /// Whether `ibv_post_send` was demanded.
    pub old_post_send: bool,
    /// The most completions to take before posting again, if that is fixed.
    pub poll_batch: Option<u32>,
    /// Whether relaxed ordering was turned off.
    #[serde(skip)]
    pub strict_ordering: bool,
    /// Whether bandwidth is shown in gigabits.
    #[serde(skip)]
    pub gigabits: bool,
    /// Whether a counted run looks for its peak.
    pub peak: bool,
    /// Whether the cycle counter's rate is measured.
    #[serde(skip)]
    pub cycles: bool,
    /// Whether a counted latency run keeps every sample.
    #[serde(skip)]
    pub keep_samples: bool,
    /// The port's counters to report.
    #[serde(skip)]
    pub counters: Vec<String>,
    /// The limit on the rate, if any.
    pub pace: Option<Pace>,
    /// The pause before each post of a latency test.
    pub latency_gap_us: u32,
    /// The cores that were demanded.
    pub cores: Vec<usize>,
    /// The NUMA node, if one was demanded.
    pub numa_node: Option<u32>,
    /// Whether this end otherwise moves to its device's node.
    pub follow_device: bool,
    /// The GPU that holds the buffers.
    #[serde(skip)]
    pub gpu: Option<GpuChoice>,
    /// The file that holds the buffers.
    #[serde(serialize_with = "path_text")]
    pub map_file: Option<PathBuf>,
    /// Where in it they start.
    pub map_offset: usize,
    /// The file of words that fill the messages.
    #[serde(serialize_with = "path_text")]
    pub payload_file: Option<PathBuf>,
    /// Whether `-a` or `-s` chose the sizes.
    #[serde(skip)]
    pub(crate) sizing: Sizing,
    /// `-n` as perftest 6.28 states it: 0 with `-D`, but kept by `--run_infinitely` alone.
    #[serde(skip)]
    pub(crate) stated_iterations: u64,
    /// What was overlooked, lowered or taken from the peer.
    #[serde(skip)]
    pub(crate) notes: Vec<String>,
    /// What these were made from.
    #[serde(skip)]
    pub(crate) options: Options,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sizing {
    Default,
    Given,
    All,
}

/// A limit on what this end sends, on all queue pairs together.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Pace {
    /// How much a second.
    pub limit: f64,
    /// Of what.
    pub unit: RateUnit,
    /// Messages that a thread posts between two pauses.
    pub burst: u32,
}

impl Pace {
    /// The seconds that a burst of such messages is to take, if one thread sends them all.
    pub(crate) fn seconds(self, size: u32) -> f64 {
        let each = match self.unit {
            RateUnit::Gigabits => f64::from(size) * 8e-9,
            RateUnit::Mebibytes => f64::from(size) / f64::from(1 << 20),
            RateUnit::Messages => 1.0,
        };
        each * f64::from(self.burst) / self.limit
    }
}

fn name_of(service: ServiceType) -> &'static str {
    match service {
        ServiceType::Reliable => "RC",
        ServiceType::Datagram => "UD",
        _ => "UC",
    }
}

fn service_name<S: Serializer>(service: &ServiceType, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(name_of(*service))
}

/// A path need not be UTF-8, and JSON must be.
fn path_text<S: Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_ref().map(|path| path.to_string_lossy()).serialize(serializer)
}

impl Settings {
    /// The largest message.
    pub fn largest(&self) -> u32 {
        self.sizes.iter().copied().max().unwrap_or(0)
    }

    /// `RC`, `UC` or `UD`.
    pub fn service_name(&self) -> &'static str {
        name_of(self.service)
    }

    /// Whether each message takes one of the peer's receives.
    pub fn is_two_sided(&self) -> bool {
        self.test.verb == Verb::Send || self.immediate
    }

    /// Whether regions let the device reorder its writes. `write-lat` takes a message's last byte
    /// as the sign that all of it is there, which only holds in order.
    pub fn relaxed_ordering(&self) -> bool {
        !self.strict_ordering && !self.watches_memory()
    }

    /// The longest that the peer may give no sign of life.
    ///
    /// It is `10 s + 10 ms × queue pairs + 1 s × (bytes in flight / 4 MiB)`, plus the pauses that were
    /// asked for. `write-bw`'s defaults have 128 × 64 KiB in flight, which gives 12.01 s.
    pub fn peer_timeout(&self) -> Duration {
        // A fuzzer's input often leaves an end waiting, which must not cost it ten seconds.
        if cfg!(fuzzing) {
            return Duration::from_millis(250);
        }
        let messages = u64::from(self.queue_pairs) * u64::from(self.tx_depth);
        let burst = self.pace.map_or(0.0, |pace| pace.seconds(self.largest()));
        Duration::from_secs(10 + ((messages * u64::from(self.largest())) >> 22))
            + Duration::from_millis(10) * self.queue_pairs
            + Duration::from_secs_f64(burst) * 2 * self.queue_pairs
            + Duration::from_micros(self.latency_gap_us.into()) * 2
    }

    /// The longest that connecting a queue pair may take. No message is in flight yet.
    pub(crate) fn connect_timeout(&self) -> Duration {
        let idle = Duration::from_secs(10) + Duration::from_millis(10) * self.queue_pairs;
        idle.min(self.peer_timeout())
    }

    /// Whether the queue pair with this index among all is on the second port of `-O`.
    pub(crate) fn is_on_second_port(&self, index: usize) -> bool {
        self.dual_port && index >= self.queue_pairs as usize / 2
    }

    /// Whether a message's arrival is seen only in memory.
    pub(crate) fn watches_memory(&self) -> bool {
        self.test == Test { verb: Verb::Write, kind: Kind::Latency } && !self.immediate
    }

    /// Whether each write is followed by a read of the same bytes, to validate them.
    pub(crate) fn reads_back(&self) -> bool {
        self.validate && self.test == Test { verb: Verb::Write, kind: Kind::Bandwidth }
    }

    /// Messages on each queue pair, where that is known.
    pub(crate) fn quota(&self) -> Option<u64> {
        match self.length {
            Length::Count { iterations } => Some(iterations),
            _ => None,
        }
    }

    /// The messages on each queue pair that warm a bandwidth test up: one round of the send queue.
    /// Where the peer counts messages they are a part of `-n`, and at most half of it.
    pub(crate) fn warm_up_each(&self) -> u64 {
        let half = self.quota().filter(|_| self.is_two_sided()).map_or(u64::MAX, |all| all / 2);
        let most = if self.warm_up { half.min(self.tx_depth.into()) } else { 0 };
        most - most % u64::from(self.post_list)
    }

    /// The inline size to ask for when none is demanded.
    pub(crate) fn default_inline(&self) -> u32 {
        match (self.test.kind, self.test.verb) {
            _ if self.gpu.is_some() => 0,
            (Kind::Latency, Verb::Write) => 220,
            (Kind::Latency, Verb::Send) if self.service == ServiceType::Datagram => 188,
            (Kind::Latency, Verb::Send) => 236,
            _ => 0,
        }
    }

    /// A datagram is one packet, so the default sizes stop at the MTU.
    pub(crate) fn fit_datagrams(&mut self, mtu: Mtu) -> Result<()> {
        let size = self.largest();
        let most = mtu.bytes();
        match self.sizing {
            _ if self.service != ServiceType::Datagram || size <= most => {}
            Sizing::Default => self.sizes = vec![most],
            Sizing::All => self.sizes.retain(|&size| size <= most),
            Sizing::Given => {
                let message = format!("-s is {size}, but a datagram holds only the MTU, {most}");
                return Err(Error::invalid_input(message).with_help("lower -s, or leave out -c UD"));
            }
        }
        Ok(())
    }
}
