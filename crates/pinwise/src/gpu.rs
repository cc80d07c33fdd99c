//! GPU memory (GPUDirect RDMA), through CUDA or ROCm, which are loaded at run time.
//!
//! [Allocate](Gpu::allocate) memory or [hand a tensor over](GpuMemory::from_raw), and
//! [register](crate::Exposed::from_gpu) it with each device that is to move it. The result is posted
//! like any other [`Exposed`](crate::Exposed) memory. None of this has run on a real GPU yet.

use std::fmt;

pub use pinwise_gpu::{Distance, DmaBuf, Gpu, GpuMemory, NearbyCard, Vendor};

/// How a device reaches a GPU's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GpuPath {
    /// A card reaches it directly, through a dma-buf (`ibv_reg_dmabuf_mr`).
    DmaBuf,
    /// A card reaches it directly, through a peer-memory module (`ibv_reg_mr`).
    PeerMemory,
    /// `soft` copies it through pinned host memory. A card never does.
    Staged,
}

impl fmt::Display for GpuPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DmaBuf => "dma-buf",
            Self::PeerMemory => "peer memory",
            Self::Staged => "staging",
        })
    }
}
