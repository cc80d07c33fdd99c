//! The pinwise provider for devices that rdma-core drives (internal).
//!
//! `libibverbs.so.1` is loaded when sysfs shows a device, and `librdmacm.so.1` when a connection
//! first needs it, so a program that links this crate builds and runs without either.
//!
//! It is outside the promise of stability, and may change in any version. Programs use `pinwise`.

mod capabilities;
mod cm;
mod device;
mod discover;
mod engine;
mod fork;
mod gid;
mod limits;
mod mailbox;
mod memory;
mod options;
mod sys;
mod window;

use std::sync::Arc;

use pinwise_verbs::{Device, Result};

/// The names of this machine's RDMA devices, none of which is opened.
///
/// A machine with no RDMA device has an empty list, with or without rdma-core. Devices that the
/// kernel shows but rdma-core cannot drive come last, and [`open`] says what each lacks.
///
/// # Errors
///
/// [`DriverMissing`](pinwise_verbs::ErrorKind::DriverMissing), naming what to install or load, if
/// there are devices and none can be driven.
pub fn list() -> Result<Vec<String>> {
    discover::list()
}

/// Opens the device of that name.
///
/// # Errors
///
/// [`NotFound`](pinwise_verbs::ErrorKind::NotFound) if there is none, and
/// [`DriverMissing`](pinwise_verbs::ErrorKind::DriverMissing) if it cannot be driven.
pub fn open(name: &str) -> Result<Arc<dyn Device>> {
    Ok(Arc::new(device::Card::new(discover::open(name)?)?))
}
