//! PDs, MRs and MWs, which on `soft` are handles on entries of the key table. No MR is pinned.
//! The module's only system calls map a dma-buf.

use std::{any::Any, os::fd::BorrowedFd, ptr, sync::Arc};

use pinwise_base::{ByteSize, racy};
use pinwise_verbs::{
    Access, Binding, Domain, Error, ErrorKind, Pay, Region, RegionKeys, RegionOptions, Result,
    Source, Window, WindowKind,
};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::{
    gpu::{self, Lanes},
    keys::{Bind, Grant, KeyTable},
};

#[derive(Debug)]
pub(crate) struct SoftDomain {
    table: Arc<KeyTable>,
    id: u64,
}

impl SoftDomain {
    pub(crate) fn new(table: Arc<KeyTable>) -> Self {
        Self { id: table.serial(), table }
    }

    /// The number of a domain, which must be of the device that owns `table`.
    pub(crate) fn id_of(domain: &dyn Domain, table: &Arc<KeyTable>) -> Result<u64> {
        match (domain as &dyn Any).downcast_ref::<Self>() {
            Some(domain) if Arc::ptr_eq(&domain.table, table) => Ok(domain.id),
            _ => Err(Error::invalid_input("the protection domain belongs to another device")),
        }
    }

    /// Issues the key of a region whose first byte is at `start`, and which peers know by `natural`
    /// unless an address was chosen.
    fn add_region(
        &self,
        start: usize,
        natural: u64,
        len: usize,
        options: &RegionOptions,
        means: Means,
    ) -> Result<Box<dyn Region>> {
        let address = options.address.unwrap_or(natural);
        if address.checked_add(len as u64 - 1).is_none() {
            let size = ByteSize::from(len);
            return Err(Error::invalid_input(format!(
                "a region of {size} at {address:#x} would wrap around"
            )));
        }
        let access = options.access;
        let domain = self.id;
        let grant = Grant { start, address, len: len as u64, access, domain, qp: None };
        let key = self.table.add_region(grant, options.bindable.then_some(most_rights(options)));
        let keys = RegionKeys {
            local_key: key,
            local_address: start as u64,
            remote_key: key,
            remote_address: address,
        };
        Ok(Box::new(SoftRegion { table: Arc::clone(&self.table), keys, live: true, means }))
    }
}

fn most_rights(options: &RegionOptions) -> Access {
    if options.read_only { Access::READ } else { Access::all() }
}

fn check_region(len: usize, options: &RegionOptions) -> Result<()> {
    if len == 0 {
        return Err(Error::invalid_input("cannot register an empty range"));
    }
    if !most_rights(options).contains(options.access) {
        let message = "a read-only region cannot grant remote writes or atomics";
        return Err(Error::invalid_input(message));
    }
    Ok(())
}

/// What a region holds in order to reach its memory.
#[derive(Debug, Default)]
struct Means {
    _mapping: Option<Mapping>,
    _lanes: Option<Arc<Lanes>>,
}

// SAFETY: peers reach memory only through `KeyGuard::resolve`, which checks the key, the domain,
// the rights and the bounds that are recorded here.
unsafe impl Domain for SoftDomain {
    unsafe fn register(
        &self,
        source: Source<'_>,
        len: usize,
        options: &RegionOptions,
    ) -> Result<Box<dyn Region>> {
        check_region(len, options)?;
        let (start, mapping) = match source {
            Source::Address { start, host_accessible: true } => {
                (start.as_ptr().expose_provenance(), None)
            }
            Source::Address { .. } => {
                let message = "the soft device cannot register memory that the processor cannot \
                               reach, as the processor moves its bytes";
                return Err(Error::new(ErrorKind::Unsupported, message)
                    .with_help("use an RDMA card, or for a GPU `Exposed::from_gpu`"));
            }
            Source::DmaBuf { fd, offset } => {
                let mapping = Mapping::new(fd, offset, len, options.read_only)?;
                (mapping.start + mapping.len - len, Some(mapping))
            }
        };
        let means = Means { _mapping: mapping, _lanes: None };
        self.add_region(start, start as u64, len, options, means)
    }

    unsafe fn register_staged(
        &self,
        address: u64,
        len: usize,
        options: &RegionOptions,
        pay: Pay<'_>,
    ) -> Result<Box<dyn Region>> {
        check_region(len, options)?;
        let (start, gpu) = gpu::tag(address, len)?;
        let lanes = self.table.gpu_staging.reserve(gpu, pay)?;
        self.add_region(start, address, len, options, Means { _mapping: None, _lanes: Some(lanes) })
    }

    fn create_window(&self, kind: WindowKind) -> Result<Box<dyn Window>> {
        let table = Arc::clone(&self.table);
        Ok(Box::new(SoftWindow { id: table.add_window(), table, domain: self.id, kind }))
    }
}

/// A range of a dma-buf, mapped from the start of its first page.
#[derive(Debug)]
struct Mapping {
    start: usize,
    len: usize,
}

impl Mapping {
    fn new(fd: BorrowedFd<'_>, offset: u64, len: usize, read_only: bool) -> Result<Self> {
        let size = rustix::fs::fstat(fd).map_err(|e| Error::os("cannot size the dma-buf", e))?;
        let size = size.st_size as u64;
        if offset.checked_add(len as u64).is_none_or(|end| end > size) {
            return Err(Error::invalid_input(format!(
                "cannot register {len} bytes at offset {offset} of a dma-buf of {size} bytes"
            )));
        }
        // The descriptor may be a file's, which someone can truncate under the mapping.
        racy::catch_bus_errors()?;
        let slack = offset % rustix::param::page_size() as u64;
        let len = len + slack as usize;
        let rights = if read_only { ProtFlags::READ } else { ProtFlags::READ | ProtFlags::WRITE };
        // SAFETY: a new mapping at an address of the kernel's choosing replaces nothing.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, rights, MapFlags::SHARED, fd, offset - slack) };
        let start = start.map_err(|cause| {
            Error::os("cannot map the dma-buf, which the soft device must do to use it", cause)
                .with_kind(ErrorKind::Unsupported)
                .with_help("export a buffer that the processor can map, or use an RDMA card")
        })?;
        Ok(Self { start: start.expose_provenance(), len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is our own mapping, and its region's keys have been revoked.
        let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.start), self.len) };
    }
}

#[derive(Debug)]
struct SoftRegion {
    table: Arc<KeyTable>,
    keys: RegionKeys,
    live: bool,
    means: Means,
}

// SAFETY: `KeyTable::remove_region` returns only when no guard can be using the key, and a frame
// that is partly placed or sent resolves its key again in each turn.
unsafe impl Region for SoftRegion {
    fn keys(&self) -> RegionKeys {
        self.keys
    }

    fn deregister(&mut self) -> Result<()> {
        if self.live {
            self.table.remove_region(self.keys.local_key, false).map_err(|windows| {
                Error::invalid_input(format!(
                    "cannot deregister a region with {windows} window(s) bound to it"
                ))
            })?;
            self.live = false;
            // Only now is it certain that no engine is using them.
            self.means = Means::default();
        }
        Ok(())
    }
}

impl Drop for SoftRegion {
    fn drop(&mut self) {
        if self.live {
            // Forced, it cannot fail.
            let _ = self.table.remove_region(self.keys.local_key, true);
        }
    }
}

#[derive(Debug)]
struct SoftWindow {
    table: Arc<KeyTable>,
    id: u64,
    domain: u64,
    kind: WindowKind,
}

// SAFETY: freeing, binding again and invalidating all revoke the former key as a region's is.
unsafe impl Window for SoftWindow {
    fn kind(&self) -> WindowKind {
        self.kind
    }

    fn deallocate(&mut self) -> Result<()> {
        self.table.remove_window(self.id);
        Ok(())
    }
}

impl Drop for SoftWindow {
    fn drop(&mut self) {
        self.table.remove_window(self.id);
    }
}

/// Chooses the key of a binding on a queue pair of `domain`. The rest is checked when it is
/// carried out.
pub(crate) fn prepare_bind(
    table: &Arc<KeyTable>,
    domain: u64,
    window: &dyn Window,
    binding: &Binding<'_>,
) -> Result<Bind> {
    let window = (window as &dyn Any)
        .downcast_ref::<SoftWindow>()
        .filter(|window| Arc::ptr_eq(&window.table, table) && window.domain == domain)
        .ok_or_else(|| Error::invalid_input("the window belongs to another domain"))?;
    let region = (binding.region as &dyn Any)
        .downcast_ref::<SoftRegion>()
        .filter(|region| Arc::ptr_eq(&region.table, table))
        .ok_or_else(|| Error::invalid_input("the region belongs to another device"))?;
    Ok(Bind {
        window: window.id,
        kind: window.kind,
        key: table.issue(),
        region: region.keys.local_key,
        offset: binding.offset,
        len: binding.len,
        access: binding.access,
    })
}
