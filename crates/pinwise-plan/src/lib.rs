//! The memory that a workload will take, by the library's own sizing, and whether it fits here.
//!
//! A transport describes its queues and buffers as a [`Profile`], and [`predict`] weighs that against the
//! budget and the limits of the process, the machine and the device. `pinwise-ops` exports this crate as
//! `plan`, and `pinwise plan` prints its result.
//!
//! ```
//! use pinwise_plan::{Messages, predict};
//!
//! # fn main() -> pinwise::Result<()> {
//! let budget = pinwise::Budget::new(64 << 20);
//! let device = pinwise::Device::open("soft")?.charged_to(&budget.owner("service"));
//! let plan = predict(&device, &Messages::new(16, 65536), 500)?;
//! assert!(!plan.fits && plan.max_connections < 32);
//! # Ok(()) }
//! ```

#![forbid(unsafe_code)]

mod budget;
mod limits;
mod messages;
mod table;
mod workload;

pub use budget::{larger_budget, require_budget};
pub use messages::Messages;
use pinwise::{Device, Result};
use serde::Serialize;
pub use workload::Workload;

use self::{
    budget::Bound,
    limits::{Limit, Room},
};

/// What one protocol makes for its connections. A transport implements it with the
/// [`Demand`](pinwise::Demand) and the settings that it really connects with.
pub trait Profile {
    /// The queues and buffers of this many connections, or sessions.
    fn workload(&self, connections: usize) -> Workload;
}

/// One line of a [`Plan`].
#[derive(Clone, Debug, Serialize)]
struct Part {
    /// What it is.
    name: String,
    /// What it is charged.
    bytes: u64,
    /// How its size comes about, in lines.
    reasons: Vec<String>,
}

/// The sums of a ledger.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// What counts against the budget.
    pub charged_bytes: u64,
    /// The part of that which is queues.
    pub queues_bytes: u64,
    /// What is known to the device.
    pub registered_bytes: u64,
    /// What registrations pin.
    pub pinned_bytes: u64,
}

/// What a workload took when it was really made.
#[derive(Clone, Copy, Debug, Serialize)]
struct Trial {
    /// The rise in the ledger.
    #[serde(flatten)]
    ledger: Totals,
    /// The rise in this process's `VmPin`.
    vm_pin_bytes: u64,
    /// The rise in its `VmRSS` plus huge pages.
    resident_bytes: u64,
}

/// A prediction. It prints as the table of `pinwise plan`, and serializes as that command's JSON. Both also
/// say where the memory goes, and what it needs of each limit.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The device that it is for.
    pub device: String,
    /// The connections that it is for.
    pub connections: usize,
    /// Whether it is within every limit.
    pub fits: bool,
    /// The most connections that are within every limit.
    pub max_connections: usize,
    /// The sums of the parts.
    #[serde(flatten)]
    pub totals: Totals,
    /// Where the memory goes.
    parts: Vec<Part>,
    /// What it needs of each limit.
    limits: Vec<Limit>,
    trial: Option<Trial>,
    #[serde(skip)]
    workload: Workload,
}

impl Plan {
    /// For a profile whose sizes follow from the budget, which `make` sizes for a device. If the budget is
    /// too low, the plan then names one that also holds the larger sizes that come with it.
    pub fn allow_for_growth<P: Profile>(
        &mut self,
        device: &Device,
        make: impl Fn(&Device) -> Result<P>,
    ) {
        let follows_budget = |limit: &Limit| limit.name == limits::BUDGET || limit.is_protocols();
        if self.limits.iter().all(|limit| limit.fits || !follows_budget(limit)) {
            return;
        }
        // A protocol's own limit, such as its sessions, may rise with the budget or be a setting.
        for with_protocol in [true, false] {
            let is_enough = |device: &Device| {
                let workload = make(device)?.workload(self.connections);
                let is_allowed = !with_protocol || workload.limits.iter().all(|limit| limit.fits);
                Ok(is_allowed && workload.fits(device, 0)?)
            };
            let Some(budget) = Bound::of(device).raised(is_enough) else { continue };
            for limit in self.limits.iter_mut().filter(|limit| !limit.fits) {
                if limit.name == limits::BUDGET || with_protocol && limit.is_protocols() {
                    limit.remedy = Some(limits::raise_budget(budget as u64));
                }
            }
            return;
        }
    }

    /// Really makes the workload on `device`, with the connections left unconnected, and frees it again.
    /// It returns the rise in the ledger, and from then on prints that beside the prediction.
    pub fn try_out(&mut self, device: &Device) -> Result<Totals> {
        let trial = self.workload.try_out(device)?;
        self.trial = Some(trial);
        Ok(trial.ledger)
    }
}

/// Plans `connections` on one worker of `device`, within its owner's budget and this process's limits.
/// It makes nothing. Not to fit is a result, and no error.
pub fn predict(device: &Device, profile: &dyn Profile, connections: usize) -> Result<Plan> {
    let room = Room::now(device);
    let weigh = |connections| -> Result<_> {
        let workload = profile.workload(connections);
        let (parts, totals) = workload.estimate(device)?;
        Ok((room.limits(&workload, totals), parts, totals))
    };
    let (limits, parts, totals) = weigh(connections)?;
    let all_fit = |limits: &[Limit]| limits.iter().all(|limit| limit.fits);
    let fits = all_fit(&limits);

    // A binary search: `most` fits or is 0, and `too_many` does not fit.
    let beyond_device = (device.capabilities().max_queue_pairs as usize).saturating_add(1);
    let mut most = if fits { connections } else { 0 };
    let mut too_many = if fits { beyond_device } else { connections };
    while most + 1 < too_many {
        // Weighing takes longer for more connections, so a step at most doubles them.
        let middle = most.midpoint(too_many).min(most.saturating_mul(2) + 1);
        if weigh(middle).is_ok_and(|(limits, ..)| all_fit(&limits)) {
            most = middle
        } else {
            too_many = middle
        }
    }
    let device = device.name().into();
    Ok(Plan {
        device,
        connections,
        fits,
        max_connections: most,
        totals,
        parts,
        limits,
        trial: None,
        workload: profile.workload(connections),
    })
}
