//! The `soft` device: iWARP over ordinary TCP sockets, with no root, modules or libraries.
//!
//! It speaks MPA (RFC 5044 and 6581), DDP (RFC 5041) and RDMAP (RFC 5040 and 7306).
//! `docs/reference/soft.md` describes it for users. This crate is outside the promise of stability,
//! and may change in any version. Programs use `pinwise`.
//!
//! | Module | Job |
//! |---|---|
//! | `wire` | bytes to checked values and back |
//! | `keys`, `memory`, `placement` | what peers may reach, and how bytes are put there |
//! | `queues`, `list` | posted requests and completions, in storage that an engine's connections share |
//! | `stream` | one connection's sending and receiving |
//! | `gpu` | copies of a GPU's memory through pinned host memory |
//! | `engine` | the event loop, handshakes, listeners and closing |

mod device;
mod engine;
#[cfg(fuzzing)]
pub mod fuzzing;
mod gpu;
mod keys;
mod list;
mod memory;
mod placement;
mod queues;
mod settings;
mod socket;
mod stream;
#[cfg(target_arch = "x86_64")]
mod wide_crc;
mod wire;

use std::sync::Arc;

use pinwise_verbs::{Device, Result};

/// The device's name.
pub const NAME: &str = "soft";

/// Opens the device. Each call gives an independent one, with keys of its own.
pub fn open() -> Result<Arc<dyn Device>> {
    Ok(Arc::new(device::Soft::new()))
}
