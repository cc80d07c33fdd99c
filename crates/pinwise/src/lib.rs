//! RDMA that pins only what it uses: a safe library over real cards and a software iWARP device.
//!
//! | Start with | To |
//! |---|---|
//! | [`Device`] | open a card through rdma-core, or `soft`, which needs no card, root or library |
//! | [`Cards`] | use every card of a host: find the one that leads to a peer, or listen on all with an [`Acceptor`] |
//! | [`Budget`] | set the one hard limit on memory, and see who holds what |
//! | [`Pool`] | take and return registered buffers of any size, with no system call |
//! | [`Arena`] | cut many buffers from one mapping, of base or huge pages |
//! | [`Worker`] | make connections, post [`Request`]s and take [`Event`]s, on one thread |
//! # If you know verbs
//!
//! The search box also finds the names of libibverbs and librdmacm, such as `ibv_reg_mr`.
//!
//! | Verbs | Here |
//! |---|---|
//! | Device context, PD | [`Device`], [`Domain`] |
//! | QP, SRQ | [`Connection`], [`SharedReceives`] |
//! | CQs and their completion channel | A [`Worker`], which makes and sizes them |
//! | MR with local access | A registered [`Buffer`] or [`Frozen`], usually from a [`Pool`] |
//! | MR with remote access | [`Exposed`] |
//! | Remote address and rkey | [`Remote`] |
//! | Type-2 MW, type-1 MW | [`Loan`], [`Window`] |
//! | Work request, `wr_id`, SGE | [`Request`], its tag, a segment |
//! | Work completion (CQE) | [`Completion`] |
//!
//! # Which crate
//!
//! | You want | Use |
//! |---|---|
//! | Calls and replies, with flow control and reconnecting done for you | `pinwise-rpc` |
//! | A protocol of your own, served by threads with timers and shared receives | `pinwise-runtime` |
//! | A protocol of your own, in your own loop or in tokio's | This crate alone |
//! | `pinwise stat`, `plan` or `doctor` for your program | `pinwise-ops` |
//!
//! The `block_cache` example is a whole server on this crate alone: 1,000 clients within 64 MiB.
//!
//! # Memory
//!
//! Ownership is the safety rule: safe code can neither free nor borrow bytes that a device or a
//! peer may change, even with [`std::mem::forget`] or a panic.
//!
//! | Kind | Who may touch it |
//! |---|---|
//! | [`Buffer`] | Its one owner, as `&mut [u8]`. Posting gives it away and the [`Completion`] gives it back |
//! | [`Frozen`] | Anyone, read-only. Counted, sliceable, and posted many times at once |
//! | [`Exposed`] | Peers, at any time. Never a slice: only copies, atomic loads, file I/O and posted ranges |
//!
//! # Progress
//!
//! The library starts no threads. Posting queues a request; [`Worker::flush`], [`Worker::poll`] or
//! any wait sends it. `soft` serves a peer's reads and writes only while its worker is polled.
//! With the `tokio` feature, a task awaits events with [`Worker::wait_tokio`].
//!
//! # Errors
//!
//! Every failure is an [`Error`], whose [kind](ErrorKind) says whether trying again can help. A
//! call that would have taken memory hands it back in a [`Refused`], which `?` turns into the
//! error.
//!
//! # Stability
//!
//! A program that follows the README, the manual or the examples of a release keeps working in
//! later ones. It is broken only where users gain, with the upgrade step in `CHANGELOG.md`.
//! Everything else may change.
//!
//! # Example
//!
//! ```
#![doc = include_str!("../examples/send.rs")]
//! ```

#![deny(unsafe_code)]

mod acceptor;
mod budget;
mod cards;
mod device;
pub mod gpu;
mod incoming;
#[allow(unsafe_code)]
mod memory;
mod refused;
mod sizing;
mod worker;

pub use acceptor::Acceptor;
pub use budget::{
    Budget, Charge, Counters, Ledger, Owner, OwnerBuilder, OwnerReport, Usage, Waiter,
    locked_memory_limit, machine_memory,
};
pub use cards::Cards;
pub use device::{Device, Domain};
pub use incoming::Incoming;
pub use memory::{
    Arena, ArenaBuilder, Assembly, Buffer, ClassStats, Exposed, Frozen, Memory, Pages, Part, Pool,
    PoolBuilder, PoolStats, RegionCache, RegionCacheBuilder, RegionOptions, Remote, Sink, Source,
    Window, page_size,
};
pub use pinwise_base::{ByteSize, address::ToSocketAddrs};
pub use pinwise_verbs::{
    Access, Address, Capabilities, DeviceEvent, DeviceInfo, Error, ErrorKind, Features, Gid,
    GidEntry, GidKind, Inline, LinkLayer, Mtu, PagingGaps, Port, PortState, QpKind as ServiceType,
    Result, Status, Transport, Wake,
};
pub use refused::Refused;
pub use sizing::Demand;
pub use worker::{
    Completion, Connection, ConnectionConfig, ConnectionId, ConnectionInfo, Event, Listener, Loan,
    Operation, Request, SharedReceives, Unreturned, Worker,
};
