//! Sets of cards: which are usable, in what order, and which one leads to a peer.
//!
//! A set opens each card when it is first needed, and again once it has been lost. Nothing here
//! waits for the network.

use std::{
    cmp::Reverse,
    collections::HashMap,
    fmt,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use pinwise_base::{sync::lock, system::routed_address};

use crate::{Device, Error, ErrorKind, Owner, PortState, Result};

/// How long the connection manager's word on an address is kept. A bond's failover changes it.
const ANSWER_LIFE: Duration = Duration::from_secs(1);

const STANDS_ALONE: &str =
    "`soft` or `shm` cannot be used together with a card, or with each other";

/// The cards that a program may use. Clones share the open devices, and may cross threads.
///
/// ```
/// use pinwise::{Budget, Cards, Worker};
///
/// let cards = Cards::all(&Budget::new(64 << 20).owner("client"));
/// let device = cards.route("127.0.0.1:20049".parse()?, None)?;
/// let worker = Worker::new(&device)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Cards {
    set: Arc<Set>,
    owner: Owner,
    is_fallback: bool,
}

enum Set {
    /// Devices that the caller opened. There is at least one.
    Given(Vec<Device>),
    /// Cards of rdma-core by these names, or all if there is none.
    Host { names: Vec<String>, state: Mutex<HostState> },
    /// Not even `soft` could be opened.
    Failed(Error),
}

#[derive(Default)]
struct HostState {
    open: Vec<Device>,
    /// By local address, the name of the card to use and when that was found.
    answers: HashMap<Option<SocketAddr>, (String, Instant)>,
}

impl Cards {
    /// Every usable card of this machine, also those that appear later, charged to `owner`.
    ///
    /// It is `soft` only on a machine with no RDMA device at all, so that a broken card is noticed
    /// and not papered over in software.
    pub fn all(owner: &Owner) -> Self {
        let set = match pinwise_ibverbs::list() {
            Ok(names) if names.is_empty() => {
                Device::open(Device::SOFT).map_or_else(Set::Failed, |soft| Set::Given(vec![soft]))
            }
            _ => Set::Host { names: Vec::new(), state: Mutex::default() },
        };
        let is_fallback = matches!(set, Set::Given(_));
        Self { set: Arc::new(set), owner: owner.clone(), is_fallback }
    }

    /// The cards of these names, which must exist now, or [all](Self::all) if there is no name.
    /// `soft` and `shm` have every address of the host, so each stands alone.
    pub fn named(names: impl IntoIterator<Item = impl AsRef<str>>, owner: &Owner) -> Result<Self> {
        let mut open: Vec<Device> = Vec::new();
        for name in names {
            if open.iter().all(|device| device.name() != name.as_ref()) {
                open.push(Device::open(name.as_ref())?);
            }
        }
        if open.is_empty() {
            return Ok(Self::all(owner));
        }
        let set = if open.iter().all(Device::is_card) {
            let names = open.iter().map(|device| device.name().to_owned()).collect();
            Set::Host { names, state: Mutex::new(HostState { open, ..HostState::default() }) }
        } else if open.len() == 1 {
            Set::Given(open)
        } else {
            return Err(Error::invalid_input(STANDS_ALONE));
        };
        Ok(Self { set: Arc::new(set), owner: owner.clone(), is_fallback: false })
    }

    /// Exactly these open devices, in this order, charged to the first one's owner. One that is lost
    /// is not opened again.
    pub fn of(devices: impl IntoIterator<Item = Device>) -> Result<Self> {
        let devices: Vec<_> = devices.into_iter().collect();
        let Some(first) = devices.first() else {
            return Err(Error::invalid_input("a set of cards needs a device"));
        };
        if devices.iter().any(|device| device.is_card() != first.is_card()) {
            return Err(Error::invalid_input(STANDS_ALONE));
        }
        Ok(Self {
            owner: first.domain().owner().clone(),
            set: Arc::new(Set::Given(devices)),
            is_fallback: false,
        })
    }

    /// The same cards and open devices, with whatever is made from them charged to `owner`.
    #[must_use]
    pub fn charged_to(&self, owner: &Owner) -> Self {
        Self { owner: owner.clone(), ..self.clone() }
    }

    /// Whether it is `soft` because the machine has no RDMA device, and not because that was named.
    pub fn is_fallback(&self) -> bool {
        self.is_fallback
    }

    /// Whether it is [every card](Self::all), and no choice of the caller's.
    pub fn is_all(&self) -> bool {
        self.is_fallback || matches!(&*self.set, Set::Host { names, .. } if names.is_empty())
    }

    /// Who is charged for what is made from its devices.
    pub fn owner(&self) -> &Owner {
        &self.owner
    }

    /// The cards that make reliable connections now, of which there is at least one.
    ///
    /// Those with an active port come first. Then hardware goes before rxe and siw, a faster card
    /// before a slower one, and the rest is by name. If there is none, the error says why not.
    pub fn usable(&self) -> Result<Vec<Device>> {
        let devices = match &*self.set {
            Set::Given(devices) => devices.iter().filter(|it| !it.is_lost()).cloned().collect(),
            Set::Host { names, state } => lock(state).usable(names)?,
            Set::Failed(error) => return Err(error.clone()),
        };
        if devices.is_empty() {
            return Err(all_removed());
        }
        Ok(devices.iter().map(|device| device.charged_to(&self.owner)).collect())
    }

    /// The first of the [usable](Self::usable) cards.
    pub fn best(&self) -> Result<Device> {
        Ok(self.usable()?.swap_remove(0))
    }

    /// The card by which a connection to `peer` leaves, from `source` if that is given.
    ///
    /// As in `rdma_resolve_addr`, the routing table gives the source address and the connection
    /// manager gives that address's card. But nothing is sent or waited for, and the second answer is
    /// kept for a second. Where the route leads through none of the cards, this is the
    /// [best](Self::best) one, on which connecting says what is wrong.
    #[doc(alias = "rdma_resolve_addr")]
    pub fn route(&self, peer: SocketAddr, source: Option<IpAddr>) -> Result<Device> {
        self.find(|| match source {
            // A link-local source is on the peer's interface.
            Some(source) => {
                let mut address = peer;
                address.set_ip(source);
                Some(address)
            }
            None => routed_address(peer),
        })
    }

    /// The card that has a local address, or else the [best](Self::best) one.
    pub fn with_address(&self, local: SocketAddr) -> Result<Device> {
        self.find(|| Some(local))
    }

    /// Whether one of its cards has a local address. `soft` has them all.
    pub fn has_address(&self, local: IpAddr) -> bool {
        let local = SocketAddr::new(local, 0);
        match &*self.set {
            Set::Given(devices) => holder(devices, local).is_some(),
            Set::Host { names, .. } => pinwise_ibverbs::card_of(local)
                .is_some_and(|card| names.is_empty() || names.contains(&card)),
            Set::Failed(_) => false,
        }
    }

    /// Whether this process can use the connection manager (`rdma_cm`), which its cards need in order
    /// to listen, and to connect by an IP address. `soft` needs none.
    pub fn check_connection_manager(&self) -> Result<()> {
        match &*self.set {
            Set::Given(devices) if !devices[0].is_card() => Ok(()),
            Set::Given(_) | Set::Host { .. } => pinwise_ibverbs::check_connection_manager(),
            Set::Failed(error) => Err(error.clone()),
        }
    }

    fn find(&self, local: impl FnOnce() -> Option<SocketAddr>) -> Result<Device> {
        let local = || {
            let mut address = local()?;
            address.set_port(0);
            Some(address)
        };
        let device = match &*self.set {
            Set::Given(devices) if devices.len() == 1 => devices[0].clone(),
            Set::Given(_) => {
                let usable = self.usable()?;
                local().and_then(|local| holder(&usable, local)).unwrap_or(&usable[0]).clone()
            }
            Set::Host { names, state } => lock(state).find(names, local())?,
            Set::Failed(error) => return Err(error.clone()),
        };
        Ok(device.charged_to(&self.owner))
    }

    /// The card of that name, which a request has come by.
    pub(crate) fn by_name(&self, name: &str) -> Result<Device> {
        let device = match &*self.set {
            Set::Given(devices) => {
                let found = devices.iter().find(|it| it.name() == name && !it.is_lost());
                let lost = || Error::new(ErrorKind::NotFound, format!("{name} was removed"));
                found.cloned().ok_or_else(lost)?
            }
            Set::Host { state, .. } => lock(state).open(name)?,
            Set::Failed(error) => return Err(error.clone()),
        };
        Ok(device.charged_to(&self.owner))
    }

    /// The names that it is limited to, or none for every card.
    pub(crate) fn names(&self) -> Vec<String> {
        match &*self.set {
            Set::Given(devices) => devices.iter().map(|it| it.name().to_owned()).collect(),
            Set::Host { names, .. } => names.clone(),
            Set::Failed(_) => Vec::new(),
        }
    }

    /// Lets go of the cards that have been removed, and has their workers told. The removal of rxe
    /// or siw waits for that, so call it about once a second. An [`Acceptor`](crate::Acceptor) does.
    pub fn maintain(&self) {
        match &*self.set {
            // Asking is what tells the workers.
            Set::Given(devices) => devices.iter().for_each(|device| _ = device.is_lost()),
            Set::Host { state, .. } => {
                lock(state).open.retain(|device| !device.is_lost());
                pinwise_ibverbs::present_devices();
            }
            Set::Failed(_) => {}
        }
    }
}

impl HostState {
    fn open(&mut self, name: &str) -> Result<Device> {
        self.open.retain(|device| device.name() != name || !device.is_lost());
        if let Some(device) = self.open.iter().find(|device| device.name() == name) {
            return Ok(device.clone());
        }
        let device = Device::open_card(name)?;
        tracing::debug!(device = name, "opened a card");
        self.open.push(device.clone());
        Ok(device)
    }

    fn usable(&mut self, names: &[String]) -> Result<Vec<Device>> {
        let names = if names.is_empty() { pinwise_ibverbs::list()? } else { names.to_vec() };
        let mut usable = Vec::new();
        let mut first_failure = None;
        for name in &names {
            match self.open(name).and_then(|it| it.raw().check_usable().map(|()| it)) {
                Ok(device) => usable.push(device),
                Err(error) => first_failure = first_failure.or(Some(error)),
            }
        }
        if usable.is_empty() {
            return Err(first_failure.unwrap_or_else(all_removed));
        }
        usable.sort_by_cached_key(rank);
        Ok(usable)
    }

    fn find(&mut self, names: &[String], local: Option<SocketAddr>) -> Result<Device> {
        self.answers.retain(|_, (_, found)| found.elapsed() < ANSWER_LIFE);
        if let Some((name, _)) = self.answers.get(&local).cloned()
            && let Ok(device) = self.open(&name)
        {
            return Ok(device);
        }
        let card = local.and_then(pinwise_ibverbs::card_of);
        let device = match card.filter(|card| names.is_empty() || names.contains(card)) {
            Some(card) => self.open(&card)?,
            None => self.usable(names)?.swap_remove(0),
        };
        self.answers.insert(local, (device.name().to_owned(), Instant::now()));
        Ok(device)
    }
}

fn all_removed() -> Error {
    Error::new(ErrorKind::NotFound, "every RDMA device has been removed")
}

/// The one of `devices` that has a local address.
fn holder(devices: &[Device], local: SocketAddr) -> Option<&Device> {
    if devices[0].is_card() {
        let card = pinwise_ibverbs::card_of(local)?;
        return devices.iter().find(|device| device.name() == card);
    }
    let ip = local.ip().to_canonical();
    devices.iter().find(|it| it.gids(1).is_ok_and(|gids| gids.iter().any(|e| e.gid.ip() == ip)))
}

/// The better card has the lower key.
fn rank(device: &Device) -> impl Ord + use<> {
    let ports = (1..=device.info().ports).filter_map(|number| device.port(number).ok());
    let active = ports.filter(|port| port.state == PortState::Active);
    let rate = active.map(|port| port.megabits_per_second.unwrap_or(0)).max();
    (rate.is_none(), pinwise_ibverbs::is_emulated(device.info()), Reverse(rate))
}

/// Exactly that open device, which is not opened again if it is lost.
impl From<Device> for Cards {
    fn from(device: Device) -> Self {
        Self {
            owner: device.domain().owner().clone(),
            set: Arc::new(Set::Given(vec![device])),
            is_fallback: false,
        }
    }
}

impl From<&Device> for Cards {
    fn from(device: &Device) -> Self {
        device.clone().into()
    }
}

impl fmt::Debug for Cards {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.names() {
            names if names.is_empty() => f.write_str("Cards(all)"),
            names => f.debug_tuple("Cards").field(&names).finish(),
        }
    }
}
