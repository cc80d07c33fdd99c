//! An engine's memory, for `pinwise plan`.
//!
//! It computes from the same sizes that an engine connects with, and allocates nothing on the device.

use pinwise::{Device, Error, ErrorKind, Result, Worker};
use pinwise_plan::{Profile, Workload, larger_budget, require_budget};

use crate::{
    Config,
    config::{DEEP_PATHS, PATH_BYTES, RECEIVES, accepted_demand, dialled_demand, headroom},
    rules::target::HOLDER_BYTES,
    wire::{REPLY_BYTES, REQUEST_BYTES},
};

const ONE_PEER: &str = "an engine with one peer";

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

    /// Fails unless what the budget has left holds an engine with one peer, and names a budget that does.
    pub fn check_budget(&self) -> Result<()> {
        require_budget(&self.device, ONE_PEER, None, |device| {
            self.workload(1).fits(device, self.spare(device.domain().owner().budget().limit()))
        })
    }

    /// If it takes more than the device's whole budget with one peer, a budget in MiB that holds it
    /// beside all that is held now.
    pub(crate) fn beyond_budget(&self) -> Option<usize> {
        let planned = pinwise_plan::predict(&self.device, self, 1).ok()?.totals.charged_bytes;
        let needed = |limit| planned as usize + self.spare(limit);
        let owner = self.device.domain().owner();
        let limit = owner.budget().limit();
        if needed(limit) <= limit {
            return None;
        }
        let held = owner.budget().ledger().total.charged;
        larger_budget(limit, |limit| held + needed(limit) <= limit).map(|bytes| bytes >> 20)
    }

    fn spare(&self, limit: usize) -> usize {
        if self.is_initiator { 0 } else { headroom(limit) }
    }
}

/// Whether a connection was refused by the budget, for now or for good.
pub(crate) fn is_over_budget(error: &Error) -> bool {
    error.limit() == Some("memory")
}

/// Turns the budget's refusal of an engine's only connection into an error that nobody waits out.
pub(crate) fn never_fits(error: Error, needed_mib: usize) -> Error {
    let context = format!("{ONE_PEER} needs a budget of {needed_mib} MiB");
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
