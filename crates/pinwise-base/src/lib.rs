//! What every crate of pinwise needs and that has nothing to do with verbs: the error type, text
//! for people, and the operating system's limits, clock and locks.
//!
//! Programs use `pinwise`, which exports [`Error`], [`ErrorKind`], [`Result`] and [`ByteSize`]
//! again. The rest may change in any version.

pub mod address;
mod byte_size;
mod error;
pub mod number;
pub mod racy;
pub mod spin;
pub mod sync;
pub mod system;
pub mod text;
pub mod turns;

pub use byte_size::ByteSize;
pub use error::{Error, ErrorKind, Result};
