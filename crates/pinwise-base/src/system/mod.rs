//! What pinwise asks of the kernel apart from RDMA: its limits, its clock, its routes and the
//! tables in `/proc`. Nothing here changes the system.

mod clock;
mod cpu;
mod interfaces;
mod limits;
mod process;
mod route;
mod sockets;

pub use clock::{NEVER, coarse_time};
pub use cpu::CpuTicks;
pub use interfaces::{
    explain_unbound, explain_unreachable, host_addresses, loopback, outward, wildcard, wildcard_of,
};
pub use limits::{
    MAPPINGS_PER_QUEUE_PAIR, RAISE_DESCRIPTORS, RAISE_LOCKED_MEMORY, RAISE_MAPPINGS,
    locked_memory_limit,
};
pub use process::ProcessStatus;
pub use route::{AddressWatch, route_source, routed_address};
pub use sockets::abstract_sockets;
