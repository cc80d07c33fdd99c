//! A byte stream over RDMA, for whatever runs on tokio's [`AsyncRead`](tokio::io::AsyncRead) and
//! [`AsyncWrite`](tokio::io::AsyncWrite), such as hyper. Both ends must be pinwise.
//!
//! | Start with | To |
//! |---|---|
//! | [`Listener`] | accept streams on one port of every card |
//! | [`Stream::connect`] | make one stream |
//! | [`Connector`] | make many, which share their receives and their memory |
//!
//! Small writes travel as Sends into shared receives. Large ones travel as RDMA Writes, into buffers that
//! the peer lends while they keep coming. So an idle stream holds no large buffer, and one whose reader
//! has stopped holds up only its writer.
//!
//! Like quinn's, the driver is a task of the caller's tokio runtime, which needs its I/O and its timers
//! enabled. Nothing moves once that runtime has ended, so flush or shut a stream down before then.
//!
//! ```
#![doc = include_str!("../examples/http.rs")]
//! ```

#![forbid(unsafe_code)]

mod config;
mod connection;
mod connector;
mod driver;
mod flow;
mod inbound;
mod listener;
mod outbound;
mod pipe;
mod ring;
mod stream;
mod wire;

pub use config::StreamConfig;
pub use connector::Connector;
pub use listener::Listener;
pub use stream::Stream;
