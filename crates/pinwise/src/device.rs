//! Opening devices, and their protection domains (PDs).
//!
//! Both are cheap handles to a provider's objects. Each also names the [`Owner`] that pays for what
//! is made from it. Apart from calls to the provider, this module only reads sysfs.

use std::{
    fmt,
    hash::{Hash, Hasher},
    num::NonZeroU64,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use pinwise_verbs as verbs;

use crate::{
    Capabilities, Cards, DeviceInfo, Error, ErrorKind, Features, GidEntry, Owner, Port, PortState,
    Result, locked_memory_limit,
};

/// An open RDMA device (`ibv_context`): a card that rdma-core drives, `soft` or `shm`.
///
/// Clones share the device and its [default domain](Self::domain), and may cross threads. The
/// device stays open while anything made from it lives. Two are equal if they come from one opening,
/// whoever pays for them.
#[doc(alias("ibv_context", "HCA", "RNIC"))]
#[derive(Clone)]
pub struct Device {
    domain: Domain,
    /// Whether rdma-core drives it, so that the kernel's connection manager knows it.
    is_card: bool,
}

impl Device {
    /// The name of the built-in software iWARP device. Each of its connections takes a file
    /// descriptor, so about a thousand of them need a higher `ulimit -n` than the usual one.
    pub const SOFT: &str = pinwise_iwarp::NAME;

    /// The name of the built-in device for processes on one host, which runs `soft`'s engine over
    /// shared memory. It is used only where it is named.
    pub const SHM: &str = pinwise_iwarp::SHM_NAME;

    /// The names of this machine's devices (`ibv_get_device_list`), with `soft` last. `shm` reaches
    /// no other host, and is not among them.
    ///
    /// A machine without rdma-core or kernel support has `soft` alone. But if the kernel shows a
    /// device that rdma-core cannot drive, that is an error naming what to install.
    #[doc(alias = "ibv_get_device_list")]
    pub fn list() -> Result<Vec<String>> {
        let mut names = pinwise_ibverbs::list()?;
        names.push(Self::SOFT.to_owned());
        Ok(names)
    }

    /// Opens the device of that name (`ibv_open_device`).
    #[doc(alias = "ibv_open_device")]
    pub fn open(name: &str) -> Result<Self> {
        if name == Self::SOFT {
            return Self::from_provider(pinwise_iwarp::open()?);
        }
        if name == Self::SHM {
            return Self::from_provider(pinwise_iwarp::open_shm(None)?);
        }
        // Each listing asks the kernel anew, so one is made only to explain a failure.
        Self::open_card(name).or_else(|error| {
            let names = Self::list()?;
            if names.iter().any(|known| known == name) {
                return Err(error);
            }
            let error =
                Error::new(ErrorKind::NotFound, format!("there is no device named {name:?}"));
            Err(error.with_help(format!("this machine has: {}", names.join(", "))))
        })
    }

    /// Opens `shm` for peers of this process's user and of `users`: names or ids with commas between
    /// them, or `*` for everyone. [`open`](Self::open) takes that list from `PINWISE_SHM_USERS`.
    /// Each end of a connection must admit the other.
    pub fn open_shm(users: &str) -> Result<Self> {
        Self::from_provider(pinwise_iwarp::open_shm(Some(users))?)
    }

    pub(crate) fn open_card(name: &str) -> Result<Self> {
        Ok(Self { is_card: true, ..Self::from_provider(pinwise_ibverbs::open(name)?)? })
    }

    /// Opens the [best](Cards::usable) card: one that makes reliable connections, with an active
    /// port if any has, and the fastest of those.
    ///
    /// It opens `soft` only on a machine with no RDMA device at all, so that a broken card is
    /// noticed and not papered over in software.
    pub fn open_default() -> Result<Self> {
        Cards::all(Owner::program()).best()
    }

    /// A device over any implementation of the provider traits of `pinwise-verbs`, such as one that
    /// wraps `soft` to inject faults in a test.
    pub fn from_provider(device: Arc<dyn verbs::Device>) -> Result<Self> {
        let domain = Domain::new(device, Owner::program().clone(), true)?;
        Ok(Self { domain, is_card: false })
    }

    /// The same device and default domain, with whatever is made from the result charged to
    /// `owner`: workers, connections, domains, arenas and registrations. A device starts out
    /// charging the owner named `program` in the [process's budget](crate::Budget::process).
    #[must_use]
    pub fn charged_to(&self, owner: &Owner) -> Self {
        Self { domain: self.domain.charged_to(owner), is_card: self.is_card }
    }

    /// Whether it has failed or been removed. That is for good: drop all that was made from it, and
    /// open the card again when it is back. [`Cards`] does the opening.
    pub fn is_lost(&self) -> bool {
        self.raw().is_lost()
    }

    /// Fails if it makes no RC queue pairs, as EFA does not.
    pub fn check_usable(&self) -> Result<()> {
        self.raw().check_usable()
    }

    /// Fails with [`ErrorKind::Unreachable`] if none of its ports is active.
    pub fn check_active(&self) -> Result<()> {
        let is_active = |number| self.port(number).is_ok_and(|it| it.state == PortState::Active);
        if (1..=self.info().ports).any(is_active) {
            return Ok(());
        }
        let message = format!("{} has no active port", self.name());
        Err(Error::new(ErrorKind::Unreachable, message).with_help(
            "`pinwise doctor` tells a link that is down from one that awaits a subnet manager",
        ))
    }

    pub(crate) fn is_card(&self) -> bool {
        self.is_card
    }

    /// Its name (`ibv_get_device_name`), such as `mlx5_0` or `soft`.
    #[doc(alias = "ibv_get_device_name")]
    pub fn name(&self) -> &str {
        &self.info().name
    }

    /// Its identity.
    pub fn info(&self) -> &DeviceInfo {
        self.raw().info()
    }

    /// Its features and limits (`ibv_query_device`).
    #[doc(alias("ibv_query_device", "ibv_device_attr"))]
    pub fn capabilities(&self) -> &Capabilities {
        self.raw().capabilities()
    }

    /// Whether it has all of `features`.
    pub fn supports(&self, features: Features) -> bool {
        self.capabilities().features.contains(features)
    }

    /// Whether the host's processors do its work, as they do for `soft` and for the kernel's rxe and siw.
    pub fn is_software(&self) -> bool {
        self.supports(Features::HOST_PROGRESS) || pinwise_ibverbs::is_emulated(self.info())
    }

    /// The NUMA node that its card is attached to, where the kernel knows of one.
    pub fn numa_node(&self) -> Option<u32> {
        let path = format!("/sys/class/infiniband/{}/device/numa_node", self.name());
        std::fs::read_to_string(path).ok()?.trim().parse().ok()
    }

    /// Whether its QPs and CQs count against the locked-memory limit.
    ///
    /// A card on a bus reaches its queues by DMA, so they are pinned. rxe and siw keep theirs in
    /// the kernel. The budget counts only MRs against that limit, so leave room for queues where
    /// this is true.
    pub fn pins_queues(&self) -> bool {
        let driver = format!("/sys/class/infiniband/{}/device/driver", self.name());
        self.supports(Features::PINS_MEMORY) && std::path::Path::new(&driver).exists()
    }

    /// The present state of a port (`ibv_query_port`). Ports count from 1.
    #[doc(alias = "ibv_query_port")]
    pub fn port(&self, number: u8) -> Result<Port> {
        self.raw().port(number)
    }

    /// The valid entries of a port's GID table (`ibv_query_gid`).
    #[doc(alias("ibv_query_gid", "ibv_query_gid_table"))]
    pub fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.raw().gids(port)
    }

    /// The default PD, which connections use unless they are given another.
    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    /// Makes a PD (`ibv_alloc_pd`), to keep one peer's memory out of the others' reach.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn create_domain(&self) -> Result<Domain> {
        self.domain.attach(&self.domain.owner)?;
        Domain::new(self.raw().clone(), self.domain.owner.clone(), false)
    }

    pub(crate) fn raw(&self) -> &Arc<dyn verbs::Device> {
        &self.domain.device
    }

    /// Checks that `domain` is one of this device's.
    pub(crate) fn check_owns(&self, domain: &Domain) -> Result<()> {
        if Arc::ptr_eq(self.raw(), &domain.device) {
            return Ok(());
        }
        let ours = self.name();
        let theirs = domain.device_name();
        Err(Error::invalid_input(format!(
            "the domain belongs to another open device ({theirs}) than the worker ({ours})"
        ))
        .with_help("open a device once and clone it: each `Device::open` has keys of its own"))
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.domain.id == other.domain.id
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.domain.id.hash(state);
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}

/// Tells domains apart for the life of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct DomainId(NonZeroU64);

/// A protection domain (PD): the scope within which lkeys and rkeys work.
///
/// Memory must be registered with a connection's domain to be posted on it. A peer that learns the
/// rkey of [`Exposed`](crate::Exposed) memory can use it on any connection of that domain, and on
/// no other.
#[doc(alias("PD", "ibv_pd"))]
#[derive(Clone)]
pub struct Domain {
    id: DomainId,
    raw: Arc<dyn verbs::Domain>,
    device: Arc<dyn verbs::Device>,
    owner: Owner,
    is_default: bool,
}

impl Domain {
    fn new(device: Arc<dyn verbs::Device>, owner: Owner, is_default: bool) -> Result<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let id = DomainId(NonZeroU64::MIN.saturating_add(MADE.fetch_add(1, Ordering::Relaxed)));
        Ok(Self { id, raw: device.create_domain()?, device, owner, is_default })
    }

    /// The same domain, with the same keys, and with the connections, arenas and registrations that
    /// are made from the result charged to `owner`.
    #[must_use]
    pub fn charged_to(&self, owner: &Owner) -> Self {
        // A reserve that does not fit is reported by the first call that would pin for this owner.
        let _ = self.attach(owner);
        Self { owner: owner.clone(), ..self.clone() }
    }

    /// Extends the reserve of `owner` to the locked-memory limit, if this device pins.
    pub(crate) fn attach(&self, owner: &Owner) -> Result<()> {
        if self.supports(Features::PINS_MEMORY) { owner.reserve_locked_memory() } else { Ok(()) }
    }

    /// Who is charged for what is made from it.
    pub fn owner(&self) -> &Owner {
        &self.owner
    }

    /// How many more bytes could be mapped and registered with it now, without any idle memory
    /// being freed. That is what its owner has [available](Owner::available), and on a device that
    /// pins no more than the locked-memory limit leaves. Pace a service by this.
    pub fn available(&self) -> usize {
        self.owner.available().min(self.lockable())
    }

    /// How many more bytes the locked-memory limit lets its owner register with it now, whatever
    /// the budget has left. On a device that pins nothing it is `usize::MAX`.
    #[doc(alias("RLIMIT_MEMLOCK", "memlock"))]
    pub fn lockable(&self) -> usize {
        if self.supports(Features::PINS_MEMORY) { self.owner.lockable() } else { usize::MAX }
    }

    /// The limit of its owner's budget, or on a device that pins the locked-memory limit if that is
    /// less.
    pub fn limit(&self) -> usize {
        let locked = locked_memory_limit().filter(|_| self.supports(Features::PINS_MEMORY));
        self.owner.budget().limit().min(locked.unwrap_or(usize::MAX))
    }

    /// Whether it is its device's default domain, which is taken to serve many peers.
    pub(crate) fn is_default(&self) -> bool {
        self.is_default
    }

    pub(crate) fn supports(&self, features: Features) -> bool {
        self.device.capabilities().features.contains(features)
    }

    pub(crate) fn id(&self) -> DomainId {
        self.id
    }

    pub(crate) fn raw(&self) -> &Arc<dyn verbs::Domain> {
        &self.raw
    }

    pub(crate) fn device_name(&self) -> &str {
        &self.device.info().name
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Domain")
            .field("id", &self.id.0)
            .field("device", &self.device_name())
            .finish()
    }
}
