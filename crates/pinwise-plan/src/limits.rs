//! What this machine, process and device have room for. It reads their limits, and changes none.

use std::fs;

use pinwise::{Device, Features, locked_memory_limit, machine_memory};
use pinwise_base::system::{
    MAPPINGS_PER_QUEUE_PAIR, RAISE_DESCRIPTORS, RAISE_LOCKED_MEMORY, RAISE_MAPPINGS,
};
use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use crate::{Totals, Workload};

/// Descriptors and mappings that a program has apart from its connections.
const SPARE_DESCRIPTORS: u64 = 16;
const SPARE_MAPPINGS: u64 = 256;

/// The name of the budget's limit.
pub(crate) const BUDGET: &str = "budget_bytes";

pub(crate) fn raise_budget(bytes: u64) -> String {
    format!("raise it with `--memory {}M`", bytes.div_ceil(1 << 20))
}

/// What a workload needs of one limit.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Limit {
    /// Such as `budget_bytes` or `queue_pairs`. It ends in `_bytes` if the numbers are sizes.
    pub(crate) name: &'static str,
    /// Whose limit it is: `process`, `machine`, `device` or `protocol`.
    pub(crate) of: &'static str,
    /// What the workload needs.
    pub(crate) needed: u64,
    /// The limit, if there is one.
    pub(crate) allowed: Option<u64>,
    /// Whether that is enough.
    pub(crate) fits: bool,
    /// What to change if not.
    pub(crate) remedy: Option<String>,
}

impl Limit {
    pub(crate) fn new(
        name: &'static str,
        of: &'static str,
        needed: u64,
        allowed: Option<u64>,
        remedy: &str,
    ) -> Self {
        let fits = allowed.is_none_or(|allowed| needed <= allowed);
        Self { name, of, needed, allowed, fits, remedy: (!fits).then(|| remedy.into()) }
    }

    pub(crate) fn is_protocols(&self) -> bool {
        self.of == "protocol"
    }
}

/// The limits as they stood when a prediction began.
pub(crate) struct Room<'a> {
    device: &'a Device,
    memory: u64,
    locked: Option<u64>,
    mappings: Option<u64>,
    pins_queues: bool,
}

impl<'a> Room<'a> {
    pub(crate) fn now(device: &'a Device) -> Self {
        let mappings = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        Self {
            device,
            memory: machine_memory() as u64,
            locked: locked_memory_limit().map(|bytes| bytes as u64),
            mappings: mappings.trim().parse().ok(),
            pins_queues: device.pins_queues(),
        }
    }

    pub(crate) fn limits(&self, workload: &Workload, totals: Totals) -> Vec<Limit> {
        let mut limits = workload.limits.clone();
        let mut add = |name, of, needed, allowed, remedy: &str| {
            limits.push(Limit::new(name, of, needed, allowed, remedy));
        };
        let device = self.device;
        let kinds = &workload.connections;
        let pairs = kinds.iter().fold(0, |sum: u64, kind| sum.saturating_add(kind.count as u64));

        let charged = totals.charged_bytes;
        let budget = device.domain().owner().budget().limit();
        add(BUDGET, "process", charged, Some(budget as u64), &raise_budget(charged));
        let shrink = "lower the depth or the message size, or share the receives";
        add("memory_bytes", "machine", charged, Some(self.memory), shrink);
        if device.supports(Features::PINS_MEMORY) {
            let queues = if self.pins_queues { totals.queues_bytes } else { 0 };
            let pinned = totals.pinned_bytes.saturating_add(queues);
            add("locked_memory_bytes", "process", pinned, self.locked, RAISE_LOCKED_MEMORY);
        }
        // A QP of `soft` is a socket, and a card's is a set of mapped rings. One of `shm` is both.
        let is_socket = device.supports(Features::HOST_PROGRESS);
        let descriptors = if is_socket { pairs } else { 0 };
        let mappings = match is_socket {
            true if device.supports(Features::SHARED_MEMORY) => pairs.saturating_mul(2),
            true => 0,
            false => pairs.saturating_mul(MAPPINGS_PER_QUEUE_PAIR),
        };
        let may_open = getrlimit(Resource::Nofile).current;
        let descriptors = descriptors.saturating_add(SPARE_DESCRIPTORS);
        add("descriptors", "process", descriptors, may_open, RAISE_DESCRIPTORS);
        let mappings = mappings.saturating_add(SPARE_MAPPINGS);
        add("mappings", "process", mappings, self.mappings, RAISE_MAPPINGS);

        let stated = device.capabilities();
        let mut of_device = |name, needed: Option<u64>, allowed: u32, remedy| {
            if let Some(needed) = needed {
                add(name, "device", needed, Some(allowed.into()), remedy);
            }
        };
        let spread = "spread the connections over more devices";
        of_device("queue_pairs", Some(pairs), stated.max_queue_pairs, spread);
        let depth = kinds.iter().map(|kind| kind.least_depth().into()).max();
        of_device("queue_depth", depth, stated.max_queue_depth, "lower the depth");
        let shared = kinds.iter().filter_map(|kind| kind.shared_receives.map(u64::from)).max();
        let (most, remedy) = if device.supports(Features::SHARED_RECEIVES) {
            (stated.max_shared_receives, "share fewer receives")
        } else {
            (0, "give each connection its own receives")
        };
        of_device("shared_receives", shared, most, remedy);
        let message = workload.buffers.iter().map(|kind| kind.size as u64).max();
        of_device("message_bytes", message, stated.max_message_bytes, "lower the message size");
        limits
    }
}
