//! Memory that the library did not allocate: vectors, mapped files, dma-bufs and raw pointers.
//!
//! Each constructor puts the memory's owner behind a slot, which drops it only after its MRs have
//! ended. The `unsafe` code here decides what the processor may do with the bytes.

use std::{
    cell::UnsafeCell,
    fs::File,
    mem::ManuallyDrop,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    panic::{self, AssertUnwindSafe},
    ptr::NonNull,
    sync::Arc,
};

use pinwise_base::racy;
use pinwise_verbs::Source;

use super::{
    Buffer, Exposed, Frozen, RegionOptions,
    mapping::Mapping,
    registration::Residency,
    slot::{AccessKind, Backing, SlotRef},
};
use crate::{Access, Domain, Error, Result, page_size};

/// Keeps a value in one place, untouched, until it is dropped.
///
/// The cell lets its bytes be borrowed mutably through the `Arc`. `ManuallyDrop` lets its drop run
/// inside `catch_unwind`.
pub(super) struct Kept<T> {
    owner: ManuallyDrop<UnsafeCell<T>>,
    residency: Residency,
}

impl<T> Drop for Kept<T> {
    /// The last reference often goes while a worker is halfway through a batch of completions,
    /// where a panic in the owner's `Drop` would lose the rest. So that panic ends here, once the
    /// hook has shown it.
    fn drop(&mut self) {
        // SAFETY: the value is not used again.
        let drop_owner = AssertUnwindSafe(|| unsafe { ManuallyDrop::drop(&mut self.owner) });
        drop(panic::catch_unwind(drop_owner));
    }
}

// SAFETY: once shared, the value is never reached again except to be dropped.
unsafe impl<T: Send> Sync for Kept<T> {}

impl<T: Send> Backing for Kept<T> {
    // No mapping was charged for these bytes, so registering them is.
    fn residency(&self) -> Option<&Residency> {
        Some(&self.residency)
    }
}

/// A dma-buf has no address in this process. Its descriptor is kept for further MRs.
struct DmaBuf {
    fd: OwnedFd,
    offset: u64,
}

impl Backing for DmaBuf {
    fn dma_buf(&self) -> Option<(BorrowedFd<'_>, u64)> {
        Some((self.fd.as_fd(), self.offset))
    }
}

pub(super) fn keep<T: Send>(owner: T) -> Arc<Kept<T>> {
    let owner = ManuallyDrop::new(UnsafeCell::new(owner));
    Arc::new(Kept { owner, residency: Residency::default() })
}

/// The only reference to a new slot over `owner`'s bytes.
fn read_only_slot(owner: impl AsRef<[u8]> + Send + 'static) -> SlotRef {
    let backing = keep(owner);
    // SAFETY: as in `Buffer::from_owner`, for a shared borrow.
    unsafe {
        let bytes = NonNull::from((*backing.owner.get()).as_ref());
        SlotRef::new(bytes.cast(), bytes.len(), AccessKind::ReadOnly, backing)
    }
}

impl Buffer {
    /// Takes over any owner of bytes, such as a `Vec` or a `memmap2::MmapMut`, with no copy. The
    /// owner is dropped with the buffer. [Register](Self::register) the buffer before posting it.
    pub fn from_owner(owner: impl AsMut<[u8]> + Send + 'static) -> Self {
        // The owner moves to the heap before it is borrowed, as its bytes may lie within it, like
        // an array's.
        let backing = keep(owner);
        // SAFETY: nothing else has the owner. It never moves and is not touched again, so this one
        // borrow of its bytes lasts until the slot drops it.
        unsafe {
            let bytes = NonNull::from((*backing.owner.get()).as_mut());
            Self::from_slot_unchecked(SlotRef::new(
                bytes.cast(),
                bytes.len(),
                AccessKind::Private,
                backing,
            ))
        }
    }
}

/// The vector's length becomes the buffer's length and capacity.
impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self::from_owner(bytes)
    }
}

impl Frozen {
    /// Takes over any owner of read-only bytes, such as a `bytes::Bytes` or a `memmap2::Mmap`, with
    /// no copy, and registers them with `domain`. The owner is dropped with the last reference, or
    /// on failure.
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + 'static, domain: &Domain) -> Result<Self> {
        let mut slot = read_only_slot(owner);
        // An empty piece makes no SGE, and so needs no MR.
        if slot.len() > 0 {
            // No local write access: the kernel would refuse to pin a read-only mapping for
            // writing.
            let options = RegionOptions::new().resolve(Access::empty(), true);
            // SAFETY: the slot is new, and ends the registration before it drops the owner. The
            // device only reads, and peers are granted nothing.
            unsafe {
                let registration = slot.register(domain, slot.range(slot.len()), options)?;
                slot.get_unchecked_mut().push(registration);
            }
        }
        Ok(Self::new(slot))
    }
}

/// With no copy, and with no MR. [`Frozen::from_owner`] makes one.
impl From<bytes::Bytes> for Frozen {
    fn from(bytes: bytes::Bytes) -> Self {
        Self::new(read_only_slot(bytes))
    }
}

/// With an empty `access`, each of these registers memory for this process's own requests alone.
impl Exposed {
    /// Maps `len` bytes of `file` from `offset` and exposes them. Changes reach the file, and
    /// others' changes to the file show here. It is writable if `file` was opened for writing.
    ///
    /// If someone truncates the file, a copy, load or store of the lost part is an error, and a
    /// request or a peer that reaches it fails its connection. For that, the first call installs a
    /// handler of `SIGBUS`, which passes every other fault on to the former one.
    ///
    /// Cards may refuse to pin writable pages of a disk's file system, unless
    /// [on demand](RegionOptions::on_demand).
    pub fn map_file(
        file: &File,
        offset: u64,
        len: usize,
        domain: &Domain,
        access: Access,
        options: RegionOptions,
    ) -> Result<Self> {
        let failed = |cause| Error::os("cannot map the file", cause);
        let status = rustix::fs::fstat(file).map_err(failed)?;
        let writable =
            rustix::fs::fcntl_getfl(file).map_err(failed)?.contains(rustix::fs::OFlags::RDWR);
        let refuse = |why: &str| Error::invalid_input(format!("cannot map the file: {why}"));
        if len == 0 {
            return Err(refuse("its length is 0"));
        }
        let size = status.st_size as u64;
        // `mmap` takes a range beyond the end of the file, and faults only when that is touched.
        if offset.saturating_add(len as u64) > size {
            return Err(refuse(&format!("it has {size} bytes, not {len} from offset {offset}")));
        }
        if !writable && access.intersects(Access::WRITE | Access::ATOMIC) {
            return Err(refuse("peers are to write it, but it was opened read-only"));
        }
        // hugetlbfs maps only whole huge pages, and gives their size as that of its blocks.
        let unit = (status.st_blksize as usize).max(1).next_multiple_of(page_size());
        // A mapping starts at a multiple of the unit, so it has these bytes before those asked for.
        let lead = (offset % unit as u64) as usize;
        let from = offset - lead as u64;
        let mapped = (lead + len).next_multiple_of(unit);
        racy::catch_bus_errors()?;
        let mapping = Mapping::file(file.as_fd(), from, mapped, writable).map_err(failed)?;
        // SAFETY: the mapping is longer than `lead`.
        let start = unsafe { mapping.start().add(lead) };
        // Never `Private`: other processes can change a file's pages under a `&mut [u8]`.
        let access_kind = if writable { AccessKind::Shared } else { AccessKind::ReadOnly };
        let source = Source::Address { start, host_accessible: true };
        // SAFETY: the new slot owns the mapping, and neither access kind lets it be borrowed.
        unsafe {
            let mut slot = SlotRef::new(start, len, access_kind, keep(mapping));
            // A driver's own copy of a page that was truncated away would end the process.
            slot.get_unchecked_mut().never_inline = true;
            Ok(Self::new(slot, source, domain, access, options)?)
        }
    }

    /// Exposes a dma-buf as an MR (`ibv_reg_dmabuf_mr`).
    ///
    /// The MR covers `len` bytes from `offset`, in memory such as a GPU's memory. Copies, loads and
    /// file I/O fail on it, as the processor may be unable to reach it. Peers name its first byte
    /// by the [chosen address](RegionOptions::address), or else by [`remote`](Self::remote).
    /// Needs [`Features::DMA_BUF`](crate::Features::DMA_BUF). A copy of the descriptor stays open.
    ///
    /// # Safety
    ///
    /// Until the last clone is dropped and no request refers to it, no Rust reference exists to
    /// that range through any mapping of the dma-buf.
    ///
    /// If it is posted as a receive on mlx5, `MLX5_SCATTER_TO_CQE=0` is set in the environment: the
    /// driver otherwise has the processor store short messages.
    #[doc(alias("ibv_reg_dmabuf_mr", "GPUDirect"))]
    pub unsafe fn from_dma_buf(
        fd: impl AsFd,
        offset: u64,
        len: usize,
        domain: &Domain,
        access: Access,
        options: RegionOptions,
    ) -> Result<Self> {
        let source = Source::DmaBuf { fd: fd.as_fd(), offset };
        let kept = fd.as_fd().try_clone_to_owned();
        let kept = kept.map_err(|cause| Error::os("cannot keep the dma-buf open", cause))?;
        let backing = Arc::new(DmaBuf { fd: kept, offset });
        // SAFETY: the pointer of an `AccessKind::Device` slot is never followed, the region keeps
        // the dma-buf alive, and the caller rules out references.
        Ok(unsafe {
            let slot = SlotRef::new(NonNull::dangling(), len, AccessKind::Device, backing);
            Self::new(slot, source, domain, access, options)?
        })
    }

    /// Exposes memory by its address, as `ibv_reg_mr` does.
    ///
    /// `owner` is dropped once no device can reach the memory: let it free the memory, or tell you
    /// that you may.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, `memory` stays mapped, initialised and writable, and no Rust
    /// reference to it exists.
    #[doc(alias = "ibv_reg_mr")]
    pub unsafe fn from_raw(
        memory: NonNull<[u8]>,
        owner: impl Send + 'static,
        domain: &Domain,
        access: Access,
        options: RegionOptions,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::adopt(memory, AccessKind::Shared, keep(owner), domain, access, options) }
    }

    /// Takes on memory by its address with no MR yet, as [`Buffer::share`] does for a buffer.
    /// [Expose](Self::expose) it through any number of cards. Unless it `is_writable`, neither the
    /// processor nor a device writes it.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, `memory` stays mapped and initialised. If it `is_writable`, it may be
    /// written and no Rust reference to it exists. Otherwise no mutable one does.
    pub unsafe fn share_raw(
        memory: NonNull<[u8]>,
        is_writable: bool,
        owner: impl Send + 'static,
    ) -> Self {
        let access_kind = if is_writable { AccessKind::Shared } else { AccessKind::ReadOnly };
        // SAFETY: the caller's promise, and the new slot has no MR through which a peer reaches it.
        unsafe {
            Self::unregistered(SlotRef::new(memory.cast(), memory.len(), access_kind, keep(owner)))
        }
    }

    /// Whether it may be written. A file that was opened read-only may not, for one.
    pub fn is_writable(&self) -> bool {
        self.span().slot.access_kind != AccessKind::ReadOnly
    }

    /// Exposes a device's memory by its address, as an MR (`ibv_reg_mr`).
    ///
    /// It is as [`from_raw`](Self::from_raw), for an address that a card can reach and the
    /// processor cannot, such as a GPU's with a peer-memory driver. Copies, loads and file I/O fail
    /// on it, it is never sent inline, and `soft` refuses it. For CUDA and ROCm,
    /// [`from_gpu`](Self::from_gpu) does more.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, `memory` stays allocated, and no Rust reference to it exists.
    ///
    /// If it is posted as a receive on mlx5, `MLX5_SCATTER_TO_CQE=0` is set in the environment: the
    /// driver otherwise has the processor store short messages.
    #[doc(alias = "ibv_reg_mr")]
    pub unsafe fn from_device_pointer(
        memory: NonNull<[u8]>,
        owner: impl Send + 'static,
        domain: &Domain,
        access: Access,
        options: RegionOptions,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::adopt(memory, AccessKind::Device, keep(owner), domain, access, options) }
    }

    /// # Safety
    ///
    /// `backing` keeps `memory` usable as `access_kind` says, and no Rust reference to it exists
    /// meanwhile.
    unsafe fn adopt(
        memory: NonNull<[u8]>,
        access_kind: AccessKind,
        backing: Arc<dyn Backing>,
        domain: &Domain,
        access: Access,
        options: RegionOptions,
    ) -> Result<Self> {
        let start = memory.cast();
        let source = Source::Address { start, host_accessible: access_kind != AccessKind::Device };
        // SAFETY: the caller's promise, and the slot is new.
        Ok(unsafe {
            Self::new(
                SlotRef::new(start, memory.len(), access_kind, backing),
                source,
                domain,
                access,
                options,
            )?
        })
    }
}
