//! The options of `pinwise bench`.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use pinwise_bench::{Options, Test};

use crate::number::{integer, port, size};

fn test_name() -> impl TypedValueParser<Value = Test> {
    PossibleValuesParser::new(Test::all().map(Test::name)).try_map(|name| name.parse::<Test>())
}

#[derive(Debug, clap::Args)]
#[command(
    args_override_self = true,
    after_help = "Give both ends the same options. A long option may be cut to any prefix that \
                  is unambiguous in perftest."
)]
pub(crate) struct Args {
    /// What to measure
    #[arg(value_parser = test_name(), ignore_case = true)]
    pub test: Test,
    /// The server, as HOST or HOST:PORT. Without it, this end is the server
    pub host: Option<String>,
    /// Run both ends on this machine, as two processes
    #[arg(long, conflicts_with = "host")]
    pub local: bool,
    /// Print JSON in place of the table
    #[arg(long)]
    pub json: bool,

    /// The device [default: the first; `soft` only if there is no other]
    #[arg(short, long, visible_alias = "ib-dev", value_name = "NAME", help_heading = "Connection")]
    pub device: Option<String>,
    /// The device's port [default: 1]
    #[arg(short, long, value_name = "N", value_parser = integer, help_heading = "Connection")]
    ib_port: Option<u64>,
    /// The server's port; 0 takes a free one and says which [default: 18515, or a free one with --local]
    #[arg(short, long, value_parser = port, help_heading = "Connection")]
    pub port: Option<u16>,
    /// The entry of the GID table [default: by the route to the peer]
    #[arg(short = 'x', long, value_name = "N", value_parser = integer, help_heading = "Connection")]
    gid_index: Option<u64>,
    /// The path MTU, 256 to 4096; the smaller end's wins [default: the port's]
    #[arg(short, long, value_name = "BYTES", value_parser = size, help_heading = "Connection")]
    mtu: Option<u64>,
    /// Connect and talk through the RDMA connection manager, not over TCP
    #[arg(short = 'R', long = "rdma_cm", help_heading = "Connection")]
    rdma_cm: bool,
    /// Ask for CRC32C on the wire, on a device where it is optional
    #[arg(long, help_heading = "Connection")]
    crc: bool,

    /// Bytes in a message, such as 8, 8k or 1MiB [default: 65536; latency 2; atomics 8]
    #[arg(short, long, value_name = "BYTES", value_parser = size, help_heading = "Work")]
    size: Option<u64>,
    /// Run every power of two from 2 B to 8 MiB
    #[arg(short, long, help_heading = "Work")]
    all: bool,
    /// Messages on each queue pair, at least 5 [default: 1000; write-bw 5000]
    #[arg(short = 'n', long, value_name = "N", value_parser = integer, help_heading = "Work")]
    iters: Option<u64>,
    /// Run for this long, leaving a quarter at each end unmeasured
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = integer, help_heading = "Work")]
    duration: Option<u64>,
    /// Run until stopped, with a row every -D seconds [default: 5]
    #[arg(long = "run_infinitely", help_heading = "Work")]
    run_infinitely: bool,
    /// Compare the bytes of every message. Both ends must be pinwise; the figures include the cost
    #[arg(long = "data_validation", help_heading = "Work")]
    data_validation: bool,
    /// Does nothing: it silences a warning of perftest's that does not exist here
    #[arg(short = 'F', long = "CPU-freq", help_heading = "Work")]
    _cpu_freq: bool,

    /// Queue pairs, up to 16384 [default: 1]
    #[arg(short, long, value_name = "N", value_parser = integer, help_heading = "Queues")]
    qp: Option<u64>,
    /// Requests outstanding on each queue pair [default: 128; latency 1]
    #[arg(short, long, value_name = "N", value_parser = integer, help_heading = "Queues")]
    tx_depth: Option<u64>,
    /// Receives posted on each queue pair [default: 512]
    #[arg(short, long, value_name = "N", value_parser = integer, help_heading = "Queues")]
    rx_depth: Option<u64>,
    /// Signal one request in this many [default: 100; 1 above 8 KiB; -l if that is given]
    #[arg(short = 'Q', long, value_name = "N", value_parser = integer, help_heading = "Queues")]
    cq_mod: Option<u64>,
    /// Hand the device this many requests at once [default: 1]
    #[arg(short = 'l', long = "post_list", value_name = "N", value_parser = integer)]
    #[arg(help_heading = "Queues")]
    post_list: Option<u64>,
    /// Send messages up to this size inline [default: 0; latency up to 236, as the device allows]
    #[arg(short = 'I', long = "inline_size", value_name = "BYTES", value_parser = size)]
    #[arg(help_heading = "Queues")]
    inline_size: Option<u64>,

    /// Put the buffers on huge pages, as few as hold them all
    #[arg(long = "use_hugepages", help_heading = "Memory")]
    use_hugepages: bool,
    /// Register a region for each queue pair, not one for all
    #[arg(long = "mr_per_qp", help_heading = "Memory")]
    mr_per_qp: bool,
}

impl Args {
    pub(super) fn options(&self) -> Options {
        let mut options = Options::default();
        options.device_port = self.ib_port;
        options.size = self.size;
        options.all_sizes = self.all;
        options.iterations = self.iters;
        options.seconds = self.duration;
        options.endless = self.run_infinitely;
        options.queue_pairs = self.qp;
        options.tx_depth = self.tx_depth;
        options.rx_depth = self.rx_depth;
        options.signal_every = self.cq_mod;
        options.post_list = self.post_list;
        options.inline = self.inline_size;
        options.mtu = self.mtu;
        options.gid_index = self.gid_index;
        options.connection_manager = self.rdma_cm;
        options.huge_pages = self.use_hugepages;
        options.region_per_queue_pair = self.mr_per_qp;
        options.crc = self.crc;
        options.validate = self.data_validation;
        options
    }
}
