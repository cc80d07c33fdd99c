//! The ports that an agent tests, the memory for each, and how it describes its host.

use std::{
    collections::BTreeSet,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    thread,
};

use pinwise::{
    Access, Arena, Cards, Device, Domain, Error, ErrorKind, Exposed, Features, LinkLayer,
    PortState, RegionOptions, Result, Transport,
    gpu::{Gpu, Vendor},
};
use pinwise_ops::doctor::{ErrorCounters, card_on_pci};
use rustix::thread::sched_getaffinity;

use super::measure::BUFFER_BYTES;
use crate::{
    rules::{Card, Host},
    wire::{Description, Gpus, MAX_CARDS, Plan, explain},
};

/// A port that can be tested.
pub(super) struct Port {
    pub device: Device,
    pub number: u8,
    pub link: LinkLayer,
    pub counters: ErrorCounters,
    gpu: Option<Gpu>,
}

impl Port {
    /// A buffer of zeros that a peer may write and read.
    pub(super) fn buffer(&self, domain: &Domain) -> Result<Exposed> {
        let access = Access::READ | Access::WRITE;
        // As perftest does. Some processors do not reach the line's rate without it.
        let options = RegionOptions::new().relaxed_ordering(true);
        if let Some(gpu) = self.gpu {
            return Exposed::from_gpu(&gpu.allocate(BUFFER_BYTES)?, domain, access, options);
        }
        let anywhere = Arena::builder(BUFFER_BYTES).owner(domain.owner());
        let near = self.device.numa_node().map(|node| anywhere.clone().numa_node(node).build());
        // Containers often forbid choosing a node.
        let arena = near.and_then(Result::ok).map_or_else(|| anywhere.build(), Ok)?;
        Ok(arena.take_zeroed(BUFFER_BYTES)?.expose_with(domain, access, options)?)
    }
}

/// A want of memory or descriptors is the host's fault, and none of a port or a link.
pub(super) fn is_shortage(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::OverBudget | ErrorKind::SystemLimit)
}

/// Opens the cards of `plan`, among those that are `offered` or else the machine's. The ports are in
/// the order of the description's cards, with `None` for those that are down.
pub(super) fn open(
    plan: &Plan,
    offered: Option<&Cards>,
) -> Result<(Description, Vec<Option<Port>>)> {
    let (mut devices, is_fallback) = devices(plan, offered)?;
    // Else a job that lacks its devices on every host would pass, over TCP.
    if is_fallback && let Some(card) = card_on_pci() {
        let message = format!("it has a card at PCI {card}, but no RDMA device");
        let help = "run `pinwise doctor` there; to test TCP, give --device soft";
        return Err(Error::new(ErrorKind::NotFound, message).with_help(help));
    }
    // `mlx5_2` goes before `mlx5_10`.
    devices.sort_by_key(|(name, _)| (name.len(), name.clone()));
    devices.dedup_by(|a, b| a.0 == b.0);
    let gpus = plan.gpus.map(open_gpus).transpose()?.unwrap_or_default();

    let mut cards = Vec::new();
    let mut ports = Vec::new();
    for (index, (name, device)) in devices.iter().enumerate() {
        let count = device.as_ref().map_or(1, |device| device.info().ports.max(1));
        for number in chosen_ports(plan, name, count) {
            let label = if number == 1 { name.clone() } else { format!("{name}:{number}") };
            let mut card = Card { device: label, ..Card::default() };
            let gpu = nearest(&gpus, name, index);
            let port =
                device.clone().and_then(|device| examine(device, number, gpu, plan, &mut card));
            if let Err(error) = &port
                && is_shortage(error)
            {
                return Err(error.clone().context(&card.device));
            }
            card.down = port.as_ref().err().map(explain);
            cards.push(card);
            ports.push(port.ok());
        }
    }
    if cards.len() > MAX_CARDS {
        let message = format!("it has {} ports, and at most {MAX_CARDS} are tested", cards.len());
        return Err(Error::invalid_input(message).with_help("choose with --device"));
    }
    Ok((describe(cards, is_fallback), ports))
}

/// The device and the port of `NAME` or `NAME:PORT`.
fn split(choice: &str) -> (&str, Option<u8>) {
    let numbered =
        choice.rsplit_once(':').and_then(|(name, port)| Some((name, port.parse().ok()?)));
    numbered.map_or((choice, None), |(name, port)| (name, Some(port)))
}

/// The ports to test of a device that has `count`. One that is named and missing is a finding.
fn chosen_ports(plan: &Plan, name: &str, count: u8) -> BTreeSet<u8> {
    if plan.devices.is_empty() {
        return (1..=count).collect();
    }
    let choices = plan.devices.iter().map(|choice| split(choice)).filter(|choice| choice.0 == name);
    choices.flat_map(|(_, port)| port.map_or(1..=count, |port| port..=port)).collect()
}

type Named = (String, Result<Device>);

/// A card that does not open is listed with its error, as that is a finding. The flag says that
/// `soft` stands there because the machine has no RDMA device.
fn devices(plan: &Plan, offered: Option<&Cards>) -> Result<(Vec<Named>, bool)> {
    let mut names: Vec<_> = plan.devices.iter().map(|choice| split(choice).0.to_owned()).collect();
    let Some(offered) = offered else {
        if names.is_empty() {
            names = Device::list()?;
            names.retain(|name| name != Device::SOFT);
        }
        let is_fallback = names.is_empty();
        if is_fallback {
            names.push(Device::SOFT.to_owned());
        }
        let opened = names.into_iter().map(|name| (name.clone(), Device::open(&name)));
        return Ok((opened.collect(), is_fallback));
    };
    let usable = offered.usable()?;
    let usable_names: Vec<_> = usable.iter().map(|device| device.name().to_owned()).collect();
    let missing = Error::new(ErrorKind::NotFound, "the server offers no such device")
        .with_help(format!("it has: {}", usable_names.join(", ")));
    if names.is_empty() {
        names = usable_names;
    }
    let find = |name: &str| {
        let found = usable.iter().find(|device| device.name() == name).cloned();
        found.ok_or_else(|| missing.clone())
    };
    let found = names.into_iter().map(|name| (name.clone(), find(&name)));
    Ok((found.collect(), offered.is_fallback() && plan.devices.is_empty()))
}

/// Fills in `card`, and tries what a test will need of the port.
fn examine(
    device: Device,
    number: u8,
    gpu: Option<Gpu>,
    plan: &Plan,
    card: &mut Card,
) -> Result<Port> {
    let state = device.port(number)?;
    let is_software = device.supports(Features::HOST_PROGRESS);
    card.kind = match device.info().transport {
        _ if is_software => device.name(),
        Transport::Iwarp => "iWARP",
        _ if state.link == LinkLayer::InfiniBand => "InfiniBand",
        _ => "RoCE",
    }
    .to_owned();
    // Only a card on a bus pins its queues. The rate that rxe or siw states means nothing.
    let rate = state.megabits_per_second.filter(|_| device.pins_queues());
    card.bits_per_second = rate.map(|megabits| u64::from(megabits) * 1_000_000);

    device.check_usable()?;
    if state.state != PortState::Active {
        return Err(Error::new(ErrorKind::Unreachable, format!("the port is {}", state.state)));
    }
    if let Some(index) = plan.gid_index
        && device.gids(number)?.iter().all(|entry| entry.index != index)
    {
        return Err(Error::new(ErrorKind::NotFound, format!("the port has no GID {index}")));
    }
    let counters = ErrorCounters::of(device.name(), number);
    let port = Port { device, number, link: state.link, counters, gpu };
    port.buffer(port.device.domain())?;
    Ok(port)
}

fn open_gpus(choice: Gpus) -> Result<Vec<Gpu>> {
    let vendor = if choice.rocm { Vendor::Rocm } else { Vendor::Cuda };
    // Opening the first one names the cause where there is none.
    let first = Gpu::open(vendor, choice.ordinal.unwrap_or(0))?;
    if choice.ordinal.is_some() { Ok(vec![first]) } else { Gpu::all(vendor) }
}

/// The GPU that is nearest to the card with this index. Cards take turns among equally near ones.
fn nearest(gpus: &[Gpu], card: &str, index: usize) -> Option<Gpu> {
    let distance = |gpu: &Gpu| {
        let found = gpu.nearest_cards().into_iter().find(|nearby| nearby.name == card);
        found.map(|nearby| (nearby.distance, nearby.hops))
    };
    let least = gpus.iter().filter_map(distance).min();
    let nearest: Vec<_> = gpus.iter().filter(|gpu| distance(gpu) == least).collect();
    nearest.into_iter().cycle().nth(index).copied()
}

fn describe(cards: Vec<Card>, is_fallback: bool) -> Description {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or(name.clone());
    let machine = digest((&kernel, fs::read_link("/proc/self/ns/net").ok()));
    Description {
        host: Host { name, machine, cards },
        is_fallback,
        core_set: digest((&kernel, sched_getaffinity(None).ok())),
        cores: thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
    }
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    // Readers of JSON keep only 53 bits of a number.
    hasher.finish() >> 11
}
