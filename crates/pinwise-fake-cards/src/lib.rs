#![doc = include_str!("../README.md")]

pub mod canary;
mod card;
mod control;
mod harness;
mod kernel;
mod machine;
#[path = "../../pinwise-fake-preload/src/protocol.rs"]
mod protocol;
mod release;
pub mod state;
mod sysfs;

pub use card::{Adapter, Card};
pub use control::{Incident, heap_bytes, inject, state, take_faults};
pub use harness::{on, on_each, on_machine};
pub use machine::{Machine, Meter, Setup};
pub use release::Release;
