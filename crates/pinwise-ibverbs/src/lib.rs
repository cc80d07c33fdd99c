//! The pinwise provider for devices that rdma-core drives (internal).
//!
//! `libibverbs.so.1` is loaded when sysfs shows a device, and `librdmacm.so.1` when a connection
//! first needs it, so a program that links this crate builds and runs without either.
//!
//! It is outside the promise of stability, and may change in any version. Programs use `pinwise`.

mod acceptor;
mod capabilities;
mod cm;
mod device;
mod discover;
mod drivers;
mod engine;
mod fork;
mod gid;
mod limits;
mod listening;
mod mailbox;
mod memory;
mod options;
mod presence;
mod sys;
mod window;

use std::{net::SocketAddr, sync::Arc};

use pinwise_verbs::{Device, DeviceInfo, Error, QpKind, Result};

pub use self::{acceptor::Acceptor, listening::Arrival, presence::present_devices};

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

/// Whether this process can use the connection manager. That takes one id, and sends nothing.
///
/// # Errors
///
/// [`DriverMissing`](pinwise_verbs::ErrorKind::DriverMissing), naming what to install, load or permit.
pub fn check_connection_manager() -> Result<()> {
    let id = cm::Channel::open()?.create_id(QpKind::Reliable);
    id.map(drop).map_err(|cause| Error::os("cannot use the RDMA connection manager", cause))
}

/// The name of the card that has a local address, as the connection manager sees it. That takes
/// one id, and sends nothing. A wildcard or loopback address is no card's.
pub fn card_of(mut address: SocketAddr) -> Option<String> {
    address.set_port(0);
    let id = cm::Channel::open().ok()?.create_id(QpKind::Reliable).ok()?;
    id.bind(listening::plain(address).ok()?).ok()?;
    id.device()
}

/// Whether the kernel does a device's work in software, as for rxe and siw. Such a device states
/// the rate of its network interface, which it does not reach.
pub fn is_emulated(info: &DeviceInfo) -> bool {
    matches!(info.vendor_id, drivers::RXE_VENDOR_ID | drivers::SIW_VENDOR_ID)
}
