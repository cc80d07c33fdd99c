//! The safe library, as a program sees it, on the device that `PINWISE_TEST_DEVICE` names.

mod budget;
mod cache;
mod cards;
mod confinement;
mod connections;
mod failures;
mod heap;
mod lending;
mod memory;
mod ownership;
mod pair;
mod panics;
mod polling;
mod pool;
mod pool_limits;
mod pool_pressure;
mod read_targets;
mod remapping;
mod steady_state;
mod transfers;
mod under_tokio;
mod waits;
mod windows;
