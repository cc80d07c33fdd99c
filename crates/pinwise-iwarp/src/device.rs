//! `soft` and `shm` as devices: their limits, their one port, and the host's addresses as the GID
//! table. The only `unsafe` code reads the list of interfaces.

use std::{
    ffi::CStr,
    io,
    net::{IpAddr, SocketAddr},
    ptr,
    sync::Arc,
};

use pinwise_base::system::route_source;
use pinwise_verbs::{
    Capabilities, Completion, Device, DeviceInfo, Domain, Engine, Error, ErrorKind, Features, Gid,
    GidEntry, GidKind, LinkLayer, Mtu, Path, Port, PortState, QpShape, QueueShape, QueueSize,
    Result, Transport,
};

use crate::{
    NAME, SHM_NAME,
    engine::{Orphans, SoftEngine},
    keys::KeyTable,
    list::Pool,
    memory::SoftDomain,
    queues::{PayloadStore, Receive, Request, Response},
    shm::{self, Users},
    socket,
    wire::mpa::MAX_PRIVATE_DATA,
};

/// For each engine. The six bits that a queue pair's number has to spare tell reuses of a slot
/// apart.
pub(crate) const MAX_QUEUE_PAIRS: u32 = (1 << 18) - 1;
pub(crate) const MAX_QUEUE_DEPTH: u32 = 1 << 16;
pub(crate) const MAX_SHARED_RECEIVES: u32 = 1 << 20;
pub(crate) const MAX_COMPLETION_ENTRIES: u32 = 1 << 22;
pub(crate) const MAX_SEGMENTS: usize = 16;
pub(crate) const MAX_INLINE: usize = 512;
pub(crate) const MAX_MESSAGE: u32 = 1 << 31;
/// Reads and atomics on the wire, each way. Linux's siw refuses a peer that states more.
pub(crate) const MAX_READ_DEPTH: u8 = 128;

/// What carries a device's frames.
#[derive(Clone, Debug)]
pub(crate) enum Medium {
    Tcp,
    /// Rings in shared memory, to these users.
    Shm(Arc<Users>),
}

impl Medium {
    /// The device's name.
    pub(crate) fn name(&self) -> &'static str {
        if self.is_shm() { SHM_NAME } else { NAME }
    }

    #[inline(always)]
    pub(crate) fn is_shm(&self) -> bool {
        matches!(self, Self::Shm(_))
    }

    pub(crate) fn check_port(&self, number: u8) -> Result<()> {
        if number == 1 {
            return Ok(());
        }
        let message = format!("{} has no port {number}: its only port is 1", self.name());
        Err(Error::new(ErrorKind::NotFound, message))
    }
}

#[derive(Debug)]
pub(crate) struct Soft {
    medium: Medium,
    info: DeviceInfo,
    capabilities: Capabilities,
    table: Arc<KeyTable>,
    orphans: Arc<Orphans>,
}

impl Soft {
    pub(crate) fn new(medium: Medium) -> Self {
        let mut info = DeviceInfo::default();
        info.name = medium.name().into();
        info.transport = Transport::Iwarp;
        info.firmware = env!("CARGO_PKG_VERSION").into();
        info.ports = 1;

        let mut caps = Capabilities::default();
        caps.features = Features::IMMEDIATE
            | Features::ATOMICS
            | Features::SHARED_RECEIVES
            | Features::WINDOWS_TYPE_1
            | Features::WINDOWS_TYPE_2
            | Features::SEND_INVALIDATE
            | Features::ON_DEMAND_PAGING
            | Features::CHOSEN_ADDRESS
            | Features::DMA_BUF
            | Features::DIRECT_CONNECT
            | Features::RNR_RETRY
            | Features::KEEPALIVE
            | Features::HOST_PROGRESS
            | if medium.is_shm() { Features::SHARED_MEMORY } else { Features::OPTIONAL_CRC };
        caps.max_queue_pairs = MAX_QUEUE_PAIRS;
        caps.max_queue_depth = MAX_QUEUE_DEPTH;
        caps.max_segments = MAX_SEGMENTS as u32;
        caps.max_receive_segments = MAX_SEGMENTS as u32;
        caps.max_read_segments = MAX_SEGMENTS as u32;
        caps.max_shared_segments = MAX_SEGMENTS as u32;
        caps.max_completion_queues = 1 << 20;
        caps.max_completion_entries = MAX_COMPLETION_ENTRIES;
        caps.completion_vectors = 1;
        caps.max_shared_receives = MAX_SHARED_RECEIVES;
        caps.max_regions = 1 << 24;
        caps.max_region_bytes = isize::MAX as u64;
        caps.max_windows = 1 << 24;
        caps.max_domains = 1 << 24;
        caps.max_message_bytes = MAX_MESSAGE;
        caps.max_initiator_depth = MAX_READ_DEPTH;
        caps.max_responder_depth = MAX_READ_DEPTH;
        caps.max_request_data = MAX_PRIVATE_DATA as u16;
        caps.max_accept_data = MAX_PRIVATE_DATA as u16;
        caps.max_reject_data = MAX_PRIVATE_DATA as u16;
        Self { medium, info, capabilities: caps, table: Arc::default(), orphans: Arc::default() }
    }
}

// SAFETY: domains and engines each hold the key table, which is all that they need of the device.
unsafe impl Device for Soft {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn port(&self, number: u8) -> Result<Port> {
        self.medium.check_port(number)?;
        let mut port = Port::default();
        port.number = number;
        port.state = PortState::Active;
        port.link = LinkLayer::Ethernet;
        port.mtu = Mtu::MAX;
        port.needs_gid = true;
        Ok(port)
    }

    fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.medium.check_port(port)?;
        Ok(host_addresses()?.into_iter().map(|address| address.entry).collect())
    }

    /// What a queue takes when it is full. Its storage is shared, and resident only once used.
    fn queue_bytes(&self, queue: QueueShape) -> usize {
        let list = |segments| if segments > 1 { PayloadStore::LIST_BYTES } else { 0 };
        let receives = |QueueSize { depth, segments }| {
            depth as usize * (Pool::<Receive>::NODE_BYTES + list(segments))
        };
        match queue {
            QueueShape::QueuePair(QpShape { send, receive, inline, .. }) => {
                let each = Pool::<Request>::NODE_BYTES
                    + list(send.segments).max(PayloadStore::inline_bytes(inline));
                let rings = if self.medium.is_shm() { shm::connection_bytes() } else { 0 };
                SoftEngine::QUEUE_PAIR_BYTES
                    + rings
                    + send.depth as usize * each
                    + receive.map_or(0, receives)
            }
            QueueShape::SharedReceives(size) => receives(size),
            QueueShape::Responses { depth } => {
                usize::from(depth.clamp(1, MAX_READ_DEPTH)) * Pool::<Response>::NODE_BYTES
            }
            QueueShape::Completion { entries } => entries as usize * size_of::<Completion>(),
            QueueShape::Engine => SoftEngine::BYTES,
            QueueShape::ListeningEngine => SoftEngine::LISTENING_BYTES,
            QueueShape::Listener => SoftEngine::LISTENER_BYTES,
        }
    }

    fn create_domain(&self) -> Result<Arc<dyn Domain>> {
        Ok(Arc::new(SoftDomain::new(Arc::clone(&self.table))))
    }

    fn create_engine(&self) -> Result<Box<dyn Engine>> {
        let table = Arc::clone(&self.table);
        Ok(Box::new(SoftEngine::new(self.medium.clone(), table, Arc::clone(&self.orphans))?))
    }
}

/// An entry of the GID table.
#[derive(Clone, Debug)]
pub(crate) struct HostAddress {
    pub(crate) entry: GidEntry,
    /// The interface's index, for a link-local IPv6 address.
    scope: u32,
}

impl HostAddress {
    /// The socket address of `ip` and `port` as reached from this address.
    pub(crate) fn reach(&self, ip: IpAddr, port: u16) -> SocketAddr {
        let mut address = SocketAddr::new(ip, port);
        if let SocketAddr::V6(v6) = &mut address {
            v6.set_scope_id(self.scope);
        }
        address
    }

    /// This end of a direct connection.
    pub(crate) fn choose(path: &Path) -> Result<Self> {
        let table = host_addresses()?;
        if let Some(index) = path.gid_index {
            return table.get(usize::from(index)).cloned().ok_or_else(|| {
                let message = format!("the device has no GID {index}: it has {}", table.len());
                Error::new(ErrorKind::NotFound, message)
                    .with_help("`pinwise devices` lists the GIDs")
            });
        }
        let routed = path.peer.and_then(route_source);
        // The lowest rank wins, and `false` sorts first. So each element names a fault, the worst
        // first.
        let rank = |address: &HostAddress| {
            let ip = address.entry.gid.ip();
            let link_local = match ip {
                IpAddr::V4(v4) => v4.is_link_local(),
                IpAddr::V6(v6) => v6.is_unicast_link_local(),
            };
            let wrong_family = ip.is_ipv6() != path.prefer_ipv6;
            let wrong_reach = ip.is_loopback() != routed.is_some_and(|ip| ip.is_loopback());
            (
                wrong_family && path.prefer_ipv6,
                Some(ip) != routed,
                wrong_reach,
                wrong_family,
                link_local,
            )
        };
        table.into_iter().min_by_key(rank).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "no network interface is up and has an IP address")
                .with_help("bring one up, such as with `ip link set lo up`")
        })
    }
}

/// Whether an address is one of this network namespace.
pub(crate) fn is_host_address(ip: IpAddr) -> bool {
    let has_it = |table: Vec<HostAddress>| table.iter().any(|address| address.entry.gid.ip() == ip);
    ip.is_loopback() || host_addresses().is_ok_and(has_it)
}

/// The addresses of the interfaces that are up, in the kernel's order.
fn host_addresses() -> Result<Vec<HostAddress>> {
    let mut first = ptr::null_mut();
    // SAFETY: `first` is a place for the list's head.
    if unsafe { libc::getifaddrs(&raw mut first) } != 0 {
        return Err(socket::failure(
            "cannot list the host's addresses",
            io::Error::last_os_error(),
        ));
    }
    let mut table = Vec::new();
    let mut next = first;
    // SAFETY: the list, its names and its addresses stay valid until it is freed at the end, and
    // each address has the type that its family says.
    unsafe {
        while let Some(interface) = next.as_ref() {
            next = interface.ifa_next;
            let address = interface.ifa_addr;
            if address.is_null() || interface.ifa_flags & libc::IFF_UP as u32 == 0 {
                continue;
            }
            let (ip, scope) = match i32::from((*address).sa_family) {
                libc::AF_INET => {
                    let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
                    (IpAddr::from(v4.sin_addr.s_addr.to_ne_bytes()), 0)
                }
                libc::AF_INET6 => {
                    let v6 = address.cast::<libc::sockaddr_in6>().read_unaligned();
                    (IpAddr::from(v6.sin6_addr.s6_addr), v6.sin6_scope_id)
                }
                _ => continue,
            };
            let name = CStr::from_ptr(interface.ifa_name).to_string_lossy().into_owned();
            let entry =
                GidEntry::new(table.len() as u16, Gid::from(ip), GidKind::Iwarp, Some(name));
            table.push(HostAddress { entry, scope });
        }
        libc::freeifaddrs(first);
    }
    Ok(table)
}
