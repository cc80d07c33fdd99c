//! The device under test, and the port and addresses that the cases use on it.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::{Arc, OnceLock},
    time::Duration,
};

use pinwise_base::{ByteSize, system::locked_memory_limit};
use pinwise_verbs::{Device, Error, ErrorKind, Features, LinkLayer, PortState, Result, Transport};

/// What the short list pins at most, queues included.
const LOCKED_BYTES: usize = 4 << 20;

static SUBJECT: OnceLock<Subject> = OnceLock::new();

/// What the cases run on.
#[derive(Debug)]
pub struct Subject {
    /// The device.
    pub device: Arc<dyn Device>,
    /// One of its active ports.
    pub port: u8,
    /// A local IPv4 address of that port. With no address of either family, QPs connect directly.
    pub ipv4: Option<IpAddr>,
    /// A local IPv6 address of that port.
    pub ipv6: Option<IpAddr>,
    /// The longest wait for anything.
    pub patience: Duration,
    /// The largest message of the cases that try every size. They register twice that.
    pub largest_message: usize,
}

/// Opens `soft`, `shm` or a card. No other device ever stands in for the one that is named.
pub fn open(name: &str) -> Result<Arc<dyn Device>> {
    match name {
        "soft" => pinwise_iwarp::open(),
        "shm" => pinwise_iwarp::open_shm(None),
        card => pinwise_ibverbs::open(card),
    }
}

impl Subject {
    /// A subject for the [short](crate::short) list, on the device's first active port.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] if the device makes no reliable connections or may pin too little, and
    /// [`ErrorKind::Unreachable`] if it cannot connect to itself as it is set up.
    pub fn find(device: Arc<dyn Device>, patience: Duration) -> Result<Self> {
        device.check_usable()?;
        let ports = (1..=device.info().ports).map(|number| device.port(number));
        let ports = ports.collect::<Result<Vec<_>>>()?;
        let Some(port) = ports.iter().find(|port| port.state == PortState::Active) else {
            return Err(Error::new(ErrorKind::Unreachable, "it has no active port"));
        };
        let features = device.capabilities().features;
        if features.contains(Features::PINS_MEMORY)
            && let Some(limit) = locked_memory_limit().filter(|&limit| limit < LOCKED_BYTES)
        {
            let [needed, limit] = [LOCKED_BYTES, limit].map(ByteSize::from);
            let text =
                format!("the cases need {needed} of locked memory, and the limit is {limit}");
            return Err(Error::new(ErrorKind::Unsupported, text).with_help("raise `ulimit -l`"));
        }
        let addresses = match port.link {
            // The connection manager would ask the subnet manager for a path, on another host.
            LinkLayer::InfiniBand => Vec::new(),
            _ => own_addresses(&*device, port.number)?,
        };
        if addresses.is_empty() && !features.contains(Features::DIRECT_CONNECT) {
            let text = "it connects only through librdmacm, which finds no IP address on it";
            return Err(Error::new(ErrorKind::Unreachable, text));
        }
        Ok(Self {
            port: port.number,
            ipv4: addresses.iter().copied().find(IpAddr::is_ipv4),
            ipv6: addresses.iter().copied().find(IpAddr::is_ipv6),
            device,
            patience,
            largest_message: (1 << 20) + 5,
        })
    }

    /// The address that connections use, unless a case is about one family.
    pub fn address(&self) -> Option<IpAddr> {
        self.ipv4.or(self.ipv6)
    }

    /// Makes it the subject of every case in this process.
    ///
    /// # Panics
    ///
    /// If there is one already.
    pub fn install(self) -> &'static Self {
        SUBJECT.set(self).expect("a process has one subject");
        installed()
    }
}

pub(crate) fn installed() -> &'static Subject {
    SUBJECT.get().expect("no subject is installed")
}

/// The local addresses at which the connection manager reaches this port, and no other card.
fn own_addresses(device: &dyn Device, port: u8) -> Result<Vec<IpAddr>> {
    let is_soft = device.capabilities().features.contains(Features::HOST_PROGRESS);
    let mut addresses: Vec<_> = if !is_soft && device.info().transport == Transport::InfiniBand {
        device.gids(port)?.iter().map(|entry| entry.gid.ip()).collect()
    } else {
        // An iWARP card's GID is its hardware address, so every interface is a candidate.
        let interfaces = if_addrs::get_if_addrs()
            .map_err(|cause| Error::os("cannot list the network interfaces", cause))?;
        interfaces.iter().map(if_addrs::Interface::ip).collect()
    };
    addresses.retain(|&ip| match ip {
        _ if is_soft => ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST,
        IpAddr::V6(v6) if v6.is_unicast_link_local() => false,
        _ => pinwise_ibverbs::card_of((ip, 0).into()).as_ref() == Some(&device.info().name),
    });
    Ok(addresses)
}
