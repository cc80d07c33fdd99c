//! Registers a GPU's memory, in whichever way the device can reach it.

use std::{num::NonZeroUsize, os::fd::AsFd, ptr::NonNull, sync::Arc};

use pinwise_verbs::Source;

use super::{
    Exposed, RegionOptions,
    foreign::keep,
    slot::{AccessKind, Backing, SlotRef},
};
use crate::{
    Access, Domain, Error, ErrorKind, Features, Result,
    gpu::{GpuMemory, GpuPath, Vendor},
};

/// The backing of a slot in a GPU's memory.
pub(super) struct OnGpu {
    pub(super) memory: GpuMemory,
    pub(super) path: GpuPath,
    /// A clone that is dropped last, so that a panic in the owner's `Drop` is contained.
    _kept: Arc<dyn Backing>,
}

impl Backing for OnGpu {
    fn gpu(&self) -> Option<&OnGpu> {
        Some(self)
    }
}

/// What makes a path work.
fn remedy(vendor: Vendor, path: GpuPath) -> &'static str {
    match (path, vendor) {
        (GpuPath::DmaBuf, Vendor::Cuda) => {
            "for dma-buf, use NVIDIA's open kernel modules, CUDA 11.7 and Linux 5.12 or later ones, \
             and an rdma-core whose library for this card has it: 34 for mlx5, later for others"
        }
        (GpuPath::DmaBuf, _) => {
            "for dma-buf, use a recent ROCm, a kernel with CONFIG_PCI_P2PDMA and \
             CONFIG_DMABUF_MOVE_NOTIFY, and an rdma-core whose library for this card has it: 34 for \
             mlx5, later for others"
        }
        (GpuPath::PeerMemory, Vendor::Cuda) => {
            "for peer memory, run `modprobe nvidia-peermem`, which needs the RDMA modules of \
             MLNX_OFED or DOCA"
        }
        (GpuPath::PeerMemory, _) => {
            "for peer memory, use ROCm's amdgpu-dkms with the RDMA modules of the card's vendor"
        }
        (GpuPath::Staged, _) => "a card takes a dma-buf or peer memory, and `soft` only stages",
    }
}

/// Whether another path might do better. A lack of budget or a bad argument is the same on each.
fn is_path_to_blame(error: &Error) -> bool {
    error.limit().is_none()
        && error.kind() != ErrorKind::OverBudget
        && (error.kind() != ErrorKind::InvalidInput || error.raw_os_error().is_some())
}

impl Exposed {
    /// Registers a GPU's memory as an MR. It stays allocated until that has ended.
    ///
    /// A card is tried with a dma-buf and then with peer memory, and if neither works the error
    /// says what each needs. `soft` stages it. [`gpu_path`](Self::gpu_path) says which it was.
    /// Register the same memory once for each device, or a [slice](GpuMemory::slice) of it for an
    /// rkey that opens nothing else.
    ///
    /// Copies, loads and stores go through the GPU's driver. File I/O fails, and it is never sent
    /// inline. A device with [`Features::COPIES_SHORT_RECEIVES`] refuses it as a receive.
    #[doc(alias("GPUDirect", "ibv_reg_dmabuf_mr", "CUDA", "ROCm"))]
    pub fn from_gpu(
        memory: &GpuMemory,
        domain: &Domain,
        access: Access,
        options: RegionOptions,
    ) -> Result<Self> {
        let paths: &[_] = if domain.supports(Features::HOST_PROGRESS) {
            &[GpuPath::Staged]
        } else {
            &[GpuPath::DmaBuf, GpuPath::PeerMemory]
        };
        Self::try_paths(memory, paths, domain, access, options)
    }

    /// As [`from_gpu`](Self::from_gpu), by one path alone.
    pub fn from_gpu_by(
        memory: &GpuMemory,
        path: GpuPath,
        domain: &Domain,
        access: Access,
        options: RegionOptions,
    ) -> Result<Self> {
        Self::try_paths(memory, &[path], domain, access, options)
    }

    /// How its device reaches it, if it came [from a GPU](Self::from_gpu).
    pub fn gpu_path(&self) -> Option<GpuPath> {
        self.span().slot.gpu().map(|on_gpu| on_gpu.path)
    }

    fn try_paths(
        memory: &GpuMemory,
        paths: &[GpuPath],
        domain: &Domain,
        access: Access,
        options: RegionOptions,
    ) -> Result<Self> {
        if memory.is_empty() {
            return Err(Error::invalid_input("cannot expose memory of length 0"));
        }
        let gpu = memory.gpu();
        let mut reasons = Vec::new();
        let mut remedies = Vec::new();
        for &path in paths {
            match Self::try_path(memory, path, domain, access, options) {
                Err(error) if is_path_to_blame(&error) && path != GpuPath::Staged => {
                    tracing::debug!(%gpu, %path, %error, "a way to GPU memory does not work");
                    reasons.push(format!("by {path} ({error})"));
                    remedies.push(remedy(gpu.vendor(), path));
                }
                Ok(exposed) => {
                    let device = domain.device_name();
                    tracing::debug!(%gpu, %path, device, "registered GPU memory");
                    return Ok(exposed);
                }
                Err(error) => return Err(error),
            }
        }
        let device = domain.device_name();
        let message = format!("{device} cannot reach {gpu} {}", reasons.join(", nor "));
        Err(Error::new(ErrorKind::Unsupported, message).with_help(remedies.join("; ")))
    }

    fn try_path(
        memory: &GpuMemory,
        path: GpuPath,
        domain: &Domain,
        access: Access,
        mut options: RegionOptions,
    ) -> Result<Self> {
        if domain.supports(Features::HOST_PROGRESS) != (path == GpuPath::Staged) {
            let device = domain.device_name();
            let message = format!("{device} cannot reach a GPU by {path}");
            return Err(Error::invalid_input(message)
                .with_help(remedy(memory.gpu().vendor(), GpuPath::Staged)));
        }
        let address = NonZeroUsize::new(memory.address() as usize).expect("memory is not at 0");
        let start = NonNull::without_provenance(address);
        let dma_buf = (path == GpuPath::DmaBuf).then(|| memory.export()).transpose()?;
        let source = match &dma_buf {
            Some(dma_buf) => {
                // Peers then name the memory by its device pointer, as on the other paths.
                if domain.supports(Features::CHOSEN_ADDRESS) {
                    options = options.or_address(memory.address());
                }
                Source::DmaBuf { fd: dma_buf.fd.as_fd(), offset: dma_buf.offset }
            }
            None => Source::Address { start, host_accessible: false },
        };
        let backing = Arc::new(OnGpu { memory: memory.clone(), path, _kept: keep(memory.clone()) });
        // SAFETY: the backing keeps the memory allocated, the pointer of an `AccessKind::Device`
        // slot is never followed, and no Rust reference to a GPU's memory can exist.
        Ok(unsafe {
            let slot = SlotRef::new(start, memory.len(), AccessKind::Device, backing);
            Self::new(slot, source, domain, access, options)?
        })
    }
}
