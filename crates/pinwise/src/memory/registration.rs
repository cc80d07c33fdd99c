//! A memory region (MR): a range of memory registered with one PD.
//!
//! Every MR of this crate is made and ended here, and is charged before it is made. Its holder must
//! see [`Registration::end`] succeed before the memory is freed, which is why making one is
//! `unsafe`.

use std::{
    ops,
    ptr::NonNull,
    sync::{Arc, Mutex, OnceLock, Weak},
};

use pinwise_base::sync::lock;
use pinwise_verbs::{self as verbs, Binding, Region, RegionKeys};

use super::{
    cache::{Lease, LentRegions},
    page_size,
    slot::Slot,
};
use crate::{
    Access, ByteSize, Charge, Domain, Features, Result,
    budget::{Cost, Counter},
    device::DomainId,
    gpu::GpuPath,
};

/// About the most that the records of one MR or memory window take from the heap: ours and the
/// provider's.
pub(crate) const KEY_RECORDS: usize = 512;

/// The attributes of an MR (`ibv_reg_mr_iova`), other than its access rights.
#[doc(alias("MR", "ibv_reg_mr_iova", "ibv_access_flags"))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RegionOptions {
    relaxed_ordering: Option<bool>,
    on_demand: bool,
    address: Option<u64>,
}

impl RegionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Relaxed ordering (`IBV_ACCESS_RELAXED_ORDERING`).
    ///
    /// Lets a card reorder its writes, without which many lose much of their bandwidth. A
    /// completion still means that every byte is there, but seeing a message's last byte no longer
    /// does. So by default it is on for memory that peers cannot reach, and off for exposed memory.
    /// A device that lacks it keeps the order.
    #[doc(alias = "IBV_ACCESS_RELAXED_ORDERING")]
    #[must_use]
    pub fn relaxed_ordering(mut self, on: bool) -> Self {
        self.relaxed_ordering = Some(on);
        self
    }

    /// On-demand paging (ODP, `IBV_ACCESS_ON_DEMAND`).
    ///
    /// Pins nothing: the device faults pages in as it uses them. Needs
    /// [`Features::ON_DEMAND_PAGING`](crate::Features::ON_DEMAND_PAGING).
    #[doc(alias("ODP", "IBV_ACCESS_ON_DEMAND"))]
    #[must_use]
    pub fn on_demand(mut self, on: bool) -> Self {
        self.on_demand = on;
        self
    }

    /// The MR's IOVA (`ibv_reg_mr_iova`).
    ///
    /// The address by which peers name the first byte, in place of its virtual address. It must lie
    /// at the same offset in a page as that byte. Needs
    /// [`Features::CHOSEN_ADDRESS`](crate::Features::CHOSEN_ADDRESS).
    ///
    /// Such memory cannot be posted as a receive: mlx5's driver copies a short message itself, to
    /// the chosen address as if that were a pointer.
    #[doc(alias("iova", "ibv_reg_mr_iova"))]
    #[must_use]
    pub fn address(mut self, address: u64) -> Self {
        self.address = Some(address);
        self
    }

    /// Chooses an address, unless the user has.
    pub(super) fn or_address(self, address: u64) -> Self {
        self.address(self.address.unwrap_or(address))
    }

    pub(super) fn resolve(self, access: Access, read_only: bool) -> verbs::RegionOptions {
        verbs::RegionOptions {
            access,
            read_only,
            bindable: false,
            relaxed_ordering: self.relaxed_ordering.unwrap_or(access.is_empty()),
            on_demand: self.on_demand,
            address: self.address,
        }
    }
}

/// The address and lkey by which SGEs in one PD name a slot's first byte.
#[derive(Clone, Copy, Debug)]
pub(super) struct LocalKey {
    pub(super) domain: DomainId,
    pub(super) address: u64,
    pub(super) key: u32,
    /// No driver would take the address for a pointer that it cannot follow.
    pub(super) takes_receives: bool,
}

#[derive(Debug)]
pub(super) struct Registration {
    domain: DomainId,
    /// The address of its first byte.
    start: usize,
    len: usize,
    keys: RegionKeys,
    /// The MRs of what has been lent from it, on a device that needs them.
    lent: OnceLock<Arc<LentRegions>>,
    region: Box<dyn Region>,
    options: verbs::RegionOptions,
    /// See [`LocalKey::takes_receives`].
    takes_receives: bool,
    /// A device holds on to the pages, whatever becomes of their mapping.
    pub(super) pins: bool,
    /// A region cache made it, and wants it back.
    pub(super) cached: bool,
    charge: Charge,
    /// For foreign memory itself, shared with the other MRs of the same bytes.
    resident: Option<Arc<Charge>>,
}

/// The charge for a piece of foreign memory, which lasts while any MR keeps that resident.
#[derive(Default)]
pub(super) struct Residency(Mutex<(ops::Range<usize>, Weak<Charge>)>);

impl Residency {
    /// The charge, if there is one.
    pub(super) fn charge(&self) -> Option<Arc<Charge>> {
        lock(&self.0).1.upgrade()
    }

    /// The charge, if it covers `range`.
    pub(super) fn covering(&self, range: &Range<'_>) -> Option<Arc<Charge>> {
        let (paid, charge) = &*lock(&self.0);
        let start = range.start.addr().get();
        if paid.start <= start && start + range.len <= paid.end { charge.upgrade() } else { None }
    }

    /// Has a new MR share the charge that was found to cover it, or else offers its own to later ones.
    pub(super) fn join(&self, registration: &mut Registration, found: Option<Arc<Charge>>) {
        let own = registration.charge.split_foreign();
        if own.bytes() == 0 {
            registration.resident = found;
            return;
        }
        let own = registration.resident.insert(Arc::new(own));
        let mut held = lock(&self.0);
        if held.1.strong_count() == 0 || held.0.len() < registration.len {
            *held =
                (registration.start..registration.start + registration.len, Arc::downgrade(own));
        }
    }
}

/// Memory to register.
#[derive(Clone, Copy)]
pub(super) struct Range<'a> {
    pub(super) source: verbs::Source<'a>,
    /// Where slots know it to begin.
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
    /// The library did not map it, so the budget has not been charged for it.
    pub(super) foreign: bool,
    /// What to charge for records. Those of an arena's one MR are nothing beside its mapping.
    pub(super) records: usize,
    /// How the device is to reach it, if it is a GPU's.
    pub(super) gpu: Option<GpuPath>,
}

impl Range<'_> {
    pub(super) fn host(start: NonNull<u8>, len: usize, foreign: bool) -> Self {
        Self {
            source: verbs::Source::Address { start, host_accessible: true },
            start,
            len,
            foreign,
            records: 0,
            gpu: None,
        }
    }

    /// As the kernel counts it: every page that it touches, once for each registration.
    pub(super) fn cost(&self, domain: &Domain, on_demand: bool) -> Cost {
        let in_page = match self.source {
            verbs::Source::Address { start, .. } => start.addr().get() % page_size(),
            verbs::Source::DmaBuf { offset, .. } => offset as usize % page_size(),
        };
        let registered =
            self.len.saturating_add(in_page).div_ceil(page_size()).saturating_mul(page_size());
        let resident = matches!(self.source, verbs::Source::Address { host_accessible: true, .. })
            && !on_demand;
        let pinned =
            if resident && domain.supports(Features::PINS_MEMORY) { registered } else { 0 };
        // Memory that the library mapped is charged already, with its mapping.
        let other = if resident && self.foreign { registered } else { 0 };
        Cost { registered, pinned, other, queues: self.records, ..Cost::default() }
    }
}

impl Registration {
    /// Charges the domain's owner, and registers.
    ///
    /// # Safety
    ///
    /// As for [`verbs::Domain::register`], with [`end`](Self::end) as the deregistration.
    pub(super) unsafe fn new(
        domain: &Domain,
        range: Range<'_>,
        mut options: verbs::RegionOptions,
    ) -> Result<Self> {
        // Binding is a local right, which lets a window lend part of memory that peers cannot
        // reach. Linux refuses that right for a dma-buf.
        let kernel_refuses = matches!(range.source, verbs::Source::DmaBuf { .. })
            && !domain.supports(Features::HOST_PROGRESS);
        options.bindable = options.access.is_empty()
            && !kernel_refuses
            && !options.read_only
            && (domain.supports(Features::WINDOWS_TYPE_2)
                || domain.supports(Features::WINDOWS_TYPE_1));
        let owner = domain.owner();
        let cost = range.cost(domain, options.on_demand);
        let charge = owner.pay(cost, &|| {
            format!("register {} with {}", ByteSize::from(range.len), domain.device_name())
        })?;
        let pay_for_staging = |bytes| {
            let what = || format!("stage a GPU's memory on {}", domain.device_name());
            let charge = owner.pay(Cost { queues: bytes, ..Cost::default() }, &what)?;
            Ok(Box::new(charge) as verbs::Receipt)
        };
        // SAFETY: the caller's promise.
        let register = || unsafe {
            if range.gpu == Some(GpuPath::Staged) {
                let address = range.start.addr().get() as u64;
                domain.raw().register_staged(address, range.len, &options, &pay_for_staging)
            } else {
                domain.raw().register(range.source, range.len, &options)
            }
        };
        let takes_receives = match range.gpu {
            Some(_) => !domain.supports(Features::COPIES_SHORT_RECEIVES),
            None => options.address.is_none(),
        };
        let region = owner.budget().retry_after_releasing(register)?;
        owner.count(Counter::Registrations, 1);
        Ok(Self {
            domain: domain.id(),
            start: range.start.addr().get(),
            len: range.len,
            keys: region.keys(),
            lent: OnceLock::new(),
            region,
            options,
            takes_receives,
            pins: cost.pinned > 0,
            cached: false,
            charge,
            resident: None,
        })
    }

    pub(super) fn options(&self) -> verbs::RegionOptions {
        self.options
    }

    /// Whether its key lets a peer write `len` bytes at `start`.
    pub(super) fn takes_remote_writes(&self, start: NonNull<u8>, len: usize) -> bool {
        let start = start.addr().get();
        self.options.access.contains(Access::WRITE)
            && self.start <= start
            && start + len <= self.start + self.len
    }

    /// Whether windows may be bound to it.
    pub(super) fn is_bindable(&self) -> bool {
        self.options.bindable
    }

    /// The MR that a window must be bound to in place of this one, so that its key reaches no more
    /// than `len` bytes at `start`. There is none if this one will do.
    ///
    /// # Safety
    ///
    /// The range lies in `slot`, and in this registration of it, which is `domain`'s and bindable.
    pub(super) unsafe fn confine(
        &self,
        slot: &Slot,
        domain: &Domain,
        start: NonNull<u8>,
        len: usize,
    ) -> Result<Option<Lease>> {
        if len == self.len || !domain.supports(Features::UNBOUNDED_WINDOWS) {
            return Ok(None);
        }
        let options = verbs::RegionOptions { address: None, ..self.options };
        let lent =
            self.lent.get_or_init(|| LentRegions::new(self.charge.owner(), self.len, options));
        // SAFETY: the caller's promise, and a bindable registration grants peers nothing.
        unsafe { lent.lease(slot, domain, start, len) }.map(Some)
    }

    /// The binding of a window to `len` bytes at `start`, which lie in this registration, and the
    /// peer's address for them.
    pub(super) fn binding(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> (Binding<'_>, u64) {
        let offset = (start.addr().get() - self.start) as u64;
        let binding = Binding { region: &*self.region, offset, len: len as u64, access };
        (binding, self.keys.remote_address.wrapping_add(offset))
    }

    pub(super) fn domain(&self) -> DomainId {
        self.domain
    }

    pub(super) fn charge(&self) -> &Charge {
        &self.charge
    }

    pub(super) fn keys(&self) -> &RegionKeys {
        &self.keys
    }

    /// The key for a slot that begins at `start`, within this registration.
    pub(super) fn key_at(&self, start: NonNull<u8>) -> LocalKey {
        let offset = (start.addr().get() - self.start) as u64;
        let address = self.keys.local_address.wrapping_add(offset);
        let takes_receives = self.takes_receives;
        LocalKey { domain: self.domain, address, key: self.keys.local_key, takes_receives }
    }

    /// Deregisters. After an error the memory must never be freed or reused.
    pub(super) fn end(&mut self) -> Result<()> {
        // The MRs of loans lie in the same memory, so they must be gone before that may be freed.
        if let Some(lent) = self.lent.get() {
            lent.end()?;
        }
        self.region.deregister()
    }
}

/// Ends every registration that can be ended, and says whether the memory may now be freed.
#[must_use]
pub(super) fn end_all(registrations: &mut Vec<Registration>) -> bool {
    registrations.retain_mut(|registration| registration.end().is_err());
    registrations.is_empty()
}
