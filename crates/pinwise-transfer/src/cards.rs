//! The cards that an engine uses, and the regions that are registered on each.
//!
//! A card carries nothing until every region is registered on it. One that appears later, or comes back,
//! is prepared on a thread of its own: pinning a large cache takes seconds, and the engine's thread
//! must stay free to fence.

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread,
};

use pinwise::{
    Access, Budget, Buffer, Device, Domain, Error, ErrorKind, Exposed, Features, Owner, Pool,
    Result, Transport,
};
use pinwise_base::sync::lock;

use crate::region::Registration;

pub(crate) struct Card {
    pub(crate) device: Device,
    /// The engine's own PD, so that its peers reach nothing else of the process.
    pub(crate) domain: Domain,
    /// For messages.
    pub(crate) pool: Pool,
    /// Where the read goes that flushes earlier writes.
    pub(crate) flush_sink: Exposed,
}

impl Card {
    fn new(device: &Device) -> Result<Self> {
        let domain = device.create_domain()?;
        Ok(Self {
            device: device.clone(),
            pool: Pool::new(&domain)?,
            flush_sink: Buffer::from(vec![0]).expose(&domain, Access::empty())?,
            domain,
        })
    }

    /// Whether the processor moves its bytes, as on `soft`.
    pub(crate) fn is_software(&self) -> bool {
        self.device.supports(Features::HOST_PROGRESS)
    }

    /// Whether a window confines a peer at no more cost than a work request. rxe's need an MR each, and
    /// on iWARP a write is confirmed by a read, which a window for writing does not allow.
    pub(crate) fn has_windows(&self) -> bool {
        self.device.supports(Features::WINDOWS_TYPE_2)
            && !self.device.supports(Features::UNBOUNDED_WINDOWS)
            && !self.completes_early()
    }

    /// Whether a write's completion shows only that it has left.
    pub(crate) fn completes_early(&self) -> bool {
        self.device.info().transport != Transport::InfiniBand
    }
}

pub(crate) struct Registry {
    /// Pays for the regions, which are the caller's memory and no part of the engine's budget.
    pub(crate) regions_owner: Owner,
    /// Held while MRs are made or ended, so that every region has one on every card.
    changing: Mutex<()>,
    cards: Mutex<Vec<Arc<Card>>>,
    /// `shm`, where the engine has taken that by itself. It is also among the cards, until it is left.
    shortcut: Option<Device>,
    /// In the order of their addresses.
    regions: Mutex<Arc<Vec<Arc<Registration>>>>,
    last_region: AtomicU64,
    is_preparing: AtomicBool,
}

impl Registry {
    pub(crate) fn new(devices: &[Device], shortcut: Option<Device>) -> Result<Self> {
        let cards = devices.iter().chain(&shortcut).map(|device| Card::new(device).map(Arc::new));
        Ok(Self {
            regions_owner: Budget::new(isize::MAX as usize).owner("registered memory"),
            changing: Mutex::default(),
            cards: Mutex::new(cards.collect::<Result<_>>()?),
            shortcut,
            regions: Mutex::default(),
            last_region: AtomicU64::new(0),
            is_preparing: AtomicBool::new(false),
        })
    }

    pub(crate) fn cards(&self) -> Vec<Arc<Card>> {
        lock(&self.cards).clone()
    }

    /// Whether this is the `shm` that the engine has taken by itself.
    pub(crate) fn is_shortcut(&self, device: &Device) -> bool {
        self.shortcut.as_ref() == Some(device)
    }

    /// That device, if a new connection may take it. Its rings cost many times what a card's QP does, so
    /// they never take the last half of the budget, nor its last few MiB.
    pub(crate) fn shortcut(&self) -> Option<Device> {
        const LEAST_AVAILABLE: usize = 8 << 20;
        let device = self.shortcut.as_ref()?;
        let owner = device.domain().owner();
        let has_room = owner.available() >= LEAST_AVAILABLE.max(owner.budget().limit() / 2);
        let is_kept = lock(&self.cards).iter().any(|card| card.device == *device);
        (has_room && is_kept).then(|| device.clone())
    }

    pub(crate) fn regions(&self) -> Arc<Vec<Arc<Registration>>> {
        lock(&self.regions).clone()
    }

    pub(crate) fn next_region_id(&self) -> u64 {
        self.last_region.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub(crate) fn begin_change(&self) -> MutexGuard<'_, ()> {
        lock(&self.changing)
    }

    /// The caller has [begun a change](Self::begin_change).
    pub(crate) fn add(&self, region: &Arc<Registration>) {
        let mut regions = lock(&self.regions);
        let at = regions.partition_point(|other| other.address <= region.address);
        Arc::make_mut(&mut regions).insert(at, region.clone());
        drop(regions);
        // A card may have been lost while it was being registered.
        region.keep_cards(&self.cards());
    }

    pub(crate) fn remove(&self, id: u64) {
        Arc::make_mut(&mut lock(&self.regions)).retain(|region| region.id != id);
    }

    /// The card of `device`. If it is not ready, this starts to prepare it, and fails for now.
    pub(crate) fn card(self: &Arc<Self>, device: &Device) -> Result<Arc<Card>> {
        if let Some(card) = lock(&self.cards).iter().find(|card| card.device == *device) {
            return Ok(card.clone());
        }
        if !self.is_shortcut(device) && !self.is_preparing.swap(true, Ordering::Acquire) {
            let registry = self.clone();
            let device = device.clone();
            let prepare = move || {
                if let Err(error) = registry.prepare(&device) {
                    let device = device.name();
                    tracing::warn!(device, %error, help = error.help(), "cannot use a card");
                }
                registry.is_preparing.store(false, Ordering::Release);
            };
            if thread::Builder::new().name("pinwise-register".into()).spawn(prepare).is_err() {
                self.is_preparing.store(false, Ordering::Release);
            }
        }
        let message = format!("the regions are not yet registered on {}", device.name());
        Err(Error::new(ErrorKind::NotFound, message))
    }

    fn prepare(&self, device: &Device) -> Result<()> {
        let _changing = self.begin_change();
        if device.is_lost() || self.cards().iter().any(|card| card.device == *device) {
            return Ok(());
        }
        let card = Arc::new(Card::new(device)?);
        let regions = self.regions();
        let added =
            regions.iter().try_for_each(|region| region.add_card(&card, &self.regions_owner));
        match added {
            Ok(()) => {
                lock(&self.cards).push(card);
                tracing::info!(device = device.name(), "using a card");
            }
            Err(_) => self.prune(),
        }
        added
    }

    /// Lets go of all that was made from a card that has failed.
    pub(crate) fn forget(&self, device: &Device) {
        lock(&self.cards).retain(|card| card.device != *device);
        for region in self.regions().iter() {
            region.remove_card(device);
        }
    }

    /// [Forgets](Self::forget) the cards that have failed. The runtime reports only those that have had a
    /// connection.
    pub(crate) fn forget_lost(&self) {
        for card in self.cards().iter().filter(|card| card.device.is_lost()) {
            self.forget(&card.device);
        }
    }

    fn prune(&self) {
        let cards = self.cards();
        for region in self.regions().iter() {
            region.keep_cards(&cards);
        }
    }
}
