//! An open device (`ibv_context`), its ports and its GID tables. The [`Context`] is shared by all
//! threads, and has the device's row of [`drivers`](crate::drivers).

use std::{
    collections::HashMap,
    fmt, fs, io,
    path::PathBuf,
    ptr,
    sync::{Arc, Mutex, OnceLock},
};

use pinwise_verbs::{
    Capabilities, Device, DeviceInfo, Domain, Engine, Error, ErrorKind, Features, Gid, GidEntry,
    GidKind, LinkLayer, Mtu, Port, PortState, QpKind, QueueShape, Result, Transport,
};

use crate::{
    capabilities,
    discover::Opened,
    drivers::{Driver, QueueMemory, RXE_VENDOR_ID, Rings, SIW_VENDOR_ID},
    engine::{CardEngine, MOST_COPIED_BYTES},
    mailbox::Mailboxes,
    memory::CardDomain,
    sys::{
        self, Owned, check,
        verbs::{self, *},
    },
};

/// The largest message that InfiniBand defines.
const MAX_MESSAGE_BYTES: u32 = 1 << 31;
/// The code of NDR, which is also reported for every faster lane.
const FASTEST_SPEED: u8 = 128;

/// What a device's domains and engines share.
pub(crate) struct Context {
    pub(crate) verbs: &'static Verbs,
    pub(crate) ops: Ops,
    pub(crate) info: DeviceInfo,
    pub(crate) caps: Capabilities,
    pub(crate) driver: Driver,
    /// The shared receive queues that the device says it holds.
    pub(crate) max_srqs: u32,
    pub(crate) mailboxes: Mailboxes,
    /// The most inline data granted so far to a kind, send depth and segment count that was refused
    /// more.
    pub(crate) inline_limits: Mutex<HashMap<(QpKind, u32, u32), u32>>,
    sysfs: PathBuf,
    /// The sysfs folder of its verbs node, which goes when its removal begins.
    pub(crate) node: PathBuf,
    is_usable: OnceLock<bool>,
    /// On siw, see [`pad_mmap_offsets`].
    offset_padding: Option<Owned<Cq>>,
    raw: Owned<verbs::Context>,
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Context {
    pub(crate) fn raw(&self) -> *mut verbs::Context {
        self.raw.raw()
    }

    pub(crate) fn name(&self) -> &str {
        &self.info.name
    }

    pub(crate) fn is_iwarp(&self) -> bool {
        self.info.transport == Transport::Iwarp
    }

    pub(crate) fn is_siw(&self) -> bool {
        self.is_iwarp() && self.info.vendor_id == SIW_VENDOR_ID
    }

    pub(crate) fn is_rxe(&self) -> bool {
        self.info.vendor_id == RXE_VENDOR_ID
    }

    /// Fails unless the device has `feature`, which people call `what`.
    pub(crate) fn require(&self, feature: Features, what: &str) -> Result<()> {
        if self.caps.features.contains(feature) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Unsupported, format!("{} does not support {what}", self.name())))
    }

    pub(crate) fn allocate_pd(&self) -> io::Result<Owned<Pd>> {
        // SAFETY: the context is open.
        unsafe {
            Owned::create(|| (self.verbs.ibv_alloc_pd)(self.raw()), self.verbs.ibv_dealloc_pd)
        }
    }

    /// Makes a CQ that announces nothing, and returns it with its entries.
    pub(crate) fn plain_cq(&self, entries: u32) -> io::Result<(Owned<Cq>, u32)> {
        let create = self.verbs.ibv_create_cq;
        // SAFETY: the context is open, and the caller drops the queue before it closes.
        unsafe {
            let call = || create(self.raw(), entries as _, ptr::null_mut(), ptr::null_mut(), 0);
            let cq = Owned::create(call, self.verbs.ibv_destroy_cq)?;
            let granted = (*cq.raw()).cqe as u32;
            Ok((cq, granted))
        }
    }

    /// What a queue takes, with the copies that stand in for inline data.
    pub(crate) fn queue_memory(&self, queue: QueueShape) -> QueueMemory {
        let page = rustix::param::page_size() as u64;
        let mut memory = self.driver.rings.memory(queue, page);
        if let QueueShape::QueuePair(qp) = queue
            && self.driver.ignores_inline
        {
            let copies = u64::from(qp.send.depth) * u64::from(qp.inline.min(MOST_COPIED_BYTES));
            memory.pinned += copies.next_multiple_of(page);
        }
        memory
    }

    /// A port's rate in Mb/s as sysfs has it, such as `800 Gb/sec (4X XDR)`.
    fn rate_in_sysfs(&self, port: u8) -> Option<u32> {
        let text = fs::read_to_string(self.sysfs.join(format!("ports/{port}/rate"))).ok()?;
        text.split_once(" Gb/sec")?.0.parse::<u32>().ok()?.checked_mul(1000)
    }

    pub(crate) fn require_port(&self, number: u8) -> Result<()> {
        let name = self.name();
        let ports = self.info.ports;
        if (1..=ports).contains(&number) {
            return Ok(());
        }
        let message = format!("{name} has no port {number}: it has {ports}, counted from 1");
        Err(Error::new(ErrorKind::NotFound, message))
    }

    pub(crate) fn port_attr(&self, number: u8) -> Result<PortAttr> {
        self.require_port(number)?;
        let mut attr = PortAttr::default();
        // SAFETY: the context is open, and `attr` has every field that this symbol fills.
        check(unsafe { (self.verbs.ibv_query_port)(self.raw(), number, &mut attr) })
            .map_err(|e| Error::os(format!("cannot query port {number} of {}", self.name()), e))?;
        Ok(attr)
    }

    pub(crate) fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        let len = u16::try_from(self.port_attr(port)?.gid_tbl_len).unwrap_or(u16::MAX);
        let indices = self.gids_in_use(port, len).unwrap_or_else(|| (0..len).collect());
        Ok(indices.into_iter().filter_map(|index| self.gid(port, index)).collect())
    }

    /// The indices that are in use in a port's table of `len` entries, if the library can list them.
    /// Asking for each entry takes a system call, and rxe has 1024.
    fn gids_in_use(&self, port: u8, len: u16) -> Option<Vec<u16>> {
        let query = self.verbs._ibv_query_gid_table?;
        // The answer covers all ports. The call fails if they have more than this.
        let most = usize::from(len) * usize::from(self.info.ports);
        let mut table = vec![GidTableEntry::default(); most];
        let size = size_of::<GidTableEntry>();
        // SAFETY: the context is open, and `table` has `most` writable entries of that size.
        let count = unsafe { query(self.raw(), table.as_mut_ptr(), most, 0, size) };
        let entries = table.get(..usize::try_from(count).ok()?)?.iter();
        let own = entries.filter(|entry| entry.port_num == u32::from(port));
        own.map(|entry| entry.gid_index.try_into().ok()).collect()
    }

    /// One entry of a port's table, unless it is empty.
    pub(crate) fn gid(&self, port: u8, index: u16) -> Option<GidEntry> {
        let mut raw = RawGid::default();
        // SAFETY: the context is open, and `raw` is writable.
        check(unsafe { (self.verbs.ibv_query_gid)(self.raw(), port, index.into(), &mut raw) })
            .ok()?;
        // An unused InfiniBand entry has the subnet's prefix and nothing else.
        if raw.bytes[8..] == [0; 8] && (raw.bytes[..8] == [0; 8] || !self.is_iwarp()) {
            return None;
        }
        // `ibv_query_gid` gives neither the type nor the interface, and old libraries have no call
        // that does.
        let attribute = |name: &str| {
            let path = self.sysfs.join(format!("ports/{port}/gid_attrs/{name}/{index}"));
            Some(fs::read_to_string(path).ok()?.trim().to_owned())
        };
        let kind = if self.is_iwarp() {
            GidKind::Iwarp
        } else if attribute("types").as_deref() == Some("RoCE v2") {
            GidKind::RoceV2
        } else if self.port_attr(port).ok()?.link_layer == IBV_LINK_LAYER_ETHERNET {
            GidKind::RoceV1
        } else {
            GidKind::InfiniBand
        };
        Some(GidEntry::new(index, Gid(raw.bytes), kind, attribute("ndevs")))
    }
}

/// Makes a queue whose mapping covers the first MiB of the device's offsets. siw's library takes
/// the offset 0x90000 for an error, and the kernel offers the lowest free one every time: once
/// queues reach exactly that far, no more could be made.
fn pad_mmap_offsets(context: &Context) -> io::Result<Owned<Cq>> {
    const ENTRIES_IN_A_MIB: u32 = 1 << 15;
    Ok(context.plain_cq(ENTRIES_IN_A_MIB)?.0)
}

/// The contract's view of a port's attributes.
pub(crate) fn describe_port(number: u8, attr: &PortAttr, transport: Transport) -> Port {
    // Widths and speeds are InfiniBand's codes, one bit each.
    let lanes = match attr.active_width {
        1 => Some(1),
        2 => Some(4),
        4 => Some(8),
        8 => Some(12),
        16 => Some(2),
        _ => None,
    };
    let megabits_per_lane = match attr.active_speed {
        1 => Some(2500),
        2 => Some(5000),
        4 | 8 => Some(10_000),
        16 => Some(14_000),
        32 => Some(25_000),
        64 => Some(50_000),
        FASTEST_SPEED => Some(100_000),
        _ => None,
    };
    let ethernet = attr.link_layer == IBV_LINK_LAYER_ETHERNET;
    let mut port = Port::default();
    port.number = number;
    port.state = match attr.state {
        IBV_PORT_INIT => PortState::Initializing,
        IBV_PORT_ARMED => PortState::Armed,
        IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
        _ => PortState::Down,
    };
    port.link = if ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
    port.mtu = Mtu::from_code(attr.active_mtu as u8).unwrap_or_default();
    port.lid = if ethernet { 0 } else { attr.lid };
    port.megabits_per_second = lanes.zip(megabits_per_lane).map(|(lanes, rate)| lanes * rate);
    port.needs_gid =
        transport != Transport::Iwarp && (ethernet || attr.flags & IBV_QPF_GRH_REQUIRED != 0);
    port
}

/// A device that rdma-core drives.
#[derive(Debug)]
pub(crate) struct Card(Arc<Context>);

impl Card {
    pub(crate) fn new(Opened { verbs, context: raw, identity }: Opened) -> Result<Self> {
        let name = sys::text(&identity.name);
        let failed = |cause| Error::os(format!("cannot query {name}"), cause);
        let mut padded = PaddedAttrEx::default();
        // SAFETY: the context is open, and `padded` holds all that any release fills.
        let (ops, vectors) = unsafe {
            let whole = (&raw mut padded).cast();
            let extended = query_device_ex(raw.raw())
                .map(|query| query(raw.raw(), ptr::null(), whole, size_of::<DeviceAttrEx>()));
            // A driver may lack the extended query. Then on-demand paging counts as absent.
            if extended != Some(0) {
                padded = PaddedAttrEx::default();
                check((verbs.ibv_query_device)(raw.raw(), &mut padded.known.orig_attr))
                    .map_err(failed)?;
            }
            // Several engines watch this descriptor, and all but the first to read it find it
            // empty.
            sys::nonblocking((*raw.raw()).async_fd).map_err(failed)?;
            ((*raw.raw()).ops, (*raw.raw()).num_comp_vectors)
        };

        let attr = padded.known;
        let mut info = DeviceInfo::default();
        info.name = name;
        info.transport = match identity.transport_type {
            IBV_TRANSPORT_IB => Transport::InfiniBand,
            IBV_TRANSPORT_IWARP => Transport::Iwarp,
            _ => Transport::Other,
        };
        info.guid = u64::from_be(attr.orig_attr.node_guid);
        info.vendor_id = attr.orig_attr.vendor_id;
        info.part_id = attr.orig_attr.vendor_part_id;
        info.firmware = sys::text(&attr.orig_attr.fw_ver);
        info.ports = attr.orig_attr.phys_port_cnt;

        let sysfs = PathBuf::from(sys::text(&identity.ibdev_path));
        let driver = Driver::of(&info, &sysfs);
        let mut context = Context {
            verbs,
            ops,
            caps: capabilities::stated(&attr, &driver, info.transport, vectors),
            driver,
            info,
            max_srqs: attr.orig_attr.max_srq.cast_unsigned(),
            mailboxes: Mailboxes::default(),
            inline_limits: Mutex::default(),
            sysfs,
            node: sys::text(&identity.dev_path).into(),
            is_usable: OnceLock::new(),
            offset_padding: None,
            raw,
        };
        if context.is_siw() {
            context.offset_padding = pad_mmap_offsets(&context).ok();
        }
        // This notes the device, so that its removal is a change.
        crate::present_devices();
        context.caps.features =
            driver.correct(capabilities::tried(&context), context.info.transport);
        context.driver.rings =
            driver.rings.given_trial_cq(|| Some(context.plain_cq(Rings::TRIAL_ENTRIES).ok()?.1));
        context.caps.max_message_bytes = (1..=context.info.ports)
            .filter_map(|port| Some(context.port_attr(port).ok()?.max_msg_sz))
            .filter(|&bytes| bytes != 0)
            .fold(MAX_MESSAGE_BYTES, u32::min);
        Ok(Self(Arc::new(context)))
    }
}

// SAFETY: domains and engines each hold the context, and keep their own traits' promises.
unsafe impl Device for Card {
    fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    fn capabilities(&self) -> &Capabilities {
        &self.0.caps
    }

    fn port(&self, number: u8) -> Result<Port> {
        let attr = self.0.port_attr(number)?;
        let mut port = describe_port(number, &attr, self.0.info.transport);
        if attr.active_speed == FASTEST_SPEED {
            port.megabits_per_second = port.megabits_per_second.max(self.0.rate_in_sysfs(number));
        }
        Ok(port)
    }

    fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.0.gids(port)
    }

    fn check_usable(&self) -> Result<()> {
        if *self.0.is_usable.get_or_init(|| capabilities::makes_reliable_qps(&self.0)) {
            return Ok(());
        }
        let message = format!("{} makes no reliable connected (RC) queue pairs", self.0.name());
        Err(Error::new(ErrorKind::Unsupported, message)
            .with_help("use another card, or the device `soft`"))
    }

    fn is_lost(&self) -> bool {
        self.0.check_lost()
    }

    fn queue_bytes(&self, queue: QueueShape) -> usize {
        self.0.queue_memory(queue).total()
    }

    fn create_domain(&self) -> Result<Arc<dyn Domain>> {
        Ok(Arc::new(CardDomain::new(&self.0)?))
    }

    fn create_engine(&self) -> Result<Box<dyn Engine>> {
        Ok(Box::new(CardEngine::new(&self.0)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_needs_a_gid_on_roce_and_where_it_demands_a_route_header() {
        let needs = |link_layer, flags, transport| {
            describe_port(1, &PortAttr { link_layer, flags, ..Default::default() }, transport)
                .needs_gid
        };
        assert!(needs(IBV_LINK_LAYER_ETHERNET, 0, Transport::InfiniBand));
        assert!(needs(1, IBV_QPF_GRH_REQUIRED, Transport::InfiniBand));
        assert!(!needs(1, 0, Transport::InfiniBand));
        assert!(!needs(IBV_LINK_LAYER_ETHERNET, 0, Transport::Iwarp));
    }

    #[test]
    fn the_rate_is_lanes_times_speed() {
        let rate = |active_width, active_speed| {
            let attr = PortAttr { active_width, active_speed, ..Default::default() };
            describe_port(1, &attr, Transport::InfiniBand).megabits_per_second
        };
        assert_eq!([rate(2, 32), rate(16, 128), rate(0, 0)], [Some(100_000), Some(200_000), None]);
    }
}
