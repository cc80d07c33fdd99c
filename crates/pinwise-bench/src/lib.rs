//! RDMA benchmarks that speak perftest's protocol, so that either end may be stock perftest.
//!
//! [`Settings`] checks a test's [`Options`]. A [`Bench`] then [serves](Bench::serve) one client or
//! [connects](Bench::connect) to a server, and tells an [`Observer`] what it measures. A
//! [`Server`] stays up, and runs whatever tests its clients ask for.
//!
//! The modules depend one way, from the top down:
//!
//! | Module | Job |
//! |---|---|
//! | `server` | Admits clients, and gives each a thread and a share |
//! | `ends` | Serves or connects |
//! | `session` | Takes perftest's steps in order |
//! | `run` | Measures, on threads of its own |
//! | `qps` | Makes and connects the queue pairs under test, and their MRs |
//! | `handshake`, `following` | Agrees on versions, sizes and settings |
//! | `control` | Carries the records between the ends |
//! | `bench` | Checks the settings against the device |
//! | `settings`, `request`, `wire`, `report`, `stats` | Plain values, with no I/O |
//!
//! This crate serves the `pinwise` program. It is outside the promise of stability, and may change in
//! any version.

#![forbid(unsafe_code)]

mod bench;
mod control;
mod ends;
mod following;
#[cfg(fuzzing)]
pub mod fuzzing;
mod handshake;
mod layout;
mod monitor;
mod parameters;
mod pattern;
mod payload;
mod placement;
mod qps;
mod report;
mod request;
mod run;
mod server;
mod session;
mod settings;
mod stats;
mod test;
mod usage;
mod wire;

pub use bench::{Bench, DEFAULT_PORT, raise_descriptor_limit};
pub use control::{Greeted, PendingClients};
pub use monitor::{Monitor, Progress};
pub use pattern::Pattern;
pub use report::{
    Bandwidth, Bucket, Directions, Interval, Latency, Observer, PortShare, Row, Setup,
};
pub use server::{Guest, Server, ServerConfig, Stopper, address_to_admit, parse_refusal};
pub use settings::{GpuChoice, Length, Options, Pace, RateUnit, Settings};
pub use test::{Kind, Role, Test, Verb};
pub use usage::{Counter, Cpu, Memory, Usage};
pub use wire::Key;
