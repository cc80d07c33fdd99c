//! An engine's memory, for `pinwise plan`.
//!
//! It computes from the same sizes that an engine connects with, and allocates nothing on the device.

use pinwise::{ByteSize, Device, Error, ErrorKind, Worker};
use pinwise_plan::{Profile, Workload};

use crate::{
    Config,
    config::{DEEP_PATHS, PATH_BYTES, RECEIVES, accepted_demand, dialled_demand},
    rules::target::HOLDER_BYTES,
    wire::{REPLY_BYTES, REQUEST_BYTES},
};

/// What an engine takes of its budget on one card, with a connection for each peer.
///
/// Registered memory is not part of that. Nor is an initiator's copy of a lease's pages, which takes 8
/// bytes for each while the lease is in use.
#[derive(Clone, Debug)]
#[must_use]
pub struct Footprint {
    device: Device,
    is_initiator: bool,
}

impl Footprint {
    /// Of an engine whose peers each hold one of its leases.
    pub fn target(device: &Device) -> Self {
        Self { device: device.clone(), is_initiator: false }
    }

    /// Of an engine that starts transfers to each of its peers.
    pub fn initiator(device: &Device) -> Self {
        Self { device: device.clone(), is_initiator: true }
    }

    /// What it takes with one peer and `spare` bytes, if that is more than the device's whole budget.
    pub(crate) fn beyond_budget(&self, spare: usize) -> Option<usize> {
        let planned = pinwise_plan::predict(&self.device, self, 1).ok()?.totals.charged_bytes;
        let needed = planned as usize + spare;
        (needed > self.device.domain().owner().budget().limit()).then_some(needed)
    }
}

/// Whether a connection was refused by the budget, for now or for good.
pub(crate) fn is_over_budget(error: &Error) -> bool {
    error.limit() == Some("memory")
}

/// Turns the budget's refusal of an engine's only connection into an error that nobody waits out.
pub(crate) fn never_fits(error: Error, needed: usize) -> Error {
    let context = format!("an engine with one peer needs a budget of {}", ByteSize::from(needed));
    error.context(context).with_kind(ErrorKind::SystemLimit)
}

impl Profile for Footprint {
    fn workload(&self, peers: usize) -> Workload {
        let config = Config::new();
        let mut workload = Workload::new()
            .records("listener", Worker::estimate_listener(&self.device), "for one address")
            .records("paths", peers.saturating_mul(PATH_BYTES), "one for each peer");
        let receives = peers.saturating_mul(RECEIVES);
        let why = format!("{RECEIVES} for each peer");
        if !self.is_initiator {
            return workload
                .connections("queues", peers, accepted_demand(), config.accepting(), None)
                .buffers("receives", receives, REQUEST_BYTES, why)
                .records(
                    "keys and notices",
                    peers.saturating_mul(HOLDER_BYTES),
                    "one lease for each peer",
                );
        }
        let deep = peers.min(DEEP_PATHS);
        for (name, count, is_deep) in [("deep queues", deep, true), ("queues", peers - deep, false)]
        {
            if count > 0 {
                let connection = config.dialling(&self.device, is_deep);
                workload =
                    workload.connections(name, count, dialled_demand(is_deep), connection, None);
            }
        }
        workload.buffers("receives", receives, REPLY_BYTES, why)
    }
}
