//! The flags that shape a run, by their headings in the help.
//!
//! The doc comments of the fields are the help. Ranges and defaults are left to
//! `pinwise_bench::Settings`.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use pinwise::{LinkLayer, ServiceType};
use pinwise_bench::{Options, RateUnit};

use super::rate::Rate;
use crate::number::{
    self, List,
    perftest::{integer, list, port, size},
};

/// Parses one of these words, in any case, to its meaning.
pub(super) fn words<T: Copy + Send + Sync + 'static, const N: usize>(
    meanings: [(&'static str, T); N],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(meanings.map(|(word, _)| word)).try_map(move |typed| {
        let found = meanings.iter().find(|(word, _)| word.eq_ignore_ascii_case(&typed));
        found.map(|(_, meaning)| *meaning).ok_or("not one of the possible values")
    })
}

fn service(text: &str) -> Result<ServiceType, &'static str> {
    match text.trim().to_ascii_uppercase().as_str() {
        "RC" => Ok(ServiceType::Reliable),
        "UC" => Ok(ServiceType::Unreliable),
        "UD" => Ok(ServiceType::Datagram),
        "XRC" => Err("it is refused, as pinwise has no XRC queue pairs"),
        "DC" | "SRD" => Err("it is refused, as it needs an extension of some cards"),
        _ => Err("not RC, UC or UD"),
    }
}

fn software(text: &str) -> Result<(), &'static str> {
    match text.trim().to_ascii_uppercase().as_str() {
        "SW" => Ok(()),
        "HW" | "PP" => Err("it is refused, as pinwise paces only in software: give SW"),
        _ => Err("not SW"),
    }
}

/// A whole number of `unit`s, or a time such as `1m` that comes to one.
fn time_in(unit: Duration, name: &str, text: &str) -> Result<u64, String> {
    if let Ok(count) = integer(text) {
        return Ok(count);
    }
    let has_unit = text.trim().ends_with(char::is_alphabetic);
    let count = number::time(text)?.div_duration_f64(unit);
    // A time has been through floating point.
    let is_whole = has_unit && (count - count.round()).abs() < 1e-6;
    is_whole.then_some(count.round() as u64).ok_or_else(|| format!("not a whole number of {name}"))
}

fn seconds(text: &str) -> Result<u64, String> {
    time_in(Duration::from_secs(1), "seconds", text)
}

fn microseconds(text: &str) -> Result<u64, String> {
    time_in(Duration::from_micros(1), "microseconds", text)
}

fn ip(text: &str) -> Result<IpAddr, std::net::AddrParseError> {
    text.trim().trim_start_matches('[').trim_end_matches(']').parse()
}

#[derive(Debug, clap::Args)]
pub(in crate::bench) struct Connection {
    /// The device [default: the fastest card with an active port; with -R, that of the route]
    #[arg(short, long, visible_alias = "ib-dev", value_name = "NAME")]
    pub device: Option<String>,
    /// The device's port [default: 1]
    #[arg(short, long, value_name = "N", value_parser = integer)]
    ib_port: Option<u64>,
    /// Use ports 1 and 2 of the device, with -q queue pairs on each
    #[arg(short = 'O', long)]
    dualport: bool,
    /// The server's port; 0 takes a free one and says which [default: 18515, or a free one with --local]
    #[arg(short, long, value_parser = port)]
    pub port: Option<u16>,
    /// RC, UC or UD [default: RC]
    #[arg(short, long, value_name = "TYPE", value_parser = service)]
    connection: Option<ServiceType>,
    /// The entry of the GID table [default: by the route to the peer]
    #[arg(short = 'x', long, value_name = "N", value_parser = integer)]
    gid_index: Option<u64>,
    /// The path MTU, 256 to 4096; the smaller end's wins [default: the port's]
    #[arg(short, long, value_name = "BYTES", value_parser = size)]
    mtu: Option<u64>,
    /// Connect and talk through the RDMA connection manager, not over TCP
    #[arg(short = 'R', long = "rdma_cm")]
    rdma_cm: bool,
    /// Talk through the connection manager, but connect the queue pairs directly
    #[arg(short = 'z', long = "comm_rdma_cm")]
    comm_rdma_cm: bool,
    /// The service level, 0 to 15 [default: 0]
    #[arg(short = 'S', long, value_name = "N", value_parser = integer)]
    sl: Option<u64>,
    /// The type of service, with -R
    #[arg(short = 'T', long, value_name = "N", value_parser = integer)]
    tos: Option<u64>,
    /// The traffic class of the route header [default: 0]
    #[arg(long, value_name = "N", value_parser = integer)]
    tclass: Option<u64>,
    /// Wait 4.096 us times 2^N for an acknowledgement [default: 14]
    #[arg(short = 'u', long, value_name = "N", value_parser = integer)]
    qp_timeout: Option<u64>,
    /// Retries after that wait, 0 to 7 [default: 7]
    #[arg(long = "retry_count", value_name = "N", value_parser = integer)]
    retry_count: Option<u64>,
    /// The entry of the partition key table [default: 0]
    #[arg(long = "pkey_index", value_name = "N", value_parser = integer)]
    pkey_index: Option<u64>,
    /// Flow labels, which the queue pairs take in turn
    #[arg(long = "flow_label", value_name = "N,...", value_parser = list)]
    flow_label: Option<List>,
    /// Prefer an IPv6 GID
    #[arg(long)]
    ipv6: bool,
    /// Talk to the peer over IPv6
    #[arg(long)]
    pub ipv6_addr: bool,
    /// The address to listen on, or to connect from
    #[arg(long = "bind_source_ip", value_name = "ADDRESS", value_parser = ip)]
    bind_source_ip: Option<IpAddr>,
    /// Treat the port's link layer as this
    #[arg(long, value_name = "LINK", ignore_case = true)]
    #[arg(value_parser = words([("IB", LinkLayer::InfiniBand), ("Ethernet", LinkLayer::Ethernet)]))]
    force_link: Option<LinkLayer>,
    /// Send to this LID, not the one that the peer gives
    #[arg(long, value_name = "LID", value_parser = integer)]
    dlid: Option<u64>,
    /// Ask for CRC32C on the wire, on a device where it is optional
    #[arg(long)]
    crc: bool,
    /// The server is perftest 6.28, built without mlx5dv
    #[arg(long)]
    short_parameter_record: bool,
}

impl Connection {
    pub(super) fn apply(&self, options: &mut Options) {
        options.device_port = self.ib_port;
        options.dual_port = self.dualport;
        options.service = self.connection;
        options.gid_index = self.gid_index;
        options.mtu = self.mtu;
        options.connection_manager = self.rdma_cm;
        options.managed_control = self.comm_rdma_cm;
        options.service_level = self.sl;
        options.tos = self.tos;
        options.traffic_class = self.tclass;
        options.ack_timeout = self.qp_timeout;
        options.retries = self.retry_count;
        options.pkey_index = self.pkey_index;
        options.flow_labels = self.flow_label.clone().unwrap_or_default().0;
        options.prefer_ipv6 = self.ipv6;
        options.ipv6_control = self.ipv6_addr;
        options.source = self.bind_source_ip;
        options.link = self.force_link;
        options.peer_lid = self.dlid;
        options.crc = self.crc;
        options.short_parameter_record = self.short_parameter_record;
    }
}

#[derive(Debug, clap::Args)]
pub(super) struct Work {
    /// Bytes in a message, such as 8, 8k or 1MiB [default: 65536; latency 2; atomics 8]
    #[arg(short, long, value_name = "BYTES", value_parser = size)]
    size: Option<u64>,
    /// Run every power of two from 2 B to 8 MiB, in place of -s
    #[arg(short, long)]
    all: bool,
    /// Messages on each queue pair, 5 to 2^32 [default: 1000; write-bw 5000]
    #[arg(short = 'n', long, value_name = "N", value_parser = integer)]
    iters: Option<u64>,
    /// Run for this long, such as 30 or 1m, in place of -n
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = seconds)]
    pub duration: Option<u64>,
    /// Leave this much of -D unmeasured at each end [default: a quarter, rounded down]
    #[arg(short = 'f', long, value_name = "SECONDS", value_parser = seconds)]
    margin: Option<u64>,
    /// Run until stopped, with a row every -D seconds [default: 5]
    #[arg(long = "run_infinitely")]
    run_infinitely: bool,
    /// Both ends send, and the figures are the sum
    #[arg(short, long)]
    bidirectional: bool,
    /// The server does what the client otherwise does
    #[arg(long)]
    reversed: bool,
    /// Leave the first messages out of the figures
    #[arg(long = "perform_warm_up")]
    perform_warm_up: bool,
}

impl Work {
    pub(super) fn apply(&self, options: &mut Options) {
        options.size = self.size;
        options.all_sizes = self.all;
        options.iterations = self.iters;
        options.seconds = self.duration;
        options.margin = self.margin;
        options.endless = self.run_infinitely;
        options.bidirectional = self.bidirectional;
        options.reversed = self.reversed;
        options.warm_up = self.perform_warm_up;
    }
}

#[derive(Debug, clap::Args)]
pub(super) struct Queues {
    /// Queue pairs, up to 16384 [default: 1]
    #[arg(short, long, value_name = "N", value_parser = integer)]
    qp: Option<u64>,
    /// Requests outstanding on each queue pair, up to 15000 and -n [default: 128; latency 1]
    #[arg(short, long, value_name = "N", value_parser = integer)]
    tx_depth: Option<u64>,
    /// Receives posted on each queue pair, up to 16384 and -n [default: 512]
    #[arg(short, long, value_name = "N", value_parser = integer)]
    rx_depth: Option<u64>,
    /// Signal one request in this many, up to 1024 and -t [default: 100; 1 above 8 KiB; -l if that is given]
    #[arg(short = 'Q', long, value_name = "N", value_parser = integer)]
    cq_mod: Option<u64>,
    /// Hand the device this many requests at once, in lists of at most 256, or 64 on a card; it must divide -n [default: 1]
    #[arg(short = 'l', long = "post_list", value_name = "N", value_parser = integer)]
    post_list: Option<u64>,
    /// Hand the device this many receives at once, on a card in lists of at most 64 [default: 1]
    #[arg(long = "recv_post_list", value_name = "N", value_parser = integer)]
    recv_post_list: Option<u64>,
    /// Send messages up to this size inline, at most 1024 [default: 0; latency up to 236, as the device allows]
    #[arg(short = 'I', long = "inline_size", value_name = "BYTES", value_parser = size)]
    inline_size: Option<u64>,
    /// Reads or atomics on the wire at once [default: the device's limit]
    #[arg(short, long, value_name = "N", value_parser = integer)]
    outs: Option<u64>,
    /// The queue pairs share their receives
    #[arg(long)]
    use_srq: bool,
}

impl Queues {
    pub(super) fn apply(&self, options: &mut Options) {
        options.queue_pairs = self.qp;
        options.tx_depth = self.tx_depth;
        options.rx_depth = self.rx_depth;
        options.signal_every = self.cq_mod;
        options.post_list = self.post_list;
        options.receive_list = self.recv_post_list;
        options.inline = self.inline_size;
        options.reads = self.outs;
        options.shared_receives = self.use_srq;
    }
}

#[derive(Debug, clap::Args)]
pub(super) struct Verbs {
    /// The atomic operation [default: FETCH_AND_ADD]
    #[arg(short = 'A', long = "atomic_type", value_name = "TYPE", ignore_case = true)]
    #[arg(value_parser = words([("FETCH_AND_ADD", false), ("CMP_AND_SWAP", true)]))]
    compare_swap: Option<bool>,
    /// Writes carry immediate data
    #[arg(long = "write_with_imm")]
    write_with_imm: bool,
    /// Sends carry immediate data
    #[arg(long = "send_with_imm")]
    send_with_imm: bool,
    /// Sleep until there is a completion, and do not spin
    #[arg(short, long)]
    events: bool,
    /// The completion vector [default: 0]
    #[arg(short = 'X', long, value_name = "N", value_parser = integer)]
    vector: Option<u64>,
    /// Take at most this many completions before posting again
    #[arg(long = "cqe_poll", value_name = "N", value_parser = integer)]
    cqe_poll: Option<u64>,
    /// As --cqe_poll 16
    #[arg(long = "disable_dynamic_polling")]
    disable_dynamic_polling: bool,
    /// Demand ibv_post_send, which is how pinwise posts on every card
    #[arg(long = "use_old_post_send")]
    use_old_post_send: bool,
}

impl Verbs {
    pub(super) fn apply(&self, options: &mut Options) {
        options.compare_swap = self.compare_swap.unwrap_or(false);
        options.write_immediate = self.write_with_imm;
        options.send_immediate = self.send_with_imm;
        options.events = self.events;
        options.vector = self.vector;
        options.poll_batch = self.cqe_poll;
        options.fixed_polling = self.disable_dynamic_polling;
        options.old_post_send = self.use_old_post_send;
    }
}

#[derive(Debug, clap::Args)]
pub(super) struct Pacing {
    /// Send at most this much a second
    #[arg(long = "rate_limit", value_name = "RATE", value_parser = Rate::parse)]
    rate_limit: Option<Rate>,
    /// Of 10^9 bits, 2^20 bytes or messages [default: g]
    #[arg(long = "rate_units", value_name = "UNIT", ignore_case = true, requires = "rate_limit")]
    #[arg(value_parser = words([
        ("g", RateUnit::Gigabits),
        ("M", RateUnit::Mebibytes),
        ("p", RateUnit::Messages),
    ]))]
    rate_units: Option<RateUnit>,
    /// Demand a kind of pacing. There is only software's
    #[arg(long = "rate_limit_type", value_name = "SW", value_parser = software)]
    #[arg(requires = "rate_limit")]
    _rate_limit_type: Option<()>,
    /// Messages between two pauses [default: -t]
    #[arg(long = "burst_size", value_name = "N", value_parser = integer, requires = "rate_limit")]
    burst_size: Option<u64>,
    /// Pause before each post of a latency test
    #[arg(long = "latency_gap", value_name = "MICROSECONDS", value_parser = microseconds)]
    latency_gap: Option<u64>,
    /// Keep the queue pairs for this long after the test
    #[arg(long = "wait_destroy", value_name = "SECONDS", value_parser = seconds)]
    wait_destroy: Option<u64>,
}

impl Pacing {
    pub(super) fn apply(&self, options: &mut Options) -> pinwise::Result<()> {
        options.rate_limit = self.rate_limit.map(|limit| limit.value);
        options.rate_unit = self.rate_units.unwrap_or_default();
        options.burst = self.burst_size;
        options.latency_gap = self.latency_gap;
        options.wait_destroy = self.wait_destroy;
        let unit = options.rate_unit;
        self.rate_limit.map_or(Ok(()), |it| it.check_unit("--rate_limit", unit, "--rate_units"))
    }
}

#[derive(Debug, clap::Args)]
pub(super) struct Placement {
    /// Spread the queue pairs over this many threads [default: 1]
    #[arg(long, value_name = "N", value_parser = integer)]
    threads: Option<u64>,
    /// Run on these cores, such as 0,4-7
    #[arg(long = "pin_cores", value_name = "LIST", value_parser = list)]
    pin_cores: Option<List>,
    /// Run on this NUMA node [default: the device's]
    #[arg(long = "numa_node", value_name = "N", value_parser = integer)]
    numa_node: Option<u64>,
    /// Do not move to the device's NUMA node
    #[arg(long = "disable_numa")]
    disable_numa: bool,
}

impl Placement {
    pub(super) fn apply(&self, options: &mut Options) {
        options.threads = self.threads;
        options.cores = self.pin_cores.clone().unwrap_or_default().0;
        options.numa_node = self.numa_node;
        options.no_numa = self.disable_numa;
    }
}

#[derive(Debug, clap::Args)]
pub(super) struct Payload {
    /// Put the buffers on huge pages, as few as hold them all
    #[arg(long = "use_hugepages")]
    use_hugepages: bool,
    /// Register a region for each queue pair, not one for all
    #[arg(long = "mr_per_qp")]
    mr_per_qp: bool,
    /// Page the buffers on demand, and pin nothing
    #[arg(long)]
    odp: bool,
    /// Do not let the card reorder its writes over PCIe
    #[arg(long = "disable_pcie_relaxed")]
    disable_pcie_relaxed: bool,
    /// Put the buffers on this CUDA GPU, for GPUDirect RDMA through peer memory
    #[arg(long = "use_cuda", value_name = "NUMBER", value_parser = integer)]
    use_cuda: Option<u64>,
    /// The same, by the GPU's PCI address
    #[arg(long = "use_cuda_bus_id", value_name = "ADDRESS")]
    use_cuda_bus_id: Option<String>,
    /// Have GPUDirect RDMA reach the CUDA GPU through a dma-buf
    #[arg(long = "use_cuda_dmabuf")]
    use_cuda_dmabuf: bool,
    /// Put the buffers on this ROCm GPU, for GPUDirect RDMA through peer memory
    #[arg(long = "use_rocm", value_name = "NUMBER", value_parser = integer)]
    use_rocm: Option<u64>,
    /// Have GPUDirect RDMA reach the ROCm GPU through a dma-buf
    #[arg(long = "use_rocm_dmabuf")]
    use_rocm_dmabuf: bool,
    /// Put the buffers in this file
    #[arg(long, value_name = "FILE")]
    mmap: Option<PathBuf>,
    /// From this place in it [default: 0]
    #[arg(long, value_name = "BYTES", value_parser = size)]
    mmap_offset: Option<u64>,
    /// Fill the messages from a file of words, such as 0xaabbccdd,0x11223344
    #[arg(long = "payload_file_path", value_name = "FILE")]
    payload_file_path: Option<PathBuf>,
    /// Compare the bytes of every message. Both ends must be pinwise; the figures include the cost
    #[arg(long = "data_validation")]
    data_validation: bool,
    /// Also say how much was compared, and show the bytes around a wrong one
    #[arg(long = "data_validation_debug")]
    data_validation_debug: bool,
}

impl Payload {
    pub(super) fn apply(&self, options: &mut Options) {
        options.huge_pages = self.use_hugepages;
        options.region_per_queue_pair = self.mr_per_qp;
        options.on_demand = self.odp;
        options.strict_ordering = self.disable_pcie_relaxed;
        options.cuda = self.use_cuda;
        options.cuda_bus_id = self.use_cuda_bus_id.clone();
        options.cuda_dma_buf = self.use_cuda_dmabuf;
        options.rocm = self.use_rocm;
        options.rocm_dma_buf = self.use_rocm_dmabuf;
        options.map_file = self.mmap.clone();
        options.map_offset = self.mmap_offset;
        options.payload_file = self.payload_file_path.clone();
        options.validate = self.data_validation;
        options.validation_details = self.data_validation_debug;
    }
}
