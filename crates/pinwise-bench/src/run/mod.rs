//! The measuring loops, and the threads that run them.
//!
//! No loop allocates, and the bandwidth loops seldom read the clock. `bench/instructions` counts
//! what a request costs in them. Only `threads` touches the control connection, and it does so on
//! the caller's thread.

mod bandwidth;
mod batch;
mod context;
mod latency;
mod pacer;
mod receiver;
mod receives;
mod sender;
mod tag;
mod tally;
mod threads;
mod watchdog;

pub(crate) use context::Plan;
pub(crate) use receives::prepare;
pub(crate) use threads::{MeasuringThreads, with_threads};
