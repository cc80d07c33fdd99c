//! Remote disks over RTRS, wire-compatible with Linux's RNBD.
//!
//! | Start with | To |
//! |---|---|
//! | [`Exports`] | serve disks by name, through a [`pinwise_rtrs::Server`] |
//! | [`FileBackend`], [`Backend`] | keep their bytes in a file or a block device, or anywhere else |
//! | [`Disk`] | read and write one, with blocking or `async` calls |
//! | [`Disk::get`], [`Disk::put`] | copy one to or from a local file |
//!
//! ```
#![doc = include_str!("../examples/disk.rs")]
//! ```

#![deny(unsafe_code)]

mod backend;
mod copy;
mod disk;
mod exports;
mod file;
mod first_open;
mod get;
mod io_threads;
mod locks;
mod put;
mod session_queues;
#[allow(unsafe_code)]
mod sys;
mod thin;
mod wire;

pub use backend::Backend;
pub use copy::Progress;
pub use disk::Disk;
pub use exports::Exports;
pub use file::{FileBackend, FileOptions};
pub use get::Readings;
pub use pinwise_files::{Source, Target};
pub use wire::{DiskInfo, Mode};

/// Offsets and lengths are multiples of this, at the least.
const SECTOR: u32 = 512;
/// The largest block that Linux's client takes everywhere.
const PAGE: u32 = 4096;
