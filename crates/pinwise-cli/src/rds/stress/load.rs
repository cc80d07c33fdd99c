//! The load, which one end takes from its flags and the other from the network.

use pinwise::{Device, Error, Result};
use pinwise_rds::{Footprint, MAX_MESSAGE, NodeConfig};
use serde::{Deserialize, Serialize};

use crate::number::{bytes, count};

/// A message starts with its kind, three zeros, and its number among those of its pair of tasks.
pub(super) const HEADER: usize = 8;
const MOST_TASKS: u32 = 256;
const MOST_DEPTH: u32 = 65_536;
const MOST_RDMA: usize = 1 << 30;
const MOST_IOVECS: u32 = 512;
/// What a node keeps for a message, beside its bytes.
const RECORD: usize = 192;

/// What both ends do.
#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
#[group(requires = "send_addr", multiple = true)]
pub(super) struct Load {
    /// The size of a request
    #[arg(short = 'q', long = "req-bytes", value_name = "SIZE", value_parser = bytes, default_value = "1024")]
    pub(super) request: usize,
    /// The size of its acknowledgement
    #[arg(short = 'a', long = "ack-bytes", value_name = "SIZE", value_parser = bytes, default_value = "256")]
    pub(super) ack: usize,
    /// Requests that each task keeps outstanding with each of the other end's
    #[arg(short, long, value_name = "N", value_parser = count, default_value = "1")]
    pub(super) depth: u32,
    /// Tasks at each end, each with a thread and a socket
    #[arg(short, long, value_name = "N", value_parser = count, default_value = "1")]
    pub(super) tasks: u32,
    /// The type of service
    #[arg(short = 'Q', long, value_parser = crate::rds::common::tos, default_value = "0")]
    pub(super) tos: u8,
    /// Only this end sends requests
    #[arg(short, long)]
    pub(super) one_way: bool,
    /// Lend this much with each request, for the other end to read or write
    #[arg(short = 'D', long = "rdma-bytes", value_name = "SIZE", value_parser = bytes, default_value = "0")]
    pub(super) rdma: usize,
    /// Lend this many times -D, for the other end to move with as many buffers
    #[arg(short = 'I', long, value_name = "N", value_parser = count, default_value = "1")]
    #[arg(requires = "rdma")]
    pub(super) iovecs: u32,
    /// 0 reads and writes in turn, 1 only reads, 2 only writes
    #[arg(
        short = 'M',
        long = "rdma-mode",
        value_name = "MODE",
        default_value = "0",
        requires = "rdma"
    )]
    mode: u8,
    /// Fill messages and regions with a pattern, and check it
    #[arg(short, long)]
    pub(super) verify: bool,
    /// Send only with credit from the other end, in place of trying again when it has no receive
    #[arg(long)]
    pub(super) flow_control: bool,
}

impl Load {
    pub(super) fn size_of(&self, is_request: bool) -> usize {
        if is_request { self.request } else { self.ack }
    }

    /// The bytes lent with a request.
    pub(super) fn region(&self) -> usize {
        self.rdma.saturating_mul(self.iovecs as usize)
    }

    /// Whether the region of request `number` is to be read, as `-M` says.
    pub(super) fn is_read(&self, number: u32) -> bool {
        match self.mode {
            0 => number.is_multiple_of(2),
            1 => true,
            _ => false,
        }
    }

    /// The waiting end checks it too, as it comes from the network.
    pub(super) fn check(&self, port: u16) -> Result<()> {
        let sizes = HEADER..=MAX_MESSAGE;
        let why = if !sizes.contains(&self.request) || !sizes.contains(&self.ack) {
            format!(
                "-q and -a are {} and {}, and must be from {HEADER} to {MAX_MESSAGE}",
                self.request, self.ack
            )
        } else if !(1..=MOST_TASKS).contains(&self.tasks) || !(1..=MOST_DEPTH).contains(&self.depth)
        {
            format!(
                "-t and -d are {} and {}, and may be at most {MOST_TASKS} and {MOST_DEPTH}",
                self.tasks, self.depth
            )
        } else if !(1..=MOST_IOVECS).contains(&self.iovecs) || self.mode > 2 {
            format!(
                "-I and -M are {} and {}, and may be at most {MOST_IOVECS} and 2",
                self.iovecs, self.mode
            )
        } else if self.region() > MOST_RDMA {
            format!("-D times -I is {}, and may be at most {MOST_RDMA}", self.region())
        } else if port == 0 || u32::from(port) + self.tasks > u16::MAX.into() {
            format!("-p is {port}, and must be above 0 and leave {} ports after it", self.tasks)
        } else {
            return Ok(());
        };
        Err(Error::invalid_input(why))
    }

    pub(super) fn node_config(&self) -> NodeConfig {
        NodeConfig::new().flow_control(self.flow_control)
    }

    /// Each end may hold both directions' requests, acknowledgements and regions, beside its node.
    pub(super) fn check_memory(&self, device: &Device) -> Result<()> {
        let requests = (self.tasks as usize).pow(2).saturating_mul(self.depth as usize);
        let each_way = requests.saturating_mul(2);
        let regions = if self.rdma > 0 { requests } else { 0 };
        let transfers = regions.saturating_mul(self.iovecs as usize);
        let held = each_way.saturating_mul(2).saturating_add(regions).saturating_add(transfers);
        let otherwise = Some("lower -t, -d or the sizes");
        Footprint::check_budget(device, &self.node_config(), "the load", otherwise, |node| {
            node.buffers("requests", each_way, self.request, "sent and received")
                .buffers("acknowledgements", each_way, self.ack, "sent and received")
                .buffers("regions", regions, self.region(), "lent with requests")
                .buffers("transfers", transfers, self.rdma, "of the other end's regions")
                .records("records", held.saturating_mul(RECORD), "one for each buffer")
        })
    }
}
