//! Tools for those who run pinwise. The `pinwise` program's commands of the same names print these.
//!
//! | Module | Answers |
//! |---|---|
//! | [`doctor`] | Is this machine fit for RDMA, and if not, what mends it? |
//! | [`plan`] | How much memory will this workload take, and does it fit? |
//! | [`stat`] | What does that running process hold, and with whom does it talk? |
//! | [`metrics`] | The same of this process, for Prometheus |
//! | [`channel`] | How does a tool of your own ask a running process? |
//!
//! Results implement `serde::Serialize`, as the JSON that those commands print.

#![forbid(unsafe_code)]

pub mod channel;
pub mod doctor;
pub mod metrics;
pub mod stat;

#[doc(inline)]
pub use pinwise_plan as plan;
