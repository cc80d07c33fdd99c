//! Protection domains and memory regions: `ibv_alloc_pd`, `ibv_reg_mr` and `ibv_dereg_mr`. Any
//! thread may use them. An MR keeps its PD alive, and a PD its device.

use std::{any::Any, fmt, os::fd::AsRawFd, sync::Arc};

use pinwise_base::ByteSize;
use pinwise_verbs::{
    Access, Domain, Error, ErrorKind, Features, PagingGaps, Region, RegionKeys, RegionOptions,
    Result, Source, Window, WindowKind,
};
use rustix::thread::{MembarrierCommand, membarrier, membarrier_query};

use crate::{
    device::Context,
    limits::{self, Refusal},
    sys::{Owned, verbs::*},
    window::{CardWindow, Windows},
};

/// A protection domain, shared by everything that is made in it.
pub(crate) struct SharedPd {
    pub(crate) windows: Windows,
    /// Cloned by each of its queue pairs, to count them.
    pub(crate) queue_pairs: Arc<()>,
    pub(crate) pd: Owned<Pd>,
    pub(crate) context: Arc<Context>,
}

impl fmt::Debug for SharedPd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "domain of {}", self.context.name())
    }
}

impl SharedPd {
    /// The inside of a domain that `context` made.
    pub(crate) fn of(domain: &Arc<dyn Domain>, context: &Arc<Context>) -> Result<Arc<Self>> {
        match (&**domain as &dyn Any).downcast_ref() {
            Some(CardDomain(inner)) if Arc::ptr_eq(&inner.context, context) => Ok(inner.clone()),
            _ => Err(Error::invalid_input(format!(
                "the domain was not made by this opening of {context:?}"
            ))),
        }
    }
}

#[derive(Debug)]
pub(crate) struct CardDomain(Arc<SharedPd>);

impl CardDomain {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        let pd = context.allocate_pd().map_err(|cause| {
            let attempt = format!("cannot make a protection domain on {}", context.name());
            Refusal { attempt, pins: 0, objects: "domains", stated: context.caps.max_domains }
                .explain(cause)
        })?;
        Ok(Self(Arc::new(SharedPd {
            windows: Windows::default(),
            queue_pairs: Arc::default(),
            pd,
            context: context.clone(),
        })))
    }

    /// Checks a registration that starts at `start` in its mapping or dma-buf, and returns its
    /// access flags.
    fn access_flags(&self, start: u64, len: usize, options: &RegionOptions) -> Result<u32> {
        let context = &self.0.context;
        let limit = context.caps.max_region_bytes;
        if len == 0 {
            return Err(Error::invalid_input("a region needs at least one byte"));
        }
        if len as u64 > limit {
            let message = format!("the device's largest region is {}", ByteSize(limit));
            return Err(Error::new(ErrorKind::DeviceLimit, message));
        }
        if options.read_only && options.access.intersects(Access::WRITE | Access::ATOMIC) {
            return Err(Error::invalid_input(
                "a read-only region cannot take a peer's writes or atomics",
            ));
        }
        if context.is_siw() && options.access.contains(Access::WRITE) {
            require_barrier()?;
        }
        if options.on_demand {
            context.require(Features::ON_DEMAND_PAGING, "on-demand paging")?;
            if options.access.contains(Access::ATOMIC)
                && context.caps.paging_gaps.contains(PagingGaps::ATOMICS)
            {
                let message = "the device has no on-demand paging for atomics";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        }
        if let Some(address) = options.address {
            context.require(Features::CHOSEN_ADDRESS, "regions at a chosen address")?;
            let page = rustix::param::page_size() as u64;
            // A device translates whole pages, so it cannot shift bytes within one.
            if address % page != start % page {
                return Err(Error::invalid_input(format!(
                    "the chosen address {address:#x} must be at the memory's offset in a page, {:#x}",
                    start % page
                )));
            }
            if address.checked_add(len as u64).is_none() {
                return Err(Error::invalid_input(format!(
                    "from {address:#x} it would pass the last address"
                )));
            }
        }
        let windows = Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2;
        let flag = |wanted: bool, flag: u32| if wanted { flag } else { 0 };
        Ok(remote_flags(options.access)
            | flag(!options.read_only, IBV_ACCESS_LOCAL_WRITE)
            | flag(options.bindable && context.caps.features.intersects(windows), IBV_ACCESS_MW_BIND)
            | flag(options.on_demand, IBV_ACCESS_ON_DEMAND)
            // `ibv_reg_mr_iova2` drops this where the kernel lacks it; older libraries would not.
            | flag(
                options.relaxed_ordering && context.verbs.ibv_reg_mr_iova2.is_some(),
                IBV_ACCESS_RELAXED_ORDERING,
            ))
    }
}

// SAFETY: the device enforces keys, bounds, rights and domains, and is given no right that was not
// asked for. Regions and windows hold the `SharedPd`.
unsafe impl Domain for CardDomain {
    unsafe fn register(
        &self,
        source: Source<'_>,
        len: usize,
        options: &RegionOptions,
    ) -> Result<Box<dyn Region>> {
        let SharedPd { pd, context, .. } = &*self.0;
        let verbs = context.verbs;
        let attempt = || format!("cannot register {} with {}", ByteSize::from(len), context.name());
        // `pins` says whether the pages count against the locked-memory limit, to explain a
        // refusal.
        let (start, pins) = match source {
            Source::Address { start, host_accessible } => {
                (start.as_ptr().expose_provenance() as u64, host_accessible && !options.on_demand)
            }
            Source::DmaBuf { offset, .. } => {
                context.require(Features::DMA_BUF, "dma-bufs").map_err(|e| e.context(attempt()))?;
                (offset, false)
            }
        };
        let access = self.access_flags(start, len, options).map_err(|e| e.context(attempt()))?;
        let address = options.address.unwrap_or(start);
        // SAFETY: the domain is live, and the caller keeps the memory until it is deregistered.
        let registered = unsafe {
            let call = || match (source, verbs.ibv_reg_mr_iova2, verbs.ibv_reg_dmabuf_mr) {
                (Source::Address { start, .. }, Some(register), _) => {
                    register(pd.raw(), start.as_ptr().cast(), len, address, access)
                }
                (Source::Address { start, .. }, None, _) => {
                    (verbs.ibv_reg_mr)(pd.raw(), start.as_ptr().cast(), len, access)
                }
                (Source::DmaBuf { fd, offset }, _, register) => {
                    let register = register.expect("the feature implies the symbol");
                    register(pd.raw(), offset, len, address, fd.as_raw_fd(), access)
                }
            };
            Owned::create(call, verbs.ibv_dereg_mr).map(|mr| {
                let Mr { lkey, rkey, .. } = *mr.raw();
                (mr, lkey, rkey)
            })
        };
        let (mr, local_key, remote_key) = registered.map_err(|cause| {
            if cause.raw_os_error() == Some(libc::EFAULT) {
                return Error::os(attempt(), cause).with_kind(ErrorKind::InvalidInput).with_help(
                    "the memory must be mapped, and writable unless the region is read-only; the \
                     kernel does not pin a writable shared mapping of a file on disk",
                );
            }
            let pins = if pins { limits::pinned_bytes(start, len as u64) } else { 0 };
            Refusal {
                attempt: attempt(),
                pins,
                objects: "regions",
                stated: context.caps.max_regions,
            }
            .explain(cause)
        })?;
        let keys =
            RegionKeys { local_key, local_address: address, remote_key, remote_address: address };
        let needs_barrier = context.is_siw() && options.access.contains(Access::WRITE);
        Ok(Box::new(CardRegion {
            mr,
            keys,
            needs_barrier,
            len: len as u64,
            domain: self.0.clone(),
        }))
    }

    fn create_window(&self, kind: WindowKind) -> Result<Box<dyn Window>> {
        Ok(Box::new(CardWindow::new(&self.0, kind)?))
    }
}

/// Fails unless [`CardRegion::deregister`] will be able to wait out siw's last write.
fn require_barrier() -> Result<()> {
    if membarrier_query().contains_command(MembarrierCommand::Global) {
        return Ok(());
    }
    let message =
        "a peer's writes could not be ended for certain, as the kernel refuses `membarrier`";
    Err(Error::new(ErrorKind::Unsupported, message).with_help(
        "boot without `nohz_full`, allow that call in the seccomp filter, or use `soft`",
    ))
}

pub(crate) fn remote_flags(access: Access) -> u32 {
    [
        (Access::READ, IBV_ACCESS_REMOTE_READ),
        (Access::WRITE, IBV_ACCESS_REMOTE_WRITE),
        (Access::ATOMIC, IBV_ACCESS_REMOTE_ATOMIC),
    ]
    .into_iter()
    .filter_map(|(right, flag)| access.contains(right).then_some(flag))
    .sum()
}

pub(crate) struct CardRegion {
    pub(crate) mr: Owned<Mr>,
    keys: RegionKeys,
    /// A peer's write may go on landing after its key has ended, until a barrier has passed.
    needs_barrier: bool,
    pub(crate) len: u64,
    pub(crate) domain: Arc<SharedPd>,
}

impl fmt::Debug for CardRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "region of {} in a {:?}", ByteSize(self.len), self.domain)
    }
}

// SAFETY: the kernel returns from a deregistration only once the device has dropped the key.
// siw may still be answering a read that it had begun, which changes no memory.
unsafe impl Region for CardRegion {
    fn keys(&self) -> RegionKeys {
        self.keys
    }

    fn deregister(&mut self) -> Result<()> {
        self.mr.destroy().map_err(|cause| {
            Error::os(format!("cannot deregister a {self:?}"), cause)
                .with_help("unbind or free the windows that are bound to it first")
        })?;
        // The barrier takes milliseconds. With no QP in the PD, no write can be under way.
        if self.needs_barrier && Arc::strong_count(&self.domain.queue_pairs) > 1 {
            // siw checks the key for each piece of a write, but does not wait for the piece that it
            // is copying. It copies with preemption off, which this waits out on every processor.
            membarrier(MembarrierCommand::Global).map_err(|cause| {
                Error::os(format!("cannot wait for a peer's last write to a {self:?}"), cause)
            })?;
        }
        self.needs_barrier = false;
        Ok(())
    }
}

impl Drop for CardRegion {
    fn drop(&mut self) {
        let _ = self.deregister();
    }
}
