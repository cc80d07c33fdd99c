//! Reliable datagram sockets, wire-compatible with Linux's RDS over InfiniBand and RoCE.
//!
//! Messages of up to 1 MiB arrive once and in order, across reconnects. All sockets of a [`Node`] share
//! one connection for each pair of addresses and type of service, and all connections share one pool
//! of receives.
//!
//! | Start with | To |
//! |---|---|
//! | [`Socket`] | send and receive, by blocking or `async` calls |
//! | [`Node`] | choose the device and the [settings](NodeConfig), and shut down in good order |
//! | [`Socket::lend`], [`Rdma`] | let a peer read or write a buffer, and do so to a peer's |
//! | [`Node::info`] | see its sockets, connections, queues and counters |
//! | [`Node::ping`], [`monitor`] | ping hosts, and ask another process about its node |
//!
//! ```
#![doc = include_str!("../examples/datagrams.rs")]
//! ```

#![forbid(unsafe_code)]

mod config;
mod datagram;
mod driver;
mod info;
pub mod monitor;
mod node;
mod ownership;
mod ping;
mod plan;
mod protocol;
mod rdma;
mod socket;
mod wire;

pub use config::NodeConfig;
pub use datagram::Datagram;
pub use info::{ConnectionInfo, ConnectionState, Counters, MessageInfo, NodeInfo, SocketInfo};
pub use node::{Node, Unfinished};
pub use ping::{Answer, Ping, Round};
use pinwise_base::sync::lock;
pub use pinwise_runtime::{Endpoint, Network, RuntimeConfig, Stopper};
pub use plan::Footprint;
pub use rdma::{Cookie, LendOptions, Notification, Rdma, Region, Transfer};
pub use socket::{SendOptions, Socket};

/// The most bytes in a message.
pub const MAX_MESSAGE: usize = 1 << 20;

/// For the targets in `fuzz/`.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::protocol::fuzzing::*;
}
