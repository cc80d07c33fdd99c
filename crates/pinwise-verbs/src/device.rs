//! The [`Device`] trait, and plain descriptions of a device, its ports and its GIDs. Nothing here
//! does I/O: providers fill these in.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
    sync::Arc,
};

use crate::{Domain, Engine, QueueShape, Result, flags::flags};

/// An open RDMA device (`ibv_context`).
///
/// # Safety
///
/// The domains and engines that it returns keep the promises of their own traits, and each keeps
/// alive whatever it needs of the device.
#[doc(alias = "ibv_context", alias = "HCA", alias = "RNIC")]
pub unsafe trait Device: fmt::Debug + Send + Sync {
    /// Its name and identity.
    fn info(&self) -> &DeviceInfo;

    /// Its features and limits.
    fn capabilities(&self) -> &Capabilities;

    /// The present state of a port (`ibv_query_port`). Ports count from 1.
    #[doc(alias = "ibv_query_port")]
    fn port(&self, number: u8) -> Result<Port>;

    /// The valid entries of a port's GID table (`ibv_query_gid`).
    #[doc(alias = "ibv_query_gid")]
    fn gids(&self, port: u8) -> Result<Vec<GidEntry>>;

    /// Fails unless it makes reliable connected (RC) queue pairs, as EFA and usNIC do not.
    fn check_usable(&self) -> Result<()> {
        Ok(())
    }

    /// Whether it has failed or is being removed, for good. Once this is true, every engine gets
    /// [`DeviceEvent::Fatal`]. It may take a few system calls.
    fn is_lost(&self) -> bool {
        false
    }

    /// About the most memory that a queue takes, in this process and in the kernel, so that it can
    /// be charged before it is made.
    fn queue_bytes(&self, queue: QueueShape) -> usize;

    /// Makes a protection domain (`ibv_alloc_pd`).
    #[doc(alias = "ibv_alloc_pd")]
    fn create_domain(&self) -> Result<Arc<dyn Domain>>;

    /// Makes an engine with no queues yet.
    fn create_engine(&self) -> Result<Box<dyn Engine>>;
}

/// A device's name and identity, from `ibv_device` and `ibv_device_attr`.
#[doc(alias = "ibv_device", alias = "ibv_get_device_name", alias = "ibv_get_device_guid")]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Such as `mlx5_0`, `rxe0` or `soft`.
    pub name: String,
    /// The protocol family that it speaks.
    pub transport: Transport,
    /// Its node GUID, or 0.
    pub guid: u64,
    /// Its vendor's id, or 0.
    pub vendor_id: u32,
    /// The vendor's id for the model, or 0.
    pub part_id: u32,
    /// The firmware's version, possibly empty.
    pub firmware: String,
    /// How many ports it has.
    pub ports: u8,
}

/// A family of RDMA protocols (`ibv_transport_type`).
#[doc(alias = "ibv_transport_type")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// InfiniBand's transport, on its own links or as RoCE.
    InfiniBand,
    /// iWARP, over TCP.
    Iwarp,
    /// A vendor's own.
    #[default]
    Other,
}

flags! {
    /// The optional things that a device can do (`device_cap_flags`, and what no flag states).
    #[doc(alias = "device_cap_flags", alias = "ibv_device_cap_flags")]
    pub struct Features: u64 {
        /// Sends and writes can carry immediate data.
        const IMMEDIATE = 1 << 0;
        /// Fetch-and-add and compare-and-swap.
        const ATOMICS = 1 << 1;
        /// Shared receive queues (SRQ).
        #[doc(alias = "SRQ")]
        const SHARED_RECEIVES = 1 << 2;
        /// Type-1 memory windows (MW), which are valid across a PD and revoked by binding again.
        #[doc(alias = "IBV_MW_TYPE_1")]
        const WINDOWS_TYPE_1 = 1 << 3;
        /// Type-2 memory windows (MW), which are valid on one QP and revoked by either end's
        /// invalidation.
        #[doc(alias = "IBV_MW_TYPE_2")]
        const WINDOWS_TYPE_2 = 1 << 4;
        /// A Send can invalidate one of the peer's rkeys (`IBV_WR_SEND_WITH_INV`).
        const SEND_INVALIDATE = 1 << 5;
        /// On-demand paging (ODP): MRs whose pages are faulted in on use, and not pinned.
        #[doc(alias = "ODP")]
        const ON_DEMAND_PAGING = 1 << 6;
        /// MRs that peers address from a base of the owner's choosing (the IOVA of
        /// `ibv_reg_mr_iova`).
        #[doc(alias = "iova")]
        const CHOSEN_ADDRESS = 1 << 7;
        /// MRs backed by a dma-buf (`ibv_reg_dmabuf_mr`).
        const DMA_BUF = 1 << 8;
        /// Unreliable connected (UC) queue pairs.
        const UNRELIABLE_CONNECTED = 1 << 9;
        /// Unreliable datagram (UD) queue pairs.
        const UNRELIABLE_DATAGRAM = 1 << 10;
        /// Connections from an address that the user carries, with no connection manager.
        const DIRECT_CONNECT = 1 << 11;
        /// Receiver-not-ready (RNR) retries: a Send that finds no receive can wait for one. Without
        /// this it ends the connection.
        const RNR_RETRY = 1 << 12;
        /// A checksum on the wire can be asked for, per connection.
        const OPTIONAL_CRC = 1 << 13;
        /// An idle connection finds out by itself that its peer has vanished.
        const KEEPALIVE = 1 << 14;
        /// Registering pins pages, which count against the locked-memory limit.
        const PINS_MEMORY = 1 << 15;
        /// The processor moves the bytes, and only while the connection's owner polls. Each
        /// connection takes a file descriptor.
        const HOST_PROGRESS = 1 << 16;
        /// A shared receive that a connection has taken, and not filled when it ends, never completes.
        const LOSES_SHARED_RECEIVES = 1 << 17;
        /// An access through a memory window is checked against the bounds of the window's region,
        /// and not against the window's own.
        const UNBOUNDED_WINDOWS = 1 << 18;
        /// Writes can carry immediate data, though Sends cannot. See
        /// [`has_immediate_writes`](Self::has_immediate_writes).
        const IMMEDIATE_WRITES_ONLY = 1 << 19;
        /// The answer to an RDMA Read arrives as a write, as iWARP defines it, so its target needs an
        /// MR with remote write access. A worker makes one for the length of each read, unless the
        /// target is exposed with that right. The target is pinned a second time meanwhile.
        const READS_NEED_REMOTE_WRITE = 1 << 20;
        /// Its peers are processes on this host, and the bytes go through memory that both ends map.
        /// There are no packets, so a type of service or a service level is refused.
        const SHARED_MEMORY = 1 << 21;
        /// A lone request of an RC connection is posted through `ibv_wr_*`, which costs less here than
        /// `ibv_post_send`.
        #[doc(alias = "ibv_qp_ex")]
        const WR_API = 1 << 22;
        /// The driver has the processor store short messages in their receives, which therefore
        /// cannot lie in a GPU's memory. That is mlx5's scatter to CQE, which `MLX5_SCATTER_TO_CQE=0`
        /// in the environment turns off.
        const COPIES_SHORT_RECEIVES = 1 << 30;
    }
}

flags! {
    /// The uses of paged memory for which a device with on-demand paging cannot fault pages in
    /// (what `ibv_odp_caps` lacks). They are refused, as they would end the connection.
    #[doc(alias = "ibv_odp_caps")]
    pub struct PagingGaps: u8 {
        /// Atomics, at either end.
        const ATOMICS = 1 << 0;
        /// Receives on an SRQ.
        const SHARED_RECEIVES = 1 << 1;
        /// Every request of a UC queue pair.
        const UNRELIABLE_CONNECTED = 1 << 2;
        /// Sends of a UD queue pair.
        const DATAGRAM_SENDS = 1 << 3;
        /// Receives of a UD queue pair.
        const DATAGRAM_RECEIVES = 1 << 4;
    }
}

impl Features {
    /// Whether writes can carry immediate data, whether or not Sends can.
    pub fn has_immediate_writes(self) -> bool {
        self.intersects(Self::IMMEDIATE | Self::IMMEDIATE_WRITES_ONLY)
    }

    /// Whether a loan of registered memory takes an MR of its own, which pins it a second time.
    /// What is lent then counts twice against the locked-memory limit.
    pub fn loans_pin(self) -> bool {
        let has_bounded_windows =
            self.contains(Self::WINDOWS_TYPE_2) && !self.contains(Self::UNBOUNDED_WINDOWS);
        self.contains(Self::PINS_MEMORY) && !has_bounded_windows
    }
}

/// A device's features and limits (`ibv_device_attr`).
///
/// The limits are what the device states. It may still refuse less, so creation reports what was
/// granted.
#[doc(alias = "ibv_device_attr", alias = "ibv_query_device")]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The optional things that it can do.
    pub features: Features,
    /// What its [on-demand paging](Features::ON_DEMAND_PAGING) does not cover.
    pub paging_gaps: PagingGaps,
    /// Queue pairs (`max_qp`).
    #[doc(alias = "max_qp")]
    pub max_queue_pairs: u32,
    /// Work requests in one send or receive queue (`max_qp_wr`).
    #[doc(alias = "max_qp_wr")]
    pub max_queue_depth: u32,
    /// SGEs in one send or write (`max_sge`, or more where receives are what limits that).
    #[doc(alias = "max_sge")]
    pub max_segments: u32,
    /// SGEs in one receive of a QP's own (`max_sge`).
    pub max_receive_segments: u32,
    /// SGEs in one read (`max_sge_rd`).
    #[doc(alias = "max_sge_rd")]
    pub max_read_segments: u32,
    /// Completion queues (`max_cq`).
    #[doc(alias = "max_cq")]
    pub max_completion_queues: u32,
    /// Entries in one CQ (`max_cqe`).
    #[doc(alias = "max_cqe")]
    pub max_completion_entries: u32,
    /// Interrupt vectors to spread CQs over, at least 1 (`num_comp_vectors`).
    #[doc(alias = "num_comp_vectors")]
    pub completion_vectors: u32,
    /// Work requests in one SRQ (`max_srq_wr`).
    #[doc(alias = "max_srq_wr")]
    pub max_shared_receives: u32,
    /// SGEs in one request on an SRQ (`max_srq_sge`).
    #[doc(alias = "max_srq_sge")]
    pub max_shared_segments: u32,
    /// Memory regions (`max_mr`).
    #[doc(alias = "max_mr")]
    pub max_regions: u32,
    /// Bytes in one MR (`max_mr_size`).
    #[doc(alias = "max_mr_size")]
    pub max_region_bytes: u64,
    /// Memory windows (`max_mw`).
    #[doc(alias = "max_mw")]
    pub max_windows: u32,
    /// Protection domains (`max_pd`).
    #[doc(alias = "max_pd")]
    pub max_domains: u32,
    /// Bytes in one message (`max_msg_sz`).
    #[doc(alias = "max_msg_sz")]
    pub max_message_bytes: u32,
    /// Reads and atomics that one QP may have on the wire (`max_qp_init_rd_atom`).
    #[doc(alias = "max_qp_init_rd_atom")]
    pub max_initiator_depth: u8,
    /// Reads and atomics from its peer that one QP may be serving (`max_qp_rd_atom`).
    #[doc(alias = "max_qp_rd_atom")]
    pub max_responder_depth: u8,
    /// Bytes of private data in a connection request.
    pub max_request_data: u16,
    /// Bytes of private data in an acceptance.
    pub max_accept_data: u16,
    /// Bytes of private data in a rejection.
    pub max_reject_data: u16,
}

/// The state of one port (`ibv_port_attr`).
#[doc(alias = "ibv_port_attr")]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// Whether it carries traffic.
    pub state: PortState,
    /// What it is plugged into (`link_layer`).
    #[doc(alias = "link_layer")]
    pub link: LinkLayer,
    /// The MTU in force (`active_mtu`).
    #[doc(alias = "active_mtu")]
    pub mtu: Mtu,
    /// Its local identifier (LID) on InfiniBand, else 0.
    pub lid: u16,
    /// Its signalling rate in Mb/s, where it has one.
    pub megabits_per_second: Option<u32>,
    /// Whether every packet needs a global route header (GRH), and so a GID.
    #[doc(alias = "GRH")]
    pub needs_gid: bool,
}

/// Whether a port carries traffic (`ibv_port_state`).
#[doc(alias = "ibv_port_state")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortState {
    /// No link.
    #[default]
    Down,
    /// The link is up, and waits for a subnet manager.
    Initializing,
    /// Configured, but not yet active.
    Armed,
    /// Carrying traffic.
    Active,
}

/// A port's link layer (`link_layer` in `ibv_port_attr`).
#[doc(alias = "link_layer")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// InfiniBand.
    InfiniBand,
    /// Ethernet, or whatever else carries IP.
    #[default]
    Ethernet,
}

/// An MTU (`ibv_mtu`): the most payload in one packet, a power of two from 256 to 4096 bytes.
#[doc(alias = "ibv_mtu")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mtu(u8);

impl Mtu {
    /// 4096 bytes.
    pub const MAX: Self = Self(5);

    /// The MTU of that many bytes, if there is one.
    pub fn new(bytes: u32) -> Option<Self> {
        (1..=5).map(Self).find(|mtu| mtu.bytes() == bytes)
    }

    /// The MTU that InfiniBand numbers `code`, from 1 (256 bytes) to 5 (4096).
    pub fn from_code(code: u8) -> Option<Self> {
        (1..=5).contains(&code).then_some(Self(code))
    }

    /// Its size.
    pub fn bytes(self) -> u32 {
        128 << self.0
    }

    /// InfiniBand's number for it.
    pub fn code(self) -> u8 {
        self.0
    }
}

/// 1024 bytes, which fits a standard Ethernet frame.
impl Default for Mtu {
    fn default() -> Self {
        Self(3)
    }
}

/// A port's global identifier (GID, `ibv_gid`). On RoCE and on `soft` it is an IP address, with
/// IPv4 in its mapped form.
#[doc(alias = "ibv_gid")]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The GID read as an IP address.
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => v6.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

/// How packets from a GID are carried (`ibv_gid_type`).
#[doc(alias = "ibv_gid_type")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GidKind {
    /// On InfiniBand.
    InfiniBand,
    /// In bare Ethernet frames.
    RoceV1,
    /// In UDP.
    RoceV2,
    /// In TCP.
    Iwarp,
}

/// One entry of a port's GID table (`ibv_gid_entry`).
#[doc(alias = "ibv_gid_entry")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u16,
    /// The identifier.
    pub gid: Gid,
    /// How its packets are carried.
    pub kind: GidKind,
    /// The network interface that it belongs to.
    pub interface: Option<String>,
}

impl GidEntry {
    /// An entry from its parts, as a provider lists it.
    pub fn new(index: u16, gid: Gid, kind: GidKind, interface: Option<String>) -> Self {
        Self { index, gid, kind, interface }
    }
}

/// An asynchronous event (`ibv_async_event`) of a device or port, and not of one connection.
#[doc(alias = "ibv_async_event", alias = "ibv_get_async_event")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceEvent {
    /// This port began to carry traffic (`IBV_EVENT_PORT_ACTIVE`).
    #[doc(alias = "IBV_EVENT_PORT_ACTIVE")]
    PortActive(u8),
    /// This port lost its link (`IBV_EVENT_PORT_ERR`).
    #[doc(alias = "IBV_EVENT_PORT_ERR")]
    PortDown(u8),
    /// This port's GIDs, LID or partition keys changed, or a bond failed over. The connections
    /// whose address has gone close.
    AddressChanged(u8),
    /// The device failed or was removed (`IBV_EVENT_DEVICE_FATAL`). Every connection on it closes.
    #[doc(alias = "IBV_EVENT_DEVICE_FATAL")]
    Fatal,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Iwarp => "iWARP",
            Self::Other => "other",
        })
    }
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Down => "down",
            Self::Initializing => "initializing",
            Self::Armed => "armed",
            Self::Active => "active",
        })
    }
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "Ethernet",
        })
    }
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
            Self::Iwarp => "iWARP",
        })
    }
}
