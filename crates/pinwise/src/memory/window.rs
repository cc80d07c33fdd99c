//! Type-1 memory windows (MWs): rkeys to a range of memory that posted work requests open and shut.
//!
//! A window keeps its memory and its MR alive until it is deallocated, and leaks them if that
//! fails. The worker posts its bindings.

use std::{
    fmt, mem,
    ptr::NonNull,
    sync::{Arc, Mutex, PoisonError},
};

use pinwise_base::sync::lock;
use pinwise_verbs as verbs;
use pinwise_verbs::{Binding, WindowKind};

use super::{
    Exposed, Frozen, KEY_RECORDS,
    cache::Lease,
    grant::LONGEST_WINDOW,
    slot::{AccessKind, Backing, SlotRef},
};
use crate::{Access, Charge, Domain, Error, Remote, Result, device::DomainId};

/// A type-1 memory window (MW): a changing rkey to a range of [`Exposed`] memory.
///
/// The rkey works on every connection of one domain.
///
/// It starts shut. Each [`bind_window`](crate::Worker::bind_window) ends its last key and may give
/// a new one, with no system call on a card. Where one connection will do,
/// [lend](crate::Worker::lend) instead.
///
/// Clones are the same window. Its key ends when the last is dropped and no request refers to it.
#[doc(alias("MW", "ibv_mw", "IBV_MW_TYPE_1"))]
#[derive(Clone)]
pub struct Window {
    shared: Arc<Shared>,
    /// An empty slot that `shared` backs. A posted binding holds it as any request holds its
    /// memory, and so keeps the window and its MR alive.
    anchor: Frozen,
}

struct Shared {
    /// Guards the window, which workers on several threads may bind. It is `None` only while being
    /// dropped.
    held: Mutex<Option<Held>>,
    domain: DomainId,
}

/// Each field is dropped before what it refers to.
struct Held {
    window: Box<dyn verbs::Window>,
    /// An MR of the window's range alone, on a device that needs one.
    lease: Option<Lease>,
    memory: Exposed,
    _records: Charge,
}

impl Backing for Shared {}

impl Drop for Shared {
    fn drop(&mut self) {
        let held = self.held.get_mut().unwrap_or_else(PoisonError::into_inner);
        if held.as_mut().is_some_and(|held| held.window.deallocate().is_err()) {
            mem::forget(held.take());
        }
    }
}

impl Window {
    /// Allocates a type-1 MW (`ibv_alloc_mw`).
    ///
    /// It is shut, and lies over all of `memory`, which was [exposed](crate::Buffer::expose) in
    /// `domain` with no rights, so that peers reach it through windows alone. Needs
    /// [`Features::WINDOWS_TYPE_1`](crate::Features::WINDOWS_TYPE_1).
    ///
    /// With [`Features::UNBOUNDED_WINDOWS`](crate::Features::UNBOUNDED_WINDOWS), a window over a
    /// slice takes an MR of that slice, which pins its pages a second time.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn new(memory: &Exposed, domain: &Domain) -> Result<Self> {
        let records = domain.owner().charge_records(KEY_RECORDS, "a window")?;
        let window = domain.raw().create_window(WindowKind::Type1)?;
        let span = memory.span();
        let own = span.slot.last().filter(|own| own.domain() == domain.id() && own.is_bindable());
        let Some(own) = own.filter(|_| (1..=LONGEST_WINDOW).contains(&span.len)) else {
            let message = "cannot make a window: it needs from 1 byte to 2 GiB of writable memory \
                           that was exposed in its domain with no rights, and is no dma-buf";
            return Err(Error::invalid_input(message));
        };
        // SAFETY: the last registration of exposed memory covers its slices, and was just checked.
        let lease = unsafe { own.confine(span.slot, domain, start(memory), span.len)? };
        let held =
            Mutex::new(Some(Held { window, lease, memory: memory.clone(), _records: records }));
        let shared = Arc::new(Shared { held, domain: domain.id() });
        // SAFETY: the slot has no bytes, and its backing no registrations.
        let slot =
            unsafe { SlotRef::new(NonNull::dangling(), 0, AccessKind::ReadOnly, shared.clone()) };
        Ok(Self { shared, anchor: Frozen::new(slot) })
    }

    pub(crate) fn domain(&self) -> DomainId {
        self.shared.domain
    }

    pub(crate) fn anchor(&self) -> &Frozen {
        &self.anchor
    }

    /// Has `bind` post the binding for `access` and give its key, and returns what that opens.
    pub(crate) fn bind(
        &self,
        access: Access,
        bind: impl FnOnce(&mut dyn verbs::Window, &Binding<'_>) -> Result<u32>,
    ) -> Result<Remote> {
        let mut held = lock(&self.shared.held);
        let Held { window, lease, memory, .. } = held.as_mut().expect("only dropping takes it");
        let registration = match lease {
            Some(lease) => lease.registration(),
            None => memory.span().slot.last().expect("`new` has checked it"),
        };
        // A binding to no bytes shuts it.
        let len = if access.is_empty() { 0 } else { memory.len() };
        let (binding, address) = registration.binding(start(memory), len, access);
        Ok(Remote::new(address, bind(&mut **window, &binding)?, len))
    }
}

/// The address of the first byte of `memory`.
fn start(memory: &Exposed) -> NonNull<u8> {
    let span = memory.span();
    // SAFETY: the offset lies in the slot. A device's memory is no allocation of ours, so this
    // wraps.
    unsafe { NonNull::new_unchecked(span.slot.start.as_ptr().wrapping_add(span.offset)) }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").finish_non_exhaustive()
    }
}
