//! Memory that is registered on every card.
//!
//! The engine's thread borrows a region's MRs only while it posts or makes a key. So the memory's owner
//! is dropped by the thread that unregisters it, and never by the engine's.

use std::{
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use pinwise::{Access, Buffer, Device, Error, ErrorKind, Exposed, Owner, Result};
use pinwise_base::sync::lock;

use crate::{
    Engine, Lease, Memory, Ranges,
    cards::Card,
    lease,
    memory::{Source, numa_node},
    shared::Command,
    transfer::Outcome,
};

/// The most that mlx5 binds a window to.
const LONGEST_WINDOW: usize = 1 << 31;

/// How a lease's peer gets a key on one card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keying {
    /// An MR for each lease and path, where registering costs next to nothing.
    Registration,
    /// A type-2 window for each lease and path.
    Window,
    /// The rkey of the region's own MR, for all leases. Only destroying a QP shuts its peer out.
    Standing,
}

/// A region's MR on one card.
pub(crate) struct Mr {
    card: Arc<Card>,
    pub(crate) memory: Exposed,
    pub(crate) keying: Keying,
    pub(crate) needs_flush: bool,
    /// From 0, for memory that is behind the card's own PCIe switch or on its NUMA node.
    pub(crate) distance: u8,
}

struct Pinned {
    mrs: Vec<Mr>,
    source: Source,
}

pub(crate) struct Registration {
    pub(crate) id: u64,
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) access: Access,
    pub(crate) is_writable: bool,
    is_open: AtomicBool,
    pinned: Mutex<Option<Pinned>>,
}

impl Registration {
    /// Whether it takes new leases and transfers.
    pub(crate) fn check_open(&self) -> Result<()> {
        if self.is_open.load(Ordering::Acquire) { Ok(()) } else { Err(unregistered()) }
    }

    pub(crate) fn with_mr<T>(
        &self,
        card: &Arc<Card>,
        apply: impl FnOnce(&Mr) -> Result<T>,
    ) -> Result<T> {
        let pinned = lock(&self.pinned);
        let mrs = &pinned.as_ref().ok_or_else(unregistered)?.mrs;
        let lost = || Error::new(ErrorKind::NotFound, format!("{} was lost", card.device.name()));
        apply(mrs.iter().find(|mr| Arc::ptr_eq(&mr.card, card)).ok_or_else(lost)?)
    }

    fn source(&self) -> Result<Source> {
        Ok(lock(&self.pinned).as_ref().ok_or_else(unregistered)?.source.clone())
    }

    pub(crate) fn add_card(&self, card: &Arc<Card>, owner: &Owner) -> Result<()> {
        let mr = Mr::new(&self.source()?, self.access, card, owner)?;
        if let Some(pinned) = &mut *lock(&self.pinned) {
            pinned.mrs.push(mr);
        }
        Ok(())
    }

    pub(crate) fn keep_cards(&self, cards: &[Arc<Card>]) {
        self.retain_mrs(|mr| cards.iter().any(|card| Arc::ptr_eq(card, &mr.card)));
    }

    pub(crate) fn remove_card(&self, device: &Device) {
        self.retain_mrs(|mr| mr.card.device != *device);
    }

    fn retain_mrs(&self, keeps: impl Fn(&Mr) -> bool) {
        if let Some(pinned) = &mut *lock(&self.pinned) {
            pinned.mrs.retain(keeps);
        }
    }
}

impl Mr {
    fn new(source: &Source, access: Access, card: &Arc<Card>, owner: &Owner) -> Result<Self> {
        let is_gpu = source.is_on_gpu();
        let takes_windows = match source {
            Source::Host(memory) => memory.is_writable() && memory.len() <= LONGEST_WINDOW,
            Source::Gpu(_) => false,
        };
        let keying = if card.is_software() {
            Keying::Registration
        } else if card.has_windows() && takes_windows && !is_gpu {
            Keying::Window
        } else {
            Keying::Standing
        };
        // A message to the host can overtake writes on their way to a GPU. And siw mishandles the empty
        // read that would otherwise confirm writes on iWARP.
        let needs_flush = !card.is_software()
            && access.contains(Access::WRITE)
            && (is_gpu || card.completes_early());
        let rights = match keying {
            Keying::Standing if needs_flush => access | Access::READ,
            Keying::Standing => access,
            _ => Access::empty(),
        };
        let memory = source.expose(&card.domain.charged_to(owner), rights)?;
        let distance = match source {
            Source::Gpu(on_gpu) => {
                let nearby = on_gpu.gpu().nearest_cards();
                let found = nearby.iter().find(|nearby| nearby.name == card.device.name());
                found.map_or(u8::MAX, |nearby| nearby.distance as u8)
            }
            Source::Host(_) => {
                let is_far =
                    |ours| numa_node(memory.remote().address()).is_some_and(|it| it != ours);
                card.device.numa_node().is_some_and(is_far).into()
            }
        };
        Ok(Self { card: card.clone(), memory, keying, needs_flush, distance })
    }
}

fn unregistered() -> Error {
    Error::invalid_input("the region has been unregistered")
}

/// Memory that is [registered](Engine::register) on every card of an engine: what transfers move, and
/// what leases open.
///
/// It is never a slice, because a peer or a card may change its bytes under a borrow. Clones share it,
/// and dropping the last one [unregisters](Self::unregister) it, whatever leases and transfers it has.
#[derive(Clone)]
pub struct Region(Arc<Handle>);

struct Handle {
    engine: Engine,
    registration: Arc<Registration>,
}

impl Region {
    pub(crate) fn register(engine: &Engine, memory: Memory) -> Result<Self> {
        let Memory { source, is_writable, access } = memory;
        let most = if is_writable { Access::READ | Access::WRITE } else { Access::READ };
        let access = access.unwrap_or(most);
        if !most.contains(access) {
            let message = format!("cannot register for {access:?}: the memory allows {most:?}");
            return Err(Error::invalid_input(message));
        }
        if source.len() == 0 {
            return Err(Error::invalid_input("cannot register memory of length 0"));
        }
        let shared = engine.shared();
        shared.check_running()?;
        let registry = &shared.registry;
        let changing = registry.begin_change();
        let mut mrs = Vec::new();
        let cards = registry.cards();
        // `shm` copies a GPU's memory through the host, where a card reaches it directly.
        let suits_shm = !source.is_on_gpu() || cards.iter().all(|card| card.is_software());
        for card in &cards {
            let register = || Mr::new(&source, access, card, &registry.regions_owner);
            if registry.is_shortcut(&card.device) {
                match suits_shm.then(register) {
                    Some(Ok(mr)) => mrs.push(mr),
                    _ => {
                        registry.forget(&card.device);
                        shared.send(Command::LeaveShortcut)?;
                    }
                }
                continue;
            }
            match register() {
                Ok(mr) => mrs.push(mr),
                // The engine's thread may not have heard of it yet.
                Err(_) if card.device.is_lost() => registry.forget(&card.device),
                Err(error) => return Err(error),
            }
        }
        let address = match (&source, mrs.first()) {
            (Source::Gpu(memory), _) => memory.address(),
            (_, Some(mr)) => mr.memory.remote().address(),
            (_, None) => return Err(Error::new(ErrorKind::NotFound, "every card has been lost")),
        };
        let registration = Arc::new(Registration {
            id: registry.next_region_id(),
            address,
            len: source.len() as u64,
            access,
            is_writable,
            is_open: AtomicBool::new(true),
            pinned: Mutex::new(Some(Pinned { mrs, source })),
        });
        registry.add(&registration);
        drop(changing);
        let region = Self(Arc::new(Handle { engine: engine.clone(), registration }));
        if shared.is_ticketless && !access.is_empty() {
            shared.send(Command::Offer(lease::listing(region.registration())))?;
        }
        Ok(region)
    }

    pub(crate) fn registration(&self) -> &Arc<Registration> {
        &self.0.registration
    }

    /// The engine that it is registered with.
    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    /// Its length, which is at least 1.
    #[expect(clippy::len_without_is_empty, reason = "no region is empty")]
    pub fn len(&self) -> usize {
        self.registration().len as usize
    }

    /// The pointer to its first byte, by which a [`RawBatch`](crate::RawBatch) names it.
    pub fn address(&self) -> u64 {
        self.registration().address
    }

    /// Whether it may be read into.
    pub fn is_writable(&self) -> bool {
        self.registration().is_writable
    }

    /// False once it is being [unregistered](Self::unregister).
    pub fn is_registered(&self) -> bool {
        self.registration().check_open().is_ok()
    }

    /// Copies the bytes at `offset` into `out`. Those that a peer is writing may be old or new.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        match self.registration().source()? {
            Source::Host(memory) => memory.read_at(offset, out),
            Source::Gpu(memory) => memory.read_at(offset, out),
        }
    }

    /// Copies `bytes` to `offset`.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        if !self.is_writable() {
            return Err(Error::invalid_input("cannot write the region: it is read-only"));
        }
        match self.registration().source()? {
            Source::Host(memory) => memory.write_at(offset, bytes),
            Source::Gpu(memory) => memory.write_at(offset, bytes),
        }
    }

    /// Opens `ranges` of it, for `access`, to whoever is given the lease's [ticket](Lease::ticket). The
    /// peer sees them end to end, as one run of bytes. If they may be written, they must not overlap.
    ///
    /// The lease expires after `timeout`, or never with `Duration::MAX`. Making one registers nothing,
    /// and waits for nothing.
    pub fn lease(
        &self,
        ranges: impl Into<Ranges>,
        access: Access,
        timeout: Duration,
    ) -> Result<Lease> {
        Lease::new(self, ranges.into(), access, timeout)
            .map_err(|error| error.context("cannot lease"))
    }

    /// Ends its leases and cancels its transfers, as [`Lease::revoke`] and
    /// [`Transfer::cancel`](crate::Transfer::cancel) do. Then it deregisters the memory, and drops its
    /// owner on this thread. It blocks meanwhile, and a second call does nothing more.
    pub fn unregister(&self) {
        self.0.unregister();
    }

    /// [Unregisters](Self::unregister) a region that was a `Vec` or a [`Buffer`], and returns its bytes.
    pub fn into_buffer(self) -> Result<Buffer> {
        match self.0.unregister().ok_or_else(unregistered)? {
            Source::Host(memory) => Ok(memory.revoke()?),
            Source::Gpu(_) => Err(Error::invalid_input("the memory never was a buffer")),
        }
    }
}

impl Handle {
    fn unregister(&self) -> Option<Source> {
        let region = &self.registration;
        let shared = self.engine.shared();
        region.is_open.store(false, Ordering::Release);
        let (outcome, part) = Outcome::new();
        // If the engine has ended, so have the region's leases and transfers.
        if shared.send(Command::Withdraw { region: region.id, part }).is_ok() {
            let _ = outcome.wait();
        }
        let _changing = shared.registry.begin_change();
        shared.registry.remove(region.id);
        let Pinned { mrs, source } = lock(&region.pinned).take()?;
        // Dropping the source runs its owner's code, so the caller does that under no lock.
        drop(mrs);
        Some(source)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if lock(&self.registration.pinned).is_some() {
            self.unregister();
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("address", &format_args!("{:#x}", self.address()))
            .field("len", &self.len())
            .finish()
    }
}
