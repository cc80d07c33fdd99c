//! RTRS, wire-compatible with Linux: requests and responses over several paths, for storage.
//!
//! A server gives each *session* a fixed number of *chunks* of its memory. The client writes a request
//! into a free chunk, over any of the session's *paths*, and the response frees the chunk again. A
//! request is a short message with data that goes to the server, or room for data that comes back.
//!
//! | Start with | To |
//! |---|---|
//! | [`Server`], [`Service`] | answer requests, with sessions [sized from a budget](ServerConfig::sizes) |
//! | [`Client`] | send them, with failover and reconnection |
//! | [`Footprint`] | predict a server's memory with [`pinwise_plan`] |
//!
//! ```
#![doc = include_str!("../examples/reverse.rs")]
//! ```

#![forbid(unsafe_code)]

mod client;
mod heartbeat;
mod server;
mod wire;

pub use client::{Client, ClientConfig, PathAddress, PathId, PathStatus, Policy};
use pinwise::{Device, Error, ErrorKind, Result};
pub use pinwise_runtime::{Endpoint, Network, RuntimeConfig, Stopper};
pub use server::{ClientInfo, Direction, Footprint, Request, Server, ServerConfig, Service, Sizes};

/// The port of Linux's RNBD.
pub const PORT: u16 = 1234;

/// Fails unless `device` `has` what there is a `need` of.
fn require(device: &Device, has: bool, need: &str) -> Result<()> {
    if has {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Unsupported, format!("{need}, which {} lacks", device.name())))
}

fn require_immediate_data(device: &Device) -> Result<()> {
    let has = device.capabilities().features.has_immediate_writes();
    require(device, has, "RTRS needs writes with immediate data")
        .map_err(|error| error.with_help("use InfiniBand, RoCE, or `soft` at both ends"))
}

/// Fails unless `device` can carry a client's path.
fn check_client_card(device: &Device) -> Result<()> {
    require_immediate_data(device)?;
    let gathers = device.capabilities().max_segments >= 2;
    require(device, gathers, "an RTRS client needs two segments in a write")
}

/// For the targets in `fuzz/`.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::server::fuzzing::*;
}
