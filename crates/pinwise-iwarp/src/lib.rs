//! The `soft` and `shm` devices: iWARP over ordinary TCP sockets, and over rings in shared memory.
//! They are one engine, and need no root, modules or libraries.
//!
//! It speaks MPA (RFC 5044 and 6581), DDP (RFC 5041) and RDMAP (RFC 5040 and 7306).
//! `docs/reference/soft.md` and `shm.md` describe them for users. This crate is outside the promise
//! of stability, and may change in any version. Programs use `pinwise`.
//!
//! | Module | Job |
//! |---|---|
//! | `wire` | bytes to checked values and back |
//! | `keys`, `memory`, `placement` | what peers may reach, and how bytes are put there |
//! | `queues`, `list` | posted requests and completions, in storage that an engine's connections share |
//! | `stream` | one connection's sending and receiving |
//! | `shm` | rings in shared memory, and the Unix sockets that set them up |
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
mod shm;
mod socket;
mod stream;
#[cfg(target_arch = "x86_64")]
mod wide_crc;
mod wire;

use std::sync::Arc;

use pinwise_verbs::{Device, Result};

use crate::{
    device::{Medium, Soft},
    shm::Users,
};

/// The name of the device on TCP.
pub const NAME: &str = "soft";
/// The name of the device on shared memory.
pub const SHM_NAME: &str = "shm";

/// Opens `soft`. Each call gives an independent device, with keys of its own.
pub fn open() -> Result<Arc<dyn Device>> {
    Ok(Arc::new(Soft::new(Medium::Tcp)))
}

/// As [`open`], for `shm`. It admits the process's own user, and those that `users` names, or
/// without that `PINWISE_SHM_USERS`.
pub fn open_shm(users: Option<&str>) -> Result<Arc<dyn Device>> {
    let users = users.map_or_else(Users::from_environment, Users::parse)?;
    Ok(Arc::new(Soft::new(Medium::Shm(Arc::new(users)))))
}
