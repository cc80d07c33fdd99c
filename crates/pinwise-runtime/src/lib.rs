//! What services on [`pinwise`] share: an event loop, shared receives, accepting, timers, and
//! handles for other threads. Use it to write a protocol of your own for many connections. For calls
//! and replies, `pinwise-rpc` has done that already.
//!
//! | Start with | To |
//! |---|---|
//! | [`Endpoint`] | say which cards to use: all of them, some, or one `Device` |
//! | [`Runtime`] | run a server's [`Handler`]s on as many cores as it needs, or a client's on a shared thread |
//! | [`Context`] | listen, connect, post, set timers and watch descriptors, from a handler |
//! | [`ReceiveConfig`] | let many connections draw on one capped pool of receives |
//! | [`Handle`] | submit work from other threads, and get results by blocking or `async` calls |
//! | [`Backoff`] | space out attempts to reconnect |
//!
//! pinwise's own transports (RPC, RDS and RTRS) use only what is public here. Beside a [`Handler`],
//! they are made of these:
//!
//! | A transport must | With |
//! |---|---|
//! | Find a connection's state from a completion, with no hashing | [`ConnectionMap`] |
//! | Keep pools and receives for each card | [`DeviceMap`], [`Context::on_connection`] |
//! | Keep a session's connections on one worker | [`Handler::affinity`] |
//! | Run its users' futures | [`Context::spawn`] |
//! | Grant credits, each with a receive posted | [`ReceiveConfig::credits`], [`Context::grant`] |
//! | Take replies from a service's threads | [`Mailbox`] |
//! | Charge its queues and tables to the budget | [`HeapAccount`], [`Context::wait_for_memory`] |
//! | Refuse newcomers in time, and share memory between peers | [`Admission`] |
//! | Serve its connections in turn, by bytes | [`Turns`] |
//! | Take buffers for a server to write with RDMA | [`SinkPool`] |
//! | Bound an `async` call, under any executor | [`time::within`], [`time::take_within`] |
//! | Offer that call in a blocking form too | [`block`], [`blocking!`] |
//! | Listen on every address of a name | [`Context::listen_on_all`] |
//! | Bound its own handshake | [`Handler::has_long_handshakes`], [`RuntimeConfig::default_handshake_timeout`] |
//! | Admit no other host unless it is asked to | [`RuntimeConfig::this_host_by_default`] |
//! | Give its users a narrower context of its own | [`Context::reborrow`] |
//! | Count traffic by peer, and log a refusal | [`traffic::Meter`], [`log::refused`] |
//!
//! ```
#![doc = include_str!("../examples/echo.rs")]
//! ```

#![forbid(unsafe_code)]

mod admission;
mod answer;
mod backoff;
mod blocking;
mod config;
mod connections;
mod context;
mod count;
mod descriptors;
mod devices;
mod endpoint;
mod event_loop;
mod executor;
mod handle;
mod handler;
mod heap;
mod hosted;
mod inbox;
mod listeners;
pub mod log;
mod mailbox;
mod map;
mod memory;
mod network;
mod queue;
mod receives;
mod runtime;
mod server;
mod sinks;
mod stopper;
mod tasks;
pub mod time;
mod timers;
pub mod traffic;

pub use admission::{Admission, AdmissionConfig, Share, Take};
pub use answer::{Answer, Reply};
pub use backoff::Backoff;
pub use blocking::block;
pub use config::RuntimeConfig;
pub use connections::Rejections;
pub use context::Context;
pub use descriptors::Ready;
pub use devices::DeviceMap;
pub use endpoint::Endpoint;
pub use event_loop::current::wake_soon;
pub use handle::{Handle, block_on};
pub use handler::Handler;
pub use heap::HeapAccount;
pub use mailbox::Mailbox;
pub use map::ConnectionMap;
pub use network::Network;
pub use pinwise_base::turns::{TurnKey, Turns};
pub use receives::{JointCap, Kept, Message, ReceiveConfig, ReceiveStats, Receives};
pub use runtime::Runtime;
pub use server::{Affinity, Workers};
pub use sinks::{PeerSinks, SinkPool};
pub use stopper::Stopper;
pub use timers::Timer;
