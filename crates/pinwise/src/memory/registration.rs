//! A range of memory made known to one domain.

use std::ptr::NonNull;

use pinwise_verbs::{self as verbs, Region, RegionKeys};

use crate::{Access, Domain, Result, device::DomainId};

/// The attributes of a registration, other than its rights.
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

    /// Lets a card reorder its writes, without which many lose much of their bandwidth. A
    /// completion still means that every byte is there, but seeing a message's last byte no longer
    /// does. So by default it is on for memory that peers cannot reach, and off for exposed memory.
    /// A device that lacks it keeps the order.
    #[must_use]
    pub fn relaxed_ordering(mut self, on: bool) -> Self {
        self.relaxed_ordering = Some(on);
        self
    }

    /// Pins nothing: the device faults pages in as it uses them. Needs
    /// [`Features::ON_DEMAND_PAGING`](crate::Features::ON_DEMAND_PAGING).
    #[must_use]
    pub fn on_demand(mut self, on: bool) -> Self {
        self.on_demand = on;
        self
    }

    /// The address by which peers name the first byte, in place of its virtual address. It must lie
    /// at the same offset in a page as that byte. Needs
    /// [`Features::CHOSEN_ADDRESS`](crate::Features::CHOSEN_ADDRESS).
    #[must_use]
    pub fn address(mut self, address: u64) -> Self {
        self.address = Some(address);
        self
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

/// How requests in one domain name a slot's first byte.
#[derive(Clone, Copy, Debug)]
pub(super) struct LocalKey {
    pub(super) domain: DomainId,
    pub(super) address: u64,
    pub(super) key: u32,
}

#[derive(Debug)]
pub(super) struct Registration {
    domain: DomainId,
    /// The address of its first byte.
    start: usize,
    keys: RegionKeys,
    region: Box<dyn Region>,
}

impl Registration {
    /// Registers `len` bytes of `source`, which slots know to begin at `start`.
    ///
    /// # Safety
    ///
    /// As for [`verbs::Domain::register`], with [`end`](Self::end) as the deregistration.
    pub(super) unsafe fn new(
        domain: &Domain,
        source: verbs::Source<'_>,
        start: NonNull<u8>,
        len: usize,
        options: &verbs::RegionOptions,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let region = unsafe { domain.raw().register(source, len, options)? };
        Ok(Self { domain: domain.id(), start: start.addr().get(), keys: region.keys(), region })
    }

    /// Registers ordinary memory.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new).
    pub(super) unsafe fn of_host(
        domain: &Domain,
        start: NonNull<u8>,
        len: usize,
        options: &verbs::RegionOptions,
    ) -> Result<Self> {
        let source = verbs::Source::Address { start, host_accessible: true };
        // SAFETY: the caller's promise.
        unsafe { Self::new(domain, source, start, len, options) }
    }

    pub(super) fn domain(&self) -> DomainId {
        self.domain
    }

    pub(super) fn keys(&self) -> &RegionKeys {
        &self.keys
    }

    /// The key for a slot that begins at `start`, within this registration.
    pub(super) fn key_at(&self, start: NonNull<u8>) -> LocalKey {
        let offset = (start.addr().get() - self.start) as u64;
        let address = self.keys.local_address.wrapping_add(offset);
        LocalKey { domain: self.domain, address, key: self.keys.local_key }
    }

    /// Deregisters. After an error the memory must never be freed or reused.
    pub(super) fn end(&mut self) -> Result<()> {
        self.region.deregister()
    }
}

/// Ends every registration that can be ended, and says whether the memory may now be freed.
#[must_use]
pub(super) fn end_all(registrations: &mut Vec<Registration>) -> bool {
    registrations.retain_mut(|registration| registration.end().is_err());
    registrations.is_empty()
}
