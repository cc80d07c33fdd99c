//! What the user asked for, and which of it goes together.

use std::{net::IpAddr, path::PathBuf};

use pinwise::{LinkLayer, Result, ServiceType};
use serde::{Deserialize, Serialize};

use super::refuse::refuse_if;
use crate::{Kind, Test, Verb};

/// A test's options as given. `None` takes the default. The names in errors are perftest's flags.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// Whether to run whatever perftest runs: what that overlooks or lowers is then not refused.
    pub like_perftest: bool,
    /// `-i`: the device's port.
    pub device_port: Option<u64>,
    /// `-O`: `-q` queue pairs on each of ports 1 and 2.
    pub dual_port: bool,
    /// `-s`: bytes in a message.
    pub size: Option<u64>,
    /// `-a`: every power of two from 2 B to 8 MiB.
    pub all_sizes: bool,
    /// `-n`: messages on each queue pair.
    pub iterations: Option<u64>,
    /// `-D`: seconds to run, or between the rows of an endless run.
    pub seconds: Option<u64>,
    /// `--run_infinitely`.
    pub endless: bool,
    /// `-q`.
    pub queue_pairs: Option<u64>,
    /// `-t`: requests outstanding on each queue pair.
    pub tx_depth: Option<u64>,
    /// `-r`: receives posted on each queue pair.
    pub rx_depth: Option<u64>,
    /// `-Q`: one request in this many is signalled.
    pub signal_every: Option<u64>,
    /// `-l`: requests handed to the device at once.
    pub post_list: Option<u64>,
    /// `-I`: the largest message to send inline.
    pub inline: Option<u64>,
    /// `-m`: the path MTU in bytes.
    pub mtu: Option<u64>,
    /// `-x`: the entry of the port's GID table.
    pub gid_index: Option<u64>,
    /// `-R`: connect, and talk, through the connection manager.
    pub connection_manager: bool,
    /// `--use_hugepages`.
    pub huge_pages: bool,
    /// `--mr_per_qp`.
    pub region_per_queue_pair: bool,
    /// `--crc`.
    pub crc: bool,
    /// `--data_validation`.
    pub validate: bool,
    /// `--data_validation_debug`: show the bytes around a wrong one, and [note](crate::Observer::note)
    /// how much was compared.
    pub validation_details: bool,
    /// `-b`.
    pub bidirectional: bool,
    /// `--reversed`: the end that listens does what the client otherwise does.
    pub reversed: bool,
    /// `--threads`: how many threads share the queue pairs.
    pub threads: Option<u64>,
    /// `-f`: seconds left out at each end of a timed run.
    pub margin: Option<u64>,
    /// `--perform_warm_up`.
    pub warm_up: bool,
    /// `--wait_destroy`: seconds to keep the queue pairs after the test.
    pub wait_destroy: Option<u64>,

    /// `-c`.
    pub service: Option<ServiceType>,
    /// `-z`: talk through the connection manager, but connect the queue pairs directly.
    pub managed_control: bool,
    /// `-o`: reads and atomics on the wire at once. It steps down to the device's limit.
    pub reads: Option<u64>,
    /// `-S`.
    pub service_level: Option<u64>,
    /// `-T`.
    pub tos: Option<u64>,
    /// `--tclass`.
    pub traffic_class: Option<u64>,
    /// `-u`.
    pub ack_timeout: Option<u64>,
    /// `--retry_count`.
    pub retries: Option<u64>,
    /// `--pkey_index`.
    pub pkey_index: Option<u64>,
    /// `--flow_label`: queue pairs take these in turn.
    pub flow_labels: Vec<u64>,
    /// `--ipv6`: prefer an IPv6 GID.
    pub prefer_ipv6: bool,
    /// `--ipv6-addr`: the control connection is over IPv6.
    pub ipv6_control: bool,
    /// `--bind_source_ip`: where a server listens, or a client connects from.
    pub source: Option<IpAddr>,
    /// `--force-link`.
    pub link: Option<LinkLayer>,
    /// `--dlid`: in place of the LID that the peer gives.
    pub peer_lid: Option<u64>,
    /// `--short-parameter-record`: the server is perftest 6.28, built without mlx5dv.
    pub short_parameter_record: bool,

    /// `-A CMP_AND_SWAP`.
    pub compare_swap: bool,
    /// `--write_with_imm`.
    pub write_immediate: bool,
    /// `--send_with_imm`.
    pub send_immediate: bool,
    /// `--use-srq`.
    pub shared_receives: bool,
    /// `--recv_post_list`: receives handed to the device at once.
    pub receive_list: Option<u64>,
    /// `-e`: sleep until there is a completion.
    pub events: bool,
    /// `-X`: the completion vector.
    pub vector: Option<u64>,
    /// `--odp`.
    pub on_demand: bool,
    /// `--use_old_post_send`: demand `ibv_post_send`, which `soft` does not have.
    pub old_post_send: bool,
    /// `--cqe_poll`: the most completions to take before posting again.
    pub poll_batch: Option<u64>,
    /// `--disable_dynamic_polling`: as `--cqe_poll 16`.
    pub fixed_polling: bool,
    /// `--disable_pcie_relaxed`.
    pub strict_ordering: bool,

    /// `--report_gbits`. A stock peer is told this end's figures in the unit on display.
    pub gigabits: bool,
    /// `--report-per-port`: also give [each port's share](crate::Bandwidth::ports).
    pub per_port: bool,
    /// `-N`.
    pub no_peak: bool,
    /// `-C`: measure [the cycle counter's rate](crate::Setup::cycles_per_second).
    pub cycles: bool,
    /// `-H` or `-U`: keep [every sample](crate::Latency::samples_us).
    pub keep_samples: bool,
    /// `-W`: files under the port's folder in sysfs, such as `counters/port_xmit_data`.
    pub counters: Vec<String>,

    /// `--rate_limit`, which is kept in software.
    pub rate_limit: Option<f64>,
    /// `--rate_units`.
    pub rate_unit: RateUnit,
    /// `--burst_size`: messages between two pauses.
    pub burst: Option<u64>,
    /// `--latency_gap`: microseconds to wait before each post.
    pub latency_gap: Option<u64>,

    /// `--pin_cores`.
    pub cores: Vec<u64>,
    /// `--numa_node`.
    pub numa_node: Option<u64>,
    /// `--disable_numa`: do not move to the device's node.
    pub no_numa: bool,

    /// `--use_cuda`: the number of the GPU that holds the buffers.
    pub cuda: Option<u64>,
    /// `--use_cuda_bus_id`: its PCI address.
    pub cuda_bus_id: Option<String>,
    /// `--use_cuda_dmabuf`.
    pub cuda_dma_buf: bool,
    /// `--use_rocm`: the number of the GPU that holds the buffers.
    pub rocm: Option<u64>,
    /// `--use_rocm_dmabuf`.
    pub rocm_dma_buf: bool,

    /// `--mmap`: the file that holds the buffers.
    pub map_file: Option<PathBuf>,
    /// `--mmap-offset`.
    pub map_offset: Option<u64>,
    /// `--payload_file_path`: 32-bit words such as `0xaabbccdd`, separated by commas.
    pub payload_file: Option<PathBuf>,
}

/// What [`Options::rate_limit`] counts in a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RateUnit {
    /// `g`: 10⁹ bits.
    #[default]
    Gigabits,
    /// `M`: 2²⁰ bytes.
    Mebibytes,
    /// `p`: messages.
    Messages,
}

impl Options {
    /// Refuses what `test` cannot do. As in perftest, an option that merely has nothing to act on
    /// passes, such as `-r` in a write test or `-n` with `-D`.
    pub(super) fn check_applies(&self, test: Test) -> Result<()> {
        let latency = test.kind == Kind::Latency;
        let verb = test.verb;
        let several = |value: Option<u64>| value.is_some_and(|value| value > 1);
        let other_size = self.all_sizes || self.size.is_some_and(|size| size != 8);
        let service = self.service.unwrap_or(ServiceType::Reliable);
        let unreliable = service != ServiceType::Reliable;
        let datagram = service == ServiceType::Datagram;
        let receives = verb == Verb::Send || self.write_immediate;
        let single = "it has one message in flight";
        let bandwidth = "that is for the bandwidth tests";
        for (given, flag, reason) in [
            (latency && several(self.queue_pairs), "-q", single),
            (latency && several(self.post_list), "-l", single),
            (latency && several(self.receive_list), "--recv_post_list", single),
            (latency && several(self.threads), "--threads", single),
            (latency && self.bidirectional, "-b", bandwidth),
            (latency && self.dual_port, "-O", bandwidth),
            (latency && self.endless, "--run_infinitely", bandwidth),
            (latency && self.rate_limit.is_some(), "--rate_limit", "use --latency_gap"),
            (!latency && self.latency_gap.is_some(), "--latency_gap", "use --rate_limit"),
            (
                latency && verb == Verb::Write && !receives && self.events,
                "-e",
                "a write's arrival makes no event without --write_with_imm",
            ),
            (verb == Verb::Atomic && other_size, "-s or -a", "an atomic is always 8 bytes"),
            (verb != Verb::Atomic && self.compare_swap, "-A", "it posts no atomics"),
            (verb != Verb::Write && self.write_immediate, "--write_with_imm", "it posts no writes"),
            (verb != Verb::Send && self.send_immediate, "--send_with_imm", "it posts no sends"),
            (!verb.fetches() && self.reads.is_some(), "-o", "it posts no reads or atomics"),
            (
                verb.fetches() && self.inline.is_some_and(|bytes| bytes > 0),
                "-I",
                "only sends and writes go inline",
            ),
            (!receives && self.shared_receives, "--use-srq", "it posts no receives"),
            (verb != Verb::Send && datagram, "-c UD", "datagrams carry only sends"),
            (verb.fetches() && unreliable, "-c UC", "only RC has reads and atomics"),
        ] {
            refuse_if(given, format_args!("{test} does not take {flag}: {reason}"))?;
        }

        let managed = self.connection_manager;
        let mapped = self.map_file.is_some();
        let pinned = !self.cores.is_empty();
        let by_route = "the connection manager follows the route";
        let classes_differ = self.tos.zip(self.traffic_class).is_some_and(|(a, b)| a != b);
        let both = "choose one";
        for (given, flag, other, reason) in [
            (
                self.all_sizes && (self.seconds.is_some() || self.endless),
                "-a",
                "-D or --run_infinitely",
                "it counts messages",
            ),
            (
                managed && unreliable && !datagram,
                "-R",
                "-c UC",
                "the connection manager has no UC; try -z",
            ),
            (
                managed && self.dual_port,
                "-R",
                "-O",
                "the connection manager takes one port; try -z",
            ),
            (
                self.dual_port && self.device_port.is_some_and(|port| port != 1),
                "-O",
                "-i",
                "it takes ports 1 and 2",
            ),
            (managed && self.peer_lid.is_some(), "-R", "--dlid", by_route),
            (managed && !self.flow_labels.is_empty(), "-R", "--flow_label", by_route),
            (managed && self.pkey_index.is_some_and(|n| n > 0), "-R", "--pkey_index", by_route),
            (classes_differ, "-T", "another --tclass", "both set the same field"),
            (
                self.validate && unreliable,
                "--data_validation",
                "UC or UD",
                "they may lose messages",
            ),
            (
                self.validate && self.shared_receives,
                "--data_validation",
                "--use-srq",
                "it needs each queue pair's messages in that queue pair's buffers",
            ),
            (
                self.validate && self.payload_file.is_some(),
                "--data_validation",
                "--payload_file_path",
                both,
            ),
            (mapped && self.huge_pages, "--mmap", "--use_hugepages", "map a file on hugetlbfs"),
            (pinned && self.numa_node.is_some(), "--pin_cores", "--numa_node", both),
            (self.no_numa && self.numa_node.is_some(), "--disable_numa", "--numa_node", both),
            (
                self.ipv6_control && self.source.is_some_and(|ip| ip.is_ipv4()),
                "--ipv6-addr",
                "an IPv4 --bind_source_ip",
                both,
            ),
        ] {
            refuse_if(given, format_args!("{flag} cannot be combined with {other}: {reason}"))?;
        }
        for (lacking, flag, needed) in [
            (self.tos.is_some() && !managed, "-T", "-R; without it, use --tclass"),
            (
                self.per_port && !(self.dual_port && (self.seconds.is_some() || self.endless)),
                "--report-per-port",
                "-O and -D",
            ),
            (self.map_offset.is_some() && !mapped, "--mmap-offset", "--mmap"),
            (
                self.validation_details && !self.validate,
                "--data_validation_debug",
                "--data_validation",
            ),
        ] {
            refuse_if(lacking, format_args!("{flag} needs {needed}"))?;
        }
        Ok(())
    }
}
