//! Tests every link of an RDMA fabric, and names the host, card or pair that is bad.
//!
//! One process [leads](lead). Every host has an agent, which is a rank that [takes part](take_part) or a
//! `pinwise bench serve` that [serves](serve_guest) the leader. Orders and results travel over TCP.
//!
//! | Module | Job |
//! |---|---|
//! | `leader` | Gathers the hosts, and takes each pair through its test |
//! | `job` | A launcher's variables, and how ranks find rank 0 and are let in |
//! | `agent` | Opens the cards, connects and measures |
//! | [`output`] | A report as text, JSON or a heat map |
//! | [`rules`] | Which pairs to test, and what their results mean. No I/O |
//! | `wire`, [`hosts`] | The control messages, and lists of hosts |
//!
//! This crate serves the `pinwise` program. It is outside the promise of stability, and may change in
//! any version.

#![deny(unsafe_code)]

mod agent;
mod config;
#[cfg(any(fuzzing, test))]
pub mod fuzzing;
pub mod hosts;
mod job;
mod leader;
mod net;
pub mod output;
pub mod rules;
mod wire;

pub use agent::{Part, serve_guest};
pub use config::Config;
pub use job::{Job, TOKEN_VARIABLE, take_part};
pub use leader::{Hosts, Observer, Stage, lead};
pub use wire::{GREETING_PREFIX, Gpus, Plan};
