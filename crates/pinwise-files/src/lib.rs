//! The local half of a copy, which NFS and RNBD share.
//!
//! A copy keeps one rule: success means that the right bytes are durable at the target, and nobody has
//! more access than `cp` would have given. What cannot be done so is refused.
//!
//! | Start with | To |
//! |---|---|
//! | [`Source`] | read a file, a device or a pipe, and fail if it changes meanwhile |
//! | [`Target`] | replace a file whole or not at all, or write a device or a pipe |
//! | [`Reread`], [`Checksum`] | show that any other source has not changed |
//! | [`holes`] | find the zeros that a copy need not move |
//! | [`Folder`], [`Unsynced`], [`Maker`] | copy a tree, sync its files together, and clear the drafts of a dead copy |
//! | [`Interruption`] | end a copy at a signal, in good order |
//! | [`rules`] | judge a target on a server as a local one is judged |
//!
//! ```no_run
//! use std::io::Read;
//!
//! use pinwise_files::{Source, Target};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let mut source = Source::open("original")?;
//! let mut target = Target::create("copy", source.mode())?;
//! let mut bytes = Vec::new();
//! source.read_to_end(&mut bytes)?;
//! target.write(&bytes)?;
//! target.finish()?;
//! # Ok(())
//! # }
//! ```

#![deny(unsafe_code)]

mod appender;
mod checksum;
mod device;
mod draft;
mod folder;
pub mod holes;
#[allow(unsafe_code)]
mod interruption;
mod locks;
mod maker;
mod place;
mod reread;
mod rights;
pub mod rules;
mod source;
#[allow(unsafe_code)]
mod stdio;
mod target;
mod unsynced;
#[allow(unsafe_code)]
mod writeback;
#[allow(unsafe_code)]
mod writers;

pub use checksum::Checksum;
pub use folder::{Folder, Times};
pub use interruption::Interruption;
pub use maker::Maker;
pub use reread::Reread;
pub use source::Source;
pub use target::Target;
pub use unsynced::Unsynced;
