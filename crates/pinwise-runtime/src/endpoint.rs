//! The cards that servers and clients use, and where their loops run.
//!
//! An endpoint is a description, and starts nothing. Threads start with the handlers that need them,
//! and end with those.

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    net::{IpAddr, SocketAddr},
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
    thread,
};

use pinwise::{Cards, Device, Owner, Result};

/// The cards that servers listen on and clients connect through, with the owner that pays for them.
///
/// Every transport's `Server::start` and `Client::connect` takes one, or a `&Device`, which is an
/// endpoint of that card alone. Clones are the same endpoint, and its clients share a few threads.
///
/// | Made by | A server listens on | A client uses | A card that fails |
/// |---|---|---|---|
/// | [`new`](Self::new) | Every usable card | The card of its route | Is used again when it is back |
/// | [`open`](Self::open) | The named cards | That among them | Likewise |
/// | `From<&Device>` | That device | That device | Ends its servers and clients |
#[derive(Clone)]
pub struct Endpoint {
    cards: Cards,
    /// Clients share threads if their endpoints agree in this.
    group: u64,
    /// It is one open device, which cannot be opened again.
    is_fixed: bool,
    #[cfg(feature = "tokio")]
    pub(crate) tokio: Option<tokio::runtime::Handle>,
}

impl Endpoint {
    /// Every usable card, also those that appear later, charged to the
    /// [program](Owner::program). It is `soft` only on a host with no RDMA device.
    pub fn new() -> Result<Self> {
        let endpoint = Self::from(Cards::all(Owner::program()));
        endpoint.device()?;
        Ok(endpoint)
    }

    /// The cards of these names, or all if there is no name, charged to the [program](Owner::program).
    pub fn open(names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        Cards::named(names, Owner::program()).map(Self::from)
    }

    /// The same cards and threads, with whatever is made from the result charged to `owner`.
    #[must_use]
    pub fn charged_to(&self, owner: &Owner) -> Self {
        Self { cards: self.cards.charged_to(owner), ..self.clone() }
    }

    /// The same cards, with each loop run as a task of the current tokio runtime in place of a
    /// thread. It needs this crate's `tokio` feature.
    ///
    /// A call then wakes no other thread. Such a loop ignores [`cores`](crate::RuntimeConfig::cores).
    /// Use only the `async` calls on it from the runtime's own threads. A blocking one would stop the
    /// loop that it waits for, so it fails at once.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime. The runtime must have I/O and time enabled.
    #[cfg(feature = "tokio")]
    #[must_use]
    pub fn on_tokio(&self) -> Self {
        Self { tokio: Some(tokio::runtime::Handle::current()), ..self.clone() }
    }

    /// The same cards, with each loop on a thread, which undoes `on_tokio`. It is for a transport that
    /// must be able to wait for its loop from any thread.
    #[must_use]
    pub fn on_threads(&self) -> Self {
        Self {
            cards: self.cards.clone(),
            group: self.group,
            is_fixed: self.is_fixed,
            #[cfg(feature = "tokio")]
            tokio: None,
        }
    }

    /// The cards that are usable now, best first.
    pub fn devices(&self) -> Result<Vec<Device>> {
        self.cards.usable()
    }

    /// The best of the [cards](Self::devices).
    pub fn device(&self) -> Result<Device> {
        self.cards.best()
    }

    /// The card that the route to `peer` uses, from the address `source` if one is given. It never
    /// blocks. Routes change, so ask again for each attempt to connect.
    pub fn route(&self, source: Option<IpAddr>, peer: SocketAddr) -> Result<Device> {
        self.cards.route(peer, source)
    }

    /// Who pays for its workers, and for what is made from its cards.
    pub fn owner(&self) -> &Owner {
        self.cards.owner()
    }

    /// Its set of cards.
    pub fn cards(&self) -> &Cards {
        &self.cards
    }

    pub(crate) fn group(&self) -> u64 {
        self.group
    }

    /// Whether nothing can go on once `device` has failed.
    pub(crate) fn ends_with(&self, device: &Device) -> bool {
        self.is_fixed && self.group == group_of(device)
    }

    /// How many loops can run at once.
    pub(crate) fn parallelism(&self) -> usize {
        // Finding it out reads the cgroup's files.
        static CORES: LazyLock<usize> =
            LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
        #[cfg(feature = "tokio")]
        if let Some(runtime) = &self.tokio {
            return runtime.metrics().num_workers();
        }
        *CORES
    }

    pub(crate) fn has_threads(&self) -> bool {
        #[cfg(feature = "tokio")]
        return self.tokio.is_none();
        #[cfg(not(feature = "tokio"))]
        true
    }
}

/// A number stands for the device, as a thread that kept the device itself would keep it open.
fn group_of(device: &Device) -> u64 {
    let mut hasher = DefaultHasher::new();
    device.hash(&mut hasher);
    hasher.finish()
}

impl From<Cards> for Endpoint {
    fn from(cards: Cards) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self {
            cards,
            group: MADE.fetch_add(1, Ordering::Relaxed),
            is_fixed: false,
            #[cfg(feature = "tokio")]
            tokio: None,
        }
    }
}

impl From<&Device> for Endpoint {
    fn from(device: &Device) -> Self {
        Self { group: group_of(device), is_fixed: true, ..Cards::from(device).into() }
    }
}

impl From<Device> for Endpoint {
    fn from(device: Device) -> Self {
        Self::from(&device)
    }
}

impl From<&Self> for Endpoint {
    fn from(endpoint: &Self) -> Self {
        endpoint.clone()
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.cards).finish()
    }
}
