//! Memory on its way to being registered.
//!
//! This is the crate's only `unsafe` code. It passes a caller's promise about a raw pointer on to the
//! memory core, and asks the kernel where pages lie.

use std::{
    fmt,
    ptr::{self, NonNull},
};

use pinwise::{
    Access, Buffer, Domain, Error, Exposed, RegionOptions, Result,
    gpu::{Gpu, GpuMemory},
};

/// Host or GPU memory to [register](crate::Engine::register). It converts from a `Vec<u8>`, a
/// [`Buffer`], an [`Exposed`] such as a mapped file, and a [`GpuMemory`].
pub struct Memory {
    pub(crate) source: Source,
    pub(crate) is_writable: bool,
    pub(crate) access: Option<Access>,
}

#[derive(Clone)]
pub(crate) enum Source {
    Host(Exposed),
    Gpu(GpuMemory),
}

impl Memory {
    /// Takes on `len` bytes at a host's or a GPU's pointer, and finds out which it is. `owner` is dropped
    /// once no device can reach them, or on failure.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the range stays allocated, initialised and writable, and no Rust
    /// reference to it exists.
    pub unsafe fn from_raw(address: u64, len: usize, owner: impl Send + 'static) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::adopt(address, len, true, owner) }
    }

    /// As [`from_raw`](Self::from_raw), for memory that is only sent, or leased for reading.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the range stays allocated and initialised, and no mutable Rust reference
    /// to it exists.
    pub unsafe fn from_raw_read_only(
        address: u64,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::adopt(address, len, false, owner) }
    }

    /// # Safety
    ///
    /// That of [`from_raw`](Self::from_raw) if it `is_writable`, and else of the read-only form.
    unsafe fn adopt(
        address: u64,
        len: usize,
        is_writable: bool,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let fits = address.checked_add(len as u64).is_some_and(|end| isize::try_from(end).is_ok());
        let start = NonNull::new(ptr::with_exposed_provenance_mut::<u8>(address as usize));
        let Some(start) = start.filter(|_| fits) else {
            return Err(Error::invalid_input(format!("{len} bytes at {address:#x} are no memory")));
        };
        let source = if Gpu::of_pointer(address).is_some() {
            // SAFETY: the caller's promise. A region that is not writable never writes, nor lets a peer.
            Source::Gpu(unsafe { GpuMemory::from_raw(address, len, owner)? })
        } else {
            let memory = NonNull::slice_from_raw_parts(start, len);
            // SAFETY: the caller's promise.
            Source::Host(unsafe { Exposed::share_raw(memory, is_writable, owner) })
        };
        Ok(Self { source, is_writable, access: None })
    }

    /// The most that its leases may allow: by default reading, and writing if it is writable. With
    /// `Access::empty()` it serves only this end's own transfers, and no card has a remote right to it.
    #[must_use]
    pub fn access(self, access: Access) -> Self {
        Self { access: Some(access), ..self }
    }
}

impl Source {
    pub(crate) fn is_on_gpu(&self) -> bool {
        match self {
            Self::Host(memory) => memory.gpu_path().is_some(),
            Self::Gpu(_) => true,
        }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Host(memory) => memory.len(),
            Self::Gpu(memory) => memory.len(),
        }
    }

    /// An MR of all of it.
    pub(crate) fn expose(&self, domain: &Domain, access: Access) -> Result<Exposed> {
        match self {
            Self::Host(memory) => memory.expose(domain, access),
            Self::Gpu(memory) => Exposed::from_gpu(memory, domain, access, RegionOptions::new()),
        }
    }
}

/// The NUMA node of the host's page at `address`.
pub(crate) fn numa_node(address: u64) -> Option<u32> {
    /// `MPOL_F_NODE | MPOL_F_ADDR`.
    const NODE_OF_ADDRESS: usize = 3;
    let mut node: libc::c_int = -1;
    // SAFETY: the kernel writes one `int` and no mask, and fails for an address that is not mapped.
    let status = unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut node,
            0usize,
            0usize,
            address as usize,
            NODE_OF_ADDRESS,
        )
    };
    u32::try_from(node).ok().filter(|_| status == 0)
}

/// With no copy. [`Region::into_buffer`](crate::Region::into_buffer) gives the bytes back.
impl From<Vec<u8>> for Memory {
    fn from(bytes: Vec<u8>) -> Self {
        Buffer::from(bytes).into()
    }
}

impl From<Buffer> for Memory {
    fn from(buffer: Buffer) -> Self {
        buffer.share().into()
    }
}

/// An rkey that it has already stays open, and no lease governs that.
impl From<Exposed> for Memory {
    fn from(memory: Exposed) -> Self {
        let is_writable = memory.is_writable();
        Self { source: Source::Host(memory), is_writable, access: None }
    }
}

impl From<GpuMemory> for Memory {
    fn from(memory: GpuMemory) -> Self {
        Self { source: Source::Gpu(memory), is_writable: true, access: None }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("len", &self.source.len()).finish_non_exhaustive()
    }
}
