//! Tools for those who run pinwise. The `pinwise` program's commands of the same names print these.
//!
//! | Module | Answers |
//! |---|---|
//! | [`doctor`] | Is this machine fit for RDMA, and if not, what mends it? |
//! | [`plan`] | How much memory will this workload take, and does it fit? |
//! | [`stat`] | What does that running process hold, and for whom? |
//!
//! Results implement `serde::Serialize`, as the JSON that those commands print.

#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod channel;
pub mod doctor;
pub mod plan;
mod process;
pub mod stat;
