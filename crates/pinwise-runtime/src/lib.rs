//! What services on [`pinwise`] share: an event loop, shared receives, accepting, timers, and
//! handles for other threads. Use it to write a protocol of your own for many connections. For calls
//! and replies, `pinwise-rpc` has done that already.
//!
//! | Start with | To |
//! |---|---|
//! | [`Runtime`] | run each [`Handler`] on a thread and a [`Worker`](pinwise::Worker) of its own |
//! | [`Context`] | listen, connect, post, set timers and watch descriptors, from a handler |
//! | [`ReceiveConfig`] | let many connections draw on one capped pool of receives |
//! | [`Handle`] | submit work from other threads, and get results by blocking or `async` calls |
//! | [`Backoff`] | space out attempts to reconnect |
//!
//! ```
#![doc = include_str!("../examples/echo.rs")]
//! ```

#![forbid(unsafe_code)]

mod backoff;
mod blocking;
mod config;
mod connections;
mod context;
mod descriptors;
mod event_loop;
mod handle;
mod handler;
mod heap;
mod inbox;
mod mailbox;
mod map;
mod network;
mod queue;
mod receives;
mod runtime;
mod sinks;
pub mod time;
mod timers;

pub use backoff::Backoff;
pub use blocking::block;
pub use config::RuntimeConfig;
pub use connections::Rejections;
pub use context::Context;
pub use descriptors::Ready;
pub use handle::{Answer, Handle, Reply, block_on};
pub use handler::Handler;
pub use heap::HeapAccount;
pub use mailbox::Mailbox;
pub use map::ConnectionMap;
pub use network::Network;
pub use receives::{Kept, Message, ReceiveConfig, ReceiveStats, Receives};
pub use runtime::{Runtime, Stopper};
pub use sinks::SinkPool;
pub use timers::Timer;
