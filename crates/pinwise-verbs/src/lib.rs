//! What an RDMA provider must offer to pinwise, as plain types and traits.
//!
//! This crate and the providers are internal and outside pinwise's promise of stability, except
//! for the types that the `pinwise` crate exports again. Programs use `pinwise`.
//!
//! | Object | Threads | Holds |
//! |---|---|---|
//! | [`Device`] | shared | ports, capabilities |
//! | [`Domain`] | shared | [`Region`]s and [`Window`]s; a key works across its domain |
//! | [`Engine`] | one at a time | completion queues, shared receive queues, queue pairs, listeners |
//!
//! Progress is the caller's: a provider starts no thread. See [`Engine::progress`].
//!
//! The traits are `unsafe` to implement because the safe library frees and lends memory on the
//! strength of their promises. They are object-safe and take batches, so that one indirect call
//! serves many requests.

mod connect;
mod device;
mod engine;
mod flags;
mod memory;
mod queue;
mod work;

pub use connect::{
    Address, ConnectOptions, Endpoints, Event, ListenerId, Path, RNR_RETRY_FOREVER, Request,
    ack_timeout, rnr_delay,
};
pub use device::{
    Capabilities, Device, DeviceEvent, DeviceInfo, Features, Gid, GidEntry, GidKind, LinkLayer,
    Mtu, PagingGaps, Port, PortState, Transport,
};
pub use engine::{CALLER_TOKEN, Engine, Wake};
pub use memory::{
    Access, Binding, Domain, Pay, Receipt, Region, RegionKeys, RegionOptions, Source, Window,
    WindowKind,
};
pub use pinwise_base::{Error, ErrorKind, Result};
pub use queue::{
    Cq, CqId, Inline, Qp, QpId, QpKind, QpShape, QpSizes, QpSpec, QueueShape, QueueSize, Srq,
    SrqId, UD_HEADER_BYTES,
};
pub use work::{
    Completion, Extra, Op, RecvRequest, Segment, SendFlags, SendRequest, Status, Target,
};
