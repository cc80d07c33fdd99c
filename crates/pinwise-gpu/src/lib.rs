//! GPU memory, through CUDA's driver API or ROCm's HIP, whichever is found at run time.
//!
//! Nothing is linked, so a machine with neither builds and runs as any other. Programs use this
//! crate through `pinwise::gpu`, and `docs/reference/gpu.md` describes it for users.
//!
//! | Module | Job |
//! |---|---|
//! | `driver` | finds a vendor's library, and calls it |
//! | `gpu` | one GPU, its primary context and its streams |
//! | `memory` | a range of device memory, and what keeps it allocated |
//! | `copier` | asynchronous copies through pinned host memory |
//! | `pcie` | how far each RDMA card is from a GPU |

mod copier;
mod driver;
mod gpu;
mod memory;
mod pcie;

pub use copier::{Copier, Direction, Transfer};
pub use driver::Vendor;
pub use gpu::Gpu;
pub use memory::{DmaBuf, GpuMemory};
pub use pcie::{Distance, NearbyCard};
