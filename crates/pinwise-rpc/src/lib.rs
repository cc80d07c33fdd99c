//! ONC RPC over RDMA version 1 (RFC 8166 and 8797), wire-compatible with Linux.
//!
//! Use it for calls and replies between programs: it does the connecting, the flow control and the
//! lending of memory that `pinwise` and `pinwise-runtime` leave to their user.
//!
//! | Start with | To |
//! |---|---|
//! | [`Client`] | make calls, blocking or `async`, that survive a lost connection |
//! | [`Service`], [`Server`] | serve programs to many clients within a budget |
//! | [`IntoServices`] | serve with many workers, or with an `async fn` |
//! | [`Encode`], [`Decoder`] | write and read arguments and results |
//! | [`Call::relay`], [`CallHeader`], [`accept_reply`] | write a proxy, or speak the same RPC over TCP |

#![forbid(unsafe_code)]

mod body;
mod buffers;
mod client;
mod encoder;
#[cfg(fuzzing)]
pub mod fuzzing;
mod profile;
mod send;
mod server;
#[cfg(test)]
mod simulation;
mod wire;

pub use buffers::coarse;
pub use client::{Client, ClientConfig, ClientStats, Pending, Request, Response};
pub use encoder::Encoder;
use pinwise::{ByteSize, Error, Result};
pub use pinwise_runtime::{Endpoint, Network, Ready, RuntimeConfig, Stopper};
pub use profile::Footprint;
pub use server::{
    Call, Context, IntoServices, Peer, Server, ServerConfig, ServerStats, Service, Services,
};
pub use wire::{Auth, CallHeader, Credentials, Decoder, Encode, Refusal, accept_reply};

/// The port of NFS over RDMA.
pub const PORT: u16 = 20049;

/// The longest call or reply by default: the 1 MiB of data that Linux moves at most, and 64 KiB for
/// the rest. A later version may raise it.
pub const DEFAULT_MAX_MESSAGE: usize = (1024 + 64) << 10;

/// The most calls in flight on one connection that either end can be set to.
pub const MOST_CREDITS: u32 = 1024;

fn check_max_message(bytes: usize) -> Result<()> {
    if (1 << 10..=1 << 30).contains(&bytes) {
        return Ok(());
    }
    let size = ByteSize::from(bytes);
    let message = format!("the longest message is set to {size}, and must be from 1 KiB to 1 GiB");
    Err(Error::invalid_input(message))
}
