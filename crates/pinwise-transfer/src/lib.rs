//! Moves pages between hosts with one-sided RDMA, under leases after which no byte lands.
//!
//! | Start with | To |
//! |---|---|
//! | [`Engine`] | serve peers and run transfers, on every card, from one thread of its own |
//! | [`Region`] | register host or GPU [`Memory`] once, for every card |
//! | [`Lease`] | open [`Ranges`] of a region to whoever has its [`Ticket`], and take them back |
//! | [`Batch`], [`Transfer`] | read or write a peer's lease, striped over the cards and retried |
//! | [`RawBatch`] | do so by raw addresses and with no ticket, as Mooncake does |
//!
//! Once [`Lease::revoke`] has returned or a lease has expired, no byte of it is written or read,
//! whether the peer is running, stopped or cut off. Once a [`Transfer`] has ended in any way, nothing
//! of it touches the initiator's memory.
//!
//! ```
//! use std::time::Duration;
//!
//! use pinwise_transfer::{Access, Config, Endpoint, Engine, Ranges};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let config = Config::new().listen(["127.0.0.1:0".parse()?]);
//! let decode = Engine::start(Endpoint::open(["soft"])?, config.clone())?;
//! let cache = decode.register(vec![0; 8 * 4096])?;
//! let timeout = Duration::from_secs(30);
//! let lease = cache.lease(Ranges::pages([5, 2], 4096), Access::WRITE, timeout)?;
//! let ticket = lease.ticket().to_string(); // carry it by any channel
//!
//! let prefill = Engine::start(Endpoint::open(["soft"])?, config)?;
//! let source = prefill.register(vec![7; 8 * 4096])?;
//! prefill.write(&ticket.parse()?, &source, Ranges::pages([0, 1], 4096))?;
//!
//! lease.completed(timeout)?; // every byte has landed
//! lease.revoke(); // and no more can
//! let mut page = [0; 4096];
//! cache.read_at(5 * 4096, &mut page)?;
//! assert_eq!(page, [7; 4096]);
//! # Ok(()) }
//! ```

#![deny(unsafe_code)]

mod batch;
mod cards;
mod config;
mod driver;
mod engine;
mod footprint;
#[cfg(fuzzing)]
pub mod fuzzing;
#[cfg(all(test, not(fuzzing)))]
#[expect(unreachable_pub)]
mod fuzzing;
mod lease;
#[allow(unsafe_code)]
mod memory;
mod rails;
mod ranges;
mod raw;
mod region;
mod rules;
mod shared;
mod ticket;
mod transfer;
mod wait;
mod wire;

pub use batch::Batch;
pub use config::Config;
pub use engine::{Engine, PathStats, Stats};
pub use footprint::Footprint;
pub use lease::Lease;
pub use memory::Memory;
pub use pinwise::{Access, Error, ErrorKind, Result};
pub use pinwise_runtime::{Endpoint, Network, RuntimeConfig};
pub use ranges::Ranges;
pub use raw::{RawBatch, resolve};
pub use region::Region;
pub use ticket::Ticket;
pub use transfer::Transfer;
