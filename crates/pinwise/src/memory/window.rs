//! Type-1 windows: keys to a range of memory that posted requests open and shut.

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
    slot::{Home, Reach, SlotRef},
};
use crate::{Access, Charge, Domain, Error, Remote, Result, device::DomainId};

/// The most that mlx5 binds a window to. A binding that a device refuses ends its connection.
const LONGEST: usize = 1 << 31;

/// A changing key to a range of [`Exposed`] memory, which works on every connection of one domain.
///
/// It starts shut. Each [`bind_window`](crate::Worker::bind_window) ends its last key and may give a
/// new one, with no system call on a card. Where one connection will do, [lend](crate::Worker::lend)
/// instead.
///
/// Clones are the same window. Its key ends when the last is dropped and no request refers to it.
#[derive(Clone)]
pub struct Window {
    frame: Arc<Frame>,
    /// No bytes, at home in the frame. A posted binding holds it, and so the window and its memory.
    anchor: Frozen,
}

struct Frame {
    /// None once the frame is dropped.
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

impl Home for Frame {}

impl Drop for Frame {
    fn drop(&mut self) {
        let held = self.held.get_mut().unwrap_or_else(PoisonError::into_inner);
        if held.as_mut().is_some_and(|held| held.window.deallocate().is_err()) {
            mem::forget(held.take());
        }
    }
}

impl Window {
    /// A shut window over all of `memory`, which was [exposed](crate::Buffer::expose) in `domain` with
    /// no rights, so that peers reach it through windows alone. Needs
    /// [`Features::WINDOWS_TYPE_1`](crate::Features::WINDOWS_TYPE_1).
    ///
    /// With [`Features::UNBOUNDED_WINDOWS`](crate::Features::UNBOUNDED_WINDOWS), a window over a slice
    /// takes an MR of that slice, which pins its pages a second time.
    pub fn new(memory: &Exposed, domain: &Domain) -> Result<Self> {
        let records = domain.owner().charge_records(KEY_RECORDS, "a window")?;
        let window = domain.raw().create_window(WindowKind::Type1)?;
        let span = memory.span();
        let own = span.slot.last().filter(|own| own.domain() == domain.id() && own.is_bindable());
        let Some(own) = own.filter(|_| (1..=LONGEST).contains(&span.len)) else {
            let message = "cannot make a window: it needs from 1 byte to 2 GiB of writable memory \
                           that was exposed in its domain with no rights";
            return Err(Error::invalid_input(message));
        };
        // SAFETY: the last registration of exposed memory covers its slices, and was just checked.
        let lease = unsafe { own.confine(span.slot, domain, start(memory), span.len)? };
        let held =
            Mutex::new(Some(Held { window, lease, memory: memory.clone(), _records: records }));
        let frame = Arc::new(Frame { held, domain: domain.id() });
        // SAFETY: the slot has no bytes, and its home no registrations.
        let slot = unsafe { SlotRef::new(NonNull::dangling(), 0, Reach::ReadOnly, frame.clone()) };
        Ok(Self { frame, anchor: Frozen::new(slot) })
    }

    pub(crate) fn domain(&self) -> DomainId {
        self.frame.domain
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
        let mut held = lock(&self.frame.held);
        let Held { window, lease, memory, .. } = held.as_mut().expect("the frame lives");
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
    // SAFETY: the offset lies in the slot. A device's memory is no allocation of ours, so this wraps.
    unsafe { NonNull::new_unchecked(span.slot.start.as_ptr().wrapping_add(span.offset)) }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").finish_non_exhaustive()
    }
}
