//! Allocates and frees memory windows (MW), and checks their bindings. The engine posts the
//! bindings. Each MW has a lock, since an engine may free it while another thread holds its handle.

use std::{
    any::Any,
    fmt, io,
    sync::{Arc, Mutex, Weak},
};

use pinwise_base::sync::lock;
use pinwise_verbs::{Binding, Error, Features, Region, Result, Window, WindowKind};

use crate::{
    device::Context,
    limits::Refusal,
    memory::{CardRegion, SharedPd, remote_flags},
    sys::{Owned, verbs::*},
};

/// The device's window behind a [`CardWindow`].
struct Slot {
    /// Null once it has been revoked with its queue pair; the next binding makes another.
    mw: Owned<Mw>,
    /// The address of the queue pair that bound it last, if any has.
    binder: Option<usize>,
}

/// A domain's type-2 windows.
#[derive(Default)]
pub(crate) struct Windows(Mutex<Vec<Weak<Mutex<Slot>>>>);

impl SharedPd {
    /// Frees the type-2 windows that `qp` bound last. Unlike an invalidation, that needs no working
    /// queue pair, and is harmless if a window is no longer bound.
    pub(crate) fn revoke_windows_of(&self, qp: *mut Qp) {
        for slot in lock(&self.windows.0).iter().filter_map(Weak::upgrade) {
            let mut slot = lock(&slot);
            if slot.binder == Some(qp.addr()) {
                // A failure shows when the queue pair cannot be destroyed.
                let _ = slot.mw.destroy();
            }
        }
    }

    fn allocate_window(&self, kind: WindowKind) -> Result<Owned<Mw>> {
        let context = &self.context;
        allocate_window(context, &self.pd, kind).map_err(|cause| {
            let attempt = format!("cannot make a memory window on {}", context.name());
            Refusal { attempt, pins: 0, objects: "windows", stated: context.caps.max_windows }
                .explain(cause)
        })
    }
}

/// Makes a window, which must be dropped before `pd`.
pub(crate) fn allocate_window(
    context: &Context,
    pd: &Owned<Pd>,
    kind: WindowKind,
) -> io::Result<Owned<Mw>> {
    let (Some(allocate), Some(free)) = (context.ops.alloc_mw, context.ops.dealloc_mw) else {
        return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
    };
    let kind = match kind {
        WindowKind::Type1 => IBV_MW_TYPE_1,
        WindowKind::Type2 => IBV_MW_TYPE_2,
    };
    // SAFETY: the domain is live, and these are its driver's functions.
    unsafe { Owned::create(|| allocate(pd.raw(), kind), free) }
}

pub(crate) struct CardWindow {
    /// None once deallocated.
    slot: Option<Arc<Mutex<Slot>>>,
    kind: WindowKind,
    domain: Arc<SharedPd>,
}

impl CardWindow {
    pub(crate) fn new(domain: &Arc<SharedPd>, kind: WindowKind) -> Result<Self> {
        let context = &domain.context;
        match kind {
            WindowKind::Type1 => context.require(Features::WINDOWS_TYPE_1, "type-1 memory windows"),
            WindowKind::Type2 => context.require(Features::WINDOWS_TYPE_2, "type-2 memory windows"),
        }?;
        let slot = Arc::new(Mutex::new(Slot { mw: domain.allocate_window(kind)?, binder: None }));
        if kind == WindowKind::Type2 {
            let mut windows = lock(&domain.windows.0);
            // Dead entries are dropped only when the list would grow, which spreads the cost.
            if windows.len() == windows.capacity() {
                windows.retain(|window| window.strong_count() > 0);
            }
            windows.push(Arc::downgrade(&slot));
        }
        Ok(Self { slot: Some(slot), kind, domain: domain.clone() })
    }

    /// Checks that `qp`, of `domain`, can give `window` this `binding`, and returns the last two in
    /// rdma-core's terms. They stay live for as long as they are borrowed and `qp` exists.
    pub(crate) fn prepare(
        window: &mut dyn Window,
        binding: &Binding<'_>,
        qp: *mut Qp,
        domain: &Arc<SharedPd>,
    ) -> Result<(*mut Mw, MwBindInfo)> {
        let &Binding { region, offset, len, access } = binding;
        let window = (window as &dyn Any)
            .downcast_ref::<Self>()
            .filter(|window| Arc::ptr_eq(&window.domain, domain));
        let region = (region as &dyn Any)
            .downcast_ref::<CardRegion>()
            .filter(|region| Arc::ptr_eq(&region.domain, domain) && !region.mr.raw().is_null());
        let (Some(Self { slot: Some(slot), kind, .. }), Some(region)) = (window, region) else {
            return Err(Error::invalid_input(
                "a binding needs a live window and region of the queue pair's domain",
            ));
        };
        if offset.checked_add(len).is_none_or(|end| end > region.len) {
            return Err(Error::invalid_input(format!(
                "cannot bind a window to {len} bytes at offset {offset} of a region of {} bytes",
                region.len
            )));
        }
        if len == 0 && *kind == WindowKind::Type2 {
            return Err(Error::invalid_input(
                "a type-2 window cannot be bound to no bytes: invalidate it",
            ));
        }
        let mut slot = lock(slot);
        if slot.mw.raw().is_null() {
            slot.mw = domain.allocate_window(*kind)?;
        }
        slot.binder = Some(qp.addr());
        let info = MwBindInfo {
            mr: region.mr.raw(),
            addr: region.keys().remote_address + offset,
            length: len,
            mw_access_flags: if len == 0 { 0 } else { remote_flags(access) },
        };
        Ok((slot.mw.raw(), info))
    }
}

impl fmt::Debug for CardWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} window in a {:?}", self.kind, self.domain)
    }
}

// SAFETY: the device drops a window's key when it is freed, invalidated or bound again.
unsafe impl Window for CardWindow {
    fn kind(&self) -> WindowKind {
        self.kind
    }

    fn deallocate(&mut self) -> Result<()> {
        if let Some(slot) = &self.slot {
            let freed = lock(slot).mw.destroy();
            freed.map_err(|cause| Error::os(format!("cannot free a {self:?}"), cause))?;
        }
        self.slot = None;
        Ok(())
    }
}
