//! `pinwise._native`, the compiled part of the Python package. It turns Python's arguments into
//! those of `pinwise-transfer`, and its results into Python's.
//!
//! The engine's thread never takes the GIL: it hands log records and wake-ups to Python through a
//! queue and an eventfd. Whatever waits for that thread, drops included, releases the GIL first.

#![cfg(feature = "extension")]

mod arguments;
mod blocking;
mod buffer;
mod dlpack;
mod engine;
mod error;
mod handle;
mod indices;
mod lease;
mod logs;
mod mailbox;
mod mooncake;
mod pending;
mod region;
mod request;
mod transfer;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    handle::count_forks();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<indices::Ranges>()?;
    module.add_class::<lease::Lease>()?;
    module.add_class::<logs::LogQueue>()?;
    module.add_class::<mooncake::TransferEngine>()?;
    module.add_class::<pending::Pending>()?;
    module.add_class::<pending::Wakeups>()?;
    module.add_class::<region::Region>()?;
    module.add_class::<transfer::Transfer>()
}
