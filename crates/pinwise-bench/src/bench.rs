//! A test on a device: the checks made before a peer is sought, and what follows from the settings
//! and the device together.
//!
//! It queries the device and sysfs, and may raise the limit on descriptors. It opens no connection.

use std::{
    fs,
    net::{IpAddr, Ipv6Addr},
};

use pinwise::{
    ByteSize, Cards, Device, Domain, Error, ErrorKind, Features, GidEntry, GidKind, LinkLayer, Mtu,
    Port, PortState, Result, ServiceType, Transport, gpu::Gpu,
};
use pinwise_base::system::loopback;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{
    GpuChoice, Kind, Length, Monitor, Settings, Test, Verb, payload,
    server::Confinement,
    usage::{self, Meter},
};

/// perftest's port, for TCP and for the connection manager.
pub const DEFAULT_PORT: u16 = 18515;

/// Descriptors besides the queue pairs' own: the standard streams, listeners and pollers.
const SPARE_DESCRIPTORS: usize = 32;

/// A test that a device is able to run.
#[derive(Clone, Debug)]
pub struct Bench {
    pub(crate) device: Device,
    /// The PD of the queue pairs under test.
    pub(crate) domain: Domain,
    /// Only a server that stays up has one.
    pub(crate) confinement: Option<Confinement>,
    /// The cards among which the route to the peer chooses. `device` is one of them.
    pub(crate) cards: Cards,
    pub(crate) settings: Settings,
    /// The port of `-i`, or the two of `-O`.
    ports: Vec<TestPort>,
    pub(crate) monitor: Monitor,
    pub(crate) gpu: Option<Gpu>,
    pub(crate) payload: Option<Vec<u8>>,
    pub(crate) cycles_per_second: Option<f64>,
}

/// A port under test.
#[derive(Clone, Debug)]
pub(crate) struct TestPort {
    pub port: Port,
    /// The entry that `-x` names.
    pub gid: Option<GidEntry>,
}

/// Raises this process's limit on descriptors as far as is allowed, and returns it.
pub fn raise_descriptor_limit() -> usize {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let raised = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let limit = if raised.is_ok() { maximum } else { current };
    limit.map_or(usize::MAX, |limit| limit as usize)
}

fn allow_descriptors(queue_pairs: u32) -> Result<()> {
    let limit = raise_descriptor_limit();
    let needed = queue_pairs as usize + SPARE_DESCRIPTORS;
    if limit >= needed {
        return Ok(());
    }
    let message = format!(
        "{queue_pairs} queue pairs need {needed} file descriptors, and this process may open {limit}"
    );
    Err(Error::new(ErrorKind::SystemLimit, message).with_help(format!(
        "raise the hard limit with `ulimit -n {needed}` as root, or LimitNOFILE= in a systemd unit"
    )))
}

fn find_gid(device: &Device, port: u8, index: u16) -> Result<GidEntry> {
    device.gids(port)?.into_iter().find(|entry| entry.index == index).ok_or_else(|| {
        let name = device.name();
        Error::new(ErrorKind::NotFound, format!("{name} port {port} has no GID {index}"))
            .with_help("`pinwise devices` lists them")
    })
}

fn refuse(kind: ErrorKind, why: String, help: &str) -> Result<()> {
    Err(Error::new(kind, why).with_help(help))
}

fn is_routable(ip: IpAddr) -> bool {
    !matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local())
}

impl Bench {
    /// Checks `settings` against the device. Where each queue pair takes a file descriptor, it
    /// raises the process's limit on those.
    pub fn new(device: Device, settings: Settings) -> Result<Self> {
        let payload = settings.payload_file.as_deref().map(payload::read).transpose()?;
        let bench = Self {
            payload,
            gpu: settings.gpu.as_ref().map(GpuChoice::open).transpose()?,
            cycles_per_second: settings.cycles.then(usage::cycles_per_second).transpose()?,
            ports: Vec::new(),
            cards: Cards::from(&device),
            domain: device.domain().clone(),
            confinement: None,
            device: device.clone(),
            settings,
            monitor: Monitor::default(),
        };
        bench.moved_to(device)
    }

    /// As [`new`](Self::new), on the best of `cards`.
    ///
    /// Through the connection manager the card follows the peer instead: a client takes that of its
    /// route, and a server listens on all. A GID's index means one card, so `-x` keeps to the best.
    pub fn on_cards(cards: &Cards, settings: Settings) -> Result<Self> {
        if !settings.managed_control || settings.gid_index.is_some() {
            return Self::new(cards.best()?, settings);
        }
        let candidates = match settings.source {
            Some(ip) => vec![cards.with_address((ip, 0).into())?],
            None => cards.usable()?,
        };
        // The test is refused now only if no card could run it.
        let mut trials = candidates.into_iter().map(|device| Self::new(device, settings.clone()));
        let first = trials.next().expect("a set has a usable card");
        let bench = first.or_else(|error| trials.find_map(Result::ok).ok_or(error))?;
        Ok(Self { cards: cards.clone(), ..bench })
    }

    /// The same test on `device`, which is checked unless it is the present one.
    pub(crate) fn on(&self, device: &Device) -> Result<Self> {
        if *device == self.device {
            Ok(self.clone())
        } else {
            self.clone().moved_to(device.clone())
        }
    }

    /// The same test with other settings, which are checked.
    pub(crate) fn with_settings(&self, settings: Settings) -> Result<Self> {
        let bench = Self { settings, ..self.clone() }.moved_to(self.device.clone())?;
        Ok(Self { domain: self.domain.clone(), ..bench })
    }

    fn moved_to(mut self, device: Device) -> Result<Self> {
        let mut ports = vec![device.port(self.settings.device_port)?];
        if self.settings.dual_port {
            let help = "leave out -O, and run a test on each device";
            ports.push(device.port(2).map_err(|error| error.with_help(help))?);
        }
        if self.settings.options.like_perftest {
            for port in &ports {
                self.settings.overlook_on(&device, port);
            }
        }
        let with_gid = |port: Port| {
            // On Ethernet every packet has a route header, and so a GID.
            let routed =
                self.settings.link == Some(LinkLayer::Ethernet) && port.link != LinkLayer::Ethernet;
            let index = self.settings.gid_index.or(routed.then_some(0));
            let gid = index.map(|index| find_gid(&device, port.number, index)).transpose()?;
            Ok(TestPort { port, gid })
        };
        let ports = ports.into_iter().map(with_gid).collect::<Result<_>>()?;
        let bench = Self { ports, domain: device.domain().clone(), device, ..self };
        let test = bench.settings.test;
        let name = bench.device.name();
        bench
            .check()
            .map_err(|error| error.context(format_args!("cannot run {test} on {name}")))?;
        Ok(bench)
    }

    /// The handle by which other threads watch and stop this test.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// The first port, or the only one.
    pub(crate) fn port(&self) -> &Port {
        &self.ports[0].port
    }

    /// The port of the queue pair with this index among all.
    pub(crate) fn port_of(&self, index: usize) -> &TestPort {
        &self.ports[usize::from(self.settings.is_on_second_port(index))]
    }

    fn check_port(&self, TestPort { port, gid }: &TestPort) -> Result<()> {
        if port.state != PortState::Active {
            let why = format!("port {} is {}", port.number, port.state);
            return refuse(ErrorKind::Unreachable, why, "check the link, or choose with -d and -i");
        }
        if self.settings.link == Some(LinkLayer::InfiniBand)
            && port.link == LinkLayer::Ethernet
            && gid.is_none()
        {
            let why =
                "--force-link IB leaves out the GID, which its Ethernet port needs".to_owned();
            return refuse(ErrorKind::InvalidInput, why, "name one with -x");
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let settings = &self.settings;
        let limits = self.device.capabilities();
        self.ports.iter().try_for_each(|port| self.check_port(port))?;
        let has_immediate_writes = settings.test.verb == Verb::Write
            && self.device.capabilities().features.has_immediate_writes();
        for (wanted, feature, what, help) in [
            (
                settings.test.verb == Verb::Atomic,
                Features::ATOMICS,
                "atomics",
                "choose another test",
            ),
            (
                settings.immediate && !has_immediate_writes,
                Features::IMMEDIATE,
                "immediate data",
                "leave out --write_with_imm or --send_with_imm",
            ),
            (
                settings.service == ServiceType::Datagram,
                Features::UNRELIABLE_DATAGRAM,
                "UD",
                "leave out -c",
            ),
            (settings.service_name() == "UC", Features::UNRELIABLE_CONNECTED, "UC", "leave out -c"),
            (
                settings.shared_receives,
                Features::SHARED_RECEIVES,
                "shared receive queues",
                "leave out --use-srq",
            ),
            (settings.on_demand, Features::ON_DEMAND_PAGING, "on-demand paging", "leave out --odp"),
            (settings.crc, Features::OPTIONAL_CRC, "choice of CRC", "leave out --crc"),
            (
                !settings.connection_manager,
                Features::DIRECT_CONNECT,
                "connections without the connection manager",
                "give both ends -R",
            ),
        ] {
            if wanted && !self.device.supports(feature) {
                return refuse(ErrorKind::Unsupported, format!("it offers no {what}"), help);
            }
        }
        if settings.old_post_send && self.device.supports(Features::HOST_PROGRESS) {
            let why = "it is not driven by `ibv_post_send`".to_owned();
            return refuse(ErrorKind::Unsupported, why, "leave out --use_old_post_send");
        }
        if settings.mtu.is_some()
            && self.is_iwarp()
            && !self.device.supports(Features::HOST_PROGRESS)
        {
            let why = "on iWARP it is TCP that sizes the packets".to_owned();
            return refuse(
                ErrorKind::Unsupported,
                why,
                "leave out -m, and set the interface's MTU",
            );
        }
        if settings.vector >= limits.completion_vectors {
            let asked = settings.vector;
            let count = limits.completion_vectors;
            let why = format!("it has no completion vector {asked}, but {count} from 0");
            return refuse(ErrorKind::DeviceLimit, why, "lower -X");
        }
        settings.clone().fit_datagrams(self.mtu())?;
        // A counter of -W that cannot be read must fail now, and not after the run.
        Meter::start(&self.device, settings)?;
        if settings.queue_pairs > limits.max_queue_pairs {
            let asked = settings.queue_pairs;
            let most = limits.max_queue_pairs;
            let why = format!("{asked} queue pairs are more than its {most}");
            return refuse(ErrorKind::DeviceLimit, why, "lower -q");
        }
        if settings.largest() > limits.max_message_bytes {
            let asked = settings.largest();
            let most = ByteSize(limits.max_message_bytes.into());
            let why = format!("a message of {asked} bytes is more than its {most}");
            return refuse(ErrorKind::DeviceLimit, why, "lower -s");
        }
        if self.mtu() > self.ports_mtu() {
            let asked = self.mtu().bytes();
            let most = self.ports_mtu().bytes();
            let why = format!("an MTU of {asked} is more than the port's {most}");
            return refuse(ErrorKind::DeviceLimit, why, "lower -m, or raise the interface's MTU");
        }
        let list = settings.post_list;
        let receives = settings.rx_depth;
        let all_posted = matches!(settings.length, Length::Count { iterations } if iterations <= receives.into());
        // The receiver holds back up to `step - 1` credits, and the sender posts only whole lists.
        if self.credit_step().is_some_and(|step| list + step > receives + 1) && !all_posted {
            let why =
                format!("a list of {list} sends would never get credit from {receives} receives");
            return refuse(ErrorKind::InvalidInput, why, "keep -l under two thirds of -r");
        }
        // A device in software has a socket for each queue pair.
        if self.device.supports(Features::HOST_PROGRESS) {
            allow_descriptors(settings.queue_pairs)
        } else {
            Ok(())
        }
    }

    /// The largest MTU that every port has.
    fn ports_mtu(&self) -> Mtu {
        self.ports.iter().map(|it| it.port.mtu).min().expect("a test has a port")
    }

    /// The MTU that this end offers.
    pub(crate) fn mtu(&self) -> Mtu {
        self.settings.mtu.unwrap_or(self.ports_mtu())
    }

    /// Whether a send or write completes when TCP has it, which may be long before the peer does.
    pub(crate) fn is_iwarp(&self) -> bool {
        self.device.info().transport == Transport::Iwarp
    }

    /// Whether this test's requests complete when TCP has their bytes.
    pub(crate) fn completes_early(&self) -> bool {
        self.is_iwarp() && !self.settings.test.verb.fetches() && !self.settings.reads_back()
    }

    /// Whether an end posts messages. It `leads` if it plays the client's part.
    pub(crate) fn sends(&self, leads: bool) -> bool {
        leads || self.settings.bidirectional || self.settings.test.is_ping_pong()
    }

    /// Whether an end posts receives.
    pub(crate) fn receives(&self, leads: bool) -> bool {
        self.settings.is_two_sided() && self.sends(!leads)
    }

    /// Whether an end posts nothing: it is only the target of one-sided requests.
    pub(crate) fn is_passive(&self, leads: bool) -> bool {
        !self.sends(leads) && !self.receives(leads)
    }

    /// The receives that are kept posted for each queue pair. Queue pairs divide an SRQ of `-r`
    /// entries among themselves. With credits they cannot, as each sender counts on all of `-r`.
    pub(crate) fn receives_each(&self) -> u32 {
        if self.settings.shared_receives && self.credit_step().is_none() {
            self.settings.rx_depth / self.settings.queue_pairs
        } else {
            self.settings.rx_depth
        }
    }

    /// Reads and atomics that each end offers to serve at once.
    pub(crate) fn read_depth(&self) -> u8 {
        let limits = self.device.capabilities();
        let most = limits.max_responder_depth.min(limits.max_initiator_depth);
        self.settings.reads.map_or(most, |asked| asked.min(most.into()) as u8)
    }

    /// The local address for the connection manager, if one was asked for.
    pub(crate) fn source(&self) -> Option<IpAddr> {
        self.settings.source.or(self.gid_address().filter(|_| self.settings.connection_manager))
    }

    /// On iWARP, where a send must find a receive, the receiver of `send-bw` writes its count of
    /// messages to the sender at steps of about this many.
    pub(crate) fn credit_step(&self) -> Option<u32> {
        let send_bw = self.settings.test == Test { verb: Verb::Send, kind: Kind::Bandwidth };
        (send_bw && self.is_iwarp()).then_some((self.settings.rx_depth / 3).max(1))
    }

    /// The IP address that `-x` stands for.
    pub(crate) fn gid_address(&self) -> Option<IpAddr> {
        let entry = self.ports[0].gid.as_ref().filter(|entry| entry.kind != GidKind::InfiniBand);
        entry.map(|entry| entry.gid.ip()).filter(|&ip| is_routable(ip))
    }

    /// An address by which this machine reaches itself through the device.
    pub fn own_address(&self) -> Result<IpAddr> {
        if let Some(ip) = self.settings.source {
            return Ok(ip);
        }
        let name = self.device.name();
        let ipv6 = self.settings.ipv6_control;
        let loopback = if ipv6 { Ipv6Addr::LOCALHOST.into() } else { loopback() };
        if self.device.supports(Features::HOST_PROGRESS) {
            return Ok(self.gid_address().filter(|ip| ip.is_ipv6() || !ipv6).unwrap_or(loopback));
        }
        // GIDs on InfiniBand name no interface, but IPoIB's hang under the same card.
        let cards = fs::read_dir(format!("/sys/class/infiniband/{name}/device/net"));
        let cards = cards.into_iter().flatten().flatten().flat_map(|e| e.file_name().into_string());
        let named =
            self.device.gids(self.port().number)?.into_iter().filter_map(|gid| gid.interface);
        let names: Vec<String> = named.chain(cards).collect();
        let interfaces = if_addrs::get_if_addrs()
            .map_err(|cause| Error::os("cannot list the network interfaces", cause))?;
        // The address of -x comes first, then IPv4 before IPv6, then the order of `names`.
        let best = (interfaces.iter().filter(|interface| is_routable(interface.ip())))
            .filter_map(|interface| {
                let ip = interface.ip();
                let rank = names.iter().position(|n| *n == interface.name)?;
                (ip.is_ipv6() || !ipv6).then_some((
                    Some(ip) != self.gid_address(),
                    ip.is_ipv6(),
                    rank,
                    ip,
                ))
            })
            .min();
        match best {
            Some((.., ip)) => Ok(ip),
            None if !self.settings.managed_control => Ok(loopback),
            None => Err(Error::new(ErrorKind::NotFound, format!("{name} has no IP address"))
                .with_help("give its interface one, or leave out -R")),
        }
    }
}
