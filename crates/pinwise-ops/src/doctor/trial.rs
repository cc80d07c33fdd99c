//! The checks that use a device and the connection manager, and do not only read. Nothing is sent.

use pinwise::{Arena, Budget, Cards, ConnectionConfig, Device, PortState, Result, Worker};

/// Small enough for the least locked-memory limit in use, 64 KiB, to leave room for a card's queues.
pub(super) const BYTES: usize = 4096;

pub(super) fn connection_manager() -> Result<()> {
    Cards::all(&Budget::process().owner("doctor")).check_connection_manager()
}

/// Opens the device, registers an MR and creates a QP.
pub(super) fn run(name: &str) -> Result<()> {
    let device = Device::open(name)?;
    device.check_usable()?;
    let _registered = Arena::new(device.domain(), BYTES)?;
    let active = |&port: &u8| device.port(port).is_ok_and(|port| port.state == PortState::Active);
    let port = (1..=device.info().ports).find(active).unwrap_or(1);
    let config = ConnectionConfig::new().port(port).send_depth(1).receive_depth(1);
    Worker::new(&device)?.create(&config).map(drop)
}
