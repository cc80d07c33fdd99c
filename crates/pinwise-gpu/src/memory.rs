//! A range of a GPU's memory: allocated here or handed over, copied, and exported as a dma-buf.
//!
//! The processor never follows its address. Every access is a copy by the driver.

use std::{
    ffi::c_uint,
    fmt,
    ops::Range,
    os::fd::{FromRawFd, OwnedFd},
    sync::{Arc, Mutex},
};

use pinwise_base::{ByteSize, Error, ErrorKind, Result};
use rustix::io::{FdFlags, fcntl_setfd};

use crate::{
    Gpu,
    driver::{ATTRIBUTE_SYNC_MEMOPS, CUDA_HANDLE_DMA_BUF, Specific},
};

/// A card maps a GPU's memory in pages of this size, so an allocation is a multiple of it.
const GPU_PAGE: usize = 64 << 10;

/// A range of a GPU's memory. Clones and slices share it, and the last of them lets it go.
///
/// Copies do not wait for the program's kernels, just as a card does not. Synchronise the stream
/// that fills the memory before it is read or sent.
#[derive(Clone)]
pub struct GpuMemory {
    gpu: Gpu,
    address: u64,
    len: usize,
    /// It is only ever dropped. The mutex makes it `Sync`.
    _owner: Arc<Mutex<dyn Send>>,
}

/// A GPU's memory as a dma-buf.
#[derive(Debug)]
#[non_exhaustive]
pub struct DmaBuf {
    /// The dma-buf.
    pub fd: OwnedFd,
    /// Where the memory starts in it.
    pub offset: u64,
}

struct Allocation {
    gpu: Gpu,
    address: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and nothing refers to it any more.
        let _ = self.gpu.call("free memory of", |driver| unsafe { (driver.free)(self.address) });
    }
}

impl Gpu {
    /// Allocates `len` bytes of zeros (`cuMemAlloc`, `hipMalloc`). No budget counts them.
    #[doc(alias("cuMemAlloc", "hipMalloc"))]
    pub fn allocate(self, len: usize) -> Result<GpuMemory> {
        let size = ByteSize::from(len);
        let rounded = len.checked_next_multiple_of(GPU_PAGE).filter(|_| len > 0);
        let rounded = rounded
            .ok_or_else(|| Error::invalid_input(format!("cannot allocate {size} on {self}")))?;
        let mut address = 0;
        // SAFETY: `address` is a place for a device pointer.
        self.call(format_args!("allocate {size} on"), |driver| unsafe {
            (driver.allocate)(&raw mut address, rounded)
        })?;
        let allocation = Allocation { gpu: self, address };
        // The driver hands out what this process freed as it was, and a peer may come to read it.
        // SAFETY: the range is the new allocation.
        self.run("clear memory of", |driver, stream| unsafe {
            (driver.fill)(address, 0, rounded, stream)
        })?;
        Ok(GpuMemory::new(self, address, len, allocation))
    }
}

impl GpuMemory {
    fn new(gpu: Gpu, address: u64, len: usize, owner: impl Send + 'static) -> Self {
        // CUDA otherwise lets a "synchronous" copy return before its bytes are on the device, which
        // only CUDA's own later work would wait for. Memory from `cuMemMap` refuses the setting.
        if let Specific::Cuda { set_attribute, .. } = gpu.driver().specific {
            let on: c_uint = 1;
            // SAFETY: the attribute is a boolean, and the address is not followed.
            let _ = gpu.call("mark memory of", |_| unsafe {
                set_attribute((&raw const on).cast(), ATTRIBUTE_SYNC_MEMOPS, address)
            });
        }
        Self { gpu, address, len, _owner: Arc::new(Mutex::new(owner)) }
    }

    /// Takes on `len` bytes at a device pointer, such as a tensor's. `owner` is dropped, on any
    /// thread, once no clone, slice or registration refers to them, or on failure.
    ///
    /// It fails unless the first and the last byte are in the memory of one GPU.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the range stays allocated, and may be read and written.
    pub unsafe fn from_raw(address: u64, len: usize, owner: impl Send + 'static) -> Result<Self> {
        let last = (len as u64).checked_sub(1).and_then(|rest| address.checked_add(rest));
        let gpu = Gpu::of_pointer(address);
        match gpu.filter(|_| last.and_then(Gpu::of_pointer) == gpu) {
            Some(gpu) => Ok(Self::new(gpu, address, len, owner)),
            None => Err(Error::invalid_input(format!(
                "the {len} bytes at {address:#x} are not a range of one GPU's memory"
            ))
            .with_help("pinned and managed memory count as the host's")),
        }
    }

    /// The GPU that it is on.
    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// The device pointer to its first byte, for kernels.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its length.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it is an empty slice.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of `len` bytes at `offset`, if they lie within it.
    fn locate(&self, offset: usize, len: usize) -> Result<u64> {
        if offset.checked_add(len).is_some_and(|end| end <= self.len) {
            return Ok(self.address + offset as u64);
        }
        Err(Error::invalid_input(format!(
            "{len} bytes at {offset} do not lie within the {} bytes there are",
            self.len
        )))
    }

    /// A range of it, which keeps all of it allocated.
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        let len = range.end.checked_sub(range.start).ok_or_else(|| {
            Error::invalid_input(format!("the range {range:?} ends before it starts"))
        })?;
        Ok(Self { address: self.locate(range.start, len)?, len, ..self.clone() })
    }

    /// Copies the bytes at `offset` into `out`.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let address = self.locate(offset, out.len())?;
        // SAFETY: the range was checked, and we hold its owner.
        if out.is_empty() { Ok(()) } else { unsafe { self.gpu.read(address, out) } }
    }

    /// Copies `bytes` to `offset`, and waits until they are there.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let address = self.locate(offset, bytes.len())?;
        // SAFETY: the range was checked, and we hold its owner.
        if bytes.is_empty() { Ok(()) } else { unsafe { self.gpu.write(address, bytes) } }
    }

    /// Exports it as a dma-buf, which covers at least every page that it touches.
    #[doc(alias("cuMemGetHandleForAddressRange", "hsa_amd_portable_export_dmabuf"))]
    pub fn export(&self) -> Result<DmaBuf> {
        let gpu = self.gpu;
        let mut fd = -1;
        let mut offset = 0;
        let unsupported = |why| {
            let message = format!("cannot export a dma-buf of {gpu}: {why}");
            Err(Error::new(ErrorKind::Unsupported, message)
                .with_help("use a later driver; ROCm also needs a kernel with CONFIG_PCI_P2PDMA"))
        };
        match gpu.driver().specific {
            Specific::Cuda { export: Some(export), .. } => {
                // CUDA takes only whole pages of the host's size.
                let page = rustix::param::page_size();
                offset = self.address % page as u64;
                let start = self.address - offset;
                let len = (offset as usize + self.len).next_multiple_of(page);
                // SAFETY: this kind of handle is an `int`, and the flags must be 0.
                gpu.call("export a dma-buf of", |_| unsafe {
                    export((&raw mut fd).cast(), start, len, CUDA_HANDLE_DMA_BUF, 0)
                })?;
            }
            Specific::Rocm { export: Some(export), .. } => {
                // SAFETY: `fd` and `offset` are places of the right types.
                let code = unsafe { export(self.address, self.len, &raw mut fd, &raw mut offset) };
                // The codes are HSA's, which HIP cannot name.
                if code != 0 {
                    return unsupported(format!("HSA status {code:#x}"));
                }
            }
            _ => return unsupported(format!("this version of {} has no such call", gpu.vendor())),
        }
        // SAFETY: the call succeeded, so the descriptor is open and ours.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        // A child process that inherited it would keep the memory allocated.
        fcntl_setfd(&fd, FdFlags::CLOEXEC).map_err(|e| Error::os("cannot use the dma-buf", e))?;
        Ok(DmaBuf { fd, offset })
    }
}

impl fmt::Debug for GpuMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:#x} on {}", ByteSize::from(self.len), self.address, self.gpu)
    }
}
